//! One run of a compiled region: fetches its inputs, runs its Program, and binds its results with
//! their histories.

use std::sync::Arc;

use firesteel_capture::object::Obj;
use firesteel_capture::trace::{Modes, Objects, Slot, Stop};
use firesteel_libtorch::private::{self, IsolatedAutograd};
use firesteel_libtorch::shim;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyFloat;

use super::checkpoint;
use super::freezing::Freezer;
use super::undo::Undo;
use crate::autograd::{FreedResult, Snapshot, Training};
use crate::host::tensors::{self, borrow};
use crate::host::{Compiled, RunError, effects};
use crate::lower::import::InputSource;
use crate::lower::outputs::{OutputBuilder, OutputId, OutputSpecs};
use crate::replay::Replay;
use crate::replay::journal::Journal;
use crate::replay::transaction::Savepoint;

/// A compiled range of a Trace's steps.
pub struct Region {
    pub inputs: Vec<InputSource>,
    pub effects: RegionEffects,
    pub inference: bool,
    /// Whether the Program can fail where eager does not.
    pub is_stricter_than_eager: bool,
    /// Whether a run is expected to fail for some elements of its inputs.
    pub may_fail: bool,
    pub runs_backward: bool,
    /// Whether it was compiled to do the job of an eager checkpoint around it.
    pub is_checkpointed: bool,
    /// `None` where there is nothing to compute.
    pub program: Option<Compiled>,
    pub freezer: Option<Freezer>,
    /// Covers the large inputs of which the region overwrites a few elements.
    pub undo: Option<Undo>,
    pub specs: OutputSpecs,
    pub bindings: Vec<(Slot, OutputId)>,
    pub training: Option<Arc<Training>>,
    pub spent: Vec<FreedResult>,
}

pub struct RegionEffects {
    /// The inputs that the region overwrites, by position.
    pub written: Vec<usize>,
    /// The inputs whose versions eager would advance.
    pub versioned: Vec<usize>,
    pub draws: bool,
    pub has_ordered_calls: bool,
}

pub enum RegionRun {
    Done,
    /// The run has changed nothing, and the steps must run eagerly. Holds the Program's error,
    /// unless the Program is known to be stricter than eager.
    Declined(Option<PyErr>),
}

impl Region {
    /// Runs the region. `may_be_undone` says whether a later step could still fail or miss, and so
    /// roll this work back.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        replay: &mut Replay<'_, 'py>,
        symbols: &[i64],
        may_be_undone: bool,
    ) -> Result<RegionRun, Stop> {
        self.attempt(py, replay, symbols, may_be_undone).map_err(|error| replay.fail(error))
    }

    fn attempt<'py>(
        &self,
        py: Python<'py>,
        replay: &mut Replay<'_, 'py>,
        symbols: &[i64],
        may_be_undone: bool,
    ) -> PyResult<RegionRun> {
        let mut inputs = Objects::with_capacity(self.inputs.len());
        for input in &self.inputs {
            inputs.push(input.fetch(py, replay)?);
        }
        if self.must_run_eagerly(py, &inputs)? {
            return Ok(RegionRun::Declined(None));
        }
        replay.modes.set(Modes { inference: self.inference, ..shim::modes() })?;
        if may_be_undone {
            self.note_changes(replay, &inputs, true)?;
        }
        let savepoint = replay.transaction.savepoint(self.effects.draws)?;
        if let Some(undo) = &self.undo {
            let arguments = self.arguments(py, &inputs).collect();
            // SAFETY: the guards and the variant's checks vouch for the layouts and the conditions.
            unsafe { undo.save(py, &mut replay.transaction, arguments, symbols) }?;
        }
        let journal = self.journal(replay, &savepoint, may_be_undone)?;
        let mut snapshot =
            self.training.as_ref().map(|training| Snapshot::take(training, replay)).transpose()?;

        let run = || self.run_program(py, &inputs, symbols);
        let outputs = match effects::around_program(journal.as_ref().map(|journal| &journal.0), run)
        {
            Ok(outputs) => outputs,
            // Some writes may have been made, so only an undo log can allow another attempt.
            Err(RunError::TooLate(error)) if !self.effects.written.is_empty() => {
                if !may_be_undone {
                    self.note_changes(replay, &inputs, false)?;
                }
                return Err(error);
            }
            Err(RunError::Clean(error) | RunError::TooLate(error))
                if error.is_instance_of::<PyException>(py) =>
            {
                replay.transaction.roll_back_to(&savepoint)?;
                return Ok(RegionRun::Declined(if self.is_stricter_than_eager {
                    None
                } else {
                    Some(error)
                }));
            }
            Err(error) => return Err(error.into()),
        };
        if let Some(journal) =
            journal.as_ref().filter(|_| may_be_undone && self.effects.has_ordered_calls)
        {
            journal.0.call_method1("copy_exposed", (&outputs[..],))?;
        }
        if let Some(snapshot) = &mut snapshot
            && journal.is_some()
        {
            snapshot.effects = replay.transaction.record_since(savepoint)?;
        }
        if !may_be_undone {
            self.note_changes(replay, &inputs, false)?;
        }
        for &position in &self.effects.versioned {
            borrow(&inputs[position])?.bump_version();
        }
        if self.is_checkpointed {
            checkpoint::take_over(py)?;
        }
        let _without_hooks = self.is_checkpointed.then(|| IsolatedAutograd::new(py)).transpose()?;
        let output_builder = OutputBuilder::new(py, &self.specs, [&inputs, &outputs], symbols);
        self.bind_results(replay, output_builder, snapshot)?;
        Ok(RegionRun::Done)
    }

    /// Whether something that no check covers would make this run differ from eager's.
    fn must_run_eagerly(&self, py: Python<'_>, inputs: &[Obj<'_>]) -> PyResult<bool> {
        let written = &self.effects.written;
        if !written.is_empty() && tensors::overlap(inputs, written) {
            return Ok(true);
        }
        if let Some(training) = &self.training
            && (training.prefers_eager()
                || !written.is_empty() && tensors::share_versions(inputs, written)
                || detects_anomalies(py)?)
        {
            return Ok(true);
        }
        if self.runs_backward && (private::has_saved_tensor_hooks(py)? || detects_anomalies(py)?) {
            return Ok(true);
        }
        self.program.as_ref().map_or(Ok(false), |program| Ok(!program.is_ready(py)?))
    }

    /// The journal, if a second run could not repeat the Program's effects without it.
    fn journal<'py>(
        &self,
        replay: &mut Replay<'_, 'py>,
        savepoint: &Savepoint,
        may_be_undone: bool,
    ) -> PyResult<Option<Journal<'py>>> {
        let may_run_again = may_be_undone || self.may_fail;
        let keeps_draws = self.training.is_some() || may_run_again && !savepoint.can_wind_back();
        if self.effects.has_ordered_calls || self.effects.draws && keeps_draws {
            return replay.transaction.journal().map(Some);
        }
        Ok(None)
    }

    fn arguments<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
    ) -> impl Iterator<Item = Obj<'py>> {
        self.inputs.iter().zip(inputs).map(move |(input, object)| match input {
            InputSource::Wrapper(_) => PyFloat::new(py, 0.0).into_any(),
            _ => object.clone(),
        })
    }

    fn run_program<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        symbols: &[i64],
    ) -> Result<Objects<'py>, RunError> {
        let Some(program) = &self.program else { return Ok(Objects::new()) };
        let arguments = self.arguments(py, inputs);
        // SAFETY: the guards and the variant's checks vouch for the inputs' layouts and for the
        // conditions.
        unsafe {
            let frozen = self
                .freezer
                .as_ref()
                .map(|freezer| freezer.results(py, inputs, symbols))
                .transpose()?;
            program.run(py, arguments.chain(frozen.into_iter().flatten()), symbols)
        }
    }

    fn bind_results<'py>(
        &self,
        replay: &mut Replay<'_, 'py>,
        mut output_builder: OutputBuilder<'_, 'py>,
        snapshot: Option<Snapshot>,
    ) -> PyResult<()> {
        self.spent.iter().try_for_each(|spent| spent.attach(&mut output_builder))?;
        if let Some((training, snapshot)) = self.training.as_ref().zip(snapshot) {
            let result = |slot| {
                self.bindings.iter().find(|binding| binding.0 == slot).map(|binding| binding.1)
            };
            training.attach(snapshot, &mut output_builder, result)?;
        }
        for &(slot, output_id) in &self.bindings {
            replay.set(slot, output_builder.get(output_id)?);
        }
        Ok(())
    }

    /// Tells the transaction about the region's writes and random draws. With `keep`, the
    /// transaction saves what it needs to undo them.
    fn note_changes<'py>(
        &self,
        replay: &mut Replay<'_, 'py>,
        inputs: &[Obj<'py>],
        keep: bool,
    ) -> PyResult<()> {
        for &position in &self.effects.written {
            let is_saved = self.undo.iter().any(|undo| undo.positions.contains(&position));
            match self.inputs[position] {
                _ if is_saved && keep => {}
                InputSource::Inner(wrapper, _) => {
                    replay.before_write(&replay.get(wrapper)?.clone(), keep)?
                }
                _ => replay.before_write(&inputs[position], keep)?,
            }
        }
        if self.effects.draws {
            replay.before_draw(keep)?;
        }
        Ok(())
    }
}

/// Whether anomaly detection is on. Autograd then checks each node's result for NaN and names the
/// operator that made it, which needs eager's own nodes.
pub fn detects_anomalies(py: Python<'_>) -> PyResult<bool> {
    static IS_ENABLED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    IS_ENABLED.import(py, "torch", "is_anomaly_enabled")?.call0()?.is_truthy()
}
