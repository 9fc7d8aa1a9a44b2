"""The model that is being exported. It can be called at any sizes, and its state is put back after each call."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from firesteel._export import trees
from firesteel._export.signature import Dim, Signature
from firesteel._torch import journal, op_info

Point = Mapping[Dim, int]
"""A value for each free size."""


class Originals(journal.Mode):
    """A dispatch mode that copies each storage before it is first overwritten. A copy goes when its storage does."""

    def __init__(self) -> None:
        self.copies: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self, overload: OpOverload, types: Sequence[Any], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        for tensor in op_info.written(overload, args, kwargs or {}) if isinstance(overload, OpOverload) else ():
            if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in self.copies:
                self.copies[storage] = storage.clone()  # type: ignore[no-untyped-call]
        return overload(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        journal.push(self)
        try:
            yield
        finally:
            journal.pop(None)

    def restore(self) -> None:
        for storage, original in list(self.copies.items()):
            if storage.nbytes() == original.nbytes():
                storage.copy_(original)


class Subject:
    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], signature: Signature
    ) -> None:
        self.model, self.example, self.signature = model, (tuple(args), dict(kwargs)), signature
        self.originals = Originals()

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

    def warm_up(self) -> None:
        """Calls the model twice. What only the first call writes is set-up, and stays. The rest is state."""
        first = Originals()
        args, kwargs = self.arguments(self.example_point)
        try:
            with first.watching():
                self.model(*args, **kwargs)
            set_up = {storage: storage.clone() for storage in first.copies}  # type: ignore[no-untyped-call]
        finally:
            first.restore()
        try:
            self.eager(self.example_point)
        finally:
            for storage, contents in set_up.items():
                if storage not in self.originals.copies:
                    storage.copy_(contents)

    def eager(self, point: Point, seed: int = 0, calls: int = 1) -> list[Tensor]:
        """The tensors of the last of some calls in a row."""
        try:
            for _ in range(calls):
                args, kwargs = self.arguments(point, seed)
                with self.originals.watching():
                    result = self.model(*args, **kwargs)
            return [tensor.clone() for tensor in trees.leaves(result)]
        finally:
            self.originals.restore()

    def eager_error(self, point: Point) -> Exception | None:
        try:
            self.eager(point)
        except Exception as error:
            return error
        return None
