"""Inlines a custom operator that is defined by one Python function of other operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.basics import MISSING
from firesteel._prelude.pytorch.segments import eagerly

CLASSES = {
    **{"int": (int,), "SymInt": (int,), "float": (float, int), "bool": (bool,), "str": (str,)},
    **{"number": (bool, int, float), "ScalarType": (torch.dtype,), "Device": (torch.device,)},
}


def is_only_composite(callee: Any) -> bool:
    """Whether the operator has one overload, whose one kernel is a `CompositeImplicitAutograd` in Python."""
    from firesteel._torch import custom, op_info, user_code

    overload, *others = op_info.overloads_of(callee)
    keys = [] if others or op_info.is_ordered(overload) else custom.python_keys(overload, user_code.KERNEL_KEYS)
    is_composite = keys in (["CompositeImplicitAutograd"], [""])
    return is_composite and not any(custom.has_kernel(overload, key) for key in user_code.BACKENDS)


def as_parameter(kind: str, value: Any) -> Any:
    """What the dispatcher makes of a value for a parameter of this type. `MISSING` for a rare conversion, or none."""
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return None if value is None else as_parameter(inner, value)
    if outer == "List":
        items = [as_parameter(inner, item) for item in value] if type(value) in (list, tuple, torch.Size) else [MISSING]
        return MISSING if any([item is MISSING for item in items]) else items
    if outer == "Tensor":
        return value if isinstance(value, Tensor) else MISSING
    if type(value) not in CLASSES.get(outer, ()):
        return MISSING
    return float(value) if outer == "float" else value


def is_default(value: Any, defaults: Sequence[Any]) -> bool:
    if not defaults or value is None or defaults[0] is None:
        return bool(defaults) and value is defaults[0]
    return (
        value == list(defaults[0]) if type(value) is list else type(value) is type(defaults[0]) and value == defaults[0]
    )


def kernel_arguments(parameters: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the dispatcher would pass, or None. It leaves out the defaults of keywords and of the last positions."""
    names = [name for name, _, is_keyword, _ in parameters if not is_keyword]
    given = {**dict(zip(names, args)), **kwargs}
    if len(given) != len(args) + len(kwargs):
        return None
    positional, named, needed = [], {}, 0
    for name, kind, is_keyword, defaults in parameters:
        value = as_parameter(kind, given.pop(name, defaults[0] if defaults else MISSING))
        if value is MISSING:
            return None
        if not is_keyword:
            positional.append(value)
        if not is_default(value, defaults):
            if is_keyword:
                named[name] = value
            else:
                needed = len(positional)
    return None if given else (positional[:needed], named)


def call_kernel(operator: Any, kernel: Callable[..., Any], schema: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`schema` holds each parameter's name, type, whether it is a keyword and its default, and the count of results."""
    parameters, count = schema
    if (arguments := kernel_arguments(parameters, args, kwargs)) is None:
        return eagerly("only the dispatcher can convert its arguments", operator, *args, **kwargs)
    result = kernel(*arguments[0], **arguments[1])
    results = as_parameter("List[Optional[Tensor]]", [result] if count == 1 else result)
    if results is MISSING or len(results) != count:
        raise RuntimeError("An operator's kernel has returned results that do not fit its schema.")
    return result if count == 1 else tuple(results)
