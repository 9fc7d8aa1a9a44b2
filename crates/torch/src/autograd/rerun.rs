//! Differentiates a region by running its forward again under eager autograd.
//!
//! This serves `create_graph=True`, dispatch modes, and gradients that kernels cannot read. The
//! second run draws the same random numbers as the first, its writes go to copies, and its ordered
//! effects are not repeated.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use firesteel_capture::trace::{Observed, Slot, Trace, TraceStep};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyWeakrefReference;
use rustc_hash::{FxHashMap, FxHashSet};

use super::derivative::{Derivative, PassKey};
use super::parts::{self, Endpoint};
use super::saved::overwritten;
use super::watched::EagerNode;
use super::{CompiledNode, OutputId, Training, watched};
use crate::host::tensors::{self};
use crate::lower::fake::CallResult;
use crate::lower::lowering::argument_slots;
use crate::lower::outputs::OutputBuilder;
use crate::replay::Replay;
use crate::replay::transaction::{Record, Transaction};
use firesteel_capture::lock;
use firesteel_capture::object::Obj;
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::operator;
use firesteel_libtorch::private::{self, DispatchModeGuard, IsolatedAutograd};
use firesteel_libtorch::shim::flags::Flags;
use firesteel_libtorch::shim::{self, TensorRef};
use firesteel_passes::partition::Port;

/// What [`super::kept`] has chosen.
#[derive(Default)]
pub struct KeptValues {
    /// Outputs of the forward, by position, each with the call that gives it.
    pub outputs: Vec<(usize, CallResult)>,
    /// The outputs from this position on have no other purpose.
    pub first_hidden: usize,
    /// The inputs that the forward copies, with their positions.
    pub copied: FxHashMap<Slot, usize>,
    pub follows_custom_operator: bool,
}

/// A slot from outside a region that the region's steps read.
pub struct SlotRead {
    slot: Slot,
    /// A later step of the Trace overwrites the tensor.
    is_overwritten: bool,
    /// Eager saves the tensor, so its backward also raises if the tensor has been overwritten.
    is_watched: bool,
}

/// The outside slots that `steps` read. `inputs` are included whether or not a step reads them.
pub fn reads(
    trace: &Trace,
    steps: &Range<usize>,
    inputs: &[Slot],
    watched: &FxHashSet<Slot>,
) -> Vec<SlotRead> {
    let mut reads = inputs.to_vec();
    let mut overwritten = FxHashSet::default();
    // A tensor can only be a view of the first argument of the call that made it.
    let mut origins: FxHashMap<Slot, Option<Slot>> =
        inputs.iter().map(|&slot| (slot, Some(slot))).collect();
    for (index, step) in trace.steps.iter().enumerate().skip(steps.start) {
        let (arguments, call) = match step {
            TraceStep::Assume(slot, _) => ([*slot].into_iter().collect(), None),
            TraceStep::Call(call) => (argument_slots(call), Some(call)),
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
            overwritten.extend(call.effects.writes.iter().filter_map(origin));
        }
        let first = arguments.first().and_then(origin);
        call.result.visit(&mut |slot| _ = origins.entry(slot).or_insert(first));
    }
    let is_tensor = |slot: Slot| matches!(trace.slots[slot], Observed::Tensor(_));
    let reading = |slot| SlotRead {
        slot,
        is_overwritten: overwritten.contains(&slot) && is_tensor(slot),
        is_watched: watched.contains(&slot),
    };
    reads.into_iter().map(reading).collect()
}

/// What a region's forward started from, kept so that the forward can run again.
pub struct Snapshot {
    /// For each of [`Training::reads`].
    reads: Vec<Read>,
    /// For each of [`KeptValues::outputs`].
    kept: Vec<Read>,
    pub effects: Record,
    /// The `Checks` object of `checkpoint_errors.py` for each checkpoint that a pass has used.
    single_passes: Mutex<FxHashMap<u32, Py<PyAny>>>,
    /// Whether a backward pass has had to run this forward again.
    pub has_run_again: AtomicBool,
    /// For each of [`Training::results`], a weak reference to a tensor with that result's autograd
    /// history, and the tensor's version.
    results: OnceLock<Vec<Option<WeakResult>>>,
    /// The `Freed` object of `second_order.py`, which tracks the nodes that backward passes have
    /// freed. Set once a second run has left nodes that a later pass can run.
    freed: PyOnceLock<Py<PyAny>>,
}

type WeakResult = (Py<PyWeakrefReference>, Option<u32>);

impl Snapshot {
    pub fn take(training: &Training, replay: &Replay<'_, '_>) -> PyResult<Self> {
        let read = |reading: &SlotRead| {
            let object = replay.get(reading.slot)?;
            if reading.is_overwritten && !training.written.contains(&reading.slot) {
                return Read::new(tensors::with_grad(true, || object.call_method0("clone"))?, None);
            }
            let is_copied = training.written.contains(&reading.slot);
            Read::new(object.clone(), is_copied.then(|| tensors::duplicate(object)).transpose()?)
        };
        let reads = training.reads.iter().map(read).collect::<PyResult<_>>()?;
        Ok(Snapshot {
            reads,
            kept: Vec::new(),
            single_passes: Mutex::default(),
            effects: Record::default(),
            has_run_again: false.into(),
            results: OnceLock::new(),
            freed: PyOnceLock::new(),
        })
    }

    /// Call once the forward's Program has run, before its outputs have autograd nodes.
    pub fn keep(&mut self, training: &Training, outputs: &OutputBuilder<'_, '_>) -> PyResult<()> {
        for (reading, read) in training.reads.iter().zip(&mut self.reads) {
            if let Some(&position) = training.kept.copied.get(&reading.slot)
                && let Some(port) = training.split.saved_input(position)
            {
                read.copy = Some(outputs.port(port).clone().unbind());
            }
        }
        for &(position, _) in &training.kept.outputs {
            self.kept.push(Read::new(outputs.port(Port::Output(position)).clone(), None)?);
        }
        Ok(())
    }

    /// The `Repairs` mode for each step of a second run that needs one.
    fn repairs<'py>(
        &self,
        py: Python<'py>,
        training: &Training,
    ) -> PyResult<FxHashMap<usize, Obj<'py>>> {
        if !self.needs_repairs(py, training) {
            return Ok(FxHashMap::default());
        }
        let mut by_step = FxHashMap::<usize, Vec<_>>::default();
        for ((_, call), kept) in training.kept.outputs.iter().zip(&self.kept) {
            if !kept.is_lost(py) {
                let place = (&call.schema.overload, call.earlier, call.index);
                by_step.entry(call.step).or_default().push((place, &kept.object));
            }
        }
        let mode =
            |(step, kept)| Ok((step, helpers::repairs(py)?.call_method1("Repairs", (kept,))?));
        by_step.into_iter().map(mode).collect()
    }

    fn has_lost_input(&self, py: Python<'_>) -> bool {
        self.reads.iter().any(|read| read.is_lost(py))
    }

    /// Whether an input that kept values follow from may have changed. A write through NumPy
    /// advances no version.
    fn may_have_lost_input(&self, py: Python<'_>, training: &Training) -> bool {
        let is_exposed = |(reading, read): (&SlotRead, &Read)| {
            !reading.is_watched && read.copy.is_none() && may_share_with_numpy(read.object.bind(py))
        };
        self.has_lost_input(py)
            || !self.kept.is_empty() && training.reads.iter().zip(&self.reads).any(is_exposed)
    }

    fn needs_repairs(&self, py: Python<'_>, training: &Training) -> bool {
        training.kept.follows_custom_operator || self.may_have_lost_input(py, training)
    }

    /// Notes the results, weakly, so that a second derivative can pass through their nodes and
    /// hooks.
    pub fn watch_results(&self, results: &[Option<Obj<'_>>]) -> PyResult<()> {
        let watch =
            |tensor: &Obj<'_>| Ok((PyWeakrefReference::new(tensor)?.unbind(), version(tensor)));
        let results = results.iter().map(|result| result.as_ref().map(watch).transpose());
        let _ = self.results.set(results.collect::<PyResult<_>>()?);
        Ok(())
    }

    /// The result at this position, if it is alive and still has the history that the region gave
    /// it.
    fn result<'py>(&self, py: Python<'py>, position: usize) -> Option<Obj<'py>> {
        let (weak, was) = self.results.get()?[position].as_ref()?;
        weak.bind(py).upgrade().filter(|tensor| version(tensor) == *was && requires_grad(tensor))
    }

    /// Whether an output of `part` may depend on a tensor that eager saves, and that has been
    /// overwritten.
    fn needs_overwritten_tensor(
        &self,
        py: Python<'_>,
        training: &Training,
        part: &CompiledNode,
    ) -> bool {
        let reads = training.reads.iter().zip(&self.reads);
        let mut wrong: FxHashSet<_> = reads
            .filter(|(it, read)| it.is_watched && read.is_lost(py))
            .map(|(it, _)| it.slot)
            .collect();
        let kept = training.kept.outputs.iter().zip(&self.kept);
        let lost = kept.filter(|(_, kept)| kept.is_lost(py) && self.needs_repairs(py, training));
        let wrong_steps: Vec<_> = lost.map(|((_, call), _)| call.step).collect();
        if wrong.is_empty() && wrong_steps.is_empty() {
            return false;
        }
        for index in training.steps.clone() {
            if let TraceStep::Call(call) = &training.script.trace.steps[index]
                && (wrong_steps.contains(&index)
                    || argument_slots(call).iter().any(|slot| wrong.contains(slot)))
            {
                // A write may reach any result, through a view.
                if call.effects.writes.iter().any(|slot| !wrong.contains(slot)) {
                    return true;
                }
                call.result.visit(&mut |slot| _ = wrong.insert(slot));
            }
        }
        part.outputs.iter().any(|(end, _)| match *end {
            Endpoint::Result(position) | Endpoint::Base(position) => {
                wrong.contains(&training.results[position])
            }
            Endpoint::Input(_) | Endpoint::Hidden(_) => {
                training.results.iter().any(|slot| wrong.contains(slot))
            }
        })
    }

    /// Runs the region's steps again. Returns the stand-ins for [`Training::inputs`], and the
    /// results computed from them.
    fn run_again<'py>(&self, py: Python<'py>, training: &Training) -> PyResult<[Vec<Obj<'py>>; 2]> {
        let run = |transaction| {
            let mut replay = Replay::new(py, &training.script, &[], transaction);
            for (reading, read) in training.reads.iter().zip(&self.reads) {
                replay.set(reading.slot, read.stand_in(py)?);
            }
            let objects = |replay: &Replay<'_, 'py>, slots: &[Slot]| {
                slots.iter().map(|&slot| replay.get(slot).cloned()).collect::<PyResult<_>>()
            };
            let inputs = objects(&replay, &training.inputs)?;
            let repairs = self.repairs(py, training)?;
            for index in training.steps.clone() {
                let _mode = repairs.get(&index).map(DispatchModeGuard::new).transpose()?;
                replay.step(index).map_err(|_| differs())?;
            }
            for mode in repairs.values() {
                if mode.getattr("pending")?.is_truthy()? && self.has_lost_input(py) {
                    return Err(differs());
                }
            }
            Ok([inputs, objects(&replay, &training.results)?])
        };
        // Only some attention backends have second derivatives, so use those that the forward had.
        let wanted = training.flags.attention_backends();
        let present = Flags::now().attention_backends();
        let switch = |backends| {
            if wanted == present { Ok(()) } else { private::set_attention_backends(py, backends) }
        };
        switch(wanted)?;
        let outcome =
            private::without_dispatch_modes(py, || Transaction::repeating(py, &self.effects, run));
        switch(present)?;
        match outcome?? {
            (Ok(_), false) => Err(differs()),
            (objects, _) => objects,
        }
    }

    /// The gradients for the inputs of one compiled node, as differentiable functions of the
    /// region's inputs and the tangents.
    ///
    /// `saved` holds the node's own outputs that it has saved, each with its position. With a
    /// `key`, later passes like this one get a compiled derivative.
    pub fn pull_back<'py>(
        &self,
        py: Python<'py>,
        training: &Training,
        part: usize,
        tangents: &[Option<Obj<'py>>],
        saved: &[(usize, Obj<'py>)],
        key: Option<PassKey>,
    ) -> PyResult<Vec<Option<Obj<'py>>>> {
        let given = tangents;
        let create_graph = shim::modes().grad;
        let _isolation = IsolatedAutograd::new(py)?;
        if self.needs_overwritten_tensor(py, training, &training.parts[part]) {
            return Err(overwritten());
        }
        let [inputs, results] = self.run_again(py, training)?;
        let found = parts::find(&results, &inputs, &training.gradient_bytes)?;
        let ours = &training.parts[part];
        let theirs =
            found.iter().find(|theirs| have_same_ends(ours, theirs)).ok_or_else(differs)?;
        let mut tangents: Vec<_> = theirs
            .outputs
            .iter()
            .map(|(end, _)| tangents[place(&ours.outputs, end)?].clone())
            .collect();
        let mut originals = Vec::new();
        for tangent in
            tangents.iter_mut().flatten().filter(|tangent| create_graph && requires_grad(tangent))
        {
            let original =
                std::mem::replace(tangent, tangent.call_method1("view_as", (&*tangent,))?);
            originals.push((tangent.clone(), original));
        }
        let mut gradients = vec![None; ours.inputs.len()];
        let computed = parts::pull_back(py, std::slice::from_ref(theirs), &tangents, create_graph)?;
        for ((end, _), gradient) in theirs.inputs.iter().zip(computed) {
            gradients[place(&ours.inputs, end).ok_or_else(differs)?] = gradient;
        }
        if !create_graph {
            return Ok(gradients);
        }
        let second_order = helpers::second_order(py)?;
        let reach_results =
            || second_order.call_method1("reach_results", (&gradients, &inputs, &results));
        if let Some(key) = key.filter(|_| theirs.nodes.len() == ours.nodes.len())
            && !self.may_have_lost_input(py, training)
            && !reach_results()?.is_truthy()?
        {
            let needed = gradients.iter().zip(&key.needed);
            let needed: Vec<_> =
                needed.map(|(it, &is_needed)| it.clone().filter(|_| is_needed)).collect();
            let nodes = theirs.nodes.iter().map(|it| &it.0).collect();
            let derivative = Derivative::new(training, key, given, &needed, nodes)?;
            lock(&training.derivatives).extend(derivative.map(Arc::new));
        }
        self.watch_nodes(py, training, &found)?;
        let input_reads = training
            .inputs
            .iter()
            .filter_map(|&slot| training.reads.iter().position(|it| it.slot == slot));
        originals.extend(
            inputs.into_iter().zip(input_reads.map(|at| self.reads[at].object.bind(py).clone())),
        );
        let kept = |at| {
            saved
                .iter()
                .find(|it| ours.outputs[it.0].0 == Endpoint::Result(at))
                .map(|it| it.1.clone())
        };
        let real = |at| kept(at).or_else(|| self.result(py, at));
        let results =
            results.into_iter().enumerate().filter_map(|(at, again)| Some((again, real(at)?)));
        let arguments = (gradients, originals, results.collect::<Vec<_>>());
        second_order.call_method1("through_results", arguments)?.extract()
    }

    /// Like [`Self::pull_back`], by compiled code. `None` if that does not fit this pass.
    pub fn run_derivative<'py>(
        &self,
        node: &Obj<'py>,
        training: &Training,
        derivative: &Derivative,
        tangents: &[Option<Obj<'py>>],
    ) -> PyResult<Option<Vec<Option<Obj<'py>>>>> {
        let py = node.py();
        if self.may_have_lost_input(py, training) {
            return Ok(None);
        }
        let _isolation = IsolatedAutograd::new(py)?;
        let part = &training.parts[0];
        let needed = training.needed_slots(part, &derivative.key.needed);
        let mut reads = Vec::new();
        for (SlotRead { slot, .. }, read) in training.reads.iter().zip(&self.reads) {
            let object = read.object.bind(py);
            let is_as_it_was = read.earlier.is_none()
                && read.copy.is_none()
                && TensorRef::is_parameter(object)
                && requires_grad(object) == read.requires_grad;
            let is_direct = is_as_it_was && !needed.contains(slot);
            reads.push((*slot, if is_direct { object.clone() } else { read.stand_in(py)? }));
        }
        let Some(gradients) = derivative.run(py, reads, tangents)? else { return Ok(None) };

        // Eager's second derivative would run and free some of the forward's nodes.
        let targets = node.getattr(intern!(py, "next_functions"))?;
        for (gradient, nodes) in gradients.iter().zip(&derivative.freed_nodes) {
            if let Some(nodes) = nodes {
                self.freed(py)?.call_method1("watch_gradient", (gradient, nodes, &targets))?;
            }
        }
        Ok(Some(gradients))
    }

    fn freed<'py>(&self, py: Python<'py>) -> PyResult<&Obj<'py>> {
        let new = || helpers::second_order(py)?.call_method0("Freed").map(Bound::unbind);
        Ok(self.freed.get_or_try_init(py, new)?.bind(py))
    }

    /// Ties the nodes of a second run to the region's compiled nodes, so that a pass which frees
    /// one counts as freeing the other.
    fn watch_nodes(
        &self,
        py: Python<'_>,
        training: &Training,
        found: &[parts::Subgraph<'_>],
    ) -> PyResult<()> {
        let freed = self.freed(py)?;
        let mut saved = private::SavedTensors::default();
        for (part, ours) in training.parts.iter().enumerate() {
            let Some(theirs) = found.iter().find(|theirs| have_same_ends(ours, theirs)) else {
                continue;
            };
            let is_alike = theirs.nodes.len() == ours.nodes.len();
            for (place, (node, _)) in theirs.nodes.iter().enumerate() {
                if is_alike && ours.nodes[place].saves || !is_alike && !saved.of(node)?.is_empty() {
                    freed.call_method1("watch", (node, part, is_alike.then_some(place)))?;
                }
            }
        }
        Ok(())
    }

    /// Raises if this pass needs a selective checkpoint that an earlier pass has used up.
    fn use_checkpoints(&self, nodes: &[EagerNode], node: &Obj<'_>) -> PyResult<()> {
        let py = node.py();
        if nodes.iter().all(|it| it.single_pass_checkpoint.is_none()) {
            return Ok(());
        }
        let runs = watched::running(nodes, &private::needed_inputs(node)?);
        let running = nodes.iter().zip(runs).filter(|(_, runs)| *runs);
        let used: FxHashSet<_> = running.filter_map(|(it, _)| it.single_pass_checkpoint).collect();
        for checkpoint in used {
            let new = helpers::checkpoint_errors(py)?.call_method1("Checks", (true,))?.unbind();
            let state = lock(&self.single_passes).entry(checkpoint).or_insert(new).clone_ref(py);
            state.call_method0(py, "claim")?;
        }
        Ok(())
    }

    /// Call when a compiled node runs. Raises if a pass through a second run's nodes has freed what
    /// this pass needs.
    pub fn begin_pass(&self, training: &Training, part: usize, node: &Obj<'_>) -> PyResult<()> {
        let nodes = &training.parts[part].nodes;
        self.use_checkpoints(nodes, node)?;
        let Some(freed) = self.freed.get(node.py()) else { return Ok(()) };
        let runs = watched::running(nodes, &private::needed_inputs(node)?);
        let places: Vec<_> =
            (0..nodes.len()).filter(|&place| runs[place] && nodes[place].saves).collect();
        freed.call_method1(node.py(), "run_part", (part, places, !runs.contains(&false))).map(drop)
    }
}

fn place(ends: &[(Endpoint, OutputId)], end: &Endpoint) -> Option<usize> {
    ends.iter().position(|other| other.0 == *end)
}

/// Whether the two have the same inputs and outputs, in any order. Composite operators may take
/// other paths on real tensors than on fakes, which changes the order.
fn have_same_ends(ours: &CompiledNode, theirs: &parts::Subgraph<'_>) -> bool {
    (theirs.outputs.len(), theirs.inputs.len()) == (ours.outputs.len(), ours.inputs.len())
        && theirs.outputs.iter().all(|(end, _)| place(&ours.outputs, end).is_some())
        && theirs.inputs.iter().all(|(end, _)| place(&ours.inputs, end).is_some())
}

fn differs() -> PyErr {
    PyRuntimeError::new_err(
        "compiled code cannot be differentiated again here: use backend=\"eager\"",
    )
}

/// One value that the forward read, as it was at that time.
struct Read {
    object: Py<PyAny>,
    requires_grad: bool,
    /// A tensor that shares the original's version counter. `version` is what the counter showed.
    counter: Py<PyAny>,
    version: Option<u32>,
    /// The original's earlier elements, if the region overwrites it.
    earlier: Option<Py<PyAny>>,
    /// A copy from the forward, if the user may overwrite it.
    copy: Option<Py<PyAny>>,
}

impl Read {
    /// Keeps an alias of an activation, not the object itself. The object may later come to refer
    /// to the region's results, as in `x += f(x)`, and Python cannot collect a cycle through
    /// autograd's nodes.
    fn new(original: Obj<'_>, earlier: Option<Obj<'_>>) -> PyResult<Self> {
        let py = original.py();
        let requires_grad = requires_grad(&original);
        let version = version(&original);
        let detach = || original.call_method0(intern!(py, "detach"));
        let (object, counter) =
            match TensorRef::plain(&original).filter(|_| !TensorRef::is_parameter(&original)) {
                Some(_) if !requires_grad => detach().map(|alias| (alias.clone(), alias))?,
                Some(tensor) if !original.getattr(intern!(py, "is_leaf"))?.is_truthy()? => {
                    (with_same_history(&original, tensor)?, detach()?)
                }
                _ => (original.clone(), original.clone()),
            };
        Ok(Read {
            object: object.unbind(),
            requires_grad,
            counter: counter.unbind(),
            version,
            earlier: earlier.map(Bound::unbind),
            copy: None,
        })
    }

    /// Whether its elements have been overwritten, with no copy kept.
    fn is_lost(&self, py: Python<'_>) -> bool {
        self.earlier.is_none()
            && self.copy.is_none()
            && version(self.counter.bind(py)) != self.version
    }

    /// The value to use in the second run. It is a separate tensor if that run must not write to
    /// the original, or if the engine must not continue into the original's history.
    fn stand_in<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        let earlier = self.earlier.as_ref().or(self.copy.as_ref());
        let mut object = self.object.bind(py).clone();
        // A parameter may have been frozen or thawed since.
        if requires_grad(&object) != self.requires_grad {
            object = object
                .call_method0("detach")?
                .call_method1("requires_grad_", (self.requires_grad,))?;
        }
        let values = match earlier {
            Some(earlier) => tensors::duplicate(earlier.bind(py))?,
            None if self.requires_grad => self.counter.bind(py).clone(),
            None => return Ok(object),
        };
        tensors::with_grad(true, || {
            helpers::second_order(py)?.getattr("StandIn")?.call_method1("apply", (object, [values]))
        })
    }
}

/// A new tensor with the memory and autograd history of `original`. It is not a view, since a view
/// would keep `original` alive.
pub fn with_same_history<'py>(original: &Obj<'py>, tensor: TensorRef<'_>) -> PyResult<Obj<'py>> {
    static RESHAPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = original.py();
    let reshape =
        RESHAPE.get_or_try_init(py, || operator(py, "aten::_unsafe_view").map(Bound::unbind))?;
    tensors::with_grad(true, || reshape.bind(py).call1((original, tensor.sizes())))
}

/// PyTorch marks a storage as not resizable once it shares its memory.
fn may_share_with_numpy(object: &Obj<'_>) -> bool {
    let is_resizable =
        || object.call_method0("untyped_storage")?.call_method0("resizable")?.is_truthy();
    TensorRef::plain(object).is_some() && !is_resizable().unwrap_or(false)
}

fn requires_grad(object: &Obj<'_>) -> bool {
    TensorRef::of(object).is_some_and(TensorRef::requires_grad)
}

fn version(object: &Obj<'_>) -> Option<u32> {
    TensorRef::of(object)?.version()
}
