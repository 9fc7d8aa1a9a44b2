"""The array library through which an exported model takes and gives PyTorch's tensors. See `crates/model-py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def require_plain(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if not value.is_cpu or value.layout != torch.strided or value.is_nested or is_wrapper:
        raise TypeError(f"{name} must be an ordinary dense tensor on the CPU")
    return value


def read(value: Any, name: str) -> tuple[Tensor, str, Sequence[int], int]:
    tensor = require_plain(value, name).resolve_neg().contiguous()
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name} has no memory")
    return tensor, dtype_name(tensor), tensor.shape, tensor.data_ptr()


def wrap(memory: Any, dtype: str, sizes: Sequence[int]) -> Tensor:
    if 0 in sizes:
        return torch.empty(sizes, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(sizes)
