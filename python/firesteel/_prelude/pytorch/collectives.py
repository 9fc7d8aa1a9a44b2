"""Stand-ins that keep the calls of `torch.distributed` in the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.basics import (
    MISSING,
)


def awaited(tensor: Tensor) -> Any:
    """Replaces eager's lazy tensor, whose operations could not be compiled. A Program delays the wait by itself."""
    return torch.ops._c10d_functional.wait_tensor.default(tensor)


def reduction_name(op: Any) -> str:
    names = "SUM", "AVG", "PRODUCT", "MIN", "MAX"
    return next((name.lower() for name in names if op is getattr(torch.distributed.ReduceOp, name)), "")


def group_name(group: Any) -> str:
    """The group's name, or "" if this rank is outside the group or collectives are being coalesced."""
    c10d = torch.distributed.distributed_c10d
    group = c10d.GroupMember.WORLD if group is None else group
    return group.group_name if isinstance(group, c10d.ProcessGroup) and not c10d._world.pg_coalesce_state else ""


def all_reduce(tensor: Tensor, op: Any = MISSING, group: Any = None, async_op: bool = False, **options: Any) -> Any:
    """Replaces `dist.all_reduce` with the functional collective, which can stay in the graph.

    Other ranks cannot tell the two apart.
    """
    op = torch.distributed.ReduceOp.SUM if op is MISSING else op
    is_plain = type(tensor) is torch.Tensor and not (async_op or options or tensor.requires_grad or tensor.is_complex())
    if not (is_plain and (reduction := reduction_name(op)) and (name := group_name(group))):
        return communicate(torch.distributed.all_reduce, tensor, op, group, async_op, **options)
    tensor.data.copy_(awaited(torch.ops._c10d_functional.all_reduce.default(tensor, reduction, name)))


def communicate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
