//! Version counters, by which autograd sees that a tensor's elements have changed. Views of one
//! base share a counter, and an inference tensor has none.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::offsets::VERSION_AT;
use super::{TensorRef, torch};
use crate::private;

impl<'a> TensorRef<'a> {
    /// The counter, whose offset in the tensor is `at`.
    fn counter(self, at: usize) -> Option<&'a AtomicU32> {
        let counter = self.word(at);
        // SAFETY: the tensor owns a share of its counter, whose layout `load` has checked.
        (counter != 0).then(|| unsafe { &*((counter + VERSION_AT) as *const AtomicU32) })
    }

    pub fn version(self) -> Option<u32> {
        match torch().offsets.version_counter {
            Some(at) => self.counter(at).map(|counter| counter.load(Relaxed)),
            None => self.ask(|it| Ok(it.getattr("_version").and_then(|it| it.extract()).ok())),
        }
    }

    pub fn set_version(self, version: u32) {
        match torch().offsets.version_counter {
            Some(at) => _ = self.counter(at).inspect(|counter| counter.store(version, Relaxed)),
            None if self.version().is_none() => {}
            None => self.ask(|it| {
                let autograd = private::autograd(it.py())?;
                autograd.call_method1("_unsafe_set_version_counter", ([it], [version])).map(drop)
            }),
        }
    }

    pub fn bump_version(self) {
        match torch().offsets.version_counter {
            Some(at) => _ = self.counter(at).inspect(|counter| _ = counter.fetch_add(1, Relaxed)),
            None => _ = self.version().inspect(|it| self.set_version(it.wrapping_add(1))),
        }
    }

    /// Also true if neither has a counter.
    pub fn shares_version_with(self, other: TensorRef<'_>) -> bool {
        match torch().offsets.version_counter {
            Some(at) => self.word(at) == other.word(at),
            None => self.version() == other.version() && moves_together(self, other),
        }
    }
}

/// Python cannot see which counter a tensor has, so this changes one and looks at the other.
fn moves_together(first: TensorRef<'_>, second: TensorRef<'_>) -> bool {
    // No other thread runs Python meanwhile.
    Python::attach(|_| {
        let Some(before) = first.version() else { return true };
        first.bump_version();
        let has_moved = second.version() != Some(before);
        first.set_version(before);
        has_moved
    })
}

/// Whether one of the `written` tensors shares its counter with any other of the `objects`.
pub fn share_versions(objects: &[Bound<'_, PyAny>], written: &[usize]) -> bool {
    let Some(at) = torch().offsets.version_counter else {
        return others_move(objects, written);
    };
    let address = |object| TensorRef::of(object).map(|it| it.word(at)).filter(|&it| it != 0);
    let addresses: FxHashSet<_> =
        written.iter().filter_map(|&position| address(&objects[position])).collect();
    objects.iter().filter_map(address).filter(|address| addresses.contains(address)).count()
        > addresses.len()
}

/// [`share_versions`] through Python: each written counter is moved by one, and all are read again.
fn others_move(objects: &[Bound<'_, PyAny>], written: &[usize]) -> bool {
    let tensors: Vec<_> = objects.iter().map(TensorRef::of).collect();
    let versions = || tensors.iter().map(|it| it.and_then(TensorRef::version)).collect::<Vec<_>>();
    let written: FxHashSet<_> = written.iter().copied().collect();
    let before = versions();
    let mut expected = before.clone();
    for &position in &written {
        tensors[position].inspect(|it| it.bump_version());
        expected[position] = before[position].map(|it| it.wrapping_add(1));
    }
    let after = versions();
    for &position in &written {
        if let (Some(tensor), Some(version)) = (tensors[position], before[position]) {
            tensor.set_version(version);
        }
    }
    after != expected
}
