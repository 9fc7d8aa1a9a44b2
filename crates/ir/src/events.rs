//! What the logs say of the compiler's own work: which compilation a line belongs to, and how long each phase takes.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

/// Names one recorded segment and all that is compiled from it. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompileId(pub u32);

static LAST: AtomicU32 = AtomicU32::new(0);

thread_local!(static CURRENT: Cell<CompileId> = const { Cell::new(CompileId(0)) });

impl CompileId {
    pub fn fresh() -> Self {
        CompileId(LAST.fetch_add(1, Relaxed) + 1)
    }

    /// The one that [`Self::fresh`] is about to give.
    pub fn upcoming() -> Self {
        CompileId(LAST.load(Relaxed) + 1)
    }

    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Makes it this thread's current one until the result is dropped.
    pub fn enter(self) -> CompileScope {
        CompileScope(CURRENT.replace(self))
    }
}

#[must_use]
pub struct CompileScope(CompileId);

impl Drop for CompileScope {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// Logs its own length, under its stage's name, when it is dropped.
#[must_use]
pub struct Phase {
    stage: &'static str,
    name: &'static str,
    start: Instant,
    /// The size of the form that it works on.
    pub nodes: usize,
}

impl Phase {
    pub fn begin(stage: &'static str, name: &'static str, nodes: usize) -> Self {
        Phase { stage, name, start: Instant::now(), nodes }
    }
}

impl Drop for Phase {
    fn drop(&mut self) {
        let milliseconds = self.start.elapsed().as_secs_f64() * 1e3;
        log::info!(target: self.stage, "{} took {milliseconds:.3} ms for {} nodes", self.name, self.nodes);
    }
}
