"""Records NumPy code as torch calls on the same memory, under NumPy's rules for dtypes.

The program only ever sees real arrays. `tensor_of` gives the tensor behind one, and `array_of` wraps a result, which a
run does only if the array outlives the graph. A call that is not covered here runs natively, at a graph break. So does
one that raises or writes to an array.

NumPy warns of an overflow or an invalid operation. So a run checks that results are finite, and if one is not, the
whole call runs natively.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.basics import natively

numpy: Any = sys.modules.get("numpy")
DTYPES = {"float32": torch.float32, "float64": torch.float64, "int64": torch.int64, "bool": torch.bool}
LARGEST_CONSTANT = 4096
NOT_FINITE = "a result of NumPy is not finite"


class Uncovered(Exception):
    pass


def require(holds: bool) -> None:
    if not holds:
        raise Uncovered


def tensor_of(array: Any) -> Any:
    """A tensor on the array's memory, or None if there is none. The recorder has guards call this."""
    is_usual = type(array) is numpy.ndarray and array.dtype.isnative and array.dtype.name in DTYPES
    if not is_usual or not (array.ndim and array.size and array.flags.writeable and array.flags.aligned):
        return None
    is_strided = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return torch.from_numpy(array) if is_strided else None


def array_of(tensor: Tensor) -> Any:
    """An array that owns its memory, as NumPy's results do. The tensor is moved there."""
    array = tensor.numpy().copy()
    tensor.data = torch.from_numpy(array)
    return array


def array_on(tensor: Tensor) -> Any:
    return tensor.numpy()


def share_array(array: Any) -> bool:
    """Whether the array's tensor is what `from_numpy` would give. It is not for a view, or if it has been given out.

    The recorder implements this. That tensor may outlive the graph, so runs then make the array by `array_on`.
    """
    return False


def array_view(tensor: Tensor, callee: Callable[..., Any], /, *args: Any) -> Any:
    return callee(*args)


def float_errors() -> str:
    """What NumPy does about them: "ignore" all, "notice" only results that are not finite, or "other"."""
    settings = numpy.geterr()
    return "other" if settings["under"] != "ignore" else "ignore" if {*settings.values()} == {"ignore"} else "notice"


def require_finite(result: Tensor) -> None:
    torch._assert_async(result.sum().isfinite(), NOT_FINITE)


def literal(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The elements and dtype of a small array that is made from constants, or None. The recorder calls it natively."""
    tensor = tensor_of(callee(*args, **kwargs))
    is_small = tensor is not None and tensor.numel() <= LARGEST_CONSTANT and tensor.is_contiguous()
    return (tuple(tensor.flatten().tolist()), tuple(tensor.shape), tensor.dtype) if is_small else None


def constant(elements: tuple[Any, ...], sizes: tuple[int, ...], dtype: torch.dtype) -> Any:
    return array_of(torch.tensor(elements, dtype=dtype, device="cpu").view(sizes).clone())


def tensor(array: Any) -> Tensor:
    found: Tensor | None = tensor_of(array) if type(array) is numpy.ndarray else None
    if found is None or found.numel() == 0:
        raise Uncovered
    return found


def operands(values: tuple[Any, ...], needs_float: bool) -> list[Any]:
    """Tensors of the dtype in which NumPy computes. Python's numbers stay as they are, and do not widen a float."""
    found, dtypes = [], []
    for value in values:
        if type(value) in SCALARS:
            found.append(value.item())
            dtypes.append(SCALARS[type(value)])
        elif type(value) in (int, float):
            found.append(value)
        else:
            found.append(tensor(value))
            dtypes.append(found[-1].dtype)
    require(all([-(2**63) <= it < 2**63 for it in values if type(it) is int]))
    require(any([type(it) is Tensor for it in found]) and torch.bool not in dtypes)
    is_integer = not needs_float and all([type(it) is not float for it in found])
    dtype = dtypes[0] if all([it is dtypes[0] for it in dtypes]) else torch.float64
    dtype = torch.float64 if dtype is torch.int64 and not is_integer else dtype
    return [it.to(dtype) if type(it) is Tensor else it for it in found]


def is_in_order(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    return all([outer > inner for outer, inner in zip(strides, strides[1:])])


def require_row_major(result: Tensor, *values: Any) -> Tensor:
    """NumPy lays a result out in row-major order if all its operands are, or if one of them alone decides it."""
    tensors = [it for it in values if type(it) is Tensor]
    require(all(map(is_in_order, tensors)) or any([it.shape == result.shape and is_in_order(it) for it in tensors]))
    return result


def elementwise(function: Callable[..., Any], count: int, needs_float: bool = False) -> Callable[..., Any]:
    def translate(*values: Any) -> Any:
        require(len(values) == count)
        found = operands(values, needs_float)
        return function(*found) if function is matrix_product else require_row_major(function(*found), *found)

    return translate


def as_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(left: Any, right: Any) -> Any:
        like = left if type(left) is Tensor else right
        return function(*[it if type(it) is Tensor else like.new_full((), it) for it in (left, right)])

    return call


def power(base: Any, exponent: Any) -> Any:
    require(type(base) is Tensor and base.is_floating_point() and type(exponent) is int)
    return base.square() if exponent == 2 else base**exponent


def matrix_product(left: Any, right: Any) -> Any:
    require(left.is_floating_point() and left.dim() <= 2 and right.dim() <= 2 and not torch.is_autocast_enabled("cpu"))
    return left @ right


def where(condition: Any, /, *choices: Any) -> Any:
    require(len(choices) == 2 and tensor(condition).dtype is torch.bool)
    found: list[Any] = [tensor(condition), *operands(choices, False)]
    return require_row_major(torch.where(found[0], found[1], found[2]), *found)


def reduction(function: Callable[..., Any], needs_float: bool = False) -> Callable[..., Any]:
    def translate(array: Any, /, axis: Any = None, *, keepdims: Any = False) -> Any:
        (source,) = operands((array,), needs_float)
        axes = tuple(range(source.dim())) if axis is None else axis if type(axis) is tuple else (axis,)
        require(len(axes) > 0 and all([type(it) is int for it in axes]) and type(keepdims) is bool)
        require(is_in_order(source))
        return function(source, axes, keepdims)

    return translate


def joining(function: Callable[..., Any]) -> Callable[..., Any]:
    def translate(arrays: Any, /, axis: Any = 0) -> Any:
        require(type(arrays) in (tuple, list) and type(axis) is int)
        parts = operands(tuple(arrays), False)
        require(all([type(it) is Tensor and it.is_contiguous() for it in parts]))
        return function(parts, axis)

    return translate


def subscript(array: Any, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    for part in parts:
        bounds = (part.start, part.stop, part.step) if type(part) is slice else (None if part is ... else part,)
        require(all([bound is None or type(bound) is int for bound in bounds]))
    result = tensor(array)[key]
    require(result.dim() > 0 or ... not in parts)
    return result


def reshape(array: Any, /, *sizes: Any) -> Any:
    sizes = sizes[0] if len(sizes) == 1 and type(sizes[0]) is tuple else sizes
    require(tensor(array).is_contiguous() and all([type(size) is int for size in sizes]))
    return tensor(array).view(sizes)


def astype(array: Any, dtype: Any) -> Any:
    require(dtype is numpy.float32 or dtype is numpy.float64 or dtype is float)
    require(tensor(array).is_contiguous())
    return tensor(array).to(torch.float32 if dtype is numpy.float32 else torch.float64, copy=True)


def translations() -> Iterator[tuple[Any, Callable[..., Any]]]:
    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda right, left: function(left, right)

    methods = vars(numpy.ndarray)
    binary = {
        "add add": elementwise(operator.add, 2),
        "subtract sub": elementwise(operator.sub, 2),
        "multiply mul": elementwise(operator.mul, 2),
        "divide truediv": elementwise(as_tensors(operator.truediv), 2, True),
        "power pow": elementwise(power, 2),
        "matmul matmul": elementwise(matrix_product, 2),
    }
    for names, translate in binary.items():
        function, method = names.split()
        yield from ((getattr(numpy, function), translate), (methods[f"__{method}__"], translate))
        yield methods[f"__r{method}__"], reflected(translate)
    for name in "lt le gt ge eq ne".split():
        yield methods[f"__{name}__"], elementwise(getattr(operator, name), 2)
    for name in "sqrt exp log log1p expm1 sin cos tanh".split():
        yield getattr(numpy, name), elementwise(getattr(torch, name), 1, True)
    for name in "maximum", "minimum":
        yield getattr(numpy, name), elementwise(as_tensors(getattr(torch, name)), 2)
    for name, function in {"negative": "neg", "absolute": "abs"}.items():
        translate = elementwise(getattr(torch, function), 1)
        yield from ((getattr(numpy, name), translate), (methods[f"__{function}__"], translate))
    for name, function in {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items():
        translate = reduction(getattr(torch, function), name == "mean")
        yield from ((getattr(numpy, name), translate), (methods[name], translate))
    yield from {
        numpy.dot: elementwise(matrix_product, 2),
        numpy.where: where,
        numpy.concatenate: joining(torch.cat),
        numpy.stack: joining(torch.stack),
        methods["__getitem__"]: subscript,
        methods["reshape"]: reshape,
        methods["astype"]: astype,
    }.items()


# Before NumPy 2, the dtype of a result could depend on the value of a Python number.
HAS_NUMPY = numpy is not None and int(numpy.__version__.split(".")[0]) >= 2
SCALARS = {getattr(numpy, name): DTYPES[name] for name in ("float32", "float64", "int64") if HAS_NUMPY}
SCALAR_CLASSES = {dtype: cls for cls, dtype in SCALARS.items()}
# These only choose or arrange elements, so they give no warnings.
QUIET = "where concatenate stack __getitem__ reshape negative absolute __neg__ __abs__ max min maximum minimum".split()
TRANSLATIONS = dict(translations()) if HAS_NUMPY else {}
CONSTRUCTORS = [getattr(numpy, it) for it in "array asarray arange linspace eye zeros ones".split() if HAS_NUMPY]


def on_arrays(translate: Callable[..., Any], callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    errors = float_errors()
    try:
        require(errors != "other")
        result = translate(*args, **kwargs)
        # These give an array of no dimensions, and not a scalar.
        require(result.dim() > 0 or result.dtype in SCALAR_CLASSES and translate not in (reshape, astype, where))
        if errors == "notice" and result.is_floating_point() and callee.__name__ not in QUIET:
            require_finite(result)
    except Exception:  # NumPy says what is wrong, if anything is.
        result = None
    if result is None:
        return natively(functools.partial(callee, **kwargs), *args)
    if result.dim() == 0:
        return SCALAR_CLASSES[result.dtype](result.item())
    if translate in (subscript, reshape):
        return array_view(result, callee, *args)
    return array_of(result.clone(memory_format=torch.contiguous_format))


def array_field(array: Any, name: str) -> Any:
    found = tensor_of(array)
    if name == "T":
        return array_view(found.permute([*range(found.dim())][::-1]), numpy.ndarray.transpose, array)
    if name in ("shape", "ndim", "size"):
        return tuple(found.shape) if name == "shape" else found.dim() if name == "ndim" else found.numel()
    return natively(getattr, array, name)


def array_length(array: Any) -> Any:
    found = tensor_of(array)
    return natively(len, array) if found is None else found.size(0)


def to_numpy(self: Any, /, **options: Any) -> Any:
    if type(self) is Tensor and self.is_cpu and not self.requires_grad and not options:
        if self.dim() > 0 and self.dtype in (torch.float32, torch.float64, torch.int64, torch.bool):
            return array_on(self.data)
    return natively(functools.partial(Tensor.numpy, **options), self)


def from_numpy(array: Any, /) -> Any:
    found = tensor_of(array) if type(array) is numpy.ndarray else None
    if found is None or found.is_inference() != torch.is_inference_mode_enabled() or not share_array(array):
        return natively(torch.from_numpy, array)
    return found.data
