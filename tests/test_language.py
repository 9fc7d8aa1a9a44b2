"""The interpreter as an interpreter: small Python programs give what they give in CPython, recorded and replayed.

A program is a function of one number `n` in a file of `language/`. Each run has the file's globals to itself, and finds
two helpers there. `note(value)` logs a value and gives it back, and in one of the runs it also breaks the graph, so
that the program is resumed in mid-flight. `caught(function, *args)` gives the result of a call, or the exception.
A program must be one graph unless its name ends in `_natively`.
"""

import builtins
import functools
import re
import sys
import types
from pathlib import Path

import firesteel
import pytest
import torch
from portraits import caught, portrait
from support import count, run_script

# Repeats are replayed, and changes make the number a varying one.
NUMBERS = 2, 2, 2, 3, 4, 4, 0, 7, 2, 300, 2


@functools.cache
def code_of(path):
    return compile(path.read_text(), str(path), "exec")


def is_readable(path):
    """A file named `since_3_12.py` holds syntax that older versions lack."""
    return sys.version_info >= tuple(map(int, re.findall(r"\d+", path.stem)))


PROGRAMS = {
    f"{path.stem}.{code.co_name}": path
    for path in filter(is_readable, sorted(Path(__file__).with_name("language").glob("*.py")))
    for code in code_of(path).co_consts
    if isinstance(code, types.CodeType) and code.co_varnames[: code.co_argcount] == ("n",)
}


def run(name, compile, interrupted=False):
    """The program, and what comes of each call of it."""
    log = []

    def note(value):
        log.append(value)
        if interrupted:
            firesteel.graph_break()
        return value

    scope = {"__name__": __name__, "__builtins__": builtins, "note": note, "caught": caught}
    exec(code_of(PROGRAMS[name]), scope)
    program = scope[name.partition(".")[2]]
    call = compile(lambda x, n: (x + 1, program(n)))
    outcomes = []
    for n in NUMBERS:
        outcomes.append(portrait((caught(call, torch.ones(1), n), log), {}))
        log.clear()
    return program, outcomes


@pytest.mark.parametrize("way", ["whole", "interrupted", "dynamic"])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:Firesteel has compiled")
def test_program(name, way):
    program, want = run(name, lambda function: function)
    compile = functools.partial(firesteel.compile, backend="eager", dynamic=way == "dynamic" or None)
    _, got = run(name, compile, way == "interrupted")
    for n, outcome, expected in zip(NUMBERS, got, want):
        assert outcome == expected, f"with n = {n}"
    assert want[0].startswith("tuple(tuple(Tensor"), "the program raises"
    if not program.__name__.endswith("_natively"):
        assert count("compiled_runs") > 0
        assert way == "interrupted" or count("graph_breaks") == 0


def test_one_write_among_many_steady_attributes_is_seen():
    class Holder:
        def __init__(self):
            self.value = 1

    holders = [Holder() for _ in range(50)]
    total = firesteel.compile(lambda: sum([holder.value for holder in holders]), backend="eager", dynamic=False)
    for changed in range(12):
        assert [total() for _ in range(4)] == [50 + changed] * 4
        holders[changed].value = 2


def test_an_unknown_version_runs_eagerly_with_one_warning(tmp_path):
    script = """
import sys, warnings, torch, firesteel
sys.version_info = (3, 99, 0)
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for function in (lambda x: x + 1), (lambda x: x * 3):
        assert firesteel.compile(function)(torch.ones(1)) == function(torch.ones(1))
print(firesteel.counters()["captures"], *[warning.message for warning in warned])
"""
    assert re.fullmatch(r"0 Firesteel [^\n]*on 3.99 all calls run eagerly\n", run_script(tmp_path, script).stdout)
