"""The inputs of an exported model, and which of their sizes are free."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from firesteel._export import tensors, trees

LARGEST_SIZE = 2**62


@dataclass(eq=False)
class Dim:
    """A size that may differ between calls."""

    name: str
    example: int
    min: int = 1
    max: int | None = None
    is_named: bool = True
    """If not, the user has said only that it varies, and it may turn out to be equal to another."""
    may_be_fixed: bool = False

    def allows(self, value: int) -> bool:
        return self.min <= value <= (self.max or value)


@dataclass(frozen=True)
class Extent:
    """One size of an input, which is `scale * dim + offset`."""

    dim: Dim | None
    scale: int = 1
    offset: int = 0

    def at(self, values: Mapping[Dim, int]) -> int:
        return self.offset if self.dim is None else self.scale * values[self.dim] + self.offset


@dataclass
class Input:
    name: str
    example: Tensor
    extents: list[Extent]


@dataclass
class Signature:
    parameters: list[dict[str, Any]] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)

    @property
    def dims(self) -> list[Dim]:
        return list({extent.dim: None for it in self.inputs for extent in it.extents if extent.dim is not None})

    def sizes(self, values: Mapping[Dim, int]) -> list[list[int]]:
        return [[extent.at(values) for extent in it.extents] for it in self.inputs]

    def replace(self, dim: Dim, other: Dim | None) -> None:
        """Makes `dim` equal to another free size, or fixes it at its example."""
        for it in self.inputs:
            for axis, extent in enumerate(it.extents):
                if extent.dim is dim:
                    it.extents[axis] = Extent(other) if other else Extent(None, offset=it.example.size(axis))

    def stored(self) -> dict[str, Any]:
        dims = self.dims

        def size(extent: Extent) -> Any:
            if extent.dim is None:
                return extent.offset
            return {"dim": dims.index(extent.dim), "scale": extent.scale, "offset": extent.offset}

        return {
            "dims": [{"name": dim.name, "min": dim.min, "max": dim.max} for dim in dims],
            "inputs": [
                {"name": it.name, "dtype": tensors.dtype_name(it.example), "sizes": list(map(size, it.extents))}
                for it in self.inputs
            ],
            "parameters": self.parameters,
        }


def bind(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments by name: those that can be passed by position, and then the others."""
    try:
        parameters = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:
        parameters = inspect.signature(lambda *args, **kwargs: None)
    bound = parameters.bind(*args, **kwargs)
    names = []
    for name, value in bound.arguments.items():
        is_variadic = parameters.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{index}" for index in range(len(value))] if is_variadic else [name]
    return dict(zip(names, bound.args)), bound.kwargs


def of_example(positional: Mapping[str, Any], keywords: Mapping[str, Any]) -> Signature:
    """The signature with every size fixed."""
    signature = Signature()

    def add(name: str, tensor: Tensor) -> int:
        example = tensors.require_plain(tensor, name).detach()
        if example.is_complex():
            raise TypeError(f"{name} is complex, which cannot be exported")
        signature.inputs.append(Input(name, example, [Extent(None, offset=size) for size in example.shape]))
        return len(signature.inputs) - 1

    for name, value in (*positional.items(), *keywords.items()):
        tree = trees.describe(value, name, add)
        signature.parameters.append({"name": name, "is_keyword_only": name in keywords, "value": tree})
    return signature


class Freeing:
    """Frees the sizes of a signature, as `torch.export` would."""

    def __init__(self, signature: Signature) -> None:
        self.inputs = {it.name: it for it in signature.inputs}
        self.dims: dict[str, Dim] = {}

    def free(self, it: Input, axis: int, name: str, bounds: Sequence[Any], scale: int = 1, offset: int = 0) -> Dim:
        size = it.example.size(axis)
        low, high = bounds
        high = None if high is None or high > LARGEST_SIZE else int(high)
        wanted = Dim(name, (size - offset) // scale, max(int(low or 0), 1, -((offset - 1) // scale)), high)
        dim = self.dims.setdefault(name, wanted)
        dim.min, dim.max = max(dim.min, wanted.min), min(filter(None, (dim.max, high)), default=None)
        it.extents[axis] = Extent(dim, scale, offset)
        if it.extents[axis].at({dim: dim.example}) != size:
            raise ValueError(f"size {axis} of {it.name} is {size}, which does not fit {name} = {dim.example}")
        if not dim.allows(dim.example):
            limits = f"from {dim.min} " + (f"to {dim.max}" if dim.max else "up")
            raise ValueError(f"{name} is {dim.example} in {it.name}, but its range is {limits}")
        return dim

    def by_specification(self, value: Any, name: str, wanted: Any) -> None:
        if wanted is None:
            return
        if isinstance(value, Tensor):
            if not isinstance(wanted, Mapping) and not (is_sequence(wanted) and len(wanted) == value.dim()):
                raise ValueError(f"dynamic_shapes for {name} must be a dict, or a tuple of {value.dim()} sizes")
            for axis, size in trees.children(wanted):
                if not isinstance(axis, int) or not -value.dim() <= axis < value.dim():
                    raise ValueError(f"dynamic_shapes names dimension {axis!r} of {name}, which has {value.dim()}")
                self.by_dim(self.inputs[name], axis % value.dim(), size)
            return
        parts = trees.named_children(value, name)
        if not parts and not is_sequence(value) and not isinstance(value, Mapping):
            raise ValueError(f"{name} is not a tensor, so it is fixed. Pass it as a tensor to let it vary.")
        keys = trees.fields_of(value) or [key for key, _ in trees.children(value)]
        for (path, part), own in zip(parts, matching(keys, wanted, name)):
            self.by_specification(part, path, own)

    def by_dim(self, it: Input, axis: int, size: Any) -> None:
        if isinstance(size, torch.export.Dim):
            root, line = getattr(size, "root", size), getattr(size, "fn", int)
            self.free(it, axis, root.__name__, (root.min, root.max), line(1) - line(0), line(0))
        elif isinstance(size, type(torch.export.Dim.AUTO)):
            kind = size.type.name
            if kind == "DYNAMIC" or kind == "AUTO" and it.example.size(axis) > 0:
                dim = self.free(it, axis, f"{it.name}.size({axis})", (size.min, size.max))
                dim.is_named, dim.may_be_fixed = False, kind == "AUTO"
        elif size is not None and size != it.example.size(axis):
            given = it.example.size(axis)
            raise ValueError(f"size {axis} of {it.name} in dynamic_shapes must be a Dim, None or {given}, not {size!r}")


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def matching(keys: Sequence[Any], wanted: Any, name: str) -> list[Any]:
    """The part of `dynamic_shapes` for each key. What a dict leaves out is fixed."""
    if is_sequence(wanted) and len(wanted) == len(keys):
        return list(wanted)
    if isinstance(wanted, Mapping) and set(wanted) <= set(keys):
        return [wanted.get(key) for key in keys]
    given = list(wanted) if isinstance(wanted, Mapping) else wanted
    raise ValueError(f"dynamic_shapes for {name} must be a tuple of {len(keys)} or a dict of {list(keys)}, not {given}")
