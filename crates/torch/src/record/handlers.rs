//! Interprets `__torch_function__`, of modes and of wrapper subclasses.
//!
//! Such a handler is Python that wraps torch calls, so it is recorded like other Python, and only
//! the calls that get past it become steps. Steps, guards and the compiler's own calls must not
//! meet a mode again. So while a segment is recorded or run, PyTorch's stack of modes is empty, and
//! a [`Shield`] holds them. Recorded code pushes and pops that copy.

use std::cell::RefCell;

use firesteel_capture::object::{Arguments, Obj, boolean, chars, id, int, items};
use firesteel_capture::{Outcome, Recorder, Use, Visibility, prelude};
use firesteel_libtorch::private;
use firesteel_libtorch::shim::{TensorRef, ThreadSettings};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFunction, PyTuple};

use super::effects::parts;

#[derive(Default)]
struct Stack {
    modes: Vec<Py<PyAny>>,
    /// What `modes` began as, once guards cover that.
    guarded: Option<Vec<usize>>,
}

thread_local! {
    /// One for each [`Shield`], innermost last.
    static STACKS: RefCell<Vec<Stack>> = const { RefCell::new(Vec::new()) };
}

fn with_stack<R>(f: impl FnOnce(&mut Stack) -> R) -> R {
    STACKS.with_borrow_mut(|stacks| f(stacks.last_mut().unwrap_or(&mut Stack::default())))
}

/// Keeps the thread's modes off PyTorch's stack until it is dropped, or its segment ends.
pub struct Shield {
    depth: usize,
}

impl Shield {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        let pop = |_| prelude::get(py, "pop_mode").call0().map(Bound::unbind);
        let mut modes: Vec<_> =
            (0..ThreadSettings::now().function_modes).map(pop).collect::<PyResult<_>>()?;
        modes.reverse();
        STACKS.with_borrow_mut(|stacks| {
            stacks.push(Stack { modes, guarded: None });
            Ok(Shield { depth: stacks.len() })
        })
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        if STACKS.with_borrow(Vec::len) == self.depth {
            Python::attach(restore);
        }
    }
}

fn restore(py: Python<'_>) {
    for mode in STACKS.with_borrow_mut(Vec::pop).unwrap_or_default().modes {
        drop(prelude::get(py, "push_mode").call1((mode,)));
    }
}

/// What guards read.
#[pyfunction]
fn shielded_modes(py: Python<'_>) -> PyResult<Bound<'_, PyTuple>> {
    PyTuple::new(
        py,
        with_stack(|it| it.modes.iter().map(|it| it.clone_ref(py)).collect::<Vec<_>>()),
    )
}

/// Leaves these modes active after a run. A run that began with none has no shield.
#[pyfunction]
fn leave_modes(py: Python<'_>, is_shielded: bool, modes: Vec<Py<PyAny>>) -> PyResult<()> {
    if is_shielded {
        drop(with_stack(|stack| std::mem::replace(&mut stack.modes, modes)));
        return Ok(());
    }
    modes.into_iter().try_for_each(|mode| prelude::get(py, "push_mode").call1((mode,)).map(drop))
}

/// Guards the modes, and whether handlers are disabled. Call before either is used or changed.
pub fn guard_state<'py>(recorder: &mut Recorder<'py>) -> Outcome<'py, ()> {
    static READ: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = recorder.py;
    if with_stack(|stack| stack.guarded.is_some()) {
        return Ok(());
    }
    recorder.read_call(&prelude::get(py, "handler_state"), &Arguments::default())?;
    let addresses: Vec<_> =
        with_stack(|stack| stack.modes.iter().map(|it| it.as_ptr() as usize).collect());
    if !addresses.is_empty() {
        let new = || PyResult::Ok(wrap_pyfunction!(shielded_modes, py)?.into_any().unbind());
        recorder.read_call(READ.get_or_try_init(py, new)?.bind(py), &Arguments::default())?;
    }
    with_stack(|stack| stack.guarded = Some(addresses));
    Ok(())
}

/// Gives the modes back to PyTorch, and has each run leave them as the segment has.
pub fn end_segment(recorder: &mut Recorder<'_>) {
    let py = recorder.py;
    let before = with_stack(|stack| stack.guarded.take());
    if let (Some(before), Ok(after)) = (before, shielded_modes(py))
        && !before.iter().copied().eq(after.as_slice().iter().map(id))
    {
        match wrap_pyfunction!(leave_modes, py) {
            Ok(leave) => {
                let arguments = Arguments::of(&[&boolean(py, !before.is_empty()), after.as_any()]);
                recorder.repeat_in_runs(Visibility::Internal, leave.as_any(), arguments);
            }
            Err(_) => recorder.discard(),
        }
    }
    restore(py);
}

/// Whether torch calls go to a mode now.
pub fn has_mode<'py>(recorder: &mut Recorder<'py>) -> Outcome<'py, bool> {
    if with_stack(|stack| stack.modes.is_empty()) {
        return Ok(false);
    }
    guard_state(recorder)?;
    Ok(!prelude::get(recorder.py, "are_handlers_disabled").call0()?.is_truthy()?)
}

/// Whether a mode is active that may treat any call specially. A default device touches only the
/// functions that make tensors from nothing.
pub fn has_general_mode<'py>(recorder: &mut Recorder<'py>) -> Outcome<'py, bool> {
    let is_device = |mode: &Obj<'py>| {
        mode.get_type()
            .fully_qualified_name()
            .is_ok_and(|it| it == "torch.utils._device.DeviceContext")
    };
    Ok(has_mode(recorder)? && !shielded_modes(recorder.py)?.as_slice().iter().all(is_device))
}

/// Records one of the native functions that use the stack of modes, or say what is disabled.
pub fn call<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let py = recorder.py;
    guard_state(recorder)?;
    let found = match (chars(&callee.getattr("__name__")?), &arguments.positional[..]) {
        ("_push_on_torch_function_stack", [mode]) if !mode.is_none() => {
            with_stack(|stack| stack.modes.push(mode.clone().unbind()));
            Some(py.None())
        }
        ("_pop_torch_function_stack", []) => with_stack(|stack| stack.modes.pop()),
        ("_get_function_stack_at", [position]) => {
            recorder.specialise(position)?;
            let position = position.extract::<usize>().ok();
            with_stack(|stack| Some(stack.modes.get(position?)?.clone_ref(py)))
        }
        ("_len_torch_function_stack", []) => {
            Some(int(py, with_stack(|stack| stack.modes.len()) as i64).unbind())
        }
        ("_is_torch_function_mode_enabled", []) => Some(boolean(py, has_mode(recorder)?).unbind()),
        ("_is_torch_function_enabled" | "_is_torch_function_all_disabled", []) => {
            Some(callee.call0()?.unbind())
        }
        _ => None,
    };
    found.map(|it| it.into_bound(py)).ok_or_else(|| recorder.opaque_call(callee))
}

/// Whether this is a wrapper subclass whose own `__torch_function__` is interpreted. The handlers
/// of PyTorch's classes, and of subclasses that wrap nothing, would only lead to a graph break.
pub fn is_interpreted(object: &Obj<'_>) -> bool {
    TensorRef::of(object).is_some()
        && TensorRef::plain(object).is_none()
        && is_interpreted_class(&object.get_type())
}

fn is_interpreted_class(class: &Obj<'_>) -> bool {
    let is_foreign = || Ok(!super::is_torch(chars(&class.getattr("__module__")?)));
    class.hasattr("__tensor_flatten__").unwrap_or(false)
        && private::has_own_handler(class).unwrap_or(false)
        && PyResult::unwrap_or(is_foreign(), false)
}

/// Whether a call with these arguments goes to a handler that is interpreted.
pub fn has_handler<'py>(
    recorder: &mut Recorder<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, bool> {
    if has_mode(recorder)? {
        return Ok(true);
    }
    let is_wrapped = |value: &Obj<'py>| {
        TensorRef::plain(value).is_none() && parts(value).iter().any(is_interpreted)
    };
    if !arguments.values().any(is_wrapped) {
        return Ok(false);
    }
    guard_state(recorder)?;
    Ok(prelude::get(recorder.py, "are_subclasses_enabled").call0()?.is_truthy()?)
}

/// If a native call would go to a handler, gives the prelude's call that does the same.
pub fn redirect<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Option<(Obj<'py>, Arguments<'py>)>> {
    let py = recorder.py;
    if !has_handler(recorder, arguments)? {
        return Ok(super::jagged::redirect(recorder, callee, arguments));
    }
    // PyTorch looks into sequences for handlers, and parses the arguments before it calls one.
    arguments.values().for_each(|value| recorder.open(value));
    let call = arguments.clone().after(callee.clone()).pass_to(&prelude::get(py, "intercepted"))?;
    let [function, types, rest @ ..] = items(&call) else { return Ok(None) };
    let is_python = function.is_instance_of::<PyFunction>();
    let function = if is_python { recorder.adopt_if_unknown(function) } else { function.clone() };
    // The keywords are copied, since the handler may change them.
    let copied = |part: &Obj<'py>| match part.cast::<PyDict>() {
        Ok(keywords) => keywords.copy().map(Bound::into_any),
        Err(_) => Ok(part.clone()),
    };
    let mut call = Arguments::of(&[&function, types]);
    call.positional.extend(rest.iter().map(copied).collect::<PyResult<Vec<_>>>()?);
    Ok(Some((prelude::get(py, "through_handlers"), call)))
}

/// Reads the sizes, dtype or the like of an interpreted subclass, once its handler has been passed.
pub fn metadata<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let read = prelude::get(recorder.py, "without_handlers");
    let call = arguments.clone().after(callee.clone());
    if recorder.is_outside(&arguments.positional[0]) {
        return recorder.read_call(&read, &call);
    }
    match recorder.is_tracked(&arguments.positional[0])
        && recorder.specialise_for(arguments.values().skip(1), Use::Text)?
    {
        true => Ok(call.pass_to(&read)?),
        false => Err(recorder.opaque_call(callee)),
    }
}

/// Records `_make_wrapper_subclass`, which makes an instance with no elements of its own.
pub fn make_wrapper<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    if !arguments.positional.first().is_some_and(is_interpreted_class)
        || !recorder.specialise_for(arguments.values(), Use::Text)?
    {
        return Err(recorder.opaque_call(callee));
    }
    Ok(recorder.hold(callee, arguments.clone())?)
}
