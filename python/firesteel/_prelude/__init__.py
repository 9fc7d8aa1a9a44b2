"""The prelude: Python code that Firesteel's interpreter runs in place of complex instructions and native functions.

Native code hides what it reads and calls from the recorder, so such a function gets a *stand-in*. For example,
`sum(items)` is recorded by interpreting `functions.sum_`, whose reads and calls are seen like those of the user's code.

The globals of these modules never change, and are read without guards. Their frames are left out of tracebacks.
"""

import builtins
import importlib
import types
from typing import Any

from firesteel import _core
from firesteel._prelude import (
    basics,
    copying,
    functions,
    instructions,
    iteration,
    methods,
    native,
    numbers,
    protocols,
    silence,
)
from firesteel._prelude.pytorch import (
    arrays,
    backward,
    checkpoints,
    collectives,
    composites,
    control_flow,
    flex,
    handlers,
    jagged,
    launches,
    operators,
    roles,
    segments,
    tensors,
    transforms,
)
from firesteel._prelude.pytorch import functions as custom_functions

MODULES = (
    *(basics, copying, functions, instructions, iteration, methods, native, numbers, protocols, silence),
    *(backward, checkpoints, collectives, composites, control_flow, custom_functions, operators, roles),
    *(segments, tensors),
    *(arrays, flex, handlers, jagged, launches, transforms),
)


def _collect_names() -> dict[str, Any]:
    libraries = "_thread abc collections contextvars functools gc itertools math operator sys types warnings weakref"
    found: dict[str, Any] = {name: importlib.import_module(name) for name in libraries.split()}
    natives = _core.cached_result, _core.cached_setting, _core.copy_set_table, _core.global_flags, _core.repeat_hit
    found |= {native.__name__: native for native in (*natives, _core.generator, builtins)}
    for module in MODULES:
        for name, value in vars(module).items():
            is_own_module = isinstance(value, types.ModuleType) and value in MODULES
            if not name.startswith("__") and not is_own_module:
                found[name] = value
    return found


NAMES = _collect_names()
"""Everything that the interpreter and saved recordings can look up by name."""
