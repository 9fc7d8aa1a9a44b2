"""The base of the prelude: sentinels, the lookup of special methods, and the table of stand-ins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


# The sentinels are classes, because the recorder knows a class by its identity alone.
class NULL:
    """Fills the stack slot of a call's absent first argument, like CPython's NULL."""


class DONE:
    """What an exhausted iterator gives."""


class MISSING:
    """Means "no value", where None is a valid value."""


class THROWN:
    """Tags an exception that is thrown into a `yield from`, in the pair `(THROWN, exception)`."""


class Abandoned(BaseException):
    """Raised in a dry run, in the place of a side effect or a graph break."""


def lookup(cls: type, name: str) -> Any:
    """Finds a special method in the class's MRO, as CPython does. The recorder evaluates this call itself."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def bind(attribute: Any, instance: Any, cls: type) -> Any:
    get = lookup(type(attribute), "__get__")
    return attribute if get is MISSING else get(attribute, instance, cls)


def special(instance: Any, name: str) -> Any:
    """The special method `name` bound to `instance`, or `MISSING`."""
    found = lookup(type(instance), name)
    if instance is None and found is not MISSING:
        return getattr(None, name)
    return found if found is MISSING else bind(found, instance, type(instance))


def fail_natively(callee: Callable[..., Any], /, *args: Any) -> None:
    """Makes a call that is sure to raise, so that the error has this CPython's own wording. It is not a graph break."""
    callee(*args)


def name_in_errors(cls: type) -> str:
    """The name of a class in CPython's error messages, which includes the module for a native class."""
    return repr(cls)[8:-2] if type(cls) is type and cls.__flags__ & 1 << 8 else cls.__name__


def natively(callee: Callable[..., Any], /, *args: Any) -> Any:
    """Makes a call that the recorder does not look into."""
    return callee(*args)


def same(left: Any, right: Any) -> Any:
    return left is right or left == right


STAND_INS: dict[Any, Any] = {}
"""For a native callable, the Python that the interpreter runs in its place."""


def stands_in_for(*natives: object) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        STAND_INS.update(dict.fromkeys(natives, function))
        return function

    return register
