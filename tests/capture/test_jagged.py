"""Calls on jagged nested tensors are compiled where they treat each row alone."""

import pytest
import torch
import torch.nn.functional as F
from support import count, same_as_eager
from torch import nn

BLOCK = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5).eval(), nn.Linear(16, 8))


def attend(x):
    heads = BLOCK(x).unflatten(-1, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2).sin()


COVERED = {
    "block": lambda x: x + BLOCK(x) / x.size(-1),
    "numbers": lambda x: (2 - x).softmax(-1) * torch.arange(8, dtype=x.dtype) + -(x**2),
    "values": lambda x: (x @ BLOCK[1].weight.T).relu().values() * x.dim(),
}
OTHERS = {
    "over rows": lambda x: (x * 2).softmax(1).cos(),
    "attention": attend,
    "in place": lambda x: (x * 2).add_(1).exp(),
    "for each sequence": lambda x: x.sin() * torch.ones(x.shape[0], 1, 8),
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("name", COVERED | OTHERS)
def test_results_and_gradients(name, needs_gradient):
    def experiment(fn, lengths):
        rows = [torch.randn(length, 8) for length in lengths]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=needs_gradient)
        with torch.set_grad_enabled(needs_gradient):
            result = fn(x)
        values = result.values() if result.is_nested else result
        gradient = torch.autograd.grad(values.square().sum(), x)[0].values() if needs_gradient else None
        return values, gradient, result.is_nested and result.shape[1] == x.shape[1]

    cases = zip([(2, 5), (2, 5), (3, 1, 6), (4, 7), (9, 2, 2), (1, 5)])
    same_as_eager((COVERED | OTHERS)[name], cases=cases, experiment=experiment, fullgraph=True)
    assert name in OTHERS or count("opaque_calls") == 0 and count("captures") <= 2


def test_an_intermediate_that_outlives_the_graph_is_on_the_gradients_path():
    def experiment(fn):
        x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged, requires_grad=True)
        y, loss = fn(x)
        y.register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(loss, x)[0].values()

    def f(x):
        y = x * 2
        return y, (y * y).values().sum()

    same_as_eager(f, cases=[()] * 5, experiment=experiment, fullgraph=True)


def test_dropout_that_is_off_gives_a_copy():
    def experiment(fn):
        x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
        fn(x).mul_(0)
        return x.values()

    same_as_eager(lambda x: F.dropout(x, 0.5, False), experiment=experiment)
