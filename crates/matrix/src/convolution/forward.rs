//! Convolution as a product of the images' windows, which are never gathered, with the filters as they lie.

use firesteel_ir::DType;

use super::images::Machine;
use super::{FEWEST_CHANNELS, Geometry, offsets};
use crate::Routine;
use crate::call::Call;
use crate::kernels::Depthwise;
use crate::parallel::{for_each, part};
use crate::product::Product;
use crate::scratch::{Scratch, pitch};
use crate::view::{Gathered, View, ViewMut};

/// A tap of a depthwise filter needs a load, so it costs about as much as this many multiply-adds of a product.
const TAP_WORK: usize = 4;

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    let (images, filters, bias, out) = (call.input(0)?, call.input(1)?, call.input(2), call.output(0)?);
    let geometry = Geometry::parse(call, 1, 3)?;
    let sizes = &call.meta(1)?.sizes;
    let depthwise = geometry.groups >= FEWEST_CHANNELS && sizes[0].is(geometry.groups as i64) && sizes[1].is(1);
    if !depthwise && !geometry.suits_products(call, call.results.first()?.as_ref()?, 1) {
        return None;
    }
    call.routine(DType::F32, 4, move |tensors, kernels, threads| {
        let out = geometry.images(tensors.write(out));
        if out.is_empty() {
            return;
        }
        let convolution = Convolution {
            machine: Machine { kernels, threads },
            geometry,
            images: geometry.images(tensors.read(images)),
            filters: geometry.filters(tensors.read(filters)),
            flipped: false,
            bias: bias.map(|bias| tensors.read(bias)),
            out_sizes: out.sizes(),
        };
        convolution.machine.write_as_matrix(out, 3, &|out| {
            if depthwise {
                convolution.depthwise(out);
            } else if !convolution.by_winograd(out) {
                convolution.by_windows(out);
            }
        });
    })
}

pub struct Convolution<'a> {
    pub machine: Machine<'a>,
    pub geometry: Geometry,
    pub images: View<'a, 4>,
    pub filters: View<'a, 4>,
    /// Whether the filters are turned by half a circle, as for the gradient of the images.
    pub flipped: bool,
    /// One row.
    pub bias: Option<View<'a, 2>>,
    pub out_sizes: [usize; 4],
}

impl Convolution<'_> {
    pub fn by_windows(&self, out: ViewMut<2>) {
        let Self { machine, geometry, filters, .. } = *self;
        let [for_images, for_filters]: &mut [Scratch; 2] = &mut Default::default();
        let images = machine.padded(self.images, geometry.padding, false, for_images);
        let [outputs, inputs, rows, cols] = filters.sizes();
        let [channel_step, row_step, col_step] = geometry.tap_steps(images.strides());
        // The taps are listed in the order in which the filters hold them.
        let mut plane = offsets([1, rows, cols], [0, row_step, col_step]);
        if self.flipped {
            plane.reverse();
        }
        let channels = offsets([1, 1, inputs], [0, 0, channel_step]);
        let (filters, outer, inner) = match filters.flatten(1) {
            Some(contiguous) => (contiguous, channels, plane),
            None => (machine.read_as_matrix(filters.permute([0, 2, 3, 1]), 1, for_filters), plane, channels),
        };
        let mut taps = Vec::with_capacity(outer.len() * inner.len());
        outer.iter().for_each(|outer| taps.extend(inner.iter().map(|inner| outer + inner)));
        let corners = geometry.corners(images.strides(), self.out_sizes);
        for group in 0..geometry.groups {
            let windows = Gathered::new(images.narrow(3, group * inputs..(group + 1) * inputs), &corners, &taps);
            let own = part(outputs, 1, geometry.groups, group);
            let product =
                Product::new(windows, filters.narrow(0, own.clone()).transposed(), out.narrow(1, own.clone()));
            product.plus(1.0, self.bias.map(|bias| bias.narrow(1, own))).run(machine.kernels, machine.threads);
        }
    }

    /// For filters of one channel each, which read the images where they lie.
    fn depthwise(&self, out: ViewMut<2>) {
        let Self { machine: machine @ Machine { kernels, threads }, geometry, .. } = *self;
        let [for_images, for_weights, for_bias]: &mut [Scratch; 3] = &mut Default::default();
        let (images, out) = (machine.padded(self.images, [0, 0], true, for_images), out.unflatten(self.out_sizes));
        let ([batch, rows, cols, channels], [_, _, tap_rows, tap_cols]) = (self.out_sizes, self.filters.sizes());

        let weights = for_weights.view([1, tap_rows, tap_cols, pitch(channels)]).narrow(3, 0..channels);
        kernels.copy_all(self.filters.permute([1, 2, 3, 0]), weights);
        let bias = for_bias.view([1, channels]);
        kernels.copy(self.bias.unwrap_or(View::filled(&0.0, [1, channels])), bias);

        // The taps of an output position that miss the padding, and where the first of them falls.
        let inside = |dim: usize, position: usize| {
            let (start, dilation) = (position * geometry.stride[dim], geometry.dilation[dim]);
            let (size, padding) = (images.sizes()[1 + dim], geometry.padding[dim]);
            let reaching =
                |padded: usize| padded.saturating_sub(start).div_ceil(dilation).min([tap_rows, tap_cols][dim]);
            let taps = reaching(padding)..reaching(padding + size);
            ((start + taps.start * dilation).saturating_sub(padding).min(size)..size, taps)
        };
        let columns: Vec<_> = (0..cols).map(|col| (col, inside(1, col))).collect();
        let runs: Vec<_> = columns
            .chunk_by(|(_, a), (_, b)| a.1 == b.1)
            .map(|run| (run[0].0..run[0].0 + run.len(), &run[0].1))
            .collect();
        let task = |item: usize| {
            let (image, row) = (item / rows, item % rows);
            let (image_rows, tap_rows) = inside(0, row);
            for (cols, (image_cols, tap_cols)) in &runs {
                kernels.depthwise(Depthwise {
                    image: images.at([image]).narrow(0, image_rows.clone()).narrow(1, image_cols.clone()),
                    stride: geometry.stride[1],
                    dilation: geometry.dilation,
                    weights: weights.view().at([0]).narrow(0, tap_rows.clone()).narrow(1, tap_cols.clone()),
                    bias: bias.view().at([0]),
                    out: out.at([image, row]).narrow(0, cols.clone()),
                });
            }
        };
        // SAFETY: each item writes one row of one image.
        unsafe { for_each(threads, batch * rows, cols * channels * tap_rows * tap_cols * TAP_WORK, &task) }
    }
}
