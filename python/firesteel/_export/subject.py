"""The model that is being exported. It can be called at any sizes, and its state is put back after each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._export import trees
from firesteel._export.signature import Dim, Signature
from firesteel._export.state import State

Point = Mapping[Dim, int]
"""A value for each free size."""


class Subject:
    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], signature: Signature
    ) -> None:
        self.model, self.example, self.signature = model, (tuple(args), dict(kwargs)), signature
        self.state = State()

    @property
    def name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def example_point(self) -> Point:
        return {dim: dim.example for dim in self.signature.dims}

    def arguments(self, point: Point, seed: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New arguments of these sizes, which repeat or cut those of the example. A `seed` also disturbs floats."""
        generator = torch.Generator().manual_seed(seed)

        def resized(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
            for axis, size in enumerate(sizes):
                if size != tensor.size(axis):
                    tensor = tensor.index_select(axis, torch.arange(size, device="cpu") % tensor.size(axis))
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            if seed and tensor.is_floating_point():
                tensor *= 1 - torch.rand(sizes, generator=generator, device="cpu") / 16
            return tensor

        made = (resized(it.example, sizes) for it, sizes in zip(self.signature.inputs, self.signature.sizes(point)))
        arguments: tuple[tuple[Any, ...], dict[str, Any]] = trees.replace_leaves(self.example, made)
        return arguments

    def call(self, point: Point, seed: int = 0) -> Any:
        args, kwargs = self.arguments(point, seed)
        return self.model(*args, **kwargs)

    def prepare(self, point: Point) -> None:
        """Lets the model do its set-up for these sizes, and finds the state that it writes at them."""
        self.state.discover(lambda: self.call(point))

    def eager(self, point: Point, seed: int = 0, calls: int = 1) -> list[Tensor]:
        """The tensors of the last of some calls in a row. The point must have been prepared."""
        try:
            results = [self.call(point, seed) for _ in range(calls)]
            return [tensor.clone() for tensor in trees.leaves(results[-1])]
        finally:
            self.state.restore()

    def eager_error(self, point: Point) -> Exception | None:
        try:
            self.prepare(point)
        except Exception as error:
            return error
        return None
