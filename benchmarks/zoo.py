"""Runs unmodified architectures from five libraries, and some graph networks, and compares them with eager.

    python benchmarks/zoo.py [-k NAME ...] [--backend native]

Prints a Markdown table. Fails on any mismatch or fallback, on a graph break that `torch.compile(fullgraph=True)` does
not have, and if too few of the models are one graph in inference.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
import os
import sys

import firesteel
import numpy
import torch
from zoo_models import MODELS, tokens

ONE_GRAPH_SHARE = 0.9
TOLERANCE = 1e-3
KINK_TOLERANCE, KINK_ATTEMPTS = 0.1, 5
# Each is a batch size, and a step by which the other sizes grow. A size that is recorded comes twice, so that it also
# runs compiled. The last is new to the compiled code.
SIZES = [(2, 0), (2, 0), (3, 1), (3, 1), (5, 2)]
DECODING_STEPS = 6


def tensors(value, path=""):
    """Every tensor in a result, with the path to it. Objects such as key-value caches are looked into."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors(item, f"{path}[{key}]")
    elif hasattr(value, "__dict__") and not callable(value):
        yield from tensors(vars(value), path)


@torch.no_grad()
def difference(got, want, gradient_tolerance):
    """Says how two results differ. A float tensor may be off by a share of its norm, and any other must be equal."""
    got, want = dict(tensors(got)), dict(tensors(want))
    if got.keys() != want.keys():
        return f"only one result has {min(got.keys() ^ want.keys())}"
    # A gradient that is zero but for rounding, like that of a bias before a normalisation, has no scale of its own.
    floor = 1e-3 * max((w.norm().item() for path, w in want.items() if "gradients" in path), default=0)
    for path, w in want.items():
        g = got[path]
        if (g.shape, g.dtype) != (w.shape, w.dtype):
            return f"{path} is {g.dtype}{list(g.shape)}, not {w.dtype}{list(w.shape)}"
        error, scale = (g.double() - w.double()).norm().item(), w.double().norm().item()
        slack = gradient_tolerance * max(scale, floor) if "gradients" in path else TOLERANCE * scale
        if not (w.is_floating_point() and error <= slack or torch.equal(g, w)):
            return f"{path} is off by {error:.2g} in {scale:.2g}"
    return None


def seed(value):
    torch.manual_seed(value)
    numpy.random.seed(value)


def inference(model, call, inputs):
    def step(size):
        args, kwargs = inputs(*size, False)
        with torch.no_grad():
            return call(*args, **kwargs)

    model.eval()
    return [functools.partial(step, size) for size in SIZES]


def decoding(model, call, inputs):
    """A prompt, and then one token at a time through the model's cache."""
    name, kwargs = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids", {}

    def step():
        if not kwargs:
            kwargs.update(inputs(2, 0, False)[1], attention_mask=None)
        with torch.no_grad():
            result = call(**kwargs, use_cache=True)
        kwargs.pop("pixel_values", None)
        kwargs.update({name: tokens(2, 1)}, cache=result.cache)
        return result

    model.eval()
    return [step] * (1 + DECODING_STEPS)


def objective(result):
    """The model's own loss, or else a random projection of all its outputs."""
    if getattr(result, "loss", None) is not None:
        return result.loss
    return sum((output * torch.randn(output.shape)).sum() for _, output in tensors(result) if output.requires_grad)


def training(model, call, inputs):
    def step(size):
        args, kwargs = inputs(*size, True)
        model.zero_grad()
        result = call(*args, **kwargs)
        objective(result).backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        return {"outputs": result, "buffers": dict(model.named_buffers()), "gradients": gradients}

    model.train()
    return [functools.partial(step, size) for size in SIZES]


def build(entry):
    """The model, with noise on its parameters, so that none is the 0 or 1 that would hide a mistake."""
    seed(0)
    model = entry.build()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    if entry.quantise:
        entry.quantise(model)
    return model


def compare(ours, eager, seeds):
    """Makes one call both ways, and says how the results differ.

    Rounding can put a value on the other side of a ReLU's kink or a maximum's tie, which changes gradients by more
    than it changes outputs. A small difference in gradients alone counts only if new inputs keep showing one.
    """
    for number in itertools.islice(seeds, KINK_ATTEMPTS):
        seed(number)
        want = eager()
        seed(number)
        try:
            got = ours()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        if not (problem := difference(got, want, TOLERANCE)) or difference(got, want, KINK_TOLERANCE):
            break
    return problem


def run(scenario, model, entry, backend):
    """Gives the first difference from eager, if there is one, and the counters."""
    firesteel.reset()
    eager, ours = copy.deepcopy(model), copy.deepcopy(model)
    steps = scenario(ours, firesteel.compile(ours, backend=backend), entry.inputs), scenario(eager, eager, entry.inputs)
    seeds, work = itertools.count(1), {0}
    for call, pair in enumerate(zip(*steps), 1):
        if problem := compare(*pair, seeds):
            problem = f"in call {call}, {problem}"
            break
        work.add(firesteel.counters()["ir_nodes"])
    counters = dict(firesteel.counters(), compiles=len(work) - 1)
    if counters["fallbacks"]:
        problem = problem or "the compiler fell back to eager"
    elif not counters["compiled_runs"]:
        problem = problem or "no compiled code ran"
    return problem and f"{scenario.__name__}: {problem}", counters


@dataclasses.dataclass
class Report:
    name: str
    problems: list
    # By the name of the scenario.
    counters: dict

    def breaks(self, *scenarios):
        return sum(self.counters[name]["graph_breaks"] for name in scenarios if name in self.counters)

    @property
    def is_one_graph(self):
        return not self.breaks("inference", "decoding")

    def row(self):
        def each(counter):
            return " / ".join(str(self.counters[name][counter]) if name in self.counters else "-" for name in SCENARIOS)

        entry = MODELS[self.name]
        verdicts = ["NO" if self.problems else "yes", "yes" if self.is_one_graph else "no"]
        return [self.name, entry.library, entry.family, *verdicts, *map(each, COLUMNS.values())]


SCENARIOS = {scenario.__name__: scenario for scenario in (inference, decoding, training)}
COLUMNS = {
    "breaks": "graph_breaks",
    "captures": "captures",
    "compiles": "compiles",
    "eager calls": "opaque_calls",
    "ATen steps": "aten_steps",
}


def examine(name, backend="native", scenarios=tuple(SCENARIOS)):
    entry, report = MODELS[name], Report(name, [], {})
    model = build(entry)
    for scenario in scenarios:
        if {"decoding": hasattr(model, "generate"), "training": not entry.quantise}.get(scenario, True):
            problem, report.counters[scenario] = run(SCENARIOS[scenario], model, entry, backend)
            report.problems += [problem] if problem else []
    return report


def is_one_graph_for_dynamo(name, scenario):
    entry = MODELS[name]
    model = build(entry)
    torch.compiler.reset()
    try:
        for step in SCENARIOS[scenario](model, torch.compile(model, backend="eager", fullgraph=True), entry.inputs):
            step()
    except Exception:
        return False
    return True


def print_row(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="parts of a name, library or family")
    parser.add_argument("--backend", default="native", choices=firesteel.list_backends())
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    options = parser.parse_args()
    os.environ["FIRESTEEL_VERIFY_IR"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    names = [name for name, it in MODELS.items() if any(k in f"{name} {it.library} {it.family}" for k in options.k)]
    if not names:
        parser.error("no model matches")

    print("Counts are for", " / ".join(SCENARIOS), end=".\n\n")
    header = ["model", "library", "family", "matches", "one graph", *COLUMNS]
    print_row(header)
    print_row(["---"] * len(header))
    reports = []
    for name in names:
        reports.append(examine(name, options.backend, options.scenarios))
        for scenario in filter(reports[-1].breaks, options.scenarios):
            if is_one_graph_for_dynamo(name, scenario):
                reports[-1].problems.append(f"{scenario}: it has a graph break, and `torch.compile` has none")
        print_row(reports[-1].row())
        for problem in reports[-1].problems:
            print(f"{name}: {problem}", file=sys.stderr)

    right, whole = sum(not it.problems for it in reports), sum(it.is_one_graph for it in reports)
    trained = sum(not it.breaks(*SCENARIOS) for it in reports)
    print(f"\nOf {len(reports)} models, {right} match eager. {whole} are one graph, and {trained} also in training.")
    return right < len(reports) or whole < ONE_GRAPH_SHARE * len(reports)


if __name__ == "__main__":
    sys.exit(main())
