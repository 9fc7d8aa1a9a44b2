//! The checks at the entry of a variant, which also bind its symbols and compute the numbers that need no tensor data.

use std::sync::Arc;

use firesteel_capture::trace::{Slot, Stop, Trace};
use firesteel_ir::{Condition, Size, TensorMeta};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};
use smallvec::SmallVec;

use super::overrides::Overrides;
use super::symbolic::Number;
use super::tensors::{Object, has_layout};
use super::witness::is_leaf;
use super::wrapper::Nested;
use crate::private::shim::TensorRef;
use crate::replay::Replay;

/// Python's integers never overflow, so only small ones become symbols.
pub const SYMBOL_LIMIT: i64 = 1 << 31;

pub type SymbolValues = SmallVec<[i64; 8]>;

#[derive(Clone, Copy)]
pub enum Source {
    Size(usize),
    Stride(usize),
    Value,
}

/// Each may rely on those before it.
pub enum Check {
    /// Binds the next symbol, to a value of at least 2, or else to a negative one.
    Symbol {
        slot: Slot,
        source: Source,
        is_negative: bool,
    },
    Tensor {
        slot: Slot,
        meta: Nested<TensorMeta>,
        requires_grad: bool,
    },
    Overrides(Arc<Overrides>),
    /// This function says that derivative formulas and all that they read are as they were.
    Formulas(Py<PyAny>),
    /// The tensor has no autograd history.
    Leaf(Slot),
    Int(Slot, Size),
    Bool(Slot, bool),
    /// A float, with these bits if they are given.
    Float(Slot, Option<u64>),
    Holds(Condition),
    /// As [`Check::Holds`], but the whole Trace depends on it.
    Assume(Condition),
    /// Binds a slot.
    Compute(Slot, Number),
    /// Runs a step that concerns numbers alone.
    Step(usize),
}

pub enum Fit {
    Yes,
    No,
    OtherFloat,
}

pub fn check<'py>(
    py: Python<'py>,
    checks: &[Check],
    replay: &mut Replay<'_, 'py>,
    symbols: &mut SymbolValues,
) -> Result<Fit, Stop> {
    for check in checks {
        let float = |slot: &Slot| Some(replay.peek(*slot)?.cast_exact::<PyFloat>().ok()?.value());
        let fits = match check {
            Check::Symbol { slot, source, is_negative } => {
                let range = if *is_negative { -SYMBOL_LIMIT..0 } else { 2..i64::MAX };
                let value = replay.peek(*slot).and_then(|object| read(object, *source));
                symbols.extend(value);
                value.is_some_and(|value| range.contains(&value))
            }
            Check::Tensor { slot, meta, requires_grad } => replay.peek(*slot).is_some_and(|object| {
                meta.fits(object, &mut |meta, tensor| has_layout(tensor, meta, symbols))
                    && TensorRef::of(object).map(TensorRef::requires_grad) == Some(*requires_grad)
            }),
            Check::Overrides(overrides) => overrides.are_current(py),
            Check::Formulas(test) => test.bind(py).call0().and_then(|it| it.is_truthy()).unwrap_or(false),
            Check::Leaf(slot) => replay.peek(*slot).is_some_and(is_leaf),
            Check::Int(slot, size) => replay.peek(*slot).and_then(integer) == Some(size.eval(symbols)),
            Check::Bool(slot, value) => replay.peek(*slot).is_some_and(|object| object.is(PyBool::new(py, *value))),
            Check::Float(slot, Some(bits)) if float(slot).map(f64::to_bits) != Some(*bits) => {
                return Ok(Fit::OtherFloat);
            }
            Check::Float(slot, _) => float(slot).is_some(),
            Check::Assume(condition) if !condition.holds(symbols) => return Err(replay.miss()),
            Check::Holds(condition) => condition.holds(symbols),
            Check::Assume(_) => true,
            Check::Compute(slot, number) => {
                compute(py, number, symbols).map(|object| replay.set(*slot, object)).is_some()
            }
            Check::Step(index) => replay.step(*index).map(|()| true)?,
        };
        if !fits {
            return Ok(Fit::No);
        }
    }
    Ok(Fit::Yes)
}

/// Says what the checks leave free, and what they ask of it.
pub fn log_freedom(trace: &Trace, checks: &[Check], examples: &[i64]) {
    let name = |slot: &Slot| {
        let input = trace.inputs.iter().find(|input| input.slot == *slot);
        input.map_or_else(|| slot.to_string(), |input| input.name.clone())
    };
    let mut symbols = examples.iter().enumerate();
    let lines = checks.iter().filter_map(|check| match check {
        Check::Symbol { slot, source, .. } => {
            let part = match source {
                Source::Size(dim) => format!(".size({dim})"),
                Source::Stride(dim) => format!(".stride({dim})"),
                Source::Value => String::new(),
            };
            symbols.next().map(|(index, example)| format!("s{index} = {}{part}, which was {example}", name(slot)))
        }
        Check::Float(slot, None) => Some(format!("{} is a float input", name(slot))),
        Check::Float(slot, Some(bits)) => Some(format!("{} is fixed at {:?}", name(slot), f64::from_bits(*bits))),
        Check::Holds(condition) => Some(format!("this code needs {condition}")),
        Check::Assume(condition) => Some(format!("this recording needs {condition}")),
        _ => None,
    });
    let text = lines.collect::<Vec<_>>().join("\n");
    log::debug!(target: "dynamic", "{}", if text.is_empty() { "all sizes and numbers are fixed" } else { &text });
}

fn integer(object: &Object<'_>) -> Option<i64> {
    object.cast_exact::<PyInt>().ok()?.extract().ok()
}

fn read(object: &Object<'_>, source: Source) -> Option<i64> {
    match source {
        Source::Size(dim) => TensorRef::plain(object)?.sizes().get(dim).copied(),
        Source::Stride(dim) => TensorRef::plain(object)?.strides().get(dim).copied(),
        Source::Value => integer(object).filter(|&value| value < SYMBOL_LIMIT),
    }
}

fn compute<'py>(py: Python<'py>, number: &Number, symbols: &[i64]) -> Option<Object<'py>> {
    match number {
        Number::Int(size) => size.eval(symbols).into_bound_py_any(py).ok(),
        Number::Bool(value) => value.into_bound_py_any(py).ok(),
        Number::Holds(condition) => condition.holds(symbols).into_bound_py_any(py).ok(),
        Number::Float(value) => value.into_bound_py_any(py).ok(),
        Number::Varying(..) => None,
    }
}
