"""The GPU code generator, checked without a GPU: by Triton's interpreter and compiler, and on a stand-in device."""

import importlib.util
import os
import subprocess
import sys
import types

import firesteel
import pytest
import torch
from firesteel import _gpu
from support import ROOT, count, run_script, same_as_eager

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

KERNEL_TESTS = [
    "tests/kernels/test_operators.py",
    "tests/kernels/test_fusion.py",
    "tests/integration/test_cases.py",
    "tests/fuzz/test_random_programs.py",
    "tests/fuzz/test_random_tensors.py",
]
# These reach no Triton kernel, or count on what differs: on a GPU long rows are split, and ATen divides integers.
FOR_THE_CPU = "eager or database or (two_numbers and int) or (one_kernel and long)"
SLOW = (
    "test_fusion.py and not (unrolled or swapped) or (layers and True) or (test_cases.py and not (fusion or numerics))"
)

PROGRAM = """
import torch, firesteel

def loss(x, w, table, ids):
    h = torch.nn.functional.layer_norm(x + table[ids], x.shape[-1:], w)
    return torch.nn.functional.cross_entropy(h.t().tanh().t() * 3, ids)

compiled = firesteel.compile(loss, fullgraph=True, options={"target": "triton"})
for rows in (3, 3, 3, 5, 5, 9, 17):
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(rows, 301), (301,), (7, 301)]]
    ids = torch.randint(7, (rows,))
    got, want = compiled(*leaves, ids), loss(*leaves, ids)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves) for y in (got, want)), rtol=1e-4, atol=1e-5)
counters = firesteel.counters()
assert counters["compiled_runs"] >= 3 and counters["fallbacks"] == counters["opaque_calls"] == 0
"""


def test_forward_and_backward_with_varying_sizes(tmp_path):
    log = run_script(tmp_path, PROGRAM, TRITON_INTERPRET="1", FIRESTEEL_LOGS="output_code").stderr
    assert "@triton.jit" in log


def run_pytest(*arguments, **environment):
    """Triton decides when it is imported whether it interprets, and a stand-in device cannot be removed."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | environment | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


def test_on_a_stand_in_device():
    run_pytest("tests/gpu", "--device=standin")


def test_kernel_tests_and_random_programs(request):
    is_long = request.config.getoption("long")
    selection = f"not ({FOR_THE_CPU})" if is_long else f"not ({FOR_THE_CPU} or {SLOW})"
    run_pytest("--triton", *KERNEL_TESTS, "-k", selection, FIRESTEEL_TEST_PROGRAMS="200" if is_long else "20")


def test_kernels_compile_for_sm_90_without_spills(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, ROOT / "tests/gpu/cubins.py"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: None, None),
        (lambda patch: patch.setitem(sys.modules, "triton", None), "Triton is not installed"),
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1)), "capability 6.1"),
        (lambda patch: patch.setenv("TRITON_INTERPRET", "1"), "TRITON_INTERPRET is set"),
        (lambda patch: patch.setattr(torch.version, "hip", "7.0"), "only for CPUs and NVIDIA GPUs"),
    ],
)
def test_availability_on_a_gpu(change, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    change(monkeypatch)
    found = _gpu.obstacle(torch.device("cuda"), needs_triton=True)
    assert found is reason or reason in found


def test_without_the_interpreter_it_says_so_once_and_runs_through_aten(caplog):
    same_as_eager(lambda x: x.sin() * 2, torch.randn(3), options={"target": "triton"})
    assert count("kernels") == 0 and caplog.text.count("only with TRITON_INTERPRET=1") == 1


def test_cudas_autocast_and_current_device_do_not_break_the_graph(monkeypatch):
    def fn(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x.sin() + torch.cuda.current_device(), torch.is_autocast_enabled("cuda")

    current = [0]
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 2, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", current.__len__, raising=False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(major=9))
    compiled = same_as_eager(fn, x := torch.randn(3), fullgraph=True)
    current.append(1)
    torch.testing.assert_close(compiled(x), (x.sin() + 2, True))
    assert count("opaque_calls") == 0 and not torch.is_autocast_enabled("cuda")


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="valid ones are: auto, triton"):
        firesteel.compile(torch.sin, options={"target": "cuda"})
