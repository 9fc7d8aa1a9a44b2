//! The extension module `firesteel._core`, which ties the stages together.

mod backend;
mod export;
mod function;
mod logs;
mod saved;

use std::collections::BTreeMap;

use firesteel_capture::{activity, package};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

#[pyfunction]
fn counters() -> BTreeMap<&'static str, u64> {
    firesteel_capture::counters::ALL.iter().map(|(name, counter)| (*name, counter.get())).collect()
}

#[pyfunction]
fn count_backward_capture() {
    firesteel_capture::counters::BACKWARD_CAPTURES.add(1);
}

#[pyfunction]
fn engine_order(successors: Vec<Vec<usize>>, sequence_numbers: Vec<u64>) -> Vec<usize> {
    firesteel_libtorch::engine::order(&successors, &sequence_numbers)
}

#[pyfunction]
fn instruction_set() -> &'static str {
    firesteel_cpu::Target::detect().name()
}

#[pyfunction]
fn reset(py: Python<'_>) {
    firesteel_compiler::forget_kernels();
    firesteel_torch::host::release_memory(py);
    firesteel_capture::reset();
}

/// Initialises the extension: stores the loader of the package's helper modules, and checks the
/// installed PyTorch.
#[pyfunction]
fn start(loader: Bound<'_, PyAny>) -> PyResult<()> {
    let py = loader.py();
    package::set_loader(loader);
    firesteel_libtorch::load(py)?;
    if firesteel_libtorch::obstacle().is_none() { register_at_fork(py) } else { Ok(()) }
}

/// Why nothing can be compiled with this PyTorch, if so.
#[pyfunction]
fn obstacle() -> Option<&'static str> {
    firesteel_libtorch::obstacle()
}

/// The facts of this PyTorch that cannot be read directly, and are found in a slower way.
#[pyfunction]
fn slower_ways(py: Python<'_>) -> PyResult<Vec<String>> {
    if obstacle().is_some() { Ok(Vec::new()) } else { firesteel_libtorch::shim::slower_ways(py) }
}

#[pyfunction]
fn before_fork() {
    firesteel_libtorch::shim::Pool::stop_workers();
}

fn register_at_fork(py: Python<'_>) -> PyResult<()> {
    let before = wrap_pyfunction!(before_fork, py)?;
    let hooks = [
        ("before", before),
        ("after_in_child", wrap_pyfunction!(activity::enter_forked_child, py)?),
    ];
    let register = py.import("os")?.getattr_opt("register_at_fork")?;
    register.map_or(Ok(()), |register| register.call((), Some(&hooks.into_py_dict(py)?)).map(drop))
}

// The fast guards read borrowed addresses, which only the GIL keeps valid.
#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    firesteel_capture::register(module)?;
    firesteel_torch::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<backend::Backend>()?;
    module.add_class::<function::Compiled>()?;
    module.add_class::<export::Exporter>()?;
    module.add_class::<export::Lowered>()?;
    module.add_class::<export::Variant>()?;
    module.add_class::<firesteel_model_py::ExportedModel>()?;
    module.add_function(wrap_pyfunction!(export::assemble_model, module)?)?;
    module.add_function(wrap_pyfunction!(export::load_model, module)?)?;
    module.add_function(wrap_pyfunction!(function::allow_in_graph, module)?)?;
    module.add_function(wrap_pyfunction!(function::set_stance, module)?)?;
    module.add_function(wrap_pyfunction!(counters, module)?)?;
    module.add_function(wrap_pyfunction!(count_backward_capture, module)?)?;
    module.add_function(wrap_pyfunction!(engine_order, module)?)?;
    module.add_function(wrap_pyfunction!(instruction_set, module)?)?;
    module.add_function(wrap_pyfunction!(start, module)?)?;
    module.add_function(wrap_pyfunction!(obstacle, module)?)?;
    module.add_function(wrap_pyfunction!(slower_ways, module)?)?;
    module.add_function(wrap_pyfunction!(reset, module)?)?;
    module.add_function(wrap_pyfunction!(logs::enable_logs, module)?)?;
    module.add_function(wrap_pyfunction!(saved::export_recordings, module)?)?;
    module.add_function(wrap_pyfunction!(saved::set_archive, module)?)?;
    Ok(())
}
