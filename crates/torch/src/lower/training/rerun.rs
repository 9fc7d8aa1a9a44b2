//! Differentiates a region by running its forward again under eager autograd.
//!
//! This serves `create_graph=True`, dispatch modes, and gradients that kernels cannot read.
//! The second run draws the same random
//! numbers as the first, its writes go to copies, and its ordered effects are answered from a journal.

use std::ops::Range;

use firesteel_capture::trace::{Observed, Slot, Step, Trace};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::parts::{self, End};
use super::{Parcel, Training};
use crate::journal::Journal;
use crate::lower::lowering::argument_slots;
use crate::lower::tensors::{self, Object};
use crate::private::lower::{self as private, Seclusion};
use crate::private::shim::{self, TensorRef};
use crate::replay::Replay;

/// See [`Training::reads`]. `inputs` are among them whether or not a step reads them.
pub fn reads(trace: &Trace, steps: &Range<usize>, inputs: &[Slot]) -> Vec<(Slot, bool)> {
    let (mut reads, mut overwritten) = (inputs.to_vec(), FxHashSet::default());
    // A tensor can only be a view of the first argument of the call that made it.
    let mut origins: FxHashMap<Slot, Option<Slot>> = inputs.iter().map(|&slot| (slot, Some(slot))).collect();
    for (index, step) in trace.steps.iter().enumerate().skip(steps.start) {
        let (arguments, call) = match step {
            Step::Assume(slot, _) => ([*slot].into_iter().collect(), None),
            Step::Call(call) => (argument_slots(call), Some(call)),
        };
        for &slot in arguments.iter().filter(|_| index < steps.end) {
            origins.entry(slot).or_insert_with(|| {
                reads.push(slot);
                Some(slot)
            });
        }
        let Some(call) = call else { continue };
        let origin = |slot: &Slot| origins.get(slot).copied().flatten();
        // Writes without gradients are an optimizer's, and come after every backward.
        if index >= steps.end && call.modes.grad {
            overwritten.extend(call.conduct.writes.iter().filter_map(origin));
        }
        let first = arguments.first().and_then(origin);
        call.result.visit(&mut |slot| _ = origins.entry(slot).or_insert(first));
    }
    let is_tensor = |slot: Slot| matches!(trace.slots[slot], Observed::Tensor(_));
    reads.into_iter().map(|slot| (slot, overwritten.contains(&slot) && is_tensor(slot))).collect()
}

/// What a run of a region started from.
pub struct Snapshot {
    /// For each of [`Training::reads`], the object and its version.
    reads: Vec<(Py<PyAny>, Option<u32>)>,
    /// The earlier elements of the inputs that it overwrote.
    earlier: Vec<(Slot, Py<PyAny>)>,
    generator: Option<Py<PyAny>>,
    /// The journal of its ordered effects.
    pub effects: Option<Py<PyAny>>,
}

impl Snapshot {
    pub fn take(training: &Training, replay: &Replay<'_, '_>, generator: Option<&Object<'_>>) -> PyResult<Self> {
        let read = |&(slot, is_overwritten): &(Slot, bool)| -> PyResult<_> {
            let mut object = replay.get(slot)?.clone();
            if is_overwritten {
                object = tensors::with_grad(true, || object.call_method0("clone"))?;
            }
            let version = version(&object);
            Ok((object.unbind(), version))
        };
        let copy = |&slot: &Slot| Ok((slot, tensors::duplicate(replay.get(slot)?)?.unbind()));
        Ok(Snapshot {
            reads: training.reads.iter().map(read).collect::<PyResult<_>>()?,
            earlier: training.written.iter().map(copy).collect::<PyResult<_>>()?,
            generator: generator.map(|state| state.clone().unbind()),
            effects: None,
        })
    }

    /// The gradients for the inputs of one part, as differentiable functions of the region's inputs and the tangents.
    pub fn pull_back<'py>(
        &self,
        py: Python<'py>,
        training: &Training,
        part: usize,
        tangents: &[Option<Object<'py>>],
    ) -> PyResult<Vec<Option<Object<'py>>>> {
        let (create_graph, _seclusion) = (shim::modes().grad, Seclusion::new(py)?);
        let mut replay = Replay::new(py, &training.script, &[]);
        replay.journal = self.effects.as_ref().map(|it| Journal(it.bind(py).clone()).since(0)).transpose()?;
        for (&(slot, _), (object, recorded)) in training.reads.iter().zip(&self.reads) {
            replay.set(slot, private::unwatched(py, || self.stand_in(slot, object.bind(py), *recorded))??);
        }
        let objects =
            |replay: &Replay<'_, 'py>, slots: &[Slot]| slots.iter().map(|&slot| replay.get(slot).cloned()).collect();
        let inputs: PyResult<Vec<_>> = objects(&replay, &training.inputs);

        let generator = private::default_generator(py)?;
        let present = generator.call_method0("get_state")?;
        self.generator.iter().try_for_each(|state| generator.call_method1("set_state", (state,)).map(drop))?;
        let finished = private::unwatched(py, || training.steps.clone().try_for_each(|index| replay.step(index)))?;
        generator.call_method1("set_state", (present,))?;
        let results: PyResult<Vec<_>> = objects(&replay, &training.results);
        drop(replay);

        let differs =
            || PyRuntimeError::new_err("compiled code cannot be differentiated again here: use backend=\"eager\"");
        let mut found =
            finished.map_err(|_| differs()).and_then(|()| parts::find(&results?, &inputs?, &training.weights))?;
        // Composite operators may take other paths on real tensors, and so meet the same ends in another order.
        let ours = &training.parts[part];
        let place = |ends: &[(End, Parcel)], end: &End| ends.iter().position(|other| other.0 == *end);
        found.retain(|part| {
            (part.outputs.len(), part.inputs.len()) == (ours.outputs.len(), ours.inputs.len())
                && part.outputs.iter().all(|(end, _)| place(&ours.outputs, end).is_some())
                && part.inputs.iter().all(|(end, _)| place(&ours.inputs, end).is_some())
        });
        let [theirs] = &found[..] else { return Err(differs()) };
        let tangents: Vec<_> =
            theirs.outputs.iter().map(|(end, _)| tangents[place(&ours.outputs, end)?].clone()).collect();
        let mut gradients = vec![None; ours.inputs.len()];
        for ((end, _), gradient) in theirs.inputs.iter().zip(parts::pull_back(py, &found, &tangents, create_graph)?) {
            gradients[place(&ours.inputs, end).ok_or_else(differs)?] = gradient;
        }
        Ok(gradients)
    }

    /// A copy, where the second run must not write to the original or the engine must not go on into its history.
    fn stand_in<'py>(&self, slot: Slot, object: &Object<'py>, recorded: Option<u32>) -> PyResult<Object<'py>> {
        let earlier = self.earlier.iter().find(|earlier| earlier.0 == slot).map(|earlier| &earlier.1);
        if earlier.is_none() && version(object) != recorded {
            let message = "an input of compiled code that is needed for a second derivative has been modified by an inplace operation";
            return Err(PyRuntimeError::new_err(message));
        } else if earlier.is_none() && !TensorRef::of(object).is_some_and(TensorRef::requires_grad) {
            return Ok(object.clone());
        }
        let copy = tensors::with_grad(true, || object.call_method0("clone"))?;
        earlier
            .iter()
            .try_for_each(|earlier| tensors::with_grad(false, || copy.call_method1("copy_", (earlier,)).map(drop)))?;
        Ok(copy)
    }
}

fn version(object: &Object<'_>) -> Option<u32> {
    TensorRef::of(object)?.version()
}
