//! Runs a schedule of kernels and foreign calls.
//!
//! A [`Program`] is a Schedule with its kernels compiled. Bound to symbol values, it gains a memory plan, and then runs
//! on any [`Host`].

mod describe;
mod epilogue;
mod execute;
mod gpu;
mod host;
mod kernels;
mod memory;
mod program;

pub use describe::Watcher;
pub use execute::{Halt, Source};
pub use gpu::Needs;
pub use host::{Host, Layout, Operand, span};
pub use kernels::forget_kernels;
pub use memory::Binding;
pub use program::{FindRoutine, Program};
