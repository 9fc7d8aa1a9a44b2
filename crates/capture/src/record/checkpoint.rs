//! Records activation checkpoints, whose functions eager runs a second time in the backward pass.
//!
//! Compiled code runs no Python then, so a function can be recorded only if its second run would be
//! unobservable. That is known only once it has run. So the library wraps the recording run in
//! eager's own checkpoint, which keeps this call correct either way. If a side effect turns up, the
//! recording is discarded, and the next one leaves the call to eager.

use std::hash::BuildHasher;

use cranelift_entity::EntityRef;
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Recorder;
use crate::kind::Kind;
use crate::machine::generator::Generator;
use crate::object::{self, Arguments, Obj, id};
use crate::prelude;
use crate::trace::{Observed, Slot, TraceStep};

pub(super) struct Checkpoint<'py> {
    key: u64,
    /// Eager's second run draws the same random numbers, and leaves the generator as it found it.
    repeats_draws: bool,
    /// See `Origin::saved_operators`.
    saved_operators: u16,
    /// The objects that the segment made before the checkpoint began, and that the function can
    /// reach.
    older: FxHashMap<usize, Obj<'py>>,
    /// Older objects that it can reach only through outside objects, in which the segment has
    /// stored them. They join `older` once the function touches one of them, or such a container.
    stored: FxHashMap<usize, Obj<'py>>,
    /// The dictionary items that the function has read, as the dictionary's identity and the key's
    /// hash.
    items: FxHashSet<(usize, isize)>,
    /// The positional arguments. Eager saves those that are tensors.
    arguments: Vec<Obj<'py>>,
    first_step: usize,
    first_slot: usize,
}

/// A checkpoint that has ended in this segment.
pub(super) struct PastCheckpoint<'py> {
    checkpoint: Checkpoint<'py>,
    /// The slots that its steps read but that were bound before it began.
    slots: FxHashSet<Slot>,
    end_step: usize,
}

impl<'py> Recorder<'py> {
    /// Identifies a checkpoint across recordings, by the code of the function and of its caller.
    fn checkpoint_key(&self, function: &Obj<'py>) -> u64 {
        let code = function.getattr(intern!(self.py, "__code__")).ok();
        let code = code.map_or_else(|| id(&function.get_type()), |code| id(&code));
        FxBuildHasher.hash_one((self.control.caller.object.as_ptr() as usize, code))
    }

    /// Whether an earlier recording has found that the second run of this function can be seen.
    pub fn is_eager_checkpoint(&self, function: &Obj<'py>) -> bool {
        self.history.eager_calls.contains(&self.checkpoint_key(function))
    }

    /// The checkpoint number for a step's `Origin`, or 0 outside any checkpoint. A nested
    /// checkpoint counts as part of the outermost.
    pub fn checkpoint_number(&self) -> u32 {
        self.checkpoints.open.first().map_or(0, |outermost| outermost.first_step as u32 + 1)
    }

    pub(super) fn saved_operators(&self) -> u16 {
        self.checkpoints.open.first().map_or(0, |outermost| outermost.saved_operators)
    }

    /// Begins a checkpoint. The first value of `call` is the function, and the rest hold its
    /// arguments.
    pub fn enter_checkpoint(
        &mut self,
        call: &Arguments<'py>,
        repeats_draws: bool,
        saved_operators: u16,
    ) -> PyResult<()> {
        let older = self.made_objects_in_reach(call.values().cloned().collect())?;
        let has_iterator = self.has_iterator(&older);
        let effects = self.writes.effects.iter();
        let written: Vec<_> =
            effects.flat_map(|it| it.rebuild.arguments.values()).cloned().collect();
        let mut stored = self.made_objects_in_reach(written.clone())?;
        for object in written {
            if self.kind(&object).is_container() {
                stored.insert(id(&object), object);
            }
        }
        self.checkpoints.open.push(Checkpoint {
            key: self.checkpoint_key(&call.positional[0]),
            repeats_draws,
            saved_operators,
            older,
            stored,
            items: FxHashSet::default(),
            arguments: call.positional[1].extract()?,
            first_step: self.trace.steps.len(),
            first_slot: self.trace.slots.len(),
        });
        if has_iterator {
            self.refuse_checkpoints("it can reach an iterator");
        }
        Ok(())
    }

    /// Ends the innermost checkpoint. See `Origin::is_single_pass`.
    pub fn leave_checkpoint(&mut self, is_single_pass: bool) {
        let Some(innermost) = self.checkpoints.open.last() else { return };
        if self.checkpoints.open.len() == 1 {
            let number = self.checkpoint_number();
            let known = innermost.arguments.iter().filter_map(|it| self.objects.known.get(&id(it)));
            let is_tensor = |slot: &Slot| matches!(self.trace.slots[*slot], Observed::Tensor(_));
            let slots = known.filter_map(|it| it.slot).filter(is_tensor);
            self.trace.checkpoint_arguments.extend(slots.map(|slot| (number, slot)));
        }
        let mut slots = FxHashSet::default();
        for step in self.trace.steps[innermost.first_step..].iter_mut().rev() {
            let TraceStep::Call(call) = step else { continue };
            call.origin.is_single_pass |= is_single_pass;
            call.result.visit(&mut |slot| _ = slots.remove(&slot));
            call.visit_arguments(&mut |slot| _ = slots.insert(slot));
        }
        let draws = |step: &TraceStep| matches!(step, TraceStep::Call(call) if call.effects.random);
        let steps = &self.trace.steps[innermost.first_step..];
        if !innermost.repeats_draws && steps.iter().any(draws) {
            self.refuse_checkpoints("it draws other random numbers when it runs again");
        }
        if let Some(mut checkpoint) = self.checkpoints.open.pop() {
            checkpoint.stored.clear();
            self.checkpoints.past.push(PastCheckpoint {
                checkpoint,
                slots,
                end_step: self.trace.steps.len(),
            });
        }
    }

    /// Call after an in-place write. `is_written` says whether a tensor shares the written memory.
    /// Refuses any finished checkpoint that read such a tensor, since its second run would see the
    /// new values.
    pub fn after_write_beside_checkpoints(&mut self, is_written: impl Fn(&Obj<'py>) -> bool) {
        if self.checkpoints.past.is_empty() {
            return;
        }
        let aliases = self.objects.known.values().filter(|known| is_written(&known.object));
        let written: Vec<_> = aliases.filter_map(|known| known.slot).collect();
        self.refuse_past_checkpoints(|past| written.iter().any(|slot| past.slots.contains(slot)));
    }

    fn refuse_past_checkpoints(&mut self, is_affected: impl Fn(&PastCheckpoint<'py>) -> bool) {
        let affected = self.checkpoints.past.iter().filter(|past| is_affected(past));
        for key in affected.map(|past| past.checkpoint.key).collect::<Vec<_>>() {
            self.refuse_checkpoint(key, "what it reads is changed before its second run");
        }
    }

    /// Call at a backward pass that frees its graph. The checkpoints that lead to its `roots` have
    /// their last run in it.
    pub fn forget_past_checkpoints(&mut self, roots: &[Obj<'py>]) {
        if self.checkpoints.past.is_empty() {
            return;
        }
        let known = &self.objects.known;
        let mut needed: FxHashSet<_> =
            roots.iter().filter_map(|root| known.get(&id(root))?.slot).collect();
        let mut leads_to_root = vec![false; self.trace.steps.len()];
        for (index, step) in self.trace.steps.iter().enumerate().rev() {
            let TraceStep::Call(call) = step else { continue };
            // A write may reach any tensor, through a view.
            leads_to_root[index] = !call.effects.writes.is_empty();
            call.result.visit(&mut |slot| leads_to_root[index] |= needed.contains(&slot));
            if leads_to_root[index] {
                call.visit_arguments(&mut |slot| _ = needed.insert(slot));
            }
        }
        let runs = |past: &PastCheckpoint<'py>| {
            leads_to_root[past.checkpoint.first_step..past.end_step].contains(&true)
        };
        self.checkpoints.past.retain(|past| !runs(past));
    }

    pub(super) fn has_iterator(&mut self, objects: &FxHashMap<usize, Obj<'py>>) -> bool {
        objects
            .values()
            .any(|it| it.is_instance_of::<Generator>() || self.kind(it) == Kind::Iterator)
    }

    /// Call before these objects are called, passed or unpacked. See [`Checkpoint::stored`].
    pub(super) fn note_checkpointed_use<'a>(
        &mut self,
        objects: impl Iterator<Item = &'a Obj<'py>> + Clone,
    ) where
        'py: 'a,
    {
        for position in 0..self.checkpoints.open.len() {
            let checkpoint = &mut self.checkpoints.open[position];
            if objects.clone().any(|it| checkpoint.stored.contains_key(&id(it))) {
                let mut stored = std::mem::take(&mut checkpoint.stored);
                stored.retain(|_, object| !self.is_outside(object));
                if self.has_iterator(&stored) {
                    self.refuse_checkpoints("it can reach an iterator");
                }
                self.checkpoints.open[position].older.extend(stored);
            }
        }
    }

    pub(super) fn made_objects_in_reach(
        &mut self,
        mut pending: Vec<Obj<'py>>,
    ) -> PyResult<FxHashMap<usize, Obj<'py>>> {
        let py = self.py;
        let referents = prelude::get(py, "gc.get_referents");
        let mut found = FxHashMap::default();
        while let Some(object) = pending.pop() {
            let kind = self.kind(&object);
            let is_made =
                !kind.is_atom() && !self.is_outside(&object) && !prelude::defines(&object);
            if !is_made
                || kind == Kind::Tensor
                || found.insert(id(&object), object.clone()).is_some()
            {
                continue;
            }
            pending.extend(object::instance_dict(&object));
            if object::is_function(&object) {
                for name in [
                    intern!(py, "__closure__"),
                    intern!(py, "__defaults__"),
                    intern!(py, "__kwdefaults__"),
                ] {
                    pending.push(object.getattr(name)?);
                }
            } else {
                pending.extend(referents.call1((&object,))?.extract::<Vec<Obj<'py>>>()?);
            }
        }
        Ok(found)
    }

    /// The known tensors that the innermost checkpoint did not compute. Empty outside a checkpoint.
    pub fn tensors_before_checkpoint(&self) -> impl Iterator<Item = &Obj<'py>> {
        let is_tensor = |object: &&Obj<'py>| {
            self.objects
                .kinds
                .get(&id(&object.get_type()))
                .is_some_and(|(kind, _)| *kind == Kind::Tensor)
        };
        let older = self.checkpoints.open.last().into_iter().flat_map(|innermost| {
            let is_older = |slot: Slot| slot.index() < innermost.first_slot;
            self.objects
                .known
                .values()
                .filter(move |known| known.read.is_some() || known.slot.is_some_and(is_older))
        });
        older.map(|known| &known.object).filter(is_tensor)
    }

    /// Discards the recording and leaves all open checkpoints to eager, because their second run
    /// would be observable. Does nothing if none is open.
    pub fn refuse_checkpoints(&mut self, reason: &str) {
        for key in self.checkpoints.open.iter().map(|checkpoint| checkpoint.key).collect::<Vec<_>>()
        {
            self.refuse_checkpoint(key, reason);
        }
    }

    fn refuse_checkpoint(&mut self, key: u64, reason: &str) {
        self.is_discarded = true;
        if self.history.eager_calls.insert(key) {
            tracing::debug!(target: "dispatch", "a checkpoint is left to eager: {reason}");
        }
    }

    pub(super) fn note_checkpointed_read(&mut self, dict: &Obj<'py>, key: &Obj<'py>) {
        for checkpoint in &mut self.checkpoints.open {
            checkpoint.items.insert((id(dict), key.hash().unwrap_or_default()));
        }
    }

    /// Call before a Python object is changed, with the key if only that item is.
    pub(super) fn before_write_beside_checkpoints(
        &mut self,
        object: &Obj<'py>,
        key: Option<&Obj<'py>>,
    ) {
        if self
            .checkpoints
            .open
            .last()
            .is_some_and(|innermost| innermost.older.contains_key(&id(object)))
        {
            self.refuse_checkpoints("it changes a Python object");
        }
        self.refuse_past_checkpoints(|PastCheckpoint { checkpoint, .. }| {
            checkpoint.older.contains_key(&id(object))
                || match key {
                    Some(key) => {
                        checkpoint.items.contains(&(id(object), key.hash().unwrap_or_default()))
                    }
                    None => checkpoint.items.iter().any(|(dict, _)| *dict == id(object)),
                }
        });
    }

    /// Call when the segment ends. Ending inside a checkpoint discards the recording. The
    /// checkpoint is also left to eager from now on, unless `is_transient` says that the cause may
    /// not recur.
    pub(super) fn end_inside_checkpoints(&mut self, is_transient: bool) {
        self.is_discarded |= !self.checkpoints.open.is_empty();
        if !is_transient {
            self.refuse_checkpoints("it is not one graph");
        }
    }
}
