"""Lowers one call of the model to a variant: a graph, and where each of its inputs and symbols comes from."""

import itertools
import json
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _core
from firesteel._controls import mark_dynamic, set_stance
from firesteel._export import tensors, trees
from firesteel._export.subject import Point, Subject

Line = tuple[str, int]

# The recorder may need a call for set-up and one that it discards, before the one that it keeps.
MOST_CALLS = 5


def refusal(subject: Subject, reason: str, line: Line = ("", 0)) -> _core.GraphBreakError:
    file, number = line
    source = linecache.getline(file, number).strip()
    place = f'\n  File "{file}", line {number}\n    {source}'.rstrip() if file not in ("", __file__) else ""
    return _core.GraphBreakError(f"Firesteel cannot export {subject.name}: {reason}.{place}")


def shared_state(subject: Subject, name: str, line: Line) -> _core.GraphBreakError:
    return refusal(subject, f"it overwrites {name}, which shares memory with another of its tensors", line)


def without_advice(subject: Subject, error: _core.GraphBreakError) -> _core.GraphBreakError:
    """Restates a graph break. Its last line and its first frame are about compiling, not about the model."""
    reason, *frames = str(error).splitlines()
    own = [line for line in frames[2:] if line.startswith(" ")]
    return _core.GraphBreakError("\n".join([f"Firesteel cannot export {subject.name}. {reason}", *own]))


class Weights:
    """The tensors that graphs read from outside. Those with the same memory are one weight."""

    def __init__(self, model: object) -> None:
        self.by_name: dict[str, Tensor] = {}
        self.names: dict[Any, str] = {}
        is_module = isinstance(model, torch.nn.Module)
        named = itertools.chain(model.named_parameters(), model.named_buffers()) if is_module else ()  # type: ignore[attr-defined]
        self.own_names = {id(tensor): name for name, tensor in named}

    def add(self, tensor: Tensor) -> str:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        span = span if tensor.numel() else 0
        key = tensor.data_ptr(), span, tensor.dtype
        if key not in self.names:
            name = self.own_names.get(id(tensor), f"constant:{len(self.names)}")
            self.names[key] = name
            self.by_name[name] = tensor.detach() if tensor.is_contiguous() else tensor.detach().as_strided([span], [1])
        return self.names[key]

    def overlaps_another(self, name: str) -> bool:
        spans = {name: (start, start + span * dtype.itemsize) for (start, span, dtype), name in self.names.items()}
        start, end = spans.pop(name)
        return any(other_start < end and start < other_end for other_start, other_end in spans.values())


def call_and_copy(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The copies are the graph's outputs, since a result may be a view, an input or another result."""
    result = model(*args, **kwargs)
    return result, [tensor.clone(memory_format=torch.contiguous_format) for tensor in trees.leaves(result)]


def lower(subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_core.Lowered, Any]:
    """Gives the lowered call, and what `call_and_copy` returned."""
    exporter = _core.Exporter()
    compiled = _core.Compiled(call_and_copy, exporter.backend(), True, False, recompile_limit=MOST_CALLS)
    for _ in range(MOST_CALLS):
        try:
            with set_stance("default"):
                returned = compiled(subject.model, args, kwargs)
        except _core.GraphBreakError as error:
            raise without_advice(subject, error) from None
        finally:
            subject.state.restore()
        outcome = exporter.take()
        if isinstance(outcome, tuple):
            raise refusal(subject, *outcome)
        if outcome is not None:
            return outcome, returned
    raise refusal(subject, "its calls cannot be repeated from a recording; `FIRESTEEL_LOGS=recompiles` shows why")


class Variant:
    def __init__(self, subject: Subject, point: Point, weights: Weights) -> None:
        self.point = point
        args, kwargs = subject.arguments(point)
        inputs = trees.leaves((args, kwargs))
        for tensor, it in zip(inputs, subject.signature.inputs):
            mark_dynamic(tensor, [axis for axis, extent in enumerate(it.extents) if extent.dim])
        lowered, (result, copies) = lower(subject, args, kwargs)

        self.outputs: list[str] = []
        self.result = trees.describe(result, "result", self.add_output)
        self.conditions = lowered.conditions
        positions = {id(tensor): position for position, tensor in enumerate(inputs)}
        if any(id(tensor) not in positions for tensor, _ in lowered.symbols):
            raise refusal(subject, "a tensor of the model is marked as dynamic")
        read = [torch.zeros((), dtype=torch.float64, device="cpu") if it is None else it for it in lowered.inputs]
        sources = [{"input": positions[id(it)]} if id(it) in positions else {"weight": weights.add(it)} for it in read]
        self.state: dict[str, Line] = {}
        for position, line in lowered.writes.items():
            if id(read[position]) in positions:
                name = subject.signature.inputs[positions[id(read[position])]].name
                raise refusal(subject, f"it has a side effect: it overwrites its input {name}", line)
            if read[position].untyped_storage() not in subject.state.initial:
                raise refusal(subject, "it overwrites a tensor only while it is compiled", line)
            name = weights.add(read[position])
            if sources.count({"weight": name}) > 1:
                raise shared_state(subject, name, line)
            self.state[name] = line
        outputs = list(map(id, lowered.outputs))
        self.stored: dict[str, Any] = {
            "graph": lowered.text([outputs.index(id(copy)) for copy in copies]),
            "sources": sources,
            "symbols": [(positions[id(tensor)], axis) for tensor, axis in lowered.symbols],
        }
        self.misfit = _core.Variant(json.dumps(self.stored)).misfit

    def add_output(self, name: str, tensor: Tensor) -> int:
        if tensors.require_plain(tensor, name).is_complex():
            raise TypeError(f"{name} is complex, which cannot be exported")
        self.outputs.append(name.removeprefix("result."))
        return len(self.outputs) - 1
