"""Reads the log entries that `explain` and the trace folder turn into data."""

import re
from dataclasses import dataclass

_PHASE = re.compile(r"(?P<name>.+) took (?P<milliseconds>[\d.]+) ms for (?P<nodes>\d+) nodes")
_STEP = re.compile(r" *([\d.]+) us  step \d+  (\S+) (.*?)  after \[(.*?)\]  (.*):(\d+)")
_PLACE = re.compile(r'File "(.+?)", line (\d+)|(\S+\.py):(\d+)')


@dataclass(frozen=True)
class Step:
    """A kernel or call of a compiled program."""

    name: str
    tensors: str
    after: tuple[int, ...]
    """The earlier steps whose results it uses."""
    file: str
    line: int
    microseconds: float


def steps(message: str) -> list[Step]:
    return [
        Step(name, tensors, tuple(map(int, re.findall(r"\d+", after))), file, int(line), float(time))
        for time, name, tensors, after, file, line in _STEP.findall(message)
    ]


def phase(message: str) -> tuple[str, float, int] | None:
    """Its name, length in microseconds, and count of nodes."""
    found = _PHASE.fullmatch(message)
    return (found["name"], float(found["milliseconds"]) * 1e3, int(found["nodes"])) if found else None


def place(message: str) -> tuple[str, int] | None:
    """The first source line that a message names."""
    found = _PLACE.search(message)
    return (found[1] or found[3], int(found[2] or found[4])) if found else None
