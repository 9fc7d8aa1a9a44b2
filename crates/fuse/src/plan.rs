//! Decides which values are stored (get a nest of their own), and which are recomputed at each use.
//! A forward pass marks the values that must be stored. A backward pass decides the rest, by
//! weighing the cost of recomputation against memory traffic.
//!
//! A stored value does not always reach memory: if its users end up in its kernel, it stays in a
//! variable or a row.

use cranelift_entity::SecondaryMap;
use firesteel_ir::{Binary, DType, Graph, Node, Op, Reduce, Size, Unary, Value};
use rustc_hash::FxHashMap;

use crate::Target;
use crate::demand::Demand;
use crate::lifetimes::store_to_free_memory;

/// The longest chain of operations in one nest, which bounds recursion and the size of a kernel.
const MAX_DEPTH: u32 = 96;
/// The most work per element that is repeated to save a store.
const MAX_RECOMPUTED_COST: u32 = 12;
/// The most work per element in a formula: a value that is computed from positions and constants
/// alone, wherever it is needed.
const MAX_FORMULA_COST: u32 = 40;
const MAX_REPEATED_FORMULA_COST: u32 = 6;
/// The most operations that a GPU repeats under a broadcast, to save a launch.
const MAX_REPEATED_OPERATIONS: usize = 4;
/// A costly value is inlined only if each element is evaluated at most this many times on average.
const ABOUT_ONCE: f64 = 1.1;
/// Each part of an inlined concatenation takes a copy of its user's code.
const MAX_INLINED_PARTS: usize = 4;
/// A reduction over at most this many elements is unrolled into element-wise work.
const MAX_UNROLLED: i64 = 4;
/// Each border of inlined padding adds code. So padding with several users is inlined only into one
/// or two nests, and only if the padded value has at least this many bytes.
const MIN_INLINED_PADDING_BYTES: i64 = 256 << 10;
/// A row of more bytes is no longer in the nearer caches when a second pass comes to it.
const CACHED_ROW_BYTES: i64 = 256 << 10;

pub struct StoragePlan {
    pub stored: SecondaryMap<Value, bool>,
    /// Maps a softmax's maximum to the sum of exponentials that is computed in the same pass.
    pub sum_exp: FxHashMap<Value, Value>,
}

struct Planner<'a> {
    graph: &'a Graph,
    target: Target,
    plan: StoragePlan,
    /// The cost of each formula: a cheap value that reads no memory, such as a causal mask.
    formulas: SecondaryMap<Value, Option<u32>>,
    /// The most operations that are not element-wise on a path to each value.
    levels: SecondaryMap<Value, u32>,
}

pub fn plan(graph: &Graph, target: Target) -> StoragePlan {
    let plan = StoragePlan { stored: SecondaryMap::new(), sum_exp: FxHashMap::default() };
    let mut planner =
        Planner { graph, target, plan, formulas: SecondaryMap::new(), levels: SecondaryMap::new() };
    graph.nodes.values().for_each(|node| planner.require(node));
    for &value in graph.outputs.iter().chain(graph.writes.iter().map(|(_, value)| value)) {
        planner.plan.stored[graph.base(value)] = true;
    }
    planner.choose();
    store_to_free_memory(graph, &mut planner.plan.stored);
    planner.plan
}

impl Planner<'_> {
    /// Marks what has to be stored.
    fn require(&mut self, node: &Node) {
        let graph = self.graph;
        let stored = &mut self.plan.stored;
        let operands = node.operands();
        let is_stored = match &node.op {
            Op::Input | Op::Call(_) | Op::Scatter(..) => true,
            Op::Cast | Op::Overlay(_) if graph.meta(operands[0]).dtype.is_complex() => true,
            Op::Reduce(..) => unrolled(graph, node).is_none(),
            Op::Overlay(_) => !is_constant(graph, operands[0]),
            Op::Cat(_) => operands.len() > MAX_INLINED_PARTS,
            _ => false,
        };
        let level = operands.iter().map(|&x| self.levels[x]).max().unwrap_or(0)
            + u32::from(!is_elementwise(node));
        for &result in node.results.iter().flatten() {
            stored[result] = is_stored;
            self.levels[result] = level;
        }
        match &node.op {
            Op::Call(foreign) => {
                let read = node
                    .args
                    .iter()
                    .enumerate()
                    .filter(|(position, _)| !foreign.writes.contains(position));
                read.for_each(|(_, arg)| arg.visit(&mut |&value| stored[graph.base(value)] = true));
            }
            Op::Overlay(_) | Op::Scatter(..) if is_piecewise(graph.producer(operands[0])) => {
                stored[operands[0]] = true
            }
            _ if is_stored || is_piecewise(node) || matches!(node.op, Op::Reduce(..)) => {}
            _ => {
                let total = operands
                    .iter()
                    .try_fold(self.cost(node), |sum, &x| Some(sum + self.formulas[x]?));
                let total = total.filter(|&total| {
                    total <= MAX_FORMULA_COST && self.cost(node) <= MAX_RECOMPUTED_COST
                });
                node.results.iter().flatten().for_each(|&result| self.formulas[result] = total);
            }
        }
    }

    /// Decides the rest from the last node to the first, so that each value's users are known.
    fn choose(&mut self) {
        let graph = self.graph;
        let mut demands = SecondaryMap::<Value, Demand>::new();
        for (id, node) in graph.nodes.iter().rev() {
            let result = node.results.first().copied().flatten();
            let family = result
                .filter(|_| is_elementwise(node))
                .map(|value| (self.levels[value], &graph.meta(value).sizes));
            let mut demand = Demand::of(id, family);
            if let Some(value) = result.filter(|&value| !self.plan.stored[value]) {
                match self.reason_to_store(value, &demands[value]) {
                    Some(reason) => {
                        tracing::debug!(target: "fusion", "{value} is not inlined: {reason}");
                        self.plan.stored[value] = true;
                    }
                    None => {
                        demand = std::mem::take(&mut demands[value]);
                        if node.op != Op::View && demand.evaluations() > ABOUT_ONCE {
                            demand.accepted = demand.evaluations();
                        }
                    }
                }
            }
            if let Some((max, sum)) =
                result.and_then(|sum| Some((self.long_row_maximum(sum)?, sum)))
                && *self.plan.sum_exp.entry(max).or_insert(sum) == sum
            {
                continue;
            }
            for (position, operand) in node.operands().into_iter().enumerate() {
                let mut passed = match (&node.op, result) {
                    (Op::View | Op::Gather(_), Some(value)) if position == 0 => {
                        let mut moved = demand.moved(
                            value,
                            self.graph.bytes(value) as f64
                                / self.graph.bytes(operand).max(1) as f64,
                        );
                        moved.repeated |= self.repeats(value, operand);
                        moved
                    }
                    (Op::Cat(_) | Op::Overlay(_) | Op::Scatter(..) | Op::Reduce(..), _) => {
                        demand.moved(operand, 1.0)
                    }
                    _ => demand.clone(),
                };
                // Unrolling a reduction multiplies the code of its operand, so few may be nested.
                passed.depth += if unrolled(graph, node).is_some() { MAX_DEPTH / 2 } else { 1 };
                demands[operand].add(&passed);
            }
        }
    }

    fn reason_to_store(&self, value: Value, demand: &Demand) -> Option<&'static str> {
        let node = self.graph.producer(value);
        let evaluations = demand.evaluations();
        if node.op == Op::View || node.args.is_empty() {
            return None;
        } else if demand.depth > MAX_DEPTH {
            return Some("the chain is long");
        } else if self.formulas[value].is_some() {
            return (demand.repeated && self.is_long_float_formula(value))
                .then_some("it is a long formula, and is broadcast");
        } else if demand.repeated {
            let saves_launch = self.target != Target::Cpu && self.is_cheap_to_repeat(value);
            return (!saves_launch).then_some("it is broadcast");
        } else if evaluations <= ABOUT_ONCE.max(demand.accepted) {
            return None;
        }
        let Some(read) = self.bytes_to_recompute(value, demand) else {
            return Some("it is costly and has several users");
        };
        // If the value is stored, one user can fuse with the nest that stores it. The margin of
        // 1.125 keeps small broadcast operands from tipping the balance.
        let if_stored = read as f64 + (evaluations + 1.0) * self.graph.bytes(value) as f64;
        (evaluations * read as f64 > 1.125 * if_stored)
            .then_some("its users would read more without it")
    }

    /// Whether a value is a few simple operations on the elements of one input or one result of a
    /// call, such as a weight that is widened. No kernel could compute it in passing.
    fn is_cheap_to_repeat(&self, mut value: Value) -> bool {
        for _ in 0..=MAX_REPEATED_OPERATIONS {
            let node = self.graph.producer(self.graph.base(value));
            if matches!(node.op, Op::Input | Op::Call(_)) {
                return true;
            }
            let mut operands = node.operands();
            operands.retain(|operand| !is_constant(self.graph, *operand));
            match operands[..] {
                [operand] if is_elementwise(node) && self.cost(node) <= 1 => value = operand,
                _ => return false,
            }
        }
        false
    }

    /// Whether a formula is too long to repeat and also passes through floats. A formula with
    /// floats cannot be folded into an affine index.
    fn is_long_float_formula(&self, value: Value) -> bool {
        self.formulas[value].is_some_and(|cost| cost > MAX_REPEATED_FORMULA_COST)
            && (self.graph.meta(value).dtype.is_float()
                || self
                    .graph
                    .producer(value)
                    .operands()
                    .into_iter()
                    .any(|operand| self.is_long_float_formula(operand)))
    }

    /// The bytes that are read to recompute `value` from stored values, or `None` if that takes too
    /// much work.
    fn bytes_to_recompute(&self, value: Value, demand: &Demand) -> Option<i64> {
        // Each part is paired with the view that led to it, since each view evaluates it at other
        // coordinates.
        let mut cost = 0;
        let mut read = 0;
        let mut parts = vec![(value, 0)];
        let mut next = 0;
        while let Some(&(part, route)) = parts.get(next) {
            next += 1;
            let node = self.graph.producer(part);
            let base = self.graph.base(part);
            if let Some(formula) = self.formulas[part] {
                cost += formula.min(2);
            } else if self.plan.stored[base] || (base != part && self.repeats(part, base)) {
                read += self.graph.bytes(part).min(self.graph.bytes(base));
            } else {
                cost += if demand.nests.len() <= 2 && self.is_large_padding(node) {
                    1
                } else {
                    self.cost(node)
                };
                for operand in node.operands() {
                    let operand = (operand, if node.op == Op::View { next } else { route });
                    if !parts.contains(&operand) {
                        parts.push(operand);
                    }
                }
            }
            if cost > MAX_RECOMPUTED_COST || parts.len() > MAX_DEPTH as usize {
                return None;
            }
        }
        Some(read)
    }

    /// The `max` in `sum == Σ exp(x - max)`, if that is the maximum of `x` over the same long rows.
    fn long_row_maximum(&self, sum: Value) -> Option<Value> {
        let graph = self.graph;
        let operands = |value, op: Op| {
            Some(graph.producer(value)).filter(|node| node.op == op).map(Node::operands)
        };
        let Op::Reduce(Reduce::Sum, dims) = &graph.producer(sum).op else { return None };
        let shifted = operands(graph.producer(sum).operands()[0], Op::Unary(Unary::Exp))?[0];
        let [x, broadcast] = operands(shifted, Op::Binary(Binary::Sub))?[..] else { return None };
        let max = graph.base(broadcast);
        let view = graph.meta(broadcast);
        let meta = graph.meta(max);
        let follows = |dim: usize| match dims.contains(&dim) {
            true => view.strides[dim].is(0),
            false => view.strides[dim] == meta.strides[dim],
        };
        let row = Size::product(dims.iter().map(|&dim| &view.sizes[dim]));
        let near_row_bytes = match self.target {
            Target::Cpu => CACHED_ROW_BYTES,
            Target::Gpu { longest_row_bytes } => longest_row_bytes,
        };
        (operands(max, Op::Reduce(Reduce::Max, dims.clone()))?[0] == x
            && view.offset.is(0)
            && (0..view.rank()).all(|dim| view.sizes[dim].is(1) || follows(dim))
            && graph.shapes.hint(&row) * meta.dtype.bytes() as i64 > near_row_bytes)
            .then_some(max)
    }

    /// Roughly, the instructions for one element.
    fn cost(&self, node: &Node) -> u32 {
        let dtype = |value: Value| self.graph.meta(value).dtype;
        match node.op {
            Op::View | Op::Full(_) | Op::Empty => 0,
            Op::Cast => u32::from(node.results[0].map(dtype) != Some(dtype(node.operands()[0]))),
            Op::Unary(Unary::Sqrt) | Op::Binary(Binary::Div | Binary::Rem) | Op::Gather(_) => 6,
            Op::Unary(Unary::Neg | Unary::Abs | Unary::Not) => 1,
            Op::Unary(Unary::Floor | Unary::Ceil | Unary::Trunc | Unary::Round) => 1,
            Op::Unary(_)
            | Op::Binary(Binary::Pow)
            | Op::Cat(_)
            | Op::Overlay(_)
            | Op::Reduce(..) => 20,
            _ => 1,
        }
    }

    fn is_large_padding(&self, node: &Node) -> bool {
        let is_large = |value: &Value| self.graph.bytes(*value) >= MIN_INLINED_PADDING_BYTES;
        is_piecewise(node)
            && node.operands().into_iter().filter(|&part| !is_constant(self.graph, part)).count()
                == 1
            && node.results.iter().flatten().all(is_large)
    }

    /// Whether `value` takes each element of `source` several times.
    fn repeats(&self, value: Value, source: Value) -> bool {
        let meta = self.graph.meta(value);
        meta.sizes.iter().zip(&meta.strides).any(|(size, stride)| stride.is(0) && !size.is(1))
            || self.graph.bytes(value) >= 2 * self.graph.bytes(source)
    }
}

/// For a reduction that is short enough to unroll: the operation that combines two elements, and
/// the number of elements.
pub fn unrolled(graph: &Graph, node: &Node) -> Option<(Binary, i64)> {
    let Op::Reduce(op, dims) = &node.op else { return None };
    let meta = graph.meta(node.operands()[0]);
    let count = Size::product(dims.iter().map(|&dim| &meta.sizes[dim])).as_const()?;
    let op = match (op, meta.dtype == DType::Bool) {
        (Reduce::Sum, false) => Binary::Add,
        (Reduce::Prod, false) => Binary::Mul,
        (Reduce::Max, false) => Binary::Max,
        (Reduce::Min, false) => Binary::Min,
        (Reduce::Max, true) => Binary::Or,
        (Reduce::Min, true) => Binary::And,
        _ => return None,
    };
    (1..=MAX_UNROLLED).contains(&count).then_some((op, count))
}

pub fn is_constant(graph: &Graph, value: Value) -> bool {
    matches!(graph.producer(graph.base(value)).op, Op::Full(_) | Op::Empty)
}

fn is_elementwise(node: &Node) -> bool {
    matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast)
}

fn is_piecewise(node: &Node) -> bool {
    matches!(node.op, Op::Cat(_) | Op::Overlay(_))
}
