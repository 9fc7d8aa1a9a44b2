//! Notes which parts of outside objects the segment has changed. A read of such a part needs no
//! guard, and the change must be replayed.

use pyo3::prelude::*;
use pyo3::types::PySet;

use super::Recorder;
use crate::guard::{self, Access, GuardSource};
use crate::object::{Obj, id};

impl<'py> Recorder<'py> {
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
}
