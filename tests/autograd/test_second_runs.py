"""A forward that has to run again, for a second derivative, gives what it gave the first time."""

import pytest
import torch
import torch.nn.functional as F
from support import count, same_as_eager
from torch import nn
from torch.utils.checkpoint import checkpoint

settings = {"scale": 2.0, "slope": 3.0}


@torch.library.custom_op("second_runs::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * settings["scale"]


scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda context, gradient: gradient * settings["slope"])


def second_derivative(loss, w):
    (first,) = torch.autograd.grad(loss, w, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), w)


def in_place(x, w):
    y = x + w
    y[:, ::2].sigmoid_()
    return (y.clone() * w).tanh()


UNSAVED = {
    "sum": lambda x, w: (x + w).sin(),
    "softmax": lambda x, w: F.cross_entropy(x + w, torch.zeros(len(x), dtype=torch.int64)),
    "lookup": lambda x, w: F.layer_norm(F.embedding(torch.arange(3), x) + w, w.shape).exp(),
    "frozen": lambda x, w: (F.relu(x.T @ x / len(x)) * w).cos(),
    "dropout": lambda x, w: F.dropout(x + w, 0.5).sin(),
    "item": lambda x, w: (w * x[0, 0].item()).sin(),
    "in place": in_place,
    "solve": lambda x, w: torch.linalg.solve(x.T @ x / len(x) + torch.eye(8) + w.diag() / 9, w),
    "checkpoint": lambda x, w: checkpoint(lambda w: x + w, w, use_reentrant=False).sin(),
}


@pytest.mark.parametrize("rows", [4, 3000])
@pytest.mark.parametrize("kind", [torch.clone, lambda x: nn.Parameter(x, requires_grad=False)])
@pytest.mark.parametrize("name", UNSAVED)
def test_an_input_that_eager_does_not_save_is_overwritten(name, kind, rows):
    def experiment(fn, is_second_order):
        x, w = kind(torch.randn(rows, 8)), torch.randn(8, requires_grad=True)
        loss = fn(x, w).mean()
        x.normal_()
        return second_derivative(loss, w) if is_second_order else torch.autograd.grad(loss, w)

    same_as_eager(UNSAVED[name], cases=zip([False, False, True, True, True]), experiment=experiment, tolerance=1e-3)


@pytest.mark.parametrize("name", settings)
@pytest.mark.parametrize("is_second_order", [False, True])
def test_a_custom_operators_setting_changes_before_the_backward(name, is_second_order, monkeypatch):
    def experiment(fn):
        monkeypatch.setitem(settings, name, 2.0)
        w = torch.randn(8, requires_grad=True)
        loss = fn(w).sum()
        settings[name] = 0.5
        return second_derivative(loss, w) if is_second_order else torch.autograd.grad(loss, w)

    same_as_eager(lambda w: (scaled(w.cos()) + 1).sin(), experiment=experiment, fullgraph=True)
    assert count("opaque_calls") == 0


def test_an_input_is_refilled_through_numpy():
    def experiment(fn):
        array, w = torch.randn(3000, 8).numpy(), torch.randn(8, requires_grad=True)
        loss = fn(torch.from_numpy(array), w).mean()
        array += 1
        return second_derivative(loss, w)

    same_as_eager(UNSAVED["sum"], cases=[()] * 5, experiment=experiment)


def test_an_overwritten_result_does_not_affect_an_independent_one():
    def experiment(fn):
        x, w = torch.randn(3000, 8, requires_grad=True) * 1, torch.randn(8, requires_grad=True)
        first, second = fn(x, w)
        x.detach().zero_()
        first.mul_(2)
        return second_derivative(second.sum(), w)

    same_as_eager(lambda x, w: ((x + 1).exp(), (w + 1).sin()), experiment=experiment)
