"""The private PyTorch names that compiled autograd needs."""

import contextlib
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

_C: Any = torch._C
_Variable: Any = torch.autograd.Variable

ENGINE = _Variable._execution_engine


def install_engine(engine: object) -> None:
    """Makes `backward` and `grad` call `engine.run_backward`."""
    _Variable._execution_engine = engine


@contextlib.contextmanager
def compiler_hook(compiler: Callable[[], object], on_miss: Callable[[str], None] | None) -> Iterator[None]:
    """The engine shows each new graph to a `compiler()`, and then calls what that gave it in place of the nodes."""
    previous = _C._dynamo.compiled_autograd.set_autograd_compiler(compiler, False)
    logger = on_miss and types.SimpleNamespace(debug=on_miss)  # The engine keeps no reference to it.
    _C._dynamo.compiled_autograd.set_verbose_logger(logger)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _C._dynamo.compiled_autograd.set_verbose_logger(None)
        _C._dynamo.compiled_autograd.set_autograd_compiler(*previous)


@contextlib.contextmanager
def standing_in_for(nodes: Container[Any]) -> Iterator[None]:
    """Tells hooks that the present pass runs these nodes. `register_multi_grad_hook` waits for just those that do."""
    ask_engine, task = _C._will_engine_execute_node, _C._current_graph_task_id()
    _C._will_engine_execute_node = lambda node: (
        node in nodes if _C._current_graph_task_id() == task else ask_engine(node)
    )
    try:
        yield
    finally:
        _C._will_engine_execute_node = ask_engine


def forget_graphs() -> None:
    _C._dynamo.compiled_autograd.clear_cache()


def has_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active())


def push_mode(mode: object) -> None:
    _C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    _C._pop_torch_dispatch_stack(None)


def without_modes() -> Any:
    return _C._DisableTorchDispatch()


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def takes_list(context: Any) -> bool:
    """Whether its `backward` takes all the gradients in one list."""
    return bool(getattr(context._forward_cls, "boxed_grads_call", False))


def backward_of(context: Any) -> Callable[..., Any]:
    """The user's `backward`, or its other name `vjp`."""
    function, base = context._forward_cls, torch.autograd.Function
    backward: Callable[..., Any] = function.backward if function.vjp is base.vjp else function.vjp
    return backward
