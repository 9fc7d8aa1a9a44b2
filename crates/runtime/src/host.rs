//! What a Program needs from the library whose tensors it works on.

use firesteel_ir::machine::Threads;
use firesteel_ir::schedule::Buffer;
use firesteel_ir::{Arg, DType, Size, TensorMeta};
use smallvec::SmallVec;

use crate::Halt;

pub trait Host {
    /// Owns memory, which is freed when the last tensor on it is dropped.
    type Tensor;
    type Error;

    fn threads(&self) -> &dyn Threads;

    /// Runs several kernels and routines in a row. A host whose threads are slow to start a job can
    /// keep them together for all of these. `steps` calls nothing of the host and drops no tensor, so
    /// no user's code runs meanwhile: PyTorch's operators may hang or go wrong in a parallel region.
    fn run_together<R>(&self, steps: impl FnOnce(&dyn Threads) -> R) -> R {
        steps(self.threads())
    }

    /// The address of the first element.
    fn data(&self, tensor: &Self::Tensor) -> *mut u8;

    /// Memory that may outlive the run.
    fn allocate(&self, buffer: Buffer, layout: &Layout) -> Result<Self::Tensor, Self::Error>;

    /// Memory for one run's intermediates, aligned to a cache line.
    fn arena(&self, bytes: usize) -> Result<Self::Tensor, Self::Error>;

    /// Runs operator `index` of [`crate::Program::foreign_operators`]. Gives fresh tensors in
    /// exactly these layouts.
    fn call(
        &self,
        index: usize,
        args: &[Arg<Operand<'_, Self::Tensor>>],
        symbols: &[i64],
        results: &[Option<Layout>],
    ) -> Result<Vec<Option<Self::Tensor>>, Self::Error>;

    /// Waits until a collective has filled this tensor.
    fn wait(&self, _tensor: &Self::Tensor) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Only a Program for a GPU calls this.
    fn launch(&self, _launch: &Launch<'_, Self::Tensor>) -> Result<(), Halt<Self::Error>> {
        unreachable!("this host has no GPU")
    }
}

/// One launch of a GPU kernel.
pub struct Launch<'a, T> {
    /// The position in the compiler's `GpuRequirements::kernels`.
    pub index: usize,
    pub programs: i64,
    pub arrays: &'a [*mut u8],
    /// The tensor that each of `arrays` points into.
    pub owners: &'a [Option<&'a T>],
    pub sizes: &'a [i64],
    pub symbols: &'a [i64],
}

/// A [`TensorMeta`] with its symbols filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub dtype: DType,
    pub sizes: SmallVec<[i64; 5]>,
    pub strides: SmallVec<[i64; 5]>,
}

impl Layout {
    pub fn of(meta: &TensorMeta, symbols: &[i64]) -> Self {
        let eval = |sizes: &[Size]| sizes.iter().map(|size| size.eval(symbols)).collect();
        Layout { dtype: meta.dtype, sizes: eval(&meta.sizes), strides: eval(&meta.strides) }
    }

    pub fn bytes(&self) -> usize {
        (span(&self.sizes, &self.strides) as usize).saturating_mul(self.dtype.bytes())
    }
}

/// The number of elements from a tensor's first to its last, gaps included.
pub fn span(sizes: &[i64], strides: &[i64]) -> i64 {
    if sizes.iter().any(|size| *size <= 0) {
        return 0;
    }
    sizes
        .iter()
        .zip(strides)
        .fold(1, |span, (size, stride)| span.saturating_add((size - 1).saturating_mul(*stride)))
}

/// A tensor argument of a foreign operator.
pub struct Operand<'a, T> {
    /// The tensor or arena that owns the memory. `None` only if the operand is empty.
    pub owner: Option<&'a T>,
    pub data: *mut u8,
    pub layout: Layout,
}
