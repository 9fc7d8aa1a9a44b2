"""A kernel written with NumPy, and an operator that logs, inside one compiled graph.

FIRESTEEL_LOGS=aot_graphs python examples/custom_operator.py
"""

import firesteel
import numpy as np
import torch
from torch import Tensor


@torch.library.custom_op("example::sinc", mutates_args=())
def sinc(x: Tensor) -> Tensor:
    return torch.from_numpy(np.sinc(x.numpy(force=True)))


def save_for_backward(ctx, inputs, output):
    ctx.save_for_backward(inputs[0], output)


def differentiate(ctx, grad):
    x, y = ctx.saved_tensors
    return grad * torch.where(x == 0, 0, (torch.cos(torch.pi * x) - y) / x)


sinc.register_fake(torch.empty_like)
sinc.register_autograd(differentiate, setup_context=save_for_backward)


@torch.library.custom_op("example::report", mutates_args=())
def report(label: str, x: Tensor) -> None:
    """It returns nothing and writes nothing, so it counts as an ordered effect."""
    print(f"{label}: {x.item():.4f}")


def loss_of(x: Tensor, scale: Tensor) -> Tensor:
    loss = (sinc(x.tanh() * scale) - 0.5).square().mean()
    report("loss", loss.detach())
    return loss


def main() -> None:
    torch.manual_seed(0)
    compiled = firesteel.compile(loss_of, fullgraph=True)
    x, scale = torch.randn(1000), torch.tensor(0.3, requires_grad=True)
    for _ in range(5):
        [gradient] = torch.autograd.grad(compiled(x, scale), scale)
        [expected] = torch.autograd.grad((torch.sinc(x.tanh() * scale) - 0.5).square().mean(), scale)
        torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-5)
        with torch.no_grad():
            scale -= 0.5 * gradient
    counters = firesteel.counters()
    print(f"{counters['kernels']} kernels, {counters['opaque_calls']} calls left to eager")


if __name__ == "__main__":
    main()
