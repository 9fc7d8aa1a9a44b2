"""The array library through which a model takes and gives NumPy's arrays. See `crates/model-py`."""

from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray


def read(value: Any, name: str) -> tuple[NDArray[Any], str, Sequence[int], int]:
    if not isinstance(value, (numpy.ndarray, numpy.generic)):
        raise TypeError(f"{name} must be a NumPy array, not {type(value).__name__}")
    array = numpy.asarray(value)
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return array, array.dtype.name, array.shape, array.__array_interface__["data"][0]


def wrap(memory: Any, dtype: str, sizes: Sequence[int]) -> NDArray[Any]:
    # NumPy has no `bfloat16`. Its bits are the upper half of a `float32`'s.
    if dtype == "bfloat16":
        return (numpy.frombuffer(memory, numpy.uint16).astype(numpy.uint32) << 16).view(numpy.float32).reshape(sizes)
    return numpy.frombuffer(memory, dtype).reshape(sizes)
