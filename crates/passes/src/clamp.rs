//! Clamps the indices of gathers and scatters, in a Graph that cannot be trusted to have done so.

use firesteel_ir::{
    Arg, Binary, DType, Graph, Literal, Lookup, Op, Origin, Size, TensorMeta, Value,
};

use crate::rebuild::Rebuild;

/// Makes every index lie within its dimension, provided that the dimension is not empty.
pub fn clamp_indices(graph: &Graph) -> Graph {
    let mut rebuild = Rebuild::new(graph);
    for node in graph.nodes.values() {
        let mut draft = rebuild.draft(node);
        let new = &mut rebuild.new;
        let first_index = if matches!(draft.op, Op::Gather(_)) { 1 } else { 2 };
        if let Op::Gather(lookups) | Op::Scatter(lookups, _) = &mut draft.op {
            let indices = draft.args.split_off(first_index);
            let sizes = &graph.meta(node.operands()[0]).sizes;
            for (lookup, size) in lookups.iter_mut().zip(sizes) {
                if let Lookup::Index(position) = lookup
                    && let Arg::Tensor(index) = indices[*position]
                {
                    *position = draft.args.len() - first_index;
                    draft.args.push(Arg::Tensor(clamped(new, index, size - 1, &node.origin)));
                }
            }
        }
        let id = new.push(draft.op, draft.args, draft.results, &node.origin);
        rebuild.bind(node, rebuild.new.nodes[id].results.clone());
    }
    rebuild.finish().verified_after("clamping indices")
}

/// If `index` is a view, the clamp goes beneath it, so that repeated elements are clamped once.
fn clamped(graph: &mut Graph, index: Value, last: Size, origin: &Origin) -> Value {
    let base = graph.base(index);
    let bounds = [(Binary::Max, Size::ZERO), (Binary::Min, last)];
    let unclamped = bounds.iter().rev().try_fold(base, |value, (op, bound)| {
        let node = graph.producer(value);
        let [operand, limit] = node.operands()[..] else { return None };
        let is_bound = graph.producer(limit).op == Op::Full(Literal::Int(bound.clone()));
        (node.op == Op::Binary(*op) && is_bound).then_some(operand)
    });
    let is_dense = graph.meta(base).is_permuted_contiguous();
    if unclamped.is_some() && is_dense {
        return index;
    }
    let view = graph.meta(index).clone();
    let (mut value, layout) = match is_dense {
        true => (base, graph.meta(base).clone()),
        false => (index, TensorMeta::contiguous(DType::I64, &view.sizes)),
    };
    for (op, bound) in bounds {
        let limit = graph.push_one(Op::Full(Literal::Int(bound)), &[], layout.clone(), origin);
        value = graph.push_one(Op::Binary(op), &[value, limit], layout.clone(), origin);
    }
    if is_dense { graph.push_one(Op::View, &[value], view, origin) } else { value }
}
