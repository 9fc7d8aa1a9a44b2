"""How the wait for compilation grows with the depth of a model."""

import time

import firesteel
import torch
from blocks import transformer


def wait(depth, training):
    """The least of five times that the first three calls take beyond three steady ones."""
    model, x = transformer(depth, width=32), torch.randn(1, 8, 32)

    def three_calls(compiled):
        start = time.perf_counter()
        with torch.set_grad_enabled(training):
            for _ in range(3):
                out = compiled(x)
                if training:
                    out.sum().backward()
        return time.perf_counter() - start

    def once():
        firesteel.reset()
        compiled = firesteel.compile(model, fullgraph=True)
        return three_calls(compiled) - three_calls(compiled)

    return min(once() for _ in range(5)), firesteel.counters()["kernels"]


if __name__ == "__main__":
    for name, training in {"inference": False, "training": True}.items():
        (few, few_kernels), (many, many_kernels) = wait(10, training), wait(100, training)
        print(
            f"{name:10} 10 layers {few:6.3f} s, {few_kernels} kernels; "
            f"100 layers {many:6.3f} s, {many_kernels} kernels; {many / few:.1f} times as long"
        )
