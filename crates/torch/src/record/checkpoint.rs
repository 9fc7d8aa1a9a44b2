//! Records calls of `torch.utils.checkpoint.checkpoint` (activation checkpointing). A non-reentrant
//! checkpoint is inlined, and its steps are marked for recomputation in the backward. A reentrant
//! one has its function compiled separately.

use firesteel_capture::object::{self, Arguments, Obj, boolean};
use firesteel_capture::{Flow, Halt, Outcome, Pending, Recorder, Use, counters, prelude};
use firesteel_ir::SELECTABLE_OPERATORS;
use pyo3::prelude::*;

use crate::replay::journal;
use firesteel_libtorch::private;
use firesteel_libtorch::shim::{self, TensorRef};

/// The keywords that ask for more than the plain recomputation.
const SPECIAL_KEYWORDS: [&str; 2] = ["debug", "respect_saved_tensors_hooks"];

/// Inlines the checkpointed function and marks its steps, or leaves the call to eager.
pub fn call<'py>(
    recorder: &mut Recorder<'py>,
    checkpoint: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    let py = recorder.py;
    let is_on = |value: &Obj<'py>| !value.is_none() && !value.is(boolean(py, false));
    let is_special = SPECIAL_KEYWORDS.iter().filter_map(|name| arguments.keyword(name)).any(is_on);
    let Some(function) = arguments.positional.first().filter(|_| !is_special) else {
        return Err(recorder.opaque_call(checkpoint));
    };
    if arguments.keyword("use_reentrant").is_none_or(|flag| !flag.is(boolean(py, false))) {
        // A reentrant checkpoint runs its function first without gradients, and again in a backward
        // pass of its own. Each run is compiled separately.
        let caller =
            prelude::get(py, "compiled_caller").call1((recorder.options.backward.as_deref(),))?;
        let caller = recorder.adopt(&caller);
        return recorder.delegate(
            "reentrant_checkpoint",
            arguments.clone().after(caller).after(checkpoint.clone()),
        );
    }
    if shim::modes().grad && recorder.checkpoint_number() == 0 && private::is_in_checkpoint(py)? {
        counters::OPAQUE_CALLS.add(1);
        return Err(Halt::follow_up("a checkpoint lies inside an eager one"));
    }
    if shim::modes().grad && recorder.is_eager_checkpoint(function) {
        counters::OPAQUE_CALLS.add(1);
        return Err(Halt::follow_up("the second run of a checkpoint can be seen"));
    }
    if arguments.keyword("context_fn").is_some() {
        return recorder
            .delegate("selectively_checkpointed", arguments.clone().after(checkpoint.clone()));
    }
    recorder.delegate("checkpointed", arguments.clone())
}

/// Asks the policy of a selective checkpoint what to save. The answer needs no guard, since it
/// changes no value.
pub fn ask_policy<'py>(ask: &Obj<'py>, arguments: &Arguments<'py>) -> PyResult<Obj<'py>> {
    ask.call1((&arguments.positional[0], SELECTABLE_OPERATORS))
}

/// Begins an inlined checkpoint. `arguments` holds the function, its positional arguments, its
/// keywords, and then the options of `checkpoint`.
pub fn enter<'py>(
    recorder: &mut Recorder<'py>,
    start: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    if !recorder.specialise_for(&arguments.positional[3..7], Use::Text)? {
        return Err(recorder.opaque_call(start));
    }
    // Skip eager's checkpoint in a rerun. It would save a generator state that is already past the
    // draws which the journal has yet to replay.
    let run = if journal::is_rerunning() {
        object::none(recorder.py)
    } else {
        arguments.pass_to(start)?
    };
    recorder.enter_checkpoint(
        arguments,
        arguments.positional[3].is_truthy()?,
        arguments.positional[6].extract()?,
    )?;
    Ok(run)
}

pub fn leave<'py>(
    recorder: &mut Recorder<'py>,
    end: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    if recorder.checkpoint_number() == 0 {
        return Err(Halt::follow_up("a checkpoint from an earlier segment ends"));
    }
    let (is_single_pass, may_be_overwritten) = arguments.pass_to(end)?.extract()?;
    if may_be_overwritten {
        recorder.refuse_checkpoints("a result that its policy saves may be overwritten");
    }
    recorder.leave_checkpoint(is_single_pass);
    Ok(object::none(recorder.py))
}

/// Call after a step has written to the tensors in `writes`. A checkpoint that writes to a tensor
/// from outside is refused, since eager's recomputation would repeat the write.
pub fn after_write(
    recorder: &mut Recorder<'_>,
    pending: &Pending<'_>,
    writes: &[firesteel_capture::trace::Slot],
) {
    let storage = |tensor: &Obj<'_>| TensorRef::of(tensor).map(TensorRef::storage);
    let written = pending
        .tensors
        .iter()
        .filter(|(_, slot)| writes.contains(slot))
        .map(|(tensor, _)| storage(tensor));
    let written: Vec<_> = written.collect();
    if written.is_empty() {
        return;
    }
    let is_written =
        |object: &Obj<'_>| storage(object).is_some_and(|storage| written.contains(&Some(storage)));
    if recorder.tensors_before_checkpoint().any(is_written) {
        recorder.refuse_checkpoints("it writes to a tensor from outside, as a batch norm does");
    }
    recorder.after_write_beside_checkpoints(is_written);
}
