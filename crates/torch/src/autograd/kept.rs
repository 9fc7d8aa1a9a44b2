//! Chooses what a forward keeps so that it can run a second time, whatever happens in between.
//!
//! Eager's derivatives read only the tensors that its nodes have saved. A second run has to compute
//! those again, from *unreliable* values: inputs that eager does not save and the user may
//! therefore overwrite, and results of custom operators, whose kernels may depend on a setting.
//!
//! So the forward keeps the first saved tensors that follow from an unreliable value, which never
//! takes more memory than eager does. `python/firesteel/_torch/repairs.py` substitutes them in the
//! second run. It copies the inputs instead where they are small, as biases are, or are no larger
//! than what follows from them.

use cranelift_entity::EntitySet;
use firesteel_ir::{Graph, Node, Op, Value};
use rustc_hash::FxHashMap;

use crate::lower::fake::CallResult;

/// An input of at most this many bytes is copied.
const SMALL_BYTES: i64 = 64 << 10;

#[derive(Default)]
pub struct Choice {
    pub values: Vec<Value>,
    /// The positions of the inputs to copy.
    pub copied: Vec<usize>,
    /// Whether some of `values` follow from a custom operator.
    pub follows_custom_operator: bool,
}

/// An input that eager does not save.
pub struct Unsaved {
    pub position: usize,
    pub can_be_copied: bool,
}

/// `graph` is a joint graph whose first `forward` nodes are the forward's. Eager's nodes outside
/// checkpoints save `saved`. Only `results` can be substituted.
pub fn choose(
    graph: &Graph,
    forward: usize,
    unsaved: &[Unsaved],
    saved: &[Value],
    results: &FxHashMap<Value, CallResult>,
) -> Choice {
    let mut needed = EntitySet::new();
    needed.extend(saved.iter().map(|&value| graph.base(value)));
    let mut keepable = EntitySet::new();
    keepable.extend(
        results.keys().copied().filter(|&it| needed.contains(it) || !is_checkpointed(graph, it)),
    );
    for node in graph.nodes.values().skip(forward) {
        needed.extend(sources(graph, node).filter(|&value| !is_checkpointed(graph, value)));
    }
    // A checkpoint's second run reads the region's inputs as they are then, in eager too.
    for node in graph.nodes.values().take(forward).filter(|node| node.origin.checkpoint != 0) {
        let is_computed = |value: &Value| graph.producer(*value).op != Op::Input;
        let outside = sources(graph, node).filter(|&value| !is_checkpointed(graph, value));
        needed.extend(outside.filter(is_computed));
    }
    let problem = Problem { graph, forward, unsaved, needed, keepable };

    let bytes = |choice: &Choice| -> i64 {
        let added = choice.values.iter().copied().filter(|value| !graph.outputs.contains(value));
        let copies = choice.copied.iter().map(|&position| graph.inputs[position]);
        added.chain(copies).map(|value| graph.bytes(value)).sum()
    };
    let [copying, keeping] = [i64::MAX, SMALL_BYTES].map(|most| problem.copying_up_to(most));
    if bytes(&copying) <= bytes(&keeping) { copying } else { keeping }
}

struct Problem<'a> {
    graph: &'a Graph,
    forward: usize,
    unsaved: &'a [Unsaved],
    /// The values that a second run has to get right.
    needed: EntitySet<Value>,
    keepable: EntitySet<Value>,
}

impl Problem<'_> {
    /// The needed values, and all that they are computed from, as far back as those in `given`.
    fn needed_after(&self, given: &EntitySet<Value>) -> EntitySet<Value> {
        let mut needed = self.needed.clone();
        for node in self.graph.nodes.values().take(self.forward).rev() {
            if node.results.iter().flatten().any(|&it| needed.contains(it) && !given.contains(it)) {
                needed.extend(sources(self.graph, node));
            }
        }
        needed
    }

    fn copying_up_to(&self, most_bytes: i64) -> Choice {
        let graph = self.graph;
        let mut unreliable = EntitySet::new();
        for input in self.unsaved {
            let value = graph.inputs[input.position];
            if !input.can_be_copied || graph.bytes(value) > most_bytes {
                unreliable.insert(value);
            }
        }
        let needed = self.needed_after(&self.keepable);
        let mut choice = Choice::default();
        for node in graph.nodes.values().take(self.forward) {
            let is_custom = matches!(&node.op, Op::Call(it) if it.is_custom());
            choice.follows_custom_operator |= is_custom;
            if is_custom || sources(graph, node).any(|source| unreliable.contains(source)) {
                for &result in node.results.iter().flatten() {
                    if needed.contains(result) && self.keepable.contains(result) {
                        choice.values.push(result);
                    } else {
                        unreliable.insert(result);
                    }
                }
            }
        }

        // Any other input that a needed value follows from has to be copied.
        let mut kept = EntitySet::new();
        kept.extend(choice.values.iter().copied());
        let needed = self.needed_after(&kept);
        let is_needed =
            |input: &&Unsaved| input.can_be_copied && needed.contains(graph.inputs[input.position]);
        choice.copied.extend(self.unsaved.iter().filter(is_needed).map(|input| input.position));
        choice
    }
}

fn is_checkpointed(graph: &Graph, value: Value) -> bool {
    graph.producer(value).origin.checkpoint != 0
}

/// The values on whose elements the node's results depend.
fn sources<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Value> + 'a {
    elements_read(node).filter(|_| node.op != Op::View).map(|it| graph.base(it))
}

/// The node's operands, without one that only gives it a layout.
fn elements_read(node: &Node) -> impl Iterator<Item = Value> {
    let takes_layout = matches!(&node.op, Op::Call(foreign)
        if foreign.name.contains("_like") || foreign.name.starts_with("aten::new_")
            || &*foreign.name == "aten::copy");
    node.operands().into_iter().skip(usize::from(takes_layout))
}
