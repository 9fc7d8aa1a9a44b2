"""A stand-in for `flex_attention` in plain tensor code, in which a block's scores, mask and softmax share a kernel.

It takes one block of queries at a time, and only the keys between that block's first and last unmasked ones. So the
scores are never all in memory. Eager looks only at `mask_mod`, so a run checks that this agrees with the block mask
about the keys that are skipped. If it does not, or for any unusual argument, the call runs eagerly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel._prelude.basics import natively
from firesteel._prelude.pytorch.operators import holds_everywhere

QUERIES_PER_BLOCK = 128
FLEX_GPUS = ("cuda",)


def key_ranges(block_mask: Any) -> tuple[tuple[int, int], ...]:
    """For each row of the mask's blocks, its first unmasked key and the one after its last. Guards call this."""
    rows = block_mask.to_dense().flatten(0, -3).any(0).tolist()
    width = block_mask.BLOCK_SIZE[1]
    found = [(row.index(True), len(row) - row[::-1].index(True)) if any(row) else (0, 1) for row in rows]
    return tuple((first * width, last * width) for first, last in found)


def over_positions(function: Callable[..., Any], scores: tuple[Tensor, ...], positions: list[Tensor]) -> Any:
    """Applies a function of scalars to each batch, head, query and key."""
    for dim in 3, 2, 1, 0:
        function = torch.vmap(function, (*[0] * len(scores), *[0 if at == dim else None for at in range(4)]))
    return function(*scores, *positions)


def is_usual(query: Any, key: Any, value: Any, block_mask: Any, enable_gqa: bool) -> bool:
    if not all([type(it) is Tensor and it.dim() == 4 and it.numel() > 0 for it in (query, key, value)]):
        return False
    heads, device = query.size(1), query.device
    return (
        all([it.dtype is query.dtype and it.device == device and it.stride(3) == 1 for it in (query, key, value)])
        # On the CPU, eager has no gradients.
        and (device.type in FLEX_GPUS or query.is_cpu and not any([it.requires_grad for it in (query, key, value)]))
        and (block_mask is None or block_mask.kv_num_blocks.device == device)
        and query.is_floating_point()
        and (query.size(0), query.size(3)) == (key.size(0), key.size(3))
        and key.shape[:3] == value.shape[:3]
        and (heads % key.size(1) == 0 if enable_gqa else heads == key.size(1))
        and (block_mask is None or block_mask.seq_lengths == (query.size(2), key.size(2)))
        and not torch.is_autocast_enabled(device.type)
        and not torch._C._are_functorch_transforms_active()
    )


def attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, scale: float, with_sums: bool
) -> Any:
    """Gives the result and, if asked, the log-sum-exp of each query's scores. Gives None if eager must run."""
    batch, heads, queries, _ = query.shape
    keys, indices = key.size(2), functools.partial(torch.arange, device=query.device)
    precision = torch.promote_types(query.dtype, torch.float32)
    key, value = [it.repeat_interleave(heads // it.size(1), 1) if it.size(1) < heads else it for it in (key, value)]
    height = block_mask.BLOCK_SIZE[0] if block_mask is not None else QUERIES_PER_BLOCK
    ranges = key_ranges(block_mask) if block_mask is not None else ()
    results, sums, may_skip = [], [], value.isfinite().all()
    for start in range(0, queries, height):
        first, last = ranges[start // height] if ranges else (0, keys)
        last = min(last, keys)
        rows = [indices(batch), indices(heads), indices(start, min(start + height, queries))]
        positions = [*rows, indices(first, last)]
        scores = query[:, :, start : start + height].to(precision) @ key[:, :, first:last].to(precision).mT * scale
        if score_mod is not None:
            scores = over_positions(score_mod, (scores,), positions)
        if block_mask is not None:
            scores = torch.where(over_positions(block_mask.mask_mod, (), positions), scores, -math.inf)
        for low, high in (0, first), (last, keys):
            if low < high:
                may_skip = may_skip & ~over_positions(block_mask.mask_mod, (), [*rows, indices(low, high)]).any()
        results.append(torch._safe_softmax(scores, -1).to(query.dtype) @ value[:, :, first:last])
        if with_sums:
            # A query that sees no key must get no NaN in its gradient.
            is_blind = (scores == -math.inf).all(-1)
            sums.append(scores.masked_fill(is_blind[..., None], 0).logsumexp(-1).masked_fill(is_blind, -math.inf))
    if ranges and not holds_everywhere(may_skip):
        return None
    # The result's dimensions lie in memory in the same order as the query's.
    order = sorted(range(4), key=lambda dim: -query.stride()[dim])
    result = torch.cat(results, 2).permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    return result, torch.cat(sums, 2) if with_sums else None


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    enable_gqa: bool = False,
    *rest: Any,
    **options: Any,
) -> Any:
    # `kernel_options` only tune PyTorch's own kernel. On the CPU, eager gives no log-sum-exp.
    request = options.get("return_aux")
    is_plain = not rest and not any([options[name] for name in options if name not in ("kernel_options", "return_aux")])
    if is_plain and is_usual(query, key, value, block_mask, enable_gqa):
        if request is None or query.device.type in FLEX_GPUS and request.lse and not request.max_scores:
            factor = query.size(3) ** -0.5 if scale is None else scale
            try:
                found = attend(query, key, value, score_mod, block_mask, factor, request is not None)
            except Exception:  # Eager says what is wrong, if anything is.
                found = None
            if found is not None:
                module = torch.nn.attention.flex_attention
                return found[0] if request is None else (found[0], module.AuxOutput(lse=found[1]))
    eager = functools.partial(torch.nn.attention.flex_attention.flex_attention, **options)
    return natively(eager, query, key, value, score_mod, block_mask, scale, enable_gqa, *rest)
