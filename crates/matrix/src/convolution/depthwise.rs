//! Depthwise convolution, alone or together with the convolution that makes its input.
//!
//! In an inverted residual block that input is several times larger than the block's own, and falls
//! out of the cache. So a *pair* computes each of its rows just before the filters reach it, and
//! keeps only the last few, in a ring.

use std::ops::Range;

use firesteel_ir::{DType, Size};
use smallvec::SmallVec;

use super::forward::{Arguments, Convolution};
use super::images::Machine;
use super::{Geometry, divide};
use crate::Routine;
use crate::call::Call;
use crate::epilogue::BLOCK_BYTES;
use crate::kernels::Slide;
use crate::parallel::{Serial, grid, part, spread, threads_for};
use crate::scratch::{LINE, Scratch};
use crate::view::ViewMut;

/// A tap of a depthwise filter needs a load, so it costs about as much as this many multiply-adds
/// of a product.
pub const TAP_WORK: usize = 4;

/// The position of the second convolution's images among the arguments of a pair.
const SECOND: usize = 9;

/// A smaller input stays in the cache anyway, and shorter rows make poor products.
const FEWEST_PAIRED_ELEMENTS: usize = 256 << 10;
const FEWEST_PAIRED_COLS: usize = 24;

/// Threads compute the rows at the edges of their parts twice, so a part has at least this many.
const FEWEST_PAIRED_ROWS: usize = 4;

/// What computes the input of a depthwise convolution.
pub struct Producer<'a> {
    /// The input's own memory, by row, column and channel. Each thread has its ring there.
    rings: ViewMut<'a, 3>,
    /// Computes some channels of one row, which is counted through all the images.
    compute: &'a dyn Fn(usize, Range<usize>, ViewMut<2>),
    /// The cost of all rows, in multiply-adds.
    work: usize,
}

/// See [`crate::find_pair`].
pub fn pair(call: &Call) -> Option<Box<dyn Routine>> {
    let [first, second] = [Arguments::packed(call, 0)?, Arguments::packed(call, SECOND)?];
    let [_, tap_rows, _, inputs, _] = call.hints(1)?;
    let between = call.meta(SECOND)?;
    let sizes @ [.., cols] = call.hints::<4>(SECOND)?;
    let suits = first.geometry.groups == 1
        && second.is_packed_depthwise(call, SECOND)
        && (tap_rows == 1 || inputs < super::winograd::FEWEST_CHANNELS)
        && sizes.iter().product::<usize>() >= FEWEST_PAIRED_ELEMENTS
        && cols >= FEWEST_PAIRED_COLS
        && between.sizes[1..].iter().all(|size| size.surely_ge(&Size::ONE))
        && crate::row_length("convolution", between).is_some();
    let out = call.output(0).filter(|_| suits)?;
    call.routine(DType::F32, 5, move |tensors, kernels, threads| {
        let out = second.geometry.images(tensors.write(out));
        if out.is_empty() {
            return;
        }
        let (between, epilogue) = tensors.intermediate(second.images);
        let between = first.geometry.images(between);
        let [_, rows, cols, channels] = between.sizes();
        let first = first.bind(tensors, (kernels, threads), between.sizes(), epilogue.as_ref());
        let second =
            second.bind(tensors, (kernels, threads), out.sizes(), tensors.epilogue.as_ref());
        let between = between.flatten(3).expect("it is dense and channels-last");
        let run = |batch: Range<usize>, out: ViewMut<2>| {
            let (second, out) = second.of_images(batch.clone(), out);
            let (first, memory) = first.of_images(batch.clone(), between);
            first.with_matrices(&|windows, filters| {
                let depth = windows.sizes()[1];
                let compute = &|row: usize, channels: Range<usize>, to: ViewMut<2>| {
                    let windows = windows.narrow(0, row * cols..(row + 1) * cols);
                    let filters = filters.block(0..depth, channels.clone());
                    first.product(windows, filters, channels, to).run(kernels, &Serial);
                };
                let work = first.product(windows, filters, 0..channels, memory).work();
                let rings = between.narrow(0, 0..memory.sizes()[0]);
                let rings = rings.reshape([batch.len() * rows, cols, channels]);
                second.depthwise(out, Some(&Producer { rings, compute, work }));
            });
        };
        second.machine.write_as_matrix(out, 3, &|out| first.batches().for_each(|it| run(it, out)));
    })
}

impl Convolution<'_> {
    /// `pixels` has a row for each pixel. With a `producer`, the images are not read.
    pub fn depthwise(&self, pixels: ViewMut<2>, producer: Option<&Producer>) {
        let Self { machine: machine @ Machine { kernels, threads }, .. } = *self;
        let Geometry { stride, padding, dilation, .. } = self.geometry;
        let [for_images, for_bias]: &mut [Scratch; 2] = &mut Default::default();
        let images = machine.padded(self.images, [0, 0], true, for_images);
        let [_, height, width, _] = images.sizes();
        let [batch, rows, cols, channels] = self.out_sizes;
        let [_, _, tap_rows, tap_cols] = self.filters.sizes();
        let bias = self.bias.map(|bias| {
            if bias.is_contiguous_along(1) {
                return bias.at([0]);
            }
            let copy = for_bias.view([1, channels]);
            kernels.copy(bias, copy);
            copy.view().at([0])
        });
        let slide = Slide::new([width, cols], tap_cols, [stride[1], padding[1], dilation[1]]);
        let reach = (tap_rows - 1) * dilation[0] + 1;
        let ring_rows = reach.min(height);

        let work = batch * rows * cols * channels * tap_rows * tap_cols * TAP_WORK;
        let count = threads_for(work + producer.map_or(0, |it| it.work), threads);
        let strips = channels.div_ceil(LINE);
        let [down, across] = match producer {
            Some(_) => {
                let most = (batch * rows / FEWEST_PAIRED_ROWS).min(batch * height / ring_rows);
                grid(count, [most, strips])
            }
            None => divide(count, [batch * rows * cols, channels], [batch * rows, strips]),
        };
        let task = |index: usize| {
            let own = part(channels, LINE, across, index % across);
            let own_rows = part(batch * rows, 1, down, index / across);
            let mut scratch = Scratch::default();
            let weights = self.filters.strips(kernels, [own.clone(), 0..1], &mut scratch);
            let weights = weights.permute([1, 0, 2, 3, 4]).at::<1, 4>([0]);
            let bias = bias.map(|bias| bias.narrow(0, own.clone()));
            let slot = |row: usize| index / across * ring_rows + row % ring_rows;
            let mut produced = 0;
            let mut finished = own_rows.start;
            for out_row in own_rows.clone() {
                let (image, top) = (out_row / rows, out_row % rows * stride[0]);
                if let Some(producer) = producer {
                    let clip =
                        |row: usize| image * height + row.saturating_sub(padding[0]).min(height);
                    for row in produced.max(clip(top))..clip(top + reach) {
                        let to = producer.rings.at([slot(row)]).narrow(1, own.clone());
                        (producer.compute)(row, own.clone(), to);
                        produced = row + 1;
                    }
                }
                let before =
                    |edge: usize| edge.saturating_sub(top).div_ceil(dilation[0]).min(tap_rows);
                let taps = before(padding[0])..before(padding[0] + height);
                let line = |tap: usize| {
                    let row = top + tap * dilation[0] - padding[0];
                    let line = match producer {
                        Some(producer) => producer.rings.view().at([slot(image * height + row)]),
                        None => images.at([image, row]),
                    };
                    line.narrow(1, own.clone())
                };
                let lines: SmallVec<[_; 8]> = taps.clone().map(line).collect();
                let block = |rows: Range<usize>| {
                    pixels.block(rows.start * cols..rows.end * cols, own.clone())
                };
                let done = out_row + 1;
                kernels.depthwise(
                    &lines,
                    &slide,
                    (weights.narrow(1, taps), bias),
                    block(out_row..done),
                );
                let bytes = (done - finished) * cols * own.len() * size_of::<f32>();
                if let Some(epilogue) = self.epilogue
                    && (done == own_rows.end || bytes >= BLOCK_BYTES)
                {
                    epilogue.apply(block(std::mem::replace(&mut finished, done)..done));
                }
            }
        };
        // SAFETY: each part writes its own channels of its own rows, and of its own ring.
        unsafe { spread(threads, down * across, &task) }
    }
}
