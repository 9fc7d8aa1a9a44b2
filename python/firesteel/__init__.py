"""A compiler for PyTorch programs."""

import os

from firesteel import _helpers, _logs, compiled_autograd, pytree
from firesteel._artifacts import load_cache_artifacts, save_cache_artifacts
from firesteel._compile import compile, counters, list_backends, reset, wait_for_kernels
from firesteel._config import config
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
from firesteel._explain import explain
from firesteel._export import export, load
from firesteel._install import install
from firesteel._logs import set_logs

__all__ = [
    "GraphBreakError",
    "__version__",
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "compiled_autograd",
    "config",
    "counters",
    "disable",
    "explain",
    "export",
    "graph_break",
    "install",
    "list_backends",
    "load",
    "load_cache_artifacts",
    "mark_dynamic",
    "mark_static",
    "nonstrict_trace",
    "pytree",
    "reset",
    "save_cache_artifacts",
    "set_logs",
    "set_stance",
    "wait_for_kernels",
]

_helpers.register_with_core()
_logs.enable_from_environment()
if os.environ.get("FIRESTEEL_TRACE"):
    from firesteel import _trace

    _trace.write_at_exit(os.environ["FIRESTEEL_TRACE"])
