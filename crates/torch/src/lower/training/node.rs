//! The autograd nodes of compiled regions.

use std::sync::{Arc, Mutex, PoisonError};

use firesteel_capture::trace::Objects;
use firesteel_ir::{Fault, TensorMeta};
use firesteel_passes::partition::{Backward, Port, Source};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyTuple};

use super::{Part, Snapshot, Training};
use crate::host::Compiled;
use crate::lower::compile::{catching_panics, fall_back};
use crate::lower::delivery::{Parcel, Unpacker};
use crate::lower::entry::SymbolValues;
use crate::lower::tensors::{self, Object, borrow};
use crate::private::lower as private;
use crate::private::shim::{self, TensorRef};

/// A part is differentiated eagerly once it has this many backward Programs and none fits.
const PROGRAM_LIMIT: usize = 16;

pub struct BackwardProgram {
    /// Which of the part's tangents it takes.
    defined: Vec<bool>,
    sources: Vec<(Source, TensorMeta)>,
    /// With the layout of the tensor at each port.
    gradients: Vec<Option<(Port, Option<TensorMeta>)>>,
    /// `None` if it could not be compiled.
    program: Option<Compiled>,
}

/// What a node remembers of its forward, besides the tensors that autograd saves for it.
#[pyclass(frozen, module = "firesteel")]
struct Memory {
    training: Arc<Training>,
    part: usize,
    symbols: SymbolValues,
    /// For each saved port, its value if that is a float.
    floats: Vec<Option<f64>>,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
}

impl Training {
    /// Gives the results of a run their histories.
    pub fn attach(self: &Arc<Self>, snapshot: Snapshot, unpacker: &mut Unpacker<'_, '_>) -> PyResult<()> {
        static APPLY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, snapshot) = (unpacker.py, Arc::new(snapshot));
        let apply = APPLY.get_or_try_init(py, || define("Compiled", wrap_pyfunction!(backward, py)?.as_any()))?;
        for (index, part) in self.parts.iter().enumerate() {
            let saved = part.saved.iter().map(|&port| self.keep(port, &snapshot, unpacker));
            let mut saved: Vec<_> = saved.collect::<PyResult<_>>()?;
            let floats = saved.iter().map(|object| Some(object.cast::<PyFloat>().ok()?.value())).collect();
            saved.retain(|object| !object.is_instance_of::<PyFloat>());
            let (training, symbols, snapshot) =
                (self.clone(), unpacker.symbols.into(), Mutex::new(Some(snapshot.clone())));
            let memory = Bound::new(py, Memory { training, part: index, symbols, floats, snapshot })?.into_any();
            let inputs = part.inputs.iter().map(|input| unpacker.get(input.1)).collect::<PyResult<_>>()?;
            let outputs: Vec<_> = part.outputs.iter().map(|output| output.1).collect();
            add_node(apply.bind(py), memory, saved, inputs, &outputs, unpacker)?;
        }
        Ok(())
    }

    /// The object to save for a port. The user may overwrite what eager would not have saved, so that is copied.
    fn keep<'py>(&self, port: Port, snapshot: &Snapshot, unpacker: &Unpacker<'_, 'py>) -> PyResult<Object<'py>> {
        let (py, object) = (unpacker.py, unpacker.port(port));
        match port {
            Port::Input(position) if self.written.contains_key(&position) => {
                snapshot.earlier(py, self.written[&position])
            }
            Port::Output(position) if position >= self.visible => Ok(object.clone()),
            _ if object.is_instance_of::<PyFloat>() => Ok(object.clone()),
            _ if !self.shared.contains(&port) => tensors::duplicate(object),
            Port::Input(_) => Ok(object.clone()),
            // A result may yet get a later node as its history, which would make a cycle.
            Port::Output(_) => object.call_method0(intern!(py, "detach")),
        }
    }

    fn program(
        &self,
        py: Python<'_>,
        part: &Part,
        defined: Vec<bool>,
        symbols: &[i64],
    ) -> Option<Arc<BackwardProgram>> {
        let programs = || part.programs.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |it: &&Arc<BackwardProgram>| {
            it.defined == defined && it.program.iter().flat_map(Compiled::conditions).all(|it| it.holds(symbols))
        };
        let (found, count) = {
            let programs = programs();
            (programs.iter().find(fits).cloned(), programs.len())
        };
        if found.is_some() || count >= PROGRAM_LIMIT {
            return found;
        }
        let is_defined =
            |tangent: usize| tangent.checked_sub(part.first_tangent).and_then(|it| defined.get(it)) == Some(&true);
        let Backward { mut graph, sources, gradients } = self.split.backward(&part.gradient_positions(), &is_defined);
        graph.shapes.set_hints(symbols);
        log::debug!(target: "aot_graphs", "{graph}");
        let program = catching_panics(|| self.options.build(py, &graph));
        let program = program.map_err(|fault: Fault| fall_back(py, &fault.0)).ok();
        let sources = sources.into_iter().zip(graph.inputs.iter().map(|&input| graph.meta(input).clone())).collect();
        let layout =
            |port| if let Port::Output(at) = port { Some(graph.meta(graph.outputs[at]).clone()) } else { None };
        let gradients = gradients.into_iter().map(|port| port.map(|port| (port, layout(port)))).collect();
        let program = Arc::new(BackwardProgram { defined, sources, gradients, program });
        programs().push(program.clone());
        Some(program)
    }
}

impl Memory {
    fn gradients<'py>(
        &self,
        context: &Object<'py>,
        tangents: &[Option<Object<'py>>],
    ) -> PyResult<Vec<Option<Object<'py>>>> {
        let (py, part, symbols) = (context.py(), &self.training.parts[self.part], &self.symbols[..]);
        // This raises where the graph has been freed, or a saved tensor overwritten.
        let saved: Vec<Object<'py>> = context.getattr(intern!(py, "saved_tensors"))?.extract()?;
        let is_last_use = !saved.is_empty() && !private::is_graph_kept(py)?;
        let mut snapshot = self.snapshot.lock().unwrap_or_else(PoisonError::into_inner);
        let snapshot = if is_last_use {
            let taken = snapshot.take();
            drop(snapshot);
            taken
        } else {
            let kept = snapshot.clone();
            drop(snapshot);
            kept
        };
        if tangents.iter().all(Option::is_none) {
            return Ok(vec![None; part.inputs.len()]);
        }
        let is_ordinary = !shim::modes().grad && tangents.iter().flatten().all(|it| TensorRef::plain(it).is_some());
        let defined = tangents.iter().map(Option::is_some).collect();
        let backward = is_ordinary.then(|| self.training.program(py, part, defined, symbols)).flatten();
        let Some((backward, program)) = backward.as_ref().and_then(|it| Some((it, it.program.as_ref()?))) else {
            return snapshot.ok_or_else(freed)?.pull_back(py, &self.training, self.part, tangents);
        };
        drop(snapshot);
        private::release_saved(context)?;

        let mut saved = saved.into_iter();
        let floats =
            self.floats.iter().map(|float| float.map(|it| PyFloat::new(py, it).into_any()).or_else(|| saved.next()));
        let mut saved: rustc_hash::FxHashMap<_, _> = part.saved.iter().zip(floats).collect();
        let mut inputs = Objects::new();
        for (source, meta) in &backward.sources {
            let object = match source {
                Source::Saved(port) => saved.remove(port).flatten(),
                Source::Tangent(position) => tangents[position - part.first_tangent].clone(),
                Source::Zeros(meta) => Some(tensors::zeros(py, meta, symbols)?),
            };
            inputs.push(conform(object.ok_or_else(freed)?, meta, symbols)?);
        }
        drop(saved);
        let copies = backward.gradients.iter().map(|gradient| match gradient {
            Some((Port::Input(position), _)) => tensors::duplicate(&inputs[*position]).map(Some),
            _ => Ok(None),
        });
        let copies: Vec<_> = copies.collect::<PyResult<_>>()?;
        // SAFETY: `conform` has seen to the layouts, and `Training::program` to the conditions.
        let outputs = unsafe { program.run(py, inputs, symbols) }?;

        let mut found = backward.gradients.iter().zip(copies);
        let gradient = |wanted: &Option<(usize, TensorMeta)>| {
            let Some((_, meta)) = wanted else { return Ok(None) };
            let memory = match found.next() {
                Some((Some((Port::Output(at), layout)), _)) if layout.as_ref() == Some(meta) => {
                    return Ok(Some(outputs[*at].clone()));
                }
                Some((Some((Port::Output(at), _)), _)) => outputs[*at].clone(),
                Some((_, Some(copy))) => copy,
                _ => return Ok(None),
            };
            let (sizes, strides) = (tensors::evaluate(&meta.sizes, symbols), tensors::evaluate(&meta.strides, symbols));
            borrow(&memory)?.window(&sizes, &strides, meta.offset.eval(symbols))?.get().to_python(py).map(Some)
        };
        part.gradients.iter().map(gradient).collect()
    }
}

/// Gradients arrive in any layout, and saved-tensor hooks may change what they are given.
fn conform<'py>(object: Object<'py>, meta: &TensorMeta, symbols: &[i64]) -> PyResult<Object<'py>> {
    match TensorRef::plain(&object) {
        None if object.is_instance_of::<PyFloat>() => Ok(object),
        Some(tensor) if tensors::has_form(tensor, meta, symbols) => match tensors::has_strides(tensor, meta, symbols) {
            true => Ok(object),
            false => tensors::copy(&object, &tensors::evaluate(&meta.strides, symbols)),
        },
        _ => Err(PyRuntimeError::new_err(format!("a tensor that was saved for backward is no longer a plain {meta}"))),
    }
}

fn freed() -> PyErr {
    PyRuntimeError::new_err(
        "Trying to backward through the graph a second time, but the first backward freed its saved tensors. \
         Pass retain_graph=True to keep them.",
    )
}

/// Gives results a history that refuses to be run, as the one that a backward has freed does.
pub fn attach_spent(results: &[Parcel], unpacker: &mut Unpacker<'_, '_>) -> PyResult<()> {
    static APPLY: PyOnceLock<(Py<PyAny>, Py<PyAny>)> = PyOnceLock::new();
    if results.is_empty() {
        return Ok(());
    }
    let py = unpacker.py;
    let (apply, leaf) = APPLY.get_or_try_init(py, || -> PyResult<_> {
        let leaf = py.import("torch")?.call_method1("empty", (0,))?.call_method0("requires_grad_")?;
        Ok((define("Freed", wrap_pyfunction!(refuse_backward, py)?.as_any())?, leaf.unbind()))
    })?;
    add_node(apply.bind(py), py.None().into_bound(py), Vec::new(), vec![leaf.bind(py).clone()], results, unpacker)
}

fn define(name: &str, backward: &Object<'_>) -> PyResult<Py<PyAny>> {
    let forward = wrap_pyfunction!(forward, backward.py())?;
    private::define_function(name, forward.as_any(), backward).map(Bound::unbind)
}

fn add_node<'py>(
    apply: &Object<'py>,
    memory: Object<'py>,
    saved: Vec<Object<'py>>,
    mut inputs: Vec<Object<'py>>,
    outputs: &[Parcel],
    unpacker: &mut Unpacker<'_, 'py>,
) -> PyResult<()> {
    let py = apply.py();
    let results: Vec<_> = outputs.iter().map(|&parcel| unpacker.get(parcel)).collect::<PyResult<_>>()?;
    inputs.insert(0, (memory, PyTuple::new(py, saved)?, PyTuple::new(py, results)?).into_pyobject(py)?.into_any());
    let results = tensors::with_grad(true, || apply.call1(PyTuple::new(py, inputs)?))?;
    outputs.iter().zip(results.cast::<PyTuple>()?).for_each(|(&parcel, result)| unpacker.replace(parcel, result));
    Ok(())
}

/// The results are computed already. They come in a tuple, where autograd does not take them for inputs.
#[pyfunction]
#[pyo3(signature = (context, run, *_inputs))]
fn forward<'py>(
    context: &Object<'py>,
    run: (Object<'py>, Object<'py>, Object<'py>),
    _inputs: &Bound<'py, PyTuple>,
) -> PyResult<Object<'py>> {
    let (py, (memory, saved, results)) = (context.py(), run);
    context.setattr(intern!(py, "materialize_grads"), false)?;
    context.setattr(intern!(py, "to_save"), saved)?;
    context.setattr(intern!(py, "memory"), memory)?;
    Ok(results)
}

#[pyfunction]
#[pyo3(signature = (context, *tangents))]
fn backward<'py>(context: &Object<'py>, tangents: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
    let py = context.py();
    let memory = context.getattr(intern!(py, "memory"))?.cast_into::<Memory>()?;
    let mut gradients = memory.get().gradients(context, &tangents.extract::<Vec<_>>()?)?;
    gradients.insert(0, None);
    PyTuple::new(py, gradients)
}

#[pyfunction]
#[pyo3(signature = (*_args))]
fn refuse_backward(_args: &Bound<'_, PyTuple>) -> PyResult<()> {
    Err(freed())
}
