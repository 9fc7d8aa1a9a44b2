//! The microkernel of depthwise convolution, which computes one row of pixels. It is vectorised
//! over channels, and skips the taps that fall in the padding.

use std::ops::Range;

use super::vector::Single;
use super::{Kernels, prefetch};
use crate::scratch::LINE;
use crate::view::{View, ViewMut};

/// How many output pixels share each load of the weights.
const PIXELS: usize = 7;

/// How a filter slides along a row of pixels.
pub struct Slide {
    /// The pixels in a row of the input.
    width: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    /// For each column of taps, the output pixels for which it lies inside the input.
    spans: Vec<Range<usize>>,
}

impl Slide {
    pub fn new([width, out_width]: [usize; 2], taps: usize, options: [usize; 3]) -> Self {
        let [stride, padding, dilation] = options;
        let span = |tap: usize| {
            let before =
                |edge: usize| edge.saturating_sub(tap * dilation).div_ceil(stride).min(out_width);
            before(padding)..before(padding + width)
        };
        Slide { width, stride, padding, dilation, spans: (0..taps).map(span).collect() }
    }
}

/// The job for one row of output pixels. See [`Kernels::depthwise`].
#[derive(Clone, Copy)]
pub struct Depthwise<'a> {
    lines: &'a [View<'a, 2>],
    slide: &'a Slide,
    weights: View<'a, 4>,
    bias: Option<View<'a, 1>>,
    out: ViewMut<'a, 2>,
}

/// Adds the terms of up to [`PIXELS`] pixels from `first` on, for `lanes` channels from `channel` on.
#[inline(always)]
unsafe fn add_any<V: Single>(
    job: &Depthwise,
    [first, channel, lanes]: [usize; 3],
    sums: &mut [V; PIXELS],
) {
    let Depthwise { lines, slide, weights, .. } = *job;
    for (row, line) in lines.iter().enumerate() {
        for (tap, span) in slide.spans.iter().enumerate() {
            let weight = V::load(weight_address(weights, [row, tap, channel]));
            for pixel in 0..PIXELS {
                if span.contains(&(first + pixel)) {
                    let col = (first + pixel) * slide.stride + tap * slide.dilation - slide.padding;
                    let value = V::load_first(line.address(col, channel), lanes);
                    sums[pixel] = value.mul_add(weight, sums[pixel]);
                }
            }
        }
    }
}

/// As [`add_any`], for no dilation. Each input is loaded only once.
#[inline(always)]
unsafe fn add_sliding<V: Single, const TAPS: usize, const STRIDE: usize, const WHOLE: bool>(
    job: &Depthwise,
    [first, channel, lanes]: [usize; 3],
    sums: &mut [V; PIXELS],
) {
    let Depthwise { lines, slide, weights, .. } = *job;
    let start = (first * STRIDE).wrapping_sub(slide.padding);
    for (row, line) in lines.iter().enumerate() {
        let mut factors = [V::zero(); TAPS];
        for tap in 0..TAPS {
            factors[tap] = V::load(weight_address(weights, [row, tap, channel]));
        }
        let step = line.strides()[0];
        let mut from = line.first().wrapping_add(start.wrapping_mul(step)).wrapping_add(channel);
        macro_rules! add_inputs {
            ($($input:literal)*) => {$(
                if $input < (PIXELS - 1) * STRIDE + TAPS && start.wrapping_add($input) < slide.width {
                    let value = if WHOLE { V::load(from) } else { V::load_first(from, lanes) };
                    for pixel in 0..PIXELS {
                        let tap = usize::wrapping_sub($input, pixel * STRIDE);
                        if tap < TAPS {
                            sums[pixel] = value.mul_add(factors[tap], sums[pixel]);
                        }
                    }
                }
                from = from.wrapping_add(step);
            )*};
        }
        // The compiler would not unroll a loop this long.
        const { assert!((PIXELS - 1) * STRIDE + TAPS <= 17) };
        add_inputs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
        let _ = from;
    }
}

#[inline(always)]
fn weight_address(weights: View<4>, [row, tap, channel]: [usize; 3]) -> *const f32 {
    let [strip_step, row_step, tap_step, _] = weights.strides();
    let offset = channel / LINE * strip_step + row * row_step + tap * tap_step + channel % LINE;
    weights.first().wrapping_add(offset)
}

/// With `TAPS` of zero, it serves any filter. If `WHOLE`, `channels` are whole vectors.
#[inline(always)]
unsafe fn run_channels<V: Single, const TAPS: usize, const STRIDE: usize, const WHOLE: bool>(
    job: &Depthwise,
    channels: Range<usize>,
) {
    let Depthwise { bias, out, .. } = *job;
    let pixels = out.sizes()[0];
    for first in (0..pixels).step_by(PIXELS) {
        for channel in channels.clone().step_by(V::LANES) {
            let lanes = if WHOLE { V::LANES } else { (channels.end - channel).min(V::LANES) };
            let mut sums = [V::zero(); PIXELS];
            if let Some(bias) = bias {
                sums = [V::load_first(bias.first().add(channel), lanes); PIXELS];
            }
            if TAPS == 0 {
                add_any(job, [first, channel, lanes], &mut sums);
            } else {
                add_sliding::<V, TAPS, STRIDE, WHOLE>(job, [first, channel, lanes], &mut sums);
            }
            let mut to = out.address(first, channel);
            for pixel in 0..PIXELS {
                if first + pixel < pixels {
                    prefetch(to.wrapping_add(PIXELS * out.strides()[0]).cast());
                    sums[pixel].store_first(to, lanes);
                }
                to = to.wrapping_add(out.strides()[0]);
            }
        }
    }
}

#[inline(always)]
unsafe fn run_sliding<V: Single, const TAPS: usize, const STRIDE: usize>(job: &Depthwise) {
    let channels = job.out.sizes()[1];
    let whole = channels - channels % V::LANES;
    run_channels::<V, TAPS, STRIDE, true>(job, 0..whole);
    run_channels::<V, TAPS, STRIDE, false>(job, whole..channels);
}

#[inline(always)]
pub unsafe fn depthwise<V: Single>(job: &mut Depthwise) {
    let job = &{ *job };
    match (job.slide.spans.len(), job.slide.stride, job.slide.dilation) {
        (3, 1, 1) => run_sliding::<V, 3, 1>(job),
        (3, 2, 1) => run_sliding::<V, 3, 2>(job),
        (5, 1, 1) => run_sliding::<V, 5, 1>(job),
        (5, 2, 1) => run_sliding::<V, 5, 2>(job),
        (7, 1, 1) => run_sliding::<V, 7, 1>(job),
        _ => run_channels::<V, 0, 0, false>(job, 0..job.out.sizes()[1]),
    }
}

impl Kernels {
    /// Convolves each channel with a filter of its own. `lines` has the row of the input under each
    /// row of taps. They and `out` are indexed by pixel and channel, and `weights` by strip, row,
    /// column and channel within the strip.
    pub fn depthwise(
        &self,
        lines: &[View<2>],
        slide: &Slide,
        (weights, bias): (View<4>, Option<View<1>>),
        out: ViewMut<2>,
    ) {
        let [pixels, channels] = out.sizes();
        let fits = |line: &View<2>| {
            line.sizes() == [slide.width, channels]
                && line.strides() == lines[0].strides()
                && line.is_contiguous_along(1)
        };
        assert!(lines.iter().all(fits) && slide.spans.iter().all(|span| span.end <= pixels));
        assert!(weights.sizes() == [channels.div_ceil(LINE), lines.len(), slide.spans.len(), LINE]);
        assert!(bias.is_none_or(|bias| bias.sizes() == [channels] && bias.is_contiguous_along(0)));
        assert!(weights.is_contiguous_along(3) && out.is_contiguous_along(1));
        // SAFETY: the sizes agree, channels are contiguous, and the spans keep each tap inside its
        // line.
        unsafe { (self.depthwise)(&mut Depthwise { lines, slide, weights, bias, out }) }
    }
}
