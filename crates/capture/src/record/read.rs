//! Turns each read of state outside the segment into a guard.
//!
//! A read is made once and remembered. Its value is guarded by identity, equality or type,
//! according to its [`Kind`]. Containers are read lazily, item by item, until native code needs all
//! of one. A number or string that has varied between recordings becomes a tracked scalar instead
//! of a constant.

use std::hash::{BuildHasher, Hash};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple, PyType};
use rustc_hash::FxBuildHasher;

use super::identity::is_nan;
use super::{Halt, ObjectInfo, Outcome, Recorder, Use, Widening, scalar};
use crate::guard::{self, Access, Check, GuardSource, Read};
use crate::kind::Kind;
use crate::machine::LiveFrame;
use crate::message::describe;
use crate::object::{self, Arguments, Obj, id, items, text};
use crate::{claims, prelude};

/// Tuples are walked recursively, so the depth is limited to protect the stack.
const NESTING_LIMIT: usize = 200;

/// When a number or string that is read becomes a tracked scalar: never, once it has varied, or,
/// for a number argument under [`Widening::Inputs`], at once. Some reads are known to vary.
#[derive(Clone, Copy, PartialEq)]
enum Tracking {
    Constant,
    OnceVaried,
    Argument,
    Always,
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl<'py> Recorder<'py> {
    pub fn kind(&mut self, value: &Obj<'py>) -> Kind {
        match self.kind_of_instances(&value.get_type()) {
            Kind::Other
                if object::c_function(value).is_some()
                    && super::call::native_method(value).is_none() =>
            {
                Kind::Unique
            }
            Kind::Other if self.is_method_of_tensor_field(value) => Kind::Unique,
            kind => kind,
        }
    }

    /// Whether this is a method of a tensor's native field, such as `Tensor.shape.__get__`. It holds
    /// no state, and the library hands it to Python code that looks it up in tables.
    fn is_method_of_tensor_field(&mut self, value: &Obj<'py>) -> bool {
        let py = self.py;
        let definer = || {
            let field = value.getattr(intern!(py, "__self__")).ok()?;
            let is_field = object::class_name(&field.get_type()) == "getset_descriptor";
            is_field.then(|| field.getattr(intern!(py, "__objclass__")).ok())??.cast_into().ok()
        };
        value.get_type().is(&prelude::known(py).bound_slot)
            && definer().is_some_and(|class| self.kind_of_instances(&class) == Kind::Tensor)
    }

    pub(super) fn kind_of_instances(&mut self, class: &Bound<'py, PyType>) -> Kind {
        self.objects
            .kinds
            .entry(id(class))
            .or_insert_with(|| (Kind::of(class, self.library.kind(class)), class.clone()))
            .0
    }

    /// Whether a guarded read gave this object, so that later calls can find its counterpart.
    pub fn is_outside(&self, value: &Obj<'py>) -> bool {
        self.outside(value).is_some()
    }

    /// The outside objects that the segment has read.
    pub fn outside_objects(&self) -> impl Iterator<Item = &Obj<'py>> {
        self.objects.known.values().filter(|known| known.read.is_some()).map(|known| &known.object)
    }

    fn outside(&self, value: &Obj<'py>) -> Option<(u32, &ObjectInfo<'py>)> {
        self.objects.known.get(&id(value)).and_then(|known| Some((known.read?, known)))
    }

    pub(super) fn constant(&mut self, value: &Obj<'py>) -> GuardSource {
        GuardSource::Constant(*self.reads.constants.entry(id(value)).or_insert_with(|| {
            self.reads.guards.constants.push(value.clone().unbind());
            self.reads.guards.constants.len() as u32 - 1
        }))
    }

    /// Whether `value` is an atom or a tuple of constants, with no tracked scalar in it.
    pub fn is_constant(&mut self, value: &Obj<'py>) -> bool {
        match self.kind(value) {
            Kind::Tuple if !object::is_native(&value.get_type()) => false,
            Kind::Tuple => self
                .nested(|this| items(value).iter().all(|item| this.is_constant(item)))
                .unwrap_or(false),
            Kind::Number | Kind::Text | Kind::Value => !self.objects.known.contains_key(&id(value)),
            kind => kind.is_atom(),
        }
    }

    fn nested<T>(&mut self, walk: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.objects.nesting += 1;
        let found = (self.objects.nesting <= NESTING_LIMIT).then(|| walk(self));
        self.objects.nesting -= 1;
        self.objects.is_too_nested |= found.is_none();
        found
    }

    /// How guards can obtain `value`. `None` if the segment made or computed it.
    pub(super) fn source(&mut self, value: &Obj<'py>) -> Option<GuardSource> {
        match self.outside(value) {
            Some((read, _)) => Some(GuardSource::Read(read)),
            None => self.is_constant(value).then(|| self.constant(value)),
        }
    }

    pub(super) fn require(&mut self, read: u32, check: Check) {
        self.reads.guards.reads[read as usize].checks.push(check);
    }

    /// Labels the first read that `reading` adds with the user's name for it, for messages.
    fn labelled<T>(&mut self, name: Option<&Obj<'py>>, reading: impl FnOnce(&mut Self) -> T) -> T {
        let first = self.reads.values.len();
        let value = reading(self);
        if let Some(read) = self.reads.guards.reads.get_mut(first) {
            read.label = name.map(|name| name.clone().unbind());
        }
        value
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

    fn read(&mut self, access: Access) -> Option<Obj<'py>> {
        self.read_as(access, Tracking::OnceVaried, |this, access| {
            this.reads.guards.fetch(this.py, access, &this.start.roots, &this.reads.values)
        })
    }

    /// Makes and guards a read, or returns its earlier value. `fetch` must return what the read
    /// would have found when the segment began.
    fn read_as(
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

    /// Adds the checks for a read's value. Returns the object that the interpreter should use: the
    /// value itself, or a copy that is or holds a tracked scalar.
    fn guard_value(&mut self, read: u32, value: Obj<'py>, tracking: Tracking) -> Obj<'py> {
        let kind = self.kind(&value);
        let is_scalar = kind == Kind::Value && scalar::is_scalar_class(&value.get_type());
        let tracked = if matches!(kind, Kind::Number | Kind::Text) || is_scalar {
            self.track_if_varying(read, &value, tracking)
        } else {
            None
        };
        self.computed.has_scalars |= is_scalar && tracked.is_some();
        let frozen = value.is_exact_instance_of::<PyFrozenSet>()
            && guard::members(&value).is_ok_and(|members| self.is_constant(&members));
        let check = match (kind, self.outside(&value).map(|(first, _)| first)) {
            (Kind::Unique, _) => Check::Is(self.constant(&value)),
            // Containers find a NaN by its identity alone.
            (Kind::Number, _) if is_nan(&value) => Check::Is(self.constant(&value)),
            (Kind::Number | Kind::Text | Kind::Value, _) if tracked.is_none() => {
                Check::Equal(self.constant(&value))
            }
            _ if frozen => Check::Equal(self.constant(&value)),
            (_, Some(first)) if tracked.is_none() => Check::Is(GuardSource::Read(first)),
            _ => Check::Type(self.constant(&value.get_type())),
        };
        let is_new = matches!(check, Check::Type(_));
        self.require(read, check);
        if tracked.as_ref().is_some_and(|tracked| tracked.is_instance_of::<PyInt>()) {
            self.require(read, Check::FitsInWord);
        }
        let value = tracked.unwrap_or(value);
        match kind {
            _ if !is_new => {}
            Kind::Tuple => {
                return self
                    .nested(|this| this.admit_tuple(read, value.clone(), tracking))
                    .unwrap_or(value);
            }
            Kind::Slice => {
                self.info_mut(&value).read = Some(read);
                for name in ["start", "stop", "step"] {
                    let descriptor = object::type_item(&value.get_type(), &text(self.py, name))
                        .expect("slices have it");
                    let access = Access::Field(GuardSource::Read(read), self.constant(&descriptor));
                    self.read_as(access, Tracking::Constant, |_, _| value.getattr(name).ok());
                }
            }
            _ => self.info_mut(&value).read = Some(read),
        }
        value
    }

    fn track_if_varying(
        &mut self,
        read: u32,
        value: &Obj<'py>,
        tracking: Tracking,
    ) -> Option<Obj<'py>> {
        if tracking == Tracking::Always {
            return object::tracked(value);
        } else if tracking == Tracking::Constant || self.widening == Widening::Never {
            return None;
        }
        let bits = value.cast::<PyFloat>().map(|float| float.value().to_bits() as i64);
        let bits = bits.ok().or_else(|| Some(value.hash().ok()? as i64))?;
        let varied = self.history.observe(self.reads.paths[read as usize], &[bits]) != 0;
        let at_once = tracking == Tracking::Argument
            && self.widening == Widening::Inputs
            && self.kind(value) == Kind::Number;
        ((varied || at_once) && !is_nan(value))
            .then(|| object::tracked(value).or_else(|| scalar::copy(value)))?
    }

    /// Guards all of a tuple's items at once, since the same tuple may also be a constant in some
    /// code. If any item becomes a tracked scalar, returns a copy of the tuple that holds it.
    fn admit_tuple(&mut self, read: u32, tuple: Obj<'py>, tracking: Tracking) -> Obj<'py> {
        let originals = items(&tuple);
        let copyable = object::instance_dict(&tuple).is_none() && tracking != Tracking::Constant;
        let tracking = if copyable { Tracking::OnceVaried } else { Tracking::Constant };
        self.require(read, Check::Length(originals.len()));
        let mut found = Vec::new();
        for (index, item) in (0..).zip(originals) {
            found.extend(self.read_as(
                Access::Index(GuardSource::Read(read), index),
                tracking,
                |_, _| Some(item.clone()),
            ));
        }
        if found.iter().zip(originals).any(|(new, old)| !new.is(old))
            && let Ok(copy) = object::tuple_like(&tuple, &found)
        {
            let known = self.info_mut(&copy);
            known.read = Some(read);
            known.opened = true;
            known.original = Some(tuple);
            return copy;
        }
        if !self.is_constant(&tuple) {
            let known = self.info_mut(&tuple);
            known.read = Some(read);
            known.opened = true;
        }
        tuple
    }

    pub(super) fn is_copy_of_tuple(&self, value: &Obj<'py>) -> bool {
        value.is_instance_of::<PyTuple>()
            && self.outside(value).is_some_and(|(_, known)| known.original.is_some())
    }

    pub(crate) fn read_stack(&mut self, frame: &mut LiveFrame<'py>) {
        let Some(inherited) =
            frame.inherited.as_mut().filter(|inherited| inherited.stack_untouched)
        else {
            return;
        };
        inherited.stack_untouched = false;
        // The roots of a call's first segment are its arguments alone.
        let (first, labels) = match self.start.head.0 {
            1 => (0, argument_names(&frame.stack)),
            _ => (inherited.first_root + frame.locals.len(), Vec::new()),
        };
        // The last root is the tuple of keyword names. It decides how the arguments are bound, so
        // it must be constant.
        let keywords = (self.start.head.0 == 1).then(|| frame.stack.len() - 1);
        for (index, value) in frame.stack.iter_mut().enumerate() {
            let access = Access::Root((first + index) as u32);
            let tracking =
                if Some(index) == keywords { Tracking::Constant } else { Tracking::Argument };
            let read = |this: &mut Self| this.read_as(access, tracking, |_, _| Some(value.clone()));
            *value = self.labelled(labels.get(index), read).expect("it is there");
        }
    }

    pub(crate) fn read_local(&mut self, frame: &mut LiveFrame<'py>, index: usize) {
        let Some(inherited) =
            frame.inherited.as_ref().filter(|inherited| inherited.untouched[index])
        else {
            return;
        };
        let access = Access::Root((inherited.first_root + index) as u32);
        let name = frame.code.locals.get(index).map(|name| name.bind(self.py));
        let value = self.labelled(name, |this| this.read(access));
        frame.store(index, value);
    }

    pub(crate) fn read_cell(&mut self, cell: &Obj<'py>, name: &Obj<'py>) -> Option<Obj<'py>> {
        if !self.is_outside(cell) {
            return object::cell_value(cell);
        }
        self.labelled(Some(name), |this| this.field(cell, intern!(this.py, "cell_contents")).ok())
    }

    pub(crate) fn read_global(&mut self, globals: &Obj<'py>, name: &Obj<'py>) -> Option<Obj<'py>> {
        self.labelled(Some(name), |this| this.item(globals, name))
    }

    pub(crate) fn read_builtin(
        &mut self,
        builtins: &Obj<'py>,
        name: &Obj<'py>,
    ) -> Option<Obj<'py>> {
        if !self.is_outside(builtins) {
            self.dict_of(&prelude::get(self.py, "builtins"));
        }
        self.read_global(builtins, name)
    }

    pub(super) fn was_written(&self, owner: &Obj<'py>, key: &Obj<'py>) -> bool {
        let written = self.objects.known.get(&id(owner)).and_then(|known| known.written.as_ref());
        written.is_some_and(|written| written.contains(key).unwrap_or(false))
    }

    /// Whether the segment may have changed this item of an outside object, or with no key any part
    /// of it.
    pub fn has_written(&self, owner: &Obj<'py>, key: Option<&Obj<'py>>) -> bool {
        let Some(known) = self.objects.known.get(&id(owner)).filter(|known| known.is_changed)
        else {
            return false;
        };
        known.opened || key.is_none_or(|key| self.was_written(owner, key))
    }

    /// Whether the segment has read or written a field of an outside object.
    pub fn has_touched(&mut self, owner: &Obj<'py>, descriptor: &Obj<'py>) -> bool {
        let read = self.outside(owner).map(|(read, _)| read);
        let access =
            read.map(|read| Access::Field(GuardSource::Read(read), self.constant(descriptor)));
        self.was_written(owner, descriptor)
            || access.is_some_and(|access| self.reads.by_access.contains_key(&access))
    }

    /// Identifies a dictionary's item under a string, if guards ensure that there is one. A write to
    /// it then leaves the keys' order alone, and so only the last such write needs replaying.
    pub(super) fn existing_item(
        &mut self,
        dict: &Obj<'py>,
        key: &Obj<'py>,
    ) -> Option<(usize, usize)> {
        object::dict_item(dict, key).filter(|_| key.is_exact_instance_of::<PyString>())?;
        let (read, known) = self.outside(dict)?;
        let is_guarded = known.opened || self.was_written(dict, key) || {
            let access = Access::Item(GuardSource::Read(read), self.constant(key));
            self.reads.by_access.contains_key(&access)
        };
        is_guarded.then_some((id(dict), key.hash().ok()? as usize))
    }

    /// For an outside container that has not been opened: its read, and its contents as guards will
    /// see them, before the segment's writes.
    pub(super) fn unopened(&self, container: &Obj<'py>) -> Option<(u32, Obj<'py>)> {
        let (read, known) = self.outside(container).filter(|(_, known)| !known.opened)?;
        Some((read, known.original.clone().unwrap_or_else(|| container.clone())))
    }

    /// Reads an item from a dictionary's own storage. The key must have been specialised.
    pub fn item(&mut self, dict: &Obj<'py>, key: &Obj<'py>) -> Option<Obj<'py>> {
        self.note_checkpointed_read(dict, key);
        if let Some((read, original)) = self.unopened(dict).filter(|_| !self.was_written(dict, key))
        {
            match self.source(key) {
                Some(source) => {
                    let access = Access::Item(GuardSource::Read(read), source);
                    return self.read_as(access, Tracking::OnceVaried, |_, _| {
                        object::dict_item(&original, key)
                    });
                }
                None => self.open(dict),
            }
        }
        object::dict_item(dict, key)
    }

    /// Reads an item of an outside list that has at most been appended to. `None` for any other.
    pub(super) fn index(&mut self, list: &Obj<'py>, index: isize) -> Option<Obj<'py>> {
        let (read, original) = self.unopened(list)?;
        if self.info_mut(list).stored_at.is_some() {
            return None;
        }
        let growth = guard::length(list)?.checked_sub(guard::length(&original)?)? as isize;
        if (-growth..0).contains(&index) {
            return guard::item_at(list, index);
        }
        let index = if index < 0 { index + growth } else { index };
        let item = guard::item_at(&original, index)?;
        self.read_as(Access::Index(GuardSource::Read(read), index), Tracking::OnceVaried, |_, _| {
            Some(item)
        })
    }

    /// The length that an outside container had when the segment began.
    pub(super) fn original_length(
        &mut self,
        read: u32,
        length: &Obj<'py>,
        original: &Obj<'py>,
    ) -> Option<Obj<'py>> {
        let access = Access::Call {
            callee: self.constant(length),
            arguments: [GuardSource::Read(read)][..].into(),
            names: None,
        };
        self.read_as(access, Tracking::OnceVaried, |this, _| {
            Some(object::int(this.py, guard::length(original)? as i64))
        })
    }

    /// Reads all the items of a container, so that native code may look at them.
    pub fn open(&mut self, container: &Obj<'py>) {
        let Some((read, original)) = self.unopened(container) else { return };
        let source = GuardSource::Read(read);
        let kind = self.kind(container);
        if !kind.is_container() {
            return;
        }
        claims::wait_for(self.py, id(container));
        let members =
            guard::members(&original).unwrap_or_else(|_| PyTuple::empty(self.py).into_any());
        if kind == Kind::List || items(&members).is_empty() {
            self.require(read, Check::Length(items(&members).len()));
        } else if self.is_constant(&members) && kind != Kind::Deque {
            let check = Check::Members(self.constant(&members));
            self.require(read, check);
        } else {
            self.read_as(Access::Members(source), Tracking::Constant, |_, _| Some(members.clone()));
        }
        let stored_at = self.fix_stored_index(container, items(&members).len());
        for (index, member) in items(&members).iter().enumerate() {
            let (access, value) = match kind {
                Kind::List if stored_at != Some(index) => {
                    (Access::Index(source, index as isize), Some(member.clone()))
                }
                Kind::Dict if !self.was_written(container, member) => {
                    let key = self.source(member).unwrap_or_else(|| self.constant(member));
                    (Access::Item(source, key), object::dict_item(&original, member))
                }
                _ => continue,
            };
            // Native code must see the tracked scalar, so store it in place of the original. If the
            // container is read-only, specialise the scalar instead.
            let found = self.read_as(access, Tracking::OnceVaried, |_, _| value.clone());
            match (
                found.filter(|found| !value.is_some_and(|value| value.is(found))),
                container.cast::<PyList>(),
            ) {
                (Some(tracked), _) if self.info_mut(container).read_only => {
                    self.specialise_all(&tracked)
                }
                (Some(tracked), Ok(list)) => drop(list.set_item(index, tracked)),
                (Some(tracked), _) => {
                    drop(container.cast::<PyDict>().map(|dict| dict.set_item(member, tracked)))
                }
                (None, _) => {}
            }
        }
        self.info_mut(container).opened = true;
        match kind {
            Kind::Deque => {
                if let Ok(limit) = self.field(container, intern!(self.py, "maxlen")) {
                    drop(self.specialise(&limit));
                }
            }
            // From now on lookups are native and unguarded. A miss relies on its key differing from
            // all of these, so guard what their hashes and equality depend on.
            Kind::Dict | Kind::Set => {
                items(&members).iter().for_each(|key| drop(self.tracked_in([key], Use::Hash)))
            }
            _ => {}
        }
    }

    /// Specialises a tracked scalar that a read gave, or all the tracked scalars in a tuple.
    fn specialise_all(&mut self, value: &Obj<'py>) {
        drop(self.specialise(value));
        if self.is_copy_of_tuple(value) {
            items(value).iter().for_each(|item| self.specialise_all(item));
        }
    }

    /// Reads one item of a dictionary, so that native code may look at it.
    pub(super) fn expose(&mut self, dict: &Obj<'py>, key: &Obj<'py>) {
        if let (Some(value), Some(stored)) = (self.item(dict, key), object::dict_item(dict, key))
            && !value.is(stored)
            && let Ok(dict) = dict.cast::<PyDict>()
        {
            drop(dict.set_item(key, value));
        }
    }

    /// Call before mutating an object. Pass the key or descriptor if only that part changes.
    /// Returns whether the object is outside, in which case the write must be replayed.
    pub fn before_write(&mut self, object: &Obj<'py>, key: Option<&Obj<'py>>) -> PyResult<bool> {
        self.before_write_in_dry_run(object)?;
        self.before_write_beside_checkpoints(object, key);
        self.before_write_to_whole(object);
        if !self.is_outside(object) {
            return Ok(false);
        }
        let py = self.py;
        let kind = self.kind(object);
        self.writes.classes.insert(id(&object.get_type()));
        let known = self.info_mut(object);
        known.distinct = true;
        known.is_changed = true;
        if kind.is_container() && !known.opened && known.original.is_none() {
            known.original = Some(guard::snapshot(object, kind)?);
        }
        if let Some(key) = key {
            known.written.get_or_insert(PySet::empty(py)?).add(key)?;
        }
        Ok(true)
    }

    /// Notes that the segment relies on this object's identity, so guards must rule out aliasing.
    pub(super) fn distinguish(&mut self, object: &Obj<'py>) {
        if let Some(known) = self.objects.known.get_mut(&id(object)) {
            known.distinct = true;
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

/// Labels for the callee and its arguments: parameter names where they are easy to find, and
/// otherwise `args[i]`.
fn argument_names<'py>(stack: &[Obj<'py>]) -> Vec<Obj<'py>> {
    let py = stack[0].py();
    let keywords = items(&stack[stack.len() - 1]);
    let is_method = stack[0].get_type().is(&prelude::known(py).method);
    let code = if is_method || object::is_function(&stack[0]) {
        stack[0].getattr("__code__").ok()
    } else {
        None
    };
    let parameter = |position: usize| {
        let code = code.as_ref()?;
        let position = position + usize::from(is_method);
        let declared = position < code.getattr("co_argcount").ok()?.extract().ok()?;
        if declared { code.getattr("co_varnames").ok()?.get_item(position).ok() } else { None }
    };
    let positional = (0..stack.len() - 2 - keywords.len())
        .map(|at| parameter(at).unwrap_or_else(|| text(py, &format!("args[{at}]"))));
    let callee = text(py, if code.is_some() { "function" } else { "self" });
    [callee]
        .into_iter()
        .chain(positional)
        .chain(keywords.iter().cloned())
        .chain([text(py, "keywords")])
        .collect()
}
