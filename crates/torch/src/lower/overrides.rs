//! Tracks the built-in operators whose kernels have been replaced, from Python or from C++. Calls
//! of those operators stay eager.
//!
//! PyTorch lists the Python kernels. For C++ it can only be asked operator by operator, so that is
//! done for the operators that a region uses, and again once another library has been loaded.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use firesteel_capture::lock;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use firesteel_libtorch::private;

/// The kernels that were replaced when a variant was lowered.
pub struct Overrides {
    names: Arc<[String]>,
    /// The number of Python kernels when `names` was last confirmed. Counting the kernels is much
    /// faster than listing them.
    registrations: AtomicUsize,
    /// The operators that have been found to have PyTorch's own C++ kernels.
    stock: Mutex<FxHashSet<Arc<str>>>,
    /// The number of loaded libraries when `stock` was last confirmed.
    libraries: AtomicUsize,
}

impl Overrides {
    pub fn now(py: Python<'_>) -> PyResult<Self> {
        static LATEST: Mutex<Option<(usize, Arc<[String]>)>> = Mutex::new(None);
        let latest = || LATEST.lock().unwrap_or_else(PoisonError::into_inner);
        let registrations = private::count_python_kernels(py)?;
        // Trust an equal count only if nothing was replaced. Otherwise one replacement may have
        // been swapped for another.
        let known =
            latest().clone().filter(|(count, names)| *count == registrations && names.is_empty());
        let names = known.map_or_else(
            || private::overridden_operators(py).map(Arc::from),
            |known| Ok(known.1),
        )?;
        *latest() = Some((registrations, names.clone()));
        Ok(Overrides {
            names,
            registrations: registrations.into(),
            stock: Mutex::default(),
            libraries: private::count_libraries(py)?.into(),
        })
    }

    /// Whether C++ code has replaced a kernel of an overload such as `aten::add.Tensor`.
    pub fn is_native(&self, py: Python<'_>, name: &Arc<str>) -> PyResult<bool> {
        if lock(&self.stock).contains(name) || !name.starts_with("aten::") {
            return Ok(false);
        }
        let is_replaced = private::has_foreign_kernel(py, name)?;
        if !is_replaced {
            lock(&self.stock).insert(name.clone());
        }
        Ok(is_replaced)
    }

    fn is_stock_current(&self, py: Python<'_>) -> PyResult<bool> {
        let libraries = private::count_libraries(py)?;
        if libraries != self.libraries.load(Relaxed) {
            let stock = lock(&self.stock).clone();
            for name in &stock {
                if private::has_foreign_kernel(py, name)? {
                    return Ok(false);
                }
            }
            self.libraries.store(libraries, Relaxed);
        }
        Ok(true)
    }

    fn overloads(&self) -> impl Iterator<Item = &str> {
        self.names.iter().filter_map(|kernel| kernel.split('/').nth(1))
    }

    /// Whether an overload such as `aten::add.Tensor` has a replaced kernel.
    pub fn has_overload(&self, name: &str) -> bool {
        self.overloads().any(|other| name.strip_prefix("aten::") == Some(other))
    }

    /// Whether any overload of a function such as `add` has a replaced kernel.
    pub fn has_function(&self, name: &str) -> bool {
        self.overloads().any(|other| other.split('.').next() == Some(name))
    }

    /// The replaced kernels of a function such as `add` and of its in-place form `add_`, named as
    /// `aten/add.Tensor/CPU`.
    pub fn kernels_of(&self, name: &str) -> Vec<String> {
        let is_its = |kernel: &&String| {
            kernel.split(['/', '.']).nth(1).map(|it| it.trim_end_matches('_')) == Some(name)
        };
        self.names.iter().filter(is_its).cloned().collect()
    }

    pub fn are_current(&self, py: Python<'_>) -> bool {
        if !self.is_stock_current(py).unwrap_or(false) {
            return false;
        }
        if private::count_python_kernels(py)
            .is_ok_and(|count| count == self.registrations.load(Relaxed))
            && self
                .names
                .iter()
                .all(|kernel| private::has_python_kernel(py, kernel).unwrap_or(false))
        {
            return true;
        }
        let now = Overrides::now(py).ok().filter(|now| now.names == self.names);
        now.inspect(|now| self.registrations.store(now.registrations.load(Relaxed), Relaxed))
            .is_some()
    }
}
