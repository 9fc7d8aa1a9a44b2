//! The interface between the recorder and the tensor library, which keeps this crate independent of
//! PyTorch. Also has the options of a compiled function.

use pyo3::prelude::*;
use pyo3::types::PyType;

use super::Recorder;
use crate::code::Code;
use crate::guard::TensorGuard;
use crate::kind::Kind;
use crate::machine::{Flow, Outcome};
use crate::object::{Arguments, Obj};
use crate::recording::ThreadState;
use crate::trace::{Backend, Modes, TensorFacts};
use std::any::Any;
use std::sync::Arc;

/// Why a thread's calls must run natively for now.
#[derive(Clone, Copy, PartialEq)]
pub enum Interception {
    /// The compiler itself is intercepting the calls, so there is nothing to tell the user.
    Own,
    /// The cause, as in "a dispatch mode is active".
    Other(&'static str),
}

/// The outcome of offering a call to a handler. `None` means that it does not know the callee.
pub type Handled<'py> = Outcome<'py, Option<Flow<'py>>>;

/// The part of a recording that makes a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Guard,
    AssumedConstant,
    Step,
    Plan,
}

/// The settings of one compiled function.
#[derive(Clone)]
pub struct Options {
    pub backend: Arc<dyn Backend>,
    pub library: Arc<dyn Library>,
    pub fullgraph: bool,
    /// The most recordings of one position, if the user has chosen that for this function.
    pub recompile_limit: Option<usize>,
    /// Whether sizes and numbers are dynamic from the start (`true`), never (`false`), or once they
    /// have varied (`None`).
    pub dynamic: Option<bool>,
    /// If backward passes are captured, the name of the backend for those that cannot join a Trace.
    pub backward: Option<Arc<str>>,
    /// A key for all the settings. Functions with equal keys share recordings, and a function with
    /// `None` shares nothing.
    pub settings: Option<Arc<str>>,
    /// Whether such functions also share the executables compiled from those recordings.
    pub shares_programs: bool,
}

/// All that the recorder knows about tensors and their operations.
pub trait Library: Send + Sync {
    /// The thread's current settings. Fails if calls must run natively, as under a mode that
    /// intercepts them.
    fn thread_state(&self, py: Python<'_>) -> Result<ThreadState, Interception>;

    /// Suspends what would intercept the compiler's own calls, until the result is dropped or
    /// [`Self::end_segment`] is called. `state` is given for a run, and is `None` for a recording.
    fn shield(&self, py: Python<'_>, state: Option<ThreadState>) -> PyResult<Option<Box<dyn Any>>>;

    /// For the getter or setter of a native field: the call to record in its place, if any.
    fn redirect<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Option<(Obj<'py>, Arguments<'py>)>>;

    /// Says how two results of [`Self::thread_state`] differ.
    fn describe_change(&self, was: ThreadState, now: ThreadState) -> String;

    fn modes(&self) -> Modes;

    /// A sequence number that separates the library's later work, such as new autograd nodes, from
    /// its earlier work.
    fn mark(&self, py: Python<'_>) -> u64;

    /// The kind of the instances of `class`, if it is one of the library's classes.
    fn kind(&self, class: &Bound<'_, PyType>) -> Option<Kind>;

    /// A tensor's metadata, or `None` if no Trace can hold the tensor.
    fn facts(&self, tensor: &Obj<'_>) -> Option<TensorFacts>;

    /// Like [`Self::facts`], for a tensor that a step has made. That needs no guard, so more kinds
    /// of tensor can be held.
    fn result_facts(&self, tensor: &Obj<'_>) -> Option<TensorFacts>;

    /// Whether a step can take or give this object, though it is no tensor. It is guarded by its
    /// class alone.
    fn is_operand(&self, object: &Obj<'_>) -> bool;

    /// Whether this function raises unless its first argument is true.
    fn is_assertion(&self, callee: &Obj<'_>) -> bool;

    /// Whether a tensor is on a device that nothing is compiled for, so that the rest of the call
    /// is best left alone.
    fn is_on_unsupported_device(&self, tensor: &Obj<'_>) -> bool;

    /// Returns the mask of an input's dynamic dimensions, given the mask of those `seen` to vary
    /// and whether `all` should be dynamic.
    fn varying_sizes(&self, tensor: &Obj<'_>, seen: u64, all: bool) -> u64;

    fn guard(&self, tensor: &Obj<'_>, varying: u64) -> Box<dyn TensorGuard>;

    /// Records a call of anything but a Python function, if the callee is the library's.
    fn call<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Handled<'py>;

    /// Records a call of a Python function that must not simply be inlined.
    fn call_function<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        function: &Obj<'py>,
        code: &Code,
        arguments: &Arguments<'py>,
    ) -> Handled<'py>;

    /// Records one of the `operator` module's functions, with a tensor among its operands.
    fn operate<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        operator: &Obj<'py>,
        operands: &Arguments<'py>,
    ) -> Handled<'py>;

    /// Records the reading of a tensor's attribute through a native descriptor.
    fn get<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        tensor: &Obj<'py>,
        descriptor: &Obj<'py>,
    ) -> Outcome<'py, Obj<'py>>;

    /// Records the writing of a tensor's attribute through a native descriptor.
    fn set<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        tensor: &Obj<'py>,
        descriptor: &Obj<'py>,
        value: &Obj<'py>,
    ) -> Outcome<'py, ()>;

    /// Called when a segment ends. The library may add guards or discard the recording.
    /// `is_transient` says that what ended it may not recur.
    fn end_segment(&self, recorder: &mut Recorder<'_>, is_transient: bool);

    /// Whether a saved recording may call this, for this purpose. A Python function comes with its
    /// code.
    fn may_call(&self, purpose: Purpose, callee: &Obj<'_>, code: Option<&Code>) -> bool;

    /// The package whose lines are left out of a step's origin.
    fn package(&self) -> &'static str;

    /// Rewrites a path as the user would write it.
    fn display_path(&self, path: String) -> String;
}
