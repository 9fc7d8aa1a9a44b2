//! Matrix products of 16-bit floats and 8-bit integers. Sums are kept in `f32`, and each result is
//! rounded once at the end.
//!
//! For a few rows, weights are widened in registers. Otherwise they are widened a block at a time,
//! so that no wide copy leaves the cache.

use std::ops::Range;

use firesteel_ir::DType;
use firesteel_ir::machine::Threads;

use super::shares::Shares;
use super::{FEW_ROWS, Product, work};
use crate::elements::Elements;
use crate::epilogue::BoundEpilogue;
use crate::kernels::{Affine, CHUNK, Kernels, Right};
use crate::parallel::{Serial, even_length, pieces, threads_for};
use crate::scratch::Scratch;
use crate::view::{View, ViewMut, Write};

/// The most rows and columns of the result that are held in `f32` at once.
const BLOCK_ROWS: usize = 256;
const BLOCK_COLS: usize = 512;

/// With more rows than this, widening each weight once is faster than doing so in registers.
const REGISTER_ROWS: usize = 4;

/// A sum of this many products of 8-bit integers is exact in `f32`.
const EXACT_TERMS: usize = 256;

/// The zero points and scales of quantised weights. Each has a row for each column of the product,
/// and a column for each `group` of terms.
#[derive(Clone, Copy)]
pub struct Quantisation<'a> {
    pub zeros: Elements<'a>,
    pub scales: Elements<'a>,
    pub group: usize,
}

/// `out = alpha * left @ right + beta * addend`, where the rows of `out` are contiguous. If `out`
/// is `I32`, the product of integers is exact, and there is no `alpha` or addend.
#[derive(Clone, Copy)]
pub struct NarrowProduct<'a> {
    pub left: Elements<'a>,
    pub right: Elements<'a>,
    /// With this, the columns of `right` must be contiguous.
    pub quantisation: Option<Quantisation<'a>>,
    pub alpha: f64,
    pub beta: f64,
    pub addend: Option<Elements<'a>>,
    pub epilogue: Option<&'a BoundEpilogue<'a>>,
    pub out: Elements<'a, Write>,
}

impl<'a> Product<'a, u16> {
    /// `dtype` says whether the elements are `F16` or `BF16` bits.
    pub fn of_halves(self, dtype: DType) -> NarrowProduct<'a> {
        let (Some(left), Right::InPlace(right)) = (self.left.as_strided(), self.right) else {
            unreachable!("only operands of f32 are gathered or packed")
        };
        NarrowProduct {
            left: Elements::new(dtype, left),
            right: Elements::new(dtype, right),
            quantisation: None,
            alpha: self.finish.alpha,
            beta: self.finish.beta,
            addend: self.finish.addend.map(|addend| Elements::new(dtype, addend)),
            epilogue: self.finish.epilogue,
            out: Elements::new(dtype, self.out),
        }
    }
}

impl NarrowProduct<'_> {
    pub fn run(self, kernels: &Kernels, threads: &dyn Threads) {
        let [rows, cols] = self.out.sizes();
        let sizes = [rows, self.left.sizes()[1], cols];
        if rows * cols == 0 {
            return;
        }
        let is_integral = self.out.dtype == DType::I32;
        if is_integral && kernels.has_integer_tiles() && rows > REGISTER_ROWS && sizes[1] > 0 {
            return self.by_integer_tiles(kernels, threads);
        }
        let finishing = self.epilogue.map_or(0, |it| rows * cols * it.epilogue.work);
        let count = threads_for(work(sizes) + finishing, threads);
        let run = |mut shares: Shares| {
            let [for_left, scratch @ ..]: &mut [Scratch; 5] = &mut Default::default();
            while let Some([rows, cols]) = shares.next(shares.sizes[1]) {
                for rows in pieces(rows.clone(), even_length(rows.len(), BLOCK_ROWS, 1)) {
                    let left = widened(kernels, self.left.narrow(0, rows.clone()), None, for_left);
                    for cols in pieces(cols.clone(), BLOCK_COLS) {
                        self.run_block(kernels, left, [rows.clone(), cols], scratch);
                    }
                }
            }
        };
        // SAFETY: each thread writes only the blocks that it is given.
        unsafe { Shares::among(threads, count, sizes, kernels.panel_width(), &run) }
    }

    fn run_block(
        &self,
        kernels: &Kernels,
        left: View<2>,
        [rows, cols]: [Range<usize>; 2],
        [for_sums, for_right, for_zeros, for_scales]: &mut [Scratch; 4],
    ) {
        let out = self.out.block(rows.clone(), cols.clone());
        let is_wide = out.dtype == DType::F32;
        let sums = if is_wide { out.typed() } else { for_sums.matrix(rows.len(), cols.len()) };
        let affine = self.quantisation.map(|it| Affine {
            zeros: widened(kernels, it.zeros.narrow(0, cols.clone()), None, for_zeros),
            scales: widened(kernels, it.scales.narrow(0, cols.clone()), None, for_scales),
            group: it.group,
            start: 0,
        });
        let weights = self.right.narrow(1, cols.clone()).transposed();
        let depth = left.sizes()[1];
        if out.dtype == DType::I32 {
            for terms in nonempty_pieces(depth, EXACT_TERMS) {
                let (left, weights) =
                    (left.narrow(1, terms.clone()), weights.narrow(1, terms.clone()));
                multiply(kernels, left, (weights, None), (1.0, None), sums, for_right);
                add_integers(sums.view(), terms.start == 0, out.typed());
            }
        } else {
            self.addend.inspect(|addend| kernels.widen(addend.block(rows, cols), None, sums));
            let factors = (self.alpha, self.addend.map(|_| self.beta));
            multiply(kernels, left, (weights, affine), factors, sums, for_right);
        }
        if out.dtype.is_half() {
            kernels.round(out.dtype, sums.view(), out.typed());
            self.epilogue.inspect(|epilogue| epilogue.apply(out.typed::<u16>()));
        } else {
            self.epilogue.inspect(|epilogue| epilogue.apply(out.typed::<u32>()));
        }
    }
}

/// Pieces of `0..depth`. There is one even if `depth` is 0, since the result must still be written.
fn nonempty_pieces(depth: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    pieces(0..depth.max(1), even_length(depth, most, CHUNK))
        .map(move |it| it.start..it.end.min(depth))
}

/// `sums = alpha * left @ weights.T + beta * sums`.
fn multiply(
    kernels: &Kernels,
    left: View<2>,
    (weights, affine): (Elements, Option<Affine>),
    (alpha, beta): (f64, Option<f64>),
    sums: ViewMut<2>,
    scratch: &mut Scratch,
) {
    let ([rows, depth], cols) = (left.sizes(), sums.sizes()[1]);
    let affine_of = |cols: &Range<usize>, start: usize| {
        affine.map(|it| {
            let [zeros, scales] = [it.zeros, it.scales].map(|all| all.narrow(0, cols.clone()));
            Affine { zeros, scales, start, ..it }
        })
    };
    let has_lines = weights.is_contiguous_along(1);
    let has_chunks = has_lines && left.is_contiguous_along(1) && depth.is_multiple_of(CHUNK);
    if rows <= REGISTER_ROWS && has_chunks && depth > 0 {
        // Several rows read the same weights, which should then still be in the cache.
        for cols in pieces(0..cols, if rows <= 2 { cols } else { 16 }) {
            let right = (weights.narrow(0, cols.clone()), affine_of(&cols, 0));
            let factors = (alpha as f32, beta.map(|beta| beta as f32));
            kernels.multiply_narrow(left, right, factors, sums.narrow(1, cols));
        }
        return;
    }
    // Shape the blocks of the weights so that each is a few long contiguous runs. If the product
    // has few rows, keep a block small enough for L1.
    let (block_depth, block_cols) = match (has_lines, rows <= FEW_ROWS) {
        (true, true) => (4096, 4),
        (true, false) => (1024, 4 * kernels.panel_width()),
        (false, true) => (CHUNK, BLOCK_COLS),
        (false, false) => (128, BLOCK_COLS),
    };
    for cols in pieces(0..cols, block_cols) {
        let sums = sums.narrow(1, cols.clone());
        for terms in nonempty_pieces(depth, block_depth) {
            let block = weights.block(cols.clone(), terms.clone());
            let right = widened(kernels, block, affine_of(&cols, terms.start), scratch);
            let beta = if terms.start == 0 { beta } else { Some(1.0) };
            Product::new(left.narrow(1, terms), right.transposed(), sums)
                .times(alpha)
                .plus(beta.unwrap_or(1.0), beta.map(|_| sums.view()))
                .run(kernels, &Serial);
        }
    }
}

/// `matrix` in `f32`, with the same dimension innermost.
fn widened<'a>(
    kernels: &Kernels,
    matrix: Elements<'a>,
    affine: Option<Affine>,
    scratch: &'a mut Scratch,
) -> View<'a, 2> {
    let [rows, cols] = matrix.sizes();
    if matrix.dtype == DType::F32 {
        return matrix.typed();
    } else if let Some(row) = matrix.as_row().filter(|_| affine.is_none() && cols < 4 * CHUNK) {
        // Short rows would leave many elements to the scalar loop.
        let wide = scratch.view([rows, cols]);
        kernels.widen(row, None, wide.flatten(0).expect("scratch is dense"));
        return wide.view();
    }
    let is_flipped = affine.is_none() && !matrix.is_contiguous_along(1);
    let matrix = if is_flipped { matrix.transposed() } else { matrix };
    let wide = scratch.matrix(matrix.sizes()[0], matrix.sizes()[1]);
    kernels.widen(matrix, affine, wide);
    if is_flipped { wide.view().transposed() } else { wide.view() }
}

/// Adds whole numbers to `totals`, or with `is_first` stores them. The sum wraps, as in eager.
fn add_integers(sums: View<2>, is_first: bool, totals: ViewMut<2, i32>) {
    let [rows, cols] = totals.sizes();
    assert!(sums.sizes() == [rows, cols] && sums.is_contiguous_along(1));
    assert!(totals.is_contiguous_along(1));
    for row in 0..rows {
        let (from, to) = (sums.address(row, 0), totals.address(row, 0));
        for col in 0..cols {
            // SAFETY: both elements exist, and the sum is at most 2^24.
            unsafe {
                let earlier = if is_first { 0 } else { *to.add(col) };
                *to.add(col) = earlier.wrapping_add((*from.add(col)).to_int_unchecked());
            }
        }
    }
}
