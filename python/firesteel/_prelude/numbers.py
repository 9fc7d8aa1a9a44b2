"""Helpers that guards and steps call for NumPy's scalars and for Python's random numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def number_of(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def on_scalars(callee: Callable[..., Any], classes: Sequence[type], /, *numbers: Any) -> Any:
    """Calls a function on scalars of these classes, and gives its result as a Python number."""
    return number_of(callee(*[cls(number) for cls, number in zip(classes, numbers)]))


def predict_draw(generator: Any, calls: Sequence[tuple[Any, ...]]) -> Any:
    """What the last of these calls of methods would give, if all were made in order."""
    copy = generator.__new__(type(generator))
    copy.setstate(generator.getstate())
    return [getattr(copy, name)(*args) for name, *args in calls][-1]
