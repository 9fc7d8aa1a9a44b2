//! What the recorder knows of a value: its [`Kind`], and whether it is outside or a constant.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{ObjectInfo, Recorder};
use crate::guard::GuardSource;
use crate::kind::Kind;
use crate::object::{self, Obj, id, items};
use crate::prelude;

/// Tuples are walked recursively, so the depth is limited to protect the stack.
const NESTING_LIMIT: usize = 200;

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

    pub(super) fn outside(&self, value: &Obj<'py>) -> Option<(u32, &ObjectInfo<'py>)> {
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

    pub(super) fn nested<T>(&mut self, walk: impl FnOnce(&mut Self) -> T) -> Option<T> {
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
}
