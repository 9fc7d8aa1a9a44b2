//! Lets tensor work be rolled back or run again, with no side effect happening twice.
//!
//! Work runs a second time after a bad index, when a branch on a size goes the other way, for a
//! second derivative, and in trials. A [`Transaction`] handles each kind of effect:
//!
//! | Effect | Second run |
//! |---|---|
//! | A write to the caller's tensor | The undo log puts the elements back |
//! | An ordered operator | The [`journal`] replays its result |
//! | A random draw, with no other thread | The generator is rewound |
//! | A random draw beside other threads, or on the CPU for a second derivative | The journal replays it |
//! | A random draw in a [`trial`] | It is made from a private generator |
//!
//! Rewinding a generator beside other threads would hand one of them the same numbers twice.

use firesteel_capture::activity::has_other_threads;
use pyo3::prelude::*;

use super::generators::GeneratorStates;
use super::journal::{self, Journal};
use super::undo::{Restore, UndoLog};
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::DispatchModeGuard;

pub struct Transaction<'py> {
    py: Python<'py>,
    undo: UndoLog<'py>,
    /// `None` until it is needed.
    journal: Option<Journal<'py>>,
    /// The generators' states from before the first draw, unless they are shared.
    generators: Option<GeneratorStates>,
    /// Whether other threads may draw from the generators. `None` until that matters.
    is_shared: Option<bool>,
    /// A write or a draw was not saved, because nothing after it was expected to fail.
    is_incomplete: bool,
}

/// The start of a nested transaction, which covers one Program. A Program writes to an input only
/// once nothing can fail, unless the elements have been saved for [`Transaction::saved_part`].
pub struct Savepoint {
    /// The lengths of the journal and of the undo log.
    position: usize,
    writes: usize,
    generators: Option<GeneratorStates>,
}

/// What a nested transaction has done, kept for [`Transaction::repeating`].
#[derive(Default)]
pub struct Record {
    journal: Option<Py<PyAny>>,
    generators: Option<GeneratorStates>,
}

impl<'py> Transaction<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Transaction {
            py,
            undo: UndoLog::default(),
            journal: None,
            generators: None,
            is_shared: None,
            is_incomplete: false,
        }
    }

    /// Call before one of the caller's tensors is overwritten.
    pub fn before_write(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<()> {
        self.undo.save(tensor)
    }

    /// Call instead of [`Self::before_write`] once the elements that will be overwritten have been
    /// saved.
    pub fn saved_part(&mut self, tensors: &[Bound<'py, PyAny>], restore: Restore<'py>) {
        self.undo.add(tensors, restore);
    }

    /// Call before a random draw. Says whether the draw has to be made under the journal.
    pub fn before_draw(&mut self) -> PyResult<bool> {
        if self.generators.is_none() {
            self.generators = self.save_generators()?;
        }
        Ok(self.generators.is_none())
    }

    /// Call before a draw from a generator of the program's own. Returns as [`Self::before_draw`].
    pub fn before_draw_from(&mut self, generator: &Bound<'py, PyAny>) -> PyResult<bool> {
        if !self.is_shared() {
            let state = generator.call_method0("get_state")?;
            let generator = generator.clone();
            let restore = move || generator.call_method1("set_state", (state,)).map(drop);
            self.undo.add(&[], Box::new(restore));
        }
        Ok(self.is_shared())
    }

    fn is_shared(&mut self) -> bool {
        *self.is_shared.get_or_insert_with(|| {
            // Autograd keeps a thread for each GPU. It has no frame, and draws only for a caller.
            let frames = || self.py.import("sys")?.call_method0("_current_frames")?.len();
            has_other_threads(self.py) && !frames().is_ok_and(|threads| threads == 1)
        })
    }

    fn save_generators(&mut self) -> PyResult<Option<GeneratorStates>> {
        if self.is_shared() { Ok(None) } else { GeneratorStates::save(self.py).map(Some) }
    }

    /// Call instead of [`Self::before_write`] or [`Self::before_draw`] once nothing is expected to
    /// fail. The run can then no longer be rolled back.
    pub fn give_up(&mut self) {
        self.is_incomplete = true;
    }

    pub fn has_journal(&self) -> bool {
        self.journal.is_some()
    }

    /// Whether the journal has effects left to replay.
    pub fn is_behind(&self) -> PyResult<bool> {
        self.journal.as_ref().map_or(Ok(false), Journal::is_behind)
    }

    pub fn journal(&mut self) -> PyResult<Journal<'py>> {
        let is_shared = self.is_shared();
        let journal = self.journal.take().map_or_else(|| Journal::new(self.py, is_shared), Ok)?;
        Ok(self.journal.insert(journal).clone())
    }

    pub fn savepoint(&mut self, draws: bool) -> PyResult<Savepoint> {
        let generators = if draws { self.save_generators()? } else { None };
        Ok(Savepoint {
            position: self.journal.as_ref().map_or(Ok(0), Journal::position)?,
            writes: self.undo.length(),
            generators,
        })
    }

    pub fn roll_back_to(&mut self, savepoint: &Savepoint) -> PyResult<()> {
        self.undo.restore(savepoint.writes)?;
        savepoint.generators.iter().try_for_each(|generators| generators.restore(self.py))?;
        self.journal
            .iter()
            .try_for_each(|journal| journal.rewind(savepoint.position, savepoint.can_wind_back()))
    }

    /// Keeps what has been done since the savepoint, all of whose draws on the CPU must be in the
    /// journal.
    pub fn record_since(&self, savepoint: Savepoint) -> PyResult<Record> {
        let journal =
            self.journal.as_ref().map(|journal| journal.since(savepoint.position)).transpose()?;
        let generators = savepoint.generators.and_then(GeneratorStates::without_cpu);
        Ok(Record { journal: journal.map(|journal| journal.0.unbind()), generators })
    }

    /// Undoes the run. Returns false, with nothing changed, after [`Self::give_up`].
    pub fn roll_back(&mut self) -> PyResult<bool> {
        if self.is_incomplete {
            return Ok(false);
        }
        let start = Savepoint { position: 0, writes: 0, generators: self.generators.take() };
        self.roll_back_to(&start).map(|()| true)
    }

    /// Ends a run. If it was rolled back, the journal replays its effects to whatever code runs
    /// next.
    pub fn end(&self, is_rolled_back: bool) -> PyResult<()> {
        match &self.journal {
            Some(journal) if is_rolled_back => journal.begin_rerun(),
            _ => journal::end_rerun_if_caught_up(self.py),
        }
    }

    /// Gives `work` a transaction that replays the effects in `record`. Also returns whether `work`
    /// used them all.
    pub fn repeating<R>(
        py: Python<'py>,
        record: &Record,
        work: impl FnOnce(Self) -> R,
    ) -> PyResult<(R, bool)> {
        let journal =
            record.journal.as_ref().map(|it| Journal(it.bind(py).clone()).since(0)).transpose()?;
        let mut present = None;
        if let Some(earlier) = &record.generators {
            present = Some(GeneratorStates::of_accelerators(py)?);
            earlier.restore(py)?;
        }
        let result = work(Transaction { journal: journal.clone(), ..Transaction::new(py) });
        present.iter().try_for_each(|present| present.restore(py))?;
        Ok((result, !journal.as_ref().map_or(Ok(false), Journal::is_behind)?))
    }
}

impl Savepoint {
    /// Whether the generators can be rewound to this savepoint. If not, draws must be made
    /// under the journal.
    pub fn can_wind_back(&self) -> bool {
        self.generators.is_some()
    }
}

/// Runs `work` on copies of the generators as they are now, so that the program's random numbers
/// stay as they were. Beside other threads, an accelerator's generator does move on.
pub fn trial<R>(py: Python<'_>, work: impl FnOnce() -> R) -> PyResult<R> {
    let accelerators = GeneratorStates::of_accelerators(py)?;
    let private_draws =
        DispatchModeGuard::new(&helpers::journal(py)?.call_method0("PrivateDraws")?)?;
    let result = work();
    drop(private_draws);
    if !has_other_threads(py) {
        accelerators.restore(py)?;
    }
    Ok(result)
}
