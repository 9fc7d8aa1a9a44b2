"""Routes `torch.compile` and its controls to Firesteel."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

import firesteel
from firesteel._settings import BACKENDS, OPTIONS

CONTROLS = (
    "allow_in_graph",
    "assume_constant_result",
    "disable",
    "list_backends",
    "nonstrict_trace",
    "reset",
    "set_stance",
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
    for name in (options or {}).keys() - OPTIONS:
        _ignore(f"option {name!r}")
    for name in filter(others.get, others):
        _ignore(f"argument {name!r}")
    known = {name: value for name, value in (options or {}).items() if name in OPTIONS}
    return firesteel.compile(
        model, backend=backend, fullgraph=fullgraph, dynamic=dynamic, mode=mode, options=known, disable=disable
    )


def install() -> None:
    """Make `torch.compile`, `Module.compile` and the `torch.compiler` controls use Firesteel from now on."""
    vars(torch)["compile"] = _compile
    vars(torch.compiler).update({name: getattr(firesteel, name) for name in CONTROLS})
