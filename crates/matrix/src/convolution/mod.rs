//! Convolution: the options in one and two dimensions, and the rules for when these routines beat ATen.
//!
//! Images are indexed here by batch, row, column and channel. Filters are indexed by output
//! channel, input channel, row and column, and one position in a filter is a *tap*. Any strides
//! work, but channels-last images and contiguous filters need no copies. A transposed convolution
//! has the filters of the convolution that it is the gradient of, so its input channels come first.

mod backward;
mod depthwise;
mod depthwise_backward;
mod filters;
mod forward;
mod images;
mod transposed;
mod volumes;
mod winograd;

pub use backward::backward;
pub use depthwise::pair;
pub use forward::{forward, forward_packed};

use firesteel_ir::{Size, TensorMeta};

use crate::call::Call;
use crate::parallel::grid;
use crate::scratch::table;
use crate::view::Strided;

/// With fewer channels in a group than this, most lanes would idle.
const FEWEST_CHANNELS: usize = 8;

/// With fewer input channels in a group than this, a transposed convolution has too little to
/// multiply for each pixel.
const FEWEST_TRANSPOSED_INPUTS: usize = 32;

/// Below this many multiply-adds, idle lanes cost less than calling ATen.
const SMALL_CONVOLUTION: usize = 1 << 20;

/// The taps in one staged block of products, which stays in L2 until it is moved into the result.
const STAGED_TAPS: usize = 576;

/// The options of a convolution. Each pair is `[along rows, along columns]`. A 1-D convolution is
/// treated as a 2-D one with a single row.
#[derive(Clone, Copy)]
pub struct Geometry {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
    transposed: bool,
    one_dimensional: bool,
}

impl Geometry {
    /// `filters` is the position of the filters. `first` is the position of the stride, which the
    /// other options follow.
    fn parse(call: &Call, filters: usize, first: usize) -> Option<Self> {
        let meta = call.meta(filters)?;
        let has_weights = meta.sizes.iter().all(|size| size.surely_ge(&1.into()));
        Self::of_options(call, meta.rank().checked_sub(2)?, first).filter(|_| has_weights)
    }

    /// For a convolution over this many `dimensions`. `first` is as for [`Self::parse`].
    fn of_options(call: &Call, dimensions: usize, first: usize) -> Option<Self> {
        let one_dimensional = dimensions == 1;
        let pair = |position: usize, neutral: usize| match (dimensions, &call.counts(position)?[..])
        {
            (1, &[cols]) => Some([neutral, cols]),
            (2, &[both]) => Some([both, both]),
            (2, &[rows, cols]) => Some([rows, cols]),
            _ => None,
        };
        let stride = pair(first, 1)?;
        let padding = pair(first + 1, 0)?;
        let dilation = pair(first + 2, 1)?;
        let transposed = call.flag(first + 3)?;
        let groups = *call.counts(first + 5)?.first()?;
        // If the output padding reaches the stride, the call is not the gradient of any
        // convolution.
        let is_regular = !transposed
            || pair(first + 4, 0)?.iter().zip(&stride).all(|(extra, stride)| extra < stride);
        let geometry = Geometry { stride, padding, dilation, groups, transposed, one_dimensional };
        is_regular.then_some(geometry)
    }

    /// Whether there are many channels, each with a single filter of its own. `filters` is the
    /// position of the filters among the arguments.
    fn is_depthwise(&self, call: &Call, filters: usize) -> bool {
        let has_one_each =
            |meta: &TensorMeta| meta.sizes[0].is(self.groups as i64) && meta.sizes[1].is(1);
        !self.transposed
            && self.groups >= FEWEST_CHANNELS
            && call.meta(filters).is_some_and(has_one_each)
    }

    /// Whether our matrix products beat ATen at convolving `images` to `out`. `filters` is the
    /// position of the filters among the arguments.
    fn suits_products(&self, call: &Call, [images, out]: [&TensorMeta; 2], filters: usize) -> bool {
        let hint = |size: &Size| call.shapes.hint(size) as usize;
        let terms = call.meta(filters).map_or(0, |meta| hint(&Size::product(&meta.sizes[1..])));
        let work = terms * hint(&if self.transposed { images } else { out }.numel());
        let [inputs, outputs] = [images, out].map(|meta| hint(&meta.sizes[1]) / self.groups);
        let is_wide = match self.transposed {
            true => {
                inputs >= FEWEST_TRANSPOSED_INPUTS
                    && (self.groups == 1 || outputs >= FEWEST_CHANNELS)
            }
            // ATen's own kernels for few outputs gain only on 2-D filters over several inputs.
            false => {
                let is_long_row = self.one_dimensional && inputs >= FEWEST_CHANNELS;
                outputs >= FEWEST_CHANNELS
                    || self.groups == 1 && (is_long_row || terms == inputs || inputs == 1)
            }
        };
        is_wide || self.groups == 1 && work <= SMALL_CONVOLUTION || !call.processor.has_aten
    }

    fn images<'a, Access: Copy>(&self, tensor: Strided<'a, 4, Access>) -> Strided<'a, 4, Access> {
        self.filters(tensor).permute([0, 2, 3, 1])
    }

    fn filters<'a, Access: Copy>(&self, tensor: Strided<'a, 4, Access>) -> Strided<'a, 4, Access> {
        if self.one_dimensional { tensor.permute([1, 2, 0, 3]) } else { tensor }
    }

    /// For each output pixel, the offset of its window's first tap in the padded images. It takes
    /// the strides of those images and the sizes of the output.
    fn window_offsets(
        &self,
        [batch_step, row_step, col_step, _]: [usize; 4],
        [batch, rows, cols, _]: [usize; 4],
    ) -> Vec<usize> {
        offsets(
            [batch, rows, cols],
            [batch_step, row_step * self.stride[0], col_step * self.stride[1]],
        )
    }

    /// The strides between a filter's taps in the padded images, along input channels, rows and
    /// columns.
    fn tap_steps(&self, [_, row_step, col_step, channel_step]: [usize; 4]) -> [usize; 3] {
        [channel_step, row_step * self.dilation[0], col_step * self.dilation[1]]
    }
}

/// Divides `threads` between the pixels and the channels of a result, up to the `most` parts of each.
/// Small images are divided by channels, as the products around them are, so that a thread mostly
/// reads what it wrote.
fn divide(threads: usize, [pixels, channels]: [usize; 2], most: [usize; 2]) -> [usize; 2] {
    if 4 * pixels >= channels {
        return grid(threads, most);
    }
    let [across, down] = grid(threads, [most[1], most[0]]);
    [down, across]
}

/// The offset of every index of a 3-D array with these sizes and strides, in row-major order.
fn offsets(sizes: [usize; 3], steps: [usize; 3]) -> Vec<usize> {
    let mut offsets = table(sizes.iter().product());
    for outer in 0..sizes[0] {
        for middle in 0..sizes[1] {
            offsets.extend(
                (0..sizes[2]).map(|inner| outer * steps[0] + middle * steps[1] + inner * steps[2]),
            );
        }
    }
    offsets
}
