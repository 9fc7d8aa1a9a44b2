"""Turns generated source into a Triton function."""

import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

Parameters = Sequence[tuple[str, bool]]
"""The type of each parameter as Triton spells it, and whether it is a multiple of 16."""


def define(name: str, source: str, libdevice: Any) -> Any:
    import triton

    # Triton reads a function's source back through `inspect`.
    file = f"<firesteel {name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"__name__": __name__, "triton": triton, "tl": triton.language, "libdevice": libdevice}
    exec(compile(source, file, "exec"), scope)
    return scope[name]
