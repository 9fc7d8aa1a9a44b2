"""Compiled modules."""

import copy
from typing import Any, ClassVar

from torch import nn

from firesteel._settings import Settings


class _Twin:
    """Stands in for a module, and runs compiled code when it is called.

    Each twin has a class of its own, which derives from this one and the module's, and it shares the module's
    `__dict__`. So attributes, parameters, hooks, the training flag and checkpoint keys are one and the same, and
    methods that call `self(...)` run compiled code.
    """

    _firesteel: ClassVar[tuple[nn.Module, Settings]]

    def __init_subclass__(cls) -> None:
        """Keeps the twin's class out of any registry that the module's class has."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compile_module, self._firesteel

    def __copy__(self) -> nn.Module:
        module, settings = self._firesteel
        return compile_module(copy.copy(module), settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        module, settings = self._firesteel
        return compile_module(copy.deepcopy(module, memo), settings)

    @property
    def _orig_mod(self) -> nn.Module:
        """The name under which `torch.compile` has taught users and libraries to find the module."""
        return self._firesteel[0]


def compile_module(module: nn.Module, settings: Settings) -> nn.Module:
    if isinstance(module, _Twin):
        module = module._orig_mod
    base = type(module)
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__call__": staticmethod(settings.apply(module)),
        "_firesteel": (module, settings),
    }
    twin: nn.Module = object.__new__(type(base.__name__, (_Twin, base), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
