//! The Trace: the torch calls of one segment, and the traits through which a backend runs them.
//!
//! A segment is the part of a call between two graph breaks. Its Trace is straight-line code in
//! single-assignment form. These types are serialised as declared, so changing one needs a new
//! version of the format in `docs/caching.md`.

use serde::{Deserialize, Serialize};
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use firesteel_ir::events::CompileId;
use firesteel_ir::{DType, Origin};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::object_table::{nested, row, text_row};

/// A value that is computed again on every run. Each slot is bound once, and stands for one Python
/// object.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot(u32);
entity_impl!(Slot, "t");

/// The tensor work of one segment. It holds no tensor, module or other user instance, so a cache of
/// Traces keeps no model alive.
#[derive(Default, Serialize, Deserialize)]
pub struct Trace {
    #[serde(skip, default = "CompileId::fresh")]
    pub id: CompileId,
    /// What each slot held while recording, at the moment when it was bound.
    pub slots: PrimaryMap<Slot, Observed>,
    /// Distinct tensor inputs are distinct objects, but may share memory.
    pub inputs: Vec<TraceInput>,
    pub steps: Vec<TraceStep>,
    pub outputs: Vec<Slot>,
    /// Whether the segment is a whole call, and has no side effects in Python.
    pub is_pure_call: bool,
    /// The tensors that each checkpoint, by its number, takes as arguments and does not capture.
    pub checkpoint_arguments: Vec<(u32, Slot)>,
    #[serde(skip)]
    pub lines: SourceLines,
}

/// Where the user's code did what export may have to refuse. It is not saved.
#[derive(Clone, Default)]
pub struct SourceLines {
    /// The line that needed the value of the slot of each [`TraceStep::Assume`], where it is known.
    pub assumptions: Vec<(Slot, Origin)>,
    /// The first line that changes a Python object for good, or prints.
    pub side_effect: Option<Origin>,
    /// The segment's last line, unless the segment is a whole call.
    pub cut: Option<Origin>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TraceInput {
    pub slot: Slot,
    /// The path as the user would write it, such as `self.layers[3].weight`.
    pub name: String,
    /// Bit `d` is set if dimension `d` is dynamic, so that guards accept other sizes for it.
    /// Strides are then dynamic too. Number inputs are always dynamic.
    pub varying: u64,
}

/// What a slot held during recording: a tensor's metadata, or an example value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Observed {
    Tensor(TensorFacts),
    Int(i64),
    Float(f64),
    Bool(bool),
    /// Anything else. Calls that take or give one run eagerly.
    Object,
}

/// A device type and index, in PyTorch's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Device {
    pub kind: i8,
    /// -1 where there is only one of the kind.
    pub index: i8,
}

impl Device {
    pub const CPU: Device = Device { kind: 0, index: -1 };
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorFacts {
    /// Set for plain tensors only: strided, of a dtype that the IR has, with no subclass behaviour.
    pub dtype: Option<DType>,
    pub device: Device,
    pub sizes: SmallVec<[i64; 4]>,
    pub strides: SmallVec<[i64; 4]>,
    pub offset: i64,
    pub requires_grad: bool,
}

#[derive(Serialize, Deserialize)]
pub enum TraceStep {
    Call(Call),
    /// Checks that a computed number has its recorded value, because the Python code that followed
    /// relied on it, for example in a branch.
    Assume(Slot, #[serde(with = "row")] Py<PyAny>),
}

/// A torch call, or arithmetic on computed numbers (`operator.mul`, `math.sqrt`, `Tensor.size`).
#[derive(Serialize, Deserialize)]
pub struct Call {
    /// Methods are unbound, with the tensor as first argument. Operators are the functions of
    /// `operator`.
    #[serde(with = "row")]
    pub callee: Py<PyAny>,
    pub args: Vec<Term>,
    pub kwargs: Vec<(String, Term)>,
    pub result: Pattern,
    pub modes: Modes,
    pub effects: CallEffects,
    #[serde(with = "OriginFields")]
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Origin")]
struct OriginFields {
    #[serde(with = "text_row")]
    file: Arc<str>,
    line: u32,
    checkpoint: u32,
    saved_operators: u16,
    is_single_pass: bool,
    #[serde(skip)]
    is_backward: bool,
}

/// An argument, to be built from slots.
#[derive(Serialize, Deserialize)]
pub enum Term {
    Slot(Slot),
    /// An immutable value.
    Constant(#[serde(with = "row")] Py<PyAny>),
    Tuple(#[serde(deserialize_with = "nested")] Vec<Term>),
    List(#[serde(deserialize_with = "nested")] Vec<Term>),
    Slice(#[serde(deserialize_with = "nested")] Box<[Term; 3]>),
}

/// The expected structure of a call's result. A run whose result does not match stops with
/// [`Stop::Miss`].
#[derive(Serialize, Deserialize)]
pub enum Pattern {
    /// A tensor must have the rank that it had, and be none of the arguments.
    Bind(Slot),
    /// A tuple or list of exactly these items.
    Items(#[serde(deserialize_with = "nested")] Vec<Pattern>),
    /// The same object as this slot holds, as `x.add_(1)` and `x.contiguous()` may return.
    Same(Slot),
    /// Equal to this value.
    Constant(#[serde(with = "row")] Py<PyAny>),
}

/// The thread's settings during a call. Entering and leaving `no_grad` or `autocast` are not steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Modes {
    pub grad: bool,
    pub inference: bool,
    /// The CPU autocast dtype, where autocast is on.
    pub autocast: Option<DType>,
    /// The device type and autocast dtype of an accelerator, where autocast is on for one.
    pub accelerator_autocast: Option<(i8, DType)>,
}

/// A call's side effects, and the ways in which it depends on data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallEffects {
    /// Tensors whose elements it overwrites.
    pub writes: Vec<Slot>,
    /// The call may draw from one of PyTorch's default random generators.
    pub random: bool,
    /// The sizes of its results, or the number that it returns, depend on tensor elements.
    pub data_dependent: bool,
    /// The call may raise for some elements or sizes that pass the guards.
    pub may_fail: bool,
    /// The call runs user code, which must run exactly once. Such a call is the last step, and is
    /// not inside an exception handler's block.
    pub has_effects: bool,
}

/// Why a run gave no result. After `Miss` or `Failed`, the run's effects have been undone.
pub enum Stop {
    /// An assumption of the Trace does not hold: the call needs another entry.
    Miss,
    /// Eager would raise. The segment must run uncompiled, so that it raises at the user's line.
    Failed,
    /// An error that must reach the caller as it is, such as `KeyboardInterrupt`.
    Raised(PyErr),
}

pub type Objects<'py> = SmallVec<[Bound<'py, PyAny>; 8]>;

/// A Trace made ready to run. It may be run by several threads at once, and from inside itself.
pub trait Executable: Send + Sync {
    /// Maps the Trace's inputs to its outputs, and leaves the thread's [`Modes`] as it found them.
    fn run<'py>(&self, py: Python<'py>, inputs: &[Bound<'py, PyAny>])
    -> Result<Objects<'py>, Stop>;
}

/// Turns a Trace into something that can run.
pub trait Backend: Send + Sync {
    /// Must be cheap: a segment may never run again, so real work waits for the first run.
    fn prepare(&self, py: Python<'_>, trace: Arc<Trace>) -> Box<dyn Executable>;

    /// Whether the Trace will run without Python.
    fn is_for_export(&self) -> bool {
        false
    }
}

impl TraceStep {
    pub fn as_call(&self) -> Option<&Call> {
        match self {
            TraceStep::Call(call) => Some(call),
            TraceStep::Assume(..) => None,
        }
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            TraceStep::Assume(slot, value) => TraceStep::Assume(*slot, value.clone_ref(py)),
            TraceStep::Call(call) => TraceStep::Call(call.clone_ref(py)),
        }
    }

    /// Visits each slot that the step reads or binds.
    pub fn visit(&self, f: &mut impl FnMut(Slot)) {
        match self {
            TraceStep::Assume(slot, _) => f(*slot),
            TraceStep::Call(call) => {
                call.visit_arguments(f);
                call.result.visit(f);
            }
        }
    }
}

impl Call {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Call {
            callee: self.callee.clone_ref(py),
            args: self.args.iter().map(|term| term.clone_ref(py)).collect(),
            kwargs: self
                .kwargs
                .iter()
                .map(|(name, term)| (name.clone(), term.clone_ref(py)))
                .collect(),
            result: self.result.clone_ref(py),
            modes: self.modes,
            effects: self.effects.clone(),
            origin: self.origin.clone(),
        }
    }

    /// Visits each slot in the call's arguments, in order.
    pub fn visit_arguments(&self, f: &mut impl FnMut(Slot)) {
        self.args
            .iter()
            .chain(self.kwargs.iter().map(|(_, term)| term))
            .for_each(|term| term.visit(f));
    }
}

impl Term {
    fn clone_ref(&self, py: Python<'_>) -> Self {
        let all = |items: &[Term]| items.iter().map(|item| item.clone_ref(py)).collect();
        match self {
            Term::Slot(slot) => Term::Slot(*slot),
            Term::Constant(value) => Term::Constant(value.clone_ref(py)),
            Term::Tuple(items) => Term::Tuple(all(items)),
            Term::List(items) => Term::List(all(items)),
            Term::Slice(parts) => {
                Term::Slice(Box::new(parts.each_ref().map(|it| it.clone_ref(py))))
            }
        }
    }

    pub fn visit_constants<'a>(&'a self, f: &mut impl FnMut(&'a Py<PyAny>)) {
        match self {
            Term::Constant(value) => f(value),
            Term::Slot(_) => {}
            Term::Tuple(items) | Term::List(items) => {
                items.iter().for_each(|it| it.visit_constants(f))
            }
            Term::Slice(parts) => parts.iter().for_each(|part| part.visit_constants(f)),
        }
    }

    pub fn visit(&self, f: &mut impl FnMut(Slot)) {
        match self {
            Term::Slot(slot) => f(*slot),
            Term::Constant(_) => {}
            Term::Tuple(items) | Term::List(items) => items.iter().for_each(|item| item.visit(f)),
            Term::Slice(parts) => parts.iter().for_each(|part| part.visit(f)),
        }
    }
}

impl Pattern {
    fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            Pattern::Bind(slot) => Pattern::Bind(*slot),
            Pattern::Items(items) => {
                Pattern::Items(items.iter().map(|it| it.clone_ref(py)).collect())
            }
            Pattern::Same(slot) => Pattern::Same(*slot),
            Pattern::Constant(value) => Pattern::Constant(value.clone_ref(py)),
        }
    }

    pub fn visit(&self, f: &mut impl FnMut(Slot)) {
        match self {
            Pattern::Bind(slot) | Pattern::Same(slot) => f(*slot),
            Pattern::Constant(_) => {}
            Pattern::Items(items) => items.iter().for_each(|item| item.visit(f)),
        }
    }
}
