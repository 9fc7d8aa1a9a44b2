//! Reads of outside containers. They are made item by item, until native code needs all of one.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

use super::{Recorder, Use};
use crate::claims;
use crate::guard::{self, Access, Check, GuardSource};
use crate::kind::Kind;
use crate::object::{self, Obj, id, items};

use super::admit::Tracking;

impl<'py> Recorder<'py> {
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
}
