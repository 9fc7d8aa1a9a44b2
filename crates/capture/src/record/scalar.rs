//! Tracks numbers that are not plain ints or floats: NumPy's scalars, and results of `min` and `max`
//! whose class depends on data. Each stands for a tracked Python number, which is what steps use.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList, PyTuple};

use super::{Flow, Halt, Handled, Outcome, RebuildCall, Recorder, Variation};
use crate::kind::Kind;
use crate::object::{self, Arguments, Obj, id};
use crate::prelude;

/// The operators for which `numpy.float64` and `float` agree, wherever the result is finite.
const FLOAT_OPERATORS: &str = "operator.__add__ operator.__sub__ operator.__mul__ operator.__truediv__ \
    operator.__iadd__ operator.__isub__ operator.__imul__ operator.__itruediv__ operator.neg";

fn is_among(callee: &Obj<'_>, paths: &str) -> bool {
    paths.split_whitespace().any(|path| callee.is(prelude::get(callee.py(), path)))
}

/// Whether this is a class of NumPy's ints or floats, whose values Python's numbers can hold.
pub(super) fn is_scalar_class(class: &Obj<'_>) -> bool {
    const NAMES: &str = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32";
    class.cast().is_ok_and(|class| {
        NAMES.split(' ').any(|name| name == object::class_name(class))
            && object::is_native(class)
            && class.module().is_ok_and(|module| module == "numpy")
    })
}

/// An equal scalar with an identity of its own.
pub(super) fn copy<'py>(scalar: &Obj<'py>) -> Option<Obj<'py>> {
    let class = scalar.get_type();
    is_scalar_class(&class).then(|| class.call1((scalar.call_method0("item").ok()?,)).ok())?
}

impl<'py> Recorder<'py> {
    /// The Python number for a number or a scalar. It is tracked if the argument is.
    fn plain_number(&mut self, value: &Obj<'py>) -> Outcome<'py, Obj<'py>> {
        if !is_scalar_class(&value.get_type()) {
            return Ok(value.clone());
        }
        let number = value.call_method0("item")?;
        if !self.is_tracked(value) {
            return Ok(number);
        }
        if let Some(number) = self.stood_for(value) {
            return Ok(number);
        }
        let access = self.access_by_identity(&prelude::get(self.py, "number_of"), value);
        Ok(access.map_or(number.clone(), |access| self.read_varying(access, number)))
    }

    /// Replaces tracked scalars by their numbers, for a callee that treats both alike.
    pub fn with_plain_numbers(
        &mut self,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Arguments<'py>> {
        let mut arguments = arguments.clone();
        if self.computed.has_scalars {
            let keywords = arguments.keywords.iter_mut().map(|(_, value)| value);
            for value in arguments.positional.iter_mut().chain(keywords) {
                *value = self.replace_scalars(value)?;
            }
        }
        Ok(arguments)
    }

    fn replace_scalars(&mut self, value: &Obj<'py>) -> Outcome<'py, Obj<'py>> {
        let is_list = value.is_exact_instance_of::<PyList>();
        if !is_list && !value.is_exact_instance_of::<PyTuple>() {
            return if self.is_tracked(value) {
                self.plain_number(value)
            } else {
                Ok(value.clone())
            };
        }
        self.open(value);
        let mut parts: Vec<Obj<'py>> = value.extract()?;
        for part in parts.iter_mut() {
            if self.is_tracked(part) {
                *part = self.plain_number(part)?;
            }
        }
        Ok(if is_list {
            PyList::new(self.py, parts)?.into_any()
        } else {
            object::tuple(self.py, &parts)?
        })
    }

    /// Records a function of numbers, if NumPy takes part and some of them are tracked.
    pub(super) fn call_on_scalars(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Handled<'py> {
        let py = self.py;
        let is_scalar = |value: &Obj<'py>| is_scalar_class(&value.get_type());
        let is_numeric = |value: &Obj<'py>| {
            self.is_number(value) || self.kind(value) == Kind::Value && is_scalar(value)
        };
        if !arguments.keywords.is_empty()
            || !arguments.values().all(is_numeric)
            || !arguments.values().any(|value| self.is_tracked(value))
        {
            return Ok(None);
        }
        let has_scalar = arguments.values().any(|value| self.kind(value) == Kind::Value);
        let is_numpys =
            object::class_name(&callee.get_type()) == "ufunc" || is_scalar_class(callee);
        if !(is_numpys || has_scalar && (super::builtin::is_numeric(callee) || is_item(callee))) {
            return Ok(None);
        }
        let Ok(result) = arguments.pass_to(callee) else { return Ok(None) };
        let class = result.get_type().into_any();
        let is_truth = object::class_name(&result.get_type()) == "bool";
        if !(is_truth || is_scalar(&result) || self.is_number(&result)) {
            return Ok(None);
        }
        let numbers = arguments.values().map(|value| self.plain_number(value));
        let numbers = numbers.collect::<Outcome<'py, Vec<_>>>()?;
        let is_finite_double = result.cast::<PyFloat>().is_ok_and(|it| it.value().is_finite());
        let converts = is_scalar_class(callee) || is_among(callee, "float") || is_item(callee);
        // Graphs have the operations of Python's floats, so those are preferred.
        let number = match &numbers[..] {
            [only]
                if converts
                    && only.eq(&result)?
                    && only.is_instance_of::<PyFloat>()
                    && is_finite_double =>
            {
                only.clone()
            }
            _ if is_finite_double
                && is_among(callee, FLOAT_OPERATORS)
                && numbers.iter().any(|it| it.is_instance_of::<PyFloat>()) =>
            {
                let divides = is_among(callee, "operator.__truediv__ operator.__itruediv__");
                let may_fail = divides && self.is_tracked(&numbers[1]);
                let number = self.numeric(callee, &Arguments::named(&numbers, &[]), may_fail)?;
                // NumPy warns or raises at an overflow. `math.sin(inf)` raises, which stops the run.
                self.numeric(&prelude::get(py, "math.sin"), &Arguments::of(&[&number]), true)?;
                number
            }
            _ => {
                self.before_step_that_may_warn();
                let classes: Vec<_> =
                    arguments.values().map(|it| it.get_type().into_any()).collect();
                let call = Arguments::named(&numbers, &[]).after(object::tuple(py, &classes)?);
                self.numeric(&prelude::get(py, "on_scalars"), &call.after(callee.clone()), true)?
            }
        };
        if !is_scalar(&result) {
            return Ok(Some(Flow::Value(if is_truth { result } else { number })));
        }
        let scalar = copy(&result).unwrap_or(result);
        if self.is_tracked(&number) {
            self.computed.has_scalars = true;
            let info = self.info_mut(&scalar);
            info.rebuild =
                Some(RebuildCall { callee: class, arguments: Arguments::of(&[&number]) });
            info.stands_for = Some(number);
        }
        Ok(Some(Flow::Value(scalar)))
    }

    /// Records `min` or `max` of an int and a float that depend on data. `None` for other numbers.
    pub(super) fn untyped_extreme(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Handled<'py> {
        let variation =
            |value: &Obj<'py>| Some(self.variation(self.objects.known.get(&id(value))?.slot?));
        if !arguments.values().any(|value| variation(value) == Some(Variation::Data)) {
            return Ok(None);
        }
        let float = prelude::get(self.py, "float");
        let mut floats = Arguments::default();
        for value in arguments.values() {
            floats.positional.push(match value.is_instance_of::<PyFloat>() {
                true => value.clone(),
                false => self.numeric(&float, &Arguments::of(&[value]), false)?,
            });
        }
        let number = self.numeric(callee, &floats, false)?;
        let Some(result) = object::tracked(&arguments.pass_to(callee)?) else { return Ok(None) };
        self.computed.has_untyped_numbers = true;
        let info = self.info_mut(&result);
        info.rebuild = Some(RebuildCall { callee: callee.clone(), arguments: arguments.clone() });
        info.stands_for = Some(number);
        Ok(Some(Flow::Value(result)))
    }

    /// Call before any call. True division gives the same for an int and a float, so it gets the
    /// float. Any other native callee could tell the class, and is a graph break.
    pub(super) fn resolve_untyped(
        &mut self,
        callee: &Obj<'py>,
        arguments: &mut Arguments<'py>,
    ) -> Outcome<'py, ()> {
        if !self.computed.has_untyped_numbers || object::is_function(callee) {
            return Ok(());
        }
        let divides = is_among(callee, "operator.__truediv__ operator.__itruediv__")
            && arguments.values().all(|it| matches!(self.kind(it), Kind::Number | Kind::Tensor));
        let keywords = arguments.keywords.iter_mut().map(|(_, value)| value);
        for value in arguments.positional.iter_mut().chain(keywords) {
            match self.stood_for(value).filter(|_| self.kind(value) == Kind::Number) {
                Some(float) if divides => *value = float,
                Some(_) => {
                    return Err(Halt::on_data(
                        "the class of a number depends on a tensor's elements",
                    ));
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// Whether this is the method `item` of NumPy's scalars.
fn is_item(callee: &Obj<'_>) -> bool {
    callee.getattr("__qualname__").is_ok_and(|name| object::chars(&name) == "generic.item")
}
