//! Backward passes and checkpoints.

use firesteel_capture::object::{self, Arguments, Obj, boolean, int, items, none};
use firesteel_capture::{Flow, Halt, Kind, Outcome, Recorder, counters, prelude};
use pyo3::prelude::*;

use crate::private::shim::TensorRef;

/// Records a run of the autograd engine, if the whole graph that it walks has been made in this segment.
pub fn backward<'py>(recorder: &mut Recorder<'py>, arguments: &Arguments<'py>) -> Outcome<'py, Flow<'py>> {
    let py = recorder.py;
    let refusal = |reason| {
        Halt::because(reason, "To keep one graph, run the forward pass in the same graph, and set no hooks on it.")
    };
    let [outputs, gradients, keep_graph, create_graph, inputs, ..] = &arguments.positional[..] else {
        return Err(refusal("the autograd engine is called in an unknown way"));
    };
    let is_on = |value: Option<&Obj<'py>>| value.is_some_and(|value| value.is_truthy().unwrap_or(true));
    let accumulates = is_on(arguments.get(6, "accumulate_grad"));
    let has_options = arguments.keywords.iter().any(|(name, value)| {
        !matches!(object::chars(name), "allow_unreachable" | "accumulate_grad") && is_on(Some(value))
    });
    if !recorder.options.backward || has_options || accumulates && is_on(Some(create_graph)) {
        return Err(Halt::because("this backward pass is left to eager autograd", ""));
    }
    let tensors = recorder.prepare(&Arguments::of(&[outputs, inputs]))?.tensors;
    let leaves = prelude::get(py, "leaves_since").call1((recorder.mark, outputs))?;
    if leaves.is_none() || !items(&leaves).iter().all(|leaf| recorder.is_tracked(leaf)) {
        return Err(refusal("a backward pass goes through work from outside the graph"));
    }
    for leaf in items(&leaves) {
        for field in items(&prelude::get(py, "LEAF_FIELDS")) {
            let found = recorder.read_field(leaf, field)?;
            if !found.is_none() && (recorder.kind(&found) != Kind::Dict || recorder.has_items(&found)) {
                return Err(refusal("a backward pass reaches a tensor with hooks"));
            }
        }
    }
    let wanted = if items(inputs).is_empty() { &leaves } else { inputs };
    if accumulates && !items(wanted).iter().all(|tensor| items(&leaves).iter().any(|leaf| leaf.is(tensor)))
        || tensors.is_empty()
    {
        return Err(refusal("a backward pass keeps the gradient of a tensor that is no leaf of its graph"));
    }
    counters::BACKWARD_CAPTURES.add(1);
    if accumulates {
        return recorder.delegate("accumulate_gradients", Arguments::of(&[outputs, gradients, keep_graph, wanted]));
    }
    let allow_unused = boolean(py, is_on(arguments.get(5, "allow_unreachable")));
    recorder.delegate(
        "run_engine",
        Arguments::of(&[outputs, gradients, keep_graph, create_graph, inputs, &allow_unused, &boolean(py, false)]),
    )
}

/// Inlines the checkpointed function, whose steps then bear a mark.
pub fn checkpoint<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    // The reentrant kind gives no gradients at all unless an argument needs one.
    let is_reentrant = arguments.keyword("use_reentrant").is_none_or(|flag| !flag.is(boolean(recorder.py, false)));
    let mut needs_grad = false;
    for tensor in arguments.positional.iter().filter(|value| is_reentrant && TensorRef::of(value).is_some()) {
        recorder.tensor(tensor)?;
        needs_grad |= TensorRef::of(tensor).is_some_and(TensorRef::requires_grad);
    }
    if arguments.keyword("context_fn").is_some() || is_reentrant && !needs_grad {
        return Err(recorder.residual(callee));
    }
    recorder.delegate("checkpointed", arguments.clone())
}

/// Gives the mark to go back to. A checkpoint inside another is part of it.
pub fn enter_checkpoint<'py>(recorder: &mut Recorder<'py>) -> Obj<'py> {
    let outer = recorder.checkpoint;
    if outer == 0 {
        recorder.checkpoint = recorder.steps().len() as u32 + 1;
    }
    int(recorder.py, outer.into())
}

pub fn leave_checkpoint<'py>(recorder: &mut Recorder<'py>, arguments: &Arguments<'py>) -> PyResult<Obj<'py>> {
    recorder.checkpoint = recorder.checkpoint.min(arguments.positional[0].extract()?);
    Ok(none(recorder.py))
}
