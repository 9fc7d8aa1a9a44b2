"""Exports a model, from the user's arguments to the checked result."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from firesteel import _core, _wrapper
from firesteel._export import programs, signature, tensors, trees
from firesteel._export.checking import Checker
from firesteel._export.coverage import Coverage, Fixed, tie_equal_sizes
from firesteel._export.subject import Subject
from firesteel._export.variants import Weights, shared_state


def export_model(
    model: "Callable[..., Any] | torch.export.ExportedProgram",
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> _core.ExportedModel:
    if obstacle := _core.obstacle():
        raise RuntimeError(f"Firesteel cannot export anything, since {obstacle}")
    with torch.no_grad():
        subject = make_subject(model, args, kwargs, dynamic_shapes)
        subject.prepare(subject.example_point)
        tie_equal_sizes(subject)
        coverage = cover(subject)
        exported = assemble(subject, coverage)
        Checker(subject, exported, coverage).check()
    return exported


def make_subject(model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, wanted: Any) -> Subject:
    program = model if isinstance(model, torch.export.ExportedProgram) else None
    if program is not None:
        if args is None and kwargs is None:
            if program.example_inputs is None:
                raise TypeError("this ExportedProgram has no example inputs, so firesteel.export needs `args`")
            args, kwargs = program.example_inputs
        model = programs.as_module(program, args or (), kwargs or {})
    elif not callable(model):
        raise TypeError(
            f"firesteel.export needs a module, a function or an ExportedProgram, not {type(model).__name__}"
        )
    elif isinstance(model, torch.nn.Module):
        model = _wrapper.original(model)
    if not signature.is_sequence(args) and (args is not None or kwargs is None):
        raise TypeError(f"args must be a tuple of example arguments, such as `(x,)`, not {type(args).__name__}")
    args, kwargs = tuple(args or ()), dict(kwargs or {})

    positional, keywords = signature.bind(model, args, kwargs)
    inputs = signature.of_example(positional, keywords)
    freeing = signature.Freeing(inputs)
    arguments = positional | keywords
    as_given = [*list(positional)[: len(args)], *kwargs]
    if hasattr(wanted, "dynamic_shapes"):
        wanted = wanted.dynamic_shapes(model, args, kwargs)
    if wanted is not None:
        for name, own in zip(arguments, by_argument(list(arguments), wanted)):
            freeing.by_specification(arguments[name], name, own)
    elif program is not None:
        position = {name: index for index, name in enumerate(as_given)}
        owners = [name for name, value in arguments.items() for _ in trees.leaves(value)]
        ordered = sorted(zip(owners, inputs.inputs), key=lambda pair: position[pair[0]])
        programs.free_sizes(freeing, program, [it for _, it in ordered])
    return Subject(model, list(positional.values()), keywords, inputs)


def by_argument(names: list[str], wanted: Any) -> list[Any]:
    """As in `torch.export`, `dynamic_shapes` may have one entry for all of `*args` or `**kwargs`."""
    if isinstance(wanted, Mapping):
        spread: dict[str, Any] = {}
        for key, own in wanted.items():
            if key not in names and f"{key}_0" in names and signature.is_sequence(own):
                spread |= {f"{key}_{index}": it for index, it in enumerate(own)}
            elif key not in names and isinstance(own, Mapping) and own and set(own) <= set(names):
                spread |= own
            else:
                spread[key] = own
        wanted = spread
    return signature.matching(names, wanted, "the arguments")


def cover(subject: Subject) -> Coverage:
    while True:
        coverage = Coverage(subject, Weights(subject.model))
        try:
            coverage.find_variants()
        except Fixed as fixed:
            subject.signature.replace(fixed.dim, None)
        else:
            return coverage


def assemble(subject: Subject, coverage: Coverage) -> _core.ExportedModel:
    variants, weights = coverage.variants, coverage.weights
    for name, line in {name: line for variant in variants for name, line in variant.state.items()}.items():
        if weights.overlaps_another(name):
            raise shared_state(subject, name, line)
    stored = subject.signature.stored() | {"outputs": variants[0].outputs, "result": variants[0].result}
    manifest = {"signature": stored, "variants": [variant.stored for variant in variants]}
    used = {source.get("weight") for variant in variants for source in variant.stored["sources"]}
    named = [(name, tensor) for name, tensor in weights.by_name.items() if name in used]
    return _core.assemble_model(json.dumps(manifest), named, tensors)
