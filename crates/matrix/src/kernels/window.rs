//! Loops over the taps of a convolution's window, with channels in the lanes.

use super::Kernels;
use super::transfer::load_columns;
use super::vector::Vector;
use crate::view::{Gathered, View, ViewMut};

/// The pixels that share each load of the weights.
const PIXELS: usize = 4;

pub struct Depthwise<'a> {
    /// The first channel, by pixel and tap.
    windows: Gathered<'a>,
    /// By tap and channel, with the bias as one more tap.
    weights: View<'a, 2>,
    /// By pixel and channel.
    out: ViewMut<'a, 2>,
}

#[inline(always)]
pub unsafe fn depthwise<V: Vector>(job: &mut Depthwise) {
    let Depthwise { windows, weights, out } = *job;
    let ([pixels, channels], taps) = (out.sizes(), windows.side(1));
    for first in (0..pixels).step_by(PIXELS) {
        let mut corners = [windows.first(); PIXELS];
        for pixel in 0..PIXELS {
            corners[pixel] = corners[pixel].add(windows.side(0).get((first + pixel).min(pixels - 1)));
        }
        for channel in (0..channels).step_by(V::LANES) {
            let count = (channels - channel).min(V::LANES);
            let mut sums = [V::load_first(weights.address(taps.count(), channel), count); PIXELS];
            for tap in 0..taps.count() {
                let (weight, at) = (V::load_first(weights.address(tap, channel), count), taps.get(tap) + channel);
                for pixel in 0..PIXELS {
                    sums[pixel] = V::load_first(corners[pixel].add(at), count).mul_add(weight, sums[pixel]);
                }
            }
            for pixel in 0..PIXELS {
                sums[pixel].store_first(out.address((first + pixel).min(pixels - 1), channel), count);
            }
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
pub unsafe fn scatter<V: Vector>(job: &mut Scatter) {
    let Scatter { terms, targets, out } = *job;
    let channels = out.sizes()[1];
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
    /// Convolves each channel with a filter of its own. `weights` has a row for each tap, and then the bias.
    ///
    /// # Safety
    /// Each element of `windows` is the first of as many contiguous channels as `out` has columns.
    pub unsafe fn depthwise(&self, windows: Gathered, weights: View<2>, out: ViewMut<2>) {
        let [pixels, taps] = windows.sizes();
        assert!(pixels == out.sizes()[0] && weights.sizes() == [taps + 1, out.sizes()[1]]);
        assert!(weights.runs_along(1) && out.runs_along(1));
        (self.depthwise)(&mut Depthwise { windows, weights, out });
    }

    /// Adds each column of `terms` to the row of `out` that its target names.
    pub fn scatter(&self, terms: View<2>, targets: &[Option<usize>], out: ViewMut<2>) {
        let [pixels, channels] = out.sizes();
        assert!(terms.sizes() == [channels, targets.len()] && terms.runs_along(1) && out.runs_along(1));
        assert!(targets.iter().flatten().all(|&pixel| pixel < pixels));
        // SAFETY: the sizes agree, rows are contiguous, and every target is in range.
        unsafe { (self.scatter)(&mut Scatter { terms, targets, out }) }
    }
}
