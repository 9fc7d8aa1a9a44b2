//! The input, filter and output transforms of Winograd's F(2x2, 3x3), vectorised over channels.
//!
//! Each transform maps one square of vectors to another, by applying a small matrix down the
//! columns and then along the rows. The 4x4 values of the transformed domain are called *points*.

use super::Kernels;
use super::vector::Single;
use crate::scratch::LINE;
use crate::view::{View, ViewMut};

/// A tap that is this many times smaller than another tap of its filter is lost when they are
/// added.
const TAP_RANGE: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

/// An output pixel that is this many times smaller than the points that it is summed from has lost
/// too many digits to cancellation.
const MOST_CANCELLATION: f32 = 512.0;

/// With fewer channels, a pixel can be that small by chance, so cancellation is not checked.
const FEWEST_COMPARED: usize = 8;

/// Which transform of the images to apply.
#[derive(Clone, Copy)]
pub enum Square<'a> {
    /// The input transform, from 4x4 pixels to 4x4 points. The given pixels start at this row and
    /// column of the patch, and the rest are zero padding.
    Patch([usize; 2]),
    /// The output transform, from 4x4 points to 2x2 pixels, plus an optional bias. Pixels that lie
    /// outside the destination are dropped.
    Result(Option<View<'a, 1>>),
}

/// The job for one transform. `from` and `to` are indexed by row, column and channel.
pub struct Transform<'a> {
    square: Square<'a>,
    from: View<'a, 3>,
    to: ViewMut<'a, 3>,
    is_accurate: bool,
}

/// The job for the filter transforms of one strip. See [`Kernels::transform_filters`].
pub struct FilterTransform<'a> {
    from: View<'a, 4>,
    to: ViewMut<'a, 4>,
    flipped: bool,
    margins: ViewMut<'a, 1>,
}

/// Applies a transform's matrix to one row or column of vectors. The shape `(IN, OUT)` selects the
/// transform.
#[inline(always)]
unsafe fn apply<V: Single, const IN: usize, const OUT: usize>(line: [V; IN]) -> [V; 4] {
    let a = line[0];
    let b = line[1];
    let c = line[2];
    let d = line[IN - 1];
    match (IN, OUT) {
        (4, 4) => [a.sub(c), b.add(c), c.sub(b), b.sub(d)],
        (3, 4) => {
            let ends = a.add(c).mul(V::splat(0.5));
            [a, b.mul_add(V::splat(0.5), ends), b.mul_add(V::splat(-0.5), ends), c]
        }
        _ => [a.add(b).add(c), b.sub(c).sub(d), a, a],
    }
}

/// The sum of each vector's lanes.
#[inline(always)]
unsafe fn totals<V: Single>(vectors: [V; 4]) -> [f32; 4] {
    let mut totals = [0.0; 4];
    V::sums(vectors).store_first(totals.as_mut_ptr(), 4);
    totals
}

/// Transforms an `IN` by `IN` square to an `OUT` by `OUT` one. `start` and `bias` are as in
/// [`Square`], and `margins` as in [`Kernels::transform_filters`]. Returns whether the result is accurate.
#[inline(always)]
unsafe fn both_ways<V: Single, const IN: usize, const OUT: usize>(
    (from, to): (View<3>, ViewMut<3>),
    start: Option<[usize; 2]>,
    flipped: bool,
    margins: Option<ViewMut<1>>,
    bias: Option<View<1>>,
) -> bool {
    let [rows, cols, channels] = from.sizes();
    let [from_row, from_col, _] = from.strides();
    let [to_rows, to_cols, _] = to.sizes();
    let [to_row, to_col, _] = to.strides();
    let zero = V::splat(0.0);
    let [top, left] = start.unwrap_or([0, 0]);
    // To detect cancellation in the output transform, sum magnitudes over all channels: those of
    // each pixel, and those of the points in which a large input can cancel. These are the middle
    // point, and the point on each of the pixel's two edges.
    let mut pixels = [zero; 4];
    let mut middle = zero;
    let mut row_edges = [zero; 2];
    let mut col_edges = [zero; 2];
    for at in (0..channels).step_by(V::LANES) {
        let from = from.first().wrapping_add(at);
        let to = to.first().add(at);
        let count = (channels - at).min(V::LANES);
        let mut halfway = [[zero; IN]; OUT];
        let mut least_tap = V::splat(f32::MAX);
        let mut greatest_tap = zero;
        for col in 0..IN {
            let mut column = [zero; IN];
            for row in 0..IN {
                let (down, across) = if flipped {
                    (IN - 1 - row, IN - 1 - col)
                } else {
                    (row.wrapping_sub(top), col.wrapping_sub(left))
                };
                if start.is_none() || down < rows && across < cols {
                    column[row] =
                        V::load_first(from.add(down * from_row + across * from_col), count);
                }
                if IN == 3 {
                    least_tap = least_tap.min(column[row].abs());
                    greatest_tap = greatest_tap.max(column[row].abs());
                }
            }
            if OUT == 2 && col == 1 {
                middle = middle.add(column[1].abs());
                row_edges =
                    [row_edges[0].add(column[0].abs()), row_edges[1].add(column[IN - 1].abs())];
            } else if OUT == 2 && col != 2 {
                col_edges[col / 2] = col_edges[col / 2].add(column[1].abs());
            }
            let column = apply::<V, IN, OUT>(column);
            for row in 0..OUT {
                halfway[row][col] = column[row];
            }
        }
        if let Some(margins) = margins {
            let margin = least_tap.mul(V::splat(TAP_RANGE)).sub(greatest_tap);
            let margins = margins.first().add(at);
            margin.min(V::load_first(margins, count)).store_first(margins, count);
        }
        let bias =
            if let Some(bias) = bias { V::load_first(bias.first().add(at), count) } else { zero };
        for row in 0..OUT {
            let values = apply::<V, IN, OUT>(halfway[row]);
            for col in 0..OUT {
                let to = to.wrapping_add(row * to_row + col * to_col);
                if OUT == 4 {
                    values[col].store_first(to, count);
                } else if row < to_rows && col < to_cols {
                    pixels[2 * row + col] = pixels[2 * row + col].add(values[col].abs());
                    values[col].add(bias).store_first(to, count);
                }
            }
        }
    }
    let mut is_accurate = true;
    if OUT == 2 {
        let mut points = [zero; 4];
        for pixel in 0..4 {
            points[pixel] = middle.add(row_edges[pixel / 2]).add(col_edges[pixel % 2]);
        }
        let pixels = totals(pixels);
        let points = totals(points);
        for pixel in 0..4 {
            let is_written = pixel / 2 < to_rows && pixel % 2 < to_cols;
            let has_cancelled =
                channels >= FEWEST_COMPARED && points[pixel] > pixels[pixel] * MOST_CANCELLATION;
            is_accurate &= !is_written || pixels[pixel].is_finite() && !has_cancelled;
        }
    }
    is_accurate
}

#[inline(always)]
pub unsafe fn transform<V: Single>(job: &mut Transform) {
    let sides = (job.from, job.to);
    job.is_accurate = match job.square {
        Square::Patch(start) => both_ways::<V, 4, 4>(sides, Some(start), false, None, None),
        Square::Result(bias) => both_ways::<V, 4, 2>(sides, None, false, None, bias),
    };
}

#[inline(always)]
pub unsafe fn transform_filters<V: Single>(job: &mut FilterTransform) {
    let FilterTransform { from, to, flipped, margins } = *job;
    for input in 0..from.sizes()[0] {
        let sides = (from.at([input]).narrow(2, 0..LINE), to.at([input]));
        both_ways::<V, 3, 4>(sides, None, flipped, Some(margins), None);
    }
}

impl Kernels {
    /// Applies a transform. Returns false if a [`Square::Result`] is not finite, or has suffered
    /// catastrophic cancellation.
    #[inline]
    pub fn transform(&self, square: Square, from: View<3>, to: ViewMut<3>) -> bool {
        let [rows, cols, channels] = from.sizes();
        let [to_rows, to_cols, to_channels] = to.sizes();
        assert!(
            channels == to_channels && from.is_contiguous_along(2) && to.is_contiguous_along(2)
        );
        assert!(match square {
            Square::Patch(_) => [to_rows, to_cols] == [4, 4],
            Square::Result(bias) => [rows, cols] == [4, 4]
                && bias
                    .is_none_or(|bias| bias.sizes() == [channels] && bias.is_contiguous_along(0)),
        });
        let mut job = Transform { square, from, to, is_accurate: true };
        // SAFETY: the squares have their full size wherever the kernel does not check it, and
        // channels are contiguous.
        unsafe { (self.transform)(&mut job) };
        job.is_accurate
    }

    /// Transforms the 3x3 taps of a strip of filters to 4x4 points. Both are indexed by input, row,
    /// column and output. An output's entry in `margins` turns negative if one of its taps is lost
    /// beside a far larger one, as a zero tap is.
    pub fn transform_filters(
        &self,
        from: View<4>,
        to: ViewMut<4>,
        flipped: bool,
        margins: &mut [f32; LINE],
    ) {
        let inputs = from.sizes()[0];
        assert!(from.sizes() == [inputs, 3, 3, LINE] && to.sizes() == [inputs, 4, 4, LINE]);
        assert!(from.is_contiguous_along(3) && to.is_contiguous_along(3));
        let margins = ViewMut::dense(margins, [LINE]);
        // SAFETY: the sizes agree, and outputs are contiguous.
        unsafe { (self.transform_filters)(&mut FilterTransform { from, to, flipped, margins }) }
    }
}
