//! The checks that a region's inputs must pass for its compiled code to be valid. Lowering collects
//! them, and `execute/entry.rs` runs them.

use std::sync::Arc;

use firesteel_capture::trace::{Slot, Trace};
use firesteel_ir::{Condition, Size, TensorMeta};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::overrides::Overrides;
use super::symbolic::Number;
use super::wrapper::Nested;

/// Only Python integers within this bound become symbols, since symbolic sizes have 64 bits and
/// Python's integers never overflow.
pub const SYMBOL_LIMIT: i64 = 1 << 31;

pub type SymbolValues = SmallVec<[i64; 8]>;

#[derive(Clone, Copy)]
pub enum SymbolSource {
    Size(usize),
    Stride(usize),
    Value,
}

/// One check at the entry of a variant. Checks run in order, and each may rely on those before it.
pub enum Check {
    /// Binds the next symbol. Its value must be at least 2, or negative if `is_negative` is set.
    Symbol {
        slot: Slot,
        source: SymbolSource,
        is_negative: bool,
    },
    Tensor {
        slot: Slot,
        meta: Nested<TensorMeta>,
        requires_grad: bool,
    },
    /// The same ATen kernels are still replaced.
    Overrides(Arc<Overrides>),
    /// A Python function that returns true while the custom derivative formulas, and all that they
    /// read, are unchanged.
    Formulas(Py<PyAny>),
    /// The tensor has no autograd history.
    Leaf(Slot),
    Int(Slot, Size),
    Bool(Slot, bool),
    /// A float, with these bits if they are given.
    Float(Slot, Option<u64>),
    Holds(Condition),
    /// Like [`Check::Holds`], but a failure is a miss for the whole Trace, not just this variant.
    Assume(Condition),
    /// Binds a slot to a number that is computed from the symbols.
    Compute(Slot, Number),
    /// Runs, in Python, a step that involves only numbers.
    Step(usize),
    /// Runs a step on the CPU's scalars, ahead of the earlier steps from `region` on.
    Ahead {
        step: usize,
        region: usize,
    },
}

/// Writes the `dynamic` log: which sizes and floats the checks leave free, and the conditions on
/// them.
pub fn log_dynamic_inputs(trace: &Trace, checks: &[Check], examples: &[i64]) {
    let name = |slot: &Slot| {
        let input = trace.inputs.iter().find(|input| input.slot == *slot);
        input.map_or_else(|| slot.to_string(), |input| input.name.clone())
    };
    let mut symbols = examples.iter().enumerate();
    let lines = checks.iter().filter_map(|check| match check {
        Check::Symbol { slot, source, .. } => {
            let part = match source {
                SymbolSource::Size(dim) => format!(".size({dim})"),
                SymbolSource::Stride(dim) => format!(".stride({dim})"),
                SymbolSource::Value => String::new(),
            };
            symbols.next().map(|(index, example)| {
                format!("s{index} = {}{part}, which was {example}", name(slot))
            })
        }
        Check::Float(slot, None) => Some(format!("{} is a float input", name(slot))),
        Check::Float(slot, Some(bits)) => {
            Some(format!("{} is fixed at {:?}", name(slot), f64::from_bits(*bits)))
        }
        Check::Holds(condition) => Some(format!("this code needs {condition}")),
        Check::Assume(condition) => Some(format!("this recording needs {condition}")),
        _ => None,
    });
    let text = lines.collect::<Vec<_>>().join("\n");
    tracing::debug!(target: "dynamic", "{}", if text.is_empty() { "all sizes and numbers are fixed" } else { &text });
}
