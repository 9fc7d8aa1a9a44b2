"""The interpreter finds the prelude's functions by their bare names."""

import types

from firesteel import _prelude


def test_no_name_hides_another():
    for module in _prelude.MODULES:
        for name, value in vars(module).items():
            if not name.startswith("__") and not isinstance(value, types.ModuleType):
                assert _prelude.NAMES[name] is value, f"{module.__name__}.{name}"
