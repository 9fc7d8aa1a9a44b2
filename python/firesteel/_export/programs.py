"""Takes an `ExportedProgram` of PyTorch's: its graph as a module that can be recorded, and its free sizes."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._export.signature import Freeing, Input


def check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands for a check that the signature already makes."""


def size_of(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim)


def elements_of(tensor: Tensor) -> int:
    return tensor.numel()


def with_any_grad_mode(is_enabled: bool, body: Callable[..., Any], *args: Any) -> Any:
    return body(*args)


def with_autocast(device: str, dtype: Any, is_enabled: bool, caches: Any, body: Callable[..., Any], *args: Any) -> Any:
    with torch.autocast(device, dtype, is_enabled, caches):
        return body(*args)


PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    "aten.sym_size.int": size_of,
    "aten.sym_numel.default": elements_of,
    "aten._assert_scalar.default": check,
    "aten._assert_tensor_metadata.default": ignore,
    "aten.sym_constrain_range_for_size.default": ignore,
    "wrap_with_set_grad_enabled": with_any_grad_mode,
    "wrap_with_autocast": with_autocast,
}
"""Ordinary Python for the operators that only PyTorch's own export emits."""


def as_module(program: "torch.export.ExportedProgram", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The program's guards stay in the module, and so become conditions of the exported graphs."""
    # Without an example, PyTorch would leave the guards out.
    program = copy.copy(program)
    program.example_inputs = program.example_inputs or (tuple(args), dict(kwargs))
    module: Any = program.module()
    # Neither the hook that checks the arguments' nesting, nor the settings around the guards, can be recorded.
    module.validate_inputs = False
    for node in module.graph.find_nodes(op="call_module"):
        guards = module.get_submodule(node.target)
        guards.forward = inspect.getclosurevars(guards.forward).nonlocals.get("func", guards.forward)
    for name, part in list(module.named_modules()):
        if isinstance(part, torch.fx.GraphModule):
            # Inner graphs are the program's own, and must not change.
            if name:
                module.set_submodule(name, part := torch.fx.GraphModule(part, copy.deepcopy(part.graph)))
            for node in part.graph.nodes:
                if node.op == "call_function":
                    node.target = PLAIN_FORMS.get(str(node.target), node.target)
            part.recompile()
    return module


def free_sizes(freeing: Freeing, program: "torch.export.ExportedProgram", inputs: Sequence[Input]) -> None:
    """`inputs` are in the order in which the program takes them."""
    names = set(program.graph_signature.user_inputs)
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    dims: dict[Any, str] = {}
    for it, value in zip(inputs, (value for value in values if isinstance(value, Tensor))):
        for axis, size in enumerate(value.shape):
            expression: Any = size.node.expr if isinstance(size, torch.SymInt) else None
            for symbol in getattr(expression, "free_symbols", ()):
                if len(expression.free_symbols) > 1 or not expression.diff(symbol).is_Integer:
                    raise ValueError(f"size {axis} of {it.name} is {expression}, which is no `a * dim + b`")
                offset, one = (int(expression.subs(symbol, at)) for at in (0, 1))
                bounds = program.range_constraints[symbol]
                name = dims.setdefault(symbol, f"{it.name}.size({axis})" if expression == symbol else str(symbol))
                # PyTorch lets a size that it traced as "at least 2" be 1 too.
                low = bounds.lower if bounds.lower > 2 else 1
                freeing.free(it, axis, name, (low, min(bounds.upper, sys.maxsize)), one - offset, offset)
