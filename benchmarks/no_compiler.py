"""An engine for race.py that compiles nothing. Its wait is what a workload's first steps cost any engine."""


def compile(fn, **_):
    return fn
