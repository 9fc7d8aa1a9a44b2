//! Microkernels for the gradients of depthwise convolution, and the scatter of a transposed
//! convolution. All are vectorised over channels. A *tap* is one position in a filter's window.

use super::Kernels;
use super::transfer::load_columns;
use super::vector::Single;
use crate::view::{View, ViewMut};

/// The job for `out += left * right`, all indexed by pixel and channel. `right` and `out` are a
/// pointer and a row stride. One of the two has a single row, which serves every pixel.
pub struct Accumulation<'a> {
    left: View<'a, 2>,
    right: (*const f32, usize),
    out: (*mut f32, usize),
}

/// Adds `left * right` to `out`. With `SUMS`, `out` has the single row, so the products are summed
/// over pixels. Otherwise `right` has it.
#[inline(always)]
pub unsafe fn accumulate<V: Single, const SUMS: bool>(job: &mut Accumulation) {
    let Accumulation { left, right: (right, right_step), out: (out, out_step) } = *job;
    let [pixels, channels] = left.sizes();
    for channel in (0..channels).step_by(V::LANES) {
        let right = right.add(channel);
        let out = out.add(channel);
        let count = (channels - channel).min(V::LANES);
        let mut sums = [V::zero(); 2];
        let shared = V::load_first(if SUMS { out } else { right }, count);
        for pixel in 0..pixels {
            let factor = V::load_first(left.address(pixel, channel), count);
            if SUMS {
                sums = [
                    sums[1],
                    V::load_first(right.add(pixel * right_step), count).mul_add(factor, sums[0]),
                ];
            } else {
                let out = out.add(pixel * out_step);
                shared.mul_add(factor, V::load_first(out, count)).store_first(out, count);
            }
        }
        if SUMS {
            shared.add(sums[0].add(sums[1])).store_first(out, count);
        }
    }
}

pub struct Scatter<'a> {
    /// By channel and tap.
    terms: View<'a, 2>,
    /// The row of `out` that each tap adds to.
    targets: &'a [Option<usize>],
    /// By pixel and channel.
    out: ViewMut<'a, 2>,
}

#[inline(always)]
pub unsafe fn scatter<V: Single>(job: &mut Scatter) {
    let Scatter { terms, targets, out } = *job;
    let channels = out.sizes()[1];
    if channels <= V::LANES / 2 {
        // Use scalars. Vectors of neighbouring pixels would overlap, and each load would stall on
        // the store before it.
        for tap in 0..targets.len() {
            let Some(pixel) = targets[tap] else { continue };
            for channel in 0..channels {
                *out.address(pixel, channel) += *terms.address(channel, tap);
            }
        }
        return;
    }
    for channel in (0..channels).step_by(V::LANES) {
        let count = (channels - channel).min(V::LANES);
        for (piece, targets) in targets.chunks(V::LANES).enumerate() {
            let from = terms.address(channel, piece * V::LANES);
            let by_tap = load_columns::<V>(from, terms.strides()[0], count, targets.len());
            for (term, target) in by_tap.iter().zip(targets) {
                if let Some(pixel) = *target {
                    let to = out.address(pixel, channel);
                    V::load_first(to, count).add(*term).store_first(to, count);
                }
            }
        }
    }
}

impl Kernels {
    /// `out[i, j] += rows[i, j] * factors[j]`
    pub fn add_scaled(&self, rows: View<2>, factors: View<1>, out: ViewMut<2>) {
        assert!(rows.sizes() == out.sizes() && factors.sizes()[0] == out.sizes()[1]);
        assert!(
            rows.is_contiguous_along(1)
                && factors.is_contiguous_along(0)
                && out.is_contiguous_along(1)
        );
        let mut job = Accumulation {
            left: rows,
            right: (factors.first(), 0),
            out: (out.first(), out.strides()[0]),
        };
        // SAFETY: the sizes agree, and rows are contiguous.
        unsafe { (self.accumulate[0])(&mut job) }
    }

    /// `out[j] += left[i, j] * right[i, j]`, summed over `i`.
    pub fn add_products(&self, left: View<2>, right: View<2>, out: ViewMut<1>) {
        assert!(left.sizes() == right.sizes() && out.sizes()[0] == left.sizes()[1]);
        assert!(
            left.is_contiguous_along(1)
                && right.is_contiguous_along(1)
                && out.is_contiguous_along(0)
        );
        let mut job = Accumulation {
            left,
            right: (right.first(), right.strides()[0]),
            out: (out.first(), 0),
        };
        // SAFETY: the sizes agree, and rows are contiguous.
        unsafe { (self.accumulate[1])(&mut job) }
    }

    /// Adds column `t` of `terms` to row `targets[t]` of `out`. A column with no target is skipped.
    pub fn scatter(&self, terms: View<2>, targets: &[Option<usize>], out: ViewMut<2>) {
        let [pixels, channels] = out.sizes();
        assert!(
            terms.sizes() == [channels, targets.len()]
                && terms.is_contiguous_along(1)
                && out.is_contiguous_along(1)
        );
        assert!(targets.iter().flatten().all(|&pixel| pixel < pixels));
        // SAFETY: the sizes agree, rows are contiguous, and every target is in range.
        unsafe { (self.scatter)(&mut Scatter { terms, targets, out }) }
    }
}
