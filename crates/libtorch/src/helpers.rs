//! Accessors for the Python package's helper modules. Each module is imported on first use.

use firesteel_capture::package;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

macro_rules! helpers {
    ($($name:ident)*) => {$(
        pub fn $name(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
            static MODULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let load = || package::helper(py, stringify!($name)).map(Bound::unbind);
            Ok(MODULE.get_or_try_init(py, load)?.bind(py))
        }
    )*};
}

helpers!(accelerator_generators checkpoint_errors custom eager_checkpoint expansions fx_graphs gpu journal op_info probes recurrence repairs second_order tape undo user_code);
