//! Direct access to the Mersenne Twister state inside a CPU generator, under the generator's own
//! mutex. The state's offset is found by seeding a sample generator and searching for the seed.

use std::ffi::c_void;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::symbols::{Mangled, or_slower_way};
use super::torch;

pub const WORDS: usize = 624;

/// The byte offset of a `GeneratorImpl`'s mutex, which follows the vtable pointer and the reference
/// count.
const MUTEX_AT: usize = 16;
/// Between the mutex and the engine lie a device, dispatch keys and a Python object.
const GAP: usize = 24;
/// The sizes of `std::mutex` on Linux for x86-64 and for Arm, on macOS, and on Windows.
const MUTEX_SIZES: [usize; 4] = [40, 48, 64, 80];
/// The functions behind `std::mutex`.
const LOCK: Mangled = Mangled { itanium: "pthread_mutex_lock", msvc: "_Mtx_lock" };
const UNLOCK: Mangled = Mangled { itanium: "pthread_mutex_unlock", msvc: "_Mtx_unlock" };

/// `at::mt19937_data_pod`.
#[repr(C)]
#[derive(Clone)]
pub struct Engine {
    pub seed: u64,
    /// The number of unused words, plus one.
    pub left: i32,
    is_seeded: bool,
    pub next: u32,
    pub words: [u32; WORDS],
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    engine_at: usize,
    lock: unsafe extern "C" fn(*mut c_void) -> i32,
    unlock: unsafe extern "C" fn(*mut c_void) -> i32,
}

pub(super) fn layout(py: Python<'_>) -> PyResult<Option<Layout>> {
    static LAYOUT: PyOnceLock<Option<Layout>> = PyOnceLock::new();
    let libraries = &torch().libraries;
    // SAFETY: each takes the address of a mutex, and returns a status.
    let with_functions = |engine_at| unsafe {
        let lock = libraries.cpp_function(LOCK)?;
        Some(Layout { engine_at, lock, unlock: libraries.cpp_function(UNLOCK)? })
    };
    let find = || {
        let layout = find_engine(py)?.and_then(with_functions);
        Ok(or_slower_way("the random generator's state", layout))
    };
    LAYOUT.get_or_try_init(py, find).copied()
}

fn address(generator: &Bound<'_, PyAny>) -> PyResult<usize> {
    generator.getattr(intern!(generator.py(), "_cdata"))?.extract()
}

/// Finds the engine's byte offset in a generator, by looking for a known seed and the first state
/// word that follows from it.
fn find_engine(py: Python<'_>) -> PyResult<Option<usize>> {
    const SEED: u64 = 0x1234_5678_9ABC_DEF1;
    let generator =
        py.import("torch")?.call_method0("Generator")?.call_method1("manual_seed", (SEED,))?;
    let start = address(&generator)?;
    let is_engine = |at: &usize| {
        // SAFETY: the object is alive and holds an engine of thousands of bytes, of which only the
        // start is read.
        let (seed, first_word) = unsafe {
            let engine = (start + at) as *const Engine;
            ((*engine).seed, (*engine).words[0])
        };
        seed == SEED && first_word == SEED as u32
    };
    Ok(MUTEX_SIZES.map(|size| MUTEX_AT + size + GAP).into_iter().find(is_engine))
}

/// Runs `work`, which must neither panic nor call Python, while no other thread can draw from a CPU
/// generator. `None` if this PyTorch lays out its generators in another way.
pub fn with_engine<R>(
    generator: &Bound<'_, PyAny>,
    work: impl FnOnce(&mut Engine) -> R,
) -> PyResult<Option<R>> {
    let Some(Layout { engine_at, lock, unlock }) = layout(generator.py())? else { return Ok(None) };
    let start = address(generator)?;
    // SAFETY: the generator is alive, and its mutex makes the reference to its engine the only one
    // in use.
    unsafe {
        lock((start + MUTEX_AT) as *mut c_void);
        let result = work(&mut *((start + engine_at) as *mut Engine));
        unlock((start + MUTEX_AT) as *mut c_void);
        Ok(Some(result))
    }
}
