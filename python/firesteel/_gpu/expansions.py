"""Decomposes some of CUDA's fused operators into plain ones, which Firesteel can fuse with the work around them.

Each function has its operator's arguments. It runs on fake tensors, below autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def cudnn_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """cuDNN also gives memory that only its own gradient reads."""
    return *torch.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x: Tensor, gradient: Tensor, *rest: Any) -> Any:
    *statistics, epsilon, _ = rest
    return torch.ops.aten.native_batch_norm_backward.default(gradient, x, *statistics, True, epsilon, [True] * 3)


def fused_adam(
    parameters: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    is_decoupled: bool,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Like CUDA's kernel, this works in at least `float32`, and rounds each result once."""
    is_skipped = None if found_inf is None else found_inf.view(()) == 1

    def store(target: Tensor, value: Tensor) -> None:
        target.copy_(value if is_skipped is None else torch.where(is_skipped, target, value))

    for at, (parameter, step) in enumerate(zip(parameters, steps)):
        wide = torch.float64 if parameter.dtype is torch.float64 else torch.float32
        value, gradient, mean, square = (_cast(it[at], wide) for it in (parameters, gradients, means, squares))
        if grad_scale is not None:
            gradient = gradient / grad_scale.view(())
            store(gradients[at], gradient)
        gradient = -gradient if maximize else gradient
        if weight_decay and is_decoupled:
            value = value - value * (lr * weight_decay)
        elif weight_decay:
            gradient = gradient + value * weight_decay
        mean = mean * beta1 + gradient * (1 - beta1)
        square = square * beta2 + gradient * gradient * (1 - beta2)
        store(means[at], mean)
        store(squares[at], square)
        if amsgrad:
            square = torch.maximum(_cast(peaks[at], wide), square)
            store(peaks[at], square)
        first, second = (1 - torch.pow(beta, _cast(step.view(()), torch.float64)) for beta in (beta1, beta2))
        step_size = _cast(first.reciprocal() * lr, wide)
        store(parameter, value - step_size * mean / (square.sqrt() / _cast(second.sqrt(), wide) + eps))


def _cast(x: Tensor, dtype: torch.dtype) -> Any:
    return torch.ops.aten._to_copy.default(x, dtype=dtype)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "aten::cudnn_batch_norm": cudnn_batch_norm,
    "aten::cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "aten::_fused_adam_": functools.partial(fused_adam, is_decoupled=False),
    "aten::_fused_adamw_": functools.partial(fused_adam, is_decoupled=True),
}


def expand(name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    return EXPANSIONS[name.partition(".")[0]](*args, **kwargs or {})
