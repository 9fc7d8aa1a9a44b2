//! How to call an `OpOverload` quickly.

use pyo3::prelude::*;
use pyo3::types::PyString;

/// The C callable behind the overload's Python `__call__`, or for an ordered operator one that keeps a journal.
pub fn entry_point<'py>(overload: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    if crate::journal::is_ordered(overload)? {
        return super::scripts::journal(overload.py())?.call_method1("for_programs", (overload,));
    }
    overload.getattr("_op")
}

/// For each argument of its schema, the name if it is keyword-only.
pub fn keywords(overload: &Bound<'_, PyAny>) -> PyResult<Vec<Option<Py<PyAny>>>> {
    let keyword = |argument: PyResult<Bound<'_, PyAny>>| {
        let argument = argument?;
        let name = PyString::intern(argument.py(), &argument.getattr("name")?.extract::<String>()?);
        Ok(argument.getattr("kwarg_only")?.is_truthy()?.then(|| name.into_any().unbind()))
    };
    overload.getattr("_schema")?.getattr("arguments")?.try_iter()?.map(keyword).collect()
}

/// A context manager that the profiler shows as an operator of this name.
pub fn profiler_range<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("torch._C._profiler")?.call_method1("_RecordFunctionFast", (name,))
}
