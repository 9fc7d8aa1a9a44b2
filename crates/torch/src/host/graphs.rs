//! Warms up, records and replays CUDA graphs, as [`GraphPolicy`] decides.
//!
//! Results are copied out of a graph's memory straight after each replay. No later call can then
//! overwrite them, and all the graphs of a stream can share one memory pool.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use firesteel_gpu::graphs::{Decision, GraphInput, GraphKey, GraphPolicy};
use firesteel_ir::events::{Phase, Stage};
use firesteel_runtime::{Binding, Halt};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::gpu::{Gpu, Outcome, empty_like, within};
use super::{Compiled, effects};
use firesteel_libtorch::shim::Tensor;
use firesteel_libtorch::shim::flags::Flags;

pub struct Graphs(Mutex<GraphPolicy<Arc<Recording>>>);

struct Recording {
    graph: Py<PyAny>,
    /// For each input, the buffer that it is copied to before a replay. `None` for a static input,
    /// which the graph reads in place.
    places: Vec<Option<Tensor>>,
    outputs: Vec<Tensor>,
}

impl Graphs {
    /// `None` if the Program cannot be recorded.
    pub fn new(backend: &Bound<'_, PyAny>, obstacle: Option<String>) -> PyResult<Option<Self>> {
        let obstacle = backend.getattr("graph_obstacle")?.extract::<Option<String>>()?.or(obstacle);
        obstacle.iter().for_each(|reason| log_skip(reason));
        Ok(obstacle.is_none().then(|| Graphs(Mutex::default())))
    }

    fn policy(&self, py: Python<'_>) -> MutexGuard<'_, GraphPolicy<Arc<Recording>>> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for [`Compiled::run`].
    pub unsafe fn run(
        &self,
        py: Python<'_>,
        compiled: &Compiled,
        gpu: &Gpu,
        binding: &Binding,
        inputs: Vec<Tensor>,
        parameters: &[bool],
    ) -> Outcome {
        // SAFETY: the caller vouches for the inputs' layouts, which the graph's places have too.
        let run = |inputs| unsafe { gpu.run_steps(py, compiled, binding, inputs, None) };
        if effects::keeps_accelerator_draws(py)? {
            tracing::debug!(target: "cudagraphs", "running without a graph: it draws beside other threads");
            return run(inputs);
        }
        let _scope = compiled.id.enter();
        let lane = gpu.backend.bind(py).call_method0(intern!(py, "lane"))?;
        let input = |(tensor, &is_parameter): (&Tensor, _)| GraphInput {
            address: tensor.get().data() as usize,
            is_parameter,
        };
        let seen: Vec<_> = inputs.iter().zip(parameters).map(input).collect();
        let situation = GraphKey::new(binding.symbols(), lane.as_ptr() as usize, settings(), &seen);
        within(&lane.getattr(intern!(py, "lock"))?, || {
            let decision = self.policy(py).decide(&situation, &seen);
            match decision {
                Decision::Replay(recording) => recording.replay(py, gpu, &inputs),
                Decision::Without(reason) => {
                    reason.into_iter().for_each(log_skip);
                    run(inputs)
                }
                Decision::WarmUp => {
                    let _phase =
                        Phase::begin(Stage::Emit, "warm up for a CUDA graph", inputs.len());
                    tracing::debug!(target: "cudagraphs", "warming up, for sizes {:?}", binding.symbols());
                    run(inputs)
                }
                Decision::Record(statics) => {
                    tracing::debug!(target: "cudagraphs", "recording, for sizes {:?}", binding.symbols());
                    let recording = Recording::new(&lane, &inputs, &statics, &run).map(Arc::new);
                    self.policy(py).keep(&situation, recording.as_ref().ok().cloned());
                    match recording {
                        Ok(recording) => recording.replay(py, gpu, &inputs),
                        Err(Halt::Host(error) | Halt::TooLate(error))
                            if error.is_instance_of::<PyException>(py) =>
                        {
                            log_skip(&format!("the capture failed: {error}"));
                            run(inputs)
                        }
                        Err(halt) => Err(halt),
                    }
                }
            }
        })
    }
}

/// A number for PyTorch's present settings. A graph replays the kernels that cuBLAS and cuDNN chose
/// under them, and no guard covers a backward.
fn settings() -> usize {
    static SEEN: Mutex<Vec<Flags>> = Mutex::new(Vec::new());
    let now = Flags::now();
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    seen.iter().position(|flags| *flags == now).unwrap_or_else(|| {
        seen.push(now);
        seen.len() - 1
    })
}

fn log_skip(reason: &str) {
    tracing::warn!(target: "cudagraphs", "Firesteel runs some code without a CUDA graph: {reason}");
    tracing::debug!(target: "cudagraphs", "running without a graph: {reason}");
}

impl Recording {
    /// Captures the Program's launches in a CUDA graph. Capturing runs no kernel.
    fn new(
        lane: &Bound<'_, PyAny>,
        inputs: &[Tensor],
        statics: &[bool],
        run: &dyn Fn(Vec<Tensor>) -> Outcome,
    ) -> Result<Self, Halt<PyErr>> {
        let _phase = Phase::begin(Stage::Emit, "record a CUDA graph", inputs.len());
        let positions =
            |wanted| (0..statics.len()).filter(|&at| statics[at] == wanted).collect::<Vec<_>>();
        tracing::debug!(target: "cudagraph_static_inputs", "static: {:?}, copied: {:?}", positions(true), positions(false));
        let place = |(input, &is_static): (&Tensor, &bool)| {
            (!is_static).then(|| empty_like(input.get())).transpose()
        };
        let places: Vec<_> = inputs.iter().zip(statics).map(place).collect::<PyResult<_>>()?;
        let source = |(input, place): (&Tensor, &Option<Tensor>)| {
            place.as_ref().unwrap_or(input).get().share()
        };
        let sources = inputs.iter().zip(&places).map(source).collect::<PyResult<_>>()?;
        let graph = lane.call_method0("new_graph")?;
        let outputs = within(&graph.call_method0("capturing")?, || run(sources))?;
        Ok(Recording { graph: graph.unbind(), places, outputs: outputs.into_vec() })
    }

    fn replay(&self, py: Python<'_>, gpu: &Gpu, inputs: &[Tensor]) -> Outcome {
        let copied = || {
            self.places.iter().zip(inputs).zip(&gpu.written).filter_map(
                |((place, input), &is_written)| {
                    Some((place.as_ref()?.get(), input.get(), is_written))
                },
            )
        };
        copied().try_for_each(|(place, input, _)| place.overwrite(input))?;
        // Allocate the outputs first, so that memory cannot run out after inputs have been written.
        let outputs: Vec<_> =
            self.outputs.iter().map(|output| empty_like(output.get())).collect::<PyResult<_>>()?;
        self.graph.call_method0(py, intern!(py, "replay"))?;
        copied().filter(|copy| copy.2).try_for_each(|(place, input, _)| input.overwrite(place))?;
        outputs
            .iter()
            .zip(&self.outputs)
            .try_for_each(|(copy, output)| copy.get().overwrite(output.get()))?;
        Ok(outputs.into())
    }
}
