"""Compiled modules."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from firesteel._settings import Settings

Maker = Callable[[nn.Module, Any], nn.Module]


class _Twin:
    """Stands in for a module, and runs compiled code when it is called.

    Each twin has a class of its own, which derives from this one and the module's, and it shares the module's
    `__dict__`. So attributes, parameters, hooks, the training flag and checkpoint keys are one and the same, and
    methods that call `self(...)` run compiled code.
    """

    _firesteel: ClassVar[tuple[Maker, nn.Module, Any]]
    """The function that made it, and its arguments."""

    def __init_subclass__(cls) -> None:
        """Keeps the twin's class out of any registry that the module's class has."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._firesteel[0], self._firesteel[1:]

    def __copy__(self) -> nn.Module:
        make, module, settings = self._firesteel
        return make(copy.copy(module), settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        make, module, settings = self._firesteel
        return make(copy.deepcopy(module, memo), settings)

    @property
    def _orig_mod(self) -> nn.Module:
        """The name under which `torch.compile` has taught users and libraries to find the module."""
        return self._firesteel[1]


def twin(make: Maker, module: nn.Module, settings: object, methods: dict[str, Any]) -> nn.Module:
    """A module with the same state as this one, and other methods."""
    base = type(module)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, **methods, "_firesteel": (make, module, settings)}
    result: nn.Module = object.__new__(type(base.__name__, (_Twin, base), members))
    object.__setattr__(result, "__dict__", vars(module))
    return result


def original(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, _Twin) else module


def _step_methods(base: type, settings: Settings) -> dict[str, Callable[..., Any]]:
    """Training frameworks call methods such as `training_step`, which need not pass through `forward`."""
    names = {name for ancestor in base.__mro__ for name in vars(ancestor) if name.endswith("_step") and name[0] != "_"}
    methods = {name: inspect.getattr_static(base, name) for name in names}
    lenient = dataclasses.replace(settings, fullgraph=False)
    return {name: lenient.apply(method) for name, method in methods.items() if inspect.isfunction(method)}


def compile_module(module: nn.Module, settings: Settings) -> nn.Module:
    module = original(module)
    methods = {"__call__": staticmethod(settings.apply(module)), **_step_methods(type(module), settings)}
    return twin(compile_module, module, settings, methods)
