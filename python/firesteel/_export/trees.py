"""Takes nested arguments and results apart, and describes their nesting as `Tree` in `crates/model` does."""

import copy
import dataclasses
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from firesteel.pytree import is_namedtuple, is_structseq

MOST_NESTED = 24


def fields_of(value: Any) -> list[str] | None:
    """The names of the parts of a named tuple or a dataclass."""
    if is_namedtuple(value):
        return list(value._fields)
    if is_structseq(value):
        return list(value.__match_args__)
    if not dataclasses.is_dataclass(value):
        return None
    return list(value) if isinstance(value, Mapping) else [field.name for field in dataclasses.fields(value)]


def children(value: Any) -> list[tuple[Any, Any]]:
    """The keys and parts of a container. Anything else has none."""
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    return [(name, getattr(value, name)) for name in fields_of(value) or ()]


def leaves(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for _, child in children(value) for leaf in leaves(child)]


def named_children(value: Any, name: str) -> list[tuple[str, Any]]:
    """The parts of a container, each with the expression that reads it."""
    parts, fields = children(value), fields_of(value)
    if fields is None:
        return [(f"{name}[{key!r}]", child) for key, child in parts]
    return [(f"{name}.{field}", child) for field, (_, child) in zip(fields, parts)]


def replace_leaves(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of the containers in `value`, with the next of `tensors` in the place of each tensor."""
    if isinstance(value, Tensor):
        return next(tensors)
    parts = [(key, replace_leaves(child, tensors)) for key, child in children(value)]
    if is_namedtuple(value):
        return type(value)(*(part for _, part in parts))
    if isinstance(value, tuple):
        return type(value)([part for _, part in parts])
    twin = copy.copy(value)
    for key, part in parts:
        if isinstance(twin, (list, Mapping)):
            twin[key] = part  # type: ignore[index]
        else:
            object.__setattr__(twin, key, part)
    return twin


def describe(value: Any, name: str, add_tensor: Callable[[str, Tensor], int], depth: int = 0) -> Any:
    """The tree of `value`, ready for JSON. `add_tensor` gives each tensor its position."""
    if isinstance(value, Tensor):
        return {"tensor": add_tensor(name, value)}
    if depth == MOST_NESTED:
        raise ValueError(f"{name} is nested more than {MOST_NESTED} deep")
    trees = [describe(child, path, add_tensor, depth + 1) for path, child in named_children(value, name)]
    if (fields := fields_of(value)) is not None:
        pairs = list(zip(fields, trees))
        return {"named_tuple": [type(value).__name__, pairs]} if isinstance(value, tuple) else {"record": pairs}
    if isinstance(value, (tuple, list)):
        return {"tuple" if isinstance(value, tuple) else "list": trees}
    if isinstance(value, Mapping):
        return {"dict": [(constant(key, f"a key of {name}"), tree) for key, tree in zip(value, trees)]}
    return {"constant": constant(value, name)}


def constant(value: Any, name: str) -> Any:
    if value is None:
        return "none"
    if type(value) is float:
        return {"float": int.from_bytes(struct.pack("<d", value), "little")}
    if type(value) in (bool, str) or type(value) is int and value.bit_length() < 64:
        return {type(value).__name__: value}
    raise TypeError(
        f"{name} is a {type(value).__name__}, which cannot be exported. A model may take and give tensors, numbers, "
        "strings and None, in tuples, lists, dicts and dataclasses."
    )
