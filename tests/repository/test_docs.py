"""The README and the manual: their examples run, and what they name exists."""

import re
from pathlib import Path

import firesteel
import pytest
import torch
from firesteel import _logs
from support import ROOT, count, warm

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples share one scope, with the names that they take for granted."""
    monkeypatch.chdir(tmp_path)
    model, x, y = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.GELU()), torch.randn(2, 4), torch.tensor([0, 2])
    scope = {"firesteel": firesteel, "torch": torch, "F": torch.nn.functional, "Path": Path, "model": model}
    scope |= {"x": x, "y": y, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1), "__name__": page.stem}
    for example in examples(page):
        exec(example, scope)
    for name, arguments in {"f": [x], "step": [x, y]}.items():
        if name in scope:
            warm(scope[name], *arguments)
            assert count("compiled_runs") > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_targets_scripts_and_logs_exist(page):
    text, makefile = page.read_text(encoding="utf-8"), (ROOT / "Makefile").read_text()
    links = re.findall(r"\]\((?!\w+://)([\w./-]+)(?:#[\w-]+)?\)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    scripts = re.findall(r"\b(?:tests|benchmarks|examples)/[\w/]+\.py\b", text)
    assert [
        script for script in scripts if not any(ROOT.glob(script)) and not any(ROOT.glob(f"crates/*/{script}"))
    ] == []
    targets = re.findall(r"(?:`|^)make ([a-z-]+)(?=`| +[A-Z#]|$)", text, re.MULTILINE)
    defined = {name for names in re.findall(r"^([a-z -]+):", makefile, re.MULTILINE) for name in names.split()}
    assert [target for target in targets if target not in defined] == []
    logs = {name for setting in re.findall(r"FIRESTEEL_LOGS=([\w,+-]+)", text) for name in _logs.parse(setting)}
    assert logs <= {*_logs.NAMES, "help"}
