"""Gives the extension module access to the Python modules that it calls.

The extension knows each module only by its key in `_MODULES`.
"""

import importlib
import types

from firesteel import _core

_MODULES = {
    "prelude": "_prelude",
    "logs": "_logs",
    "dynamo": "_dynamo",
    "gpu": "_gpu",
    "accelerator_generators": "_gpu.generators",
    **{
        name: f"_torch.{name}"
        for name in "checkpoint_errors custom eager_checkpoint expansions fx_graphs journal op_info probes".split()
        + "recurrence repairs second_order tape undo user_code".split()
    },
}


def _load(name: str) -> types.ModuleType:
    """Imports a module when it is first needed, which keeps `import firesteel` quick."""
    return importlib.import_module(f"firesteel.{_MODULES[name]}")


def register_with_core() -> None:
    _core.start(_load)
