"""Inlines the forward pass of a custom `autograd.Function`.

The forward is recorded like other code, with a stand-in context. A separate step then creates the autograd node, by
applying a subclass whose `forward` just returns the finished result.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.pytorch.segments import apart

FUNCTION = torch.autograd.Function
FUNCTION_APPLY = vars(torch._C._FunctionBase)["apply"]


class Context:
    """The stand-in for `ctx` in an inlined forward. It lists the calls made on it, to repeat them on the real one."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._told: list[tuple[str, tuple[Any, ...]]] = []

    def save_for_backward(self, *tensors: Tensor) -> None:
        self._told.append(("save_for_backward", tensors))

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._told.append(("mark_dirty", tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._told.append(("mark_non_differentiable", tensors))

    def set_materialize_grads(self, value: Any) -> None:
        self._told.append(("set_materialize_grads", (value,)))

    def set_output_grad_dtype(self, *dtypes: torch.dtype) -> None:
        self._told.append(("set_output_grad_dtype", dtypes))

    def save_for_forward(self, *tensors: Tensor) -> None:
        pass


def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """The stand-in for `Function.apply`. It inlines the forward, and creates the autograd node in a separate step."""
    has_setup = cls.setup_context is not torch.autograd.Function.setup_context
    is_unusual = kwargs or has_setup and len(args) != cls.forward.__code__.co_argcount
    if is_unusual or torch._C._are_functorch_transforms_active():
        return apply_natively(cls, args, kwargs)
    inputs = [argument if isinstance(argument, torch.Tensor) else None for argument in args]
    context = Context(tuple([tensor is not None and tensor.requires_grad for tensor in inputs]))
    with torch.no_grad():
        result = cls.forward(*args) if has_setup else cls.forward(context, *args)
        if has_setup:
            cls.setup_context(context, args, result)
    attributes = vars(context).copy()
    if not any(attributes.pop("needs_input_grad")) or not (torch.is_grad_enabled() or needs_detaching(result)):
        return result
    told = attributes.pop("_told")
    # A step would get a copy of a list. And `mark_dirty` would change a history before the segment has added its hooks.
    if any([has_list(it) for it in attributes.values()]) or any([method == "mark_dirty" for method, _ in told]):
        return apart(attach_backward, cls, inputs, result, told, list(attributes.items()))
    return attach_backward(cls, inputs, result, told, list(attributes.items()))


def has_list(value: Any) -> bool:
    return type(value) is list or type(value) is tuple and any([has_list(item) for item in value])


def function_instance(cls: Any) -> Any:
    """Old code calls `apply` on an instance."""
    instance = allocate_function(cls)
    instance.__init__()
    return instance


def allocate_function(cls: Any) -> Any:
    return cls.__new__(cls)


def needs_detaching(result: Any) -> bool:
    """Whether the forward returned a tensor that requires a gradient, such as its input. `apply` would detach it."""
    outputs = result if type(result) is tuple else (result,)
    return any([isinstance(output, torch.Tensor) and output.requires_grad for output in outputs])


def apply_natively(cls: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return FUNCTION_APPLY(cls, *args, **kwargs)


HANDED_OVER: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("forward pass")


def hand_over(context: Any, *inputs: Any) -> Any:
    """A `forward` that computes nothing. It fills the real context, and returns the result of the inlined forward."""
    result, told, attributes = HANDED_OVER.get()
    # Autograd sets the history of the outputs in place, so it is given new tensors on the same memory.
    outputs = result if type(result) is tuple else (result,)
    fresh = {id(output): output.detach() for output in outputs if isinstance(output, torch.Tensor)}
    fresh |= {id(tensor): tensor for tensor in inputs}
    for method, values in told:
        getattr(context, method)(*(fresh.get(id(value), value) for value in values))
    for name, value in attributes:
        setattr(context, name, fresh.get(id(value), value))
    outputs = tuple(fresh.get(id(output), output) for output in outputs)
    return outputs if type(result) is tuple else outputs[0]


@functools.lru_cache(maxsize=256)
def with_forward_done(cls: Any) -> Any:
    setup = vars(torch.autograd.function._SingleLevelFunction)["setup_context"]
    members = {"forward": staticmethod(hand_over), "setup_context": setup, "_firesteel_inlined": True}
    return type(cls)(cls.__name__, (cls,), members)


def attach_backward(cls: Any, inputs: Any, result: Any, told: Any, attributes: Any) -> Any:
    token = HANDED_OVER.set((result, told, attributes))
    try:
        return apply_natively(with_forward_done(cls), inputs, {})
    finally:
        HANDED_OVER.reset(token)
