"""The routines for sorting, bags and volumes give eager's results, and leave nothing to ATen."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from support import count, same_as_eager
from torch import nn

pytestmark = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="ATen runs all of these")
SPECIAL = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42])


def with_ties(*sizes, distinct):
    values = torch.cat([SPECIAL, torch.randn(distinct)])
    return values[torch.randint(len(values), sizes)]


@pytest.mark.parametrize("distinct", [0, 5, 10_000])
@pytest.mark.parametrize("is_descending", [False, True])
def test_ties_are_ordered_as_in_eager(distinct, is_descending):
    def f(x):
        tops = [x.topk(k, largest=is_descending, sorted=k != 7) for k in (1, 2, 7, 16, 30)]
        found = [*tops, x.sort(stable=True, descending=is_descending), x[:, :1].contiguous().sort(stable=True)]
        return [(values.view(torch.int32), positions) for values, positions in found]

    same_as_eager(f, with_ties(3, 2, 2001, distinct=distinct))
    # The order of `topk`'s ties is that of the C++ library, and only Linux's is reproduced.
    assert count("aten_steps") == (0 if sys.platform == "linux" else 5)
    same_as_eager(f, cases=[(with_ties(3, 2, length, distinct=distinct),) for length in (2500, 2600, 2700, 40)])


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "mean", "padding_idx": 3}, {"include_last_offset": True}, {"per_sample_weights": torch.arange(40.0)}],
)
@pytest.mark.parametrize("rows", [6, 9000])
def test_the_gradient_of_embedding_bag(options, rows):
    options = {"mode": "sum"} | options

    def experiment(fn):
        table = torch.randn(rows, 19, requires_grad=True)
        bags = fn(table, torch.randint(rows, (40,)), torch.tensor([0, 0, 7, 8, 8, 31, 40]))
        return torch.autograd.grad(bags, table, torch.randn_like(bags))

    same_as_eager(lambda table, at, starts: F.embedding_bag(at, table, starts, **options), experiment=experiment)
    assert count("aten_steps") == 1


VOLUMES = {
    "padded": lambda: nn.Conv3d(5, 20, 3, padding=1),
    "uneven": lambda: nn.Conv3d(5, 9, (2, 3, 1), (3, 1, 2), (4, 0, 1), (2, 2, 1), bias=False),
    "narrow": lambda: nn.Conv3d(5, 3, 1),
    "tiles": lambda: nn.ConvTranspose3d(5, 10, (2, 1, 3), (2, 1, 3)),
    "chain": lambda: nn.Sequential(nn.Conv3d(5, 16, 3), nn.ReLU(), nn.MaxPool3d(2), nn.ConvTranspose3d(16, 8, 2, 2)),
}


@pytest.mark.parametrize("name", VOLUMES)
@pytest.mark.parametrize("sizes", [(2, 5, 4, 7, 6), (1, 5, 30, 100, 90)])
def test_volumes(name, sizes):
    layer = VOLUMES[name]()
    with torch.no_grad():
        same_as_eager(lambda x: layer(x).tanh().sum(0), torch.randn(sizes), tolerance=1e-4)
    assert count("aten_steps") == 0


def test_gradients_of_volumes():
    layer = VOLUMES["chain"]()

    def experiment(fn):
        x = torch.randn(2, 5, 6, 6, 8, requires_grad=True)
        return torch.autograd.grad(fn(x).square().mean(), [x, *layer.parameters()])

    same_as_eager(layer, experiment=experiment)


@pytest.mark.parametrize(("mode", "sizes"), [("linear", (1,)), ("bilinear", (3, 5)), ("trilinear", (2, 1, 3))])
def test_the_gradient_of_doubling(mode, sizes):
    def experiment(fn):
        x = torch.randn(2, 3, *sizes, requires_grad=True)
        y = fn(x)
        return torch.autograd.grad(y, x, torch.randn_like(y))

    same_as_eager(lambda x: F.interpolate(x, scale_factor=2, mode=mode), experiment=experiment)
    assert count("aten_steps") == 0


@pytest.mark.parametrize("batch", [(), (2,)])
def test_distances_between_many_points(batch):
    same_as_eager(torch.cdist, torch.randn(*batch, 40, 3), torch.randn(*batch, 30, 3) + 5, tolerance=1e-4)
    assert count("aten_steps") == 0
