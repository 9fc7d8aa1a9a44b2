"""Lets a Program call CUDA's fused attention operators, and their gradients.

Beside their tensors they give numbers, and a generator's state in a dtype or on a device that a Graph cannot have. In
a Graph the numbers are left out, and each part of that state is an `int64` tensor on the operands' device.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Any]

PREFIX = "aten::_scaled_dot_product_"
MOST_ORIGINALS = 1024

_originals: collections.OrderedDict[int, tuple[Tensor, Tensor]] = collections.OrderedDict()
"""The latest parts of states that were sent to a device, by their address there, so that a backward need not wait to
fetch them. An entry holds the copy too, so that no other tensor gets its address."""


def _state(part: Tensor | None, query: Tensor, dropout: float, sizes: tuple[int, ...] = ()) -> Tensor:
    if part is not None and part.device == query.device:
        return part.view(torch.int64).view(sizes)
    if part is not None and dropout:
        copy = part.to(query.device, non_blocking=True)
        _originals[copy.data_ptr()] = part, copy
        if len(_originals) > MOST_ORIGINALS:
            _originals.popitem(last=False)
        return copy
    return query.new_empty(sizes, dtype=torch.int64)


def _on_cpu(part: Tensor) -> Tensor:
    original = _originals.get(part.data_ptr())
    return part.cpu() if original is None else original[0]


def flash_attention(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    result, statistics, *_, state, unused, _ = operator(*args, **kwargs)
    query, dropout = args[0], args[3]
    return result, statistics, _state(state, query, dropout, (2,)), _state(unused, query, 0)


def flash_attention_backward(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    return operator(*args[:-2], *(part.view(torch.uint64) for part in args[-2:]), **kwargs)


def cudnn_attention(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    result, statistics, *_, seed, offset, _ = operator(*args, **kwargs)
    return result, statistics, *(_state(part, args[0], args[5]) for part in (seed, offset))


def efficient_attention(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    result, statistics, seed, offset = operator(*args, **kwargs)
    return result, statistics, *(_state(part, args[0], args[5]) for part in (seed, offset))


def efficient_attention_backward(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Outside a CUDA graph, this operator reads the state on the CPU, if it has dropout."""
    state, dropout = args[7:9], args[9]
    if dropout and not torch.get_device_module(args[0].device).is_current_stream_capturing():
        state = tuple(_on_cpu(part) for part in state)
    return operator(*args[:7], *state, *args[9:], **kwargs)


ADAPTERS = {
    PREFIX + adapter.__name__: adapter
    for adapter in (
        flash_attention,
        flash_attention_backward,
        cudnn_attention,
        efficient_attention,
        efficient_attention_backward,
    )
}


def adapted(name: str, operator: Operator) -> Operator:
    """The function that a Program calls for the operator of this name. It gets every argument of the schema."""
    return functools.partial(ADAPTERS[name], operator) if name in ADAPTERS else operator
