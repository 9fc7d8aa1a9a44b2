"""Installs what the scripts of this folder need, and builds wheels for other platforms.

They run on x86-64 Debian with micromamba on the path. All but Debian's packages go to `target/platforms`.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / "target" / "platforms"
FIRST_STEPS = Path(__file__).with_name("first_steps.py")
PROJECTS = ROOT, ROOT / "bindings" / "python"
CONSTRAINTS = ROOT / "constraints.txt"
PYTHON = "3.12"
RUST = "1.94.0"
RUST_TARGETS = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "aarch64-apple-darwin"

# Without bytecode, each import under an emulator takes several times as long.
for variable in "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "CONDA_PREFIX", "VIRTUAL_ENV":
    os.environ.pop(variable, None)
os.environ.setdefault("UV_SYSTEM_CERTS", "1")
# Idle threads must not spin, since they would take the processor from the emulator.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def run(*command: object, cwd: Path = ROOT, **variables: object) -> None:
    words = [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    if status := subprocess.run(words, cwd=cwd, env=environment).returncode:
        sys.exit(f"{' '.join(words)} failed with status {status}")


@contextmanager
def step(name: str, *inputs: object) -> Iterator[bool]:
    """Tells whether a step of the setup is due, because it has never finished with these inputs."""
    stamp, text = HOME / "done" / name, repr(inputs)
    yield not stamp.exists() or stamp.read_text() != text
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text(text)


def debian_packages(*names: str) -> None:
    query = subprocess.run(["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *names], capture_output=True)
    if query.stdout.split() != [b"installed"] * len(names):
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        run(*apt, "update", "-qq")
        run(*apt, "install", "-y", "-qq", "--no-install-recommends", *names, DEBIAN_FRONTEND="noninteractive")


def conda_environment(name: str, *arguments: str) -> Path:
    with step(name, arguments) as is_due:
        if is_due:
            if not shutil.which("micromamba"):
                sys.exit("This needs micromamba on the path.")
            shutil.rmtree(HOME / name, ignore_errors=True)
            run("micromamba", "create", "--quiet", "--yes", "--prefix", HOME / name, "-c", "conda-forge", *arguments)
    return HOME / name


def tool(name: str) -> Path:
    """One of the programs that come from Python packages."""
    programs = HOME / "tools" / "bin"
    with step("tools", CONSTRAINTS.read_text()) as is_due:
        if is_due:
            run(sys.executable, "-m", "venv", programs.parent)
            run(programs / "pip", "install", "--quiet", "-c", CONSTRAINTS, "maturin", "uv", "ziglang")
    return programs / name


def install(folder: Path, platform: str, *requirements: object) -> None:
    """Installs Python packages for another platform, unless they are there."""
    options = "--python-platform", platform, "--python-version", PYTHON, "--only-binary", ":all:", "-c", CONSTRAINTS
    run(tool("uv"), "pip", "install", "--quiet", "--target", folder, *options, *requirements)


def cross_compiler() -> dict[str, object]:
    """The variables that select a Rust with the standard libraries of the other platforms, or their source."""
    parts = ["rust", "rust-src", *(f"rust-std-{target}" for target in RUST_TARGETS)]
    rust = conda_environment("rust", "--no-deps", *(f"{part}={RUST}" for part in parts))
    path = os.pathsep.join([str(rust / "bin"), str(tool("python").parent), os.environ["PATH"]])
    return {"PATH": path, "CARGO_TARGET_DIR": HOME / "build"}


def build_wheels(name: str, *options: object, projects: Sequence[Path] = PROJECTS, **variables: object) -> list[Path]:
    """Builds the wheel of each project, into the folder of this name."""
    folder = HOME / "wheels" / name
    shutil.rmtree(folder, ignore_errors=True)
    for project in projects:
        run(tool("maturin"), "build", "--quiet", "--out", folder, *options, cwd=project, **variables)
    return sorted(folder.glob("*.whl"))
