"""The calls into Triton and CUDA. This package is imported only when a region needs it."""

import importlib.util
import os
from typing import Any

import torch

from firesteel import _logs
from firesteel._gpu.attention import adapted as adapted
from firesteel._gpu.expansions import expand as expand

OLDEST_CAPABILITY = (8, 0)

_backends: dict[tuple[torch.device, bool], Any] = {}


def backend(device: torch.device, needs_triton: bool) -> Any:
    """The object that runs Programs on a device, or a string that says why ATen must do all the work there."""
    key = device, needs_triton
    if key not in _backends:
        reason = obstacle(device, needs_triton)
        if reason and device.type != "meta":
            _logs.warn(f"Firesteel runs code for {device} through ATen, without kernels: {reason}")
        _backends.setdefault(key, reason or _create(device))
    return _backends[key]


def obstacle(device: torch.device, needs_triton: bool) -> str | None:
    """Why kernels cannot run on this device, or `None`. Importing Triton is left to the compiling threads."""
    is_interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")
    if device.type not in ("cpu", "cuda") or device.type == "cuda" and torch.version.hip:
        return "kernels are generated only for CPUs and NVIDIA GPUs"
    if not needs_triton:
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu":
        return None if is_interpreted else "Triton runs on the CPU only with TRITON_INTERPRET=1"
    if is_interpreted:
        return "TRITON_INTERPRET is set, and only tensors on the CPU can be interpreted"
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        found, needed = ("{}.{}".format(*version) for version in (capability, OLDEST_CAPABILITY))
        return f"the GPU is too old: it has compute capability {found}, and Triton needs {needed}"
    return None


def _create(device: torch.device) -> Any:
    if device.type == "cpu":
        from firesteel._gpu.interpreter import Interpreter

        return Interpreter()
    from firesteel._gpu.cuda import Cuda

    return Cuda(device)


def reset() -> None:
    _backends.clear()
