"""The classes, attributes and settings of PyTorch that the recorder and its guards look at."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

TENSOR_BASE: Any = torch._C.TensorBase
UNIQUE_CLASSES = (
    torch._C._SDPBackend,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
)
GENERATOR = torch.Generator
ASSERTIONS = (torch._check, torch._check_index, torch._check_value)
VALUE_CLASSES = (torch.device, torch.finfo, torch.iinfo)
LEAF_FIELDS = (TENSOR_BASE.grad_fn, TENSOR_BASE._backward_hooks, TENSOR_BASE._post_accumulate_grad_hooks)
DYNAMIC_MARKS = ("_firesteel_dynamic", "_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")
STATIC_MARKS = ("_firesteel_static", "_dynamo_static_indices")
CONSTANT_RESULT_MARKS = ("_firesteel_constant", "_dynamo_marked_constant")
ALLOWED_IN_GRAPH: dict[int, Callable[..., Any]] = {}
FORWARD_MODE = vars(torch.autograd.forward_ad), "_current_level"


def current_device() -> Any:
    return torch._C._accelerator_getDeviceIndex()


def leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


def aten_name(callee: Any) -> str:
    """The name of an operator of `torch.ops`, or "" if it is `_print` or is not ATen's."""
    space, name = getattr(callee, "_overloadpacket", callee)._qualified_op_name.split("::")
    return name if space == "aten" and name != "_print" else ""
