"""NumPy code is compiled with NumPy's dtypes, and what is not covered runs natively."""

import itertools
import operator
import warnings

import firesteel
import numpy as np
import pytest
import torch
from support import count, same_as_eager

COVERED = {
    "distances": lambda a, b: np.sqrt(((a[:, None] * 1.0 - b) ** 2).sum(-1)).min(1),
    "numbers": lambda a, b: (2 - a) * 0.5 + 3 / (abs(b) + 1) - np.maximum(a, 1),
    "integers": lambda a, b: -a * 2 + b[::2, :1].sum(0, keepdims=True),
    "where": lambda a, b: np.where(a > b, a, 0.5),
    "products": lambda a, b: (a * 1.0) @ b.T / a.shape[1] * len(b),
    "joins": lambda a, b: np.concatenate([a, b], axis=1).reshape(-1, 2).mean(axis=1),
    "constants": lambda a, b: a.astype(np.float32) @ np.eye(3, dtype=np.float32) + np.array([1, 0, 2]),
    "scalar": lambda a, b: (a + b).sum() * 2,
    "scalars in arrays": lambda a, b: a / abs(b).max() - np.sqrt(abs(a).mean()) * np.float32(2),
    "through torch": lambda a, b: np.tanh((torch.from_numpy(a) + 1).numpy()),
}
NATIVE = {
    "in place": lambda a, b: (a * 2).__iadd__(1) + np.sort(b, axis=0),
    "fields": lambda a, b: np.zeros((a + b).shape, (a + b).dtype) + (a * 2).real,
    "steps back": lambda a, b: a[::-1] + b[[0, 0, 1, 1]],
    "narrow": lambda a, b: a.astype(np.int8) * b.astype(np.float16),
}
DTYPES = np.float32, np.float64, np.int64


def assert_like(got, want):
    assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", COVERED | NATIVE)
def test_results_have_numpys_values_and_dtypes(name):
    fn, generator = (COVERED | NATIVE)[name], np.random.default_rng(0)
    compiled = firesteel.compile(fn, fullgraph=name in COVERED)
    for dtypes in itertools.product(DTYPES, repeat=2):
        for _ in range(3):
            a, b = [(generator.normal(size=(4, 3)) * 5).astype(dtype) for dtype in dtypes]
            assert_like(compiled(a, b), fn(a, b))
    assert count("compiled_runs" if name in COVERED else "graph_breaks") > 0


def test_sizes_may_vary():
    fn = COVERED["products"]
    compiled = firesteel.compile(fn, fullgraph=True)
    for rows in range(2, 9):
        a, b = np.random.rand(rows, rows + 1), np.random.rand(rows + 2, rows + 1)
        assert_like(compiled(a, b), fn(a, b))
    assert count("captures") <= 3


def test_views_share_memory_with_the_argument():
    compiled = firesteel.compile(lambda a: (a[1:].T, torch.from_numpy(a).add_(1)))
    for _ in range(3):
        a = np.zeros((3, 2))
        view, _ = compiled(a)
        view[0, 0] = 7
        assert a.tolist() == [[1, 1], [7, 1], [1, 1]]
    assert count("compiled_runs") == 2


def test_errors_are_numpys():
    compiled = firesteel.compile(lambda a, b: a / b)
    for size in 2, 3, 4, 5:
        compiled(np.ones(size), np.ones(size))
    with pytest.raises(ValueError, match="broadcast"):
        compiled(np.ones(2), np.ones(3))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compiled(np.ones(4), np.zeros(4))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: [1.0, 2.0] + a,
        lambda a: operator.iadd([1.0, 2.0], a),
        lambda a: (1, 2) * a,
        lambda a: a < 2**63,
        torch.autocast("cpu")(lambda a: a.astype(np.float32)[None] @ np.eye(2, dtype=np.float32)),
    ],
)
def test_operands_and_settings_that_only_numpy_handles(fn):
    compiled, a = firesteel.compile(fn), np.arange(2)
    for _ in range(3):
        assert_like(compiled(a), fn(a))


@pytest.mark.parametrize(
    "fn",
    [lambda a: np.exp(-(a * a * 2)), lambda a: np.log(a - a)[1:] > 0, lambda a: [np.sqrt(-a), a + 1][1]],
)
def test_numpy_warns_of_results_that_are_not_finite(fn):
    compiled = firesteel.compile(lambda a, scale: fn(a * scale))
    with np.errstate(all="ignore"):
        want = fn(np.ones(3) * 1e200)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(3):
            compiled(np.zeros(3), 1e200)
    with pytest.warns(RuntimeWarning):
        assert_like(compiled(np.ones(3), 1e200), want)


@pytest.mark.parametrize("size", [4, 100_000])
def test_results_own_their_memory_as_numpys_do(size):
    def f(a):
        b, c, d = a + 1, a * 2, a - 1
        return b, c[1:], c, d, torch.from_numpy(d)

    compiled = firesteel.compile(f, fullgraph=True)
    for _ in range(3):
        b, part, c, d, tensor = compiled(np.ones(size))
        b.resize(2)
        tensor.zero_()
        assert part.base is c and c.base is None and not d.any()


@pytest.mark.parametrize("cls", [np.float64, np.float32, np.int64, np.int32])
def test_a_scalar_that_varies_needs_few_recordings(cls):
    def f(x, value):
        scaled = value * 2 / 3 + np.cos(value)
        return x * scaled + float(value) + x[int(value) % 3], scaled, -value, value > 100

    same_as_eager(f, cases=[(torch.randn(3), cls(n)) for n in range(1, 25)], fullgraph=True)
    assert count("captures") <= 3


def test_a_scalar_is_fixed_where_its_value_or_class_is_needed():
    def f(x, value):
        return x + torch.tensor(value), f"{value}", {value: 1}, value.real, value is value

    same_as_eager(f, cases=[(torch.randn(()), np.float64(n % 4)) for n in range(12)])


@pytest.mark.parametrize("view", [lambda a: a[0, ...], lambda a: a[:1].reshape(())])
def test_a_view_of_no_dimensions_is_no_scalar(view):
    def f(a):
        part = view(a)
        part += 1

    compiled, a = firesteel.compile(f), np.zeros(2)
    for _ in range(4):
        compiled(a)
    assert a.tolist() == [4, 0]


def test_a_scalar_that_overflows_raises_if_numpy_is_told_to():
    compiled = same_as_eager(lambda x, s: x * (s * 10.0), cases=[(torch.ones(2), np.float64(n)) for n in range(5)])
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        compiled(torch.ones(2), np.float64(1e308))
