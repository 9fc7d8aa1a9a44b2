//! Loops over the taps of a convolution's window, with channels in the lanes.

use super::Kernels;
use super::transfer::load_columns;
use super::vector::Single;
use crate::view::{View, ViewMut};

/// The pixels that share each load of the weights.
const PIXELS: usize = 7;

/// A run of output pixels in one row, all of whose taps lie within the image.
#[derive(Clone, Copy)]
pub struct Depthwise<'a> {
    /// By row, column and channel, from the first tap of the first pixel on.
    pub image: View<'a, 3>,
    /// Along the row.
    pub stride: usize,
    pub dilation: [usize; 2],
    /// By row, column and channel.
    pub weights: View<'a, 3>,
    pub bias: View<'a, 1>,
    /// By pixel and channel.
    pub out: ViewMut<'a, 2>,
}

#[inline(always)]
unsafe fn depthwise_pixels<V: Single, const COUNT: usize>(job: &Depthwise, first: usize) {
    let Depthwise { image, stride, dilation, weights, bias, out } = *job;
    let ([rows, cols, channels], [weight_row, weight_col, _]) = (weights.sizes(), weights.strides());
    let [image_row, image_col, _] = image.strides();
    let corner = image.first().wrapping_add(first * stride * image_col);
    for channel in (0..channels).step_by(V::LANES) {
        let count = (channels - channel).min(V::LANES);
        let mut sums = [V::load_first(bias.first().add(channel), count); COUNT];
        for row in 0..rows {
            for col in 0..cols {
                let weight = V::load_first(weights.first().add(row * weight_row + col * weight_col + channel), count);
                let tap = corner.add(row * dilation[0] * image_row + col * dilation[1] * image_col + channel);
                for pixel in 0..COUNT {
                    sums[pixel] =
                        V::load_first(tap.add(pixel * stride * image_col), count).mul_add(weight, sums[pixel]);
                }
            }
        }
        for pixel in 0..COUNT {
            sums[pixel].store_first(out.address(first + pixel, channel), count);
        }
    }
}

#[inline(always)]
pub unsafe fn depthwise<V: Single>(job: &mut Depthwise) {
    let (job, mut first) = (*job, 0);
    loop {
        match job.out.sizes()[0] - first {
            0 => return,
            1 | 2 => depthwise_pixels::<V, 1>(&job, take(&mut first, 1)),
            3..PIXELS => depthwise_pixels::<V, 3>(&job, take(&mut first, 3)),
            _ => depthwise_pixels::<V, PIXELS>(&job, take(&mut first, PIXELS)),
        }
    }
}

fn take(next: &mut usize, count: usize) -> usize {
    std::mem::replace(next, *next + count)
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
    /// Convolves each channel with a filter of its own.
    pub fn depthwise(&self, mut job: Depthwise) {
        let Depthwise { image, stride, dilation, weights, bias, out } = job;
        let ([pixels, channels], [rows, cols, _]) = (out.sizes(), weights.sizes());
        assert!([image.sizes()[2], weights.sizes()[2], bias.sizes()[0]] == [channels; 3] && pixels > 0);
        assert!(image.runs_along(2) && weights.runs_along(2) && bias.runs_along(0) && out.runs_along(1));
        if !weights.is_empty() {
            assert!((rows - 1) * dilation[0] < image.sizes()[0]);
            assert!((pixels - 1) * stride + (cols - 1) * dilation[1] < image.sizes()[1]);
        }
        // SAFETY: the last tap of the last pixel lies within the image, and channels are contiguous.
        unsafe { (self.depthwise)(&mut job) }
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
