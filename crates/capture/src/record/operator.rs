//! Records operators, truth tests, `len` and iteration: the builtins that dispatch to special
//! methods. Operations on tensors go to the library, and arithmetic on tracked numbers becomes
//! Trace steps. The rest follows CPython's dispatch rules, with help from the prelude.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyType};

use super::attribute::Attribute;
use super::call::is_method_descriptor;
use super::{Flow, Halt, Outcome, Recorder};
use crate::kind::Kind;
use crate::machine::generator::{Generator, Resumption};
use crate::object::{self, Arguments, Obj, boolean, int, none, text};
use crate::prelude;

/// The method stem and symbol of each arithmetic operator. Each also has a reflected and an
/// in-place form, such as `__radd__` and `__iadd__`.
pub(super) const ARITHMETIC: [(&str, &str); 13] = [
    ("add", "+"),
    ("sub", "-"),
    ("mul", "*"),
    ("matmul", "@"),
    ("truediv", "/"),
    ("floordiv", "//"),
    ("mod", "%"),
    ("pow", "**"),
    ("lshift", "<<"),
    ("rshift", ">>"),
    ("and", "&"),
    ("or", "|"),
    ("xor", "^"),
];

/// The method stem of each comparison, the stem of its reflection, and its symbol.
pub(super) const COMPARISONS: [(&str, &str, &str); 6] = [
    ("eq", "eq", "=="),
    ("ne", "ne", "!="),
    ("lt", "gt", "<"),
    ("le", "ge", "<="),
    ("gt", "lt", ">"),
    ("ge", "le", ">="),
];

/// Special methods whose return type CPython checks.
const CONVERSIONS: [&str; 7] =
    ["__str__", "__repr__", "__format__", "__int__", "__index__", "__float__", "__hash__"];

/// Whether this special method may decline its operand with `NotImplemented`.
pub(super) fn is_operator(name: &str) -> bool {
    let Some(name) = name.strip_prefix("__").and_then(|name| name.strip_suffix("__")) else {
        return false;
    };
    let is_form_of = |stem: &str| name == stem || name.strip_prefix(['r', 'i']) == Some(stem);
    ARITHMETIC.iter().any(|(stem, _)| is_form_of(stem))
        || COMPARISONS.iter().any(|(stem, ..)| name == *stem)
}

#[derive(Clone, Copy)]
pub(super) enum Binary {
    Arithmetic { index: usize, in_place: bool },
    Comparison(usize),
}

impl<'py> Recorder<'py> {
    pub(super) fn is_number(&mut self, value: &Obj<'py>) -> bool {
        self.kind(value) == Kind::Number || value.is_instance_of::<PyBool>()
    }

    fn is_native_atom(&mut self, value: &Obj<'py>) -> bool {
        self.kind(value).is_atom() && object::is_native(&value.get_type())
    }

    /// Applies the operator at `path` in the prelude to numbers, which may be tracked scalars. The
    /// operator must be one that cannot fail.
    pub fn arithmetic(&mut self, path: &str, operands: &[&Obj<'py>]) -> Outcome<'py, Obj<'py>> {
        self.numeric(&prelude::get(self.py, path), &Arguments::of(operands), false)
    }

    pub(super) fn numeric(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
        may_fail: bool,
    ) -> Outcome<'py, Obj<'py>> {
        if !self.sharing.addresses.is_empty()
            && !["operator.eq", "operator.ne"].iter().any(|it| callee.is(prelude::get(self.py, it)))
        {
            arguments.values().for_each(|number| self.expose_number(number));
        }
        match arguments.values().any(|value| self.is_tracked(value)) {
            true => self.compute(callee, arguments, may_fail),
            false => Ok(arguments.pass_to(callee)?),
        }
    }

    /// Records `**`. The result's type depends on the operands' signs (`2 ** -1` is a float), so
    /// steps are added that stop a run which would get another type.
    fn power(&mut self, operator: &Obj<'py>, operands: &Arguments<'py>) -> Outcome<'py, Obj<'py>> {
        let py = self.py;
        let base = &operands.positional[0];
        let exponent = &operands.positional[1];
        if exponent.is_instance_of::<PyFloat>()
            && operands.pass_to(operator).is_ok_and(|it| self.is_number(&it))
        {
            // `math.pow` raises where `**` would give a complex number.
            return self.numeric(&prelude::get(py, "math.pow"), operands, true);
        }
        let power = self.numeric(operator, operands, true)?;
        if base.is_instance_of::<PyFloat>() || !self.is_tracked(exponent) {
            return Ok(power);
        }
        // Two ints give a float if the exponent is negative.
        match power.is_instance_of::<PyFloat>() {
            true => self.arithmetic("operator.lt", &[exponent, &int(py, 0)]).map(|_| power),
            false => {
                self.numeric(&prelude::get(py, "operator.index"), &Arguments::of(&[&power]), true)
            }
        }
    }

    pub(super) fn binary(
        &mut self,
        operator: &Obj<'py>,
        which: Binary,
        operands: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let left = &operands.positional[0];
        let right = &operands.positional[1];
        let (stem, reflected, symbol) = match which {
            Binary::Arithmetic { index, .. } => (ARITHMETIC[index].0, None, ARITHMETIC[index].1),
            Binary::Comparison(index) => {
                (COMPARISONS[index].0, Some(COMPARISONS[index].1), COMPARISONS[index].2)
            }
        };
        let in_place = matches!(which, Binary::Arithmetic { in_place: true, .. });
        // An atom has no in-place methods.
        let is_irrelevant = in_place && self.is_native_atom(left);
        let operator = &if is_irrelevant {
            prelude::get(py, &format!("operator.__{stem}__"))
        } else {
            operator.clone()
        };
        if self.is_number(left) && self.is_number(right) {
            let may_fail = matches!(symbol, "/" | "//" | "%") && self.is_tracked(right)
                || matches!(symbol, "<<" | ">>");
            let result = if symbol == "**" {
                self.power(operator, operands)?
            } else {
                self.numeric(operator, operands, may_fail)?
            };
            // Later steps assume that an int can be converted to a float. Only these two operators
            // make ints too large for that, so test the conversion here.
            if matches!(symbol, "**" | "<<")
                && result.is_instance_of::<PyInt>()
                && self.is_tracked(&result)
            {
                self.numeric(&prelude::get(py, "float"), &Arguments::of(&[&result]), true)?;
            }
            return Ok(Flow::Value(result));
        }
        let kinds = [self.kind(left), self.kind(right)];
        match (kinds, symbol) {
            ([Kind::Text, _], "%") => return self.fill_template(operator, operands),
            ([Kind::Text, Kind::Text], "+") => return self.textual(operator, operands),
            _ => {}
        }
        let special = |prefix: &str, stem: &str| text(py, &format!("__{prefix}{stem}__"));
        let forward = special("", stem);
        let reflection = reflected.map_or_else(|| special("r", stem), |other| special("", other));
        let augmented = if in_place { special("i", stem) } else { none(py) };
        if kinds.contains(&Kind::Tensor)
            && [(left, &forward), (left, &augmented), (right, &reflection)]
                .into_iter()
                .all(|(operand, name)| name.is_none() || !self.has_patched_method(operand, name))
            && let Some(flow) = self.library.clone().operate(self, operator, operands)?
        {
            return Ok(flow);
        }
        if self.is_native_atom(left) && self.is_native_atom(right) {
            // A tracked scalar never equals an atom of another kind, so it need not be specialised.
            if matches!(symbol, "==" | "!=")
                && kinds[0] != kinds[1]
                && !kinds.contains(&Kind::Value)
            {
                return Ok(Flow::Value(operands.pass_to(operator)?));
            }
            return self.pure(operator, operands);
        }
        let mut arguments = operands.clone();
        arguments.positional.extend([forward, reflection, augmented, text(py, symbol)]);
        self.delegate(if reflected.is_some() { "compare" } else { "binary" }, arguments)
    }

    /// Whether `operand` is a tensor whose special method `name` has been overridden or patched by
    /// code outside the library.
    fn has_patched_method(&mut self, operand: &Obj<'py>, name: &Obj<'py>) -> bool {
        let py = self.py;
        let is_tensor = self.kind(operand) == Kind::Tensor;
        let Some(method) = is_tensor.then(|| self.type_item(&operand.get_type(), name)).flatten()
        else {
            return false;
        };
        // A wrapper may have copied `__module__` from what it replaces.
        let module = method
            .getattr(intern!(py, "__globals__"))
            .and_then(|it| it.get_item(intern!(py, "__name__")));
        let is_librarys = module
            .is_ok_and(|it| object::chars(&it).split('.').next() == Some(self.library.package()));
        !(is_librarys || is_method_descriptor(&method))
    }

    /// Calls the special method `name` of the first operand, on behalf of `builtin`.
    pub(super) fn unary(
        &mut self,
        builtin: &Obj<'py>,
        name: &str,
        operands: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let subject = &operands.positional[0];
        if self.kind(subject) == Kind::Tensor
            && !self.has_patched_method(subject, &text(py, name))
            && let Some(flow) = self.library.clone().operate(self, builtin, &operands)?
        {
            return Ok(flow);
        }
        if operands.values().all(|value| self.is_number(value)) {
            let is_rounding = matches!(name, "__round__" | "__floor__" | "__ceil__" | "__trunc__");
            return self.numeric(builtin, &operands, is_rounding).map(Flow::Value);
        }
        if name == "__round__"
            && (!operands.keywords.is_empty()
                || operands.get(1, "").is_some_and(|digits| digits.is_none()))
        {
            return self.delegate("round_", operands);
        }
        let name_object = text(py, name);
        match self.type_item(&subject.get_type(), &name_object) {
            Some(method) if method.is_none() => return Ok(Flow::Value(operands.pass_to(builtin)?)),
            Some(method) if object::is_function(&method) && CONVERSIONS.contains(&name) => {
                return self
                    .delegate("converted", operands.after(name_object).after(builtin.clone()));
            }
            Some(method) => {
                let (callee, arguments) = self.special(method, &name_object, operands);
                return self.call(&callee, arguments);
            }
            None => {}
        }
        match name {
            "__getitem__"
                if subject.is_instance_of::<PyType>() && !subject.is(py.get_type::<PyType>()) =>
            {
                match self.find_attribute(subject, intern!(py, "__class_getitem__"))? {
                    Attribute::Value(method) => {
                        self.call(&method, Arguments::of(&[&operands.positional[1]]))
                    }
                    _ => self.pure(builtin, &operands),
                }
            }
            "__contains__" => self.delegate("search", operands),
            "__reversed__" if self.is_transparent(subject) => {
                Ok(Flow::Value(operands.pass_to(builtin)?))
            }
            "__reversed__" if self.is_indexable(subject) => {
                self.delegate("ReversedByIndex", operands)
            }
            "__floor__" | "__ceil__" => self.delegate("on_float", operands.after(builtin.clone())),
            _ if self.is_native_atom(subject) => self.pure(builtin, &operands),
            // With no method to call, the builtin can only raise.
            _ => Ok(Flow::Value(operands.pass_to(builtin)?)),
        }
    }

    fn is_indexable(&mut self, subject: &Obj<'py>) -> bool {
        self.type_item(&subject.get_type(), intern!(self.py, "__getitem__")).is_some()
    }

    /// Calls a special method whose result CPython checks, through the function of the prelude that
    /// does the same.
    fn checked(
        &mut self,
        method: Obj<'py>,
        check: &str,
        subject: &Obj<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        match is_method_descriptor(&method) {
            true => self.call(&method, Arguments::of(&[subject])),
            false => self.delegate(check, Arguments::of(&[subject])),
        }
    }

    pub(super) fn truth(&mut self, subject: &Obj<'py>) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let class = subject.get_type();
        let kind = self.kind(subject);
        if kind == Kind::Number && self.is_tracked(subject) {
            return self.arithmetic("operator.ne", &[subject, &int(py, 0)]).map(Flow::Value);
        }
        if self.is_native_atom(subject) {
            self.specialise(subject)?;
            return Ok(Flow::Value(boolean(py, subject.is_truthy()?)));
        }
        if let Some(method) = self.type_item(&class, intern!(py, "__bool__")) {
            return self.checked(method, "checked_truth", subject);
        }
        match self.type_item(&class, intern!(py, "__len__")) {
            None => Ok(Flow::Value(boolean(py, true))),
            Some(method) if kind.is_container() && is_method_descriptor(&method) => {
                Ok(Flow::Value(boolean(py, self.has_items(subject))))
            }
            Some(_) => self.delegate("is_nonempty", Arguments::of(&[subject])),
        }
    }

    pub(super) fn length(&mut self, len: &Obj<'py>, subject: &Obj<'py>) -> Outcome<'py, Flow<'py>> {
        match self.type_item(&subject.get_type(), intern!(self.py, "__len__")) {
            Some(method) if self.kind(subject) == Kind::Tensor => {
                self.call(&method, Arguments::of(&[subject]))
            }
            Some(method) => self.checked(method, "checked_length", subject),
            None => Ok(Flow::Value(len.call1((subject,))?)),
        }
    }

    pub(super) fn iterate(
        &mut self,
        iter: &Obj<'py>,
        subject: &Obj<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let class = subject.get_type();
        if self.is_varying_list_of_numbers(subject) {
            return Err(Halt::follow_up("a loop runs over a list whose length varies"));
        }
        let is_native_iterator = object::is_native(&class)
            && object::type_item(&class, intern!(py, "__next__")).is_some();
        if is_native_iterator
            || subject.is_instance_of::<Generator>()
            || self.is_transparent(subject)
        {
            return Ok(Flow::Value(iter.call1((subject,))?));
        }
        match self.type_item(&class, intern!(py, "__iter__")) {
            Some(method) if !method.is_none() => self.checked(method, "checked_iterator", subject),
            None if self.is_indexable(subject) => {
                self.delegate("ByIndex", Arguments::of(&[subject]))
            }
            _ => Ok(Flow::Value(iter.call1((subject,))?)),
        }
    }

    pub(super) fn advance(
        &mut self,
        next: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let iterator = &arguments.positional[0];
        let default = arguments.positional.get(1);
        if iterator.is_instance_of::<Generator>() {
            return self.resume(iterator, Resumption::Send(none(self.py)), default.cloned());
        }
        if self.kind(iterator) == Kind::Iterator && !self.is_outside(iterator) {
            return Ok(Flow::Value(arguments.pass_to(next)?));
        }
        match self.type_item(&iterator.get_type(), intern!(self.py, "__next__")) {
            Some(method) if is_method_descriptor(&method) => Err(self.outside_iterator()),
            Some(_) if default.is_some() => self.delegate("next_or", arguments.clone()),
            _ => self.unary(next, "__next__", Arguments::of(&[iterator])),
        }
    }
}
