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

/// `graph` is a joint graph whose first `forward` nodes are the forward's. Only `results` can be
/// substituted.
pub fn choose(
    graph: &Graph,
    forward: usize,
    unsaved: &[Unsaved],
    results: &FxHashMap<Value, CallResult>,
) -> Choice {
    let bytes = |choice: &Choice| -> i64 {
        let added = choice.values.iter().copied().filter(|value| !graph.outputs.contains(value));
        let copies = choice.copied.iter().map(|&position| graph.inputs[position]);
        added.chain(copies).map(|value| graph.bytes(value)).sum()
    };
    let [copying, keeping] =
        [i64::MAX, SMALL_BYTES].map(|most| copying_up_to(most, graph, forward, unsaved, results));
    if bytes(&copying) <= bytes(&keeping) { copying } else { keeping }
}

fn copying_up_to(
    most_bytes: i64,
    graph: &Graph,
    forward: usize,
    unsaved: &[Unsaved],
    results: &FxHashMap<Value, CallResult>,
) -> Choice {
    let mut read = EntitySet::new();
    for node in graph.nodes.values().skip(forward).filter(|node| node.op != Op::View) {
        read.extend(elements_read(node).map(|value| graph.base(value)));
    }
    let is_kept = |value: Value| results.contains_key(&value) && !is_checkpointed(graph, value);
    // For a value that cannot be kept, what it is computed from counts as read.
    for node in graph.nodes.values().take(forward).rev() {
        if node.results.iter().flatten().any(|&it| read.contains(it) && !is_kept(it)) {
            read.extend(sources(graph, node));
        }
    }

    let mut unreliable = EntitySet::new();
    for input in unsaved {
        let value = graph.inputs[input.position];
        if !input.can_be_copied || graph.bytes(value) > most_bytes {
            unreliable.insert(value);
        }
    }
    let mut choice = Choice::default();
    for node in graph.nodes.values().take(forward) {
        let is_custom = matches!(&node.op, Op::Call(it) if !it.name.starts_with("aten::"))
            && node.origin.checkpoint == 0;
        choice.follows_custom_operator |= is_custom;
        if is_custom || sources(graph, node).any(|source| unreliable.contains(source)) {
            for &result in node.results.iter().flatten() {
                if read.contains(result) && is_kept(result) {
                    choice.values.push(result);
                } else {
                    unreliable.insert(result);
                }
            }
        }
    }

    // Any other input that a saved tensor follows from has to be copied.
    let mut kept = EntitySet::new();
    kept.extend(choice.values.iter().copied());
    for node in graph.nodes.values().take(forward).rev() {
        if node.results.iter().flatten().any(|&it| read.contains(it) && !kept.contains(it)) {
            read.extend(sources(graph, node));
        }
    }
    let is_read =
        |input: &&Unsaved| input.can_be_copied && read.contains(graph.inputs[input.position]);
    choice.copied.extend(unsaved.iter().filter(is_read).map(|input| input.position));
    choice
}

fn is_checkpointed(graph: &Graph, value: Value) -> bool {
    graph.producer(value).origin.checkpoint != 0
}

/// The values on whose elements the node's results depend. A checkpoint does not count the inputs,
/// since in eager too its second run reads them as they are then.
fn sources<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Value> + 'a {
    let counts =
        |value: &Value| node.origin.checkpoint == 0 || graph.producer(*value).op != Op::Input;
    elements_read(node).filter(|_| node.op != Op::View).map(|it| graph.base(it)).filter(counts)
}

/// The node's operands, without one that only gives it a layout.
fn elements_read(node: &Node) -> impl Iterator<Item = Value> {
    let takes_layout = matches!(&node.op, Op::Call(foreign)
        if foreign.name.contains("_like") || foreign.name.starts_with("aten::new_")
            || &*foreign.name == "aten::copy");
    node.operands().into_iter().skip(usize::from(takes_layout))
}
