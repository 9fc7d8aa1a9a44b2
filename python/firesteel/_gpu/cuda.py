"""Compiles and loads kernels for an NVIDIA GPU."""

import re
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from firesteel import _logs
from firesteel._gpu import background
from firesteel._gpu.driver import Driver, Function, Loaded
from firesteel._gpu.graphs import StreamGraphs
from firesteel._gpu.proof import Member, Proof
from firesteel._gpu.source import Parameters, define

ALIGNMENT = 16
THREADS_PER_WARP = 32
HIDDEN_PARAMETERS = 2
"""A launch passes this many null pointers after a kernel's own arguments."""
OPTIONS = {
    # Triton drops assertions unless it is debugging, and then checks for overflow unless it is told not to.
    "debug": True,
    "sanitize_overflow": False,
    # Eager rounds a product before it adds it, and keeps subnormal numbers.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
}

_first_use = threading.Lock()


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int


def compile_kernel(name: str, source: str, parameters: Parameters, warps: int, arch: int) -> Binary:
    with _first_use:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.language.extra import libdevice

    function = define(name, source, libdevice)
    signature = {argument: kind for argument, (kind, _) in zip(function.arg_names, parameters)}
    hints = {(at,): [["tt.divisibility", ALIGNMENT]] for at, (_, aligned) in enumerate(parameters) if aligned}
    unit = triton.compiler.ASTSource(function, signature, attrs=hints)
    compiled = triton.compile(unit, GPUTarget("cuda", arch, THREADS_PER_WARP), OPTIONS | {"num_warps": warps})
    facts = compiled.metadata
    header = compiled.asm["ptx"].partition(f".entry {facts.name}(")[2].partition(")")[0]
    widths = re.findall(r"\.param \.[bus](\d+)", header)
    is_plain = (
        header.count(".param") == widths.count("64") and not facts.global_scratch_size + facts.profile_scratch_size
    )
    if not is_plain or not 0 <= len(widths) - len(parameters) <= HIDDEN_PARAMETERS:
        raise RuntimeError(f"this release of Triton passes the arguments of {name} in an unknown way")
    return Binary(facts.name, compiled.asm["cubin"], facts.num_warps * THREADS_PER_WARP, facts.shared)


class Kernel:
    def __init__(self, name: str, source: str, parameters: Parameters, warps: int, compile_id: int, arch: int) -> None:
        def work() -> Binary:
            start = time.perf_counter()
            binary = compile_kernel(name, source, parameters, warps, arch)
            milliseconds, lines = (time.perf_counter() - start) * 1e3, source.count("\n")
            _logs.emit("emit", f"compile {name} took {milliseconds:.3f} ms for {lines} nodes", compile_id)
            return binary

        self.compiling = background.submit(work)
        self._function: Function | None = None

    def load(self, driver: Driver) -> Function:
        if self._function is None:
            if (binary := self.compiling.result()) is None:
                raise RuntimeError("the program ended before a kernel was compiled")
            self._function = driver.load(*binary)
        return self._function


class Cuda:
    graph_obstacle = None

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._driver = Driver(device.index)
        self._kernels: dict[object, Kernel] = {}
        self._lanes: dict[object, StreamGraphs] = {}
        self.raise_for = self._driver.raise_for

    def kernel(self, name: str, source: str, parameters: Parameters, warps: int, compile_id: int) -> tuple[Any, bool]:
        """Returns the kernel, and whether it is new. A new kernel starts to compile in the background."""
        key = source, tuple(parameters), warps
        if is_new := key not in self._kernels:
            major, minor = self._api.get_device_capability(self._device)
            self._kernels[key] = Kernel(name, source, parameters, warps, compile_id, 10 * major + minor)
        return self._kernels[key], is_new

    def load(self, kernels: Sequence[Kernel], wait: bool) -> Loaded | None:
        """Gives `None` if a kernel is still compiling.

        In deterministic mode it waits. Otherwise the call at which kernels take over from ATen, and so the last bits of
        the results, would differ from one run of the program to the next.
        """
        wait = wait or torch.are_deterministic_algorithms_enabled()
        if not wait and not all(kernel.compiling.done() for kernel in kernels):
            return None
        with self.on_device():
            return Loaded(self._driver.launcher, [kernel.load(self._driver) for kernel in kernels])

    def may_run(self, has_races: bool) -> bool:
        """Whether kernels may run now.

        Kernels with racing stores may not if deterministic algorithms are required. None may while the user captures a
        CUDA graph, since a Program also does work that the graph's replay would not repeat.
        """
        is_barred = has_races and torch.are_deterministic_algorithms_enabled()
        return not is_barred and not self._api.is_current_stream_capturing()

    def on_device(self) -> Any:
        return self._api.device(self._device.index)

    def stream(self) -> int:
        """Readies this thread for launches, and gives the handle of its current stream."""
        self._driver.enter_thread()
        handle: int = self._api.current_stream(self._device.index).cuda_stream
        return handle

    def begin_proof(self, members: Sequence[Member]) -> Proof:
        unused = self._api.memory_reserved(self._device) - self._api.memory_allocated(self._device)
        return Proof(members, self._device, self._api.mem_get_info(self._device)[0] + unused)

    def lane(self) -> StreamGraphs:
        stream = self._api.current_stream(self._device.index)
        return self._lanes.get(stream) or self._lanes.setdefault(stream, StreamGraphs(self._api, stream))
