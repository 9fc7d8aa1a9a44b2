//! Lowers Python's arithmetic on computed numbers.
//!
//! Integer arithmetic becomes symbolic. Floats that come from tensor data are computed in the
//! Graph. All else is left to Python, in the checks before the Graph runs.

use firesteel_capture::trace::{Call, Device, Observed, Pattern, Slot, Term};
use firesteel_ir::{Arg, Atom, Condition, DType, Float, Foreign, Size, TensorMeta};
use firesteel_passes::functional::Place;
use pyo3::prelude::*;

use super::checks::{Check, SYMBOL_LIMIT};
use super::fractions::Fraction;
use super::lowering::{Item, Lowering, argument_slots};
use super::symbolic::Number;
use crate::host::refusal::refuse;
use firesteel_capture::object::Obj;

/// Python's name, ATen's, the number of operands, and whether Python raises where ATen gives no
/// finite result.
const FLOAT_OPERATIONS: [(&str, &str, usize, bool); 13] = [
    ("add", "aten::add.Tensor", 2, false),
    ("sub", "aten::sub.Tensor", 2, false),
    ("mul", "aten::mul.Tensor", 2, false),
    ("truediv", "aten::div.Tensor", 2, true),
    ("pow", "aten::pow.Tensor_Tensor", 2, true),
    ("max", "aten::gt.Tensor", 2, false),
    ("min", "aten::lt.Tensor", 2, false),
    ("neg", "aten::neg", 1, false),
    ("abs", "aten::abs", 1, false),
    ("sqrt", "aten::sqrt", 1, true),
    ("exp", "aten::exp", 1, true),
    ("log", "aten::log", 1, true),
    ("float", "aten::clone", 1, false),
];

impl<'py> Lowering<'_, '_, '_, 'py> {
    pub fn arithmetic(&mut self, index: usize, call: &Call, name: &str) -> PyResult<()> {
        let in_place =
            ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"].contains(&name);
        let name = if in_place { &name[1..] } else { name.trim_start_matches("sym_") };
        if self.is_for_export
            && let Some(number) = self.follow_fractions(call, name)
        {
            return self.bind_number(&call.result, number);
        }
        let slots = argument_slots(call);
        let is_in_graph = |slot: &Slot| {
            matches!(self.items[*slot], Some(Item::Number(Number::Varying(_, None))))
                && !self.floats_of_sizes.contains_key(slot)
        };
        if slots.iter().any(is_in_graph) {
            let number = self.float_operation(call, name)?;
            return self.bind_number(&call.result, number);
        }
        // A large integer from outside would be specialised on its example value, so leave it to
        // Python.
        let suits = |&slot: &Slot| match self.example_values.observed(slot) {
            Observed::Int(example) => {
                self.items[slot].is_some() || (-SYMBOL_LIMIT..SYMBOL_LIMIT).contains(example)
            }
            _ => false,
        };
        if slots.iter().all(suits)
            && let Some(number) = self.integer_operation(call, name)
        {
            return self.bind_number(&call.result, number);
        } else if self.is_for_export {
            return self.arithmetic_for_export(call, name);
        }
        slots.into_iter().for_each(|slot| self.compute_early(slot));
        self.check_decisions();
        self.checks.push(Check::Step(index));
        Ok(())
    }

    /// Notes a result that is a [`Fraction`], and gives one that is an int or a bool.
    fn follow_fractions(&mut self, call: &Call, name: &str) -> Option<Number> {
        let numbers = self.operands(call)?;
        let fraction = |(term, number): (&Term, &Number)| match term {
            Term::Slot(slot) if self.fractions.contains_key(slot) => {
                Some(self.fractions[slot].clone())
            }
            _ => Fraction::of(number),
        };
        let operands: Vec<_> =
            call.args.iter().zip(&numbers).map(fraction).collect::<Option<_>>()?;
        match call.result {
            Pattern::Bind(slot) if matches!(self.trace.slots[slot], Observed::Float(_)) => {
                self.fractions.insert(slot, Fraction::arithmetic(name, &operands)?);
                None
            }
            _ => Fraction::decision(name, &operands),
        }
    }

    /// Lowers what would otherwise be left to Python. A float that follows from a free size is
    /// computed in the Graph. For anything else the operands are specialised.
    fn arithmetic_for_export(&mut self, call: &Call, name: &str) -> PyResult<()> {
        let slots = argument_slots(call);
        let is_free = |slot: &Slot| match &self.items[*slot] {
            Some(Item::Number(Number::Int(size))) => size.as_const().is_none(),
            _ => self.floats_of_sizes.contains_key(slot),
        };
        if slots.iter().any(is_free)
            && let Pattern::Bind(slot) = call.result
            && matches!(self.trace.slots[slot], Observed::Float(_))
            && let Ok(number) = self.float_operation(call, name)
        {
            self.floats_of_sizes.insert(slot, slots);
            return self.bind_number(&call.result, number);
        }
        slots.into_iter().try_for_each(|slot| self.specialise(slot))?;
        call.result.visit(&mut |slot| {
            self.items[slot] = match *self.example_values.observed(slot) {
                Observed::Int(value) => Some(Item::Number(Number::Int(value.into()))),
                Observed::Float(value) => Some(Item::Number(Number::Float(value))),
                Observed::Bool(value) => Some(Item::Number(Number::Bool(value))),
                Observed::Tensor(_) | Observed::Object => None,
            };
        });
        Ok(())
    }

    /// Adds the condition that the slot's number keeps its example value.
    fn specialise(&mut self, slot: Slot) -> PyResult<()> {
        if let Some(operands) = self.floats_of_sizes.get(&slot).cloned() {
            return operands.into_iter().try_for_each(|operand| self.specialise(operand));
        }
        let item = self.item(slot)?;
        let shapes = &self.symbols.lock().shapes;
        match item {
            Item::Number(Number::Int(size)) => _ = shapes.specialise(&size),
            Item::Number(Number::Holds(condition)) => _ = shapes.decide(condition),
            Item::Number(Number::Bool(_) | Number::Float(_)) => {}
            _ => return Err(refuse("it depends on data")),
        }
        Ok(())
    }

    /// Lowers a [`TraceStep::Assume`](firesteel_capture::trace::TraceStep::Assume): to a condition
    /// on symbols where possible, and otherwise to a step that the entry checks run.
    pub fn assume(&mut self, index: usize, slot: Slot, value: &Obj<'py>) -> PyResult<()> {
        let condition = match (&self.items[slot], Number::of(value)) {
            (Some(Item::Number(Number::Varying(_, None))), _) if !self.is_for_export => {
                return Err(refuse("it depends on data"));
            }
            (Some(Item::Number(Number::Holds(condition))), Some(Number::Bool(holds))) => {
                if holds {
                    condition.clone()
                } else {
                    condition.negated()
                }
            }
            (Some(Item::Number(Number::Int(size))), Some(Number::Int(value))) => {
                Condition::Zero(size - value)
            }
            (Some(Item::Number(Number::Bool(found))), Some(Number::Bool(wanted)))
                if *found == wanted =>
            {
                return Ok(());
            }
            _ if self.is_for_export => return self.specialise(slot),
            _ => {
                self.compute_early(slot);
                self.check_decisions();
                self.checks.push(Check::Step(index));
                return Ok(());
            }
        };
        if !condition.is_sure() {
            self.check_decisions();
            self.checks.push(Check::Assume(condition.clone()));
            self.symbols.lock().shapes.decide(condition);
        }
        self.items[slot] = Number::of(value).map(Item::Number);
        Ok(())
    }

    /// Makes the entry checks bind a slot whose number this region computes.
    pub fn compute_early(&mut self, slot: Slot) {
        if let Some(Item::Number(number)) = &self.items[slot]
            && self.imported.insert(slot)
        {
            self.checks.push(Check::Compute(slot, number.clone()));
        }
    }

    /// Handles `len(x)`, which PyTorch would specialise on its example value, and `x.item()` for a
    /// float. `None` for any other call.
    pub fn read_number(
        &mut self,
        name: &str,
        call: &Call,
        arguments: &[(Slot, Obj<'py>)],
    ) -> PyResult<Option<Number>> {
        let ([Term::Slot(_)], [(_, fake)]) = (&call.args[..], arguments) else { return Ok(None) };
        let is_tensor = |slot| matches!(self.trace.slots[slot], Observed::Tensor(_));
        let gives_tensor =
            matches!(call.result, Pattern::Bind(slot) | Pattern::Same(slot) if is_tensor(slot));
        let mut tracer = self.tracer.borrow_mut();
        Ok(match name {
            "len" | "__len__" => tracer.place(fake)?.meta.sizes.first().cloned().map(Number::Int),
            // `x.float()` has the name of `float(x)`.
            "item" | "float" | "__float__" if !gives_tensor => {
                let Place { storage, meta } = tracer.place(fake)?.clone();
                if !self.symbols.lock().shapes.eq(&meta.numel(), &Size::ONE) {
                    return Err(refuse("it reads one of several elements"));
                }
                let element = Place {
                    storage,
                    meta: TensorMeta {
                        sizes: [].into_iter().collect(),
                        strides: [].into_iter().collect(),
                        ..meta
                    },
                };
                let place = tracer.scalar(Arg::Float(Float(0.0)), DType::F64);
                tracer.builder.assign(&place, &element);
                Some(Number::Varying(place, None))
            }
            _ => None,
        })
    }

    pub fn bind_number(&mut self, pattern: &Pattern, number: Number) -> PyResult<()> {
        let knowledge = self.symbols.lock();
        let shapes = &knowledge.shapes;
        let as_recorded = match pattern {
            Pattern::Bind(slot) => {
                let agrees = match (&number, self.example_values.observed(*slot)) {
                    (Number::Int(size), Observed::Int(real)) => shapes.hint(size) == *real,
                    (Number::Bool(value), Observed::Bool(real)) => value == real,
                    (Number::Holds(condition), Observed::Bool(real)) => {
                        condition.holds(shapes.hints()) == *real
                    }
                    (Number::Varying(..), Observed::Float(_)) => true,
                    _ => false,
                };
                self.items[*slot] = agrees.then_some(Item::Number(number));
                agrees
            }
            Pattern::Constant(value) => match (number, Number::of(value.bind(self.py))) {
                (Number::Int(size), Some(Number::Int(value))) => shapes.eq(&size, &value),
                (Number::Bool(found), Some(Number::Bool(value))) => found == value,
                (Number::Holds(condition), Some(Number::Bool(value))) => {
                    shapes.decide(condition) == value
                }
                _ => false,
            },
            Pattern::Same(_) | Pattern::Items(_) => false,
        };
        if as_recorded { Ok(()) } else { Err(refuse("it gives another number on fakes")) }
    }

    /// Makes the Graph fail where Python would have raised. It asserts `s - s == 0` for the sum `s`
    /// of `must_be_finite`, which is false for infinity and NaN.
    pub fn require_finite_floats(&mut self) {
        let mut tracer = self.tracer.borrow_mut();
        let mut combine = |name: &str, a: Place, b: Place| {
            tracer.scalar_call(
                name,
                &[Arg::Tensor(a), Arg::Tensor(b), Arg::Int(Size::ONE)],
                DType::F64,
            )
        };
        let total =
            self.must_be_finite.iter().cloned().reduce(|a, b| combine("aten::add.Tensor", a, b));
        let Some(zero) = total.map(|total| combine("aten::sub.Tensor", total.clone(), total))
        else {
            return;
        };
        let is_finite = tracer.scalar_call(
            "aten::eq.Scalar",
            &[Arg::Tensor(zero), Arg::Int(Size::ZERO)],
            DType::Bool,
        );
        let assert = Foreign { may_fail: true, ..Foreign::pure("aten::_assert_async") };
        tracer.builder.call(assert, &[Arg::Tensor(is_finite)], Vec::new());
    }

    fn operands(&mut self, call: &Call) -> Option<Vec<Number>> {
        let operand = |term: &Term| match term {
            Term::Slot(slot) => {
                if let Ok(Item::Number(number)) = self.item(*slot) {
                    Some(number)
                } else {
                    None
                }
            }
            Term::Constant(object) => Number::of(object.bind(self.py)),
            _ => None,
        };
        call.args.iter().map(operand).collect::<Option<_>>().filter(|_| call.kwargs.is_empty())
    }

    fn integer_operation(&mut self, call: &Call, name: &str) -> Option<Number> {
        let is_small = |size: &Size| {
            size.as_const().is_none_or(|value| (-SYMBOL_LIMIT..SYMBOL_LIMIT).contains(&value))
        };
        match (name, &self.operands(call)?[..]) {
            ("int" | "index" | "pos", [number @ Number::Int(_)]) => Some(number.clone()),
            ("neg", [Number::Int(a)]) if is_small(a) => Some(Number::Int(-a)),
            ("bool" | "truth", [Number::Int(a)]) => Number::integer_operation("ne", a, &Size::ZERO),
            ("floordiv" | "mod", [_, Number::Int(b)])
                if self.symbols.lock().shapes.eq(b, &Size::ZERO) =>
            {
                None
            }
            (_, [Number::Int(a), Number::Int(b)])
                if is_small(a) && is_small(b) && self.cannot_overflow(name, a, b) =>
            {
                Number::integer_operation(name, a, b)
            }
            _ => None,
        }
    }

    /// Whether the operation fits in 64 bits, which Python's integers need not. If the result could
    /// be too large, this adds conditions that both operands are small.
    fn cannot_overflow(&self, name: &str, a: &Size, b: &Size) -> bool {
        let most =
            if name == "mul" { magnitude(a) * magnitude(b) } else { magnitude(a) + magnitude(b) };
        let shapes = &self.symbols.lock().shapes;
        let is_small = |size| {
            shapes.le(size, &SYMBOL_LIMIT.into()) && shapes.le(&(-SYMBOL_LIMIT).into(), size)
        };
        most < i64::MAX as f64 || is_small(a) && is_small(b)
    }

    fn float_operation(&mut self, call: &Call, name: &str) -> PyResult<Number> {
        let operands = self.operands(call).unwrap_or_default();
        let found = FLOAT_OPERATIONS
            .iter()
            .find(|operation| (operation.0, operation.2) == (name, operands.len()));
        let &(_, operator, _, may_raise) =
            found.ok_or_else(|| refuse("Graphs lack this operation on floats"))?;
        let mut tracer = self.tracer.borrow_mut();
        if may_raise && tracer.device() != Device::CPU {
            return Err(refuse("it may raise, which a kernel on this device cannot"));
        }
        let operand = |number| match number {
            Number::Varying(place, _) => Ok(Arg::Tensor(place)),
            Number::Float(value) => {
                Ok(Arg::Tensor(tracer.scalar(Arg::Float(Float(value)), DType::F64)))
            }
            Number::Int(value) => Ok(Arg::Tensor(tracer.scalar(Arg::Int(value), DType::F64))),
            _ => Err(refuse("it mixes floats and bools")),
        };
        let mut args: Vec<_> = operands.into_iter().map(operand).collect::<PyResult<_>>()?;
        match name {
            "add" | "sub" => args.push(Arg::Int(Size::ONE)),
            "float" => args.push(Arg::None),
            _ => {}
        }
        let place = if matches!(name, "max" | "min") {
            // Python keeps the first operand unless the second beats it, which matters for a NaN.
            args.reverse();
            args.insert(0, Arg::Tensor(tracer.scalar_call(operator, &args, DType::Bool)));
            tracer.scalar_call("aten::where.self", &args, DType::F64)
        } else {
            tracer.scalar_call(operator, &args, DType::F64)
        };
        if may_raise {
            self.must_be_finite.push(place.clone());
        }
        Ok(Number::Varying(place, None))
    }
}

/// An upper bound on the absolute value of `size`, given symbols within [`SYMBOL_LIMIT`].
fn magnitude(size: &Size) -> f64 {
    let atom = |atom: &Atom| match atom {
        Atom::Symbol(_) => SYMBOL_LIMIT as f64,
        Atom::Apply(_, pair) => magnitude(&pair.0).max(magnitude(&pair.1)),
    };
    match size {
        Size::Const(value) => (*value as f64).abs(),
        Size::Sum(terms) => terms
            .iter()
            .map(|(atoms, factor)| atoms.iter().map(atom).product::<f64>() * (*factor as f64).abs())
            .sum(),
    }
}
