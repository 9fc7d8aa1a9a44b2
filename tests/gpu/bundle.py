"""Builds a folder that tests and times Firesteel on a GPU machine with no network and no Rust, and runs it there.

    python bundle.py build WHEEL FOLDER                    make the folder, with this file as FOLDER/run.py
    python FOLDER/run.py tests OUT [--device standin]      the GPU tests, within five minutes
    python FOLDER/run.py race OUT [--device standin]       the race against eager and torch.compile, within nine

Both write to the folder OUT as they go, so a run that is cut off leaves what it has found.
"""

import argparse
import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FILES = """pyproject.toml tests/conftest.py tests/support/*.py tests/gpu/*.py
    benchmarks/gpu.py benchmarks/race.py benchmarks/workloads.py""".split()
MOST_BYTES = 50 << 20
SECONDS = {"tests": 275, "race": 505}


def build(wheel, folder):
    root = HERE.parents[1]
    for part in "site", "tests", "benchmarks":
        shutil.rmtree(folder / part, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    for file in (file for pattern in FILES for file in root.glob(pattern)):
        (copy := folder / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    shutil.copy(__file__, folder / "run.py")
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"{folder} holds {size / 2**20:.1f} MiB")
    return int(size >= MOST_BYTES)


def environment(device):
    settings = {"PYTHONPATH": str(HERE / "site"), "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    return os.environ | settings | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(device == "standin"))}


def run_tests(out, device, seconds):
    """Each file has its own process, since an error of CUDA's spoils the rest of one."""
    end, outcomes = time.monotonic() + seconds, {}

    def run(file):
        command = [sys.executable, "-m", "pytest", "-v", "-rs", "-p", "no:cacheprovider", file, f"--device={device}"]
        with open(path := out / f"{file.stem}.log", "w") as log:
            try:
                left = max(0, end - time.monotonic())
                done = subprocess.run(command, cwd=HERE, env=environment(device), stdout=log, stderr=log, timeout=left)
            except subprocess.TimeoutExpired:
                return file.name, False, "not run to its end: the time is up"
        summary = (path.read_text().splitlines() or ["no output"])[-1].strip("= ")
        # With no GPU, pytest skips every test and calls that a success.
        return file.name, done.returncode == 0 and "passed" in summary, summary

    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = [pool.submit(run, file) for file in sorted(HERE.glob("tests/gpu/test_*.py"))]
        for finished in concurrent.futures.as_completed(runs):
            name, passed, summary = finished.result()
            print(f"{name:26} {summary}", flush=True)
            outcomes[name] = {"passed": passed, "summary": summary}
            (out / "tests.json").write_text(json.dumps(outcomes, indent=1))
    return int(not outcomes or not all(it["passed"] for it in outcomes.values()))


def run_race(out, device, seconds):
    command = [sys.executable, HERE / "benchmarks/gpu.py", "--out", out, "--device", device]
    status = subprocess.call([*command, "--seconds", str(seconds)], env=environment(device))
    return status or int(not (out / "race.json").exists())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["build", "tests", "race"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cuda", "standin"], default="cuda")
    parser.add_argument("--seconds", type=float, help="another time limit, as for a busy machine")
    args = parser.parse_args()
    if len(args.paths) != 1 + (args.command == "build"):
        parser.error("build takes a wheel and a folder, and the other commands a folder")
    if args.command == "build":
        return build(*args.paths)
    (out := args.paths[0].resolve()).mkdir(parents=True, exist_ok=True)
    with open(out / "machine.txt", "w") as facts:
        doctor = [sys.executable, "-m", "firesteel", "doctor"]
        subprocess.call(doctor, env=environment(args.device), stdout=facts, stderr=facts)
    return (run_tests if args.command == "tests" else run_race)(out, args.device, args.seconds or SECONDS[args.command])


if __name__ == "__main__":
    sys.exit(main())
