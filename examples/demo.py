"""Compiles two pretrained models whole, checks them against eager, and prints waiting time and speed."""

import statistics
import sys
import time

import firesteel
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

WARM_CALLS = 3
ROUNDS = 15


def minilm():
    from transformers import AutoModel, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A spark from steel and flint lights the tinder.", "Nobody likes to wait for a compiler.", "Hello."]
    batch = AutoTokenizer.from_pretrained(name)(sentences * 2, padding=True, return_tensors="pt")
    return name, AutoModel.from_pretrained(name), dict(batch)


def resnet():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return "timm/resnet18.a1_in1k", model, {"x": torch.randn(2, 3, 224, 224)}


class Transformer(nn.Module):
    def __init__(self, width=256, heads=4, depth=4):
        super().__init__()
        self.embed = nn.Embedding(1000, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", norm_first=True)
            for _ in range(depth)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return x


def models():
    try:
        return [minilm(), resnet()]
    except Exception as error:  # Each hub client has errors of its own for an unreachable server.
        print(f"The model hub cannot be reached ({type(error).__name__}), so this uses a built-in transformer.\n")
        return [("built-in transformer", Transformer(), {"ids": torch.randint(1000, (32, 4))})]


def seconds(model, inputs):
    start = time.perf_counter()
    model(**inputs)
    return time.perf_counter() - start


@torch.no_grad()
def measure(model, inputs):
    """The wait for compilation, the steady time of eager and of compiled calls, and the largest difference."""
    expected = tree_leaves(model(**inputs))
    firesteel.reset()
    compiled = firesteel.compile(model, fullgraph=True)
    warming = sum(seconds(compiled, inputs) for _ in range(WARM_CALLS))
    rounds = [(seconds(model, inputs), seconds(compiled, inputs)) for _ in range(ROUNDS)]
    eager, ours = map(statistics.median, zip(*rounds))

    results = tree_leaves(compiled(**inputs))
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    counters = firesteel.counters()
    if counters["fallbacks"] or not counters["kernels"]:
        sys.exit(f"the model did not run as compiled code: {counters}")
    difference = max((a - b).abs().max().item() for a, b in zip(results, expected))
    return warming - WARM_CALLS * ours, eager, ours, difference


def main():
    torch.manual_seed(0)
    loaded = models()
    print(f"{'model':40}{'wait':>8}{'eager':>11}{'compiled':>11}{'speed-up':>10}{'difference':>12}")
    for name, model, inputs in loaded:
        wait, eager, ours, difference = measure(model.eval(), inputs)
        print(f"{name:40}{wait:6.2f} s{eager * 1e3:8.1f} ms{ours * 1e3:8.1f} ms{eager / ours:9.2f}x{difference:12.1e}")


if __name__ == "__main__":
    main()
