"""Peak memory of a training step of an activation-heavy transformer. Linux only.

Each figure is the growth of a new process's resident memory over what it held before its first step, so it includes
all that Firesteel keeps for reuse. The allocator is told to return large blocks at once.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

# Each run: the stance (`None` for eager), the steps that come first, and the steps that are measured.
RUNS = {
    "eager": (None, 1, 2),
    "compiled, steady state": ("default", 3, 2),
    "first call under aot_eager_then_compile": ("aot_eager_then_compile", 0, 1),
}


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(stance, unmeasured, measured):
    import firesteel
    import torch
    from blocks import transformer

    def step(model, x):
        model.zero_grad()
        model(x).square().mean().backward()

    # Loads the library code that a step uses, which is no part of what is measured.
    step(transformer(1), torch.randn(2, 64, 128))
    model, x = transformer(8), torch.randn(32, 256, 128)
    if stance:
        firesteel.set_stance(stance)
        model = firesteel.compile(model, fullgraph=True)
    before = mebibytes("VmRSS")
    for _ in range(unmeasured):
        step(model, x)
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(measured):
        step(model, x)
    assert not firesteel.counters()["fallbacks"]
    return mebibytes("VmHWM") - before


def main():
    if len(sys.argv) > 1:
        print(measure(*RUNS[sys.argv[1]]))
        return
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    peaks = {name: float(subprocess.check_output([sys.executable, __file__, name], env=env)) for name in RUNS}
    for name, peak in peaks.items():
        print(f"{name:42}{peak:7.0f} MiB {peak / peaks['eager']:5.2f} of eager's")


if __name__ == "__main__":
    main()
