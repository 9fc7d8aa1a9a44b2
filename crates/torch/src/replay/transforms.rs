//! Folds each `torch.func` transform of a Trace into one step.
//!
//! The recorder interprets `vmap`, `grad` and `jvp` like other Python. Entering a level, wrapping a
//! tensor and each call on a wrapped one are then steps. But a region cannot begin or end inside a
//! level, and no Graph can take a wrapped tensor. So those steps become one call of a
//! [`Subprogram`], from plain tensors to plain tensors. Lowering runs it on fakes, and since
//! PyTorch implements the transforms above its dispatch modes, sees only ordinary operators.

use std::ops::Range;
use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use firesteel_capture::object::Obj;
use firesteel_capture::prelude;
use firesteel_capture::trace::{
    Call, CallEffects, Modes, Observed, Pattern, Slot, Term, Trace, TraceStep,
};
use firesteel_libtorch::shim;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxHashMap, FxHashSet};

use super::invoke;
use super::modes::ModeSwitch;

/// The steps of one or more transforms, as a function of the slots that they read.
#[pyclass(frozen, module = "firesteel._core")]
pub struct Subprogram {
    inputs: Vec<Slot>,
    /// Each call, with the slots that nothing reads after it.
    calls: Vec<(Call, Vec<Slot>)>,
    outputs: Vec<Slot>,
}

#[pymethods]
impl Subprogram {
    #[getter]
    fn __name__(&self) -> &'static str {
        "transform"
    }

    #[pyo3(signature = (*inputs))]
    fn __call__<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let py = inputs.py();
        let results = self.run(py, self.inputs.iter().copied().zip(inputs).collect());
        if results.is_err() {
            prelude::get(py, "abandon_transforms").call0()?;
        }
        PyTuple::new(py, results?)
    }
}

impl Subprogram {
    fn run<'py>(
        &self,
        py: Python<'py>,
        mut values: FxHashMap<Slot, Obj<'py>>,
    ) -> PyResult<Vec<Obj<'py>>> {
        let mut switch = ModeSwitch::new(py);
        let outer = shim::modes();
        let get = |values: &FxHashMap<Slot, Obj<'py>>, slot| {
            let missing = || PyRuntimeError::new_err(format!("{slot} is not bound"));
            values.get(&slot).cloned().ok_or_else(missing)
        };
        for (call, dying) in &self.calls {
            switch.set(Modes { grad: call.modes.grad, ..outer })?;
            let result = invoke(py, call, &|slot| get(&values, slot))?;
            bind(&call.result, result, &mut values)?;
            dying.iter().for_each(|slot| drop(values.remove(slot)));
        }
        self.outputs.iter().map(|&slot| get(&values, slot)).collect()
    }
}

/// Sizes are static inside a transform, so a result needs no check.
fn bind<'py>(
    pattern: &Pattern,
    object: Obj<'py>,
    values: &mut FxHashMap<Slot, Obj<'py>>,
) -> PyResult<()> {
    match pattern {
        Pattern::Bind(slot) => drop(values.insert(*slot, object)),
        Pattern::Items(items) => {
            for (pattern, item) in items.iter().zip(object.try_iter()?) {
                bind(pattern, item?, values)?;
            }
        }
        Pattern::Same(_) | Pattern::Constant(_) => {}
    }
    Ok(())
}

pub fn is_wrapped(observed: &Observed) -> bool {
    matches!(observed, Observed::Tensor(facts) if facts.dtype.is_none())
}

/// The steps of each outermost transform, and those up to the last use of a tensor that it has
/// wrapped, as by the function that `vjp` returns. `None` if the steps end inside a transform.
pub fn spans<'a>(
    py: Python<'_>,
    steps: &[TraceStep],
    observed: impl Fn(Slot) -> &'a Observed,
) -> Option<Vec<Range<usize>>> {
    let [enter, leave] = ["enter_transform", "leave_transform"].map(|it| prelude::get(py, it));
    let calls = |step: &TraceStep, callee: &Obj<'_>| matches!(step, TraceStep::Call(call) if callee.is(&call.callee));
    let mut spans = Vec::new();
    if !steps.iter().any(|step| calls(step, &enter)) {
        return Some(spans);
    }
    let mut last_use = SecondaryMap::<Slot, usize>::new();
    for (index, step) in steps.iter().enumerate() {
        step.visit(&mut |slot| last_use[slot] = index);
    }
    let mut depth = 0;
    let mut open: Option<Range<usize>> = None;
    for (index, step) in steps.iter().enumerate() {
        depth += i32::from(calls(step, &enter)) - i32::from(calls(step, &leave));
        if depth == 0 && open.is_none() {
            continue;
        }
        let span = open.get_or_insert(index..index);
        step.visit(&mut |slot| {
            span.end = span.end.max(if is_wrapped(observed(slot)) { last_use[slot] } else { 0 })
        });
        if depth == 0 && span.end <= index {
            spans.push(span.start..index + 1);
            open = None;
        }
    }
    open.is_none().then_some(spans)
}

/// The Trace with one step for each of its [`spans`].
pub fn fold(py: Python<'_>, trace: Arc<Trace>) -> Arc<Trace> {
    let spans = spans(py, &trace.steps, |slot| &trace.slots[slot]).unwrap_or_default();
    if spans.is_empty() {
        return trace;
    }
    let copies = |range: Range<usize>| trace.steps[range].iter().map(|step| step.clone_ref(py));
    let mut steps = Vec::new();
    let mut position = 0;
    for span in spans {
        steps.extend(copies(position..span.start));
        let mut needed: FxHashSet<_> = trace.outputs.iter().copied().collect();
        trace.steps[span.end..].iter().for_each(|it| it.visit(&mut |slot| _ = needed.insert(slot)));
        let calls = copies(span.clone()).filter_map(|step| match step {
            TraceStep::Call(call) => Some(call),
            TraceStep::Assume(..) => None,
        });
        steps.push(TraceStep::Call(folded(py, &trace, calls.collect(), needed)));
        position = span.end;
    }
    steps.extend(copies(position..trace.steps.len()));
    Arc::new(Trace {
        id: trace.id,
        slots: trace.slots.clone(),
        inputs: trace.inputs.clone(),
        steps,
        outputs: trace.outputs.clone(),
        is_pure_call: trace.is_pure_call,
        checkpoint_arguments: trace.checkpoint_arguments.clone(),
        lines: trace.lines.clone(),
    })
}

/// One call that does the work of `calls`. Later steps use the slots in `needed`.
fn folded(py: Python<'_>, trace: &Trace, calls: Vec<Call>, mut needed: FxHashSet<Slot>) -> Call {
    let mut seen = FxHashSet::default();
    let mut inputs = Vec::new();
    let mut outputs = Vec::new();
    for call in &calls {
        call.visit_arguments(&mut |slot| inputs.extend(seen.insert(slot).then_some(slot)));
        call.result.visit(&mut |slot| outputs.extend(seen.insert(slot).then_some(slot)));
    }
    outputs.retain(|slot| needed.contains(slot));
    // A write to a wrapped tensor may reach any input.
    let has_writes = calls.iter().any(|call| !call.effects.writes.is_empty());
    let is_written =
        |slot: &&Slot| has_writes && matches!(trace.slots[**slot], Observed::Tensor(_));
    let effects = CallEffects {
        writes: inputs.iter().filter(is_written).copied().collect(),
        random: calls.iter().any(|call| call.effects.random),
        may_fail: calls.iter().any(|call| call.effects.may_fail),
        ..CallEffects::default()
    };
    let (modes, origin) = (calls[0].modes, calls[0].origin.clone());
    let args = inputs.iter().copied().map(Term::Slot).collect();
    let result = Pattern::Items(outputs.iter().copied().map(Pattern::Bind).collect());
    let with_dying = |call: Call| {
        let mut dying = Vec::new();
        let mut note = |slot| dying.extend(needed.insert(slot).then_some(slot));
        call.visit_arguments(&mut note);
        call.result.visit(&mut note);
        (call, dying)
    };
    let mut calls: Vec<_> = calls.into_iter().rev().map(with_dying).collect();
    calls.reverse();
    let callee = Py::new(py, Subprogram { inputs, calls, outputs });
    let callee = callee.expect("there is memory for an object").into_any();
    Call { callee, args, kwargs: Vec::new(), result, modes, effects, origin }
}
