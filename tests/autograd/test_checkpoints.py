"""Selective checkpoints, and compiled code inside eager checkpoints."""

import functools

import firesteel
import pytest
import torch
from support import assert_same, aten_ops, count, logged, same_as_eager
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

asked = []


def save_products(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


def note_each_question(context, operator, *args, **kwargs):
    asked.append(operator)
    return CheckpointPolicy.PREFER_RECOMPUTE


def save_square_products(context, operator, *args, **kwargs):
    return operator is torch.ops.aten.mm.default and args[1].shape[0] == args[1].shape[1]


def selecting(policy):
    return functools.partial(create_selective_checkpoint_contexts, policy)


def with_gradients(fn):
    x, w = torch.randn(64, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    asked.clear()
    loss = fn(x, w)
    return loss, torch.autograd.grad(loss, (x, w)), len(asked)


def selective_loss(context_fn):
    def block(x, w):
        return ((x @ w).sin() @ w).sin()

    return lambda x, w: checkpoint(block, x, w, use_reentrant=False, context_fn=context_fn).sum()


@pytest.mark.parametrize(
    ("context_fn", "products"),
    [
        (selecting([torch.ops.aten.mm.default]), 6),
        (selecting(save_products), 6),
        (lambda: create_selective_checkpoint_contexts(save_products), 6),
        (selecting([]), 8),
    ],
)
def test_a_selective_checkpoint_repeats_only_what_its_policy_does_not_save(context_fn, products):
    with logged("schedule") as schedules:
        same_as_eager(selective_loss(context_fn), experiment=with_gradients, tolerance=1e-3, fullgraph=True)
    assert "".join(schedules).count("aten::mm") == products and count("opaque_calls") == 0


@pytest.mark.parametrize(
    "context_fn",
    [
        selecting(note_each_question),
        selecting(save_square_products),
        lambda: (torch.enable_grad(), torch.enable_grad()),
    ],
)
def test_contexts_that_only_eager_can_honour(context_fn):
    same_as_eager(selective_loss(context_fn), experiment=with_gradients, tolerance=1e-3)


SELECTIVE_BLOCKS = {
    "needs a saved product": lambda x, w: (x @ w).sin(),
    "stops before its product": lambda x, w: x.sin() @ w,
    "returns a saved product": lambda x, w: [product := x @ w, product.sin()][0],
}


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("name", SELECTIVE_BLOCKS)
@pytest.mark.parametrize("misuse", ["second pass", "overwrite"])
def test_a_selective_checkpoint_raises_where_eager_does(name, misuse, backend):
    def f(x, w):
        return checkpoint(SELECTIVE_BLOCKS[name], x * 2, w, use_reentrant=False, context_fn=selecting(save_products))

    def experiment(fn):
        w = torch.randn(8, 8, requires_grad=True)
        y = fn(torch.randn(4, 8, requires_grad=True), w)
        if misuse == "overwrite":
            y.mul_(2)
        else:
            torch.autograd.grad(y.sum(), w, retain_graph=True)
        try:
            return torch.autograd.grad(y.sum(), w)
        except RuntimeError as error:
            return "extra time" in str(error), "mutated" in str(error)

    same_as_eager(f, cases=[()] * 4, experiment=experiment, backend=backend)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Dropout(0.3), nn.Linear(9, 6))
        self.mood = "calm"

    def forward(self, x):
        return x + self.layers(x) if self.mood.islower() else x


def alone(block, x, log):
    return block(x)


def among_eager_code(block, x, log):
    log.append("before")
    y = block(block(x.sin()).cos() * torch.rand(6))
    log.append("between")
    return y.tanh()


def after_a_call_that_saves_nothing(block, x, log):
    with torch.no_grad():
        scale = block(x)
    return block(x) + scale


def nested(block, x, log):
    return checkpoint(block, block(x), use_reentrant=False).exp()


@pytest.mark.parametrize("changes_guards", [False, True])
@pytest.mark.parametrize("early_stop", [True, False])
@pytest.mark.parametrize("body", [alone, among_eager_code, after_a_call_that_saves_nothing, nested])
def test_compiled_code_inside_an_eager_checkpoint(body, early_stop, changes_guards):
    def history(compile):
        torch.manual_seed(0)
        block, log, results = Block(), [], []
        compiled = compile(block)
        for turn in range(4):
            block.mood = "calm"
            x = torch.randn(5, 6, requires_grad=True)
            with torch.utils.checkpoint.set_checkpoint_early_stop(early_stop):
                y = checkpoint(lambda x: body(compiled, x, log), x, use_reentrant=False)
            if changes_guards:
                block.mood = f"mood {turn}"
            for retain_graph in True, False:
                results.append(torch.autograd.grad(y.sum(), [x, *block.parameters()], retain_graph=retain_graph))
        return results, log, torch.rand(1)

    assert_same(history(firesteel.compile), history(lambda block: block))
    assert count("compiled_runs") > 0


def accumulating(block, x):
    h = x @ x
    h += block(h)
    return h.sin()


def differentiating(block, x):
    y = block(x @ x) + x
    return (torch.autograd.grad(y.sum(), x, create_graph=True)[0] * y).sin()


CALLERS = {
    "direct": lambda block: block,
    "forwarding": lambda block: lambda x: block(x),
    "between": lambda block: lambda x: (block(x @ x) * x).sin(),
    "reducing": lambda block: lambda x: functools.reduce(functools.partial(call_with_first, block), [x, x, x]),
    "accumulating": lambda block: functools.partial(accumulating, block),
    "differentiating": lambda block: functools.partial(differentiating, block),
}
BLOCKS = {
    "saves": lambda h: (h + 1).tanh(),
    "saves a number": lambda h: h * 2,
    "saves for a detached branch": lambda h: h + ((h * 4).round().clamp(-3, 3) / 4 - h).detach(),
    "saves for a mask": lambda h: h + (h.abs() > 0.5),
    "draws": lambda h: nn.functional.dropout(h.sin()),
    "has a checkpoint": lambda h: checkpoint(lambda t: t.sin().cos(), h, use_reentrant=False).exp(),
}


def call_with_first(block, first, _):
    return block(first)


@pytest.mark.parametrize("preserve_rng_state", [True, False])
@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("block", BLOCKS)
def test_both_runs_of_an_eager_checkpoint_save_the_same_tensors(block, caller, preserve_rng_state):
    def history(compile):
        torch.manual_seed(0)
        function, gradients = CALLERS[caller](compile(BLOCKS[block])), []
        for _ in range(4):
            x = torch.randn(4, 4, requires_grad=True)
            checkpoint(function, x, use_reentrant=False, preserve_rng_state=preserve_rng_state).sum().backward()
            gradients.append(x.grad)
        return gradients, torch.rand(1)

    assert_same(history(firesteel.compile), history(lambda fn: fn))
    assert count("captures") > 0


def test_a_function_without_a_gradient_saves_what_eager_does_in_a_checkpoint():
    mask, x = firesteel.compile(lambda h: h.abs() > 0.5), torch.randn(9, requires_grad=True)
    for _ in range(4):
        y = checkpoint(lambda x: (x * mask(x)).sin(), x, use_reentrant=False)
        assert_same(torch.autograd.grad(y.sum(), x)[0], x.cos().detach() * (x.abs() > 0.5))
    assert count("compiled_runs") > 0


@pytest.mark.parametrize("cuts", [1, 2])
def test_a_checkpoint_may_overwrite_its_own_result_after_a_cut(cuts):
    def body(x):
        h = x.sin()
        scale = (x > 0).nonzero().sum()
        update = h[:, :1] * 2
        if cuts == 2:
            scale = (x < 0).nonzero().sum()
        return h.add_(update) * scale

    def history(compile):
        torch.manual_seed(0)
        function = compile(lambda x: checkpoint(body, x, use_reentrant=False))
        inputs = [torch.randn(4, 4, requires_grad=True) for _ in range(5)]
        return [torch.autograd.grad(function(x).sum(), x) for x in inputs]

    assert_same(history(firesteel.compile), history(lambda fn: fn))
    assert count("kernels") > 0


@pytest.mark.parametrize("wrap", [CALLERS["direct"], CALLERS["forwarding"], lambda block: functools.partial(block)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_block_in_an_eager_checkpoint_runs_compiled_both_ways_and_saves_only_its_input(wrap, in_place):
    block, x = Block().eval(), torch.randn(500, 6, requires_grad=True)
    if in_place:
        block.forward = firesteel.compile(block.forward)
    function = wrap(block if in_place else firesteel.compile(block))

    def step():
        y = checkpoint(function, x, use_reentrant=False)
        saved = sum(tensor.numel() for tensor in getattr(y.grad_fn, "saved_tensors", ()))
        y.sum().backward()
        return saved

    assert [step() for _ in range(3)][-1] < 1.1 * x.numel()
    assert not aten_ops(step) & {"gelu", "gelu_backward"}


@pytest.mark.parametrize("caller", ["direct", "between"])
def test_a_block_with_side_effects_repeats_them_in_an_eager_checkpoint(caller):
    def history(compile):
        calls, x = [], torch.ones(3, 3, requires_grad=True)
        block = compile(lambda x: (calls.append(len(calls)), x.sin().exp())[1])
        for _ in range(4):
            checkpoint(CALLERS[caller](block), x, use_reentrant=False).sum().backward()
        return calls, x.grad

    assert_same(history(firesteel.compile), history(lambda fn: fn))
    assert count("compiled_runs") > 0


def test_an_unrelated_backward_does_not_hide_a_write_to_a_checkpoints_argument():
    def f(x, other):
        h = x * 2
        y = checkpoint(torch.sin, h, use_reentrant=False)
        other.exp().sum().backward()
        h.detach().add_(1)
        return y

    compiled = firesteel.compile(f)
    for _ in range(4):
        y = compiled(*(torch.randn(3, requires_grad=True) for _ in range(2)))
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_overwriting_an_argument_of_a_checkpoint_raises(backend):
    def experiment(fn):
        x = torch.randn(4, requires_grad=True) * 2
        y = fn(x)
        x.clamp_(min=0)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()

    same_as_eager(lambda x: checkpoint(torch.exp, x, use_reentrant=False) * 2, experiment=experiment, backend=backend)


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_tensor_that_a_checkpoint_captures_and_does_not_save_may_be_overwritten(backend):
    def f(x, bias):
        return checkpoint(lambda x: x.sin() + bias, x, use_reentrant=False)

    def experiment(fn):
        inputs = [torch.randn(4, requires_grad=True) for _ in range(2)]
        y = fn(*inputs)
        inputs[1].detach().mul_(2)
        return torch.autograd.grad(y.sum(), inputs)

    same_as_eager(f, experiment=experiment, backend=backend)


@pytest.mark.parametrize("change", [lambda y: y.detach().add_(1), lambda y: y.mul_(2), lambda y: None])
def test_a_second_derivative_runs_the_hook_of_a_result_that_is_gone(change):
    def experiment(fn):
        x = torch.randn(4, requires_grad=True)
        y = fn(x)
        y.register_hook(lambda gradient: gradient * 3)
        change(y)
        loss = y.sum()
        del y
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    same_as_eager(lambda x: checkpoint(torch.tanh, x, use_reentrant=False), cases=[()] * 5, experiment=experiment)
