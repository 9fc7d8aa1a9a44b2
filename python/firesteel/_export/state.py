"""Tells a model's state from its set-up, and puts the state back after each call.

*State* is memory that every call overwrites, such as a key-value cache. *Set-up* is what only one call writes, such as
a table that is filled on first use. Taking that back would damage the model, whose Python believes it done.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from firesteel._torch import journal, op_info

# Set-up that is followed by more writes than this is not told apart from them.
MOST_COPIES = 8


@dataclass
class History:
    """The operators that have overwritten a storage, and its contents before the first few of them."""

    operators: list[OpOverload] = field(default_factory=list)
    copies: list[UntypedStorage] = field(default_factory=list)


def copy_of(storage: Any) -> UntypedStorage:
    copy: UntypedStorage = storage.clone()
    return copy


class Writes(journal.Mode):
    """A dispatch mode that keeps the history of each storage that is overwritten, for as long as that storage lives."""

    def __init__(self) -> None:
        self.histories: weakref.WeakKeyDictionary[UntypedStorage, History] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self, overload: OpOverload, types: Sequence[Any], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        for tensor in op_info.written(overload, args, kwargs or {}) if isinstance(overload, OpOverload) else ():
            if tensor.layout == torch.strided:
                history = self.histories.setdefault(storage := tensor.untyped_storage(), History())
                history.operators.append(overload)
                if len(history.copies) < MOST_COPIES:
                    history.copies.append(copy_of(storage))
        return overload(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        journal.push(self)
        try:
            yield
        finally:
            journal.pop(None)


class State:
    def __init__(self) -> None:
        self.initial: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()

    def restore(self) -> None:
        for storage, contents in list(self.initial.items()):
            if storage.nbytes() == contents.nbytes():
                storage.copy_(contents)

    def discover(self, call: Callable[[], object]) -> None:
        """Makes the call, which does any set-up. If it writes memory that is not known, a second one shows why."""
        first, second = Writes(), Writes()
        try:
            with first.watching():
                call()
            unknown = {storage: it for storage, it in first.histories.items() if storage not in self.initial}
            if not unknown:
                return
            self.restore()
            # This call may fail, as when a cache is full, after writing only some of the state.
            with second.watching():
                is_complete = succeeds(call)
            for storage, history in unknown.items():
                if again := second.histories.get(storage):
                    set_up = len(history.operators) - len(again.operators)
                    is_repeat = 0 <= set_up < MOST_COPIES and history.operators[set_up:] == again.operators
                    self.initial[storage] = history.copies[set_up] if is_repeat else again.copies[0]
                if not is_complete:
                    self.initial[storage] = history.copies[0]
            for storage, history in second.histories.items():
                self.initial.setdefault(storage, history.copies[0])
        finally:
            self.restore()


def succeeds(call: Callable[[], object]) -> bool:
    try:
        call()
    except Exception:
        return False
    return True
