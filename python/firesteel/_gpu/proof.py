"""Compares a kernel's first launch with what ATen computes from the same arrays.

Whole graphs cannot be compared like this: rounding grows from layer to layer, and a gradient that should be zero is
nothing but rounding. One kernel can, since both sides start from the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._gpu.reference import Array, Evaluation, Nest

Member = tuple[tuple[Any, ...], list[tuple[int, tuple[Tensor, int]]]]
"""A nest, and for each of its arrays the memory around it and the byte at which it starts."""

CPU = torch.device("cpu")
WORKING_BYTES = {True: 64 << 20, False: 512 << 20}
"""The memory for ATen's intermediate values, by whether they are on the CPU."""
COMPARED_ELEMENTS = 1 << 21
SPARSENESS = 64
"""An array with this many times more elements than the kernel has iterations is not copied, but put back."""
ROUNDING_ERROR = 4
"""In units of a dtype's epsilon."""
UNUSUAL_ERROR, UNUSUAL_SHARE = 4, 0.1
"""A few large elements widen the bound on all others. So besides, only this share of the elements may be off by this
many times the error of a typical one."""


class Proof:
    """Made before a launch, and finished after it.

    It needs two copies of what the kernel stores, and `WORKING_BYTES`. If that is over half of the device's free
    memory, the work is done on the CPU.
    """

    def __init__(self, members: Sequence[Member], device: torch.device, free_bytes: float) -> None:
        nests = [(Nest(*nest), dict(arrays)) for nest, arrays in members]
        memories = [(nest, arrays[array][0]) for nest, arrays in nests for array in _stored(nest)]
        stored = sum(memory.nbytes for nest, memory in memories if not _is_sparse(nest, memory))
        self._expected: list[Expected] = []
        for place in [device] * (2 * stored + WORKING_BYTES[False] <= free_bytes / 2) + [CPU]:
            try:
                self._expected = [it for nest, arrays in nests for it in _expect(nest, arrays, place)]
                break
            except torch.OutOfMemoryError:
                if place is CPU:
                    raise

    def finish(self) -> str | None:
        """Says how the kernel's results differ from ATen's, if they do, and then replaces them by ATen's."""
        fault = next(filter(None, map(Expected.difference, self._expected)), None)
        if fault:
            for expected in self._expected:
                expected.impose()
        return fault


def _stored(nest: Nest) -> set[int]:
    arrays = {statement[1][0] for statement in nest.statements() if statement[0] == "store"}
    return {array for array in arrays if nest.arrays[array][1] is None}


def _is_sparse(nest: Nest, memory: Tensor) -> bool:
    return len(memory) > SPARSENESS * nest.points(nest.grid) * nest.longest_loop()


def _expect(nest: Nest, given: dict[int, tuple[Tensor, int]], place: torch.device) -> Iterator[Expected]:
    real = {}
    for array, (memory, start) in given.items():
        dtype, scratch = nest.arrays[array]
        if scratch is None:
            real[array] = Array(memory.view(dtype), start // dtype.itemsize)
    stored = _stored(nest)
    operands = {array: Array(it.memory.to(place), it.start) for array, it in real.items() if array not in stored}
    block = WORKING_BYTES[place == CPU] // (8 * (len(nest.dtypes) + 8))

    def target(array: Array) -> Array:
        if array.memory.device == place and _is_sparse(nest, array.memory):
            return Array(array.memory, array.start, [])
        return Array(array.memory.to(place, copy=True), array.start)

    def evaluate(is_nudged: bool) -> tuple[dict[int, Expected], bool]:
        targets = {array: target(real[array]) for array in stored}
        evaluation = Evaluation(nest, operands | targets, place, block, is_nudged)
        try:
            evaluation.run()
            return {array: Expected(real[array].memory, evaluation, array) for array in stored}, evaluation.is_exact
        finally:
            for memory, _, log in targets.values():
                for offsets, elements in reversed(log or []):
                    memory.index_put_((offsets,), elements)

    plain, is_exact = evaluate(False)
    if not is_exact:
        # A last bit that differs before a value is rounded to a narrow dtype may decide which way it is rounded.
        epsilon = max(torch.finfo(dtype).eps for dtype in nest.dtypes if dtype.is_floating_point)
        for array, nudged in evaluate(True)[0].items():
            plain[array].allow_for(nudged, epsilon)
    yield from plain.values()


class Expected:
    """What an evaluation has left in one array: in all of it, or at `offsets`. `memory` is the kernel's own array."""

    def __init__(self, memory: Tensor, evaluation: Evaluation, array: int) -> None:
        self.memory, self.offsets = memory, None
        self.values, _, log = evaluation.arrays[array]
        stores = evaluation.stores.get(array)
        if log is not None:
            touched = torch.cat([offsets for offsets, _ in log] or [memory.new_empty(0, dtype=torch.int64)])
            self.offsets, stores = torch.unique(touched, return_counts=True)
            self.values = self.values[self.offsets]
        self._is_contested = stores > 1 if stores is not None and array in evaluation.scattered else None
        self._relative = self._absolute = self._typical = 0.0
        self._nudged: Tensor | None = None
        self._is_unstable = False
        if memory.is_floating_point():
            self._relative = ROUNDING_ERROR * torch.finfo(memory.dtype).eps
            self._absolute = torch.finfo(memory.dtype).tiny

    def impose(self) -> None:
        if self.offsets is None:
            self.memory.copy_(self.values)
        else:
            self.memory.index_put_((self.offsets,), self.values)

    def _unequal(self, other: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """The blocks where `other` is not as expected, each with its elements, the expected ones and which differ."""
        for first in range(0, len(other), COMPARED_ELEMENTS):
            part = slice(first, first + COMPARED_ELEMENTS)
            found, wanted = other[part].to(self.values.device), self.values[part]
            if torch.equal(found, wanted):
                continue
            differs = (found != wanted) & ((found == found) | (wanted == wanted))
            if self._is_contested is not None:
                differs &= ~self._is_contested[part]
            yield part, found.double(), wanted.double(), differs

    def allow_for(self, nudged: Expected, epsilon: float) -> None:
        if self.values.is_floating_point():
            self._typical = ROUNDING_ERROR * epsilon
            self._relative = max(self._relative, self._typical)
        if self.offsets is not None and nudged.offsets is not None and not self.offsets.equal(nudged.offsets):
            # A nudge has led to another index, so the two cannot be compared element by element.
            self._is_unstable = True
            return
        self._nudged = nudged.values
        for _, found, wanted, differs in self._unequal(nudged.values):
            distance = (found - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(~differs, 0)
            self._absolute = max(self._absolute, 2 * distance.max().item())

    def _has_many_errors(self, part: slice, errors: Tensor, wanted: Tensor) -> bool:
        """`errors` is zero where the elements agree."""
        if self._nudged is None:
            return False
        moved = (self._nudged[part].double() - wanted).abs().nan_to_num(0, math.inf)
        sizes = wanted.abs().nan_to_num(0, 0)
        # A constant, such as the score of a masked position, does not move, and says nothing of the others' errors.
        is_computed = (moved > 0) | (errors > 0)
        typical = (moved + sizes * self._typical)[is_computed].median()
        is_unusual = errors > UNUSUAL_ERROR * (sizes * self._relative + moved + typical)
        return bool(is_unusual.sum() > UNUSUAL_SHARE * len(errors))

    def difference(self) -> str | None:
        if self._is_unstable:
            return None
        own = self.memory if self.offsets is None else self.memory[self.offsets]
        for part, found, wanted, differs in self._unequal(own):
            errors = (found - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(~differs, 0)
            if self._absolute and not self._has_many_errors(part, errors, wanted):
                # If a nudge has led to a NaN or an overflow, a right kernel could give anything for some elements.
                sizes = wanted.abs().nan_to_num(0, 0)
                differs &= errors > sizes * self._relative + ((sizes * self._typical).mean() + self._absolute)
            if differs.any():
                worst = errors.masked_fill(~differs, -1).argmax()
                return f"gives {found[worst].item()} where ATen gives {wanted[worst].item()}"
        return None
