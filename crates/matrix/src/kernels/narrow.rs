//! Microkernels that read *narrow* numbers, which are 16-bit floats and 8-bit integers, as `f32`.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use firesteel_ir::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vector::{MAX_LANES, Single};
use super::{Kernels, prefetch, prefetch_pages};
use crate::elements::Elements;
use crate::view::{View, ViewMut};

/// Dot products take their terms this many at a time.
pub const CHUNK: usize = 32;

/// How far ahead of a dot product its weights are prefetched, at least.
const PREFETCH_BYTES: usize = 4096;

trait Source: Copy {
    fn widened(self) -> f32;

    /// The compiler turns this loop into vector instructions.
    #[inline(always)]
    unsafe fn load<V: Single>(from: *const Self) -> V {
        let mut lanes = [0.0; MAX_LANES];
        for lane in 0..V::LANES {
            lanes[lane] = (*from.add(lane)).widened();
        }
        V::load(lanes.as_ptr())
    }
}

macro_rules! sources {
    ($($type:ty $(: $load:ident)?),*) => {
        $(impl Source for $type {
            #[inline(always)]
            fn widened(self) -> f32 {
                self.into()
            }

            $(#[inline(always)]
            unsafe fn load<V: Single>(from: *const Self) -> V {
                V::$load(from.cast())
            })?
        })*
    };
}

sources!(i8, u8, f16: load_f16, bf16: load_bf16, f32: load);

/// Gives quantised integers their values: `(integer - zero) * scale`. The matrices have a row for
/// each row of integers, and a column for each `group` of them.
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    pub zeros: View<'a, 2>,
    pub scales: View<'a, 2>,
    /// A multiple of [`CHUNK`].
    pub group: usize,
    /// The position of the first integer in its whole row. A multiple of [`CHUNK`].
    pub start: usize,
}

impl Affine<'_> {
    fn covers(&self, [rows, cols]: [usize; 2]) -> bool {
        let fits = |[own_rows, groups]: [usize; 2]| {
            own_rows == rows && groups * self.group >= self.start + cols
        };
        self.group.is_multiple_of(CHUNK)
            && self.start.is_multiple_of(CHUNK)
            && fits(self.zeros.sizes())
            && fits(self.scales.sizes())
    }
}

/// The job of widening `from` into `to`. Their sizes are equal, and the rows of `to` are
/// contiguous.
pub struct Widen<'a> {
    from: Elements<'a>,
    affine: Option<Affine<'a>>,
    to: ViewMut<'a, 2>,
}

#[inline(always)]
pub unsafe fn widen<V: Single>(job: &mut Widen) {
    match job.from.dtype {
        DType::I8 => widen_from::<V, i8>(job),
        DType::U8 => widen_from::<V, u8>(job),
        DType::F16 => widen_from::<V, f16>(job),
        DType::BF16 => widen_from::<V, bf16>(job),
        _ => widen_from::<V, f32>(job),
    }
}

#[inline(always)]
unsafe fn widen_from<V: Single, S: Source>(job: &mut Widen) {
    let Widen { from, affine, to } = *job;
    let from = from.typed::<S>();
    let [rows, cols] = to.sizes();
    let whole = if from.strides()[1] == 1 { cols - cols % V::LANES } else { 0 };
    let ahead = from.strides()[0] * rows.min(8);
    for row in 0..rows {
        let to = to.address(row, 0);
        for col in (0..whole).step_by(V::LANES) {
            let from = from.address(row, 0).add(col);
            prefetch(from.wrapping_add(ahead).cast());
            S::load::<V>(from).store(to.add(col));
        }
        for col in whole..cols {
            *to.add(col) = (*from.address(row, col)).widened();
        }
        let Some(Affine { zeros, scales, group, start }) = affine else { continue };
        let (mut col, mut index) = (0, start / group);
        while col < cols {
            let zero = V::splat(*zeros.address(row, index));
            let scale = V::splat(*scales.address(row, index));
            index += 1;
            while col < cols.min(index * group - start) {
                let count = (cols - col).min(V::LANES);
                V::load_first(to.add(col), count)
                    .sub(zero)
                    .mul(scale)
                    .store_first(to.add(col), count);
                col += V::LANES;
            }
        }
    }
}

/// The job for `out = alpha * left @ weights.T + beta * out`. All rows are contiguous, and those of
/// the operands are whole chunks. Without `beta`, `out` is not read.
pub struct NarrowDots<'a> {
    left: View<'a, 2>,
    weights: Elements<'a>,
    affine: Option<Affine<'a>>,
    alpha: f32,
    beta: Option<f32>,
    out: ViewMut<'a, 2>,
}

#[inline(always)]
pub unsafe fn dots<V: Single, const ROWS: usize>(job: &mut NarrowDots) {
    match (job.weights.dtype, job.affine.is_some()) {
        (DType::I8, true) => dots_from::<V, i8, ROWS, true>(job),
        (DType::U8, true) => dots_from::<V, u8, ROWS, true>(job),
        (DType::I8, false) => dots_from::<V, i8, ROWS, false>(job),
        (DType::U8, false) => dots_from::<V, u8, ROWS, false>(job),
        (DType::F16, _) => dots_from::<V, f16, ROWS, false>(job),
        _ => dots_from::<V, bf16, ROWS, false>(job),
    }
}

#[inline(always)]
unsafe fn dots_from<V: Single, S: Source, const ROWS: usize, const AFFINE: bool>(job: &NarrowDots) {
    let NarrowDots { left, weights, affine, alpha, beta, out } = *job;
    let weights = weights.typed::<S>();
    let [cols, depth] = weights.sizes();
    let Affine { zeros, scales, group, start } =
        affine.unwrap_or(Affine { zeros: left, scales: left, group: depth, start: 0 });
    // If the weights are adjacent, prefetch them as one sequential stream, which memory serves
    // fastest.
    let step = weights.strides()[0];
    let (pace, spacing) = if step == depth { (4, CHUNK) } else { (1, step) };
    let ahead = (4 * step).max(PREFETCH_BYTES / size_of::<S>());
    for first in (0..cols).step_by(4) {
        let count = (cols - first).min(4);
        let next = weights.address(first, 0).wrapping_add(ahead);
        if step == depth {
            prefetch_pages(weights.address(first, 0).cast(), 4 * depth * size_of::<S>());
        }
        let mut own = [first; 4];
        for col in 0..4 {
            own[col] += col.min(count - 1);
        }
        let mut sums = [[V::zero(); 4]; ROWS];
        let (mut index, mut end) = (start / group, group - start % group);
        for at in (0..depth).step_by(CHUNK) {
            if AFFINE && at == end {
                (index, end) = (index + 1, end + group);
            }
            for col in 0..4 {
                prefetch(next.wrapping_add(at * pace + col * spacing).cast());
                let from = weights.address(own[col], 0).add(at);
                let zero =
                    if AFFINE { V::splat(*zeros.address(own[col], index)) } else { V::zero() };
                let mut partial = [V::zero(); ROWS];
                for vector in 0..CHUNK / V::LANES {
                    let mut weight = S::load::<V>(from.add(vector * V::LANES));
                    if AFFINE {
                        weight = weight.sub(zero);
                    }
                    for row in 0..ROWS {
                        let factor = V::load(left.address(row, 0).add(at + vector * V::LANES));
                        let sum = if AFFINE { &mut partial[row] } else { &mut sums[row][col] };
                        *sum = factor.mul_add(weight, *sum);
                    }
                }
                if AFFINE {
                    let scale = V::splat(*scales.address(own[col], index));
                    for row in 0..ROWS {
                        sums[row][col] = partial[row].mul_add(scale, sums[row][col]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            let out = out.address(row, 0).add(first);
            let mut results = V::sums(sums[row]).mul(V::splat(alpha));
            if let Some(beta) = beta {
                results = V::load_first(out, count).mul_add(V::splat(beta), results);
            }
            let mut lanes = [0.0; MAX_LANES];
            results.store(lanes.as_mut_ptr());
            // A masked store is slow on some processors.
            if count == 4 {
                out.copy_from_nonoverlapping(lanes.as_ptr(), 4);
            } else {
                results.store_first(out, count);
            }
        }
    }
}

impl Kernels {
    /// `from` holds narrow numbers, or `f32`.
    pub fn widen(&self, from: Elements, affine: Option<Affine>, to: ViewMut<2>) {
        assert!(from.sizes() == to.sizes() && to.is_contiguous_along(1));
        assert!(affine.is_none_or(|affine| affine.covers(from.sizes())));
        // SAFETY: the sizes agree and the rows of `to` are contiguous, as just checked.
        unsafe { (self.widen)(&mut Widen { from, affine, to }) }
    }

    /// See [`NarrowDots`]. Only integers may have an `affine`.
    pub fn multiply_narrow(
        &self,
        left: View<2>,
        (weights, affine): (Elements, Option<Affine>),
        (alpha, beta): (f32, Option<f32>),
        out: ViewMut<2>,
    ) {
        let ([rows, depth], cols) = (left.sizes(), out.sizes()[1]);
        assert!(weights.sizes() == [cols, depth] && rows == out.sizes()[0]);
        assert!(depth > 0 && depth.is_multiple_of(CHUNK));
        assert!(left.is_contiguous_along(1) && weights.is_contiguous_along(1));
        assert!(out.is_contiguous_along(1) && affine.is_none_or(|it| it.covers([cols, depth])));
        for rows in crate::parallel::pieces(0..rows, self.narrow_dots.len()) {
            let kernel = self.narrow_dots[rows.len() - 1];
            let (left, out) = (left.narrow(0, rows.clone()), out.narrow(0, rows));
            // SAFETY: the sizes and layouts have been checked, and the kernel is for these rows.
            unsafe { kernel(&mut NarrowDots { left, weights, affine, alpha, beta, out }) }
        }
    }

    pub fn round(&self, dtype: DType, from: View<2>, to: ViewMut<2, u16>) {
        let [rows, cols] = to.sizes();
        assert!(
            from.sizes() == [rows, cols]
                && from.is_contiguous_along(1)
                && to.is_contiguous_along(1)
                && cols > 0
        );
        for row in 0..rows {
            // SAFETY: both rows are contiguous and of this length, and having different dtypes they
            // do not overlap.
            unsafe {
                let from = from_raw_parts(from.address(row, 0), cols);
                let to = to.address(row, 0);
                match dtype {
                    DType::F16 => {
                        from_raw_parts_mut(to.cast::<f16>(), cols).convert_from_f32_slice(from)
                    }
                    _ => from_raw_parts_mut(to.cast::<bf16>(), cols).convert_from_f32_slice(from),
                }
            }
        }
    }
}
