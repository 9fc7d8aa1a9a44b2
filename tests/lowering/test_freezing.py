"""`options={"freezing": True}`."""

import firesteel
import pytest
import torch
from support import HAS_ROUTINES, count, same_as_eager, warm
from torch import nn


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.low, self.high = (nn.Parameter(torch.randn(shape)) for shape in [(8, 8), (8, 6), (6, 8)])

    def forward(self, x):
        weight = self.weight.erf() + self.low @ self.high
        return x @ weight.t() + weight[0], self.weight.cos()


def steps(fn, *args):
    with torch.profiler.profile() as profile:
        fn(*args)
    return " ".join(event.name for event in profile.events())


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_work_on_weights_is_done_once_and_again_after_a_change(dynamic):
    net = Merged()
    compiled = firesteel.compile(net, options={"freezing": True}, dynamic=dynamic)
    changes = [
        lambda: None,
        lambda: net.low.mul_(2),
        lambda: net.load_state_dict(Merged().state_dict()),
        lambda: setattr(net, "weight", nn.Parameter(torch.randn(8, 8))),
        lambda: compiled(x)[1].zero_(),
    ]
    x = torch.randn(3, 8)
    for change in changes:
        change()
        torch.testing.assert_close(warm(compiled, x), net(x))
        assert "erf" not in steps(compiled, x)
    assert count("captures") == 1

    thawed = firesteel.compile(net)
    warm(thawed, x)
    assert "erf" in steps(thawed, x)


def test_training_is_unchanged():
    net, x = Merged(), torch.randn(3, 8)
    losses = warm(firesteel.compile(net, options={"freezing": True}), x)[0].sum(), net(x)[0].sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, net.low) for loss in losses))


@torch.no_grad()
def test_convolutions_and_autocast():
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 4)).eval()
    compiled, x = firesteel.compile(net, options={"freezing": True}), torch.randn(2, 3, 8, 8)
    for lowered in (False, True):
        with torch.autocast("cpu", enabled=lowered):
            torch.testing.assert_close(warm(compiled, x), net(x), rtol=2e-2, atol=1e-2)
    assert count("compiled_runs") == 4


@torch.inference_mode()
def test_a_write_to_a_parameter_that_was_made_in_inference_mode_is_seen():
    net, x = Merged(), torch.randn(3, 8)
    compiled = firesteel.compile(net, options={"freezing": True})
    warm(compiled, x)
    net.low.mul_(2)
    torch.testing.assert_close(compiled(x), net(x))


def test_running_statistics_are_frozen_until_their_elements_change():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)).eval(), torch.randn(2, 8, 5, 5)
    compiled = firesteel.compile(model, options={"freezing": True})
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(warm(compiled, x), model(x))
            assert "sqrt" not in steps(compiled, x) and "convolution" in steps(compiled, x)
            # This updates the statistics, and advances no version.
            model.train()(x * 9)
            model.eval()


def frozen_steps(model, *inputs, **options):
    """Compares the frozen model with eager on each input, and gives the names of the steps for the last."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.running_mean)
    with torch.no_grad():
        cases = [(x,) for x in inputs for _ in range(3)]
        compiled = same_as_eager(model.eval(), cases=cases, tolerance=1e-4, options={"freezing": True}, **options)
        return steps(compiled, inputs[-1])


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (nn.Linear(500, 70), (3, 11, 500)),
        (nn.Linear(9, 1, bias=False), (40, 9)),
        (nn.Conv2d(5, 37, 3, 2, 1), (2, 5, 17, 20)),
        (nn.Conv2d(40, 70, 3, padding=1), (2, 40, 11, 12)),
        (nn.Conv2d(21, 21, (3, 5), padding=2, groups=21), (2, 21, 6, 19)),
        (nn.Conv2d(15, 48, 3, padding=1, groups=3), (2, 15, 30, 19)),
        (nn.Conv2d(8, 64, 1, groups=2), (2, 8, 5, 4)),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 16, 1)), (1, 8, 9, 9)),
    ],
)
def test_weights_are_packed_and_packed_again_after_a_change(layer, sizes):
    x = torch.randn(sizes)
    compiled = firesteel.compile(layer, options={"freezing": True})
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(warm(compiled, x), layer(x), rtol=1e-4, atol=1e-4)
            assert ("packed_" in steps(compiled, x)) == HAS_ROUTINES
            for parameter in layer.parameters():
                parameter.normal_(std=0.1)


class Inverted(nn.Module):
    """An inverted residual block, with `between` after its first convolution."""

    def __init__(self, first, between=lambda wide, x: wide, last=lambda wide, out: out, **options):
        super().__init__()
        width = first.out_channels
        self.first = nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU6())
        self.second = nn.Sequential(nn.Conv2d(width, width, groups=width, **options), nn.SiLU())
        self.between, self.last = between, last

    def forward(self, x):
        wide = self.between(self.first(x), x)
        return self.last(wide, self.second(wide)).mean(1)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 5, "padding": 2, "stride": 2},
        {"kernel_size": (3, 2), "padding": (7, 0), "dilation": 3},
        {"kernel_size": 1, "stride": 3},
    ],
    ids=str,
)
def test_a_convolution_runs_together_with_the_depthwise_one_after_it(options, threads):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for first, sizes in (nn.Conv2d(6, 70, 1), (3, 6, 41, 37)), (nn.Conv2d(3, 40, 3, 2, 1), (9, 3, 200, 210)):
            assert ("depthwise" in frozen_steps(Inverted(first, **options), torch.randn(sizes))) == HAS_ROUTINES
    finally:
        torch.set_num_threads(usual)


def test_a_pair_of_convolutions_serves_other_sizes():
    inputs = [torch.randn(batch, 6, rows, cols) for batch, rows, cols in [(3, 41, 37), (2, 2, 5), (5, 90, 3)]]
    model = Inverted(nn.Conv2d(6, 70, 1), kernel_size=5, padding=2)
    assert ("depthwise" in frozen_steps(model, *inputs, dynamic=True)) == HAS_ROUTINES


@pytest.mark.parametrize(
    "parts",
    [{"between": lambda wide, x: wide * x[:, :1]}, {"last": lambda wide, out: wide + out}],
    ids=["a factor for each pixel", "a second reader"],
)
def test_convolutions_stay_apart_if_the_whole_intermediate_matters(parts):
    model = Inverted(nn.Conv2d(6, 70, 1), kernel_size=3, padding=1, **parts)
    assert "depthwise" not in frozen_steps(model, torch.randn(3, 6, 41, 37))


def test_a_depthwise_convolution_whose_bias_lies_in_its_input():
    model = Inverted(nn.Conv2d(6, 70, 1), kernel_size=3)
    filters = model.second[0].weight
    model.second = nn.Identity()
    model.last = lambda wide, _: nn.functional.conv2d(wide, filters, wide[0, :, 20, 20], groups=70)
    assert "depthwise" not in frozen_steps(model, torch.randn(3, 6, 41, 37))
