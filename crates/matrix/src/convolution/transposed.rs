//! Transposed convolution, which is also the gradient of a convolution with respect to its images.
//!
//! With a stride of 1 it can run as a plain convolution with flipped filters. The general method is
//! a matrix product and then a scatter-add (col2im).

use std::ops::Range;

use firesteel_ir::machine::Threads;

use super::filters::Filters;
use super::forward::Convolution;
use super::{Geometry, STAGED_TAPS};
use crate::parallel::{Serial, even_length, part, pieces, spread, threads_for};
use crate::product::{self, Product};
use crate::scratch::{LINE, Scratch};
use crate::view::{View, ViewMut};

/// The pixels in one staged block, which has [`STAGED_TAPS`] taps.
const STAGED_PIXELS: usize = 132;

/// With fewer input channels than this, scattering the products takes longer than computing them.
const FEWEST_SCATTERED: usize = 64;

impl<'a> Convolution<'a> {
    /// `filters` are the convolution's own, which are never packed.
    pub fn transposed(&self, filters: View<'a, 4>, out: ViewMut<2>) {
        let [inputs, _, rows, cols] = self.filters.sizes();
        match self.reversed(filters) {
            Some(reversed) if reversed.by_winograd(out) => self.finish(out),
            Some(reversed) if inputs < FEWEST_SCATTERED && rows * cols > 1 => {
                reversed.by_windows(out)
            }
            _ => self.by_scattering(filters, out),
        }
    }

    /// The plain convolution with flipped filters that gives the same result. There is one only for
    /// a stride of 1, a single group, and padding within the filter's reach.
    fn reversed(&self, filters: View<'a, 4>) -> Option<Self> {
        let Geometry { stride, padding, dilation, groups, .. } = self.geometry;
        let margin = |dim: usize| {
            (dilation[dim] * (self.filters.sizes()[2 + dim] - 1)).checked_sub(padding[dim])
        };
        let geometry =
            Geometry { padding: [margin(0)?, margin(1)?], transposed: false, ..self.geometry };
        let filters = Filters::Plain(filters.permute([1, 0, 2, 3]));
        (stride == [1, 1] && groups == 1).then_some(Convolution {
            geometry,
            filters,
            flipped: true,
            ..*self
        })
    }

    /// Multiplies each input pixel by the filters, and adds each tap's product to the output pixel
    /// that the tap reaches.
    fn by_scattering(&self, filters: View<4>, out: ViewMut<2>) {
        let Self { machine, geometry: Geometry { stride, padding, groups, .. }, .. } = *self;
        let [for_images, for_filters]: &mut [Scratch; 2] = &mut Default::default();
        let pixels = machine.read_as_matrix(self.images, 3, for_images);
        let filters = machine.read_as_matrix(filters, 1, for_filters);
        let [inputs, outputs, rows, cols] = self.filters.sizes();
        let [batch, ..] = self.out_sizes;
        let taps = rows * cols;
        let bias = self.bias.unwrap_or(View::filled(&0.0, [1, self.out_sizes[3]]));
        let pointwise = taps == 1 && stride == [1, 1] && padding == [0, 0];
        for group in 0..groups {
            let read = part(inputs, 1, groups, group);
            let written = group * outputs..(group + 1) * outputs;
            let pixels = pixels.narrow(1, read.clone());
            let filters = filters.narrow(0, read);
            let bias = bias.narrow(1, written.clone());
            let out = out.narrow(1, written);
            if pointwise {
                let product =
                    Product::new(pixels, filters, out).plus(1.0, self.bias.and(Some(bias)));
                product.then(self.epilogue).run(machine.kernels, machine.threads);
                continue;
            }
            let parts = threads_for(
                product::work([pixels.sizes()[0], inputs / groups, outputs * taps]),
                machine.threads,
            );
            // Threads that divide the images each read all the filters, and the reverse. So divide
            // whichever of the two is larger.
            let by_images = batch >= parts && pixels.sizes()[0] > outputs;
            // If neither can be divided, the threads work together on each product.
            let (parts, threads): (_, &dyn Threads) =
                if by_images || outputs > LINE { (parts, &Serial) } else { (1, machine.threads) };
            let task = |index: usize| {
                let images = if by_images { part(batch, 1, parts, index) } else { 0..batch };
                let channels =
                    if by_images { 0..outputs } else { part(outputs, LINE, parts, index) };
                for channels in pieces(channels, (STAGED_TAPS / taps).max(1).next_multiple_of(LINE))
                {
                    let filters = filters.narrow(1, channels.start * taps..channels.end * taps);
                    let bias = bias.narrow(1, channels.clone());
                    let out = out.narrow(1, channels);
                    self.scatter(images.clone(), [pixels, filters, bias], out, threads);
                }
            };
            // SAFETY: each part writes its own images, or its own channels.
            unsafe { spread(machine.threads, parts, &task) }
        }
        if !pointwise {
            self.finish(out);
        }
    }

    /// Computes the given `images` for the output channels in `out`. `filters` and `bias` hold only
    /// the columns for those channels.
    fn scatter(
        &self,
        images: Range<usize>,
        [pixels, filters, bias]: [View<2>; 3],
        out: ViewMut<2>,
        threads: &dyn Threads,
    ) {
        let kernels = self.machine.kernels;
        let mut scratch = Scratch::default();
        let [_, rows, cols, _] = self.images.sizes();
        let [_, out_rows, out_cols, _] = self.out_sizes;
        let [_, _, tap_rows, tap_cols] = self.filters.sizes();
        let channels = out.sizes()[1];
        let Geometry { stride, padding, dilation, .. } = self.geometry;
        let reached = |dim: usize, position: usize, tap: usize| {
            let padded = position * stride[dim] + tap * dilation[dim];
            padded.checked_sub(padding[dim]).filter(|&reached| reached < [out_rows, out_cols][dim])
        };
        let own =
            out.narrow(0, images.start * out_rows * out_cols..images.end * out_rows * out_cols);
        kernels.copy(bias.broadcast(own.sizes()), own);
        let all = images.start * rows * cols..images.end * rows * cols;
        let mut targets = vec![None; tap_rows * tap_cols];
        for some in pieces(all.clone(), even_length(all.len(), STAGED_PIXELS, 1)) {
            let staged = scratch.view([some.len(), 1, channels, targets.len()]);
            let terms = staged.flatten(1).expect("the dimensions of a dense tensor merge");
            Product::new(pixels.narrow(0, some.clone()), filters, terms).run(kernels, threads);
            for (index, pixel) in some.enumerate() {
                let image = pixel / cols / rows;
                let row = pixel / cols % rows;
                let col = pixel % cols;
                for (tap_row, targets) in targets.chunks_mut(tap_cols).enumerate() {
                    let start =
                        reached(0, row, tap_row).map(|row| (image * out_rows + row) * out_cols);
                    for (tap_col, target) in targets.iter_mut().enumerate() {
                        *target =
                            start.zip(reached(1, col, tap_col)).map(|(start, col)| start + col);
                    }
                }
                kernels.scatter(staged.view().at([index, 0]), &targets, out);
            }
        }
    }
}
