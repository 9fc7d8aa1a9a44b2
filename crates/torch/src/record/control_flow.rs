//! Dry runs of the functions that `cond`, `while_loop` and `scan` take. The stand-ins in
//! `_prelude/pytorch/control_flow.py` say what they are for.

use firesteel_capture::activity::has_other_threads;
use firesteel_capture::object::{self, Arguments, Obj, boolean, chars};
use firesteel_capture::trace::{CallEffects, Observed, Pattern, TraceStep};
use firesteel_capture::{Halt, Outcome, Pending, Recorder, prelude};
use firesteel_libtorch::device;
use firesteel_libtorch::op_info::OpInfo;
use firesteel_libtorch::shim::TensorRef;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::effects::Name;

pub fn begin<'py>(recorder: &mut Recorder<'py>, call: &Arguments<'py>) -> Outcome<'py, bool> {
    Ok(recorder.transform_depth == 0 && recorder.begin_dry_run(call)?)
}

fn older_storages(recorder: &Recorder<'_>) -> FxHashSet<usize> {
    let tensors = recorder.objects_before_dry_run().filter_map(TensorRef::of);
    tensors.map(|tensor| tensor.storage()).collect()
}

/// Call before a step is made. Refuses one whose effects would outlast a dry run.
pub fn before_step<'py>(
    recorder: &Recorder<'py>,
    pending: &Pending<'py>,
    effects: &CallEffects,
) -> Outcome<'py, ()> {
    if !recorder.is_dry_run() {
        return Ok(());
    }
    let written = pending.tensors.iter().filter(|(_, slot)| effects.writes.contains(slot));
    let mut written = written.filter_map(|(tensor, _)| TensorRef::of(tensor));
    let overwrites = written.any(|it| older_storages(recorder).contains(&(it.storage())));
    let cannot_undo_draw =
        effects.random && device::has_accelerators() && has_other_threads(recorder.py);
    if overwrites || cannot_undo_draw || effects.has_effects {
        return Err(Halt::unknown("a torch call has a side effect"));
    }
    Ok(())
}

/// Ends a dry run, given the list of its results, or `None` if it has raised.
///
/// Gives `None` unless the results are ints, or plain tensors with new memory of their own. Otherwise
/// gives their forms, the older tensors that were read, and whether all steps were pointwise.
pub fn end<'py>(
    recorder: &mut Recorder<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let py = recorder.py;
    let results: Option<Vec<Obj<'py>>> = arguments.positional[0].extract()?;
    let mut storages = older_storages(recorder);
    let mut is_new = |result: &Obj<'py>| {
        result.is_instance_of::<pyo3::types::PyInt>()
            || TensorRef::plain(result).is_some_and(|it| storages.insert(it.storage()))
    };
    let results = results.filter(|results| results.iter().all(&mut is_new));
    let mut is_pointwise = true;
    for call in recorder.steps_of_dry_run().iter().filter_map(TraceStep::as_call) {
        let gives_number = matches!(call.result, Pattern::Bind(slot) if !matches!(recorder.observed(slot), Observed::Tensor(_)));
        let name = call.callee.bind(py).getattr("__name__")?;
        is_pointwise &=
            gives_number || OpInfo::of_function(py, Name::parse(chars(&name)).stem)?.is_pointwise;
    }
    let (Some(read), Some(results)) = (recorder.end_dry_run(), results) else {
        return Ok(object::none(py));
    };
    let forms = prelude::get(py, "forms_of").call1((results,))?;
    Ok(object::tuple(py, &[forms, object::tuple(py, &read)?, boolean(py, is_pointwise)])?)
}
