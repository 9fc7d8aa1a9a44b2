"""Decomposes ATen's fused transformer and LSTM operators into plain ones, which Firesteel can fuse and run itself.

`nn.TransformerEncoderLayer` and `nn.MultiheadAttention` call the fused operators for inference. Each function that
begins with `_` or `mkldnn_` has its operator's name and arguments. For a case that should stay with
ATen, it returns `NotImplemented` before making any call. This code runs below autograd, where nothing decomposes
composite operators such as `linear`, so it uses none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

KEY_PADDING = 1
WHOLE_MASK = 2

# They have no kernels, since only Programs run them. `crates/ir/src/graph.rs` says what they compute.
_library: Any = torch.library.Library("firesteel", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "lstm(Tensor given, Tensor hidden, Tensor cell, Tensor weights, bool is_reversed, bool keeps)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "lstm_backward(Tensor of_states, Tensor of_cell, Tensor cell, Tensor workspace, Tensor weights, bool is_reversed)"
    " -> (Tensor, Tensor, Tensor)"
)


def is_covered(x: Tensor, width: int, heads: int, mask: Tensor | None, mask_kind: Any) -> bool:
    # For half types, ATen's fused kernels round at other points than a decomposition would.
    if x.dtype not in (torch.float32, torch.float64) or x.dim() != 3 or x.size(2) != width or x.numel() == 0:
        return False
    batch, length, _ = x.shape
    mask_sizes = {KEY_PADDING: (batch, length), WHOLE_MASK: (batch, heads, length, length)}
    return mask is None or mask.shape == mask_sizes.get(mask_kind)


def reshaped(x: Tensor, *sizes: int) -> Any:
    """Reshapes `x` into a tensor that is not a view. The copy costs nothing where the layout is already right."""
    return torch.ops.aten._unsafe_view.default(x.clone(memory_format=torch.contiguous_format), sizes)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, tokens, weight.t())


def attend(
    tokens: Tensor, sizes: Sequence[int], heads: int, projections: Sequence[Tensor], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Self-attention on the rows of `tokens`. Returns the result and the attention weights."""
    batch, length, width = sizes
    features = width // heads
    parts = linear(tokens, *projections[:2]).view(batch, length, 3, heads, features).permute(2, 0, 3, 1, 4).unbind()
    # Flash attention would give zeros for a row with no finite score, where ATen's fused kernels give NaN.
    query, key, value = (reshaped(part, batch * heads, length, features) for part in parts)
    scores = query.bmm(key.transpose(1, 2)).view(batch, heads, length, length) / math.sqrt(features)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask.dim() == 2 else mask) != 0, -math.inf)
    weights = torch._softmax(scores, 3, False)
    mixed = weights.view(batch * heads, length, length).bmm(value).view(batch, heads, length, features)
    return linear(reshaped(mixed.transpose(1, 2), batch * length, width), *projections[2:]), weights


def _native_multi_head_attention(x: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *others: Any) -> Any:
    projections, options = others[:4], others[4:]
    mask, needs_weights, averages, mask_kind = options + (None, True, True, None)[len(options) :]
    if not (x is key is value and is_covered(x, width, heads, mask, mask_kind)):
        return NotImplemented
    tokens, weights = attend(reshaped(x, -1, width), x.shape, heads, projections, mask)
    return reshaped(tokens, *x.shape), (weights.mean(1) if averages else weights) if needs_weights else None


def _transformer_encoder_layer_fwd(x: Tensor, width: int, heads: int, *others: Any) -> Any:
    projections, (uses_gelu, norm_first, epsilon), norms = others[:4], others[4:7], others[7:11]
    widening, narrowing, (mask, mask_kind) = others[11:13], others[13:15], (*others[15:], None, None)[:2]
    if not is_covered(x, width, heads, mask, mask_kind):
        return NotImplemented

    def attention(tokens: Tensor) -> Tensor:
        return attend(tokens, x.shape, heads, projections, mask)[0]

    def feed_forward(tokens: Tensor) -> Tensor:
        activation = torch.nn.functional.gelu if uses_gelu else torch.relu
        return linear(activation(linear(tokens, *widening)), *narrowing)

    def residual(tokens: Tensor, branch: Callable[[Tensor], Tensor], norm: Sequence[Tensor]) -> Tensor:
        def normalise(tokens: Tensor) -> Tensor:
            return torch.native_layer_norm(tokens, (width,), norm[0], norm[1], epsilon)[0]

        return branch(normalise(tokens)) + tokens if norm_first else normalise(branch(tokens) + tokens)

    tokens = residual(reshaped(x, -1, width), attention, norms[:2])
    return reshaped(residual(tokens, feed_forward, norms[2:]), *x.shape)


def mkldnn_rnn_layer(x: Tensor, of_input: Tensor, of_state: Tensor, *others: Any) -> Any:
    *biases, hidden, cell, is_reversed, _lengths, _mode, _width, _layers, has_biases, _both, _first, _train = others
    rows = reshaped(x, -1, x.size(2))
    given = linear(rows, of_input, biases[0] + biases[1]) if has_biases else rows.mm(of_input.t())
    given = given.view(x.size(0), x.size(1), of_input.size(0))
    keeps = torch.is_grad_enabled()
    states, cell, workspace = torch.ops.firesteel.lstm.default(given, hidden, cell, of_state, is_reversed, keeps)
    return states, states.select(0, 0 if is_reversed else -1).clone(), cell, workspace


def mkldnn_rnn_layer_backward(x: Tensor, of_input: Tensor, of_state: Tensor, *others: Any) -> Any:
    _biases_and_start, results, gradients = others[:4], others[4:7], others[7:10]
    is_reversed, *_options, workspace = others[10:]
    if workspace.dtype != torch.float32:  # The forward was ATen's.
        return NotImplemented
    of_states, of_last, of_cell = (
        torch.zeros_like(result) if it is None else it.clone(memory_format=torch.contiguous_format)
        for it, result in zip(gradients, results)
    )
    if gradients[1] is not None:
        of_states.select(0, 0 if is_reversed else -1).add_(of_last)
    operands = of_states, of_cell, results[2], workspace, of_state, is_reversed
    of_given, *of_start = torch.ops.firesteel.lstm_backward.default(*operands)
    of_given, width = of_given.view(-1, of_state.size(0)), of_state.size(1)
    factors = reshaped(x, -1, x.size(2)), workspace.view(-1, 6 * width)[:, -width:]
    of_weights = [of_given.t().mm(factor) for factor in factors]
    return reshaped(of_given.mm(of_input), *x.shape), *of_weights, of_given.sum(0), of_given.sum(0), *of_start


def pool_as_image(
    input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    def pair(value: Any, neutral: int) -> list[int]:
        return [neutral, value if isinstance(value, int) else value[0]]

    options = pair(kernel_size, 1), pair(stride or kernel_size, 1), pair(padding, 0), pair(dilation, 1)
    return torch.max_pool2d(input.unsqueeze(-2).contiguous(), *options, ceil_mode).squeeze(-2)


def set_item(target: Tensor, key: Any, value: Any) -> None:
    is_basic = not any(isinstance(it, (Tensor, list, bool)) for it in (key if isinstance(key, tuple) else [key]))
    if is_basic and isinstance(value, Tensor) and all(size == 1 for size in value.shape):
        target[key].copy_(value.reshape(()))
    else:
        target[key] = value


FOR_EXPORT: dict[str, Callable[..., Any]] = {
    "max_pool1d": pool_as_image,
    "setitem": set_item,
}
"""What export calls in place of the functions that would fix a size or read a fake. These run above autograd."""
