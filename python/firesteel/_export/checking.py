"""Compares an exported model with eager: at each size that was traced, and at others of each free size."""

import torch
from torch import Tensor

from firesteel import _core
from firesteel._export import trees
from firesteel._export.coverage import Coverage
from firesteel._export.subject import Point, Subject

# The share of its norm by which a float result may be off, and the error that any element may have besides.
TOLERANCE, HALF_TOLERANCE, FLOOR = 1e-3, 5e-2, 1e-5
# Rounding or a tie can change a position, as `argmax` gives. Such a difference goes when floats are disturbed.
SEEDS = 3
OTHER_SIZES = 2


def difference(got: Tensor, want: Tensor, tolerance: float) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, where eager gives {want.dtype}{list(want.shape)}"
    if not want.is_floating_point():
        return None if torch.equal(got, want) else f"differs in {int((got != want).sum())} elements"
    is_same = (got == want) | got.isnan() & want.isnan()
    error = (got.double() - want.double()).masked_fill(is_same, 0).norm()
    # The least float often masks a score, and would hide any error.
    scale = want.double().masked_fill(~(want.abs() < torch.finfo(want.dtype).max / 2), 0).norm()
    return None if error <= tolerance * scale + FLOOR * want.numel() ** 0.5 else f"is off by {error:.3g} in {scale:.3g}"


class Checker:
    def __init__(self, subject: Subject, exported: _core.ExportedModel, coverage: Coverage) -> None:
        self.subject, self.exported, self.coverage = subject, exported, coverage
        graphs = [variant.stored["graph"] for variant in coverage.variants]
        has_halves = any("f16[" in graph for graph in graphs)
        self.tolerance = HALF_TOLERANCE if has_halves else TOLERANCE
        self.has_state = any(variant.state for variant in coverage.variants)

    def check(self) -> None:
        coverage = self.coverage
        points = [self.subject.example_point, *(variant.point for variant in coverage.variants)]
        for point in {tuple(it.values()): it for it in points}.values():
            self.compare(point)
        for position, dim in enumerate(coverage.dims):
            general = max(coverage.variants, key=lambda it: (it.point[dim] > 1, len(it.stored["symbols"])))
            others = [it for it in coverage.neighbours(general, position) if coverage.is_covered(it)]
            # Near and far in turn, since a near size may hide a mistake that a far one shows.
            others = [others[at] for at in (0, 6, 1, 9, 2, 3, 4, 5) if at < len(others)]
            errors: list[Exception | None] = []
            for values in filter(coverage.is_affordable, others):
                if errors.count(None) < OTHER_SIZES:
                    errors.append(self.compare(coverage.point(values)))
            if errors and None not in errors:
                text = f"{self.subject.name} cannot be checked, since eager fails when {dim.name} changes"
                raise ValueError(text) from errors[0]

    def compare(self, point: Point) -> Exception | None:
        """Raises if the results differ. If eager rejects the inputs, gives its error instead."""
        if rejection := self.subject.eager_error(point):
            return rejection
        # A second call shows the state that the first has left.
        for calls in range(1, 2 + self.has_state):
            problems: list[str] = []
            for seed in range(SEEDS):
                try:
                    want = self.subject.eager(point, seed, calls)
                except Exception as error:
                    if problems:
                        continue
                    return error if calls == 1 else None
                if (problem := self.problem(point, seed, calls, want)) is None:
                    break
                problems.append(problem)
            else:
                sizes = "".join(f", {dim.name} = {value}" for dim, value in point.items())
                raise RuntimeError(
                    f"The export of {self.subject.name} differs from eager in call {calls}{sizes}: {problems[0]}"
                )
        return None

    def problem(self, point: Point, seed: int, calls: int, want: list[Tensor]) -> str | None:
        for _ in range(calls):
            args, kwargs = self.subject.arguments(point, seed)
            got = trees.leaves(self.exported(*args, **kwargs))
        self.exported.reset()
        for name, ours, eagers in zip(self.coverage.variants[0].outputs, got, want, strict=True):
            if problem := difference(ours, eagers, self.tolerance):
                return f"{name} {problem}"
        return None
