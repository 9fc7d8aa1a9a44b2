//! Verifies a Graph at given values of its symbols, so that its Program cannot leave its arrays.
//!
//! The compiler is right for any Graph that is valid at the sizes of a run. To prove that for all
//! sizes at once would take a solver, so it is checked whenever a run has new ones.

use firesteel_ir::{
    Arg, Condition, DType, Graph, Literal, Lookup, Op, Origin, Shapes, Size, TensorMeta,
};
use rustc_hash::FxHashSet;

use crate::error::{Failure, ensure};

/// The most elements that a tensor may have or span. Sums and products of a few such numbers of
/// bytes cannot overflow.
const MOST_ELEMENTS: i64 = 1 << 36;
const MOST_DIMENSIONS: usize = 16;
/// Bounds the integer arguments of routines, such as paddings.
const MOST_OPTION: i64 = 1 << 24;

/// A node, with layouts in place of its values.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Operation {
    op: Op,
    args: Vec<Arg<TensorMeta>>,
    results: Vec<Option<TensorMeta>>,
}

/// The distinct operations of a decomposed Graph. Repeated layers add none.
pub struct Verifier {
    operations: Vec<Operation>,
    conditions: Vec<Condition>,
}

/// Checks that every layout and number of the Graph is within the limits.
pub fn limits(graph: &Graph, symbols: &[i64]) -> Result<(), Failure> {
    operations(graph).iter().try_for_each(|operation| operation.at(symbols).map(drop))
}

fn operations(graph: &Graph) -> Vec<Operation> {
    let meta = |value| graph.meta(value).clone();
    let nodes = graph.nodes.values().map(|node| Operation {
        op: node.op.clone(),
        args: node.args.iter().map(|arg| arg.map(&mut |value| meta(*value))).collect(),
        results: node.results.iter().map(|result| result.map(meta)).collect(),
    });
    let writes = graph.writes.iter().map(|&(position, value)| Operation {
        op: Op::Cast,
        args: vec![Arg::Tensor(meta(value))],
        results: vec![Some(meta(graph.inputs[position]))],
    });
    let mut seen = FxHashSet::default();
    nodes.chain(writes).filter(|it| !seen.contains(it) && seen.insert(it.clone())).collect()
}

impl Verifier {
    /// Verifies the Graph at its example values.
    pub fn new(graph: &Graph) -> Result<Verifier, Failure> {
        let mut varying = Vec::new();
        for operation in operations(graph) {
            let concrete = operation.at(graph.shapes.hints())?;
            concrete.verify()?;
            varying.extend((concrete != operation).then_some(operation));
        }
        graph.verify()?;
        Ok(Verifier { operations: varying, conditions: graph.shapes.conditions() })
    }

    pub fn verify(&self, symbols: &[i64]) -> Result<(), Failure> {
        for Condition::Zero(size) | Condition::NonZero(size) | Condition::NonNegative(size) in
            &self.conditions
        {
            number(size, symbols)?;
        }
        self.operations.iter().try_for_each(|operation| operation.at(symbols)?.verify())
    }
}

fn number(size: &Size, symbols: &[i64]) -> Result<i64, Failure> {
    size.checked_eval(symbols).ok_or_else(|| Failure::Invalid(format!("{size} has no value")))
}

/// The layout with its symbols filled in.
pub fn layout(meta: &TensorMeta, symbols: &[i64]) -> Result<TensorMeta, Failure> {
    let concrete = meta.map_sizes(&|size| size.checked_eval(symbols).unwrap_or(-1).into());
    let value = |size: &Size| size.eval(&[]);
    let numbers = concrete.sizes.iter().chain(&concrete.strides).chain([&concrete.offset]);
    ensure(numbers.map(value).all(|it| it >= 0), "a size, stride or offset is negative")?;
    let mut elements = 1i64;
    let mut span = value(&concrete.offset);
    for (size, stride) in concrete.sizes.iter().zip(&concrete.strides) {
        elements = elements.saturating_mul(value(size).max(1));
        span = span.saturating_add((value(size) - 1).max(1).saturating_mul(value(stride)));
    }
    // The span counts a stride even where the size is 1, hence the margin.
    let is_small = elements <= MOST_ELEMENTS && span <= MOST_ELEMENTS * MOST_DIMENSIONS as i64;
    ensure(is_small, "a tensor has over 2^36 elements")?;
    ensure(meta.rank() <= MOST_DIMENSIONS, "a tensor has over 16 dimensions")?;
    Ok(concrete)
}

fn argument(arg: &Arg<TensorMeta>, symbols: &[i64]) -> Result<Arg<TensorMeta>, Failure> {
    Ok(match arg {
        Arg::Tensor(meta) => Arg::Tensor(layout(meta, symbols)?),
        Arg::Number(meta) => Arg::Number(layout(meta, symbols)?),
        Arg::Int(size) => Arg::Int(number(size, symbols)?.into()),
        Arg::List(items) => {
            Arg::List(items.iter().map(|item| argument(item, symbols)).collect::<Result<_, _>>()?)
        }
        other => other.clone(),
    })
}

fn is_modest(arg: &Arg<TensorMeta>) -> bool {
    match arg {
        Arg::Int(size) => (-MOST_OPTION..=MOST_OPTION).contains(&size.eval(&[])),
        Arg::List(items) => items.iter().all(is_modest),
        _ => true,
    }
}

impl Operation {
    fn at(&self, symbols: &[i64]) -> Result<Operation, Failure> {
        let op = match &self.op {
            Op::Overlay(window) => Op::Overlay(layout(window, symbols)?),
            Op::Full(Literal::Int(size)) => Op::Full(Literal::Int(number(size, symbols)?.into())),
            other => other.clone(),
        };
        let args = self.args.iter().map(|arg| argument(arg, symbols));
        let results =
            self.results.iter().map(|it| it.as_ref().map(|it| layout(it, symbols)).transpose());
        Ok(Operation {
            op,
            args: args.collect::<Result<_, _>>()?,
            results: results.collect::<Result<_, _>>()?,
        })
    }

    /// Verifies an operation that has no symbols.
    fn verify(&self) -> Result<(), Failure> {
        if let Op::Call(foreign) = &self.op {
            return self.verify_call(&foreign.name);
        }
        let mut graph = Graph::default();
        let mut input =
            |meta: &TensorMeta| graph.input(TensorMeta { offset: Size::ZERO, ..meta.clone() });
        let args = self.args.iter().map(|arg| arg.map(&mut input)).collect();
        graph.push(self.op.clone(), args, self.results.clone(), &Origin::default());
        graph.verify()?;
        let operand = |position: usize| graph.meta(graph.inputs[position]);
        let result = self.results.first().and_then(Option::as_ref);
        match (&self.op, result) {
            (Op::Overlay(_), Some(result)) => {
                ensure(result.has_strides_of(operand(0)), "an overlay changes its layout")
            }
            (Op::Gather(lookups), Some(result)) => has_room(lookups, operand(0), result),
            (Op::Scatter(lookups, _), _) => has_room(lookups, operand(0), operand(1)),
            _ => Ok(()),
        }
    }

    /// The operator's shape rule must accept the arguments, and agree with the results.
    fn verify_call(&self, name: &str) -> Result<(), Failure> {
        let invalid = |problem: &str| Failure::Invalid(format!("{name} has {problem}"));
        let operator = firesteel_ops::find(name).filter(|operator| !operator.is_view());
        let operator = operator.ok_or_else(|| invalid("no kernel here"))?;
        if !self.args.iter().all(is_modest) {
            return Err(invalid("an argument of over 2^24"));
        }
        let layouts = operator.infer(&Shapes::default(), &self.args, DType::F32);
        let layouts = layouts.map_err(|unsupported| invalid(unsupported.0))?;
        let agrees = |pair: (&Option<TensorMeta>, &Option<TensorMeta>)| match pair {
            (Some(inferred), Some(stated)) => {
                (inferred.dtype, &inferred.sizes) == (stated.dtype, &stated.sizes)
                    && (stated.is_permuted_contiguous() || stated.numel().is(0))
            }
            (inferred, stated) => inferred.is_none() && stated.is_none(),
        };
        match layouts.len() == self.results.len() && layouts.iter().zip(&self.results).all(agrees) {
            true => Ok(()),
            false => Err(invalid("results that its arguments do not give")),
        }
    }
}

/// A clamped index is in range only if there is an element to clamp it to.
fn has_room(lookups: &[Lookup], target: &TensorMeta, range: &TensorMeta) -> Result<(), Failure> {
    let mut sizes = lookups.iter().zip(&target.sizes);
    let is_empty = sizes.any(|(lookup, size)| matches!(lookup, Lookup::Index(_)) && size.is(0));
    ensure(!is_empty || range.numel().is(0), "it indexes an empty tensor")
}
