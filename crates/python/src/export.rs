//! The bindings through which `firesteel._export` lowers calls, and makes and loads models.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use firesteel_capture::lock;
use firesteel_compiler::standalone::{self, Missing};
use firesteel_ir::Origin;
use firesteel_libtorch::shim::Pool;
use firesteel_model::{Manifest, Model, StoredVariant, Weight};
use firesteel_model_py::{Array, ExportedModel, to_python_error};
use firesteel_torch::execute::export::{Exporting, LoweredCall, Obstacle, Outcome};
use firesteel_torch::lower::Options;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::backend::Backend;

type Line = (String, u32);

fn line(origin: &Origin) -> Line {
    (origin.file.to_string(), origin.line)
}

/// Collects the Graph of a call that runs under its backend.
#[pyclass(frozen, module = "firesteel._core")]
#[derive(Default)]
pub struct Exporter(Outcome);

#[pymethods]
impl Exporter {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn backend(&self) -> Backend {
        let backend = Exporting { options: Options::default(), outcome: self.0.clone() };
        Backend { backend: Arc::new(backend), shares_programs: false }
    }

    /// The lowered call, or a reason with its line, or `None` if the backend has not run.
    fn take(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let outcome = lock(&self.0).take();
        let obstacle = match outcome {
            None => return Ok(py.None()),
            Some(Err(obstacle)) => obstacle,
            Some(Ok(call)) => match missing_kernel(&call)? {
                Some(obstacle) => obstacle,
                None => return Ok(Py::new(py, Lowered(call))?.into_any()),
            },
        };
        Ok((obstacle.reason, line(&obstacle.origin)).into_pyobject(py)?.into_any().unbind())
    }
}

fn missing_kernel(call: &LoweredCall) -> PyResult<Option<Obstacle>> {
    let graph =
        standalone::decompose(&call.graph).map_err(|fault| PyRuntimeError::new_err(fault.0))?;
    let Err(Missing { call, draws_random_numbers, origin }) = standalone::simplify(graph) else {
        return Ok(None);
    };
    let reason = match draws_random_numbers {
        true => format!("{call} draws random numbers; call `eval()` on the model, or pass them in"),
        false => format!("only PyTorch can run {call}"),
    };
    Ok(Some(Obstacle { reason, origin }))
}

/// See [`LoweredCall`].
#[pyclass(frozen, module = "firesteel._core")]
pub struct Lowered(LoweredCall);

#[pymethods]
impl Lowered {
    #[getter]
    fn inputs(&self) -> &[Option<Py<PyAny>>] {
        &self.0.inputs
    }

    #[getter]
    fn outputs(&self) -> &[Py<PyAny>] {
        &self.0.outputs
    }

    #[getter]
    fn symbols(&self) -> &[(Py<PyAny>, usize)] {
        &self.0.symbols
    }

    /// The line that needed each condition, by the condition's text.
    #[getter]
    fn conditions(&self) -> BTreeMap<String, Line> {
        self.0.conditions.iter().map(|(it, origin)| (it.to_string(), line(origin))).collect()
    }

    /// The line that last overwrites each input that is overwritten, by the input's position.
    #[getter]
    fn writes(&self) -> BTreeMap<usize, Line> {
        let graph = &self.0.graph;
        graph.writes.iter().map(|&(at, value)| (at, line(&graph.producer(value).origin))).collect()
    }

    /// The Graph's text, with the outputs at these positions.
    fn text(&self, order: Vec<usize>) -> String {
        let mut graph = self.0.graph.clone();
        graph.outputs = order.into_iter().map(|position| graph.outputs[position]).collect();
        graph.to_string()
    }
}

fn bad_json(error: serde_json::Error) -> PyErr {
    PyValueError::new_err(format!("the model cannot be stored: {error}"))
}

/// Says which sizes a stored variant serves.
#[pyclass(frozen, module = "firesteel._core")]
pub struct Variant(firesteel_model::Variant);

#[pymethods]
impl Variant {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        let stored: StoredVariant = serde_json::from_str(json).map_err(bad_json)?;
        firesteel_model::Variant::new(stored).map(Variant).map_err(to_python_error)
    }

    /// What these sizes of the inputs fail, if anything.
    fn misfit(&self, sizes: Vec<Vec<usize>>) -> Option<String> {
        let sizes: Vec<_> = sizes.iter().map(Vec::as_slice).collect();
        self.0.bind(&sizes).err().map(|misfit| misfit.to_string())
    }
}

#[pyfunction]
pub fn assemble_model<'py>(
    manifest: &str,
    weights: Vec<(String, Bound<'py, PyAny>)>,
    library: Bound<'py, PyAny>,
) -> PyResult<ExportedModel> {
    let manifest: Manifest = serde_json::from_str(manifest).map_err(bad_json)?;
    let arrays = weights.iter().map(|(name, tensor)| Array::read(&library, tensor, name));
    let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    let weights = weights.iter().zip(&arrays);
    let weights: Vec<_> =
        weights.map(|((name, _), array)| Weight { name, tensor: array.view() }).collect();
    ExportedModel::new(library, || Model::assemble(&manifest, &weights, Box::new(Pool)))
}

/// The model runs on PyTorch's threads, if this build can use them.
#[pyfunction]
pub fn load_model(path: PathBuf, library: Bound<'_, PyAny>) -> PyResult<ExportedModel> {
    ExportedModel::new(library, || match firesteel_libtorch::obstacle() {
        None => Model::load_on(path, Box::new(Pool)),
        Some(_) => Model::load(path),
    })
}
