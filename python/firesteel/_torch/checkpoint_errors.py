"""The errors of a checkpoint's second run, for compiled code, which has no such run.

That run raises if an argument has been overwritten. In a selective checkpoint it also takes the results that the policy
has saved out of a cache. So it can then run only once, and raises if such a result has been overwritten. Neither
applies if it stops before it reaches one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from firesteel._torch import eager_checkpoint
from firesteel._torch.journal import Mode, pop, push
from firesteel._torch.op_info import tensors_in
from firesteel._torch.second_order import current_pass

_checkpoints: Any = torch.utils.checkpoint


def is_saved(answer: object) -> bool:
    return answer is True or answer in (
        _checkpoints.CheckpointPolicy.MUST_SAVE,
        _checkpoints.CheckpointPolicy.PREFER_SAVE,
    )


class Checks:
    """Makes those checks when a backward pass needs what a checkpoint has saved."""

    def __init__(self, is_single_pass: bool) -> None:
        self.is_single_pass, self.last_pass = is_single_pass, -1
        self.arguments: list[tuple[Tensor, int]] = []

    def claim(self, *gradients: object) -> None:
        identity, _ = current_pass()
        if identity == self.last_pass:
            return
        if self.is_single_pass and self.last_pass >= 0:
            raise RuntimeError("Trying to backward an extra time: a selective checkpoint allows one backward pass.")
        if any(tensor._version != version for tensor, version in self.arguments):
            raise RuntimeError("An argument of a checkpoint has been modified by an inplace operation.")
        self.last_pass = identity

    def watch(self, result: Any, first_node: int, arguments: Sequence[Tensor]) -> None:
        """Hooks the nodes behind a step's result that save tensors, from this sequence number on."""
        self.arguments += [(tensor.detach(), tensor._version) for tensor in arguments]
        pending, seen = [tensor.grad_fn for tensor in tensors_in(result)], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen and node.next_functions:
                if node._sequence_nr() >= first_node:
                    seen.add(node)
                    pending += [following for following, _ in node.next_functions]
                    if any(name.startswith("_raw_saved_") for name in dir(node)):
                        node.register_prehook(self.claim)


class PolicyObserver(Mode):
    """The dispatch mode of a checkpoint that is being recorded. It asks the policy as eager does."""

    def __init__(self, policy: Callable[..., Any], stops_early: bool) -> None:
        self.policy, self.stops_early = policy, stops_early
        self.saves: Sequence[object] = ()
        # For each cached tensor: how many tensors autograd had saved before it, and its version.
        self.cached: list[tuple[int, Tensor, int]] = []
        self.checks = Checks(is_single_pass=True)

    def __torch_dispatch__(
        self,
        overload: OpOverload,
        types: Sequence[Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = overload(*args, **kwargs or {})
        context = _checkpoints.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = result
        if overload not in _checkpoints.SAC_IGNORED_OPS and is_saved(
            self.policy(context, overload, *args, **kwargs or {})
        ):
            aliases = map(_alias, tensors_in(result))
            self.cached += [(len(self.saves), alias, alias._version) for alias in aliases]
        return result

    def __enter__(self) -> None:
        push(self)

    def __exit__(self, *exception: object) -> None:
        pop(None)
        self.cached = [it for it in self.cached if it[0] < len(self.saves) or not self.stops_early]
        self.saves = ()

    def begin(self) -> None:
        self.saves = eager_checkpoint.saved_so_far()

    def may_be_overwritten(self, result: Any) -> bool:
        """Whether a tensor that the second run needs has been written to, or is part of the checkpoint's result."""
        storages = {it.untyped_storage()._cdata for it in pytree.tree_leaves(result) if type(it) is Tensor}
        return any(it._version != version or it.untyped_storage()._cdata in storages for _, it, version in self.cached)

    def check(self) -> None:
        if self.cached:
            self.checks.claim()
        if any(tensor._version != version for _, tensor, version in self.cached):
            raise RuntimeError("A tensor cached during selective activation checkpoint has been mutated.")

    def contexts(self) -> tuple[Any, Any]:
        return self, _SecondRun(self.check)


class _SecondRun(contextlib.nullcontext[None]):
    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check

    def __enter__(self) -> None:
        self.check()


def _alias(tensor: Tensor) -> Tensor:
    """A tensor that shares the memory and the version counter, and will not share the history."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()
