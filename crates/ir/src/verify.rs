//! The verifier: checks a Graph against the invariants that are documented on its types.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use crate::{
    Arg, Binary, Combine, DType, Fault, Graph, Lookup, Node, NodeId, Op, Reduce, Size, TensorMeta,
};

/// Whether graphs are verified between passes. The variable is read when the first graph is
/// compiled.
static VERIFIES_PASSES: LazyLock<bool> =
    LazyLock::new(|| match std::env::var_os("FIRESTEEL_VERIFY_IR") {
        Some(setting) => setting == "1",
        None => cfg!(debug_assertions),
    });

type Verdict = Result<(), &'static str>;

fn ensure(holds: bool, otherwise: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl Graph {
    /// Checks each node, then the outputs and writes. Sizes are compared at the symbols' example
    /// values.
    pub fn verify(&self) -> Result<(), Fault> {
        for (id, node) in &self.nodes {
            self.verify_node(id, node)
                .map_err(|problem| Fault(format!("{} at {id} has {problem}", node.op)))?;
        }
        self.verify_interface().map_err(|problem| Fault(format!("the graph has {problem}")))
    }

    /// Verifies what `pass` has made, in debug builds and wherever `FIRESTEEL_VERIFY_IR=1`.
    pub fn verify_after(&self, pass: &str) -> Result<(), Fault> {
        if !*VERIFIES_PASSES {
            return Ok(());
        }
        self.verify().map_err(|Fault(problem)| Fault(format!("after {pass}, {problem}")))
    }

    /// Like [`Self::verify_after`], but panics, for a pass that returns no `Result`. The compiler's
    /// driver counts the panic as a fault.
    pub fn verified_after(self, pass: &str) -> Graph {
        if let Err(fault) = self.verify_after(pass) {
            panic!("{fault}");
        }
        self
    }

    fn verify_interface(&self) -> Verdict {
        let mut seen = FxHashSet::default();
        for &output in &self.outputs {
            ensure(
                !matches!(self.producer(output).op, Op::Input | Op::View),
                "an output that is an input or a view",
            )?;
            ensure(seen.insert(output), "a repeated output")?;
        }
        self.writes.iter().try_for_each(|&(position, value)| {
            let input = self.inputs.get(position).ok_or("a write to no input")?;
            ensure(
                self.alike(self.meta(*input), self.meta(value)),
                "a write that does not fit its input",
            )
        })
    }

    fn examples(&self, sizes: &[Size]) -> Vec<i64> {
        sizes.iter().map(|size| self.shapes.hint(size)).collect()
    }

    fn same_sizes(&self, a: &TensorMeta, b: &TensorMeta) -> bool {
        a.sizes == b.sizes || self.examples(&a.sizes) == self.examples(&b.sizes)
    }

    fn alike(&self, a: &TensorMeta, b: &TensorMeta) -> bool {
        a.dtype == b.dtype && self.same_sizes(a, b)
    }

    fn verify_window(&self, window: &TensorMeta, base: &TensorMeta) -> Verdict {
        let [start, span, room, count] =
            [&window.offset, &window.span(), &base.span(), &window.numel()]
                .map(|size| self.shapes.hint(size));
        ensure(window.dtype == base.dtype, "a window of another dtype")?;
        ensure(
            count == 0 || start >= 0 && start.checked_add(span).is_some_and(|end| end <= room),
            "a window that leaves its base",
        )
    }

    fn verify_node(&self, id: NodeId, node: &Node) -> Verdict {
        let values = node.operands();
        ensure(
            values.iter().all(|&value| self.values[value].node < id),
            "an operand that comes later",
        )?;
        ensure(
            matches!(node.op, Op::Call(_))
                || node.args.iter().all(|it| matches!(it, Arg::Tensor(_))),
            "an operand that is no tensor",
        )?;
        let operands: Vec<_> = values.iter().map(|&value| self.meta(value)).collect();
        let result = match (&node.op, &node.results[..], &operands[..]) {
            (Op::Call(_), ..) => return Ok(()),
            (Op::Check, [], [ok]) => {
                return ensure(ok.dtype == DType::Bool, "a condition that is not Bool");
            }
            (_, [Some(result)], _) => self.meta(*result),
            _ => return Err("the wrong number of results"),
        };
        let only_moves =
            matches!(node.op, Op::Input | Op::Empty | Op::View | Op::Overlay(_) | Op::Cast)
                && operands.iter().all(|operand| operand.dtype == result.dtype);
        ensure(
            only_moves || !operands.iter().chain([&result]).any(|it| it.dtype.is_complex()),
            "complex arithmetic",
        )?;
        ensure(node.op == Op::View || result.offset.is(0), "an offset")?;
        if matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast) {
            ensure(
                operands.iter().all(|operand| self.same_sizes(operand, result)),
                "operands of other sizes",
            )?;
        }
        if matches!(node.op, Op::View | Op::Overlay(_)) {
            ensure(
                values.first().is_some_and(|&base| self.base(base) == base),
                "a base that is a view",
            )?;
        }
        let is_well_typed = match (&node.op, &operands[..]) {
            (Op::Input | Op::Empty | Op::Full(_), []) | (Op::Cast, [_]) => true,
            (Op::Iota(dim), []) => *dim < result.rank() && result.dtype == DType::I64,
            (Op::View, [base]) => return self.verify_window(result, base),
            (Op::Overlay(window), [base, part]) => {
                self.verify_window(window, base)?;
                self.alike(base, result) && self.alike(part, window)
            }
            (Op::Unary(op), [x]) => x.dtype == result.dtype && op.takes(x.dtype),
            (Op::Binary(op), [a, b]) => {
                let dtype = if op.is_comparison() { DType::Bool } else { a.dtype };
                a.dtype == b.dtype && result.dtype == dtype && op.takes(a.dtype)
            }
            (Op::Select, [ok, a, b]) => {
                ok.dtype == DType::Bool && a.dtype == result.dtype && b.dtype == result.dtype
            }
            (Op::Reduce(op, dims), [x]) => {
                let dtype = if matches!(op, Reduce::ArgMax | Reduce::ArgMin) {
                    DType::I64
                } else {
                    x.dtype
                };
                let sizes = x
                    .sizes
                    .iter()
                    .enumerate()
                    .map(|(dim, size)| if dims.contains(&dim) { &Size::ONE } else { size });
                let expected = TensorMeta::contiguous(dtype, &sizes.cloned().collect::<Vec<_>>());
                dims.is_sorted_by(|a, b| a < b)
                    && dims.last() < Some(&x.rank())
                    && !x.dtype.is_half()
                    && self.alike(&expected, result)
            }
            (Op::Cat(dim), parts)
                if *dim < result.rank()
                    && parts.iter().all(|part| part.rank() == result.rank()) =>
            {
                let total = parts.iter().fold(Size::ZERO, |total, part| total + &part.sizes[*dim]);
                parts.iter().all(|&part| {
                    let mut stretched = part.clone();
                    stretched.sizes[*dim] = total.clone();
                    self.alike(&stretched, result)
                })
            }
            (Op::Gather(lookups), [source, indices @ ..]) => {
                source.dtype == result.dtype && self.looks_up(lookups, source, indices, result)
            }
            (Op::Scatter(lookups, combine), [base, values, indices @ ..]) => {
                let combines = *combine == Combine::Replace || Binary::Add.takes(base.dtype);
                combines
                    && self.alike(base, result)
                    && values.dtype == base.dtype
                    && self.looks_up(lookups, base, indices, values)
            }
            _ => false,
        };
        ensure(is_well_typed, "operands or a result of the wrong dtype or sizes")
    }

    /// Whether `lookups` give a position in `target` for each element of `range`.
    fn looks_up(
        &self,
        lookups: &[Lookup],
        target: &TensorMeta,
        indices: &[&TensorMeta],
        range: &TensorMeta,
    ) -> bool {
        let reach = self.examples(&range.sizes);
        let fits = |(lookup, room): (&Lookup, i64)| match *lookup {
            Lookup::Dim(dim) => reach.get(dim).is_some_and(|&size| size <= room),
            Lookup::Index(index) => index < indices.len(),
        };
        lookups.len() == target.rank()
            && lookups.iter().zip(self.examples(&target.sizes)).all(fits)
            && indices
                .iter()
                .all(|index| index.dtype == DType::I64 && self.same_sizes(index, range))
    }
}
