"""Our own products, convolutions and attention against ATen's, and the layouts chosen around them."""

import math
import re

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import HAS_ROUTINES, count, logged, run_script, same_as_eager, warm


def agrees(fn, *args, ours=True, tolerance=1e-4):
    """Checks values, strides and gradients, and that ATen runs nothing if the call should be `ours`."""
    leaves = [arg for arg in args if arg.requires_grad]

    def experiment(fn):
        out = fn(*args)
        weights = torch.linspace(-1, 1, out.numel(), dtype=out.dtype).view(out.shape)
        return out, out.stride(), torch.autograd.grad(out, leaves, weights) if leaves else ()

    same_as_eager(fn, experiment=experiment, tolerance=tolerance)
    assert count("opaque_calls") == 0
    if ours and HAS_ROUTINES:
        assert count("aten_steps") == 0


def leaf(*sizes, scale=1.0):
    return (torch.randn(sizes) * scale).requires_grad_()


@pytest.mark.parametrize("rows", [1, 7, 33])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12), (torch.bfloat16, 2e-2), (torch.half, 2e-3)]
)
def test_linear(rows, dtype, tolerance):
    args = [torch.randn(sizes).to(dtype).requires_grad_() for sizes in [(rows, 70), (19, 70), (19,)]]
    agrees(lambda x, w, b: F.linear(x, w, b), *args, tolerance=tolerance)


@pytest.mark.parametrize(("beta", "alpha"), [(0, 1), (0.5, -2), (1, 0)])
def test_a_factor_of_zero_hides_nan(beta, alpha):
    bias, x, y = torch.randn(3, 1, 5), torch.randn(3, 4, 20), torch.randn(3, 5, 20).mT
    bias[0, 0, 0], x[1, 1, 1], y[2, 2, 2] = math.nan, math.nan, math.inf
    agrees(lambda bias, x, y: torch.baddbmm(bias, x, y, beta=beta, alpha=alpha), bias, x, y, ours=alpha != 0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((40, 32, 3, 3), {"padding": 1}),
        ((16, 32, 3, 2), {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)}),
        ((24, 32, 1, 1), {"stride": 2}),
        ((16, 16, 3, 3), {"groups": 2}),
        ((32, 8, 3, 3), {"groups": 4, "padding": 1}),
    ],
)
def test_convolution(filters, options, memory_format):
    x, w = (torch.randn(sizes).to(memory_format=memory_format).requires_grad_() for sizes in [(2, 32, 11, 12), filters])
    agrees(lambda x, w, b: F.conv2d(x / 8, w, b, **options).tanh(), x, w, leaf(filters[0]))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((32, 40, 3, 3), {"padding": 1}),
        ((32, 3, 4, 4), {"stride": 2, "padding": 1}),
        ((32, 16, 3, 2), {"stride": (3, 2), "output_padding": (2, 1), "padding": (0, 2), "dilation": (1, 2)}),
        ((32, 24, 1, 1), {}),
        ((64, 8, 2, 2), {"stride": 2, "groups": 2}),
        ((32, 8, 3, 3), {"dilation": 2, "output_padding": 1}),
    ],
)
def test_transposed_convolution(filters, options, memory_format):
    def f(x, w, b):
        return F.conv_transpose2d(x / 8, w, b, **options).tanh()

    images = (2, filters[0], 11, 12)
    x, w = (torch.randn(sizes).to(memory_format=memory_format).requires_grad_() for sizes in [images, filters])
    agrees(f, x, w, leaf(filters[1] * options.get("groups", 1)), ours=options.get("output_padding") != 1)


def test_a_vocoder_upsamples_to_one_channel():
    def f(x, upsampling, last):
        return F.conv1d(F.conv_transpose1d(x, upsampling, stride=4, padding=2).relu(), last, padding=3).tanh()

    agrees(f, leaf(1, 32, 3000), leaf(32, 32, 8, scale=0.1), leaf(1, 32, 7, scale=0.1), tolerance=1e-2)


def test_a_large_batch_is_padded_in_parts():
    agrees(lambda x, w: F.conv2d(x, w, stride=8, padding=1), torch.randn(5, 8, 256, 256), torch.randn(8, 8, 3, 3))


def test_depthwise_and_one_dimensional_convolutions():
    def f(x, depthwise, along_rows):
        return F.conv1d(F.conv2d(x, depthwise, stride=2, padding=2, groups=20).flatten(2), along_rows, padding=1)

    agrees(f, torch.randn(2, 20, 9, 8), torch.randn(20, 1, 5, 5), torch.randn(12, 20, 3))


def test_an_infinite_pixel_spoils_only_its_own_windows():
    x = torch.randn(1, 32, 12, 12)
    x[0, 3, 5, 6] = math.inf
    agrees(lambda x, w: F.conv2d(x, w, padding=1), x, torch.randn(32, 32, 3, 3))


def causal_filters(hidden=0.0):
    """Those of a PixelCNN, which see the rows above a pixel and what is to its left."""
    filters = torch.randn(32, 32, 3, 3) / 16
    filters[:, :, 1, 1:] *= hidden
    filters[:, :, 2] *= hidden
    return filters


@pytest.mark.parametrize("hidden", [0.0, 1e-6, 1e-12])
def test_a_filter_hides_a_large_marker(hidden):
    x = torch.randn(1, 32, 16, 16)
    x[:, :, 9:] = -1e6
    agrees(lambda x, w: F.conv2d(x, w, padding=1)[:, :, :9], x, causal_filters(hidden))


def test_a_hidden_pixel_changes_no_bit():
    convolve = firesteel.compile(lambda x, w: F.conv2d(x, w, padding=1))
    x, w = torch.randn(1, 32, 16, 16), causal_filters()
    before = warm(convolve, x, w)
    x[:, :, 9:] = torch.randn(32, 7, 16)
    assert convolve(x, w)[:, :, :9].equal(before[:, :, :9]) and count("compiled_runs") == 3


def test_a_hidden_pixel_gets_no_gradient():
    x, w = leaf(1, 32, 16, 16), causal_filters()

    def receptive_field(fn):
        return torch.autograd.grad(fn(x, w, padding=1)[0, :, 8, 8].sum(), x)[0] != 0

    compiled = firesteel.compile(lambda *args, **options: F.conv2d(*args, **options))
    assert warm(receptive_field, compiled).equal(receptive_field(F.conv2d)) and count("compiled_runs") == 2


@pytest.mark.parametrize("transposed", [False, True])
def test_a_single_zero_tap_hides_its_pixel(transposed):
    x, w = torch.randn(1, 80, 16, 16), torch.randn(80, 80, 3, 3) / 16
    x[0, 70, 6, 6] = 1e9
    w[70, 70, 1, 1] = 0
    convolve = F.conv_transpose2d if transposed else F.conv2d
    agrees(lambda x, w, b: convolve(x, w, b, padding=1).tanh(), x, w, torch.randn(80))


def test_padding_hides_a_large_tap():
    w = torch.randn(32, 32, 3, 3) / 16
    w[:, :, 0] *= 1e4
    agrees(lambda x, w: F.conv2d(x, w, padding=1)[:, :, 0], torch.randn(1, 32, 16, 16), w)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.flatten(1) + 1,
        lambda y: F.group_norm(y, 2),
        lambda y: F.pixel_shuffle(y, 2),
        lambda y: F.max_pool2d(y, 3, 2, 1),
        lambda y: F.interpolate(y, scale_factor=2),
        lambda y: F.layer_norm(y.permute(0, 2, 3, 1), (8,)),
        lambda y: torch.cat([y[:, 5:, 1:], y[:, :3, :-1]], 1).cumsum(1),
        lambda y: y.index_add(2, torch.arange(2), y[:, :, 2:4]),
        lambda y: (y * 2).as_strided((4, 9), (31, 7), 3).sin(),
        lambda y: y.select_scatter(y[:, 1].cos(), 1, 4),
    ],
)
def test_uses_of_a_convolution_cannot_tell_its_layout(use):
    agrees(lambda x, w: use(F.conv2d(x, w)), leaf(2, 3, 7, 8), leaf(8, 3, 3, 3, scale=0.3), ours=False)


def test_nearest_neighbours_of_a_convolution_are_those_of_eagers_layout():
    def f(x, w):
        return F.interpolate(F.conv2d(x, w), scale_factor=1.009)

    agrees(f, torch.randn(1, 8, 70, 90), torch.randn(8, 8, 1, 1), ours=False)


@pytest.mark.parametrize("queries", [1, 21])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_shared_heads(queries, causal):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=causal, enable_gqa=True)

    agrees(f, leaf(2, queries, 6, 24), leaf(2, 2, 30, 24), leaf(2, 2, 30, 24))


@pytest.mark.parametrize("dim", [1, 2], ids=["tiled", "interleaved"])
def test_attention_with_repeated_heads(dim):
    def repeat(x):
        return x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]).flatten(1, 2)

    def f(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k[:, :, 1:]), repeat(v[:, :, :-1]))

    agrees(f, leaf(2, 6, 3, 16), leaf(2, 2, 9, 16), leaf(2, 2, 9, 16))


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_attention_with_a_wholly_masked_row(hidden):
    mask = torch.zeros(2, 1, 5, 9).masked_fill(torch.rand(2, 1, 5, 9) < 0.3, hidden)
    mask[0, 0, 2] = hidden

    def f(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.4)

    agrees(f, leaf(2, 3, 5, 16), leaf(2, 3, 9, 16), leaf(2, 3, 9, 16), mask)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("sizes", [(70,), (7, 300), (0, 3), (3, 0, 2), (130, 600), (2, 3, 1, 5, 4)])
def test_running_sums_and_products_have_eagers_bits(sizes, dtype, dynamic):
    def f(x):
        scans = [torch.cumsum, torch.cumprod] if x.is_floating_point() else [torch.cumsum]
        return [scan(x, dim) for scan in scans for dim in range(-x.dim(), 1)]

    x = torch.randint(-(2**62), 2**62, sizes) if dtype == torch.int64 else (1 + torch.randn(sizes) / 4).to(dtype)
    if dtype.is_floating_point:
        x.view(-1)[50::9001], x.view(-1)[60::9007] = math.inf, math.nan
    torch.testing.assert_close(warm(firesteel.compile(f, dynamic=dynamic), x), f(x), rtol=0, atol=0, equal_nan=True)
    assert count("compiled_runs") == 2 and (count("aten_steps") == 0 or not HAS_ROUTINES or 0 in sizes)


def step_names(fn, *args, **options):
    """The steps of the compiled call, whose results and inputs must come out as eager's."""
    compiled = firesteel.compile(fn, **options)
    for _ in range(3):
        ours, eagers = ([arg.clone() for arg in args] for _ in range(2))
        with logged("benchmarking") as messages:
            got = compiled(*ours)
        tolerance = 2e-2 if args[0].dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close((got, ours), (fn(*eagers), eagers), rtol=tolerance, atol=tolerance, equal_nan=True)
    return re.findall(r"step \d+  firesteel::(\w+)", "\n".join(messages))


@pytest.mark.skipif(not HAS_ROUTINES, reason="ATen runs the products")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(2, 70, 19), (33, 5, 1), (7, 900, 130), (60, 40, 400)])
def test_elementwise_work_is_an_epilogue_of_its_product(sizes, dtype, dynamic):
    rows, depth, cols = sizes

    def f(x, w, gain, residual):
        return F.gelu(F.linear(x, w)) * gain + residual

    args = [torch.randn(rows, depth), torch.randn(cols, depth) / depth, torch.randn(cols), torch.randn(rows, cols)]
    assert step_names(f, *(arg.to(dtype) for arg in args), dynamic=dynamic)[-1].startswith("mm_fused_")


@pytest.mark.skipif(not HAS_ROUTINES, reason="ATen runs the convolutions")
@pytest.mark.parametrize("special", [0.0, math.inf])
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 2), (5, 32)])
def test_batch_norm_and_activation_are_an_epilogue_of_their_convolution(size, groups, special):
    def f(x, filters, residual, mean, variance):
        y = F.batch_norm(F.conv2d(x, filters, padding=size // 2, groups=groups), mean, variance, variance, mean)
        return residual.add_(y).relu_()

    x, residual = (torch.randn(2, 32, 24, 20).contiguous(memory_format=torch.channels_last) for _ in range(2))
    x[1, 5, 20, 3] = special
    names = step_names(f, x, torch.randn(32, 32 // groups, size, size), residual, torch.randn(32), torch.rand(32) + 1)
    assert names[-1].startswith("convolution_fused_")


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: x.copy_((x @ w).tanh()),
        lambda x, w: (x.sin() @ w).tanh() + x.sin(),
        lambda x, w: (lambda y: y + y.T)(x @ w),
        lambda x, w: (lambda y: y - y[0])(x @ w),
        lambda x, w: (x @ w).flip(0).relu(),
        lambda x, w: (x @ w)[1:].relu(),
    ],
)
def test_an_epilogue_neither_reads_unfinished_elements_nor_overwrites_operands(f):
    assert step_names(f, torch.randn(520, 520), torch.randn(520, 520) / 20)


AUTOTUNED = """
import firesteel, torch

def f(x, w):
    return ((x @ w).tanh() @ w).tanh() @ w[:, 3:10]

compiled = firesteel.compile(f, mode="max-autotune", dynamic=True)
for rows in (5, 5, 5, 9):
    x, w = torch.randn(rows, 16), torch.randn(16, 16)
    torch.testing.assert_close(compiled(x, w), f(x, w), rtol=1e-4, atol=1e-4)
assert firesteel.counters()["compiled_runs"] > 0 and firesteel.counters()["fallbacks"] == 0
"""


@pytest.mark.skipif(not HAS_ROUTINES, reason="there is nothing to choose from")
def test_max_autotune_times_each_distinct_call_once(tmp_path):
    assert run_script(tmp_path, AUTOTUNED, FIRESTEEL_LOGS="benchmarking").stderr.count("tuning aten::mm") == 2
