//! The gradients of a convolution.

use std::ops::Range;

use firesteel_ir::DType;

use super::depthwise_backward::DepthwiseGradients;
use super::forward::Convolution;
use super::images::Machine;
use super::{FEWEST_CHANNELS, Geometry, offsets};
use crate::Routine;
use crate::call::Call;
use crate::parallel::{Serial, even_length, part, pieces, spread, threads_for};
use crate::product::{self, Product};
use crate::scratch::{LINE, Scratch};
use crate::view::{Gathered, View, ViewMut};

/// The sides of a block of products that waits in the second-level cache to be put in its place.
const STAGED_TAPS: usize = 576;
const STAGED_PIXELS: usize = 132;
const STAGED_OUTPUTS: usize = 64;

/// With fewer output channels than this, scattering the products takes longer than computing them.
const FEWEST_SCATTERED: usize = 64;

pub fn backward(call: &Call) -> Option<Box<dyn Routine>> {
    let (out_gradient, images, filters) = (call.input(0)?, call.input(1)?, call.input(2)?);
    let (for_images, for_filters, for_bias) = (call.output(0), call.output(1), call.row_major_output(2));
    let geometry = Geometry::parse(call, 2, 4)?;
    let inputs = call.shapes.hint(&call.meta(2)?.sizes[1]) as usize;
    let suits = geometry.suits_products(call, call.meta(0)?, 2) && (geometry.groups == 1 || inputs >= FEWEST_CHANNELS);
    let depthwise = geometry.is_depthwise(call, 2);
    if !(suits || depthwise) || call.output(2).is_some() != for_bias.is_some() {
        return None;
    }
    call.routine(DType::F32, 4, move |tensors, kernels, threads| {
        let machine = Machine { kernels, threads };
        let [scratch, for_channels, for_input]: &mut [Scratch; 3] = &mut Default::default();
        let out_gradient = machine.padded(geometry.images(tensors.read(out_gradient)), [0, 0], depthwise, for_channels);
        let gradients = Gradients {
            machine,
            geometry,
            images: geometry.images(tensors.read(images)),
            filters: geometry.filters(tensors.read(filters)),
            out_sizes: out_gradient.sizes(),
            out_gradient: machine.read_as_matrix(out_gradient, 3, scratch),
        };
        let by_channel =
            depthwise.then_some(DepthwiseGradients { machine, geometry, filters: gradients.filters, out_gradient });
        if let Some(result) = for_images {
            machine.write_as_matrix(geometry.images(tensors.write(result)), 3, &|out| match &by_channel {
                Some(by_channel) => by_channel.of_images(out.unflatten(gradients.images.sizes())),
                None => gradients.of_images(out),
            });
        }
        if let Some(result) = for_filters {
            let out = geometry.filters(tensors.write(result));
            match &by_channel {
                Some(by_channel) => {
                    by_channel.of_filters(machine.padded(gradients.images, [0, 0], true, for_input), out)
                }
                None => machine.write_as_matrix(out, 1, &|out| gradients.of_filters(out)),
            }
        }
        if let Some(result) = for_bias {
            let ones = View::filled(&1.0, [1, gradients.out_gradient.sizes()[0]]);
            Product::new(ones, gradients.out_gradient, tensors.write(result)).run(kernels, threads);
        }
    })
}

struct Gradients<'a> {
    machine: Machine<'a>,
    geometry: Geometry,
    images: View<'a, 4>,
    filters: View<'a, 4>,
    out_sizes: [usize; 4],
    /// By pixel and channel.
    out_gradient: View<'a, 2>,
}

impl Gradients<'_> {
    fn parts(&self) -> usize {
        let [outputs, inputs, rows, cols] = self.filters.sizes();
        let work = product::work([self.out_gradient.sizes()[0], outputs / self.geometry.groups, inputs * rows * cols]);
        threads_for(work, self.machine.threads)
    }

    fn of_images(&self, out: ViewMut<2>) {
        let [outputs, _, rows, cols] = self.filters.sizes();
        match self.reversed() {
            Some(reversed) if reversed.by_winograd(out) => {}
            Some(reversed) if outputs < FEWEST_SCATTERED && rows * cols > 1 => reversed.by_windows(out),
            _ => self.of_images_by_scattering(out),
        }
    }

    /// With a stride of 1, the gradient of the images is itself a convolution.
    fn reversed(&self) -> Option<Convolution<'_>> {
        let Geometry { stride, padding, dilation, groups, .. } = self.geometry;
        let margin = |dim: usize| (dilation[dim] * (self.filters.sizes()[2 + dim] - 1)).checked_sub(padding[dim]);
        let padding = [margin(0)?, margin(1)?];
        (stride == [1, 1] && groups == 1).then(|| Convolution {
            machine: self.machine,
            geometry: Geometry { padding, ..self.geometry },
            epilogue: None,
            images: self.out_gradient.unflatten(self.out_sizes),
            filters: self.filters.permute([1, 0, 2, 3]),
            flipped: true,
            bias: None,
            out_sizes: self.images.sizes(),
        })
    }

    /// Multiplies the output's gradient by the filters, and adds what each tap gets to the pixel that it read.
    fn of_images_by_scattering(&self, out: ViewMut<2>) {
        let (kernels, mut scratch) = (self.machine.kernels, Scratch::default());
        let filters = self.machine.read_as_matrix(self.filters, 1, &mut scratch);
        let ([outputs, inputs, rows, cols], [batch, ..]) = (self.filters.sizes(), self.out_sizes);
        let (taps, groups) = (rows * cols, self.geometry.groups);
        let pointwise = taps == 1 && self.geometry.stride == [1, 1] && self.geometry.padding == [0, 0];
        for group in 0..groups {
            let own = part(outputs, 1, groups, group);
            let (out_gradient, filters) = (self.out_gradient.narrow(1, own.clone()), filters.narrow(0, own));
            let out = out.narrow(1, group * inputs..(group + 1) * inputs);
            if pointwise {
                Product::new(out_gradient, filters, out).run(kernels, self.machine.threads);
                continue;
            }
            // Threads that share out the images each read all the filters, so the larger of the two is shared out.
            let parts = self.parts();
            let by_images = batch >= parts && out_gradient.sizes()[0] > inputs;
            let task = |index: usize| {
                let images = if by_images { part(batch, 1, parts, index) } else { 0..batch };
                let channels = if by_images { 0..inputs } else { part(inputs, LINE, parts, index) };
                for channels in pieces(channels, (STAGED_TAPS / taps).max(1).next_multiple_of(LINE)) {
                    let filters = filters.narrow(1, channels.start * taps..channels.end * taps);
                    self.scatter(images.clone(), out_gradient, filters, out.narrow(1, channels));
                }
            };
            // SAFETY: each part writes its own images, or its own channels.
            unsafe { spread(self.machine.threads, parts, &task) }
        }
    }

    /// The gradient of some images in the channels of `out`, whose columns of the filters are given.
    fn scatter(&self, images: Range<usize>, out_gradient: View<2>, filters: View<2>, out: ViewMut<2>) {
        let (kernels, mut scratch) = (self.machine.kernels, Scratch::default());
        let ([_, rows, cols, _], [_, out_rows, out_cols, _]) = (self.images.sizes(), self.out_sizes);
        let ([_, _, tap_rows, tap_cols], channels) = (self.filters.sizes(), out.sizes()[1]);
        let Geometry { stride, padding, dilation, .. } = self.geometry;
        let source = |dim: usize, position: usize, tap: usize| {
            let padded = position * stride[dim] + tap * dilation[dim];
            padded.checked_sub(padding[dim]).filter(|&source| source < [rows, cols][dim])
        };
        kernels.clear(out.narrow(0, images.start * rows * cols..images.end * rows * cols));
        let pixels = images.start * out_rows * out_cols..images.end * out_rows * out_cols;
        let mut targets = vec![None; tap_rows * tap_cols];
        for pixels in pieces(pixels.clone(), even_length(pixels.len(), STAGED_PIXELS, 1)) {
            let staged = scratch.view([pixels.len(), 1, channels, targets.len()]);
            let terms = staged.flatten(1).expect("the dimensions of a dense tensor merge");
            Product::new(out_gradient.narrow(0, pixels.clone()), filters, terms).run(kernels, &Serial);
            for (index, pixel) in pixels.enumerate() {
                let (image, row, col) = (pixel / out_cols / out_rows, pixel / out_cols % out_rows, pixel % out_cols);
                for (tap_row, targets) in targets.chunks_mut(tap_cols).enumerate() {
                    let start = source(0, row, tap_row).map(|row| (image * rows + row) * cols);
                    for (tap_col, target) in targets.iter_mut().enumerate() {
                        *target = start.zip(source(1, col, tap_col)).map(|(start, col)| start + col);
                    }
                }
                kernels.scatter(staged.view().at([index, 0]), &targets, out);
            }
        }
    }

    /// Multiplies the transposed windows by the output's gradient, and transposes each block into place.
    fn of_filters(&self, out: ViewMut<2>) {
        let (machine, geometry, mut scratch) = (self.machine, self.geometry, Scratch::default());
        let images = machine.padded(self.images, geometry.padding, false, &mut scratch);
        let [outputs, inputs, rows, cols] = self.filters.sizes();
        let taps = offsets([inputs, rows, cols], geometry.tap_steps(images.strides()));
        let corners = geometry.corners(images.strides(), self.out_sizes);
        let (kernels, parts) = (machine.kernels, self.parts());
        for group in 0..geometry.groups {
            let windows = Gathered::new(images.narrow(3, group * inputs..(group + 1) * inputs), &taps, &corners);
            let task = |index: usize| {
                let mut scratch = Scratch::default();
                for outputs in pieces(part(outputs, 1, geometry.groups, group), STAGED_OUTPUTS) {
                    for taps in pieces(part(taps.len(), LINE, parts, index), STAGED_TAPS) {
                        let staged = scratch.view([taps.len(), outputs.len()]);
                        let out_gradient = self.out_gradient.narrow(1, outputs.clone());
                        Product::new(windows.narrow(0, taps.clone()), out_gradient, staged).run(kernels, &Serial);
                        kernels.copy(staged.view().transposed(), out.block(outputs.clone(), taps));
                    }
                }
            };
            // SAFETY: each part writes its own taps.
            unsafe { spread(machine.threads, parts, &task) }
        }
    }
}
