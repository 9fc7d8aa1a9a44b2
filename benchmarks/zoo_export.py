"""Exports each model of the zoo with a free batch size, and runs it in a process that has no PyTorch.

    python benchmarks/zoo_export.py [NAME ...]

Prints why each model that is one graph cannot be exported. Fails on any mismatch, and if too few of them can be.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import firesteel
import torch
import zoo
from firesteel._export import trees
from zoo_models import MODELS

EXPORTED_SHARE = 0.9
EXAMPLE_BATCH, BATCHES = 2, (1, 2, 5)

WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None
import firesteel_runtime, numpy

def arrays(value):
    if isinstance(value, numpy.ndarray):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [array for part in parts for array in arrays(part)]

model = firesteel_runtime.load(sys.argv[1])
for args, kwargs, results in pickle.load(open(sys.argv[2], "rb")):
    for got, want in zip(arrays(model(*args, **kwargs)), results, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), (got.shape, got.dtype)
        error = numpy.linalg.norm(got.astype(float) - want) if not numpy.array_equal(got, want) else 0
        assert error <= (float(sys.argv[3]) * numpy.linalg.norm(want) if want.dtype.kind == "f" else 0), error
"""


def inputs(entry, model, batch):
    args, kwargs = entry.inputs(batch, 0, False)
    # A cache that grows is an object of the library's, which a file cannot hold.
    return args, kwargs | ({"use_cache": False} if hasattr(model, "generate") else {})


def free_batch(entry, model):
    """`dynamic_shapes` that frees each size which is a multiple of the batch size."""
    batch = torch.export.Dim("batch")

    def free(one, two):
        if not isinstance(one, torch.Tensor):
            return [free(a, b) for (_, a), (_, b) in zip(trees.children(one), trees.children(two))] or None
        sizes = zip(one.shape, two.shape)
        return [None if a == b else (b - a) * batch + (2 * a - b) if (a, b) != (1, 2) else batch for a, b in sizes]

    (args, kwargs), (more_args, more_kwargs) = inputs(entry, model, 1), inputs(entry, model, 2)
    if len(trees.leaves(args)) != len(trees.leaves(more_args)):
        raise TypeError("its batch is a list of tensors, and a list has a fixed length")
    shapes = torch.export.ShapesCollection()
    example = inputs(entry, model, EXAMPLE_BATCH)
    for tensor, one, two in zip(*map(trees.leaves, (example, (args, kwargs), (more_args, more_kwargs)))):
        shapes[tensor] = free(one, two)
    return example, shapes


def examine(name, folder):
    """Gives why the model cannot be exported, or None. Raises if it can, but differs from eager."""
    entry = MODELS[name]
    model = zoo.build(entry).eval()
    # Under compilation, the library's default for float32 experts is a custom operator, which only Python can run.
    if entry.family == "experts":
        model.set_experts_implementation("batched_mm")
    try:
        example, shapes = free_batch(entry, model)
        firesteel.export(model, *example, dynamic_shapes=shapes).save(folder / name)
    except (firesteel.GraphBreakError, TypeError) as error:
        return str(error)
    calls = []
    for batch in BATCHES:
        args, kwargs = inputs(entry, model, batch)
        with torch.no_grad():
            results = [tensor.numpy() for tensor in trees.leaves(model(*args, **kwargs))]
        arrays = (tensor.numpy() for tensor in trees.leaves((args, kwargs)))
        calls.append((*trees.replace_leaves((args, kwargs), arrays), results))
    (folder / "calls").write_bytes(pickle.dumps(calls))
    arguments = [folder / name, folder / "calls", str(zoo.TOLERANCE)]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True)
    return None


def main():
    os.environ["FIRESTEEL_VERIFY_IR"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore", FutureWarning)
    exported, refused = 0, 0
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            reason = examine(name, Path(folder))
        if reason and zoo.examine(name, scenarios=["inference"]).is_one_graph:
            refused += 1
            print(f"{name}: {reason}", flush=True)
        exported += reason is None
    print(f"Of {exported + refused} models that are one graph, {exported} are exported and match eager.")
    return exported < EXPORTED_SHARE * (exported + refused)


if __name__ == "__main__":
    sys.exit(main())
