//! Pads the operands of large 16-bit products with zeros, so that each row is a multiple of 16
//! bytes long. cuBLAS can use its fastest kernels only then. The padding fuses with the work that
//! makes an operand, and the slice of the result with the work that reads it.

use firesteel_ir::{Arg, Graph, Literal, Node, Op, Origin, Size, TensorMeta, Value};
use rustc_hash::FxHashMap;

use crate::rebuild::Rebuild;

const MULTIPLE: i64 = 8;
/// If a side of the product is shorter, copying an operand takes about as long as multiplying.
const SHORTEST_SIDE: i64 = 256;

/// Gives `None` if no product needs padding.
pub fn pad_products(graph: &Graph) -> Option<Graph> {
    graph.nodes.values().find_map(|node| padded_sides(graph, node))?;
    let mut rebuild = Rebuild::new(graph);
    let mut padder = Padder::default();
    for node in graph.nodes.values() {
        let Some([rows, depth, columns]) = padded_sides(graph, node) else {
            rebuild.keep(node);
            continue;
        };
        let mut draft = rebuild.draft(node);
        let new = &mut rebuild.new;
        let result = draft.results[0].take().expect("a product has a result");
        let whole = TensorMeta::contiguous(result.dtype, &[rows.clone(), columns.clone()]);
        let sizes = [vec![columns.clone()], vec![rows, depth.clone()], vec![depth, columns]];
        let operands = draft.args.iter_mut().filter(|arg| matches!(arg, Arg::Tensor(_)));
        for (operand, sizes) in operands.rev().zip(sizes.iter().rev()) {
            *operand = operand.map(&mut |&value| padder.pad(new, value, sizes, &node.origin));
        }
        let window = TensorMeta { sizes: result.sizes.clone(), ..whole.clone() };
        let id = new.push(draft.op, draft.args, [Some(whole.clone())], &node.origin);
        let mut value = new.nodes[id].results[0].expect("a product has a result");
        if window != whole {
            value = new.push_one(Op::View, &[value], window, &node.origin);
            value = new.push_one(Op::Cast, &[value], result, &node.origin);
        }
        rebuild.bind(node, [Some(value)]);
    }
    let padded = Graph { restorable: graph.restorable.clone(), ..rebuild.finish() };
    Some(padded.verified_after("padding"))
}

/// The rows, depth and columns that a product should have, if they are not those that it has.
fn padded_sides(graph: &Graph, node: &Node) -> Option<[Size; 3]> {
    let Op::Call(op) = &node.op else { return None };
    let (left, right) = match (&*op.name, &node.args[..]) {
        ("aten::mm", [Arg::Tensor(left), Arg::Tensor(right)]) => (left, right),
        ("aten::addmm", [Arg::Tensor(bias), Arg::Tensor(left), Arg::Tensor(right), ..])
            if graph.meta(*bias).sizes[..] == graph.meta(*right).sizes[1..] =>
        {
            (left, right)
        }
        _ => return None,
    };
    let left = graph.meta(*left);
    let right = graph.meta(*right);
    let sides = [&left.sizes[0], &left.sizes[1], &right.sizes[1]];
    if !left.dtype.is_half() || sides.iter().any(|side| graph.shapes.hint(side) < SHORTEST_SIDE) {
        return None;
    }
    // Only a side that lies along the rows of an operand or of the result matters.
    let matters = [is_transposed(left), !is_transposed(left) || is_transposed(right), true];
    let padded = [0, 1, 2].map(|at| match sides[at].as_const() {
        Some(side) if matters[at] => Size::from((side + MULTIPLE - 1) / MULTIPLE * MULTIPLE),
        _ => sides[at].clone(),
    });
    padded.iter().ne(sides).then_some(padded)
}

fn is_transposed(meta: &TensorMeta) -> bool {
    meta.rank() == 2 && meta.strides[0].is(1)
}

/// The padded copies so far, by their source's memory and layout and their sizes. A matrix and its
/// transpose share one.
#[derive(Default)]
struct Padder(FxHashMap<(Value, TensorMeta, Vec<Size>), Value>);

impl Padder {
    fn pad(&mut self, graph: &mut Graph, value: Value, sizes: &[Size], origin: &Origin) -> Value {
        let mut meta = graph.meta(value).clone();
        if meta.sizes[..] == *sizes {
            return value;
        }
        let turns = is_transposed(&meta);
        let turn = |meta: &mut TensorMeta| {
            meta.sizes.reverse();
            meta.strides.reverse();
        };
        let mut sizes = sizes.to_vec();
        if turns {
            turn(&mut meta);
            sizes.reverse();
        }
        let entry = self.0.entry((graph.base(value), meta, sizes));
        let padded = *entry.or_insert_with_key(|(base, meta, sizes)| {
            let view = graph.push_one(Op::View, &[*base], meta.clone(), origin);
            let extend = |value, dim: usize| extended(graph, value, dim, &sizes[dim], origin);
            (0..sizes.len()).fold(view, extend)
        });
        let mut layout = graph.meta(padded).clone();
        turn(&mut layout);
        if turns { graph.push_one(Op::View, &[padded], layout, origin) } else { padded }
    }
}

/// `value`, with zeros after it up to `size` along `dim`.
pub fn extended(
    graph: &mut Graph,
    value: Value,
    dim: usize,
    size: &Size,
    origin: &Origin,
) -> Value {
    let TensorMeta { dtype, mut sizes, .. } = graph.meta(value).clone();
    if sizes[dim] == *size {
        return value;
    }
    sizes[dim] = size - &sizes[dim];
    let zero = Op::Full(Literal::Int(Size::ZERO));
    let zeros = graph.push_one(zero, &[], TensorMeta::contiguous(dtype, &sizes), origin);
    sizes[dim] = size.clone();
    graph.push_one(Op::Cat(dim), &[value, zeros], TensorMeta::contiguous(dtype, &sizes), origin)
}
