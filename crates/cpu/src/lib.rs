//! The CPU backend. It runs [`Kernel`]s as directly emitted machine code, or with an interpreter.
//!
//! `plan` chooses the axes to vectorise and the long loops for `nest` to split. `lower` then builds
//! the `vector` IR, using `math` for elementary functions. `x86` or `arm` encodes that IR, and
//! `launch` runs the code on threads. `evaluate`, the portable interpreter, defines the results
//! that the machine code must give.

/// Declares a function, or the type of one, in the calling convention of generated code. On x86-64
/// that is System V's even on Windows, where the Rust compiler converts to and from it.
#[cfg(target_arch = "x86_64")]
macro_rules! kernel_abi {
    (type $($signature:tt)*) => { extern "sysv64" fn $($signature)* };
    (fn $($definition:tt)*) => { extern "sysv64" fn $($definition)* };
}
#[cfg(not(target_arch = "x86_64"))]
macro_rules! kernel_abi {
    (type $($signature:tt)*) => { extern "C" fn $($signature)* };
    (fn $($definition:tt)*) => { extern "C" fn $($definition)* };
}

mod arm;
mod element;
mod evaluate;
mod executable;
mod launch;
mod lower;
mod math;
mod plan;
mod target;
mod vector;
mod x86;

use std::sync::OnceLock;

use firesteel_ir::kernel::Kernel;
use firesteel_ir::machine::Threads;
use firesteel_ir::{Fault, nest, walk};
pub use launch::BlockCode;
use launch::Pipeline;
use nest::Stages;
use plan::{guess::guess, splits};
pub use target::Target;

/// A compiled kernel.
pub struct Code {
    general: Version,
    /// A faster version, specialised to the listed (symbol position, value) pairs. It runs only
    /// when all of those symbols have those values.
    guessed: Option<(Vec<(usize, i64)>, Version)>,
}

/// The code for one form of a kernel, either general or specialised.
struct Version {
    pipeline: Pipeline,
    for_threads: Option<Box<SplitVersion>>,
}

/// A form of the kernel whose loops are split, so that threads can share them as well as the grid.
/// Few launches need it, so it is compiled lazily by the first one that does.
struct SplitVersion {
    kernel: Kernel,
    target: Target,
    pipeline: OnceLock<Option<Pipeline>>,
}

/// Compiles `kernel` for `target`. `hints` are typical values of the size symbols. They affect only
/// speed: the code is correct for all values.
pub fn compile(kernel: &Kernel, hints: &[i64], target: Target) -> Result<Code, Fault> {
    let guessed =
        guess(kernel, hints).filter(|_| target != Target::Portable).map(|(symbols, kernel)| {
            let values = symbols.into_iter().map(|position| (position, hints[position])).collect();
            Ok((values, Version::new(&kernel, hints, target)?))
        });
    Ok(Code { general: Version::new(kernel, hints, target)?, guessed: guessed.transpose()? })
}

impl Code {
    /// Runs the kernel. Returns false if a `Check` statement failed.
    ///
    /// # Safety
    /// `arguments` point to the kernel's argument arrays, in order, and every address that the
    /// kernel uses is in range.
    pub unsafe fn run(
        &self,
        arguments: &[*mut u8],
        symbols: &[i64],
        threads: &dyn Threads,
    ) -> bool {
        let version = match &self.guessed {
            Some((values, version))
                if values.iter().all(|&(position, value)| symbols[position] == value) =>
            {
                version
            }
            _ => &self.general,
        };
        // SAFETY: the caller upholds this function's contract.
        unsafe { version.pipeline(symbols, threads).run(arguments, symbols, threads) }
    }
}

impl Version {
    fn new(kernel: &Kernel, hints: &[i64], target: Target) -> Result<Self, Fault> {
        let whole = Stages::whole(kernel);
        let can_split = target != Target::Portable && walk::loops(&kernel.body).next().is_some();
        let in_bands =
            if can_split { splits::into_bands(&whole.nests[0], hints, target) } else { None };
        let for_threads = (can_split && in_bands.is_none()).then(|| {
            Box::new(SplitVersion { kernel: kernel.clone(), target, pipeline: OnceLock::new() })
        });
        Ok(Self { pipeline: Pipeline::new(in_bands.unwrap_or(whole), hints, target)?, for_threads })
    }

    /// Picks the form with split loops if the grid alone would leave threads idle.
    fn pipeline(&self, symbols: &[i64], threads: &dyn Threads) -> &Pipeline {
        let for_threads =
            self.for_threads.as_ref().filter(|_| self.pipeline.wastes_threads(symbols, threads));
        let pipeline = for_threads.and_then(|form| {
            let compile = || {
                Pipeline::new(splits::for_threads(&form.kernel, symbols)?, symbols, form.target)
                    .ok()
            };
            form.pipeline.get_or_init(compile).as_ref()
        });
        pipeline.unwrap_or(&self.pipeline)
    }
}
