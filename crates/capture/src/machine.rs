//! The interpreter. With a [`Recorder`] it inlines calls and reports all that it reads; without one it calls natively.

use pyo3::exceptions::{
    PyNameError, PyRecursionError, PyRuntimeError, PyStopIteration, PyTypeError, PyUnboundLocalError,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

use crate::code::Instruction::{self, *};
use crate::frame::{Frame, Hidden};
use crate::generator::{Generator, Input};
use crate::object::{self, Arguments, Obj, cell_value, chars, dict_item, items, none, tuple};
use crate::record::{Break, Flow, Halt, Outcome, Recorder};
use crate::{message, prelude};

pub type Live<'py> = Frame<Obj<'py>>;

/// How long to run without a recorder.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Until {
    #[default]
    OneInstruction,
    /// That, and the binding of its result to a variable, so that guards do not see the result unless it is used.
    Bound,
    /// The next turn of a loop.
    Loop,
    /// That, or the end of the current function.
    LoopOrReturn,
    /// The first turn of a loop after an exception.
    LoopAfterRaise,
    /// The next call of Python code, or the end of the current function.
    CallOrReturn,
    End,
}

pub enum Pause<'py> {
    Finished(PyResult<Obj<'py>>),
    /// The next instruction cannot be recorded.
    Break(Break<'py>),
    /// It has run as long as it was asked to, to the head of a loop that is too long to unroll, or to the limit
    /// of a segment.
    Reached,
}

pub struct Machine<'py> {
    pub py: Python<'py>,
    pub frames: Vec<Live<'py>>,
    /// What came of the call in the next instruction, where the recorder has made it and then given up.
    pub settled: Option<PyResult<Obj<'py>>>,
    turns: u32,
    in_instruction: bool,
}

/// What an instruction leaves to the main loop.
enum Next<'py> {
    Proceed,
    Jump(u32),
    Enter(Flow<'py>),
    Leave(PyResult<Obj<'py>>),
    Reraise(PyErr),
}

type Watcher<'a, 'py> = Option<&'a mut Recorder<'py>>;

impl<'py> Machine<'py> {
    pub fn new(py: Python<'py>, frames: Vec<Live<'py>>) -> Self {
        Self { py, frames, settled: None, turns: 0, in_instruction: false }
    }

    /// Takes a call that has begun to its end, unrecorded.
    pub fn complete(py: Python<'py>, flow: Flow<'py>) -> PyResult<Obj<'py>> {
        let mut machine = Self::new(py, Vec::new());
        match flow {
            Flow::Value(value) => return Ok(value),
            Flow::Enter(frame) => machine.frames.push(*frame),
            Flow::Throw(frame, error) => {
                machine.frames.push(*frame);
                machine.unwind(error, true, &mut None)?;
            }
        }
        machine.finish()
    }

    pub fn finish(&mut self) -> PyResult<Obj<'py>> {
        match self.run(None, Until::End) {
            Pause::Finished(result) => result,
            _ => Err(PyRuntimeError::new_err("the interpreter stopped early")),
        }
    }

    pub fn run(&mut self, mut recorder: Watcher<'_, 'py>, mut until: Until) -> Pause<'py> {
        let depth = self.frames.len();
        let mut narrator = recorder.as_ref().and_then(|_| message::Narrator::if_wanted());
        self.activate(&mut recorder);
        loop {
            if let Some(narrator) = &mut narrator {
                narrator.tell(self.py, &self.frames);
            }
            if recorder.is_some() && self.is_in_disabled_function() && !self.is_at_python_call() {
                return Pause::Break(Break::in_disabled_function(self.top().pc == 0));
            }
            let frame = self.top();
            let instruction = frame.code.instructions[frame.pc].instruction;
            frame.pc += 1;
            let (mut turned, mut raised) = (false, None);
            self.in_instruction = true;
            let next = self.execute(instruction, &mut recorder);
            self.in_instruction = false;
            match next {
                Ok(Next::Proceed) => {}
                Ok(Next::Jump(target)) => {
                    turned = (target as usize) < self.top().pc;
                    match if turned { self.attend() } else { Ok(()) } {
                        Ok(()) => self.top().pc = target as usize,
                        Err(error) => raised = Some((error, true)),
                    }
                }
                Ok(Next::Enter(Flow::Value(value))) => self.top().stack.push(value),
                Ok(Next::Enter(Flow::Enter(_))) if self.is_too_deep() => {
                    raised = Some((PyRecursionError::new_err("maximum recursion depth exceeded"), true));
                }
                Ok(Next::Enter(Flow::Enter(frame))) => self.frames.push(*frame),
                Ok(Next::Enter(Flow::Throw(frame, error))) => {
                    self.frames.push(*frame);
                    raised = Some((error, true));
                }
                Ok(Next::Leave(result)) if self.frames.is_empty() => return Pause::Finished(result),
                Ok(Next::Leave(result)) => {
                    self.activate(&mut recorder);
                    match result {
                        Ok(value) => self.top().stack.push(value),
                        Err(error) => raised = Some((error, true)),
                    }
                }
                Ok(Next::Reraise(error)) => raised = Some((error, false)),
                Err(Halt::Raise(error)) => raised = Some((error, true)),
                Err(Halt::Break(cause)) => {
                    self.top().pc -= 1;
                    return Pause::Break(*cause);
                }
            }
            if let Some((error, fresh)) = raised {
                if let Err(error) = self.unwind(error, fresh, &mut recorder) {
                    return Pause::Finished(Err(error));
                }
                until = if until == Until::LoopAfterRaise { Until::Loop } else { until };
            }
            let reached = match (&mut recorder, until) {
                (Some(recorder), _) if recorder.is_full() && !self.top().code.in_prelude => true,
                (Some(recorder), _) => turned && recorder.ends_at_loop(&self.frames),
                (None, Until::OneInstruction) => true,
                (None, Until::Bound) => {
                    let frame = self.top();
                    let next = frame.code.instructions[frame.pc].instruction;
                    !matches!(next, Instruction::StoreLocal(_) | Instruction::StoreCell(_))
                }
                (None, Until::Loop) => turned,
                (None, Until::LoopOrReturn) => turned || self.frames.len() < depth,
                (None, Until::CallOrReturn) => self.frames.len() < depth || self.is_at_python_call(),
                (None, Until::LoopAfterRaise | Until::End) => false,
            };
            if reached {
                return Pause::Reached;
            }
        }
    }

    /// After a panic of the recorder, gives the result of a call that had ended, or makes ready to go on without it.
    pub fn recover(&mut self) -> Option<PyResult<Obj<'py>>> {
        if self.frames.is_empty() {
            return self
                .settled
                .take()
                .or_else(|| Some(Err(PyRuntimeError::new_err("the interpreter lost its frames"))));
        }
        self.top().pc -= usize::from(std::mem::take(&mut self.in_instruction));
        None
    }

    /// Whether all that is left to do is to hand a value to the caller.
    pub fn is_only_returning(&self) -> bool {
        self.frames.iter().all(|frame| frame.code.instructions[frame.pc].instruction == Return)
    }

    pub fn top(&mut self) -> &mut Live<'py> {
        self.frames.last_mut().expect("a running machine has a frame")
    }

    /// Whether the top frame's function is marked with `disable(recursive=False)`.
    fn is_in_disabled_function(&self) -> bool {
        matches!(&self.frames[..], [.., caller, frame]
            if caller.code.in_prelude && caller.code.qualified_name == "call_disabled" && !frame.code.in_prelude)
    }

    fn is_at_python_call(&self) -> bool {
        let (frame, known) = (&self.frames[self.frames.len() - 1], prelude::known(self.py));
        let operands = match frame.code.instructions[frame.pc].instruction {
            Call { count, named } => count as usize + usize::from(named),
            CallSpread { named } => 1 + usize::from(named),
            _ => return false,
        };
        let callee = frame.stack[frame.stack.len() - operands - 2..].iter().find(|it| !it.is(&known.null));
        callee.is_some_and(|callee| {
            let class = callee.get_type();
            object::is_function(callee) || class.is(&known.method) || !object::is_native(&class)
        })
    }

    fn is_too_deep(&self) -> bool {
        /// The prelude's frames count for less, since they stand for native code.
        const PRELUDE_SHARE: usize = 8;
        // SAFETY: the thread is attached.
        let limit = unsafe { pyo3::ffi::Py_GetRecursionLimit() } as usize;
        let weight = |frame: &Live<'_>| if frame.code.in_prelude { 1 } else { PRELUDE_SHARE };
        self.frames.len() > limit && self.frames.iter().map(weight).sum::<usize>() > limit * PRELUDE_SHARE
    }

    /// Lets signals and other threads in, as CPython does in loops.
    fn attend(&mut self) -> PyResult<()> {
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(4096) {
            self.py.detach(std::thread::yield_now);
        }
        self.py.check_signals()
    }

    /// A loop can consist of segments alone. An interrupt is raised at the next instruction, and given back if no
    /// handler takes it.
    pub fn attend_between_segments(&mut self) -> PyResult<()> {
        self.attend().or_else(|interrupt| {
            self.top().pc += 1;
            self.unwind(interrupt, true, &mut None)
        })
    }

    fn activate(&mut self, recorder: &mut Watcher<'_, 'py>) {
        if let Some(recorder) = recorder {
            recorder.read_stack(self.top());
        }
    }

    /// Goes to the nearest handler, or gives the exception back if there is none.
    pub fn unwind(&mut self, mut error: PyErr, mut fresh: bool, recorder: &mut Watcher<'_, 'py>) -> PyResult<()> {
        let py = self.py;
        if fresh && let Some(handled) = self.handled(recorder) {
            message::chain(&error, &handled, false);
        }
        while let Some(frame) = self.frames.last_mut() {
            if fresh && !frame.code.in_prelude {
                message::add_to_traceback(py, &error, frame);
            }
            fresh = true;
            if let Some(handler) = frame.current().handler {
                if let Some(recorder) = recorder {
                    recorder.read_stack(frame);
                }
                frame.stack.truncate(handler.depth as usize);
                frame.stack.extend(handler.offset.then(|| none(py)));
                frame.stack.push(error.into_value(py).into_bound(py).into_any());
                frame.pc = handler.target as usize;
                return Ok(());
            }
            let stops = frame.hidden(Hidden::Generator).is_some() && error.is_instance_of::<PyStopIteration>(py);
            if stops && !frame.code.in_prelude {
                let cause = std::mem::replace(&mut error, PyRuntimeError::new_err("generator raised StopIteration"));
                message::chain(&error, cause.value(py), true);
                error.set_cause(py, Some(cause));
            } else if stops && let Some(exhausted) = hidden(frame, Hidden::Exhausted, recorder) {
                // The prelude's generators stand for native iterators, which a `StopIteration` simply ends.
                self.frames.pop();
                self.activate(recorder);
                self.top().stack.push(exhausted);
                return Ok(());
            }
            self.frames.pop();
        }
        if let Some(outer) = object::handled_exception(py) {
            message::chain(&error, &outer, false);
        }
        Err(error)
    }

    fn handled(&mut self, recorder: &mut Watcher<'_, 'py>) -> Option<Obj<'py>> {
        let frame = self.frames.iter_mut().rev().find(|frame| frame.hidden(Hidden::Handled).is_some())?;
        hidden(frame, Hidden::Handled, recorder)
    }

    fn execute(&mut self, instruction: Instruction, recorder: &mut Watcher<'_, 'py>) -> Outcome<'py, Next<'py>> {
        let py = self.py;
        let is_uncaught = |frames: &[Live<'py>]| frames.iter().all(|frame| frame.current().handler.is_none());
        if matches!(instruction, Raise | Reraise) && recorder.is_some() && is_uncaught(&self.frames) {
            return Err(Halt::sequel("the call ends by raising"));
        }
        let frame = self.frames.last_mut().expect("a running machine has a frame");
        let height = frame.stack.len();
        match instruction {
            Constant(index) => frame.stack.push(frame.code.constants[index as usize].bind(py).clone()),
            Pop => drop(pop(frame)),
            Copy(depth) => frame.stack.push(frame.stack[height - depth as usize].clone()),
            Swap(depth) => frame.stack.swap(height - 1, height - depth as usize),
            LoadLocal(index) => {
                let value = local(frame, index as usize, recorder).ok_or_else(|| unbound(py, frame, index))?;
                frame.stack.push(value);
            }
            TakeLocal(index) => {
                let value = local(frame, index as usize, recorder);
                frame.store(index as usize, None);
                frame.stack.push(value.unwrap_or_else(|| prelude::known(py).null.bind(py).clone()));
            }
            StoreLocal(index) => {
                let value = Some(pop(frame)).filter(|value| !value.is(&prelude::known(py).null));
                frame.store(index as usize, value);
            }
            DeleteLocal(index) => {
                local(frame, index as usize, recorder).ok_or_else(|| unbound(py, frame, index))?;
                frame.store(index as usize, None);
            }
            MakeCell(index) => {
                let cell = object::new_cell(py, local(frame, index as usize, recorder).as_ref())?;
                frame.store(index as usize, Some(cell));
            }
            LoadCell(index) => {
                let value = load_cell(frame, index as usize, recorder).ok_or_else(|| unbound(py, frame, index))?;
                frame.stack.push(value);
            }
            StoreCell(index) | DeleteCell(index) => {
                let value = match instruction {
                    StoreCell(_) => Some(pop(frame)),
                    _ => load_cell(frame, index as usize, recorder)
                        .map(|_| None)
                        .ok_or_else(|| unbound(py, frame, index))?,
                };
                let cell = local(frame, index as usize, recorder).ok_or_else(|| unbound(py, frame, index))?;
                let name = intern!(py, "cell_contents");
                match (recorder, value) {
                    (Some(recorder), value) => recorder.write_field(&cell, name, value)?,
                    (None, Some(value)) => cell.setattr(name, value)?,
                    (None, None) => cell.delattr(name)?,
                }
            }
            LoadGlobal(name) => {
                let value = load_global(frame, &frame.code.constants[name as usize].bind(py).clone(), recorder)?;
                frame.stack.push(value);
            }
            Locals => {
                let (code, variables) = (frame.code.clone(), PyDict::new(py));
                for (index, name) in code.locals.iter().enumerate() {
                    let is_cell = index >= code.locals.len() - code.free
                        || code.instructions.iter().any(|it| it.instruction == MakeCell(index as u32));
                    let value = if is_cell { load_cell(frame, index, recorder) } else { local(frame, index, recorder) };
                    value.map_or(Ok(()), |value| variables.set_item(name, value))?;
                }
                frame.stack.push(variables.into_any());
            }
            Globals => {
                let globals = globals(py, frame, recorder)?;
                frame.stack.push(globals);
            }
            Apply { callee, count } => {
                let callee = frame.code.constants[callee as usize].bind(py).clone();
                let base = height - count as usize;
                let arguments = Arguments::named(&frame.stack[base..], &[]);
                return self.call(callee, arguments, base, recorder);
            }
            Call { count, named } => {
                let end = height - usize::from(named);
                let first = end - count as usize;
                let names = frame.stack.get(end).map_or(&[][..], items);
                let arguments = Arguments::named(&frame.stack[first..end], names);
                return self.call_from_stack(arguments, first - 2, recorder);
            }
            CallSpread { named } => {
                let first = height - 1 - usize::from(named);
                let mut arguments = Arguments::named(items(&frame.stack[first]), &[]);
                if let Some(keywords) = frame.stack.get(first + 1) {
                    if let Some(recorder) = recorder {
                        recorder.open(keywords);
                    }
                    arguments.keywords = keywords.cast::<PyDict>().map_err(PyErr::from)?.iter().collect();
                }
                if !arguments.keywords.iter().all(|(name, _)| name.is_instance_of::<PyString>()) {
                    return Err(PyTypeError::new_err("keywords must be strings").into());
                }
                return self.call_from_stack(arguments, first - 2, recorder);
            }
            Start => {
                let arguments = Arguments::named(&frame.stack[1..height - 1], items(&frame.stack[height - 1]));
                let callee = frame.stack[0].clone();
                return self.call(callee, arguments, 0, recorder);
            }
            Tuple(count) | List(count) => {
                let values = frame.stack.split_off(height - count as usize);
                frame.stack.push(match instruction {
                    Tuple(_) => tuple(py, &values)?,
                    _ => PyList::new(py, values)?.into_any(),
                });
            }
            Unpack { count, done } => {
                let sequence = &frame.stack[height - 1];
                let values: Vec<_> = match (sequence.cast_exact::<PyTuple>(), sequence.cast_exact::<PyList>()) {
                    (Ok(tuple), _) => tuple.iter().collect(),
                    (_, Ok(list)) => {
                        recorder.iter_mut().for_each(|recorder| recorder.open(sequence));
                        list.iter().collect()
                    }
                    _ => return Ok(Next::Proceed),
                };
                if values.len() == count as usize {
                    frame.stack.pop();
                    frame.stack.extend(values.into_iter().rev());
                    return Ok(Next::Jump(done));
                }
            }
            Jump(target) => return Ok(Next::Jump(target)),
            JumpIf(when, target) => {
                if pop(frame).is_truthy()? == when {
                    return Ok(Next::Jump(target));
                }
            }
            JumpIfIs { constant, is, target } => {
                if frame.stack[height - 1].is(&frame.code.constants[constant as usize]) == is {
                    return Ok(Next::Jump(target));
                }
            }
            Return => {
                let value = pop(frame);
                let result = match frame.hidden(Hidden::Generator) {
                    None => Ok(value),
                    Some(_) => hidden(frame, Hidden::Exhausted, recorder).ok_or_else(|| match value.is_none() {
                        true => PyStopIteration::new_err(()),
                        false => PyStopIteration::new_err((value.unbind(),)),
                    }),
                };
                self.frames.pop();
                return Ok(Next::Leave(result));
            }
            MakeGenerator | Yield { .. } if recorder.is_some() && frame.inherited.is_some() => {
                return Err(Halt::sequel("a generator that an earlier graph break interrupted yields"));
            }
            MakeGenerator => {
                let generator = Bound::new(py, Generator::default())?;
                generator.get().suspend(self.frames.pop().expect("it was on top"));
                return Ok(Next::Leave(Ok(generator.into_any())));
            }
            Yield { .. } => {
                let value = pop(frame);
                let generator = frame.hidden(Hidden::Generator).expect("only a generator yields").clone();
                if let Some(recorder) = recorder.as_mut().filter(|_| frame.current().handler.is_some()) {
                    recorder.note_yield_in_handler(&generator)?;
                }
                let generator = generator.cast_into::<Generator>().map_err(PyErr::from)?;
                generator.get().suspend(self.frames.pop().expect("it was on top"));
                return Ok(Next::Leave(Ok(value)));
            }
            Raise => {
                let error = PyErr::from_value(pop(frame));
                if let Some(handled) = self.handled(recorder) {
                    message::chain(&error, &handled, true);
                }
                return Err(error.into());
            }
            Reraise => return Ok(Next::Reraise(PyErr::from_value(pop(frame)))),
            LoadHandled => {
                let handled = self.current_exception(recorder)?;
                self.top().stack.push(handled);
            }
            PushHandled => {
                let previous = hidden(frame, Hidden::Handled, recorder).unwrap_or_else(|| none(py));
                frame.set(Hidden::Handled, frame.stack.last().cloned());
                frame.stack.insert(height - 1, previous);
            }
            PopHandled => {
                let previous = pop(frame);
                frame.set(Hidden::Handled, (!previous.is_none()).then_some(previous));
            }
        }
        Ok(Next::Proceed)
    }

    /// The exception being handled here or in the caller of the compiled function, or `None`.
    fn current_exception(&mut self, recorder: &mut Watcher<'_, 'py>) -> Outcome<'py, Obj<'py>> {
        match (self.handled(recorder), recorder) {
            (Some(exception), _) => Ok(exception),
            (None, Some(recorder)) => {
                recorder.read_call(&prelude::get(self.py, "sys.exception"), &Arguments::default())
            }
            (None, None) => Ok(object::handled_exception(self.py).unwrap_or_else(|| none(self.py))),
        }
    }

    fn call_from_stack(
        &mut self,
        mut arguments: Arguments<'py>,
        base: usize,
        recorder: &mut Watcher<'_, 'py>,
    ) -> Outcome<'py, Next<'py>> {
        let (py, known) = (self.py, prelude::known(self.py));
        let frame = self.top();
        let callee = match &frame.stack[base..base + 2] {
            [null, callee] | [callee, null] if null.is(&known.null) => callee.clone(),
            pair => {
                arguments = arguments.after(pair[1].clone());
                pair[0].clone()
            }
        };
        // These builtins look at the frame that calls them.
        let first = arguments.values().next().map(drop);
        let value = match first {
            Some(()) => None,
            None if callee.is(&known.globals) => Some(globals(py, frame, recorder)?),
            None if callee.is(&known.exception) => Some(self.current_exception(recorder)?),
            None if callee.is(&known.exc_info) => {
                let arguments = Arguments::of(&[&self.current_exception(recorder)?]);
                return self.call(prelude::get(py, "exception_info"), arguments, base, recorder);
            }
            None if callee.is(&known.super_) => {
                let missing = || PyRuntimeError::new_err("super(): no arguments");
                let (class, in_cell) = frame.super_locals(py).ok_or_else(missing)?;
                let instance = if in_cell { load_cell(frame, 0, recorder) } else { local(frame, 0, recorder) };
                let class = load_cell(frame, class, recorder).ok_or_else(missing)?;
                arguments = Arguments::of(&[&class, &instance.ok_or_else(missing)?]);
                None
            }
            None => None,
        };
        match value {
            Some(value) => {
                self.top().stack.truncate(base);
                Ok(Next::Enter(Flow::Value(value)))
            }
            None => self.call(callee, arguments, base, recorder),
        }
    }

    /// Makes a call whose operands lie on the stack from `base` up. They stay there if the recorder refuses it.
    fn call(
        &mut self,
        callee: Obj<'py>,
        arguments: Arguments<'py>,
        base: usize,
        recorder: &mut Watcher<'_, 'py>,
    ) -> Outcome<'py, Next<'py>> {
        let flow = match (recorder, self.settled.take()) {
            (_, Some(result)) => Flow::Value(result?),
            (Some(recorder), None) => recorder.call_from(&self.frames, &callee, arguments)?,
            (None, None) => self.call_natively(&callee, &arguments)?,
        };
        self.top().stack.truncate(base);
        Ok(Next::Enter(flow))
    }

    fn call_natively(&mut self, callee: &Obj<'py>, arguments: &Arguments<'py>) -> PyResult<Flow<'py>> {
        let py = self.py;
        // Our own generators join the stack of frames, so that their bodies can be compiled.
        if callee.is(&prelude::known(py).next)
            && let [iterator, exhausted @ ..] = &arguments.positional[..]
            && let Ok(generator) = iterator.cast::<Generator>()
        {
            return Generator::resume(generator, Input::Send(none(py)), exhausted.first().cloned());
        }
        let outer = self.handled(&mut None).map(|handled| {
            let outer = object::handled_exception(py);
            object::set_handled_exception(py, Some(&handled));
            outer
        });
        let result = match self.top().current().instruction {
            Apply { .. } => arguments.pass_to(callee),
            _ => message::call_from_user_lines(&self.frames, callee, arguments),
        };
        if let Some(outer) = outer {
            object::set_handled_exception(py, outer.as_ref());
        }
        result.map(Flow::Value)
    }
}

fn pop<'py>(frame: &mut Live<'py>) -> Obj<'py> {
    frame.stack.pop().expect("bytecode never pops an empty stack")
}

fn local<'py>(frame: &mut Live<'py>, index: usize, recorder: &mut Watcher<'_, 'py>) -> Option<Obj<'py>> {
    if let Some(recorder) = recorder {
        recorder.read_local(frame, index);
    }
    frame.locals[index].clone()
}

fn hidden<'py>(frame: &mut Live<'py>, which: Hidden, recorder: &mut Watcher<'_, 'py>) -> Option<Obj<'py>> {
    local(frame, frame.index(which), recorder)
}

fn load_cell<'py>(frame: &mut Live<'py>, index: usize, recorder: &mut Watcher<'_, 'py>) -> Option<Obj<'py>> {
    let cell = local(frame, index, recorder)?;
    match recorder {
        Some(recorder) => recorder.read_cell(&cell, frame.code.locals[index].bind(cell.py())),
        None => cell_value(&cell),
    }
}

fn globals<'py>(py: Python<'py>, frame: &mut Live<'py>, recorder: &mut Watcher<'_, 'py>) -> PyResult<Obj<'py>> {
    if frame.code.in_prelude {
        return Ok(prelude::globals(py).clone());
    }
    let function = hidden(frame, Hidden::Function, recorder).expect("a frame has its function");
    match recorder {
        Some(recorder) => recorder.field(&function, intern!(py, "__globals__")),
        None => function.getattr(intern!(py, "__globals__")),
    }
}

fn load_global<'py>(frame: &mut Live<'py>, name: &Obj<'py>, recorder: &mut Watcher<'_, 'py>) -> PyResult<Obj<'py>> {
    let py = name.py();
    let globals = globals(py, frame, recorder)?;
    resolve_import(&globals, name)?;
    let function = frame.hidden(Hidden::Function).expect("a frame has its function");
    let builtins = || function.getattr(intern!(py, "__builtins__")).ok();
    let found = match recorder {
        Some(recorder) if !frame.code.in_prelude => {
            recorder.read_global(&globals, name).or_else(|| recorder.read_builtin(&builtins()?, name))
        }
        _ => dict_item(&globals, name).or_else(|| dict_item(&builtins()?, name)),
    };
    found.ok_or_else(|| {
        let error = PyNameError::new_err(format!("name '{}' is not defined", chars(name)));
        error.value(py).setattr("name", name).err().unwrap_or(error)
    })
}

/// Since Python 3.15, a module's global may be a lazy import, which its first use replaces by the real thing.
pub fn resolve_import<'py>(globals: &Obj<'py>, name: &Obj<'py>) -> PyResult<()> {
    match dict_item(globals, name).filter(|found| object::class_name(&found.get_type()) == "lazy_import") {
        Some(lazy) if object::is_native(&lazy.get_type()) => globals.set_item(name, lazy.call_method0("resolve")?),
        _ => Ok(()),
    }
}

fn unbound(py: Python<'_>, frame: &Live<'_>, index: u32) -> PyErr {
    let name = chars(frame.code.locals[index as usize].bind(py));
    let message = |kind| format!("cannot access {kind} variable '{name}' where it is not associated with a value");
    match index as usize >= frame.code.locals.len() - frame.code.free {
        true => PyNameError::new_err(message("free") + " in enclosing scope"),
        false => PyUnboundLocalError::new_err(message("local")),
    }
}
