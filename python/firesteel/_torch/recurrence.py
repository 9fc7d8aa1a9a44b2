"""What lowering calls on fakes in place of `torch.lstm`, `torch.gru` and `torch.rnn_*`. These run above autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from firesteel._core import Refusal

Direction = Callable[[Tensor, list[Tensor], Sequence[Tensor], Sequence[Tensor], bool], tuple[Tensor, list[Tensor]]]
"""One direction of one layer. From the sequence, the first state, the matrices, the biases and whether time runs
backwards, it gives the new sequence and the last state."""

LSTM_MODE = 2
"""How `mkldnn_rnn_layer` names an LSTM."""


def run_layers(run: Direction, x: Tensor, start: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    has_biases, layers, probability, training, both_ways, batch_first = options
    starts, directions = [start] if isinstance(start, Tensor) else start, 1 + both_ways
    each = len(weights) // (layers * directions)
    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        sequences = []
        for direction in range(directions):
            index = layer * directions + direction
            own = list(weights[index * each : (index + 1) * each])
            matrices, biases = (own[:2] + own[4:], own[2:4]) if has_biases else (own, [])
            sequence, end = run(x, [it[index] for it in starts], matrices, biases, bool(direction))
            sequences.append(sequence)
            ends.append(end)
        x = dropout(
            torch.cat(sequences, 2) if both_ways else sequences[0], probability, training and layer + 1 < layers
        )
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(part) for part in zip(*ends))


def next_state(kind: str, given: Tensor, own: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """One step of a cell. `given` and `own` are what the input and the hidden state add to its gates."""
    if kind == "lstm":
        admit, forget, candidate, show = (given + own).chunk(4, 1)
        cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [show.sigmoid() * cell.tanh(), cell]
    if kind == "gru":
        reset, keep, _ = (given + own).sigmoid().chunk(3, 1)
        candidate = (given.chunk(3, 1)[2] + reset * own.chunk(3, 1)[2]).tanh()
        return [(state[0] - candidate) * keep + candidate]
    return [(given + own).tanh() if kind == "rnn_tanh" else (given + own).relu()]


def unroll(
    kind: str, x: Tensor, state: list[Tensor], matrices: Sequence[Tensor], biases: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    of_input, of_state, *projections = matrices
    steps, outputs = linear(x, of_input, *biases[:1]).unbind(), []
    for given in steps[::-1] if is_reversed else steps:
        state = next_state(kind, given, linear(state[0], of_state, *biases[1:]), state)
        state[0] = functools.reduce(linear, projections, state[0])
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if is_reversed else outputs), state


def fuse(
    x: Tensor, state: list[Tensor], matrices: Sequence[Tensor], biases: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    """Calls the operator that eager calls, so that autograd has the same nodes. `expansions.py` decomposes it."""
    given = biases or [torch.zeros_like(it) for it in matrices]
    sizes = {"batch_sizes": (), "hidden_size": matrices[1].size(1), "num_layers": 1}
    flags = {"has_biases": bool(biases), "bidirectional": False, "batch_first": False, "train": True}
    layer = torch.ops.aten.mkldnn_rnn_layer.default
    sequence, *end, _ = layer(x, *matrices, *given, *state, is_reversed, mode=LSTM_MODE, **sizes, **flags)
    return sequence, end


def fused_lstm(x: Tensor, start: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """As PyTorch's own definition, which would fix the sizes."""
    is_plain = all(it.dtype == torch.float32 and not hasattr(it, "__tensor_flatten__") for it in (x, *start, *weights))
    has_projections = start[0].size(2) != start[1].size(2)
    mkldnn: Any = torch.backends.mkldnn
    uses_mkldnn = mkldnn.is_available() and mkldnn.enabled and x.numel() > 0
    if not is_plain or has_projections or not uses_mkldnn or torch.is_autocast_enabled("cpu"):
        raise Refusal("only a plain LSTM in float32 has a routine")
    *others, batch_first = options
    x = (x.transpose(0, 1) if batch_first else x).contiguous()
    x, *ends = run_layers(fuse, x, [it.contiguous() for it in start], weights, *others, False)
    return x.transpose(0, 1) if batch_first else x, *ends


FUSED = {"lstm": fused_lstm}
UNROLLED = {
    kind: functools.partial(run_layers, functools.partial(unroll, kind))
    for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
"""For export, since PyTorch's own definitions would fix a size or call a fused kernel."""
