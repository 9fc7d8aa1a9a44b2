//! The journal, which records the results of effects that cannot be undone. Code that runs again
//! gets those results instead of repeating the effects. `journal.py` implements it.
//!
//! When a run stops after such an effect, its journal becomes a dispatch mode for the *rerun*,
//! whether that is made by another cache entry, by the recorder or by plain Python.

use crate::host::effects;
use firesteel_libtorch::op_info;
use std::cell::Cell;

use firesteel_capture::trace::{Call, Observed, Trace, TraceStep};
use pyo3::intern;
use pyo3::prelude::*;

use firesteel_libtorch::helpers;
use firesteel_libtorch::private::{self, DispatchModeGuard};
use firesteel_libtorch::shim::ThreadSettings;

thread_local! {
    static RERUNS: Cell<usize> = const { Cell::new(0) };
}

/// Whether a step calls an ordered operator, that is, one with side effects.
#[derive(Clone, Copy, PartialEq)]
pub enum Ordering {
    None,
    /// The step runs code that may call one, such as a tensor subclass's or a derivative formula.
    Hidden,
    /// The step's callee is an ordered operator.
    Itself,
}

pub fn orderings(py: Python<'_>, trace: &Trace) -> PyResult<Vec<Ordering>> {
    let mut has_foreign_nodes = false;
    let mut any_is_ordered = None;
    let mut of_call = |call: &Call, step: &TraceStep| {
        let callee = call.callee.bind(py);
        if op_info::is_ordered(callee)? {
            return Ok(Ordering::Itself);
        }
        has_foreign_nodes |= call.effects.random && call.effects.may_fail && call.modes.grad;
        let mut hides_code = has_foreign_nodes && callee.eq(private::run_backward(py)?)?;
        step.visit(&mut |slot| {
            hides_code |= matches!(&trace.slots[slot], Observed::Tensor(it) if it.dtype.is_none())
        });
        if hides_code && any_is_ordered.is_none() {
            any_is_ordered =
                Some(helpers::op_info(py)?.call_method0("any_is_ordered")?.is_truthy()?);
        }
        Ok(if hides_code && any_is_ordered == Some(true) {
            Ordering::Hidden
        } else {
            Ordering::None
        })
    };
    let of_step = |step: &TraceStep| {
        if let TraceStep::Call(call) = step { of_call(call, step) } else { Ok(Ordering::None) }
    };
    trace.steps.iter().map(of_step).collect()
}

#[derive(Clone)]
pub struct Journal<'py>(pub Bound<'py, PyAny>);

impl<'py> Journal<'py> {
    /// `is_shared` says whether other threads may draw from the generators.
    pub fn new(py: Python<'py>, is_shared: bool) -> PyResult<Self> {
        effects::new_journal(py, is_shared).map(Journal)
    }

    pub fn position(&self) -> PyResult<usize> {
        self.0.getattr(intern!(self.0.py(), "position"))?.extract()
    }

    /// Whether recorded effects remain to be replayed.
    pub fn is_behind(&self) -> PyResult<bool> {
        self.0.call_method0(intern!(self.0.py(), "is_behind"))?.is_truthy()
    }

    /// Moves back to `position`, so that later effects are replayed from the journal, not run. If
    /// the generator has been rewound too (`is_wound_back`), random draws do run again.
    pub fn rewind(&self, position: usize, is_wound_back: bool) -> PyResult<()> {
        self.0.call_method1(intern!(self.0.py(), "rewind"), (position, is_wound_back)).map(drop)
    }

    /// A new journal with the entries from `position` on, ready to replay them.
    pub fn since(&self, position: usize) -> PyResult<Self> {
        self.0.call_method1(intern!(self.0.py(), "since"), (position,)).map(Journal)
    }

    pub fn around_call<R>(&self, call: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
        let _intercept = DispatchModeGuard::new(&self.0)?;
        call()
    }

    pub fn begin_rerun(&self) -> PyResult<()> {
        RERUNS.set(RERUNS.get() + self.0.call_method0("begin_rerun")?.extract::<usize>()?);
        Ok(())
    }
}

/// Whether a rerun is in progress, with effects perhaps still to be replayed. Compiled regions are
/// not used meanwhile.
pub fn is_rerunning() -> bool {
    RERUNS.get() > 0
}

/// Whether a dispatch mode other than a journal is active.
pub fn is_watched(py: Python<'_>) -> PyResult<bool> {
    Ok(ThreadSettings::now().dispatch_modes > 0
        && helpers::journal(py)?.call_method0("is_watched")?.is_truthy()?)
}

/// Ends a rerun that has caught up with the run that stopped.
pub fn end_rerun_if_caught_up(py: Python<'_>) -> PyResult<()> {
    if is_rerunning()
        && helpers::journal(py)?.call_method0("end_rerun_if_caught_up")?.is_truthy()?
    {
        RERUNS.set(RERUNS.get() - 1);
    }
    Ok(())
}

/// Makes the call of a compiled function, and ends any rerun that began in it.
pub fn scoped<R>(py: Python<'_>, call: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
    let outer = RERUNS.get();
    let result = call();
    while RERUNS.get() > outer {
        RERUNS.set(RERUNS.get() - 1);
        helpers::journal(py)?.call_method0("end_rerun")?;
    }
    result
}
