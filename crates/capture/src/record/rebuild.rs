//! Builds the side-effect plan, which replays a segment's writes and recreates the objects that
//! outlive it.
//!
//! Objects are rebuilt from their final state, as `pickle` does: first create each one, then fill
//! it, so that cycles and sharing are preserved.

use pyo3::exceptions::{PyBaseException, PyNotImplementedError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PySet, PyTuple, PyType};
use rustc_hash::FxHashMap;

use super::computed::slice_parts;
use super::{RebuildCall, Recorder};
use crate::frame::Frame;
use crate::kind::Kind;
use crate::machine::LiveFrame;
use crate::machine::generator::Generator;
use crate::message::describe;
use crate::object::{self, Arguments, Obj, class_name, id, items, none};
use crate::plan::{Action, Exit, Operand, SideEffectPlan};
use crate::{guard, prelude, set_table};

const DEPTH_LIMIT: usize = 500;

struct Planner<'a, 'py> {
    py: Python<'py>,
    recorder: &'a mut Recorder<'py>,
    actions: Vec<Action>,
    reads: Vec<u32>,
    /// The action that creates each object, by identity. The object is held so that its address is
    /// not reused.
    built: FxHashMap<usize, (u32, Obj<'py>)>,
    depth: usize,
}

impl<'py> Recorder<'py> {
    /// Returns the plan, and the guard reads whose values it uses.
    pub(super) fn plan(
        &mut self,
        exit: Exit<Obj<'py>>,
        frames: &[LiveFrame<'py>],
    ) -> PyResult<(SideEffectPlan, Vec<u32>)> {
        let effects = std::mem::take(&mut self.writes.effects);
        let mut planner = Planner {
            py: self.py,
            recorder: self,
            actions: Vec::new(),
            reads: Vec::new(),
            built: FxHashMap::default(),
            depth: 0,
        };
        for effect in &effects {
            let action = planner.repeat(&effect.rebuild)?;
            // The only new objects that effects return are a context variable's token, and the
            // handle of a hook.
            if matches!(class_name(&effect.result.get_type()), "Token" | "RemovableHandle") {
                planner.remember(&effect.result, action);
            }
        }
        let exit = match exit {
            Exit::Return(value) => Exit::Return(planner.operand(&value)?),
            Exit::Resume { unrecorded, .. } => Exit::Resume {
                frames: frames.iter().map(|frame| planner.frame(frame)).collect::<PyResult<_>>()?,
                unrecorded,
            },
        };
        // Later runs would not rebuild a generator that only dead locals refer to, and so would
        // skip its clean-up code.
        let is_lost = |generator: Bound<'py, Generator>| {
            generator.get().has_cleanup(planner.py) && !planner.built.contains_key(&id(&generator))
        };
        if planner
            .recorder
            .control
            .in_handlers
            .values()
            .filter_map(|weak| weak.upgrade_as().ok()?)
            .any(is_lost)
        {
            return Err(PyNotImplementedError::new_err(
                "a generator is left inside its `try` or `with` block",
            ));
        }
        Ok((SideEffectPlan { actions: planner.actions, exit }, planner.reads))
    }
}

impl<'py> Planner<'_, 'py> {
    fn push(&mut self, action: Action) -> u32 {
        self.actions.push(action);
        self.actions.len() as u32 - 1
    }

    fn remember(&mut self, object: &Obj<'py>, action: u32) -> Operand {
        Operand::Built(self.built.entry(id(object)).or_insert_with(|| (action, object.clone())).0)
    }

    fn operands<'b>(
        &mut self,
        values: impl IntoIterator<Item = &'b Obj<'py>>,
    ) -> PyResult<Vec<Operand>>
    where
        'py: 'b,
    {
        values.into_iter().map(|value| self.operand(value)).collect()
    }

    fn repeat(&mut self, RebuildCall { callee, arguments }: &RebuildCall<'py>) -> PyResult<u32> {
        let names = PyTuple::new(self.py, arguments.keywords.iter().map(|(name, _)| name))?;
        let callee = self.operand(callee)?;
        let arguments = self.operands(arguments.values())?;
        Ok(self.push(Action::Call {
            callee,
            arguments,
            names: (!names.is_empty()).then(|| names.unbind()),
        }))
    }

    fn call(&mut self, callee: Obj<'py>, arguments: &[&Obj<'py>]) -> PyResult<u32> {
        self.repeat(&RebuildCall { callee, arguments: Arguments::of(arguments) })
    }

    fn helper(&mut self, name: &str, arguments: &[&Obj<'py>]) -> PyResult<u32> {
        self.call(prelude::get(self.py, name), arguments)
    }

    fn frame(&mut self, frame: &LiveFrame<'py>) -> PyResult<Frame<Operand>> {
        let mut planned = Frame { pc: frame.pc, ..Frame::new(frame.code.clone()) };
        for (index, local) in frame.locals.iter().enumerate() {
            let root = frame
                .inherited
                .as_ref()
                .filter(|inherited| inherited.untouched[index])
                .map(|inherited| inherited.first_root + index);
            let is_live =
                || index >= frame.code.locals.len() || frame.code.is_live(frame.pc, index);
            planned.locals[index] = match (root, local) {
                // The first frame has no locals, and in the first segment no roots for them.
                (Some(root), _) if !frame.code.object.is_none(self.py) => {
                    Some(Operand::Root(root as u32))
                }
                (None, Some(value)) if is_live() || self.would_be_missed(value) => {
                    Some(self.operand(value)?)
                }
                _ => None,
            };
        }
        planned.stack = match frame.inherited.as_ref().filter(|inherited| inherited.stack_untouched)
        {
            Some(inherited) => (inherited.first_root + frame.locals.len()..)
                .take(frame.stack.len())
                .map(|root| Operand::Root(root as u32))
                .collect(),
            None => self.operands(&frame.stack)?,
        };
        Ok(planned)
    }

    /// Whether the program could notice a dead local releasing this value early, for example
    /// through a weak reference.
    fn would_be_missed(&mut self, value: &Obj<'py>) -> bool {
        let weak_references =
            || prelude::get(value.py(), "weakref.getweakrefcount").call1((value,))?.is_truthy();
        self.recorder.kind(value) == Kind::Other
            && (self.recorder.is_outside(value) || weak_references().unwrap_or(false))
    }

    /// The operand that gives `value` on later runs. Adds actions to rebuild the value if it is not
    /// a read, a Trace output or a constant.
    fn operand(&mut self, value: &Obj<'py>) -> PyResult<Operand> {
        if let Some((action, _)) = self.built.get(&id(value)) {
            return Ok(Operand::Built(*action));
        }
        let known = self
            .recorder
            .objects
            .known
            .get(&id(value))
            .map(|known| (known.read, known.slot, known.rebuild.clone()));
        let rebuild = match known.unwrap_or_default() {
            (Some(read), ..) => {
                self.reads.push(read);
                return Ok(Operand::Read(read));
            }
            (_, Some(slot), _) => {
                let outputs = &mut self.recorder.trace.outputs;
                let position =
                    outputs.iter().position(|output| *output == slot).unwrap_or(outputs.len());
                if position == outputs.len() {
                    outputs.push(slot);
                }
                return Ok(Operand::Output(position as u32));
            }
            (.., rebuild) => rebuild,
        };
        let is_frozen = value.is_exact_instance_of::<PyFrozenSet>()
            && self.recorder.is_constant(&guard::members(value)?);
        let is_whole = self.is_rebuilt_whole(value);
        if !is_whole && (is_frozen || self.is_constant(value) || prelude::defines(value)) {
            return Ok(Operand::Constant(value.clone().unbind()));
        }
        self.depth += 1;
        if self.depth > DEPTH_LIMIT {
            return Err(PyNotImplementedError::new_err(
                "it leaves objects that are nested too deeply",
            ));
        }
        let action = match rebuild {
            Some(rebuild) => {
                if self.recorder.info_mut(value).must_not_escape {
                    self.recorder.leave_to_eager(&rebuild.callee);
                }
                self.repeat(&rebuild)?
            }
            None => self.create(value)?,
        };
        // A cycle may have led here again, and made the object already.
        let is_first = !self.built.contains_key(&id(value));
        let operand = self.remember(value, action);
        if is_first && !is_whole {
            self.fill(value)?;
        }
        self.depth -= 1;
        Ok(operand)
    }

    fn is_rebuilt_whole(&self, value: &Obj<'py>) -> bool {
        self.recorder.objects.known.get(&id(value)).is_some_and(|known| known.is_whole)
    }

    /// A class counts as a constant for guards, but each run has to make its own if this one has.
    fn is_constant(&mut self, value: &Obj<'py>) -> bool {
        self.recorder.is_constant(value)
            && items(value)
                .iter()
                .all(|item| !self.is_rebuilt_whole(item) && self.is_constant(item))
    }

    /// Makes an object with only the parts that cannot be added later.
    fn create(&mut self, value: &Obj<'py>) -> PyResult<u32> {
        let py = self.py;
        let class = value.get_type();
        let kind = self.recorder.kind(value);
        let base = object::native_base(&class);
        let attribute = |name: &str| value.getattr(name);
        if let Some((function, owner)) = self.recorder.unbind(value)? {
            return match class.is(&prelude::known(py).method) {
                true => self.call(class.into_any(), &[&function, &owner]),
                false => self.helper("bind_native", &[&function, &owner]),
            };
        }
        match (kind, class_name(&base)) {
            (Kind::Tuple, _) if self.is_rebuilt_whole(&class) => {
                self.call(base.getattr("__new__")?, &[&class, &object::tuple(py, items(value))?])
            }
            (Kind::Tuple, _) => {
                let items = self.operands(items(value))?;
                Ok(self.push(Action::Tuple {
                    class: (!value.is_exact_instance_of::<PyTuple>()).then(|| class.unbind()),
                    items,
                }))
            }
            (Kind::Slice, _) => self.call(class.into_any(), &slice_parts(value)?.each_ref()),
            // For these iterators, `__reduce__` copies the remaining items into a list, which would
            // miss later changes to the container.
            (Kind::Iterator, "set_iterator" | "odict_iterator") => self.resume_iteration(value),
            (Kind::Iterator, name) if name.starts_with("dict_") => self.resume_iteration(value),
            (Kind::Iterator, _) => {
                let reduced = value.call_method0("__reduce__")?;
                let parts = items(&reduced);
                let action =
                    self.call(parts[0].clone(), &items(&parts[1]).iter().collect::<Vec<_>>())?;
                self.remember(value, action);
                if let Some(state) = parts.get(2).filter(|state| !state.is_none()) {
                    self.call(class.getattr("__setstate__")?, &[value, state])?;
                }
                Ok(action)
            }
            (_, "frozenset") => {
                self.call(base.getattr("__new__")?, &[&class, &guard::members(value)?])
            }
            (_, "function") => self.call(
                class.into_any(),
                &[
                    &attribute("__code__")?,
                    &attribute("__globals__")?,
                    &none(py),
                    &none(py),
                    &attribute("__closure__")?,
                ],
            ),
            // A `partial`'s keywords may have changed since it was made, so use the current ones.
            (_, "partial") if base.is(&class) => {
                let mut arguments =
                    Arguments::named(items(&attribute("args")?), &[]).after(attribute("func")?);
                arguments.keywords = attribute("keywords")?.cast::<PyDict>()?.iter().collect();
                self.repeat(&RebuildCall { callee: class.into_any(), arguments })
            }
            _ if value.is_instance_of::<Generator>() => Ok(self.push(Action::NewGenerator)),
            (_, "traceback") => {
                let copy = prelude::get(py, "copy_traceback");
                let arguments = vec![Operand::Constant(copy.call1((value,))?.unbind())];
                Ok(self.push(Action::Call {
                    callee: Operand::Constant(copy.unbind()),
                    arguments,
                    names: None,
                }))
            }
            (_, "BaseExceptionGroup") => self.call(
                base.getattr("__new__")?,
                &[&class, &attribute("message")?, &attribute("exceptions")?],
            ),
            (_, "list" | "dict" | "cell") if base.is(&class) => self.call(class.into_any(), &[]),
            _ if kind != Kind::Tensor
                && self.recorder.can_allocate(&base)
                && is_allocated_by(&class, &base) =>
            {
                self.call(base.getattr("__new__")?, &[&class])
            }
            _ => Err(PyNotImplementedError::new_err(format!(
                "it leaves {}, which cannot be made again",
                describe(value)
            ))),
        }
    }

    /// Recreates an iterator over a dictionary or set, advanced to the position of `iterator`.
    fn resume_iteration(&mut self, iterator: &Obj<'py>) -> PyResult<u32> {
        let place = prelude::get(self.py, "place_of_iteration").call1((iterator,))?;
        if place.is_none() {
            return Err(PyNotImplementedError::new_err(
                "it leaves a loop over a container whose keys it has changed",
            ));
        }
        self.helper("resume_iteration", &items(&place).iter().collect::<Vec<_>>())
    }

    /// Fills a set and preserves its iteration order. That order depends on the set's history, so
    /// where adding the members would give another, the hash table is copied.
    fn fill_set(&mut self, set: &Obj<'py>, members: &Obj<'py>) -> PyResult<u32> {
        let py = self.py;
        let refilled = PySet::new(self.py, items(members))?;
        let is_alike = set_table::slots(&refilled) == set_table::slots(set.cast()?);
        // Objects that hash by address have no reproducible order to preserve.
        if is_alike || !self.recorder.is_constant(members) {
            return self.helper("set.update", &[set, members]);
        }
        let model = PySet::empty(py)?;
        set_table::copy_set_table(&model, set)?;
        let arguments = vec![self.operand(set)?, Operand::Constant(model.into_any().unbind())];
        let callee = Operand::Constant(prelude::get(py, "copy_set_table").unbind());
        Ok(self.push(Action::Call { callee, arguments, names: None }))
    }

    /// Gives an object its contents, through its native class, so that no override runs a second
    /// time.
    fn fill(&mut self, value: &Obj<'py>) -> PyResult<()> {
        let py = self.py;
        let class = value.get_type();
        let kind = self.recorder.kind(value);
        let base = object::native_base(&class);
        let field = |name: &str| {
            object::bind(
                &object::type_item(&base, &object::text(py, name)).unwrap_or_else(|| none(py)),
                Some(value),
                &class,
            )
        };
        let members = kind
            .is_container()
            .then(|| guard::members(value))
            .transpose()?
            .unwrap_or_else(|| none(py));
        match (kind, class_name(&base)) {
            (Kind::List, _) if !items(&members).is_empty() => {
                _ = self.call(base.getattr("extend")?, &[value, &members])?
            }
            (Kind::Set, "set") => _ = self.fill_set(value, &members)?,
            (Kind::Deque, _) => {
                _ = self.call(base.getattr("__init__")?, &[value, &members, &field("maxlen")?])?
            }
            (Kind::Dict, name) => {
                for key in items(&members) {
                    self.call(
                        base.getattr(intern!(py, "__setitem__"))?,
                        &[value, key, &object::dict_item(value, key).unwrap_or_else(|| none(py))],
                    )?;
                }
                if name == "defaultdict" {
                    self.helper(
                        "setattr",
                        &[value, intern!(py, "default_factory"), &field("default_factory")?],
                    )?;
                }
            }
            (_, "cell") => {
                if let Some(contents) = object::cell_value(value) {
                    self.helper("setattr", &[value, intern!(py, "cell_contents"), &contents])?;
                }
            }
            _ => {}
        }
        if let Some(frame) =
            value.cast::<Generator>().ok().and_then(|generator| generator.get().copy_frame(py))
        {
            let action =
                Action::Suspend { generator: self.operand(value)?, frame: self.frame(&frame)? };
            self.push(action);
        }
        self.fill_attributes(value, &class)
    }

    fn fill_attributes(&mut self, value: &Obj<'py>, class: &Bound<'py, PyType>) -> PyResult<()> {
        if let Some(dict) = object::instance_dict(value)
            .filter(|dict| guard::length(dict) != Some(0) || object::references(dict) > 2)
        {
            let action =
                Action::SetDict { owner: self.operand(value)?, dict: self.operand(&dict)? };
            self.push(action);
        }
        if value.is_instance_of::<PyBaseException>() {
            drop(self.recorder.read_callers_exception());
        }
        if !object::is_native(class)
            || object::is_function(value)
            || value.is_instance_of::<PyBaseException>()
        {
            for descriptor in items(&prelude::get(self.py, "filled_fields").call1((value,))?) {
                if let Ok(stored) = object::bind(descriptor, Some(value), class) {
                    self.call(
                        descriptor.get_type().getattr("__set__")?,
                        &[descriptor, value, &stored],
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// Whether `class` can be allocated by `base.__new__`, because no native `__new__` lies between
/// them. Mutability does not show that, since extension modules define mutable classes too.
fn is_allocated_by(class: &Bound<'_, PyType>, base: &Bound<'_, PyType>) -> bool {
    let new = object::type_item(class, intern!(class.py(), "__new__"));
    new.and_then(|new| object::c_function(&new)?.1)
        .is_none_or(|definer| base.is_subclass(&definer).unwrap_or(false))
}
