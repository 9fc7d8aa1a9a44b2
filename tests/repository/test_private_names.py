"""PyTorch's private names are listed in `crates/libtorch/src/names.rs`, and a missing one costs only speed."""

import ast
import re

from firesteel._prelude.pytorch import roles
from support import ROOT, needs_torch, run_script

LISTED = set(re.findall(r"\w+", (ROOT / "crates/libtorch/src/names.rs").read_text(encoding="utf-8")))
TREES = [ast.parse(file.read_text(encoding="utf-8")) for file in ROOT.glob("python/firesteel/**/*.py")]
# Python's, Triton's, and one that our extension module defines.
NOT_PYTORCHS = {
    "_context",
    "_count_elements",
    "_current_frames",
    "_fields",
    "_getframe",
    "_local",
    "_name_",
    "_patch_lang",
    "_keep_native_call",
}

newest = needs_torch("2.16", "some of the names are missing, and the code that uses them allows for it")


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name)


def own_names():
    yield from (path.stem for path in ROOT.glob("python/firesteel/**/*"))
    for node in (node for tree in TREES for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_names():
    yield from (node.attr for tree in TREES for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    for file in ROOT.glob("crates/*torch/src/**/*.rs"):
        yield from re.findall(
            r'(?:getattr|call_method\d?|intern!)\((?:[\w.()]+,)?\s*"(\w+)"', file.read_text(encoding="utf-8")
        )


def test_every_private_name_in_use_is_listed():
    assert sorted(set(filter(is_private, used_names())) - LISTED - set(own_names()) - NOT_PYTORCHS) == []


@newest
def test_every_function_that_has_a_role_exists():
    assert roles.missing_functions() == []


@newest
def test_a_missing_name_gives_one_warning_and_eagers_answers(tmp_path):
    script = """
import warnings, torch
torch.__version__ = type(torch.__version__)("9.1.0")
del torch._C._will_engine_execute_node
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    import firesteel
    model, x = torch.nn.Linear(3, 2), torch.ones(3)
    for function in model, torch.sin:
        compiled = firesteel.compile(function)
        assert all(compiled(x).equal(function(x)) for _ in range(3))
print(firesteel.counters()["captures"], firesteel.counters()["eager_calls"], *[it.message for it in warned])
"""
    (line,) = run_script(tmp_path, script).stdout.splitlines()
    assert line.startswith("0 6 ") and line.count("torch 9.1.0: it lacks torch._C._will_engine_execute_node") == 1
