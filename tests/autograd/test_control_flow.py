"""`cond`, `while_loop`, the scans and `map` give eager's results, gradients and errors."""

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import count, needs_torch, same_as_eager
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_slices

pytestmark = needs_torch("2.16", "eager differentiates few of these operators")


@pytest.fixture(autouse=True)
def clean_dynamo():
    """Eager runs these operators through Dynamo, which has a limit on recompiles."""
    yield
    torch._dynamo.reset()


def nested(x, w, v):
    def inner(x):
        return torch.cond(x[0, 0] > 0, lambda x: x * w, lambda x: x - 1, (x,))

    return torch.cond(x.sum() > 0, inner, lambda x: x.sin() * v, (x,))


def looping(x, w, v):
    turns = (x[0] > 0.5).sum()
    return torch.while_loop(lambda i, y: i < turns, lambda i, y: (i + 1, (y * w).tanh()), (torch.tensor(0), x + v))[1]


def recurrence(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


LAYERS = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
PROGRAMS = {
    "cond": lambda x, w, v: torch.cond(x.sum() > 0, lambda x: x * w, lambda x: x + v, (x,)) * 2,
    "cond of trees": lambda x, w, v: torch.cond(x.sum() > 0, lambda: (x * w, x + v), lambda: (x.sin(), x.cos()))[0],
    "nested cond": nested,
    "while_loop": looping,
    "scan": lambda x, w, v: scan(lambda total, row: (total * w + row, total * v), x[0] * 2, x)[0],
    "scan backwards": lambda x, w, v: scan(lambda t, row: (t + row, t.sin()), x[:, 0] * 1, x * w, dim=1, reverse=True)[
        1
    ],
    "scan with no results": lambda x, w, v: scan(lambda total, row: (total * w + row, []), x[0] * 2, x)[0],
    "map of a module": lambda x, w, v: map_slices(lambda row: LAYERS(row * w + 1), x),
    "map": lambda x, w, v: map_slices(lambda row, w: row * w.sum(), x, w),
    "associative_scan": lambda x, w, v: associative_scan(torch.add, x * w, 0, True, "generic"),
    "associative_scan of pairs": lambda x, w, v: associative_scan(recurrence, (x.sigmoid(), x * w), 0)[1],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients(name):
    def experiment(fn):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 3), 3, 3)]
        result = fn(*inputs)
        return result, torch.autograd.grad(result.square().sum(), inputs, allow_unused=True)

    same_as_eager(PROGRAMS[name], cases=[()] * 10, experiment=experiment, fullgraph=True)
    assert count("opaque_calls") <= (name == "while_loop")


log = []
IMPURE = {
    "appends": lambda x: log.append(1) or x + 1,
    "returns its argument": lambda x: x,
    "returns a view": lambda x: x.view(-1),
    "has other strides": lambda x: torch.empty_strided((2,), (2,)),
    "has another dtype": lambda x: x.double(),
    "reads data": lambda x: x + 1 if x.sum() > 0 else x - 1,
}


@pytest.mark.parametrize("name", IMPURE)
def test_a_branch_that_eager_refuses(name):
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, IMPURE[name], (x + 1,))

    def experiment(fn):
        log.clear()
        try:
            return fn(torch.ones(2, requires_grad=True)), list(log)
        except Exception as error:
            return type(error), list(log)

    compiled = firesteel.compile(f)
    assert [str(experiment(compiled)) for _ in range(3)] == [str(experiment(f))] * 3


def test_a_branch_that_is_not_taken_draws_nothing():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: F.dropout(x, 0.5), lambda x: x + torch.rand(8), (x,)) * torch.rand(8)

    same_as_eager(f, cases=[(torch.full((8,), sign),) for sign in (1.0, 1.0, -1.0, -1.0, 1.0)], fullgraph=True)


def test_while_loop_runs_any_number_of_times():
    def f(x, limit):
        return torch.while_loop(lambda i, v: i < limit, lambda i, v: (i + 1, v * 0.5 + x), (torch.tensor(0), x + 1))

    same_as_eager(f, cases=[(torch.randn(4), torch.tensor(n)) for n in (2, 2, 0, 40, 1)], fullgraph=True)
    assert count("captures") <= 8


def test_a_branch_that_is_not_taken_depends_on_a_size():
    def f(x, w, v):
        return torch.cond(x.sum() > 100, lambda x: x * (w if (x * 2).shape[0] < 6 else v), lambda x: x * 2, (x,))

    def experiment(fn, size):
        inputs = [torch.randn(shape, requires_grad=True) for shape in (size, (), ())]
        return torch.autograd.grad(fn(*inputs).sum(), inputs, allow_unused=True)

    same_as_eager(f, cases=zip([3, 4, 5, 4, 7, 8, 3]), experiment=experiment, fullgraph=True)


def test_ints_among_the_results():
    def f(x):
        y, factor = torch.cond(x.sum() > 0, lambda x: (x * 2 * 3 + 1, 2), lambda x: (x - 1, 3), (x,))
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y * 2], [0, y * factor])

    same_as_eager(f, cases=[(torch.randn(3),) for _ in range(6)], fullgraph=True)
