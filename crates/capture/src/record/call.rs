//! Decides how to record a call. A Python function is inlined. A known native function runs with
//! its reads guarded, or is replaced by its stand-in from the prelude. The tensor library handles
//! its own callees. Anything else is a graph break.

use std::sync::Arc;

use pyo3::exceptions::PyBaseException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule, PyString, PyType};

use super::attribute::slot_owner;
use super::{Flow, Halt, Outcome, Recorder, Use, Visibility};
use crate::code::Code;
use crate::frame::{Frame, Hidden};
use crate::guard::Check;
use crate::kind::Kind;
use crate::machine::generator::{Generator, Resumption};
use crate::machine::{LiveFrame, Until};
use crate::message::describe;
use crate::object::{self, Arguments, Obj, chars, class_name, id, items, none};
use crate::{decode, prelude};

/// Packages that are never inlined. Their functions work on state that native code keeps, so
/// inlining one would only cause many graph breaks.
const NATIVE_PACKAGES: &str =
    "numpy threading importlib _frozen_importlib warnings traceback pathlib json pickle queue re";
const NATIVE_FUNCTIONS: [(&str, &str); 4] = [
    ("logging", "Logger._log"),
    ("collections", "namedtuple"),
    // `typing.Protocol` inspects the stack for the frames of these two.
    ("abc", "ABCMeta.__instancecheck__"),
    ("abc", "ABCMeta.__subclasscheck__"),
];

pub(super) fn is_method_descriptor(callee: &Obj<'_>) -> bool {
    items(prelude::known(callee.py()).method_descriptors.bind(callee.py()))
        .iter()
        .any(|class| class.is(callee.get_type()))
}

/// The descriptor that a bound builtin method came from.
pub(super) fn native_method<'py>(method: &Obj<'py>) -> Option<Obj<'py>> {
    let (definition, Some(owner)) = object::c_function(method)? else { return None };
    if owner.is_instance_of::<PyModule>() {
        return None;
    }
    let name = method.getattr(intern!(method.py(), "__name__")).ok()?;
    let classes = owner
        .get_type()
        .mro()
        .into_iter()
        .chain(owner.cast::<PyType>().map(|class| class.mro()).into_iter().flatten());
    let mut candidates = classes.filter_map(|class| object::type_item(class.cast().ok()?, &name));
    candidates.find(|found| {
        is_method_descriptor(found)
            && object::c_function(found).is_some_and(|found| found.0 == definition)
    })
}

impl<'py> Recorder<'py> {
    /// Calls what the prelude knows by this name.
    pub fn delegate(&mut self, name: &str, arguments: Arguments<'py>) -> Outcome<'py, Flow<'py>> {
        self.call(&prelude::get(self.py, name), arguments)
    }

    pub fn call(
        &mut self,
        callee: &Obj<'py>,
        mut arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let class = callee.get_type();
        self.resolve_untyped(callee, &mut arguments)?;
        if let Some(flow) = self.call_on_scalars(callee, &arguments)? {
            return Ok(flow);
        }
        if let Some(flow) = self.call_builtin(callee, &arguments)? {
            return Ok(flow);
        }
        if object::is_function(callee) {
            return self.call_function(callee, arguments);
        }
        if let Some((function, owner)) = self.unbind(callee)? {
            return self.call(&function, arguments.after(owner));
        }
        if let Some(flow) = self.library.clone().call(self, callee, &arguments)? {
            return Ok(flow);
        }
        if is_method_descriptor(callee) {
            return self.call_method(callee, arguments);
        }
        if let Some(stand_in) = prelude::stand_in(callee) {
            return self.call(&stand_in, arguments);
        }
        if let Some((_, owner)) = object::c_function(callee) {
            return match owner.and_then(|owner| owner.cast_into::<PyType>().ok()) {
                Some(base) if chars(&callee.getattr(intern!(py, "__name__"))?) == "__new__" => {
                    self.allocate(&base, callee, arguments)
                }
                _ => Err(self.opaque_call(callee)),
            };
        }
        let name = intern!(py, "__call__");
        let Some(method) = self.type_item(&class, name) else {
            return Ok(Flow::Value(arguments.pass_to(callee)?));
        };
        let (method, arguments) = self.special(method, name, arguments.after(callee.clone()));
        self.call(&method, arguments)
    }

    /// The graph break for a call that the recorder cannot see into.
    pub fn opaque_call(&self, callee: &Obj<'py>) -> Halt<'py> {
        let mut halt = Halt::unknown(format!(
            "Firesteel cannot see what `{}` does with these arguments",
            describe(callee)
        ));
        // Guards know a class by its identity, and a `class` statement makes a new one every time.
        if let Halt::Break(cause) = &mut halt
            && callee.is(prelude::get(self.py, "builtins.__build_class__"))
        {
            cause.until = Until::Bound;
        }
        halt
    }

    /// Splits a bound method of any kind into a function and its first argument.
    pub(super) fn unbind(&mut self, method: &Obj<'py>) -> PyResult<Option<(Obj<'py>, Obj<'py>)>> {
        let py = self.py;
        let class = method.get_type();
        let function = if class.is(&prelude::known(py).method) {
            self.field(method, intern!(py, "__func__"))?
        } else if class.is(&prelude::known(py).bound_slot) {
            let definer = self.field(method, intern!(py, "__objclass__"))?;
            let name = self.field(method, intern!(py, "__name__"))?;
            drop(self.specialise(&name));
            object::type_item(definer.cast()?, &name).unwrap_or_else(|| none(py))
        } else if let Some(descriptor) = native_method(method) {
            if let (Some(read), Some((definition, _))) = (
                self.objects.known.get(&id(method)).and_then(|known| known.read),
                object::c_function(method),
            ) {
                self.require(read, Check::Method(definition));
            }
            descriptor
        } else {
            return Ok(None);
        };
        Ok(Some((function, self.field(method, intern!(py, "__self__"))?)))
    }

    fn call_function(
        &mut self,
        function: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let code = decode::decode(&self.field(function, intern!(self.py, "__code__"))?, function)?;
        if let Some(flow) = self.library.clone().call_function(self, function, &code, &arguments)? {
            return Ok(flow);
        }
        if let Some(stand_in) = prelude::stand_in(function) {
            return self.call(&stand_in, arguments);
        }
        if code.module == "re" {
            return self.pure(function, &arguments);
        }
        if code.module == "random" {
            return self.draw(function, arguments);
        }
        if matches!(&*code.module, "weakref" | "_weakrefset") {
            self.before_weak_reference()?;
        }
        if function.is(prelude::get(self.py, "natively"))
            && let Some(callee) = arguments.positional.first()
        {
            let is_partial = callee.get_type().is(prelude::get(self.py, "functools.partial"));
            return Err(self.opaque_call(&if is_partial {
                callee.getattr("func")?
            } else {
                callee.clone()
            }));
        }
        let package = code.module.split('.').next();
        if NATIVE_PACKAGES.split(' ').any(|native| Some(native) == package)
            || NATIVE_FUNCTIONS.contains(&(&code.module, &code.qualified_name))
        {
            return Err(self.opaque_call(function));
        }
        if let Some(refusal) = &code.refusal {
            return Err(Halt::unknown(format!(
                "`{}` runs natively, because {refusal}",
                code.qualified_name
            )));
        }
        match self.bind_arguments(function, code.clone(), &arguments)? {
            Some(frame) => Ok(Flow::Enter(Box::new(frame))),
            None if code.in_prelude => {
                Err(Halt::unknown("a builtin is given arguments that are rare, or wrong"))
            }
            // The arguments do not fit, so call natively and let CPython word the `TypeError`.
            None => Ok(Flow::Value(arguments.pass_to(function)?)),
        }
    }

    /// Builds the callee's frame by binding arguments to parameters. `None` if they do not fit.
    fn bind_arguments(
        &mut self,
        function: &Obj<'py>,
        code: Arc<Code>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Option<LiveFrame<'py>>> {
        let py = self.py;
        let parameters = &code.parameters;
        let mut frame = Frame::new(code.clone());
        let named = parameters.positional + parameters.keyword_only;
        let (given, extra) =
            arguments.positional.split_at(arguments.positional.len().min(parameters.positional));
        frame.locals.iter_mut().zip(given).for_each(|(local, value)| *local = Some(value.clone()));
        match (parameters.star, extra) {
            (true, _) => frame.locals[named] = Some(object::tuple(py, extra)?),
            (false, []) => {}
            (false, _) => return Ok(None),
        }
        let rest = parameters.double_star.then(|| PyDict::new(py));
        for (name, value) in &arguments.keywords {
            let matches = |at: &usize| {
                name.is(&code.locals[*at]) || chars(name) == chars(code.locals[*at].bind(py))
            };
            match ((parameters.positional_only..named).find(matches), &rest) {
                (Some(at), _) if frame.locals[at].is_none() => {
                    frame.locals[at] = Some(value.clone())
                }
                (None, Some(rest)) if name.is_instance_of::<PyString>() => {
                    rest.set_item(name, value)?
                }
                _ => return Ok(None),
            }
        }
        if let Some(rest) = rest {
            frame.locals[named + usize::from(parameters.star)] = Some(rest.into_any());
        }
        for at in given.len()..named {
            if frame.locals[at].is_none() {
                frame.locals[at] = if at < parameters.positional {
                    let defaults = self.field(function, intern!(py, "__defaults__"))?;
                    items(&defaults).iter().rev().nth(parameters.positional - 1 - at).cloned()
                } else {
                    let defaults = self.field(function, intern!(py, "__kwdefaults__"))?;
                    self.item(&defaults, code.locals[at].bind(py))
                };
            }
        }
        if frame.locals[..named].iter().any(Option::is_none) {
            return Ok(None);
        }
        if code.free > 0 {
            let closure = self.field(function, intern!(py, "__closure__"))?;
            let free = &mut frame.locals[code.locals.len() - code.free..];
            free.iter_mut()
                .zip(items(&closure))
                .for_each(|(local, cell)| *local = Some(cell.clone()));
        }
        frame.set(Hidden::Function, Some(function.clone()));
        Ok(Some(frame))
    }

    /// Calls a method descriptor or a slot wrapper.
    fn call_method(
        &mut self,
        method: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let definer = method
            .getattr(intern!(py, "__objclass__"))?
            .cast_into::<PyType>()
            .map_err(PyErr::from)?;
        let name = method.getattr(intern!(py, "__name__"))?;
        let natively = |arguments: &Arguments<'py>| Ok(Flow::Value(arguments.pass_to(method)?));
        let Some(owner) = arguments.positional.first().cloned() else {
            return natively(&arguments);
        };
        let family = self.kind_of_instances(&definer);
        let is_exception = definer.is_subclass_of::<PyBaseException>()?;
        match (class_name(&definer), chars(&name), &arguments.positional[1..]) {
            (_, "__getattribute__", [name]) if name.is_instance_of::<PyString>() => {
                self.specialise(name)?;
                let found = self.find_natively(&definer, &owner, name)?;
                return self.attribute_flow(found, &owner, name);
            }
            (_, "__setattr__", [_, _]) | (_, "__delattr__", [_]) => {
                return self.set_natively(&definer, method, arguments);
            }
            (_, "__get__", [instance, class @ ..]) if owner.get_type().is_subclass(&definer)? => {
                let class = class
                    .first()
                    .filter(|class| !class.is_none())
                    .cloned()
                    .unwrap_or_else(|| instance.get_type().into_any());
                return match self.through_native(
                    &definer,
                    owner,
                    Some(instance).filter(|instance| !instance.is_none()),
                    &class,
                )? {
                    super::attribute::Attribute::Missing => natively(&arguments),
                    found => self.attribute_flow(found, instance, &name),
                };
            }
            ("getset_descriptor" | "member_descriptor", "__set__" | "__delete__", [_, ..]) => {
                return self.set_field(&arguments);
            }
            ("type", "__call__", _) => {
                return self.instantiate(owner.cast().map_err(PyErr::from)?, rest(arguments));
            }
            ("function" | "method" | "builtin_function_or_method", "__call__", _) => {
                return self.call(&owner, rest(arguments));
            }
            ("Compiled", "__call__", _) => {
                let function = self.field(&owner, intern!(py, "_function"))?;
                return self.call(&function, rest(arguments));
            }
            ("_lru_cache_wrapper", "__call__", _) if self.is_outside(&owner) => {
                return self.call_cached(arguments).map(Flow::Value);
            }
            ("ReferenceType", "__call__", []) if !self.is_outside(&owner) => {
                return Err(Halt::follow_up("a new weak reference is followed"));
            }
            ("ReferenceType", "__call__", []) => {
                self.before_weak_reference()?;
                return self.read_call(method, &arguments).map(Flow::Value);
            }
            ("lock" | "RLock", "__enter__" | "acquire", _) => {
                return Err(Halt::at_setup("a lock is taken"));
            }
            ("Random", ..) => return self.draw(method, arguments),
            ("ContextVar", "get", _) => return self.read_context(method, arguments),
            ("ContextVar", "set" | "reset", [_]) => {
                return Ok(Flow::Value(self.effect(Visibility::Program, method, arguments)?));
            }
            ("generator", ..) if owner.is_instance_of::<Generator>() => {
                return self.call_generator(chars(&name), arguments);
            }
            ("mappingproxy", ..) => {
                return self.delegate("forward_to_mapping", arguments.after(name));
            }
            ("type", "__instancecheck__" | "__subclasscheck__", [subject]) => {
                self.guard_bases(subject);
                return natively(&arguments);
            }
            ("object", "__init__" | "__init_subclass__", _) => return natively(&arguments),
            (_, "__init__" | "with_traceback", _) if is_exception && !self.is_outside(&owner) => {
                return natively(&arguments);
            }
            // A numpy function that takes plain values and returns a scalar has no side effects.
            ("_ArrayFunctionDispatcher", "__call__", parts)
                if self.specialise_for(parts, Use::Text)? && arguments.keywords.is_empty() =>
            {
                return match arguments.pass_to(method) {
                    Ok(result) if self.kind(&result) == Kind::Value => Ok(Flow::Value(result)),
                    result => Err(self.opaque_call(&owner).after(result)),
                };
            }
            ("ufunc", "__call__", _) | (_, "__class_getitem__", _) => {
                return self.pure(method, &arguments);
            }
            _ if family.is_container() || matches!(family, Kind::View | Kind::Iterator) => {
                return self.call_container_method(
                    method,
                    &definer,
                    family,
                    chars(&name),
                    arguments,
                );
            }
            ("str", "join", [_]) => return self.join(method, arguments),
            ("str", "format" | "format_map" | "__mod__", _) => {
                return self.fill_template(method, &arguments);
            }
            ("str", "__add__", [other]) if self.kind(other) != Kind::Other => {
                return self.textual(method, &arguments);
            }
            (_, "__format__" | "__repr__" | "__str__", _) if family.is_atom() => {
                return self.textual(method, &arguments);
            }
            // An atom's operator declines an operand of another kind without looking into it.
            (class, name, [other])
                if family.is_atom()
                    && super::operator::is_operator(name)
                    && slot_owner(method).is_some()
                    && !self.kind(other).is_atom()
                    && (family != Kind::Value && class != "str"
                        || name.len() == "__eq__".len()) =>
            {
                return natively(&arguments);
            }
            ("type", "__subclasses__", _) | (_, "__enter__" | "__exit__", _) => {}
            _ if (family.is_atom() || family == Kind::Slice)
                && self.specialise_for(arguments.values(), Use::Text)? =>
            {
                return self.pure(method, &arguments);
            }
            (_, "__str__" | "__repr__", _)
                if is_exception && prelude::stand_in(method).is_none() =>
            {
                let fields = prelude::get(py, "shown_fields").call1((&definer,))?;
                let parts: Vec<_> = items(&fields)
                    .iter()
                    .filter_map(|it| self.read_field(&owner, it).ok())
                    .collect();
                if self.specialise_for(&parts, Use::Show)? {
                    return natively(&arguments);
                }
            }
            _ => {}
        }
        self.stand_in(method, arguments)
    }

    pub(super) fn stand_in(
        &mut self,
        method: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        match prelude::stand_in(method) {
            Some(stand_in) => self.call(&stand_in, arguments),
            None if chars(&method.getattr("__name__")?) == "__call__" => {
                Err(self.opaque_call(&arguments.positional[0]))
            }
            None => Err(self.opaque_call(method)),
        }
    }

    /// Records `ContextVar.get`. The value is guarded unless a `set` in this segment is still in
    /// force.
    fn read_context(
        &mut self,
        get: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let variable = &arguments.positional[0];
        let writes = self
            .writes
            .effects
            .iter()
            .filter(|effect| matches!(&effect.rebuild.arguments.positional[..], [first, _] if first.is(variable)));
        // A `reset` undoes the `set` that gave its token, and all those after it.
        let mut tokens = Vec::new();
        for write in writes {
            if !write.result.is_none() {
                tokens.push(&write.result);
                continue;
            }
            let undone =
                tokens.iter().position(|token| token.is(&write.rebuild.arguments.positional[1]));
            tokens.truncate(undone.ok_or_else(|| self.opaque_call(get))?);
        }
        if tokens.is_empty() {
            let missing = prelude::get(py, "MISSING");
            let value = self.read_call(get, &Arguments::of(&[variable, &missing]))?;
            if !value.is(missing) {
                return Ok(Flow::Value(value));
            }
            if arguments.positional.len() == 1 && arguments.pass_to(get).is_ok() {
                return self.read_call(get, &arguments).map(Flow::Value);
            }
        }
        Ok(Flow::Value(arguments.pass_to(get)?))
    }

    fn call_generator(&mut self, name: &str, arguments: Arguments<'py>) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let generator = &arguments.positional[0];
        match (name, &arguments.positional[1..]) {
            ("__iter__", []) => Ok(Flow::Value(generator.clone())),
            ("__next__", []) => self.resume(generator, Resumption::Send(none(py)), None),
            ("send", [value]) => self.resume(generator, Resumption::Send(value.clone()), None),
            ("throw", parts) => {
                let exception = object::call(&prelude::get(py, "exception_to_throw"), parts, None)?;
                self.resume(generator, Resumption::Throw(exception), None)
            }
            ("close", []) => self.delegate("close_generator", arguments),
            _ => Err(Halt::unknown(format!("a generator's `{name}` is called"))),
        }
    }

    pub(super) fn resume(
        &mut self,
        generator: &Obj<'py>,
        input: Resumption<'py>,
        exhausted: Option<Obj<'py>>,
    ) -> Outcome<'py, Flow<'py>> {
        if self.is_outside(generator) {
            return Err(self.outside_iterator());
        }
        Ok(Generator::resume(generator.cast().map_err(PyErr::from)?, input, exhausted)?)
    }

    pub(super) fn outside_iterator(&self) -> Halt<'py> {
        let reason = "an iterator from outside the graph is advanced";
        if self.start.head.0 > 1 {
            Halt::follow_up(reason)
        } else {
            Halt::because(reason, "To keep one graph, pass a list or a tuple.")
        }
    }

    /// Does the work of `type.__call__`.
    fn instantiate(
        &mut self,
        class: &Bound<'py, PyType>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        if let Some(flow) = self.shifted_range(class, &arguments) {
            return flow;
        }
        // `Callable[[int], str]` only stores its arguments.
        if class.is(prelude::get(py, "CALLABLE_ALIAS")) {
            return self.pure(class, &arguments);
        }
        if object::is_native(class) {
            if class.is_subclass_of::<PyBaseException>()? || class.is(py.get_type::<PyAny>()) {
                self.guard_exception_arguments(class, &arguments.positional)?;
                return Ok(Flow::Value(arguments.pass_to(class)?));
            }
            if matches!(self.kind_of_instances(class), Kind::Value | Kind::Text)
                || class_name(class) == "GenericAlias"
            {
                return self.pure(class, &arguments);
            }
        }
        let allocator = self.type_item(class, intern!(py, "__new__")).expect("`object` has it");
        let base =
            object::c_function(&allocator).and_then(|found| found.1?.cast_into::<PyType>().ok());
        if base.is_some_and(|base| !self.can_allocate(&base)) {
            return Err(self.opaque_call(class));
        }
        self.delegate("construct", arguments.after(class.clone().into_any()))
    }

    pub(super) fn can_allocate(&mut self, base: &Bound<'py, PyType>) -> bool {
        self.kind_of_instances(base).is_container()
            || base.is_subclass_of::<PyBaseException>().unwrap_or(false)
            || matches!(class_name(base), "object" | "SimpleNamespace")
    }

    /// Does the work of `base.__new__`.
    fn allocate(
        &mut self,
        base: &Bound<'py, PyType>,
        new: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let Some(class) =
            arguments.positional.first().and_then(|class| class.cast::<PyType>().ok())
        else {
            return Err(self.opaque_call(new));
        };
        // Later runs skip objects that do not outlive the segment, so their `__del__` would not
        // run.
        if !self.can_allocate(base) || self.type_item(class, intern!(self.py, "__del__")).is_some()
        {
            return Err(self.opaque_call(class));
        }
        // Guard `__abstractmethods__`, since an abstract class cannot be instantiated.
        self.type_item(class, intern!(self.py, "__abstractmethods__"));
        let is_frozen = class_name(base) == "frozenset";
        if self.kind_of_instances(base) == Kind::Tuple || is_frozen {
            return self.consume(new, arguments, 1, is_frozen);
        }
        self.guard_exception_arguments(base, &arguments.positional[1..])?;
        Ok(Flow::Value(arguments.pass_to(new)?))
    }

    /// Guards the arguments that an exception's `__new__` inspects. All but two exception classes
    /// only store theirs.
    fn guard_exception_arguments(
        &mut self,
        base: &Bound<'py, PyType>,
        arguments: &[Obj<'py>],
    ) -> Outcome<'py, ()> {
        match (class_name(base), arguments) {
            ("OSError", [number, _, ..]) => self.specialise(number)?,
            ("BaseExceptionGroup", [_, members]) => self.open(members),
            _ => {}
        }
        Ok(())
    }
}

fn rest(mut arguments: Arguments<'_>) -> Arguments<'_> {
    arguments.positional.remove(0);
    arguments
}
