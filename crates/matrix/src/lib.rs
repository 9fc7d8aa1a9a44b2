//! Matrix products, convolution and attention on the CPU.

use firesteel_ir::machine::Threads;
use firesteel_ir::{Arg, Shapes, TensorMeta};

/// Our own code for one call of an ATen operator.
pub trait Routine: Send + Sync {
    /// # Safety
    /// `tensors` points at the first element of each tensor argument in order, then of each result that is `Some`.
    /// They have the layouts that [`find`] was given, at these values of the symbols, and no result overlaps another
    /// tensor.
    unsafe fn run(&self, tensors: &[*mut u8], symbols: &[i64], threads: &dyn Threads);
}

/// The routine for a call, or `None` where ATen should run it.
pub fn find(
    _name: &str,
    _args: &[Arg<TensorMeta>],
    _results: &[Option<TensorMeta>],
    _shapes: &Shapes,
) -> Option<Box<dyn Routine>> {
    None
}
