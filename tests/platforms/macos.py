"""Links the wheels for macOS on Arm, and checks their symbols against PyTorch's wheel for it. Nothing is run."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from toolchain import HOME, PYTHON, ROOT, build_wheels, cross_compiler, debian_packages, install

TARGET = "aarch64-apple-darwin"
# These come from the system's library, not from PyTorch's.
OF_THE_SYSTEM = {"pthread_mutex_lock", "pthread_mutex_unlock"}
FOR_GENERATED_CODE = {"pthread_jit_write_protect_np", "sys_icache_invalidate"}


def symbols(library: Path, *options: str) -> set[str]:
    """Without the underscore that Mach-O puts before each name."""
    listing = subprocess.check_output(["llvm-nm", "--extern-only", "--just-symbol-name", *options, library], text=True)
    return {name.removeprefix("_") for name in listing.split()}


def searched_libraries(library: Path, folder: Path) -> set[Path]:
    """A lookup in a library also searches all that it depends on. These are the ones of PyTorch's, from `folder`."""
    listing = subprocess.check_output(["llvm-objdump", "--macho", "--dylibs-used", library], text=True)
    needed = {folder / Path(path).name for path in re.findall(r"^\s+(\S+) \(", listing, re.MULTILINE)} - {library}
    return {library}.union(*(searched_libraries(path, folder) for path in needed if path.exists()))


def looked_up() -> set[str]:
    """The names that the shim looks up, from its source."""
    source = "".join(path.read_text() for path in ROOT.glob("crates/libtorch/src/shim/*.rs"))
    kinds = [
        re.findall(r'(?:itanium: |c_function\(|required\()"(\w+)"', source),
        re.findall(r'"(_Z\w+|aoti_torch_\w+)"', source),
        re.findall(r"^    ((?:aoti_)?torch_\w+): fn", source, re.MULTILINE),
        [f"_ZNK2at7Context{len(name)}{name}Ev" for name in re.findall(r'\(\s*"(\w+)",\s+"_get_\w+",', source)],
    ]
    assert all(kinds), "the shim's tables have changed their form"
    return set().union(*kinds) - OF_THE_SYSTEM


def main() -> None:
    debian_packages("llvm")
    os.environ["MACOSX_DEPLOYMENT_TARGET"] = "14.0"
    options = "--zig", "--target", TARGET, "--interpreter", f"python{PYTHON}"
    for wheel in build_wheels("macos", *options, **cross_compiler()):
        with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
            (module,) = (Path(archive.extract(name, folder)) for name in archive.namelist() if name.endswith(".so"))
            assert "PyInit__core" in symbols(module, "--defined-only")
            assert FOR_GENERATED_CODE <= symbols(module, "--undefined-only")
        print(f"{wheel.name} links")

    install(HOME / "macos-torch", TARGET, "--no-deps", "torch")
    torch = HOME / "macos-torch" / "torch"
    libraries = searched_libraries(next(torch.glob("_C.*.so")), torch / "lib")
    wanted = looked_up()
    if missing := wanted.difference(*(symbols(library, "--defined-only") for library in libraries)):
        sys.exit(f"PyTorch for macOS lacks {', '.join(sorted(missing))}")
    print(f"PyTorch for macOS exports all {len(wanted)} symbols that Firesteel looks up")


if __name__ == "__main__":
    main()
