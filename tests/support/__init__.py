"""Helpers for all tests. `same_as_eager` is the way to compare compiled code with eager."""

import contextlib
import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import firesteel
import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"


def count(name):
    return firesteel.counters()[name]


def has_torch(release):
    return torch.__version__ >= release


def needs_torch(release, why):
    return pytest.mark.skipif(not has_torch(release), reason=f"before torch {release}, {why}")


_LOOPBACKS = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}
LOOPBACK_INTERFACE = _LOOPBACKS.get(sys.platform, "lo") if "WINEPREFIX" not in os.environ else "lo"

HAS_ROUTINES = platform.machine() in ("x86_64", "AMD64") and os.environ.get("FIRESTEEL_ISA") != "portable"
"""Whether Firesteel's matrix routines run beside PyTorch."""

COMPILES_VARYING_BATCHES = has_torch("2.13")
"""In older releases, a batched `matmul` asks for its operands' sizes as plain integers, and so runs eagerly."""


def warm(fn, *args):
    """The result of the third call, by which time compiled code runs."""
    return [fn(*args) for _ in range(3)][-1]


def assert_same(got, want, rtol=None, atol=None, where="result"):
    """Compares nested results: their types, and their values within a tolerance that by default suits each dtype."""
    assert type(got) is type(want), where
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), rtol, atol, where)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want)):
            assert_same(*pair, rtol, atol, f"{where}[{index}]")
    elif isinstance(want, torch.Tensor):
        if not (want.is_floating_point() or want.is_complex()):
            rtol = atol = 0
        elif rtol is None:
            rtol = {torch.float16: 2e-3, torch.bfloat16: 2e-2}.get(want.dtype, 1e-4)
            atol = rtol / 4
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{where}: {text}")
    else:
        assert got == (pytest.approx(want, rel=1e-4, nan_ok=True) if isinstance(want, float) else want), where


def same_as_eager(fn, *args, cases=None, experiment=lambda fn, *args: fn(*args), tolerance=None, **options):
    """Compiles `fn` with `options`, compares it with eager, checks that compiled code has run, and returns it.

    `cases` lists the arguments of each call, and defaults to `args` three times, since the first call only records.
    `experiment(fn, *arguments)` gives what is compared, such as gradients or strides beside the result.
    """
    compiled = firesteel.compile(fn, **options)
    rtol, atol = (1e-4, 1e-5) if tolerance is None else (tolerance, tolerance)
    for seed, arguments in enumerate([args] * 3 if cases is None else cases):
        seen = []
        for callee in (compiled, fn):
            torch.manual_seed(seed)
            seen.append(experiment(callee, *arguments))
        assert_same(*seen, rtol, atol, f"call {seed}")
    assert count("compiled_runs") > 0
    return compiled


@contextlib.contextmanager
def logged(name):
    """The messages of one log."""
    messages = []
    with firesteel._logs.listening([name], lambda entry: messages.append(entry.message)):
        yield messages


def aten_ops(fn, *args):
    """The ATen operators that one call runs, as PyTorch's profiler sees them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    return {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}


def run_script(tmp_path, source, launcher=(), **env):
    script = tmp_path / "script.py"
    script.write_text(source, encoding="utf-8")
    command = [sys.executable, *launcher, str(script)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def raw_copy(x):
    """A copy made through data pointers, as a hand-written kernel would make it."""
    x, out = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.numel() * x.element_size())
    return out


def small_net():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Sigmoid())


def grads(net):
    return [p.grad for p in net.parameters()]
