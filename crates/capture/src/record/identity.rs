//! Records the `is` operator.
//!
//! Guards on values and classes do not fix its result, since equal values may or may not be one
//! object. Tracked scalars are copies, too, so identity is decided and guarded on their originals.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use smallvec::SmallVec;

use super::{Outcome, Recorder, Use};
use crate::guard::{self, Access, Check, GuardSource};
use crate::kind::Kind;
use crate::object::{Obj, boolean, id, items};
use crate::prelude;

/// The ints of which CPython has only one object each.
const SHARED_INTS: std::ops::RangeInclusive<i64> = -5..=256;

/// Where a number, a string or a tuple came from.
pub(super) struct Provenance<'py> {
    /// The object that the interpreter was given, which may be a tracked scalar.
    given: Obj<'py>,
    original: Obj<'py>,
    reads: SmallVec<[u32; 1]>,
}

pub(super) fn is_nan(value: &Obj<'_>) -> bool {
    value.cast::<PyFloat>().is_ok_and(|float| float.value().is_nan())
}

fn is_shared_int(value: &Obj<'_>) -> bool {
    value.is_instance_of::<PyInt>()
        && value.extract().is_ok_and(|value| SHARED_INTS.contains(&value))
}

impl<'py> Recorder<'py> {
    pub(super) fn note_provenance(&mut self, read: u32, original: &Obj<'py>, given: &Obj<'py>) {
        let new = || Provenance {
            given: given.clone(),
            original: original.clone(),
            reads: SmallVec::new(),
        };
        self.reads.provenances.entry(id(given)).or_insert_with(new).reads.push(read);
    }

    /// Evaluates `left is right`, and guards whatever the result depends on.
    pub(super) fn is_same(&mut self, left: &Obj<'py>, right: &Obj<'py>) -> Outcome<'py, bool> {
        if !left.get_type().is(right.get_type()) {
            return Ok(false);
        }
        // Prelude code follows `is` with `==`, so there identity matters only for a NaN.
        let may_be_nan =
            |value: &Obj<'py>| value.is_instance_of::<PyFloat>() && self.is_tracked(value);
        let is_identity_seen = !self.control.is_in_prelude
            || is_nan(left)
            || is_nan(right)
            || may_be_nan(left) && may_be_nan(right);
        if is_identity_seen && let Some(answer) = self.guard_identity(left, right) {
            return Ok(answer);
        }
        if left.is(right) {
            return Ok(true);
        }
        if self.kind(left).is_atom() && (self.is_tracked(left) || self.is_tracked(right)) {
            return self.is_same_as_computed(left, right);
        }
        // A tuple copied to hold tracked scalars has lost its identity, and its original may have
        // been shared. So compare the items.
        if self.is_copy_of_tuple(left) || self.is_copy_of_tuple(right) {
            for (left, right) in items(left).iter().zip(items(right)) {
                if !self.is_same(left, right)? {
                    return Ok(false);
                }
            }
            return Ok(items(left).len() == items(right).len());
        }
        if self.is_outside(left) && self.is_outside(right) {
            self.distinguish(left);
            self.distinguish(right);
        }
        Ok(false)
    }

    fn is_same_as_computed(&mut self, left: &Obj<'py>, right: &Obj<'py>) -> Outcome<'py, bool> {
        if self.kind(left) != Kind::Number {
            self.specialise_for([left, right], Use::Compare)?;
        }
        let are_equal = self.arithmetic("operator.eq", &[left, right])?.is_truthy()?;
        if !are_equal || self.control.is_in_prelude || self.kind(left) == Kind::Text {
            return Ok(are_equal);
        }
        self.specialise(left)?;
        Ok(is_shared_int(left))
    }

    /// For two values that were read or are constants, guards whether they are one object. `None`
    /// for any others.
    fn guard_identity(&mut self, left: &Obj<'py>, right: &Obj<'py>) -> Option<bool> {
        let is_read = |value| self.reads.provenances.contains_key(&id(value));
        let is_tracked = |value| {
            self.reads.provenances.get(&id(value)).is_some_and(|it| !it.original.is(&it.given))
        };
        let [were_read, are_tracked] = [[left, right].map(is_read), [left, right].map(is_tracked)];
        let is_known =
            (were_read[0] || self.is_constant(left)) && (were_read[1] || self.is_constant(right));
        if !is_known || were_read == [false; 2] {
            return None;
        }
        let has_tracked = are_tracked.contains(&true);
        if has_tracked && left.is(right) {
            return Some(true);
        } else if !has_tracked && (is_shared_int(left) || !guard::equal(left, right)) {
            return Some(left.is(right));
        }
        let [(left_source, left), (right_source, right)] =
            [left, right].map(|value| self.identity_source(value));
        let answer = left.is(right);
        if has_tracked {
            let callee = self.constant(&prelude::get(self.py, "operator.is_"));
            let access =
                Access::Call { callee, arguments: [left_source, right_source].into(), names: None };
            self.read_fixed(access, boolean(self.py, answer));
        }
        Some(answer)
    }

    /// The guard source of the original object that `value` stands for, and that object.
    fn identity_source(&mut self, value: &Obj<'py>) -> (GuardSource, Obj<'py>) {
        let (reads, original) = match self.reads.provenances.get(&id(value)) {
            Some(it) if !it.original.is(value) => {
                return (GuardSource::Read(it.reads[0]), it.original.clone());
            }
            Some(it) => (it.reads.clone(), it.original.clone()),
            None => (SmallVec::new(), value.clone()),
        };
        // The value may have come from any of these reads or from a constant in the code, so guard
        // the identity of them all.
        let constant = self.constant(&original);
        for read in reads {
            if !self.reads.guards.reads[read as usize]
                .checks
                .iter()
                .any(|check| matches!(check, Check::Is(_)))
            {
                self.require(read, Check::Is(constant));
            }
        }
        (constant, original)
    }
}
