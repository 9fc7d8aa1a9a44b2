//! Runs [`Kernel`]s on the CPU.

mod element;
mod evaluate;
mod walk;

use firesteel_ir::Fault;
use firesteel_ir::kernel::Kernel;
use firesteel_ir::machine::Threads;

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// The evaluator, which runs anywhere.
    Portable,
}

impl Target {
    /// The best that this processor runs.
    pub fn detect() -> Self {
        Self::Portable
    }
}

/// A compiled kernel.
pub struct Code(Kernel);

/// `hints` are typical values of the symbols. They guide choices of speed, and the code is right for all values.
pub fn compile(kernel: &Kernel, _hints: &[i64], _target: Target) -> Result<Code, Fault> {
    Ok(Code(kernel.clone()))
}

impl Code {
    /// False if a `Check` failed.
    ///
    /// # Safety
    /// `arguments` point to the kernel's argument arrays, in order, and every address that the kernel uses is in range.
    pub unsafe fn run(&self, arguments: &[*mut u8], symbols: &[i64], _threads: &dyn Threads) -> bool {
        let ranges: Vec<_> = self.0.grid.iter().map(|&axis| 0..self.0.axes[axis].eval(symbols)).collect();
        // SAFETY: the caller's promise.
        unsafe { evaluate::evaluate(&self.0, arguments, symbols, &ranges) }
    }
}
