"""Runs Triton kernels on CPU tensors in Triton's interpreter, which is patched where it differs from a GPU."""

import contextlib
import ctypes
import dataclasses
import math
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from firesteel._gpu.driver import Function, Loaded, address_of
from firesteel._gpu.proof import CPU, Member, Proof
from firesteel._gpu.source import Parameters, define

_builder: Any = interpreter.interpreter_builder
_ARGUMENTS = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
LaunchKernel = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_size_t, *[ctypes.c_uint] * 7, ctypes.c_size_t, _ARGUMENTS, ctypes.c_void_p
)
"""The type of `cuLaunchKernel`."""
# The interpreter keeps its state in globals.
_lock = threading.RLock()


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        first = interpreter.interpreter_semantic.broadcast_tensors(*operands)[0]
        result = function(*(operand.handle.data for operand in operands)).astype(first.handle.data.dtype)
        return tl.tensor(interpreter.TensorHandle(result, first.dtype), first.type)

    return apply


_FUNCTIONS = {
    name: getattr(np, name) for name in "copysign cos exp expm1 fmod log log1p rint sin sqrt tanh trunc".split()
}
_FUNCTIONS |= {"erf": np.vectorize(math.erf, otypes=[float]), "pow": np.power}
_LIBDEVICE = types.SimpleNamespace(**{name: _elementwise(function) for name, function in _FUNCTIONS.items()})


def _cast(source: Any, target: Any) -> Any:
    """Replaces the interpreter's cast, which does not round when it converts to bfloat16."""
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        bits = source.data.view(np.uint32)
        data = np.where(np.isnan(source.data), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    elif (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    else:
        return type(_builder).cast_impl(_builder, source, target)
    return interpreter.TensorHandle(data, target.scalar)


def _binary(a: Any, b: Any, operation: Any) -> Any:
    """Replaces the interpreter's binary operations, which give a comparison its operands' type instead of `int1`."""
    result = type(_builder).binary_op(_builder, a, b, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


@contextlib.contextmanager
def _like_a_gpu() -> Iterator[None]:
    with _lock, warnings.catch_warnings(action="ignore", category=RuntimeWarning), np.errstate(all="ignore"):
        options, patch = _builder.options, interpreter._patch_lang
        checking = dataclasses.replace(options, debug=True, sanitize_overflow=False)
        vars(_builder).update(options=checking, cast_impl=_cast, binary_op=_binary)

        def mend(fn: Any) -> Any:
            # Triton 3.6 converts a loop's bounds in a way that NumPy 2.4 refuses.
            scope = patch(fn)
            scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
            return scope

        # Cache `_patch_lang`. It would run again for each call of `tl.sum`, and take most of the time.
        scopes: dict[str, Any] = {}
        interpreter._patch_lang = lambda fn: scopes.get(fn.__module__) or scopes.setdefault(fn.__module__, mend(fn))
        try:
            yield
        finally:
            _builder.options, interpreter._patch_lang = options, patch
            del _builder.cast_impl, _builder.binary_op


class Kernel:
    def __init__(self, name: str, source: str, parameters: Parameters) -> None:
        self._function, self.parameters = define(name, source, _LIBDEVICE), parameters

    def read(self, addresses: Any) -> list[int]:
        """The arguments of a launch, from the address of each."""
        return [addresses[at][0] for at in range(len(self.parameters))]

    def launch(self, programs: int, arguments: Sequence[int]) -> bool:
        """Runs the kernel. Returns False if a bounds check failed."""
        values = []
        for argument, (kind, is_aligned) in zip(arguments, self.parameters, strict=True):
            if is_aligned and argument % 16:
                raise ValueError(f"a {kind} argument is not aligned as the kernel was promised")
            dtype = tl.str_to_ty(kind, None)
            data = np.array([argument], np.uint64 if dtype.is_ptr() else np.int64)
            values.append(tl.tensor(interpreter.TensorHandle(data, dtype), dtype))
        try:
            with _like_a_gpu():
                self._function[(programs,)](*values)
        except interpreter.InterpreterError as error:
            if not isinstance(error.__cause__, AssertionError) or "out of bounds" not in str(error):
                raise
            return False
        return True


class Interpreter:
    graph_obstacle = "its tensors are on the CPU"

    def __init__(self) -> None:
        self._handles: dict[object, int] = {}
        self._kernels: list[Kernel] = []
        self._launcher = LaunchKernel(self._launch)
        self._thread = threading.local()

    def kernel(self, name: str, source: str, parameters: Parameters, warps: int, compile_id: int) -> tuple[int, bool]:
        key = source, tuple(parameters)
        with _lock:
            if is_new := key not in self._handles:
                self._kernels.append(Kernel(name, source, parameters))
                self._handles[key] = len(self._kernels) - 1
        return self._handles[key], is_new

    def load(self, handles: Sequence[int], wait: bool) -> Loaded:
        return Loaded(address_of(self._launcher), [Function(handle, 1, 0) for handle in handles])

    def _launch(self, handle: int, programs: int, *rest: Any) -> int:
        kernel, self._thread.error = self._kernels[handle], None
        try:
            return int(not kernel.launch(programs, kernel.read(rest[-2])))
        except BaseException as error:  # An exception cannot pass through the C call.
            self._thread.error = error
            return 1

    def raise_for(self, status: int) -> None:
        """Raises what the last launch raised. If it raised nothing, a check has failed."""
        if error := vars(self._thread).pop("error"):
            raise error

    def may_run(self, has_races: bool) -> bool:
        return True

    def on_device(self) -> Any:
        return contextlib.nullcontext()

    def stream(self) -> int:
        return 0

    def begin_proof(self, members: Sequence[Member]) -> Proof:
        return Proof(members, CPU, 0)
