"""The disk cache. Each *place* where a segment begins has a folder, with one artifact file for each recording.

Files are named by a hash of their content and appear by an atomic rename, so processes can share a cache without locks.
Windows refuses most uses of a file that another process has open, so there they are tried again, or left undone.
"""

import contextlib
import hashlib
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from firesteel._artifacts import FOLDER_VARIABLE
from firesteel._saved import container
from firesteel._saved.container import Record

FILES_PER_PLACE = 32
LIMIT_VARIABLE = "FIRESTEEL_CACHE_MB"
DEFAULT_LIMIT_MB = 1024
_BLOCK_BYTES = 4096
_PLACE = re.compile(r"[0-9a-f]{32}")
_OURS = re.compile(r"[0-9a-f]{32}\.firesteel")

_BUSY_RETRIES = 8 if os.name == "nt" else 0

T = TypeVar("T")

_warned_of: set[Path] = set()
_last_stamp = 0


def _root() -> Path | None:
    return Path(setting) if (setting := os.environ.get(FOLDER_VARIABLE)) else None


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _place(root: Path, environment: str, key: str) -> Path:
    return root / _name(f"{environment}\n{key}".encode())


def _warn(root: Path, trouble: str) -> None:
    if root not in _warned_of:
        _warned_of.add(root)
        # A filter that turns warnings into errors must not make the user's call fail.
        with contextlib.suppress(RuntimeWarning):
            message = f"Firesteel's cache in {root} {trouble}. What it lacks is recorded again."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _when_free(action: Callable[[], T]) -> T:
    """Windows reports a file that is in use as one that is forbidden. The waits add up to a quarter of a second."""
    for attempt in range(_BUSY_RETRIES):
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(2**attempt / 1000)
    return action()


def _stamp(path: Path) -> None:
    """Gives a file or folder a later time than any before. The file system's own times are too coarse to keep them in
    order, and so is Windows' clock."""
    global _last_stamp
    _last_stamp = max(time.time_ns(), _last_stamp + 1000)
    os.utime(path, ns=(_last_stamp, _last_stamp))


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if os.name != "nt":
            raise


def _files(place: Path) -> list[Path]:
    """The cache files of one place, oldest first. Another process may remove any of them at any time."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in filter(_OURS.fullmatch, _when_free(lambda: os.listdir(place))):
            with contextlib.suppress(FileNotFoundError):
                found.append((_when_free((place / name).stat).st_mtime_ns, place / name))
    return [path for _, path in sorted(found)]


def _unpack(root: Path, path: Path) -> list[Record]:
    try:
        with _when_free(lambda: path.open("rb")) as file:
            return container.unpack(file.read(min(os.fstat(file.fileno()).st_size, container.SIZE_LIMIT + 1)))
    except FileNotFoundError:
        pass
    except OSError as error:
        _warn(root, f"cannot be read ({error})")
    except ValueError:
        _warn(root, f"has a damaged file, {path.relative_to(root)}")
        with contextlib.suppress(OSError):
            path.unlink()
    return []


def read(environment: Callable[[], str], key: str) -> Iterator[Record]:
    if (root := _root()) is None:
        return
    here = environment()
    try:
        paths = _files(_place(root, here, key))
    except OSError as error:
        _warn(root, f"cannot be read ({error})")
        return
    if paths:
        # A place's own time says when it was last used. A read-only cache still serves.
        with contextlib.suppress(OSError):
            _stamp(paths[0].parent)
    for path in paths:
        yield from (record for record in _unpack(root, path) if (record.environment, record.key) == (here, key))


def write(records: list[Record]) -> None:
    if (root := _root()) is None:
        return
    try:
        for record in container.within_limit(records):
            _add(_place(root, record.environment, record.key), container.pack([record]))
        if records:
            _trim(root)
    except OSError as error:
        _warn(root, f"cannot be written ({error})")


def _add(place: Path, artifact: bytes) -> None:
    place.mkdir(parents=True, exist_ok=True)
    partial = place / f"{os.urandom(8).hex()}.partial"
    path = place / f"{_name(artifact)}.firesteel"
    try:
        partial.write_bytes(artifact)
        _stamp(partial)
        _when_free(lambda: partial.replace(path))
    except PermissionError:
        # A file of this name has this content.
        if not path.exists():
            raise
    finally:
        partial.unlink(missing_ok=True)
    for stale in _files(place)[:-FILES_PER_PLACE]:
        _remove(stale)
    # Only another process's use of the place can prevent this, and that stamps it too.
    with contextlib.suppress(PermissionError):
        _stamp(place)


def _limit_bytes(root: Path) -> float:
    setting = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if float(setting) > 0:
            return float(setting) * 2**20
    _warn(root, f"keeps to {DEFAULT_LIMIT_MB} MB, since {LIMIT_VARIABLE}={setting} is no positive number")
    return DEFAULT_LIMIT_MB * 2**20


def _trim(root: Path) -> None:
    """Removes the places that were used longest ago, until the rest fit the limit. Files of others are left alone."""
    places = []
    for place in (root / name for name in filter(_PLACE.fullmatch, os.listdir(root))):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            files = _files(place)
            # The folder and the end of each file take a block of the disk too.
            size = _BLOCK_BYTES + sum(_when_free(path.stat).st_size + _BLOCK_BYTES for path in files)
            places.append((_when_free(place.stat).st_mtime_ns, size, place, files))
    excess = sum(size for _, size, *_ in places) - _limit_bytes(root)
    for _, size, place, files in sorted(places):
        if excess <= 0:
            break
        excess -= size
        for path in files:
            _remove(path)
        with contextlib.suppress(OSError):
            place.rmdir()


def summary() -> str:
    if (root := _root()) is None:
        return f"off; {FOLDER_VARIABLE} turns it on"
    try:
        sizes = [path.stat().st_size for path in root.glob("*/*.firesteel")]
        nearest = next(path for path in (root, *root.absolute().parents) if path.exists())
    except OSError as error:
        return f"{root} cannot be read ({error})"
    state = "writable" if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) else "NOT writable"
    return f"{root}, {state}, with {len(sizes)} recordings in {sum(sizes) / 1e6:.1f} MB"
