//! Runs the steps of a Trace eagerly, on real tensors.
//!
//! A [`Replay`] holds the slots of one run. Compiled regions read and bind the same slots, so eager
//! steps and regions can alternate. The Replay's [`Transaction`] rolls the run back if a step
//! fails.

mod checkpoints;
pub(crate) mod generators;
pub mod journal;
mod modes;
pub mod transaction;
pub mod transforms;
mod undo;

use firesteel_capture::object::Obj;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cranelift_entity::{EntityRef, SecondaryMap};
use firesteel_capture::object::c_function;
use firesteel_capture::trace::{
    Call, Executable, Objects, Observed, Pattern, Slot, Stop, Term, Trace, TraceStep,
};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice, PyTuple};
use rustc_hash::FxHashSet;

use self::checkpoints::{Checkpoints, CurrentChecks};
use self::journal::Ordering;
use self::modes::ModeSwitch;
use self::transaction::Transaction;
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::{self, ends_recomputation, operator_library};
use firesteel_libtorch::shim::TensorRef;
use firesteel_passes::undo::MIN_INPUT_BYTES;

/// Says whether a custom operator's fake kernel predicts this result for these arguments.
pub type FakeCheck =
    for<'py> fn(&Obj<'py>, Bound<'py, PyTuple>, Bound<'py, PyDict>, &Obj<'py>) -> PyResult<bool>;

/// A Trace, with the analyses that a replay needs: slot liveness, and which steps may fail or have
/// ordered effects.
pub struct Script {
    pub trace: Arc<Trace>,
    /// For each slot, the last step that names it. `None` for an output.
    last_use: SecondaryMap<Slot, Option<usize>>,
    /// For each step, the slots that nothing reads after it.
    dying: Vec<Vec<Slot>>,
    /// No step from here on is expected to fail or miss.
    safe_from: usize,
    /// The sizes of the Trace's tensors may differ from run to run.
    pub varies: bool,
    orderings: Vec<Ordering>,
    /// Whether autograd records any step.
    pub tracks_gradients: bool,
    has_checkpoints: bool,
    checkpoints: Checkpoints,
    /// The Trace relies on a fake kernel that has turned out to be wrong, so every run misses.
    is_stale: AtomicBool,
    check_fake: FakeCheck,
}

impl Script {
    pub fn new(py: Python<'_>, trace: Arc<Trace>, check_fake: FakeCheck) -> Self {
        let trace = transforms::fold(py, trace);
        let mut last_use = SecondaryMap::<Slot, Option<usize>>::new();
        let mut varies = trace.inputs.iter().any(|input| input.varying != 0);
        let mut safe_from = 0;
        for (index, step) in trace.steps.iter().enumerate() {
            step.visit(&mut |slot| last_use[slot] = Some(index));
            let risky = match step {
                TraceStep::Assume(..) => true,
                TraceStep::Call(call) => {
                    varies |= call.effects.data_dependent;
                    let form_may_change =
                        !matches!(call.result, Pattern::Bind(_)) && call.effects.writes.is_empty();
                    call.effects.may_fail || (varies && form_may_change)
                }
            };
            if risky {
                safe_from = index + 1;
            }
        }
        trace.outputs.iter().for_each(|slot| last_use[*slot] = None);
        let mut dying = vec![Vec::new(); trace.steps.len()];
        for (slot, index) in last_use.iter() {
            index.inspect(|index| dying[*index].push(slot));
        }
        let orderings = journal::orderings(py, &trace)
            .unwrap_or_else(|_| vec![Ordering::Hidden; trace.steps.len()]);
        let checkpoints = Checkpoints::new(&trace, |slot| last_use[slot].is_none());
        let calls = || trace.steps.iter().filter_map(TraceStep::as_call);
        let requires_grad = |it: &Observed| matches!(it, Observed::Tensor(it) if it.requires_grad);
        let tracks_gradients =
            calls().any(|call| call.modes.grad) && trace.slots.values().any(requires_grad);
        let has_checkpoints = calls().any(|call| call.origin.checkpoint != 0);
        let is_stale = AtomicBool::new(false);
        Script {
            trace,
            last_use,
            dying,
            safe_from,
            varies,
            orderings,
            tracks_gradients,
            has_checkpoints,
            checkpoints,
            is_stale,
            check_fake,
        }
    }

    /// Whether the step may have effects that must keep their order, such as a custom operator's.
    pub fn is_ordered(&self, index: usize) -> bool {
        !matches!(self.orderings[index], Ordering::None)
    }

    /// Whether step `index` or a later one uses this slot, or the slot is an output of the Trace.
    pub fn is_needed_from(&self, slot: Slot, index: usize) -> bool {
        self.last_use[slot].is_none_or(|last| last >= index)
    }

    /// Makes one run inside a transaction. `drive` executes the steps.
    pub fn perform<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Bound<'py, PyAny>],
        drive: impl FnOnce(&mut Replay<'_, 'py>) -> Result<(), Stop>,
    ) -> Result<Objects<'py>, Stop> {
        // An eager checkpoint around this run counts on what an inner one would hand it.
        if self.is_stale.load(Relaxed)
            || self.has_checkpoints && private::is_in_checkpoint(py).map_err(Stop::Raised)?
        {
            return Err(Stop::Miss);
        }
        // A checkpoint's second run ends at its last saved tensor. Python's writes up to there must
        // have been made, and a run makes them all at its end.
        if self.tracks_gradients
            && !self.trace.is_pure_call
            && private::is_recomputing(py).map_err(Stop::Raised)?
        {
            return Err(Stop::Failed);
        }
        let mut replay = Replay::new(py, self, inputs, Transaction::new(py));
        let outcome = drive(&mut replay).and_then(|()| replay.outputs());
        replay
            .transaction
            .end(matches!(outcome, Err(Stop::Miss | Stop::Failed)))
            .map_err(Stop::Raised)?;
        outcome
    }

    /// Whether step `index` or a later one may fail or miss.
    pub fn is_risky_from(&self, index: usize) -> bool {
        index < self.safe_from
    }
}

impl Executable for Script {
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Bound<'py, PyAny>],
    ) -> Result<Objects<'py>, Stop> {
        self.perform(py, inputs, |replay| replay.steps(0..self.trace.steps.len()).map(drop))
    }
}

/// One run of a Script. By the time it returns [`Stop::Miss`] or [`Stop::Failed`], its work has
/// been undone.
pub struct Replay<'a, 'py> {
    py: Python<'py>,
    script: &'a Script,
    inputs: &'a [Bound<'py, PyAny>],
    slots: Vec<Option<Bound<'py, PyAny>>>,
    pub modes: ModeSwitch<'py>,
    pub transaction: Transaction<'py>,
    /// Whether to check custom operators against their fake kernels. Set after a Program has
    /// failed, which a wrong fake kernel can cause.
    pub checks_fake_kernels: bool,
    current_checks: CurrentChecks<'py>,
    /// The steps that have run ahead of their turn, in ascending order.
    ahead: Vec<usize>,
}

impl<'a, 'py> Replay<'a, 'py> {
    pub fn new(
        py: Python<'py>,
        script: &'a Script,
        inputs: &'a [Bound<'py, PyAny>],
        transaction: Transaction<'py>,
    ) -> Self {
        let mut slots = vec![None; script.trace.slots.len()];
        for (input, object) in script.trace.inputs.iter().zip(inputs) {
            slots[input.slot.index()] = Some(object.clone());
        }
        Replay {
            py,
            script,
            inputs,
            slots,
            modes: ModeSwitch::new(py),
            transaction,
            checks_fake_kernels: false,
            current_checks: None,
            ahead: Vec::new(),
        }
    }

    pub fn get(&self, slot: Slot) -> PyResult<&Bound<'py, PyAny>> {
        self.slots[slot.index()]
            .as_ref()
            .ok_or_else(|| PyRuntimeError::new_err(format!("{slot} is not bound")))
    }

    pub fn peek(&self, slot: Slot) -> Option<&Bound<'py, PyAny>> {
        self.slots[slot.index()].as_ref()
    }

    /// The inputs that are `nn.Parameter`s.
    pub fn parameters(&self) -> FxHashSet<Slot> {
        let inputs = self.script.trace.inputs.iter().zip(self.inputs);
        inputs
            .filter(|(_, object)| TensorRef::is_parameter(object))
            .map(|(input, _)| input.slot)
            .collect()
    }

    pub fn set(&mut self, slot: Slot, object: Bound<'py, PyAny>) {
        self.slots[slot.index()] = Some(object);
    }

    /// Drops what no step after `index` reads.
    pub fn release(&mut self, index: usize) {
        self.script.dying[index].iter().for_each(|slot| self.slots[slot.index()] = None);
    }

    /// Runs these steps, and returns the index of the next one.
    pub fn steps(&mut self, steps: Range<usize>) -> Result<usize, Stop> {
        for index in steps.clone() {
            self.step(index)?;
            self.release(index);
        }
        Ok(steps.end)
    }

    pub fn step(&mut self, index: usize) -> Result<(), Stop> {
        self.step_before(index, index)
    }

    /// Runs a step ahead of the earlier ones from `first` on. It does not run again in its turn.
    pub fn step_ahead(&mut self, index: usize, first: usize) -> Result<(), Stop> {
        self.step_before(index, first)?;
        if let Err(position) = self.ahead.binary_search(&index) {
            self.ahead.insert(position, index);
        }
        Ok(())
    }

    /// How many of these steps have run ahead.
    pub fn count_ahead(&self, steps: Range<usize>) -> usize {
        self.ahead.iter().filter(|index| steps.contains(index)).count()
    }

    /// `first` is the earliest step that has yet to run.
    fn step_before(&mut self, index: usize, first: usize) -> Result<(), Stop> {
        if self.ahead.binary_search(&index).is_ok() {
            return Ok(());
        }
        let as_recorded = match &self.script.trace.steps[index] {
            TraceStep::Assume(slot, value) => self.get(*slot).and_then(|number| number.eq(value)),
            TraceStep::Call(call) => self.call(index, call, self.script.is_risky_from(first)),
        };
        match as_recorded {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.miss()),
            Err(error) if matches!(&self.script.trace.steps[index], TraceStep::Call(call) if call.effects.has_effects) => {
                Err(Stop::Raised(error))
            }
            Err(error) => Err(self.fail(error)),
        }
    }

    fn outputs(&mut self) -> Result<Objects<'py>, Stop> {
        let outputs: PyResult<_> =
            self.script.trace.outputs.iter().map(|slot| self.get(*slot).cloned()).collect();
        outputs.map_err(|error| self.fail(error))
    }

    /// Call before `tensor` is overwritten. `risky` says whether the run may still have to be
    /// undone.
    pub fn before_write(&mut self, tensor: &Bound<'py, PyAny>, risky: bool) -> PyResult<()> {
        if !risky {
            self.transaction.give_up();
        } else if self.is_callers(tensor) {
            self.transaction.before_write(tensor)?;
        }
        Ok(())
    }

    /// Whether `tensor` shares memory with an input of the Trace.
    fn is_callers(&self, tensor: &Obj<'py>) -> bool {
        let storage = |object| TensorRef::of(object).map(TensorRef::storage);
        let written = storage(tensor);
        self.inputs.iter().any(|input| storage(input) == written)
    }

    /// Saves only the elements that an indexed write to a large tensor will overwrite. Returns
    /// false if `call` is no such write.
    fn save_indexed_elements(&mut self, call: &Call) -> PyResult<bool> {
        let [slot] = call.effects.writes[..] else { return Ok(false) };
        let target = self.get(slot)?.clone();
        let is_large = |tensor: TensorRef<'_>| tensor.storage_bytes() >= MIN_INPUT_BYTES;
        if !TensorRef::plain(&target).is_some_and(is_large) || !self.is_callers(&target) {
            return Ok(false);
        }
        let (args, _) = arguments(self.py, call, &|slot| self.get(slot).cloned())?;
        let save = helpers::undo(self.py)?.getattr("save")?;
        let restore = private::without_dispatch_modes(self.py, || {
            save.call1((&call.callee, &target, args))
        })??;
        if restore.is_none() {
            return Ok(false);
        }
        let py = self.py;
        let restore = move || private::without_dispatch_modes(py, || restore.call0().map(drop))?;
        self.transaction.saved_part(&[target], Box::new(restore));
        Ok(true)
    }

    /// Call before a random draw, with `risky` as for [`Self::before_write`]. Returns whether the
    /// draw must be made under the journal.
    pub fn before_draw(&mut self, risky: bool) -> PyResult<bool> {
        if risky {
            return self.transaction.before_draw();
        }
        self.transaction.give_up();
        Ok(false)
    }

    pub fn miss(&mut self) -> Stop {
        let cause =
            "a torch call gave a result of an unexpected form, after a write that cannot be undone";
        self.unwind(Stop::Miss, PyRuntimeError::new_err(cause))
    }

    pub fn fail(&mut self, error: PyErr) -> Stop {
        if error.is_instance_of::<PyException>(self.py) && !ends_recomputation(self.py, &error) {
            tracing::debug!(target: "dispatch", "a run is taken back, since a call has raised {error}");
            self.unwind(Stop::Failed, error)
        } else {
            Stop::Raised(error)
        }
    }

    fn unwind(&mut self, stop: Stop, otherwise: PyErr) -> Stop {
        match self.transaction.roll_back() {
            Ok(true) => stop,
            Ok(false) => Stop::Raised(otherwise),
            Err(error) => Stop::Raised(error),
        }
    }

    fn call(&mut self, index: usize, call: &Call, risky: bool) -> PyResult<bool> {
        if !(risky && self.save_indexed_elements(call)?) {
            for slot in &call.effects.writes {
                self.before_write(&self.get(*slot)?.clone(), risky)?;
            }
        }
        let has_journal = self.transaction.has_journal();
        let callee = call.callee.bind(self.py);
        // Only ATen's draws go under the journal. It is a dispatch mode, under which autograd and
        // autocast would not reach into a kernel written in Python.
        let is_aten = || {
            Ok::<_, PyErr>(
                c_function(callee).is_some()
                    || operator_library(callee)?.is_some_and(|it| it == "aten"),
            )
        };
        let mut draws_under_journal = false;
        if call.effects.random {
            let mut is_shared = self.before_draw(risky)?;
            for generator in self.generators_of(call).iter().filter(|_| risky) {
                is_shared |= self.transaction.before_draw_from(generator)?;
            }
            draws_under_journal = is_shared && is_aten()? || self.transaction.is_behind()?;
        }
        self.modes.set(call.modes)?;
        let needs_journal = match self.script.orderings[index] {
            Ordering::None => false,
            Ordering::Hidden => has_journal || self.script.is_risky_from(index + 1),
            Ordering::Itself => true,
        };
        let journal = if needs_journal || draws_under_journal {
            Some(self.transaction.journal()?)
        } else {
            None
        };
        let mut checks = self.current_checks.take();
        let value = |slot| self.get(slot).cloned();
        let mut make = || match call.modes.grad && call.origin.checkpoint != 0 {
            true => self.script.checkpoints.call(self.py, call, &mut checks, &value),
            false => invoke(self.py, call, &value),
        };
        let result = match journal {
            Some(journal) => journal.around_call(make)?,
            None => make()?,
        };
        self.current_checks = checks;
        let may_be_custom = call.effects.random && !call.effects.data_dependent;
        if may_be_custom && (self.checks_fake_kernels || !self.script.varies) {
            return Ok(self.bind(call, &call.result, result.clone())?
                && self.matches_fake_kernel(call, &result)?);
        }
        self.bind(call, &call.result, result)
    }

    /// The `torch.Generator`s among a call's arguments. Nothing else is [`Observed::Object`].
    fn generators_of(&self, call: &Call) -> Vec<Obj<'py>> {
        let mut generators = Vec::new();
        call.visit_arguments(&mut |slot| {
            if self.script.trace.slots[slot] == Observed::Object {
                generators
                    .extend(self.peek(slot).filter(|it| TensorRef::of(it).is_none()).cloned());
            }
        });
        generators
    }

    /// Whether a custom operator's result still matches its fake kernel. The Trace relies on that
    /// kernel's sizes, which may be right when recorded and wrong for these arguments.
    fn matches_fake_kernel(&self, call: &Call, result: &Bound<'py, PyAny>) -> PyResult<bool> {
        let py = self.py;
        let callee = call.callee.bind(self.py);
        let mut is_as_recorded = true;
        call.result.visit(&mut |slot| {
            if let (Observed::Tensor(facts), Some(now)) =
                (&self.script.trace.slots[slot], self.peek(slot))
            {
                is_as_recorded &= TensorRef::plain(now)
                    .is_none_or(|it| (it.dtype(), it.sizes()) == (facts.dtype, &facts.sizes[..]));
            }
        });
        if is_as_recorded && !self.checks_fake_kernels
            || operator_library(callee)?.is_none_or(|library| library == "aten")
        {
            return Ok(true);
        }
        let (args, kwargs) = arguments(py, call, &|slot| self.get(slot).cloned())?;
        let is_kept = (self.script.check_fake)(
            callee,
            args,
            kwargs.unwrap_or_else(|| PyDict::new(py)),
            result,
        )?;
        self.script.is_stale.fetch_or(!is_kept, Relaxed);
        Ok(is_kept)
    }

    /// Whether a result tensor has its recorded rank and is not one of the arguments, as the
    /// recorded Python assumed. Both can depend on sizes and numbers that vary, as in
    /// `x.flatten(n)` and `x.contiguous()`.
    fn is_like_recorded(&self, call: &Call, slot: Slot, object: &Bound<'py, PyAny>) -> bool {
        let Observed::Tensor(facts) = &self.script.trace.slots[slot] else { return true };
        let mut is_argument = false;
        call.visit_arguments(&mut |slot| {
            is_argument |= self.peek(slot).is_some_and(|it| it.is(object))
        });
        !is_argument
            && TensorRef::plain(object)
                .is_none_or(|tensor| tensor.sizes().len() == facts.sizes.len())
    }

    fn bind(
        &mut self,
        call: &Call,
        pattern: &Pattern,
        object: Bound<'py, PyAny>,
    ) -> PyResult<bool> {
        match pattern {
            Pattern::Bind(slot) if !self.is_like_recorded(call, *slot, &object) => {
                return Ok(false);
            }
            Pattern::Bind(slot) => self.set(*slot, object),
            Pattern::Same(slot) => return Ok(self.get(*slot)?.is(&object)),
            Pattern::Constant(value) => return Ok(object.is(value) || object.eq(value)?),
            Pattern::Items(patterns) => {
                if object.len().ok() != Some(patterns.len()) {
                    return Ok(false);
                }
                for (pattern, item) in patterns.iter().zip(object.try_iter()?) {
                    if !self.bind(call, pattern, item?)? {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }
}

/// Makes a call, with the objects that `value` gives for its slots.
pub fn invoke<'py>(
    py: Python<'py>,
    call: &Call,
    value: &impl Fn(Slot) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (args, kwargs) = arguments(py, call, value)?;
    call.callee.bind(py).call(args, kwargs.as_ref())
}

pub fn arguments<'py>(
    py: Python<'py>,
    call: &Call,
    value: &impl Fn(Slot) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>)> {
    let args = PyTuple::new(py, build_all(py, &call.args, value)?)?;
    if call.kwargs.is_empty() {
        return Ok((args, None));
    }
    let kwargs = PyDict::new(py);
    for (name, term) in &call.kwargs {
        kwargs.set_item(name, build(py, term, value)?)?;
    }
    Ok((args, Some(kwargs)))
}

fn build_all<'py>(
    py: Python<'py>,
    terms: &[Term],
    value: &impl Fn(Slot) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Objects<'py>> {
    terms.iter().map(|term| build(py, term, value)).collect()
}

fn build<'py>(
    py: Python<'py>,
    term: &Term,
    value: &impl Fn(Slot) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    match term {
        Term::Slot(slot) => value(*slot),
        Term::Constant(object) => Ok(object.bind(py).clone()),
        Term::Tuple(items) => Ok(PyTuple::new(py, build_all(py, items, value)?)?.into_any()),
        Term::List(items) => Ok(PyList::new(py, build_all(py, items, value)?)?.into_any()),
        Term::Slice(parts) => {
            py.get_type::<PySlice>().call1(PyTuple::new(py, build_all(py, &parts[..], value)?)?)
        }
    }
}
