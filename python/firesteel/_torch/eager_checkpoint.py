"""Lets a compiled call be the function of an eager, non-reentrant `checkpoint`.

A checkpoint matches the tensors that its second run saves with those of its first, by position. Compiled code saves
other tensors than eager, and nothing ensures that both runs would be compiled. So code inside a checkpoint runs
compiled only if it can take over the checkpoint's whole job: it saves its inputs itself, and recomputes the rest in
its own backward. The checkpoint then holds nothing, and never runs a second time.
"""

import contextlib
import dis
import functools
import inspect
import re
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from firesteel._wrapper import Wrapper

_MODULE = "torch.utils.checkpoint"
_autograd: Any = torch._C._autograd
# Hooks would add another frame.
_MODULE_CALLS = [it.__code__ for it in (nn.Module._wrapped_call_impl, nn.Module._call_impl, Wrapper.__call__)]
_PASSES_VALUES_ON = re.compile(
    r"(LOAD|BUILD|LIST|DICT|CALL_INTRINSIC|RETURN)_\w+|COPY_FREE_VARS|EXTENDED_ARG|KW_NAMES|PRECALL|PUSH_NULL|RESUME"
)


def _enclosed(function: Any, name: str) -> Any:
    """A variable of one of the checkpoint's closures, or None if it has no such variable."""
    function = inspect.unwrap(function)
    names = function.__code__.co_freevars if inspect.isfunction(function) else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


@functools.lru_cache(maxsize=256)
def _only_forwards(code: CodeType) -> bool:
    """Whether the code makes one call and returns its result, as `lambda x: block(x, mask)` does."""
    if code in _MODULE_CALLS:
        return True
    others = [it.opname for it in dis.get_instructions(code) if not _PASSES_VALUES_ON.fullmatch(it.opname)]
    return len(others) == 1 and others[0].startswith("CALL")


def _is_called_by_checkpoint(frame: FrameType | None) -> bool:
    while frame and _only_forwards(frame.f_code):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == _MODULE and "gen" in frame.f_code.co_varnames


def is_inside() -> bool:
    """Whether a checkpoint would be handed the tensors that autograd saves now. Call only if there are hooks."""
    return getattr(_autograd._top_saved_tensors_default_hooks(True)[0], "__module__", None) == _MODULE


def is_in_second_run() -> bool:
    return _enclosed(_autograd._top_saved_tensors_default_hooks(True)[0], "target_frame_ref") is not None


def saved_so_far() -> Any:
    """The list to which the innermost checkpoint adds an entry for each tensor that autograd saves."""
    return _enclosed(_autograd._top_saved_tensors_default_hooks(True)[0], "frame").weak_holders


def can_take_over() -> bool | None:
    """None if the compiled call is not all that the checkpoint runs. Otherwise, whether it may draw random numbers."""
    state = _enclosed(_autograd._top_saved_tensors_default_hooks(True)[0], "frame")
    if (
        getattr(state, "weak_holders", None) != []
        or type(_enclosed(state.recompute_fn, "recompute_context")) is not contextlib.nullcontext
        or not _is_called_by_checkpoint(sys._getframe().f_back)
    ):
        return None
    return _enclosed(state.recompute_fn, "preserve_rng_state") is True


def take_over() -> None:
    """Keeps the checkpoint empty, even if native code such as `functools.reduce` goes on to make further calls."""
    _autograd._pop_saved_tensors_default_hooks()
    _autograd._push_saved_tensors_default_hooks(Tensor.detach, lambda tensor: tensor)
