//! Records backward passes, and in-place writes that change autograd history.
//!
//! A backward pass joins the Trace if the segment built its whole autograd graph and no hooks are
//! involved. Any other pass is compiled on its own, or left to eager autograd.

use firesteel_capture::object::{self, Arguments, Obj, boolean, items};
use firesteel_capture::trace::{CallEffects, Observed, Pattern, Slot, Term, TraceStep};
use firesteel_capture::{
    Flow, Halt, Handled, Kind, Outcome, Recorder, Visibility, counters, prelude,
};
use firesteel_libtorch::{op_info, shim};
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::effects::parts;
use super::{handlers, transforms};
use firesteel_libtorch::private;
use firesteel_libtorch::shim::TensorRef;

/// The graph break for a backward pass that cannot join the Trace.
pub fn apart<'py>(recorder: &Recorder<'py>) -> Halt<'py> {
    // Under `fullgraph`, only a segment end that we chose can have left the forward in an earlier
    // segment. That is not the user's graph break.
    if recorder.options.fullgraph && recorder.is_continuation() {
        return Halt::follow_up("a backward pass follows the end of a segment");
    }
    let reason =
        "a backward pass meets hooks, or work from outside the graph, and is compiled on its own";
    Halt::because(
        reason,
        "To keep one graph, run the forward pass in the same graph, and set no hooks on its tensors.",
    )
}

/// Whether this is a subclass of `autograd.Function`.
pub fn is_function_class(callee: &Obj<'_>) -> bool {
    let is_subclass =
        |class: &Bound<'_, PyType>| class.is_subclass(&prelude::get(class.py(), "FUNCTION"));
    callee.cast().is_ok_and(|class| is_subclass(class).unwrap_or(false))
}

/// Records `register_hook` or the like, as a side effect. The tensor then outlives the graph, and
/// a compiled node ends at each tensor that does.
pub fn add_hook<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let tensor = arguments.positional.first().filter(|it| TensorRef::plain(it).is_some());
    let (Some(tensor), false) = (tensor, handlers::has_mode(recorder)?) else {
        return Err(recorder.opaque_call(callee));
    };
    recorder.tensor(tensor)?;
    // Whether it is a leaf decides whether some of these calls raise.
    if recorder.is_outside(tensor) {
        recorder.field(tensor, &object::text(recorder.py, "is_leaf"))?;
    }
    let handle = recorder.effect(Visibility::Program, callee, arguments.clone())?;
    recorder.has_hooks = true;
    Ok(handle)
}

/// Call before a step is made. A hook belongs to the history that its tensor has when it is added,
/// so the segment ends before a write could change that.
pub fn before_step<'py>(recorder: &Recorder<'py>, effects: &CallEffects) -> Outcome<'py, ()> {
    if recorder.has_hooks && !effects.writes.is_empty() {
        return Err(Halt::follow_up("a write follows a hook"));
    }
    Ok(())
}

fn is_on(value: Option<&Obj<'_>>) -> bool {
    value.is_some_and(|value| value.is_truthy().unwrap_or(true))
}

/// Records a run of the autograd engine, which joins the Trace if the whole graph that it walks is
/// the segment's own.
pub fn backward<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    let py = recorder.py;
    let (Some(backend), [outputs, gradients, keep_graph, create_graph, inputs, ..]) =
        (recorder.options.backward.clone(), &arguments.positional[..])
    else {
        return Err(Halt::because(
            "a backward pass is left to eager autograd",
            "To keep one graph, turn `config.compiled_autograd` on.",
        ));
    };
    let accumulates = is_on(arguments.get(6, "accumulate_grad"));
    let is_usual = |name| matches!(object::chars(name), "allow_unreachable" | "accumulate_grad");
    let has_options =
        arguments.keywords.iter().any(|(name, value)| !is_usual(name) && is_on(Some(value)));
    let differentiate = |recorder: &mut Recorder<'py>| {
        let allow_unused = boolean(py, is_on(arguments.get(5, "allow_unreachable")));
        let options = [keep_graph, create_graph, inputs, &allow_unused, &boolean(py, false)];
        let arguments = Arguments::of(&[&[outputs, gradients], &options[..]].concat());
        recorder.delegate("run_engine", arguments)
    };
    // A transform's graph begins at tensors that it has wrapped itself.
    let is_transformed = |it: &Obj<'py>| transforms::is_wrapper(it) && !recorder.is_outside(it);
    if !accumulates
        && !has_options
        && parts(outputs).iter().chain(items(inputs)).all(is_transformed)
    {
        return differentiate(recorder);
    }
    let leaves = own_leaves(recorder, outputs)?
        .filter(|_| !(has_options || accumulates && is_on(Some(create_graph))));
    // Every tensor in `inputs` must be a leaf, since `backward` would make any other retain its
    // gradient.
    let covers_inputs = |leaves: &Obj<'py>| {
        items(inputs).iter().all(|input| items(leaves).iter().any(|leaf| leaf.is(input)))
    };
    let Some(leaves) = leaves.filter(|leaves| !accumulates || covers_inputs(leaves)) else {
        return recorder.delegate(
            "backward_apart",
            arguments.clone().after(callee.clone()).after(object::text(py, &backend)),
        );
    };
    counters::BACKWARD_CAPTURES.add(1);
    if !is_on(Some(keep_graph)) {
        recorder.forget_past_checkpoints(&parts(outputs));
    }
    if accumulates {
        let wanted = if items(inputs).is_empty() { &leaves } else { inputs };
        let is_shared = boolean(py, may_share_gradients(recorder, wanted)?);
        let arguments = Arguments::of(&[outputs, gradients, keep_graph, wanted, &is_shared]);
        return recorder.delegate("accumulate_gradients", arguments);
    }
    differentiate(recorder)
}

/// Ends the segment before a step clears large gradients. A run makes Python's writes only at its
/// end, so the old gradients would otherwise stay in memory beside the new ones.
///
/// Once the forward has begun, the segment goes on, so that the backward can join it.
pub fn before_zero_grad<'py>(
    recorder: &mut Recorder<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, ()> {
    const LARGE_BYTES: u64 = 8 << 20;
    let mut has_history = false;
    for step in recorder.steps() {
        step.visit(&mut |slot| {
            has_history |=
                matches!(recorder.observed(slot), Observed::Tensor(it) if it.requires_grad)
        });
    }
    let Some(owner) = arguments.positional.first().filter(|_| !has_history) else { return Ok(()) };
    let bytes = prelude::get(recorder.py, "trainable_bytes").call1((owner,))?;
    if bytes.extract::<u64>()? >= LARGE_BYTES {
        return Err(Halt::follow_up("large gradients are freed"));
    }
    Ok(())
}

/// Whether another thread may be accumulating into the same `.grad`s. That is ruled out if the
/// segment has already read or written them all, as `zero_grad` does.
fn may_share_gradients<'py>(recorder: &mut Recorder<'py>, leaves: &Obj<'py>) -> Outcome<'py, bool> {
    let grad = prelude::get(recorder.py, "TENSOR_BASE.grad");
    let outside: Vec<_> = items(leaves).iter().filter(|leaf| recorder.is_outside(leaf)).collect();
    if outside.iter().all(|leaf| recorder.has_touched(leaf, &grad)) {
        return Ok(false);
    }
    let has_failed = recorder.is_left_to_eager(&prelude::get(recorder.py, "accumulate_gradients"));
    ask(recorder, if has_failed { "has_other_threads" } else { "has_worker_threads" })
}

fn ask<'py>(recorder: &mut Recorder<'py>, question: &str) -> Outcome<'py, bool> {
    Ok(recorder
        .read_call(&prelude::get(recorder.py, question), &Arguments::default())?
        .is_truthy()?)
}

/// Discards a recording that accumulates gradients without locks, if a daemon thread could race
/// with it.
///
/// Progress bars and notebooks run daemon threads, so those alone do not split a training step in
/// two. A daemon could accumulate into the same `.grad`s, but in eager that works only if the
/// segment does not update the parameters. Only then do daemon threads count.
pub fn check_accumulation(recorder: &mut Recorder<'_>) {
    let py = recorder.py;
    if !recorder.has_asked(&prelude::get(py, "has_worker_threads")) {
        return;
    }
    let engine = prelude::get(py, "ENGINE");
    let calls = recorder.steps().iter().filter_map(TraceStep::as_call);
    let mut written =
        calls.skip_while(|call| !call.callee.is(&engine)).flat_map(|call| &call.effects.writes);
    let updates_parameters = written
        .any(|slot| matches!(recorder.observed(*slot), Observed::Tensor(it) if it.requires_grad));
    let is_unlocked =
        !updates_parameters && ask(recorder, "has_worker_threads").is_ok_and(|answer| !answer);
    if is_unlocked && ask(recorder, "has_other_threads").unwrap_or(true) {
        recorder.leave_to_eager(&prelude::get(py, "accumulate_gradients"));
    }
}

/// The leaves of the outputs' autograd graph, if the segment has made all of it and guards show
/// that they have no hooks.
fn own_leaves<'py>(recorder: &mut Recorder<'py>, outputs: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
    let py = recorder.py;
    if recorder.has_hooks
        || !items(outputs)
            .iter()
            .all(|output| TensorRef::plain(output).is_some() && !recorder.is_outside(output))
    {
        return Ok(None);
    }
    // Guard on `is_distributed`: a saved or shared recording may run with a process group that did
    // not exist when it was recorded.
    drop(recorder.read_call(&prelude::get(py, "is_distributed"), &Arguments::default()));
    let leaves = prelude::get(py, "leaves_since").call1((recorder.mark, outputs))?;
    if leaves.is_none() || !items(&leaves).iter().all(|leaf| recorder.is_tracked(leaf)) {
        return Ok(None);
    }
    for leaf in items(&leaves) {
        // A fake's gradient has the fake's own dtype, so any other `grad_dtype` cannot be traced.
        if !recorder.field(leaf, &object::text(py, "grad_dtype"))?.is(&leaf.getattr("dtype")?) {
            return Ok(None);
        }
        for field in items(&prelude::get(py, "LEAF_FIELDS")) {
            let found = recorder.read_field(leaf, field)?;
            if !found.is_none()
                && (recorder.kind(&found) != Kind::Dict || recorder.has_items(&found))
            {
                return Ok(None);
            }
        }
    }
    let outside: Vec<_> = items(&leaves).iter().filter(|leaf| recorder.is_outside(leaf)).collect();
    let have_hooks =
        recorder.read_call(&prelude::get(py, "have_node_hooks"), &Arguments::of(&outside));
    Ok(have_hooks.is_ok_and(|answer| answer.is(boolean(py, false))).then_some(leaves))
}

/// Records a call, and ends the segment after it if the call has changed an input's autograd
/// history. A run that stops at a later step could restore that input's elements, but cannot remove
/// a node from autograd's graph. The segment also ends after user code with side effects.
pub fn record_and_check_histories<'py>(
    recorder: &mut Recorder<'py>,
    arguments: &Arguments<'py>,
    record: impl FnOnce(&mut Recorder<'py>) -> Handled<'py>,
) -> Handled<'py> {
    let position = recorder.steps().len();
    let flow = record(recorder)?;
    let (Some(Flow::Value(result)), Some(TraceStep::Call(call))) =
        (&flow, recorder.steps().get(position))
    else {
        return Ok(flow);
    };
    if call.effects.has_effects {
        return recorder.delegate("after_segment", Arguments::of(&[result])).map(Some);
    }
    if !call.modes.grad || call.effects.writes.is_empty() {
        return Ok(flow);
    }
    let writes = call.effects.writes.clone();
    let has_history = |value: &Obj<'py>| TensorRef::of(value).is_some_and(TensorRef::requires_grad);
    for tensor in arguments.values().flat_map(parts).filter(has_history) {
        let slot = recorder.tensor(&tensor)?;
        if writes.contains(&slot) && shares_outside_history(recorder, &tensor, slot)? {
            return recorder.delegate("after_segment", Arguments::of(&[result])).map(Some);
        }
    }
    Ok(flow)
}

/// Whether `target` is a tensor from outside the segment, or may be a view of one.
fn shares_outside_history<'py>(
    recorder: &Recorder<'py>,
    target: &Obj<'py>,
    mut slot: Slot,
) -> PyResult<bool> {
    let Some(base) = private::base(target)? else { return Ok(recorder.is_outside(target)) };
    if recorder.is_outside(&base) {
        return Ok(true);
    }
    // The recorder never sees the base of an input that is itself a view, so follow the view calls
    // back through the steps.
    for step in recorder.steps().iter().rev() {
        let TraceStep::Call(call) = step else { continue };
        let mut makes_it = false;
        if !matches!(call.result, Pattern::Same(_)) {
            call.result.visit(&mut |result| makes_it |= result == slot);
        }
        match call.args.first() {
            _ if !makes_it => {}
            Some(Term::Slot(first)) if may_give_view(call.callee.bind(recorder.py))? => {
                slot = *first
            }
            _ => return Ok(false),
        }
    }
    Ok(true)
}

fn may_give_view(callee: &Obj<'_>) -> PyResult<bool> {
    callee
        .getattr_opt("__name__")?
        .map_or(Ok(true), |name| op_info::may_give_view(callee.py(), object::chars(&name)))
}

/// The leaves whose `AccumulateGrad` node may have a hook, by a fast and conservative test.
#[pyfunction]
pub fn with_possible_node_hooks<'py>(leaves: &Bound<'py, pyo3::types::PyTuple>) -> Vec<Obj<'py>> {
    leaves.iter().filter(shim::may_have_node_hooks).collect()
}
