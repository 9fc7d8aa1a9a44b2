//! Decides whether a call may join the Trace when PyTorch would run the user's Python for it: a
//! kernel, a derivative formula or `__torch_dispatch__`.
//!
//! A run does a segment's Python reads first and its writes last, may repeat a step, and traces
//! some of this code only once. So the code must have no side effects, and read nothing that the
//! segment has written. Any other call runs eagerly between segments, without counting as a graph
//! break.

use firesteel_capture::object::{Arguments, Obj, id};
use firesteel_capture::trace::TraceStep;
use firesteel_capture::{Halt, Outcome, Pending, Recorder, counters, describe, prelude};
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::lower::overrides::Overrides;
use firesteel_capture::fall_back;
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::operator_library;
use firesteel_libtorch::shim::{self, TensorRef};

/// What `user_code.py` has found out.
#[derive(FromPyObject)]
struct Verdict<'py> {
    /// Why the call cannot join any Trace. Empty if it can.
    obstacle: String,
    /// The objects that the user's code reads, each with a key if only that item is read.
    places: Vec<(Obj<'py>, Option<Obj<'py>>)>,
    /// Whether the code reads any tensor through `places`.
    reads_tensors: bool,
    /// A function that guards call to check that this verdict still holds.
    test: Option<Obj<'py>>,
    /// The callee is an ordered operator, which may change the `places` that have no key.
    writes_to_places: bool,
}

/// Admits a custom operator, or a function that is marked with `allow_in_graph`.
pub fn admit_callee<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    pending: &Pending<'py>,
) -> Outcome<'py, ()> {
    admit(recorder, callee, "examine_call", (callee, is_differentiated(pending)))
}

/// For an operator that is defined by one Python function of other operators: that function, which
/// can be inlined, and a description of the operator's schema.
pub fn composite_kernel<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    pending: &Pending<'py>,
) -> Outcome<'py, Option<(Obj<'py>, Obj<'py>)>> {
    let py = recorder.py;
    let is_only_composite = prelude::get(py, "is_only_composite");
    if !pending.tensors.iter().all(|(tensor, _)| TensorRef::plain(tensor).is_some())
        || !is_only_composite.call1((callee,))?.is_truthy()?
        || super::handlers::has_mode(recorder)?
    {
        return Ok(None);
    }
    let found: Option<(Obj<'py>, Obj<'py>)> =
        helpers::user_code(py)?.call_method1("composite_kernel", (callee,))?.extract()?;
    let Some((kernel, schema)) = found else { return Ok(None) };
    recorder.read_call(&is_only_composite, &Arguments::of(&[callee]))?;
    Ok(Some((recorder.adopt_if_unknown(&kernel), schema)))
}

/// Admits the tensor subclasses among the arguments of any call. Returns whether there are any.
pub fn admit_wrappers<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    pending: &Pending<'py>,
) -> Outcome<'py, bool> {
    let mut has_wrappers = false;
    for (tensor, _) in &pending.tensors {
        if TensorRef::plain(tensor).is_none() && !super::transforms::is_wrapper(tensor) {
            admit(recorder, callee, "examine_wrapper", (tensor, is_differentiated(pending)))?;
            has_wrappers = true;
        }
    }
    Ok(has_wrappers)
}

/// Admits the Python kernels that replace those of the ATen operator `name`. Returns whether there
/// are any.
pub fn admit_replacements<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    name: &str,
) -> Outcome<'py, bool> {
    let kernels = Overrides::now(recorder.py)?.kernels_of(name);
    if !kernels.is_empty() {
        admit(recorder, callee, "examine_replacements", (&kernels,))?;
    }
    Ok(!kernels.is_empty())
}

/// Admits a run of the autograd engine whose nodes the segment has all created.
pub fn admit_backward<'py>(recorder: &mut Recorder<'py>, engine: &Obj<'py>) -> Outcome<'py, ()> {
    let py = recorder.py;
    let attach_backward = prelude::get(py, "attach_backward");
    let mut makers = Vec::new();
    for step in recorder.steps() {
        let TraceStep::Call(call) = step else { continue };
        let callee = call.callee.bind(py);
        if !call.modes.grad || !call.effects.random {
            continue;
        } else if callee.is(&attach_backward) {
            // The constants include the `autograd.Function` class, and whatever its context holds.
            call.args
                .iter()
                .for_each(|term| term.visit_constants(&mut |it| makers.push(it.bind(py).clone())));
        } else if operator_library(callee)?.is_some() || super::is_allowed_in_graph(callee) {
            makers.push(callee.clone());
        }
    }
    makers.dedup_by_key(|maker| id(maker));
    if makers.is_empty() { Ok(()) } else { admit(recorder, engine, "examine_backward", (makers,)) }
}

fn is_differentiated(pending: &Pending<'_>) -> bool {
    let requires_grad = |tensor| TensorRef::of(tensor).is_some_and(TensorRef::requires_grad);
    shim::modes().grad && pending.tensors.iter().any(|(tensor, _)| requires_grad(tensor))
}

fn admit<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    question: &str,
    arguments: impl PyCallArgs<'py>,
) -> Outcome<'py, ()> {
    let py = recorder.py;
    let Verdict { obstacle, places, reads_tensors, test, writes_to_places } =
        match examine(py, question, arguments) {
            Ok(verdict) => verdict,
            Err(error) if error.is_instance_of::<PyException>(py) => {
                fall_back(py, &error.to_string());
                return Err(Halt::follow_up("the user's code could not be examined"));
            }
            Err(interrupt) => return Err(interrupt.into()),
        };
    if !obstacle.is_empty() {
        return Err(between_segments(callee, &obstacle));
    }
    let writes_tensor =
        |step: &TraceStep| matches!(step, TraceStep::Call(call) if !call.effects.writes.is_empty());
    if places.iter().any(|(owner, key)| recorder.has_written(owner, key.as_ref()))
        || reads_tensors && recorder.steps().iter().any(writes_tensor)
    {
        return Err(between_segments(callee, "it may read what the function has just written"));
    }
    let written = || {
        places.iter().filter(|(_, key)| key.is_none()).map(|(object, _)| object.clone()).collect()
    };
    if writes_to_places && !recorder.admit_unseen_writes(callee, written()) {
        return Err(between_segments(callee, "the function reads what it writes"));
    }
    if let Some(test) = test {
        let test = recorder.adopt_if_unknown(&test);
        recorder.read_call(&test, &Arguments::default())?;
    }
    Ok(())
}

fn examine<'py>(
    py: Python<'py>,
    question: &str,
    arguments: impl PyCallArgs<'py>,
) -> PyResult<Verdict<'py>> {
    helpers::user_code(py)?.call_method1(question, arguments)?.extract()
}

/// Ends the segment before a call, which then runs eagerly.
pub fn between_segments<'py>(callee: &Obj<'py>, reason: &str) -> Halt<'py> {
    let name = match operator_library(callee) {
        Ok(Some(_)) => callee.to_string().trim_end_matches(".default").replacen('.', "::", 1),
        _ => describe(callee),
    };
    counters::OPAQUE_CALLS.add(1);
    tracing::debug!(target: "dispatch", "{name} is left to eager, between two graphs: {reason}");
    Halt::follow_up(reason)
}
