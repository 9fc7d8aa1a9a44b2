"""Finds from a Triton kernel's source which of its arguments it may write through."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import types
from collections.abc import Iterator
from typing import Any

UNKNOWN_EFFECTS = re.compile(r"pointer_type|inline_asm|extern_elementwise|print\b")
"""With these a kernel can reach memory that is not an argument, or has another effect."""
WRITING = ("store", "atomic_", "scatter")
HARMLESS_BUILTINS = frozenset("float int isinstance len max min range".split())


def python_function(kernel: Any) -> Any:
    while not inspect.isfunction(kernel):
        kernel = kernel.fn
    return kernel


def written_parameters(kernel: Any) -> set[str] | None:
    """The names that may be stored through, among them all such parameters. `None` if the kernel may do more."""
    function = python_function(kernel)
    try:
        trees = [_tree(it) for it in _with_helpers(function, set())]
    except (OSError, SyntaxError):
        return None
    if any(UNKNOWN_EFFECTS.search(ast.unparse(tree)) for tree in trees):
        return None
    nodes = [node for statement in trees[0].body for node in ast.walk(statement)]
    written = {name for node in nodes if isinstance(node, ast.Call) for name in _targets(node, function.__globals__)}
    # A pointer may have been computed from any name in any assignment to its own.
    flows = [flow for node in nodes if (flow := _flow(node))]
    while new := {name for targets, sources in flows if targets & written for name in sources} - written:
        written |= new
    return written


def _tree(function: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def _is_tritons(value: object) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] == "triton"


def _with_helpers(function: Any, seen: set[Any]) -> Iterator[Any]:
    """The function, and the user's other kernels that it can reach by name."""
    seen.add(function)
    yield function
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names] + [
        it.cell_contents for it in function.__closure__ or ()
    ]
    modules = [it for it in values if isinstance(it, types.ModuleType) and not _is_tritons(it)]
    for value in values + [vars(module).get(name) for module in modules for name in names]:
        is_kernel = _is_tritons(type(value)) and hasattr(value, "fn")
        if is_kernel and (helper := python_function(value)) not in seen and not _is_tritons(helper):
            yield from _with_helpers(helper, seen)


def _names(node: ast.AST) -> set[str]:
    """The names from which an expression could take a pointer."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "load":
        return set()
    if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
        return set()
    return {node.id} if isinstance(node, ast.Name) else set().union(*map(_names, ast.iter_child_nodes(node)))


def _flow(node: ast.AST) -> tuple[set[str], set[str]] | None:
    match node:
        case ast.Assign(targets=targets, value=value):
            return set().union(*map(_names, targets)), _names(value)
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
            return _names(node.target), _names(node.value)
        case ast.For() | ast.comprehension():
            return _names(node.target), _names(node.iter)
    return None


def _targets(call: ast.Call, scope: dict[str, Any]) -> set[str]:
    """The names through which a call may store. Any argument of the user's own function counts."""
    root = call.func
    while isinstance(root, ast.Attribute):
        root = root.value
    owner = scope.get(root.id) if isinstance(root, ast.Name) else None
    if isinstance(call.func, ast.Name):
        return set() if call.func.id in HARMLESS_BUILTINS and owner is None else _names(call)
    if not isinstance(call.func, ast.Attribute) or owner is not None and not _is_tritons(owner):
        return _names(call)
    if not any(word in call.func.attr for word in WRITING):
        return set()
    return _names(call.args[0] if owner is not None and call.args else call)
