//! Wrappers around PyTorch's private Python API. [`crate::names`] lists every name that they use.

mod autograd;
mod fakes;
mod modes;
mod operators;

use firesteel_capture::object::Obj;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub use self::autograd::*;
pub use self::fakes::*;
pub use self::modes::*;
pub use self::operators::*;

/// Defines a cached accessor for the object at each dotted path in `torch`.
macro_rules! objects {
    ($($visibility:vis $name:ident = $path:literal;)*) => {$(
        $visibility fn $name(py: Python<'_>) -> PyResult<&Obj<'_>> {
            static OBJECT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let find = || $path.split('.').try_fold(py.import("torch")?.into_any(), |outer, name| outer.getattr(name));
            Ok(OBJECT.get_or_try_init(py, || find().map(Bound::unbind))?.bind(py))
        }
    )*};
}

objects! {
    pub sym_int = "SymInt";
    pub sym_float = "SymFloat";
    pub cpu_generator = "default_generator";
    pub gradient_edge = "autograd.graph.GradientEdge";
    pub run_backward = "autograd.Variable._execution_engine.run_backward";
    pub(crate) core = "_C";
    pub(crate) autograd = "_C._autograd";
    make_wrapper = "Tensor._make_wrapper_subclass";
    forbid_data = "_C._set_storage_data_ptr_access_error_msg";
    push_mode = "_C._push_on_torch_dispatch_stack";
    pop_mode = "_C._pop_torch_dispatch_stack";
    top_hooks = "_C._autograd._top_saved_tensors_default_hooks";
    push_hooks = "_C._autograd._push_saved_tensors_default_hooks";
    pop_hooks = "_C._autograd._pop_saved_tensors_default_hooks";
    keeps_graph = "_C._autograd._get_current_graph_task_keep_graph";
    peek_sequence_number = "_C._autograd._get_sequence_nr";
    runs_whole_graph = "autograd.Variable._execution_engine.is_checkpoint_valid";
    will_run_node = "_C._will_engine_execute_node";
    running_node = "_C._current_autograd_node";
    set_compiler = "_C._dynamo.compiled_autograd.set_autograd_compiler";
    function_base = "_C._FunctionBase";
    python_kernels = "library._impls";
    composite_key = "_C.DispatchKey.CompositeExplicitAutograd";
    overload_type = "_ops.OpOverload";
    packet_type = "_ops.OpOverloadPacket";
}
