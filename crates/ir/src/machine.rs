//! What CPU kernels and matrix routines need of the machine: a thread pool, and prefetches.

pub const CACHE_LINE: usize = 64;

/// Starts to load a cache line, so that several misses overlap. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address,
            options(readonly, nostack, preserves_flags),
        );
    }
    let _ = address;
}

/// Prefetches each line of the `bytes` from `first` on.
#[inline(always)]
pub fn prefetch_bytes(first: *const u8, bytes: usize) {
    let skew = first as usize % CACHE_LINE;
    (0..skew + bytes).step_by(CACHE_LINE).for_each(|at| prefetch(first.wrapping_add(at)));
}

/// Prefetches a value's own bytes, and nothing that it points to.
#[inline(always)]
pub fn prefetch_value<T: ?Sized>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast(), size_of_val(value));
}

/// A pool of threads. PyTorch's is used where there is one, because two pools would spin against
/// each other.
pub trait Threads: Sync {
    fn count(&self) -> usize;

    /// Calls `task` once for each of `0..tasks`, where `tasks <= count()`, and returns when all are
    /// done. The tasks may run one after another, so none may wait for another.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));
}

/// Starts its threads anew for each job, which suits tests and programs with no pool of their own.
pub struct ScopedThreads(pub usize);

impl Threads for ScopedThreads {
    fn count(&self) -> usize {
        self.0
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        std::thread::scope(|scope| {
            for index in 1..tasks {
                scope.spawn(move || task(index));
            }
            (0..tasks.min(1)).for_each(task);
        });
    }
}
