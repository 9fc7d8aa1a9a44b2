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

/// Computes up to [`PIXELS`] pixels from `first` on, for the `lanes` channels from `channel` on.
#[inline(always)]
unsafe fn block<V: Single, const IS_WHOLE: bool>(
    job: &Depthwise,
    first: usize,
    channel: usize,
    lanes: usize,
) {
    let Depthwise { lines, slide, weights, bias, out } = *job;
    let [strip_step, row_step, col_step, _] = weights.strides();
    let weights = weights.first().wrapping_add(channel / LINE * strip_step + channel % LINE);
    let pixel_step = if let Some(line) = lines.first() { line.strides()[0] } else { 0 };
    let step = slide.stride * pixel_step;
    let start = match bias {
        Some(bias) => V::load_first(bias.first().add(channel), lanes),
        None => V::zero(),
    };
    let mut sums = [start; PIXELS];
    for (tap, span) in slide.spans.iter().enumerate() {
        let pixel = (first * slide.stride + tap * slide.dilation).wrapping_sub(slide.padding);
        let offset = pixel.wrapping_mul(pixel_step).wrapping_add(channel);
        macro_rules! add_terms {
            ($is_inside:expr) => {
                for (row, line) in lines.iter().enumerate() {
                    let weight = V::load(weights.add(row * row_step + tap * col_step));
                    for pixel in 0..PIXELS {
                        if $is_inside || span.contains(&(first + pixel)) {
                            let from = line.first().wrapping_add(offset).wrapping_add(pixel * step);
                            let value =
                                if IS_WHOLE { V::load(from) } else { V::load_first(from, lanes) };
                            sums[pixel] = value.mul_add(weight, sums[pixel]);
                        }
                    }
                }
            };
        }
        if span.start <= first && first + PIXELS <= span.end {
            add_terms!(true);
        } else {
            add_terms!(false);
        }
    }
    for pixel in 0..PIXELS {
        if first + pixel < out.sizes()[0] {
            let to = out.address(first + pixel, channel);
            prefetch(to.wrapping_add(PIXELS * out.strides()[0]).cast());
            if IS_WHOLE { sums[pixel].store(to) } else { sums[pixel].store_first(to, lanes) }
        }
    }
}

#[inline(always)]
pub unsafe fn depthwise<V: Single>(job: &mut Depthwise) {
    let job = *job;
    let [pixels, channels] = job.out.sizes();
    let stride = job.slide.stride;
    // The other rows were read for the last row of the result.
    let new_lines = &job.lines[job.lines.len().saturating_sub(stride)..];
    for first in (0..pixels).step_by(PIXELS) {
        for channel in (0..channels).step_by(V::LANES) {
            for line in if channel.is_multiple_of(LINE) { new_lines } else { &[] } {
                for pixel in (first + PIXELS) * stride..(first + 2 * PIXELS) * stride {
                    prefetch(line.address(pixel, channel).cast());
                }
            }
            if channel + V::LANES <= channels {
                block::<V, true>(&job, first, channel, V::LANES);
            } else {
                block::<V, false>(&job, first, channel, channels - channel);
            }
        }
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
