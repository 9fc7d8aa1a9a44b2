//! Dry runs, which interpret a function for its guards and then take its steps back.
//!
//! A dry run shows whether a function is pure and has no graph break, and which tensors it reads.
//! The first side effect or graph break does not happen. It raises the prelude's `Abandoned`, which
//! the code that began the dry run catches.

use cranelift_entity::EntityRef;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Flow, Halt, Loops, ObjectInfo, Outcome, Recorder};
use crate::object::{Arguments, Obj, id};
use crate::prelude;
use crate::trace::{Observed, Slot, TraceStep};

pub(super) struct DryRun<'py> {
    first_step: usize,
    first_slot: usize,
    first_effect: usize,
    /// The objects that the segment made earlier, and that the function can reach.
    older: FxHashMap<usize, Obj<'py>>,
    /// The slots that the steps of inner dry runs have read.
    read: FxHashSet<Slot>,
    /// What was known of loops at the start, since that counts steps.
    loops: Loops,
    is_abandoned: bool,
}

impl DryRun<'_> {
    fn is_older(&self, info: &ObjectInfo<'_>) -> bool {
        info.read.is_some() || info.slot.is_some_and(|slot| slot.index() < self.first_slot)
    }
}

impl<'py> Recorder<'py> {
    pub fn is_dry_run(&self) -> bool {
        !self.dry_runs.is_empty()
    }

    /// Begins a dry run of a function and its arguments. Returns false if there can be none.
    pub fn begin_dry_run(&mut self, call: &Arguments<'py>) -> PyResult<bool> {
        let written = self.writes.effects.iter().flat_map(|it| it.rebuild.arguments.values());
        let older = self.made_objects_in_reach(call.values().chain(written).cloned().collect())?;
        if self.has_iterator(&older) || self.is_left_to_eager(&prelude::get(self.py, "Abandoned")) {
            return Ok(false);
        }
        self.dry_runs.push(DryRun {
            first_step: self.trace.steps.len(),
            first_slot: self.trace.slots.len(),
            first_effect: self.writes.effects.len(),
            older,
            read: FxHashSet::default(),
            loops: self.control.loops.clone(),
            is_abandoned: false,
        });
        Ok(true)
    }

    /// The steps of the innermost dry run so far.
    pub fn steps_of_dry_run(&self) -> &[TraceStep] {
        self.dry_runs.last().map_or(&[], |run| &self.trace.steps[run.first_step..])
    }

    /// The objects that existed before the innermost dry run, among those that have been met.
    pub fn objects_before_dry_run(&self) -> impl Iterator<Item = &Obj<'py>> {
        let is_older =
            |info: &&ObjectInfo<'py>| self.dry_runs.last().is_some_and(|it| it.is_older(info));
        self.objects.known.values().filter(is_older).map(|info| &info.object)
    }

    /// Ends the innermost dry run, and gives the older tensors that it has read, in the order of
    /// their slots. `None` if it was abandoned.
    pub fn end_dry_run(&mut self) -> Option<Vec<Obj<'py>>> {
        let mut run = self.dry_runs.pop()?;
        self.writes.effects.truncate(run.first_effect);
        self.computed.last_arithmetic = None;
        self.control.loops = std::mem::take(&mut run.loops);
        // The function's path depended on what it has assumed, such as a size. So those checks stay,
        // with the steps that they follow from.
        let mut needed = FxHashSet::default();
        let mut staying = Vec::new();
        for step in self.trace.steps.split_off(run.first_step).into_iter().rev() {
            let mut stays = true;
            if let TraceStep::Call(call) = &step {
                call.visit_arguments(&mut |slot| _ = run.read.insert(slot));
                stays = false;
                call.result.visit(&mut |slot| stays |= needed.contains(&slot));
                run.is_abandoned |= stays && call.effects.random;
            }
            if stays {
                step.visit(&mut |slot| _ = needed.insert(slot));
                staying.push(step);
            }
        }
        if run.is_abandoned {
            staying.retain(
                |step| matches!(step, TraceStep::Assume(it, _) if it.index() < run.first_slot),
            );
        }
        self.trace.steps.extend(staying.into_iter().rev());
        self.dry_runs.last_mut().into_iter().for_each(|outer| outer.read.extend(&run.read));
        let is_tensor = |slot: &Slot| matches!(self.trace.slots[*slot], Observed::Tensor(_));
        let mut tensors = Vec::new();
        for info in self.objects.known.values().filter(|info| run.is_older(info)) {
            if let Some(slot) = info.slot.filter(is_tensor).filter(|slot| run.read.contains(slot)) {
                tensors.push((slot, info.object.clone()));
            }
        }
        tensors.sort_by_key(|(slot, _)| *slot);
        (!run.is_abandoned).then(|| tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }

    pub(super) fn abandon_dry_run(&mut self) -> PyErr {
        self.dry_runs.iter_mut().for_each(|run| run.is_abandoned = true);
        PyErr::from_value(prelude::get(self.py, "Abandoned"))
    }

    /// Call before a Python object is changed.
    pub(super) fn before_write_in_dry_run(&mut self, object: &Obj<'py>) -> PyResult<()> {
        match self.dry_runs.last() {
            Some(run) if self.is_outside(object) || run.older.contains_key(&id(object)) => {
                Err(self.abandon_dry_run())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn without_break_in_dry_run(
        &mut self,
        flow: Outcome<'py, Flow<'py>>,
    ) -> Outcome<'py, Flow<'py>> {
        match flow {
            Err(Halt::Break(cause)) if self.is_dry_run() => {
                tracing::debug!(target: "dispatch", "a dry run is abandoned: {}", cause.reason);
                Err(self.abandon_dry_run().into())
            }
            flow => flow,
        }
    }

    /// A segment ends inside a dry run only at a limit of size. Later recordings then make none.
    pub(super) fn end_inside_dry_run(&mut self) {
        if self.is_dry_run() {
            self.leave_to_eager(&prelude::get(self.py, "Abandoned"));
        }
    }
}
