"""`export` and `load`. The other modules are imported on first use, which keeps `import firesteel` quick.

| Module | Job |
|---|---|
| `trees`, `signature` | Nested arguments and results; the sizes that are free, from `dynamic_shapes` |
| `programs` | The same for an `ExportedProgram` |
| `subject`, `state` | Calls the model at any sizes, and leaves its state as it was |
| `variants` | Lowers one call to a graph |
| `coverage` | Finds the sizes at which the model needs another graph |
| `assembly`, `checking` | Makes the model of those graphs, and compares it with eager |
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from firesteel import _core

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export(
    model: "Callable[..., Any] | ExportedProgram",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> _core.ExportedModel:
    """Export a model for inference, to run without PyTorch. The result can be called, and has `save(path)`.

    Args:
        model: A module, a function, or an `ExportedProgram`, which brings its own example and free sizes.
        args, kwargs: An example call. Whatever is not a tensor is fixed at its value here.
        dynamic_shapes: The sizes that may differ between calls, as for `torch.export.export`.

    Raises:
        GraphBreakError: The model does something that cannot be exported. The message has its line.
    """
    from firesteel._export.assembly import export_model

    return export_model(model, args, kwargs, dynamic_shapes)


def load(path: str | os.PathLike[str]) -> _core.ExportedModel:
    """Load an exported model, as a callable on tensors that runs on PyTorch's threads."""
    from firesteel._export import tensors

    return _core.load_model(path, tensors)
