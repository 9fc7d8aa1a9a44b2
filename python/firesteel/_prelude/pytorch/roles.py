"""The tables that say how the recorder treats each of PyTorch's callables.

A callable that is not listed is inlined if it is Python, and is a graph break if it is native. A listed one has a
`Role`, which `crates/torch/src/record/roles.rs` explains, or a stand-in that the interpreter runs in its place.
"""

from __future__ import annotations

import math
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from firesteel._core import Role
from firesteel._prelude.pytorch import (
    arrays,
    backward,
    checkpoints,
    collectives,
    control_flow,
    flex,
    functions,
    handlers,
    jagged,
    launches,
    operators,
    segments,
    transforms,
)

Treatment = Role | Callable[..., Any]

COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
NATIVE_CALLABLES = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
QUESTION_PREFIXES = ("_get_", "get_", "_is_", "is_", "_has_")
LEGACY_CONSTRUCTORS = {
    torch.Tensor: None,
    torch.FloatTensor: torch.float32,
    torch.DoubleTensor: torch.float64,
    torch.LongTensor: torch.int64,
}

# Native callables, by their attribute paths in `torch._C`.
NATIVE_ROLES = {
    Role.THREAD_STATE: """is_grad_enabled is_inference_mode_enabled get_default_dtype _is_tracing _get_tracing_state
        _are_functorch_transforms_active _len_torch_dispatch_stack _log_api_usage_once
        _functorch.peek_interpreter_stack""",
    Role.PURE: "_VariableFunctions.promote_types _VariableFunctions.can_cast _nn._parse_to",
    Role.GRAD_MODE: "_set_grad_enabled",
    Role.SETTING: """set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled autocast_increment_nesting
        clear_autocast_cache _InferenceMode.__enter__.__func__ _InferenceMode.__exit__.__func__
        _autograd._saved_tensors_hooks_disable _autograd._saved_tensors_hooks_enable""",
    Role.STATE: "_autograd._saved_tensors_hooks_get_disabled_error_message",
    Role.LEAVE_AUTOCAST: "autocast_decrement_nesting",
    Role.HOLDER: "_InferenceMode",
    Role.OVERRIDES: "_has_torch_function _has_torch_function_unary _has_torch_function_variadic",
    Role.HANDLER_STATE: """_push_on_torch_function_stack _pop_torch_function_stack _get_function_stack_at
        _len_torch_function_stack _is_torch_function_mode_enabled _is_torch_function_enabled
        _is_torch_function_all_disabled""",
    Role.HANDLER_SWITCH: """DisableTorchFunction DisableTorchFunction.__enter__ DisableTorchFunction.__exit__
        DisableTorchFunctionSubclass DisableTorchFunctionSubclass.__enter__ DisableTorchFunctionSubclass.__exit__""",
    Role.SIZE: "Size",
    Role.TRANSFORM_STEP: """_functorch._vmap_increment_nesting _functorch._vmap_decrement_nesting
        _functorch._grad_increment_nesting _functorch._grad_decrement_nesting _functorch._jvp_increment_nesting
        _functorch._jvp_decrement_nesting _functorch._add_batch_dim _functorch._remove_batch_dim
        _functorch._wrap_for_grad _functorch._unwrap_for_grad _functorch.set_inplace_requires_grad_allowed
        _enter_dual_level _exit_dual_level _set_fwd_grad_enabled""",
    Role.IN_TRANSFORM: """_functorch.get_inplace_requires_grad_allowed _functorch.is_batchedtensor
        _functorch.is_functorch_wrapped_tensor _functorch.maybe_get_level _functorch.maybe_current_level""",
}


def roles_by_identity() -> Iterator[tuple[object, Treatment]]:
    """Pairs of a callable and its treatment. Later pairs replace earlier ones.

    A dictionary would lose `mm`, because two names of one C function compare equal.
    """
    native: Any = torch._C
    for space in native._VariableFunctions, native._nn, native._fft, native._linalg, native._special, native.TensorBase:
        members = (getattr(space, name) for name in dir(space) if name not in vars(object) or name in COMPARISONS)
        yield from ((member, Role.OPERATOR) for member in members if isinstance(member, NATIVE_CALLABLES))
    for name, member in vars(native).items():
        if isinstance(member, types.BuiltinFunctionType) and name.startswith(QUESTION_PREFIXES):
            yield member, Role.STATE
    for role, paths in NATIVE_ROLES.items():
        yield from ((operator.attrgetter(path)(native), role) for path in paths.split())
    yield from ((member, operators.resampler(name)) for name, member in vars(native._nn).items() if "upsample_" in name)
    if hasattr(native, "_is_fake_tensor"):  # Older releases lack it.
        yield native._is_fake_tensor, lambda tensor: False
    others: dict[object, Treatment] = {
        native._nn.one_hot: operators.one_hot,
        native._group_tensors_by_device_and_dtype: operators.group_by_device_and_dtype,
        torch.autograd.Variable: operators.variable,
        **{cls: operators.legacy_constructor(cls, dtype) for cls, dtype in LEGACY_CONSTRUCTORS.items()},
        torch.device.__enter__: handlers.enter_device,
        torch.device.__exit__: handlers.leave_device,
        torch.Size.numel: lambda size: math.prod(size),
        torch.distributions.utils._lazy_property_and_property: Role.CONSTANT,
        backward.capture_backward: Role.BACKWARD_APART,
        backward.run_engine: Role.ENGINE,
        checkpoints.enter_checkpoint: Role.ENTER_CHECKPOINT,
        checkpoints.saved_operators: Role.CHECKPOINT_POLICY,
        checkpoints.leave_checkpoint: Role.LEAVE_CHECKPOINT,
        collectives.communicate: Role.REFUSED,
        collectives.group_name: Role.QUERY,
        collectives.reduction_name: Role.QUERY,
        functions.FUNCTION_APPLY: functions.apply_function,
        functions.apply_natively: Role.REFUSED,
        functions.attach_backward: Role.FOREIGN,
        functions.allocate_function: Role.HOLDER,
        control_flow.begin_dry_run: Role.BEGIN_DRY_RUN,
        control_flow.end_dry_run: Role.END_DRY_RUN,
        control_flow.is_dry_run: Role.IS_DRY_RUN,
        torch.Generator: Role.GENERATOR,
        torch.Generator.manual_seed: Role.GENERATOR,
        torch.Tensor.retain_grad: Role.HOOK,
        flex.key_ranges: Role.QUERY,
        jagged.jagged: Role.JAGGED,
        jagged.jagged_parts: Role.JAGGED_PARTS,
        launches.launch_kernel: Role.LAUNCH,
        launches.plan_launch: Role.QUERY,
        segments.apart: Role.APART,
        segments.eagerly: Role.EAGER,
        transforms.enter_transform: Role.TRANSFORM_STEP,
        transforms.leave_transform: Role.TRANSFORM_STEP,
    }
    yield from others.items()
    if arrays.HAS_NUMPY:
        yield from dict.fromkeys(arrays.TRANSLATIONS, Role.ARRAY_FUNCTION).items()
        yield from dict.fromkeys(arrays.CONSTRUCTORS, Role.ARRAY_CONSTRUCTOR).items()
        others = {
            arrays.tensor_of: Role.TENSOR_OF_ARRAY,
            arrays.array_of: Role.ARRAY_OF_TENSOR,
            arrays.array_on: Role.ARRAY_OF_TENSOR,
            arrays.array_view: Role.ARRAY_VIEW,
            arrays.share_array: Role.SHARE_ARRAY,
            arrays.float_errors: Role.STATE,
            arrays.numpy.ndarray.__len__: arrays.array_length,
            torch.Tensor.numpy: arrays.to_numpy,
            torch.from_numpy: arrays.from_numpy,
        }
        yield from others.items()


# Python functions, by module and qualified name, so that building this table imports no module.
PYTHON_ROLES: dict[str, Treatment] = {
    "torch.compiler is_compiling": Role.IS_COMPILING,
    "torch.compiler is_dynamo_compiling": Role.IS_COMPILING,
    "torch._dynamo.decorators graph_break": Role.BREAK,
    "firesteel._controls graph_break": Role.BREAK,
    "torch._dynamo.eval_frame DisableContext.__call__.<locals>._fn": Role.DISABLED,
    "torch._dynamo.external_utils get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper": (
        Role.DISABLED_ALONE
    ),
    "firesteel._controls disable.<locals>.disabled_alone": Role.DISABLED_ALONE,
    "firesteel._controls disable.<locals>.disabled": Role.DISABLED,
    "torch._compile _disable_dynamo.<locals>.inner": Role.WRAPPER,
    "torch._dynamo.eval_frame _TorchDynamoContext.__call__.<locals>.compile_wrapper": Role.WRAPPER,
    "torch._ops OpOverload.__call__": Role.OPERATOR_OBJECT,
    "torch._ops OpOverloadPacket.__call__": Role.OPERATOR_OBJECT,
    "torch._ops _Ops.__getattr__": Role.CONSTANT,
    "torch._ops _OpNamespace.__getattr__": Role.CONSTANT,
    "torch._ops OpOverloadPacket.__getattr__": Role.CONSTANT,
    "torch.compiler is_exporting": Role.IS_EXPORTING,
    "torch.cuda is_available": Role.CONSTANT,
    "torch.cuda device_count": Role.CONSTANT,
    "torch.cuda is_bf16_supported": Role.CONSTANT,
    "torch.cuda current_device": Role.STATE,
    "torch.cuda.graphs is_current_stream_capturing": Role.STATE,
    "torch.xpu is_available": Role.CONSTANT,
    "torch.accelerator current_accelerator": Role.CONSTANT,
    "torch.accelerator is_available": Role.CONSTANT,
    "torch.autograd.graph _engine_run_backward": Role.BACKWARD,
    "torch.nn.modules.module Module.zero_grad": Role.ZERO_GRAD,
    "torch.optim.optimizer Optimizer.zero_grad": Role.ZERO_GRAD,
    "torch.utils.checkpoint checkpoint": Role.CHECKPOINT,
    "torch._tensor Tensor.register_hook": Role.HOOK,
    "torch._tensor Tensor.register_post_accumulate_grad_hook": Role.HOOK,
    "torch.utils.hooks RemovableHandle.remove": Role.APART,
    "firesteel._compile compile": Role.COMPILE,
    "firesteel._install _routed_compile.<locals>.compile": Role.COMPILE,
    "torch compile": Role.COMPILE,
    "torch._tensor Tensor.__repr__": Role.REFUSED,
    "torch._tensor Tensor.__deepcopy__": Role.REFUSED,
    "torch.nn.parameter Parameter.__new__": Role.REFUSED,
    "torch.nn.modules.module Module._apply": Role.REFUSED,
    "torch.utils.hooks BackwardHook._apply_on_tensors": Role.REFUSED,
    "torch.nn.modules.lazy LazyModuleMixin._infer_parameters": Role.SETUP,
    "torch.distributed._functional_collectives _maybe_wrap_tensor": collectives.awaited,
    "torch.distributed._functional_collectives _resolve_group": Role.QUERY,
    "torch.distributed._functional_collectives _resolve_group_name": Role.QUERY,
    "torch.distributed._functional_collectives _group_or_group_name": Role.QUERY,
    "torch.distributed.distributed_c10d _get_group_size_by_name": Role.QUERY,
    "torch.distributed.distributed_c10d get_rank": Role.QUERY,
    "torch.distributed.distributed_c10d get_world_size": Role.QUERY,
    "torch.distributed.distributed_c10d all_reduce": collectives.all_reduce,
    "torch.distributed.fsdp._fully_shard._fsdp_common _dynamo_disable.<locals>.wrapper": Role.REFUSED,
    "torch.nn.parallel.distributed DistributedDataParallel._pre_forward": Role.REFUSED,
    "torch.nn.parallel.distributed DistributedDataParallel._post_forward": Role.REFUSED,
    "torch.random manual_seed": Role.REFUSED,
    "triton.runtime.jit KernelInterface.__getitem__": launches.with_grid,
    "triton.runtime.jit KernelInterface.__getitem__.<locals>.<lambda>": Role.REFUSED,
    "torch._functorch.utils unwrap_dead_wrappers": lambda args: args,
    "torch._functorch.vmap vmap_impl": Role.TRANSFORM,
    "torch._functorch.eager_transforms grad_and_value_impl": Role.TRANSFORM,
    "torch._functorch.eager_transforms _vjp_with_argnums": Role.TRANSFORM,
    "torch._functorch.eager_transforms _jvp_with_argnums": Role.TRANSFORM,
    "torch._functorch.predispatch lazy_load_decompositions": Role.CONSTANT,
    "torch.autograd.forward_ad _maybe_load_decompositions": Role.CONSTANT,
    "torch._dynamo.compiled_autograd _disable": transforms.change_nothing,
    "torch.nn.attention.flex_attention flex_attention": flex.flex_attention,
    "firesteel.compiled_autograd._steps accumulate_in_node": Role.APART,
    "torch.nn.attention _sdpa_kernel": Role.APART,
    "torch.nn.attention _cur_sdpa_kernel_backends": Role.APART,
    "torch._higher_order_ops.cond cond": control_flow.cond,
    "torch._higher_order_ops.while_loop while_loop": control_flow.while_loop,
    "torch._higher_order_ops.scan scan": control_flow.scan,
    "torch._higher_order_ops.associative_scan associative_scan": control_flow.associative_scan,
    "torch._higher_order_ops.map map": control_flow.map_slices,
    "torch.fx.experimental.symbolic_shapes expect_true": lambda condition, skip=0: condition,
    "torch _check_with": operators.check_with,
    "torch _check_tensor_all_with": operators.check_all_with,
    "torch.distributions.distribution _all_true_or_runtime_assert": operators.holds_everywhere,
    "torch.autograd.profiler record_function.__init__": operators.name_range,
    "torch.autograd.profiler record_function.__enter__": operators.skip_range,
    "torch.autograd.profiler record_function.__exit__": operators.leave_range,
    # Once `torch.compile` has run, Dynamo tags each new module. Only Dynamo reads the tags.
    "torch._dynamo.mutation_guard GenerationTracker.tag": operators.do_nothing,
    "torch._dynamo.mutation_guard _GenerationTracker.tag": operators.do_nothing,
    "torch.optim.optimizer Optimizer._accelerator_graph_capture_health_check": operators.do_nothing,
}


def missing_functions() -> list[str]:
    """The listed functions that this PyTorch lacks. A renamed function would otherwise lose its role unnoticed."""
    pairs = [key.split() for key in PYTHON_ROLES if key.startswith("torch")]
    return [f"{module}.{path}" for module, path in pairs if not _is_defined(module, path)]


def _is_defined(module: str, path: str) -> bool:
    """Whether `module` defines `path`. If it is not imported, its source is searched, since importing can be slow."""
    outer = path.partition(".<locals>")[0]
    if module in sys.modules:
        found: Any = sys.modules[module]
        for name in outer.split("."):
            found = getattr(found, name, None)
        return found is not None
    stem = Path(torch.__file__).parent.parent.joinpath(*module.split("."))
    files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.exists()]
    source = files[0].read_text(encoding="utf-8") if files else ""
    return all(re.search(rf"(def|class) {name}\b|^{name} = ", source, re.MULTILINE) for name in outer.split("."))
