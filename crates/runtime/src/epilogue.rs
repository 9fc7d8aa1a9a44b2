//! Runs a matrix routine together with the elementwise kernel that has been fused into it.

use std::ops::Range;
use std::sync::Arc;

use firesteel_cpu::BlockCode;
use firesteel_ir::Size;
use firesteel_ir::machine::Threads;
use firesteel_ir::schedule::Buffer;
use firesteel_matrix::Routine;

/// An instruction of a kernel takes about as long as this many multiply-adds of a product.
const INSTRUCTION_WORK: usize = 2;

pub struct Epilogue {
    pub code: Arc<BlockCode>,
    /// Each array's buffer, and its offset into that buffer in bytes.
    pub arguments: Vec<(Buffer, Size)>,
    pub row_length: Size,
    /// The positions of the arguments that are laid out like the routine's result.
    pub companions: Vec<usize>,
}

impl Epilogue {
    /// # Safety
    /// `tensors` must meet the requirements of [`Routine::run`], and `arrays` those of running the
    /// epilogue's kernel.
    pub unsafe fn run_with(
        &self,
        routine: &dyn Routine,
        [tensors, arrays]: [&[*mut u8]; 2],
        symbols: &[i64],
        threads: &dyn Threads,
    ) {
        struct Arrays<'a>(&'a [*mut u8]);
        // SAFETY: no point of a grid touches an element that another stores, and each is handed to
        // one thread.
        unsafe impl Sync for Arrays<'_> {}
        let arrays = &Arrays(arrays);
        let run = &move |block: &[Range<i64>; 2]| {
            // SAFETY: the block lies in the result, whose rows and columns are the grid.
            unsafe { self.code.run(arrays.0, symbols, block) };
        };
        let [row_length, instructions] =
            [&self.row_length, &self.code.work].map(|size| size.eval(symbols) as usize);
        let companions = [0, 1].map(|at| self.companions.get(at).map(|&it| arrays.0[it] as usize));
        let work = instructions * INSTRUCTION_WORK;
        let epilogue = firesteel_matrix::Epilogue { run, row_length, work, companions };
        // SAFETY: the caller vouches for the tensors, and fusion has checked that the kernel writes
        // no argument of the routine.
        unsafe { routine.run(tensors, symbols, threads, Some(epilogue)) }
    }
}
