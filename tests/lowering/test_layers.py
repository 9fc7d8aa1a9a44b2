"""Layers that eager runs as one large operator: transformer layers in inference, and recurrences."""

import math

import firesteel
import pytest
import torch
from support import COMPILES_VARYING_BATCHES, HAS_ROUTINES, aten_ops, count, same_as_eager, warm
from torch import nn
from torch.utils._pytree import tree_leaves


def agrees(fn, *calls, tolerance=2e-5):
    """Makes each call three times, and compares layouts too."""

    def experiment(fn, *args):
        results = fn(*args)
        return results, layouts(results)

    cases = [args for args in calls for _ in range(3)]
    return same_as_eager(fn, cases=cases, experiment=experiment, tolerance=tolerance, fullgraph=True)


def layouts(results):
    return [(x.stride(), x._is_view()) for x in tree_leaves(results) if x is not None]


def with_random_parameters(layer):
    """Biases start as zeros and gains as ones, which would hide a mix-up."""
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


def masks(kind, batch, length):
    """An attention mask and a padding mask."""
    causal = torch.ones(length, length, dtype=torch.bool).triu(1)
    padding = torch.arange(length) >= length - torch.arange(batch)[:, None]
    return {
        "none": (None, None),
        "causal": (causal, None),
        "padding": (None, padding),
        "both": (causal, padding),
        "for each head": (torch.rand(batch * 2, length, length) < 0.2, None),
        "whole rows": (causal, ~padding),
    }[kind]


MASKS = ["none", "causal", "padding", "both", "for each head", "whole rows"]


def encoder_layer(**options):
    return with_random_parameters(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)).eval()


@torch.no_grad()
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "dtype": torch.float64}])
def test_an_encoder_layer_is_compiled_at_varying_sizes(options, kind):
    layer, dtype = encoder_layer(**options), options.get("dtype")
    sizes = [(3, 5), (4, 7), (5, 9)]
    calls = [(torch.randn(*size, 16, dtype=dtype), *masks(kind, *size)) for size in sizes]
    assert "_transformer_encoder_layer_fwd" in aten_ops(layer, *calls[-1])
    compiled = agrees(layer, *calls)
    assert not {"_transformer_encoder_layer_fwd", "linear", "layer_norm", "_softmax"} & aten_ops(compiled, *calls[-1])
    assert count("opaque_calls") == 0 and count("captures") == 2


@torch.no_grad()
def test_an_encoder_layer_takes_a_float_mask_for_truth_values():
    x = torch.randn(5, 3, 16).transpose(0, 1)
    x[1, 2, 3] = math.inf
    agrees(encoder_layer(), (x, torch.rand(5, 5).triu(1)))


@torch.no_grad()
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_self_attention_is_compiled(options, kind):
    layer = with_random_parameters(nn.MultiheadAttention(16, 2, batch_first=True)).eval()

    def fn(x, mask, padding):
        return layer(x, x, x, attn_mask=mask, key_padding_mask=padding, **options)

    args = torch.randn(3, 5, 16), *masks(kind, 3, 5)
    assert "_native_multi_head_attention" in aten_ops(fn, *args)
    assert "_native_multi_head_attention" not in aten_ops(agrees(fn, args), *args)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_self_attention_gives_nan_for_rows_with_no_finite_score(special, dtype):
    layer = nn.MultiheadAttention(8, 2, batch_first=True, dtype=dtype).eval()
    layer.in_proj_weight[9, 0] = special
    agrees(lambda x: layer(x, x, x, need_weights=False), (torch.randn(8, 3, 8, dtype=dtype),))


@torch.no_grad()
def test_an_encoder_layer_in_half_precision_keeps_eagers_bits():
    agrees(encoder_layer(dtype=torch.bfloat16), (torch.randn(3, 5, 16).bfloat16(),), tolerance=0)


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_under_autocast(norm_first):
    with torch.autocast("cpu"):
        agrees(encoder_layer(norm_first=norm_first), (torch.randn(3, 5, 16),), tolerance=0)


@torch.no_grad()
def test_an_encoder_layer_refuses_a_mask_that_would_only_broadcast():
    layer, x = encoder_layer(), torch.randn(3, 5, 16)
    compiled = agrees(layer, *[(x[:batch], None, torch.zeros(batch, 5, dtype=torch.bool)) for batch in (2, 3)])
    with pytest.raises(RuntimeError, match="mask"):
        compiled(x, None, torch.zeros(4, 5, dtype=torch.bool)[:1])


def with_gradients(layer):
    def fn(x):
        y, state = layer(x.tanh())
        return (
            y.detach(),
            [it.detach() for it in tree_leaves(state)],
            torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]),
        )

    return fn


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN, lambda *args, **options: nn.RNN(*args, "relu", **options)])
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "bidirectional": True, "dropout": 0.3, "bias": False}])
def test_a_short_recurrence_is_compiled(kind, options):
    layer = kind(4, 6, 2, **options)
    agrees(with_gradients(layer), (torch.randn(5, 3, 4, requires_grad=True),))
    with torch.no_grad():
        agrees(layer, (torch.randn(3, 3, 4), torch.randn(2 + 2 * layer.bidirectional, 3, 6)))
    assert count("opaque_calls") == 0


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bidirectional": True, "dropout": 0.3}, {"bias": False}], ids=str
)
@pytest.mark.parametrize(("width", "batch"), [(6, 3), (1, 1), (50, 40), (200, 14)])
def test_an_lstm_is_compiled(width, batch, options):
    layer = nn.LSTM(4, width, 2, **options)
    x = torch.randn(*((batch, 9) if layer.batch_first else (9, batch)), 4, requires_grad=True)
    state = [torch.randn(2 + 2 * layer.bidirectional, batch, width, requires_grad=True) for _ in range(2)]

    def experiment(fn):
        results = fn(x, state)
        loss = sum((result * torch.randn_like(result)).sum() for result in tree_leaves(results))
        return results, layouts(results), torch.autograd.grad(loss, [x, *state, *layer.parameters()])

    same_as_eager(layer, experiment=experiment, tolerance=1e-4, fullgraph=True)
    with torch.no_grad():
        agrees(layer, (x, state), (x[0] if layer.batch_first else x[:, 0],))
    assert count("opaque_calls") == 0 or not HAS_ROUTINES


def test_an_lstm_serves_any_length_and_batch():
    layer = nn.LSTM(4, 6, batch_first=True)
    calls = [(torch.randn(size, 30 - size, 4, requires_grad=True),) for size in range(2, 20)]
    if HAS_ROUTINES:
        agrees(with_gradients(layer), *calls)
        assert count("opaque_calls") == 0
    else:
        # The LSTM is then an eager call, and the layout of the gradient that it hands on is undefined.
        same_as_eager(with_gradients(layer), cases=calls * 3, tolerance=2e-5, fullgraph=True)
    assert count("captures") == 2


@torch.no_grad()
def test_an_lstm_with_tiny_huge_and_missing_inputs():
    layer = nn.LSTM(1, 20, bias=False)
    x = torch.tensor([1e-12, 1e-4, 30, -300, 1e30, math.inf, math.nan]).expand(3, -1)[..., None]
    exact = nn.LSTM(1, 20, bias=False, dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())
    got, want = warm(firesteel.compile(layer), x)[0], exact(x.double())[0].float()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6, equal_nan=True)
    if HAS_ROUTINES:
        torch.testing.assert_close(got[0, :2], want[0, :2], rtol=1e-5, atol=0)


def test_the_second_derivative_of_an_lstm():
    layer, x = nn.LSTM(4, 6), torch.randn(5, 3, 4, requires_grad=True)

    def experiment(fn):
        (slope,) = torch.autograd.grad(fn(x)[0].square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    same_as_eager(layer, cases=[()] * 6, experiment=experiment)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"proj_size": 2}, {"dtype": torch.float64}], ids=str)
def test_other_lstms_are_left_to_eager(options):
    layer = nn.LSTM(4, 4, **options)
    agrees(lambda x: layer(x.tanh() * 2)[0].sin(), (torch.randn(5, 2, 4, dtype=options.get("dtype")),))
    assert count("opaque_calls") == 1


def test_a_recurrence_serves_any_batch():
    agrees(nn.GRU(4, 6), *[(torch.randn(5, batch, 4),) for batch in range(2, 20)])
    assert count("captures") == 2
    assert count("opaque_calls") == 0 or not COMPILES_VARYING_BATCHES


@pytest.mark.parametrize("lengths", [[300], [5, 6, 7, 8]])
def test_a_long_or_varying_recurrence_is_left_to_eager(lengths):
    layer = nn.GRU(4, 4)
    agrees(lambda x: layer(x.tanh() * 2)[0].sin(), *[(torch.randn(length, 2, 4),) for length in lengths])
    assert count("opaque_calls") == 1


def test_packed_sequences_are_left_to_eager():
    layer = nn.GRU(4, 4)
    compiled = firesteel.compile(lambda packed: layer(packed)[1])
    for lengths in [[3, 2, 1], [3, 2, 1], [3, 2, 1], [4, 1, 1], [2, 2, 2]]:
        packed = nn.utils.rnn.pack_sequence([torch.randn(length, 4) for length in lengths])
        torch.testing.assert_close(compiled(packed), layer(packed)[1])
