"""Lets the prelude end a segment without a graph break."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def apart(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `callee` natively between two segments. The recorder does not report this as a graph break."""
    return callee(*args, **kwargs)


def eagerly(reason: str, callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `apart`, for a call that is left to eager. The `dispatch` log gives the reason."""
    return callee(*args, **kwargs)


def after_segment(result: Any) -> Any:
    """Ends the current segment, and then returns `result`."""
    apart(bool)
    return result
