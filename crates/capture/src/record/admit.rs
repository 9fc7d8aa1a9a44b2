//! Chooses the checks for a value that a read gave.
//!
//! It is guarded by identity, equality or type, according to its [`Kind`]. A number or string that
//! has varied between recordings becomes a tracked scalar instead of a constant.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyFrozenSet, PyInt, PyTuple};

use super::identity::is_nan;
use super::{Recorder, Widening, scalar};
use crate::guard::{self, Access, Check, GuardSource};
use crate::kind::Kind;
use crate::object::{self, Obj, items, text};

/// When a number or string that is read becomes a tracked scalar: never, once it has varied, or,
/// for a number argument under [`Widening::Inputs`], at once. Some reads are known to vary.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tracking {
    Constant,
    OnceVaried,
    Argument,
    Always,
}

impl<'py> Recorder<'py> {
    /// Adds the checks for a read's value. Returns the object that the interpreter should use: the
    /// value itself, or a copy that is or holds a tracked scalar.
    pub(super) fn guard_value(
        &mut self,
        read: u32,
        value: Obj<'py>,
        tracking: Tracking,
    ) -> Obj<'py> {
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
}
