"""The operators through which a graph launches the user's own Triton kernels.

`firesteel::launch_N` takes the number of a `Site`, the grid for each of the kernel's configurations, the numbers among
the arguments, the tensors that are only read, and N tensors that may be written.
"""

from __future__ import annotations

import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel._gpu.pointers import python_function, written_parameters

Settings = tuple[tuple[str, Any], ...]

PLAIN_KERNELS = ("JITFunction", "InterpretedFunction")
SIMPLE_CONSTANTS = (type(None), bool, int, float, str)


class Site(NamedTuple):
    """A kernel, and the form of the arguments with which it is launched."""

    kernel: Any
    arguments: list[tuple[int | str, str, Any]]
    """The position or keyword of each, whether it is a tensor, a number or a constant, and a constant's value."""
    written: tuple[int, ...]
    configs: tuple[Settings, ...]


_lock = threading.Lock()
_library: Any = torch.library.Library("firesteel", "FRAGMENT")  # type: ignore[no-untyped-call]
_defined: set[int] = set()
_sites: list[Site] = []
_plans: dict[object, Any] = {}


def plan(kernel: Any, form: tuple[Any, ...]) -> Any:
    """How a launch is recorded, or `None` if it must be a graph break.

    Gives the site's number, each argument's name, the positions of those that may be written, and for each of the
    kernel's configurations the other values that a grid's function can ask for.
    """
    constants = form[2::3]
    if not all(
        type(it) in SIMPLE_CONSTANTS or type(it).__name__ == "dtype" and hasattr(it, "scalar") for it in constants
    ):
        return None
    key = id(kernel), form, *map(id, getattr(kernel, "configs", ()))
    with _lock:
        if key not in _plans:
            # The kernel is kept, so that no other gets its identity.
            _plans[key] = kernel, _new_plan(kernel, list(zip(form[::3], form[1::3], constants)))
        return _plans[key][1]


def _new_plan(kernel: Any, arguments: list[tuple[int | str, str, Any]]) -> Any:
    is_tuned = type(kernel).__name__ == "Autotuner"
    inner = kernel.fn if is_tuned else kernel
    if type(inner).__name__ not in PLAIN_KERNELS or inner.pre_run_hooks or is_tuned and _has_hooks(kernel):
        return None
    parameters = inspect.signature(python_function(kernel)).parameters
    written_names = written_parameters(kernel)
    if written_names is None or any(type(key) is int and key >= len(parameters) for key, *_ in arguments):
        return None
    written_names.update(kernel.reset_to_zero if is_tuned else ())
    names = tuple(key if isinstance(key, str) else list(parameters)[key] for key, *_ in arguments)
    written = tuple(at for at, name in enumerate(names) if name in written_names and arguments[at][1] == "tensor")
    configs = tuple(tuple(config.kwargs.items()) for config in kernel.configs) if is_tuned else ((),)
    defaults = tuple((name, it.default) for name, it in parameters.items() if it.default is not it.empty)
    settings = tuple(defaults + config for config in configs)
    if not written or not all(type(value) in SIMPLE_CONSTANTS for it in settings for _, value in it):
        return None
    _define(len(written))
    _sites.append(Site(kernel, arguments, written, configs))
    return len(_sites) - 1, names, written, settings


def _has_hooks(tuner: Any) -> bool:
    return bool(tuner.user_defined_pre_hook or tuner.user_defined_post_hook or any(it.pre_hook for it in tuner.configs))


def _define(count: int) -> None:
    if count not in _defined:
        targets = "".join(f", Tensor(a{at}!) target{at}" for at in range(count))
        _library.define(f"launch_{count}(int site, SymInt[] grids, Scalar[] numbers, Tensor[] sources{targets}) -> ()")
        _library.impl(f"launch_{count}", _launch, "CompositeExplicitAutograd")
        _defined.add(count)


def _launch(site: int, grids: list[int], numbers: list[Any], sources: list[Tensor], *targets: Tensor) -> None:
    kernel, arguments, written, configs = _sites[site]
    supplies = {"number": iter(numbers), "tensor": iter(sources), "target": iter(targets)}
    args, kwargs = [], {}
    for at, (key, kind, constant) in enumerate(arguments):
        value = constant if kind == "constant" else next(supplies["target" if at in written else kind])
        if isinstance(key, str):
            kwargs[key] = value
        else:
            args.append(value)

    def grid(given: dict[str, Any]) -> tuple[int, ...]:
        fitting = [at for at, config in enumerate(configs) if all(given.get(name, it) == it for name, it in config)]
        at = max(fitting, key=lambda at: len(configs[at]))
        return tuple(grids[3 * at : 3 * at + 3])

    kernel.run(*args, grid=grid, warmup=False, **kwargs)
