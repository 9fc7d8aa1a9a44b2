//! Loads `tape.py`, which keeps the memory of a recording call low under the stance `aot_eager_then_compile`.

use firesteel_capture::object::{Arguments, Obj};
use pyo3::ffi::c_str;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// Makes a torch call whose saved tensors the backward will compute again.
pub fn call<'py>(callee: &Obj<'py>, arguments: &Arguments<'py>) -> PyResult<Obj<'py>> {
    static CALL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = callee.py();
    let load = || PyModule::from_code(py, c_str!(include_str!("tape.py")), c"<firesteel tape>", c"firesteel._tape");
    let call = CALL.get_or_try_init(py, || load()?.getattr("call").map(Bound::unbind))?;
    let mut arguments = arguments.clone();
    arguments.positional.insert(0, callee.clone());
    arguments.pass_to(call.bind(py))
}
