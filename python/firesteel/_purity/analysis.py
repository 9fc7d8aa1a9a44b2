"""A conservative static analysis of everything that some Python code can reach: its side effects, and what it reads.

The code is not run, and no value is followed through local variables. Instead the analysis finds two facts about the
code as a whole: whether a mutable object from outside escapes into it, and whether it writes to any object at all.
Together they count as a side effect. So does anything that the analysis does not understand.
"""

import collections
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from firesteel._purity.bytecode import CONSTRUCTORS, Load, Path, summarise

TRUSTED_PACKAGES = frozenset(
    """torch firesteel triton numpy scipy numba einops builtins abc bisect cmath collections contextlib copy ctypes
    dataclasses enum functools itertools math numbers operator struct types typing warnings""".split()
)
"""Packages whose functions touch nothing but their arguments, except for those with the names below."""

EFFECT_NAMES = frozenset(
    """backends distributed dump filterwarnings fromfile fromregex genfromtxt io load load_library loadtxt manual_seed
    manual_seed_all memmap random retain_grad save savetxt savez savez_compressed seed seterr simplefilter tofile
    use_deterministic_algorithms warn warn_explicit __dict__ __globals__""".split()
)
EFFECT_BUILTINS = (breakpoint, eval, exec, globals, input, open, vars, __import__)
EFFECT_PREFIXES = ("set_", "register_")
HARMLESS_NAMES = ("set_", "set_grad_enabled", "set_materialize_grads")
ATTRIBUTE_WRITERS = ("setattr", "delattr", "__setattr__", "__delattr__")
WRITER_NAMES = frozenset(
    """add append at batch_norm clear copyto delitem difference_update discard extend fill fill_diagonal iadd inplace
    insert insort instance_norm intersection_update itemset memmove memset move_to_end out place pop popitem put
    putmask remove resize reverse setdefault setitem sort update __delitem__ __iadd__ __setitem__""".split()
)
"""Functions, methods and keywords that write to an object. So do those whose names end with one underscore."""

IMPLICIT_METHODS = ("forward", "backward", "setup_context")
UNUSED_METHODS = ("__repr__", "__str__", "__deepcopy__", "__reduce_ex__", "__setstate__", "__init_subclass__")
CONSTANT_CLASSES = (bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType, enum.Enum)
TORCH_CONSTANT_CLASSES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
CONTAINER_CLASSES = (dict, list, set, collections.OrderedDict)
OBJECT_LIMIT = 2000
MISSING = object()


def _is_trusted(module: object) -> bool:
    """Whether the module with this name is trusted. A native module such as `_operator` counts as `operator`."""
    return isinstance(module, str) and module.partition(".")[0].removeprefix("_") in TRUSTED_PACKAGES


def is_constant(value: object) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and isinstance(value, (numpy.number, numpy.bool_, numpy.dtype))
    return is_numpy or isinstance(value, CONSTANT_CLASSES + TORCH_CONSTANT_CLASSES)


class _Effect(Exception):
    pass


class Analysis:
    """The findings about all the code that can be reached from `roots`: functions, classes or other objects."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.effect = ""
        """Describes a possible side effect other than printing. If it is set, the other findings are incomplete."""
        self.prints = False
        self.catches = False
        """The code has an `except` clause."""
        self.reads_data = False
        """The code reads data, such as a number or a string, from a place that can change. Functions are not data."""
        self.arrays: list[object] = []
        """The tensors and arrays that the code reads. `is_unchanged` does not compare their elements."""
        self.attribute_names: set[str] = set()
        """The name of every attribute that the code reads, on any object."""
        self.names: set[str] = set()
        """Those names, and the names of the trusted functions and classes that the code uses."""

        self._variables: dict[tuple[int, str], tuple[Mapping[str, object], str, object]] = {}
        self._cells: list[tuple[types.CellType, object]] = []
        self._containers: list[tuple[Any, tuple[object, ...]]] = []
        self._visited: dict[tuple[int, bool], object] = {}
        self._namespaces: list[Mapping[str, object]] = []
        self._attributes = dict.fromkeys(Load(name, True) for name in IMPLICIT_METHODS)
        self._strings: set[str] = set()
        self._escaped = ""
        self._writes = False
        self._names_attributes_by_string = False
        self._function = ""
        self.analyse(roots)

    def analyse(self, roots: Iterable[object]) -> None:
        """Analyses more roots, and adds to the findings."""
        try:
            self._analyse(roots)
        except _Effect as effect:
            self.effect = str(effect)
        except RecursionError:
            self.effect = "it reaches too many objects"

    def places(self) -> list[tuple[object, str | None]]:
        """The objects that the code reads, each with a key if only that item is read."""
        whole = [*(cell for cell, _ in self._cells), *(container for container, _ in self._containers), *self.arrays]
        items = [(namespace, name) for namespace, name, _ in self._variables.values()]
        return [*items, *((place, None) for place in whole)]

    def is_unchanged(self) -> bool:
        """Whether everything that the code reads still has the same value."""
        return self._compare(_is_equal)

    def is_valid(self) -> bool:
        """Whether the findings still hold. They survive when a constant or a tensor is replaced by one of its type."""
        return self._compare(_is_alike)

    def _compare(self, is_same: Callable[[object, object], bool]) -> bool:
        for namespace, name, was in self._variables.values():
            if (now := namespace.get(name, MISSING)) is not was and not is_same(was, now):
                return False
        for cell, was in self._cells:
            if (now := _contents(cell)) is not was and not is_same(was, now):
                return False
        for container, items in self._containers:
            found = _items(container)
            if len(found) != len(items):
                return False
            if not all(map(operator.is_, items, found)) and not all(map(is_same, items, found)):
                return False
        return True

    def _analyse(self, roots: Iterable[object]) -> None:
        for root in roots:
            self.visit(root)
        # Types are unknown, so each attribute name is tried on every namespace seen. Each method found may use further
        # names, so repeat until a fixed point.
        progress = None
        while progress != (progress := (len(self._attributes), len(self._visited))):
            if self._names_attributes_by_string:
                self._attributes |= dict.fromkeys(Load(name, True) for name in sorted(self._strings))
            for namespace in list(self._namespaces):
                for name, escapes in [it for it in self._attributes if it.name in namespace]:
                    self._visit_variable(namespace[name], escapes)
        self.attribute_names = {load.name for load in self._attributes}
        if self._escaped and self._writes:
            raise _Effect(self._escaped)

    def refuse(self, action: str) -> _Effect:
        return _Effect(f"`{self._function}` {action}" if self._function else f"it {action}")

    def read(self, namespace: Mapping[str, object], name: str) -> object:
        value = namespace.get(name, MISSING)
        self._variables[id(namespace), name] = namespace, name, value
        return value

    def visit(self, value: Any, escapes: bool = True) -> None:
        if value is MISSING or (id(value), escapes) in self._visited:
            return
        self._visited[id(value), escapes] = value
        if len(self._visited) > OBJECT_LIMIT:
            raise self.refuse("reaches too many objects")
        if isinstance(value, enum.Enum):
            self.visit(type(value))
        elif is_constant(value) or self.visit_operator(value):
            pass
        elif isinstance(value, (tuple, frozenset)):
            self._visit_all([type(value), *value])
        elif type(value) in CONTAINER_CLASSES:
            self._note_object(value, escapes)
            self._visit_container(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value.__name__)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not self._visit_callable(value):
            self._visit_instance(value)

    def visit_operator(self, value: object) -> bool:
        """Visits `value` if it is an operator of `torch.ops`, and says whether it is. A subclass implements this."""
        return False

    def _visit_all(self, values: Iterable[object]) -> None:
        for value in values:
            self.visit(value)

    def _visit_variable(self, value: object, escapes: bool) -> None:
        self.reads_data |= is_constant(value)
        self.visit(value, escapes)

    def _visit_container(self, container: Any) -> None:
        values = container.values() if isinstance(container, dict) else container
        self.reads_data |= not container or any(map(is_constant, values))
        self._visit_all(self._snapshot(container))

    def _snapshot(self, container: Any) -> tuple[object, ...]:
        items = _items(container)
        self._containers.append((container, items))
        return items

    def _note_object(self, value: object, escapes: bool) -> None:
        if escapes and not self._escaped:
            self._escaped = str(self.refuse(f"may write to a {type(value).__name__} from outside"))

    def _note_name(self, name: str) -> None:
        self.names.add(name)
        if name in EFFECT_NAMES or (name.startswith(EFFECT_PREFIXES) and name not in HARMLESS_NAMES):
            raise self.refuse(f"uses `{name}`")
        if name in ATTRIBUTE_WRITERS and not self._function.endswith(CONSTRUCTORS):
            raise self.refuse(f"uses `{name}`")
        self._writes |= name in WRITER_NAMES or name.endswith("_") and not name.endswith("__")
        self._names_attributes_by_string |= name in ("getattr", "hasattr", "attrgetter", "methodcaller")

    def _visit_module(self, name: object) -> None:
        is_operators = str(name).startswith("torch.ops") and name != "torch.ops.aten"
        if not _is_trusted(name) or is_operators:
            raise self.refuse(f"uses the module `{name}`")
        for part in str(name).split("."):
            self._note_name(part)

    def _visit_class(self, cls: type) -> None:
        if _is_trusted(cls.__module__):
            self.names.add(cls.__name__)
        for base in cls.__mro__:
            if _is_trusted(base.__module__):
                continue
            if _is_standard(base.__module__):
                raise self.refuse(f"uses the class `{base.__module__}.{base.__qualname__}`")
            members = vars(base)
            self._namespaces.append(members)
            self._snapshot(members)
            special = [name for name in members if name.startswith("__") and name not in UNUSED_METHODS]
            methods = (types.FunctionType, classmethod, staticmethod)
            self._visit_all(members[name] for name in special if isinstance(members[name], methods))

    def _visit_callable(self, value: Any) -> bool:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._visit_all([value.__self__, value.__func__])
        elif isinstance(value, (classmethod, staticmethod)):
            self.visit(value.__func__)
        elif isinstance(value, property):
            self._visit_all([value.fget, value.fset])
        elif isinstance(value, functools.partial):
            self._visit_all([value.func, *value.args, *value.keywords.values()])
        elif isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType)):
            self._visit_native(value)
        elif isinstance(value, (types.MethodDescriptorType, types.WrapperDescriptorType)):
            self._note_name(value.__name__)
        else:
            return False
        return True

    def _visit_native(self, function: Any) -> None:
        module = getattr(function, "__module__", None)
        if function is print:
            self.prints = True
        elif function in EFFECT_BUILTINS:
            raise self.refuse(f"uses `{function.__name__}`")
        elif module is None:
            self._note_name(function.__name__)
            self.visit(function.__self__)
        elif _is_trusted(module) or _is_standard(module):
            self._visit_module(module)
            self._note_name(function.__name__)
        else:
            # An extension's function is trusted, as a native kernel is. It may still write to its arguments.
            self._writes = True

    def _visit_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if _is_trusted(module) or _is_standard(module):
            # The kernels and formulas of PyTorch's own operators are trusted to do only what their schemas say.
            if self._function or not _is_trusted(module):
                self._visit_module(module)
                self._note_name(function.__name__)
            # A decorator's result holds the function that it decorates.
            wrapped = map(_contents, cells.values())
            self._visit_all(it for it in wrapped if callable(it) and not isinstance(it, type))
            return
        caller, self._function = self._function, function.__qualname__
        summary = summarise(function.__code__)
        if summary.effect:
            raise self.refuse(summary.effect)
        self._writes |= summary.writes_items or not WRITER_NAMES.isdisjoint(summary.strings)
        self._strings |= summary.strings
        self._attributes |= dict.fromkeys(summary.attributes)
        self.catches |= summary.catches
        for load in summary.attributes:
            self._note_name(load.name)
        for name in sorted(summary.imports):
            self._visit_module(name)
        self._visit_all([function.__defaults__, *(function.__kwdefaults__ or {}).values()])
        if vars(function):
            self._namespaces.append(vars(function))
            self._snapshot(vars(function))
        for path in summary.paths:
            self._visit_path(function, cells, path)
        self._function = caller

    def _visit_path(self, function: types.FunctionType, cells: dict[str, types.CellType], path: Path) -> None:
        (name, escapes), *attributes = path.loads
        if not path.is_global:
            value = _contents(cells[name])
            self._cells.append((cells[name], value))
        elif (value := self.read(function.__globals__, name)) is MISSING:
            value = function.__builtins__.get(name, MISSING)  # type: ignore[attr-defined, unused-ignore]
        is_variable = True
        for load in attributes:
            if not isinstance(value, types.ModuleType):
                break
            module, escapes = value.__name__, load.escapes
            is_variable = not _is_trusted(module)
            if is_variable and _is_standard(module):
                break
            if is_variable:
                value = self.read(vars(value), load.name)
            else:
                value = getattr(value, load.name, MISSING)
            if value is MISSING and is_variable:
                raise self.refuse(f"uses `{module}.{load.name}`, which is not defined yet")
        self.reads_data |= is_variable and is_constant(value)
        self.visit(value, escapes)

    def _visit_instance(self, value: Any) -> None:
        cls = type(value)
        package = cls.__module__.partition(".")[0].removeprefix("_")
        if isinstance(value, torch.Tensor) or hasattr(cls, "__array_interface__"):
            self.arrays.append(value)
            # A tensor or an array always escapes, since even a subscript gives a view that can be written to.
            self._note_object(value, escapes=True)
        elif isinstance(value, (torch.nn.Module, functools.cached_property)):
            raise self.refuse(f"uses a {cls.__name__} from outside")
        elif package == "triton" or package == "ctypes" and (callable(value) or hasattr(cls, "__getattr__")):
            self._writes = True
        elif cls is object:
            pass
        elif _is_trusted(cls.__module__) and (callable(value) or hasattr(cls, "__get__") or package == "typing"):
            self._note_name(getattr(value, "__name__", ""))
            self.visit(getattr(value, "__wrapped__", None))
        elif _is_record(value):
            self.visit(cls)
            self._visit_container(vars(value))
        else:
            raise self.refuse(f"uses a {cls.__name__} from outside")


def _is_standard(module: object) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in sys.stdlib_module_names


def _is_record(value: object) -> bool:
    """Whether all the object's state is in its `__dict__`."""
    bases = [base for base in type(value).__mro__ if base not in (object, types.SimpleNamespace)]
    is_python = all(not _is_trusted(base.__module__) or base.__module__ in ("abc", "typing") for base in bases)
    return is_python and hasattr(value, "__dict__") and not any(vars(base).get("__slots__") for base in bases)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _items(container: Any) -> tuple[object, ...]:
    return tuple(container) if type(container) in (list, set) else (*container, *container.values())


def _is_equal(was: object, now: object) -> bool:
    # `repr` tells apart numbers that compare equal, such as 0.0 and -0.0.
    return was is now or type(was) is type(now) and is_constant(was) and was == now and repr(was) == repr(now)


def _is_alike(was: object, now: object) -> bool:
    is_data = is_constant(was) and is_constant(now) or isinstance(was, torch.Tensor)
    return was is now or is_data and type(was) is type(now)
