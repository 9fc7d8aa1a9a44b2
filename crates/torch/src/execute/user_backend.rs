//! Runs a Trace through a user's backend, which compiles FX graphs as it would for `torch.compile`.
//!
//! Each run of steps that FX can express becomes one graph, and the other steps are replayed. Sizes
//! are static, except after a step whose sizes depend on data. A graph is then compiled for each
//! set of sizes that it meets, once an eager run has shown that its steps behave as recorded.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use firesteel_capture::lock;
use firesteel_capture::object::Obj;
use firesteel_capture::trace::{
    Backend, Call, Executable, Objects, Observed, Pattern, Slot, Stop, Trace, TraceStep,
};
use firesteel_libtorch::{helpers, private};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::tensors;
use crate::lower::custom;
use crate::replay::{self, Replay, Script, journal};

/// Inputs that fit none of this many compiled graphs are left to eager.
const VARIANT_LIMIT: usize = 8;

pub struct UserBackend(pub Arc<Py<PyAny>>);

impl Backend for UserBackend {
    fn prepare(&self, py: Python<'_>, trace: Arc<Trace>) -> Box<dyn Executable> {
        let script = Script::new(py, trace, custom::fake_predicts);
        let regions = regions(py, &script);
        Box::new(UserTrace { script, regions, compiler: self.0.clone() })
    }
}

struct UserTrace {
    script: Script,
    regions: Vec<FxRegion>,
    compiler: Arc<Py<PyAny>>,
}

/// Consecutive steps that make one FX graph.
struct FxRegion {
    steps: Range<usize>,
    /// The tensors that the graph takes.
    inputs: Vec<Slot>,
    /// The numbers that it holds as constants.
    numbers: Vec<Slot>,
    outputs: Vec<Slot>,
    /// The backend's callables, by the text that `fx_graphs.signature` gives for their inputs.
    variants: Mutex<FxHashMap<String, Arc<Py<PyAny>>>>,
}

fn calls(trace: &Trace, steps: Range<usize>) -> impl Iterator<Item = &Call> {
    trace.steps[steps].iter().filter_map(TraceStep::as_call)
}

fn is_tensor(trace: &Trace, slot: Slot) -> bool {
    matches!(trace.slots[slot], Observed::Tensor(_))
}

fn gives_only_tensors(py: Python<'_>, trace: &Trace, pattern: &Pattern) -> bool {
    match pattern {
        Pattern::Bind(slot) | Pattern::Same(slot) => is_tensor(trace, *slot),
        Pattern::Items(items) => items.iter().all(|item| gives_only_tensors(py, trace, item)),
        Pattern::Constant(value) => value.is_none(py),
    }
}

/// The step's call, if an FX graph can hold it.
fn expressible<'a>(py: Python<'_>, script: &'a Script, index: usize) -> Option<&'a Call> {
    let TraceStep::Call(call) = &script.trace.steps[index] else { return None };
    let is_plain = !call.effects.data_dependent
        && !call.effects.has_effects
        && !script.is_ordered(index)
        && call.origin.checkpoint == 0
        && gives_only_tensors(py, &script.trace, &call.result);
    let accepts = || {
        let (args, kwargs) = replay::arguments(py, call, &|_| Ok(py.None().into_bound(py)))?;
        helpers::fx_graphs(py)?.call_method1("accepts", (&call.callee, args, kwargs))?.is_truthy()
    };
    (is_plain && accepts().unwrap_or(false)).then_some(call)
}

fn regions(py: Python<'_>, script: &Script) -> Vec<FxRegion> {
    let trace = &script.trace;
    let steps: Vec<_> =
        (0..trace.steps.len()).filter_map(|at| Some((at, expressible(py, script, at)?))).collect();
    let runs = steps.chunk_by(|a, b| a.0 + 1 == b.0 && a.1.modes == b.1.modes);
    let region = |run: &[(usize, &Call)]| {
        let steps = run[0].0..run[0].0 + run.len();
        let mut seen = FxHashSet::default();
        let mut read = Vec::new();
        let mut outputs = Vec::new();
        for (_, call) in run {
            call.visit_arguments(&mut |slot| read.extend(seen.insert(slot).then_some(slot)));
            call.result.visit(&mut |slot| outputs.extend(seen.insert(slot).then_some(slot)));
        }
        outputs.retain(|&slot| script.is_needed_from(slot, steps.end));
        let (inputs, numbers) = read.into_iter().partition(|&slot| is_tensor(trace, slot));
        FxRegion { steps, inputs, numbers, outputs, variants: Mutex::default() }
    };
    runs.map(region).collect()
}

impl Executable for UserTrace {
    fn run<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>]) -> Result<Objects<'py>, Stop> {
        // An eager checkpoint counts on the tensors that eager's operators save.
        let is_in_checkpoint =
            self.script.tracks_gradients && private::is_in_checkpoint(py).map_err(Stop::Raised)?;
        if journal::is_rerunning() || is_in_checkpoint {
            return self.script.run(py, inputs);
        }
        self.script.perform(py, inputs, |replay| {
            let mut position = 0;
            for region in &self.regions {
                replay.steps(position..region.steps.start)?;
                self.run_region(py, region, replay)?;
                position = region.steps.end;
            }
            replay.steps(position..self.script.trace.steps.len()).map(drop)
        })
    }
}

impl UserTrace {
    fn run_region<'py>(
        &self,
        py: Python<'py>,
        region: &FxRegion,
        replay: &mut Replay<'_, 'py>,
    ) -> Result<(), Stop> {
        let fetch = |slots: &[Slot]| {
            let objects = slots.iter().map(|&slot| replay.get(slot).cloned());
            PyTuple::new(py, objects.collect::<PyResult<Vec<_>>>()?)
        };
        let describe = || {
            let (inputs, numbers) = (fetch(&region.inputs)?, fetch(&region.numbers)?);
            let signature = helpers::fx_graphs(py)?.call_method1("signature", (&inputs, &numbers));
            Ok((inputs, numbers, signature?.to_string()))
        };
        let (inputs, numbers, signature) = describe().map_err(Stop::Raised)?;
        // A backend takes the inputs of its graph for separate tensors.
        let mut steps = calls(&self.script.trace, region.steps.clone());
        if steps.any(|call| !call.effects.writes.is_empty())
            && tensors::overlap(inputs.as_slice(), &Vec::from_iter(0..inputs.len()))
        {
            return replay.steps(region.steps.clone()).map(drop);
        }
        let (found, count) = {
            let variants = lock(&region.variants);
            (variants.get(&signature).cloned(), variants.len())
        };
        let is_eager = found.is_none() && self.script.varies;
        if is_eager {
            replay.steps(region.steps.clone())?;
        }
        if found.is_none() && count >= VARIANT_LIMIT {
            return if is_eager { Ok(()) } else { replay.steps(region.steps.clone()).map(drop) };
        }
        let modes = calls(&self.script.trace, region.steps.clone()).next().map(|call| call.modes);
        modes.map_or(Ok(()), |modes| replay.modes.set(modes)).map_err(Stop::Raised)?;
        let compiled = match found {
            Some(compiled) => compiled,
            None => {
                let compiled = self.compile(region, &inputs, &numbers).map_err(Stop::Raised)?;
                lock(&region.variants).entry(signature).or_insert(Arc::new(compiled)).clone()
            }
        };
        if !is_eager {
            let outcome = self.call(region, compiled.bind(py), inputs, replay);
            outcome.map_err(|error| replay.fail(error))?;
            region.steps.clone().for_each(|index| replay.release(index));
        }
        Ok(())
    }

    fn compile<'py>(
        &self,
        region: &FxRegion,
        inputs: &Bound<'py, PyTuple>,
        numbers: &Bound<'py, PyTuple>,
    ) -> PyResult<Py<PyAny>> {
        let py = inputs.py();
        let builder = helpers::fx_graphs(py)?.call_method0("Builder")?;
        let mut values: FxHashMap<_, _> = region.numbers.iter().copied().zip(numbers).collect();
        for (&slot, example) in region.inputs.iter().zip(inputs) {
            values.insert(slot, builder.call_method1("input", (example,))?);
        }
        for call in calls(&self.script.trace, region.steps.clone()) {
            let (args, kwargs) = replay::arguments(py, call, &|slot| Ok(values[&slot].clone()))?;
            let node = builder.call_method1("call", (&call.callee, args, kwargs))?;
            bind(&builder, &call.result, node, &mut values)?;
        }
        let outputs: Vec<_> = region.outputs.iter().map(|slot| &values[slot]).collect();
        Ok(builder.call_method1("compile", (&*self.compiler, outputs))?.unbind())
    }

    fn call<'py>(
        &self,
        region: &FxRegion,
        compiled: &Obj<'py>,
        inputs: Bound<'py, PyTuple>,
        replay: &mut Replay<'_, 'py>,
    ) -> PyResult<()> {
        let is_risky = self.script.is_risky_from(region.steps.start);
        let effects = || calls(&self.script.trace, region.steps.clone()).map(|call| &call.effects);
        // A write may reach any input, through a view that the graph makes.
        if effects().any(|it| !it.writes.is_empty()) {
            inputs.iter().try_for_each(|input| replay.before_write(&input, is_risky))?;
        }
        if effects().any(|it| it.random) {
            replay.before_draw(is_risky)?;
        }
        let results = compiled.call1(inputs)?;
        for (position, &slot) in region.outputs.iter().enumerate() {
            replay.set(slot, results.get_item(position)?);
        }
        Ok(())
    }
}

/// Gives each new slot of `pattern` its part of the result of `node`.
fn bind<'py>(
    builder: &Obj<'py>,
    pattern: &Pattern,
    node: Obj<'py>,
    values: &mut FxHashMap<Slot, Obj<'py>>,
) -> PyResult<()> {
    match pattern {
        Pattern::Bind(slot) => _ = values.insert(*slot, node),
        Pattern::Items(items) => {
            for (position, item) in items.iter().enumerate() {
                bind(builder, item, builder.call_method1("item", (&node, position))?, values)?;
            }
        }
        Pattern::Same(_) | Pattern::Constant(_) => {}
    }
    Ok(())
}
