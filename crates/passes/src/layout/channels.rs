//! Keeps activations channels-last across a network.
//!
//! Convolutions run fastest with channels innermost, so their results are laid out that way, and
//! whatever is computed from such a value follows it. Views are restated against the new layout.
//! Where eager's layout can be seen (outputs, writes, most foreign calls, and views that cannot be
//! restated) a copy restores it.

use cranelift_entity::SecondaryMap;
use firesteel_ir::{Arg, DType, Graph, Node, Op, TensorMeta, Value};
use rustc_hash::FxHashSet;

use super::{outermost_first, translate_view};

/// With fewer channels than this innermost, vectors would be mostly empty.
const FEWEST_CHANNELS: i64 = 8;

/// What an operation needs of its operands' layouts, and how its results' layouts are chosen.
#[derive(Clone, Copy, PartialEq)]
enum LayoutRole {
    /// Must see eager's layouts.
    Strict,
    /// Reads any layout. Its results keep eager's layouts.
    Tolerant,
    /// Reads any layout. Its results take the layout of an operand.
    Following,
    /// Reads any layout. Its result is best laid out channels-last.
    Leading,
}

fn layout_role(op: &Op) -> LayoutRole {
    let Op::Call(foreign) = op else {
        return if matches!(op, Op::Overlay(_)) {
            LayoutRole::Strict
        } else {
            LayoutRole::Following
        };
    };
    match foreign.name.strip_prefix("aten::").unwrap_or_default() {
        "convolution" => LayoutRole::Leading,
        "convolution_backward"
        | "max_pool2d_with_indices"
        | "max_pool2d_with_indices_backward"
        | "avg_pool2d"
        | "avg_pool2d_backward"
        | "_adaptive_avg_pool2d"
        | "_adaptive_avg_pool2d_backward"
        | "upsample_bilinear2d" => LayoutRole::Following,
        "mm" | "addmm" | "bmm" | "baddbmm" => LayoutRole::Tolerant,
        _ => LayoutRole::Strict,
    }
}

/// `None` where there is no convolution.
pub fn put_last(graph: &Graph) -> Option<Graph> {
    graph.nodes.values().find(|node| layout_role(&node.op) == LayoutRole::Leading)?;
    let mut pass = Layouts {
        old: graph,
        new: Graph { shapes: graph.shapes.clone(), ..Graph::default() },
        outputs: graph.outputs.iter().copied().collect(),
        chosen: SecondaryMap::new(),
        restored: SecondaryMap::new(),
    };
    graph.nodes.values().for_each(|node| pass.visit(node));
    pass.new.inputs = graph.inputs.iter().map(|&input| pass.restored(input)).collect();
    pass.new.outputs = graph.outputs.iter().map(|&output| pass.restored(output)).collect();
    pass.new.writes =
        graph.writes.iter().map(|&(input, value)| (input, pass.restored(value))).collect();
    Some(pass.new)
}

struct Layouts<'a> {
    old: &'a Graph,
    new: Graph,
    outputs: FxHashSet<Value>,
    /// Each old value's counterpart in the new graph. A view has none until it is needed.
    chosen: SecondaryMap<Value, Option<Value>>,
    /// Each old value's counterpart in eager's layout, if one has been made.
    restored: SecondaryMap<Value, Option<Value>>,
}

impl Layouts<'_> {
    fn visit(&mut self, node: &Node) {
        if node.op == Op::View {
            return;
        }
        let layout_role = layout_role(&node.op);
        let mut operand = |&value: &Value| {
            if layout_role == LayoutRole::Strict {
                self.restored(value)
            } else {
                self.chosen(value)
            }
        };
        let args: Vec<Arg<Value>> = node.args.iter().map(|arg| arg.map(&mut operand)).collect();
        let metas = node.results.iter().enumerate().map(|(position, result)| {
            let meta = self.old.meta((*result)?);
            let relaid = self
                .order(node, position, meta)
                .map(|order| TensorMeta::dense(meta.dtype, &meta.sizes, order.into_iter()));
            Some(
                relaid
                    .filter(|relaid| !relaid.has_strides_of(meta))
                    .unwrap_or_else(|| meta.clone()),
            )
        });
        let metas: Vec<_> = metas.collect();
        let id = self.new.push(node.op.clone(), args, metas, &node.origin);
        for (&old, &new) in
            node.results.iter().flatten().zip(self.new.nodes[id].results.iter().flatten())
        {
            self.chosen[old] = Some(new);
            self.restored[old] = (self.new.meta(new) == self.old.meta(old)).then_some(new);
        }
    }

    /// The order of dimensions, from the outermost, that a result should have instead of eager's.
    fn order(&self, node: &Node, position: usize, meta: &TensorMeta) -> Option<Vec<usize>> {
        if node.results[position].is_some_and(|result| self.outputs.contains(&result)) {
            return None;
        }
        match layout_role(&node.op) {
            LayoutRole::Strict | LayoutRole::Tolerant => None,
            LayoutRole::Leading if self.suits_channels_last(meta) => {
                Some([0].into_iter().chain(2..meta.rank()).chain([1]).collect())
            }
            // Only results with the first result's sizes are images. The gradient of a
            // convolution's weight keeps the layout of its parameter.
            LayoutRole::Following
                if position > 0 && self.old.meta(node.results[0]?).sizes != meta.sizes =>
            {
                None
            }
            LayoutRole::Leading | LayoutRole::Following => {
                node.operands().into_iter().find_map(|operand| {
                    let leader = self.new.meta(self.chosen[operand]?);
                    let repeats = (0..leader.rank())
                        .any(|dim| leader.strides[dim].is(0) && !leader.sizes[dim].is(1));
                    let leads = leader.rank() == meta.rank()
                        && !repeats
                        && !leader.has_strides_of(self.old.meta(operand));
                    leads.then(|| outermost_first(leader, &self.new.shapes))
                })
            }
        }
    }

    fn suits_channels_last(&self, meta: &TensorMeta) -> bool {
        meta.dtype == DType::F32
            && matches!(meta.rank(), 3..=5)
            && self.new.shapes.hint(&meta.sizes[1]) >= FEWEST_CHANNELS
    }

    /// The counterpart of an old value, in whichever layout was chosen for it.
    fn chosen(&mut self, value: Value) -> Value {
        if let Some(chosen) = self.chosen[value] {
            return chosen;
        }
        let old_base = self.old.base(value);
        let base = self.chosen(old_base);
        let before = self.old.meta(old_base);
        let after = self.new.meta(base);
        let translated = (before != after)
            .then(|| translate_view(self.old.meta(value), before, after, &self.new.shapes));
        let chosen = match translated.flatten() {
            Some(meta) => {
                self.new.push_one(Op::View, &[base], meta, &self.old.producer(value).origin)
            }
            None => self.restored(value),
        };
        *self.chosen[value].insert(chosen)
    }

    /// The counterpart of an old value in eager's layout, copied if necessary.
    fn restored(&mut self, value: Value) -> Value {
        if let Some(restored) = self.restored[value] {
            return restored;
        }
        let producer = self.old.producer(value);
        let (op, source) = match producer.op {
            Op::View => (Op::View, self.restored(self.old.base(value))),
            _ => (Op::Cast, self.chosen(value)),
        };
        let restored =
            self.new.push_one(op, &[source], self.old.meta(value).clone(), &producer.origin);
        *self.restored[value].insert(restored)
    }
}
