"""The journal, which records ordered operators and random draws so that code which runs again does not repeat them.

A `Journal` is a dispatch mode. In the first run it stores the outcome of each call with an effect. In a rerun it
answers the same calls from those entries, until the rerun has caught up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from firesteel._core import accelerator_states, generator_position, save_generators
from firesteel._torch.op_info import COLLECTIVES, is_ordered, mapped, may_draw, tensors_in, written

stack_length, stack_at = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at
push: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack
pop: Callable[[None], Any] = torch._C._pop_torch_dispatch_stack
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
CPU_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CompositeExplicitAutograd, COMPOSITE)
BERNOULLI = torch.ops.aten.bernoulli_.float
DROPOUT = torch.ops.aten.native_dropout.default


def under(mode: Any, overload: OpOverload, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs the operator's kernel for one dispatch key, with `mode` active so that it sees the kernel's own calls."""
    push(mode)
    try:
        return overload._op_dk(key, *args, **kwargs)
    finally:
        pop(None)


class Call:
    """A journal entry. The base class stands for a call that had no effect, which a rerun simply makes again."""

    has_effect = is_ordered = is_wound_back = False
    kept: Any = None
    generator: torch.Generator | None = None

    def __init__(self, overload: OpOverload) -> None:
        self.overload = overload

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.overload(*args, **kwargs)


class Mask(Call):
    """A Program's own Bernoulli draws for dropout. A private generator in the same state repeats them."""

    has_effect = True

    def __init__(self, state: Any) -> None:
        self.overload, self.state = BERNOULLI, state

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return BERNOULLI(*args, **{**kwargs, "generator": self.state.new_generator()})


class Dropout(Call):
    """An accelerator's fused dropout. Its mask is enough to repeat it."""

    has_effect = True

    def __init__(self, mask: Tensor) -> None:
        self.overload, self.mask = DROPOUT, mask.clone()

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source, chance, *_ = args
        return source * self.mask * (0.0 if chance == 1 else 1 / (1 - chance)), self.mask.clone()


class RecordedEffect(Call):
    """A call with an effect: its result or exception, and the values that it wrote to its arguments."""

    has_effect = True

    def __init__(self, overload: OpOverload, targets: list[Tensor], result: Any, error: Exception | None) -> None:
        self.overload, self.error, self.is_ordered = overload, error, is_ordered(overload)
        places = {id(target): at for at, target in enumerate(targets)}
        self.contents = [target.bool() if overload is BERNOULLI else target.clone() for target in targets]
        self.kept = mapped(lambda it: Target(places[id(it)]) if id(it) in places else it.clone(), result)
        # If the generators are wound back, a replay must still leave them as the real call did.
        self.restore_generators = save_generators() if self.is_ordered else None

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        targets = written(self.overload, args, kwargs)
        for target, contents in zip(targets, self.contents):
            target.copy_(contents)
        if self.is_wound_back and self.restore_generators:
            self.restore_generators()
        if self.error is not None:
            raise self.error
        return restored(self.kept, targets)


class Collective(Call):
    """A Program's collective, whose result is not copied. The Program waits for it, and does not overwrite it."""

    has_effect = is_ordered = True

    def __init__(self, overload: OpOverload, result: Any) -> None:
        self.overload, self.kept = overload, result

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return mapped(torch.clone, self.kept)


class Target(int):
    """A placeholder for a result that is one of the written arguments. Its value is the index among those."""


def restored(kept: Any, targets: list[Tensor]) -> Any:
    if isinstance(kept, (list, tuple)):
        return type(kept)(restored(item, targets) for item in kept)
    return targets[kept] if type(kept) is Target else mapped(torch.clone, kept)


class Mode:
    supports_higher_order_operators = True
    is_infra_mode = ignore_compile_internals = staticmethod(bool)


class PrivateDraws(Mode):
    """A dispatch mode under which draws on the CPU come from a copy of the default generator."""

    def __init__(self) -> None:
        self.generator = torch.default_generator.clone_state()

    def __torch_dispatch__(
        self,
        overload: OpOverload,
        types: Sequence[Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        devices = [tensor.device for tensor in tensors_in(args)] + [kwargs.get("device") or torch.device("cpu")]
        if not may_draw(overload) or overload.namespace != "aten" or any(it.type != "cpu" for it in devices):
            return overload(*args, **kwargs)
        names = [parameter.name for parameter in overload._schema.arguments]
        if "generator" not in names:
            keys = [it for it in CPU_KEYS if overload.has_kernel_for_dispatch_key(it)]
            return under(self, overload, keys[0], args, kwargs) if keys else overload(*args, **kwargs)
        return overload(*args[: names.index("generator")], **{**kwargs, "generator": self.generator})


class Journal(Mode):
    """A dispatch mode that answers calls with effects from its entries. Past the last entry, it runs and records them.

    With `is_shared`, other threads may be drawing, so no generator can be wound back and all draws are recorded.
    Otherwise only those of the CPU's default generator are. With `is_rerun`, nothing more is recorded once the
    journal has caught up.
    """

    def __init__(self, calls: Iterable[Call] = (), is_shared: bool = False, is_rerun: bool = False) -> None:
        self.calls, self.position, self.is_shared, self.is_rerun = list(calls), 0, is_shared, is_rerun

    def __torch_dispatch__(
        self,
        overload: OpOverload,
        types: Sequence[Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        is_behind, kwargs = self.is_behind(), kwargs or {}
        if is_behind and getattr(overload, "_name", "") == "c10d::allreduce_":
            return self.reduce_in_place(args[0])
        if self.is_rerun and not is_behind or not (may_draw(overload) or is_ordered(overload)):
            return overload(*args, **kwargs)
        # In inference mode a composite operator arrives undecomposed, but a Program has journalled the calls inside it.
        if overload.has_kernel_for_dispatch_key(COMPOSITE) and not is_ordered(overload):
            return under(self, overload, COMPOSITE, args, kwargs)
        return self.perform(overload, args, kwargs)

    def is_behind(self) -> bool:
        """Whether any recorded effect has yet to be replayed."""
        return any(self.calls[at].has_effect for at in range(self.position, len(self.calls)))

    def find(self, overload: OpOverload) -> int | None:
        """The index of the next entry for `overload`, or `None` if another effect comes first.

        Entries without effects may be skipped, since a Program and eager make different calls of that kind.
        """
        for at in range(self.position, len(self.calls)):
            if self.calls[at].overload is overload:
                return at
            if self.calls[at].has_effect:
                break
        return None

    def perform(
        self, overload: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], is_for_program: bool = False
    ) -> Any:
        if (found := self.find(overload)) is not None:
            self.position = found + 1
            # A generator that the function makes is a new one in a rerun, and has to draw for itself.
            if self.calls[found].generator is None or is_same(self.calls[found].generator, generator_in(args, kwargs)):
                return self.calls[found].repeat(args, kwargs)
            return overload(*args, **kwargs)
        before, result, error = self.generator_positions(), None, None
        try:
            result = overload(*args, **kwargs)
        except Exception as raised:
            error = raised
        if overload.namespace.startswith(COLLECTIVES):
            if is_for_program and error is None and not overload._schema.is_mutable:
                self.note(Collective(overload, result))
                return result
            mapped(torch.ops._c10d_functional.wait_tensor, result)
        generator = generator_in(args, kwargs) if self.is_shared else None
        has_drawn = generator is not None or self.generator_positions() != before
        if has_drawn and overload is DROPOUT and result is not None:
            self.note(Dropout(result[1]))
        elif has_drawn or is_ordered(overload):
            self.note(RecordedEffect(overload, written(overload, args, kwargs), result, error))
            self.calls[self.position - 1].generator = generator
        else:
            self.note(Call(overload))
        if error is not None:
            raise error
        return result

    def copy_exposed(self, outputs: Sequence[Tensor]) -> None:
        """Copies the results of collectives that are a Program's outputs, since later steps may overwrite those."""
        storages = {output.untyped_storage()._cdata for output in outputs}
        for call in self.calls:
            if type(call) is Collective:
                call.kept = mapped(lambda it: it.clone() if it.untyped_storage()._cdata in storages else it, call.kept)

    def generator_positions(self) -> list[object]:
        states = (accelerator_states() or {}) if self.is_shared else {}
        return [generator_position(), *(state.tolist() for state in states.values())]

    def note(self, entry: Call) -> None:
        self.calls.insert(self.position, entry)
        self.position += 1

    def note_bernoulli(self, state: Any) -> None:
        self.note(Mask(state))

    def rewind(self, position: int, is_wound_back: bool) -> None:
        """Goes back to `position`. If the generators were wound back too, draws are dropped and will be made again."""
        self.position = position
        if is_wound_back:
            self.calls[position:] = [recorded for recorded in self.calls[position:] if recorded.is_ordered]
            for recorded in self.calls[position:]:
                recorded.is_wound_back = True

    def reduce_in_place(self, tensors: list[Tensor]) -> Any:
        """Answers an in-place `dist.all_reduce` from the next recorded effect.

        A recording replaces that call with the functional collective, but a rerun in plain Python makes the original.
        """
        while not self.calls[self.position].has_effect:
            self.position += 1
        tensors[0].copy_(self.calls[self.position].kept)
        self.position += 1
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(tensors)
        return tensors, torch._C._distributed_c10d._create_work_from_future(done).boxed()

    def since(self, position: int) -> Journal:
        return Journal(self.calls[position:])

    def begin_rerun(self) -> int:
        """Pushes a rerun of this journal on the thread's mode stack, if it has effects to replay.

        It replaces an earlier rerun, and takes over that one's remaining entries. Returns how much the stack has grown.
        """
        if not self.is_behind():
            return 0
        earlier = [pop(None)] if is_rerunning() else []
        push(Journal(self.calls + [recorded for it in earlier for recorded in it.calls[it.position :]], is_rerun=True))
        return 1 - len(earlier)


def generator_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def is_same(first: Any, second: Any) -> bool:
    """Whether two objects stand for one generator. The dispatcher may wrap it anew for each call."""
    return second is not None and first._cdata == second._cdata


def is_rerun(mode: Any) -> bool:
    return type(mode) is Journal and mode.is_rerun


def is_rerunning() -> bool:
    return stack_length() > 0 and is_rerun(stack_at(stack_length() - 1))


def end_rerun_if_caught_up() -> bool:
    """Ends a rerun that has caught up, and says whether there was one."""
    return is_rerunning() and not stack_at(stack_length() - 1).is_behind() and pop(None) is not None


def end_rerun() -> None:
    """Removes the rerun from the mode stack, and keeps any modes that the user's code has left above it."""
    above = []
    while not is_rerun(mode := pop(None)):
        above.append(mode)
    for mode in reversed(above):
        push(mode)


def is_watched() -> bool:
    """Whether one of the user's dispatch modes is active. Such a mode expects to see eager's operators."""
    return any(type(stack_at(depth)) is not Journal for depth in range(stack_length()))
