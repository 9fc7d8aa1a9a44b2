//! The backends, which run a Trace.
//!
//! `eager` replays the Trace's steps. `aot_eager` and `native` cut the Trace into *regions* at the
//! calls that must run eagerly, and compile each region. The step at which a region starts keeps a
//! few [`Variant`]s. Each is valid for the inputs that pass its checks.

mod build;
mod checkpoint;
mod entry;
pub mod export;
mod freezing;
mod region;
mod undo;
mod user_backend;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use firesteel_capture::trace::{Backend, Executable, Objects, Stop, Trace};
use firesteel_capture::{counters, fall_back, panic_as_error};
use pyo3::prelude::*;

pub use self::user_backend::UserBackend;

use self::checkpoint::Enclosure;
use self::entry::Fit;
use self::region::{Region, RegionEffects, RegionRun};
use crate::autograd::Runner;
use crate::host::refusal::is_refusal;
use crate::lower::checks::{self, Check, SymbolValues};
use crate::lower::compile::{self, Failure};
use crate::lower::example_values::ExampleValues;
use crate::lower::lowering::{self, Lowering, LoweringPolicy};
use crate::lower::{Options, custom};
use crate::replay::{Replay, Script, journal};

/// Inputs that fit none of this many variants are left to eager.
const VARIANT_LIMIT: usize = 8;

pub struct Eager;

impl Backend for Eager {
    fn prepare(&self, py: Python<'_>, trace: Arc<Trace>) -> Box<dyn Executable> {
        Box::new(Script::new(py, trace, custom::fake_predicts))
    }
}

pub struct Compiling(pub Options);

impl Backend for Compiling {
    fn prepare(&self, py: Python<'_>, trace: Arc<Trace>) -> Box<dyn Executable> {
        Box::new(CompiledTrace::new(py, trace, self.0))
    }
}

fn new_runner(py: Python<'_>, trace: Arc<Trace>, options: Options) -> Box<dyn Runner> {
    Box::new(CompiledTrace::new(py, trace, options))
}

struct CompiledTrace {
    script: Arc<Script>,
    options: Options,
    /// For each step, the variants of the region that starts there, if one does.
    starts: Vec<OnceLock<Box<RegionStart>>>,
    /// See [`LoweringPolicy::table_ops_only`].
    table_ops_only: AtomicBool,
    /// Cleared once a region with steps that run ahead has turned out to need a backward. That may
    /// run the region's steps again, and knows only of the writes in the Graph.
    may_run_ahead: AtomicBool,
    /// Keeps a log message from repeating.
    has_met_checkpoint: AtomicBool,
}

#[derive(Default)]
struct RegionStart {
    variants: [OnceLock<Box<Variant>>; VARIANT_LIMIT],
    /// A float that a variant was specialised on has changed, so new variants do not specialise on
    /// floats.
    floats_vary: AtomicBool,
}

/// One compiled version of a region, with the checks that its inputs must pass.
struct Variant {
    steps: Range<usize>,
    checks: Vec<Check>,
    /// How many of the checks are [`Check::Ahead`].
    steps_ahead: usize,
    /// `None` where the steps run eagerly.
    region: Option<Region>,
}

impl Executable for CompiledTrace {
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Bound<'py, PyAny>],
    ) -> Result<Objects<'py>, Stop> {
        if journal::is_rerunning() {
            return self.script.run(py, inputs);
        }
        self.script.perform(py, inputs, |replay| self.run_steps(py, replay))
    }
}

impl Runner for CompiledTrace {
    fn script(&self) -> &Script {
        &self.script
    }

    fn run_steps<'py>(&self, py: Python<'py>, replay: &mut Replay<'_, 'py>) -> Result<(), Stop> {
        let mut position = 0;
        while position < self.starts.len() {
            let advanced = panic_as_error(|| self.advance(py, replay, position));
            position = advanced.unwrap_or_else(|error| {
                fall_back(py, &error.to_string());
                Err(replay.fail(error))
            })?;
        }
        Ok(())
    }
}

impl CompiledTrace {
    fn new(py: Python<'_>, trace: Arc<Trace>, options: Options) -> Self {
        let script = Arc::new(Script::new(py, trace, custom::fake_predicts));
        let starts = script.trace.steps.iter().map(|_| OnceLock::new()).collect();
        CompiledTrace {
            script,
            options,
            starts,
            table_ops_only: false.into(),
            may_run_ahead: true.into(),
            has_met_checkpoint: false.into(),
        }
    }

    /// Runs at least the step at `start`, and returns the index of the first step that has not run.
    fn advance<'py>(
        &self,
        py: Python<'py>,
        replay: &mut Replay<'_, 'py>,
        start: usize,
    ) -> Result<usize, Stop> {
        let place = self.starts[start].get_or_init(Box::default);
        let mut end = start + 1;
        let enclosure = match self.script.tracks_gradients {
            true => Enclosure::now(py).map_err(|error| replay.fail(error))?,
            false => Enclosure::Outside,
        };
        let is_checkpointed = enclosure.is_whole() && start == 0 && self.script.trace.is_pure_call;
        if enclosure != Enclosure::Outside && !is_checkpointed {
            return self.leave_to_checkpoint(replay, start);
        }
        for cell in &place.variants {
            let is_new = cell.get().is_none();
            if is_new {
                // A backward could not be traced now, and the variant would stay eager for ever.
                if self.script.tracks_gradients
                    && region::detects_anomalies(py).map_err(|error| replay.fail(error))?
                {
                    return replay.steps(start..self.starts.len());
                }
                let policy = LoweringPolicy {
                    may_fix_floats: !place.floats_vary.load(Relaxed),
                    table_ops_only: false,
                    is_checkpointed,
                    is_for_export: false,
                };
                let mut example_values = ExampleValues::new(replay, &self.script.trace, start);
                let variant = self.lower(py, &mut example_values, policy)?;
                // Another thread may have filled the cell first. Its variant is equally valid.
                let _ = cell.set(Box::new(variant));
                if example_values.position() > start {
                    return Ok(example_values.position());
                }
            }
            let Some(variant) = cell.get() else { break };
            let mut symbols = SymbolValues::new();
            let is_for_elsewhere = variant.region.as_ref().is_some_and(|region| {
                region.training.is_some() && region.is_checkpointed != is_checkpointed
            });
            if is_for_elsewhere {
                end = variant.steps.end;
                continue;
            }
            match entry::check(py, &variant.checks, replay, &mut symbols)? {
                Fit::Yes => return self.enter(py, variant, replay, &symbols, enclosure),
                Fit::OtherFloat => place.floats_vary.store(true, Relaxed),
                Fit::No => {}
            }
            end = variant.steps.end;
            if is_new {
                break;
            }
        }
        replay.steps(start..end)
    }

    fn enter<'py>(
        &self,
        py: Python<'py>,
        variant: &Variant,
        replay: &mut Replay<'_, 'py>,
        symbols: &[i64],
        enclosure: Enclosure,
    ) -> Result<usize, Stop> {
        let steps = variant.steps.clone();
        let Some(region) = &variant.region else { return replay.steps(steps) };
        // Another variant's checks may have run steps that this one has compiled.
        if variant.steps_ahead < replay.count_ahead(steps.clone()) {
            return replay.steps(steps);
        }
        if let Enclosure::Whole { repeats_draws } = enclosure {
            let RegionEffects { written, draws, has_ordered_calls, .. } = &region.effects;
            let has_effects = !written.is_empty() || *has_ordered_calls || *draws && !repeats_draws;
            if !region.is_checkpointed || steps.end < self.starts.len() || has_effects {
                return self.leave_to_checkpoint(replay, steps.start);
            }
        }
        match region.run(py, replay, symbols, self.script.is_risky_from(steps.end))? {
            RegionRun::Done if steps.end == self.starts.len() => Ok(steps.end),
            RegionRun::Done => {
                steps.clone().for_each(|index| replay.release(index));
                Ok(steps.end)
            }
            // Run the steps eagerly. They either raise the error that the user should see, or
            // succeed, which shows that the Program's error was our fault.
            RegionRun::Declined(error) => {
                replay.checks_fake_kernels |= error.is_some();
                let next = replay.steps(steps)?;
                if let Some(error) = error {
                    fall_back(py, &error.to_string());
                }
                Ok(next)
            }
        }
    }

    /// Runs all the remaining steps eagerly, so that they save what the checkpoint around them
    /// expects.
    fn leave_to_checkpoint(
        &self,
        replay: &mut Replay<'_, '_>,
        start: usize,
    ) -> Result<usize, Stop> {
        if !self.has_met_checkpoint.swap(true, Relaxed) {
            tracing::debug!(
                target: "dispatch",
                "runs eagerly inside a checkpoint whose function it cannot replace: \
                 compile the code that calls `checkpoint` instead"
            );
        }
        replay.steps(start..self.starts.len())
    }

    /// Lowers as many steps as form one region. If the first cannot be lowered, the variant is that
    /// step alone.
    fn lower<'py>(
        &self,
        py: Python<'py>,
        example_values: &mut ExampleValues<'_, '_, 'py>,
        mut policy: LoweringPolicy,
    ) -> Result<Variant, Stop> {
        let _scope = self.script.trace.id.enter();
        let start = example_values.start;
        let mut limit = self.starts.len();
        let _pause = CollectorPause::new(py);
        let lowered = compile::catching_panics(|| {
            loop {
                policy.table_ops_only = self.table_ops_only.load(Relaxed);
                let mut lowering =
                    Lowering::new(py, &self.script, self.options, example_values, policy)?;
                lowering.tracer.borrow_mut().may_run_ahead = self.may_run_ahead.load(Relaxed);
                match lowering.steps(limit)? {
                    (end, _) if end == start => return Ok(None),
                    (end, true) => match self.finish(lowering, end)? {
                        Some(variant) => return Ok(Some(variant)),
                        None => limit = end,
                    },
                    (end, false) => limit = end,
                }
            }
        });
        let end = match lowered {
            Ok(Some(variant)) => return Ok(variant),
            Ok(None) => start + 1,
            Err(failure) => Failure::report(failure, py, example_values.replay).map(|()| limit)?,
        };
        counters::OPAQUE_CALLS.add(lowering::torch_calls(&self.script.trace, start..end));
        Ok(Variant { steps: start..end, checks: Vec::new(), steps_ahead: 0, region: None })
    }

    /// Compiles what has been lowered. `None` if the steps must be lowered again, with the
    /// operators that the table lacks left to eager, or with no step run ahead.
    fn finish(
        &self,
        mut lowering: Lowering<'_, '_, '_, '_>,
        end: usize,
    ) -> Result<Option<Variant>, Failure> {
        let py = lowering.py;
        let steps = lowering.example_values.start..end;
        let failure = match compile::catching_panics(|| build::region(&mut lowering, steps.clone()))
        {
            Ok(region) => {
                if tracing::enabled!(target: "dynamic", tracing::Level::DEBUG) {
                    let examples = lowering.symbols.lock().shapes.hints().to_vec();
                    checks::log_dynamic_inputs(lowering.trace, &lowering.checks, &examples);
                }
                let checks = lowering.checks;
                let steps_ahead =
                    checks.iter().filter(|it| matches!(it, Check::Ahead { .. })).count();
                if steps_ahead > 0 && region.training.is_some() {
                    self.may_run_ahead.store(false, Relaxed);
                    return Ok(None);
                }
                return Ok(Some(Variant { steps, checks, steps_ahead, region: Some(region) }));
            }
            Err(failure) => failure,
        };
        let is_refused = matches!(&failure, Failure::Raised(error) if is_refusal(py, error));
        failure.report(py, lowering.example_values.replay).map_err(Failure::Stop)?;
        if is_refused && lowering.has_unknown_derivatives() {
            self.table_ops_only.store(true, Relaxed);
            return Ok(None);
        }
        counters::OPAQUE_CALLS.add(lowering::torch_calls(lowering.trace, steps.clone()));
        Ok(Some(Variant { steps, checks: Vec::new(), steps_ahead: 0, region: None }))
    }
}

/// A scope guard that turns off Python's cycle collector. The many short-lived fakes would
/// otherwise trigger full collections, which take longer than lowering itself, and whose finalisers
/// would run under our dispatch mode.
struct CollectorPause<'py>(Option<Python<'py>>);

impl<'py> CollectorPause<'py> {
    fn new(py: Python<'py>) -> Self {
        // SAFETY: `py` shows that the thread is attached.
        CollectorPause((unsafe { pyo3::ffi::PyGC_Disable() } != 0).then_some(py))
    }
}

impl Drop for CollectorPause<'_> {
    fn drop(&mut self) {
        if self.0.is_some() {
            // SAFETY: the token shows that the thread is attached.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
    }
}
