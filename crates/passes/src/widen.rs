//! Computes 16-bit convolution and attention in `f32`. The casts fuse with the work around them.

use firesteel_ir::{DType, Graph, Node, Op, Origin, Size, TensorMeta, Value};

use crate::layout::outermost_first;
use crate::rebuild::Rebuild;

const OPERATORS: [&str; 4] = [
    "aten::convolution",
    "aten::convolution_backward",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward",
];

/// Widens the calls in the dtypes for which `is_slow` holds. Gives `None` if there are none.
pub fn widen_halves(graph: &Graph, is_slow: impl Fn(DType) -> bool) -> Option<Graph> {
    let is_widened = |node: &Node| {
        matches!(&node.op, Op::Call(it) if OPERATORS.contains(&&*it.name))
            && is_slow(graph.meta(node.operands()[0]).dtype)
    };
    graph.nodes.values().find(|node| is_widened(node))?;
    let mut rebuild = Rebuild::new(graph);
    for node in graph.nodes.values() {
        if !is_widened(node) {
            rebuild.keep(node);
            continue;
        }
        let draft = rebuild.draft(node);
        let new = &mut rebuild.new;
        let args = draft.args.iter().map(|it| it.map(&mut |it| widened(new, *it, &node.origin)));
        let args = args.collect();
        let wide = |meta: &TensorMeta| TensorMeta { dtype: DType::F32, ..meta.clone() };
        let results = draft.results.iter().map(|result| result.as_ref().map(wide));
        let id = new.push(draft.op, args, results, &node.origin);
        let results = new.nodes[id].results.clone().into_iter().zip(draft.results);
        let round = |(wide, meta): (Option<Value>, Option<TensorMeta>)| {
            Some(new.push_one(Op::Cast, &[wide?], meta?, &node.origin))
        };
        let results: Vec<_> = results.map(round).collect();
        rebuild.bind(node, results);
    }
    Some(rebuild.finish().verified_after("widening"))
}

/// The value in `f32`. What it repeats, as a mask does for each head, is stored once.
fn widened(graph: &mut Graph, value: Value, origin: &Origin) -> Value {
    let whole = graph.meta(value).clone();
    if !whole.dtype.is_half() {
        return value;
    }
    let repeated =
        || (0..whole.rank()).filter(|&dim| whole.strides[dim].is(0) && !whole.sizes[dim].is(0));
    let mut distinct = whole.clone();
    repeated().for_each(|dim| distinct.sizes[dim] = Size::ONE);
    let order = outermost_first(&distinct, &graph.shapes).into_iter();
    let mut wide = TensorMeta::dense(DType::F32, &distinct.sizes, order);
    let source = graph.push_one(Op::View, &[graph.base(value)], distinct, origin);
    let cast = graph.push_one(Op::Cast, &[source], wide.clone(), origin);
    repeated().for_each(|dim| wide.strides[dim] = Size::ZERO);
    graph.push_one(Op::View, &[cast], TensorMeta { sizes: whole.sizes.clone(), ..wide }, origin)
}
