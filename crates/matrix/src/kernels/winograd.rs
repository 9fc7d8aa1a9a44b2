//! The transforms of Winograd's F(2x2, 3x3), with channels in the lanes.
//!
//! Each maps a square of vectors to another by applying one small matrix down its columns and then along its rows.

use super::Kernels;
use super::vector::Single;
use crate::view::{View, ViewMut};

#[derive(Clone, Copy)]
pub enum Square<'a> {
    /// 4x4 pixels to 4x4 points. The pixels that are given start at this row and column, and the rest are zero.
    Patch([usize; 2]),
    /// 3x3 taps to 4x4 points.
    Filter { flipped: bool },
    /// 4x4 points to as many of 2x2 pixels as there is room for, plus a bias.
    Result(Option<View<'a, 1>>),
}

/// Squares are indexed by row, column and channel.
pub struct Transform<'a> {
    square: Square<'a>,
    from: View<'a, 3>,
    to: ViewMut<'a, 3>,
    finite: bool,
}

/// One of the three matrices, which differ in shape, applied to a line of vectors.
#[inline(always)]
unsafe fn apply<V: Single, const IN: usize, const OUT: usize>(line: [V; IN]) -> [V; 4] {
    let (a, b, c, d) = (line[0], line[1], line[2], line[IN - 1]);
    match (IN, OUT) {
        (4, 4) => [a.sub(c), b.add(c), c.sub(b), b.sub(d)],
        (3, 4) => {
            let ends = a.add(c).mul(V::splat(0.5));
            [a, b.mul_add(V::splat(0.5), ends), b.mul_add(V::splat(-0.5), ends), c]
        }
        _ => [a.add(b).add(c), b.sub(c).sub(d), a, a],
    }
}

/// Transforms a square of `IN` to one of `OUT`. `start` and `bias` are as in [`Square`].
#[inline(always)]
unsafe fn both_ways<V: Single, const IN: usize, const OUT: usize>(
    job: &mut Transform,
    start: Option<[usize; 2]>,
    flipped: bool,
    bias: Option<View<1>>,
) {
    let Transform { from, to, .. } = *job;
    let ([rows, cols, channels], [from_row, from_col, _]) = (from.sizes(), from.strides());
    let ([to_rows, to_cols, _], [to_row, to_col, _]) = (to.sizes(), to.strides());
    let (zero, [top, left]) = (V::splat(0.0), start.unwrap_or([0, 0]));
    // It stays zero unless it meets an infinity or a NaN.
    let mut probe = zero;
    for at in (0..channels).step_by(V::LANES) {
        let (from, to, count) = (from.first().wrapping_add(at), to.first().add(at), (channels - at).min(V::LANES));
        let mut halfway = [[zero; IN]; OUT];
        for col in 0..IN {
            let mut column = [zero; IN];
            for row in 0..IN {
                let (down, across) = if flipped {
                    (IN - 1 - row, IN - 1 - col)
                } else {
                    (row.wrapping_sub(top), col.wrapping_sub(left))
                };
                if start.is_none() || down < rows && across < cols {
                    column[row] = V::load_first(from.add(down * from_row + across * from_col), count);
                }
            }
            let column = apply::<V, IN, OUT>(column);
            for row in 0..OUT {
                halfway[row][col] = column[row];
            }
        }
        let bias = if let Some(bias) = bias { V::load_first(bias.first().add(at), count) } else { zero };
        for row in 0..OUT {
            let values = apply::<V, IN, OUT>(halfway[row]);
            for col in 0..OUT {
                let to = to.wrapping_add(row * to_row + col * to_col);
                if OUT == 4 {
                    values[col].store_first(to, count);
                } else if row < to_rows && col < to_cols {
                    probe = values[col].mul_add(zero, probe);
                    values[col].add(bias).store_first(to, count);
                }
            }
        }
    }
    job.finite = OUT == 4 || V::sums([probe; 4]).first_lane() == 0.0;
}

#[inline(always)]
pub unsafe fn transform<V: Single>(job: &mut Transform) {
    match job.square {
        Square::Patch(start) => both_ways::<V, 4, 4>(job, Some(start), false, None),
        Square::Filter { flipped } => both_ways::<V, 3, 4>(job, None, flipped, None),
        Square::Result(bias) => both_ways::<V, 4, 2>(job, None, false, bias),
    }
}

impl Kernels {
    /// Returns false if a [`Square::Result`] is not finite.
    #[inline]
    pub fn transform(&self, square: Square, from: View<3>, to: ViewMut<3>) -> bool {
        let ([rows, cols, channels], [to_rows, to_cols, to_channels]) = (from.sizes(), to.sizes());
        assert!(channels == to_channels && from.runs_along(2) && to.runs_along(2));
        assert!(match square {
            Square::Patch(_) => [to_rows, to_cols] == [4, 4],
            Square::Filter { .. } => [rows, cols, to_rows, to_cols] == [3, 3, 4, 4],
            Square::Result(bias) =>
                [rows, cols] == [4, 4] && bias.is_none_or(|bias| bias.sizes() == [channels] && bias.runs_along(0)),
        });
        let mut job = Transform { square, from, to, finite: true };
        // SAFETY: the squares are whole wherever the kernel does not test their sizes, and channels are contiguous.
        unsafe { (self.transform)(&mut job) };
        job.finite
    }
}
