//! The extension module `firesteel_runtime._core`.

use std::path::PathBuf;

use firesteel_model::Model;
use firesteel_model_py::ExportedModel;
use pyo3::prelude::*;

#[pyfunction]
fn load(
    path: PathBuf,
    threads: Option<usize>,
    library: Bound<'_, PyAny>,
) -> PyResult<ExportedModel> {
    ExportedModel::new(library, || match threads {
        Some(count) => Model::load_with_threads(path, count),
        None => Model::load(path),
    })
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<ExportedModel>()?;
    module.add_function(wrap_pyfunction!(load, module)?)
}
