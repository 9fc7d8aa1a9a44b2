//! Lets a matrix product read 16-bit and 8-bit weights with no wide copy of them.
//!
//! A right operand that is computed as `(weights - zeros) * scales`, or as any part of that, is
//! replaced by its ingredients. Casts and views may come anywhere in between, so this covers the
//! formats of different libraries without naming them.

use firesteel_ir::{
    Arg, Binary, DType, Foreign, Graph, NARROW_PRODUCT, Node, Op, Size, TensorMeta, Value,
};

use crate::layout::translate_view;
use crate::rebuild::Rebuild;
use crate::simplify::without_dead_nodes;

/// A view of `base`. In a match it is indexed by column, group of rows, and row within the group.
#[derive(Clone)]
struct Access {
    base: Value,
    meta: TensorMeta,
}

/// The operands of `(weights - zeros) * scales`.
struct Ingredients {
    weights: Access,
    zeros: Option<Access>,
    scales: Option<Access>,
}

/// `is_claimed` says whether there is a routine for a [`NARROW_PRODUCT`] with these arguments and
/// this result. Gives `None` if no product changes.
pub fn read_narrow_weights(
    graph: &Graph,
    is_claimed: impl Fn(&[Arg<TensorMeta>], &TensorMeta) -> bool,
) -> Option<Graph> {
    let rewrite = |node: &Node| {
        let args = arguments(graph, node)?;
        let metas: Vec<_> = args.iter().map(|arg| arg.map(&mut |it| it.meta.clone())).collect();
        is_claimed(&metas, graph.meta(node.results[0]?)).then_some(args)
    };
    let rewrites: Vec<_> = graph.nodes.values().map(rewrite).collect();
    rewrites.iter().flatten().next()?;
    let mut rebuild = Rebuild::new(graph);
    for (node, args) in graph.nodes.values().zip(rewrites) {
        let Some(args) = args else {
            rebuild.keep(node);
            continue;
        };
        let mut view = |it: &Access| {
            let base = rebuild.value(it.base);
            rebuild.new.push_one(Op::View, &[base], it.meta.clone(), &node.origin)
        };
        let args = args.iter().map(|arg| arg.map(&mut view)).collect();
        let results = node.results.iter().map(|result| Some(graph.meta((*result)?).clone()));
        let op = Op::Call(Foreign::pure(NARROW_PRODUCT));
        let id = rebuild.new.push(op, args, results, &node.origin);
        rebuild.bind(node, rebuild.new.nodes[id].results.clone());
    }
    Some(without_dead_nodes(&rebuild.finish()).verified_after("reading narrow weights"))
}

/// The arguments of the [`NARROW_PRODUCT`] that can replace this node.
fn arguments(graph: &Graph, node: &Node) -> Option<[Arg<Access>; 5]> {
    let Op::Call(foreign) = &node.op else { return None };
    let is_one = |arg: &Arg<Value>| *arg == Arg::Int(Size::ONE);
    let (addend, left, right) = match (&*foreign.name, &node.operands()[..]) {
        ("aten::mm", &[left, right]) => (None, left, right),
        ("aten::addmm", &[addend, left, right]) if node.args[3..].iter().all(is_one) => {
            (Some(addend), left, right)
        }
        _ => return None,
    };
    let whole = |value: Value| Access { base: graph.base(value), meta: graph.meta(value).clone() };
    let (meta, base) = (graph.meta(right), graph.base(right));
    let depth = &meta.sizes[0];
    let in_groups = |group: &Size| {
        let sizes = [meta.sizes[1].clone(), depth.exact_div(group)?, group.clone()];
        let strides = [meta.strides[1].clone(), &meta.strides[0] * group, meta.strides[0].clone()];
        let meta =
            TensorMeta { sizes: sizes[..].into(), strides: strides[..].into(), ..meta.clone() };
        Access { base, meta }.ingredients(graph)
    };
    // Groups show as the last dimension of the tensor that the weights were computed in.
    let groups = [Some(depth), graph.meta(base).sizes.last()];
    let found =
        groups.into_iter().flatten().filter(|it| it.as_const() > Some(0)).find_map(in_groups)?;
    let Ingredients { mut weights, zeros, scales } = found;
    let TensorMeta { sizes, strides, .. } = &mut weights.meta;
    if !sizes[1].is(1) && strides[1] != &strides[2] * &sizes[2] {
        return None;
    }
    *strides = [strides[2].clone(), strides[0].clone()][..].into();
    *sizes = meta.sizes.clone();
    let args = [Some(whole(left)), Some(weights), addend.map(whole), zeros, scales];
    Some(args.map(|arg| arg.map_or(Arg::None, Arg::Tensor)))
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

fn is_float(dtype: DType) -> bool {
    dtype == DType::F32 || dtype.is_half()
}

impl Access {
    /// The corresponding elements of an operand, if the base is computed element-wise by `op`.
    fn operand(&self, graph: &Graph, op: &Op, position: usize) -> Option<Access> {
        let node = graph.producer(self.base);
        let operand = *node.operands().get(position).filter(|_| node.op == *op)?;
        let layout = graph.meta(operand);
        let meta = translate_view(&self.meta, graph.meta(self.base), layout, &graph.shapes)?;
        let meta =
            TensorMeta { dtype: layout.dtype, offset: &meta.offset + &layout.offset, ..meta };
        Some(Access { base: graph.base(operand), meta })
    }

    /// Looks through casts for as long as `admits` holds for the dtypes before and after one.
    fn uncast(self, graph: &Graph, admits: fn(DType, DType) -> bool) -> Access {
        let source = |it: &Access| {
            it.operand(graph, &Op::Cast, 0)
                .filter(|source| admits(source.meta.dtype, it.meta.dtype))
        };
        std::iter::successors(Some(self.clone()), source).last().unwrap_or(self)
    }

    /// The narrowest tensor that holds exactly these numbers.
    fn narrowest(self, graph: &Graph) -> Access {
        self.uncast(graph, |from, to| {
            is_byte(from) && is_float(to) || from.is_half() && to == DType::F32
        })
    }

    /// The operands of a floating-point operation that gives these elements, apart from rounding.
    fn operands_of(&self, graph: &Graph, op: Binary) -> Option<[Access; 2]> {
        let result = self.clone().uncast(graph, |from, to| is_float(from) && is_float(to));
        let operand = |position| result.operand(graph, &Op::Binary(op), position);
        Some([operand(0)?, operand(1)?]).filter(|_| is_float(result.meta.dtype))
    }

    /// One element for each group, if all in a group are the same.
    fn per_group(mut self, graph: &Graph) -> Option<Access> {
        self = self.narrowest(graph);
        self.meta.sizes.pop();
        self.meta.strides.pop()?.is(0).then_some(self)
    }

    fn ingredients(self, graph: &Graph) -> Option<Ingredients> {
        let (unscaled, scales) = match self.operands_of(graph, Binary::Mul) {
            Some([first, second]) if first.meta.strides[2].is(0) => (second, Some(first)),
            Some([first, second]) => (first, Some(second)),
            None => (self.clone(), None),
        };
        let (weights, zeros) = match unscaled.operands_of(graph, Binary::Sub) {
            Some([weights, zeros]) => (weights, Some(zeros)),
            None => (unscaled, None),
        };
        let per_group = |it: Option<Access>| match it {
            Some(it) => it.per_group(graph).map(Some),
            None => Some(None),
        };
        let weights = weights.narrowest(graph);
        let is_narrower = weights.meta.dtype.bytes() < self.meta.dtype.bytes();
        Some(Ingredients { weights, zeros: per_group(zeros)?, scales: per_group(scales)? })
            .filter(|_| is_narrower)
    }
}
