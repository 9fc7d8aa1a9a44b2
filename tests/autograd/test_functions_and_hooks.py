"""Custom `Function`s and gradient hooks inside compiled code."""

import pytest
import torch
from support import count, same_as_eager
from torch.autograd import Function
from torch.autograd.function import once_differentiable

calls = []


class Clipped(Function):
    limit = 0.5

    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.cos() * (x.abs() < Clipped.limit) * context.scale, None


class Swish(Function):
    forward = staticmethod(lambda x, scale: x * x.sigmoid())
    setup_context = staticmethod(lambda context, inputs, output: context.save_for_backward(inputs[0], output))

    @staticmethod
    def backward(context, gradient):
        x, y = context.saved_tensors
        return gradient * (y + x.sigmoid() * (1 - y)), None


class Counted(Clipped):
    @staticmethod
    def backward(context, gradient):
        calls.append(gradient.sum().item())
        return gradient, None


class Masked(Clipped):
    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        gradient[0] = 0
        return gradient, None


class Reversed(Function):
    forward = staticmethod(lambda context, x, scale: x)
    backward = staticmethod(lambda context, gradient: (-gradient, None))


@pytest.mark.parametrize("function", [Clipped, Swish, Counted, Masked, Reversed])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_custom_function(function, is_last):
    def f(x, scale):
        y = function.apply(x.sin(), scale)
        return y if is_last else y.exp()

    def experiment(fn, scale):
        calls.clear()
        x = torch.randn(8, requires_grad=True)
        y = fn(x, scale)
        return y, torch.autograd.grad(y, x, torch.randn(8)), list(calls)

    same_as_eager(f, cases=zip([1.0, 2.0, 3.0, 4.0, 5.0]), experiment=experiment, fullgraph=True)
    assert count("opaque_calls") == 0 or function not in (Clipped, Swish)


@pytest.mark.parametrize("function", [Clipped, Swish])
def test_second_derivatives_and_whole_steps_of_a_custom_function(function):
    def step(x):
        return torch.autograd.grad(function.apply(x * 0.3, 2.0).exp().sum(), x)

    def experiment(fn):
        x = torch.randn(8, requires_grad=True)
        (first,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    same_as_eager(step, torch.randn(8, requires_grad=True), fullgraph=True)
    same_as_eager(lambda x: function.apply(x * 0.3, 2.0).exp(), cases=[()] * 5, experiment=experiment)


def test_what_a_backward_reads_may_change_after_the_forward(monkeypatch):
    def experiment(fn, limit):
        monkeypatch.setattr(Clipped, "limit", 0.5)
        x = torch.randn(8, requires_grad=True)
        y = fn(x)
        Clipped.limit = limit
        return torch.autograd.grad(y.sum(), x)

    same_as_eager(lambda x: Clipped.apply(x * 2, 1.0) + x, cases=zip([0.5, 0.5, 0.5, 9.0]), experiment=experiment)


def hooked(x, log):
    y = x.sin()
    y.register_hook(lambda gradient: log.append(gradient.clone()) or gradient * 2)
    return (y * y).cos()


def hooked_and_overwritten(x, log):
    y = x * 2
    y.register_hook(log.append)
    return y.mul_(3).cos()


def hooked_and_unhooked(x, log):
    y = x.sin()
    y.register_hook(log.append).remove()
    log.append(y[1:])
    log[-1].retain_grad()
    return log[-1].exp()


def hooked_leaf(x, log):
    x.register_hook(lambda gradient: -gradient)
    (x.sin() * 2).sum().backward()
    return x.cos()


@pytest.mark.parametrize("f", [hooked, hooked_and_overwritten, hooked_and_unhooked, hooked_leaf])
def test_a_hook_is_added_in_compiled_code(f):
    def experiment(fn):
        x, log = torch.randn(8, requires_grad=True), []
        fn(x, log).sum().backward()
        return x.grad, log, [it.grad for it in log]

    same_as_eager(f, cases=[()] * 4, experiment=experiment, fullgraph=f is not hooked_leaf)
    assert f is not hooked or count("captures") == 1


class Marked(Function):
    forward = staticmethod(lambda context, x: context.mark_dirty(x) or x)
    backward = staticmethod(lambda context, gradient: gradient * 5)


@pytest.mark.parametrize("change", [Marked.apply, lambda y: y.detach().mul_(2)])
def test_a_hook_stays_with_the_history_that_it_was_added_to(change):
    def f(x, log):
        y = x * 2
        part = y if change == Marked.apply else y[1:]
        part.register_hook(lambda gradient: log.append(gradient.clone()))
        change(y)
        return part.sin()

    def experiment(fn):
        x, log = torch.randn(8, requires_grad=True), []
        return torch.autograd.grad(fn(x, log).sum(), x), log

    same_as_eager(f, experiment=experiment)


def function(backward, keep=lambda context, x, y, setting: None, name="backward"):
    def forward(context, x, setting):
        y = x.exp()
        context.save_for_backward(x)
        keep(context, x, y, setting)
        return y

    return type("Custom", (Function,), {"forward": staticmethod(forward), name: staticmethod(backward)})


def keep_setting(context, x, y, setting):
    context.setting = setting


def keep_result(context, x, y, setting):
    context.y = y


FACTORS = [1.0]
LOOKING = {
    "vjp": function(lambda c, g: (g * FACTORS[0], None), name="vjp"),
    "class of a number": function(lambda c, g: (g * isinstance(c.setting[0], float), None), keep_setting),
    "attribute of a parameter": function(lambda c, g: (g * getattr(c.saved_tensors[0], "scale", 1), None)),
    "layout": function(lambda c, g: (g * (1 + g.is_contiguous()), None)),
    "list": function(lambda c, g: (g * c.setting[1][0], None), keep_setting),
    "result": function(lambda c, g: (g * c.y, None), keep_result),
}


@pytest.mark.parametrize("name", LOOKING)
@pytest.mark.parametrize("is_second_order", [False, True])
def test_a_backward_sees_the_real_pass(name, is_second_order):
    def f(x, number):
        return LOOKING[name].apply(x, (number, FACTORS if name == "list" else None)), x.square()

    def experiment(fn, number):
        x, FACTORS[0] = torch.nn.Parameter(torch.randn(8)), 1.0
        x.scale = 3
        y, square = fn(x, number)
        FACTORS[0] = number
        (first,) = torch.autograd.grad(y.sum() + square.sum(), x, create_graph=is_second_order)
        return first, is_second_order and torch.autograd.grad(first.sum(), x)

    same_as_eager(f, cases=zip([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), experiment=experiment)


def test_the_input_of_a_function_that_saves_a_mask_may_be_overwritten():
    class Gated(Function):
        forward = staticmethod(lambda context, x: context.save_for_backward(x > 0) or x * 2)
        backward = staticmethod(lambda context, gradient: gradient * context.saved_tensors[0])

    def experiment(fn):
        leaf = torch.randn(8, requires_grad=True)
        x = leaf * 1
        x -= fn(x)
        return torch.autograd.grad(x.sum(), leaf)

    same_as_eager(lambda x: Gated.apply(x) * 3, experiment=experiment, fullgraph=True)
    assert count("opaque_calls") == 0
