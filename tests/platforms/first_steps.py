"""Checks an installation: the README's first example, a training step and an exported model must run compiled."""

import copy
import re
import tempfile
from pathlib import Path

import firesteel
import firesteel_runtime
import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    """It has a convolution, attention and products, which are the three kinds of matrix routine."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm, self.head = nn.Conv2d(3, 16, 3), nn.LayerNorm(16), nn.Linear(16, 5)

    def forward(self, images):
        tokens = self.norm(self.convolution(images).relu().flatten(2).transpose(1, 2)).unsqueeze(1)
        return self.head(F.scaled_dot_product_attention(tokens, tokens, tokens).mean((1, 2)))


def readme_example():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})


def training_step():
    def step(model, optimizer, images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def train(step, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return [step(model, optimizer, *batch) for batch in batches], list(model.parameters())

    model, batches = Classifier(), [(torch.randn(4, 3, 8, 8), torch.randint(5, (4,))) for _ in range(5)]
    ours = train(firesteel.compile(step), copy.deepcopy(model))
    torch.testing.assert_close(ours, train(step, model), rtol=1e-4, atol=1e-5)


def exported_model():
    model, free_batch = Classifier().eval(), [{0: torch.export.Dim("batch")}]
    exported = firesteel.export(model, (torch.randn(4, 3, 8, 8),), dynamic_shapes=free_batch)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path, images = Path(folder, "modèle exporté.firesteel"), torch.randn(7, 3, 8, 8)
        exported.save(path)
        results = firesteel.load(path)(images), torch.from_numpy(firesteel_runtime.load(path)(images.numpy()))
        torch.testing.assert_close(results, (model(images),) * 2, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    torch.manual_seed(0)
    instruction_set = firesteel._core.instruction_set()
    assert instruction_set != "portable" and firesteel._core.slower_ways() == [], firesteel._core.slower_ways()
    for check in readme_example, training_step:
        firesteel.reset()
        check()
        counters = firesteel.counters()
        assert counters["compiled_runs"] > 0 and counters["kernels"] > 0, counters
        assert counters["fallbacks"] == counters["eager_calls"] == 0, counters
        print(f"{check.__name__} matches eager, with {counters['kernels']} {instruction_set} kernels")
    exported_model()
    print("exported_model matches eager, in firesteel and in firesteel_runtime")
