//! The process-wide cache through which equal kernels share their code.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use firesteel_cpu::{Code, Target};
use firesteel_ir::Fault;
use firesteel_ir::kernel::Kernel;
use rustc_hash::FxHashMap;

use crate::describe::kernel_name;

type Named = (Arc<Code>, Arc<str>);
type Cache = FxHashMap<Kernel, Named>;

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The kernel's code and name, and whether the code had to be generated.
pub fn code_for(kernel: &Kernel, hints: &[i64]) -> Result<(Named, bool), Fault> {
    if let Some(code) = cache().get(kernel) {
        return Ok((code.clone(), false));
    }
    let name = kernel_name(kernel);
    log::debug!(target: "kernel_code", "firesteel::{name}");
    let code: Named = (Arc::new(firesteel_cpu::compile(kernel, hints, Target::detect())?), name.into());
    cache().insert(kernel.clone(), code.clone());
    Ok((code, true))
}

pub fn forget_kernels() {
    cache().clear();
}
