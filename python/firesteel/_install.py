"""Routes `torch.compile` and its controls to Firesteel."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

import firesteel
from firesteel._settings import BACKENDS, MODES, OPTIONS

CONTROLS = (
    "assume_constant_result",
    "disable",
    "list_backends",
    "load_cache_artifacts",
    "nonstrict_trace",
    "reset",
    "save_cache_artifacts",
)

_mentioned: set[str] = set()


def _ignore(what: str) -> None:
    if what not in _mentioned:
        _mentioned.add(what)
        warnings.warn(f"Firesteel has no use for torch.compile's {what}, and ignores it", stacklevel=3)


def _compile(
    model: Callable[..., Any] | None = None,
    *,
    backend: object = None,
    options: Mapping[str, Any] | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    disable: bool = False,
    **others: object,
) -> Any:
    """Unlike `firesteel.compile`, this takes settings that were meant for another compiler."""
    if not (isinstance(backend, str) and backend in BACKENDS):
        if backend not in (None, "firesteel"):
            _ignore(f"backend {getattr(backend, '__name__', backend)!r}")
        backend = "native"
    if mode not in (None, *MODES):
        _ignore(f"mode {mode!r}")
        mode = None
    for name in (options or {}).keys() - OPTIONS:
        _ignore(f"option {name!r}")
    for name in filter(others.get, others):
        _ignore(f"argument {name!r}")
    known = {name: value for name, value in (options or {}).items() if name in OPTIONS}
    return firesteel.compile(
        model, backend=backend, fullgraph=fullgraph, dynamic=dynamic, mode=mode, options=known, disable=disable
    )


def _set_stance(stance: str = "default", **others: object) -> firesteel.set_stance:
    for name in filter(others.get, others):
        _ignore(f"stance argument {name!r}")
    return firesteel.set_stance(stance)


def _allow_in_graph(fn: Any) -> Any:
    return list(map(_allow_in_graph, fn)) if isinstance(fn, list | tuple) else firesteel.allow_in_graph(fn)


def install() -> None:
    """Make `torch.compile`, `Module.compile` and the `torch.compiler` controls use Firesteel from now on."""
    vars(torch)["compile"] = _compile
    controls = {name: getattr(firesteel, name) for name in CONTROLS}
    vars(torch.compiler).update(controls, set_stance=_set_stance, allow_in_graph=_allow_in_graph)
