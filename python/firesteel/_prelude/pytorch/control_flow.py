"""Stand-ins for PyTorch's control-flow operators.

A predicate that is a tensor is read between two segments. So each branch, and a loop's body with its next test, is a
graph of its own. The scans and `map` are unrolled.

Eager traces all the functions first, also one that it will not call. It refuses those that have side effects or return
their arguments, and it gives a gradient, if only of zeros, to each tensor that any of them reads. Here a *dry run* of
each function finds out the same. Runs do not repeat it. A call that does not pass is left to eager.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from firesteel._prelude.basics import Abandoned, natively
from firesteel._prelude.pytorch.segments import apart, eagerly

# Earlier releases leave the scanned dimension of the results in front.
SCAN_RESTORES_DIM = torch.__version__ >= "2.16"


# The recorder implements these three. Without it there are no dry runs.
def begin_dry_run(*reachable: Any) -> bool:
    return False


def end_dry_run(results: list[Any] | None) -> Any:
    return None


def is_dry_run() -> bool:
    return False


def forms_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """What eager requires to be alike in both branches, or before and after a turn."""
    return tuple(
        [(it.dtype, it.device, it.dim(), it.is_contiguous()) if isinstance(it, Tensor) else type(it) for it in leaves]
    )


class Findings:
    """What a dry run has shown. `structure` is that of the result, and `forms` describes its leaves."""

    def __init__(self, structure: Any, forms: tuple[Any, ...], read: tuple[Tensor, ...], is_pointwise: bool) -> None:
        self.structure, self.forms, self.read, self.is_pointwise = structure, forms, read, is_pointwise

    def has_only_tensors(self) -> bool:
        return bool(self.forms) and all([type(form) is tuple for form in self.forms])


def dry_run(function: Callable[..., Any], /, *args: Any) -> Findings | None:
    if not begin_dry_run(function, args):
        return None
    results = structure = None
    try:
        with torch.no_grad():
            results, structure = pytree.tree_flatten(function(*args))
    except (Exception, Abandoned):
        pass
    finally:
        found = end_dry_run(results)
    return None if found is None else Findings(structure, *found)


def differentiated(*groups: Sequence[Tensor]) -> list[Tensor]:
    tensors = (
        [it for group in groups for it in group if can_have_history(it) and it.requires_grad]
        if torch.is_grad_enabled()
        else []
    )
    return list(dict.fromkeys(tensors))


def can_have_history(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def depending_on(tensors: list[Tensor], results: Any) -> Any:
    """The results, with a history that also sends a gradient of zeros to each of `tensors`."""
    if not tensors:
        return results
    sums = [tensor[None][:0].sum().real.to(tensors[0].device, torch.float32) for tensor in tensors]
    # A square saves its operand. So a second backward pass raises, as it does in eager.
    zero = torch.stack(sums).sum().square()
    leaves, structure = pytree.tree_flatten(results)
    leaves = [it - zero.to(it) if can_have_history(it) else it for it in leaves]
    return pytree.tree_unflatten(leaves, structure)


def are_tensors(values: Sequence[Any]) -> bool:
    return all([isinstance(value, Tensor) for value in values])


def are_alike(new: Sequence[Any], old: Sequence[Any]) -> bool:
    shapes = [[(it.shape, it.dtype) if isinstance(it, Tensor) else type(it) for it in side] for side in (new, old)]
    return shapes[0] == shapes[1]


def is_true(predicate: Tensor | bool) -> bool:
    """A dry run cannot end its segment, and needs only some result, so it takes the predicate to be false."""
    return not is_dry_run() and (predicate if type(predicate) is bool else apart(bool, predicate))


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    if isinstance(pred, (bool, int, float)):
        return true_fn(*operands) if pred else false_fn(*operands)
    if isinstance(pred, Tensor) and pred.numel() == 1 and type(operands) in (tuple, list):
        leaves = pytree.tree_leaves(operands)
        first, second = [dry_run(it, *operands) if are_tensors(leaves) else None for it in (true_fn, false_fn)]
        if first and second and first.structure == second.structure and first.forms == second.forms:
            tensors = differentiated(leaves, first.read, second.read)
            if first.has_only_tensors() or not tensors:
                return choose(pred, true_fn, false_fn, operands, tensors)
    return natively(torch.cond, pred, true_fn, false_fn, operands)


def choose(pred: Tensor, true_fn: Any, false_fn: Any, operands: Sequence[Any], tensors: list[Tensor]) -> Any:
    return depending_on(tensors, true_fn(*operands) if is_true(pred) else false_fn(*operands))


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any) -> Any:
    leaves = pytree.tree_leaves(carried_inputs)
    devices = [it.device for it in leaves if isinstance(it, Tensor)]
    if type(carried_inputs) in (tuple, list) and devices and are_tensors([it for it in leaves if type(it) is not int]):
        test, body = dry_run(cond_fn, *carried_inputs), dry_run(body_fn, *carried_inputs)
        is_test = test is not None and test.forms in (((torch.bool, devices[0], 0, True),), (bool,))
        structures = [pytree.tree_structure(cls(carried_inputs)) for cls in (tuple, list)]
        if test and is_test and body and body.structure in structures and body.forms == forms_of(leaves):
            tensors = differentiated(leaves, test.read, body.read)
            if tensors and not are_tensors(leaves):
                pass
            elif is_true(cond_fn(*carried_inputs)):
                if (carried := repeat(cond_fn, body_fn, carried_inputs, leaves)) is not None:
                    return depending_on(tensors, carried)
            elif tensors:
                # Eager's gradients are then those of one turn.
                return eagerly("it is differentiated after no turn", torch.while_loop, cond_fn, body_fn, carried_inputs)
            else:
                return pytree.tree_unflatten([it if type(it) is int else it.clone() for it in leaves], body.structure)
    return natively(torch.while_loop, cond_fn, body_fn, carried_inputs)


def repeat(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Any, first: list[Tensor]) -> Any:
    """Makes at least one turn. None if the sizes change, which eager refuses."""
    carried = body_fn(*carried)
    if not are_alike(pytree.tree_leaves(carried), first):
        return None
    while is_true(cond_fn(*carried)):
        carried = body_fn(*carried)
    return carried


def stacked(results: list[Any], dim: int = 0) -> Any:
    """Stacks the corresponding leaves of some trees, and moves the new dimension to `dim` where there is one."""
    columns = [torch.stack(column) for column in zip(*[pytree.tree_leaves(result) for result in results])]
    columns = [column.movedim(0, dim) if 0 < dim < column.dim() else column for column in columns]
    return pytree.tree_unflatten(columns, pytree.tree_structure(results[0]))


def length_of(leaves: Sequence[Any], dim: int) -> int:
    """The size that all these tensors have in a dimension, or 0 if there is none."""
    if not leaves or not are_tensors(leaves) or not all([0 <= dim < leaf.dim() for leaf in leaves]):
        return 0
    length: int = leaves[0].size(dim)
    return length if all([leaf.size(dim) == length for leaf in leaves]) else 0


def slices(xs: Any, dim: int = 0) -> list[Any]:
    """The trees of the slices of `xs`. Empty unless it is a tree of tensors of one length."""
    leaves, structure = pytree.tree_flatten(xs)
    columns = [leaf.unbind(dim) for leaf in leaves] if length_of(leaves, dim) else []
    return [pytree.tree_unflatten(row, structure) for row in zip(*columns)]


def wrapped(dim: Any, leaves: Sequence[Any]) -> int:
    """A dimension of the first leaf, counted from the front. Negative if there is no such dimension."""
    if type(dim) is not int or not leaves or not isinstance(leaves[0], Tensor):
        return -1
    return dim + leaves[0].dim() if dim < 0 else dim


def scan(combine_fn: Callable[..., Any], init: Any, xs: Any, **options: Any) -> Any:
    (carried, structure), leaves = pytree.tree_flatten(init), pytree.tree_leaves(xs)
    dim, reverse = wrapped(options.get("dim", 0), leaves), options.get("reverse", False)
    is_usual = not set(options) - {"dim", "reverse"} and type(reverse) is bool and (dim == 0 or SCAN_RESTORES_DIM)
    rows = slices(xs, dim)[:: -1 if reverse else 1] if is_usual and carried and are_tensors(carried) else []
    if rows and (found := dry_run(combine_fn, init, rows[0])) and found.has_only_tensors():
        carry, result = combine_fn(init, rows[0])
        if pytree.tree_structure(carry) == structure and are_alike(pytree.tree_leaves(carry), carried):
            results = [result]
            for row in rows[1:]:
                carry, result = combine_fn(carry, row)
                results.append(result)
            tensors = differentiated(carried, leaves, found.read)
            carry, result = depending_on(tensors, (carry, stacked(results[:: -1 if reverse else 1], dim)))
            return carry, result
    return natively(functools.partial(torch._higher_order_ops.scan, **options), combine_fn, init, xs)


def map_slices(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    rows, others = slices(xs), [it for it in pytree.tree_leaves(args) if isinstance(it, Tensor)]
    if rows and (found := dry_run(f, rows[0], *args)) and found.has_only_tensors():
        tensors = differentiated(pytree.tree_leaves(xs), others, found.read)
        return depending_on(tensors, stacked([f(row, *args) for row in rows]))
    return natively(torch._higher_order_ops.map, f, xs, *args)


def prefixes(combine: Callable[..., list[Tensor]], items: list[Tensor]) -> list[Tensor]:
    """Scans along the first dimension. The results at odd positions are the scan of the combined pairs."""
    length = items[0].size(0)
    if length < 2:
        return items
    odd = prefixes(combine, combine([it[: length - 1 : 2] for it in items], [it[1::2] for it in items]))
    even = combine([it[: (length - 1) // 2] for it in odd], [it[2::2] for it in items]) if length > 2 else []
    results = [item.new_empty(item.shape) for item in items]
    for index, result in enumerate(results):
        result[:1], result[1::2] = items[index][:1], odd[index]
        if even:
            result[2::2] = even[index]
    return results


def associative_scan(
    combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, structure = pytree.tree_flatten(xs)
    front = wrapped(dim, leaves)
    if length_of(leaves, front) > 0 and type(reverse) is bool and combine_mode in ("pointwise", "generic"):
        items = [leaf.movedim(front, 0).flip(0) if reverse else leaf.movedim(front, 0) for leaf in leaves]
        rows = [[item[index] for item in items] for index in (0, -1)]
        found = dry_run(combine_fn, *[pytree.tree_unflatten(row, structure) for row in rows])
        is_generic = combine_mode == "generic"
        if not (found and found.has_only_tensors() and found.structure == structure):
            pass
        elif [form[:3] for form in found.forms] == [form[:3] for form in forms_of(rows[0])]:
            captured = [it for it in differentiated(found.read) if not any([it is own for own in rows[0] + rows[1]])]
            if is_generic or found.is_pointwise and not captured:
                batched = torch.vmap(combine_fn) if is_generic else combine_fn

                def combine(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
                    return pytree.tree_leaves(batched(*[pytree.tree_unflatten(it, structure) for it in (left, right)]))

                results = depending_on([] if is_generic else differentiated(leaves), prefixes(combine, items))
                results = [(it.flip(0) if reverse else it).movedim(0, front) for it in results]
                return pytree.tree_unflatten(results, structure)
    return natively(torch._higher_order_ops.associative_scan, combine_fn, xs, dim, reverse, combine_mode)
