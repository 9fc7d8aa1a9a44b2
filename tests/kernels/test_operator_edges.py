"""Operators at the edges of their domains: special values, numbers that overflow, overlaps and odd strides."""

import itertools
import math

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import count, warm

INDEX = torch.tensor([1, 0])
TAKING_A_NUMBER = {
    "fill": lambda x, c: x.fill_(c),
    "assignment": lambda x, c: x.__setitem__(slice(1, None), c) or x,
    "full": lambda x, c: x + torch.full_like(x, c) + x.new_full([4], c),
    "where": lambda x, c: torch.where(x > 1, x, c),
    "masked_fill": lambda x, c: x.masked_fill(x > 1, c),
    "index_fill": lambda x, c: x.index_fill(0, INDEX, c),
    "scatter": lambda x, c: x.scatter(0, INDEX, c),
    "alpha": lambda x, c: x.add_(x.flip(0), alpha=c),
    "foreach": lambda x, c: torch._foreach_sub([x], [x.flip(0)], alpha=c)[0],
    "addcmul": lambda x, c: x.addcmul(x, x, value=c),
    "clamp": lambda x, c: x.clamp(max=c),
    "threshold": lambda x, c: F.threshold(x, 1, c),
    "leaky_relu": lambda x, c: F.leaky_relu(-x, c),
    "pow": lambda x, c: x**c,
    "write, then addmm": lambda x, c: torch.addmm(x.add_(1), x.diag(), x.diag(), beta=c),
}


def outcome(fn, x, *args):
    x = x.clone()
    try:
        result = fn(x, *args)
    except RuntimeError as error:
        return str(error), [x]
    return None, [x, result]


def assert_same_outcome(compiled, fn, *args):
    (error, tensors), (expected_error, expected) = outcome(compiled, *args), outcome(fn, *args)
    assert error == expected_error
    torch.testing.assert_close(tensors, expected, equal_nan=True)


@pytest.mark.parametrize("name", TAKING_A_NUMBER)
def test_a_varying_number_that_overflows(name):
    fn = TAKING_A_NUMBER[name]
    trials = [
        (torch.float16, 7e4),
        (torch.float16, 70_000),
        (torch.float32, 1e39),
        (torch.int8, 300),
        (torch.int8, 3e2),
    ]
    for dtype, large in trials:
        firesteel.reset()
        compiled, x = firesteel.compile(fn), torch.arange(4).to(dtype)
        for number in [2, 3, 4, 5, large, -large, 3]:
            assert_same_outcome(compiled, fn, x, type(large)(number))
        assert count("fallbacks") == 0
        assert count("compiled_runs") > 0 or not dtype.is_floating_point


@pytest.mark.parametrize("source", [torch.float32, torch.float64], ids=str)
def test_floats_that_an_integer_type_cannot_hold(source):
    def fn(x):
        dtypes = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
        return [(x.to(dtype), torch.zeros_like(x, dtype=dtype).copy_(x)) for dtype in dtypes]

    large = [300.5, 7e4, 2**31, 3e9, 2**63, 1e30, math.inf]
    x = torch.tensor([*large, *(-it for it in large), math.nan] * 5, dtype=source)
    torch.testing.assert_close(warm(firesteel.compile(fn, fullgraph=True), x), fn(x))
    assert count("compiled_runs") > 0


def test_a_number_from_a_tensor_that_overflows():
    def fn(x, y):
        return x.fill_(y.item() * 2)

    compiled = firesteel.compile(fn, fullgraph=True)
    for value in [1, 2, 3, 4e4, math.inf, math.nan]:
        assert_same_outcome(compiled, fn, torch.ones(4).half(), torch.tensor(float(value)))
    assert count("compiled_runs") > 0


@pytest.mark.parametrize("write", [torch.Tensor.copy_, torch.Tensor.add_])
def test_varying_bounds_that_make_a_write_overlap(write):
    def fn(x, start):
        return write(x[:6], x[start : start + 6])

    compiled = firesteel.compile(fn)
    for start in [8, 9, 10, 6, 5, 2, 0, 7]:
        assert_same_outcome(compiled, fn, torch.arange(16.0), start)
    assert count("compiled_runs") > 0


def assert_same_specials(got, want):
    torch.testing.assert_close(got, want, equal_nan=True)
    assert (got.signbit() == want.signbit())[want == 0].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_roots_by_a_power(dtype):
    x = torch.tensor([-math.inf, -4, -0.0, 0, 4, math.inf], dtype=dtype)
    varying = firesteel.compile(lambda x, exponent: x**exponent)
    for exponent in [1.25, 2.25, 3.25, 0.5, -0.5, 1.5]:
        assert_same_specials(varying(x, exponent), x**exponent)
    fixed = warm(firesteel.compile(lambda x: torch.stack([x**0.5, x**-0.5, x**-1.5])), x)
    assert_same_specials(fixed, torch.stack([x**0.5, x**-0.5, x**-1.5]))
    assert count("compiled_runs") > 2 and count("aten_steps") == 0


SPECIAL = {
    "running mean": lambda x: torch.var_mean(torch.stack([x, x.flip(0), x * 0], 1)[:, :2], 1)[1],
    "running mean of all": lambda x: torch.stack([torch.std_mean(part)[1] for part in (x[:2], x[-2:], x[1:-1])]),
    "one step": lambda x: torch.cat([torch.linspace(math.inf, 0, 1), torch.linspace(0, math.inf, 1), x]),
    "sum of one term": lambda x: torch.stack([x[:, None].sum(1), x[:, None].mean(1)]),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_values(name):
    x = torch.tensor([-math.inf, 1, -0.0, 2, 3, math.inf])
    assert_same_specials(warm(firesteel.compile(SPECIAL[name]), x), SPECIAL[name](x))
    assert count("kernels") > 0


def test_the_gradient_of_a_soft_margin_that_overflows():
    def loss(x):
        return F.soft_margin_loss(x, -torch.ones(3))

    x = torch.tensor([1.0, 200, -200], requires_grad=True)
    got, want = (torch.autograd.grad(y, x) for y in (warm(firesteel.compile(loss), x), loss(x)))
    torch.testing.assert_close(got, want, equal_nan=True)
    assert count("kernels") > 0


@pytest.mark.parametrize("kind", [int, float])
def test_a_varying_factor_of_zero_hides_nan(kind):
    def fn(x, alpha):
        return torch.addmv(x[1], x, x[1], alpha=alpha)

    compiled = firesteel.compile(fn)
    for alpha in [2, 3, 4, 0]:
        assert_same_outcome(compiled, fn, torch.tensor([[1.0, math.nan], [3.0, 2.0]]), kind(alpha))
    assert count("compiled_runs") > 0


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sizes", [(2, 1, 3, 1), (1, 4, 1, 1), (2, 0, 3, 1)], ids=str)
def test_strides_that_place_no_element(sizes, dynamic):
    def fn(x):
        return x * 2, x.neg(), x.clone(), x.double(), x + torch.ones(5), torch.cat([x, x], 2), x[..., 1:] + 1

    for order in itertools.islice(itertools.permutations(range(4)), 0, None, 5):
        firesteel.reset()
        compiled = firesteel.compile(fn, dynamic=dynamic)
        for x in [torch.ones(sizes), torch.empty_permuted(sizes, order).fill_(1)]:
            assert [y.stride() for y in warm(compiled, x)] == [y.stride() for y in fn(x)]
        assert count("compiled_runs") > 0 and count("opaque_calls") == 0 == count("fallbacks")
