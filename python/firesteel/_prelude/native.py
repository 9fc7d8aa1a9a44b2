"""Helpers that the recorder calls natively to inspect and rebuild objects, and the class lists that it consults."""

from __future__ import annotations

import _thread
import collections
import contextvars
import enum
import functools
import gc
import itertools
import re
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar


def relay(callee: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Makes a call. Copies of this function carry the user's file and line, so that warnings and logs report them."""
    return callee(*args, **kwargs) if kwargs else callee(*args)


@functools.lru_cache(maxsize=4096)
def relay_code(file: str, name: str, line: int) -> types.CodeType:
    # In `relay`, the call is two lines below the `def`, so its docstring must stay on one line.
    return relay.__code__.replace(co_filename=file, co_name=name, co_firstlineno=max(line - 2, 0))


def proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def local_attributes(local: Any) -> Any:
    return _thread._local.__getattribute__(local, "__dict__")


def warn_at(message: Any, category: type[Warning] | None, file: str, line: int, module: str) -> None:
    registry = vars(sys.modules.get(module, warnings)).setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category or UserWarning, file, line, module, registry)


def may_raise_warning(category: type[Warning] | None) -> bool:
    return any(
        action == "error" and issubclass(category or UserWarning, cls) for action, _, cls, *_ in warnings.filters
    )


def prints_natively() -> bool:
    """Whether `print` runs no Python code, and has no reason to raise."""
    stream = sys.stdout
    is_native = type(getattr(type(stream), "write", None)) is types.MethodDescriptorType
    return is_native and "write" not in getattr(stream, "__dict__", ()) and not stream.closed


def has_index(items: list[Any], index: int) -> bool:
    return -list.__len__(items) <= index < list.__len__(items)


def class_flags(cls: type) -> int:
    """The flags of a class that can change: whether it is a sequence, a mapping, or abstract."""
    return cls.__flags__ & (1 << 5 | 1 << 6 | 1 << 20)


def resume_iteration(container: Any, view: str | None, is_reversed: bool, position: int) -> Any:
    base = next(base for base in (collections.OrderedDict, dict, set, frozenset) if isinstance(container, base))
    if view is None:
        iterator = base.__iter__(container)
    else:
        iterator = (reversed if is_reversed else iter)(getattr(base, view)(container))
    collections.deque(itertools.islice(iterator, position), maxlen=0)
    return iterator


def place_of_iteration(iterator: Any) -> tuple[Any, ...] | None:
    """The arguments with which `resume_iteration` makes an iterator like this one, or None if there are none."""
    containers = [it for it in gc.get_referents(iterator) if isinstance(it, (dict, set, frozenset))]
    if not containers:
        return frozenset(), None, False, 0
    container = containers[0]
    ways = itertools.product(("keys", "values", "items"), (False, True))
    try:
        left = iterator.__reduce__()[1][0]
    except RuntimeError:
        return None
    for view, is_reversed in ways if isinstance(container, dict) else [(None, False)]:
        whole = list(resume_iteration(container, view, is_reversed, 0))
        position = len(whole) - len(left)
        if type(resume_iteration(container, view, is_reversed, 0)) is type(iterator) and position >= 0:
            if all(map(is_same_item, whole[position:], left)):
                return container, view, is_reversed, position
    return None


def is_same_item(first: Any, second: Any) -> bool:
    is_pair = type(first) is type(second) is tuple and len(first) == len(second) == 2
    return first is second or is_pair and first[0] is second[0] and first[1] is second[1]


def bind_native(descriptor: Any, owner: Any) -> Any:
    if type(descriptor) is types.ClassMethodDescriptorType:
        return descriptor.__get__(None, owner)
    return descriptor.__get__(owner, type(owner))


def filled_fields(instance: Any) -> tuple[Any, ...]:
    """The native descriptors of the fields that must be set to turn a blank instance into a copy of this one."""
    cls = type(instance)
    if cls is types.FunctionType:
        blank = cls(instance.__code__, instance.__globals__, closure=instance.__closure__)
        names = [name for name in FUNCTION_FIELDS if getattr(instance, name, None) is not getattr(blank, name, None)]
        if getattr(instance, "__annotate__", None) is None and instance.__annotations__:
            names.append("__annotations__")
        return tuple(vars(cls)[name] for name in names)
    fields = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in members_of(base)]
    if issubclass(cls, BaseException):
        native = [base for base in cls.__mro__ if base.__module__ == "builtins" and base is not BaseExceptionGroup]
        # Setting `__cause__` also sets `__suppress_context__`, so members such as that one are restored last.
        details = [vars(BaseException)[name] for name in ("args", "__traceback__", "__context__", "__cause__")]
        details += [item for base in native for item in members_of(base)]
        fields += [field for field in details if field.__get__(instance) is not None]
    return tuple(fields)


FUNCTION_FIELDS = "__defaults__ __kwdefaults__ __name__ __qualname__ __doc__ __module__ __annotate__".split()


def members_of(cls: type) -> list[Any]:
    return [item for item in vars(cls).values() if type(item) is types.MemberDescriptorType]


def shown_fields(cls: type) -> tuple[Any, ...]:
    """The descriptors of every field that `__str__` or `__repr__` may show for a native exception class."""
    return vars(BaseException)["args"], *[member for member in members_of(cls) if member.__name__ != "obj"]


def copy_traceback(traceback: Any) -> types.TracebackType | None:
    """Copies only the traceback entries that Firesteel's interpreter made, whose frames keep no values alive."""
    entries, copy = [], None
    while traceback is not None:
        entries += [traceback] * (traceback.tb_lasti == -1)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        copy = types.TracebackType(copy, entry.tb_frame, -1, entry.tb_lineno)
    return copy


def sample_types(*samples: Any) -> tuple[type, ...]:
    return tuple(map(type, samples))


def views_of(mapping: Any) -> tuple[Any, ...]:
    return mapping.keys(), mapping.values(), mapping.items()


VIEWS = sample_types(*views_of({}), *views_of(collections.OrderedDict()))
ITERATORS = sample_types(
    *map(iter, ([], (), "", "\u1234", b"", range(0), range(1 << 99), set(), collections.deque(), *views_of({}))),
    *map(reversed, ([], (), collections.deque(), *views_of({}))),
    iter(collections.OrderedDict()),
    enumerate(()),
    zip(),
)
UNIQUE = (
    *sample_types(None, True, ..., NotImplemented, relay.__code__, re.compile(""), re.match("", ""), int | str),
    *sample_types(list[int], str.join, int.__add__, vars(dict)["fromkeys"], type.__dict__["__name__"], slice.start),
    *sample_types(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
    *(type, types.ModuleType, enum.Enum, contextvars.ContextVar, TypeVar, int, float, str, bytes),
)
CALLABLE_ALIAS = type(Callable[[], None])
VALUES = (bytes, complex, range)
METHOD_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
PLAIN_FIELDS = (types.FunctionType, types.CellType, BaseException)
