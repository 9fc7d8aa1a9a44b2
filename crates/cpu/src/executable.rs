//! Memory that holds machine code. No thread can both write and execute it at one time.

use std::io::Result;

#[cfg(all(target_arch = "aarch64", target_os = "macos"))]
pub use apple::Pages;
#[cfg(not(all(target_arch = "aarch64", target_os = "macos")))]
pub use protected::Pages;

/// Pages that are written, and then made executable for good.
mod protected {
    use memmap2::{Mmap, MmapMut};

    pub struct Pages(Mmap);

    impl Pages {
        pub fn new(code: &[u8]) -> super::Result<Self> {
            let mut pages = MmapMut::map_anon(code.len())?;
            pages.copy_from_slice(code);
            super::flush_instruction_cache(&pages);
            pages.make_exec().map(Self)
        }

        #[inline]
        pub fn start(&self) -> *const u8 {
            self.0.as_ptr()
        }
    }
}

/// Under Apple's hardened runtime, a process may run its own code only from `MAP_JIT` pages. Each
/// thread switches all of those between writable and executable, for itself alone.
#[cfg(all(target_arch = "aarch64", target_os = "macos"))]
mod apple {
    use libc::{MAP_ANON, MAP_FAILED, MAP_JIT, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

    pub enum Pages {
        Jit {
            address: usize,
            length: usize,
        },
        /// For a process whose entitlements allow unsigned code, but not `MAP_JIT`.
        Protected(super::protected::Pages),
    }

    impl Pages {
        pub fn new(code: &[u8]) -> super::Result<Self> {
            let length = code.len();
            let access = PROT_READ | PROT_WRITE | PROT_EXEC;
            let kind = MAP_PRIVATE | MAP_ANON | MAP_JIT;
            // SAFETY: the mapping is new, and this thread runs no generated code while it may write.
            unsafe {
                let start = libc::mmap(std::ptr::null_mut(), length, access, kind, -1, 0);
                if start == MAP_FAILED {
                    return super::protected::Pages::new(code).map(Self::Protected);
                }
                libc::pthread_jit_write_protect_np(0);
                start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), length);
                libc::pthread_jit_write_protect_np(1);
                super::flush_instruction_cache(std::slice::from_raw_parts(start.cast(), length));
                Ok(Self::Jit { address: start as usize, length })
            }
        }

        #[inline]
        pub fn start(&self) -> *const u8 {
            match self {
                Self::Jit { address, .. } => *address as *const u8,
                Self::Protected(pages) => pages.start(),
            }
        }
    }

    impl Drop for Pages {
        fn drop(&mut self) {
            if let Self::Jit { address, length } = *self {
                // SAFETY: the mapping is ours, and its code is not run again.
                unsafe { libc::munmap(address as *mut _, length) };
            }
        }
    }
}

/// On Arm, instruction fetches do not see newly stored code until the caches are flushed for it.
fn flush_instruction_cache(code: &[u8]) {
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    {
        unsafe extern "C" {
            fn __clear_cache(start: *const u8, end: *const u8);
        }
        let range = code.as_ptr_range();
        // SAFETY: the range is mapped.
        unsafe { __clear_cache(range.start, range.end) };
    }
    #[cfg(all(target_arch = "aarch64", target_os = "macos"))]
    {
        unsafe extern "C" {
            fn sys_icache_invalidate(start: *const u8, length: usize);
        }
        // SAFETY: the range is mapped.
        unsafe { sys_icache_invalidate(code.as_ptr(), code.len()) };
    }
    let _ = code;
}
