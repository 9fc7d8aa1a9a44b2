//! Records uses of an index or a key that varies between calls, without specialising it.
//!
//! In `cache[self.index]`, the guards repeat the lookup with each call's index and check what they
//! find. One recording then serves all the layers of a model, whatever their index.

use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyRange};

use super::{Flow, Outcome, Recorder, Visibility};
use crate::guard::{self, Access, GuardSource};
use crate::kind::Kind;
use crate::object::{self, Arguments, Obj, id};
use crate::prelude;

/// A loop over more numbers than this specialises the start of its range.
const SHIFTED_RANGE_LIMIT: usize = 64;

impl<'py> Recorder<'py> {
    /// The read that gave this tracked int or string, or a new one that makes `str` of such an int.
    fn varying_key(&mut self, key: &Obj<'py>) -> Option<GuardSource> {
        if !key.is_exact_instance_of::<PyInt>() && self.kind(key) != Kind::Text {
            return None;
        }
        let known = self.objects.known.get(&id(key))?;
        if let Some(read) = known.read {
            return Some(GuardSource::Read(read));
        }
        let rebuild = known.rebuild.clone()?;
        let [number] = &rebuild.arguments.positional[..] else { return None };
        if !rebuild.callee.is(prelude::get(self.py, "str"))
            || !number.is_exact_instance_of::<PyInt>()
        {
            return None;
        }
        let arguments = [self.varying_key(number)?][..].into();
        let access =
            Access::Call { callee: self.constant(&rebuild.callee), arguments, names: None };
        Some(GuardSource::Read(self.read_unchecked(access, key.clone())))
    }

    /// Reads the item of an outside dictionary under a varying key. `None` if it is absent, or if
    /// the key has to be specialised.
    pub(super) fn look_up_key(&mut self, dict: &Obj<'py>, key: &Obj<'py>) -> Option<Obj<'py>> {
        let (read, _) = self.unopened(dict).filter(|_| !self.has_written(dict, None))?;
        // A checkpoint compares the keys that it has read with those that are written later.
        if !self.is_tracked(key) || self.checkpoint_number() != 0 {
            return None;
        }
        let source = self.varying_key(key)?;
        let item = object::dict_item(dict, key)?;
        self.read_known(Access::Item(GuardSource::Read(read), source), item)
    }

    /// For an outside list and a varying index that is in range: the arguments of a guard's call,
    /// and the item that is there now.
    fn varying_place(
        &mut self,
        list: &Obj<'py>,
        index: &Obj<'py>,
    ) -> Option<([GuardSource; 2], Obj<'py>)> {
        let (read, original) = self.unopened(list)?;
        let stored_at = self.info_mut(list).stored_at.clone();
        // Two different indices may name one item in a later call.
        if !index.is_exact_instance_of::<PyInt>()
            || guard::length(list) != guard::length(&original)
            || stored_at.is_some_and(|earlier| !earlier.is(index))
        {
            return None;
        }
        let item = guard::item_at(list, index.extract().ok()?)?;
        Some(([GuardSource::Read(read), self.varying_key(index)?], item))
    }

    /// Reads `list[index]`. `None` if the index has to be specialised.
    pub(super) fn look_up_index(&mut self, list: &Obj<'py>, index: &Obj<'py>) -> Option<Obj<'py>> {
        let (arguments, item) = self.varying_place(list, index)?;
        if self.info_mut(list).stored_at.is_some() {
            return Some(item);
        }
        let callee = self.constant(&prelude::get(self.py, "list.__getitem__"));
        self.read_known(Access::Call { callee, arguments: arguments[..].into(), names: None }, item)
    }

    /// Records `list[index] = value`. Returns false, having done nothing, if the index has to be
    /// specialised.
    pub(super) fn store_at_index(
        &mut self,
        method: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> PyResult<bool> {
        let [list, index, _] = &arguments.positional[..] else { return Ok(false) };
        let Some((sources, _)) = self.varying_place(list, index) else { return Ok(false) };
        // The write is replayed after the Trace has run, when it is too late to raise.
        let callee = self.constant(&prelude::get(self.py, "has_index"));
        let access = Access::Call { callee, arguments: sources[..].into(), names: None };
        self.read_known(access, object::boolean(self.py, true));
        self.before_write(list, None)?;
        self.effect(Visibility::Program, method, arguments.clone())?;
        self.info_mut(list).stored_at = Some(index.clone());
        Ok(true)
    }

    /// Specialises the index of an earlier [`Self::store_at_index`], and gives its position in a
    /// list of this length.
    pub(super) fn fix_stored_index(&mut self, list: &Obj<'py>, length: usize) -> Option<usize> {
        let index = self.info_mut(list).stored_at.take()?;
        drop(self.specialise(&index));
        Some(index.extract::<isize>().ok()?.rem_euclid(length as isize) as usize)
    }

    /// Whether this is a list of numbers from an earlier segment, such as a result of `tolist`, that
    /// has had several lengths. A loop over it gets one recording for its body, not one per length.
    pub(super) fn is_varying_list_of_numbers(&mut self, list: &Obj<'py>) -> bool {
        let may_vary = self.is_continuation() && !self.control.is_in_prelude;
        let (Ok(items), Some((read, _)), true) =
            (list.cast_exact::<PyList>(), self.unopened(list), may_vary)
        else {
            return false;
        };
        let path = self.reads.paths[read as usize] ^ 2;
        items.iter().all(|item| self.is_number(&item))
            && self.history.observe(path, &[items.len() as i64]) != 0
    }

    /// Records the `range` of a short loop whose start varies, so that only its length is
    /// specialised. `None` for any other call.
    pub(super) fn shifted_range(
        &mut self,
        class: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Option<Outcome<'py, Flow<'py>>> {
        let [start, _, ..] = &arguments.positional[..] else { return None };
        let (code, pc) = self.control.next.as_ref()?;
        let is_shifted = class.is(self.py.get_type::<PyRange>())
            && self.is_tracked(start)
            && code.iterates_at(*pc, &prelude::get(self.py, "iter"))
            && arguments.values().all(|it| it.is_exact_instance_of::<PyInt>())
            && arguments.pass_to(class).and_then(|it| it.len()).ok()? <= SHIFTED_RANGE_LIMIT;
        is_shifted.then(|| self.delegate("shifted_range", arguments.clone()))
    }
}
