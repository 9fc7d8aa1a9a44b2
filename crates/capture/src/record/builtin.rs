//! Records calls of builtin functions, and of the prelude functions that the recorder implements
//! itself. A table keyed by the function's identity gives each a [`Builtin`] category, which
//! decides how it is recorded.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFloat, PyString, PyTuple, PyType};
use rustc_hash::FxHashMap;

use super::Handled;
use super::attribute::Attribute;
use super::call::is_method_descriptor;
use super::container::is_defaultdict;
use super::operator::{ARITHMETIC, Binary, COMPARISONS};
use super::{Flow, Halt, Outcome, RebuildCall, Recorder, Use};
use crate::kind::Kind;
use crate::machine::generator::Generator;
use crate::object::{self, Arguments, Obj, boolean, chars, id, items, text};
use crate::prelude;

#[derive(Clone, Copy)]
enum Builtin {
    Binary(Binary),
    /// Calls this special method of its first argument.
    Special(&'static str),
    /// Looks at nothing but the types and identities of its arguments.
    Shallow,
    /// Makes an object that only holds its arguments.
    Holder,
    /// A function of plain values.
    Pure,
    /// Like `Pure`, and the Trace can also compute it on tracked numbers.
    Numeric,
    /// A function of plain values that has a stand-in for any others.
    Fold,
    /// `min` or `max`: like `Fold`, and the Trace can also compute it on two numbers of one type.
    Extreme,
    /// Reads the state of the process.
    State,
    /// A part of `warnings` that `silence` handles, under this name.
    Warnings(&'static str),
    /// Handled by `call_named`, under this name.
    Named(&'static str),
}

const SPECIAL: [(&str, &str); 14] = [
    ("operator.getitem", "__getitem__"),
    ("operator.setitem", "__setitem__"),
    ("operator.delitem", "__delitem__"),
    ("operator.contains", "__contains__"),
    ("operator.neg", "__neg__"),
    ("operator.pos", "__pos__"),
    ("operator.invert", "__invert__"),
    ("operator.abs", "__abs__"),
    ("abs", "__abs__"),
    ("round", "__round__"),
    ("reversed", "__reversed__"),
    ("math.floor", "__floor__"),
    ("math.ceil", "__ceil__"),
    ("math.trunc", "__trunc__"),
];

const GROUPS: [(Builtin, &str); 6] = [
    (Builtin::Shallow, "slice make_function fail_natively types.MethodType types.CellType"),
    (Builtin::Holder, "super property staticmethod classmethod types.MappingProxyType weakref.ref"),
    (
        Builtin::Pure,
        "chr ord hex oct bin ascii sys.intern index_choices check_arguments math.fsum math.dist",
    ),
    (Builtin::Fold, "sum any all sorted math.prod divmod pow"),
    (Builtin::Extreme, "min max"),
    (
        Builtin::State,
        "sys.gettrace sys.getprofile sys.getrecursionlimit abc.get_cache_token _thread.get_ident",
    ),
];

const NAMED: &str = "getattr hasattr setattr delattr isinstance issubclass type len iter next bool operator.truth \
    operator.not_ operator.is_ operator.is_not operator.index int float str repr format hash id print list tuple set \
    frozenset dict zip enumerate __import__ lookup is_transparent proxied order_of build_dict build_dict_with_keys \
    build_string merge_keywords callable functools.partial catches match_sequence match_mapping \
    collections.namedtuple";
const WARNINGS: &str = "warnings.catch_warnings warnings.catch_warnings.__enter__ \
    warnings.catch_warnings.__exit__ warnings.simplefilter warnings.filterwarnings";

fn builtins(py: Python<'_>) -> &'static FxHashMap<usize, Builtin> {
    static TABLE: PyOnceLock<FxHashMap<usize, Builtin>> = PyOnceLock::new();
    TABLE.get_or_init(py, || {
        let math = prelude::get(py, "math.__dict__")
            .cast_into::<PyDict>()
            .expect("a module has a dictionary");
        let functions =
            math.values().into_iter().filter(|value| object::c_function(value).is_some());
        let mut table: FxHashMap<_, _> =
            functions.map(|function| (id(&function), Builtin::Numeric)).collect();
        let mut add = |path: &str, builtin| table.insert(id(&prelude::get(py, path)), builtin);
        for (index, (stem, _)) in ARITHMETIC.iter().enumerate() {
            add(
                &format!("operator.__{stem}__"),
                Builtin::Binary(Binary::Arithmetic { index, in_place: false }),
            );
            add(
                &format!("operator.__i{stem}__"),
                Builtin::Binary(Binary::Arithmetic { index, in_place: true }),
            );
        }
        for (index, (stem, ..)) in COMPARISONS.iter().enumerate() {
            add(&format!("operator.{stem}"), Builtin::Binary(Binary::Comparison(index)));
        }
        for (path, name) in SPECIAL {
            add(path, Builtin::Special(name));
        }
        for (builtin, paths) in GROUPS {
            paths.split_whitespace().for_each(|path| _ = add(path, builtin));
        }
        NAMED.split_whitespace().for_each(|path| _ = add(path, Builtin::Named(path)));
        WARNINGS.split_whitespace().for_each(|path| _ = add(path, Builtin::Warnings(path)));
        table
    })
}

/// Whether this builtin gives a number or a bool when its arguments are numbers.
pub(super) fn is_numeric(callee: &Obj<'_>) -> bool {
    matches!(
        builtins(callee.py()).get(&id(callee)),
        Some(
            Builtin::Binary(_)
                | Builtin::Special(_)
                | Builtin::Numeric
                | Builtin::Named("int" | "float" | "bool" | "operator.index" | "operator.truth")
        )
    )
}

/// Whether a template for `str.format` has a field such as `{0.name}`.
fn names_attribute(template: &str) -> bool {
    template
        .split('{')
        .skip(1)
        .any(|field| field.split([':', '!', '}']).next().is_some_and(|name| name.contains('.')))
}

/// The number of outermost fields in a `str.format` template. A nested field, as in `{0:{1}}`,
/// supplies a format specification, which may be invalid.
fn fields(template: &str) -> usize {
    template.split('}').filter(|part| part.contains('{')).count()
}

/// The letter that ends each specifier in a template for `%`.
fn conversions(template: &str) -> impl Iterator<Item = char> {
    let mut characters = template.chars();
    let specifiers = std::iter::from_fn(move || {
        characters.find(|character| *character == '%')?;
        characters.find(|character| {
            *character == '%' || character.is_alphabetic() && !"hlL".contains(*character)
        })
    });
    specifiers.filter(|conversion| *conversion != '%')
}

impl<'py> Recorder<'py> {
    pub(super) fn call_builtin(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Handled<'py> {
        let Some(builtin) = builtins(self.py).get(&id(callee)) else { return Ok(None) };
        Ok(Some(match (*builtin, &arguments.positional[..]) {
            (Builtin::Binary(which), [_, _]) if arguments.keywords.is_empty() => {
                self.binary(callee, which, arguments)?
            }
            (Builtin::Special(name), [_, ..]) => self.unary(callee, name, arguments.clone())?,
            (Builtin::Shallow, _) => Flow::Value(arguments.pass_to(callee)?),
            (Builtin::Holder, _) => Flow::Value(self.hold(callee, arguments.clone())?),
            (Builtin::State, _) => Flow::Value(self.read_call(callee, arguments)?),
            (Builtin::Numeric, _) if arguments.values().all(|value| self.is_number(value)) => {
                Flow::Value(self.numeric(callee, arguments, true)?)
            }
            (Builtin::Numeric, [only]) if self.kind(only) == Kind::Tensor => {
                self.delegate("on_float", arguments.clone().after(callee.clone()))?
            }
            (Builtin::Pure | Builtin::Numeric, _) => self.pure(callee, arguments)?,
            (Builtin::Extreme, [left, right])
                if arguments.keywords.is_empty()
                    && self.is_number(left)
                    && left.get_type().is(right.get_type()) =>
            {
                Flow::Value(self.numeric(callee, arguments, false)?)
            }
            (Builtin::Extreme, [left, right])
                if arguments.keywords.is_empty()
                    && [left, right].iter().all(|it| self.kind(it) == Kind::Number)
                    && (self.is_tracked(left) || self.is_tracked(right)) =>
            {
                return self.untyped_extreme(callee, arguments);
            }
            (Builtin::Warnings(name), _) => self.silence(name, callee, arguments)?,
            // A class counts as a plain value, but its metaclass can give it items that change.
            (Builtin::Fold | Builtin::Extreme, [first, ..])
                if !first.is_instance_of::<PyType>()
                    && arguments.keyword("key").is_none()
                    && self.are_fixed(arguments) =>
            {
                Flow::Value(arguments.pass_to(callee)?)
            }
            (Builtin::Named(name), _) => return self.call_named(name, callee, arguments),
            _ => return Ok(None),
        }))
    }

    fn are_fixed(&mut self, arguments: &Arguments<'py>) -> bool {
        let is_fixed = |purpose| {
            self.tracked_in(arguments.values(), purpose)
                .is_some_and(|tracked_values| tracked_values.is_empty())
        };
        [Use::Text, Use::Compare].into_iter().all(is_fixed)
    }

    /// Calls native code that has no effect, if its arguments are plain values and its result can
    /// be rebuilt.
    pub fn pure(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        if !self.specialise_for(arguments.values(), Use::Text)? {
            return Err(self.opaque_call(callee));
        }
        let result = arguments.pass_to(callee)?;
        match self.kind(&result) {
            Kind::Other | Kind::Tensor if !self.is_tracked(&result) => {
                Err(self.opaque_call(callee).after(Ok(result)))
            }
            _ => Ok(Flow::Value(result)),
        }
    }

    /// Like [`Self::pure`], for a call that returns a string. If the arguments hold tracked
    /// scalars, the string is tracked too, and the plan rebuilds it only if it is needed.
    pub(super) fn textual(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        if self
            .tracked_in(arguments.values(), Use::Text)
            .is_some_and(|tracked_values| !tracked_values.is_empty())
            && arguments.values().all(|value| self.is_immutable(value))
            && let Some(tracked) = arguments
                .pass_to(callee)
                .ok()
                .filter(|result| result.is_exact_instance_of::<PyString>())
                .as_ref()
                .and_then(object::tracked)
        {
            self.info_mut(&tracked).rebuild =
                Some(RebuildCall { callee: callee.clone(), arguments: arguments.clone() });
            return Ok(Flow::Value(tracked));
        }
        self.pure(callee, arguments)
    }

    /// As [`Self::textual`], for `%`, `format` or `format_map` of the string that is the first
    /// argument.
    pub(super) fn fill_template(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let template = &arguments.positional[0];
        // The template decides whether the call raises and what it reads, so it must be constant.
        self.specialise(template)?;
        // A class or a module counts as a plain value, though its attributes change.
        let has_attributes =
            |value: &Obj<'py>| !matches!(self.kind(value), Kind::Number | Kind::Text);
        let reads_attributes =
            names_attribute(chars(template)) && arguments.values().any(has_attributes);
        let may_add_keys =
            arguments.values().any(|value| is_defaultdict(value) && self.is_outside(value));
        if reads_attributes
            || may_add_keys
            || self.tracked_in(arguments.values(), Use::Show).is_none()
        {
            return Err(self.opaque_call(callee));
        }
        if callee
            .getattr(intern!(self.py, "__name__"))
            .is_ok_and(|name| chars(&name).contains("mod"))
        {
            self.check_conversions(chars(template), &arguments.positional[1..])?;
        } else if chars(template).contains("c}")
            || chars(template).matches('{').count() > fields(chars(template))
        {
            return self.pure(callee, arguments);
        }
        self.textual(callee, arguments)
    }

    /// Adds steps that test the numbers which `%` may reject, as `%d` rejects a NaN. The string
    /// itself is built after the Trace has run, when it is too late to raise.
    fn check_conversions(&mut self, template: &str, operands: &[Obj<'py>]) -> Outcome<'py, ()> {
        let [operand] = operands else { return Ok(()) };
        let values = if operand.is_instance_of::<PyTuple>() { items(operand) } else { operands };
        if template.contains('*') {
            return self.specialise_for(values, Use::Text).map(drop);
        }
        for (conversion, value) in conversions(template).zip(values) {
            match conversion {
                'c' => self.specialise(value)?,
                'd' | 'i' | 'u' if value.is_instance_of::<PyFloat>() && self.is_tracked(value) => {
                    self.numeric(&prelude::get(self.py, "int"), &Arguments::of(&[value]), true)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn is_immutable(&mut self, value: &Obj<'py>) -> bool {
        match self.kind(value) {
            Kind::Tuple => items(value).iter().all(|item| self.is_immutable(item)),
            kind => kind.is_atom(),
        }
    }

    fn call_named(
        &mut self,
        name: &str,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Handled<'py> {
        let py = self.py;
        let value = |value| Ok(Some(Flow::Value(value)));
        let natively = || value(arguments.pass_to(callee)?);
        let flow = match (name, &arguments.positional[..]) {
            ("getattr" | "hasattr" | "setattr" | "delattr", [_, key, ..])
                if !key.is_instance_of::<PyString>() =>
            {
                return natively();
            }
            ("getattr" | "hasattr", [owner, key, default @ ..])
                if default.len() <= usize::from(name == "getattr") =>
            {
                self.specialise(key)?;
                match (self.find_attribute(owner, key)?, name, default) {
                    (Attribute::Call(..), "hasattr", _) => {
                        self.delegate("has_attribute", arguments.clone())
                    }
                    (found, "hasattr", _) => {
                        return value(boolean(py, matches!(found, Attribute::Value(_))));
                    }
                    (Attribute::Call(..), _, [_]) => self.delegate("getattr_or", arguments.clone()),
                    (Attribute::Missing, _, [default]) => return value(default.clone()),
                    (found, ..) => self.attribute_flow(found, owner, key),
                }
            }
            ("setattr", [_, _, _]) | ("delattr", [_, _]) => self.set_attribute(arguments.clone()),
            ("isinstance" | "issubclass", [subject, classes]) => {
                self.check_class(callee, name, subject, classes)
            }
            ("type", [subject]) if subject.is_instance_of::<Generator>() => {
                return value(prelude::get(py, "types.GeneratorType"));
            }
            ("type", [subject])
                if !self.control.is_in_prelude
                    && subject.get_type().is_subclass(&prelude::get(py, "StandIn"))? =>
            {
                return value(subject.getattr(intern!(py, "native"))?);
            }
            ("catches", [_, exception]) => {
                self.guard_bases(exception);
                return natively();
            }
            ("match_sequence" | "match_mapping", [subject]) => {
                self.guard_flags(&subject.get_type())?;
                return natively();
            }
            ("type", [_]) | ("bool" | "list" | "tuple" | "set" | "frozenset" | "dict", []) => {
                return natively();
            }
            ("callable", [subject]) => {
                self.type_item(&subject.get_type(), intern!(py, "__call__"));
                return natively();
            }
            // `partial` flattens a `partial` that it wraps, which would read an outside one's
            // fields without guards.
            ("functools.partial", [first, ..])
                if first.get_type().is_subclass(callee)? && self.is_outside(first) =>
            {
                return Ok(None);
            }
            ("functools.partial", _) => return natively(),
            ("len", [subject]) => self.length(callee, subject),
            ("iter", [subject]) => self.iterate(callee, subject),
            ("iter", [_, _]) => self.delegate("CallUntil", arguments.clone()),
            ("next", [_] | [_, _]) => self.advance(callee, arguments),
            ("bool" | "operator.truth", [subject]) => self.truth(subject),
            ("operator.not_", [subject]) if self.is_constant(subject) => return natively(),
            ("operator.not_", [_]) => self.delegate("negate", arguments.clone()),
            ("operator.is_" | "operator.is_not", [left, right]) => {
                return value(boolean(py, self.is_same(left, right)? == (name == "operator.is_")));
            }
            ("int" | "float" | "operator.index", [subject]) if arguments.keywords.is_empty() => {
                self.convert(name, callee, subject)
            }
            ("str" | "repr", [subject]) | ("format", [subject, ..])
                if arguments.keywords.is_empty() =>
            {
                self.render(name, callee, subject, arguments)
            }
            ("int" | "float" | "str", _) => self.pure(callee, arguments),
            ("hash", [subject]) if self.tracked_in([subject], Use::Text).is_some() => {
                self.expose_hash(subject);
                self.pure(callee, arguments)
            }
            ("hash", [_]) => self.unary(callee, "__hash__", arguments.clone()),
            ("id", [subject]) if self.is_copy_of_tuple(subject) => return Ok(None),
            ("id", [subject]) if self.is_outside(subject) || self.kind(subject) == Kind::Unique => {
                self.sharing.addresses.insert(id(subject));
                self.read_call(callee, arguments).map(Flow::Value)
            }
            ("collections.namedtuple", _)
                if !self.is_left_to_eager(callee)
                    && self.specialise_for(arguments.values(), Use::Text)? =>
            {
                let mut arguments = arguments.clone();
                if arguments.keyword("module").is_none() {
                    arguments.keywords.push((text(py, "module"), text(py, &self.caller().module)));
                }
                return value(self.hold_whole(callee, arguments)?);
            }
            ("print", _) => self.print(callee, arguments),
            ("list" | "tuple" | "set" | "frozenset", [_]) => {
                self.consume(callee, arguments.clone(), 0, name.ends_with("set"))
            }
            ("dict", [mapping])
                if mapping.is_exact_instance_of::<PyDict>() && self.is_transparent(mapping) =>
            {
                return natively();
            }
            ("zip", iterables) | ("enumerate", iterables @ [_])
                if iterables.iter().all(|iterable| self.is_transparent(iterable))
                    && self.specialise_for(
                        arguments.keywords.iter().map(|(_, value)| value),
                        Use::Text,
                    )? =>
            {
                return natively();
            }
            ("enumerate", [iterable, start])
                if self.is_transparent(iterable) && self.specialise_for([start], Use::Text)? =>
            {
                return natively();
            }
            ("__import__", [_, ..]) => self.import(callee, arguments),
            ("lookup", [class, key]) => {
                self.specialise(key)?;
                return value(
                    self.type_item(class.cast().map_err(PyErr::from)?, key)
                        .unwrap_or_else(|| prelude::get(py, "MISSING")),
                );
            }
            ("is_transparent", [iterable]) => {
                return value(boolean(py, self.is_transparent(iterable)));
            }
            ("proxied", [proxy]) => self.proxied(proxy).map(Flow::Value),
            ("order_of", _) if self.are_fixed(arguments) => {
                return value(arguments.pass_to(&prelude::get(py, "plain_order"))?);
            }
            ("build_dict", parts) if self.specialise_for(parts.iter().step_by(2), Use::Hash)? => {
                return natively();
            }
            ("build_dict_with_keys", _) => return natively(),
            ("build_string", _) => self.textual(callee, arguments),
            // After a graph break in the middle of a call's arguments, the dictionary of keywords
            // so far is an outside object.
            ("merge_keywords", [target, mapping, ..])
                if !self.is_outside(target)
                    && mapping.is_exact_instance_of::<PyDict>()
                    && self.is_transparent(mapping) =>
            {
                return natively();
            }
            _ => return Ok(None),
        };
        flow.map(Some)
    }

    /// Records `isinstance` or `issubclass`, including metaclass hooks and abstract base classes.
    fn check_class(
        &mut self,
        check: &Obj<'py>,
        name: &str,
        subject: &Obj<'py>,
        classes: &Obj<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let hook_name = if name == "isinstance" {
            intern!(py, "__instancecheck__")
        } else {
            intern!(py, "__subclasscheck__")
        };
        let is_union = classes.get_type().is(prelude::get(py, "types.UnionType"));
        let classes = if is_union { classes.getattr("__args__")? } else { classes.clone() };
        let is_tuple = classes.is_instance_of::<PyTuple>();
        for class in if is_tuple { items(&classes) } else { std::slice::from_ref(&classes) } {
            let hook = self
                .type_item(&class.get_type(), hook_name)
                .filter(|hook| !is_method_descriptor(hook));
            let is_abstract = |hook: &Obj<'py>| {
                prelude::get(py, "abc.ABCMeta").getattr(hook_name).is_ok_and(|own| own.is(hook))
            };
            if hook.as_ref().is_some_and(is_abstract) {
                // A class can be registered with an abstract one at any time.
                let asked = if name == "isinstance" {
                    subject.get_type().into_any()
                } else {
                    subject.clone()
                };
                if asked.is_instance_of::<PyType>() {
                    self.read_call(
                        &prelude::get(py, "issubclass"),
                        &Arguments::of(&[&asked, class]),
                    )?;
                }
            } else if hook.is_some() || class.is_instance_of::<PyTuple>() {
                return match is_tuple {
                    true => self.delegate("any_class", Arguments::of(&[check, subject, &classes])),
                    false => {
                        self.delegate("ask_metaclass", Arguments::of(&[class, hook_name, subject]))
                    }
                };
            }
        }
        self.guard_bases(subject);
        let claimed_class = self.type_item(&subject.get_type(), intern!(py, "__class__"));
        if name == "isinstance"
            && matches!(object::class_name(&subject.get_type()), "ProxyType" | "CallableProxyType")
        {
            return Err(self.opaque_call(check));
        } else if name == "isinstance"
            && claimed_class.is_some_and(|found| self.kind(&found) != Kind::Unique)
        {
            return self
                .delegate("is_instance_by_either_class", Arguments::of(&[subject, &classes]));
        }
        Ok(Flow::Value(check.call1((subject, classes))?))
    }

    /// Guards the bases of an object's class, and of the object itself if it is a class.
    pub(super) fn guard_bases(&mut self, subject: &Obj<'py>) {
        let order = intern!(self.py, "__mro__");
        self.guard_class_field(&subject.get_type(), order);
        subject.cast().iter().for_each(|class| self.guard_class_field(class, order));
    }

    fn convert(
        &mut self,
        name: &str,
        callee: &Obj<'py>,
        subject: &Obj<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let arguments = Arguments::of(&[subject]);
        if self.kind(subject) == Kind::Number
            && subject.is_instance_of::<PyFloat>() == (name == "float")
        {
            return Ok(Flow::Value(subject.clone()));
        }
        if self.is_number(subject) {
            return self.numeric(callee, &arguments, name != "float").map(Flow::Value);
        }
        if self.kind(subject).is_atom() {
            return self.pure(callee, &arguments);
        }
        let own = format!("__{}__", name.trim_start_matches("operator."));
        match [own.as_str(), "__index__"]
            .into_iter()
            .find(|method| self.type_item(&subject.get_type(), &text(py, method)).is_some())
        {
            Some(method) if method == own => self.unary(callee, method, arguments),
            Some(_) => self.delegate("through_index", arguments.after(callee.clone())),
            None => Err(self.opaque_call(callee)),
        }
    }

    /// Records `str`, `repr` or `format`.
    fn render(
        &mut self,
        name: &str,
        callee: &Obj<'py>,
        subject: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        // Like a template, a specification decides whether the call raises.
        arguments
            .positional
            .iter()
            .skip(1)
            .try_for_each(|specification| self.specialise(specification))?;
        if arguments
            .positional
            .get(1)
            .is_some_and(|specification| chars(specification).ends_with('c'))
        {
            self.specialise(subject)?;
        }
        let is_bare = arguments
            .positional
            .get(1)
            .is_none_or(|spec| spec.is_instance_of::<PyString>() && chars(spec).is_empty());
        if name != "repr" && self.kind(subject) == Kind::Text && is_bare {
            return Ok(Flow::Value(subject.clone()));
        }
        if object::is_native(&subject.get_type())
            && self.tracked_in(arguments.values(), Use::Show).is_some()
        {
            return self.textual(callee, arguments);
        }
        let mut arguments = arguments.clone();
        if name == "format" && arguments.positional.len() == 1 {
            arguments.positional.push(text(self.py, ""));
        }
        self.unary(callee, &format!("__{name}__"), arguments)
    }

    /// Importing has its effects only once, so it is done now, and guarded as a read of
    /// `sys.modules`.
    fn import(&mut self, import: &Obj<'py>, arguments: &Arguments<'py>) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let parts = arguments
            .positional
            .iter()
            .take(1)
            .chain(arguments.get(3, "fromlist"))
            .chain(arguments.get(4, "level"));
        if !self.specialise_for(parts, Use::Text)? {
            return Err(self.opaque_call(import));
        }
        let module = arguments
            .pass_to(import)
            .map_err(|error| Halt::unknown("an import fails").after(Err(error)))?;
        if self.kind(&module) != Kind::Unique {
            return Err(self.opaque_call(import).after(Ok(module)));
        }
        let modules = self
            .dict_of(&prelude::get(py, "sys"))
            .and_then(|scope| self.item(&scope, intern!(py, "modules")));
        if let (Some(modules), Ok(name)) = (modules, module.getattr(intern!(py, "__name__"))) {
            self.item(&modules, &name);
            // `import a.b` gives `a`.
            self.item(&modules, &arguments.positional[0]);
        }
        Ok(Flow::Value(module))
    }
}
