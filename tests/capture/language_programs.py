"""Finds and runs the small Python programs in `language/`.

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
import torch
from support.outcomes import caught, describe

# Repeats are replayed, and changes make the number a varying one.
NUMBERS = 2, 2, 2, 3, 4, 4, 0, 7, 2, 300, 2


@functools.cache
def code_of(path):
    return compile(path.read_text(encoding="utf-8"), str(path), "exec")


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
        outcomes.append(describe((caught(call, torch.ones(1), n), log), {}))
        log.clear()
    return program, outcomes
