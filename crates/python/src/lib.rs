//! The extension module `firesteel._core`, which ties the stages together.

use std::collections::BTreeMap;

use firesteel_capture::counters as tallies;
use pyo3::prelude::*;

#[pyfunction]
fn counters() -> BTreeMap<&'static str, u64> {
    tallies::ALL.iter().map(|(name, counter)| (*name, counter.get())).collect()
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(counters, module)?)
}
