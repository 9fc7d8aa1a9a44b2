"""Watches a `catch_warnings` block while it is recorded. `crates/capture/src/record/silence.rs` explains why."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any


class Silence:
    """Enters the block. It also serves as the pattern of a first filter, which sees every warning and matches none."""

    def __init__(self, manager: Any) -> None:
        self.manager, self.outer, self.has_warned = manager, list(warnings.filters), False
        self.added: list[Any] = []
        self.add_filter(manager.__enter__)

    def match(self, text: str) -> bool:
        self.has_warned = True
        return False

    def add_filter(self, add: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        add(*args, **kwargs)
        filters: Any = warnings.filters
        filters[:] = [it for it in filters if it[1] is not self]
        # A new filter is first, even if it was there already. Entering the block need not add one.
        # An appended filter comes after the caller's, so it is listed as one that does more than ignore.
        is_in_front = add != self.manager.__enter__ or filters != self.outer
        if is_in_front and filters:
            self.added.append(("append",) if kwargs.get("append") else filters[0])
        filters.insert(0, ("ignore", self, Warning, None, 0))

    def ignores(self, message: Any, category: Any, file: str, line: int, module: str) -> bool:
        return any(
            issubclass(category or UserWarning, cls)
            and (text is None or text.match(message))
            and (place is None or place.match(module))
            and number in (0, line)
            for _, text, cls, place, number in (it for it in self.added if it[0] == "ignore")
        )

    def leave(self) -> tuple[bool, bool]:
        """Says whether a warning was given, and whether any filter does more than ignore warnings."""
        self.manager.__exit__(None, None, None)
        return self.has_warned, any(it[0] != "ignore" for it in self.added)
