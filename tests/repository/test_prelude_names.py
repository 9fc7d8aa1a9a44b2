"""Rust finds the prelude's functions by name, some of them only on rare paths."""

import builtins
import functools
import re

from firesteel import _prelude
from support import ROOT

SOURCE = "\n".join(file.read_text(encoding="utf-8") for file in ROOT.glob("crates/*/src/**/*.rs"))


def exists(path):
    first, *rest = path.split(".")
    try:
        root = _prelude.NAMES[first] if first in _prelude.NAMES else getattr(builtins, first)
        functools.reduce(getattr, rest, root)
    except AttributeError:
        return False
    return True


def test_every_name_that_rust_asks_for_exists():
    paths = set(re.findall(r'prelude::get\(\s*[\w.()]+,\s*"([\w.]+)"', SOURCE))
    assert len(paths) > 50 and [path for path in paths if not exists(path)] == []
