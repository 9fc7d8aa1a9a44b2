//! The blocked matrix product (GEMM) that the other routines build on. This module chooses the
//! method, the block sizes and the threads. *Depth* is the dimension that is summed over.
//!
//! The left operand is always read in place. The right one is *packed*, a block at a time, into
//! strips that fit the cache, unless it comes packed, is small or few rows use it. The next block is prefetched
//! while one is multiplied, so that loading weights overlaps with arithmetic.

mod integers;
mod narrow;
mod shares;

use std::ops::Range;

use firesteel_ir::machine::Threads;

pub use self::narrow::{NarrowProduct, Quantisation};
use self::shares::Shares;
use crate::epilogue::BoundEpilogue;
use crate::kernels::{
    Finish, MAX_DEPTH, Multiplier, Prefetcher, Real, Right, TILE_ROWS, strip_width,
};
use crate::parallel::{Serial, even_length, for_each, pieces, threads_for};
use crate::scratch::{LINE, Scratch};
use crate::view::{Gathered, View, ViewMut};

/// Up to this many rows, reading the right operand limits the speed, and packing would only add to
/// that cost.
pub const FEW_ROWS: usize = 8;

/// Above this many rows, packing pays off whatever the right operand's layout.
const MANY_ROWS: usize = 160;

/// Fetching and packing the right operand costs about as much as multiplying it by this many rows.
const PACKING_ROWS: usize = 16;

/// A right operand of up to this many bytes stays in L1 without packing.
const SMALL_OPERAND: usize = 32 << 10;

/// The cost of a product in multiply-adds.
#[inline]
pub fn work([rows, depth, cols]: [usize; 3]) -> usize {
    (rows + PACKING_ROWS) * depth * cols
}

/// `out = alpha * left @ right + beta * addend`, where the rows of `out` are contiguous.
#[derive(Clone, Copy)]
pub struct Product<'a, T = f32> {
    left: Gathered<'a, T>,
    right: Right<'a, T>,
    finish: Finish<'a, T>,
    out: ViewMut<'a, 2, T>,
}

impl<'a, T: Copy> Product<'a, T> {
    #[inline]
    pub fn new(
        left: impl Into<Gathered<'a, T>>,
        right: impl Into<Right<'a, T>>,
        out: ViewMut<'a, 2, T>,
    ) -> Self {
        Product { left: left.into(), right: right.into(), finish: Finish::PLAIN, out }
    }

    #[inline]
    pub fn times(mut self, alpha: f64) -> Self {
        self.finish.alpha = alpha;
        self
    }

    /// Adds `beta * addend`. The addend is broadcast, and may be the result itself.
    #[inline]
    pub fn plus(mut self, beta: f64, addend: Option<View<'a, 2, T>>) -> Self {
        self.finish.beta = beta;
        self.finish.addend = addend.map(|addend| addend.broadcast(self.out.sizes()));
        self
    }

    #[inline]
    pub fn then(mut self, epilogue: Option<&'a BoundEpilogue<'a>>) -> Self {
        self.finish.epilogue = epilogue;
        self
    }

    /// The cost of the product and its epilogue, in multiply-adds.
    #[inline]
    pub fn work(&self) -> usize {
        let [rows, depth] = self.left.sizes();
        let cols = self.out.sizes()[1];
        work([rows, depth, cols])
            + self.finish.epilogue.map_or(0, |placed| rows * cols * placed.epilogue.work)
    }

    /// The sub-product for one block of the result and the range `terms` of the depth. The ranges
    /// must run in order: later ones add to the result, and only the last runs the epilogue.
    fn block(&self, rows: Range<usize>, terms: Range<usize>, cols: Range<usize>) -> Self {
        let out = self.out.block(rows.clone(), cols.clone());
        let mut finish = match terms.start {
            0 => self.finish.map(|addend| addend.block(rows.clone(), cols.clone())),
            _ => Finish { beta: 1.0, addend: Some(out.view()), ..self.finish },
        };
        finish.epilogue.take_if(|_| terms.end < self.left.sizes()[1]);
        let left = self.left.narrow(0, rows).narrow(1, terms.clone());
        Product { left, right: self.right.block(terms, cols), finish, out }
    }
}

impl<T: Real> Product<'_, T> {
    pub fn run(mut self, kernels: &Multiplier<T>, threads: &dyn Threads) {
        let result = self.out;
        let mut afterwards = None;
        if let (Some(left), Right::InPlace(right)) = (self.left.as_strided(), self.right)
            && self.out.sizes()[1] == 1
            && self.out.is_contiguous_along(0)
        {
            // Compute the transpose, because a single column would use one lane of each vector,
            // whereas a single row uses them all.
            afterwards = self.finish.epilogue.take();
            let finish = self.finish.map(View::transposed);
            let out = self.out.transposed();
            self = Product {
                left: right.transposed().into(),
                right: left.transposed().into(),
                finish,
                out,
            };
        }
        if let Some(addend) = self.finish.addend.filter(|addend| !addend.is_contiguous_along(1)) {
            kernels.copy(addend, self.out);
            self.finish.addend = Some(self.out.view());
        }
        if !self.out.is_empty() {
            let count = threads_for(self.work(), threads);
            let ([rows, depth], [_, cols]) = (self.left.sizes(), self.out.sizes());
            let sizes = [rows, depth, cols];
            let run = |shares: Shares| self.run_shares(kernels, shares);
            // SAFETY: each thread writes only the blocks that it is given.
            unsafe { Shares::among(threads, count, sizes, kernels.panel_width(), &run) }
        }
        afterwards.inspect(|epilogue| epilogue.apply_afterwards(result, threads));
    }

    /// Computes one thread's blocks, by a method that suits the operands' sizes and layouts.
    fn run_shares(&self, kernels: &Multiplier<T>, mut shares: Shares) {
        let Right::InPlace(right) = self.right else {
            return self.run_blocks(kernels, shares, MAX_DEPTH, false);
        };
        let depth = self.left.sizes()[1];
        let [rows, cols] = shares.sizes;
        let small = depth * cols * size_of::<T>() <= SMALL_OPERAND;
        let by_dots = right.is_contiguous_along(0)
            && depth >= kernels.lanes
            && (rows <= FEW_ROWS || cols <= 4);
        if let Some(left) =
            self.left.as_strided().filter(|left| by_dots && left.is_contiguous_along(1))
        {
            while let Some([rows, cols]) = shares.next(cols) {
                let Product { finish, out, .. } = self.block(rows.clone(), 0..depth, cols.clone());
                kernels.multiply_by_dots(left.narrow(0, rows), right.narrow(1, cols), finish, out);
            }
        } else if depth > 0 && !right.is_contiguous_along(1) {
            self.run_blocks(kernels, shares, MAX_DEPTH, true);
        } else if small && depth <= MAX_DEPTH {
            shares.packs = false;
            while let Some([rows, cols]) = shares.next(cols) {
                let Product { left, right, finish, out } = self.block(rows, 0..depth, cols);
                kernels.multiply(left, right, finish, out, Prefetcher::default());
            }
        } else if right.strides()[0] <= kernels.panel_width() {
            self.run_blocks(kernels, shares, 256, false);
        } else if rows <= FEW_ROWS {
            // Shallow blocks sweep along a few rows of `right` at once, in long sequential reads.
            self.run_blocks(kernels, shares, 32, false);
        } else if rows <= MANY_ROWS {
            // Rows that lie far apart compete for a few cache sets, so only a limited number can be
            // prefetched.
            let aligned = [right.first() as usize / size_of::<T>(), right.strides()[0]]
                .iter()
                .all(|at| at % kernels.lanes == 0);
            self.run_blocks(kernels, shares, 128, !aligned);
        } else {
            self.run_blocks(kernels, shares, 256, true);
        }
    }

    fn run_blocks(
        &self,
        kernels: &Multiplier<T>,
        mut shares: Shares,
        most_terms: usize,
        pack: bool,
    ) {
        let [rows, cols] = shares.sizes;
        let depth = self.left.sizes()[1];
        let width = kernels.panel_width();
        shares.packs = pack;
        let block_depth = even_length(depth, most_terms, LINE);
        // The first block cannot be prefetched, so blocks are large only if there are many rows to
        // make up for that wait.
        let elements = (rows << 10).clamp(64 << 10, 384 << 10) / size_of::<T>();
        let panels = (elements / (block_depth * width)).clamp(1, cols.div_ceil(width).max(1));
        let mut scratch = Scratch::default();
        let strip = strip_width::<T>();
        // An odd length keeps the strips of a tile in different sets of the cache.
        let sizes = [(panels * width).max(LINE).div_ceil(strip), block_depth | 1, strip];
        let packed = pack.then(|| scratch.view(sizes));

        let mut blocks = std::iter::from_fn(|| shares.next(panels * width))
            .flat_map(|block| {
                pieces(0..depth, block_depth).map(move |terms| (terms, block.clone()))
            })
            .peekable();
        while let Some((terms, [rows, cols])) = blocks.next() {
            let tiles = rows.len().div_ceil(TILE_ROWS) * cols.len().div_ceil(width);
            let Product { left, right, finish, out } =
                self.block(rows, terms.clone(), cols.clone());
            let right = match (right, packed) {
                (Right::InPlace(right), Some(packed)) => {
                    let packed = packed.narrow(1, 0..terms.len());
                    for (index, span) in pieces(0..cols.len(), strip).enumerate() {
                        let to = packed.at([index]).narrow(1, 0..span.len());
                        kernels.copy(right.narrow(1, span), to);
                    }
                    Right::Packed(packed.view())
                }
                _ => right,
            };
            let next = blocks.peek().cloned();
            let next = next.and_then(|(terms, [_, cols])| self.right.block(terms, cols).memory());
            kernels.multiply(left, right, finish, out, Prefetcher::new(next, tiles, terms.len()));
        }
    }
}

/// Sets `out` to the sum of `partials` along their first dimension. Threads that divide a long sum
/// each leave one partial result.
pub fn add_partials(
    kernels: &Multiplier<f32>,
    threads: &dyn Threads,
    partials: View<3>,
    out: ViewMut<2>,
) {
    let [count, rows, cols] = partials.sizes();
    let task = |row: usize| {
        let terms = partials.permute([1, 0, 2]).at([row]);
        Product::new(View::filled(&1.0, [1, count]), terms, out.narrow(0, row..row + 1))
            .run(kernels, &Serial);
    };
    // SAFETY: each item writes its own row.
    unsafe { for_each(threads, rows, work([1, count, cols]), &task) }
}
