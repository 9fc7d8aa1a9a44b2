//! Builds the joint graph: a region's forward and backward in one Graph.
//!
//! PyTorch's own engine runs over the autograd graph of the fakes, so every derivative formula is
//! eager's. A *tangent* is the incoming gradient of an output, and becomes an extra Graph input.
//! [`Differentiation::split`] then partitions the joint graph into forward and backward.

use std::ops::Range;
use std::sync::Mutex;

use firesteel_capture::trace::Slot;
use firesteel_ir::events::{Phase, Stage};
use firesteel_ir::{Graph, Op, Origin, Size, TensorMeta};
use firesteel_passes::functional::{Place, Storage};
use firesteel_passes::partition::{BackwardInput, Joint, Port};
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::parts::{Edge, Endpoint};
use crate::host::dtype_from_object;
use crate::host::refusal::may_reject;
use crate::host::refusal::refuse;
use crate::lower::checks::Check;
use crate::lower::compile::Failure;
use crate::lower::import::Feed;
use crate::lower::lowering::Lowering;
use crate::lower::outputs::{OutputId, OutputPlanner, OutputSpec, add_output};
use crate::lower::symbolic::Number;
use crate::lower::wrapper::Nested;
use firesteel_capture::object::Obj;
use firesteel_libtorch::private;
use firesteel_libtorch::shim::flags::Flags;

use super::rerun::KeptValues;
use super::watched::EagerNode;
use super::{CompiledNode, NewRunner, Training, buckets, kept, parts, rerun, watched};
use crate::lower::fake::Tracer;

/// A backward that has been traced into its forward's Graph.
pub struct Differentiation {
    parts: Vec<CompiledNode>,
    later_views: Vec<OutputId>,
    primals: usize,
    visible: usize,
    inputs: Vec<Slot>,
    results: Vec<Slot>,
    gradient_bytes: Vec<u64>,
    kept: KeptValues,
}

/// Adds what a second run would need to the forward's outputs. `forward` is the number of the
/// forward's nodes.
fn keep_for_second_run(
    lowering: &Lowering<'_, '_, '_, '_>,
    eager_nodes: &[Vec<EagerNode>],
    forward: usize,
) -> KeptValues {
    let tracer = &mut *lowering.tracer.borrow_mut();
    let saved: FxHashSet<_> = eager_nodes.iter().flatten().flat_map(|it| &it.ports).collect();
    let is_unsaved =
        |feed: &&Feed<'_>| feed.fake.is_some() && !saved.contains(&Port::Input(feed.position));
    let unsaved = |feed: &Feed<'_>| kept::Unsaved {
        position: feed.position,
        can_be_copied: feed.path.is_empty(),
    };
    let unsaved: Vec<_> = lowering.feeds.iter().filter(is_unsaved).map(unsaved).collect();
    let graph = &mut tracer.builder.graph;
    graph.shapes = lowering.symbols.lock().shapes.clone();
    let values: Vec<_> = eager_nodes.iter().flatten().flat_map(|it| &it.values).copied().collect();
    let choice = kept::choose(graph, forward, &unsaved, &values, &tracer.call_results);
    let mut outputs: FxHashMap<_, _> = graph.outputs.iter().copied().zip(0..).collect();
    let mut kept = KeptValues {
        first_hidden: graph.outputs.len(),
        follows_custom_operator: choice.follows_custom_operator,
        ..KeptValues::default()
    };
    for value in choice.values {
        let position = *outputs.entry(value).or_insert_with(|| {
            graph.outputs.push(value);
            graph.outputs.len() - 1
        });
        kept.outputs.push((position, tracer.call_results[&value].clone()));
    }
    // A custom `Function` may save a tensor that no result depends on. As an output, it does not
    // pass for something that the backward computes from the inputs.
    let live = firesteel_passes::ancestors(graph, graph.outputs.clone());
    for value in values.into_iter().map(|value| graph.base(value)).collect::<Vec<_>>() {
        let is_dead =
            !live.contains(graph.values[value].node) && graph.producer(value).op != Op::Input;
        if is_dead && outputs.insert(value, graph.outputs.len()).is_none() {
            graph.outputs.push(value);
        }
    }
    let is_copied = |feed: &&Feed<'_>| choice.copied.contains(&feed.position);
    kept.copied
        .extend(lowering.feeds.iter().filter(is_copied).map(|feed| (feed.slot, feed.position)));
    kept
}

/// The fakes of the region's differentiable inputs and results, between which the backward runs.
struct Boundary<'py> {
    inputs: Vec<Obj<'py>>,
    results: Vec<Obj<'py>>,
}

/// How a run builds the tensor at one [`Endpoint`] of a subgraph, and the layout with which its
/// tangent is traced.
struct PlannedEnd {
    output: OutputId,
    layout: Nested<TensorMeta>,
}

type PlannedEnds = FxHashMap<Endpoint, PlannedEnd>;

impl<'py> Boundary<'py> {
    fn plan_ends(
        &self,
        tracer: &mut Tracer,
        planner: &mut OutputPlanner,
        found: &[parts::Subgraph<'py>],
    ) -> PyResult<PlannedEnds> {
        let mut planned = PlannedEnds::default();
        for (end, edge) in found.iter().flat_map(|part| part.outputs.iter().chain(&part.inputs)) {
            let fake = match *end {
                _ if planned.contains_key(end) => continue,
                Endpoint::Input(position) => Some(self.inputs[position].clone()),
                Endpoint::Result(position) => Some(self.results[position].clone()),
                Endpoint::Base(position) => private::base(&self.results[position])?,
                Endpoint::Hidden(_) => None,
            };
            let plan = match fake {
                Some(fake) => PlannedEnd {
                    output: planner.tensor(tracer, &fake)?,
                    layout: Nested::of(&fake, &mut |it| Ok(dense(&tracer.place(it)?.meta)))?,
                },
                None if !tracer.wrappers.is_empty() => {
                    return Err(refuse("a hidden gradient may be a tensor subclass"));
                }
                None => {
                    let meta = hidden_form(edge)?;
                    let output =
                        planner.specs.push(OutputSpec::Placeholder(meta.clone(), tracer.device()));
                    PlannedEnd { output, layout: Nested::Plain(meta) }
                }
            };
            planned.insert(*end, plan);
        }
        Ok(planned)
    }

    /// The results that are views, with the sequence numbers of their nodes, in the order in which
    /// eager makes them.
    fn plan_views(
        &self,
        tracer: &mut Tracer,
        planner: &mut OutputPlanner,
    ) -> PyResult<Vec<(u64, OutputId)>> {
        let mut views = Vec::new();
        for fake in &self.results {
            if private::base(fake)?.is_some()
                && let Some(edge) = Edge::of(fake)?
            {
                views.push((private::sequence_number(&edge.node), planner.tensor(tracer, fake)?));
            }
        }
        views.sort_by_key(|view| view.0);
        Ok(views)
    }

    /// A fake that shares memory with the tensor at `end`.
    fn alias(&self, end: Endpoint) -> Option<Obj<'py>> {
        match end {
            Endpoint::Input(position) => Some(self.inputs[position].clone()),
            Endpoint::Result(position) | Endpoint::Base(position) => {
                Some(self.results[position].clone())
            }
            Endpoint::Hidden(_) => None,
        }
    }
}

struct TracedBackward<'py> {
    /// For each output of each subgraph, the positions of its tangent among the joint graph's
    /// tangents.
    tangents: Vec<Nested<usize>>,
    /// The fake gradient for each input of each subgraph.
    gradients: Vec<Option<Obj<'py>>>,
}

/// Refuses a region that would become many autograd nodes with little work each, as a loop that
/// returns all its small intermediates does. A compiled node costs as much as several of eager's.
fn check_nodes_pay(
    lowering: &Lowering<'_, '_, '_, '_>,
    found: &[parts::Subgraph<'_>],
) -> PyResult<()> {
    const MANY_NODES: usize = 16;
    const EAGER_NODES_PER_NODE: usize = 5;
    /// An operator on this many bytes takes eager as long again as an operator on none.
    const BYTES_PER_EAGER_NODE: usize = 32 << 10;
    if found.len() < MANY_NODES {
        return Ok(());
    }
    let graph = &lowering.tracer.borrow().builder.graph;
    let shapes = &lowering.symbols.lock().shapes;
    let computed =
        graph.values.keys().filter(|&value| matches!(graph.producer(value).op, Op::Call(_)));
    let bytes: i64 = computed.map(|value| graph.meta(value).bytes(shapes)).sum();
    let eager_nodes: usize = found.iter().map(|subgraph| subgraph.nodes.len()).sum();
    if eager_nodes + bytes as usize / BYTES_PER_EAGER_NODE < EAGER_NODES_PER_NODE * found.len() {
        return Err(refuse(
            "its many small results would cost autograd more than they do in eager",
        ));
    }
    Ok(())
}

/// Adds a Graph input for each tangent, and runs the engine from them.
fn trace_backward<'py>(
    lowering: &mut Lowering<'_, '_, '_, 'py>,
    found: &[parts::Subgraph<'py>],
    ends: &PlannedEnds,
) -> PyResult<TracedBackward<'py>> {
    let py = lowering.py;
    let mut tracer = lowering.tracer.borrow_mut();
    let forward_nodes = tracer.builder.graph.nodes.len();
    let mut fakes = Vec::new();
    for (end, _) in found.iter().flat_map(|part| &part.outputs) {
        fakes.push(Some(
            ends[end].layout.assemble(py, &mut |meta, _| tracer.input(py, meta.clone()))?,
        ));
    }
    // Take the nesting from the tangents themselves. A subclass's flatten context may record
    // `requires_grad`, which is false for a tangent.
    let mut positions = 0..;
    let number = |tangent| Nested::of(tangent, &mut |_| Ok(positions.next().unwrap_or_default()));
    let tangents = fakes.iter().flatten().map(number).collect::<PyResult<_>>()?;
    let input_count = tracer.builder.graph.inputs.len();
    let memory = |tracer: &Tracer, count| -> Vec<_> {
        tracer
            .fakes
            .values()
            .take(count)
            .map(|it| tracer.builder.memory(it.place.storage))
            .collect()
    };
    let before = memory(&tracer, tracer.fakes.len());
    tracer.builder.origin = Origin::default();
    tracer.in_backward = true;
    tracer.notes_results = false;
    drop(tracer);

    let gradients =
        lowering.on_fakes(|| may_reject(py, parts::pull_back(py, found, &fakes, false)))?;
    let graph = &lowering.tracer.borrow().builder.graph;
    let has_effects = graph.nodes.values().skip(forward_nodes).any(|node| node.effect().is_some());
    let writes = memory(&lowering.tracer.borrow(), before.len()) != before;
    if has_effects || writes || graph.inputs.len() != input_count {
        return Err(refuse("its backward has effects or constants"));
    }
    Ok(TracedBackward { tangents, gradients })
}

/// Adds gradients to the joint graph's outputs, once for each storage.
struct GradientOutputs {
    /// How many outputs come before the first gradient.
    visible: usize,
    positions: FxHashMap<Storage, usize>,
}

impl GradientOutputs {
    /// Adds the gradient of each input of `part`.
    fn add(
        &mut self,
        tracer: &mut Tracer,
        part: &mut CompiledNode,
        fakes: &[Option<Obj<'_>>],
    ) -> PyResult<()> {
        let mut places = FxHashMap::default();
        let mut place_of = |fake: &Obj<'_>| {
            let Place { storage, meta } = tracer.place(fake)?.clone();
            let position = *self
                .positions
                .entry(storage)
                .or_insert_with(|| add_output(&mut tracer.builder, storage));
            Ok(*places.entry((position - self.visible, meta)).or_insert_with_key(|gradient| {
                part.gradients.push(gradient.clone());
                part.gradients.len() - 1
            }))
        };
        for fake in fakes {
            part.gradient_of
                .push(fake.as_ref().map(|fake| Nested::of(fake, &mut place_of)).transpose()?);
        }
        Ok(())
    }
}

impl Differentiation {
    /// Traces the backward into the region's Graph. `None` if the region created no autograd node
    /// for any result.
    pub fn trace<'py>(
        lowering: &mut Lowering<'_, '_, '_, 'py>,
        planner: &mut OutputPlanner,
        results: Vec<(Slot, Obj<'py>)>,
    ) -> PyResult<Option<Self>> {
        let feeds = lowering.feeds.iter().filter(|feed| feed.requires_grad);
        let (inputs, input_fakes): (Vec<_>, Vec<_>) =
            feeds.filter_map(|feed| Some((feed.slot, feed.fake.clone()?))).unzip();
        let (results, result_fakes): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let boundary = Boundary { inputs: input_fakes, results: result_fakes };
        let gradient_bytes = buckets::communicated_bytes(lowering, &inputs)?;
        let found = lowering
            .on_fakes(|| parts::find(&boundary.results, &boundary.inputs, &gradient_bytes))?;
        if found.is_empty() {
            return Ok(None);
        }
        check_nodes_pay(lowering, &found)?;

        let _phase =
            Phase::begin(Stage::Autograd, "trace the backward", lowering.tracer.borrow().calls);
        let mut tracer = lowering.tracer.borrow_mut();
        let ends = boundary.plan_ends(&mut tracer, planner, &found)?;
        let mut views = boundary.plan_views(&mut tracer, planner)?.into_iter().peekable();
        let checkpointed = watched::checkpointed_inputs(lowering);
        let arguments = watched::checkpoint_arguments(lowering);
        let alias = |end| boundary.alias(end);
        let eager_nodes =
            watched::nodes(&found, &tracer, planner, &checkpointed, &arguments, alias)?;
        let primals = tracer.builder.graph.inputs.len();
        let forward = tracer.builder.graph.nodes.len();
        drop(tracer);
        let backward = trace_backward(lowering, &found, &ends)?;
        let kept = keep_for_second_run(lowering, &eager_nodes, forward);

        let mut tracer = lowering.tracer.borrow_mut();
        let visible = tracer.builder.graph.outputs.len();
        let mut tangents = backward.tangents.into_iter();
        let mut gradients = &backward.gradients[..];
        let mut outputs = GradientOutputs { visible, positions: FxHashMap::default() };
        let planned = |edges: &[(Endpoint, Edge<'_>)]| {
            edges.iter().map(|(end, _)| (*end, ends[end].output)).collect()
        };
        let mut parts = Vec::new();
        for (subgraph, nodes) in found.iter().zip(eager_nodes) {
            let next_view =
                || views.next_if(|view| Some(view.0) < subgraph.result_sequence).map(|view| view.1);
            let mut part = CompiledNode {
                earlier_views: std::iter::from_fn(next_view).collect(),
                outputs: planned(&subgraph.outputs),
                inputs: planned(&subgraph.inputs),
                tangents: tangents.by_ref().take(subgraph.outputs.len()).collect(),
                gradients: Vec::new(),
                gradient_of: Vec::new(),
                saved: nodes.iter().flat_map(|node| &node.ports).copied().collect(),
                is_freed_by_any_pass: watched::is_freed_by_any_pass(&nodes, subgraph.inputs.len()),
                nodes,
                programs: Mutex::default(),
            };
            let (own, rest) = gradients.split_at(subgraph.inputs.len());
            gradients = rest;
            outputs.add(&mut tracer, &mut part, own)?;
            parts.push(part);
        }
        let later_views = views.map(|view| view.1).collect();
        Ok(Some(Differentiation {
            parts,
            later_views,
            primals,
            visible,
            inputs,
            results,
            gradient_bytes,
            kept,
        }))
    }

    /// Partitions the joint `graph`. Returns the forward Graph, and the [`Training`] from which
    /// backward Programs are built on demand.
    pub fn split(
        self,
        lowering: &Lowering<'_, '_, '_, '_>,
        graph: Graph,
        steps: Range<usize>,
        new_runner: NewRunner,
    ) -> Result<(Graph, Training), Failure> {
        tracing::debug!(target: "aot_joint_graph", "{graph}");
        let Differentiation {
            mut parts,
            later_views,
            primals,
            visible,
            inputs,
            results,
            gradient_bytes,
            mut kept,
        } = self;
        let options = lowering.options();
        let feeds = lowering
            .feeds
            .iter()
            .filter(|feed| graph.writes.iter().any(|write| write.0 == feed.position));
        let slot = |feed: &Feed<'_>| feed.path.is_empty().then_some(feed.slot);
        let written = feeds
            .map(slot)
            .collect::<Option<_>>()
            .ok_or_else(|| refuse("it writes to a tensor subclass"))?;
        let mut joint =
            Joint { graph, primals, results: visible, has_several_nodes: parts.len() > 1 };
        // A float input is not a tensor, and an overwritten input no longer holds the value that
        // was read. Both are therefore saved as copies.
        let floats = lowering.feeds.iter().filter(|feed| feed.fake.is_none());
        let floats: FxHashSet<_> = floats.map(|float| Port::Input(float.position)).collect();
        let overwritten: FxHashSet<_> =
            joint.graph.writes.iter().map(|write| Port::Input(write.0)).collect();
        let keeps_its_value = |port: &Port| !overwritten.contains(port);
        // Save whatever eager saves, needed or not, so that autograd's version check notices an
        // overwrite.
        for part in &mut parts {
            let read = joint.ports_read(&part.gradient_positions()).into_iter();
            part.saved.extend(
                read.filter(|port| {
                    keeps_its_value(port) && !is_from_checkpoint(&joint.graph, *port)
                }),
            );
            let mut passed = floats.clone();
            part.saved.retain(|&port| passed.insert(port));
        }
        // A write through `.data` advances no version. So recompute only from tensors whose
        // elements eager's formulas read too. Some formulas take a tensor, such as a norm's bias,
        // for its sizes alone.
        let watched: FxHashSet<_> =
            parts.iter().flat_map(|part| &part.saved).copied().filter(keeps_its_value).collect();
        joint.graph = options.decompose(joint.graph)?;
        let gradients: Vec<_> = parts.iter().flat_map(CompiledNode::gradient_positions).collect();
        let mut shared = joint.ports_read(&gradients);
        shared.retain(|port| watched.contains(port));
        // No user can reach an output that was added only to be kept.
        shared.extend((kept.first_hidden..visible).map(Port::Output));
        joint.graph = options.simplify(joint.graph);
        let _phase = Phase::begin(Stage::Autograd, "partition", joint.graph.nodes.len());
        // A Snapshot has its own copy of an input that the region overwrites.
        kept.copied.retain(|_, position| {
            let port = Port::Input(*position);
            keeps_its_value(&port) && !watched.contains(&port)
        });
        let mut copied: Vec<_> = kept.copied.values().copied().collect();
        copied.sort_unstable();
        let (forward, split) = joint.split(&shared, &copied, options.memory_budget);
        tracing::debug!(target: "aot_graphs", "{forward}");
        for part in &mut parts {
            let mut saved: FxHashSet<_> = part.saved.iter().copied().collect();
            for source in split.backward(&part.gradient_positions(), &|_| true).sources {
                if let BackwardInput::Saved(port) = source
                    && saved.insert(port)
                {
                    part.saved.push(port);
                }
            }
        }

        let is_watched = |feed: &&Feed<'_>| watched.contains(&Port::Input(feed.position));
        let watched_slots =
            lowering.feeds.iter().filter(is_watched).map(|feed| feed.slot).collect();
        let reads = rerun::reads(lowering.trace, &steps, &inputs, &watched_slots);
        let script = lowering.script.clone();
        let formula_test = |check: &Check| match check {
            Check::Formulas(test) => Some(test.clone_ref(lowering.py)),
            _ => None,
        };
        let training = Training {
            options,
            parts,
            later_views,
            split,
            visible,
            written,
            script,
            steps,
            reads,
            flags: Flags::now(),
            formula_tests: lowering.checks.iter().filter_map(formula_test).collect(),
            kept,
            inputs,
            results,
            gradient_bytes,
            reruns_in_a_row: 0.into(),
            eager_calls: 0.into(),
            derivatives: Mutex::default(),
            new_runner,
        };
        training.log_division();
        Ok((forward, training))
    }
}

fn is_from_checkpoint(graph: &Graph, port: Port) -> bool {
    matches!(port, Port::Output(at) if graph.producer(graph.base(graph.outputs[at])).origin.checkpoint != 0)
}

/// The layout in which the gradient for such a tensor is likely to arrive.
fn dense(meta: &TensorMeta) -> TensorMeta {
    if meta.is_dense() { meta.clone() } else { TensorMeta::contiguous(meta.dtype, &meta.sizes) }
}

/// The contiguous layout for the gradient that crosses a hidden edge, read from the node's input
/// metadata.
fn hidden_form(edge: &Edge<'_>) -> PyResult<TensorMeta> {
    let (sizes, dtype) = private::gradient_form(&edge.node, edge.position)?;
    let size = |size: PyResult<Obj<'_>>| {
        if let Some(Number::Int(size)) = Number::of(&size.ok()?) { Some(size) } else { None }
    };
    let sizes: Option<Vec<Size>> = sizes.try_iter()?.map(size).collect();
    let (dtype, sizes) = dtype_from_object(&dtype)
        .zip(sizes)
        .ok_or_else(|| refuse("a gradient has an unknown form"))?;
    Ok(TensorMeta::contiguous(dtype, &sizes))
}
