//! The recorder, which watches the interpreter run one segment and builds its guards, Trace and
//! side-effect plan.
//!
//! Values are the real objects, and facts about them are keyed by identity. An object is *outside*
//! if a guarded read gave it, *computed* if a step of the Trace did, and otherwise a constant or
//! *made here*. To keep that true, native code may look into an outside container only once it has
//! been *opened*, which reads and guards all its items. A number or string that varies is a
//! *tracked scalar*: an equal copy with an identity of its own.

mod admit;
mod assumed_constant;
mod attribute;
mod builtin;
mod cached;
mod call;
mod checkpoint;
mod classify;
mod computed;
mod container;
mod dry_run;
mod effect;
mod identity;
mod item;
mod library;
mod lookup;
mod observer;
mod operator;
mod output;
mod random;
mod read;
mod rebuild;
mod scalar;
mod silence;
mod update;
mod variable;
mod write;

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use firesteel_ir::Origin;
use firesteel_ir::events::CompileId;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PySet, PyType, PyWeakrefReference};
use rustc_hash::{FxHashMap, FxHashSet};

pub use computed::{Pending, Variation};
pub use container::Use;
pub use effect::Visibility;
pub use library::{Handled, Interception, Library, Options, Purpose};
pub(crate) use update::UPDATES;

use self::checkpoint::{Checkpoint, PastCheckpoint};
use self::dry_run::DryRun;
use self::effect::Effect;
use self::identity::Provenance;
use crate::code::{Code, Instruction};
use crate::guard::{Access, Guards};
use crate::kind::Kind;
use crate::machine::generator::CLEANUPS;
use crate::machine::{Flow, Halt, LiveFrame, Outcome};
use crate::object::{Arguments, Obj, id};
use crate::plan::Exit;
use crate::prelude;
use crate::recording::{AssumedConstant, History, Recording, ThreadState};
use crate::trace::{Slot, Trace, TraceStep};

/// A loop with at least this many iterations left is not unrolled if that would add more than
/// [`UNROLLED_STEPS`] steps.
const UNROLLED_TURNS: usize = 64;
const UNROLLED_STEPS: usize = 8192;
/// A segment ends at this many steps, whether or not they come from a loop.
const STEP_LIMIT: usize = 100_000;
/// The most iterations of one loop in a segment. A loop with no tensor work adds no steps, but its
/// recording must still end.
const WATCHED_TURNS: usize = 1 << 20;

/// Which sizes and numbers are dynamic: none, those that have varied, or more.
#[derive(Clone, Copy, PartialEq)]
pub enum Widening {
    Never,
    Varied,
    /// Those that have varied, and also all sizes and number arguments.
    Inputs,
}

/// A call that recreates an object, or replays a side effect, when it is repeated on the rebuilt
/// arguments.
#[derive(Clone)]
struct RebuildCall<'py> {
    callee: Obj<'py>,
    arguments: Arguments<'py>,
}

/// What the recorder knows about one object.
struct ObjectInfo<'py> {
    /// Keeps the object alive, so that its address is not reused.
    object: Obj<'py>,
    read: Option<u32>,
    slot: Option<Slot>,
    rebuild: Option<RebuildCall<'py>>,
    /// `rebuild` gives the object whole, so that nothing has to be filled in.
    is_whole: bool,
    /// The function whose call runs repeat to make this object, if it is part of a whole one.
    maker: Option<Obj<'py>>,
    /// Steps have used what it stands for, in a way that is right only if it stays in the segment.
    must_not_escape: bool,
    /// The tensor or tracked number that steps use in this object's place.
    stands_for: Option<Obj<'py>>,
    /// All the container's items have been read or, for a tensor, its metadata is guarded.
    opened: bool,
    /// The segment relies on this object not aliasing any other outside object.
    distinct: bool,
    /// The state that guards will see. For an outside container, a snapshot from before the first
    /// write. For a tuple copied to hold tracked scalars, the original tuple.
    original: Option<Obj<'py>>,
    /// The object is the dictionary behind a `mappingproxy`. It may be a class's, whose items
    /// CPython caches without owning them, so its values must not be replaced by tracked scalars.
    read_only: bool,
    /// The keys and descriptors that have been written.
    written: Option<Bound<'py, PySet>>,
    /// For a list that is not opened: the tracked index at which the segment has stored an item.
    stored_at: Option<Obj<'py>>,
    /// The object is outside, and the segment mutates it.
    is_changed: bool,
}

/// A position, such as a loop's head: the number of frames, the address of the top frame's code,
/// and its next instruction.
type Head = (usize, usize, usize);

/// The state of one segment's recording.
pub struct Recorder<'py> {
    pub py: Python<'py>,
    pub options: Options,
    /// What [`Library::mark`] gave when the segment began.
    pub mark: u64,
    /// How many of the library's function transforms the interpreter is in.
    pub transform_depth: usize,
    /// How many bytes of the caller's tensors the steps may overwrite, as the library counts them.
    pub overwritten_bytes: i64,
    /// Whether the segment has put a gradient hook on a tensor. A run does that only at its end.
    pub has_hooks: bool,
    library: Arc<dyn Library>,
    start: Start<'py>,
    history: History,
    widening: Widening,
    trace: Trace,
    reads: Reads<'py>,
    objects: Objects<'py>,
    computed: Computed<'py>,
    writes: Writes<'py>,
    sharing: Sharing,
    control: Control<'py>,
    checkpoints: Checkpoints<'py>,
    /// From the outermost.
    dry_runs: Vec<DryRun<'py>>,
    draws: Vec<random::Draw<'py>>,
    /// The `catch_warnings` blocks that the interpreter is in, as `Silence` objects of the prelude.
    silences: Vec<Obj<'py>>,
    /// This call has run correctly, but its recording would be wrong for later calls and must not
    /// be kept.
    is_discarded: bool,
}

/// Where the segment began.
struct Start<'py> {
    roots: Vec<Option<Obj<'py>>>,
    head: Head,
    /// The value of [`CLEANUPS`] when the segment began.
    cleanups: usize,
}

/// The guards so far.
#[derive(Default)]
struct Reads<'py> {
    guards: Guards,
    /// What each read gave the interpreter.
    values: Vec<Option<Obj<'py>>>,
    /// The hash of each read's path.
    paths: Vec<u64>,
    by_access: FxHashMap<Access, u32>,
    /// The position of each of the guards' constants, by its identity.
    constants: FxHashMap<usize, u32>,
    /// Where each immutable value that reads gave came from, keyed by its identity.
    provenances: FxHashMap<usize, Provenance<'py>>,
}

/// What is known of objects and classes, by their identities.
#[derive(Default)]
struct Objects<'py> {
    known: FxHashMap<usize, ObjectInfo<'py>>,
    /// Those of `known` that the segment may have made, oldest first.
    made: Vec<usize>,
    /// Dead objects are released once `made` grows beyond this length.
    allowance: usize,
    kinds: FxHashMap<usize, (Kind, Bound<'py, PyType>)>,
    /// The current depth of a recursive walk through nested tuples.
    nesting: usize,
    /// A walk has hit the nesting limit, so the recording cannot be kept.
    is_too_nested: bool,
}

/// What is known of the values that the Trace computes.
#[derive(Default)]
struct Computed<'py> {
    variations: SecondaryMap<Slot, Variation>,
    /// The read behind each input of the Trace.
    input_reads: Vec<u32>,
    /// Whether a step has given a tensor so large that it must be released without delay.
    has_large_tensor: bool,
    /// The latest number that a step computed, and how.
    last_arithmetic: Option<(Obj<'py>, RebuildCall<'py>)>,
    /// Whether any NumPy scalar is tracked.
    has_scalars: bool,
    /// Whether any number may be an int in one run and a float in the next.
    has_untyped_numbers: bool,
}

/// The segment's side effects on Python objects.
#[derive(Default)]
struct Writes<'py> {
    effects: Vec<Effect<'py>>,
    /// The classes of the outside objects that it changes.
    classes: FxHashSet<usize>,
    /// For each call that mutates Python objects out of the interpreter's sight: the callee and
    /// those objects.
    unseen: Vec<(Obj<'py>, Vec<Obj<'py>>)>,
}

/// What decides whether the recording can serve other functions.
#[derive(Default)]
struct Sharing {
    assumed_constants: Vec<AssumedConstant>,
    /// Why the recording cannot be shared, if it cannot.
    obstacle: Option<&'static str>,
    /// The addresses that `id` has returned.
    addresses: FxHashSet<usize>,
}

/// Where the interpreter is, and has been.
struct Control<'py> {
    /// The innermost function that is the user's or a library's.
    caller: Arc<Code>,
    /// Whether prelude code makes the call that is being recorded.
    is_in_prelude: bool,
    /// Whether that call is inside a `try` or `with` block.
    has_handler: bool,
    /// Whether that call gives the first argument of one of the library's assertions.
    is_checked: bool,
    /// The code that makes that call, and its next instruction.
    next: Option<(Arc<Code>, usize)>,
    /// For each loop: its iterations so far, and the length of the Trace at the last one.
    loops: Loops,
    /// The generators that have yielded inside a `try` or `with` block, by their identity.
    in_handlers: FxHashMap<usize, Bound<'py, PyWeakrefReference>>,
}

#[derive(Default)]
struct Checkpoints<'py> {
    /// The checkpointed functions that the interpreter is in, from the outermost.
    open: Vec<Checkpoint<'py>>,
    past: Vec<PastCheckpoint<'py>>,
}

fn head(frames: &[LiveFrame<'_>]) -> Head {
    frames.last().map_or((0, 0, 0), |top| (frames.len(), Arc::as_ptr(&top.code) as usize, top.pc))
}

impl<'py> Recorder<'py> {
    pub(crate) fn new(
        py: Python<'py>,
        options: &Options,
        roots: &[Option<Obj<'py>>],
        frames: &[LiveFrame<'py>],
        history: History,
        widening: Widening,
    ) -> Self {
        Self {
            py,
            options: options.clone(),
            mark: options.library.mark(py),
            transform_depth: 0,
            overwritten_bytes: 0,
            has_hooks: false,
            library: options.library.clone(),
            start: Start { roots: roots.to_vec(), head: head(frames), cleanups: CLEANUPS.get() },
            history,
            widening,
            trace: Trace { id: CompileId::current(), ..Trace::default() },
            reads: Reads::default(),
            objects: Objects::default(),
            computed: Computed::default(),
            writes: Writes::default(),
            sharing: Sharing::default(),
            control: Control {
                caller: frames[0].code.clone(),
                is_in_prelude: false,
                next: None,
                has_handler: false,
                is_checked: false,
                loops: FxHashMap::default(),
                in_handlers: FxHashMap::default(),
            },
            checkpoints: Checkpoints::default(),
            dry_runs: Vec::new(),
            draws: Vec::new(),
            silences: Vec::new(),
            is_discarded: false,
        }
    }

    pub(crate) fn history(&self) -> History {
        self.history.clone()
    }

    /// The innermost function that is the user's or a library's.
    pub fn caller(&self) -> &Code {
        &self.control.caller
    }

    /// Whether the call that is being recorded is made inside a `try` or `with` block.
    pub fn has_handler(&self) -> bool {
        self.control.has_handler
    }

    /// Whether an earlier segment of the same call has ended.
    pub fn is_continuation(&self) -> bool {
        self.start.head.0 > 1
    }

    /// Whether an earlier recording here was discarded because this callee must run eagerly.
    pub fn is_left_to_eager(&self, callee: &Obj<'py>) -> bool {
        self.history.eager_calls.contains(&(id(callee) as u64))
    }

    /// Discards the recording, and makes later recordings here run `callee` eagerly.
    pub fn leave_to_eager(&mut self, callee: &Obj<'py>) {
        self.history.eager_calls.insert(id(callee) as u64);
        self.is_discarded = true;
    }

    /// Keeps this recording out of the cache.
    pub fn discard(&mut self) {
        self.is_discarded = true;
    }

    /// Discards the recording, and makes later recordings here specialise all sizes and numbers.
    /// Returns false if this one has tried to.
    pub fn make_static(&mut self) -> bool {
        self.history.is_static = true;
        self.is_discarded = true;
        self.widening != Widening::Never
    }

    pub fn is_called_by_prelude(&self) -> bool {
        self.control.is_in_prelude
    }

    /// Whether the guards already call `callee` with no arguments.
    pub fn has_asked(&mut self, callee: &Obj<'py>) -> bool {
        let access = Access::Call {
            callee: self.constant(callee),
            arguments: Default::default(),
            names: None,
        };
        self.reads.by_access.contains_key(&access)
    }

    pub(crate) fn is_discarded(&self) -> bool {
        self.is_discarded
    }

    /// Whether the call that is being recorded gives the condition of an assertion.
    pub fn is_asserted(&self) -> bool {
        self.control.is_checked
            || self.control.next.as_ref().is_some_and(|(code, pc)| code.asserts_at(self.py, *pc))
    }

    /// Whether the call that is being recorded is a statement, whose result nothing can see.
    pub fn is_result_dropped(&self) -> bool {
        self.control.next.as_ref().is_some_and(|(code, pc)| code.drops_at(*pc))
    }

    /// The steps so far.
    pub fn steps(&self) -> &[TraceStep] {
        &self.trace.steps
    }

    /// Removes the steps at these positions. Call only when the segment ends.
    pub fn remove_steps(&mut self, positions: &FxHashSet<usize>) {
        let mut all = 0..;
        self.trace.steps.retain(|_| all.next().is_some_and(|it| !positions.contains(&it)));
    }

    fn info_mut(&mut self, object: &Obj<'py>) -> &mut ObjectInfo<'py> {
        if !self.objects.known.contains_key(&id(object)) {
            self.objects.made.push(id(object));
        }
        self.objects.known.entry(id(object)).or_insert_with(|| ObjectInfo {
            object: object.clone(),
            read: None,
            slot: None,
            rebuild: None,
            is_whole: false,
            maker: None,
            must_not_escape: false,
            stands_for: None,
            opened: false,
            distinct: false,
            original: None,
            read_only: false,
            stored_at: None,
            written: None,
            is_changed: false,
        })
    }

    /// Records a call that the top frame makes.
    pub(crate) fn call_from(
        &mut self,
        frames: &[LiveFrame<'py>],
        callee: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let mut callers = frames.iter().rev().filter(|frame| !frame.code.in_prelude);
        if let Some(frame) =
            callers.clone().next().filter(|frame| !Arc::ptr_eq(&frame.code, &self.control.caller))
        {
            self.control.caller = frame.code.clone();
        }
        self.control.is_in_prelude = frames.last().is_some_and(|top| top.code.in_prelude);
        self.control.has_handler = frames.iter().any(|frame| frame.current().handler.is_some());
        self.control.next = frames.last().map(|top| (top.code.clone(), top.pc));
        // Beneath a comparison's two operands lie the callee that takes its result, and a NULL.
        let mut beneath =
            frames.last().into_iter().flat_map(|top| top.stack.iter().rev().skip(2).take(2));
        self.control.is_checked = arguments.positional.len() == 2
            && arguments
                .values()
                .all(|it| it.is_instance_of::<PyInt>() || it.is_instance_of::<PyFloat>())
            && beneath.any(|callee| self.library.is_assertion(callee));
        if callee.is(&prelude::known(self.py).warn) {
            let flow = self.warn(callers, &arguments);
            return self.without_break_in_dry_run(flow);
        }
        self.note_checkpointed_use(arguments.values().chain([callee]));
        let first_step = self.trace.steps.len();
        let first_effect = self.writes.effects.len();
        let flow = self.call(callee, arguments);
        let flow = self.without_break_in_dry_run(flow);
        if self.trace.steps.len() > first_step || self.writes.effects.len() > first_effect {
            let user = callers.clone().find(|frame| !frame.code.belongs_to(self.library.package()));
            let place = user
                .or_else(|| callers.next())
                .map(|frame| (frame.code.file.clone(), frame.current().line));
            let (file, line) = place.unwrap_or_default();
            let checkpoint = self.checkpoint_number();
            let saved_operators = self.saved_operators();
            let origin = Origin { file, line, checkpoint, saved_operators, ..Origin::default() };
            for step in self.trace.steps.iter_mut().skip(first_step) {
                match step {
                    TraceStep::Call(call) => call.origin = origin.clone(),
                    TraceStep::Assume(slot, _) => {
                        self.trace.lines.assumptions.push((*slot, origin.clone()))
                    }
                }
            }
            for effect in self.writes.effects.iter_mut().skip(first_effect) {
                effect.origin = origin.clone();
            }
        }
        flow
    }

    /// Creates a native object that only stores its arguments, such as a `property`. The plan
    /// rebuilds it by repeating the call.
    pub fn hold(&mut self, callee: &Obj<'py>, arguments: Arguments<'py>) -> PyResult<Obj<'py>> {
        let holder = arguments.pass_to(callee)?;
        self.info_mut(&holder).rebuild = Some(RebuildCall { callee: callee.clone(), arguments });
        Ok(holder)
    }

    /// Like [`Self::hold`], for a call whose result has attributes or a state of its own. A write
    /// to the result or to one of its members discards the recording, and leaves `callee` to eager.
    pub fn hold_whole(
        &mut self,
        callee: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> PyResult<Obj<'py>> {
        let made = arguments.pass_to(callee)?;
        if !arguments.values().any(|argument| argument.is(&made)) {
            let info = self.info_mut(&made);
            info.rebuild = Some(RebuildCall { callee: callee.clone(), arguments });
            info.is_whole = true;
            let mut parts =
                Vec::from_iter((self.kind(&made) != Kind::Tensor).then(|| made.clone()));
            if made.is_instance_of::<pyo3::types::PyType>() {
                for member in made.getattr("__dict__")?.call_method0("values")?.try_iter()? {
                    let member = member?;
                    parts.push(member.getattr("__func__").unwrap_or(member));
                }
                parts.retain(|part| part.is(&made) || crate::object::is_function(part));
            }
            let dicts: Vec<_> = parts.iter().filter_map(crate::object::instance_dict).collect();
            for part in parts.iter().chain(&dicts) {
                self.info_mut(part).maker = Some(callee.clone());
            }
        }
        Ok(made)
    }

    /// Has runs rebuild `object` by `new`, if they were to do so by `old`. Says whether they were.
    pub fn rebuild_with(&mut self, object: &Obj<'py>, old: &Obj<'py>, new: &Obj<'py>) -> bool {
        let rebuild = self.objects.known.get_mut(&id(object)).and_then(|it| it.rebuild.as_mut());
        rebuild.filter(|it| it.callee.is(old)).map(|it| it.callee = new.clone()).is_some()
    }

    /// Notes that steps use `value` in the place of `object`.
    pub fn let_stand_for(&mut self, object: &Obj<'py>, value: &Obj<'py>) {
        self.info_mut(object).stands_for = Some(value.clone());
    }

    /// Has steps use the slot of `value` for `alias`, an equal tensor that was taken out of `holder`.
    /// If `holder` escapes, the recording is discarded and its maker is left to eager.
    pub fn bypass(&mut self, holder: &Obj<'py>, value: &Obj<'py>, alias: &Obj<'py>) {
        self.info_mut(holder).must_not_escape = true;
        self.info_mut(alias).slot = self.info_mut(value).slot;
    }

    /// Call before an object is changed.
    fn before_write_to_whole(&mut self, object: &Obj<'py>) {
        if let Some(maker) = self.objects.known.get(&id(object)).and_then(|it| it.maker.clone()) {
            self.leave_to_eager(&maker);
        }
    }

    /// See [`Self::let_stand_for`].
    pub fn stood_for(&self, object: &Obj<'py>) -> Option<Obj<'py>> {
        self.objects.known.get(&id(object))?.stands_for.clone()
    }

    /// Discards the recording if something that it has begun cannot be finished or repeated. Call
    /// when the segment ends. `is_transient` says that what ended it may not recur.
    pub(crate) fn end_segment(&mut self, is_transient: bool) {
        self.end_inside_checkpoints(is_transient);
        self.end_inside_dry_run();
        self.end_inside_silence(is_transient);
        self.check_unseen_writes();
        self.check_draws();
        self.library.clone().end_segment(self, is_transient);
    }

    pub(crate) fn note_yield_in_handler(&mut self, generator: &Obj<'py>) -> PyResult<()> {
        self.control.in_handlers.insert(id(generator), PyWeakrefReference::new(generator)?);
        Ok(())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.trace.steps.len() >= STEP_LIMIT
    }

    /// Whether the segment should end at this loop head, just after a backward jump, instead of
    /// unrolling the loop further.
    pub(crate) fn ends_at_loop(&mut self, frames: &[LiveFrame<'py>]) -> bool {
        let top = &frames[frames.len() - 1];
        let length = self.trace.steps.len();
        let (turns, last) = self.control.loops.entry(head(frames)).or_insert((0, length));
        *turns += 1;
        let turns = *turns;
        let steps = length - std::mem::replace(last, length);
        let iterator = match top.code.instructions[top.pc].instruction {
            Instruction::Copy(depth) => top.stack.iter().nth_back(depth as usize - 1),
            _ => None,
        };
        let is_endless = turns > WATCHED_TURNS;
        if iterator.is_some_and(|it| self.is_outside(it)) || self.is_dry_run() && !is_endless {
            return false;
        }
        if is_endless || head(frames) == self.start.head && length > 0 {
            return true;
        }
        if steps == 0 || top.code.in_prelude || top.code.belongs_to(self.library.package()) {
            return false;
        }
        let native = iterator.filter(|iterator| self.kind(iterator) == Kind::Iterator);
        match native.and_then(|iterator| {
            iterator.call_method0("__length_hint__").ok()?.extract::<usize>().ok()
        }) {
            Some(left) => left >= UNROLLED_TURNS && left.saturating_mul(steps) > UNROLLED_STEPS,
            None => turns >= 4 * UNROLLED_TURNS && turns * steps > UNROLLED_STEPS / 4,
        }
    }

    /// Makes the recording, or says why the segment cannot be repeated.
    pub(crate) fn finish(
        mut self,
        thread_state: ThreadState,
        exit: Exit<Obj<'py>>,
        frames: &[LiveFrame<'py>],
    ) -> Result<Finished, String> {
        if CLEANUPS.get() != self.start.cleanups {
            return Err("a generator was dropped inside its `try` or `with` block".into());
        }
        if self.objects.is_too_nested {
            return Err("it meets tuples that are nested too deeply".into());
        }
        self.trace.lines.side_effect = self.first_lasting_effect();
        self.drop_needless_effects(self.library.thread_state(self.py) == Ok(thread_state));
        let has_effects = !self.writes.effects.is_empty();
        let (plan, mut needed) = self.plan(exit, frames).map_err(|error| {
            crate::object::postpone_interrupt(self.py, &error);
            error.value(self.py).to_string()
        })?;
        if self.is_discarded {
            return Ok(Finished::Discarded(self.history));
        }
        let is_whole_call = !self.is_continuation() && matches!(plan.exit, Exit::Return(_));
        self.trace.is_pure_call = is_whole_call && !has_effects;
        if !is_whole_call {
            let last = self.trace.steps.iter().rev().find_map(TraceStep::as_call);
            self.trace.lines.cut = Some(last.map(|call| call.origin.clone()).unwrap_or_default());
        }
        let inputs = self.prune();
        needed.extend(&inputs);
        let updated = self.updated_objects(&needed);
        needed.extend(&updated);
        for known in self.objects.known.values() {
            match known.read {
                Some(read) if known.distinct || known.slot.is_some() && known.opened => {
                    self.reads.guards.distinct.push(read)
                }
                Some(read) if self.writes.classes.contains(&id(&known.object.get_type())) => {
                    self.reads.guards.apart.push(read)
                }
                _ => {}
            }
        }
        self.reads.guards.distinct.sort_unstable();
        self.reads.guards.apart.sort_unstable();
        if tracing::enabled!(target: "guards", tracing::Level::DEBUG) {
            let lines: Vec<_> = self
                .reads
                .guards
                .list(self.py)
                .into_iter()
                .map(|line| self.library.display_path(line))
                .collect();
            tracing::debug!(target: "guards", "{}", lines.join("\n"));
        }
        if tracing::enabled!(target: "graph", tracing::Level::DEBUG) {
            tracing::debug!(target: "graph", "{}", crate::message::trace(self.py, &self.trace));
        }
        Ok(Finished::Recorded(Arc::new(Recording {
            thread_state,
            roots: self.start.roots.len(),
            guards: self.reads.guards,
            needed,
            inputs,
            updated,
            trace: Arc::new(self.trace),
            plan,
            assumed_constants: self.sharing.assumed_constants,
            obstacle: self.sharing.obstacle,
        })))
    }
}

pub(crate) enum Finished {
    Recorded(Arc<Recording>),
    /// An object that outlives the segment has shown that later recordings must differ.
    Discarded(History),
}

type Loops = FxHashMap<Head, (usize, usize)>;
