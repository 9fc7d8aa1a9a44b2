"""The ways to saved recordings. The work is in `_saved`, which is imported only once there is some."""

import atexit
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from firesteel import _core, _logs

if TYPE_CHECKING:
    from firesteel._saved import CacheInfo

FOLDER_VARIABLE = "FIRESTEEL_CACHE_DIR"


def save_cache_artifacts() -> "tuple[bytes, CacheInfo] | None":
    """All that has been recorded or loaded since the last `reset`, as bytes, and a list of it. `None` if there is none.

    It is also written to `FIRESTEEL_CACHE_DIR`, if that is set. `FIRESTEEL_LOGS=cache` says what is left out, and why.
    """
    from firesteel import _saved

    return _saved.save()


def load_cache_artifacts(serialized_artifacts: bytes) -> "CacheInfo | None":
    """Let compiled functions use the recordings in what `save_cache_artifacts` gave, where their guards hold.

    Gives a list of them, or `None` if they were made with another Firesteel, PyTorch, Python or processor. Damaged
    bytes raise `ValueError`. An artifact decides what is computed, so load only what you would trust as code.
    """
    from firesteel import _saved

    return _saved.load(serialized_artifacts)


def forget() -> None:
    if "firesteel._saved" in sys.modules:
        from firesteel import _saved

        _saved.forget()


def _is_folder_empty() -> bool:
    try:
        return not os.listdir(os.environ.get(FOLDER_VARIABLE, ""))
    except OSError as error:
        # `_saved` meets any other error again, and warns.
        return isinstance(error, FileNotFoundError)


def _candidates(key: str) -> Iterable[tuple[bytes, object, object]]:
    """Every first call asks, so this is quick where there is nothing to find."""
    if "firesteel._saved" not in sys.modules and _is_folder_empty():
        _logs.emit("cache", f"Has no saved recordings to try for {key}")
        return ()
    from firesteel import _saved

    return _saved.candidates(key)


def _write_folder() -> None:
    if os.environ.get(FOLDER_VARIABLE):
        from firesteel import _saved

        _saved.write_folder()


_core.set_archive(_candidates)
atexit.register(_write_folder)
