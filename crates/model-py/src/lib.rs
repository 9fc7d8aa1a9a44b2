//! An exported model as a Python object. `firesteel` and `firesteel_runtime` share it, and each
//! gives it an *array library*: a Python object with two functions.
//!
//! - `read(value, name)` gives a contiguous array with the elements of `value`, the name of its dtype,
//!   its sizes and its address. It raises if `value` is no array.
//! - `wrap(memory, dtype, sizes)` gives an array on an object that has the buffer protocol.

mod arguments;
mod results;

use std::path::PathBuf;

use firesteel_model::{Error, Model, TensorView, dtype_named};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyOSError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

pub fn to_python_error(error: Error) -> PyErr {
    match &error {
        Error::Io { path, source } => match source.raw_os_error() {
            Some(code) if cfg!(unix) => {
                let text = source.to_string().replace(&format!(" (os error {code})"), "");
                PyOSError::new_err((code, text, path.clone().into_os_string()))
            }
            _ => std::io::Error::new(source.kind(), error.to_string()).into(),
        },
        Error::Type(_) => PyTypeError::new_err(error.to_string()),
        Error::Index => PyIndexError::new_err(error.to_string()),
        Error::Memory { .. } => PyMemoryError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// An array that the library has read.
pub struct Array<'py> {
    _owner: Bound<'py, PyAny>,
    dtype: firesteel_model::DType,
    sizes: Vec<usize>,
    address: usize,
}

impl<'py> Array<'py> {
    pub fn read(
        library: &Bound<'py, PyAny>,
        value: &Bound<'py, PyAny>,
        name: &str,
    ) -> PyResult<Self> {
        let (owner, dtype, sizes, address): (_, String, _, _) =
            library.call_method1("read", (value, name))?.extract()?;
        let dtype = dtype_named(&dtype).ok_or_else(|| {
            PyTypeError::new_err(format!("{name} is {dtype}, which no model takes"))
        })?;
        Ok(Array { _owner: owner, dtype, sizes, address })
    }

    pub fn view(&self) -> TensorView<'_> {
        let bytes = match TensorView::byte_count(self.dtype, &self.sizes) {
            // SAFETY: the library vouches for the address, and the owner keeps the memory alive.
            Some(count @ 1..) => unsafe {
                std::slice::from_raw_parts(self.address as *const u8, count)
            },
            _ => &[],
        };
        TensorView { dtype: self.dtype, sizes: &self.sizes, bytes }
    }
}

/// An exported model. Call it as the original was called.
#[pyclass(frozen, weakref)]
pub struct ExportedModel {
    model: Model,
    library: Py<PyAny>,
    classes: results::Classes,
}

impl ExportedModel {
    /// Runs `make` without the GIL.
    pub fn new(
        library: Bound<'_, PyAny>,
        make: impl FnOnce() -> Result<Model, Error> + Send,
    ) -> PyResult<Self> {
        let model = library.py().detach(make).map_err(to_python_error)?;
        let classes = results::Classes::new(library.py());
        Ok(ExportedModel { model, library: library.unbind(), classes })
    }
}

#[pymethods]
impl ExportedModel {
    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let library = self.library.bind(args.py());
        let signature = self.model.signature();
        let values = arguments::flatten(signature, args, kwargs)?;
        let arrays = values.iter().zip(&signature.inputs);
        let arrays = arrays.map(|(value, input)| Array::read(library, value, &input.name));
        let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
        let views: Vec<_> = arrays.iter().map(Array::view).collect();
        let tensors = args.py().detach(|| self.model.run(&views)).map_err(to_python_error)?;
        let arrays = tensors.into_iter().map(|tensor| results::wrap(library, tensor));
        self.classes.nest(args.py(), &signature.result, &arrays.collect::<PyResult<Vec<_>>>()?)
    }

    /// Give the buffers that calls overwrite, such as a key-value cache, their exported values.
    fn reset(&self, py: Python<'_>) {
        py.detach(|| self.model.reset());
    }

    /// Write the model to a file, atomically. Its state is written as it was exported.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.model.save(path)).map_err(to_python_error)
    }

    fn __str__(&self, py: Python<'_>) -> String {
        py.detach(|| self.model.to_string())
    }
}
