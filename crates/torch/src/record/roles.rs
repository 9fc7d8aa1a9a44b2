//! The role of each of PyTorch's callables in a recording.
//! `python/firesteel/_prelude/pytorch/roles.py` assigns the roles, and this module looks them up by
//! identity or by qualified name.

use firesteel_capture::object::{Obj, chars, dict_item, id, items};
use firesteel_capture::{Code, prelude};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;

#[pyclass(
    frozen,
    eq,
    hash,
    from_py_object,
    rename_all = "SCREAMING_SNAKE_CASE",
    module = "firesteel._core"
)]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Role {
    /// A torch call.
    Operator,
    /// `__call__` of an operator of `torch.ops`.
    OperatorObject,
    /// Reads what the guard on the thread's state covers.
    ThreadState,
    /// Reads any other setting, which a guard then reads again.
    State,
    /// Reads a setting of outside objects, such as a process group's size, so a guard can repeat
    /// the call.
    Query,
    /// Returns the same result in every call, which becomes an assumed constant.
    Constant,
    /// A function with no side effects, such as `promote_types`.
    Pure,
    /// Turns grad mode on or off.
    GradMode,
    /// Changes a setting that the steps' modes account for.
    Setting,
    /// Decrements autocast's nesting depth.
    LeaveAutocast,
    /// Makes an object that only holds its arguments.
    Holder,
    /// Asks whether `__torch_function__` applies.
    Overrides,
    /// Uses the stack of function modes, or says whether `__torch_function__` is disabled.
    HandlerState,
    /// A context manager that disables `__torch_function__`, or one of its methods.
    HandlerSwitch,
    /// The constructor of `torch.Size`.
    Size,
    IsCompiling,
    /// True under `firesteel.export`, and otherwise like [`Role::Constant`].
    IsExporting,
    /// An explicit `graph_break()`.
    Break,
    /// A function that is marked with `disable`.
    Disabled,
    /// Disables a function, but not those that it calls.
    DisabledAlone,
    /// Wraps a function for the sake of another compiler.
    Wrapper,
    /// PyTorch's Python entry to the autograd engine, as `backward()` and `autograd.grad` call it.
    Backward,
    /// A backward pass that is compiled on its own, at a graph break.
    BackwardApart,
    /// A run of the autograd engine that becomes a step of the Trace.
    Engine,
    /// A step whose effects are unknown, such as a function marked with `allow_in_graph`.
    Foreign,
    Checkpoint,
    CheckpointPolicy,
    EnterCheckpoint,
    LeaveCheckpoint,
    /// The implementation of a `torch.func` transform.
    Transform,
    /// Enters or leaves a transform's level, or wraps or unwraps a tensor.
    TransformStep,
    /// Reads a transform's state. Outside one it is an opaque call.
    InTransform,
    /// A function of NumPy that has a translation to torch calls.
    ArrayFunction,
    /// A function of NumPy that makes an array from numbers.
    ArrayConstructor,
    TensorOfArray,
    /// Makes an array for the tensor that is its first argument.
    ArrayOfTensor,
    /// Makes an array for that tensor by a call of NumPy, which follows it in the arguments.
    ArrayView,
    /// Makes an array that has been made for a tensor stay on that tensor's memory.
    ShareArray,
    BeginDryRun,
    EndDryRun,
    IsDryRun,
    /// A method that puts a gradient hook on a tensor.
    Hook,
    /// `torch.Generator`, or its `manual_seed`.
    Generator,
    /// `firesteel.compile` or `torch.compile`.
    Compile,
    /// Runs uncompiled between two segments, without counting as a graph break.
    Apart,
    /// Like `Apart`, for the call in its arguments, which is counted and logged as left to eager.
    Eager,
    /// Gives the dense values of a jagged tensor, and a tensor from outside with the same offsets.
    JaggedParts,
    /// Makes a jagged tensor from those two.
    Jagged,
    /// A launch of the user's Triton kernel.
    Launch,
    /// Is never inlined, and runs as an opaque call.
    Refused,
    /// Makes the parameters of a lazy module.
    Setup,
    /// `zero_grad` of a module or an optimizer.
    ZeroGrad,
}

#[derive(FromPyObject)]
pub enum Treatment {
    Role(Role),
    /// A function of the prelude, which is interpreted in its place.
    StandIn(Py<PyAny>),
}

pub struct Roles {
    /// Keyed by `id`. Each entry holds its callable, so that the `id` is not reused.
    by_identity: FxHashMap<usize, (Treatment, Py<PyAny>)>,
    by_name: FxHashMap<String, Treatment>,
    forward_mode: Py<PyAny>,
}

static ROLES: PyOnceLock<Roles> = PyOnceLock::new();

/// Must succeed before anything is recorded.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    ROLES.get_or_try_init(py, || Roles::load(py)).map(drop)
}

pub fn roles(py: Python<'_>) -> &'static Roles {
    ROLES.get(py).expect("the roles have been prepared")
}

impl Roles {
    fn load(py: Python<'_>) -> PyResult<Self> {
        prelude::prepare(py)?;
        if firesteel_libtorch::is_untested() {
            firesteel_libtorch::require(
                &prelude::get(py, "missing_functions").call0()?.extract::<Vec<String>>()?,
            );
        }
        let mut by_identity = FxHashMap::default();
        for pair in prelude::get(py, "roles_by_identity").call0()?.try_iter()? {
            let (callee, treatment): (Obj<'_>, Treatment) = pair?.extract()?;
            by_identity.insert(id(&callee), (treatment, callee.unbind()));
        }
        let mut by_name = FxHashMap::default();
        for (name, treatment) in prelude::get(py, "PYTHON_ROLES").cast_into::<PyDict>()? {
            by_name.insert(chars(&name).into(), treatment.extract()?);
        }
        Ok(Roles { by_identity, by_name, forward_mode: prelude::get(py, "FORWARD_MODE").unbind() })
    }

    pub fn of(&self, callee: &Obj<'_>) -> Option<&Treatment> {
        self.by_identity.get(&id(callee)).map(|(role, _)| role)
    }

    pub fn of_code(&self, code: &Code) -> Option<&Treatment> {
        let is_listed =
            ["torch", "firesteel", "triton"].iter().any(|package| code.module.starts_with(package));
        let role = is_listed
            .then(|| self.by_name.get(&format!("{} {}", code.module, code.qualified_name)))?;
        // In `torch.distributed.tensor`, nearly every line would be a graph break. Higher-order
        // operators rely on Dynamo to find the tensors that their bodies capture, which would
        // otherwise get no gradients.
        let is_refused = ["torch.distributed.tensor.", "torch._higher_order_ops."]
            .iter()
            .any(|it| code.module.starts_with(it));
        role.or(is_refused.then_some(&Treatment::Role(Role::Refused)))
    }

    /// Whether forward-mode differentiation is on. Its dual tensors look like plain ones.
    pub fn in_forward_mode(&self, py: Python<'_>) -> bool {
        let place = items(self.forward_mode.bind(py));
        dict_item(&place[0], &place[1])
            .is_some_and(|level| level.extract::<i64>().is_ok_and(|level| level >= 0))
    }
}
