"""A compiler for PyTorch programs."""

from firesteel import _logs, pytree
from firesteel._compile import compile, counters, list_backends, reset
from firesteel._controls import (
    allow_in_graph,
    assume_constant_result,
    disable,
    graph_break,
    mark_dynamic,
    mark_static,
    nonstrict_trace,
    set_stance,
)
from firesteel._core import GraphBreakError, __version__

__all__ = [
    "GraphBreakError",
    "__version__",
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "counters",
    "disable",
    "graph_break",
    "list_backends",
    "mark_dynamic",
    "mark_static",
    "nonstrict_trace",
    "pytree",
    "reset",
    "set_stance",
]

_logs.enable_from_environment()
