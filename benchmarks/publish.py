"""Turns `race.py --json FILE` into the table of docs/performance.md, and a plot.

    python publish.py FILE PLOT.svg

A kernel's floor is the longer of two times, both measured here: to copy as many bytes as it must read and write,
between buffers of that size, and to do its arithmetic at the rate of a large matrix product.
"""

import json
import math
import sys
import timeit
from pathlib import Path

import firesteel
import torch

# The bytes that each must move, and its floating-point operations, counting 12 for an exponential.
WORK = {
    "kernel_bias_gelu": (3 * 4 * 1024 * 3072, 24 * 1024 * 3072),
    "kernel_rmsnorm_train": (6 * 4 * 2048 * 1024, 14 * 2048 * 1024),
    "kernel_softmax_long_rows": (2 * 4 * 4 * 2**21, 17 * 4 * 2**21),
    "kernel_cross_entropy_train": (3 * 4 * 128 * 50257, 31 * 128 * 50257),
    "kernel_rotary": (2 * 4 * 8 * 512 * 12 * 64, 3 * 8 * 512 * 12 * 64),
    "kernel_adamw": (7 * 4 * 24 * 256 * 512, 14 * 24 * 256 * 512),
    "kernel_stencil_float64": (2 * 8 * 768 * 768, 2 * 4 * 7 * 768 * 768),
    "kernel_nbody": (7 * 4 * 1024, 19 * 1024 * 1024),
    "kernel_swiglu_norm_bfloat16": (2 * 1024 * (4096 + 2048), 20 * 1024 * 2048),
    "kernel_image_normalise_uint8": (5 * 16 * 224 * 224 * 3, 3 * 16 * 224 * 224 * 3),
}


def fastest(step):
    return min(timeit.repeat(step, number=1, repeat=40))


def peak_operations():
    product, a = firesteel.compile(torch.mm), torch.randn(1024, 1024)
    return 2 * 1024**3 / fastest(lambda: product(a, a))


def floor(name, peak):
    size, operations = WORK[name]
    source, target = torch.ones(size // 8), torch.ones(size // 8)
    return max(fastest(lambda: target.copy_(source)), operations / peak)


def table(rows):
    peak = peak_operations()
    print(f"Peak arithmetic: {peak / 1e9:.0f} GFLOP/s\n")
    print("| Workload | Eager, ms | Theirs, ms | Ours, ms | Faster by | Their wait, s | Our wait, s | Floor / ours |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, row in rows.items():
        eager, theirs, ours = (row[engine] for engine in ("eager", "torch", "firesteel"))
        cells = [f"`{name}`", *(f"{engine['step'] * 1e3:.3g}" for engine in (eager, theirs, ours))]
        cells += [f"{theirs['step'] / ours['step']:.2f}", f"{theirs['wait']:.0f}", f"{ours['wait']:.2f}"]
        cells.append(f"{floor(name, peak) / ours['step']:.0%}" if name in WORK else "")
        print(f"| {' | '.join(cells)} |")


def plot(rows):
    """Bars for the speed-up over eager, on a logarithmic scale."""

    def x(speedup):
        return 290 + 80 * math.log2(speedup)

    height = 26 * len(rows) + 50
    shapes = [f'<rect width="800" height="{height}" fill="white"/>']
    for speedup in (1, 2, 4, 8, 16, 32, 64):
        shapes.append(f'<path d="M{x(speedup)} 24V{height - 20}" stroke="#ddd"/>')
        shapes.append(f'<text x="{x(speedup)}" y="{height - 6}" text-anchor="middle">{speedup}x</text>')
    series = [("firesteel", "Firesteel", "#d9600f"), ("torch", "torch.compile", "#777")]
    for offset, (engine, label, colour) in enumerate(series):
        shapes.append(f'<text x="{430 + 80 * offset}" y="16" fill="{colour}" font-weight="bold">{label}</text>')
        for index, row in enumerate(rows.values()):
            left, right = sorted([x(1), x(row["eager"]["step"] / row[engine]["step"])])
            top = 28 + 26 * index + 10 * offset
            shapes.append(f'<rect x="{left:.0f}" y="{top}" width="{right - left:.0f}" height="10" fill="{colour}"/>')
    shapes.append('<text x="290" y="16">Speed-up over eager:</text>')
    shapes += [f'<text x="8" y="{42 + 26 * index}">{name}</text>' for index, name in enumerate(rows)]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" style="font: 12px sans-serif">'
    return "\n".join([head, *shapes, "</svg>\n"])


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    table(results)
    Path(sys.argv[2]).write_text(plot(results))
