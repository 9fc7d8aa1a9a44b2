"""What model libraries do in a forward pass, each cut down to a few lines. All must be one graph."""

import collections.abc
import copy
import inspect
import threading

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import count, needs_torch, same_as_eager


def at_sizes(fn, make, sizes=(4, 4, 6, 6, 9, 12)):
    """Checks that one graph serves the last sizes, with no call left to eager."""
    compiled, work = firesteel.compile(fn, fullgraph=True), []
    for size in sizes:
        args = make(size)
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=1e-4, atol=1e-5)
        work.append((count("captures"), count("ir_nodes")))
    assert work[-1] == work[-3]
    assert count("compiled_runs") > 0
    assert count("opaque_calls") == 0


def test_the_float_method_gives_a_tensor():
    at_sizes(lambda x: x.float().float() + x[:1].float(), lambda size: (torch.arange(size),))


def test_the_signature_of_an_annotated_function():
    def chunk(x: torch.Tensor, times: int = 2) -> torch.Tensor:
        return x * times

    at_sizes(lambda x: chunk(x, len(inspect.signature(chunk).parameters)), lambda size: (torch.arange(size),))


class Layers(collections.abc.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return [1, 2, 3][index]


def test_a_generator_is_dropped_under_a_handler_of_errors():
    same_as_eager(lambda x: x * next(iter(Layers())), torch.randn(3), fullgraph=True)


def test_a_generator_is_dropped_under_a_handler_that_runs():
    closed = []

    def numbers():
        try:
            yield 2
        except (ValueError, GeneratorExit):
            closed.append(True)

    compiled = firesteel.compile(lambda x: x * next(numbers()))
    for _ in range(4):
        compiled(torch.ones(2))
    assert len(closed) == 4


class Settings:
    def __init__(self):
        self.shared = [1.5, {"depth": 2}]
        self.again, self.itself = (self.shared, "name"), self


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_of_settings(duplicate):
    def fn(x, settings):
        own = duplicate(settings)
        own.extra = own.shared[0]
        return x * own.extra, own

    compiled, settings = firesteel.compile(fn, fullgraph=True), Settings()
    for scale in 1.5, 1.5, 1.5, 2.5:
        settings.shared[0] = scale
        y, own = compiled(torch.ones(2), settings)
        assert y.tolist() == [scale] * 2
        assert own.again[0] is own.shared and not hasattr(settings, "extra")
        assert (own.itself is own, own.shared is not settings.shared) == (duplicate is copy.deepcopy,) * 2


def test_a_deep_copy_keeps_sharing_across_tensors():
    compiled, x = firesteel.compile(lambda parts: copy.deepcopy(parts)), torch.ones(2)
    for _ in range(3):
        first, second = compiled([x, [x]])
        assert first is second[0] and first is not x and first.equal(x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("how", [lambda x: {"scale_factor": 2}, lambda x: {"size": (x.shape[2] + 3, 5)}])
def test_interpolation_at_any_size(mode, how):
    at_sizes(lambda x: F.interpolate(x, mode=mode, **how(x)), lambda size: (torch.randn(2, 3, size, size + 1),))


def test_interpolation_by_a_fraction():
    at_sizes(lambda x: F.interpolate(x, scale_factor=1.3, mode="linear"), lambda size: (torch.randn(2, 3, size),))


def test_a_lazy_initialisation_under_a_lock_is_no_break():
    lock, table = threading.Lock(), {}

    def fn(x):
        if not table:
            with lock:
                table["scale"] = 3
        return x * table["scale"]

    same_as_eager(fn, torch.randn(3), fullgraph=True)
    assert count("captures") == 1


def test_a_lock_that_every_call_takes_is_held():
    lock = threading.Lock()

    def fn(x):
        with lock:
            return x * 2, lock.locked()

    same_as_eager(fn, torch.randn(3))
    assert count("graph_breaks") > 0


def test_a_check_of_elements_stays_in_the_graph_and_raises():
    def fn(x):
        torch._check_tensor_all_with(ValueError, x > 0, lambda: "not positive")
        return x.log()

    compiled = firesteel.compile(fn, fullgraph=True)
    for _ in range(3):
        with pytest.raises(ValueError, match="not positive"):
            compiled(-torch.ones(3))
        assert compiled(torch.ones(3)).tolist() == [0, 0, 0]
    assert count("compiled_runs") > 0
    assert count("opaque_calls") == 0


def test_a_lazy_module_is_one_graph():
    same_as_eager(torch.nn.LazyLinear(3), torch.randn(2, 5), fullgraph=True)


def test_the_extreme_of_two_single_integers_has_known_sizes():
    def fn(position, x):
        bucket = torch.min(position, torch.full_like(position, 3)) % position
        return x[: bucket.shape[0]] * bucket

    at_sizes(fn, lambda size: (torch.tensor([size]), torch.randn(size)))


@pytest.mark.parametrize("pause", [int, firesteel.graph_break])
def test_locals_are_passed_on(pause):
    offset = 1

    def fn(x, unused=3):
        shared = x + offset
        pause()
        found = {name: value for name, value in locals().items() if name != "pause"}
        later = lambda: shared  # noqa: E731
        return found, later()

    same_as_eager(fn, torch.randn(3), fullgraph=pause is int)


@needs_torch("2.15", "a distribution branches on whether its arguments are valid")
def test_distributions_check_their_arguments_without_a_break(monkeypatch):
    # PyTorch turns the checks off for good once it has compiled anything, as it does for `torch.cond`.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def score(logits, scale, action):
        policy = torch.distributions.Categorical(logits=logits)
        return (
            policy.log_prob(action) + policy.entropy() + torch.distributions.Normal(logits[:, 0], scale).log_prob(scale)
        )

    args = torch.randn(4, 3), torch.ones(4), torch.tensor([0, 1, 2, 1])
    compiled = firesteel.compile(score, fullgraph=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="Expected parameter scale"):
            compiled(args[0], -args[1], args[2])
        with pytest.raises(ValueError, match="Expected value argument"):
            compiled(*args[:2], args[2] + 1)
        torch.testing.assert_close([compiled(*args) for _ in range(3)][-1], score(*args))
    assert count("captures") == 1 and count("compiled_runs") == 5


def test_a_break_in_a_loop_over_parameters_takes_few_recordings():
    net = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(20)))

    def total(x):
        for parameter in net.parameters():
            if parameter.sum() > 0:
                x = x + parameter.mean()
        return x

    compiled = firesteel.compile(total)
    torch.testing.assert_close([compiled(torch.ones(2)) for _ in range(3)][-1], total(torch.ones(2)))
    assert count("captures") < 15 and count("compiled_runs") > 100


def test_a_module_is_made_without_a_break_after_torch_compile_has_run():
    torch.compile(torch.sin, backend="eager")(torch.ones(2))
    same_as_eager(lambda x: torch.nn.MSELoss()(x, x * 2), torch.randn(3), fullgraph=True)
