//! Private access to the autograd engine, its nodes and their saved tensors.

use firesteel_capture::object::Obj;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::*;
use crate::device;

/// A scope guard that turns off saved-tensor hooks, autocast's cache, compiled autograd, and the
/// engine's worker threads for accelerators. Dropping it restores them.
pub struct IsolatedAutograd<'py> {
    was_tracing: Obj<'py>,
    was_caching: Obj<'py>,
    compiler: Obj<'py>,
    had_threads: Option<Obj<'py>>,
}

impl<'py> IsolatedAutograd<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let was_caching = core(py)?.call_method0(intern!(py, "is_autocast_cache_enabled"))?;
        core(py)?.call_method1(intern!(py, "set_autocast_cache_enabled"), (false,))?;
        let was_tracing =
            autograd(py)?.call_method1(intern!(py, "_saved_tensors_hooks_set_tracing"), (true,))?;
        let compiler = set_compiler(py)?.call1((py.None(), false))?;
        let had_threads = device::has_accelerators()
            .then(|| core(py)?.call_method0("_is_multithreading_enabled"));
        let had_threads = had_threads.transpose()?;
        had_threads.iter().try_for_each(|_| {
            core(py)?.call_method1("_set_multithreading_enabled", (false,)).map(drop)
        })?;
        Ok(IsolatedAutograd { was_tracing, was_caching, compiler, had_threads })
    }

    fn restore(&self, py: Python<'py>) -> PyResult<()> {
        self.had_threads.iter().try_for_each(|had| {
            core(py)?.call_method1("_set_multithreading_enabled", (had,)).map(drop)
        })?;
        set_compiler(py)?.call1(self.compiler.cast::<PyTuple>()?)?;
        core(py)?.call_method1(intern!(py, "set_autocast_cache_enabled"), (&self.was_caching,))?;
        autograd(py)?
            .call_method1(intern!(py, "_saved_tensors_hooks_set_tracing"), (&self.was_tracing,))
            .map(drop)
    }
}

impl Drop for IsolatedAutograd<'_> {
    fn drop(&mut self) {
        let py = self.was_tracing.py();
        self.restore(py).unwrap_or_else(|error| error.write_unraisable(py, None));
    }
}

pub fn has_saved_tensor_hooks(py: Python<'_>) -> PyResult<bool> {
    Ok(!top_hooks(py)?.call1((true,))?.is_none())
}

/// Whether either run of a non-reentrant checkpoint is collecting what autograd saves.
pub fn is_in_checkpoint(py: Python<'_>) -> PyResult<bool> {
    Ok(has_saved_tensor_hooks(py)?
        && crate::helpers::eager_checkpoint(py)?.call_method0("is_inside")?.is_truthy()?)
}

/// Whether this is the second run of a non-reentrant checkpoint.
pub fn is_recomputing(py: Python<'_>) -> PyResult<bool> {
    Ok(is_in_checkpoint(py)?
        && crate::helpers::eager_checkpoint(py)?.call_method0("is_in_second_run")?.is_truthy()?)
}

/// Whether the running backward was given `inputs`, and so may skip some nodes of its graph.
pub fn is_partial_pass(py: Python<'_>) -> PyResult<bool> {
    Ok(!runs_whole_graph(py)?.call0()?.is_truthy()?)
}

/// For each input of a running node, whether the pass needs its gradient.
pub fn needed_inputs(node: &Obj<'_>) -> PyResult<Vec<bool>> {
    let py = node.py();
    let edges: Vec<(Obj<'_>, usize)> = node.getattr(intern!(py, "next_functions"))?.extract()?;
    // The engine refuses to answer for a leaf that `autograd.grad` was asked about.
    let is_needed =
        |next: &Obj<'_>| will_run_node(py)?.call1((next,)).map_or(Ok(true), |it| it.is_truthy());
    edges.iter().map(|(next, _)| if next.is_none() { Ok(false) } else { is_needed(next) }).collect()
}

/// A node's saved tensors, read without the usual version check. `None` for a freed tensor.
pub fn unchecked_saved<'py>(node: &Obj<'py>) -> PyResult<Vec<Option<Obj<'py>>>> {
    let saved = node.getattr("_raw_saved_tensors")?;
    saved.try_iter()?.map(|tensor| Ok(tensor?.getattr("data")?.extract()?)).collect()
}

/// Runs `work` under saved-tensor hooks that clone what autograd saves, so that later in-place
/// writes do no harm. Leaves that require a gradient, and their views, are not cloned.
pub fn saving_copies<R>(py: Python<'_>, work: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
    push_hooks(py)?
        .call1((wrap_pyfunction!(copy_unless_leaf, py)?, wrap_pyfunction!(identity, py)?))?;
    let outcome = work();
    pop_hooks(py)?.call0()?;
    outcome
}

pub fn has_no_saved_tensor_hooks(py: Python<'_>) -> PyResult<bool> {
    Ok(top_hooks(py)?.call1((true,))?.is_none())
}

/// Makes a Python node forget the elements and versions of its saved tensors from `first` on. Each
/// then unpacks as an empty tensor with the same history.
pub fn keep_only_histories(node: &Obj<'_>, first: usize) -> PyResult<()> {
    let py = node.py();
    let hooks = (wrap_pyfunction!(emptied, py)?, wrap_pyfunction!(identity, py)?);
    for saved in node.getattr("_raw_saved_tensors")?.try_iter()?.skip(first) {
        saved?.call_method1("register_hooks", &hooks)?;
    }
    Ok(())
}

#[pyfunction]
fn emptied<'py>(tensor: &Obj<'py>) -> PyResult<Obj<'py>> {
    tensor.call_method1("new_empty", (0,))
}

#[pyfunction]
fn copy_unless_leaf<'py>(tensor: &Obj<'py>) -> PyResult<Obj<'py>> {
    let owner = base(tensor)?.unwrap_or_else(|| tensor.clone());
    let is_leaf =
        owner.getattr("is_leaf")?.is_truthy()? && owner.getattr("requires_grad")?.is_truthy()?;
    let alias = tensor.call_method0("detach")?;
    if is_leaf { Ok(alias) } else { alias.call_method0("clone") }
}

#[pyfunction]
fn identity(object: Obj<'_>) -> Obj<'_> {
    object
}

/// Whether `error` is the exception with which `checkpoint` stops a recomputation early, once all
/// that the backward needs has been saved.
pub fn ends_recomputation(py: Python<'_>, error: &PyErr) -> bool {
    error.get_type(py).name().is_ok_and(|name| name == "_StopRecomputationError")
}

/// Whether the running backward was asked to retain its graph.
pub fn is_graph_kept(py: Python<'_>) -> PyResult<bool> {
    keeps_graph(py)?.call0()?.is_truthy()
}

/// The base of `tensor`, if autograd treats it as a view.
pub fn base<'py>(tensor: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
    tensor.getattr(intern!(tensor.py(), "_base")).map(|base| (!base.is_none()).then_some(base))
}

/// The sizes and dtype of the gradient that an autograd node takes at this position.
pub fn gradient_form<'py>(node: &Obj<'py>, position: usize) -> PyResult<(Obj<'py>, Obj<'py>)> {
    let metadata = node.getattr("_input_metadata")?.get_item(position)?;
    Ok((metadata.getattr("shape")?, metadata.getattr("dtype")?))
}

pub fn sequence_number(node: &Obj<'_>) -> u64 {
    node.call_method0(intern!(node.py(), "_sequence_nr"))
        .and_then(|number| number.extract())
        .unwrap_or(0)
}

/// The sequence number that this thread's next autograd node will get.
pub fn next_sequence_number(py: Python<'_>) -> PyResult<u64> {
    peek_sequence_number(py)?.call0()?.extract()
}

/// The sequence number of the autograd node that the engine is running, if any.
pub fn running_sequence_number(py: Python<'_>) -> PyResult<Option<u64>> {
    running_node(py)?.call0().map(|node| (!node.is_none()).then(|| sequence_number(&node)))
}

/// Whether a node belongs to an `autograd.Function` that lowering cannot have admitted. It admits
/// custom operators' derivative formulas, and `Function`s whose forward the recorder has inlined.
pub fn is_python_node(node: &Obj<'_>) -> PyResult<bool> {
    if !node.is_instance(function_base(node.py())?)? {
        return Ok(false);
    }
    let is_formula = node.get_type().name()?.to_str()?.starts_with("GeneratedBackwardFor_");
    Ok(!is_formula && !node.getattr("_forward_cls")?.hasattr("_firesteel_inlined")?)
}

/// Whether an autograd node keeps tensors, which its first run frees.
pub fn saves_tensors(node: &Obj<'_>) -> PyResult<bool> {
    Ok(is_write_to_view(node)?
        || node.dir()?.iter().any(|name| name.to_string().starts_with("_raw_saved_")))
}

/// Whether `node` is a `CopySlices`, which an in-place write to a view creates. Without
/// `retain_graph` such a node can run only once, even if it has saved nothing.
pub fn is_write_to_view(node: &Obj<'_>) -> PyResult<bool> {
    Ok(node.get_type().name()? == "CopySlices")
}

/// Reads the saved tensors of autograd nodes without unpacking them. Caches the names of the
/// `_raw_saved_*` attributes for each class of node.
#[derive(Default)]
pub struct SavedTensors(rustc_hash::FxHashMap<usize, Vec<Py<pyo3::types::PyString>>>);

impl SavedTensors {
    pub fn of<'py>(&mut self, node: &Obj<'py>) -> PyResult<Vec<Obj<'py>>> {
        let py = node.py();
        let class = node.get_type_ptr() as usize;
        // A `CopySlices` node wraps the node of the in-place operator, which holds the tensors.
        if let Some(inner) =
            node.getattr_opt(intern!(py, "_wrapped_node"))?.filter(|inner| !inner.is_none())
        {
            return self.of(&inner);
        }
        if let std::collections::hash_map::Entry::Vacant(entry) = self.0.entry(class) {
            let names =
                node.dir()?.into_iter().filter(|name| name.to_string().starts_with("_raw_saved_"));
            entry
                .insert(names.map(|name| Ok(name.cast_into()?.unbind())).collect::<PyResult<_>>()?);
        }
        let mut tensors = Vec::new();
        // Reading a list that a backward has freed raises, so errors are skipped.
        for saved in self.0[&class].iter().flat_map(|name| node.getattr(name)) {
            let saved = saved
                .cast::<pyo3::types::PyTuple>()
                .map_or_else(|_| vec![saved.clone()], |list| list.iter().collect());
            tensors.extend(
                saved
                    .iter()
                    .flat_map(|it| it.getattr(intern!(py, "data")))
                    .filter(|it| !it.is_none()),
            );
        }
        Ok(tensors)
    }
}

/// Defines an `autograd.Function`, and gives its `apply` without the Python wrapper that serves
/// `torch.func`.
pub fn define_function<'py>(
    name: &str,
    forward: &Obj<'py>,
    backward: &Obj<'py>,
) -> PyResult<Obj<'py>> {
    let py = forward.py();
    let function = py.import("torch")?.getattr("autograd")?.getattr("Function")?;
    let members = PyDict::new(py);
    members.set_item("forward", forward)?;
    members.set_item("backward", backward)?;
    members.set_item("__module__", "firesteel")?;
    let class = function.get_type().call1((name, (&function,), members))?;
    py.import("builtins")?.call_method1("super", (function, class))?.getattr("apply")
}

/// Frees a node's saved tensors now, unless the graph is retained.
pub fn release_saved(context: &Obj<'_>) -> PyResult<()> {
    context.call_method0(intern!(context.py(), "maybe_clear_saved_tensors")).map(drop)
}
