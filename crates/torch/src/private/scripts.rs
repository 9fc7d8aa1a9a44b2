//! The Python files of this folder that are modules of their own. Each is loaded when it is first needed.

use pyo3::ffi::c_str;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

macro_rules! scripts {
    ($($name:ident)*) => {$(
        pub fn $name(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
            static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
            let source = c_str!(include_str!(concat!(stringify!($name), ".py")));
            let file = c_str!(concat!("<firesteel ", stringify!($name), ">"));
            let name = c_str!(concat!("firesteel._private_", stringify!($name)));
            let load = || PyModule::from_code(py, source, file, name).map(Bound::unbind);
            Ok(MODULE.get_or_try_init(py, load)?.bind(py))
        }
    )*};
}

scripts!(custom journal tape);
