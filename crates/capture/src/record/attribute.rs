//! Records attribute reads and writes by reimplementing CPython's attribute and descriptor
//! protocols. Each lookup in a class or dictionary is guarded, and Python hooks such as properties
//! and `__getattr__` are inlined.

use pyo3::exceptions::{PyAttributeError, PyBaseException};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyModule, PyType};

use super::update::UpdateTarget;
use super::{Flow, Halt, Outcome, RebuildCall, Recorder, Visibility};
use crate::kind::Kind;
use crate::message::describe;
use crate::object::{self, Arguments, Obj, chars, items, none};
use crate::prelude;

/// The result of an attribute lookup before any Python code has run. `Call` is a hook, such as a
/// property's getter, that must run to give the value.
pub(super) enum Attribute<'py> {
    Value(Obj<'py>),
    Missing,
    Call(Obj<'py>, Arguments<'py>),
}

type Found<'py> = Outcome<'py, Attribute<'py>>;

/// The class that defines a native special method, or `None` for any other object.
pub(super) fn slot_owner<'py>(method: &Obj<'py>) -> Option<Bound<'py, PyType>> {
    let is_slot = method.get_type().is(&prelude::known(method.py()).slot_wrapper);
    if is_slot {
        method.getattr(intern!(method.py(), "__objclass__")).ok()?.cast_into().ok()
    } else {
        None
    }
}

fn is_data_descriptor(found: &Option<Obj<'_>>) -> bool {
    found.as_ref().is_some_and(|found| object::has_setter(found) && object::has_getter(found))
}

impl<'py> Recorder<'py> {
    /// How to call a special method that has been found in the class of the first argument.
    pub(super) fn special(
        &self,
        method: Obj<'py>,
        name: &Obj<'py>,
        mut arguments: Arguments<'py>,
    ) -> (Obj<'py>, Arguments<'py>) {
        if object::is_function(&method) || super::call::is_method_descriptor(&method) {
            return (method, arguments);
        }
        arguments.positional.insert(1, name.clone());
        (prelude::get(self.py, "call_special"), arguments)
    }

    pub(super) fn find_attribute(&mut self, owner: &Obj<'py>, name: &Obj<'py>) -> Found<'py> {
        let py = self.py;
        let class = owner.get_type();
        let hook_name = intern!(py, "__getattribute__");
        let hook = self.type_item(&class, hook_name).expect("`object` has it");
        let found = match slot_owner(&hook) {
            Some(definer) => self.find_natively(&definer, owner, name)?,
            None => {
                let (callee, arguments) =
                    self.special(hook, hook_name, Arguments::of(&[owner, name]));
                Attribute::Call(callee, arguments)
            }
        };
        if matches!(found, Attribute::Value(_)) {
            return Ok(found);
        }
        let fallback_name = intern!(py, "__getattr__");
        let (callee, arguments) = match (self.type_item(&class, fallback_name), found) {
            (None, found) => return Ok(found),
            (_, Attribute::Call(callee, arguments)) => (
                prelude::get(py, "get_or_fall_back"),
                arguments.after(callee).after(name.clone()).after(owner.clone()),
            ),
            (Some(fallback), _) => {
                self.special(fallback, fallback_name, Arguments::of(&[owner, name]))
            }
        };
        Ok(Attribute::Call(callee, arguments))
    }

    /// Does the work of `definer.__getattribute__`.
    pub(super) fn find_natively(
        &mut self,
        definer: &Bound<'py, PyType>,
        owner: &Obj<'py>,
        name: &Obj<'py>,
    ) -> Found<'py> {
        let py = self.py;
        if object::has_generic_getattr(definer) {
            return self.find_in_instance(owner, name);
        }
        if let Ok(class) = owner.cast::<PyType>() {
            return self.find_in_class(class, name);
        }
        if let Ok(module) = owner.cast::<PyModule>() {
            crate::machine::resolve_import(&module.dict(), name)?;
            let found = self.find_in_instance(owner, name)?;
            let is_missing = matches!(found, Attribute::Missing);
            let hook = is_missing
                .then(|| self.dict_of(owner))
                .flatten()
                .and_then(|dict| self.item(&dict, intern!(py, "__getattr__")));
            return Ok(hook.map_or(found, |hook| Attribute::Call(hook, Arguments::of(&[name]))));
        }
        match object::class_name(definer) {
            "super" => self.find_in_super(owner, name),
            "method" | "instancemethod" if object::type_item(definer, name).is_some() => {
                self.find_in_instance(owner, name)
            }
            "method" | "instancemethod" => {
                let function = self.field(owner, intern!(py, "__func__"))?;
                self.find_attribute(&function, name)
            }
            "_local" => {
                let attributes = self
                    .read_call(&prelude::get(py, "local_attributes"), &Arguments::of(&[owner]))?;
                match self.item(&attributes, name) {
                    Some(value) => Ok(Attribute::Value(value)),
                    None => self.find_in_instance(owner, name),
                }
            }
            _ if self.kind(owner).is_atom() => caught(py, owner.getattr(name.str()?)),
            _ => Err(Halt::unknown(format!(
                "{} finds its attributes in native code",
                describe(owner)
            ))),
        }
    }

    fn find_in_instance(&mut self, owner: &Obj<'py>, name: &Obj<'py>) -> Found<'py> {
        let class = owner.get_type();
        let inherited = self.type_item(&class, name);
        // Reading `__dict__` would create a dictionary for each tensor, and slow every call.
        let is_tensors_method = inherited.is_some()
            && self.kind(owner) == Kind::Tensor
            && !object::has_own(owner, name);
        if is_tensors_method && !is_data_descriptor(&inherited) {
            self.guard_absence(owner, name);
        } else if !is_data_descriptor(&inherited)
            && let Some(dict) = self.dict_of(owner)
            && let Some(value) = self.item(&dict, name)
        {
            return Ok(Attribute::Value(value));
        }
        inherited.map_or(Ok(Attribute::Missing), |found| {
            self.apply_descriptor(found, Some(owner), &class)
        })
    }

    fn find_in_class(&mut self, class: &Bound<'py, PyType>, name: &Obj<'py>) -> Found<'py> {
        let metaclass = class.get_type();
        let inherited = self.type_item(&metaclass, name);
        if !is_data_descriptor(&inherited)
            && let Some(found) = self.type_item(class, name)
        {
            return self.apply_descriptor(found, None, class);
        }
        inherited.map_or(Ok(Attribute::Missing), |found| {
            self.apply_descriptor(found, Some(class), &metaclass)
        })
    }

    fn find_in_super(&mut self, proxy: &Obj<'py>, name: &Obj<'py>) -> Found<'py> {
        let py = self.py;
        let after = self.field(proxy, intern!(py, "__thisclass__"))?;
        let instance = self.field(proxy, intern!(py, "__self__"))?;
        let class = self.field(proxy, intern!(py, "__self_class__"))?;
        if let Some(class) = class.cast::<PyType>().ok().filter(|_| chars(name) != "__class__") {
            self.guard_class_field(class, intern!(py, "__mro__"));
            for base in class.mro().iter().skip_while(|base| !base.is(&after)).skip(1) {
                let members = self.dict_of_class(&base)?;
                if let Some(found) = self.item(&members, name) {
                    return self.apply_descriptor(
                        found,
                        (!instance.is(class)).then_some(&instance),
                        class,
                    );
                }
            }
        }
        self.find_in_instance(proxy, name)
    }

    /// The dictionary behind a class's `__dict__`.
    fn dict_of_class(&mut self, class: &Obj<'py>) -> PyResult<Obj<'py>> {
        match class.cast::<PyType>().is_ok_and(object::is_native) {
            true => prelude::get(self.py, "proxied")
                .call1((class.getattr(intern!(self.py, "__dict__"))?,)),
            false => Ok(self.dict_of(class).expect("a class has a dictionary")),
        }
    }

    /// Applies the descriptor protocol to `found`, which was looked up in `class`.
    fn apply_descriptor(
        &mut self,
        found: Obj<'py>,
        instance: Option<&Obj<'py>>,
        class: &Obj<'py>,
    ) -> Found<'py> {
        let py = self.py;
        if object::is_function(&found) {
            return Ok(Attribute::Value(object::bind(&found, instance, class)?));
        }
        let Some(get) = self.type_item(&found.get_type(), intern!(py, "__get__")) else {
            return Ok(Attribute::Value(found));
        };
        match slot_owner(&get) {
            Some(definer) => self.through_native(&definer, found, instance, class),
            None => Ok(Attribute::Call(
                get,
                Arguments::of(&[&found, instance.unwrap_or(&none(py)), class]),
            )),
        }
    }

    /// Does the work of `definer.__get__`.
    pub(super) fn through_native(
        &mut self,
        definer: &Bound<'py, PyType>,
        found: Obj<'py>,
        instance: Option<&Obj<'py>>,
        class: &Obj<'py>,
    ) -> Found<'py> {
        let py = self.py;
        Ok(match (object::class_name(definer), instance) {
            ("staticmethod", _) | ("instancemethod", None) => {
                Attribute::Value(self.field(&found, intern!(py, "__func__"))?)
            }
            (name @ ("classmethod" | "instancemethod"), _) => {
                let function = self.field(&found, intern!(py, "__func__"))?;
                let first = instance.filter(|_| name == "instancemethod").unwrap_or(class);
                // Until Python 3.13, a class method can wrap another descriptor, such as a
                // property.
                if name == "classmethod"
                    && py.version_info() < (3, 13)
                    && object::has_getter(&function)
                {
                    return self.apply_descriptor(function, Some(class), class);
                }
                Attribute::Value(prelude::known(py).method.bind(py).call1((function, first))?)
            }
            ("property" | "getset_descriptor" | "member_descriptor" | "_tuplegetter", None)
            | ("method", _) => Attribute::Value(found),
            ("property", Some(instance)) => match self.field(&found, intern!(py, "fget"))? {
                getter if getter.is_none() => Attribute::Missing,
                getter => Attribute::Call(getter, Arguments::of(&[instance])),
            },
            ("getset_descriptor" | "member_descriptor" | "_tuplegetter", Some(instance)) => {
                self.native_field(instance, &found)?
            }
            (
                "function"
                | "method_descriptor"
                | "wrapper_descriptor"
                | "classmethod_descriptor"
                | "_lru_cache_wrapper"
                | "Compiled",
                _,
            ) => Attribute::Value(object::bind(&found, instance, class)?),
            _ => {
                return Err(Halt::unknown(format!(
                    "an attribute is {}, which is native code",
                    describe(&found)
                )));
            }
        })
    }

    fn native_field(&mut self, owner: &Obj<'py>, descriptor: &Obj<'py>) -> Found<'py> {
        let py = self.py;
        let name = descriptor.getattr(intern!(py, "__name__")).unwrap_or_else(|_| none(py));
        let real = || object::bind(descriptor, Some(owner), &owner.get_type());
        match (chars(&name), self.kind(owner)) {
            ("__dict__", _) if owner.is_instance_of::<PyType>() => {
                let members = self.dict_of_class(owner)?;
                Ok(Attribute::Value(self.hold(
                    &prelude::get(py, "types.MappingProxyType"),
                    Arguments::of(&[&members]),
                )?))
            }
            ("__dict__", _) => Ok(self.dict_of(owner).map_or(Attribute::Missing, Attribute::Value)),
            (_, Kind::Tuple) if object::has_hidden_fields(owner) => {
                caught(py, self.read_field(owner, descriptor))
            }
            ("old_value", _)
                if object::class_name(&owner.get_type()) == "Token" && !self.is_outside(owner) =>
            {
                Err(Halt::unknown("the earlier value of a context variable is read from a token"))
            }
            ("__class__", _) | (_, Kind::Tuple | Kind::Slice) => caught(py, real()),
            (_, Kind::Tensor) => {
                let library = self.library.clone();
                let get = descriptor.getattr(intern!(py, "__get__"))?;
                match library.redirect(self, &get, &Arguments::of(&[owner]))? {
                    Some((callee, arguments)) => Ok(Attribute::Call(callee, arguments)),
                    None => library.get(self, owner, descriptor).map(Attribute::Value),
                }
            }
            (_, Kind::Number | Kind::Text | Kind::Value) => {
                self.specialise(owner).and_then(|()| caught(py, real()))
            }
            ("__flags__", Kind::Unique) if owner.is_instance_of::<PyType>() => {
                self.guard_flags(owner)?;
                caught(py, real())
            }
            (
                "__name__" | "__qualname__" | "__module__" | "__mro__" | "__bases__" | "__base__",
                Kind::Unique,
            ) => {
                owner.cast().iter().for_each(|class| self.guard_class_field(class, &name));
                caught(py, real())
            }
            ("__context__", _)
                if owner.is_instance_of::<PyBaseException>() && !self.is_outside(owner) =>
            {
                self.read_callers_exception()?;
                caught(py, real())
            }
            _ => {
                if self.stood_for(owner).is_some() {
                    let get = descriptor.getattr(intern!(py, "__get__"))?;
                    let call =
                        self.library.clone().redirect(self, &get, &Arguments::of(&[owner]))?;
                    if let Some((callee, arguments)) = call {
                        return Ok(Attribute::Call(callee, arguments));
                    }
                }
                caught(py, self.read_field(owner, descriptor))
            }
        }
    }

    /// Guards whether a class is abstract, and whether `match` takes it for a sequence or a
    /// mapping.
    pub(super) fn guard_flags(&mut self, class: &Obj<'py>) -> Outcome<'py, ()> {
        if class.cast().is_ok_and(|class| !object::is_native(class)) {
            let flags =
                self.read_call(&prelude::get(self.py, "class_flags"), &Arguments::of(&[class]))?;
            self.specialise(&flags)?;
        }
        Ok(())
    }

    /// Reads the exception that the caller is handling, which is the context of those that the
    /// segment raises.
    pub(super) fn read_callers_exception(&mut self) -> Outcome<'py, ()> {
        self.read_call(&prelude::get(self.py, "sys.exception"), &Arguments::default()).map(drop)
    }

    pub(super) fn attribute_flow(
        &mut self,
        found: Attribute<'py>,
        owner: &Obj<'py>,
        name: &Obj<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        match found {
            Attribute::Value(value) => Ok(Flow::Value(value)),
            Attribute::Call(callee, arguments) => self.call(&callee, arguments),
            // With no Python code in the way, the native search gives the very message that eager
            // would.
            Attribute::Missing => {
                let search = object::type_item(
                    &object::native_base(&owner.get_type()),
                    intern!(self.py, "__getattribute__"),
                );
                Ok(Flow::Value(search.expect("`object` has it").call1((owner, name))?))
            }
        }
    }

    /// Sets an attribute, or with no value deletes it.
    pub(super) fn set_attribute(&mut self, arguments: Arguments<'py>) -> Outcome<'py, Flow<'py>> {
        let hook_name = if arguments.positional.len() == 3 {
            intern!(self.py, "__setattr__")
        } else {
            intern!(self.py, "__delattr__")
        };
        let hook = self
            .type_item(&arguments.positional[0].get_type(), hook_name)
            .expect("`object` has it");
        let (callee, arguments) = self.special(hook, hook_name, arguments);
        self.call(&callee, arguments)
    }

    /// Does the work of `native`, which is `definer.__setattr__` or `definer.__delattr__`.
    pub(super) fn set_natively(
        &mut self,
        definer: &Bound<'py, PyType>,
        native: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let owner = &arguments.positional[0];
        let name = &arguments.positional[1];
        let value = arguments.positional.get(2);
        if !object::has_generic_setattr(definer) || owner.is_instance_of::<PyType>() {
            return Err(Halt::unknown(format!("an attribute of {} is set", describe(owner))));
        }
        self.specialise(name)?;
        if let Some(descriptor) = self.type_item(&owner.get_type(), name).filter(object::has_setter)
        {
            let hook_name =
                if value.is_some() { intern!(py, "__set__") } else { intern!(py, "__delete__") };
            let Some(hook) = self.type_item(&descriptor.get_type(), hook_name) else {
                return Err(PyAttributeError::new_err(hook_name.to_string()).into());
            };
            let mut arguments = Arguments::of(&[&descriptor, owner]);
            arguments.positional.extend(value.cloned());
            let (callee, arguments) = self.special(hook, hook_name, arguments);
            return self.call(&callee, arguments);
        }
        let is_rebuilt = self
            .objects
            .known
            .get(&object::id(owner))
            .is_some_and(|it| it.rebuild.is_some() && !it.is_whole);
        if self.kind(owner) == Kind::Tensor && !self.is_outside(owner) && !is_rebuilt {
            return Err(Halt::unknown(format!(
                "the attribute `{}` is set on a computed tensor",
                chars(name)
            )));
        }
        match (self.dict_of(owner), value) {
            (Some(dict), Some(value)) => {
                self.delegate("dict.__setitem__", Arguments::of(&[&dict, name, value]))
            }
            (Some(dict), None) if self.item(&dict, name).is_some() => {
                self.delegate("dict.__delitem__", Arguments::of(&[&dict, name]))
            }
            _ => Ok(Flow::Value(arguments.pass_to(native)?)),
        }
    }

    /// Writes through a native descriptor, or with no value deletes.
    pub fn write_through(
        &mut self,
        owner: &Obj<'py>,
        descriptor: &Obj<'py>,
        value: Option<&Obj<'py>>,
    ) -> PyResult<()> {
        let hook = descriptor.get_type().getattr(if value.is_some() {
            "__set__"
        } else {
            "__delete__"
        })?;
        let mut arguments = Arguments::of(&[descriptor, owner]);
        arguments.positional.extend(value.cloned());
        if value.is_none() {
            drop(self.read_field(owner, descriptor));
        }
        let write = RebuildCall { callee: hook.clone(), arguments: arguments.clone() };
        if self.update_counter(UpdateTarget::Field { owner, descriptor }, write)? {
            return Ok(());
        }
        let is_tensor = self.kind(owner) == Kind::Tensor;
        if !self.before_write(owner, Some(descriptor))? && !is_tensor {
            return arguments.pass_to(&hook).map(drop);
        }
        self.effect(
            if is_tensor { Visibility::Internal } else { Visibility::Program },
            &hook,
            arguments,
        )?;
        let field = (object::id(owner), object::id(descriptor));
        match value {
            Some(_) => {
                self.writes.effects.last_mut().expect("it was just pushed").field = Some(field)
            }
            // Replaying a deletion fails unless the earlier write is replayed too.
            None => self.keep_writes(field),
        }
        Ok(())
    }

    pub(crate) fn write_field(
        &mut self,
        owner: &Obj<'py>,
        name: &Obj<'py>,
        value: Option<Obj<'py>>,
    ) -> PyResult<()> {
        let descriptor = object::type_item(&owner.get_type(), name)
            .ok_or_else(|| PyAttributeError::new_err(chars(name).to_owned()))?;
        self.write_through(owner, &descriptor, value.as_ref())
    }

    /// Does the work of `__set__` or `__delete__` of a getset or member descriptor.
    pub(super) fn set_field(&mut self, arguments: &Arguments<'py>) -> Outcome<'py, Flow<'py>> {
        let descriptor = &arguments.positional[0];
        let owner = &arguments.positional[1];
        let value = arguments.positional.get(2);
        let name = descriptor.getattr(intern!(self.py, "__name__"))?;
        let definer = descriptor.getattr(intern!(self.py, "__objclass__"))?;
        // Other native setters may look into the value, or change more than their own field.
        let is_storage = object::class_name(&descriptor.get_type()) == "member_descriptor"
            || items(&prelude::get(self.py, "PLAIN_FIELDS")).iter().any(|class| class.is(&definer));
        match (self.kind(owner), value) {
            (Kind::Tensor, Some(value)) => {
                let library = self.library.clone();
                let set = descriptor.getattr(intern!(self.py, "__set__"))?;
                match library.redirect(self, &set, &Arguments::of(&[owner, value]))? {
                    Some((callee, arguments)) => return self.call(&callee, arguments),
                    None => library.set(self, owner, descriptor, value)?,
                }
            }
            (kind, _)
                if !kind.is_atom()
                    && if chars(&name) == "__dict__" {
                        !self.is_outside(owner)
                    } else {
                        is_storage
                    } =>
            {
                self.write_through(owner, descriptor, value)?;
            }
            _ => {
                return Err(Halt::unknown(format!(
                    "`{}` of {} is set",
                    chars(&name),
                    describe(owner)
                )));
            }
        }
        Ok(Flow::Value(none(self.py)))
    }
}

fn caught<'py>(py: Python<'py>, result: PyResult<Obj<'py>>) -> Found<'py> {
    match result {
        Err(error) if error.is_instance_of::<PyAttributeError>(py) => Ok(Attribute::Missing),
        result => Ok(Attribute::Value(result?)),
    }
}
