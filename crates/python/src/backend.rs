//! Backends by name.

use std::sync::Arc;

use firesteel_capture::trace;
use firesteel_torch::replay::Eager;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pyclass(frozen, module = "firesteel._core")]
pub struct Backend(pub Arc<dyn trace::Backend>);

#[pymethods]
impl Backend {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        Ok(Backend(match name {
            "eager" | "aot_eager" | "native" => Arc::new(Eager),
            _ => return Err(PyValueError::new_err(format!("unknown backend {name:?}"))),
        }))
    }
}
