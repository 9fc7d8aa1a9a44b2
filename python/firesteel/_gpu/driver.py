"""The few calls of CUDA's driver that load kernels. `crates/torch/src/host/launch.rs` launches them."""

import ctypes
import threading
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, NamedTuple

DEFAULT_SHARED_BYTES = 48 << 10
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
"""A `CUfunction_attribute`."""


class Function(NamedTuple):
    handle: int
    threads: int
    shared_bytes: int


class Loaded(NamedTuple):
    launcher: int
    """The address of `cuLaunchKernel`, or of a function of its type."""
    functions: list[Function]


def open_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class Driver:
    """Each call must be made with its device as PyTorch's current one."""

    def __init__(self, index: int) -> None:
        self._library, self._index = open_library(), index
        self._thread = threading.local()
        self.launcher = address_of(self._library.cuLaunchKernel)

    def raise_for(self, status: int) -> None:
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} ({status})")

    def enter_thread(self) -> None:
        """Gives the thread a context. CUDA's runtime does so only at its first call there, which may not have come."""
        if hasattr(self._thread, "has_context"):
            return
        context, device = c_void_p(), c_int()
        self.raise_for(self._library.cuCtxGetCurrent(byref(context)))
        if not context.value:
            self.raise_for(self._library.cuDeviceGet(byref(device), self._index))
            self.raise_for(self._library.cuDevicePrimaryCtxRetain(byref(context), device))
            self.raise_for(self._library.cuCtxSetCurrent(context))
        self._thread.has_context = True

    def load(self, name: str, cubin: bytes, threads: int, shared_bytes: int) -> Function:
        """The code stays loaded until the process ends, since a stream or a CUDA graph may still use it."""
        self.enter_thread()
        module, function = c_void_p(), c_void_p()
        self.raise_for(self._library.cuModuleLoadData(byref(module), cubin))
        self.raise_for(self._library.cuModuleGetFunction(byref(function), module, name.encode()))
        if shared_bytes > DEFAULT_SHARED_BYTES:
            self.raise_for(self._library.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))
        return Function(function.value or 0, threads, shared_bytes)
