"""Records calls on jagged nested tensors as calls on their dense values, whose first dimension holds all the rows.

That covers calls which treat each row alone. A result becomes a jagged tensor again in a run only if it outlives the
graph. Any other call runs eagerly between two graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.pytorch.segments import eagerly

ELEMENTWISE = frozenset(
    """abs add clamp cos div elu erf exp gelu leaky_relu log log1p mul neg pow reciprocal relu rsqrt sigmoid silu sin
    softplus sqrt square sub tanh truediv""".split()
)
FIELDS = frozenset("dtype device is_cpu is_cuda requires_grad is_floating_point".split())


def jagged_values(tensor: Any) -> Tensor | None:
    """The values of a jagged tensor with no gaps between its rows, or None. The recorder has guards call this."""
    if tensor._lengths is not None or tensor._ragged_idx != 1 or not tensor._values.is_contiguous():
        return None
    if not tensor.requires_grad:
        return None if tensor._values.requires_grad else tensor._values
    with torch.enable_grad():
        return None if torch.is_inference_mode_enabled() else tensor.values()


def jagged_parts(tensor: Any) -> Any:
    """The recorder implements this."""
    return None


def jagged(values: Tensor, like: Any) -> Any:
    if not values.requires_grad:
        return type(like)(values, like._offsets, _metadata_cache=like._metadata_cache)
    bounds = {"min_seqlen": like._maybe_min_seqlen, "max_seqlen": like._maybe_max_seqlen}
    with torch.enable_grad():
        return torch.nested.nested_tensor_from_jagged(values, like._offsets, **bounds)


def is_subclass(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not Tensor and type(value) is not torch.nn.Parameter


def keeps_rows_apart(name: str, values: Tensor, others: Sequence[Any], is_first: bool, options: Any) -> bool:
    """Whether the call does the same on the values. `others` are its positional arguments that are not jagged."""
    dense = [it for it in (*others, *options.values()) if isinstance(it, Tensor)]
    if name in ELEMENTWISE:
        return all([it.dim() < values.dim() for it in dense]) and "out" not in options
    if not is_first or not others or values.dim() < 2:
        return False
    if name in ("layer_norm", "rms_norm"):
        return type(others[0]) is not int and len(others[0]) < values.dim()
    if name == "softmax":
        return type(others[0]) is int and -values.dim() < others[0] < 0
    return name in ("linear", "matmul") and values.dim() == 2 and len(dense) > 0 and dense[0].dim() == 2


def on_jagged(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    name = callee.__name__
    name = callee.__self__.__name__ if name == "__get__" else name.strip("_") if name.endswith("__") else name  # type: ignore[attr-defined]
    parts = [jagged_parts(it) for it in args if is_subclass(it)]
    if parts and None not in parts and not any([is_subclass(it) for it in kwargs.values()]):
        values, like = parts[0]
        others, is_first = [it for it in args if not is_subclass(it)], is_subclass(args[0])
        if name in FIELDS and len(args) == 1:
            return callee(values)
        if name in ("is_nested", "layout", "dim", "ndim"):
            return True if name == "is_nested" else torch.jagged if name == "layout" else values.dim() + 1
        if name == "size" and len(others) == 1 and type(others[0]) is int and -values.dim() < others[0] < 0:
            return values.size(others[0])
        if name == "_nested_get_values":
            return values.view_as(values)
        if name == "dropout" and len(others) == 2 and not others[1]:
            return jagged(values.clone(), like)
        are_alike = all([it.dim() == values.dim() and other._offsets is like._offsets for it, other in parts])
        is_alone = len(parts) == 1 or name in ELEMENTWISE
        if are_alike and is_alone and keeps_rows_apart(name, values, others, is_first, kwargs):
            rows = iter(parts)
            return jagged(callee(*[next(rows)[0] if is_subclass(it) else it for it in args], **kwargs), like)
    return eagerly("it takes a jagged tensor, and does not treat each row alone", callee, *args, **kwargs)
