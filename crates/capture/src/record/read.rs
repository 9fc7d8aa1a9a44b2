//! Turns each read of state outside the segment into a guard. A read is made once and remembered.

use std::hash::{BuildHasher, Hash};

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use rustc_hash::FxBuildHasher;

use super::{Halt, Outcome, Recorder, Use};
use crate::guard::{self, Access, Check, GuardSource, Read};
use crate::kind::Kind;
use crate::message::describe;
use crate::object::{self, Arguments, Obj, id};
use crate::{claims, prelude};

use super::admit::Tracking;

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl<'py> Recorder<'py> {
    pub(super) fn require(&mut self, read: u32, check: Check) {
        self.reads.guards.reads[read as usize].checks.push(check);
    }

    /// A hash of the read's path from its root, by which `History` recognises the same read in
    /// another recording.
    pub(super) fn path_of(&self, access: &Access) -> u64 {
        let part = |source: &GuardSource| match *source {
            GuardSource::Read(read) => self.reads.paths[read as usize],
            GuardSource::Constant(index) => {
                let constant = self.reads.guards.constants[index as usize].bind(self.py);
                let by_value = object::is_native(&constant.get_type());
                by_value
                    .then(|| constant.hash().ok())
                    .flatten()
                    .map_or(id(constant) as u64, |hash| hash as u64)
            }
        };
        match access {
            Access::Root(index) => hash((0, index)),
            Access::Item(owner, key) | Access::TypeItem(owner, key) | Access::Field(owner, key) => {
                hash((1, part(owner), part(key)))
            }
            Access::Index(owner, index) => hash((2, part(owner), index)),
            Access::Dict(owner) | Access::Members(owner) => hash((3, part(owner))),
            Access::Call { callee, arguments, .. } => {
                arguments.iter().fold(part(callee), |so_far, next| hash((so_far, part(next))))
            }
        }
    }

    pub(super) fn read(&mut self, access: Access) -> Option<Obj<'py>> {
        self.read_as(access, Tracking::OnceVaried, |this, access| {
            this.reads.guards.fetch(this.py, access, &this.start.roots, &this.reads.values)
        })
    }

    /// Makes and guards a read, or returns its earlier value. `fetch` must return what the read
    /// would have found when the segment began.
    pub(super) fn read_as(
        &mut self,
        access: Access,
        tracking: Tracking,
        fetch: impl FnOnce(&Self, &Access) -> Option<Obj<'py>>,
    ) -> Option<Obj<'py>> {
        if let Some(read) = self.reads.by_access.get(&access) {
            return self.reads.values[*read as usize].clone();
        }
        if let Access::Item(GuardSource::Read(owner), _)
        | Access::Field(GuardSource::Read(owner), _) = access
        {
            self.reads.values[owner as usize]
                .iter()
                .for_each(|owner| claims::wait_for(self.py, id(owner)));
        }
        let read = self.reads.values.len() as u32;
        let value = fetch(self, &access);
        self.reads.paths.push(self.path_of(&access));
        self.reads.values.push(value.clone());
        self.reads.by_access.insert(access.clone(), read);
        self.reads.guards.reads.push(Read { access, checks: Default::default(), label: None });
        let Some(value) = value else {
            self.require(read, Check::Absent);
            return None;
        };
        let given = self.guard_value(read, value.clone(), tracking);
        if matches!(self.kind(&value), Kind::Number | Kind::Text | Kind::Value | Kind::Tuple) {
            self.note_provenance(read, &value, &given);
        }
        self.reads.values[read as usize] = Some(given.clone());
        Some(given)
    }

    /// Guards a read that is known to give `value`.
    pub(super) fn read_known(&mut self, access: Access, value: Obj<'py>) -> Option<Obj<'py>> {
        self.read_as(access, Tracking::OnceVaried, |_, _| Some(value))
    }

    /// Guards a read that gives the number `value` now, and another in each run.
    pub(super) fn read_varying(&mut self, access: Access, value: Obj<'py>) -> Obj<'py> {
        self.read_as(access, Tracking::Always, |_, _| Some(value)).expect("it is there")
    }

    /// The access that calls `callee` on an outside object, even one that is a tracked scalar.
    pub(super) fn access_by_identity(
        &mut self,
        callee: &Obj<'py>,
        value: &Obj<'py>,
    ) -> Option<Access> {
        let arguments = [GuardSource::Read(self.outside(value)?.0)][..].into();
        Some(Access::Call { callee: self.constant(callee), arguments, names: None })
    }

    /// Adds a read that only other reads use, and so needs no check. Returns its index.
    pub(super) fn read_unchecked(&mut self, access: Access, value: Obj<'py>) -> u32 {
        if let Some(read) = self.reads.by_access.get(&access) {
            return *read;
        }
        let read = self.reads.values.len() as u32;
        self.reads.paths.push(self.path_of(&access));
        self.reads.by_access.insert(access.clone(), read);
        self.reads.values.push(Some(value));
        self.reads.guards.reads.push(Read { access, checks: Default::default(), label: None });
        read
    }

    /// Guards that a read gives this immutable value as a whole.
    pub(super) fn read_fixed(&mut self, access: Access, value: Obj<'py>) {
        if !self.reads.by_access.contains_key(&access) {
            let check = Check::Equal(self.constant(&value));
            let read = self.read_unchecked(access, value);
            self.require(read, check);
        }
    }

    /// Guards what a class has under one of the descriptors of `type`, such as `__name__` or
    /// `__mro__`.
    pub(super) fn guard_class_field(&mut self, class: &Bound<'py, PyType>, name: &Obj<'py>) {
        let metaclass = self.py.get_type::<PyType>();
        if let Some(descriptor) =
            object::type_item(&metaclass, name).filter(|_| !object::is_native(class))
            && let Ok(value) = object::bind(&descriptor, Some(class), &metaclass)
        {
            let access = Access::Field(self.constant(class), self.constant(&descriptor));
            self.read_fixed(access, value);
        }
    }

    /// Guards that an outside object, which need not have a dictionary, has no attribute of its own
    /// under this name.
    pub(super) fn guard_absence(&mut self, owner: &Obj<'py>, name: &Obj<'py>) {
        let Some((read, _)) = self.outside(owner) else { return };
        let name = self.constant(name);
        let checks = &mut self.reads.guards.reads[read as usize].checks;
        if !checks.iter().any(|check| matches!(check, Check::Lacks(other) if *other == name)) {
            checks.push(Check::Lacks(name));
        }
    }

    pub fn dict_of(&mut self, owner: &Obj<'py>) -> Option<Obj<'py>> {
        let dict = object::instance_dict(owner)?;
        match self.source(owner) {
            Some(source) => {
                self.read_as(Access::Dict(source), Tracking::Constant, |_, _| Some(dict))
            }
            None => Some(dict),
        }
    }

    pub fn type_item(&mut self, class: &Bound<'py, PyType>, name: &Obj<'py>) -> Option<Obj<'py>> {
        if object::is_native(class) {
            return object::type_item(class, name);
        }
        let access = Access::TypeItem(self.constant(class), self.constant(name));
        self.read(access)
    }

    /// Reads through a native descriptor that has no effect.
    pub fn read_field(&mut self, owner: &Obj<'py>, descriptor: &Obj<'py>) -> PyResult<Obj<'py>> {
        let real = || object::bind(descriptor, Some(owner), &owner.get_type());
        let Some(source) = self.source(owner).filter(|_| !self.was_written(owner, descriptor))
        else {
            return real();
        };
        let access = Access::Field(source, self.constant(descriptor));
        self.read(access).map_or_else(real, Ok)
    }

    /// Reads an attribute that the object's native class defines by a descriptor.
    pub fn field(&mut self, owner: &Obj<'py>, name: &Obj<'py>) -> PyResult<Obj<'py>> {
        match object::type_item(&object::native_base(&owner.get_type()), name) {
            Some(descriptor) => self.read_field(owner, &descriptor),
            None => owner.getattr(name.str()?),
        }
    }

    /// Treats `value` as an outside object that every later call also uses. Its contents may
    /// change, so reads of them are guarded.
    pub fn adopt(&mut self, value: &Obj<'py>) -> Obj<'py> {
        let holder = PyTuple::new(self.py, [value]).expect("a tuple can hold any object");
        let access = Access::Index(self.constant(&holder), 0);
        self.read(access).expect("it is there")
    }

    /// Like [`Self::adopt`], but leaves alone an object that the recorder can already account for.
    pub fn adopt_if_unknown(&mut self, value: &Obj<'py>) -> Obj<'py> {
        let is_known = self.is_outside(value) || self.is_constant(value);
        if is_known { value.clone() } else { self.adopt(value) }
    }

    /// The access by which guards can repeat a call. Breaks the graph if they cannot obtain an
    /// argument.
    pub(super) fn call_access(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Access> {
        let refusal = || {
            Halt::unknown(format!(
                "`{}` is called on an object that is new in every call",
                describe(callee)
            ))
        };
        let mut sources = Vec::new();
        for value in std::iter::once(callee).chain(arguments.values()) {
            if !self.is_outside(value) || self.kind(value).is_atom() {
                self.specialise_for([value], Use::Hash)?;
            }
            let source = if prelude::defines(value) {
                Some(self.constant(value))
            } else {
                self.source(value)
            };
            sources.push(source.ok_or_else(refusal)?);
        }
        let names = PyTuple::new(self.py, arguments.keywords.iter().map(|(name, _)| name))?;
        let names = (!names.is_empty()).then(|| self.constant(&names));
        Ok(Access::Call { callee: sources[0], arguments: sources[1..].into(), names })
    }

    /// Makes a call that has no side effects, and adds a guard that repeats it and checks the
    /// result.
    pub fn read_call(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Obj<'py>> {
        let access = self.call_access(callee, arguments)?;
        let result = arguments
            .pass_to(callee)
            .map_err(|error| Halt::unknown("a call raises").after(Err(error)))?;
        let first = self
            .read_as(access, Tracking::OnceVaried, |_, _| Some(result.clone()))
            .expect("it is there");
        // The segment may have changed the result since the guarded first call.
        Ok(if self.is_constant(&result) && !guard::equal(&first, &result) { result } else { first })
    }
}
