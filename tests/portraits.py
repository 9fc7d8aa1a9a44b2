"""Outcomes of Python programs in a form that can be compared."""

import collections
import enum
import functools
import re
import types

import numpy
import torch


def portrait(value, seen):
    """All that a caller can find out about a result, as text that compares across runs."""
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, str | bytes | int | float | complex | range | enum.Enum | numpy.generic | None):
        return re.sub(r" at 0x\w+", "", repr(value))
    if type(value) is not tuple:
        if id(value) in seen:
            return f"#{seen[id(value)][0]}"
        seen[id(value)] = len(seen), value
    if isinstance(value, numpy.ndarray | torch.Tensor):
        parts = [str(value.dtype), value.tolist()]
    elif isinstance(value, BaseException):
        parts = [value.args, str(value), value.__cause__, value.__context__, value.__suppress_context__]
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, list | tuple | collections.deque):
        parts = list(value)
    elif isinstance(value, collections.abc.Iterator):
        return f"iter({', '.join([portrait(item, seen) for item in value])})"
    elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
        parts = [getattr(value, name, None) for name in ("__qualname__", "__doc__", "__annotations__")] + [value()]
    else:
        parts = [getattr(value, name, "unset") for name in getattr(value, "__slots__", ())]
    parts += getattr(value, "__dict__", {}).items()
    return f"{type(value).__name__}({', '.join([portrait(part, seen) for part in parts])})"


def caught(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error
