//! Compiles lowered steps into a [`Region`]: plans its outputs, traces its backward if it needs
//! one, optimises the Graph, and builds the Program.

use std::ops::Range;
use std::sync::Arc;

use firesteel_capture::object::Obj;
use firesteel_capture::trace::{Device, Modes, Slot};
use firesteel_ir::{Arg, Effect, Graph, Op};
use firesteel_passes::{partition, undo};
use pyo3::prelude::*;

use super::freezing::{Freezer, running_statistics};
use super::region::{Region, RegionEffects};
use super::undo::Undo;
use crate::autograd::{self, Differentiation, FreedResult};
use crate::host::Compiled;
use crate::host::tensors::borrow;
use crate::lower::compile::Failure;
use crate::lower::import::{Feed, InputSource};
use crate::lower::lowering::{Item, Lowering};
use crate::lower::outputs::{OutputId, OutputPlanner};
use crate::lower::symbolic::Number;

/// The modes under which autograd histories are inspected and the backward is traced.
const AUTOGRAD_MODES: Modes =
    Modes { grad: true, inference: false, autocast: None, accelerator_autocast: None };

/// The values that a region leaves to later steps.
#[derive(Default)]
struct Results<'py> {
    planner: OutputPlanner,
    bindings: Vec<(Slot, OutputId)>,
    /// The fakes of the results that require a gradient.
    differentiable: Vec<(Slot, Obj<'py>)>,
}

pub fn region(
    lowering: &mut Lowering<'_, '_, '_, '_>,
    steps: Range<usize>,
) -> Result<Region, Failure> {
    let options = lowering.options();
    lowering.check_histories()?;
    lowering.require_finite_floats();
    lowering.example_values.replay.modes.set(AUTOGRAD_MODES)?;
    let Results { mut planner, bindings, mut differentiable } = plan_results(lowering, steps.end)?;
    let spent = FreedResult::take(lowering, &mut planner, &mut differentiable)?;
    let differentiation = Differentiation::trace(lowering, &mut planner, differentiable)?;
    lowering.check_decisions();

    let (graph, inputs) = take_graph(lowering);
    let effects = effects_of(lowering, &graph);
    // The ranges of varying float arguments are checked more strictly here than in some of eager's
    // kernels.
    let takes_floats =
        graph.nodes.values().flat_map(|node| &node.args).any(|arg| matches!(arg, Arg::Number(_)));
    let freezes_statistics = options.freezing && options.device == Device::CPU;
    let statistics = if freezes_statistics { running_statistics(&graph) } else { Vec::new() };
    let may_be_undone = lowering.script.is_risky_from(steps.end);
    let (mut graph, training) = match differentiation {
        Some(differentiation) => {
            let (forward, training) =
                differentiation.split(lowering, graph, steps, super::new_runner)?;
            (forward, Some(Arc::new(training)))
        }
        None => {
            tracing::debug!(target: "aot_graphs", "{graph}");
            (partition::recompute(options.optimise(graph)?, options.memory_budget), None)
        }
    };
    lowering.check_conditions(graph.shapes.conditions());
    let undo = plan_undo(lowering, &graph, &inputs, may_be_undone)?;
    let mut freezer = None;
    if options.freezing && training.is_none() {
        freezer = freeze(lowering, &mut graph, &inputs, &effects.written, statistics)?;
    }
    graph.restorable = undo.iter().flat_map(|undo| undo.positions.clone()).collect();
    let program = compile(lowering, &graph)?;
    Ok(Region {
        inputs,
        effects,
        inference: lowering.inference.unwrap_or(false),
        is_stricter_than_eager: takes_floats || !lowering.must_be_finite.is_empty(),
        may_fail: graph.nodes.values().any(|node| node.op.may_fail()),
        runs_backward: lowering.runs_backward,
        is_checkpointed: lowering.is_checkpointed && training.is_some(),
        program,
        freezer,
        undo,
        specs: planner.specs,
        bindings,
        training,
        spent,
    })
}

fn plan_results<'py>(
    lowering: &mut Lowering<'_, '_, '_, 'py>,
    end: usize,
) -> PyResult<Results<'py>> {
    let mut results = Results::default();
    let escapes = |slot: &Slot| {
        lowering.script.is_needed_from(*slot, end) && !lowering.imported.contains(*slot)
    };
    for slot in lowering.items.keys().filter(escapes).collect::<Vec<_>>() {
        match lowering.items[slot].clone() {
            Some(Item::Tensor(fake)) => {
                results
                    .bindings
                    .push((slot, autograd::plan_result(lowering, &mut results.planner, &fake)?));
                if borrow(&fake)?.requires_grad() {
                    results.differentiable.push((slot, fake));
                }
            }
            Some(Item::Number(Number::Varying(place, _))) => {
                let builder = &mut lowering.tracer.borrow_mut().builder;
                results.bindings.push((slot, results.planner.float(builder, &place)));
            }
            _ => lowering.compute_early(slot),
        }
    }
    Ok(results)
}

/// The finished Graph, and where a run finds each of its inputs.
pub(super) fn take_graph(lowering: &Lowering<'_, '_, '_, '_>) -> (Graph, Vec<InputSource>) {
    let mut tracer = lowering.tracer.borrow_mut();
    let writes = tracer.builder.writes();
    let mut graph = std::mem::take(&mut tracer.builder.graph);
    graph.writes = writes;
    graph.shapes = lowering.symbols.lock().shapes.clone();
    let constants = tracer
        .constants
        .drain(..)
        .map(|(position, tensor)| (position, InputSource::Constant(tensor)));
    let fed = lowering.feeds.iter().map(|feed| (feed.position, feed.input()));
    let mut inputs: Vec<_> = fed.chain(constants).collect();
    inputs.sort_by_key(|(position, _)| *position);
    (graph, inputs.into_iter().map(|(_, input)| input).collect())
}

fn effects_of(lowering: &Lowering<'_, '_, '_, '_>, graph: &Graph) -> RegionEffects {
    let has_new_version =
        |feed: &&Feed<'_>| feed.fake.iter().flat_map(borrow).any(|fake| fake.version() != Some(0));
    RegionEffects {
        written: graph.writes.iter().map(|(position, _)| *position).collect(),
        versioned: lowering
            .feeds
            .iter()
            .filter(has_new_version)
            .map(|feed| feed.position)
            .collect(),
        draws: graph.nodes.values().any(|node| node.effect().is_some()),
        has_ordered_calls: graph.nodes.values().any(|node| node.effect() == Some(Effect::Ordered)),
    }
}

fn plan_undo(
    lowering: &mut Lowering<'_, '_, '_, '_>,
    graph: &Graph,
    inputs: &[InputSource],
    may_be_undone: bool,
) -> Result<Option<Undo>, Failure> {
    let is_plain = |position: &usize| matches!(inputs[*position], InputSource::Slot(_));
    let plan = undo::plan(graph, may_be_undone).filter(|plan| plan.positions.iter().all(is_plain));
    let Some(plan) = plan.filter(|_| lowering.options().settings().generates_kernels) else {
        return Ok(None);
    };
    let undo = Undo::new(lowering.py, lowering.options(), plan)?;
    lowering.check_conditions(undo.save.conditions().iter().cloned());
    Ok(Some(undo))
}

/// Takes the work that depends on parameters and `statistics` alone out of `graph`.
fn freeze(
    lowering: &mut Lowering<'_, '_, '_, '_>,
    graph: &mut Graph,
    inputs: &[InputSource],
    written: &[usize],
    statistics: Vec<usize>,
) -> Result<Option<Freezer>, Failure> {
    let parameters = lowering.example_values.replay.parameters();
    let is_fixed = |position: &usize| {
        !written.contains(position)
            && matches!(&inputs[*position], InputSource::Slot(slot) if parameters.contains(slot) || statistics.contains(position))
    };
    let fixed = (0..inputs.len()).filter(is_fixed).collect();
    let freezer = Freezer::new(lowering.py, lowering.options(), graph, fixed, statistics)?;
    lowering.check_conditions(freezer.iter().flat_map(|it| it.program.conditions()).cloned());
    Ok(freezer)
}

/// `None` where there is nothing to compute.
fn compile(
    lowering: &mut Lowering<'_, '_, '_, '_>,
    graph: &Graph,
) -> Result<Option<Compiled>, Failure> {
    if graph.writes.is_empty()
        && graph.nodes.values().all(|node| matches!(node.op, Op::Input | Op::View))
    {
        return Ok(None);
    }
    let program = lowering.options().build(lowering.py, graph)?;
    lowering.check_conditions(program.conditions().iter().cloned());
    Ok(Some(program))
}
