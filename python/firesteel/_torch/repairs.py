"""Substitutes tensors that a compiled forward has kept for those that its second run computes.

`crates/torch/src/autograd/kept.rs` explains why, and chooses the tensors.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from firesteel._torch.journal import Mode
from firesteel._torch.op_info import mapped, tensors_in, written

Place = tuple[OpOverload, int, int]
"""An operator, how many calls of it come earlier in the step, and an index among its results and written arguments."""


class Repairs(Mode):
    """A dispatch mode for one step. The tensors that it has not found a place for stay in `pending`."""

    def __init__(self, kept: Sequence[tuple[Place, Tensor]]) -> None:
        self.pending = dict(kept)
        self.counts: collections.Counter[OpOverload] = collections.Counter()

    def __torch_dispatch__(
        self,
        overload: OpOverload,
        types: Sequence[Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        result = overload(*args, **kwargs or {})
        earlier = self.counts[overload]
        self.counts[overload] += 1
        targets, replacements = written(overload, args, kwargs or {}), {}
        for index, tensor in enumerate(tensors_in(result) + targets):
            if (kept := self.pending.pop((overload, earlier, index), None)) is None:
                continue
            # A write may go through a view. What was kept is all of the memory behind it.
            if any(tensor is target for target in targets):
                tensor.data.as_strided(kept.shape, kept.stride(), 0).copy_(kept)
            else:
                replacements[id(tensor)] = kept.clone()
        return mapped(lambda it: replacements.get(id(it), it), result) if replacements else result
