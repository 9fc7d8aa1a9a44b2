"""Writes a program, its inputs and its backward passes from a seed."""

import dataclasses
import math
import random

import firesteel
import numpy
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_slices
from torch.utils.checkpoint import checkpoint

from .grammar import (
    AUTOGRAD,
    CHOICES,
    CONTROL_FLOW,
    DTYPES,
    EXACT,
    FALLIBLE,
    MOVES,
    NUMPY,
    ROUNDED,
    TRANSFORMS,
    WRITES,
    templates,
)

SIZES = [0, 1, 1, *[2, 3, 4, 5] * 4, 7, 8, 9, 16, 17, 33, 70, 131, 1031]
SPECIAL = [math.nan, math.inf, -math.inf, -0.0]
DIFFERENTIABLE = [torch.float32] * 8 + [torch.float64, torch.bfloat16]
MOST_ELEMENTS = 200_000
FAMILY_WEIGHTS = {MOVES: 9, EXACT: 9, ROUNDED: 6, WRITES: 3, FALLIBLE: 1, AUTOGRAD: 2, NUMPY: 1}
# Eager compiles each control-flow operator with Dynamo, which is slow. So only these seeds have them. They take
# no second derivatives, which eager drops for a `cond` on a tensor.
FIRST_CONTROL_FLOW_SEED = 1_000_000
REJECTIONS = (
    AssertionError,
    AttributeError,
    RuntimeError,
    IndexError,
    TypeError,
    ValueError,
    ZeroDivisionError,
    OverflowError,
)


@dataclasses.dataclass(frozen=True)
class Backward:
    """A backward pass that the caller runs after the program."""

    # "grad" gives gradients, "backward" adds them to `.grad`, and "second" differentiates them again.
    kind: str
    # The results that it starts from are every `step`-th, from the `first`.
    first: int = 0
    step: int = 1
    retains_graph: bool = False


@dataclasses.dataclass
class Program:
    seed: int
    # Each input's dtype, and which of a binding's sizes it has (`None` for 1).
    inputs: list
    # The sizes of the calls, in order.
    bindings: list
    special: bool
    grad: bool
    # Whether the caller puts a hook on each result.
    hooks: bool = False
    backwards: list = dataclasses.field(default_factory=list)
    lines: list = dataclasses.field(default_factory=list)
    results: list = dataclasses.field(default_factory=list)

    def arguments(self, sizes):
        rng = random.Random(self.seed)
        generator = torch.Generator().manual_seed(self.seed)
        made = []
        for dtype, dims in self.inputs:
            shape = [1 if dim is None else sizes[dim] for dim in dims]
            order = rng.sample(range(len(dims)), len(dims)) if rng.random() < 0.3 else list(range(len(dims)))
            x = torch.empty_permuted(shape, order, dtype=dtype)
            if dims and rng.random() < 0.15:
                x = torch.empty([*shape[:-1], 2 * shape[-1] + 1], dtype=dtype)[..., 1::2].detach()
            data = torch.randint(-12, 13, shape, generator=generator)
            if dtype.is_floating_point:
                data = data / 4
                for value in SPECIAL * self.special:
                    data = data.masked_fill(torch.rand(shape, generator=generator) < 0.03, value)
            x.copy_(data > 0 if dtype == torch.bool else data)
            made.append(x.requires_grad_(self.grad))
        return made

    def source(self):
        head = f"def program({', '.join(f'v{index}' for index in range(len(self.inputs)))}, whole, real, shift, seen):"
        return "\n    ".join([head, *self.lines, f"return [{', '.join(self.results)}]"])

    def function(self):
        namespace = scope()
        exec(self.source(), namespace)
        return namespace["program"]

    def __str__(self):
        described = [(x.dtype, tuple(x.shape), x.stride()) for x in self.arguments(self.bindings[0])]
        afterwards = f"\nhooks on results {self.hooks}, then {self.backwards}" if self.grad else ""
        return f"seed {self.seed}, sizes {self.bindings}, inputs {described}\n{self.source()}{afterwards}"


def note(seen, label):
    """A hook, for a tensor or a node, that lists its calls with a copy of what each was given."""

    def hook(given):
        # How many results a node has is PyTorch's own affair, and differs between its kernels.
        tensors = [x for x in given if x is not None] if isinstance(given, tuple) else [given]
        seen.append((str(label), [x if x is None else x.detach().clone() for x in tensors]))

    return hook


class Doubled(torch.autograd.Function):
    """Its derivative is not that of its forward, so a backward that bypasses it shows."""

    @staticmethod
    def forward(context, x, other):
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def scope():
    functions = {"graph_break": firesteel.graph_break, "checkpoint": checkpoint, "note": note}
    functions |= {"scan": scan, "map_slices": map_slices, "associative_scan": associative_scan, "Doubled": Doubled}
    return {"torch": torch, "np": numpy, "F": torch.nn.functional, **functions}


def keywords(sizes, shift=0):
    """The other arguments of a program. Its Python numbers change along with its sizes."""
    return {"whole": sizes[0] % 5 - 2, "real": sizes[1] % 9 / 4 - 0.75, "shift": torch.tensor(shift), "seen": []}


def memory(x):
    return x.untyped_storage()._cdata


def draw_signature(rng, seed):
    """A program with inputs, but no lines yet."""
    dims = rng.choices(range(3), k=4)
    shapes = [[dim if rng.random() < 0.9 else None for dim in dims[rng.choice([0, 1, 1, 2, 2, 3, 4]) :]] for _ in "xyz"]
    first = rng.choices(SIZES, k=3)
    first = first if math.prod(max(first[dim], 1) for dim in dims) < MOST_ELEMENTS else [2, 3, 5]
    # Later sizes are at most a little larger, since only the first are seen to give results of a sensible size.
    later = [[rng.choice([size for size in SIZES if size <= old + 2]) for old in first] for _ in range(3)]
    bindings = [first, *rng.choice([[], later])]
    grad = rng.random() < 0.35
    inputs = [(rng.choice(DIFFERENTIABLE if grad else DTYPES), shape) for shape in shapes]
    return Program(seed, inputs, bindings, special=not grad and rng.random() < 0.3, grad=grad)


def draw_backwards(rng, kinds):
    backwards = []
    for later in reversed(range(rng.choice([1, 1, 2, 3]))):
        kind = rng.choice(kinds)
        step = rng.choice([1, 1, 2])
        backwards.append(Backward(kind, rng.randrange(step), step, retains_graph=later > 0 and rng.random() < 0.8))
    return backwards


def draw_expression(rng, family, values):
    """An expression of some of the values, and the names of those. There is none where eager's result is undefined."""
    template, operands = rng.choice(templates(family))
    fields = dict(zip("xyz", rng.choices([*values, *list(values)[-2:]], k=3), strict=True))
    names = list(dict.fromkeys(fields[field] for field in operands))
    x = values[fields["x"]]
    # Eager leaves a write undefined if it overlaps itself or its source.
    if family is WRITES and 0 in x.stride():
        return None, names
    if family is WRITES and memory(values[fields["y"]]) == memory(x):
        fields["y"] += ".clone()"
    rank = max(x.dim(), 1)
    choices = CHOICES | {"d": range(-rank, rank), "e": range(rank), "line": [len(values)]}
    fields |= {field: rng.choice(options) for field, options in choices.items() if f"{{{field}}}" in template}
    return template.format(**fields), names


def in_checkpoint(rng, expression, names):
    """The operands that are not passed to the checkpoint's function are captured by it."""
    passed = ", ".join(names[: rng.choice([1, 3])])
    body = rng.choice(["{}", "({}).tanh()", "F.dropout({}, 0.5)"]).format(expression)
    return f"checkpoint(lambda {passed}: {body}, {passed}, use_reentrant={rng.random() < 0.4})"


def wrapped(rng, family, expression, names):
    template, _ = rng.choice(templates(family))
    return template.format(x=names[0], body=expression, n=rng.choice(CHOICES["n"]), k=rng.choice(CHOICES["k"]))


def generate(seed):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    program = draw_signature(rng, seed)
    values = {f"v{index}": x for index, x in enumerate(program.arguments(program.bindings[0]))}
    namespace = scope() | keywords(program.bindings[0]) | values
    weights = FAMILY_WEIGHTS if program.grad else FAMILY_WEIGHTS | {AUTOGRAD: 0}
    has_control_flow = seed >= FIRST_CONTROL_FLOW_SEED
    if has_control_flow:
        torch._dynamo.reset()
    length = rng.randint(2, 5 if has_control_flow else 14)
    for _ in range(10 * length):
        [family] = rng.choices(list(weights), list(weights.values()))
        expression, names = draw_expression(rng, family, values)
        if expression is None:
            continue
        if program.grad and family in (MOVES, EXACT, ROUNDED) and rng.random() < 0.06:
            expression = in_checkpoint(rng, expression, names)
        elif family in (MOVES, EXACT, ROUNDED) and rng.random() < (0.2 if has_control_flow else 0.04):
            expression = wrapped(rng, CONTROL_FLOW if has_control_flow else TRANSFORMS, expression, names)
        try:
            result = eval(expression, namespace)
        except REJECTIONS:
            continue
        if result.numel() > MOST_ELEMENTS and family is not WRITES:
            continue
        name = f"v{len(values)}"
        values[name] = namespace[name] = result
        program.lines.append(f"{name} = {expression}")
        if len(program.lines) == length:
            break
    program.results = [name for name in list(values)[3:-1] if rng.random() < 0.4] + [list(values)[-1]]
    if program.grad:
        program.hooks = rng.random() < 0.2
        program.backwards = draw_backwards(rng, ["grad", "backward"] * 2 + ["second"] * (not has_control_flow))
    return program


def simpler(program):
    """Programs with one part less."""
    for field in ("bindings", "backwards", "results", "lines"):
        items = getattr(program, field)
        if len(items) > 1 or field == "backwards":
            for index in reversed(range(len(items))):
                yield dataclasses.replace(program, **{field: items[:index] + items[index + 1 :]})
    if program.hooks:
        yield dataclasses.replace(program, hooks=False)
