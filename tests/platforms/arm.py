"""Builds Firesteel for Linux on Arm, and runs tests under QEMU. Arguments go to pytest, which then runs alone."""

import sys

from toolchain import (
    FIRST_STEPS,
    PYTHON,
    build_wheels,
    conda_environment,
    cross_compiler,
    debian_packages,
    install,
    run,
)

TARGET = "aarch64-unknown-linux-gnu"
# Emulation is up to 200 times slower, so these are the tests of what differs on Arm: machine code and the shim.
SELECTION = [
    "tests/kernels/test_fusion.py",
    "tests/kernels/test_operator_edges.py",
    "tests/capture/test_guards.py",
    "tests/capture/test_eager_calls.py",
    "tests/lowering/test_layers.py",
]


def main(arguments: list[str]) -> None:
    debian_packages("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "libstdc++6-arm64-cross")
    # Debian 12's own QEMU crashes in `import torch`.
    qemu = conda_environment("qemu", "qemu-execve-aarch64=10") / "bin" / "qemu-execve-aarch64"
    emulator = qemu, "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1"
    rust = cross_compiler() | {
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER": "aarch64-linux-gnu-gcc",
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER": " ".join(map(str, emulator)),
    }
    options = "--target", TARGET, "--interpreter", f"python{PYTHON}", "--compatibility", "linux", "--auditwheel", "skip"
    wheels = build_wheels("arm", *options, **rust)
    home = conda_environment("arm-python", "--platform", "linux-aarch64", f"python={PYTHON}")
    packages = home / "lib" / f"python{PYTHON}" / "site-packages"
    reinstall = "--reinstall-package", "firesteel", "--reinstall-package", "firesteel-runtime"
    install(packages, "aarch64-manylinux_2_28", "pytest", *reinstall, *wheels)
    python = *emulator, home / "bin" / f"python{PYTHON}"
    if not arguments:
        crates = "-p", "firesteel-cpu", "-p", "firesteel-matrix"
        run("cargo", "test", "--quiet", "--locked", "--target", TARGET, *crates, FIRESTEEL_TEST_SCALE=0.2, **rust)
        run(*python, FIRST_STEPS)
    run(*python, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", *(arguments or SELECTION))


if __name__ == "__main__":
    main(sys.argv[1:])
