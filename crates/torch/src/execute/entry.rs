//! Runs the checks at the entry of a variant. They also bind its symbols, and compute the numbers
//! that need no tensor.

use firesteel_capture::object::Obj;
use firesteel_capture::trace::{Slot, Stop};
use firesteel_libtorch::shim::TensorRef;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};

use crate::host::tensors::has_layout;
use crate::lower::checks::{Check, SYMBOL_LIMIT, SymbolSource, SymbolValues};
use crate::lower::example_values::is_leaf;
use crate::lower::symbolic::Number;
use crate::replay::Replay;

/// Whether a variant suits the inputs.
pub enum Fit {
    Yes,
    No,
    /// The variant does not fit, because a float that it was specialised on has changed.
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
            Check::Tensor { slot, meta, requires_grad } => {
                replay.peek(*slot).is_some_and(|object| {
                    meta.fits(object, &mut |meta, tensor| has_layout(tensor, meta, symbols))
                        && TensorRef::of(object).map(TensorRef::requires_grad)
                            == Some(*requires_grad)
                })
            }
            Check::Overrides(overrides) => overrides.are_current(py),
            Check::Formulas(test) => {
                test.bind(py).call0().and_then(|it| it.is_truthy()).unwrap_or(false)
            }
            Check::Leaf(slot) => replay.peek(*slot).is_some_and(is_leaf),
            Check::Int(slot, size) => {
                replay.peek(*slot).and_then(integer) == Some(size.eval(symbols))
            }
            Check::Bool(slot, value) => {
                replay.peek(*slot).is_some_and(|object| object.is(PyBool::new(py, *value)))
            }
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
            Check::Ahead { step, region } => replay.step_ahead(*step, *region).map(|()| true)?,
            Check::Step(index) => replay.step(*index).map(|()| true)?,
        };
        if !fits {
            return Ok(Fit::No);
        }
    }
    Ok(Fit::Yes)
}

fn integer(object: &Obj<'_>) -> Option<i64> {
    object.cast_exact::<PyInt>().ok()?.extract().ok()
}

fn read(object: &Obj<'_>, source: SymbolSource) -> Option<i64> {
    match source {
        SymbolSource::Size(dim) => TensorRef::plain(object)?.sizes().get(dim).copied(),
        SymbolSource::Stride(dim) => TensorRef::plain(object)?.strides().get(dim).copied(),
        SymbolSource::Value => integer(object).filter(|&value| value < SYMBOL_LIMIT),
    }
}

fn compute<'py>(py: Python<'py>, number: &Number, symbols: &[i64]) -> Option<Obj<'py>> {
    match number {
        Number::Int(size) => size.eval(symbols).into_bound_py_any(py).ok(),
        Number::Bool(value) => value.into_bound_py_any(py).ok(),
        Number::Holds(condition) => condition.holds(symbols).into_bound_py_any(py).ok(),
        Number::Float(value) => value.into_bound_py_any(py).ok(),
        Number::Varying(..) => None,
    }
}
