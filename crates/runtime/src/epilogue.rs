//! Runs a matrix routine together with the elementwise kernels that have been fused into it.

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

/// Runs a routine with its [`firesteel_matrix::Epilogues`], each of which has its `arrays`.
///
/// # Safety
/// `tensors` must meet the requirements of [`Routine::run`], and `arrays` those of running the
/// epilogues' kernels.
pub unsafe fn run_routine(
    routine: &dyn Routine,
    tensors: &[*mut u8],
    (epilogues, arrays): (&[Option<Epilogue>; 2], [&[*mut u8]; 2]),
    symbols: &[i64],
    threads: &dyn Threads,
) {
    struct Arrays<'a>([&'a [*mut u8]; 2]);
    // SAFETY: no point of a grid touches an element that another stores, and each is handed to one
    // thread.
    unsafe impl Sync for Arrays<'_> {}
    let arrays = &Arrays(arrays);
    let runs = [0, 1].map(|at| {
        let code = &*epilogues[at].as_ref()?.code;
        // SAFETY: the block lies in the result, whose rows and columns are the grid.
        Some(move |block: &[Range<i64>; 2]| _ = unsafe { code.run(arrays.0[at], symbols, block) })
    });
    let bound = [0, 1].map(|at| {
        let Epilogue { code, row_length, companions, .. } = epilogues[at].as_ref()?;
        Some(firesteel_matrix::Epilogue {
            run: runs[at].as_ref()?,
            row_length: row_length.eval(symbols) as usize,
            work: code.work.eval(symbols) as usize * INSTRUCTION_WORK,
            companions: [0, 1].map(|nth| companions.get(nth).map(|&it| arrays.0[at][it] as usize)),
        })
    });
    // SAFETY: the caller vouches for the tensors, and fusion has checked that the kernels write no
    // argument of the routine.
    unsafe { routine.run(tensors, symbols, threads, bound) }
}
