"""Routes `torch.compile` and its controls to Firesteel."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

import firesteel
from firesteel import _dynamo
from firesteel._settings import BACKENDS, MODES, OPTIONS, users_backend

CONTROLS = (
    "assume_constant_result",
    "disable",
    "list_backends",
    "load_cache_artifacts",
    "nonstrict_trace",
    "reset",
    "save_cache_artifacts",
)

WITHOUT_MEANING = ("cudagraph_mark_step_begin", "cudagraph_mark_warmup_incomplete", "set_enable_guard_collectives")
"""Results of CUDA graphs are copied out, so steps need no marks. Ranks need not agree on when to compile."""

ON_BEHALF_OF_USERS = ("torch.nn.modules.module", "torch.compiler")
"""The modules that define `Module.compile` and `torch.compiler.compile`. A call from them counts as the user's."""

_mentioned: set[str] = set()
_default_backend: object = None


def _ignore(what: str) -> None:
    if what not in _mentioned:
        _mentioned.add(what)
        warnings.warn(f"Firesteel has no use for torch.compile's {what}, and ignores it", stacklevel=4)


def _compile(
    model: Any = None,
    *,
    backend: object = None,
    options: Mapping[str, Any] | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    **others: object,
) -> Any:
    """Replaces `torch.compile`. Unlike `firesteel.compile`, it warns of unknown settings and ignores them.

    Each compiled function counts its own recompiles, so `isolate_recompiles` always holds.
    """
    chosen: Any = _default_backend if backend is None else backend
    if users_backend(chosen) is None:
        if chosen not in (None, "firesteel", *BACKENDS):
            _ignore(f"backend {chosen!r}")
        chosen = chosen if chosen in tuple(BACKENDS) else "native"
        if mode not in (None, *MODES):
            _ignore(f"mode {mode!r}")
            mode = None
        for name in (options or {}).keys() - OPTIONS:
            _ignore(f"option {name!r}")
        options = {name: value for name, value in (options or {}).items() if name in OPTIONS}
    for name in filter(others.get, others):
        _ignore(f"argument {name!r}")
    return firesteel.compile(
        model,
        backend=chosen,
        fullgraph=fullgraph,
        dynamic=dynamic,
        mode=mode,
        options=options,
        disable=disable or bool(_dynamo.setting("disable")),
        recompile_limit=recompile_limit,
    )


def _set_default_backend(backend: object) -> None:
    global _default_backend
    _default_backend = backend


def _get_default_backend() -> object:
    return _default_backend or "inductor"


def _without_meaning(name: str) -> Callable[..., None]:
    return lambda *args, **kwargs: _ignore(f"function {name!r}")


def _nested_compile_region(fn: Any = None, **options: object) -> Any:
    """Equal blocks share their kernels without a mark."""
    _ignore("function 'nested_compile_region'")
    return fn or (lambda fn: fn)


def _substitute_in_graph(original: object, **options: object) -> Any:
    """Firesteel runs the original, at a graph break if it is native."""
    _ignore("function 'substitute_in_graph'")
    return lambda substitute: substitute


def _set_stance(stance: str = "default", **others: object) -> firesteel.set_stance:
    for name in filter(others.get, others):
        _ignore(f"stance argument {name!r}")
    return firesteel.set_stance(stance)


def _allow_in_graph(fn: Any) -> Any:
    return list(map(_allow_in_graph, fn)) if isinstance(fn, list | tuple) else firesteel.allow_in_graph(fn)


def _routed(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `theirs` when the caller is inside PyTorch, and `ours` otherwise.

    PyTorch needs its own compiler to run `cond`, `scan` and others eagerly.
    """

    @functools.wraps(ours)
    def route(*args: Any, **kwargs: Any) -> Any:
        return (theirs if _is_pytorchs(sys._getframe(1)) else ours)(*args, **kwargs)

    return route


def _routed_compile(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Like `_routed`. It has code of its own, by which the recorder knows it."""

    @functools.wraps(_compile)
    def compile(*args: Any, **kwargs: Any) -> Any:
        return (theirs if _is_pytorchs(sys._getframe(1)) else _compile)(*args, **kwargs)

    return compile


def _is_pytorchs(frame: types.FrameType) -> bool:
    module: str = frame.f_globals.get("__name__", "")
    return module.startswith("torch.") and module not in ON_BEHALF_OF_USERS


@functools.cache
def _replacements() -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
    """The replacements for `torch.compile` and its controls. Cached, so that they always wrap PyTorch's originals."""
    controls: dict[str, Callable[..., Any]] = {name: getattr(firesteel, name) for name in CONTROLS}
    controls |= {"set_stance": _set_stance, "allow_in_graph": _allow_in_graph}
    controls |= {"set_default_backend": _set_default_backend, "get_default_backend": _get_default_backend}
    controls.update(nested_compile_region=_nested_compile_region, substitute_in_graph=_substitute_in_graph)
    controls |= {name: _without_meaning(name) for name in WITHOUT_MEANING}
    routed = {name: _routed(ours, getattr(torch.compiler, name, ours)) for name, ours in controls.items()}
    return _routed_compile(torch.compile), routed


def _patch_dynamo(dynamo: types.ModuleType) -> None:
    """Makes the controls that programs still call through `torch._dynamo` reach both compilers."""

    def both(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)
        def call(*args: Any, **kwargs: Any) -> Any:
            ours(*args, **kwargs)
            return theirs(*args, **kwargs)

        return _routed(call, theirs)

    vars(dynamo).update(
        reset=both(firesteel.reset, dynamo.reset), allow_in_graph=both(_allow_in_graph, dynamo.allow_in_graph)
    )


def install() -> None:
    """Make `torch.compile`, `Module.compile` and the `torch.compiler` controls use Firesteel from now on."""
    vars(torch)["compile"], controls = _replacements()
    vars(torch.compiler).update(controls)
    _dynamo.install(_patch_dynamo)
