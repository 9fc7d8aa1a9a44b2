"""Runs models that Firesteel has exported, on NumPy arrays and without PyTorch."""

import os

from firesteel_runtime import _arrays, _core
from firesteel_runtime._core import ExportedModel, __version__

__all__ = ["ExportedModel", "__version__", "load"]


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> ExportedModel:
    """Load and compile an exported model. Any number of threads may call the result.

    Args:
        threads: The size of the model's pool, the calling thread included. By default, one for each core.
    """
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return _core.load(path, threads, _arrays)
