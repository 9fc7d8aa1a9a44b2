//! Records side effects: native calls that each run replays, in order, once its Trace has
//! succeeded. Redundant ones are dropped when the segment ends.

use firesteel_ir::Origin;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString};
use rustc_hash::FxHashMap;

use super::{Halt, Outcome, RebuildCall, Recorder};
use crate::object::{Arguments, Obj, chars, dict_item, id};

/// What can observe a side effect.
#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    /// The effect changes only [`super::Library::thread_state`]. It is dropped if the segment ends
    /// with the thread state that it began with.
    ThreadState,
    /// The effect changes a setting, a tensor's field or a counter, on which no operator's kernel
    /// is expected to depend.
    Internal,
    /// The effect mutates the program's own objects, or prints.
    Program,
}

pub(super) struct Effect<'py> {
    pub rebuild: RebuildCall<'py>,
    pub result: Obj<'py>,
    pub visibility: Visibility,
    /// The identities of the object and descriptor, if the effect sets a field, or the like for an
    /// item. Only the last write to either needs replaying.
    pub field: Option<(usize, usize)>,
    /// Set if the effect replaces a dictionary's item under a string.
    pub replacement: Option<Replacement<'py>>,
    /// The effect added to a set what was there, or discarded what was not.
    pub is_idle: bool,
    pub origin: Origin,
}

pub(super) struct Replacement<'py> {
    /// The identity of the dictionary, and the key.
    item: (usize, String),
    /// The old value, unless holding it would keep it alive for longer than eager does.
    previous: Option<Obj<'py>>,
}

impl<'py> Recorder<'py> {
    /// Call before the item is written.
    pub(super) fn replacement(&self, dict: &Obj<'py>, key: &Obj<'py>) -> Option<Replacement<'py>> {
        let name = key.cast_exact::<PyString>().ok()?.to_string();
        let may_hold = |value: &Obj<'py>| {
            value.is_none()
                || value.is_instance_of::<PyBool>()
                || value.is_exact_instance_of::<PyInt>()
                || value.is_exact_instance_of::<PyString>()
                || self.is_outside(value)
        };
        let previous = Some(dict_item(dict, key)?).filter(may_hold);
        Some(Replacement { item: (id(dict), name), previous })
    }

    /// Makes a native call now, and again on every run.
    pub fn effect(
        &mut self,
        visibility: Visibility,
        callee: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> PyResult<Obj<'py>> {
        if visibility == Visibility::Program && self.is_dry_run() {
            return Err(self.abandon_dry_run());
        }
        let result = arguments.pass_to(callee)?;
        self.note_effect(
            visibility,
            RebuildCall { callee: callee.clone(), arguments },
            result.clone(),
        );
        Ok(result)
    }

    /// Records a call for every run to replay, without making it now. The recording run has already
    /// made that call or an equivalent one.
    pub(super) fn note_effect(
        &mut self,
        visibility: Visibility,
        rebuild: RebuildCall<'py>,
        result: Obj<'py>,
    ) {
        if visibility == Visibility::Program {
            self.refuse_checkpoints("it changes a Python object, or prints");
        }
        let origin = Origin::default();
        self.writes.effects.push(Effect {
            rebuild,
            result,
            visibility,
            field: None,
            replacement: None,
            is_idle: false,
            origin,
        });
    }

    /// Like [`Self::effect`], where the recording run has no need to make the call.
    pub fn repeat_in_runs(
        &mut self,
        visibility: Visibility,
        callee: &Obj<'py>,
        arguments: Arguments<'py>,
    ) {
        let rebuild = RebuildCall { callee: callee.clone(), arguments };
        self.note_effect(visibility, rebuild, crate::object::none(self.py));
    }

    /// Makes runs replay all the writes to `field` so far, and not only the last.
    pub(super) fn keep_writes(&mut self, field: (usize, usize)) {
        self.writes
            .effects
            .iter_mut()
            .filter(|effect| effect.field == Some(field))
            .for_each(|effect| effect.field = None);
    }

    pub fn has_python_writes(&self) -> bool {
        self.writes.effects.iter().any(|effect| effect.visibility == Visibility::Program)
    }

    /// The line of the first effect that the program could see after the segment. A write to an item
    /// or a context variable is not one, if the segment puts the old value back.
    pub(super) fn first_lasting_effect(&self) -> Option<Origin> {
        let effects = || self.writes.effects.iter();
        let token_to_reset = |effect: &Effect<'py>| {
            let token = effect.rebuild.arguments.positional.last()?;
            let name = effect.rebuild.callee.getattr(intern!(self.py, "__name__")).ok()?;
            (chars(&name) == "reset").then(|| token.clone())
        };
        let tokens: Vec<_> = effects().filter_map(token_to_reset).collect();
        let mut ends = FxHashMap::default();
        for effect in effects() {
            if let Some(Replacement { item, previous }) = &effect.replacement {
                ends.entry(item).or_insert((previous, None)).1 =
                    effect.rebuild.arguments.positional.last();
            }
        }
        let is_put_back = |it: &Replacement<'py>| matches!(ends[&it.item], (Some(first), Some(last)) if first.is(last));
        let lasts = |effect: &&Effect<'py>| {
            effect.visibility == Visibility::Program
                && !effect.replacement.as_ref().is_some_and(is_put_back)
                && !effect.is_idle
                && token_to_reset(effect).is_none()
                && !tokens.iter().any(|token| token.is(&effect.result))
        };
        effects().find(lasts).map(|effect| effect.origin.clone())
    }

    /// Whether a step may call `callee`, which mutates `objects` out of the interpreter's sight.
    /// That is allowed if the segment reads none of them. If it reads one later, the recording is
    /// discarded, and the next recording gets false here.
    pub fn admit_unseen_writes(&mut self, callee: &Obj<'py>, objects: Vec<Obj<'py>>) -> bool {
        if self.is_left_to_eager(callee) || objects.iter().any(|object| self.is_outside(object)) {
            return false;
        }
        self.writes.unseen.push((callee.clone(), objects));
        true
    }

    /// Discards the recording if the segment has read an object that a step mutates unseen. Call
    /// when the segment ends.
    pub(super) fn check_unseen_writes(&mut self) {
        for (callee, objects) in std::mem::take(&mut self.writes.unseen) {
            if objects.iter().any(|object| self.is_outside(object)) {
                self.leave_to_eager(&callee);
            }
        }
    }

    /// Breaks the graph before a weak reference is followed, if the segment may have dropped the
    /// referent's last owner. The referent would wrongly seem alive: the recorder holds every
    /// object that it has met, and a run releases objects only at its end.
    pub(super) fn before_weak_reference(&self) -> Outcome<'py, ()> {
        let only_adds = |effect: &Effect<'py>| {
            let name = effect.rebuild.callee.getattr(intern!(self.py, "__name__"));
            name.is_ok_and(|name| matches!(chars(&name), "append" | "add" | "extend" | "print"))
        };
        let may_drop =
            |effect: &Effect<'py>| effect.visibility == Visibility::Program && !only_adds(effect);
        match self.is_continuation() || self.writes.effects.iter().any(may_drop) {
            true => Err(Halt::follow_up("a weak reference is followed")),
            false => Ok(()),
        }
    }

    pub(super) fn drop_needless_effects(&mut self, is_thread_state_unchanged: bool) {
        if is_thread_state_unchanged {
            self.writes.effects.retain(|effect| effect.visibility != Visibility::ThreadState);
        }
        let last: FxHashMap<_, _> =
            self.writes.effects.iter().enumerate().map(|(at, effect)| (effect.field, at)).collect();
        let mut positions = 0..;
        self.writes.effects.retain(|effect| {
            positions.next() == Some(last[&effect.field]) || effect.field.is_none()
        });
    }
}
