//! The backend behind `firesteel.export`. It lowers a whole Trace to one Graph, hands that over, and
//! runs the steps eagerly.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use firesteel_capture::lock;
use firesteel_capture::trace::{
    Backend, Device, Executable, Objects, Slot, Stop, Trace, TraceStep,
};
use firesteel_ir::{Condition, Graph, Origin};
use pyo3::prelude::*;

use super::build::take_graph;
use crate::host::refusal::{is_refusal, refuse};
use crate::lower::checks::{Check, SymbolSource};
use crate::lower::compile::Failure;
use crate::lower::example_values::ExampleValues;
use crate::lower::import::InputSource;
use crate::lower::lowering::{Item, Lowering, LoweringPolicy, callee_name};
use crate::lower::outputs::add_output;
use crate::lower::{Options, custom};
use crate::replay::transaction::Transaction;
use crate::replay::{Replay, Script};

/// A call as a Graph of ATen operators.
pub struct LoweredCall {
    pub graph: Graph,
    /// The tensor for each input of the Graph. `None` for an input that the Graph ignores.
    pub inputs: Vec<Option<Py<PyAny>>>,
    /// The tensor that eager gave for each output of the Graph.
    pub outputs: Vec<Py<PyAny>>,
    /// For each symbol, the tensor and the dimension whose size it is.
    pub symbols: Vec<(Py<PyAny>, usize)>,
    /// The line that first needed each of the Graph's conditions.
    pub conditions: BTreeMap<Condition, Origin>,
}

/// Why a call cannot be exported.
pub struct Obstacle {
    pub reason: String,
    pub origin: Origin,
}

/// Where the backend leaves its outcome.
pub type Outcome = Arc<Mutex<Option<Result<LoweredCall, Obstacle>>>>;

#[derive(Clone)]
pub struct Exporting {
    pub options: Options,
    pub outcome: Outcome,
}

impl Backend for Exporting {
    fn prepare(&self, py: Python<'_>, trace: Arc<Trace>) -> Box<dyn Executable> {
        let lines = &trace.lines;
        let obstacles = [
            (&lines.side_effect, "it has a side effect: it changes a Python object, or prints"),
            (&lines.cut, "it is more than one graph, as a very long loop or a `cond` is"),
        ];
        let obstacle = obstacles.into_iter().find_map(|(origin, reason)| {
            Some(Obstacle { reason: reason.into(), origin: origin.clone()? })
        });
        if let Some(obstacle) = obstacle {
            self.hand_over(Err(obstacle));
            return super::Eager.prepare(py, trace);
        }
        let script = Arc::new(Script::new(py, trace, custom::fake_predicts));
        Box::new(Exporter { backend: self.clone(), script })
    }

    fn is_for_export(&self) -> bool {
        true
    }
}

impl Exporting {
    fn hand_over(&self, outcome: Result<LoweredCall, Obstacle>) {
        // The first obstacle is the one to tell.
        lock(&self.outcome).get_or_insert(outcome);
    }
}

struct Exporter {
    backend: Exporting,
    script: Arc<Script>,
}

impl Executable for Exporter {
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Bound<'py, PyAny>],
    ) -> Result<Objects<'py>, Stop> {
        let mut origin = Origin::default();
        let mut lowered = None;
        let outputs = self.script.perform(py, inputs, |replay| {
            let mut example_values = ExampleValues::new(replay, &self.script.trace, 0);
            lowered = Some(match self.lower(py, inputs, &mut example_values, &mut origin) {
                Ok(call) => Ok(call),
                Err(Failure::Raised(error)) if is_refusal(py, &error) => {
                    Err(error.value(py).to_string())
                }
                Err(Failure::Raised(error)) => return Err(Stop::Raised(error)),
                Err(Failure::Fault(fault)) => Err(fault.0),
                Err(Failure::Stop(stop)) => return Err(stop),
            });
            let rest = example_values.position()..self.script.trace.steps.len();
            replay.steps(rest).map(drop)
        })?;
        match lowered.expect("the steps have run") {
            Ok(call) => {
                let outputs = outputs.iter().map(|it| it.clone().unbind()).collect();
                self.backend.hand_over(Ok(LoweredCall { outputs, ..call }));
            }
            Err(reason) => self.backend.hand_over(Err(Obstacle { reason, origin })),
        }
        Ok(outputs)
    }
}

impl Exporter {
    /// Keeps `origin` at the line of the step that is being lowered.
    fn lower<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Bound<'py, PyAny>],
        example_values: &mut ExampleValues<'_, '_, 'py>,
        origin: &mut Origin,
    ) -> Result<LoweredCall, Failure> {
        let trace = &*self.script.trace;
        let policy = LoweringPolicy {
            may_fix_floats: true,
            table_ops_only: false,
            is_checkpointed: false,
            is_for_export: true,
        };
        let mut lowering =
            Lowering::new(py, &self.script, self.backend.options, example_values, policy)?;
        let mut conditions = BTreeMap::new();
        for (index, step) in trace.steps.iter().enumerate() {
            origin.clone_from(line_of(trace, step).unwrap_or(&origin.clone()));
            lowering.step(index).map_err(|failure| named(py, step, failure))?;
            for condition in lowering.symbols.lock().shapes.conditions() {
                conditions.entry(condition).or_insert_with(|| origin.clone());
            }
        }
        *origin = Origin::default();
        if lowering.options().device != Device::CPU {
            return Err(refuse("its tensors are not on the CPU").into());
        }
        lowering.require_finite_floats();
        trace.outputs.iter().try_for_each(|&slot| add_result(&lowering, slot))?;

        let (graph, sources) = take_graph(&lowering);
        let start = Replay::new(py, &self.script, inputs, Transaction::new(py));
        let input = |source: &InputSource| match source {
            InputSource::Wrapper(_) => Ok(None),
            _ => source.fetch(py, &start).map(|tensor| Some(tensor.unbind())),
        };
        let mut symbols = Vec::new();
        for check in &lowering.checks {
            match check {
                Check::Symbol { slot, source: SymbolSource::Size(dim), .. } => {
                    symbols.push((start.get(*slot)?.clone().unbind(), *dim))
                }
                Check::Symbol { .. } | Check::Int(..) | Check::Float(..) | Check::Bool(..) => {
                    return Err(refuse("it reads a number that changes between calls").into());
                }
                _ => {}
            }
        }
        let inputs = sources.iter().map(input).collect::<PyResult<_>>()?;
        Ok(LoweredCall { graph, inputs, outputs: Vec::new(), symbols, conditions })
    }
}

fn line_of<'a>(trace: &'a Trace, step: &'a TraceStep) -> Option<&'a Origin> {
    match step {
        TraceStep::Call(call) => Some(&call.origin),
        TraceStep::Assume(slot, _) => {
            trace.lines.assumptions.iter().find(|it| it.0 == *slot).map(|it| &it.1)
        }
    }
}

/// Adds the callee's name to a refusal.
fn named(py: Python<'_>, step: &TraceStep, failure: Failure) -> Failure {
    match (failure, step) {
        (Failure::Raised(error), TraceStep::Call(call)) if is_refusal(py, &error) => {
            let name = callee_name(call.callee.bind(py));
            refuse(format!("`{name}` needs PyTorch, since {}", error.value(py))).into()
        }
        (failure, _) => failure,
    }
}

/// Makes a slot an output of the Graph. The exported function copies each of its results, so each
/// is the whole of a storage of its own.
fn add_result(lowering: &Lowering<'_, '_, '_, '_>, slot: Slot) -> PyResult<()> {
    let Some(Item::Tensor(fake)) = &lowering.items[slot] else {
        return Err(refuse("it gives a Python number that may vary; return a tensor instead"));
    };
    let mut tracer = lowering.tracer.borrow_mut();
    let storage = tracer.place(fake)?.storage;
    add_output(&mut tracer.builder, storage);
    Ok(())
}
