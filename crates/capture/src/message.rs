//! What the user is told: graph breaks, warnings, tracebacks and the names of things.

use std::any::Any;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::exceptions::{PyRuntimeError, PyRuntimeWarning};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyModule, PyString, PyTuple};
use pyo3::{create_exception, ffi, intern};

use crate::code::Instruction::{Apply, Constant, LoadCell, LoadGlobal, LoadLocal, StoreCell, StoreLocal};
use crate::frame::Hidden;
use crate::machine::Live;
use crate::object::{self, Arguments, Obj, chars, items};
use crate::record::Break;
use crate::trace::{Pattern, Step, Term, Trace};
use crate::{counters, prelude};

create_exception!(firesteel, GraphBreakError, PyRuntimeError, "Under `fullgraph=True`, a call could not be one graph.");

/// Names a value in a few words, and never by its address.
pub fn describe(value: &Obj<'_>) -> String {
    let attribute = |name| value.getattr(name).ok().filter(|found| found.is_instance_of::<PyString>());
    let class = value.get_type();
    let own_name = object::is_native(&class) || value.is_instance_of::<pyo3::types::PyType>();
    if value.is_exact_instance_of::<PyTuple>() && items(value).len() <= 8 {
        return format!("({})", items(value).iter().map(describe).collect::<Vec<_>>().join(", "));
    }
    if let Some(name) = value.cast::<PyModule>().ok().and_then(|module| module.name().ok()) {
        return name.to_string();
    }
    if let Some(name) = own_name.then(|| attribute("co_qualname").or_else(|| attribute("__qualname__"))).flatten() {
        let name = chars(&name).rsplit("<locals>.").next().unwrap_or_default();
        return match attribute("__module__").as_ref().map(chars) {
            None | Some("builtins" | "__main__") => name.to_owned(),
            Some(module) if object::c_function(value).is_some() => {
                format!("{}.{}", module.trim_start_matches('_'), name.rsplit('.').next().unwrap_or(name))
            }
            Some(module) => format!("{module}.{name}"),
        };
    }
    let scalar =
        value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyString>();
    let short = scalar || own_name && value.len().is_err() || class.hasattr("__members__").unwrap_or(false);
    match short.then(|| value.repr().ok()).flatten().map(|text| text.to_string()) {
        Some(text) if text.len() <= 80 && !text.contains(" at 0x") => text,
        _ => format!("a {}", describe(&class)),
    }
}

fn user_frames<'a, 'py>(frames: &'a [Live<'py>]) -> impl DoubleEndedIterator<Item = &'a Live<'py>> {
    frames.iter().filter(|frame| !frame.code.in_prelude)
}

/// The line that each of the user's frames is at. The innermost frame is about to run its next instruction.
fn lines<'a, 'py>(frames: &'a [Live<'py>]) -> impl Iterator<Item = (&'a Live<'py>, u32)> {
    user_frames(frames).map(|frame| match std::ptr::eq(frame, &frames[frames.len() - 1]) {
        true => (frame, frame.code.instructions[frame.pc].line),
        false => (frame, frame.current().line),
    })
}

/// The name of a callable and, if it is a Python function, where it begins.
pub fn definition(callee: &Obj<'_>) -> String {
    let function = callee.getattr("__func__").unwrap_or_else(|_| callee.clone());
    let start = || -> PyResult<String> {
        let code = function.cast::<pyo3::types::PyFunction>()?.getattr("__code__")?;
        Ok(format!(" at {}:{}", code.getattr("co_filename")?, code.getattr("co_firstlineno")?))
    };
    describe(&function) + &start().unwrap_or_default()
}

pub fn place(frames: &[Live<'_>]) -> String {
    let innermost = lines(frames).last();
    innermost.map_or("the start".into(), |(frame, line)| format!("{}:{line}", frame.code.file))
}

/// Empty if the file is missing.
fn source(py: Python<'_>, file: &str, line: u32) -> String {
    let text = py.import("linecache").and_then(|cache| cache.call_method1("getline", (file, line)));
    text.map(|text| chars(&text).trim().to_owned()).unwrap_or_default()
}

pub fn graph_break(py: Python<'_>, frames: &[Live<'_>], cause: &Break<'_>) -> String {
    let mut message = format!("Graph break: {}.\n", cause.reason);
    for (frame, line) in lines(frames) {
        message += &format!("  {}:{line} in {}\n", frame.code.file, frame.code.qualified_name);
        let source = source(py, &frame.code.file, line);
        if !source.is_empty() {
            message += &format!("    {source}\n");
        }
    }
    message + cause.advice
}

pub fn warn(py: Python<'_>, message: &str) {
    let message = CString::new(message).unwrap_or_default();
    // A filter that makes warnings errors must not cost the caller an answer.
    if let Err(error) = PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &message, 1) {
        object::report_unraisable(py, error);
    }
}

pub fn warn_once(py: Python<'_>, warned: &AtomicBool, message: impl FnOnce() -> String) {
    if !warned.swap(true, Relaxed) {
        warn(py, &message());
    }
}

pub fn fall_back(py: Python<'_>, cause: &str) {
    static WARNED: AtomicBool = AtomicBool::new(false);
    counters::FALLBACKS.add(1);
    warn_once(py, &WARNED, || format!("{INTERNAL_ERROR} and ran the call eagerly: {cause}"));
}

pub const INTERNAL_ERROR: &str = "Firesteel met an internal error";

/// For work that cannot simply be done again eagerly.
#[inline]
pub fn panic_as_error<R>(work: impl FnOnce() -> R) -> PyResult<R> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .map_err(|panic| PyRuntimeError::new_err(format!("{INTERNAL_ERROR}: {}", panic_text(&*panic))))
}

pub fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
    text.unwrap_or("a panic").into()
}

/// Notes that `error` arose while `handled` was being handled. Unless it has `just_raised`, a context that it has been
/// given nearer to where it arose stays.
pub fn chain(error: &PyErr, handled: &Obj<'_>, just_raised: bool) {
    fn context<'py>(exception: &Obj<'py>) -> Option<Obj<'py>> {
        // SAFETY: it is a live exception, and the function gives a new reference or null.
        unsafe { Bound::from_owned_ptr_or_opt(exception.py(), ffi::PyException_GetContext(exception.as_ptr())) }
    }
    fn set_context(exception: &Obj<'_>, context: Option<&Obj<'_>>) {
        // SAFETY: both are live exceptions, and the function takes over the new reference.
        unsafe { ffi::PyException_SetContext(exception.as_ptr(), context.cloned().map_or(null_mut(), Bound::into_ptr)) }
    }
    let (py, exception) = (handled.py(), error.value(handled.py()).as_any());
    let is_nearer = |found: Obj<'_>| object::handled_exception(py).is_none_or(|outer| !found.is(outer));
    if handled.is(exception) || !just_raised && context(exception).is_some_and(is_nearer) {
        return;
    }
    let mut ancestors = std::iter::successors(Some(handled.clone()), context).take(64);
    if let Some(link) = ancestors.find(|ancestor| context(ancestor).is_some_and(|next| next.is(exception))) {
        set_context(&link, None);
    }
    set_context(exception, Some(handled));
}

fn globals_of<'py>(frame: &Live<'py>) -> Option<Obj<'py>> {
    let function = frame.hidden(Hidden::Function)?;
    function.getattr(intern!(function.py(), "__globals__")).ok()
}

pub fn add_to_traceback(py: Python<'_>, error: &PyErr, frame: &Live<'_>) {
    let name = frame.code.qualified_name.rsplit('.').next().unwrap_or_default();
    let [file, name] = [&*frame.code.file, name].map(|text| CString::new(text).unwrap_or_default());
    let (line, Some(globals)) = (frame.current().line, globals_of(frame)) else { return };
    // SAFETY: each function gives a new reference or raises, and is given live objects.
    let native = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCode_NewEmpty(file.as_ptr(), name.as_ptr(), line as i32).cast())
            .and_then(|code| {
                let frame =
                    ffi::PyFrame_New(ffi::PyThreadState_Get(), code.as_ptr().cast(), globals.as_ptr(), null_mut());
                Bound::from_owned_ptr_or_err(py, frame.cast())
            })
    };
    let field = prelude::get(py, "BaseException.__traceback__");
    let exception = error.value(py);
    // Without an offset, the traceback takes its line from the entry and shows no carets.
    let extended = native.and_then(|native| {
        let stored = || object::bind(&field, Some(exception), &exception.get_type());
        let inner = error.traceback(py).map_or_else(stored, |traceback| Ok(traceback.into_any()))?;
        prelude::get(py, "types.TracebackType").call1((inner, native, -1, line))
    });
    if let Ok(traceback) = extended {
        error.set_traceback(py, traceback.cast_into().ok());
    }
}

/// Wraps a call in native frames that bear the user's innermost lines, as `warnings` and `logging` expect.
pub fn relay<'py>(
    frames: &[Live<'py>],
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> PyResult<(Obj<'py>, Arguments<'py>, usize)> {
    const DEPTH: usize = 3;
    let py = callee.py();
    let (make_code, make_function) = (prelude::get(py, "relay_code"), prelude::get(py, "types.FunctionType"));
    let (mut callee, mut arguments, mut depth) = (callee.clone(), arguments.clone(), 0);
    for frame in user_frames(frames).rev().take(DEPTH) {
        let Some(globals) = globals_of(frame) else { break };
        let name = frame.code.qualified_name.rsplit('.').next();
        let code = make_code.call1((&*frame.code.file, name, frame.current().line))?;
        let keywords = PyDict::new(py);
        arguments.keywords.iter().try_for_each(|(name, value)| keywords.set_item(name, value))?;
        arguments = Arguments::of(&[&callee, &object::tuple(py, &arguments.positional)?, &keywords]);
        (callee, depth) = (make_function.call1((code, globals))?, depth + 1);
    }
    Ok((callee, arguments, depth))
}

pub fn call_from_user_lines<'py>(
    frames: &[Live<'py>],
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> PyResult<Obj<'py>> {
    let py = callee.py();
    // Most C functions look at no frame, and are too quick to be worth the detour.
    if object::c_function(callee).is_some() && !callee.is(&prelude::known(py).warn) {
        return arguments.pass_to(callee);
    }
    let (callee, arguments, depth) = relay(frames, callee, arguments)?;
    arguments.pass_to(&callee).inspect_err(|error| {
        let inner = (0..depth)
            .try_fold(error.traceback(py).map(Bound::into_any), |at, _| at.map(|at| at.getattr("tb_next").ok()));
        error.set_traceback(py, inner.flatten().and_then(|traceback| traceback.cast_into().ok()));
    })
}

/// The logs that follow the interpreter through a recording.
#[derive(Default)]
pub struct Narrator {
    /// The depth and line of the last instruction.
    last: (usize, u32),
}

impl Narrator {
    pub fn if_wanted() -> Option<Self> {
        let is_on = |target| log::log_enabled!(target: target, log::Level::Debug);
        ["trace_call", "trace_source", "trace_bytecode"].into_iter().any(is_on).then(Self::default)
    }

    /// Tells of the next instruction.
    pub fn tell(&mut self, py: Python<'_>, frames: &[Live<'_>]) {
        let Some(frame) = frames.last().filter(|frame| !frame.code.in_prelude) else { return };
        let (code, next, depth) = (&frame.code, frame.code.instructions[frame.pc], user_frames(frames).count());
        if frame.pc == 0 {
            let indent = "  ".repeat(depth - 1);
            log::debug!(target: "trace_call", "{indent}{} at {}:{}", code.qualified_name, code.file, next.line);
        }
        if std::mem::replace(&mut self.last, (depth, next.line)) != self.last {
            log::debug!(target: "trace_source", "{}:{}  {}", code.file, next.line, source(py, &code.file, next.line));
        }
        let operand = match next.instruction {
            Constant(at) | LoadGlobal(at) | Apply { callee: at, .. } => describe(code.constants[at as usize].bind(py)),
            LoadLocal(at) | StoreLocal(at) | LoadCell(at) | StoreCell(at) => code.locals[at as usize].to_string(),
            _ => String::new(),
        };
        log::debug!(target: "trace_bytecode", "{}+{}  {:?}  {operand}", code.qualified_name, frame.pc, next.instruction);
    }
}

/// A Trace as a Python program.
pub fn trace(py: Python<'_>, trace: &Trace) -> String {
    fn listed(parts: impl Iterator<Item = String>) -> String {
        parts.collect::<Vec<_>>().join(", ")
    }
    fn term(py: Python<'_>, value: &Term) -> String {
        match value {
            Term::Slot(slot) => slot.to_string(),
            Term::Constant(constant) => describe(constant.bind(py)),
            Term::Tuple(parts) => format!("({})", listed(parts.iter().map(|part| term(py, part)))),
            Term::List(parts) => format!("[{}]", listed(parts.iter().map(|part| term(py, part)))),
            Term::Slice(parts) => format!("slice({})", listed(parts.iter().map(|part| term(py, part)))),
        }
    }
    fn pattern(result: &Pattern) -> String {
        match result {
            Pattern::Bind(slot) | Pattern::Same(slot) => slot.to_string(),
            Pattern::Items(parts) => format!("({})", listed(parts.iter().map(pattern))),
            Pattern::Constant(_) => "_".into(),
        }
    }
    let inputs = trace.inputs.iter().map(|input| format!("{} = {}\n", input.slot, input.name));
    let steps = trace.steps.iter().map(|step| match step {
        Step::Assume(slot, value) => format!("assume {slot} == {}\n", describe(value.bind(py))),
        Step::Call(call) => {
            let keywords = call.kwargs.iter().map(|(name, value)| format!("{name}={}", term(py, value)));
            let arguments = listed(call.args.iter().map(|value| term(py, value)).chain(keywords));
            format!("{} = {}({arguments})\n", pattern(&call.result), describe(call.callee.bind(py)))
        }
    });
    inputs.chain(steps).collect::<String>() + "return " + &listed(trace.outputs.iter().map(ToString::to_string))
}
