"""The transforms of `torch.func`, the control-flow operators and `flex_attention`, inside compiled functions."""

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import count, logged, same_as_eager
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:flex_attention called without")
NET = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())


def loss(w, row):
    return F.cross_entropy((row[None] @ w).tanh(), torch.zeros(1, dtype=torch.long))


def of_module(w, x):
    parameters = {"0.weight": w.T, "0.bias": w[0]}
    return vmap(grad(lambda it, row: functional_call(NET, it, row).sum()), (None, 0))(parameters, x)["0.weight"]


TRANSFORMS = {
    "vmap": lambda w, x: vmap(lambda row: (row @ w).dot(w[0]))(x + 1),
    "vmap in chunks": lambda w, x: vmap(lambda row: row.sin() @ w, chunk_size=2, out_dims=1)(x),
    "vmap with dropout": lambda w, x: vmap(lambda row: F.dropout(row @ w), randomness="different")(x),
    "gradients per sample": lambda w, x: vmap(grad(loss), (None, 0))(w, x),
    "functional_call": of_module,
    "vjp": lambda w, x: vjp(lambda it: (it @ w).sin(), x)[1](x @ w)[0],
    "jvp": lambda w, x: jvp(lambda it: (it @ w).sin(), (x,), (x.cos(),))[1],
    "jacrev": lambda w, x: jacrev(lambda row: (row @ w).sin())(x[0]),
    "jacfwd": lambda w, x: jacfwd(lambda row: (row @ w).sin())(x[0]),
    "hessian": lambda w, x: hessian(lambda row: loss(w, row))(x[0]),
}


def with_gradient(fn, rows=5):
    w = torch.randn(4, 3, requires_grad=True)
    result = fn(w, torch.randn(rows, 4))
    return result, torch.autograd.grad(result.square().sum(), w)


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name, backend):
    same_as_eager(TRANSFORMS[name], experiment=with_gradient, fullgraph=True, backend=backend, tolerance=1e-4)
    assert count("opaque_calls") == 0


def test_a_transform_is_recorded_for_each_size():
    same_as_eager(TRANSFORMS["gradients per sample"], cases=zip([5, 6, 7, 5, 7, 6, 6]), experiment=with_gradient)


def test_a_write_through_a_transform_reaches_the_input():
    def experiment(fn):
        x = torch.randn(3, 2)
        return fn(x), x

    same_as_eager(lambda x: vmap(lambda row: row.add_(1) * 2)(x), experiment=experiment)


def test_an_error_inside_a_transform_leaves_no_level_behind():
    def experiment(fn, index):
        try:
            return fn(torch.randn(3, 4), torch.tensor([index]))
        except (IndexError, RuntimeError):
            return torch._C._are_functorch_transforms_active()

    def f(x, index):
        return vmap(grad(lambda row: row.index_select(0, index).sum()))(x)

    for backend in "eager", "native":
        same_as_eager(f, cases=zip([9, 1, 2, 3, 9, 0]), experiment=experiment, backend=backend)


def test_a_transform_with_a_graph_break_runs_eagerly():
    def inner(row):
        firesteel.graph_break()
        return row.sin().sum()

    with logged("dispatch") as lines:
        same_as_eager(lambda x: vmap(grad(inner))(x + 1) * 2, cases=[(torch.randn(3, 2),)] * 4)
    assert any("transform is left to eager" in line for line in lines)


def either_branch(w, x):
    return torch.cond(x.sum() > 0, lambda it: (it @ w).sin(), lambda it: it[:, :3].cos(), (x,)) * 2


def test_cond_takes_either_branch():
    same_as_eager(either_branch, cases=[(torch.randn(4, 3), torch.randn(5, 4)) for _ in range(8)], fullgraph=True)


def test_a_branch_that_is_not_taken_gets_gradients_of_zero():
    same_as_eager(either_branch, cases=[()] * 6, experiment=with_gradient)


def test_cond_under_vmap():
    def f(x):
        return vmap(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,)))(x + 1) * 2

    same_as_eager(f, cases=[(torch.randn(4, 2) * 3,)] * 4)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: -gradient)


@pytest.mark.parametrize("transform", [vmap, lambda fn: grad(lambda x: fn(x).square().sum())])
def test_a_custom_function_keeps_its_rules_inside_a_transform(transform):
    same_as_eager(lambda w, x: transform(Reversed.apply)(x @ w) + 3 * x @ w, cases=[()] * 4, experiment=with_gradient)


def test_a_distribution_checks_its_arguments_under_vmap():
    f = vmap(lambda row: torch.distributions.Normal(row, row.exp()).log_prob(row * 2))
    same_as_eager(lambda x: f(x + 1), torch.randn(3, 2))


def window(batch, head, query, key):
    return (query >= key) & (query - key < 100)


@pytest.mark.parametrize("key_heads", [4, 2])
def test_flex_attention(key_heads):
    mask, bias = create_block_mask(window, None, None, 300, 300, device="cpu"), torch.randn(4, 300)

    def f(query, key, value):
        def score_mod(score, batch, head, q, k):
            return score.tanh() + bias[head, k]

        return flex_attention(query, key, value, score_mod, mask, enable_gqa=key_heads < 4)

    def experiment(fn):
        result = fn(torch.randn(2, 300, 4, 8).transpose(1, 2), *torch.randn(2, 2, key_heads, 300, 8))
        return result, result.stride()

    same_as_eager(f, experiment=experiment, fullgraph=True)
    assert count("opaque_calls") == 0


def test_flex_attention_skips_no_key_that_eager_would_use():
    reach = torch.tensor(10)
    mask = create_block_mask(lambda b, h, q, k: (q - k).abs() < reach, None, None, 384, 384, device="cpu")

    def experiment(fn, distance):
        reach.fill_(distance)
        return fn(*torch.randn(3, 1, 1, 384, 8), block_mask=mask)

    same_as_eager(flex_attention, cases=zip([10, 10, 10, 300, 10]), experiment=experiment)


def test_a_block_mask_may_be_made_in_the_call():
    def f(x):
        return flex_attention(x, x, x, block_mask=create_block_mask(window, None, None, 300, 300, device="cpu"))

    same_as_eager(f, torch.randn(1, 2, 300, 8), fullgraph=True)
