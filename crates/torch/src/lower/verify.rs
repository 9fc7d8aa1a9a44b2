//! Implements `FIRESTEEL_VERIFY=1`: runs each Graph both compiled and through ATen, and bisects for
//! the first operator whose results differ.
//!
//! These trials work on copies of the inputs and of the generator, so the real run that follows is
//! unaffected.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cranelift_entity::EntityRef;
use firesteel_ir::{Arg, DType, Effect, Fault, Foreign, Graph, Op, Origin, Value};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::compile::Options;
use crate::host::effects;
use crate::host::tensors::{self};
use crate::host::{Compiled, Routines};
use crate::replay::transaction;
use firesteel_capture::object::Obj;
use firesteel_libtorch::shim;

/// The absolute tolerance is the relative tolerance times the tensor's mean magnitude, or times
/// this value if that is larger.
const LEAST_SCALE: f64 = 0.01;

/// Compiles a Graph that is not yet decomposed into a Program that checks itself before each run.
pub fn build(py: Python<'_>, options: Options, graph: &Graph) -> Result<Compiled, Fault> {
    let options = Options { verify: false, ..options };
    let graph = with_zeros_for_empty(graph);
    let mut program = options.build(py, &options.optimise(graph.clone())?)?;
    let runs_once = |op: &Foreign| op.effect == Some(Effect::Ordered) || op.is_custom();
    if let Some(node) =
        graph.nodes.values().find(|node| matches!(&node.op, Op::Call(op) if runs_once(op)))
    {
        let file = &node.origin.file;
        let line = node.origin.line;
        tracing::debug!(target: "dispatch", "a graph is not verified, since {} at {file}:{line} may run only once", node.op);
        return Ok(program);
    }
    let trial = Trial::new(py, options, graph)?;
    let has_warned = AtomicBool::new(false);
    program.inspector = Some(Box::new(move |py, inputs, symbols| {
        if !has_warned.load(Relaxed)
            && let Some(difference) = trial.first_difference(py, inputs, symbols)?
        {
            has_warned.store(true, Relaxed);
            firesteel_capture::warn(py, &difference.message);
        }
        Ok(())
    }));
    Ok(program)
}

/// Replaces `empty` with `zeros`, since uninitialised memory would differ by chance.
fn with_zeros_for_empty(graph: &Graph) -> Graph {
    let mut graph = graph.clone();
    for node in graph.nodes.values_mut() {
        if let (Op::Call(op), &[Some(result)]) = (&node.op, &node.results[..])
            && ["aten::empty", "aten::new_empty"].iter().any(|name| op.name.starts_with(name))
        {
            let meta = &graph.values[result].meta;
            let sizes = Arg::List(meta.sizes.iter().cloned().map(Arg::Int).collect());
            node.args = vec![sizes, Arg::DType(meta.dtype), Arg::None, Arg::None, Arg::None];
            node.op = Op::Call(Foreign::pure("aten::zeros"));
        }
    }
    graph
}

struct Trial {
    options: Options,
    graph: Graph,
    compiled: Compiled,
    reference: Compiled,
}

struct Difference {
    value: Value,
    message: String,
}

impl Trial {
    fn new(py: Python<'_>, options: Options, graph: Graph) -> Result<Self, Fault> {
        let compiled = options.build(py, &options.optimise(graph.clone())?)?;
        let reference =
            Options { native: false, routines: Routines::Never, ..options }.build(py, &graph)?;
        Ok(Trial { options, graph, compiled, reference })
    }

    /// Bisects for the shortest prefix of the Graph that differs. A prefix keeps the fusion of all
    /// the operators that come before the faulty one.
    fn first_difference<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        symbols: &[i64],
    ) -> PyResult<Option<Difference>> {
        let Some(mut first) = self.difference(py, inputs, symbols)? else { return Ok(None) };
        let after = |difference: &Difference| self.graph.values[difference.value].node.index() + 1;
        let mut agreeing = 0;
        let mut differing = after(&first);
        while agreeing + 1 < differing {
            let count = (agreeing + differing) / 2;
            let start = Trial::new(py, self.options, self.start(count, symbols));
            match start
                .map_err(|fault| PyRuntimeError::new_err(fault.0))?
                .difference(py, inputs, symbols)?
            {
                Some(earlier) => (differing, first) = (after(&earlier), earlier),
                None => agreeing = count,
            }
        }
        Ok(Some(first))
    }

    /// A prefix of the Graph, whose outputs are the values that the first `count` nodes pass to the
    /// rest.
    fn start(&self, count: usize, symbols: &[i64]) -> Graph {
        let mut graph = self.graph.clone();
        let used = graph.nodes.values().skip(count).flat_map(|node| node.operands());
        let used = used
            .chain(graph.outputs.iter().copied())
            .chain(graph.writes.iter().map(|write| write.1));
        let is_early = |value: &Value| {
            graph.values[*value].node.index() < count && !graph.inputs.contains(value)
        };
        let live: BTreeSet<_> = used.map(|value| graph.base(value)).filter(is_early).collect();
        graph.outputs = live.into_iter().collect();
        graph.writes = Vec::new();
        graph.shapes.set_hints(symbols);
        graph
    }

    /// The earliest of the outputs and written inputs that differ.
    fn difference<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        symbols: &[i64],
    ) -> PyResult<Option<Difference>> {
        let Graph { outputs, writes, values, .. } = &self.graph;
        let got = self.run(py, &self.compiled, inputs, symbols)?;
        let wanted = self.run(py, &self.reference, inputs, symbols)?;
        let tolerance =
            values.values().map(|value| tolerance(value.meta.dtype)).fold(0.0, f64::max);
        let mut results: Vec<_> =
            outputs.iter().chain(writes.iter().map(|write| &write.1)).zip(0..).collect();
        results.sort();
        for (&value, position) in results {
            let Some(extent) =
                shim::below_autograd(|| compare(&got[position], &wanted[position], tolerance))?
            else {
                continue;
            };
            let kernel = self.last_writer(position).unwrap_or("compiled code".into());
            let node = self.graph.producer(self.graph.base(value));
            let Origin { file, line, .. } = &node.origin;
            let message = format!(
                "{kernel} differs from ATen, first in {} at {file}:{line}: {extent}",
                node.op
            );
            return Ok(Some(Difference { value, message }));
        }
        Ok(None)
    }

    /// The name of the step that completes one of the results of [`Self::run`].
    fn last_writer(&self, position: usize) -> Option<String> {
        let outputs = self.graph.outputs.len();
        let input = position.checked_sub(outputs).map(|write| outputs + self.graph.writes[write].0);
        self.compiled.last_writer(input.unwrap_or(position))
    }

    /// Runs `program` as a trial. Returns the outputs, and then the written inputs.
    fn run<'py>(
        &self,
        py: Python<'py>,
        program: &Compiled,
        inputs: &[Obj<'py>],
        symbols: &[i64],
    ) -> PyResult<Vec<Obj<'py>>> {
        let mut inputs = inputs.to_vec();
        for &(position, _) in &self.graph.writes {
            inputs[position] = tensors::duplicate(&inputs[position])?;
        }
        // SAFETY: the inputs are those of a run of the same Graph, and the conditions were chosen
        // to suit its symbols.
        let run = || unsafe { program.run(py, inputs.iter().cloned(), symbols) };
        let outputs = transaction::trial(py, || effects::around_program(None, run))?;
        Ok(outputs?
            .into_iter()
            .chain(self.graph.writes.iter().map(|write| inputs[write.0].clone()))
            .collect())
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 5e-2,
        DType::F16 => 1e-2,
        DType::F32 | DType::C64 => 1e-3,
        DType::F64 | DType::C128 => 1e-8,
        _ => 0.0,
    }
}

/// Describes how two tensors differ, if by more than the relative tolerance `share`.
fn compare(got: &Obj<'_>, wanted: &Obj<'_>, share: f64) -> PyResult<Option<String>> {
    let agree = if tensors::borrow(wanted)?.dtype().is_some_and(|dtype| tolerance(dtype) > 0.0) {
        let sizes = wanted
            .call_method0("abs")?
            .call_method1("nan_to_num", (0, 0))?
            .call_method0("double")?;
        let scale = sizes.call_method0("mean")?.extract::<f64>()?.max(LEAST_SCALE);
        got.call_method1("isclose", (wanted, share, share * scale, true))?
    } else {
        got.call_method1("eq", (wanted,))?
    };
    let differ = agree.bitnot()?;
    let count: i64 = differ.call_method0("sum")?.extract()?;
    if count == 0 {
        return Ok(None);
    }
    let first = |tensor: &Obj<'_>| {
        Ok::<_, PyErr>(tensor.get_item(&differ)?.get_item(0)?.call_method0("item")?.to_string())
    };
    let total = wanted.call_method0("numel")?;
    Ok(Some(format!("{count} of {total} elements, such as {} for {}", first(got)?, first(wanted)?)))
}
