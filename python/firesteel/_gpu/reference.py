"""Evaluates a kernel's loop nest with ATen's operators, a block of iterations at a time.

A value is a tensor with a row for each point of the grid and a column for each iteration of a loop, or one that
broadcasts to that. `crates/torch/src/host/proof.rs` makes the description, whose terms are those of the Kernel IR.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Index = tuple[int, list[tuple[int, int]]]
Address = tuple[int, Index, int | None]
Statement = tuple[Any, ...]
Fold = tuple[str, list[int], list[int]]


class Nest(NamedTuple):
    extents: list[int]
    ragged: list[tuple[int, int] | None]
    """For each axis that is one part of a longer one: the axis that counts the parts, and the whole length."""
    arrays: list[tuple[torch.dtype, int | None]]
    """The dtype of each array, and the length of its row if it is scratch."""
    dtypes: list[torch.dtype]
    grid: list[int]
    body: list[Statement]

    def points(self, axes: Sequence[int]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def longest_loop(self) -> int:
        return max([self.points(it[1]) for it in self.statements() if it[0] == "loop"] + [1])

    def statements(self, body: list[Statement] | None = None) -> Iterator[Statement]:
        for statement in self.body if body is None else body:
            yield statement
            if statement[0] == "loop":
                yield from self.statements(statement[2])


class Array(NamedTuple):
    memory: Tensor
    start: int
    log: list[tuple[Tensor, Tensor]] | None = None
    """If given, it gets the offsets of each store, and the elements that were there."""


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    quotient = torch.div(a, _harmless(b), rounding_mode="trunc")
    return torch.where(_harmless(b) == b, quotient, a * b)


def _harmless(divisor: Tensor) -> Tensor:
    """1 in place of the integers by which a division can trap."""
    return divisor.masked_fill((divisor == 0) | (divisor.long() == -1), 1)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "cast": lambda x: x,
    "not": torch.bitwise_not,
    "div": _divide,
    "rem": lambda a, b: a.fmod(b if a.is_floating_point() else _harmless(b)),
    "max": lambda a, b: torch.where((a >= b) | (a != a), a, b),
    "min": lambda a, b: torch.where((a <= b) | (a != a), a, b),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
}
"""The operations whose names are not PyTorch's."""

APPROXIMATE = frozenset("exp expm1 log log1p sin cos tanh erf pow sqrt".split())

# How far two right results may lie apart, in units of the dtype's epsilon. For a sum it is a share of each term.
FUNCTION_ERROR = 16
FOLD_ERROR = 128
ATOMIC_ERROR = 2048


class Evaluation:
    """One run of a nest. With `is_nudged`, each result that depends on a math library or on the order of a sum is moved
    by as much as it may rightly differ, which shows how much the kernel's results may."""

    def __init__(self, nest: Nest, arrays: dict[int, Array], device: torch.device, block: int, is_nudged: bool) -> None:
        self.nest, self.arrays, self.device, self.block, self.is_nudged = nest, dict(arrays), device, block, is_nudged
        self.is_exact = True
        self.scattered: set[int] = set()
        """The arrays in which an index chooses the element to replace. Of several stores to one, any may win."""
        self.stores: dict[int, Tensor] = {}
        """For those of them that have no log, how often each element has been stored."""
        self._values: dict[int, Tensor] = {}
        self._counters: dict[int, Tensor] = {}
        self._mask: Tensor | None = None

    def run(self) -> None:
        nest = self.nest
        for points in self._blocks(nest.points(nest.grid), max(1, self.block // nest.longest_loop())):
            self._rows = (points - points[:1])[:, None]
            self._lanes = self._rows.shape
            self._enter(nest.grid, points[:, None])
            for array, (dtype, length) in enumerate(nest.arrays):
                if length:
                    self.arrays[array] = Array(torch.zeros(len(points) * length, dtype=dtype, device=self.device), 0)
            self._run(nest.body)

    def _blocks(self, count: int, length: int) -> Iterator[Tensor]:
        for first in range(0, count, length):
            yield torch.arange(first, min(count, first + length), device=self.device)

    def _enter(self, axes: Sequence[int], flat: Tensor) -> None:
        for axis in reversed(axes[1:]):
            self._counters[axis], flat = flat % self.nest.extents[axis], flat // self.nest.extents[axis]
        self._counters.update(dict.fromkeys(axes[:1], flat))

    def _run(self, body: list[Statement]) -> None:
        for kind, *rest in body:
            getattr(self, f"_{kind}")(*rest)

    def _let(self, var: int, expression: Statement) -> None:
        dtype = self.nest.dtypes[var]
        match expression:
            case "literal", number:
                exact = torch.float64 if isinstance(number, float) else torch.int64
                value = torch.full((1, 1), number, dtype=exact, device=self.device)
            case "index", index:
                value = self._index(index)
            case "load", address, condition:
                value = self._load(address, condition)
            case _, name, operands:
                value = (OPERATIONS.get(name) or getattr(torch, name))(*(self._values[it] for it in operands))
                if name in APPROXIMATE:
                    value = self._nudge(value, var, FUNCTION_ERROR)
                elif name == "copysign":  # The sign of a NaN is unspecified.
                    self.is_exact = False
                    value = torch.where(self._values[operands[1]].isnan() & self.is_nudged, -value, value)
        self._values[var] = value.to(dtype)

    def _nudge(self, value: Tensor, var: int, error: int) -> Tensor:
        if not value.is_floating_point():
            return value
        self.is_exact = False
        if not self.is_nudged:
            return value
        # Each variable has its own factor, so that the nudges of two like sums do not cancel.
        factor = (-1) ** var * (1 + var % 7 / 4)
        share: float = factor * error * torch.finfo(_working(value.dtype)).eps
        return value * (value.sign() * share + 1)

    def _index(self, index: Index, start: int = 0) -> Tensor:
        base, steps = index
        total = torch.full((1, 1), start + base, dtype=torch.int64, device=self.device)
        for axis, step in steps:
            total = torch.add(total, self._counters[axis], alpha=step)
        return total

    def _offsets(self, address: Address) -> Tensor:
        array, index, indirect = address
        offsets = self._index(index, self.arrays[array].start)
        if length := self.nest.arrays[array][1]:
            offsets = offsets + self._rows * length
        return offsets if indirect is None else offsets + self._values[indirect]

    def _load(self, address: Address, condition: int | None) -> Tensor:
        memory = self.arrays[address[0]].memory
        memory = memory if len(memory) else memory.new_zeros(1)
        # A lane that is masked off may point outside the array.
        value = memory[self._offsets(address).clamp(0, len(memory) - 1)]
        return value if condition is None else torch.where(self._values[condition], value, value.new_zeros(()))

    def _store(self, address: Address, var: int, how: str) -> None:
        array, _, indirect = address
        memory, offsets, value = self.arrays[array].memory, self._offsets(address), self._values[var]
        if how == "add":
            value = self._nudge(value, var, ATOMIC_ERROR)
        if how == "add" or indirect is not None or self._mask is not None:
            offsets, value = offsets.expand(self._lanes), value.expand(self._lanes)
        sizes = [max(pair) for pair in zip(offsets.shape, value.shape)]
        offsets, value = offsets.expand(sizes), value.expand(sizes)
        if self._mask is not None:
            offsets, value = offsets[self._mask], value[self._mask]
        if (log := self.arrays[array].log) is not None:
            log.append((offsets.flatten(), memory[offsets].flatten()))
        memory.index_put_((offsets,), value, accumulate=how == "add")
        if how == "replace" and indirect is not None:
            self.scattered.add(array)
        if array in self.scattered and log is None:
            if array not in self.stores:
                self.stores[array] = torch.zeros_like(memory, dtype=torch.int32)
            self.stores[array].index_put_((offsets,), torch.ones_like(offsets, dtype=torch.int32), accumulate=True)

    def _loop(self, axes: list[int], body: list[Statement], folds: list[Fold]) -> None:
        rows = len(self._rows)
        partials: list[list[list[Tensor]]] = [[] for _ in folds]
        for iterations in self._blocks(self.nest.points(axes), max(1, self.block // rows)):
            self._lanes = torch.Size((rows, len(iterations)))
            self._enter(axes, iterations[None])
            for axis in axes:
                if split := self.nest.ragged[axis]:
                    position = self._counters[split[0]] * self.nest.extents[axis] + self._counters[axis]
                    self._mask = (position < split[1]).expand(self._lanes)
            self._run(body)
            for found, fold in zip(partials, folds):
                found.append(_fold(fold[0], *self._operands(fold)))
        self._mask, self._lanes = None, self._rows.shape
        for found, (name, _, results) in zip(partials, folds):
            # Only a sum or a product can have no iterations.
            found = found or [[torch.full_like(self._rows, name == "prod")]]
            totals = _fold(name, *(torch.cat(parts, 1) for parts in zip(*found)))
            for var, total in zip(results, totals[-len(results) :]):
                if name == "prod" or name == "softmax" and var == results[1]:
                    total = self._nudge(total, var, FOLD_ERROR)
                self._values[var] = total.to(self.nest.dtypes[var])

    def _operands(self, fold: Fold) -> list[Tensor]:
        name, operands, results = fold
        value, *others = (self._values[var].expand(self._lanes) for var in operands)
        value = value.to(_working(value.dtype))
        if name == "sum":
            value = self._nudge(value, results[0], FOLD_ERROR)
        if self._mask is not None:
            value = value.masked_fill(~self._mask, _identity(name, value.dtype))
            others = [it.masked_fill(~self._mask, torch.iinfo(torch.int64).max) for it in others]
        return [value, torch.ones_like(value)] if name == "softmax" else [value, *others]


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)


def _identity(name: str, dtype: torch.dtype) -> float:
    if name in ("sum", "prod"):
        return int(name == "prod")
    most = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    least = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    return most if name.endswith("min") else least


def _fold(name: str, value: Tensor, second: Tensor | None = None) -> list[Tensor]:
    """Reduces each row. The results of several blocks can be folded again in the same way."""
    if name in ("sum", "prod"):
        return [getattr(value, name)(1, keepdim=True)]
    extreme = value.amin(1, keepdim=True) if name.endswith("min") else value.amax(1, keepdim=True)
    if second is None:
        return [extreme]
    if name == "softmax":
        terms = (second * (value - extreme).exp()).masked_fill(value == -math.inf, 0)
        return [extreme, terms.sum(1, keepdim=True).masked_fill(extreme == -math.inf, math.nan)]
    positions = second.masked_fill((value != extreme) & (value == value), torch.iinfo(torch.int64).max)
    return [extreme, positions.amin(1, keepdim=True)]
