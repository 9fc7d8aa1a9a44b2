"""Stand-ins that keep a launch of the user's Triton kernel in the graph, as a call of an operator."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.basics import natively


def with_grid(kernel: Any, grid: Any) -> Any:
    """Replaces `kernel[grid]`."""
    return types.MethodType(launch_kernel, (kernel, grid))


def launch_kernel(target: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    kernel, grid = target
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def plan_launch(kernel: Any, *form: Any) -> Any:
    """Guards call this. See `_gpu/users_kernels.py`, which is imported only once a program launches a kernel."""
    from firesteel._gpu import users_kernels

    return users_kernels.plan(kernel, form)


def launch_in_graph(target: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> None:
    kernel, grid = target
    given = [*enumerate(args), *kwargs.items()]
    form: list[Any] = []
    for key, value in given:
        is_tensor = type(value) is Tensor or type(value) is torch.nn.Parameter
        is_number = type(value) is int or type(value) is float
        form += [key, "tensor" if is_tensor else "number" if is_number else "constant"]
        form.append(None if is_tensor or is_number else value)
    plan = plan_launch(kernel, *form)
    if plan is None:
        natively(functools.partial(launch_kernel, target, *args, **kwargs))
        return
    site, names, written, configs = plan
    values = [value for _, value in given]
    grids = []
    for config in configs:
        sizes = grid({**dict(config), **dict(zip(names, values))}) if callable(grid) else grid
        grids += [*sizes, 1, 1][:3]
    kinds = form[1::3]
    # Autograd sees nothing of a launch.
    tensors = [(at, value.detach()) for at, value in enumerate(values) if kinds[at] == "tensor"]
    getattr(torch.ops.firesteel, f"launch_{len(written)}")(
        site,
        grids,
        [value for at, value in enumerate(values) if kinds[at] == "number"],
        [tensor for at, tensor in tensors if at not in written],
        *[tensor for at, tensor in tensors if at in written],
    )
