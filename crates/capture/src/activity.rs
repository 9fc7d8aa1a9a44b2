//! Counts the threads that are inside the compiler. Two cases need to know that there is no other.
//!
//! After `fork`, only the forking thread survives, so a lock that another thread held stays locked
//! for ever in the child. And compiled autograd sets a process-wide hook in PyTorch's engine, which
//! would catch the backward passes of all threads.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pyo3::prelude::*;

// All of these change only under the GIL.
static ACTIVITIES: AtomicUsize = AtomicUsize::new(0);
static IS_RESERVED: AtomicBool = AtomicBool::new(false);
static MAY_HAVE_DEAD_LOCKS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static OWN_ACTIVITIES: Cell<usize> = const { Cell::new(0) };
    static HAS_RESERVED: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as inside the compiler until dropped. Meanwhile the thread may hold the
/// compiler's locks or use autograd's engine.
pub struct Activity(());

impl Activity {
    pub fn begin(py: Python<'_>) -> Self {
        wait_for_reservation(py);
        ACTIVITIES.fetch_add(1, Relaxed);
        OWN_ACTIVITIES.set(OWN_ACTIVITIES.get() + 1);
        Activity(())
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        ACTIVITIES.fetch_sub(1, Relaxed);
        OWN_ACTIVITIES.set(OWN_ACTIVITIES.get() - 1);
    }
}

/// Whether this thread is in a compiled call or backward that lies inside another.
pub fn is_nested() -> bool {
    depth() > 1
}

/// How many compiled calls and backwards this thread is inside.
pub fn depth() -> usize {
    OWN_ACTIVITIES.get()
}

fn is_another_active() -> bool {
    ACTIVITIES.load(Relaxed) > depth()
}

/// Keeps other threads out of the compiler until `end_reservation`. Returns false, and does
/// nothing, if another thread is inside or there is a reservation already.
#[pyfunction]
pub fn reserve() -> bool {
    let is_granted = !is_another_active() && !IS_RESERVED.swap(true, Relaxed);
    HAS_RESERVED.set(HAS_RESERVED.get() || is_granted);
    is_granted
}

#[pyfunction]
pub fn end_reservation() {
    HAS_RESERVED.set(false);
    IS_RESERVED.store(false, Relaxed);
}

#[pyfunction]
pub fn wait_for_reservation(py: Python<'_>) {
    while IS_RESERVED.load(Relaxed) && !HAS_RESERVED.get() {
        py.detach(|| std::thread::sleep(Duration::from_micros(50)));
    }
}

/// Whether the interpreter has more than one thread, busy or not.
#[pyfunction]
pub fn has_other_threads(_py: Python<'_>) -> bool {
    // SAFETY: the thread is attached, and the GIL keeps the first state alive.
    unsafe {
        !pyo3::ffi::PyThreadState_Next(pyo3::ffi::PyInterpreterState_ThreadHead(
            pyo3::ffi::PyInterpreterState_Get(),
        ))
        .is_null()
    }
}

/// Runs in the child after a fork, to note whether a vanished thread may have held a lock.
#[pyfunction]
pub fn enter_forked_child() {
    MAY_HAVE_DEAD_LOCKS.fetch_or(is_another_active(), Relaxed);
    IS_RESERVED.store(HAS_RESERVED.get(), Relaxed);
}

/// Whether this process was forked while another thread was inside the compiler.
pub fn may_have_dead_locks() -> bool {
    MAY_HAVE_DEAD_LOCKS.load(Relaxed)
}
