//! The gradients of a depthwise convolution, in which each filter has one channel. They are
//! accumulated for one tap and one output row at a time.

use std::ops::Range;

use super::Geometry;
use super::depthwise::TAP_WORK;
use super::images::Machine;
use crate::parallel::{grid, part, spread, threads_for};
use crate::product::add_partials;
use crate::scratch::{LINE, Scratch, pitch};
use crate::view::{Strided, View, ViewMut};

/// `out_gradient`, and all images that are passed to the methods, must have contiguous channels.
pub struct DepthwiseGradients<'a> {
    pub machine: Machine<'a>,
    pub geometry: Geometry,
    pub filters: View<'a, 4>,
    pub out_gradient: View<'a, 4>,
}

impl DepthwiseGradients<'_> {
    pub fn of_images(&self, out: ViewMut<4>) {
        let kernels = self.machine.kernels;
        let mut scratch = Scratch::default();
        let weights = self.by_tap(1, &mut scratch);
        kernels.copy_all(self.filters.permute([1, 2, 3, 0]), weights);
        let clear = |channels: Range<usize>, image: usize| {
            (0..out.sizes()[1])
                .for_each(|row| kernels.clear(out.at([image, row]).narrow(1, channels.clone())));
        };
        self.for_each_line(
            self.division(),
            out,
            &clear,
            &|gradient, pixels, [_, row, col], channels| {
                kernels.add_scaled(
                    gradient,
                    weights.view().at([0, row, col]).narrow(0, channels),
                    pixels,
                );
            },
        );
    }

    pub fn of_filters(&self, images: View<4>, out: ViewMut<4>) {
        let kernels = self.machine.kernels;
        let [for_partials, for_sums]: &mut [Scratch; 2] = &mut Default::default();
        let division = self.division();
        let partials = self.by_tap(division[1], for_partials);
        kernels.copy_all(View::filled(&0.0, partials.sizes()), partials);
        self.for_each_line(division, images, &|_, _| {}, &|gradient, pixels, tap, channels| {
            kernels.add_products(gradient, pixels, partials.at(tap).narrow(0, channels));
        });
        let sums = self.by_tap(1, for_sums);
        for row in 0..sums.sizes()[1] {
            let terms = partials.view().permute([1, 0, 2, 3]).at([row]);
            add_partials(kernels, self.machine.threads, terms, sums.at([0, row]));
        }
        kernels.copy_all(sums.view(), out.permute([1, 2, 3, 0]));
    }

    /// A scratch buffer with `count` values for each tap and channel. Channels are contiguous.
    fn by_tap<'s>(&self, count: usize, scratch: &'s mut Scratch) -> ViewMut<'s, 4> {
        let [channels, _, rows, cols] = self.filters.sizes();
        scratch.view([count, rows, cols, pitch(channels)]).narrow(3, 0..channels)
    }

    /// Into how many parts the threads divide the channels, and the images.
    fn division(&self) -> [usize; 2] {
        let [batch, rows, cols, channels] = self.out_gradient.sizes();
        let [_, _, tap_rows, tap_cols] = self.filters.sizes();
        let work = batch * rows * cols * channels * tap_rows * tap_cols * TAP_WORK;
        grid(threads_for(work, self.machine.threads), [channels / LINE, batch])
    }

    /// Calls `begin` for each image, and then `line` for each output row and tap. `line` gets that
    /// row of the output's gradient, the pixels of `images` that the tap read for it, and the tap
    /// after the number of the thread's part of the images. Both callbacks get their thread's range
    /// of channels.
    fn for_each_line<'i, Access: Copy>(
        &self,
        [across_parts, slices]: [usize; 2],
        images: Strided<'i, 4, Access>,
        begin: &dyn Fn(Range<usize>, usize),
        line: &impl Fn(View<2>, Strided<'i, 2, Access>, [usize; 3], Range<usize>),
    ) {
        let Geometry { stride, padding, dilation, .. } = self.geometry;
        let [batch, rows, cols, channels] = self.out_gradient.sizes();
        let [_, _, tap_rows, tap_cols] = self.filters.sizes();
        // Along `dim`: the outputs for which `tap` reads a real pixel and not padding, and the
        // pixel that it reads for the first of them.
        let reach = |dim: usize, tap: usize| {
            let before =
                |padded: usize| padded.saturating_sub(tap * dilation[dim]).div_ceil(stride[dim]);
            let [start, end] = [0, images.sizes()[1 + dim]]
                .map(|at| before(padding[dim] + at).min([rows, cols][dim]));
            (start < end)
                .then(|| (start..end, start * stride[dim] + tap * dilation[dim] - padding[dim]))
        };
        let [down, across] = [(0, tap_rows), (1, tap_cols)].map(|(dim, taps)| {
            (0..taps).filter_map(|tap| Some((tap, reach(dim, tap)?))).collect::<Vec<_>>()
        });
        let task = |index: usize| {
            let own = part(channels, LINE, across_parts, index % across_parts);
            let slice = index / across_parts;
            let gradient = self.out_gradient.narrow(3, own.clone());
            let images = images.narrow(3, own.clone());
            for image in part(batch, 1, slices, slice) {
                begin(own.clone(), image);
                for row in 0..rows {
                    for (tap_row, (outputs, first)) in
                        down.iter().filter(|(_, (outputs, _))| outputs.contains(&row))
                    {
                        let pixels = images.at([image, first + (row - outputs.start) * stride[0]]);
                        for (tap_col, (outputs, first)) in &across {
                            let pixels = pixels.stepped(0, *first, outputs.len(), stride[1]);
                            let gradient = gradient.at([image, row]).narrow(0, outputs.clone());
                            line(gradient, pixels, [slice, *tap_row, *tap_col], own.clone());
                        }
                    }
                }
            }
        };
        // SAFETY: each part writes its own channels, of its own images or its own partial sums.
        unsafe { spread(self.machine.threads, across_parts * slices, &task) }
    }
}
