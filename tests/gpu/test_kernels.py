"""Each form of generated kernel against eager on the same device."""

import math

import firesteel
import pytest
import torch
import torch.nn.functional as F
from firesteel._gpu import cuda
from on_device import assert_close, once_compiled, randn
from programs import FORMS, on_floats, on_integers
from support import count, logged


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_form(name, dynamic, device, launches):
    fn, shape = FORMS[name]
    compiled = firesteel.compile(fn, fullgraph=True, dynamic=dynamic)
    for extra in range(1 + dynamic):
        x = torch.randn(shape[0] + extra, shape[1] + 35 * extra)
        x[0, :-9], x[1], x[2, 5], x[3, -1] = -math.inf, -math.inf, math.inf, math.nan
        x = x.to(device)
        launches.clear()
        assert_close(once_compiled(compiled, x, calls=3 - 2 * extra), fn(x), tolerance=1e-3)
        assert launches
    assert count("aten_steps") == count("opaque_calls") == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_math(dtype, device, launches):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 0.5, 2.5, -1.5, -3.0, 7.1, 1.0, 4.0])
    x = x.to(dtype).to(device)
    assert_close(once_compiled(firesteel.compile(on_floats), x), on_floats(x), tolerance=4 * torch.finfo(dtype).eps)
    assert launches


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype, device, launches):
    x, y = (torch.tensor(it).to(dtype).to(device) for it in ([0, 1, -7, 100, -100, 77], [0, 1, 2, 7, 70, 3]))
    assert_close(once_compiled(firesteel.compile(on_integers), x, y), on_integers(x, y), tolerance=0)
    assert launches


def test_gradients_of_a_norm(device, launches):
    def fn(x, weight):
        return F.layer_norm(x, weight.shape, weight, weight * 2)

    leaves, seed = [randn(device, 256, 520, grad=True), randn(device, 520, grad=True)], randn(device, 256, 520)
    compiled = firesteel.compile(fn)
    with logged("schedule") as schedules:
        got = once_compiled(lambda: torch.autograd.grad(compiled(*leaves), leaves, seed))
    assert schedules and not any("+=" in it for it in schedules), "partial sums pass through memory"
    assert_close(got, torch.autograd.grad(fn(*leaves), leaves, seed), tolerance=1e-3)
    assert len(set(launches)) == 2, "the backward ran on autograd's thread for the device"


def test_like_kernels_share_a_launch(device, launches):
    def fn(tensors, matrices):
        return [(x * 2 + 1).sin() for x in tensors], [x.sum(1) for x in matrices]

    lengths = 16, 5008, 1024, 48, 7, 1025, 333
    args = [randn(device, length) for length in lengths], [randn(device, 20, 50) for _ in range(4)]
    compiled = firesteel.compile(fn)
    once_compiled(compiled, *args)
    launches.clear()
    assert_close(compiled(*args), fn(*args))
    assert len(launches) == 3, "one for lengths that are multiples of 16, one for the others, and one for the sums"


def test_a_batch_whose_programs_take_several_blocks(device, launches):
    if device.type != "cuda":
        pytest.skip("the interpreter would take a minute")
    tensors = [randn(device, length) for length in (16, 9 << 20, 8208, 4096)]
    assert_close(once_compiled(firesteel.compile(lambda: [x + 1 for x in tensors])), [x + 1 for x in tensors])
    assert launches


def test_varying_sizes_that_are_multiples_of_16(device, monkeypatch):
    hints, compile_kernel = [], cuda.compile_kernel
    monkeypatch.setattr(cuda, "compile_kernel", lambda *args: hints.append(args[2]) or compile_kernel(*args))
    compiled = firesteel.compile(lambda x, y: x + y, dynamic=True)
    for length in 32, 64, 33, 48:
        x, y = randn(device, 3, length), randn(device, length)
        assert_close(once_compiled(compiled, x, y), x + y)
    assert [{is_aligned for kind, is_aligned in it if kind == "i64"} for it in hints] == [{True}, {False}]


def test_offsets_beyond_32_bits(device):
    """Only a few pages of this memory are ever touched."""
    device = device if device.type == "cuda" else torch.device("cpu")
    memory = torch.empty(2**32 + 64, dtype=torch.uint8, device=device)
    ids = torch.tensor([4, 0], device=device)

    def fn(x):
        return x.add_(1).sum(0), x[ids]

    compiled = firesteel.compile(fn, dynamic=True, options={"target": "triton"})
    for stride in (64, 2**30):
        x = memory.as_strided((5, 7), (stride, 1)).copy_(torch.arange(35).view(5, 7))
        assert_close(once_compiled(compiled, x), fn(torch.arange(3, 38, dtype=torch.uint8, device=device).view(5, 7)))
    assert count("opaque_calls") == 0


def test_indices_beyond_32_bits(device, launches):
    if device.type != "cuda":
        pytest.skip("the interpreter would take hours")
    x = torch.zeros(2**31 + 9, dtype=torch.uint8, device=device)
    x[-2] = 5
    fn = firesteel.compile(lambda x: ((x + 1)[-3:], x.argmax()))
    assert [it.tolist() for it in once_compiled(fn, x)] == [[1, 6, 1], 2**31 + 7] and launches
