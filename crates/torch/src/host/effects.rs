//! Records a running Program's random draws and ordered calls in a journal, so that a second run
//! can reuse their results instead of repeating them.
//!
//! The journal is a Python object, of the class in `python/firesteel/_torch/journal.py`.

use std::cell::RefCell;

use firesteel_capture::object::Obj;
use firesteel_libtorch::op_info::{self, OpInfo};
use firesteel_libtorch::shim::generator::{Engine, with_engine};
use firesteel_libtorch::{helpers, private};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

thread_local! {
    /// The journal of the Program that this thread is running.
    static PROGRAM_JOURNAL: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

pub fn new_journal(py: Python<'_>, is_shared: bool) -> PyResult<Obj<'_>> {
    helpers::journal(py)?.call_method1(intern!(py, "Journal"), ((), is_shared))
}

/// Whether the running Program's journal has to see its draws on an accelerator.
pub fn keeps_accelerator_draws(py: Python<'_>) -> PyResult<bool> {
    program_journal(py).map_or(Ok(false), |it| it.getattr(intern!(py, "is_shared"))?.is_truthy())
}

/// The callable for an overload: its C entry point, wrapped to keep the journal if the overload is
/// ordered or may draw random numbers.
pub fn entry_point<'py>(overload: &Obj<'py>) -> PyResult<Obj<'py>> {
    let entry_point = private::entry_point(overload)?;
    let may_draw =
        overload.getattr("namespace")?.ne("aten")? || OpInfo::of_overload(overload)?.draws;
    if !op_info::is_ordered(overload)? && !may_draw {
        return Ok(entry_point);
    }
    let journaled =
        Journaled { overload: overload.clone().unbind(), entry_point: entry_point.unbind() };
    Ok(Bound::new(overload.py(), journaled)?.into_any())
}

/// Runs a Program with `journal` as the current journal. In a nested run, effects therefore stay
/// out of the outer Program's journal.
pub fn around_program<R>(journal: Option<&Obj<'_>>, run: impl FnOnce() -> R) -> R {
    let outer = PROGRAM_JOURNAL.replace(journal.map(|journal| journal.clone().unbind()));
    let result = run();
    drop(PROGRAM_JOURNAL.replace(outer));
    result
}

fn program_journal(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    PROGRAM_JOURNAL.with_borrow(|journal| journal.as_ref().map(|journal| journal.bind(py).clone()))
}

/// The wrapper that a Program calls instead of an operator that is ordered, or may draw random
/// numbers.
#[pyclass(frozen, module = "firesteel")]
struct Journaled {
    overload: Py<PyAny>,
    entry_point: Py<PyAny>,
}

#[pymethods]
impl Journaled {
    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = args.py();
        let Some(journal) = program_journal(py) else {
            return self.entry_point.bind(py).call(args, kwargs);
        };
        let arguments =
            (&self.overload, args, kwargs.cloned().unwrap_or_else(|| PyDict::new(py)), true);
        around_program(None, || journal.call_method1(intern!(py, "perform"), arguments))
    }
}

/// A snapshot of the CPU generator's state.
#[pyclass(frozen, module = "firesteel")]
struct EngineState(Box<Engine>);

#[pymethods]
impl EngineState {
    fn new_generator<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let generator = py.import("torch")?.call_method0("Generator")?;
        with_engine(&generator, |engine| engine.clone_from(&self.0))?;
        Ok(generator)
    }
}

/// Records that the running Program has made Bernoulli draws itself, starting from this generator
/// state.
pub fn note_bernoulli(py: Python<'_>, engine: Engine) -> PyResult<()> {
    let Some(journal) = program_journal(py) else { return Ok(()) };
    journal.call_method1(intern!(py, "note_bernoulli"), (EngineState(Box::new(engine)),)).map(drop)
}
