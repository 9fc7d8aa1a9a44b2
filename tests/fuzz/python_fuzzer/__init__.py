"""Random Python programs whose outside state changes between calls, compared with CPython in all that they leave."""

import builtins
import contextvars
import functools
import warnings
from pathlib import Path

import firesteel
import torch
from fuzz.python_fuzzer.programs import CALLS, generate, shrink, text
from support.outcomes import caught, describe

WORLD = compile(Path(__file__).with_name("world.py").read_text(encoding="utf-8"), "world.py", "exec")


def outcomes(code, compile):
    """For each call, what it gave and the state that it left."""
    world, seen = {"__name__": __name__, "__builtins__": builtins}, []
    exec(WORLD, world)
    exec(code, world)
    program = compile(world["program"])
    for call in range(CALLS):
        caught(world["change"], call, *world["arguments"].values())
        result = caught(world["invoke"], program)
        seen.append(describe((result, world["state"]()), {}))
        world["log"].clear()
    return seen


def difference(program, seed):
    """Says how the compiled program differs, if it does. The seed chooses the settings."""
    settings = {"backend": ["eager", "native"][seed % 2], "dynamic": [None, None, None, True, False][seed % 5]}
    firesteel.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code, runs = compile(text(program), "program.py", "exec"), []
        for wrap in (lambda function: function), functools.partial(firesteel.compile, **settings):
            with torch.enable_grad():
                runs.append(contextvars.Context().run(outcomes, code, wrap))
    if firesteel.counters()["fallbacks"]:
        return f"With {settings}, the compiler met an internal error."
    for call, (want, got) in enumerate(zip(*runs)):
        if want != got:
            at = next(at for at, pair in enumerate(zip(want + "$", got)) if pair[0] != pair[1])
            want, got = (outcome[max(at - 80, 0) : at + 120] for outcome in (want, got))
            return f"With {settings}, call {call} differs.\nCPython:   {want}\nFiresteel: {got}"
    return None


def check(seed):
    """`None`, or the smallest version of this seed's program that still differs, and how."""
    program = generate(seed)
    if difference(program, seed) is None:
        return None
    program = shrink(program, lambda candidate: difference(candidate, seed))
    return f"Seed {seed}:\n{text(program)}\n{difference(program, seed)}"
