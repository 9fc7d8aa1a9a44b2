//! Compiles a node's backward under `create_graph=True`, so that second derivatives are compiled.
//!
//! The gradients are then a function of the region's inputs and the tangents, which must itself be
//! differentiable. A new Trace states that function: the region's steps, and one more that runs the
//! engine. It is compiled like any other, and so gets a backward of its own.

use std::sync::Arc;

use cranelift_entity::{EntitySet, PrimaryMap};
use firesteel_capture::object::{Obj, id};
use firesteel_capture::trace::{
    Call, CallEffects, Modes, Observed, Pattern, Slot, Stop, Term, Trace, TraceStep,
};
use firesteel_libtorch::shim::{self, TensorRef};
use firesteel_libtorch::{helpers, private};
use firesteel_passes::partition::Port;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};

use super::parts::Endpoint;
use super::{CompiledNode, Training, watched};
use crate::lower::Options;
use crate::replay::{Replay, Script};

/// A compiled Trace. The `execute` folder, which lies above this one, provides them.
pub trait Runner: Send + Sync {
    fn script(&self) -> &Script;
    fn run_steps<'py>(&self, py: Python<'py>, replay: &mut Replay<'_, 'py>) -> Result<(), Stop>;
}

pub type NewRunner = fn(Python<'_>, Arc<Trace>, Options) -> Box<dyn Runner>;

/// For a pass through a node: which outputs have a tangent, which of those require a gradient, and
/// which inputs need one.
#[derive(PartialEq)]
pub struct PassKey {
    pub tangents: Vec<Option<bool>>,
    pub needed: Vec<bool>,
}

pub struct Derivative {
    pub key: PassKey,
    runner: Box<dyn Runner>,
    /// For each defined tangent.
    tangents: Vec<Slot>,
    /// For each input of the node.
    gradients: Vec<Option<Slot>>,
    /// For each input of the node, the eager nodes of the forward that a backward from its gradient
    /// would free, as `Freed.watch_gradient` in `second_order.py` takes them.
    pub freed_nodes: Vec<Option<Py<PyAny>>>,
}

impl Training {
    /// Whether a second derivative can do without the region's own nodes. It cannot if it passes
    /// through a result, whose hooks would see it, or if the steps have effects.
    pub(super) fn has_compiled_derivatives(&self) -> bool {
        let [part] = &self.parts[..] else { return false };
        let is_pure = |step: &TraceStep| match step {
            TraceStep::Call(call) => {
                let effects = &call.effects;
                !effects.random && !effects.data_dependent && call.origin.checkpoint == 0
            }
            TraceStep::Assume(..) => true,
        };
        let reads_result = |port: &Port| matches!(port, Port::Output(_));
        self.written.is_empty()
            && self.script.trace.steps[self.steps.clone()].iter().all(is_pure)
            && !part.nodes.iter().flat_map(|node| &node.ports).any(reads_result)
            && part.inputs.iter().all(|(end, _)| matches!(end, Endpoint::Input(_)))
            && part
                .outputs
                .iter()
                .all(|(end, _)| matches!(end, Endpoint::Result(_) | Endpoint::Base(_)))
    }

    fn slot_of(&self, end: Endpoint) -> Slot {
        match end {
            Endpoint::Input(position) => self.inputs[position],
            Endpoint::Result(position) | Endpoint::Base(position) => self.results[position],
            Endpoint::Hidden(_) => unreachable!("a lone node has no hidden outputs"),
        }
    }

    /// The slots of the node's inputs that need a gradient.
    pub(super) fn needed_slots(&self, part: &CompiledNode, needed: &[bool]) -> Vec<Slot> {
        let inputs = part.inputs.iter().zip(needed).filter(|(_, is_needed)| **is_needed);
        inputs.map(|((end, _), _)| self.slot_of(*end)).collect()
    }
}

impl Derivative {
    /// Makes the Trace from one eager pass, which took `tangents` through `nodes` to `gradients`. `None` if
    /// those are not all plain and distinct tensors.
    pub fn new<'py>(
        training: &Training,
        key: PassKey,
        tangents: &[Option<Obj<'py>>],
        gradients: &[Option<Obj<'py>>],
        nodes: Vec<&Obj<'py>>,
    ) -> PyResult<Option<Self>> {
        let objects: Vec<_> = tangents.iter().chain(gradients).flatten().collect();
        let addresses: rustc_hash::FxHashSet<_> = objects.iter().map(|it| id(it)).collect();
        if addresses.len() < objects.len()
            || objects.iter().any(|it| TensorRef::plain(it).is_none())
        {
            return Ok(None);
        }
        let py = objects[0].py();
        let original = &training.script.trace;
        let part = &training.parts[0];
        let mut slots: PrimaryMap<Slot, Observed> = original.slots.clone();
        let mut new_slot = |tensor: &Option<Obj<'py>>| {
            Some(slots.push(Observed::Tensor(shim::facts(tensor.as_ref()?)?)))
        };
        let tangent_slots: Vec<_> = tangents.iter().filter_map(&mut new_slot).collect();
        let gradient_slots: Vec<_> = gradients.iter().map(&mut new_slot).collect();

        let roots: Vec<_> = part
            .outputs
            .iter()
            .zip(tangents)
            .filter(|it| it.1.is_some())
            .map(|it| it.0.0)
            .collect();
        let is_base = |end: &Endpoint| {
            Term::Constant(
                PyBool::new(py, matches!(end, Endpoint::Base(_))).to_owned().into_any().unbind(),
            )
        };
        let tuple = |slots: &[Slot]| Term::Tuple(slots.iter().copied().map(Term::Slot).collect());
        let root_slots: Vec<_> = roots.iter().map(|&end| training.slot_of(end)).collect();
        let results = gradient_slots.iter().zip(&key.needed).filter(|(_, is_needed)| **is_needed);
        let results =
            results.map(|(slot, _)| slot.map_or(Pattern::Constant(py.None()), Pattern::Bind));
        let mut steps: Vec<_> =
            original.steps[training.steps.clone()].iter().map(|it| it.clone_ref(py)).collect();
        let origin = steps.iter().rev().find_map(|step| match step {
            TraceStep::Call(call) => Some(call.origin.clone()),
            TraceStep::Assume(..) => None,
        });
        steps.push(TraceStep::Call(Call {
            callee: wrap_pyfunction!(differentiate, py)?.into_any().unbind(),
            args: vec![
                tuple(&root_slots),
                Term::Tuple(roots.iter().map(is_base).collect()),
                tuple(&tangent_slots),
                tuple(&training.needed_slots(part, &key.needed)),
            ],
            kwargs: Vec::new(),
            result: Pattern::Items(results.collect()),
            modes: Modes {
                grad: true,
                inference: false,
                autocast: None,
                accelerator_autocast: None,
            },
            effects: CallEffects::default(),
            origin: origin.unwrap_or_default(),
        }));

        // No guard covers this Trace, so each input must be checked. Lowering trusts only the fixed
        // inputs that a Trace declares, so only those with dynamic sizes are declared.
        let mut read = EntitySet::new();
        steps.iter().for_each(|step| step.visit(&mut |slot| _ = read.insert(slot)));
        let dynamic = original.inputs.iter().filter(|it| it.varying != 0 && read.contains(it.slot));
        let outputs = gradient_slots.iter().flatten().copied().collect();
        let trace = Trace {
            id: original.id,
            slots,
            inputs: dynamic.cloned().collect(),
            steps,
            outputs,
            ..Trace::default()
        };
        Ok(Some(Derivative {
            key,
            runner: (training.new_runner)(py, Arc::new(trace), training.options),
            tangents: tangent_slots,
            gradients: gradient_slots,
            freed_nodes: freed_nodes(py, part, gradients, nodes)?,
        }))
    }

    /// The gradient for each input of the node, given the values that the region read. `None` if
    /// the results do not have the form that they had.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        reads: Vec<(Slot, Obj<'py>)>,
        tangents: &[Option<Obj<'py>>],
    ) -> PyResult<Option<Vec<Option<Obj<'py>>>>> {
        let tangents = self.tangents.iter().copied().zip(tangents.iter().flatten().cloned());
        let outputs = self.runner.script().perform(py, &[], |replay| {
            reads.into_iter().chain(tangents).for_each(|(slot, value)| replay.set(slot, value));
            self.runner.run_steps(py, replay)
        });
        let mut outputs = match outputs {
            Ok(outputs) => outputs.into_iter(),
            Err(Stop::Miss | Stop::Failed) => return Ok(None),
            Err(Stop::Raised(error)) => return Err(error),
        };
        Ok(Some(self.gradients.iter().map(|slot| slot.and_then(|_| outputs.next())).collect()))
    }
}

/// See [`Derivative::freed_nodes`].
fn freed_nodes<'py>(
    py: Python<'py>,
    part: &CompiledNode,
    gradients: &[Option<Obj<'py>>],
    nodes: Vec<&Obj<'py>>,
) -> PyResult<Vec<Option<Py<PyAny>>>> {
    let mut leads_to = vec![Vec::new(); part.nodes.len()];
    for input in 0..part.inputs.len() {
        let only: Vec<_> = (0..part.inputs.len()).map(|other| other == input).collect();
        for (place, runs) in watched::running(&part.nodes, &only).into_iter().enumerate() {
            if runs && part.nodes[place].saves {
                leads_to[place].push(input);
            }
        }
    }
    helpers::second_order(py)?.call_method1("nodes_behind", (gradients, nodes, leads_to))?.extract()
}

/// The last step: `torch.autograd.grad` with `create_graph=True`, from each result or its base.
#[pyfunction]
fn differentiate<'py>(
    py: Python<'py>,
    results: Vec<Obj<'py>>,
    is_base: Vec<bool>,
    tangents: Obj<'py>,
    inputs: Obj<'py>,
) -> PyResult<Obj<'py>> {
    let mut roots = Vec::new();
    for (result, is_base) in results.into_iter().zip(is_base) {
        let base = if is_base { private::base(&result)? } else { None };
        roots.push(base.unwrap_or(result));
    }
    let roots = PyTuple::new(py, roots)?;
    private::run_backward(py)?.call1((roots, tangents, true, true, inputs, true, false))
}
