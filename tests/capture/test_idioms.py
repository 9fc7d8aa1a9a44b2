"""Everyday idioms of published models are one graph.

PYTEST_DONT_REWRITE, since the compiler must see a plain `assert`.
"""

import collections
import random
import warnings
from collections.abc import Callable

import firesteel
import pytest
import torch
import torch.nn.functional as F
from support import count, same_as_eager
from torch.autograd import Variable


def asserting(x):
    assert (x.abs() < 100).all(), "too large"
    return x.exp()


def annotated(x):
    def twice(fn: Callable[[torch.Tensor], torch.Tensor]):
        return fn(fn(x))

    return twice(torch.sin)


def normalise(x):
    spread = torch.as_tensor([0.5, 0.25, 2.0], dtype=x.dtype)
    return x if (spread == 0).any() else x / spread


def by_sizes(x):
    rows, columns = torch.tensor(x.shape).tolist()
    return x * 2 if rows < columns else x


def silenced(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x.exp()


def checked(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    assert x.max().item() < 100
    return x * count


def paired(x):
    pair = collections.namedtuple("Pair", "low high")(x - 1, x + 1)
    return pair.low * pair.high


def seeded(x):
    generator = torch.Generator().manual_seed(5)
    return x * torch.rand(3, generator=generator) + torch.randn(3, generator=generator)


class Triple(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 3)
    backward = staticmethod(lambda context, gradient: gradient * 3)


IDIOMS = {
    "silenced": silenced,
    "checked": checked,
    "namedtuple": paired,
    "generator": seeded,
    "instance of a Function": lambda x: Triple().apply(x.sin()),
    "max with a count": lambda x: x.sum() / max(1, (x > 1).float().sum().item()),
    "compile": lambda x: firesteel.compile(normalise)(x) + firesteel.compile(dynamic=True)(annotated)(x),
    "assert": asserting,
    "annotation": annotated,
    "constant tensor": normalise,
    "tensor of sizes": by_sizes,
    "Variable": lambda x: x * Variable(x.exp()) + Variable(torch.ones(3), requires_grad=True),
    "constructor from sizes": lambda x: x * torch.FloatTensor(x.size()).normal_() + torch.Tensor(2, 3).fill_(2),
    "constructor from elements": lambda x: x[torch.LongTensor([1, 0])] * torch.DoubleTensor([1, 2.5, 3]),
    "mean of a selection": lambda x: F.smooth_l1_loss(x / x[x > -1].mean(), x),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    def experiment(fn):
        x = torch.randn(2, 3, requires_grad=True)
        y = fn(x)
        return y, torch.autograd.grad(y.sum(), x)

    same_as_eager(IDIOMS[name], cases=[()] * 6, experiment=experiment, fullgraph=True)
    assert count("captures") == 1 or name == "compile"


def test_a_failing_assert_raises_with_its_message():
    compiled = firesteel.compile(asserting, fullgraph=True)
    for scale in 1000, 1, 1, 1, 1000, 1:
        if scale == 1:
            compiled(torch.ones(3))
        else:
            with pytest.raises(AssertionError, match="too large"):
                compiled(torch.ones(3) * scale)
    assert count("compiled_runs") > 0


@pytest.mark.parametrize(
    "change", [lambda c, x: c.add_(x), lambda c, x: c.view_as(x).copy_(x), lambda c, x: c.data.normal_()]
)
def test_a_tensor_of_constants_stops_being_one_when_it_is_written(change):
    def f(x):
        flags = torch.zeros(1)
        change(flags, x)
        return x + 1 if flags > 0 else x - 1

    same_as_eager(f, cases=[(torch.tensor([value]),) for value in (1.0, 1.0, -1.0, 1.0, -1.0, -1.0)])


def test_a_weight_is_masked_through_its_data():
    mask = torch.ones(3, 3).tril()

    def f(weight, x):
        weight.data *= mask
        return x @ weight

    def experiment(fn):
        weight = torch.nn.Parameter(torch.randn(3, 3))
        fn(weight, torch.randn(2, 3)).sum().backward()
        return weight, weight.grad

    same_as_eager(f, experiment=experiment, fullgraph=True)


def test_the_class_of_an_extreme_may_depend_on_data():
    def f(x):
        count = max(1, x.sum().item())
        return x / count, count, type(min(count, 3))

    same_as_eager(f, cases=[(torch.full((2,), value),) for value in (0.0, 1.0, 0.0, 2.0, 1.0, 0.0)])


def test_a_failing_check_of_an_item_raises():
    def f(x):
        torch._check_value(x.sum().item() > 0, lambda: "not positive")
        return x * 2

    compiled = same_as_eager(f, torch.ones(2), fullgraph=True)
    with pytest.raises(ValueError, match="not positive"):
        compiled(-torch.ones(2))


def test_each_call_makes_its_own_namedtuple_class():
    compiled = firesteel.compile(lambda x: collections.namedtuple("Box", "item")(x + 1), fullgraph=True)
    boxes = [compiled(torch.ones(2)) for _ in range(4)]
    assert len({type(box) for box in boxes}) == 4 and boxes[-1].item.tolist() == [2, 2]
    assert type(boxes[-1]).__module__ == __name__


@pytest.mark.parametrize(
    ("fn", "captures"),
    [
        (lambda x, i: x[i] * random.uniform(0.5, 2) + random.gauss(0, 1) + x[random.randrange(3)], 1),
        (lambda x, i: sum(x[i] * k if random.random() < 0.5 else x[0] for k in range(8)), 40),
    ],
)
def test_pythons_random_numbers(fn, captures):
    def experiment(fn, seed, index):
        random.seed(seed)
        try:
            return fn(torch.arange(3.0), torch.tensor(index)), random.random()
        except IndexError:
            return random.random()

    same_as_eager(fn, cases=enumerate([0, 1, 2, 7, 1] * 6), experiment=experiment, fullgraph=True)
    assert count("captures") <= captures


def test_a_generator_draws_once_before_a_bad_index():
    def experiment(fn, index):
        generator = torch.Generator().manual_seed(index)
        try:
            return fn(generator, torch.tensor(index)), generator.get_state()
        except IndexError:
            return generator.get_state()

    def f(generator, index):
        return (torch.randn(3, generator=generator) + 1)[index] * 2

    same_as_eager(f, cases=zip([0, 1, 2, 7, 1]), experiment=experiment, fullgraph=True)


def test_a_warning_of_a_torch_call_stays_silenced():
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            y = torch.tensor(x + 1)
        return y * 2

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        same_as_eager(f, cases=[(torch.ones(2),)] * 8)
    assert seen == []


def test_writes_to_a_new_namedtuple_class_or_compiled_function_are_kept():
    def f(x):
        box = collections.namedtuple("Box", "item count")
        box.__new__.__defaults__ = (None, 3)
        inner = firesteel.compile(torch.nn.functional.relu)
        inner.tag = 4
        return box(x + 1), inner

    compiled = firesteel.compile(f)
    for _ in range(6):
        box, inner = compiled(torch.ones(2))
        assert type(box)() == (None, 3) and inner.tag == 4


def test_a_random_generators_own_attributes_are_seen():
    def experiment(fn, seed):
        generator = random.Random(seed)
        if seed == 5:
            generator.random = lambda: 0.25
        return fn(torch.ones(2), generator)

    same_as_eager(lambda x, it: x * it.uniform(1, 2), cases=zip(range(6)), experiment=experiment)
    same_as_eager(lambda x, it: (x * it.gauss(0, 1), it.gauss_next), cases=zip(range(5)), experiment=experiment)
