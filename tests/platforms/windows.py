"""Builds Firesteel for Windows, and runs its tests under Wine. Arguments go to pytest, which then runs alone.

Python, the packages and the tests' files lie in folders whose names have spaces and accents.
"""

import os
import subprocess
import sys
from pathlib import Path

from toolchain import (
    FIRST_STEPS,
    HOME,
    PYTHON,
    ROOT,
    build_wheels,
    conda_environment,
    cross_compiler,
    debian_packages,
    install,
    run,
    step,
)

TARGET = "x86_64-pc-windows-gnu"
PREFIX = HOME / "wine"

# Rust's standard library needs this function, which Wine 8 lacks.
PROCESS_PRNG = """
unsigned char SystemFunction036(void *bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""


def set_up_wine() -> None:
    debian_packages("wine", "wine64", "gcc-mingw-w64-x86-64-win32")
    os.environ.update(WINEPREFIX=str(PREFIX), WINEDEBUG="-all", WINEDLLOVERRIDES="mscoree,mshtml=", LC_ALL="C.UTF-8")
    with step("wine") as is_due:
        if is_due:
            run("wineboot", "--init")
            run("wine", "winecfg", "-v", "win10")
            source, library = PREFIX / "prng.c", PREFIX / "drive_c/windows/system32/bcryptprimitives.dll"
            source.write_text(PROCESS_PRNG)
            run("x86_64-w64-mingw32-gcc", "-shared", "-o", library, source, "-ladvapi32")
    # Microsoft's own C and C++ libraries come with Python. A crash must end the process, not wait for a debugger.
    # The mount manager only slows down the opening of files.
    native = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1"
    os.environ.update(
        WINEDLLOVERRIDES=f"mscoree,mshtml=;winedbg.exe=;mountmgr.sys=;{native}=n,b", KMP_AFFINITY="disabled"
    )


def set_up_python(wheels: list[Path]) -> Path:
    home = conda_environment("Python für Windows", "--platform", "win-64", f"python={PYTHON}")
    # Wine lacks a function that this module needs, and `platform` does without it.
    (home / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)
    reinstall = "--reinstall-package", "firesteel", "--reinstall-package", "firesteel-runtime"
    install(home / "Lib" / "site-packages", "windows", "-r", ROOT / "requirements-dev.txt", *reinstall, *wheels)
    return home / "python.exe"


def wine(*command: object) -> None:
    """Under Wine, Python can use neither a terminal nor a file as a standard stream, so it gets a pipe."""
    words = ["wine", *map(str, command)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, cwd=ROOT, **pipes) as process:
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed with status {process.returncode}")


def main(arguments: list[str]) -> None:
    set_up_wine()
    # conda-forge has no standard library for this target, so it is built from its source.
    options = "--target", TARGET, "-Z", "build-std"
    rust = cross_compiler() | {"RUSTC_BOOTSTRAP": 1, "CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER": "wine"}
    python = set_up_python(build_wheels("windows", *options, "--interpreter", f"python{PYTHON}", **rust))
    if not arguments:
        run("cargo", "test", "--quiet", "--locked", *options, "-p", "firesteel-cpu", "-p", "firesteel-matrix", **rust)
        wine(python, FIRST_STEPS)
    wine(python, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", "--basetemp", "C:/dossier d'été", *arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
