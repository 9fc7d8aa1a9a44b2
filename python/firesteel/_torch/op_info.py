"""What an operator may do besides returning its result: raise, draw random numbers, write, or have side effects.

Recording, lowering, the journal and the tape all ask here. Schemas and tags answer where they can. The lists below
supply the rest, by an operator's base name: `add` also stands for `add_`, `__iadd__` and `_foreach_add`. A name that is
in no list gets the conservative answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

POINTWISE = frozenset(
    """abs acos add addcdiv addcmul and and_ asin atan atan2 bitwise_and bitwise_not bitwise_or ceil clamp clamp_max
    clamp_min clip clone contiguous copy cos cosh detach div divide double elu eq erf exp expm1 fill float floor ge
    gelu gt half hardsigmoid hardswish hardtanh invert isfinite isinf isnan le leaky_relu lerp log log1p log2
    logical_and logical_not logical_or lt masked_fill maximum minimum mul multiply ne neg or or_ pos pow reciprocal
    relu relu6 round rsqrt rsub sigmoid sign silu sin sinh softplus sqrt square sub subtract tan tanh to truediv
    true_divide type type_as where xor zero""".split()
)
"""Pointwise operators. Any operand may be a tensor, none is read as a size, and no float element makes them raise."""

NEVER_RAISING = frozenset(
    """adaptive_avg_pool2d addmm amax amin arange avg_pool2d baddbmm batch_norm bmm cat chunk conv1d conv2d conv3d
    cumsum dropout einsum empty empty_like expand expand_as flatten flip full full_like getattr group_norm layer_norm
    linalg_vector_norm linear log_softmax matmul max max_pool2d mean min mm mse_loss narrow new_ones new_zeros norm
    ones ones_like pad permute rand randn randn_like repeat reshape rms_norm roll scaled_dot_product_attention select
    softmax split split_with_sizes squeeze stack sum t transpose tril triu unbind unflatten unsqueeze var view view_as
    zeros zeros_like _fused_adagrad _fused_adam _fused_adamw _fused_sgd""".split()
)
"""Other operators that cannot raise because of an element's value, provided that sizes are fixed."""

INDEXING = frozenset(
    """as_tensor bucketize cat concat cross_entropy_loss embedding embedding_bag gather index_add index_copy
    index_fill index_put index_reduce index_select isin multi_margin_loss multilabel_margin_loss nll_loss nll_loss_nd
    run_backward scatter scatter_add scatter_reduce searchsorted setitem stack take take_along_dim tensor bitwise_xor
    expand_as floor_divide floordiv fmod logical_xor lshift masked_scatter matmul max min mod outer remainder
    reshape_as rshift view_as""".split()
)
"""Operators that read every tensor argument as indices or values, never as a size."""

DATA_DEPENDENT = frozenset(
    """argwhere bincount combinations masked_select nonzero unique unique_consecutive unique_dim _unique _unique2
    _pack_padded_sequence _pad_packed_sequence linalg_lstsq histogramdd""".split()
)
"""Operators whose result sizes depend on element values. Most are composite, and so have no tag that says so."""

COLLECTIVES = "_c10d_functional"
REGISTRY = torch._library.simple_registry.singleton._data
RANGES = frozenset({"arange", "range"})
STATISTICS = ("running_mean", "running_var", "running_min", "running_max")
"""Parameters that kernels write to, although the schema does not say so and the version counter does not advance."""


@dataclass(frozen=True)
class OpInfo:
    """The facts about one operator. `crates/libtorch/src/op_info.rs` has a struct with the same fields."""

    is_pointwise: bool
    may_fail: bool
    """The operator may raise for some element values, even when all sizes are fixed."""
    draws: bool
    sizes_depend_on_data: bool
    sizes_depend_on_floats: bool
    takes_only_values: bool
    """No tensor argument is read as a size."""
    updates_statistics: bool


def _overloads(name: str) -> list[OpOverload]:
    packets = [getattr(torch.ops.aten, form, None) for form in (name, name + "_") if name]
    return [overload for packet in packets if isinstance(packet, OpOverloadPacket) for overload in overloads_of(packet)]


def overloads_of(callee: Any) -> list[OpOverload]:
    is_packet: bool = isinstance(callee, OpOverloadPacket)
    return [getattr(callee, name) for name in callee.overloads()] if is_packet else [callee]


def _info(name: str, overloads: Sequence[OpOverload]) -> OpInfo:
    tags = {tag for overload in overloads for tag in overload.tags}
    parameters = {parameter.name for overload in overloads for parameter in overload._schema.arguments}
    return OpInfo(
        is_pointwise=name in POINTWISE,
        may_fail=name not in POINTWISE and name not in NEVER_RAISING,
        draws=torch.Tag.nondeterministic_seeded in tags,
        sizes_depend_on_data=name in DATA_DEPENDENT or torch.Tag.dynamic_output_shape in tags,
        sizes_depend_on_floats=name in RANGES or name.lstrip("_").startswith(("upsample", "fractional")),
        takes_only_values=name in POINTWISE or name in INDEXING,
        updates_statistics=not name.endswith("backward") and not parameters.isdisjoint(STATISTICS),
    )


def of_function(name: str) -> OpInfo:
    """The facts for all the overloads of a PyTorch function, given its base name."""
    # Listing an operator's overloads is slow, and tells nothing new of a pointwise one.
    return _info(name, [] if name in POINTWISE else _overloads(name))


@functools.lru_cache(maxsize=4096)
def of_overload(overload: OpOverload) -> OpInfo:
    return _info(overload._opname.removesuffix("_") if overload.namespace == "aten" else "", [overload])


def written(overload: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call may overwrite."""
    hidden = STATISTICS if overload.namespace == "aten" and of_overload(overload).updates_statistics else ()
    parameters = [(at, it.name) for at, it in enumerate(overload._schema.arguments) if it.is_write or it.name in hidden]
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in parameters])


@functools.lru_cache(maxsize=4096)
def may_draw(overload: object) -> bool:
    """Whether the operator may draw random numbers. Any custom operator is assumed to."""
    if not isinstance(overload, OpOverload) or overload.namespace.startswith(("prim", "profiler", "c10d")):
        return False
    return overload.namespace != "aten" and not is_wait(overload) or of_overload(overload).draws


def _schemas(name: str) -> Any:
    return torch._C._jit_get_schemas_for_operator(f"aten::{name}")


@functools.cache
def may_give_view(name: str) -> bool:
    """Whether some overload of this ATen operator returns a view. True for an unknown operator."""
    schemas = _schemas(name)
    return not schemas or any(it.alias_info and not it.is_write for schema in schemas for it in schema.returns)


@functools.cache
def is_factory(name: str) -> bool:
    """Whether some overload of this ATen operator makes a tensor from integers in its first argument, like `zeros`."""
    makers = [schema for schema in _schemas(name) if any("Tensor" in str(it.type) for it in schema.returns)]
    return any("int" in str(first.type) for schema in makers for first in schema.arguments[:1])


@functools.cache
def takes_integers(name: str) -> bool:
    """Whether some overload of this ATen operator has an integer parameter. True for an unknown operator."""
    on_tensors = [schema for schema in _schemas(name) if any("Tensor" in str(it.type) for it in schema.arguments)]
    return not on_tensors or any("int" in str(it.type) for schema in on_tensors for it in schema.arguments)


def is_wait(overload: OpOverload) -> bool:
    return overload.namespace == COLLECTIVES and overload._opname.startswith(("wait_", "_wrap_"))


def is_ordered(callee: object) -> bool:
    """Whether the operator is *ordered*: it has side effects, so its calls must run exactly once and in order.

    That holds if it has a registered effect, prints, is a collective, or neither returns nor mutates anything.
    """
    if isinstance(callee, torch._ops.OpOverloadPacket):
        return any(map(is_ordered, overloads_of(callee)))
    if not isinstance(callee, torch._ops.OpOverload):
        return False
    if callee.namespace in ("aten", "prim", "profiler"):
        return callee._name == "aten::_print"
    if callee.namespace.startswith(COLLECTIVES):
        return not is_wait(callee)
    entry, schema = REGISTRY.get(callee._name), callee._schema
    return entry is not None and entry.effect.effect is not None or not (schema.returns or schema.is_mutable)


def any_is_ordered() -> bool:
    """Whether any ordered operator is in use in this process, so that opaque code might call one."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    definitions = list(torch._library.custom_ops.OPDEFS.values())
    if any(is_ordered(it._opoverload) for it in definitions if not str(it._init_fn.__module__).startswith("torch.")):
        return True
    is_own = ("aten::", "higher_order::", "profiler::")
    return any(entry.effect.effect and not name.startswith(is_own) for name, entry in list(REGISTRY.items()))


def mapped(function: Callable[..., Any], value: Any) -> Any:
    """Applies `function` to each tensor in nested lists and tuples."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, value)
    return found
