//! The process-wide caches through which equal kernels share their code.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use firesteel_cpu::{BlockCode, Code};
use firesteel_ir::Fault;
use firesteel_ir::kernel::Kernel;
use rustc_hash::FxHashMap;

use crate::describe::kernel_name;

pub static KERNELS: Cache<Code> = Cache(LazyLock::new(Mutex::default));
pub static EPILOGUES: Cache<BlockCode> = Cache(LazyLock::new(Mutex::default));

type Named<C> = (Arc<C>, Arc<str>);

pub struct Cache<C>(LazyLock<Mutex<FxHashMap<Kernel, Named<C>>>>);

impl<C> Cache<C> {
    fn lock(&self) -> MutexGuard<'_, FxHashMap<Kernel, Named<C>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The kernel's code and name.
    pub fn get(&self, kernel: &Kernel, compile: impl FnOnce() -> Result<C, Fault>) -> Result<Named<C>, Fault> {
        if let Some(code) = self.lock().get(kernel) {
            return Ok(code.clone());
        }
        let name = kernel_name(kernel);
        log::debug!(target: "kernel_code", "firesteel::{name}");
        let code: Named<C> = (Arc::new(compile()?), name.into());
        self.lock().insert(kernel.clone(), code.clone());
        Ok(code)
    }
}

pub fn forget_kernels() {
    KERNELS.lock().clear();
    EPILOGUES.lock().clear();
}
