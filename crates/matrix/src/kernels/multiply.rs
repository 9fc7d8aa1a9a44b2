//! The microkernels of matrix products. `tile` accumulates a small tile of the result in registers,
//! by rank-1 updates. `dots` takes dot products instead, for operands that are both contiguous
//! along the depth.

use std::ops::Range;

use firesteel_ir::machine::CACHE_LINE;

use super::vector::{Real, Vector};
use super::{Multiplier, prefetch, prefetch_pages};
use crate::epilogue::{BLOCK_BYTES, BoundEpilogue};
use crate::parallel::{even_length, pieces};
use crate::view::{Gathered, Offsets, View, ViewMut};

pub const TILE_ROWS: usize = 6;

/// The most terms that a tile adds up in one go. Longer sums are cut into blocks, which also keeps
/// them accurate.
pub const MAX_DEPTH: usize = 384;

/// The terms that a tile adds up between two rounds of prefetching.
const STRETCH: usize = 16;

/// How the sums of a product become its result: `alpha * sum + beta * addend`, and then the
/// epilogue.
#[derive(Clone, Copy)]
pub struct Finish<'a, T> {
    pub alpha: f64,
    pub beta: f64,
    /// The addend has the result's sizes, and may be the result itself.
    pub addend: Option<View<'a, 2, T>>,
    pub epilogue: Option<&'a BoundEpilogue<'a>>,
}

/// Prefetches the next block of an operand a few cache lines at a time, spread over the work on the
/// current block.
#[derive(Clone, Copy, Default)]
pub struct Prefetcher {
    row: usize,
    column: usize,
    row_bytes: usize,
    row_step: usize,
    rows_left: usize,
    lines_per_round: usize,
}

impl Prefetcher {
    /// Paces the prefetches to cover `next` while `tiles` tiles of `depth` terms are computed.
    pub fn new<T: Copy>(next: Option<View<2, T>>, tiles: usize, depth: usize) -> Self {
        let Some(next) = next else { return Self::default() };
        let next = if next.strides()[1] == 1 { next } else { next.transposed() };
        let ([rows, length], [step, 1]) = (next.sizes(), next.strides()) else {
            return Self::default();
        };
        let rounds = (tiles * depth.div_ceil(STRETCH)).max(1);
        Prefetcher {
            row: next.first() as usize,
            column: 0,
            row_bytes: length * size_of::<T>(),
            row_step: step * size_of::<T>(),
            rows_left: rows,
            lines_per_round: (rows * (length * size_of::<T>()).div_ceil(CACHE_LINE))
                .div_ceil(rounds),
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        if self.rows_left == 0 {
            return;
        }
        for _ in 0..self.lines_per_round {
            prefetch((self.row + self.column) as *const u8);
            self.column += CACHE_LINE;
            if self.column >= self.row_bytes {
                self.row += self.row_step;
                self.column = 0;
                self.rows_left = self.rows_left.saturating_sub(1);
            }
        }
    }
}

/// The job for one tile of a product: a few rows by a few vectors, whose sums stay in registers.
pub struct Tile<'a, T> {
    left_rows: [*const T; TILE_ROWS],
    /// The rows of the next band, which are prefetched.
    later_rows: [*const T; TILE_ROWS],
    left_cols: &'a [usize],
    right: *const T,
    right_step: usize,
    /// From one cache line's worth of a row of `right` to the next.
    strip_step: usize,
    /// The lanes of the last vector that are in use.
    last_lanes: usize,
    out: *mut T,
    out_step: usize,
    addend: *const T,
    addend_step: usize,
    /// Whether `alpha` is not 1.
    is_scaled: bool,
    alpha: T,
    beta: T,
    /// See [`BoundEpilogue::distances`].
    companions: [Option<usize>; 2],
    ahead: Prefetcher,
}

/// The elements in a cache line, and so the columns in a strip of a packed operand.
pub const fn strip_width<T>() -> usize {
    CACHE_LINE / size_of::<T>()
}

#[inline(always)]
unsafe fn load_row<V: Vector, const VECTORS: usize>(
    from: *const V::Lane,
    strip_step: usize,
    last_lanes: usize,
) -> [V; VECTORS] {
    let mut row = [V::zero(); VECTORS];
    for vector in 0..VECTORS {
        let (col, width) = (vector * V::LANES, strip_width::<V::Lane>());
        let from = from.add(col / width * strip_step + col % width);
        row[vector] =
            if vector + 1 < VECTORS { V::load(from) } else { V::load_first(from, last_lanes) };
    }
    row
}

#[inline(always)]
pub unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(job: &mut Tile<V::Lane>) {
    let Tile { left_rows, left_cols, mut right, right_step, strip_step, last_lanes, .. } = *job;
    let Tile { out, out_step, .. } = *job;
    for distance in [Some(0), job.companions[0], job.companions[1]] {
        let Some(distance) = distance else { break };
        for row in 0..ROWS {
            let first = out.wrapping_add(row * out_step).wrapping_byte_add(distance);
            for line in 0..(VECTORS * size_of::<V>()).div_ceil(CACHE_LINE) {
                prefetch(first.wrapping_byte_add(line * CACHE_LINE).cast());
            }
        }
    }
    let mut sums = [[V::zero(); VECTORS]; ROWS];
    for stretch in left_cols.chunks(STRETCH) {
        job.ahead.advance();
        for row in 0..ROWS {
            prefetch(job.later_rows[row].wrapping_add(stretch[0]).cast());
        }
        for &col in stretch {
            let factors = load_row::<V, VECTORS>(right, strip_step, last_lanes);
            right = right.wrapping_add(right_step);
            for row in 0..ROWS {
                let left = V::splat(*left_rows[row].add(col));
                for vector in 0..VECTORS {
                    sums[row][vector] = left.mul_add(factors[vector], sums[row][vector]);
                }
            }
        }
    }
    let alpha = V::splat(job.alpha);
    let beta = V::splat(job.beta);
    if job.is_scaled {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] = sums[row][vector].mul(alpha);
            }
        }
    }
    if !job.addend.is_null() {
        for row in 0..ROWS {
            let first = job.addend.add(row * job.addend_step);
            let addends = load_row::<V, VECTORS>(first, strip_width::<V::Lane>(), last_lanes);
            for vector in 0..VECTORS {
                sums[row][vector] = addends[vector].mul_add(beta, sums[row][vector]);
            }
        }
    }
    for row in 0..ROWS {
        let out = out.add(row * out_step);
        for vector in 0..VECTORS - 1 {
            sums[row][vector].store(out.add(vector * V::LANES));
        }
        sums[row][VECTORS - 1].store_first(out.add((VECTORS - 1) * V::LANES), last_lanes);
    }
}

/// The right operand of a product.
#[derive(Clone, Copy)]
pub enum Right<'a, T = f32> {
    InPlace(View<'a, 2, T>),
    /// Strips of [`strip_width`] columns, indexed by strip, row and column. Each is contiguous.
    Packed(View<'a, 3, T>),
}

impl<'a, T> From<View<'a, 2, T>> for Right<'a, T> {
    #[inline]
    fn from(view: View<'a, 2, T>) -> Self {
        Right::InPlace(view)
    }
}

impl<'a, T: Copy> Right<'a, T> {
    /// If it is packed, `cols` must start at a strip.
    #[inline]
    pub fn block(self, terms: Range<usize>, cols: Range<usize>) -> Self {
        match self {
            Right::InPlace(view) => Right::InPlace(view.block(terms, cols)),
            Right::Packed(view) => {
                let width = strip_width::<T>();
                assert!(cols.start.is_multiple_of(width));
                let strips = cols.start / width..cols.end.div_ceil(width);
                Right::Packed(view.narrow(0, strips).narrow(1, terms))
            }
        }
    }

    /// Its memory, as a matrix for a [`Prefetcher`].
    #[inline]
    pub fn memory(self) -> Option<View<'a, 2, T>> {
        match self {
            Right::InPlace(view) => Some(view),
            Right::Packed(view) => view.flatten(1),
        }
    }
}

/// The job for the dot products of a few rows with up to four columns, all contiguous.
pub struct Dots<'a, T> {
    left: View<'a, 2, T>,
    right: View<'a, 2, T>,
    finish: Finish<'a, T>,
    out: ViewMut<'a, 2, T>,
}

#[inline(always)]
pub unsafe fn dots<V: Vector, const ROWS: usize>(job: &mut Dots<V::Lane>) {
    let Dots { left, right, finish, out } = *job;
    let [depth, cols] = right.sizes();
    // Prefetch the next four columns meanwhile. If they are adjacent, do so as one sequential
    // stream, which memory serves fastest.
    let next = right.address(0, 4);
    let step = right.strides()[1];
    let (pace, spacing) = if step == depth { (4, V::LANES) } else { (1, step) };
    if step == depth {
        prefetch_pages(right.first().cast(), 4 * depth * size_of::<V::Lane>());
    }
    let mut columns = [right.first(); 4];
    for col in 0..4 {
        columns[col] = right.address(0, col.min(cols - 1));
    }
    let mut sums = [[V::zero(); 4]; ROWS];
    macro_rules! add_terms {
        ($at:expr, $load:ident $(, $count:expr)?) => {{
            let mut lefts = [V::zero(); ROWS];
            for row in 0..ROWS {
                lefts[row] = V::$load(left.address(row, 0).add($at) $(, $count)?);
            }
            for col in 0..4 {
                prefetch(next.wrapping_add($at * pace + col * spacing).cast());
                let factor = V::$load(columns[col].add($at) $(, $count)?);
                for row in 0..ROWS {
                    sums[row][col] = lefts[row].mul_add(factor, sums[row][col]);
                }
            }
        }};
    }
    for vector in 0..depth / V::LANES {
        add_terms!(vector * V::LANES, load);
    }
    if depth % V::LANES != 0 {
        add_terms!(depth - depth % V::LANES, load_first, depth % V::LANES);
    }
    for row in 0..ROWS {
        let mut results = V::sums(sums[row]).mul(V::splat(Real::from_f64(finish.alpha)));
        if let Some(addend) = finish.addend {
            results = V::load_first(addend.address(row, 0), cols)
                .mul_add(V::splat(Real::from_f64(finish.beta)), results);
        }
        results.store_first(out.address(row, 0), cols);
    }
}

impl<'a, T: Copy> Finish<'a, T> {
    pub const PLAIN: Self = Finish { alpha: 1.0, beta: 1.0, addend: None, epilogue: None };

    #[inline]
    pub fn map(self, cut: impl FnOnce(View<'a, 2, T>) -> View<'a, 2, T>) -> Self {
        Finish { addend: self.addend.map(cut), ..self }
    }

    /// Whether `out` and the addend have the equal sizes and contiguous rows that kernels need.
    #[inline]
    fn fits(&self, out: ViewMut<2, T>) -> bool {
        out.is_contiguous_along(1)
            && self
                .addend
                .is_none_or(|addend| addend.sizes() == out.sizes() && addend.is_contiguous_along(1))
    }
}

impl<T: Real> Multiplier<T> {
    /// The columns of the widest tile.
    #[inline]
    pub fn panel_width(&self) -> usize {
        self.lanes * self.tiles.len()
    }

    /// Multiplies tile by tile, a band of rows at a time. `left` has at most [`MAX_DEPTH`] columns.
    pub fn multiply(
        &self,
        left: Gathered<T>,
        right: Right<T>,
        finish: Finish<T>,
        out: ViewMut<2, T>,
        ahead: Prefetcher,
    ) {
        static CONSECUTIVE: [usize; MAX_DEPTH] = {
            let mut offsets = [0; MAX_DEPTH];
            let mut index = 0;
            while index < MAX_DEPTH {
                offsets[index] = index;
                index += 1;
            }
            offsets
        };
        let [rows, depth] = left.sizes();
        let cols = out.sizes()[1];
        // Two medium tiles are faster than a full tile and a very narrow one.
        let unit = strip_width::<T>().min(self.panel_width());
        let width = even_length(cols, self.panel_width(), unit);
        assert!(rows == out.sizes()[0] && depth <= MAX_DEPTH && finish.fits(out));
        let strip = strip_width::<T>();
        let (first, strip_step, right_step) = match right {
            Right::InPlace(view) => {
                assert!(
                    view.sizes() == [depth, cols] && (view.is_contiguous_along(1) || depth == 0)
                );
                (view.first(), strip, view.strides()[0])
            }
            Right::Packed(view) => {
                assert!(
                    view.sizes()[0] * strip >= cols
                        && view.sizes()[1..] == [depth, strip]
                        && view.is_contiguous_along(2)
                );
                (view.first(), view.strides()[0], view.strides()[1])
            }
        };
        let mut spaced = [std::mem::MaybeUninit::uninit(); MAX_DEPTH];
        let left_cols = match left.side(1) {
            Offsets::Listed(offsets) => offsets,
            Offsets::Even { step: 1, .. } => &CONSECUTIVE[..depth],
            Offsets::Even { step, .. } => {
                spaced[..depth]
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(slot, index)| _ = slot.write(index * step));
                // SAFETY: the first `depth` slots were just initialised.
                unsafe { std::slice::from_raw_parts(spaced.as_ptr().cast(), depth) }
            }
        };
        let mut tile = Tile {
            left_rows: [left.first(); TILE_ROWS],
            later_rows: [left.first(); TILE_ROWS],
            left_cols,
            right: first,
            right_step,
            strip_step,
            last_lanes: 0,
            out: out.first(),
            out_step: out.strides()[0],
            addend: std::ptr::null(),
            addend_step: finish.addend.map_or(0, |addend| addend.strides()[0]),
            is_scaled: finish.alpha != 1.0,
            alpha: T::from_f64(finish.alpha),
            beta: T::from_f64(finish.beta),
            companions: finish.epilogue.map_or([None; 2], BoundEpilogue::distances),
            ahead,
        };
        let mut top = 0;
        let mut finished = 0;
        while top < rows {
            // Two medium tiles at the end are faster than a full tile and a very short one.
            let rest = rows - top;
            let height = if rest > TILE_ROWS && rest < 2 * TILE_ROWS {
                rest.div_ceil(2)
            } else {
                rest.min(TILE_ROWS)
            };
            for row in 0..height {
                let start = |row: usize| left.first().wrapping_add(left.side(0).get(row));
                tile.left_rows[row] = start(top + row);
                tile.later_rows[row] = start((top + height + row).min(rows - 1));
            }
            for span in pieces(0..cols, width) {
                let full_vectors = (span.len() - 1) >> self.lanes.trailing_zeros();
                tile.last_lanes = span.len() - full_vectors * self.lanes;
                tile.right =
                    first.wrapping_add(span.start / strip * strip_step + span.start % strip);
                tile.out = out.address(top, span.start);
                if let Some(addend) = finish.addend {
                    tile.addend = addend.address(top, span.start);
                }
                // SAFETY: the tile lies within the operands, whose sizes agree and whose rows are
                // contiguous.
                unsafe { self.tiles[full_vectors][height - 1](&mut tile) };
            }
            top += height;
            if let Some(epilogue) = finish.epilogue
                && (top == rows || (top - finished) * cols * size_of::<T>() >= BLOCK_BYTES)
            {
                epilogue.apply(out.narrow(0, std::mem::replace(&mut finished, top)..top));
            }
        }
    }

    /// Multiplies by dot products, where the rows of `left` and the columns of `right` are
    /// contiguous.
    pub fn multiply_by_dots(
        &self,
        left: View<2, T>,
        right: View<2, T>,
        finish: Finish<T>,
        out: ViewMut<2, T>,
    ) {
        let [rows, depth] = left.sizes();
        let cols = out.sizes()[1];
        assert!(rows == out.sizes()[0] && right.sizes() == [depth, cols]);
        assert!(left.is_contiguous_along(1) && right.is_contiguous_along(0) && finish.fits(out));
        for across in pieces(0..cols, 4) {
            for down in pieces(0..rows, self.dots.len()) {
                let mut job = Dots {
                    left: left.narrow(0, down.clone()),
                    right: right.narrow(1, across.clone()),
                    finish: finish.map(|addend| addend.block(down.clone(), across.clone())),
                    out: out.block(down.clone(), across.clone()),
                };
                // SAFETY: the views agree in size, are contiguous as checked, and have the kernel's
                // number of rows.
                unsafe { self.dots[down.len() - 1](&mut job) };
            }
        }
        finish.epilogue.inspect(|epilogue| epilogue.apply(out));
    }
}
