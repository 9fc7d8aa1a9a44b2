"""The programs of `examples/export`, on pretrained models."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the examples are built as on Linux")

EXAMPLES, BUILT = ROOT / "examples/export", ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
IDS = [101, 7592, 2088, 102]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "export_models.py"))


@pytest.fixture(scope="module")
def minilm(example, tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("minilm"), torch.tensor([IDS])
    example["minilm"](folder)
    return folder / "minilm.firesteel", example["Embedder"]().eval()(ids, torch.ones_like(ids))[0]


@pytest.fixture(scope="module", autouse=True)
def built():
    # With the Python bindings, dependencies have the features of `cargo test`, and are not built again.
    packages = "-p firesteel-c -p firesteel-model -p firesteel-runtime-python"
    done = run(*f"cargo build --locked {packages} --lib --example embed".split(), cwd=ROOT)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("language", ["rust", "c"])
def test_embedding(minilm, language, tmp_path):
    (path, want), program = minilm, BUILT / "examples/embed"
    if language == "c":
        program, paths = tmp_path / "embed", [f"-I{ROOT}/bindings/c/include", f"-L{BUILT}", f"-Wl,-rpath,{BUILT}"]
        built = run("cc", "-Wall", "-Wextra", "-Werror", EXAMPLES / "embed.c", *paths, "-lfiresteel", "-o", program)
        assert built.returncode == 0, built.stderr
    got = run(program, path, *IDS, check=True).stdout.split()
    torch.testing.assert_close(torch.tensor(list(map(float, got))), want, rtol=0, atol=1e-5)
    for arguments, message in [((path, 10**6), "out of range"), ((EXAMPLES / "embed.c", 1), "embed.c is not")]:
        failed = run(program, *arguments)
        assert failed.returncode == 1 and message in failed.stderr


def test_generation(example, tmp_path):
    from transformers import AutoTokenizer

    prompt, tokenizer = "The capital of France is", AutoTokenizer.from_pretrained(example["SMOLLM2"])
    example["smollm2"](tmp_path)
    # Python looks here first, so any import of PyTorch fails.
    (tmp_path / "torch.py").write_text("raise ImportError")
    got = run(
        sys.executable, EXAMPLES / "generate.py", tmp_path, prompt, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    (tmp_path / "smollm2.firesteel").unlink()
    model = example["Generator"]().model
    want = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24, eos_token_id=None)
    assert got.stdout == tokenizer.decode(want[0], skip_special_tokens=True) + "\n", got.stderr
