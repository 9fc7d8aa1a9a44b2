"""The checks behind `firesteel doctor`: versions, devices, the disk cache, and a small trial of each backend."""

import platform

import torch

import firesteel
from firesteel import _core, _gpu
from firesteel._saved import folder


def _sample(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1


def _try(backend: str) -> str:
    firesteel.reset()
    compiled, x = firesteel.compile(_sample, backend=backend), torch.arange(9.0)
    results = [compiled(x) for _ in range(3)]
    counters = firesteel.counters()
    firesteel.reset()  # The sample must not reach the disk cache.
    if counters["fallbacks"] or not counters["compiled_runs"]:
        return "not available: a small function was left to eager, for the reason in the warning above"
    return "available" if torch.allclose(results[-1], _sample(x)) else "BROKEN: a small function gave a wrong result"


def _device(name: str) -> str:
    reason = _gpu.obstacle(torch.device(name), needs_triton=True)
    return f"runs through ATen: {reason}" if reason else "compiled through Triton"


def _internals() -> str:
    if obstacle := _core.obstacle():
        return f"NOT usable: {obstacle}"
    facts = _core.slower_ways()
    return f"found in a slower way: {', '.join(facts)}" if facts else "all read directly"


def findings() -> dict[str, str]:
    devices = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if devices["cuda"] else 0)]
    return {
        "firesteel": firesteel.__version__,
        "torch": torch.__version__,
        "torch's internals": _internals(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "system": f"{platform.system()} {platform.machine()}",
        "instruction set": _core.instruction_set(),
        "threads": str(torch.get_num_threads()),
        "cache": folder.summary(),
        **{f"backend {name}": _try(name) for name in ("native", "aot_eager", "eager")},
        "device cpu": "compiled",
        **{f"device {name}": _device(name) for name in gpus + ["mps"] * devices["mps"]},
        **{f"device {name}": "not found by PyTorch" for name, found in devices.items() if not found},
    }
