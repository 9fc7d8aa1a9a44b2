//! Every private Python name of PyTorch that Firesteel uses, from Rust or from Python.
//!
//! Many are needed only on rare paths, so all are checked when Firesteel loads. The C++ symbols are
//! in the files of `shim`, and the offsets in `shim/offsets.rs`. The Python functions that the
//! recorder treats specially are in `python/firesteel/_prelude/pytorch/roles.py`, which checks them itself.

use pyo3::prelude::*;

/// Each row gives a path in `torch`, and some of the attributes that the object there must have.
const REQUIRED: &[(&str, &str)] = &[
    ("", "_assert_async _check _check_index _check_value _is_all_true _safe_softmax _softmax"),
    (
        "_C",
        "_DisableAutocast _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set _storage_address \
         _DisableTorchDispatch _FunctionBase _InferenceMode _SDPBackend _SetExcludeDispatchKeyGuard _VariableFunctions \
         _accelerator_getDeviceIndex _are_functorch_transforms_active _current_autograd_node \
         _current_graph_task_id _disabled_torch_function_impl _dispatch_dump _dispatch_has_kernel \
         _dispatch_has_kernel_for_dispatch_key _dispatch_keys _fft _get_dispatch_stack_at \
         _enter_dual_level _exit_dual_level _get_default_device \
         _get_function_stack_at _is_torch_function_all_disabled \
         _is_torch_function_enabled _pop_torch_function_stack _push_on_torch_function_stack \
         _set_fwd_grad_enabled DisableTorchFunctionSubclass \
         _get_tracing_state _group_tensors_by_device_and_dtype _has_torch_function \
         _has_torch_function_unary _has_torch_function_variadic _is_multithreading_enabled \
         _is_torch_function_mode_enabled _is_tracing _jit_get_schemas_for_operator \
         _jit_resolve_packet _len_torch_dispatch_stack _len_torch_function_stack _linalg \
         _log_api_usage_once _parse_dispatch_key _pop_torch_dispatch_stack \
         _push_on_torch_dispatch_stack _set_grad_enabled _set_multithreading_enabled \
         _set_sdp_use_cudnn _set_sdp_use_flash _set_sdp_use_math _set_sdp_use_mem_efficient \
         _set_storage_data_ptr_access_error_msg _special _will_engine_execute_node \
         DisableTorchFunction DispatchKey DispatchKeySet TensorBase",
    ),
    (
        "_C._autograd",
        "_get_current_graph_task_keep_graph _get_sequence_nr _pop_saved_tensors_default_hooks \
         _push_saved_tensors_default_hooks _saved_tensors_hooks_set_tracing \
         _saved_tensors_hooks_disable _saved_tensors_hooks_enable \
         _saved_tensors_hooks_get_disabled_error_message \
         _top_saved_tensors_default_hooks _unsafe_set_version_counter",
    ),
    ("_C._autograd.SavedTensor", "data unpack_hook"),
    ("_C._dynamo.compiled_autograd", "clear_cache set_autograd_compiler set_verbose_logger"),
    ("_C._FunctionBase", "_raw_saved_tensors apply maybe_clear_saved_tensors"),
    ("_C._functions.AccumulateGrad", "_input_metadata _sequence_nr"),
    ("_C._functions.CopySlices", "_wrapped_node"),
    (
        "_C._functorch",
        "_add_batch_dim _grad_decrement_nesting _grad_increment_nesting _jvp_decrement_nesting \
         _jvp_increment_nesting _remove_batch_dim _unwrap_for_grad _vmap_decrement_nesting \
         _vmap_increment_nesting _wrap_for_grad get_inplace_requires_grad_allowed get_unwrapped \
         is_batchedtensor is_functorch_wrapped_tensor is_gradtrackingtensor maybe_current_level \
         maybe_get_level peek_interpreter_stack pop_dynamic_layer_stack_and_undo_to_depth \
         set_inplace_requires_grad_allowed",
    ),
    ("_C._nn", "_parse_to one_hot"),
    ("_C._profiler", "_RecordFunctionFast"),
    ("_library.autograd", "Info"),
    ("_library.custom_ops", "CustomOpDef OPDEFS"),
    ("_library.simple_registry.singleton", "_data"),
    ("_library.utils", "can_generate_trivial_fake_impl"),
    ("_ops", "OperatorBase OpOverload OpOverloadPacket"),
    ("autograd.forward_ad", "_current_level"),
    ("autograd.function", "_SingleLevelFunction"),
    ("autograd.graph", "_engine_run_backward"),
    ("autograd.Variable._execution_engine", "is_checkpoint_valid run_backward"),
    ("default_generator", "_cdata"),
    ("distributions.utils", "_lazy_property_and_property"),
    ("library", "_impls"),
    ("nn.Module", "_call_impl _wrapped_call_impl"),
    ("ops.aten", "_to_copy _unsafe_view"),
    ("ops.aten.clone", "_qualified_op_name"),
    (
        "ops.aten.clone.default",
        "_name _namespace _op _op_dk _opname _overloadname _overloadpacket _schema",
    ),
    (
        "Tensor",
        "_backward_hooks _base _cdata _make_wrapper_subclass _post_accumulate_grad_hooks _version",
    ),
    ("utils._pytree", "tree_flatten tree_leaves tree_map_only tree_structure tree_unflatten"),
];

/// Private names that cannot be checked at load time. They belong to objects that only the user's
/// program creates, to modules that it may never import, or only to some builds. A missing name
/// raises where it is used, and that call falls back to eager.
pub const FOUND_IN_USE: &str = "_abstract_fn _aten_override_libs _backend_fns _backward_fn _CachedTorchDispatchMode _CachingTorchDispatchMode _c10d_functional \
    _checkpoint_without_reentrant_generator _create_work_from_future _cuspy_external_id _distributed_c10d \
    _forward_cls _higher_order_ops _init_fn _is_fake_tensor _is_in_bad_fork _lengths _lib _maybe_max_seqlen _maybe_min_seqlen _metadata_cache _offsets _ragged_idx _values \
    _op_impls _opoverload _override_libs _parameters _setup_context_fn \
    _StopRecomputationError _torch_dispatch_fns _world";

/// The full names of the required attributes that this PyTorch lacks.
pub fn missing(torch: &Bound<'_, PyAny>) -> Vec<String> {
    let mut missing = Vec::new();
    for (path, names) in REQUIRED {
        let mut steps = path.split('.').filter(|step| !step.is_empty());
        let owner = steps.try_fold(torch.clone(), |outer, step| outer.getattr(step));
        for name in names.split_whitespace() {
            if !owner.as_ref().is_ok_and(|owner| owner.hasattr(name).unwrap_or(false)) {
                missing.push(format!("torch.{path}.{name}").replace("..", "."));
            }
        }
    }
    missing
}
