"""Stand-ins for the PyTorch functions that cannot be recorded as they are, or cannot be lowered on fake tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.basics import natively


def group_by_device_and_dtype(lists: Sequence[Sequence[Tensor]], with_indices: bool = False) -> dict[Any, Any]:
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[list[Tensor]], list[int]]] = {}
    for index, first in enumerate(lists[0]):
        members, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for member, tensors in zip(members, lists):
            member += tensors[index : index + 1]
        indices += [index] * with_indices
    return groups


def resampler(name: str) -> Callable[..., Any]:
    """A stand-in for `upsample_*` that computes the output sizes, since PyTorch's C++ cannot take symbolic ones."""

    def resample(input: Tensor, sizes: Any, *rest: Any) -> Any:
        overloads = getattr(torch.ops.aten, name)
        if not rest or not isinstance(factors := rest[-1], (list, tuple) if sizes is None else type(None)):
            return overloads(input, sizes, *rest)
        if sizes is None:
            pairs = zip(input.shape[2:], rest[-1], strict=True)
            sizes = [size * int(factor) if factor == int(factor) else int(size * factor) for size, factor in pairs]
        return overloads.default(input, sizes, *rest[:-1], *(factors or ()))

    return resample


def one_hot(tensor: Any, num_classes: int = -1) -> Any:
    """Adds the range check on class indices, which PyTorch leaves out for fake tensors."""
    if num_classes != -1 and isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64 and tensor.is_cpu:
        holds_everywhere((tensor >= 0) & (tensor < num_classes))
    return torch.ops.aten.one_hot(tensor, num_classes)


def check_with(error: type[Exception], condition: Any, message: Any) -> None:
    if not condition:
        raise error(message() if callable(message) else message or "Expected cond to be True, but got False.")


def holds_everywhere(condition: Tensor, message: Any = None) -> bool:
    """Whether all of `condition` is true, checked in the graph with no break. The caller must raise if it is not."""
    if torch._C._are_functorch_transforms_active():
        condition = torch._is_all_true(condition)  # Over the batches of `vmap` too.
    try:
        # Assert on the CPU. A failed assertion on an accelerator would make the device unusable for the process.
        torch._assert_async(condition.all() if condition.is_cpu else condition.all().cpu())
    except RuntimeError:
        return False
    return True


def asserted(condition: Tensor) -> bool:
    """The truth of a tensor in an `assert`. A run in which it is false is undone, and the call then raises eagerly."""
    is_plain = type(condition) is Tensor and (condition.is_cpu or condition.is_cuda)
    if is_plain and condition.numel() == 1 and not torch._C._are_functorch_transforms_active():
        return holds_everywhere(condition)
    return bool(condition)


def variable(*args: Any, **kwargs: Any) -> Any:
    requires_grad = kwargs.get("requires_grad", False)
    if (
        len(args) != 1
        or type(args[0]) is not Tensor
        or set(kwargs) - {"requires_grad"}
        or type(requires_grad) is not bool
    ):
        return natively(functools.partial(torch.autograd.Variable, **kwargs), *args)
    return args[0].detach() if not requires_grad else args[0].detach().requires_grad_()


def legacy_constructor(cls: Any, dtype: torch.dtype | None) -> Callable[..., Any]:
    """A stand-in for a class such as `torch.FloatTensor`, which takes either sizes or elements."""
    elements = (int,) if dtype is torch.int64 else (int, float)

    def construct(*args: Any, **kwargs: Any) -> Any:
        only = args[0] if len(args) == 1 and not kwargs else None
        device = "cpu" if dtype else torch._C._get_default_device()
        if type(only) is torch.Size and only or type(only) is int or len(args) > 1 and not kwargs:
            sizes = only if type(only) is torch.Size else args
            if all([type(size) is int for size in sizes]):
                return torch.empty(sizes, dtype=dtype, device=device)
        if type(only) is list and all([type(element) in elements for element in only]):
            return torch.tensor(only, dtype=dtype or torch.get_default_dtype(), device=device)
        return natively(functools.partial(cls, **kwargs), *args)

    return construct


def check_all_with(error: type[Exception], condition: Tensor, message: Any = None) -> None:
    check_with(error, holds_everywhere(condition), message)


def name_range(self: Any, name: str, args: Sequence[Any] | None = None) -> None:
    self.name, self.args, self.record, self._cuspy_external_id = name, args, None, None
    self.run_callbacks_on_exit = True


def skip_range(self: Any) -> Any:
    """Replaces `record_function.__enter__`, and opens no profiler range.

    After a graph break the real `__exit__` may run, so the flag tells it that there is nothing to close.
    """
    self.run_callbacks_on_exit = False
    return self


def leave_range(self: Any, *exception: Any) -> None:
    self.run_callbacks_on_exit = True


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
