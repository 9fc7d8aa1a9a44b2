"""Stand-ins for the builtins that call back into Python, or that would hide arithmetic on tensors and sizes."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from firesteel._prelude.basics import (
    MISSING,
    STAND_INS,
    fail_natively,
    natively,
    stands_in_for,
)
from firesteel._prelude.protocols import binary


@stands_in_for(all)
def all_(items: Iterable[Any], /) -> bool:
    for item in items:
        if not item:
            return False
    return True


@stands_in_for(any)
def any_(items: Iterable[Any], /) -> bool:
    for item in items:
        if item:
            return True
    return False


@stands_in_for(sum)
def sum_(items: Iterable[Any], /, start: Any = 0) -> Any:
    if isinstance(start, str | bytes | bytearray):
        fail_natively(sum, (), start)
    # CPython's `sum` compensates for float rounding. So plain numbers are gathered in a list and passed to `sum` again,
    # which runs natively if they are constants.
    numbers: list[Any] | None = [] if type(items) is not list and type(start) in (int, float) else None
    for item in items:
        if numbers is not None and type(item) in (int, float, bool):
            numbers.append(item)
        else:
            start, numbers = (sum(numbers, start) if numbers else start) + item, None
    return sum(numbers, start) if numbers else start


@stands_in_for(math.prod)
def prod(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def shifted_range(start: int, stop: int, step: int = 1) -> list[int]:
    return [start + offset for offset in range(0, stop - start, step)]


def extreme(
    native: Callable[..., Any], beats: Callable[..., Any], candidates: Sequence[Any], key: Any, default: Any
) -> Any:
    if len(candidates) != 1 and default is not MISSING:
        fail_natively(functools.partial(native, default=None), *candidates)
    if not candidates:
        fail_natively(native)
    best: Any = MISSING
    best_rank: Any = MISSING
    for item in candidates[0] if len(candidates) == 1 else candidates:
        rank = item if key is None else key(item)
        if key is None and type(item) is type(best) and type(item) in (int, float):
            best = best_rank = native(best, item)
        elif best is MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is MISSING:
        return native(()) if default is MISSING else default
    return best


STAND_INS[max] = lambda *candidates, key=None, default=MISSING: extreme(max, operator.gt, candidates, key, default)
STAND_INS[min] = lambda *candidates, key=None, default=MISSING: extreme(min, operator.lt, candidates, key, default)


def order_of(ranks: Sequence[Any], reverse: bool) -> list[int]:
    """The indices that sort `ranks`, by binary insertion. For constants, the recorder calls `plain_order` instead."""
    order: list[int] = []
    for position, rank in enumerate(ranks):
        low, high = 0, len(order)
        while low < high:
            middle = (low + high) // 2
            before = ranks[order[middle]] < rank if reverse else rank < ranks[order[middle]]
            low, high = (low, middle) if before else (middle + 1, high)
        order.insert(low, position)
    return order


def plain_order(ranks: Sequence[Any], reverse: bool) -> list[int]:
    return sorted(range(len(ranks)), key=ranks.__getitem__, reverse=reverse)


@stands_in_for(sorted)
def sorted_(items: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(items)
    ranks = items if key is None else [key(item) for item in items]
    return [items[position] for position in order_of(ranks, reverse)]


@stands_in_for(list.sort)
def sort(items: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    list.__setitem__(items, slice(None), sorted_(list.copy(items), key=key, reverse=reverse))


@stands_in_for(functools.reduce)
def reduce(function: Callable[..., Any], items: Iterable[Any], total: Any = MISSING, /) -> Any:
    for item in items:
        total = item if total is MISSING else function(total, item)
    if total is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


PLACEHOLDER = getattr(functools, "Placeholder", MISSING)


@stands_in_for(functools.partial.__call__)
def call_partial(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = self.args
    if holes := [position for position, item in enumerate(given) if item is PLACEHOLDER]:
        if len(args) < len(holes):
            fail_natively(self, *args)
        given = [args[holes.index(at)] if at in holes else item for at, item in enumerate(given)]
    return self.func(*given, *args[len(holes) :], **{**self.keywords, **kwargs})


@stands_in_for(staticmethod.__call__)
def call_static(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.__func__(*args, **kwargs)


def pick(get: Callable[..., Any], keys: Sequence[Any]) -> Callable[..., Any]:
    return (lambda owner: get(owner, keys[0])) if len(keys) == 1 else lambda owner: tuple([get(owner, k) for k in keys])


STAND_INS[operator.itemgetter] = lambda *keys: pick(operator.getitem, keys)
STAND_INS[operator.attrgetter] = lambda *paths: pick(lambda owner, path: reduce(getattr, path.split("."), owner), paths)
STAND_INS[operator.methodcaller] = lambda name, /, *a, **k: lambda owner: getattr(owner, name)(*a, **k)
STAND_INS[operator.call] = lambda callee, /, *args, **kwargs: callee(*args, **kwargs)
STAND_INS[pow] = lambda base, exp: base**exp


@stands_in_for(vars)
def vars_(owner: Any, /) -> Any:
    if (attributes := getattr(owner, "__dict__", MISSING)) is MISSING:
        fail_natively(vars, None)
    return attributes


@stands_in_for(divmod)
def divmod_(left: Any, right: Any, /) -> Any:
    if type(left) in (int, float) and type(right) in (int, float) and right:
        return left // right, left % right
    return binary(left, right, "__divmod__", "__rdivmod__", None, "divmod()")


def get_annotations(obj: Any, **options: Any) -> Any:
    """For `inspect.signature`. From Python 3.12 on, the real one names `eval`, and so would always run natively."""
    usual = {"globals": None, "locals": None, "eval_str": False, "format": 1}
    if type(obj) is types.FunctionType and all(usual.get(name, MISSING) == it for name, it in options.items()):
        return dict(obj.__annotations__)
    return natively(functools.partial(inspect.get_annotations, **options), obj)


if sys.version_info >= (3, 12):
    STAND_INS[inspect.get_annotations] = get_annotations
