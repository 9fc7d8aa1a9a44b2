//! Takes a Graph through the later stages (decomposition, simplification and code generation), and
//! classifies their failures.

use firesteel_compiler::{FindRoutine, Settings};
use firesteel_passes::Frozen;
use std::panic::{AssertUnwindSafe, catch_unwind};

use firesteel_capture::trace::{Device, Stop};
use firesteel_capture::{counters, fall_back};
use firesteel_ir::{Fault, Graph};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::host::refusal::is_refusal;
use crate::host::{Compiled, Routines};
use crate::replay::Replay;
use firesteel_libtorch::shim::flags::Flags;

#[derive(Clone, Copy)]
pub struct Options {
    /// Whether to generate kernels. Without them, each operator of the Graph is a call to ATen.
    pub native: bool,
    pub routines: Routines,
    /// Whether what inference computes from parameters alone is kept between calls.
    pub freezing: bool,
    /// The share of the usual saved activations that a forward may keep for its backward.
    pub memory_budget: f64,
    /// Whether tensors on the CPU get Triton's kernels too, for its interpreter to run.
    pub always_triton: bool,
    pub cuda_graphs: bool,
    /// Whether each run of machine code is first compared with ATen's.
    pub verify: bool,
    /// The device of the region being compiled.
    pub device: Device,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            native: true,
            routines: Routines::ByRule,
            freezing: false,
            memory_budget: 1.0,
            always_triton: false,
            cuda_graphs: false,
            verify: false,
            device: Device::CPU,
        }
    }
}

impl Options {
    pub(crate) fn is_for_gpu(&self) -> bool {
        self.device != Device::CPU || self.always_triton
    }

    /// Whether runs are checked against ATen. If so, Graphs keep their ATen calls until they are
    /// built.
    fn verifies(&self) -> bool {
        self.verify && self.native && !self.is_for_gpu()
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings {
            generates_kernels: self.native && !self.verifies(),
            is_for_gpu: self.is_for_gpu(),
        }
    }

    /// Decomposes and simplifies a Graph. Its inputs, outputs and writes keep their positions.
    pub(crate) fn optimise(&self, graph: Graph) -> Result<Graph, Fault> {
        Ok(self.simplify(self.decompose(graph)?))
    }

    /// The first half of [`Self::optimise`].
    pub(crate) fn decompose(&self, graph: Graph) -> Result<Graph, Fault> {
        counters::IR_NODES.add(graph.nodes.len());
        firesteel_compiler::decompose(graph, self.settings())
    }

    /// The second half of [`Self::optimise`].
    pub(crate) fn simplify(&self, graph: Graph) -> Graph {
        let graph = firesteel_compiler::simplify(graph, self.settings());
        if self.settings().generates_kernels {
            counters::IR_NODES.add(graph.nodes.len());
        }
        graph
    }

    pub(crate) fn build(&self, py: Python<'_>, graph: &Graph) -> Result<Compiled, Fault> {
        if self.verifies() {
            return super::verify::build(py, *self, graph);
        }
        let emitted = firesteel_compiler::build(graph, self.settings(), &self.find_routine(py))?;
        Compiled::new(py, emitted, self.device, self.cuda_graphs)
    }

    pub(crate) fn freeze(&self, py: Python<'_>, graph: &Graph, fixed: &[usize]) -> Option<Frozen> {
        firesteel_compiler::freeze(graph, fixed, self.settings(), &self.find_routine(py))
    }

    /// Whether a Graph may have the operators that only our own routines run.
    pub(crate) fn has_routines(&self) -> bool {
        self.settings().generates_kernels
            && !self.is_for_gpu()
            && !matches!(self.routines(), Routines::Never)
            && firesteel_matrix::rivals_aten()
    }

    fn routines(&self) -> Routines {
        // Our own routines always multiply in full precision.
        if Flags::now().reduces_cpu_precision() { Routines::Never } else { self.routines }
    }

    fn find_routine<'py>(&self, py: Python<'py>) -> Box<FindRoutine<'py>> {
        let routines = self.routines();
        Box::new(move |name, args, results, shapes| routines.find(py, name, args, results, shapes))
    }
}

/// Why some steps have no compiled code.
pub enum Failure {
    /// The steps were being run eagerly for their example values, and did not finish.
    Stop(Stop),
    /// A refusal, an interrupt, or an exception that shows a fault.
    Raised(PyErr),
    Fault(Fault),
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Failure::Raised(error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Failure::Fault(fault)
    }
}

impl Failure {
    /// Logs a refusal, or counts a fault as a fallback. Returns an error only if the run must not
    /// continue eagerly.
    pub fn report<'py>(self, py: Python<'py>, replay: &mut Replay<'_, 'py>) -> Result<(), Stop> {
        match self {
            Failure::Stop(stop) => return Err(stop),
            Failure::Raised(error) if !error.is_instance_of::<PyException>(py) => {
                return Err(replay.fail(error));
            }
            Failure::Raised(error) if is_refusal(py, &error) => {
                tracing::debug!(target: "dispatch", "a region is left to eager: {}", error.value(py));
            }
            Failure::Raised(error) => fall_back(py, &error.to_string()),
            Failure::Fault(fault) => fall_back(py, &fault.0),
        }
        Ok(())
    }
}

pub fn catching_panics<R, E: From<Fault>>(f: impl FnOnce() -> Result<R, E>) -> Result<R, E> {
    catch_unwind(AssertUnwindSafe(f)).unwrap_or_else(|payload| {
        let message = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied());
        Err(Fault(message.unwrap_or("a panic").into()).into())
    })
}
