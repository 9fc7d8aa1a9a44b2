"""Each form of generated kernel against eager on the same device."""

import math

import firesteel
import pytest
import torch
import torch.nn.functional as F
from on_device import assert_close, randn, settled
from support import count


def rows(x):
    return x.sum(1), x.amax(1), x.argmin(1), x.softmax(1), (x > 3).any(1)


def columns(x):
    return x.sum(0), x.amin(0), x.argmax(0), x.log_softmax(0)


def scatters(x):
    ids = (x[:, 0].nan_to_num(0, 0, 0).abs() * 3).long().clamp(max=6)
    table = torch.zeros(7, x.shape[1], device=x.device).index_add(0, ids, x.nan_to_num(0, 0, 0))
    return table, table[ids], torch.zeros_like(x).scatter(1, ids[:, None], 2.0)


FORMS = {
    "held rows": (rows, (37, 300)),
    "looped rows": (rows, (5, 5000)),
    "split rows": (rows, (4, 33000)),
    "columns": (columns, (150, 70)),
    "split columns": (columns, (1100, 40)),
    "whole": (lambda x: (x[4:].t().square().sum(), x[4:, 1:].argmax(), (x[4:6] / 9 + 1).prod()), (700, 50)),
    "transpose": (lambda x: x.t().contiguous() * 2, (70, 50)),
    "scatters": (scatters, (900, 40)),
}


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
        assert_close(settled(compiled, x, calls=3 - 2 * extra), fn(x), tolerance=1e-3)
        assert launches
    assert count("aten_steps") == count("opaque_calls") == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_math(dtype, device, launches):
    def fn(x):
        names = "abs neg floor ceil trunc round sqrt exp expm1 log log1p sin cos tanh erf".split()
        y = x.flip(0)
        return [getattr(x, name)() for name in names], x / y, x**y, x.fmod(y + 1), x.copysign(-y), x.maximum(y), x < y

    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 0.5, 2.5, -1.5, -3.0, 7.1, 1.0, 4.0])
    x = x.to(dtype).to(device)
    assert_close(settled(firesteel.compile(fn), x), fn(x), tolerance=4 * torch.finfo(dtype).eps)
    assert launches


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype, device, launches):
    def fn(x, y):
        return (
            x * x - y,
            -x,
            ~x,
            x // 3,
            x % torch.full_like(x, 5),
            x << y,
            x >> y,
            x.minimum(y),
            x.amax(),
            x.argmin(),
            x.bool() ^ y.bool(),
        )

    x, y = (torch.tensor(it).to(dtype).to(device) for it in ([0, 1, -7, 100, -100, 77], [0, 1, 2, 7, 70, 3]))
    assert_close(settled(firesteel.compile(fn), x, y), fn(x, y), tolerance=0)
    assert launches


def test_gradients_of_a_norm_ride_along_with_its_rows(device, launches):
    def fn(x, weight):
        return F.layer_norm(x, weight.shape, weight, weight * 2)

    leaves, seed = [randn(device, 256, 520, grad=True), randn(device, 520, grad=True)], randn(device, 256, 520)
    compiled = firesteel.compile(fn)
    got = settled(lambda: torch.autograd.grad(compiled(*leaves), leaves, seed))
    assert_close(got, torch.autograd.grad(fn(*leaves), leaves, seed), tolerance=1e-3)
    assert len(set(launches)) == 2, "the backward ran on autograd's thread for the device"


def test_indices_beyond_32_bits(device, launches):
    if device.type != "cuda":
        pytest.skip("tests/test_triton.py checks this on memory that is never touched")
    x = torch.zeros(2**31 + 9, dtype=torch.uint8, device=device)
    x[-2] = 5
    fn = firesteel.compile(lambda x: ((x + 1)[-3:], x.argmax()))
    assert [it.tolist() for it in settled(fn, x)] == [[1, 6, 1], 2**31 + 7] and launches
