"""Race Firesteel, eager PyTorch and torch.compile on a GPU, by the rules of race.py. It needs no network.

    python gpu.py [-k SUBSTRING] [--engines firesteel,torch] [--out FOLDER] [--seconds LIMIT] [--device standin]

Every step waits for the device, and for Firesteel's kernels, so `wait` includes all that is compiled in the background.
The workloads that matter most come first, and those that do not fit in the time limit are listed as not run. With
`--device standin` it is only a rehearsal: the tensors are tiny, Triton's interpreter runs Firesteel's kernels, and
torch.compile generates none.
"""

import argparse
import functools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import race
import torch
import torch.nn.functional as F
import workloads
from torch import nn

DEVICE = os.environ.get("RACE_DEVICE", "cuda")
IS_REHEARSAL = DEVICE == "standin"


def size(real, rehearsed):
    return rehearsed if IS_REHEARSAL else real


def randn(*sizes, dtype=torch.bfloat16, grad=False):
    return torch.randn(sizes).to(DEVICE, dtype).requires_grad_(grad)


def gpt2_step(compile):
    """Forward, backward and AdamW in one compiled function, in bfloat16."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = size({}, {"vocab_size": 48, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 1})
    config = GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, **sizes)
    model = GPT2LMHeadModel(config).to(DEVICE, torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    ids = torch.randint(config.vocab_size, (size(8, 2), config.n_positions)).to(DEVICE)

    @compile
    def step():
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def resnet18_train(compile):
    import timm

    sizes = size({}, {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 4), "num_classes": 10})
    model = timm.create_model("resnet18", **sizes).to(DEVICE).train()
    images = randn(size(64, 2), 3, size(224, 8), size(224, 8), dtype=torch.float32)
    forward, labels = compile(model), torch.randint(10, (len(images),)).to(DEVICE)
    step = workloads._training(lambda: F.cross_entropy(forward(images), labels), model.parameters(), 1e-5)
    # Convolutions use TF32, whose gradients differ by more than the race allows between any two engines.
    return lambda: step()[0]


def vit_tiny_infer(compile):
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=size(224, 32), depth=size(12, 1)).to(DEVICE).eval()
    return workloads._inference(compile(model), randn(2, 3, size(224, 32), size(224, 32), dtype=torch.float32))


def bias_gelu(compile):
    def f(x, bias, residual):
        return (F.gelu((x + bias).float(), approximate="tanh") * 0.9 + residual).to(x.dtype)

    rows, width = size(8192, 8), size(3072, 48)
    return workloads._inference(compile(f), randn(rows, width), randn(width), randn(rows, width))


def layer_norm_train(compile):
    rows, width = size(16384, 8), size(1024, 48)
    leaves = [randn(*sizes, dtype=torch.float32, grad=True) for sizes in [(rows, width), (width,), (width,)]]
    return workloads._with_grads(compile(lambda x, *rest: F.layer_norm(x, (width,), *rest).square()), *leaves)


def cross_entropy_train(compile):
    logits = randn(size(4096, 4), size(50257, 99), dtype=torch.float32, grad=True)
    labels = torch.randint(logits.size(1), logits.shape[:1]).to(DEVICE)
    return workloads._with_grads(compile(lambda x, y: F.cross_entropy(x, y)), logits, labels)


def adamw(compile):
    parameters = [nn.Parameter(randn(size(768, 4), 16 * (1 + at), dtype=torch.float32)) for at in range(size(48, 4))]
    for parameter in parameters:
        parameter.grad = parameter.detach().sin()
    optimizer = torch.optim.AdamW(parameters, lr=1e-3)
    update = compile(lambda: optimizer.step())
    return lambda: (update(), parameters[-1].detach())[1]


def call(compile):
    return workloads._inference(compile(lambda x, y: (x + y).relu() * 2), randn(16), randn(16))


def on_gpu(workload, mode="default"):
    def build(compile):
        if IS_REHEARSAL and not hasattr(torch, DEVICE):
            sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
            __import__("stand_in").install()
        options = {"backend": "eager"} if IS_REHEARSAL and compile.engine == "torch" else {"mode": mode}
        work, api = workload(functools.partial(compile, **options)), torch.get_device_module(DEVICE)
        wait = sys.modules["firesteel"].wait_for_kernels if compile.engine == "firesteel" else bool

        def step():
            result = work()
            wait()
            api.synchronize()
            return result

        return step

    return build


WORKLOADS = {
    "model_gpt2_step": on_gpu(gpt2_step),
    "kernel_bias_gelu": on_gpu(bias_gelu),
    "kernel_layer_norm_train": on_gpu(layer_norm_train),
    "kernel_cross_entropy_train": on_gpu(cross_entropy_train),
    "kernel_adamw": on_gpu(adamw),
    "small_call": on_gpu(call),
    "model_vit_tiny_infer_graphs": on_gpu(vit_tiny_infer, "reduce-overhead"),
    "model_resnet18_train": on_gpu(resnet18_train),
    "model_vit_tiny_infer": on_gpu(vit_tiny_infer),
    "small_call_graphs": on_gpu(call, "reduce-overhead"),
}
globals().update(WORKLOADS)


def run_apart(name, args, seconds):
    """One workload's row, from a new process with empty caches."""
    with tempfile.TemporaryDirectory() as scratch, open(args.out / f"{name}.log", "w") as log:
        caches = {f"{it}_CACHE_DIR": f"{scratch}/{it}" for it in ("TORCHINDUCTOR", "TRITON", "FIRESTEEL")}
        env = os.environ | caches | {"RACE_DEVICE": args.device, "TRITON_INTERPRET": str(int(args.device != "cuda"))}
        command = [sys.executable, race.__file__, "--one", name, "--json", f"{scratch}/row.json"]
        command += ["--engines", args.engines, "--workloads", __file__]
        with subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                if process.wait(seconds) == 0:
                    return json.loads(Path(scratch, "row.json").read_text())
                error = f"exit {process.returncode}: see {log.name}"
            except subprocess.TimeoutExpired:
                error = "not run to its end: the time is up"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    return dict.fromkeys(["eager", *args.engines.split(",")], {"error": error})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only workloads whose name contains this")
    parser.add_argument("--engines", default="firesteel,torch")
    parser.add_argument("--out", type=Path, help="a folder for race.json, which is written after each workload")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--device", choices=["cuda", "standin"], default="cuda")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA device.")
        return 0
    args.out = args.out or Path(tempfile.mkdtemp())
    args.out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if args.device == "cuda" else "a stand-in device, whose times mean nothing"
    print(f"{card}, torch {torch.__version__}", flush=True)
    engines, end, rows = args.engines.split(","), time.monotonic() + args.seconds, {}
    for name in (name for name in WORKLOADS if args.k in name):
        row = rows[name] = run_apart(name, args, max(0, end - time.monotonic()))
        eager = f"eager {row['eager'].get('step', math.nan) * 1e3:9.3f} ms"
        print(f"{name:30} {eager} | " + " | ".join(race.describe(it, row) for it in engines), flush=True)
        (args.out / "race.json").write_text(json.dumps({"card": card, "torch": torch.__version__} | rows, indent=1))
    race.summarise(rows, engines)
    return 0 if rows and all(row[engines[0]].get("right") for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
