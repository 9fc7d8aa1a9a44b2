"""Small programs of the kinds that have tripped compilers, run eagerly and compiled.

A case is a function `case_*(compile)` in a file of `cases/`. All that it returns must equal what it returns eagerly.
"""

import importlib
import random
from pathlib import Path

import firesteel
import pytest
import torch
from support import count

FILES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))
CASES = {
    f"{file}.{name}": case
    for file in FILES
    for name, case in vars(importlib.import_module(f"cases.{file}")).items()
    if name.startswith("case_")
}


def assert_same(got, want, where="result"):
    assert type(got) is type(want), where
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), where)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(want, torch.Tensor):
        exact = not (want.is_floating_point() or want.is_complex())
        tolerance = 0 if exact else {torch.float16: 2e-3, torch.bfloat16: 2e-2}.get(want.dtype, 1e-4)
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance / 4, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
    else:
        assert got == (pytest.approx(want, rel=1e-4, nan_ok=True) if isinstance(want, float) else want), where


def seeded(case, compile):
    torch.manual_seed(0)
    random.seed(0)
    return case(compile)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "native"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, backend):
    want = seeded(CASES[name], lambda fn, **_: fn)
    got = seeded(CASES[name], lambda fn, **options: firesteel.compile(fn, backend=backend, **options))
    assert_same(got, want)
    assert count("compiled_runs") > 0
