"""An exported model beside ONNX Runtime, on the models of `peers.py`: python exported.py [MODEL ...]

Needs `onnx` and `onnxruntime`. The step is timed in one process, beside `freezing`, with the engines taking turns. The
start is a new process that imports the engine, loads the file and gets a first result, and the peak is its resident
memory. Fails if the step is over 5% slower than under `freezing`, or if a start or a peak is worse than the peer's.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import firesteel
import firesteel_runtime
import numpy
import peers
import torch

STARTS = 5
NOISE = 1.05
SCRIPT = """
import numpy, sys
x, threads = numpy.load(sys.argv[1] + "/x.npy"), int(sys.argv[2])
{}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
FIRST_RESULT = {
    "onnxruntime": """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx", options).run(None, {"x": x})""",
    "exported": """import firesteel_runtime
firesteel_runtime.load(sys.argv[1] + "/model.firesteel", threads=threads)(x)""",
}


def start(engine, folder):
    """Milliseconds and megabytes."""
    command = [sys.executable, "-c", SCRIPT.format(FIRST_RESULT[engine]), folder, str(torch.get_num_threads())]
    begin = time.perf_counter()
    kilobytes = subprocess.run(command, check=True, capture_output=True).stdout
    return (time.perf_counter() - begin) * 1e3, int(kilobytes) * 1024 / 1e6


def measure(model, x, folder):
    onnx = peers.as_onnx(model, x)
    (folder / "model.onnx").write_bytes(onnx)
    firesteel.export(model, (x,)).save(folder / "model.firesteel")
    numpy.save(folder / "x.npy", x.numpy())
    loaded = firesteel_runtime.load(folder / "model.firesteel", threads=torch.get_num_threads())
    frozen = firesteel.compile(model, options={"freezing": True})
    runs = {
        "onnxruntime": peers.onnx_runtime(onnx, x),
        "frozen": lambda: frozen(x),
        "exported": lambda: loaded(x.numpy()),
    }
    steps = peers.race(runs, model(x))
    starts = [{engine: start(engine, folder) for engine in FIRST_RESULT} for _ in range(STARTS)]
    return steps, *({it: statistics.median(row[it][at] for row in starts) for it in FIRST_RESULT} for at in (0, 1))


def main():
    holds = True
    for name, make in peers.models().items():
        model, x = make()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            steps, starts, peaks = measure(model.eval(), x, Path(folder))
        figures = {"step, ms": steps, "start, ms": starts, "peak, MB": peaks}
        parts = (f"{title}: " + " ".join(f"{it} {row[it]:.1f}" for it in row) for title, row in figures.items())
        print(f"{name:18}", *parts, sep=" | ", flush=True)
        holds &= steps["exported"] <= NOISE * steps["frozen"]
        holds &= all(row["exported"] <= row["onnxruntime"] for row in (starts, peaks))
    return not holds


if __name__ == "__main__":
    sys.exit(main())
