//! Differentiates a region by running its forward again under eager autograd.
//!
//! This serves `create_graph=True`, dispatch modes, and gradients that kernels cannot read. The second run draws the
//! same random numbers as the first, its writes go to copies, and its ordered effects are answered from a journal.

use std::ops::Range;

use firesteel_capture::trace::{Observed, Slot, Step, Trace};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::{FxHashMap, FxHashSet};

use super::parts::{self, End};
use super::{Parcel, Training};
use crate::host::operator;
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
    /// For each of [`Training::reads`].
    reads: Vec<Read>,
    /// The earlier elements of the inputs that it overwrote.
    earlier: Vec<(Slot, Py<PyAny>)>,
    generator: Option<Py<PyAny>>,
    /// The journal of its ordered effects.
    pub effects: Option<Py<PyAny>>,
}

impl Snapshot {
    pub fn take(training: &Training, replay: &Replay<'_, '_>, generator: Option<&Object<'_>>) -> PyResult<Self> {
        let read = |&(slot, is_overwritten): &(Slot, bool)| {
            let mut object = replay.get(slot)?.clone();
            if is_overwritten {
                object = tensors::with_grad(true, || object.call_method0("clone"))?;
            }
            Read::new(object)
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
        for (&(slot, _), read) in training.reads.iter().zip(&self.reads) {
            let earlier = self.earlier.iter().find(|earlier| earlier.0 == slot).map(|earlier| &earlier.1);
            replay.set(slot, private::unwatched(py, || read.stand_in(py, earlier))??);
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
}

/// An object as a run found it.
struct Read {
    object: Py<PyAny>,
    requires_grad: bool,
    /// A tensor with the version counter of the original, and its count.
    counter: Py<PyAny>,
    version: Option<u32>,
}

impl Read {
    /// An activation is not itself kept. It may yet come to refer to the region's results, as in `x += f(x)`, and
    /// Python cannot collect a cycle through autograd's nodes.
    fn new(original: Object<'_>) -> PyResult<Self> {
        static RESHAPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, requires_grad, version) = (original.py(), requires_grad(&original), version(&original));
        let detach = || original.call_method0(intern!(py, "detach"));
        let (object, counter) = match TensorRef::plain(&original).filter(|_| !TensorRef::is_parameter(&original)) {
            Some(_) if !requires_grad => detach().map(|alias| (alias.clone(), alias))?,
            Some(tensor) if !original.getattr(intern!(py, "is_leaf"))?.is_truthy()? => {
                // Its result has the memory and the history of its argument, but is no view, which would hold that.
                let reshape = RESHAPE.get_or_try_init(py, || operator(py, "aten::_unsafe_view").map(Bound::unbind))?;
                (tensors::with_grad(true, || reshape.bind(py).call1((&original, tensor.sizes())))?, detach()?)
            }
            _ => (original.clone(), original.clone()),
        };
        Ok(Read { object: object.unbind(), requires_grad, counter: counter.unbind(), version })
    }

    /// A copy, where the second run must not write to the original or the engine must not go on into its history.
    fn stand_in<'py>(&self, py: Python<'py>, earlier: Option<&Py<PyAny>>) -> PyResult<Object<'py>> {
        if earlier.is_none() && version(self.counter.bind(py)) != self.version {
            let message = "an input of compiled code that is needed for a second derivative has been modified by an inplace operation";
            return Err(PyRuntimeError::new_err(message));
        }
        let mut object = self.object.bind(py).clone();
        // A parameter may have been frozen or thawed since.
        if requires_grad(&object) != self.requires_grad {
            object = object.call_method0("detach")?.call_method1("requires_grad_", (self.requires_grad,))?;
        }
        if earlier.is_some() || self.requires_grad {
            object = tensors::with_grad(true, || object.call_method0("clone"))?;
        }
        if let Some(earlier) = earlier {
            tensors::with_grad(false, || object.call_method1("copy_", (earlier,)))?;
        }
        Ok(object)
    }
}

fn requires_grad(object: &Object<'_>) -> bool {
    TensorRef::of(object).is_some_and(TensorRef::requires_grad)
}

fn version(object: &Object<'_>) -> Option<u32> {
    TensorRef::of(object)?.version()
}
