//! Fast guards: checks a large set of guards without repeating most of its reads.
//!
//! Most of a model's reads go through dictionaries and classes that never change. CPython gives
//! those version tags, so one unchanged word shows that every read through one still holds. A
//! [`CheckPlan`] compares such words in the order in which they were reached, which keeps every
//! address valid, and repeats only the other reads.

mod planner;

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use firesteel_ir::machine::{CACHE_LINE, prefetch};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::{Access, Check, GuardSource, Guards, Read, Values};
use crate::object::{self, Obj, id};
use crate::sync::lock;

/// With fewer reads than this, a full check is as fast as a check plan.
const WORTHWHILE: usize = 64;

const WORDS_AHEAD: usize = 96;

/// One entry's check plan, and the observations from which it is built.
#[derive(Default)]
pub struct FastGuards(Mutex<(Option<Arc<CheckPlan>>, Vec<Observation>)>);

/// What a read gave in the last full check. `moves` says that its address has ever differed, and
/// `changes` says the same of its version.
#[derive(Clone, Copy, Default)]
struct Observation {
    address: usize,
    version: Option<usize>,
    moves: bool,
    changes: bool,
}

/// The tests that lie behind the same number of rereads, in the order in which they run. Long runs
/// of one kind of test let cache misses overlap.
#[derive(Default)]
struct Batch {
    /// The rereads, each with the address of the object that it must give. None runs Python code.
    reads: Vec<(u32, usize)>,
    /// Addresses, each with the word that must be there.
    words: Vec<(usize, usize)>,
    /// Reads whose values are needed, each with its object's address. The tests above show that the
    /// object is still the read's value, so it is taken without a read.
    takes: Vec<(u32, usize)>,
}

/// What is left to do for a read once all batches have passed.
struct Remainder {
    read: u32,
    is_read_again: bool,
    /// One bit for each check of the read that must be made. Bit 31 covers all further checks.
    checks: u32,
}

/// The cheapest tests that show that the guards still hold. See [`planner`].
#[derive(Default)]
struct CheckPlan {
    /// The cache lines that the plan's reads load, sorted by address. They are prefetched, because
    /// one step of a model evicts them all.
    lines: Vec<usize>,
    batches: Vec<Batch>,
    rest: Vec<Remainder>,
    /// For [`Guards::distinct`], and below for [`Guards::apart`]: the addresses of the objects that
    /// are the same on every call, and the indexes of the other reads.
    distinct: (FxHashSet<usize>, Vec<u32>),
    apart: (FxHashSet<usize>, Vec<u32>),
}

impl FastGuards {
    /// Whether the guards hold. If so, `values` has at least those of the `needed` reads.
    pub fn check<'py>(
        &self,
        py: Python<'py>,
        guards: &Guards,
        needed: &[u32],
        roots: &[Option<Obj<'py>>],
        values: &mut Values<'py>,
    ) -> bool {
        if guards.reads.len() < WORTHWHILE {
            return guards.check(py, roots, values).is_ok();
        }
        let plan = lock(&self.0).0.clone();
        if let Some(holds) = plan.and_then(|plan| plan.follow(py, guards, roots, values)) {
            return holds;
        }
        values.clear();
        if guards.check(py, roots, values).is_err() {
            return false;
        }
        // A guard that calls Python code may have changed something that was read earlier, and the
        // check plan would then accept the wrong state. So check twice, and compare.
        let version = |at: usize| version_of(&guards.reads[at], values[at].as_ref()?);
        let before: Vec<_> = (0..values.len()).map(version).collect();
        let mut again = Values::new();
        let is_steady = guards.check(py, roots, &mut again).is_ok();
        let (plan, observations) = &mut *lock(&self.0);
        let is_first = observations.is_empty();
        observations.resize(values.len(), Observation::default());
        for (at, observation) in observations.iter_mut().enumerate().filter(|_| is_steady) {
            let address = values[at].as_ref().map_or(0, id);
            let version = version(at);
            observation.moves |= address != again[at].as_ref().map_or(0, id)
                || !is_first && address != observation.address;
            observation.changes |=
                version != before[at] || !is_first && version != observation.version;
            observation.address = address;
            observation.version = version;
        }
        *plan =
            is_steady.then(|| Arc::new(planner::plan(py, guards, needed, observations, values)));
        true
    }
}

/// A dictionary's version tag, or a hash of the words that a tensor's guard watches.
fn version_of(read: &Read, value: &Obj<'_>) -> Option<usize> {
    let of_tensor = read.checks.iter().rfind(|check| matches!(check, Check::Tensor(_)));
    let Some(Check::Tensor(guard)) = of_tensor else { return object::dict_version(value) };
    let mut words = Vec::new();
    guard.words(value, &mut words).then(|| FxBuildHasher.hash_one(words) as usize)
}

fn sources(access: &Access) -> impl Iterator<Item = GuardSource> {
    let (pair, more) = match access {
        Access::Root(_) => ([None, None], &[][..]),
        Access::Item(first, second)
        | Access::TypeItem(first, second)
        | Access::Field(first, second) => ([Some(*first), Some(*second)], &[][..]),
        Access::Index(only, _) | Access::Dict(only) | Access::Members(only) => {
            ([Some(*only), None], &[][..])
        }
        Access::Call { callee, arguments, .. } => ([Some(*callee), None], &arguments[..]),
    };
    pair.into_iter().flatten().chain(more.iter().copied())
}

impl CheckPlan {
    /// Computes [`Self::lines`].
    fn footprint<'py>(
        &self,
        py: Python<'py>,
        guards: &Guards,
        values: &[Option<Obj<'py>>],
    ) -> Vec<usize> {
        let mut addresses = Vec::new();
        let rereads =
            self.batches.iter().flat_map(|batch| &batch.reads).map(|(read, _)| *read as usize);
        for at in rereads.chain(self.rest.iter().map(|rest| rest.read as usize)) {
            let read = &guards.reads[at];
            let start = std::ptr::from_ref(&guards.reads[at]) as usize;
            addresses.extend([start, start + size_of_val(read) - 1]);
            let objects =
                sources(&read.access).filter_map(|source| guards.value(py, values, source));
            addresses.extend(objects.flat_map(|object| [id(object), id(object) + CACHE_LINE]));
            addresses.extend(values[at].as_ref().map(id));
        }
        addresses.iter_mut().for_each(|address| *address &= !(CACHE_LINE - 1));
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// Whether the guards hold. `None` means that the check plan is out of date, and a full check
    /// is needed.
    fn follow<'py>(
        &self,
        py: Python<'py>,
        guards: &Guards,
        roots: &[Option<Obj<'py>>],
        values: &mut Values<'py>,
    ) -> Option<bool> {
        self.lines.iter().for_each(|&line| prefetch(line as *const u8));
        values.resize_with(guards.reads.len(), || None);
        for batch in &self.batches {
            for &(read, address) in &batch.reads {
                let value = guards.fetch(py, &guards.reads[read as usize].access, roots, values);
                if value.as_ref().map_or(0, id) != address {
                    return None;
                }
                values[read as usize] = value;
            }
            for (index, &(address, expected)) in batch.words.iter().enumerate() {
                batch
                    .words
                    .get(index + WORDS_AHEAD)
                    .inspect(|(later, _)| prefetch(*later as *const u8));
                // SAFETY: the rereads and words before this one show that the object containing
                // this word is alive and of the same class, and no Python code has run since.
                if unsafe { *(address as *const usize) } != expected {
                    return None;
                }
            }
            for &(read, address) in &batch.takes {
                // SAFETY: as above, the dictionary or object that holds it has not changed.
                values[read as usize] =
                    unsafe { Bound::from_borrowed_ptr_or_opt(py, address as *mut PyObject) };
            }
        }
        for &Remainder { read: at, is_read_again, checks: mask } in &self.rest {
            let read = &guards.reads[at as usize];
            if is_read_again {
                values[at as usize] = guards.fetch(py, &read.access, roots, values);
            }
            let mut checks = read
                .checks
                .iter()
                .enumerate()
                .filter(|(position, _)| mask >> position.min(&31) & 1 != 0);
            if !checks
                .all(|(_, check)| guards.holds(py, check, values[at as usize].as_ref(), values))
            {
                return Some(false);
            }
        }
        let address = |read: &u32| values[*read as usize].as_ref().map_or(0, id);
        let mut seen =
            FxHashSet::with_capacity_and_hasher(self.distinct.1.len() * 2, Default::default());
        let is_new = |address| {
            !self.distinct.0.contains(&address)
                && !self.apart.0.contains(&address)
                && seen.insert(address)
        };
        let are_distinct = self.distinct.1.iter().map(address).all(is_new);
        Some(
            are_distinct
                && self
                    .apart
                    .1
                    .iter()
                    .map(address)
                    .all(|address| !self.distinct.0.contains(&address) && !seen.contains(&address)),
        )
    }
}
