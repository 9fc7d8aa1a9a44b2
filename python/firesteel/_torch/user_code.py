"""Decides whether user code that PyTorch calls back, such as an operator's kernel, may run under compiled code.

Each `examine_*` function runs the purity analysis of `_purity` on the code that one kind of call can reach, and returns
a `Verdict` to the recorder.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from firesteel._core import Refusal
from firesteel._purity import Analysis, find_callback, is_constant
from firesteel._torch import custom
from firesteel._torch.op_info import REGISTRY, is_ordered, overloads_of

CustomOpDef = torch._library.custom_ops.CustomOpDef
OPERATOR_CLASSES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
BACKENDS = ("CPU", "CUDA", "XPU", "PrivateUse1")
KERNEL_KEYS = (
    *(prefix + backend for prefix in ("", "Autograd", "Autocast") for backend in BACKENDS),
    *("", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"),
    *("Autograd", "ADInplaceOrView", "BackendSelect"),
)
AUTOGRAD_STATE = {"is_grad_enabled", "is_inference_mode_enabled", "is_leaf", "grad", "grad_fn", "_base", "_version"}
"""A compiled kernel must not read these: a Program's tensors have no history, and it does not switch grad mode."""
INTROSPECTION = AUTOGRAD_STATE | set(
    """isinstance hasattr getattr type str repr id __class__ is_contiguous stride storage_offset data_ptr
    is_autocast_enabled get_autocast_dtype""".split()
)
"""A traced formula must not use these. They would describe fakes, symbols and the forward's thread, not the pass."""

FORWARD = ()
DIFFERENTIATED = ("_setup_context_fn",)
BOTH_PASSES = ("_setup_context_fn", "_backward_fn")
PLACEHOLDERS = {"IntType": 0, "NumberType": 0, "FloatType": 0.0, "ComplexType": 0j, "BoolType": False, "StringType": ""}


class OperatorAnalysis(Analysis):
    """A purity analysis that follows operators into their kernels, and into the named derivative `formulas`."""

    def __init__(self, roots: tuple[object, ...], formulas: tuple[str, ...]) -> None:
        self.formulas, self.is_in_kernel, self.has_ordered_writes = formulas, False, False
        # Guards tell calls apart by the identity of their callees, so each bound method is made only once.
        vars(self).update(is_valid=self.is_valid, is_unchanged=self.is_unchanged)
        self.roots = roots
        super().__init__(roots)

    def visit_operator(self, value: object) -> bool:
        if isinstance(value, CustomOpDef):
            self.visit(value._opoverload)
        elif isinstance(value, OPERATOR_CLASSES):
            # The journal can replay an ordered call that a formula makes, but cannot see one inside a kernel.
            if self.is_in_kernel and is_ordered(value):
                raise self.refuse(f"calls the ordered operator {value}")
            for overload in overloads_of(value):
                if overload.namespace != "aten":
                    self.visit_overload(overload)
        else:
            return False
        return True

    def visit_overload(self, overload: OpOverload) -> None:
        was_in_kernel, self.is_in_kernel = self.is_in_kernel, True
        writes_before, self._writes = self._writes, False
        self.visit_kernels(overload)
        # An ordered kernel runs exactly once, so its writes are tracked separately.
        if is_ordered(overload):
            self.has_ordered_writes, self._writes = self.has_ordered_writes or self._writes, False
        self._writes |= writes_before
        self.is_in_kernel = was_in_kernel
        if self.formulas and (holder := custom.formulas_of(overload)) is not None:
            self.visit(tuple(self.read(vars(holder), name) for name in self.formulas))

    def visit_kernels(self, overload: OpOverload) -> None:
        keys = custom.python_keys(overload, KERNEL_KEYS)
        if (definition := custom.definition_of(overload)) is not None:
            keys = [key for key in keys if key not in keys_of_definition(definition)]
            self.visit(definition._backend_fns, escapes=False)
        for key in keys:
            try:
                self.visit(tuple(hidden_kernel(overload, key)))
            except LookupError as error:
                raise self.refuse(f"has a kernel that cannot be examined, since {error}") from None
        if (entry := REGISTRY.get(overload._name)) is not None:
            self.visit(tuple(entry.torch_dispatch_rules._data.values()))
        if definition is not None:
            self.visit(tuple(definition._torch_dispatch_fns.values()))


def keys_of_definition(definition: Any) -> set[str]:
    return {name.rpartition("/")[2] for name in definition._lib._op_impls}


def hidden_kernel(overload: OpOverload, key: str) -> list[object]:
    """The function that was registered with `Library.impl`, and the objects bound to it.

    Only the dispatcher holds that function, so it is found by starting a call on placeholder arguments.
    """

    def placeholder(kind: str) -> Any:
        if kind == "TensorType":
            return torch.empty(0, device="meta")
        return [] if kind == "ListType" else torch.device("meta") if kind == "DeviceObjType" else PLACEHOLDERS.get(kind)

    def make_call() -> Callable[..., Any]:
        parameters = [it for it in overload._schema.arguments if not it.has_default_value()]
        arguments = {it.name: placeholder(it.type.kind()) for it in parameters}
        return functools.partial(overload._op_dk, dispatch_key, **arguments)

    dispatch_key: Any = torch._C._parse_dispatch_key(key or "CompositeImplicitAutograd")
    return [it for it in find_callback(make_call) if not is_constant(it)]


def composite_kernel(callee: Any) -> tuple[object, tuple[object, ...]] | None:
    """The operator's one Python kernel, and the `schema` that `call_kernel` of the prelude takes."""
    (overload,) = overloads_of(callee)
    schema = overload._schema
    try:
        found = hidden_kernel(overload, "CompositeImplicitAutograd")
    except LookupError:
        return None
    if len(found) != 1 or not schema.returns or any(str(it.real_type) != "Tensor" for it in schema.returns):
        return None

    def parameter(argument: Any) -> tuple[object, ...]:
        default = argument.default_value
        defaults = (tuple(default) if type(default) is list else default,) if argument.has_default_value() else ()
        return argument.name, str(argument.real_type), argument.kwarg_only, defaults

    return found[0], (tuple(map(parameter, schema.arguments)), len(schema.returns))


KNOWN: weakref.WeakValueDictionary[tuple[object, ...], OperatorAnalysis] = weakref.WeakValueDictionary()
"""The analyses that guards still use, so that many calls of one operator need one guard."""


def reach(roots: tuple[object, ...], formulas: tuple[str, ...]) -> OperatorAnalysis:
    key = (formulas, *map(id, roots))
    found = KNOWN.get(key)
    if found is None or found.effect or not found.is_unchanged():
        found = KNOWN[key] = OperatorAnalysis(roots, formulas)
    return found


class Verdict(NamedTuple):
    """The result of an examination. `crates/torch/src/record/user_code.rs` describes the fields."""

    obstacle: str = ""
    places: Sequence[tuple[object, str | None]] = ()
    reads_tensors: bool = False
    test: Callable[[], bool] | None = None
    writes_to_places: bool = False


def verdict(found: OperatorAnalysis, obstacle: str, test: Callable[[], bool]) -> Verdict:
    places = found.places()
    writes = found.has_ordered_writes and bool(found._escaped)
    # An object that an ordered kernel writes to changes in every call, so no guard on it could hold.
    return Verdict(obstacle, places, bool(found.arrays), test if places and not writes else None, writes)


def effect_of(found: OperatorAnalysis) -> str:
    return found.effect or ("it prints" if found.prints else "")


def obstacle_to_tracing(found: OperatorAnalysis) -> str:
    """Why the code cannot be traced, or "". Traced code runs once, on fake tensors, and what it reads is then fixed."""
    if found.arrays:
        return "it reads a tensor or an array from outside"
    if found.has_ordered_writes:
        return "it calls an ordered operator"
    return "it catches exceptions, which fake tensors raise too" if found.catches else effect_of(found)


def examine_call(callee: Any, is_differentiated: bool) -> Verdict:
    """Examines a custom operator or an `allow_in_graph` function. Its code runs on every call, and is not traced."""
    if isinstance(callee, types.BuiltinFunctionType):
        return Verdict()
    found = reach((callee,), DIFFERENTIATED if is_differentiated else FORWARD)
    # An ordered operator runs exactly once and in order, so it may print: Python does not read output back.
    obstacle = found.effect if is_ordered(callee) else effect_of(found)
    if isinstance(callee, OPERATOR_CLASSES) and not obstacle:
        kernels = reach((callee,), FORWARD)
        obstacle = "it looks at autograd's state" if kernels.attribute_names & AUTOGRAD_STATE else ""
    return verdict(found, obstacle, found.is_valid)


def examine_replacements(names: Sequence[str]) -> Verdict:
    """Examines kernels that override ATen's. Each name has the form `aten/add.Tensor/CPU`."""
    roots = []
    for name in names:
        _, operator, key = name.split("/")
        packet, _, overload = operator.partition(".")
        try:
            roots += hidden_kernel(getattr(getattr(torch.ops.aten, packet), overload or "default"), key)
        except LookupError as error:
            return Verdict(f"its kernel cannot be examined, since {error}")
    found = reach(tuple(roots), FORWARD)
    return verdict(found, effect_of(found), found.is_valid)


def examine_backward(makers: Sequence[object]) -> Verdict:
    """Examines a backward pass through nodes that these operators and `Function` classes have made."""
    found = reach(tuple({id(it): it for it in makers if not is_constant(it)}.values()), BOTH_PASSES)
    return verdict(found, effect_of(found), found.is_valid)


def examine_wrapper(wrapper: Any, is_differentiated: bool) -> Verdict:
    """Examines a call on a tensor wrapper subclass, whose `__torch_dispatch__` is traced."""
    found = reach(tuple(parts_of(wrapper)), FORWARD)
    obstacle = obstacle_to_tracing(found)
    if is_differentiated and found.reads_data and not obstacle:
        obstacle = "it reads a setting, which may change before the backward"
    return verdict(found, obstacle, found.is_unchanged)


def parts_of(wrapper: Any) -> Iterator[object]:
    """The wrapper's class and the objects that it holds. Constants are left out, since its guard compares them."""
    if type(wrapper).__module__.startswith("torch."):
        names, _ = wrapper.__tensor_flatten__()
        held = [it for it in (getattr(wrapper, name) for name in names) if isinstance(it, torch.Tensor)]
    else:
        yield type(wrapper)
        held = [value for name, value in vars(wrapper).items() if not name.startswith(("_firesteel", "_dynamo"))]
    for value in held:
        if hasattr(value, "__tensor_flatten__"):
            yield from parts_of(value)
        elif not (isinstance(value, torch.Tensor) or is_constant(value)):
            yield value


def admit_formulas(callee: Any) -> Callable[[], bool] | None:
    """Raises `Refusal` unless the operator's derivative formulas can be traced.

    Returns a function that tests whether all that they read is unchanged, or `None` if they read nothing.
    """
    holders = [it for it in map(custom.formulas_of, overloads_of(callee)) if it is not None]
    found = Formulas(holders, BOTH_PASSES)
    if obstacle := found.obstacle():
        raise Refusal(f"its derivative formula cannot be traced: {obstacle}")
    # A backward that finds a setting changed runs the forward again, and `setup_context` would then see the change.
    if Formulas(holders, DIFFERENTIATED).reads_data:
        raise Refusal("its `setup_context` reads a setting")
    return found.is_unchanged if found.places() else None


def admit_function(cls: Any, *constants: object) -> Callable[[], bool]:
    """Like `admit_formulas`, for an `autograd.Function` whose context holds these constants."""
    found = Formulas([base for base in cls.__mro__ if base not in torch.autograd.Function.__mro__], ("backward", "vjp"))
    found.analyse(constants)
    if obstacle := found.obstacle():
        raise Refusal(f"the backward of {cls.__name__} cannot be traced: {obstacle}")
    return found.is_unchanged


class Formulas(OperatorAnalysis):
    """An analysis that starts from derivative formulas, and so leaves out the kernel of their own operator."""

    def __init__(self, holders: Sequence[object], names: Sequence[str]) -> None:
        super().__init__((), FORWARD)
        self.analyse(self.read(vars(holder), name) for holder in holders for name in names)

    def obstacle(self) -> str:
        names = self.names & INTROSPECTION
        return obstacle_to_tracing(self) or (f"it uses `{min(names)}`" if names else "")

    def visit_overload(self, overload: OpOverload) -> None:
        """Skips ordered operators. A traced call of one runs on every pass, whatever its kernel does."""
        if not is_ordered(overload):
            super().visit_overload(overload)
