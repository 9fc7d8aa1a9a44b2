"""Race Firesteel, eager PyTorch and torch.compile on a GPU. It takes the arguments of race.py.

Each workload runs in the default mode and with CUDA graphs. Every step waits for the device, and for Firesteel's
kernels, so `wait` includes all that is compiled in the background.
"""

import functools
import subprocess
import sys
from pathlib import Path

import torch
import workloads

DEVICE = "cuda"


def model_gpt2_train(compile):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)).train()
    forward, ids = compile(model), torch.randint(50257, (4, 512))
    return workloads._training(
        lambda: forward(input_ids=ids, labels=ids, use_cache=False).loss, model.parameters(), 1e-4
    )


def on_gpu(workload, mode):
    def build(compile):
        with torch.device(DEVICE):
            work = workload(functools.partial(compile, mode=mode))

        def step():
            result = work()
            if firesteel := sys.modules.get("firesteel"):
                firesteel.wait_for_kernels()
            torch.get_device_module(DEVICE).synchronize()
            return result

        return step

    return build


_CHOSEN = {name: it for name, it in vars(workloads).items() if name.startswith(("kernel_", "small_"))}
_CHOSEN |= {
    it.__name__: it for it in (model_gpt2_train, workloads.model_vit_tiny_infer, workloads.model_resnet18_train)
}
for _name, _workload in _CHOSEN.items():
    globals().update({_name: on_gpu(_workload, "default"), f"{_name}_graphs": on_gpu(_workload, "reduce-overhead")})

if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA device.")
        sys.exit()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    race = Path(__file__).with_name("race.py")
    sys.exit(subprocess.call([sys.executable, race, "--workloads", __file__, *sys.argv[1:]]))
