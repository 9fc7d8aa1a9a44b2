"""A compiler for PyTorch programs."""

from firesteel import _logs
from firesteel._compile import compile, counters, list_backends, reset
from firesteel._core import __version__

__all__ = [
    "__version__",
    "compile",
    "counters",
    "list_backends",
    "reset",
]

_logs.enable_from_environment()
