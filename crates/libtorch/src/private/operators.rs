//! The operators of `torch.ops`: their schemas, their entry points, and the kernels that Python has
//! registered.

use firesteel_capture::object::Obj;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PySet, PyString, PyTuple};

use super::*;
use crate::device;

/// The `OpOverload` for a name such as `aten::add.Tensor`.
pub fn operator<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let (namespace, name) = name.split_once("::").unwrap_or(("aten", name));
    let (name, overload) = name.split_once('.').unwrap_or((name, "default"));
    py.import("torch")?.getattr("ops")?.getattr(namespace)?.getattr(name)?.getattr(overload)
}

/// The C callable behind an overload's Python `__call__`.
pub fn entry_point<'py>(overload: &Obj<'py>) -> PyResult<Obj<'py>> {
    overload.getattr("_op")
}

/// For each argument in the overload's schema, its name if it is keyword-only.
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

pub fn count_python_kernels(py: Python<'_>) -> PyResult<usize> {
    python_kernels(py)?.len()
}

pub fn has_python_kernel(py: Python<'_>, name: &str) -> PyResult<bool> {
    python_kernels(py)?.contains(name)
}

/// A number that changes when a library which may register kernels is imported or loaded.
pub fn count_libraries(py: Python<'_>) -> PyResult<usize> {
    static TABLES: PyOnceLock<[Py<PyAny>; 2]> = PyOnceLock::new();
    let tables = TABLES.get_or_try_init(py, || {
        let loaded = py.import("torch")?.getattr("ops")?.getattr("loaded_libraries")?;
        PyResult::Ok([py.import("sys")?.getattr("modules")?.unbind(), loaded.unbind()])
    })?;
    Ok(tables[0].bind(py).len()? + tables[1].bind(py).len()?)
}

/// Whether compiled code would bypass a kernel under this dispatch key.
fn is_reached(key: &str) -> bool {
    let backend = key.trim_start_matches("Autograd").trim_start_matches("Autocast");
    matches!(key, "Autograd" | "CompositeExplicitAutograd")
        || backend != "Meta" && device::KINDS.iter().any(|kind| kind.2 == backend)
}

/// Whether an overload of ATen has a C++ kernel from outside PyTorch's source tree.
pub fn has_foreign_kernel(py: Python<'_>, name: &str) -> PyResult<bool> {
    let dump = core(py)?.call_method1("_dispatch_dump", (name,))?;
    // A line reads `CPU: registered at /pytorch/build/aten/src/ATen/RegisterCPU.cpp:12 :: ...`.
    let mut lines =
        dump.extract::<&str>()?.lines().filter_map(|it| it.split_once(": registered at "));
    Ok(lines.any(|(key, place)| {
        let key = key.trim_end_matches("[alias]");
        // Whoever adds a kind of device supplies its kernels.
        let is_added = key.ends_with("PrivateUse1") || key.ends_with("XPU");
        let is_python = place.contains(".py:") || place.starts_with("/dev/null");
        let is_stock = place.contains("ATen") || place.contains("VariableType");
        is_reached(key) && !is_added && !is_python && !is_stock
    }))
}

/// The kernels that the user has written in Python for ATen's overloads, named as
/// `aten/add.Tensor/CPU`.
pub fn overridden_operators(py: Python<'_>) -> PyResult<Vec<String>> {
    let its_own = own_python_kernels(py)?;
    let mut names = Vec::new();
    for kernel in python_kernels(py)?.try_iter()? {
        let kernel = kernel?;
        let parts =
            kernel.extract::<&str>()?.strip_prefix("aten/").and_then(|rest| rest.split_once('/'));
        if parts.is_some_and(|(_, key)| is_reached(key)) && !its_own.contains(&kernel)? {
            names.push(kernel.to_string());
        }
    }
    names.sort();
    Ok(names)
}

/// The Python kernels that PyTorch itself registers over ATen's. The name of their table depends on
/// the release.
fn own_python_kernels(py: Python<'_>) -> PyResult<Bound<'_, PySet>> {
    let registry =
        py.import("sys")?.getattr("modules")?.call_method1("get", ("torch._native.registry",))?;
    let kernels = PySet::empty(py)?;
    for table in ["_override_libs", "_aten_override_libs"] {
        let Some(libraries) = registry.getattr_opt(table)? else { continue };
        for library in libraries.call_method0("values")?.try_iter()? {
            kernels.call_method1("update", (library?.getattr("_op_impls")?,))?;
        }
    }
    Ok(kernels)
}

/// The library of a `torch.ops` operator, or `None` for any other callable.
pub fn operator_library(callee: &Obj<'_>) -> PyResult<Option<String>> {
    let py = callee.py();
    if !callee.is_instance(overload_type(py)?)? && !callee.is_instance(packet_type(py)?)? {
        return Ok(None);
    }
    Ok(callee.str()?.to_str()?.split('.').next().map(String::from))
}

/// Whether `operator` is `aten._print`, ATen's only ordered operator.
pub fn is_print(operator: &Obj<'_>) -> bool {
    operator.to_string().starts_with("aten._print")
}

pub fn schema<'py>(overload: &Obj<'py>) -> PyResult<Obj<'py>> {
    overload.getattr("_schema")
}

/// Runs the kernel that defines an operator in terms of others.
pub fn run_composite<'py>(
    overload: &Obj<'py>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Obj<'py>> {
    let args: Vec<_> = [composite_key(overload.py())?.clone()].into_iter().chain(args).collect();
    overload.call_method("_op_dk", PyTuple::new(overload.py(), args)?, kwargs)
}
