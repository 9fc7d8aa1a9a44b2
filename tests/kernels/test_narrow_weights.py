"""Products read 16-bit and 8-bit weights as they lie, and convolution and attention take 16-bit floats."""

import pytest
import torch
import torch.nn.functional as F
from support import count, logged, same_as_eager
from torch import nn

pytestmark = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="ATen runs all products")


def integers(*sizes, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, sizes, dtype=dtype)


def in_groups(dtype, cols, depth, group, stored=torch.int8):
    weights, zeros = integers(cols, depth, dtype=stored), integers(cols, depth // group, 1, dtype=stored)
    scales = (torch.rand(cols, depth // group, 1) / 100).to(dtype)
    return lambda: ((weights.view(cols, -1, group).to(dtype) - zeros.to(dtype)) * scales).view(cols, depth)


def by_row(dtype, cols, depth):
    weights, scales = integers(cols, depth), torch.rand(cols, 1) / 100
    return lambda: (scales * weights).to(dtype)


def plain(dtype, weights):
    return lambda: weights.to(dtype)


NARROW = {
    "int8": lambda dtype: plain(dtype, integers(70, 96)),
    "ragged uint8": lambda dtype: plain(dtype, integers(33, 45, dtype=torch.uint8)),
    "transposed": lambda dtype: plain(dtype, integers(96, 70).T),
    "sliced": lambda dtype: plain(dtype, integers(80, 200)[3:, 8:136]),
    "scaled rows": lambda dtype: by_row(dtype, 601, 64),
    "ragged scaled rows": lambda dtype: by_row(dtype, 10, 1101),
    "groups of 32": lambda dtype: in_groups(dtype, 530, 160, 32),
    "unsigned groups of 96": lambda dtype: in_groups(dtype, 9, 2400, 96, torch.uint8),
}


def compare(weights, rows, dtype):
    """Returns whether a product has read narrow weights."""
    cols, depth = weights().shape
    x, bias = (torch.randn(rows, depth) / weights().float().norm(dim=1).mean()).to(dtype), torch.randn(cols).to(dtype)
    with logged("post_grad_graphs") as graphs:
        same_as_eager(lambda x: F.linear(x, weights(), bias).relu(), x, tolerance=1e-4 if dtype.itemsize > 2 else 3e-2)
    return "narrow_mm" in graphs[-1]


@pytest.mark.parametrize("rows", [1, 3, 7, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NARROW)
def test_quantised_weights_are_not_widened_in_memory(name, dtype, rows):
    assert compare(NARROW[name](dtype), rows, dtype) or dtype == torch.bfloat16 and rows > 8


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_half_weights_are_not_widened_in_memory(stored, rows):
    assert compare(plain(torch.float32, torch.randn(50, 64).to(stored)), rows, torch.float32)


def test_other_weights_are_computed_first():
    weights, zeros, scales = integers(16, 64), integers(16, 1), torch.rand(64)
    others = [
        in_groups(torch.float32, 16, 64, 8),
        lambda: weights * scales,
        lambda: zeros.float() - weights.float(),
        lambda: (weights.float() * 1.01).T.contiguous().view(16, 64),
    ]
    assert not any([compare(it, 2, torch.float32) for it in others])


def test_gradients_pass_through_quantised_weights():
    weights = in_groups(torch.float32, 24, 64, 32)

    def experiment(fn):
        x = torch.randn(5, 64, requires_grad=True)
        return torch.autograd.grad(fn(x).sum(), x)

    same_as_eager(lambda x: F.linear(x, weights()).div(9).tanh(), experiment=experiment, tolerance=1e-4)


@pytest.mark.parametrize(("rows", "depth", "cols"), [(1, 4096, 9), (3, 45, 20), (7, 5000, 3), (40, 1500, 530)])
@pytest.mark.parametrize("is_extreme", [False, True])
def test_products_of_integers_are_exact(rows, depth, cols, is_extreme):
    left, right = integers(rows, depth), integers(cols, depth)
    if is_extreme:
        left, right = left.clamp(max=-126), right.clamp(max=-126)
    same_as_eager(lambda x, y: (torch._int_mm(x, y.T) + 1, torch._int_mm(x, y.T.contiguous())), left, right)
    assert count("aten_steps") == 0 or rows > 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_convolution_and_attention(dtype):
    layer, mask = nn.Conv2d(8, 16, 3, padding=1, dtype=dtype), torch.randn(2, 1, 6, 6, dtype=dtype)

    def f(x):
        y = layer(x)
        return F.scaled_dot_product_attention(y, y[:, :4], y[:, 4:8], mask, enable_gqa=True)

    def experiment(fn):
        x = torch.randn(2, 8, 6, 6, dtype=dtype, requires_grad=True)
        y = fn(x)
        return y, torch.autograd.grad(y.float().mean(), [x, *layer.parameters()])

    same_as_eager(f, experiment=experiment, tolerance=2e-2)
    assert count("aten_steps") == 0 or dtype == torch.bfloat16


def test_weights_that_a_convolution_computes():
    layer, left = nn.Conv2d(3, 32, 1).requires_grad_(False), torch.randn(2, 64)
    same_as_eager(lambda x: left @ ((layer(x) > 0).to(torch.uint8) * 0.5).view(32, 64).T, torch.randn(1, 3, 8, 8))
