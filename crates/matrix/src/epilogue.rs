//! Epilogues: element-wise work that is fused onto a routine's result, such as the ReLU after a
//! matrix product. An epilogue runs on each finished block while that block is still in the cache.

use std::ops::Range;

use firesteel_ir::machine::Threads;
use firesteel_ir::{NARROW_PRODUCT, PACKED_CONVOLUTION, PACKED_PRODUCT, Size, TensorMeta};

use crate::parallel::{part, spread, threads_for};
use crate::view::ViewMut;

/// A block of this size is large enough to be worth a call, and small enough to still be in L1.
pub const BLOCK_BYTES: usize = 16 << 10;

/// A callback that is given each element of a routine's result exactly once, as soon as the element
/// is final, on the thread that computed it.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    /// Takes a range of rows and a range of columns, with the result seen as a matrix whose rows
    /// have [`row_length`] elements. Neither range is empty.
    pub run: &'a (dyn Fn(&[Range<i64>; 2]) + Sync),
    pub row_length: usize,
    /// The cost per element, in multiply-adds.
    pub work: usize,
    /// The addresses of other arrays that it reads or writes in step with the result, such as a
    /// residual. They are only prefetched.
    pub companions: [Option<usize>; 2],
}

/// The epilogue of the result, and that of the intermediate of a [pair](crate::find_pair). The second
/// must treat all rows alike, since it is given them wherever they happen to lie, some of them twice.
pub type Epilogues<'a> = [Option<Epilogue<'a>>; 2];

/// The row length of the result, seen as a dense row-major matrix: the last size of a product, or
/// the channels of a convolution. `None` if the operator or the layout allows no [`Epilogue`].
pub fn row_length(name: &str, result: &TensorMeta) -> Option<Size> {
    let across = match name.strip_prefix("aten::").unwrap_or(name) {
        "mm" | "bmm" | "addmm" | "baddbmm" | "_int_mm" | NARROW_PRODUCT | PACKED_PRODUCT => {
            result.rank() - 1
        }
        "convolution" | PACKED_CONVOLUTION => 1,
        _ => return None,
    };
    let order = (0..result.rank()).filter(|&dim| dim != across).chain([across]);
    let dense = TensorMeta::dense(result.dtype, &result.sizes, order);
    result.has_strides_of(&dense).then(|| result.sizes[across].clone())
}

/// An [`Epilogue`] with the result's address, from which it works out the rows and columns of a
/// view of any block.
pub struct BoundEpilogue<'a> {
    pub epilogue: Epilogue<'a>,
    /// The address of the result's first element.
    pub result: usize,
}

impl BoundEpilogue<'_> {
    /// The bytes from an element of the result to the same element of each companion.
    pub fn distances(&self) -> [Option<usize>; 2] {
        self.epilogue.companions.map(|first| Some(first?.wrapping_sub(self.result)))
    }

    pub fn apply<T: Copy>(&self, block: ViewMut<2, T>) {
        if block.is_empty() {
            return;
        }
        let Epilogue { run, row_length, .. } = self.epilogue;
        let [rows, cols] = block.sizes();
        let first = (block.first() as usize - self.result) / size_of::<T>();
        let range = |start: usize, count: usize| start as i64..(start + count) as i64;
        run(&[range(first / row_length, rows), range(first % row_length, cols)]);
    }

    /// Runs the epilogue over the whole result, in parallel. This is for algorithms in which no
    /// block is known to be final until the end.
    pub fn apply_afterwards<T: Copy>(&self, result: ViewMut<2, T>, threads: &dyn Threads) {
        let [rows, cols] = result.sizes();
        let parts = threads_for(rows * cols * self.epilogue.work, threads);
        // SAFETY: the parts share no row.
        unsafe {
            spread(threads, parts, &|index| {
                self.apply(result.narrow(0, part(rows, 1, parts, index)))
            })
        }
    }
}
