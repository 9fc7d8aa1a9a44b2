"""A wrapper that shares all the state of an `nn.Module`, but is called differently: compiled, or disabled.

The wrapper shares the module's `__dict__`, so attributes, parameters, hooks and the training flag are the same objects.
Its class derives from the module's, so that methods which call `self(...)` reach the wrapper's `__call__`. That class
is hidden: code that asks for it, instantiates it or changes it gets the module's class.
"""

import copy
import copyreg
import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import fx, nn
from torch.compiler import is_dynamo_compiling

PREFIX = "_orig_mod."
"""The prefix that `torch.compile` adds to the keys of a state dict."""


@dataclass(frozen=True)
class Wrapping:
    module: nn.Module
    make: Callable[[nn.Module, Any], nn.Module]
    """Wraps another module in the same way, given `settings`. Pickles refer to this function by name."""
    settings: object
    call: Callable[..., Any]
    methods_for: Callable[[type], dict[str, Any]] = lambda base: {}


class _Transparent(type):
    """The metaclass of wrapper classes. It forwards subclassing, calls, changes and comparisons to the base class."""

    _firesteel_base: type
    _firesteel_replaced: dict[str, object]

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **options: Any) -> Any:
        plain = tuple(base._firesteel_base if isinstance(base, _Transparent) else base for base in bases)
        return types.new_class(name, plain, options, lambda namespace: namespace.update(members))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._firesteel_base(*args, **kwargs)

    def __setattr__(cls, name: str, value: object) -> None:
        # `mock.patch` undoes the patch of a compiled method by storing the member that it found on this class.
        if name in vars(cls) and value is vars(cls)[name]:
            return delattr(cls, name)
        if name in vars(cls._firesteel_base):
            cls._firesteel_replaced.setdefault(name, vars(cls._firesteel_base)[name])
        setattr(cls._firesteel_base, name, value)

    def __delattr__(cls, name: str) -> None:
        # `mock.patch` sees the base's members as inherited, so it undoes a patch by deleting the attribute.
        if name in cls._firesteel_replaced:
            setattr(cls._firesteel_base, name, cls._firesteel_replaced.pop(name))
        else:
            delattr(cls._firesteel_base, name)

    def __eq__(cls, other: object) -> bool:
        return cls._firesteel_base == other

    def __hash__(cls) -> int:
        return hash(cls._firesteel_base)

    def __subclasscheck__(cls, other: type) -> bool:
        # `ABCMeta.__subclasscheck__` consults subclasses, this one included, so calling it would recurse for ever.
        return type.__subclasscheck__(cls._firesteel_base, other)

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__subclasscheck__(cls._firesteel_base, type(instance))


@functools.cache
def _transparent(metaclass: type) -> type:
    derived = _Transparent if metaclass is type else type(metaclass.__name__, (_Transparent, metaclass), {})
    copyreg.pickle(derived, _reduce_class)
    return derived


def _reduce_class(cls: Any) -> tuple[Callable[..., Any], tuple[type]]:
    return _same, (cls._firesteel_base,)


class _Hook:
    """A hook that was registered on a wrapper. It receives the wrapper in place of the underlying module.

    This object impersonates the user's hook, since programs look for their hooks by class, name or equality.
    """

    _hook: Callable[..., Any]
    _wrapper: weakref.ref[nn.Module]

    def __init__(self, hook: Callable[..., Any], wrapper: nn.Module) -> None:
        vars(self).update(_hook=hook, _wrapper=weakref.ref(wrapper))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._hook)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hook, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._hook, name, value)

    def __eq__(self, other: object) -> bool:
        return self is other or self._hook == other

    def __hash__(self) -> int:
        return hash(self._hook)

    def __call__(self, module: nn.Module, /, *args: Any) -> Any:
        wrapper = self._wrapper()
        is_its_own = wrapper is not None and wrapper.__dict__ is module.__dict__
        return self._hook(wrapper if is_its_own else module, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _same, (self._hook,)


def _same(value: object) -> object:
    return value


def _hook_registrar(name: str) -> Callable[..., Any]:
    def register(self: Any, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return getattr(super(Wrapper, self), name)(_Hook(hook, self), *args, **kwargs)

    return register


class Wrapper:
    """The first base of every wrapper class. The second is the module's own class."""

    _firesteel: ClassVar[Wrapping]
    _firesteel_base: ClassVar[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        base = cls._firesteel_base
        return object.__new__(base) if base.__new__ is object.__new__ else base.__new__(base, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Keeps the wrapper's class out of any registry that the module's class has."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapping = self._firesteel
        # `object.__new__` can make an instance that has nothing to do with the module. FX knows only the
        # modules that are in the tree.
        is_traced = is_fx_tracing() and _has_proxy(args, kwargs)
        # Dynamo, which traces the branches of an eager `torch.cond`, cannot compare dictionaries.
        if is_traced or not is_dynamo_compiling() and self.__dict__ is not wrapping.module.__dict__:
            return self._firesteel_base.__call__(self, *args, **kwargs)
        result = wrapping.call(*args, **kwargs)
        # A lazy module changes its class in its first call.
        if type(wrapping.module) is not self._firesteel_base:
            _follow_class(self)
        return result

    def __getattr__(self, name: str) -> Any:
        if _is_bound(self) and type(self._firesteel.module) is not self._firesteel_base:
            _follow_class(self)
            return getattr(self, name)
        return self._firesteel_base.__getattr__(self, name)

    @property
    def __class__(self) -> type:
        return type(self._firesteel.module) if _is_bound(self) else self._firesteel_base

    @__class__.setter
    def __class__(self, cls: type) -> None:
        if _is_bound(self):
            self._firesteel.module.__class__ = cls
            _follow_class(self)
        else:
            _set_class(self, cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _is_bound(self):
            _set_class(self, self._firesteel_base)
            return self.__reduce_ex__(protocol)
        return self._firesteel.make, (self._firesteel.module, self._firesteel.settings)

    def __copy__(self) -> Any:
        return _duplicate(self, copy.copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = _duplicate(self, lambda module: copy.deepcopy(module, memo))
        # If a child refers back to this wrapper, copying the module has already made a copy of the wrapper.
        return memo.get(id(self), duplicate)

    @property
    def _orig_mod(self) -> Any:
        """The underlying module, under the name at which users of `torch.compile` and libraries expect it."""
        return self._firesteel.module if _is_bound(self) else self

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, dict) and any(str(key).startswith(PREFIX) for key in state_dict):
            # A deep copy also copies `_metadata`, the module versions, whose keys have the prefix too.
            state_dict = copy.deepcopy(state_dict, {id(value): value for value in state_dict.values()})
            nn.modules.utils.consume_prefix_in_state_dict_if_present(state_dict, PREFIX)
        return self._firesteel_base.load_state_dict(self, state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Called when a parent module loads. The dictionary is the parent's copy, and goes on to the children."""
        for key in [key for key in state_dict if key.startswith(prefix + PREFIX)]:
            state_dict[prefix + key.removeprefix(prefix + PREFIX)] = state_dict.pop(key)
        self._firesteel_base._load_from_state_dict(self, state_dict, prefix, *args, **kwargs)

    register_forward_pre_hook = _hook_registrar("register_forward_pre_hook")
    register_forward_hook = _hook_registrar("register_forward_hook")
    register_full_backward_pre_hook = _hook_registrar("register_full_backward_pre_hook")
    register_full_backward_hook = _hook_registrar("register_full_backward_hook")


def _has_proxy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, fx.Proxy) for value in (*args, *kwargs.values()))


def is_fx_tracing() -> bool:
    """FX patches the call of all modules while it traces."""
    return nn.Module.__call__ is not _CALL


_CALL = nn.Module.__call__
_set_class = vars(object)["__class__"].__set__


def _is_bound(wrapper: Wrapper) -> bool:
    """Whether the wrapper shares its module's `__dict__`. One that `object.__new__` has made afresh does not."""
    return wrapper.__dict__ is wrapper._firesteel.module.__dict__


def _duplicate(wrapper: Wrapper, duplicate: Callable[[Any], Any]) -> Any:
    if not _is_bound(wrapper):
        _set_class(wrapper, wrapper._firesteel_base)
        return duplicate(wrapper)
    return wrapper._firesteel.make(duplicate(wrapper._firesteel.module), wrapper._firesteel.settings)


def _class_for(wrapping: Wrapping) -> type:
    base = type(wrapping.module)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, **wrapping.methods_for(base), "_firesteel": wrapping, "_firesteel_base": base}
    members["_firesteel_replaced"] = {}
    if issubclass(base, fx.GraphModule):
        # A `GraphModule` stores generated code on its class, and looks there to see whether it has done so before.
        members["recompile"] = lambda self: self._orig_mod.recompile()
    # `type.__new__` skips the base's metaclass, which has already run for the base and must not run again.
    metaclass: type = type(base)
    return type.__new__(_transparent(metaclass), base.__name__, (Wrapper, base), members)


def _follow_class(wrapper: Wrapper) -> None:
    _set_class(wrapper, _class_for(wrapper._firesteel))


def wrap(wrapping: Wrapping) -> nn.Module:
    wrapper: nn.Module = object.__new__(_class_for(wrapping))
    object.__setattr__(wrapper, "__dict__", vars(wrapping.module))
    return wrapper


def original(module: nn.Module) -> nn.Module:
    unwrapped: nn.Module = module._orig_mod if isinstance(module, Wrapper) else module
    return unwrapped
