//! Gives the steps of a checkpoint eager's behaviour in the backward, when they are replayed. They
//! then save their tensors as any steps do, and have no second run.

use firesteel_capture::object::Obj;
use firesteel_capture::trace::{Call, Slot, Trace, TraceStep};
use firesteel_libtorch::shim::TensorRef;
use firesteel_libtorch::{helpers, private};
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

/// What is known of a Trace's checkpoints.
pub struct Checkpoints {
    /// Those whose results may be overwritten before the backward, which eager allows.
    open: FxHashSet<u32>,
    arguments: FxHashSet<(u32, Slot)>,
}

/// The `Checks` object of `checkpoint_errors.py` for the checkpoint that a run is in.
pub type CurrentChecks<'py> = Option<(u32, Obj<'py>)>;

impl Checkpoints {
    /// `is_output` says whether a slot outlives the run.
    pub fn new(trace: &Trace, is_output: impl Fn(Slot) -> bool) -> Self {
        let mut open = FxHashSet::default();
        let mut is_written_later = false;
        for call in trace.steps.iter().rev().filter_map(TraceStep::as_call) {
            let mut is_open = is_written_later;
            call.result.visit(&mut |slot| is_open |= is_output(slot));
            if is_open && call.origin.checkpoint != 0 {
                open.insert(call.origin.checkpoint);
            }
            is_written_later |= call.modes.grad && !call.effects.writes.is_empty();
        }
        Checkpoints { open, arguments: trace.checkpoint_arguments.iter().copied().collect() }
    }

    /// Makes the call of a step that lies in a checkpoint. `value` gives the object in a slot.
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        call: &Call,
        current: &mut CurrentChecks<'py>,
        value: &impl Fn(Slot) -> PyResult<Obj<'py>>,
    ) -> PyResult<Obj<'py>> {
        let checkpoint = call.origin.checkpoint;
        let first_node = private::next_sequence_number(py)?;
        let invoke = || super::invoke(py, call, value);
        let is_open = self.open.contains(&checkpoint);
        let result = if is_open { private::saving_copies(py, invoke) } else { invoke() }?;

        let mut arguments = Vec::new();
        call.visit_arguments(&mut |slot| {
            if self.arguments.contains(&(checkpoint, slot)) {
                arguments.extend(value(slot).ok().filter(|it| TensorRef::plain(it).is_some()));
            }
        });
        let checks = match current.take() {
            Some((latest, checks)) if latest == checkpoint => checks,
            _ => helpers::checkpoint_errors(py)?
                .call_method1("Checks", (call.origin.is_single_pass,))?,
        };
        current
            .insert((checkpoint, checks))
            .1
            .call_method1("watch", (&result, first_node, arguments))?;
        Ok(result)
    }
}
