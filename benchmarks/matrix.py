"""Times single products, convolutions and attention against ATen, and compares their rounding errors.

    python benchmarks/matrix.py [SUBSTRING]

The last operand is taken in turn from copies that outgrow the cache, as a model's weights do. Errors are by norm,
against the same call in float64.
"""

import itertools
import statistics
import sys
import time

import firesteel
import torch
import torch.nn.functional as F

COLD_BYTES = 128 << 20
CACHED_BYTES = 64 << 10
SECONDS = 0.1


def linear(rows, inputs, outputs, dtype=torch.float32):
    return (
        lambda x, w: F.linear(x, w),
        torch.randn(rows, inputs, dtype=dtype),
        torch.randn(outputs, inputs, dtype=dtype),
    )


def product(rows, depth, cols):
    return lambda x, w: x @ w, torch.randn(rows, depth), torch.randn(depth, cols)


def convolution(channels, side, outputs, taps, stride=1, groups=1):
    images = torch.randn(2, channels, side, side).to(memory_format=torch.channels_last)
    filters = torch.randn(outputs, channels // groups, taps, taps)
    return lambda x, w: F.conv2d(x, w, None, stride, taps // 2, 1, groups), images, filters


def attention(heads, queries, keys, features, causal=False):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return f, *(torch.randn(1, heads, length, features) for length in (queries, keys, keys))


CASES = {
    "linear, 32 x 64 x 64": lambda: linear(32, 64, 64),
    "linear, 1 x 576 x 1536": lambda: linear(1, 576, 1536),
    "linear, 120 x 384 x 1536": lambda: linear(120, 384, 1536),
    "linear, 1024 x 1024 x 1024": lambda: linear(1024, 1024, 1024),
    "linear, float64, 512 x 512 x 512": lambda: linear(512, 512, 512, torch.float64),
    "linear, float16, 64 x 768 x 768": lambda: linear(64, 768, 768, torch.float16),
    "linear, bfloat16, 6 x 576 x 1536": lambda: linear(6, 576, 1536, torch.bfloat16),
    "mm, 1 x 768 x 3072": lambda: product(1, 768, 3072),
    "mm, 64 x 768 x 3072": lambda: product(64, 768, 3072),
    "conv 7x7 stride 2, 3 to 64 channels at 224": lambda: convolution(3, 224, 64, 7, 2),
    "conv 3x3, 64 channels at 56": lambda: convolution(64, 56, 64, 3),
    "conv 3x3, 512 channels at 7": lambda: convolution(512, 7, 512, 3),
    "conv 3x3 stride 2, 128 to 256 channels at 28": lambda: convolution(128, 28, 256, 3, 2),
    "conv 1x1, 112 to 672 channels at 14": lambda: convolution(112, 14, 672, 1),
    "conv 5x5 depthwise, 120 channels at 28": lambda: convolution(120, 28, 120, 5, groups=120),
    "attention, 48 heads of 30 x 30 x 32": lambda: attention(48, 30, 30, 32),
    "attention, 9 heads of 1 x 2000 x 64": lambda: attention(9, 1, 2000, 64),
    "attention, causal, 8 heads of 1024 x 1024 x 64": lambda: attention(8, 1024, 1024, 64, causal=True),
}


def measure(fn, *args):
    """The median time and the error of ATen, then of Firesteel."""
    *first, last = args
    copies = itertools.cycle(
        [last.clone() for _ in range(COLD_BYTES // last.nbytes if last.nbytes > CACHED_BYTES else 1)]
    )
    engines, exact = (fn, firesteel.compile(fn)), fn(*(arg.double() for arg in args))
    errors = [([engine(*args) for _ in range(3)][-1] - exact).norm() / exact.norm() for engine in engines]
    times, end = ([], []), time.perf_counter() + SECONDS
    while len(times[0]) < 5 or time.perf_counter() < end:
        for engine, samples in zip(engines, times, strict=True):
            start = time.perf_counter()
            engine(*first, next(copies))
            samples.append(time.perf_counter() - start)
    return zip(map(statistics.median, times), errors, strict=True)


def main():
    print(
        "| call | ATen, µs | Firesteel, µs | speed-up | ATen's error | Firesteel's error |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, case in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            firesteel.reset()
            (aten, aten_error), (ours, our_error) = measure(*case())
            times = f"{aten * 1e6:.0f} | {ours * 1e6:.0f} | {aten / ours:.1f}"
            print(f"| {name} | {times} | {aten_error:.1e} | {our_error:.1e} |")


if __name__ == "__main__":
    main()
