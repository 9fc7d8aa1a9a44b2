//! The autograd nodes of compiled regions. Each is an `autograd.Function` whose forward only
//! returns results that are already computed. Its backward runs a Program, which is compiled on
//! first use for the tangents that are defined and the gradients that are wanted.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use firesteel_capture::activity::Activity;
use firesteel_capture::trace::{Objects, Slot};
use firesteel_ir::{Fault, Op, TensorMeta};
use firesteel_passes::partition::{Backward, BackwardInput, Port};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;

use super::derivative::PassKey;
use super::parts::Edge;
use super::saved::{Pass, Saved, freed, overwritten};
use super::{CompiledNode, Endpoint, Snapshot, Training, rerun};
use crate::host::Compiled;
use crate::host::effects;
use crate::host::tensors::{self};
use crate::lower::checks::SymbolValues;
use crate::lower::compile::catching_panics;
use crate::lower::outputs::{OutputBuilder, OutputId};
use crate::lower::wrapper::Nested;
use crate::replay::journal;
use firesteel_capture::object::Obj;
use firesteel_capture::{fall_back, lock};
use firesteel_libtorch::private;
use firesteel_libtorch::shim::flags::Flags;
use firesteel_libtorch::shim::{self, TensorRef};

/// A compiled node is differentiated eagerly once it has this many backward Programs and none fits.
const PROGRAM_LIMIT: usize = 16;

/// A compiled node's backward, specialised to one set of defined tangents and wanted gradients.
pub struct BackwardProgram {
    /// The positions of the joint graph's tangents that the Program takes.
    defined: Vec<usize>,
    /// The indices of the compiled node's gradients that the Program computes.
    wanted: Vec<usize>,
    sources: Vec<(BackwardInput, TensorMeta)>,
    /// If so, a run may fail because a custom operator's result differs from its fake kernel's.
    has_custom_operators: bool,
    /// For each of the node's gradients: the Program output that holds it, and whether that output
    /// already has the gradient's layout.
    gradients: Vec<Option<(usize, bool)>>,
    /// `None` if it could not be compiled.
    program: Option<Compiled>,
}

/// What a node remembers of its forward, besides the tensors that autograd saves for it.
#[pyclass(frozen, module = "firesteel")]
struct NodeContext {
    training: Arc<Training>,
    part: usize,
    symbols: SymbolValues,
    saved: Saved,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    /// The [`edge_to`] tensor of each region result that is an input of this node. The Snapshot
    /// refers to them only weakly, so they are kept alive here.
    _edges: Vec<Py<PyAny>>,
}

impl Training {
    /// Attaches autograd nodes to the results of a run. The nodes are created in eager's order, so
    /// that hooks run in eager's order too.
    pub fn attach(
        self: &Arc<Self>,
        mut snapshot: Snapshot,
        output_builder: &mut OutputBuilder<'_, '_>,
        output_id_of: impl Fn(Slot) -> Option<OutputId>,
    ) -> PyResult<()> {
        static APPLY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = output_builder.py;
        snapshot.keep(self, output_builder)?;
        let snapshot = Arc::new(snapshot);
        let apply = APPLY
            .get_or_try_init(py, || define("Compiled", wrap_pyfunction!(backward, py)?.as_any()))?;
        let mut handles = vec![None; self.results.len()];
        for (index, part) in self.parts.iter().enumerate() {
            part.earlier_views.iter().try_for_each(|&view| output_builder.get(view).map(drop))?;
            let outputs: Vec<_> = part.outputs.iter().map(|output| output.1).collect();
            let own: Vec<_> = outputs
                .iter()
                .map(|&output_id| output_builder.get(output_id))
                .collect::<PyResult<_>>()?;
            let save = |&port: &Port| match (port, output_builder.port(port)) {
                // Detach the results of other nodes. One may later get a newer node as its
                // `grad_fn`, which would make a reference cycle.
                (Port::Output(at), result)
                    if at < self.visible && !own.iter().any(|it| it.is(result)) =>
                {
                    result.call_method0(intern!(py, "detach"))
                }
                (_, tensor) => Ok(tensor.clone()),
            };
            let mut saved: Vec<_> = part.saved.iter().map(save).collect::<PyResult<_>>()?;
            let inputs: Vec<_> = part
                .inputs
                .iter()
                .map(|input| output_builder.get(input.1))
                .collect::<PyResult<_>>()?;
            let mut edges = Vec::new();
            for ((end, _), input) in part.inputs.iter().zip(&inputs) {
                if let Endpoint::Result(position) = *end {
                    let edge = handles[position].take().map_or_else(|| edge_to(input), Ok)?;
                    edges.push(handles[position].insert(edge).clone().unbind());
                }
            }
            let memory = NodeContext {
                training: self.clone(),
                part: index,
                symbols: output_builder.symbols.into(),
                saved: Saved::new(&saved),
                snapshot: Mutex::new(Some(snapshot.clone())),
                _edges: edges,
            };
            let memory = Bound::new(py, memory)?.into_any();
            // A checkpoint saves none of its results, yet a second derivative may pass through their
            // hooks, after the results have been dropped or overwritten.
            if part.nodes.iter().any(|node| node.is_checkpointed && node.saves)
                && private::has_no_saved_tensor_hooks(py)?
            {
                let is_result = |end: &Endpoint| matches!(end, Endpoint::Result(_));
                let results = own.iter().zip(&part.outputs).filter(|(_, (end, _))| is_result(end));
                saved.extend(
                    results.map(|it| it.0).filter(|it| TensorRef::plain(it).is_some()).cloned(),
                );
            }
            let has_histories = saved.len() > part.saved.len();
            add_node(apply.bind(py), memory, saved, inputs, &outputs, output_builder)?;
            if has_histories && let Some(edge) = Edge::of(&output_builder.get(outputs[0])?)? {
                private::keep_only_histories(&edge.node, part.saved.len())?;
            }
        }
        self.later_views.iter().try_for_each(|&view| output_builder.get(view).map(drop))?;
        for (handle, &slot) in
            handles.iter_mut().zip(&self.results).filter(|(handle, _)| handle.is_none())
        {
            *handle =
                output_id_of(slot).map(|output_id| output_builder.get(output_id)).transpose()?;
        }
        snapshot.watch_results(&handles)
    }

    /// Finds or compiles the backward Program for these tangents and needed gradients. `None` if
    /// none fits and [`PROGRAM_LIMIT`] has been reached.
    fn program(
        &self,
        py: Python<'_>,
        part: &CompiledNode,
        defined: Vec<usize>,
        needed: Option<&[bool]>,
        symbols: &[i64],
    ) -> Option<Arc<BackwardProgram>> {
        let wanted = needed.map_or_else(
            || (0..part.gradients.len()).collect(),
            |needed| part.gradients_for(needed),
        );
        let programs = || part.programs.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |it: &&Arc<BackwardProgram>| {
            it.defined == defined
                && it.wanted == wanted
                && it.program.iter().flat_map(Compiled::conditions).all(|it| it.holds(symbols))
        };
        let (found, count) = {
            let programs = programs();
            (programs.iter().find(fits).cloned(), programs.len())
        };
        if found.is_some() || count >= PROGRAM_LIMIT {
            return found;
        }
        let _scope = self.script.trace.id.enter();
        let is_defined = |tangent: usize| defined.contains(&tangent);
        let positions: Vec<_> = wanted.iter().map(|&gradient| part.gradients[gradient].0).collect();
        let Backward { mut graph, sources, gradients: outputs } =
            self.split.backward(&positions, &is_defined);
        graph.shapes.set_hints(symbols);
        let program = catching_panics(|| {
            tracing::debug!(target: "aot_graphs", "{graph}");
            self.options.build(py, &graph)
        });
        let program = program.map_err(|fault: Fault| fall_back(py, &fault.0)).ok();
        let sources = sources
            .into_iter()
            .zip(graph.inputs.iter().map(|&input| graph.meta(input).clone()))
            .collect();
        let mut gradients = vec![None; part.gradients.len()];
        for (&gradient, output) in wanted.iter().zip(outputs) {
            let has_layout =
                |output: usize| *graph.meta(graph.outputs[output]) == part.gradients[gradient].1;
            gradients[gradient] = output.map(|output| (output, has_layout(output)));
        }
        let is_custom = |op: &Op| matches!(op, Op::Call(foreign) if foreign.is_custom());
        let has_custom_operators = graph.nodes.values().any(|node| is_custom(&node.op));
        let program = Arc::new(BackwardProgram {
            defined,
            wanted,
            sources,
            has_custom_operators,
            gradients,
            program,
        });
        programs().push(program.clone());
        Some(program)
    }
}

impl NodeContext {
    /// Runs the node's backward: as a Program where possible, and otherwise by rerunning the
    /// forward under eager autograd.
    fn gradients<'py>(
        &self,
        context: &Obj<'py>,
        tangents: &[Option<Obj<'py>>],
    ) -> PyResult<Vec<Option<Obj<'py>>>> {
        let py = context.py();
        let part = &self.training.parts[self.part];
        let symbols = &self.symbols[..];
        let Pass { tensors: saved, needed, is_last } = self.saved.begin_pass(part, context)?;
        let snapshot = self.snapshot(is_last);
        snapshot
            .iter()
            .try_for_each(|snapshot| snapshot.begin_pass(&self.training, self.part, context))?;
        if tangents.iter().all(Option::is_none) {
            return Ok(vec![None; part.inputs.len()]);
        }
        let mut defined = Vec::new();
        let mut plain = FxHashMap::default();
        let mut accept = |&position: &usize, tangent: &Obj<'py>| {
            defined.push(position);
            plain.insert(position, tangent.clone());
            TensorRef::plain(tangent).is_some()
        };
        let mut is_ordinary = !shim::modes().grad && !journal::is_watched(py)?;
        for test in &self.training.formula_tests {
            is_ordinary &= test.call0(py)?.is_truthy(py)?;
        }
        for (nested, tangent) in part.tangents.iter().zip(tangents) {
            if is_ordinary && let Some(tangent) = tangent {
                is_ordinary = nested.fits(&nested.coerce(tangent)?, &mut accept);
            }
        }
        let backward = if is_ordinary {
            self.training.program(py, part, defined, needed.as_deref(), symbols)
        } else {
            None
        };
        let Some((backward, program)) =
            backward.as_ref().and_then(|it| Some((it, it.program.as_ref()?)))
        else {
            let snapshot = snapshot.ok_or_else(freed)?;
            return self.differentiate_again(context, &snapshot, tangents, &saved);
        };
        if snapshot.as_ref().is_none_or(|it| !it.has_run_again.load(Relaxed)) {
            self.training.reruns_in_a_row.store(0, Relaxed);
        }
        // While the kernels compile, try eager autograd. If that fails, the run below waits for
        // them.
        if !program.is_ready(py)? {
            match snapshot.as_ref().map(|snapshot| {
                snapshot.pull_back(py, &self.training, self.part, tangents, &[], None)
            }) {
                Some(Err(error)) if error.is_instance_of::<PyRuntimeError>(py) => {}
                Some(gradients) => return gradients,
                None => {}
            }
        }
        let snapshot = snapshot.filter(|_| backward.has_custom_operators);
        private::release_saved(context)?;

        let mut saved: FxHashMap<_, _> = part.saved.iter().zip(saved).collect();
        let mut inputs = Objects::new();
        for (source, meta) in &backward.sources {
            let object = match source {
                BackwardInput::Saved(port) => {
                    Some(saved.remove(port).flatten().ok_or_else(overwritten)?)
                }
                BackwardInput::Tangent(position) => plain.remove(position),
                BackwardInput::Zeros(meta) => {
                    Some(tensors::zeros(py, meta, symbols, self.training.options.device)?)
                }
            };
            inputs.push(conform(object.ok_or_else(freed)?, meta, symbols)?);
        }
        drop(saved);
        // SAFETY: `conform` has seen to the layouts, and `Training::program` to the conditions.
        let outputs = effects::around_program(None, || unsafe { program.run(py, inputs, symbols) });
        let outputs = match (outputs.map_err(PyErr::from), snapshot) {
            (Err(error), Some(snapshot)) if error.is_instance_of::<PyException>(py) => {
                return snapshot.pull_back(py, &self.training, self.part, tangents, &[], None);
            }
            (outputs, _) => outputs?,
        };

        let gradient =
            |(place, (_, meta)): (&Option<(usize, bool)>, &(usize, TensorMeta))| match *place {
                None => Ok(None),
                Some((output, true)) => Ok(Some(outputs[output].clone())),
                Some((output, false)) => tensors::window(&outputs[output], meta, symbols).map(Some),
            };
        let gradients: Vec<_> = backward
            .gradients
            .iter()
            .zip(&part.gradients)
            .map(gradient)
            .collect::<PyResult<_>>()?;
        // A subclass's gradient is defined or undefined as a whole, so one missing inner tensor
        // makes it `None`.
        let assemble = |nested: &Nested<usize>| {
            let mut is_defined = true;
            let leaves = nested.map(&mut |&position| {
                is_defined &= gradients[position].is_some();
                &gradients[position]
            });
            is_defined
                .then(|| leaves.assemble(py, &mut |leaf, _| (*leaf).clone().ok_or_else(freed)))
        };
        part.gradient_of
            .iter()
            .map(|nested| nested.as_ref().and_then(assemble).transpose())
            .collect()
    }

    /// The gradients where no backward Program serves: from a compiled derivative if there is one,
    /// and otherwise from an eager second run of the forward.
    fn differentiate_again<'py>(
        &self,
        context: &Obj<'py>,
        snapshot: &Snapshot,
        tangents: &[Option<Obj<'py>>],
        saved: &[Option<Obj<'py>>],
    ) -> PyResult<Vec<Option<Obj<'py>>>> {
        let py = context.py();
        let training = &*self.training;
        let is_plain = |tangent: &Obj<'py>| TensorRef::plain(tangent).is_some();
        let modes = shim::modes();
        let may_compile = modes.grad
            && modes.autocast.is_none()
            && modes.accelerator_autocast.is_none()
            && tangents.iter().flatten().all(is_plain)
            && !private::has_dispatch_mode(py)?
            && !private::has_saved_tensor_hooks(py)?
            && Flags::now() == training.flags
            && training.has_compiled_derivatives();
        let mut key = None;
        if may_compile {
            let requires_grad =
                |it: &Option<Obj<'py>>| Some(TensorRef::of(it.as_ref()?)?.requires_grad());
            let pass = PassKey {
                tangents: tangents.iter().map(requires_grad).collect(),
                needed: private::needed_inputs(context)?,
            };
            let derivatives = lock(&training.derivatives).clone();
            match derivatives.iter().find(|derivative| derivative.key == pass) {
                Some(derivative) => {
                    if let Some(gradients) =
                        snapshot.run_derivative(context, training, derivative, tangents)?
                    {
                        training.reruns_in_a_row.store(0, Relaxed);
                        return Ok(gradients);
                    }
                }
                None if derivatives.len() < PROGRAM_LIMIT => key = Some(pass),
                None => {}
            }
        }
        if !snapshot.has_run_again.swap(true, Relaxed) {
            training.reruns_in_a_row.fetch_add(1, Relaxed);
        }
        snapshot.pull_back(py, training, self.part, tangents, &own_results(context, saved)?, key)
    }

    fn snapshot(&self, is_last_use: bool) -> Option<Arc<Snapshot>> {
        let mut snapshot = self.snapshot.lock().unwrap_or_else(PoisonError::into_inner);
        if is_last_use { snapshot.take() } else { snapshot.clone() }
    }
}

/// The saved tensors that are outputs of `node` itself, each with its output position.
fn own_results<'py>(
    node: &Obj<'py>,
    saved: &[Option<Obj<'py>>],
) -> PyResult<Vec<(usize, Obj<'py>)>> {
    let mut results = Vec::new();
    for tensor in saved.iter().flatten() {
        let edge = Edge::of(tensor)?.filter(|edge| edge.node.is(node));
        results.extend(edge.map(|edge| (edge.position, tensor.clone())));
    }
    Ok(results)
}

/// An empty tensor whose gradient flows to `result`, and which does not keep the memory of `result`
/// alive. A tensor that is not plain is cloned instead.
fn edge_to<'py>(result: &Obj<'py>) -> PyResult<Obj<'py>> {
    let Some(tensor) = TensorRef::plain(result) else {
        return tensors::with_grad(true, || result.call_method0("clone"));
    };
    let edge = rerun::with_same_history(result, tensor)?;
    edge.setattr(
        intern!(result.py(), "data"),
        result.call_method1(intern!(result.py(), "new_empty"), (0,))?,
    )?;
    Ok(edge)
}

/// Checks a tensor against `meta`, and copies it if only the strides differ. Tangents arrive in any
/// layout, and saved-tensor hooks may change what they are given.
fn conform<'py>(object: Obj<'py>, meta: &TensorMeta, symbols: &[i64]) -> PyResult<Obj<'py>> {
    match TensorRef::plain(&object) {
        Some(tensor) if tensors::has_form(tensor, meta, symbols) => {
            match tensors::has_strides(tensor, meta, symbols) {
                true => Ok(object),
                false => tensors::copy(&object, &tensors::evaluate(&meta.strides, symbols)),
            }
        }
        _ => Err(PyRuntimeError::new_err(format!(
            "a tensor that was saved for backward is no longer a plain {meta}"
        ))),
    }
}

pub fn define(name: &str, backward: &Obj<'_>) -> PyResult<Py<PyAny>> {
    let forward = wrap_pyfunction!(forward, backward.py())?;
    private::define_function(name, forward.as_any(), backward).map(Bound::unbind)
}

/// Calls an `autograd.Function`'s `apply` so that `outputs` get one new node as their `grad_fn`.
/// `memory` is stored on the node for its backward.
pub fn add_node<'py>(
    apply: &Obj<'py>,
    memory: Obj<'py>,
    saved: Vec<Obj<'py>>,
    mut inputs: Vec<Obj<'py>>,
    outputs: &[OutputId],
    output_builder: &mut OutputBuilder<'_, 'py>,
) -> PyResult<()> {
    let py = apply.py();
    let results: Vec<_> =
        outputs.iter().map(|&output_id| output_builder.get(output_id)).collect::<PyResult<_>>()?;
    inputs.insert(
        0,
        (memory, PyTuple::new(py, saved)?, PyTuple::new(py, results)?)
            .into_pyobject(py)?
            .into_any(),
    );
    let results = tensors::with_grad(true, || apply.call1(PyTuple::new(py, inputs)?))?;
    outputs
        .iter()
        .zip(results.cast::<PyTuple>()?)
        .for_each(|(&output_id, result)| output_builder.replace(output_id, result));
    Ok(())
}

/// The node's forward, which returns results that are already computed. They come inside a tuple,
/// so that autograd does not treat them as inputs.
#[pyfunction]
#[pyo3(signature = (context, run, *_inputs))]
fn forward<'py>(
    context: &Obj<'py>,
    run: (Obj<'py>, Obj<'py>, Obj<'py>),
    _inputs: &Bound<'py, PyTuple>,
) -> PyResult<Obj<'py>> {
    let py = context.py();
    let (memory, saved, results) = run;
    context.setattr(intern!(py, "materialize_grads"), false)?;
    context.setattr(intern!(py, "to_save"), saved)?;
    context.setattr(intern!(py, "memory"), memory)?;
    Ok(results)
}

#[pyfunction]
#[pyo3(signature = (context, *tangents))]
fn backward<'py>(
    context: &Obj<'py>,
    tangents: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = context.py();
    let _activity = Activity::begin(py);
    let memory = context.getattr(intern!(py, "memory"))?.cast_into::<NodeContext>()?;
    let mut gradients = memory.get().gradients(context, &tangents.extract::<Vec<_>>()?)?;
    memory.get().training.log_overlap(memory.get().part);
    gradients.insert(0, None);
    PyTuple::new(py, gradients)
}
