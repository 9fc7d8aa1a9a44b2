//! Products of 8-bit integers with many rows, on processors that have
//! [instructions for them](Kernels::has_integer_tiles).
//!
//! Those instructions want an unsigned left operand. So 128 is added to a signed one, and the
//! product of a row of 128s is taken off each row of the result.

use firesteel_ir::DType;
use firesteel_ir::machine::Threads;

use super::shares::Shares;
use super::{NarrowProduct, work};
use crate::elements::Elements;
use crate::epilogue::BLOCK_BYTES;
use crate::kernels::{INTEGER_COLS, Kernels, TILE_ROWS};
use crate::parallel::{even_length, pieces, threads_for};
use crate::scratch::{Scratch, pitch};
use crate::view::{View, ViewMut};

/// The terms in a quad.
const QUAD: usize = 4;

/// The part of the left operand that is copied at once stays in L2.
const LEFT_BYTES: usize = 256 << 10;

const EPILOGUE_ROWS: usize = BLOCK_BYTES / size_of::<[i32; INTEGER_COLS]>() / TILE_ROWS * TILE_ROWS;

impl NarrowProduct<'_> {
    pub(super) fn by_integer_tiles(self, kernels: &Kernels, threads: &dyn Threads) {
        let (left, right) = (self.left.typed::<u8>(), self.right.typed::<u8>());
        let (out, [rows, cols]) = (self.out.typed::<i32>(), self.out.sizes());
        let quads = left.sizes()[1].div_ceil(QUAD);
        let shift = if self.left.dtype == DType::I8 { 128 } else { 0 };
        let most_rows = (LEFT_BYTES / (QUAD * quads)).max(EPILOGUE_ROWS);
        let run = |mut shares: Shares| {
            let [for_left, for_right]: &mut [Scratch; 2] = &mut Default::default();
            // The first row has the shifts alone.
            let copy = for_left.view([1 + most_rows.min(rows), pitch(quads)]).narrow(1, 0..quads);
            let (copy, panel) = (bits(copy), bits(for_right.view([quads, INTEGER_COLS])));
            let shifts = copy.narrow(0, 0..1);
            copy_shifted(View::filled(&0, [1, left.sizes()[1]]), shift, shifts);
            let mut copied = 0..0;
            while let Some([rows, cols]) = shares.next(shares.sizes[1]) {
                for rows in pieces(rows.clone(), even_length(rows.len(), most_rows, 1)) {
                    let shifted = copy.narrow(0, 1..1 + rows.len());
                    if std::mem::replace(&mut copied, rows.clone()) != rows {
                        copy_shifted(left.narrow(0, rows.clone()), shift, shifted);
                    }
                    for cols in pieces(cols.clone(), INTEGER_COLS) {
                        pack(kernels, right.narrow(1, cols.clone()), panel);
                        let mut excess = [0; INTEGER_COLS];
                        let row = ViewMut::dense(&mut excess, [1, INTEGER_COLS]);
                        kernels.multiply_integers(
                            shifts.view(),
                            panel.view(),
                            &[0; INTEGER_COLS],
                            row,
                        );
                        for some in pieces(0..rows.len(), EPILOGUE_ROWS) {
                            let left = shifted.view().narrow(0, some.clone());
                            let out = out.block(rows.clone(), cols.clone()).narrow(0, some);
                            kernels.multiply_integers(left, panel.view(), &excess, out);
                            self.epilogue.inspect(|epilogue| epilogue.apply(out));
                        }
                    }
                }
            }
        };
        let finishing = self.epilogue.map_or(0, |it| rows * cols * it.epilogue.work);
        let count = threads_for(work([rows, quads, cols]) + finishing, threads);
        // SAFETY: each thread writes only the blocks that it is given.
        unsafe { Shares::among(threads, count, [rows, quads, cols], INTEGER_COLS, &run) }
    }
}

fn bits(floats: ViewMut<2>) -> ViewMut<2, u32> {
    Elements::new(DType::F32, floats).typed()
}

/// Copies bytes, each plus `shift`, into quads. What remains of a row's last quad is not written,
/// since it meets only zeros.
fn copy_shifted(from: View<2, u8>, shift: u8, to: ViewMut<2, u32>) {
    let [rows, depth] = from.sizes();
    assert!(to.sizes() == [rows, depth.div_ceil(QUAD)] && to.is_contiguous_along(1));
    for row in 0..rows {
        let to = to.address(row, 0).cast::<u8>();
        // SAFETY: both rows have at least `depth` bytes.
        let copy = |step: usize| unsafe {
            let from = from.address(row, 0);
            (0..depth).for_each(|at| *to.add(at) = (*from.add(at * step)).wrapping_add(shift));
        };
        // With a constant step, the compiler makes a vector loop.
        if from.is_contiguous_along(1) { copy(1) } else { copy(from.strides()[1]) }
    }
}

/// Puts each column's terms into quads, with zeros after the last term. Columns of `panel` beyond
/// those of `from` are not written, since their sums are dropped.
fn pack(kernels: &Kernels, from: View<2, u8>, panel: ViewMut<2, u32>) {
    let ([depth, cols], [term_step, col_step]) = (from.sizes(), from.strides());
    let panel = panel.narrow(1, 0..cols);
    assert!(panel.sizes()[0] == depth.div_ceil(QUAD) && panel.is_contiguous_along(1));
    let is_aligned = [from.first() as usize, col_step].iter().all(|at| at.is_multiple_of(QUAD));
    let whole = depth / QUAD;
    let done = if term_step == 1 && is_aligned {
        // SAFETY: these are the bytes of the whole quads, which are aligned. A copy keeps all bits.
        let quads =
            unsafe { View::from_raw(from.first().cast(), [whole, cols], [1, col_step / QUAD]) };
        kernels.copy(quads, Elements::new(DType::F32, panel.narrow(0, 0..whole)).typed::<f32>());
        whole
    } else if col_step == 1 {
        for quad in 0..whole {
            let lines: [_; QUAD] = std::array::from_fn(|term| from.address(quad * QUAD + term, 0));
            let to = panel.address(quad, 0);
            for col in 0..cols {
                // SAFETY: each line and the row of the panel are contiguous, and `cols` long.
                unsafe { *to.add(col) = u32::from_le_bytes(lines.map(|line| *line.add(col))) };
            }
        }
        whole
    } else {
        0
    };
    for quad in done..depth.div_ceil(QUAD) {
        for col in 0..cols {
            let terms = from.transposed().at::<1, 1>([col]);
            let term = |at: usize| if at < depth { terms.get(at) } else { 0 };
            let bytes = std::array::from_fn(|at| term(quad * QUAD + at));
            panel.at::<1, 1>([quad]).set(col, u32::from_le_bytes(bytes));
        }
    }
}
