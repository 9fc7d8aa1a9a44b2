"""Finds the variants that serve the whole range of a model's free sizes.

A graph holds only under its conditions: PyTorch treats a size of 1 apart, and the model's Python may branch on sizes.
So many sizes are tried against the conditions, which is cheap, and the model is lowered again where none holds.
"""

import collections
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from firesteel._export.signature import Dim
from firesteel._export.subject import Point, Subject
from firesteel._export.variants import Variant, Weights, refusal

Values = tuple[int, ...]
"""A point, in the order of the signature's free sizes."""

MOST_VARIANTS = 64
SWEEP = [*range(1, 130), *(2**power + step for power in range(8, 18) for step in (-1, 0, 1))]
# A size without a `max` is not expected to exceed this.
LARGEST_LIKELY = 1 << 24
# With more free sizes than this, not every subset of them is tried at 1.
MOST_COMBINED = 4
# Sizes that fail the same conditions are taken to be invalid once eager has raised for this many of them.
MOST_REJECTIONS = 3
# A size is taken to be fixed by the code once this many of its values have each needed a graph of their own.
MOST_FIXED_VALUES = 3
# The model is not run far beyond its example, unless that is small.
AFFORDABLE_SIZE, AFFORDABLE_ELEMENTS, AFFORDABLE_GROWTH = 4200, 1 << 22, 8


class Fixed(Exception):
    """The code has fixed a size that the user left to it."""

    def __init__(self, dim: Dim) -> None:
        self.dim = dim


def tie_equal_sizes(subject: Subject) -> None:
    """Makes one free size of those unnamed ones that are equal in the example, and can change only together."""

    def can_change(dims: Sequence[Dim]) -> bool:
        size = dims[0].example
        others = (it for it in (size + 1, 2 * size, size - 1) if all(dim.allows(it) for dim in dims))
        return any(subject.eager_error({**subject.example_point, **dict.fromkeys(dims, it)}) is None for it in others)

    signature = subject.signature
    axes = {extent.dim: axis for it in signature.inputs for axis, extent in enumerate(it.extents)}
    equal = collections.defaultdict(list)
    for dim in signature.dims:
        if not dim.is_named:
            equal[dim.example].append(dim)
    for group in (group for group in equal.values() if len(group) > 1):
        bound = [dim for dim in group if not can_change([dim])]
        parts = [[dim for dim in bound if axes[dim] == axis] for axis in {axes[dim] for dim in bound}]
        parts = [part for part in parts if can_change(part)]
        rest = [dim for dim in bound if not any(dim in part for part in parts)]
        for part in parts + [rest] * (len(rest) > 1 and can_change(rest)):
            for dim in part[1:]:
                part[0].may_be_fixed &= dim.may_be_fixed
                signature.replace(dim, part[0])


class Coverage:
    def __init__(self, subject: Subject, weights: Weights) -> None:
        self.subject, self.weights, self.dims = subject, weights, subject.signature.dims
        self.example = tuple(dim.example for dim in self.dims)
        self.general = tuple(2 if dim.example == 1 and dim.allows(2) else dim.example for dim in self.dims)
        self.variants: list[Variant] = []
        self.rejected: dict[Values, Exception] = {}
        self.misfits: dict[Variant, dict[Values, str | None]] = collections.defaultdict(dict)

    def point(self, values: Values) -> Point:
        return dict(zip(self.dims, values))

    def misfit(self, variant: Variant, values: Values) -> str | None:
        known = self.misfits[variant]
        if values not in known:
            known[values] = variant.misfit(self.subject.signature.sizes(self.point(values)))
        return known[values]

    def is_covered(self, values: Values) -> bool:
        return any(self.misfit(variant, values) is None for variant in self.variants)

    def failures(self, values: Values) -> tuple[str | None, ...]:
        return tuple(self.misfit(variant, values) for variant in self.variants)

    def is_affordable(self, values: Values) -> bool:
        def elements(values: Values) -> int:
            return sum(map(math.prod, self.subject.signature.sizes(self.point(values))))

        pairs = zip(values, self.general)
        is_near = all(value <= max(AFFORDABLE_SIZE, AFFORDABLE_GROWTH * usual) for value, usual in pairs)
        return is_near and elements(values) <= max(AFFORDABLE_ELEMENTS, AFFORDABLE_GROWTH * elements(self.general))

    def along(self, base: Values, position: int, values: Iterable[int]) -> Iterator[Values]:
        return ((*base[:position], it, *base[position + 1 :]) for it in values if self.dims[position].allows(it))

    def samples(self) -> list[Values]:
        """The points to try, the most general first. They include the neighbours of each number in a condition."""
        texts = " ".join(text for variant in self.variants for text in variant.conditions)
        numbers = {int(digits) + step for digits in re.findall(r"\b\d+\b", texts) for step in (-1, 0, 1)}
        choices = [(usual, 1) if dim.allows(1) else (usual,) for dim, usual in zip(self.dims, self.general)]
        bases = [self.general, self.example, tuple(choice[-1] for choice in choices)]
        if len(self.dims) <= MOST_COMBINED:
            bases += itertools.product(*choices)
        points = dict.fromkeys(bases)
        for base, (position, dim) in itertools.product(list(points), enumerate(self.dims)):
            named = {dim.min, dim.max or dim.min, *(it for it in numbers if it <= (dim.max or LARGEST_LIKELY))}
            values = sorted({*SWEEP, *named}, key=lambda value: abs(value - self.general[position]))
            points.update(dict.fromkeys(self.along(base, position, values)))
        return list(points)

    def open_samples(self) -> list[Values]:
        """The points that no variant serves, and that eager is not known to reject."""
        rejections = collections.Counter(map(self.failures, self.rejected))
        uncovered = (it for it in self.samples() if not self.is_covered(it) and it not in self.rejected)
        return [it for it in uncovered if rejections[self.failures(it)] < MOST_REJECTIONS]

    def find_variants(self) -> list[Variant]:
        self.add(self.example)
        while (values := next(filter(self.is_affordable, self.open_samples()), None)) is not None:
            if error := self.subject.eager_error(self.point(values)):
                self.rejected[values] = error.with_traceback(None)
                continue
            if len(self.variants) == MOST_VARIANTS:
                raise self.refusal(f"its sizes would need over {MOST_VARIANTS} graphs", self.variants[-1], values)
            self.add(values)
            self.require_freedom(is_final=False)
        self.require_freedom(is_final=True)
        if beyond := self.open_samples():
            sizes = ", ".join(f"{dim.name} = {value}" for dim, value in self.point(min(beyond, key=sum)).items())
            text = f"{self.subject.name} needs another graph for {sizes}, which is too far from the example to trace."
            warnings.warn(
                f"{text} The exported model refuses such sizes. Give a larger example, or a `max`.", stacklevel=5
            )
        samples = self.samples()
        for variant in list(self.variants):
            own = [it for it in samples if self.misfit(variant, it) is None]
            others = [it for it in self.variants if it is not variant]
            if all(any(self.misfit(other, it) is None for other in others) for it in own):
                self.variants.remove(variant)
        return self.variants

    def add(self, values: Values) -> None:
        variant = Variant(self.subject, self.point(values), self.weights)
        if self.variants and variant.result != self.variants[0].result:
            raise self.refusal("the form of its result depends on its sizes", self.variants[0], values)
        if (misfit := self.misfit(variant, values)) is not None:
            raise RuntimeError(f"Firesteel has lowered a graph that fails its own condition {misfit}")
        self.variants.append(variant)

    def neighbours(self, variant: Variant, position: int) -> list[Values]:
        """The points that differ from a variant's own in one size, which is not 1."""
        own = tuple(variant.point[dim] for dim in self.dims)
        values = {*SWEEP, *range(own[position] - 64, own[position] + 65), 2 * own[position]} - {1, own[position]}
        return list(self.along(own, position, sorted(values, key=lambda value: abs(value - own[position]))))

    def require_freedom(self, is_final: bool) -> None:
        for position, dim in enumerate(self.dims):
            general = [variant for variant in self.variants if variant.point[dim] > 1]
            if any(self.misfit(it, other) is None for it in general for other in self.neighbours(it, position)):
                continue
            variant = (general or self.variants)[0]
            others = [it for it in self.neighbours(variant, position) if not self.is_covered(it)]
            is_hopeless = len({it.point[dim] for it in general}) >= MOST_FIXED_VALUES
            if others and (is_final or is_hopeless):
                if dim.may_be_fixed:
                    raise Fixed(dim)
                reason = f"its code fixes the size {dim.name} at {variant.point[dim]}"
                raise self.refusal(reason, variant, *others) from next(iter(self.rejected.values()), None)

    def refusal(self, reason: str, variant: Variant, *points: Values) -> Exception:
        """The error, with the line of the first condition of `variant` that one of the points fails."""
        lines = (variant.conditions.get(self.misfit(variant, values) or "") for values in points)
        return refusal(self.subject, reason, next(filter(None, lines), ("", 0)))
