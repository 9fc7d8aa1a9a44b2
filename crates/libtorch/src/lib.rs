//! All the PyTorch internals that Firesteel relies on: private Python names, C++ symbols, and field
//! offsets in C++ objects.
//!
//! [`load`] finds and tests them. A C++ symbol or offset that is missing, as it may be in a new
//! release, is replaced by a slower way to the same fact. If there is no such way, [`obstacle`]
//! names it, nothing else in this crate may be called, and compiled functions run eagerly.
//! `CONTRIBUTING.md` says how to support a new release.

pub mod device;
pub mod engine;
pub mod helpers;
pub mod names;
pub mod op_info;
pub mod private;
pub mod shim;

use std::sync::OnceLock;

use pyo3::exceptions::{PyException, PyImportError};
use pyo3::prelude::*;

const OLDEST: [u32; 2] = [2, 11];
/// The last release that the tests have been run on.
const NEWEST: [u32; 2] = [2, 16];

static RELEASE: OnceLock<(Vec<u32>, String)> = OnceLock::new();
static OBSTACLE: OnceLock<String> = OnceLock::new();

/// Checks the installed PyTorch, and must run before anything else in this crate. A release that is
/// too old is an error. A missing internal only sets [`obstacle`].
pub fn load(py: Python<'_>) -> PyResult<()> {
    let torch = py.import("torch")?;
    let version = torch.getattr("__version__")?.to_string();
    let numbers = version.split('.').take(2).map_while(|part| part.parse().ok()).collect();
    RELEASE.get_or_init(|| (numbers, version.clone()));
    if is_older_than(OLDEST) {
        return Err(PyImportError::new_err(format!(
            "Firesteel needs torch 2.11 or later, and this is {version}"
        )));
    }
    // Older releases lack a few names, and the code that uses those allows for it.
    if !is_older_than(NEWEST) && !require(&names::missing(&torch)) {
        return Ok(());
    }
    match shim::load(&torch) {
        Err(error) if error.is_instance_of::<PyException>(py) => {
            give_up(&error.value(py).to_string())
        }
        Ok(()) if !is_older_than(NEWEST) => _ = require(&shim::flags::missing()),
        outcome => outcome?,
    }
    Ok(())
}

pub fn is_older_than(release: [u32; 2]) -> bool {
    RELEASE.get().is_some_and(|(numbers, _)| numbers[..] < release[..])
}

pub fn is_untested() -> bool {
    RELEASE.get().is_some_and(|(numbers, _)| numbers[..] > NEWEST[..])
}

/// Returns whether `missing` is empty. If it is not, sets [`obstacle`], which turns compilation
/// off.
pub fn require(missing: &[String]) -> bool {
    if !missing.is_empty() {
        give_up(&format!("it lacks {}", missing.join(", ")));
    }
    missing.is_empty()
}

fn give_up(cause: &str) {
    let version = RELEASE.get().map_or("", |(_, version)| version);
    OBSTACLE.get_or_init(|| {
        format!("this release of Firesteel does not support torch {version}: {cause}")
    });
}

/// Why nothing can be compiled with this PyTorch, if so.
pub fn obstacle() -> Option<&'static str> {
    OBSTACLE.get().map(String::as_str)
}
