"""`firesteel.export`: what it takes, what the result gives, and what it refuses."""

import collections
import copy
import dataclasses
import math
import random

import firesteel
import pytest
import torch
import torch.nn.functional as F
import zoo_export
from firesteel._export import trees
from support import assert_same, small_net
from support.models import Sample, export_sample
from torch import nn
from torch.export import Dim

BATCH = Dim("batch")


def same_when_exported(model, make, sizes=(1, 2, 3, 7, 40), example=3, dynamic_shapes=None):
    """Exports with the first size of each argument free. `make` gives the arguments for a value of that size."""
    arguments = make(example)
    exported = firesteel.export(model, arguments, dynamic_shapes=dynamic_shapes or [{0: BATCH}] * len(arguments))
    for size in sizes:
        arguments = make(size)
        with torch.no_grad():
            assert_same(trees.leaves(exported(*arguments)), trees.leaves(model(*arguments)), where=f"size {size}")
    return exported


def rows(*sizes, dtype=torch.float32):
    return lambda batch: ((torch.randn(batch, *sizes) * 3).to(dtype),)


@pytest.mark.parametrize("example", [1, 5])
def test_any_example_serves_every_size(example):
    same_when_exported(small_net(), rows(5), example=example)


SIZE_DEPENDENT = {
    "branch": lambda x: x.sin() if len(x) > 5 else x.cos(),
    "one value apart": lambda x: x + 1 if len(x) == 7 else x,
    "parity": lambda x: F.pad(x, (0, 0, 0, len(x) % 2)).view(-1, 2, 4).sum(1),
    "slice beyond the end": lambda x: x[:6] * 2,
    "float of a size": lambda x: x / math.sqrt(len(x)) + len(x) ** -0.5,
    "fraction of a size": lambda x: x[: math.ceil(len(x) / 2)] * int(len(x) * 0.75) * (len(x) * 2.0 > 9),
    "square of a size": lambda x: x + len(x) ** 2,
    "squeeze": lambda x: x.sum(1, keepdim=True).squeeze(),
}


@pytest.mark.parametrize("fn", SIZE_DEPENDENT.values(), ids=SIZE_DEPENDENT)
def test_code_that_depends_on_a_size(fn):
    same_when_exported(fn, rows(4), sizes=range(1, 12))


def sample(x, **options):
    return F.grid_sample(x[:, None], torch.stack([x, x.flip(1)], -1) / 4, **options)


def store_mean(x):
    x[:, 0, 1:3] = x.mean()
    return x


BOUNDS, WEIGHTS = torch.linspace(-3, 3, 9), torch.randint(-128, 128, (24, 8), dtype=torch.int8)
EXPERTS = torch.randn(3, 4, 8)
OPERATORS = {
    "sort": lambda x: (x.sort(1, descending=True), x.double().sort(0), x.long().sort(dim=2, stable=True)),
    "topk": lambda x: (x.topk(2, 1), x[:, ::2].topk(1, largest=False), x.flatten().topk(3)),
    "long topk": lambda x: (x.flatten(1)[:, :, None] * BOUNDS.exp()).flatten(1).topk(2),
    "scans": lambda x: (x.mT.cumsum(1), (x > 0).cumsum(0), x.int().cumprod(2), x.half().cumsum(2).float() / 64),
    "histc": lambda x: x.histc(7, -2, 3),
    "search": lambda x: (torch.bucketize(x, BOUNDS), torch.searchsorted(x.sort().values, x, right=True)),
    "isin": lambda x: torch.isin(x.long(), torch.arange(-70, 70, 2)),
    "masked_scatter": lambda x: x.masked_scatter(x[..., :1] > 0, x.exp()),
    "scatter_reduce": lambda x: x.scatter_reduce(1, x.long() % 3, x.sin(), "mean", include_self=False),
    "grid_sample": lambda x: (sample(x, align_corners=False), sample(x, padding_mode="border", align_corners=True)),
    "antialiasing": lambda x: [
        F.interpolate(x[:, None], size, mode=mode, antialias=True)
        for size in [(3, 9), (6, 4), (5, 1)]
        for mode in ("bilinear", "bicubic")
    ],
    "antialiasing by a factor": lambda x: F.interpolate(x[:, None], scale_factor=1.2, mode="bilinear", antialias=True),
    "stored element": lambda x: store_mean(x * 2),
    "difference": lambda x: x * (x[:, 0].long().diff(prepend=x[:, 0, :1].long()).size(1) > 1),
    "grouped product": lambda x: torch._grouped_mm(x.flatten(0, 1), EXPERTS, (torch.tensor([1, 1, 6]) * len(x)).int()),
    "integer product": lambda x: torch._int_mm(x.flatten(1).to(torch.int8), WEIGHTS),
    "tiny products": lambda x: (x[:, :2, :2] @ x[:, 2:4, :2], x.double() @ x.double().mT),
}


@pytest.mark.parametrize("fn", OPERATORS.values(), ids=OPERATORS)
def test_operators_that_otherwise_run_in_aten(fn):
    same_when_exported(fn, rows(6, 4), sizes=(1, 3, 70))


LAYERS = {
    "thin convolution": (lambda: nn.Conv2d(6, 3, 3, groups=3), (6, 9, 9)),
    "thin transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2), (4, 5, 5)),
    "volumes": (lambda: nn.Conv3d(6, 2, 3), (6, 4, 4, 4)),
    "channels last": (lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last), (8, 5, 5)),
    "lstm": (lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), (6, 4)),
    "projected lstm": (lambda: nn.LSTM(4, 5, bias=False, batch_first=True, proj_size=3), (6, 4)),
    "gru": (lambda: nn.GRU(4, 5, batch_first=True), (6, 4)),
    "rnn": (lambda: nn.RNN(4, 5, 2, "relu", batch_first=True), (6, 4)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layer, sizes", LAYERS.values(), ids=LAYERS)
def test_layers(layer, sizes):
    same_when_exported(layer().eval(), rows(*sizes), sizes=(1, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.Linear(6, 3)).to(dtype)
    same_when_exported(model, rows(4, 6, dtype=dtype), sizes=(1, 4))


@pytest.mark.parametrize("name", ["llama_int4", "mixtral"])
def test_models_of_the_zoo_match_eager_without_pytorch(name, tmp_path):
    assert zoo_export.examine(name, tmp_path) is None


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    inside: torch.Tensor
    keys: str = "box"


def test_arguments_and_results_keep_their_names_and_nesting():
    def f(pair, batch, *rest, box, flag=True):
        x = pair.left + pair.right * batch["x"][0] - rest[0] + box.inside
        return {"pair": Pair(x, pair.left), 3: [Box(x.T), x.max(0), x, 1.5, None, flag]}

    def arguments(size):
        a, b, c, d, e = torch.randn(5, size, 2)
        return (Pair(a, b), {"x": [c]}, d), {"box": Box(e), "flag": False}

    free = {0: BATCH}
    sizes = {"pair": (free, free), "batch": {"x": [free]}, "rest": (free,), "box": [free, None]}
    exported = firesteel.export(f, *arguments(3), dynamic_shapes=sizes)
    args, kwargs = arguments(4)
    got, want = exported(*args, box=kwargs["box"]), f(*args, **kwargs)
    assert_same(trees.leaves(got), trees.leaves(want))
    assert list(got) == ["pair", 3] and type(got["pair"]).__name__ == "Pair" and got["pair"].right.equal(args[0].left)
    box, best, _, *constants = got[3]
    assert box.inside is box["inside"] is box[0] and box.keys == "box" and copy.deepcopy(box)["keys"] == "box"
    assert best._fields == ("values", "indices") and constants == [1.5, None, False]

    with pytest.raises(ValueError, match="flag was fixed at False"):
        exported(*args, **kwargs | {"flag": True})
    with pytest.raises(TypeError, match="box is missing"):
        exported(*args)
    with pytest.raises(TypeError, match=r"batch must be a dict with the keys \['x'\]"):
        exported(args[0], {"y": 1}, args[2], **kwargs)
    with pytest.raises(ValueError, match=r"batch\['x'\]\[0\] must have the sizes .* batch is 4 in pair.left"):
        exported(args[0], {"x": [torch.ones(5, 2)]}, args[2], **kwargs)


def test_derived_sizes():
    sizes = ({0: BATCH}, {0: 2 * BATCH + 1})
    make = lambda size: (torch.randn(size), torch.randn(2 * size + 1))  # noqa: E731
    exported = same_when_exported(lambda x, y: x + y[1::2], make, dynamic_shapes=sizes)
    with pytest.raises(ValueError, match=r"y must have the sizes \[2\*batch\+1\], not \[6\]"):
        exported(torch.ones(2), torch.ones(6))


@pytest.mark.parametrize("example", [1, 4])
def test_automatic_sizes_are_tied_or_fixed_as_the_code_needs(example):
    weight, free = torch.randn(4, 2), (Dim.AUTO, Dim.AUTO)
    make = lambda size: torch.randn(2, size, 4).unbind()  # noqa: E731
    same_when_exported(lambda x, y: torch.stack([x, y]) @ weight, make, example=example, dynamic_shapes=(free, free))


def test_an_exported_program_brings_its_example_and_sizes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_net()

        def forward(self, x, *, extra):
            return {"y": self.net(x) + extra[::2, None]}

    model, batch = Model(), Dim("batch", max=20)
    sizes = {"x": {0: batch}, "extra": {0: 2 * batch}}
    program = torch.export.export(model, (torch.randn(3, 5),), {"extra": torch.randn(6)}, dynamic_shapes=sizes)
    exported = firesteel.export(program)
    for size in 2, 3, 20:
        x, extra = torch.randn(size, 5), torch.randn(2 * size)
        assert_same(exported(x, extra=extra), {"y": model(x, extra=extra)["y"].detach()})
    with pytest.raises(ValueError, match="at most 20"):
        exported(torch.randn(21, 5), extra=torch.randn(42))


class Parity(nn.Module):
    def forward(self, x, factor):
        with torch.no_grad():
            y = x.view(x.shape[0], 2, 3).double().float()
        with torch.autocast("cpu", enabled=False):
            return y * (factor if x.shape[0] % 2 == 0 else 3)


def test_an_exported_program_keeps_its_guards():
    program = torch.export.export(Parity(), (torch.ones(4, 6), 2), dynamic_shapes=({0: Dim.AUTO}, None))
    text, exported, x = str(program), firesteel.export(program), torch.randn(10, 6)
    assert_same(exported(x), Parity()(x, 2))
    assert str(program) == text
    with pytest.raises(ValueError, match="not exported for x of"):
        exported(torch.ones(3, 6))
    with pytest.raises((AssertionError, RuntimeError), match="factor"):
        firesteel.export(program, (x, 5))


class Growing(nn.Module):
    """Fills a table when it is too short, makes its state in its first call, and counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.table, self.total = torch.arange(4.0), None
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.zeros(8)
            self.table[:] = torch.arange(8.0)
        if self.total is None:
            self.total = torch.empty(()).fill_(5)
        self.calls += 1
        return x + self.table[: len(x)] + self.total.add_(x.sum()) * self.calls


def test_set_up_is_told_from_state():
    model, fresh = Growing(), Growing()
    exported = firesteel.export(model, (torch.ones(3),), dynamic_shapes=({0: Dim("n", max=8)},))
    assert model.table.tolist() == list(range(8)) and (model.total, model.calls) == (5, 0)
    for x in map(torch.randn, (2, 8, 1, 5)):
        assert_same(exported(x), fresh(x))


def test_state_that_one_call_fills_is_put_back():
    cache, position = torch.zeros(4), torch.zeros((), dtype=torch.long)

    def append(x):
        cache.index_copy_(0, position + torch.arange(len(x)), x)
        position.add_(len(x))
        return cache.sum()

    exported = firesteel.export(append, (torch.ones(3),))
    assert not cache.any() and position == 0 and exported(torch.ones(3)) == 3


def test_state_with_an_alias_is_refused():
    state = torch.zeros(2, 2)
    alias = state.T
    with pytest.raises(firesteel.GraphBreakError, match="shares memory"):
        firesteel.export(lambda x: (state[0].add_(x), alias * 1), (torch.zeros(2),))


def test_written_buffers_are_state():
    model, exported, ids = Sample(), export_sample(), torch.tensor([[1, 1, 5]])
    for _ in range(2):
        for _ in range(3):
            assert_same(exported(ids)["more"][1], model(ids)["more"][1])
            with pytest.raises(IndexError):
                exported(torch.tensor([[1, 11]]))
        exported.reset()
        model.seen.zero_()


def test_the_model_is_left_as_it_was_and_later_changes_are_not_seen():
    model, ids = Sample(), torch.tensor([[1, 2]])
    model.seen += 3
    exported = firesteel.export(model, (ids,), dynamic_shapes=({1: Dim("length")},))
    assert model.seen.eq(3).all()
    with torch.no_grad():
        want = trees.leaves(model(ids))
        model.embed.weight.zero_()
    assert_same(trees.leaves(exported(ids)), want)


def test_set_up_in_the_first_call_is_kept():
    class Calibrated(nn.Module):
        def __init__(self):
            super().__init__()
            self.is_ready, self.mean = False, torch.zeros(())

        def forward(self, x):
            if not self.is_ready:
                self.is_ready = True
                self.mean.copy_(x.mean())
            return x - self.mean

    model = Calibrated()
    exported = firesteel.export(model, (torch.full((2,), 5.0),))
    assert model.mean == 5 and exported(torch.zeros(2)).tolist() == [-5, -5]


def test_sizes_that_eager_rejects_are_refused_with_the_condition():
    table = torch.randn(9, 4)
    exported = same_when_exported(lambda x: x + table[: len(x)], rows(4), sizes=(1, 9))
    with pytest.raises(ValueError, match=r"not exported for x of \[10, 4\]: its code needs -batch\+9 >= 0"):
        exported(torch.ones(10, 4))


def test_sizes_too_far_to_trace_give_a_warning():
    with pytest.warns(UserWarning, match="batch = 500001"):
        firesteel.export(lambda x: x * (len(x) > 500000), (torch.ones(3),), dynamic_shapes=({0: BATCH},))


seen = []


def appends(x):
    seen.append(1)
    return x


def prints(x):
    print("called")
    return x


def loops(x):
    for index in range(len(x)):
        x = x + index
    return x


def reshapes(x):
    return x.view(3, 2, 2)


@torch.library.custom_op("export_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)

REFUSALS = {
    "branch on data": (lambda x: x if x.sum() > 0 else -x, r"a branch depends on(.|\n)*x.sum\(\) > 0"),
    "data-dependent size": (lambda x: x[x > 0], r"`getitem` .* depends on data(.|\n)*x\[x > 0\]"),
    "list": (appends, r"side effect(.|\n)*seen.append"),
    "print": (prints, r"side effect(.|\n)*print"),
    "Python's random": (lambda x: x * random.random(), r"side effect(.|\n)*random.random"),
    "written input": (lambda x: x.mul_(2), r"overwrites its input x(.|\n)*mul_"),
    "loop": (loops, r"fixes the size batch at 3(.|\n)*for index in range"),
    "view": (reshapes, r"fixes the size batch at 3(.|\n)*x.view"),
    "root of a size": (lambda x: x * int(len(x) ** 0.5), r"fixes the size batch at 3(.|\n)*int\(len"),
    "ATen": (lambda x: torch.linalg.qr(x.T @ x).R, r"only PyTorch can run aten::linalg_qr(.|\n)*qr"),
    "custom operator": (lambda x: twice(x), r"only PyTorch can run export_tests::twice(.|\n)*twice"),
    "dropout": (lambda x: F.dropout(x), r"draws random numbers; call `eval\(\)`(.|\n)*dropout"),
    "varying number": (lambda x: (x, len(x)), "a Python number that may vary"),
    "varying nesting": (lambda x: [x] if len(x) > 4 else x, r"form of its result(.|\n)*len\(x\) > 4"),
}


@pytest.mark.parametrize("fn, message", REFUSALS.values(), ids=REFUSALS)
def test_refusals_name_the_cause_and_the_line(fn, message):
    with pytest.raises(firesteel.GraphBreakError, match=message):
        firesteel.export(fn, (torch.randn(3, 4),), dynamic_shapes=({0: BATCH},))


def test_a_difference_from_eager_is_refused():
    def f(x):
        return x + (torch.compiler.is_exporting() and len(x) > 1)

    with pytest.raises(RuntimeError, match="differs from eager in call 1, batch = 2: result is off"):
        firesteel.export(f, (torch.ones(1),), dynamic_shapes=({0: BATCH},))


@pytest.mark.parametrize(
    "args, sizes, message",
    [
        (torch.ones(3), None, "args must be a tuple"),
        ((object(),), None, "x is a object, which cannot be exported"),
        ((torch.ones(3),), {"y": None}, r"a dict of \['x'\], not \['y'\]"),
        ((torch.ones(3),), ({1: BATCH},), "dimension 1 of x, which has 1"),
        ((torch.ones(3),), ({0: "batch"},), "must be a Dim, None or 3"),
        ((torch.ones(3),), ({0: Dim("n", min=4)},), "n is 3 in x, but its range is from 4 up"),
        ((torch.ones(3, 4),), ((BATCH, BATCH),), "size 1 of x is 4, which does not fit batch = 3"),
        ((3,), (Dim.DYNAMIC,), "x is not a tensor"),
    ],
)
def test_bad_arguments_of_export(args, sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        firesteel.export(lambda x: x, args, dynamic_shapes=sizes)
