//! Checks large guards without repeating their reads.
//!
//! Most of a model's guards lead through dictionaries that never change. CPython gives each state of each dictionary a
//! version of its own, so one word vouches for all that was found in it. A [`Route`] compares such words in the order
//! in which they were reached, which keeps every address valid, and makes only the other reads again.

use std::sync::{Arc, Mutex};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashSet;

use super::{Access, Check, Guards, Source, Values};
use crate::object::{self, Obj, id};
use crate::site::lock;

/// Fewer reads than this are as quickly made again.
const WORTHWHILE: usize = 64;

#[derive(Default)]
pub struct Shortcut(Mutex<(Option<Arc<Route>>, Vec<Sighting>)>);

/// What a read gave in the last full check, and whether that has ever differed.
#[derive(Clone, Copy, Default)]
struct Sighting {
    address: usize,
    version: Option<usize>,
    moves: bool,
    changes: bool,
}

enum Landmark {
    /// The word at this address has this value.
    Word(usize, usize),
    /// This read, which runs no Python code, gives the object at this address.
    Read(u32, usize),
    /// Nothing has replaced the object at this address as the value of this read, which is needed.
    Take(u32, usize),
}

#[derive(Default)]
struct Route {
    landmarks: Vec<Landmark>,
    /// What is left once they have been passed: the read, whether it is to be made, and the mask of its checks.
    rest: Vec<(u32, bool, u32)>,
    /// The addresses of those of [`Guards::distinct`] and [`Guards::apart`] that never move, and the other reads.
    distinct: (FxHashSet<usize>, Vec<u32>),
    apart: (FxHashSet<usize>, Vec<u32>),
}

impl Shortcut {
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
        let route = lock(&self.0).0.clone();
        if let Some(holds) = route.and_then(|route| route.follow(py, guards, roots, values)) {
            return holds;
        }
        values.clear();
        if guards.check(py, roots, values).is_err() {
            return false;
        }
        // Python code may have changed what was read before it, in which case the route would vouch for the wrong state.
        let before: Vec<_> = values.iter().map(|value| value.as_ref().and_then(object::dict_version)).collect();
        let mut again = Values::new();
        let is_steady = guards.check(py, roots, &mut again).is_ok();
        let (route, sightings) = &mut *lock(&self.0);
        let is_first = sightings.is_empty();
        sightings.resize(values.len(), Sighting::default());
        for (at, sighting) in sightings.iter_mut().enumerate().filter(|_| is_steady) {
            let (address, version) =
                (values[at].as_ref().map_or(0, id), values[at].as_ref().and_then(object::dict_version));
            sighting.moves |= address != again[at].as_ref().map_or(0, id) || !is_first && address != sighting.address;
            sighting.changes |= version != before[at] || !is_first && version != sighting.version;
            (sighting.address, sighting.version) = (address, version);
        }
        *route = is_steady.then(|| Arc::new(Route::plan(guards, needed, sightings, values)));
        true
    }
}

fn sources(access: &Access) -> impl Iterator<Item = Source> {
    let (pair, more) = match access {
        Access::Root(_) => ([None, None], &[][..]),
        Access::Item(first, second) | Access::TypeItem(first, second) | Access::Field(first, second) => {
            ([Some(*first), Some(*second)], &[][..])
        }
        Access::Index(only, _) | Access::Dict(only) | Access::Members(only) => ([Some(*only), None], &[][..]),
        Access::Call { callee, arguments, .. } => ([Some(*callee), None], &arguments[..]),
    };
    pair.into_iter().flatten().chain(more.iter().copied())
}

fn read_of(source: Source) -> Option<usize> {
    match source {
        Source::Read(read) => Some(read as usize),
        Source::Constant(_) => None,
    }
}

/// How a route comes by the value of a read.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// The words that it has compared imply it.
    Implied,
    Landmark,
    Later,
}

impl Route {
    fn plan(guards: &Guards, needed: &[u32], sightings: &[Sighting], values: &[Option<Obj<'_>>]) -> Route {
        let mut route = Route::default();
        let mut ways = Vec::with_capacity(values.len());
        let mut is_needed = vec![false; values.len()];
        let mut is_watched = vec![false; values.len()];
        let mut words: Vec<Vec<Landmark>> = values.iter().map(|_| Vec::new()).collect();
        needed.iter().for_each(|read| is_needed[*read as usize] = true);
        for (at, read) in guards.reads.iter().enumerate() {
            let is_known = |source: Source, ways: &[Way]| read_of(source).is_none_or(|read| ways[read] != Way::Later);
            let is_frozen = |read: usize| sightings[read].version.is_some() && !sightings[read].changes;
            let owner = |source: Source| read_of(source).and_then(|read| values[read].as_ref());
            let way = match read.access {
                _ if sightings[at].moves || !sources(&read.access).all(|source| is_known(source, &ways)) => Way::Later,
                Access::Item(Source::Read(dict), key) if is_frozen(dict as usize) && read_of(key).is_none() => {
                    is_watched[dict as usize] = true;
                    Way::Implied
                }
                Access::Item(_, Source::Read(_)) | Access::Members(_) | Access::Call { .. } => Way::Later,
                Access::Dict(source) => owner(source).and_then(object::dict_place).map_or(Way::Landmark, |place| {
                    words[at].push(Landmark::Word(place, sightings[at].address));
                    Way::Implied
                }),
                _ => Way::Landmark,
            };
            // A value that only an address identifies may have been freed, and another put in its place.
            let is_held = way == Way::Implied && matches!(read.access, Access::Item(..));
            let mut mask = 0;
            for (position, check) in read.checks.iter().enumerate() {
                let Some(value) = values[at].as_ref().filter(|_| way != Way::Later) else {
                    mask |= u32::from(way == Way::Later) << position.min(31);
                    continue;
                };
                match check {
                    Check::Is(other) if is_known(*other, &ways) => {}
                    Check::Equal(_) if is_held => {}
                    Check::Type(_) if is_held && object::is_native(&value.get_type()) => {}
                    Check::Type(_) => words[at].push(Landmark::Word(object::type_place(value), id(&value.get_type()))),
                    Check::Length(_) if is_held && value.is_instance_of::<PyTuple>() => {}
                    Check::Length(_) | Check::NotEmpty if is_frozen(at) => is_watched[at] = true,
                    Check::Members(_) if is_frozen(at) && value.is_exact_instance_of::<PyDict>() => {
                        is_watched[at] = true
                    }
                    _ => mask |= 1 << position.min(31),
                }
            }
            let compared =
                read.checks.iter().filter_map(|check| if let Check::Is(other) = check { Some(*other) } else { None });
            let used = sources(&read.access).filter(|_| way != Way::Implied).chain(compared.filter(|_| mask != 0));
            used.filter_map(read_of).for_each(|read| is_needed[read] = true);
            if way == Way::Later || mask != 0 {
                is_needed[at] = true;
                route.rest.push((at as u32, way == Way::Later, mask));
            }
            ways.push(way);
        }
        // A model's step evicts all this from the caches. Long runs of one kind of landmark let the misses overlap, so
        // they are sorted by how many reads lead to them.
        let (mut depths, mut landmarks) = (Vec::<usize>::new(), Vec::new());
        for (at, (words, sighting)) in words.into_iter().zip(sightings).enumerate() {
            let is_read = ways[at] == Way::Landmark;
            let above = sources(&guards.reads[at].access).filter_map(read_of).map(|read| depths[read]).max();
            let depth = above.unwrap_or(0) + usize::from(is_read);
            let version = sighting.version.filter(|_| is_watched[at]);
            let version = version.map(|version| Landmark::Word(object::version_place(sighting.address), version));
            let is_taken = ways[at] == Way::Implied && is_needed[at];
            landmarks.extend(is_read.then_some(((depth, 0), Landmark::Read(at as u32, sighting.address))));
            landmarks.extend(words.into_iter().chain(version).map(|word| ((depth, 1), word)));
            landmarks.extend(is_taken.then_some(((depth, 2), Landmark::Take(at as u32, sighting.address))));
            depths.push(depth);
        }
        landmarks.sort_by_key(|(rank, _)| *rank);
        route.landmarks = landmarks.into_iter().map(|(_, landmark)| landmark).collect();
        let split = |reads: &[u32]| {
            let (moving, fixed): (Vec<u32>, Vec<u32>) =
                reads.iter().partition(|read| ways[**read as usize] == Way::Later);
            (fixed.iter().map(|read| sightings[*read as usize].address).collect(), moving)
        };
        Route { distinct: split(&guards.distinct), apart: split(&guards.apart), ..route }
    }

    /// Whether the guards hold, or `None` if the world has changed too much for this route to tell.
    fn follow<'py>(
        &self,
        py: Python<'py>,
        guards: &Guards,
        roots: &[Option<Obj<'py>>],
        values: &mut Values<'py>,
    ) -> Option<bool> {
        values.resize_with(guards.reads.len(), || None);
        for landmark in &self.landmarks {
            match *landmark {
                Landmark::Word(address, expected) => {
                    // SAFETY: the landmarks before this one show that the object that the word is part of is alive and
                    // of the same class, and no Python code has run since.
                    let word = unsafe { *(address as *const usize) };
                    (word == expected).then_some(())?;
                }
                Landmark::Read(read, address) => {
                    let value = guards.fetch(py, &guards.reads[read as usize].access, roots, values);
                    (value.as_ref().map_or(0, id) == address).then_some(())?;
                    values[read as usize] = value;
                }
                Landmark::Take(read, address) => {
                    // SAFETY: as above, the dictionary or object that holds it has not changed.
                    values[read as usize] = unsafe { Bound::from_borrowed_ptr_or_opt(py, address as *mut PyObject) };
                }
            }
        }
        for &(at, ..) in &self.rest {
            if let (Some(Check::Tensor(guard)), Some(tensor)) =
                (guards.reads[at as usize].checks.last(), &values[at as usize])
            {
                guard.touch(tensor);
            }
        }
        for &(at, is_to_make, mask) in &self.rest {
            let read = &guards.reads[at as usize];
            if is_to_make {
                values[at as usize] = guards.fetch(py, &read.access, roots, values);
            }
            let mut checks = read.checks.iter().enumerate().filter(|(position, _)| mask >> position.min(&31) & 1 != 0);
            if !checks.all(|(_, check)| guards.holds(py, check, values[at as usize].as_ref(), values)) {
                return Some(false);
            }
        }
        let address = |read: &u32| values[*read as usize].as_ref().map_or(0, id);
        let mut seen = FxHashSet::with_capacity_and_hasher(self.distinct.1.len() * 2, Default::default());
        let is_new =
            |address| !self.distinct.0.contains(&address) && !self.apart.0.contains(&address) && seen.insert(address);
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
