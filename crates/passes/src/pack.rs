//! Packs the weights of products and convolutions into the layout that the microkernels read. It
//! pays only if [freezing](crate::freeze) then moves the packing out of each run.

use firesteel_ir::{
    Arg, DType, Foreign, Graph, Node, Op, Origin, PACKED_CONVOLUTION, PACKED_PRODUCT, STRIP, Size,
    TensorMeta, Value,
};
use rustc_hash::FxHashMap;

use crate::freeze::Dependence;
use crate::pad::extended;
use crate::rebuild::Rebuild;
use crate::simplify::without_dead_nodes;

/// A product of fewer rows reads its weights where they lie. One of more rows spends too little of
/// its time on packing to be worth a second copy of them.
const ROWS: std::ops::RangeInclusive<i64> = 9..=512;

/// The most that the packed copies of one Graph may take.
const MOST_BYTES: i64 = 512 << 20;

/// A call with packed weights, which are its second argument.
struct Packed {
    name: &'static str,
    args: Vec<Arg<Value>>,
    weights: Value,
    /// The dimensions of the weights: that of the outputs, and then those of the terms of a sum,
    /// from the outermost in a strip.
    order: &'static [usize],
}

/// `fixed` is as for [`crate::freeze`]. `is_claimed` says whether our own routine would run a call.
/// Gives `None` if nothing is packed.
pub fn pack_weights(
    graph: &Graph,
    fixed: &[usize],
    is_claimed: impl Fn(&Node) -> bool,
) -> Option<Graph> {
    let known = Dependence::on(graph, fixed).from_inputs;
    let mut rebuild = Rebuild::new(graph);
    let mut copies = FxHashMap::default();
    let mut bytes = 0;
    for node in graph.nodes.values() {
        let call = as_packed(graph, node).filter(|call| {
            let meta = graph.meta(call.weights);
            known.contains(call.weights)
                && meta.dtype == DType::F32
                && meta.sizes.iter().all(|size| size.as_const() > Some(0))
                && bytes + graph.bytes(call.weights) <= MOST_BYTES
                && is_claimed(node)
        });
        let Some(Packed { name, args, weights, order }) = call else {
            rebuild.keep(node);
            continue;
        };
        let mut args: Vec<_> = args.iter().map(|it| it.map(&mut |it| rebuild.value(*it))).collect();
        let copy = copies.entry((weights, order)).or_insert_with(|| {
            bytes += graph.bytes(weights);
            let weights = rebuild.value(weights);
            pack(&mut rebuild.new, weights, order, &node.origin)
        });
        args[1] = Arg::Tensor(*copy);
        let results = node.results.iter().map(|result| Some(graph.meta((*result)?).clone()));
        let id = rebuild.new.push(Op::Call(Foreign::pure(name)), args, results, &node.origin);
        rebuild.bind(node, rebuild.new.nodes[id].results.clone());
    }
    (!copies.is_empty()).then(|| without_dead_nodes(&rebuild.finish()).verified_after("packing"))
}

fn as_packed(graph: &Graph, node: &Node) -> Option<Packed> {
    let Op::Call(op) = &node.op else { return None };
    let one = Arg::Int(Size::ONE);
    let product = |left: &Value, right: &Value, addend: &Arg<Value>| {
        let args = vec![Arg::Tensor(*left), Arg::None, addend.clone()];
        let packed = Packed { name: PACKED_PRODUCT, args, weights: *right, order: &[1, 0] };
        ROWS.contains(&graph.shapes.hint(&graph.meta(*left).sizes[0])).then_some(packed)
    };
    match (&*op.name, &node.args[..]) {
        ("aten::mm", [Arg::Tensor(left), Arg::Tensor(right)]) => product(left, right, &Arg::None),
        ("aten::addmm", [addend, Arg::Tensor(left), Arg::Tensor(right), beta, alpha])
            if [beta, alpha] == [&one; 2] =>
        {
            product(left, right, addend)
        }
        ("aten::convolution", [_, Arg::Tensor(filters), .., Arg::Bool(false), _, groups]) => {
            let [outputs, inputs, _, _] = &graph.meta(*filters).sizes[..] else { return None };
            let is_depthwise = inputs.is(1) && *groups == Arg::Int(outputs.clone());
            let (args, weights) = (node.args.clone(), *filters);
            let packed = Packed { name: PACKED_CONVOLUTION, args, weights, order: &[0, 2, 3, 1] };
            // A group's filters must start at a strip.
            let in_strips =
                |groups: &Size| outputs.exact_div(&(groups * &Size::from(STRIP as i64)));
            let has_whole_strips =
                matches!(groups, Arg::Int(groups) if in_strips(groups).is_some());
            (*groups == one || is_depthwise || has_whole_strips && !inputs.is(1)).then_some(packed)
        }
        _ => None,
    }
}

fn pack(graph: &mut Graph, weights: Value, order: &[usize], origin: &Origin) -> Value {
    let outputs = order[0];
    let count = graph.shapes.hint(&graph.meta(weights).sizes[outputs]) as usize;
    let [width, strips] = [STRIP, count.div_ceil(STRIP)].map(|size| Size::from(size as i64));
    let weights = extended(graph, weights, outputs, &(&strips * &width), origin);
    let whole = graph.meta(weights).clone();
    let in_order = |sizes: &[Size], first: Size, last: Size| {
        let terms = order[1..].iter().map(|&dim| sizes[dim].clone());
        [first].into_iter().chain(terms).chain([last]).collect()
    };
    let step = &whole.strides[outputs];
    let view = TensorMeta {
        sizes: in_order(&whole.sizes, strips, width.clone()),
        strides: in_order(&whole.strides, step * &width, step.clone()),
        ..whole.clone()
    };
    let packed = TensorMeta::contiguous(view.dtype, &view.sizes);
    let view = graph.push_one(Op::View, &[graph.base(weights)], view, origin);
    graph.push_one(Op::Cast, &[view], packed, origin)
}
