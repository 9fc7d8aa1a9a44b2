"""Helpers for the tests that need a device."""

import firesteel
import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def once_compiled(step, *args, calls=4):
    """The result of a call that comes after the kernels of both the forward and the backward are ready."""
    for _ in range(calls - 1):
        step(*args)
        assert firesteel.wait_for_kernels(timeout=300)
    return step(*args)


def assert_close(got, want, tolerance=1e-4):
    places = [[it.device for it in tree_leaves(tree) if isinstance(it, torch.Tensor)] for tree in (got, want)]
    assert places[0] == places[1]
    got, want = tree_map_only(torch.Tensor, lambda it: it.detach().cpu(), (got, want))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def randn(device, *shape, grad=False):
    return torch.randn(shape).to(device).requires_grad_(grad)


def copies_in(step, *args):
    """The sizes of each tensor that a call copies, apart from those within ATen's other operators."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiled:
        step(*args)

    def is_nested(event):
        return bool(parent := event.cpu_parent) and (parent.name.startswith("aten::") or is_nested(parent))

    copies = [event for event in profiled.events() if event.name in ("aten::clone", "aten::copy_")]
    return [event.input_shapes[0] for event in copies if not is_nested(event)]
