"""Seeded random tensor programs, run eagerly and compiled, and shrunk where the two differ.

    python tests/tensor_programs.py [--programs 1000] [--first 0] [--backend native] [--threads 1]

Inputs are small multiples of 1/4 and special values, so most arithmetic is exact. A value that has been
through a rounding operator only reaches operators that do not magnify a difference in its last place.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import random
import re
import sys
import warnings

import firesteel
import torch

# In a template, `x`, `y` and `z` are tensors, `d` and `e` dimensions of `x`, `i` a small integer, `n` a small
# count, `c` a number, `t` a dtype and `k` a truth value.
MOVES = """
{x}.transpose({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.select({d}, {i}); {x}.flatten(); {x}.mT
{x}[{i}:]; {x}[..., :{i}]; {x}[..., ::{n}]; {x}[:, {i}::{n}]; {x}[None, ..., {i}]; {x}.reshape({n}, -1)
{x}.reshape(-1, {x}.shape[{d}]); {x}.diagonal({i}, {d}, {e}); {x}.unfold({d}, {n}, {n}); {x}.chunk({n}, {d})[-1]
{x}.expand({n}, *{x}.shape); {x}.expand_as({y}); {x}.contiguous(); {x}.clone(); {x}.flip({d}); {x}.movedim({d}, {e})
{x}.roll({i}, {d}); {x}.repeat_interleave({n}, {d}); {x}.tile({n}, 1); {x}.tril({i}); {x}.triu({i}); -{x}; {x}.abs()
torch.cat([{x}, {y}], {d}); torch.cat([{x}, {x} * 2, {x}], {d}); torch.stack([{x}, {y}], {d}); {x}.relu()
F.pad({x}, ({i}, {n}), value=1); F.pad({x}, ({n}, 0, 1, {i})); F.pad({x}, (1, {n}), mode="reflect")
{x}.index_select({d}, torch.arange({n} + 2) * 3 % {x}.shape[{d}]); {x}[torch.arange({i}, 2)]; {x}.amax({d}, {k})
{x}.amin(({d}, {e})); torch.zeros_like({x}); {x}.new_full(({n}, {x}.shape[{d}]), {i}); {x} * {c}; {x} + {c}
graph_break() or {x}; graph_break() or {x}[...]; {x}.detach(); {x}.unbind({d})[{i}]; {x}.split({n}, {d})[0]
{x}.view(-1); {x}.narrow({d}, {n} - 1, 1); {x}.unflatten({d}, ({n}, -1)); torch.diag_embed({x}[..., :3], {i})
{x}.contiguous(memory_format=torch.channels_last); torch.cat([{x}[..., {n}:], -{x}[..., :{n}]], -1); {x}[..., {i}]
"""
EXACT = """
{x} + {y}; {x} - {y}; {x} * {y}; {c} - {x}; torch.add({x}, {y}, alpha={i}); {x} ** 2; {x}.clamp({i}, 3)
torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x} < {y}; {x} == {y}; {x} >= {c}; {x} != {x}; {x}.isinf()
{x} & {y}; {x} | {y}; {x} ^ {y}; ~{x}; {x} << {n}; {x} >> {n}; {x}.logical_and({y}); {x}.floor(); {x}.round()
{x}.sign(); {x} // {y}; {x} % {y}; {x} // {n}; {x} % {c}; {x}.fmod({n}); torch.where({x} > 0, {y}, {z})
{x}.masked_fill({y} < 1, {i}); {x}.bool(); {x}.float(); {x}.double(); {x}.nan_to_num(0, 9, -9).clamp(0, 99).to({t})
{x}.sum({d}, {k}); {x}.sum(); {x}.sum(({d}, {e})); {x}.any({d}); {x}.all(); {x}.argmax({d}, {k}); {x}.argmin()
{x}.max({d})[{k}]; {x}.cumsum({d}); {x} @ {x}.mT; {x} @ {y}; {x} + {x}.shape[{d}]; {x} * torch.arange({x}.shape[-1])
{x}.gather({d}, ({x} > 0).long()); {x}[({y} > 0).long()]; {x}[..., ({y} > 0).long() - 1]; {x}[{x} > 0]
{x}.scatter_add({d}, ({x} > 0).long(), {x}); {x}.index_add({d}, torch.arange({x}.shape[{d}]) // 2, {x})
F.max_pool2d({x}, {n}, 2, {n} // 2); F.max_pool1d({x}, 2, 1, return_indices=True)[{k}]; {x} - {x}.amax({d}, True)
F.interpolate({x}, scale_factor={n}); {x}.sort({d}, stable=True)[{k}]; {x} * {x}.sum({d}, True); {x}.prod({d}) == 0
F.linear({x}, {y}.flatten(0, -2), {y}.flatten(0, -2)[:, 0]); F.embedding(({y} > 0).long(), {x}.flatten(0, -2))
F.conv2d({x}, {x}[:, :, :{n}, :{n}].nan_to_num(0, 1, 1), None, {k} + 1, {n} // 2); {x}.mT @ {x} + {c}
{x}.addcmul({y}, {z}, value={i}); {x}.cummax({d})[{k}]; {x}.nansum({d}); {x}.count_nonzero({d}); {x}.clamp({y}, {z})
torch.gcd({x}, {y}); {x}.index_fill({d}, torch.tensor([{i}]), {n}); {x}.rot90({i}, ({d}, {e})); F.unfold({x}, {n})
torch.view_as_real(torch.complex({x}, {y}).flip({d})); (torch.view_as_complex(torch.stack([{x}, {y}], -1)) * 2).imag
{x} * {y}.flatten()[0].item(); {x} + ({y} > 0).sum().item(); {x} if ({y} > 0).any() else -{x}; {x}.lerp({y}, 0.25)
"""
# Bilinear interpolation is given floats, since eager's kernel for `uint8` misreads some strides.
ROUNDED = """
{x} / {n}; {x} / ({y}.abs() + 1); {x}.sigmoid(); {x}.tanh(); {x}.clamp(-9, 9).exp(); {x}.abs().sqrt(); {x}.sin()
{x}.log1p(); {x}.mean({d}, {k}); {x}.var({d}); {x}.softmax({d}); {x}.log_softmax({d}); {x}.logsumexp({d})
{x}.norm(dim={d}); F.gelu({x}.clamp(max=99)); F.silu({x}); F.layer_norm({x}, {x}.shape[-1:], eps=0.1)
F.avg_pool2d({x}, {n}, 1, {n} // 2); F.batch_norm({x}, None, None, training=True, eps=0.1); F.dropout({x}, 0.5)
F.scaled_dot_product_attention(*[{x}.nan_to_num(0, 1, 1)] * 2, {x}.nan_to_num(0, 1, 1).flip(-2), is_causal={k})
F.group_norm({x}, {n}, eps=0.1); torch.special.i0e({x}); torch.fft.rfft({x}.nan_to_num(0, 1, 1) / 64, dim={d}).real
F.rms_norm({x}, {x}.shape[-1:], eps=0.1); F.softplus({x}); {x}.erf()
F.cross_entropy({x}, ({x}[:, 0] > 0).long()); F.mse_loss({x}, {y}.expand_as({x})); {x} + torch.rand({x}.shape)
F.interpolate({x}.nan_to_num(0, 1, 1) * 1.0, ({n} + 2, 4), mode="bilinear"); F.adaptive_avg_pool2d({x}, {n})
"""
WRITES = """
{x}.add_({y}); {x}.mul_({c}); {x}.sub_({y}, alpha=2); {x}.copy_({y}); {x}.zero_(); {x}.fill_({n}); {x}.neg_()
{x}.clamp_(min={i}); {x}.masked_fill_({y} > 0, {n}); {x}[{i}].mul_(2); {x}[..., {i}:].add_(1); {x}.mT[{i}].copy_({y})
{x}.__setitem__({x} > 0, {n}) or {x}; {x}.index_put_((torch.tensor([0, {i}, 0]),), {x}[0] * 1, True)
{x}.relu_(); {x}[..., ::2].copy_({x}[..., ::2].flip(-1)); {x}.detach().add_(1); {x}[:{n}].sub_({x}[-{n}:] * 2)
{x}.diagonal().zero_(); torch.mul({y}, 2, out={x}) if {x}.shape == {y}.shape else {x}
"""
DTYPES = [torch.float32] * 8 + [torch.float64, torch.bfloat16, torch.float16, torch.bool]
DTYPES += [torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
CHOICES = {
    "i": [*range(-2, 3), "whole"],
    "n": [1, 2, 3],
    "c": [0, 1, 2, -1, 0.5, -1.5, "whole", "real"],
    "t": DTYPES,
    "k": [False, True],
}
SIZES = [0, 1, 1, *[2, 3, 4, 5] * 4, 7, 8, 9, 16, 17, 33, 70, 131, 1031]
SPECIAL = [math.nan, math.inf, -math.inf, -0.0]
# The gradients of these jump where two values tie.
KINKED = "abs|relu|amax|amin"
MOST_ELEMENTS = 200_000
TOLERANCE = {torch.bfloat16: 4e-2, torch.float16: 5e-3}

# The seeds whose results were judged by eager's in `float64`.
eager_rounds_more = set()


@functools.cache
def templates(text):
    """Each template of a family, with the tensors that it names."""
    found = [template.strip() for line in text.strip().splitlines() for template in line.split(";")]
    return [(template, re.findall("{([xyz])}", template)) for template in found]


@dataclasses.dataclass
class Program:
    seed: int
    # Each input's dtype, and which of a binding's sizes it has (`None` for 1).
    inputs: list
    # The sizes of the calls, in order.
    bindings: list
    special: bool
    grad: bool
    lines: list = dataclasses.field(default_factory=list)
    results: list = dataclasses.field(default_factory=list)

    def arguments(self, sizes):
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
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
            made.append(x.requires_grad_(self.grad and dtype in (torch.float32, torch.float64)))
        return made

    def source(self):
        head = f"def program({', '.join(f'v{index}' for index in range(len(self.inputs)))}, whole, real):"
        return "\n    ".join([head, *self.lines, f"return [{', '.join(self.results)}]"])

    def __str__(self):
        described = [(x.dtype, tuple(x.shape), x.stride()) for x in self.arguments(self.bindings[0])]
        return f"seed {self.seed}, sizes {self.bindings}, grad {self.grad}, inputs {described}\n{self.source()}"


def scope():
    return {"torch": torch, "F": torch.nn.functional, "graph_break": firesteel.graph_break}


def numbers(sizes):
    """The Python numbers that a program takes, which change along with its sizes."""
    return {"whole": sizes[0] % 5 - 2, "real": sizes[1] % 9 / 4 - 0.75}


def memory(x):
    return x.untyped_storage()._cdata


def generate(seed):
    rng = random.Random(seed)
    dims = rng.choices(range(3), k=4)
    shapes = [[dim if rng.random() < 0.9 else None for dim in dims[rng.choice([0, 1, 1, 2, 2, 3, 4]) :]] for _ in "xyz"]
    first = rng.choices(SIZES, k=3)
    first = first if math.prod(max(first[dim], 1) for dim in dims) < MOST_ELEMENTS else [2, 3, 5]
    # Later sizes are at most a little larger, since only the first are seen to give results of a sensible size.
    later = [[rng.choice([size for size in SIZES if size <= old + 2]) for old in first] for _ in range(3)]
    bindings = [first, *rng.choice([[], later])]
    grad = rng.random() < 0.25
    dtypes = [torch.float32 if grad else rng.choice(DTYPES) for _ in shapes]
    program = Program(seed, list(zip(dtypes, shapes, strict=True)), bindings, not grad and rng.random() < 0.3, grad)
    values = {f"v{index}": x for index, x in enumerate(program.arguments(bindings[0]))}
    rounded, length, namespace = set(), rng.randint(2, 14), scope() | numbers(bindings[0])
    for _ in range(10 * length):
        family = rng.choice([MOVES, MOVES, MOVES, EXACT, EXACT, EXACT, ROUNDED, WRITES])
        template, operands = rng.choice(templates(family))
        fields = dict(zip("xyz", rng.choices([*values, *list(values)[-2:]], k=3), strict=True))
        used = [values[fields[field]] for field in operands]
        x, is_rounded = values[fields["x"]], bool(rounded) and any(memory(value) in rounded for value in used)
        magnifies = family is not MOVES or grad and re.search(KINKED, template)
        if is_rounded and magnifies or family is WRITES and 0 in x.stride():
            continue
        if family is WRITES and memory(values[fields["y"]]) == memory(x):
            fields["y"] += ".clone()"  # Eager leaves a write that overlaps its source undefined.
        rank = max(x.dim(), 1)
        choices = CHOICES | {"d": range(-rank, rank), "e": range(rank)}
        fields |= {field: rng.choice(options) for field, options in choices.items() if f"{{{field}}}" in template}
        expression, name = template.format(**fields), f"v{len(values)}"
        try:
            result = eval(expression, namespace, values)
        except (AssertionError, RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            continue
        if result.numel() > MOST_ELEMENTS and family is not WRITES:
            continue
        # Half types round sums too, in an order that is not fixed.
        if family is ROUNDED or is_rounded or result.dtype in TOLERANCE and re.search("sum|@|F\\.|lerp", expression):
            rounded.add(memory(result))
        values[name] = result
        program.lines.append(f"{name} = {expression}")
        if len(program.lines) == length:
            break
    program.results = [name for name in list(values)[3:-1] if rng.random() < 0.4] + [list(values)[-1]]
    return program


def duplicate(x):
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.dtype == torch.float32 else x


def is_eagers_rounding(got, want, precise, tolerance):
    """Whether a result that is off eager's in `float32` is the one that eager gives in `float64`."""
    is_comparable = got.dtype == want.dtype == torch.float32 and got.shape == want.shape == precise.shape
    return is_comparable and got.double().allclose(precise.double(), tolerance, tolerance, equal_nan=True)


def observe(function, originals, sizes, calls=1):
    """All that a caller can see of the last of some calls: tensors, and facts that must be equal."""
    for _ in range(calls - 1):
        with contextlib.suppress(Exception):
            function(*map(duplicate, originals), **numbers(sizes))
    arguments = [duplicate(x) for x in originals]
    torch.default_generator.manual_seed(0)
    try:
        results = function(*arguments, **numbers(sizes))
        roots, leaves = ([x for x in tensors if x.requires_grad] for tensors in (results, arguments))
        seeds = [(torch.arange(x.numel()) % 3).view(x.shape).to(x.dtype) for x in roots]
        grads = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()
    except Exception as error:
        return [], type(error).__name__
    tensors = [*results, *arguments]
    strides = [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in results if x.numel()]
    memories = [memory(x) for x in tensors if x.numel()]
    aliases = [memories.index(place) for place in memories]
    return [*tensors, *grads], {"strides": strides, "aliases": aliases, "grad": [x.requires_grad for x in results]}


def difference(program, backend):
    """How the compiled program differs from eager, or `None`."""
    namespace = scope()
    exec(program.source(), namespace)
    firesteel.reset()
    function = namespace["program"]
    compiled = firesteel.compile(function, backend=backend)
    for sizes in program.bindings:
        arguments = program.arguments(sizes)
        expected, facts = observe(function, arguments, sizes)
        actual, actual_facts = observe(compiled, arguments, sizes, calls=3)
        if firesteel.counters()["fallbacks"]:
            return f"a fallback at sizes {sizes}"
        if actual_facts != facts:
            return f"{actual_facts} instead of {facts} at sizes {sizes}"
        dtypes = {x.dtype for x in expected} | {dtype for dtype in TOLERANCE if str(dtype) in program.source()}
        tolerance = max((TOLERANCE.get(dtype, 2e-4) for dtype in dtypes), default=0)
        for position, (got, want) in enumerate(zip(actual, expected, strict=True)):
            if got.dtype == want.dtype and got.equal(want):
                continue
            try:
                torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError as error:
                precise, _ = observe(function, list(map(widened, arguments)), sizes)
                if precise and is_eagers_rounding(got, want, precise[position], tolerance):
                    eager_rounds_more.add(program.seed)
                    continue
                return f"tensor {position} at sizes {sizes}: {' '.join(str(error).split())}"
    return None


def simpler(program):
    for field in ("bindings", "results", "lines"):
        items = getattr(program, field)
        for index in reversed(range(len(items) if len(items) > 1 else 0)):
            yield dataclasses.replace(program, **{field: items[:index] + items[index + 1 :]})


def failure(seed, backend="native"):
    """A report on the smallest failing part of a seed's program, or `None` if it is right."""
    program = generate(seed)
    if not difference(program, backend):
        return None
    while smaller := next((other for other in simpler(program) if difference(other, backend)), None):
        program = smaller
    return f"{program}\n{difference(program, backend)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore", UserWarning)
    failures = 0
    for seed in range(args.first, args.first + args.programs):
        if report := failure(seed, args.backend):
            failures += 1
            print(report, end="\n\n", flush=True)
        if (seed + 1) % 5000 == 0:
            print(f"{failures} differ up to seed {seed}", file=sys.stderr, flush=True)
    if eager_rounds_more:
        print(f"Eager agrees only in float64 for seeds {sorted(eager_rounds_more)}")
    print(f"{failures} of {args.programs} programs differ from eager")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
