"""Stand-ins for `torch.utils.checkpoint.checkpoint`. `crates/torch/src/record/checkpoint.rs` chooses among them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import firesteel
from firesteel._prelude.pytorch.segments import apart


def checkpointed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run_checkpointed(None, 0, function, *args, **kwargs)


def selectively_checkpointed(
    checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, context_fn: Any, **kwargs: Any
) -> Any:
    module = torch.utils.checkpoint
    if context_fn is module.noop_context_fn:
        return run_checkpointed(None, 0, function, *args, **kwargs)
    contexts = context_fn()
    is_selective = (
        type(contexts[0]) is module._CachingTorchDispatchMode and type(contexts[1]) is module._CachedTorchDispatchMode
    )
    is_usual = is_selective and not contexts[1].allow_cache_entry_mutation
    saved = saved_operators(contexts[0].policy_fn) if is_usual else None
    if saved is None:
        return apart(checkpoint, function, *args, context_fn=lambda: contexts, **kwargs)
    return run_checkpointed(contexts[0].policy_fn, saved, function, *args, **kwargs)


def saved_operators(policy: Callable[..., Any], names: Sequence[str] = ()) -> int | None:
    """A bit for each of these operators that the policy saves. None if only eager can ask it.

    The recorder calls this natively, and supplies the names.
    """
    from firesteel._torch import checkpoint_errors, user_code

    if user_code.effect_of(user_code.reach((policy,), user_code.FORWARD)):
        return None
    module: Any = torch.utils.checkpoint
    context = module.SelectiveCheckpointContext(is_recompute=False)
    operators = [getattr(torch.ops.aten, name.removeprefix("aten::")).default for name in names]
    try:
        answers = [policy(context, operator) for operator in operators]
    except Exception:  # It looks at the arguments.
        return None
    return sum(checkpoint_errors.is_saved(it) << bit for bit, it in enumerate(answers))


def run_checkpointed(
    policy: Callable[..., Any] | None,
    saved: int,
    function: Callable[..., Any],
    /,
    *args: Any,
    use_reentrant: bool,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    early_stop: bool = True,
    debug: bool = False,
    respect_saved_tensors_hooks: Any = None,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    run = enter_checkpoint(function, args, kwargs, preserve_rng_state, determinism_check, early_stop, saved, policy)
    result = None
    try:
        result = function(*args, **kwargs)
        return result
    finally:
        leave_checkpoint(run, result)


def enter_checkpoint(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    preserve_rng_state: bool,
    determinism_check: str,
    early_stop: bool,
    saved: int,
    policy: Callable[..., Any] | None,
) -> Any:
    """Starts eager's own non-reentrant checkpoint.

    The recorder calls this and `leave_checkpoint` natively, while recording. Compiled runs repeat neither.
    """
    from firesteel._torch.checkpoint_errors import PolicyObserver

    module = torch.utils.checkpoint
    observer = PolicyObserver(policy, early_stop) if policy else None
    contexts = observer.contexts if observer else module.noop_context_fn
    options = preserve_rng_state, contexts, determinism_check, False, early_stop
    run = module._checkpoint_without_reentrant_generator(functools.partial(function, **kwargs), *options, *args)
    next(run)
    if observer:
        observer.begin()
    return run, observer


def leave_checkpoint(started: Any, result: Any) -> tuple[bool, bool]:
    """Says whether the second run needs results that a policy has saved, and whether one may be overwritten."""
    if started is None:
        return False, False
    run, observer = started
    next(run, None)
    return (bool(observer.cached), observer.may_be_overwritten(result)) if observer else (False, False)


def reentrant_checkpoint(checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return apart(checkpoint, *args, **kwargs)


def call_checkpointed(function: Callable[..., Any], /, *args: Any) -> Any:
    return function(*args)


def compiled_caller(backend: str | None) -> Callable[..., Any]:
    return firesteel.compile(call_checkpointed, backend=backend) if backend else call_checkpointed
