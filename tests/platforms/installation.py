"""Installs both packages as users would, and runs `first_steps.py` in each installation with nothing on its PATH.

The manylinux wheels are built from the source distributions, for the oldest and the newest Python, and are installed
with nothing on the PATH either. Then pip installs the last commit from a git URL.
"""

import shutil
import tarfile
from pathlib import Path

from toolchain import (
    CONSTRAINTS,
    FIRST_STEPS,
    HOME,
    PROJECTS,
    ROOT,
    build_wheels,
    conda_environment,
    cross_compiler,
    run,
    tool,
)

PYTHONS = "3.11", "3.15"
WORK = HOME / "installation"


def unpacked_sources() -> list[Path]:
    for project in PROJECTS:
        run(tool("maturin"), "sdist", "--out", WORK, cwd=project, CARGO_TERM_QUIET="true", **cross_compiler())
    for path in WORK.glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(WORK / "sources", filter="data")
    # An archive's times are fixed, so cargo would take an earlier build for one of these files.
    for path in WORK.glob("sources/**/*"):
        path.touch()
    return sorted(WORK.glob("sources/*"))


def new_environment(name: str, interpreter: Path) -> Path:
    run(interpreter, "-m", "venv", WORK / name)
    return WORK / name / "bin" / "python"


def install_binaries(python: Path, *requirements: object) -> None:
    options = "--quiet", "--python", python, "--only-binary", ":all:", "-c", CONSTRAINTS
    run(tool("uv"), "pip", "install", *options, *requirements, PATH="")


def try_out(python: Path) -> None:
    trace = python.parents[1] / "trace"
    run(python, FIRST_STEPS, cwd=WORK, PATH="", FIRESTEEL_TRACE=trace)
    run(python.with_name("firesteel"), "report", trace, cwd=WORK, PATH="")


def main() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    sources = unpacked_sources()
    interpreters = [conda_environment(f"python{it}", f"python={it}") / "bin" / "python" for it in PYTHONS]
    for version, interpreter in zip(PYTHONS, interpreters):
        options = "--release", "--zig", "--compatibility", "manylinux_2_28", "--interpreter", interpreter
        wheels = build_wheels(f"linux-{version}", *options, projects=sources, **cross_compiler())
        python = new_environment(version, interpreter)
        install_binaries(python, *wheels)
        try_out(python)
        print(f"{' and '.join(wheel.name for wheel in wheels)} work")

    url = f"git+{ROOT.as_uri()}"
    python = new_environment("git", interpreters[0])
    # pip would take minutes over PyTorch's gigabytes.
    install_binaries(python, "torch")
    pip = python, "-m", "pip", "install", "--quiet", "-c", CONSTRAINTS
    # The wheels above have tried the release profile, which takes much longer to build.
    build = {"CARGO_TARGET_DIR": HOME / "build-git", "MATURIN_PEP517_ARGS": "--profile dev"}
    run(*pip, url, f"{url}#subdirectory=bindings/python", cwd=WORK, **build)
    try_out(python)
    print(f"{url} works")


if __name__ == "__main__":
    main()
