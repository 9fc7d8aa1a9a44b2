"""Damages exported models, gives them a right checksum, and loads and calls them under caps on memory and time.

    PYTHONPATH=tests python -m fuzz.model_fuzzer [FIRST_SEED] [COUNT]

A file may be refused or give any answer. It must not crash the process, panic, hang, or need too much memory.
"""

import os
import pickle
import random
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import firesteel
import torch
import torch.nn.functional as F
from support.models import export_sample, join_file, split_file

# Reads pickled seeds and files. Prints each seed, and a dot for each call that gives a result.
VICTIM = """
import pickle, resource, signal, sys
import firesteel_runtime, numpy

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
path, cases = sys.argv[1], pickle.load(sys.stdin.buffer)
for seed, contents, calls in cases:
    print(seed, flush=True)
    print(f"seed {seed}", file=sys.stderr, flush=True)
    open(path, "wb").write(contents)
    signal.setitimer(signal.ITIMER_PROF, 10)
    model = None
    for arrays in calls:
        try:
            model = model or firesteel_runtime.load(path, threads=2)
            str(model), model(*arrays)
            print(".")
        except (ValueError, TypeError, IndexError, MemoryError):
            pass
    del model
"""

NUMBERS = [0, 1, 2, 3, 5, 8, 64, 1000, -1, -2, 2**16, 2**24, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**63)]
WORDS = "s0 s1 n0 s0*s1 s0-9 div(s0,2) mod(s1,0) none true false [] nan 1e300 f32 f64 i64 i8 bf16 bool c64".split()
PRIMITIVES = (
    "view empty cast neg add select iota<0> full<7> cat<0> reduce<sum,0> reduce<argmax,1> overlay<f32[2]@3> "
    "gather<index~0> gather<index~0,dim~1> scatter<add,index~0> scatter<replace,dim~0,index~0>"
).split()


def images(x, weight):
    y = F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), weight, stride=2, padding=1).relu()
    y = F.conv_transpose2d(F.avg_pool2d(y, 2, 1), weight, stride=2)
    y = F.interpolate(F.group_norm(y, 2), scale_factor=2, mode="bilinear")
    y[:, 0, 1:3] = x.mean()
    z = F.conv2d(torch.cat([y, y.flip(2)], 1), weight[:, :1], groups=8, dilation=2).flatten(2)
    return torch.bmm(z, z.mT).softmax(-1).sort(1), z.gather(2, z.argmax(2, keepdim=True)).roll(1, 1).repeat(1, 2, 1)


def originals(folder):
    """For each model, its file and some calls."""
    weight, sizes = torch.randn(8, 4, 3, 3), ({0: torch.export.Dim("batch")},)
    models = {
        export_sample(): [torch.randint(11, sizes) for sizes in [(2, 3), (5, 17), (1, 1), (3, 2)]],
        firesteel.export(lambda x: images(x, weight), (torch.randn(2, 4, 6, 6),), dynamic_shapes=sizes): [
            torch.randn(batch, 4, 6, 6) for batch in (2, 7, 1)
        ],
    }
    for model, inputs in models.items():
        model.save(folder / "original")
        yield (folder / "original").read_bytes(), [(x.numpy(),) for x in inputs]


def damage_graph(text, choose):
    lines = text.splitlines()
    at = choose.randrange(len(lines))
    kind = choose.choice(["number"] * 4 + ["word", "word", "value", "operator", "operator", "everywhere", "line"])
    if kind == "line":
        lines[at] = choose.choice(["", choose.choice(lines)])
        return "\n".join(lines)
    pattern, choices = {
        "value": (r"\bv\d+", re.findall(r"\bv\d+", text)),
        "operator": (r"[\w:.]+(<[^>]*>)?(?=\()", re.findall(r"aten::[\w.]+", text) + PRIMITIVES),
        "word": (r"\b(?!v\d)\w+\b(?![:(])", WORDS),
    }.get(kind, (r"(?<![\w.])-?\d+\b", NUMBERS))
    if not (found := list(re.finditer(pattern, lines[at]))):
        return text
    old, new = choose.choice(found), str(choose.choice(choices)).replace("~", " ")
    # A size that changes everywhere leaves more of the graph consistent, and so gets further.
    if kind == "everywhere":
        return re.sub(rf"(?<![\w.]){old[0]}\b", new, text)
    lines[at] = lines[at][: old.start()] + new + lines[at][old.end() :]
    return "\n".join(lines)


def damage_json(value, choose):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    if keys:
        key = choose.choice(keys)
        if isinstance(value[key], (dict, list)) and choose.random() < 0.9:
            damage_json(value[key], choose)
        else:
            value[key] = choose.choice([*NUMBERS, None, "", [], value[choose.choice(keys)]])


def damaged(contents, seed):
    choose = random.Random(seed)
    header, weights = split_file(contents)
    manifest = header["__metadata__"]["model"]
    for _ in range(choose.choice([1, 1, 2, 4])):
        variant = manifest["variants"][choose.choice([0, 0, 0, -1])]
        variant["graph"] = damage_graph(variant["graph"], choose)
    if choose.random() < 0.2:
        parts = [
            manifest["signature"],
            variant["sources"],
            variant["symbols"],
            choose.choice(list(header.values())[1:]),
        ]
        damage_json(choose.choice(parts), choose)
    return join_file(header, weights)


def run(seeds):
    """Gives a line for each seed that fails, and the number of calls that ran to their end."""
    failures, finished = [], 0
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        models = list(originals(Path(folder)))
        cases = [(seed, damaged(models[seed % 2][0], seed), models[seed % 2][1]) for seed in seeds]
        while cases:
            command = [sys.executable, "-c", VICTIM, f"{folder}/damaged"]
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            done = subprocess.run(command, input=pickle.dumps(cases), capture_output=True, env=environment)
            for report in done.stderr.decode(errors="replace").split("seed ")[1:]:
                if len(report.split()) > 1:
                    failures.append("seed " + " ".join(report.split())[:300])
            finished += done.stdout.count(b".")
            last = int(done.stdout.replace(b".", b"").split()[-1])
            if done.returncode < 0:
                failures.append(f"seed {last} ends with {signal.Signals(-done.returncode).name}")
            cases = [case for case in cases if case[0] > last]
    return failures, finished


if __name__ == "__main__":
    first, count = (*map(int, sys.argv[1:]), *[0, 20000][len(sys.argv) - 1 :])
    failures, finished = run(range(first, first + count))
    print(*failures, f"{len(failures)} failures in {count} files, of which {finished} calls ran", sep="\n")
    sys.exit(bool(failures))
