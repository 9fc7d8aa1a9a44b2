//! Models what eager's autograd nodes would save. That decides which in-place writes make a
//! backward raise, and which nodes can run only once.
//!
//! The backward's Graph cannot tell this: a formula may save a tensor and read only its sizes.

use firesteel_ir::Value;
use firesteel_passes::partition::Port;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::parts::{Endpoint, Links, Subgraph};
use crate::lower::fake::Tracer;
use crate::lower::lowering::Lowering;
use crate::lower::outputs::OutputPlanner;
use firesteel_capture::object::Obj;
use firesteel_capture::trace::TraceStep;
use firesteel_libtorch::private::{SavedTensors, is_write_to_view, sequence_number};

/// One of the eager nodes that a compiled node replaces.
pub struct EagerNode {
    links: Links,
    /// Whether running the node frees something. If not, it can run again without `retain_graph`.
    pub saves: bool,
    pub is_checkpointed: bool,
    /// The inputs and results whose memory it has saved.
    pub ports: Vec<Port>,
    /// The values whose memory it has saved, unless it is in a checkpoint.
    pub values: Vec<Value>,
    /// The checkpoint that holds what it has saved, if that allows only one backward pass.
    pub single_pass_checkpoint: Option<u32>,
}

/// The inputs that the region's first checkpoint has computed itself, in an earlier region.
pub fn checkpointed_inputs(lowering: &Lowering<'_, '_, '_, '_>) -> Vec<Port> {
    let (before, after) = lowering.trace.steps.split_at(lowering.example_values.start);
    let checkpoint_of = |step: &TraceStep| match step {
        TraceStep::Call(call) => Some(call.origin.checkpoint),
        TraceStep::Assume(..) => None,
    };
    let first = after.iter().find_map(checkpoint_of).filter(|&checkpoint| checkpoint != 0);
    let mut made = FxHashSet::default();
    for step in before {
        if let TraceStep::Call(call) = step
            && Some(call.origin.checkpoint) == first
        {
            call.result.visit(&mut |slot| _ = made.insert(slot));
        }
    }
    let feeds = lowering.feeds.iter().filter(|feed| made.contains(&feed.slot));
    feeds.map(|feed| Port::Input(feed.position)).collect()
}

/// The inputs that are arguments of checkpoints, each with the checkpoint's number.
pub fn checkpoint_arguments(lowering: &Lowering<'_, '_, '_, '_>) -> Vec<(u32, Port)> {
    let input = |&(checkpoint, slot): &(u32, _)| {
        let feeds = lowering.feeds.iter().filter(move |feed| feed.slot == slot);
        feeds.map(move |feed| (checkpoint, Port::Input(feed.position)))
    };
    lowering.trace.checkpoint_arguments.iter().flat_map(input).collect()
}

/// Describes the eager nodes of each subgraph. `tensor_at` gives the fake of an input or a result.
pub fn nodes<'py>(
    parts: &[Subgraph<'py>],
    tracer: &Tracer,
    planner: &OutputPlanner,
    checkpointed_inputs: &[Port],
    checkpoint_arguments: &[(u32, Port)],
    tensor_at: impl Fn(Endpoint) -> Option<Obj<'py>>,
) -> PyResult<Vec<Vec<EagerNode>>> {
    let checkpoint_of =
        |node: &Obj<'_>| tracer.origin_of_node(sequence_number(node)).map_or(0, |it| it.checkpoint);
    // A checkpoint saves its arguments, instead of what its nodes would save.
    let mut arguments = FxHashMap::<u32, Vec<Port>>::default();
    for part in parts {
        for (node, links) in &part.nodes {
            let checkpoint = checkpoint_of(node);
            for (end, edge) in
                links.inputs.iter().map(|&at| &part.inputs[at]).filter(|_| checkpoint != 0)
            {
                let is_outside =
                    matches!(end, Endpoint::Input(_)) || checkpoint_of(&edge.node) != checkpoint;
                if let Some(tensor) = tensor_at(*end).filter(|_| is_outside) {
                    let port = watched_port(&tensor, tracer, planner)?;
                    let port = port.filter(|port| {
                        matches!(port, Port::Output(_))
                            || checkpoint_arguments.contains(&(checkpoint, *port))
                    });
                    arguments.entry(checkpoint).or_default().extend(port);
                }
            }
        }
    }
    let memory =
        |tensor: &Obj<'_>| tracer.place(tensor).ok().map(|it| tracer.builder.memory(it.storage));
    let mut saved = SavedTensors::default();
    let mut describe = |(node, links): &(Obj<'_>, Links)| {
        let tensors = saved.of(node)?;
        let checkpoint = checkpoint_of(node);
        let mut ports = Vec::new();
        for tensor in &tensors {
            // A checkpoint recomputes its own results, so a write to one does no harm.
            let counts = |port: &Port| {
                checkpoint == 0
                    || matches!(port, Port::Input(_)) && !checkpointed_inputs.contains(port)
            };
            ports.extend(watched_port(tensor, tracer, planner)?.filter(counts));
        }
        ports.extend(
            arguments.get(&checkpoint).filter(|_| !tensors.is_empty()).into_iter().flatten(),
        );
        let origin = tracer.origin_of_node(sequence_number(node));
        let is_single_pass = origin.is_some_and(|it| it.is_single_pass) && !tensors.is_empty();
        Ok(EagerNode {
            single_pass_checkpoint: is_single_pass.then_some(checkpoint),
            links: links.clone(),
            is_checkpointed: checkpoint != 0,
            saves: !tensors.is_empty() || is_write_to_view(node)?,
            ports,
            values: tensors.iter().filter(|_| checkpoint == 0).filter_map(memory).collect(),
        })
    };
    parts.iter().map(|part| part.nodes.iter().map(&mut describe).collect()).collect()
}

/// The input or result that shares this fake's version counter.
fn watched_port(
    tensor: &Obj<'_>,
    tracer: &Tracer,
    planner: &OutputPlanner,
) -> PyResult<Option<Port>> {
    let (py, Ok(fake)) = (tensor.py(), tracer.find(tensor)) else { return Ok(None) };
    // A mirror view, such as `view_as_real`, has its own storage here but not in eager.
    let origin = tracer.ancestry(fake).last().unwrap_or(fake);
    let storage = tracer.fakes[origin].place.storage;
    let port =
        tracer.builder.input_of(storage).map(Port::Input).or_else(|| planner.port_of(storage));
    let holder = match port {
        None => return Ok(None),
        Some(Port::Input(_)) => origin,
        // A result of `matmul` or `reshape` can have a version counter that its memory did not
        // begin with.
        Some(Port::Output(_)) => {
            tracer.ancestry(fake).find(|&alias| planner.is_output(alias)).unwrap_or(origin)
        }
    };
    Ok(if tracer.share_version(py, fake, holder)? { port } else { None })
}

/// For each eager node of a subgraph, whether eager would run it to get the needed gradients.
pub fn running(nodes: &[EagerNode], is_needed: &[bool]) -> Vec<bool> {
    let mut runs = vec![false; nodes.len()];
    for (place, EagerNode { links, .. }) in nodes.iter().enumerate().rev() {
        runs[place] =
            links.inputs.iter().any(|&at| is_needed[at]) || links.nodes.iter().any(|&at| runs[at]);
    }
    runs
}

/// Whether any pass through a subgraph frees a tensor that every other pass needs, whichever inputs
/// the passes are for. No node-by-node checks are needed then.
pub fn is_freed_by_any_pass(nodes: &[EagerNode], inputs: usize) -> bool {
    let Some(first) = nodes.iter().position(|node| node.saves) else { return false };
    let is_freed: Vec<_> = (0..nodes.len()).map(|place| place == first).collect();
    !has_open_input(nodes, &is_freed, inputs)
}

/// Whether the gradient of some input can still be computed, once the nodes that `is_freed` marks
/// have been freed.
pub fn has_open_input(nodes: &[EagerNode], is_freed: &[bool], inputs: usize) -> bool {
    let mut is_behind = is_freed.to_vec();
    let mut is_closed = vec![false; inputs];
    for (place, EagerNode { links, .. }) in nodes.iter().enumerate() {
        if is_behind[place] {
            links.nodes.iter().for_each(|&at| is_behind[at] = true);
            links.inputs.iter().for_each(|&at| is_closed[at] = true);
        }
    }
    is_closed.contains(&false)
}
