//! A compiled function, which runs each call as a chain of segments separated by graph breaks.
//!
//! Each position where a segment can begin has a cache of recordings. If one's guards hold, it
//! runs. Otherwise the interpreter records a new one, or runs that part of the call eagerly.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use firesteel_ir::events::{CompileId, Phase, Stage};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cache::shared::{self, SegmentKey};
use crate::cache::site::{CacheSite, Entry, Lookup};
use crate::controls::{self, Stance};
use crate::frame::{Frame, Hidden, Inherited};
use crate::machine::{Break, report};
use crate::machine::{LiveFrame, Machine, Pause, Until};
use crate::message;
use crate::object::{self, Obj};
use crate::plan::Exit;
use crate::record::{Finished, Interception, Options};
use crate::record::{Recorder, Widening};
use crate::recording::ThreadState;
use crate::sync::lock;
use crate::{activity, counters, decode, package};

/// By default, a position with this many entries runs uncompiled when none of them applies.
const ENTRY_LIMIT: usize = 16;
/// Once a position has this many entries, new recordings make every size dynamic.
const WIDEN_AT: usize = ENTRY_LIMIT / 2;
/// A torch call that has raised in this many recordings in a row is taken to be a graph break.
const FAILURE_LIMIT: usize = 3;
/// After this many misses in the shared cache, a position stops searching it.
const SEARCH_LIMIT: usize = 64;
/// A call inside this many other compiled calls runs eagerly. Each level holds kilobytes of the
/// native stack, which would overflow before Python's recursion limit is reached.
const NESTING_LIMIT: usize = 32;

const TOO_DEEP: &str = "it is nested in too many other compiled calls";
const RUN_FAILED: &str = "its compiled code could not finish, as when an index is out of range";
const FORKED: &str =
    "Running a call eagerly: the process was forked while another thread ran compiled code.";

/// Where a segment begins. For each frame: the address of its code, its next instruction, and
/// whether it is a generator's frame that ends with a default value instead of `StopIteration`.
type Position = Vec<(usize, usize, bool)>;

#[derive(Default)]
struct Cache {
    epoch: u64,
    start: Arc<CacheSite>,
    /// Each site holds its frames' code, so that the addresses in its key cannot be reused.
    sites: FxHashMap<Position, (Arc<CacheSite>, Vec<Arc<crate::Code>>)>,
    breaks: FxHashSet<String>,
    /// The causes of eager calls that have been logged.
    eager_causes: FxHashSet<String>,
}

/// One compiled callable: its options, and its recordings by position.
pub struct Function {
    options: Options,
    cache: Mutex<Cache>,
}

/// How a call goes on from a position.
enum Continuation<'py> {
    Finished(PyResult<Obj<'py>>),
    /// Look for a segment here.
    Compiled,
    Uncompiled(Until),
}

/// What to do under `fullgraph=True` when a call is about to run eagerly.
#[derive(Clone, Copy, PartialEq)]
enum UnderFullgraph {
    Raise,
    RaiseAtLimit,
    /// The user has asked for eager, or the cause is no property of the program.
    Allow,
}

fn call_natively<'py>(roots: &[Option<Obj<'py>>]) -> PyResult<Obj<'py>> {
    let values: Vec<_> = roots.iter().flatten().cloned().collect();
    let names = values.len() - 1;
    object::call(&values[0], &values[1..names], values[names].cast().ok())
}

impl Function {
    pub fn new(options: Options) -> Self {
        Self { options, cache: Mutex::default() }
    }

    /// Runs a call. `roots` holds the callee, then the arguments, then a tuple of keyword names or
    /// `None`.
    pub fn call<'py>(&self, py: Python<'py>, roots: &[Option<Obj<'py>>]) -> PyResult<Obj<'py>> {
        if activity::depth() < NESTING_LIMIT {
            return self.call_compiled(py, roots);
        }
        self.count_eager_call(UnderFullgraph::Allow, roots, &[], || TOO_DEEP.into())?;
        call_natively(roots)
    }

    // Not inlined, so that a call beyond the limit does not hold this function's large frame.
    #[inline(never)]
    fn call_compiled<'py>(
        &self,
        py: Python<'py>,
        roots: &[Option<Obj<'py>>],
    ) -> PyResult<Obj<'py>> {
        let natively = || call_natively(roots);
        if controls::stance() == Stance::ForceEager {
            self.count_eager_call(UnderFullgraph::Allow, roots, &[], || {
                "the stance is force_eager".into()
            })?;
            return natively();
        }
        if activity::may_have_dead_locks() {
            counters::EAGER_CALLS.add(1);
            tracing::debug!(target: "eager_calls", "{FORKED}");
            return natively();
        }
        let _activity = activity::Activity::begin(py);
        let thread_state = match self.options.library.thread_state(py) {
            Ok(thread_state) => thread_state,
            Err(Interception::Own) => return natively(),
            Err(Interception::Other(cause)) => {
                self.count_eager_call(UnderFullgraph::Raise, roots, &[], || cause.into())?;
                return natively();
            }
        };
        let site = self.start_site();
        let (mut machine, continuation) = match self.look_up(py, &site, thread_state, roots, &[]) {
            Lookup::Hit(exit) => match exit? {
                Exit::Return(value) => return Ok(value),
                Exit::Resume { frames, unrecorded } => (
                    Machine::new(py, frames),
                    unrecorded.map_or(Continuation::Compiled, Continuation::Uncompiled),
                ),
            },
            Lookup::Failed => {
                self.count_eager_call(UnderFullgraph::Allow, roots, &[], || RUN_FAILED.into())?;
                return natively();
            }
            Lookup::Miss | Lookup::Outdated(_) => {
                let frame = Frame {
                    stack: roots.iter().flatten().cloned().collect(),
                    ..Frame::new(decode::start(py))
                };
                let mut machine = Machine::new(py, vec![frame]);
                match self.record(py, &site, thread_state, roots, &mut machine)? {
                    Some(continuation) => (machine, continuation),
                    None => return natively(),
                }
            }
        };
        self.drive(py, &mut machine, continuation)
    }

    /// Calls [`Self::look_up_once`], and retries if that had to wait for another thread's claim.
    fn look_up<'py>(
        &self,
        py: Python<'py>,
        site: &CacheSite,
        thread_state: ThreadState,
        roots: &[Option<Obj<'py>>],
        frames: &[LiveFrame<'py>],
    ) -> Lookup<'py> {
        let _shield = match self.options.library.shield(py, Some(thread_state)) {
            Ok(shield) => shield,
            Err(error) => return Lookup::Hit(Err(error)),
        };
        match self.look_up_once(py, site, thread_state, roots, frames) {
            // A thread that holds a claim does not wait again.
            Lookup::Outdated(_claim) => self.look_up_once(py, site, thread_state, roots, frames),
            found => found,
        }
    }

    /// Runs a recording whose guards hold. Tries the site's own entries, then the shared cache,
    /// then saved recordings.
    fn look_up_once<'py>(
        &self,
        py: Python<'py>,
        site: &CacheSite,
        thread_state: ThreadState,
        roots: &[Option<Obj<'py>>],
        frames: &[LiveFrame<'py>],
    ) -> Lookup<'py> {
        let found = site.run(py, thread_state, roots);
        let (Lookup::Miss, Some(settings)) = (&found, &self.options.settings) else { return found };
        if site.entries().len() >= ENTRY_LIMIT || site.site_history().searches >= SEARCH_LIMIT {
            return found;
        }
        let place = Arc::new(SegmentKey::new(settings, roots, frames));
        let found = shared::look_up_shared(
            py,
            &self.options,
            (site, site.place.get_or_init(|| place)),
            thread_state,
            roots,
        );
        site.site_history().searches += usize::from(matches!(found, Lookup::Miss));
        found
    }

    /// Counts and logs a call that is about to run eagerly, from its start or from the position of
    /// its `frames`.
    #[cold]
    fn count_eager_call(
        &self,
        rule: UnderFullgraph,
        roots: &[Option<Obj<'_>>],
        frames: &[LiveFrame<'_>],
        cause: impl FnOnce() -> String,
    ) -> PyResult<()> {
        if rule != UnderFullgraph::Allow && self.options.fullgraph {
            let text = format!(
                "Firesteel cannot compile {}: {}.",
                describe_position(roots, frames),
                cause()
            );
            let text = text + " Without `fullgraph=True` the call would run eagerly.";
            return Err(graph_break_error(text, rule == UnderFullgraph::RaiseAtLimit));
        }
        counters::EAGER_CALLS.add(1);
        if tracing::enabled!(target: "eager_calls", tracing::Level::DEBUG) {
            let text =
                format!("Running {} eagerly: {}.", describe_position(roots, frames), cause());
            let is_new = lock(&self.cache).eager_causes.insert(text.clone());
            if is_new {
                tracing::debug!(target: "eager_calls", "{text}");
            }
        }
        Ok(())
    }

    fn start_site(&self) -> Arc<CacheSite> {
        let mut cache = lock(&self.cache);
        let stale = (cache.epoch != controls::epoch()).then(|| {
            std::mem::replace(&mut *cache, Cache { epoch: controls::epoch(), ..Cache::default() })
        });
        let site = cache.start.clone();
        // Dropping entries can run Python code, which must find the lock free.
        drop(cache);
        drop(stale);
        site
    }

    /// Reports the recordings' classes and other constants to Python's garbage collector.
    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Ok(cache) = self.cache.try_lock() else { return Ok(()) };
        cache
            .sites
            .values()
            .map(|(site, _)| site)
            .chain([&cache.start])
            .try_for_each(|site| site.traverse(visit))
    }

    /// Drops every entry.
    pub fn clear(&self) {
        let cache = std::mem::take(&mut *lock(&self.cache));
        drop(cache);
    }

    fn site_at(&self, frames: &[LiveFrame<'_>]) -> Arc<CacheSite> {
        let place = |frame: &LiveFrame<'_>| {
            (Arc::as_ptr(&frame.code) as usize, frame.pc, frame.hidden(Hidden::Exhausted).is_some())
        };
        let mut cache = lock(&self.cache);
        let codes = || frames.iter().map(|frame| frame.code.clone()).collect();
        cache
            .sites
            .entry(frames.iter().map(place).collect())
            .or_insert_with(|| (Arc::default(), codes()))
            .0
            .clone()
    }

    /// Runs the rest of a call, alternating between segments and unrecorded interpretation.
    fn drive<'py>(
        &self,
        py: Python<'py>,
        machine: &mut Machine<'py>,
        mut continuation: Continuation<'py>,
    ) -> PyResult<Obj<'py>> {
        loop {
            continuation = match continuation {
                Continuation::Finished(result) => return result,
                Continuation::Uncompiled(until) => match machine.run(None, until) {
                    Pause::Finished(result) => return result,
                    _ => Continuation::Compiled,
                },
                Continuation::Compiled if machine.is_only_returning() => {
                    Continuation::Uncompiled(Until::End)
                }
                Continuation::Compiled => match machine.attend_between_segments() {
                    Ok(()) => self.segment(py, machine),
                    Err(error) => return Err(error),
                },
            }
        }
    }

    /// Runs or records the segment that begins at the machine's current position.
    fn segment<'py>(&self, py: Python<'py>, machine: &mut Machine<'py>) -> Continuation<'py> {
        // Running eagerly is not counted here. A mode or stance that began inside the call has
        // already been counted, as the graph break that set it.
        let thread_state = self
            .options
            .library
            .thread_state(py)
            .ok()
            .filter(|_| controls::stance() != Stance::ForceEager);
        let Some(thread_state) = thread_state else {
            return Continuation::Uncompiled(Until::LoopOrReturn);
        };
        // The library's generators walk modules and parameters. Recording them would take one
        // segment per item and gain nothing.
        let top = machine.top();
        if top.hidden(Hidden::Generator).is_some()
            && top.code.belongs_to(self.options.library.package())
        {
            return Continuation::Uncompiled(Until::LoopOrReturn);
        }
        let site = self.site_at(&machine.frames);
        let values = |frame: &LiveFrame<'py>| {
            frame
                .locals
                .iter()
                .cloned()
                .chain(frame.stack.iter().cloned().map(Some))
                .collect::<Vec<_>>()
        };
        let roots: Vec<_> = machine.frames.iter().flat_map(values).collect();
        let outcome = match self.look_up(py, &site, thread_state, &roots, &machine.frames) {
            Lookup::Hit(exit) => exit.map(|exit| match exit {
                Exit::Return(value) => Continuation::Finished(Ok(value)),
                Exit::Resume { frames, unrecorded } => {
                    machine.frames = frames;
                    unrecorded.map_or(Continuation::Compiled, Continuation::Uncompiled)
                }
            }),
            Lookup::Failed => self
                .count_eager_call(UnderFullgraph::Allow, &roots, &machine.frames, || {
                    RUN_FAILED.into()
                })
                .map(|()| Continuation::Uncompiled(Until::LoopAfterRaise)),
            Lookup::Miss | Lookup::Outdated(_) => {
                let continuation = self.record(py, &site, thread_state, &roots, machine);
                continuation.map(|continuation| {
                    continuation.unwrap_or(Continuation::Uncompiled(Until::LoopOrReturn))
                })
            }
        };
        outcome.unwrap_or_else(|error| abort(machine, error))
    }

    /// Records a segment. Returns `None`, having run nothing, if the segment should run uncompiled.
    fn record<'py>(
        &self,
        py: Python<'py>,
        site: &CacheSite,
        thread_state: ThreadState,
        roots: &[Option<Obj<'py>>],
        machine: &mut Machine<'py>,
    ) -> PyResult<Option<Continuation<'py>>> {
        let shield = self.options.library.shield(py, None)?;
        if !self.may_record(py, site, thread_state, roots, &machine.frames)? {
            return Ok(None);
        }
        let widening = match self.options.dynamic {
            _ if site.site_history().history.is_static => Widening::Never,
            Some(false) => Widening::Never,
            Some(true) => Widening::Inputs,
            None if site.entries().len() >= WIDEN_AT => Widening::Inputs,
            None => Widening::Varied,
        };
        let mut first_root = 0;
        for frame in &mut machine.frames {
            let untouched = vec![true; frame.locals.len()];
            frame.inherited = Some(Inherited { first_root, untouched, stack_untouched: true });
            first_root += frame.locals.len() + frame.stack.len();
        }
        let _compile = CompileId::fresh().enter();
        let mut phase = Phase::begin(Stage::Record, "record", 0);
        let history = site.site_history().history.clone();
        let outer_recorder = site.site_history().recorder.replace(std::thread::current().id());
        let mut recorder =
            Recorder::new(py, &self.options, roots, &machine.frames, history, widening);
        let continuation = catch_unwind(AssertUnwindSafe(|| {
            let pause = machine.run(Some(&mut recorder), Until::End);
            phase.nodes = recorder.steps().len();
            self.finish_recording(py, site, thread_state, recorder, machine, pause)
        }));
        site.site_history().recorder = outer_recorder;
        machine.frames.iter_mut().for_each(|frame| frame.inherited = None);
        Ok(Some(continuation.unwrap_or_else(|panic| {
            message::fall_back(py, &message::panic_text(&*panic));
            site.site_history().has_faulted = true;
            drop(shield);
            machine.recover().map_or(Continuation::Uncompiled(Until::End), Continuation::Finished)
        })))
    }

    /// Whether the stance and the site's limits allow another recording. If not, counts an eager
    /// call, or raises where the stance or `fullgraph=True` demands it.
    fn may_record<'py>(
        &self,
        py: Python<'py>,
        site: &CacheSite,
        thread_state: ThreadState,
        roots: &[Option<Obj<'py>>],
        frames: &[LiveFrame<'py>],
    ) -> PyResult<bool> {
        let refuse = |rule, cause: &dyn Fn() -> String| {
            self.count_eager_call(rule, roots, frames, cause).map(|()| false)
        };
        if let Some(explain_mismatch) = decode::unsupported(py) {
            static WARNED: AtomicBool = AtomicBool::new(false);
            message::warn_once(py, &WARNED, || explain_mismatch);
            return refuse(UnderFullgraph::Raise, &|| {
                "this version of Python is not supported".into()
            });
        }
        let entries = site.entries();
        let differences = || {
            let complaints = entries.iter().rev().map(|entry| {
                entry.recording.explain_mismatch(&*self.options.library, thread_state, roots, py)
            });
            complaints.take(3).collect::<Vec<_>>().join("; ")
        };
        let why = || format!("{}: {}", describe_position(roots, frames), differences());
        match controls::stance() {
            Stance::EagerOnRecompile => {
                return refuse(UnderFullgraph::Allow, &|| {
                    "the stance is eager_on_recompile".into()
                });
            }
            Stance::FailOnRecompile if !entries.is_empty() => {
                return Err(PyRuntimeError::new_err(format!(
                    "The stance is fail_on_recompile, but a recompile is needed in {}",
                    why()
                )));
            }
            _ => {}
        }
        if site.site_history().has_faulted {
            return refuse(UnderFullgraph::Allow, &|| {
                "recording it has met an internal error".into()
            });
        }
        let recorder = site.site_history().recorder;
        if recorder.is_some_and(|thread| thread != std::thread::current().id()) {
            return refuse(UnderFullgraph::Allow, &|| "another thread is recording it".into());
        }
        let abandoned = site.site_history().abandoned;
        let dynamo = package::helper(py, "dynamo")?;
        let limit = match self.options.recompile_limit {
            None => dynamo.call_method0("recompile_limit")?.extract()?,
            limit => limit,
        };
        let limit = limit.unwrap_or(ENTRY_LIMIT);
        if entries.len() + abandoned < limit {
            if !entries.is_empty() {
                if dynamo.call_method1("setting", ("error_on_recompile",))?.is_truthy()? {
                    let text = format!("Recompiling {}", why());
                    return Err(PyErr::from_value(
                        dynamo.call_method1("recompile_error", (text,))?,
                    ));
                }
                let _compile = CompileId::upcoming().enter();
                let (file, line) = line_of_position(roots, frames).unwrap_or_default();
                tracing::debug!(target: "recompiles", file, line, "Recompiling {}", why());
            }
            return Ok(true);
        }
        if abandoned > 0 {
            let reason = site.site_history().abandoned_because.clone();
            return refuse(UnderFullgraph::Raise, &|| {
                format!("its recordings cannot be kept, since {reason}")
            });
        }
        if !self.options.fullgraph && !std::mem::replace(&mut site.site_history().warned, true) {
            message::warn(
                py,
                &format!(
                    "Firesteel has compiled {limit} variants, and runs any others eagerly, in {}",
                    why()
                ),
            );
        }
        let cause = || {
            format!("it is at the limit of {limit} recordings, and none fits: {}", differences())
        };
        refuse(UnderFullgraph::RaiseAtLimit, &cause)
    }

    /// Caches the recorded segment if it can be replayed, and decides how the call continues.
    fn finish_recording<'py>(
        &self,
        py: Python<'py>,
        site: &CacheSite,
        thread_state: ThreadState,
        mut recorder: Recorder<'py>,
        machine: &mut Machine<'py>,
        pause: Pause<'py>,
    ) -> Continuation<'py> {
        let raised = matches!(&pause, Pause::Break(Break { outcome: Some(Err(_)), .. }));
        let is_transient =
            raised || matches!(&pause, Pause::Break(Break { may_be_setup: true, .. }));
        recorder.end_segment(is_transient);
        let (first, failures) = {
            let mut site_history = site.site_history();
            site_history.failures = if raised { site_history.failures + 1 } else { 0 };
            site_history.recordings += 1;
            site_history.history = recorder.history();
            (site_history.recordings == 1, site_history.failures)
        };
        let (exit, continuation) = match pause {
            Pause::Finished(Err(error)) => return Continuation::Finished(Err(error)),
            Pause::Finished(Ok(value)) => {
                machine.outcome = Some(Ok(value.clone()));
                (Exit::Return(value.clone()), Continuation::Finished(Ok(value)))
            }
            Pause::Reached => {
                (Exit::Resume { frames: Vec::new(), unrecorded: None }, Continuation::Compiled)
            }
            Pause::Break(mut cause) => {
                machine.outcome = cause.outcome.take();
                // Whether a torch call raises can depend on its tensors' elements, so the first few
                // failures are not cached as graph breaks.
                if failures > 0 && (failures < FAILURE_LIMIT || self.options.fullgraph) {
                    return Continuation::Uncompiled(Until::LoopAfterRaise);
                }
                if cause.may_be_setup
                    && !std::mem::replace(&mut site.site_history().met_setup, true)
                {
                    return Continuation::Uncompiled(Until::Loop);
                }
                if !cause.follow_up && self.options.fullgraph {
                    let error =
                        graph_break_error(report::graph_break(py, &machine.frames, &cause), false);
                    machine.outcome = None;
                    machine.top().pc += 1;
                    return abort(machine, error);
                }
                if !cause.follow_up
                    && lock(&self.cache).breaks.insert(report::place(&machine.frames))
                {
                    counters::GRAPH_BREAKS.add(1);
                    let (file, line) = report::outermost_line(&machine.frames).unwrap_or_default();
                    tracing::debug!(target: "graph_breaks", file, line, "{}", report::graph_break(py, &machine.frames, &cause));
                }
                (
                    Exit::Resume { frames: Vec::new(), unrecorded: Some(cause.until) },
                    Continuation::Uncompiled(cause.until),
                )
            }
        };
        let only_watches = first
            && matches!(controls::stance(), Stance::EagerThenCompile | Stance::AotEagerThenCompile);
        if only_watches || recorder.is_discarded() {
            return continuation;
        }
        match recorder.finish(thread_state, exit, &machine.frames) {
            Ok(Finished::Discarded(history)) => site.site_history().history = history,
            Ok(Finished::Recorded(recording)) => {
                counters::CAPTURES.add(1);
                counters::RECOMPILES.add(usize::from(!site.entries().is_empty()));
                let entry = Entry::new(py, &*self.options.backend, recording);
                site.place
                    .get()
                    .inspect(|place| shared::add(py, &self.options, place, &entry, None));
                site.add(entry);
            }
            Err(reason) => {
                site.site_history().abandoned += ENTRY_LIMIT / 4;
                let text = format!(
                    "The segment that ends at {} stays uncompiled: {reason}.",
                    report::place(&machine.frames)
                );
                let (file, line) = report::innermost_line(&machine.frames).unwrap_or_default();
                tracing::debug!(target: "graph_breaks", file, line, "{text}");
                site.site_history().abandoned_because = reason;
                if self.options.fullgraph {
                    return abort(machine, graph_break_error(text, false));
                }
            }
        }
        continuation
    }
}

/// A `GraphBreakError`. Under `install()` it is also of the class that Dynamo would raise.
fn graph_break_error(text: String, is_at_limit: bool) -> PyErr {
    Python::attach(|py| {
        let dynamo = package::helper(py, "dynamo");
        let error = dynamo.and_then(|it| it.call_method1("graph_break_error", (text, is_at_limit)));
        error.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// Describes a position for messages: the function at the start of a call, or else the current file
/// and line.
fn describe_position(roots: &[Option<Obj<'_>>], frames: &[LiveFrame<'_>]) -> String {
    match (frames, roots) {
        ([] | [_], [Some(callee), ..]) => message::definition(callee),
        _ => report::place(frames),
    }
}

/// Ends a call with `error`. The user's `except` and `finally` blocks run, but cannot suppress it.
fn abort<'py>(machine: &mut Machine<'py>, error: PyErr) -> Continuation<'py> {
    if machine.unwind(error.clone_ref(machine.py), true, &mut None).is_ok() {
        drop(machine.finish());
    }
    Continuation::Finished(Err(error))
}

fn line_of_position(roots: &[Option<Obj<'_>>], frames: &[LiveFrame<'_>]) -> Option<(String, u32)> {
    match (frames, roots) {
        ([] | [_], [Some(callee), ..]) => message::first_line(callee),
        _ => report::innermost_line(frames).map(|(file, line)| (file.into(), line)),
    }
}
