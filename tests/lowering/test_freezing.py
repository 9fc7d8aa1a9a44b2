"""`options={"freezing": True}`."""

import firesteel
import pytest
import torch
from support import count, warm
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
