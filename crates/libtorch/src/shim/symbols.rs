//! Finds the functions that PyTorch's libraries export, and notes what had to be done without.
//!
//! A C++ function is private, so each has a slower stand-in, mostly a function of `torch._C`.

use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::Library;
use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;

/// The mangled names of a C++ function.
#[derive(Clone, Copy)]
pub(super) struct Mangled<'a> {
    /// On Linux and macOS.
    pub itanium: &'a str,
    /// On Windows.
    pub msvc: &'a str,
}

#[derive(Default)]
pub(super) struct Libraries(Vec<Library>);

impl Libraries {
    /// A lookup in the extension module also searches all that it depends on.
    #[cfg(unix)]
    pub fn open(core: &Bound<'_, PyAny>) -> PyResult<Self> {
        let path: std::path::PathBuf = core.getattr("__file__")?.extract()?;
        // SAFETY: the library is loaded already, so no initialiser runs.
        let library = unsafe { Library::new(path) };
        Ok(Self(vec![library.map_err(|error| PyImportError::new_err(error.to_string()))?]))
    }

    /// Windows searches one library at a time. The last is the C++ library, for its mutexes.
    #[cfg(windows)]
    pub fn open(_core: &Bound<'_, PyAny>) -> PyResult<Self> {
        let names = ["torch_cpu.dll", "c10.dll", "torch_python.dll", "msvcp140.dll"];
        let loaded = names.map(libloading::os::windows::Library::open_already_loaded);
        Ok(Self(loaded.into_iter().flatten().map(Library::from).collect()))
    }

    /// # Safety
    /// `F` is the type of a pointer to the function.
    pub unsafe fn c_function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise. The libraries stay loaded.
        self.0.iter().find_map(|it| unsafe { it.get::<F>(name.as_bytes()) }.ok().map(|it| *it))
    }

    /// # Safety
    /// As for [`Self::c_function`].
    pub unsafe fn required<F: Copy>(&self, name: &str) -> PyResult<F> {
        // SAFETY: the caller's promise.
        unsafe { self.c_function(name) }
            .ok_or_else(|| PyImportError::new_err(format!("it lacks {name}")))
    }

    /// # Safety
    /// As for [`Self::c_function`].
    pub unsafe fn cpp_function<F: Copy>(&self, names: Mangled<'_>) -> Option<F> {
        let name = if cfg!(windows) { names.msvc } else { names.itanium };
        // SAFETY: the caller's promise.
        allows_direct_access().then(|| unsafe { self.c_function(name) })?
    }
}

/// Reads one fact of PyTorch's.
pub(super) enum Getter<F> {
    Native(F),
    /// A built-in function. It runs no bytecode, so no signal handler or tracer runs within it.
    Python(Py<PyAny>),
}

impl<F: Copy> Getter<F> {
    /// Prefers the C++ function to the attribute of `core`, which is `torch._C`.
    ///
    /// # Safety
    /// As for [`Libraries::c_function`].
    pub unsafe fn find(
        libraries: &Libraries,
        names: Mangled<'_>,
        core: &Bound<'_, PyAny>,
        attribute: &str,
    ) -> PyResult<Self> {
        // SAFETY: the caller's promise.
        if let Some(function) = unsafe { libraries.cpp_function(names) } {
            return Ok(Self::Native(function));
        }
        let function = attribute.split('.').try_fold(core.clone(), |it, name| it.getattr(name))?;
        note_slower_way(attribute.rsplit('.').next().unwrap_or(attribute));
        Ok(Self::Python(function.unbind()))
    }
}

impl<R: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>> Getter<extern "C" fn() -> R> {
    #[inline]
    pub fn get(&self) -> R {
        match self {
            Self::Native(function) => function(),
            Self::Python(function) => ask_python(|py| function.bind(py).call0()?.extract()),
        }
    }
}

/// Asks a question to which Python always has an answer, short of memory.
#[cold]
pub(super) fn ask_python<R>(question: impl FnOnce(Python<'_>) -> PyResult<R>) -> R {
    /// Calls that a question may nest. Python 3.11 counts built-in ones towards its recursion limit.
    const HEADROOM: usize = 8;
    let answer = Python::attach(|py| {
        // SAFETY: the thread is attached, and the depth is put back below.
        (0..HEADROOM).for_each(|_| unsafe { ffi::Py_LeaveRecursiveCall() });
        let answer = question(py);
        for _ in 0..HEADROOM {
            // SAFETY: the thread is attached.
            if unsafe { ffi::Py_EnterRecursiveCall(c"".as_ptr()) } != 0 {
                drop(PyErr::take(py));
            }
        }
        answer
    });
    answer.expect("PyTorch's state could not be read")
}

/// False under `FIRESTEEL_DIRECT_ACCESS=0`, when no C++ function or offset counts as found.
pub(super) fn allows_direct_access() -> bool {
    static ALLOWS: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("FIRESTEEL_DIRECT_ACCESS").is_none_or(|it| it != "0"));
    *ALLOWS
}

static SLOWER_WAYS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(super) fn note_slower_way(fact: &str) {
    SLOWER_WAYS.lock().unwrap_or_else(PoisonError::into_inner).push(fact.into());
}

/// Passes on what a search has `found`, and notes a failure.
pub(super) fn or_slower_way<T>(fact: &str, found: Option<T>) -> Option<T> {
    let found = found.filter(|_| allows_direct_access());
    if found.is_none() {
        note_slower_way(fact);
    }
    found
}

pub(super) fn slower_ways() -> Vec<String> {
    SLOWER_WAYS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}
