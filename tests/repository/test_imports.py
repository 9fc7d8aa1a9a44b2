"""Each crate, and each folder of `crates/torch` and `crates/capture`, imports only what lies below it."""

import re
import tomllib

import pytest
from support import ROOT

CRATES = ROOT / "crates"

# From the bottom up. Members of one row may not import each other.
CRATE_LAYERS = [
    "ir",
    "ops cpu gpu matrix capture",
    "passes fuse runtime libtorch",
    "compiler",
    "torch model",
    "model-py",
    "python",
]
KNOW_PYTHON = {"capture", "libtorch", "torch", "model-py", "python"}

# From the bottom up. Here the members of a row may import each other, and unlisted modules form the lowest row.
MODULE_LAYERS = {
    "torch": ["host", "replay", "lower", "autograd", "execute", "record"],
    "capture": ["code", "decode", "frame", "machine", "guard plan recording", "record", "cache", "function"],
}


def heights(layers):
    return {name: height for height, row in enumerate(layers, 1) for name in row.split()}


def dependencies(crate):
    return set(tomllib.loads((CRATES / crate / "Cargo.toml").read_text(encoding="utf-8")).get("dependencies", {}))


def top_level_names(code, depth):
    """The first names of the paths that start at the crate's root, in a module that lies `depth` below it."""
    code = re.sub(r"//.*", "", code)
    root = rf"(?<![\w:])(?:crate::|(?:super::){{{depth}}})"
    names = set(re.findall(root + r"(\w+)", code))
    for group in re.findall(root + r"\{([^;]*)\};", code):
        while "{" in group:
            group = re.sub(r"\{[^{}]*\}", "", group)
        names.update(re.findall(r"(?:^|,)\s*(\w+)", group))
    return names


def imports_upwards(crate):
    source, height = CRATES / crate / "src", heights(MODULE_LAYERS[crate])
    # What `lib.rs` exports again belongs to the module that it comes from.
    exports = re.findall(r"^pub use (\w+)::([^;]*);", (source / "lib.rs").read_text(encoding="utf-8"), re.MULTILINE)
    homes = {name: module for module, names in exports for name in re.findall(r"\w+", names)}
    for file in sorted(set(source.rglob("*.rs")) - {source / "lib.rs"}):
        path = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        for name in top_level_names(file.read_text(encoding="utf-8"), len(path)):
            if height.get(homes.get(name, name), 0) > height.get(path[0], 0):
                yield f"{file.relative_to(CRATES)} imports {name}"


def test_every_crate_and_every_folder_of_torch_has_a_layer():
    assert set(heights(CRATE_LAYERS)) == {path.parent.name for path in CRATES.glob("*/Cargo.toml")}
    assert {*MODULE_LAYERS["torch"], "lib"} == {path.stem for path in (CRATES / "torch/src").iterdir()}


@pytest.mark.parametrize("crate", heights(CRATE_LAYERS))
def test_a_crate_depends_only_on_lower_ones(crate):
    height = heights(CRATE_LAYERS)
    ours = [name.removeprefix("firesteel-") for name in dependencies(crate) if name.startswith("firesteel-")]
    assert [name for name in ours if height[name] >= height[crate]] == []
    assert crate in KNOW_PYTHON or not {"pyo3", *KNOW_PYTHON} & {*ours, *dependencies(crate)}


@pytest.mark.parametrize("crate", MODULE_LAYERS)
def test_a_module_imports_only_lower_ones(crate):
    assert list(imports_upwards(crate)) == []


def test_every_form_of_import_is_seen():
    code = "use crate::a::X; use crate::{b::{Y, z}, c}; super::super::d::f(); super::e::g(); // crate::h"
    assert top_level_names(code, depth=2) == {"a", "b", "c", "d"}


def test_rust_holds_no_python_and_does_not_import_the_package():
    for file in CRATES.glob("*/src/**/*.rs"):
        assert not re.search(
            r'import\((intern!\(\w+, )?"firesteel|include_str!\("[^"]*\.py"', file.read_text(encoding="utf-8")
        ), file


def test_no_test_imports_another():
    for file in ROOT.glob("tests/**/*.py"):
        assert not re.search(r"^\s*(from|import) (\w+\.)*test_", file.read_text(encoding="utf-8"), re.MULTILINE), file
