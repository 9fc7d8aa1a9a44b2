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
