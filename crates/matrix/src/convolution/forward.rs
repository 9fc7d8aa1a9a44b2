//! Convolution as a product of the images' windows, which are never gathered, with the filters as they lie.

use super::images::Machine;
use super::winograd::Winograd;
use super::{FEWEST_CHANNELS, Geometry, offsets};
use crate::Routine;
use crate::call::Call;
use crate::parallel::{part, spread, threads_for};
use crate::product::Product;
use crate::scratch::Scratch;
use crate::view::{Gathered, View, ViewMut};

/// A tap of a depthwise filter needs a load, so it costs about as much as this many multiply-adds of a product.
const TAP_WORK: usize = 4;

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    let (images, filters, bias, out) = (call.input(0)?, call.input(1)?, call.input(2), call.output(0)?);
    let geometry = Geometry::parse(call, 1, 3)?;
    let sizes = &call.meta(1)?.sizes;
    let depthwise = geometry.groups >= FEWEST_CHANNELS && sizes[0].is(geometry.groups as i64) && sizes[1].is(1);
    if !depthwise && !geometry.has_wide_groups(call, 1) {
        return None;
    }
    call.routine(4, move |tensors, kernels, threads| {
        let out = geometry.images(tensors.write(out));
        if out.is_empty() {
            return;
        }
        let convolution = Convolution {
            machine: Machine { kernels, threads },
            geometry,
            images: geometry.images(tensors.read(images)),
            filters: geometry.filters(tensors.read(filters)),
            bias: bias.map(|bias| tensors.read(bias)),
            out_sizes: out.sizes(),
        };
        let method = if depthwise { Convolution::depthwise } else { Convolution::by_products };
        convolution.machine.write_as_matrix(out, 3, &|out| method(&convolution, out));
    })
}

struct Convolution<'a> {
    machine: Machine<'a>,
    geometry: Geometry,
    images: View<'a, 4>,
    filters: View<'a, 4>,
    /// One row.
    bias: Option<View<'a, 2>>,
    out_sizes: [usize; 4],
}

impl Convolution<'_> {
    fn by_products(&self, out: ViewMut<2>) {
        let Self { machine, geometry, filters, .. } = *self;
        let (bias, padding) = (self.bias.map(|bias| bias.at([0])), geometry.padding);
        let winograd = Winograd {
            images: self.images,
            filters,
            flipped: false,
            padding,
            bias,
            out: out.unflatten(self.out_sizes),
        };
        if winograd.attempt(&geometry, machine) {
            return;
        }
        let [for_images, for_filters]: &mut [Scratch; 2] = &mut Default::default();
        let images = machine.padded(self.images, geometry.padding, false, for_images);
        let [outputs, inputs, rows, cols] = filters.sizes();
        let [channel_step, row_step, col_step] = geometry.tap_steps(images.strides());
        // The taps are listed in the order in which the filters hold them.
        let (filters, taps) = match filters.permute([0, 2, 3, 1]).flatten(1) {
            Some(channels_last) => (channels_last, offsets([rows, cols, inputs], [row_step, col_step, channel_step])),
            None => (
                machine.read_as_matrix(filters, 1, for_filters),
                offsets([inputs, rows, cols], [channel_step, row_step, col_step]),
            ),
        };
        let corners = geometry.corners(images.strides(), self.out_sizes);
        for group in 0..geometry.groups {
            let windows = Gathered::new(images.narrow(3, group * inputs..(group + 1) * inputs), &corners, &taps);
            let own = part(outputs, 1, geometry.groups, group);
            let product =
                Product::new(windows, filters.narrow(0, own.clone()).transposed(), out.narrow(1, own.clone()));
            product.plus(1.0, self.bias.map(|bias| bias.narrow(1, own))).run(machine.kernels, machine.threads);
        }
    }

    fn depthwise(&self, out: ViewMut<2>) {
        let Self { machine, geometry, filters, .. } = *self;
        let [for_images, for_filters, for_weights]: &mut [Scratch; 3] = &mut Default::default();
        let images = machine.padded(self.images, geometry.padding, true, for_images);
        let ([pixels, channels], [_, _, rows, cols]) = (out.sizes(), filters.sizes());
        let taps = offsets([1, rows, cols], geometry.tap_steps(images.strides()));

        let weights = for_weights.matrix(taps.len() + 1, channels);
        let filters = machine.read_as_matrix(filters, 1, for_filters);
        machine.kernels.copy(filters.transposed(), weights.narrow(0, 0..taps.len()));
        let bias = self.bias.unwrap_or(View::filled(&0.0, [1, channels]));
        machine.kernels.copy(bias, weights.narrow(0, taps.len()..taps.len() + 1));

        let corners = geometry.corners(images.strides(), self.out_sizes);
        let windows = Gathered::new(images.narrow(3, 0..1), &corners, &taps);
        assert!(images.runs_along(3) && images.sizes()[3] == channels);
        let (kernels, parts) =
            (machine.kernels, threads_for(pixels * channels * taps.len() * TAP_WORK, machine.threads));
        let task = |index: usize| {
            let own = part(pixels, 1, parts, index);
            // SAFETY: the windows lie in the first channel of the images, which the others follow.
            unsafe { kernels.depthwise(windows.narrow(0, own.clone()), weights.view(), out.narrow(0, own)) }
        };
        // SAFETY: each part writes its own pixels.
        unsafe { spread(machine.threads, parts, &task) }
    }
}
