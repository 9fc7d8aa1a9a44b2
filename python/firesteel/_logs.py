"""Sends the compiler's logs, which are off by default, through `logging`."""

import logging
import os

from firesteel import _core

_logger = logging.getLogger("firesteel")


def emit(name: str, message: str, compile_id: int = 0) -> None:
    _logger.getChild(name).debug("\n".join(f"[{name}] {line}" for line in message.splitlines()))


def enable_from_environment() -> None:
    names = [name.strip().lstrip("+") for name in os.environ.get("FIRESTEEL_LOGS", "").split(",") if name.strip()]
    if names:
        _logger.setLevel(logging.DEBUG)
        _logger.addHandler(logging.StreamHandler())
        _logger.propagate = False
        _core.enable_logs(names)
