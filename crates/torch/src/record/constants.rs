//! Finds the tensors whose elements are the same in every call, such as `torch.tensor([0.5, 2.0])`.
//! Python may branch on those with no graph break.

use firesteel_capture::Recorder;
use firesteel_capture::object::{Obj, chars};
use firesteel_capture::trace::{Call, Device, Observed, Slot, TraceStep};
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

/// Whether the call's results follow from its arguments' elements alone.
fn is_deterministic(py: Python<'_>, call: &Call) -> bool {
    let name = call.callee.bind(py).getattr("__name__");
    let gives_unset_memory = |name: &str| {
        ["empty", "resize", "as_strided"].iter().any(|it| name.contains(it)) || name == "new"
    };
    !call.effects.random
        && !call.effects.has_effects
        && name
            .is_ok_and(|name| !gives_unset_memory(chars(&name)) && chars(&name) != "run_backward")
}

/// Whether the steps so far compute `slot` on the CPU from constants, and none may have overwritten
/// what went into it.
fn is_constant(recorder: &Recorder<'_>, slot: Slot) -> bool {
    let calls = || recorder.steps().iter().filter_map(TraceStep::as_call);
    let is_made_here = |slot: &Slot| {
        let is_plain = matches!(recorder.observed(*slot), Observed::Tensor(facts)
            if facts.dtype.is_some() && facts.device == Device::CPU);
        is_plain && recorder.varying_sizes(*slot).is_none()
    };
    let mut sources = FxHashSet::from_iter([slot]);
    let mut is_fixed = is_made_here(&slot);
    for call in calls().rev() {
        if !is_fixed {
            return false;
        }
        let mut is_source = false;
        call.result.visit(&mut |result| is_source |= sources.contains(&result));
        if is_source {
            is_fixed = is_deterministic(recorder.py, call);
            call.visit_arguments(&mut |argument| {
                is_fixed &= is_made_here(&argument);
                sources.insert(argument);
            });
        }
    }
    // Whatever is computed from a source may be a view of it.
    for call in calls() {
        let mut uses_source = false;
        call.visit_arguments(&mut |argument| uses_source |= sources.contains(&argument));
        if uses_source {
            is_fixed &= call.effects.writes.iter().all(|written| !sources.contains(written));
            call.result.visit(&mut |result| _ = sources.insert(result));
        }
    }
    is_fixed
}

/// Whether all these values are tensors that have the same elements in every call.
pub fn are_constant<'a, 'py: 'a>(
    recorder: &mut Recorder<'py>,
    mut values: impl Iterator<Item = &'a Obj<'py>>,
) -> bool {
    values.all(|value| {
        !recorder.is_outside(value)
            && recorder.kind(value) == firesteel_capture::Kind::Tensor
            && recorder.tensor(value).is_ok_and(|slot| is_constant(recorder, slot))
    })
}
