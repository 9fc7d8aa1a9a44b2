//! The gradients of a convolution. The images' gradient is the opposite (transposed or plain)
//! convolution of the output's gradient. The gradients of the filters and the bias are matrix
//! products. Depthwise convolution has its own method, in `depthwise_backward`.

use firesteel_ir::DType;

use super::depthwise_backward::DepthwiseGradients;
use super::filters::Filters;
use super::forward::Convolution;
use super::images::Machine;
use super::{FEWEST_CHANNELS, Geometry, STAGED_TAPS, offsets};
use crate::Routine;
use crate::call::Call;
use crate::parallel::{Serial, grid, part, pieces, spread, threads_for};
use crate::product::{self, Product};
use crate::scratch::{LINE, Scratch};
use crate::view::{Gathered, View, ViewMut};

/// The output channels in one staged block, which has [`STAGED_TAPS`] taps.
const STAGED_OUTPUTS: usize = 64;

/// A thread with fewer taps than this would spend much of its time packing the output's gradient.
const FEWEST_TAPS: usize = 48;

pub fn backward(call: &Call) -> Option<Box<dyn Routine>> {
    let out_gradient = call.input(0)?;
    let images = call.input(1)?;
    let filters = call.input(2)?;
    let for_images = call.output(0);
    let for_filters = call.output(1);
    let for_bias = call.row_major_output(2);
    let geometry = Geometry::parse(call, 2, 4)?;
    let inputs = call.shapes.hint(&call.meta(2)?.sizes[1]) as usize;
    let suits = geometry.suits_products(call, [call.meta(1)?, call.meta(0)?], 2)
        && (geometry.groups == 1 || inputs >= FEWEST_CHANNELS);
    let depthwise = geometry.is_depthwise(call, 2);
    if !(suits || depthwise) || call.output(2).is_some() != for_bias.is_some() {
        return None;
    }
    call.routine(DType::F32, 4, move |tensors, kernels, threads| {
        let machine = Machine { kernels, threads };
        let [for_matrix, for_channels, for_input]: &mut [Scratch; 3] = &mut Default::default();
        let images = geometry.images(tensors.read(images));
        let filters = geometry.filters(tensors.read(filters));
        let out_gradient = machine.padded(
            geometry.images(tensors.read(out_gradient)),
            [0, 0],
            depthwise,
            for_channels,
        );
        let by_pixel = machine.read_as_matrix(out_gradient, 3, for_matrix);
        let by_channel =
            depthwise.then_some(DepthwiseGradients { machine, geometry, filters, out_gradient });
        let out_gradient = by_pixel.unflatten(out_gradient.sizes());
        if let Some(result) = for_images.filter(|_| !images.is_empty()) {
            let opposite = Convolution {
                machine,
                geometry: Geometry { transposed: !geometry.transposed, ..geometry },
                images: out_gradient,
                filters: Filters::Plain(filters),
                flipped: false,
                bias: None,
                epilogue: None,
                out_sizes: images.sizes(),
            };
            machine.write_as_matrix(geometry.images(tensors.write(result)), 3, &|out| {
                match &by_channel {
                    Some(by_channel) => by_channel.of_images(out.unflatten(images.sizes())),
                    None => opposite.by_products(out),
                }
            });
        }
        if let Some(result) = for_filters {
            let out = geometry.filters(tensors.write(result));
            let sides =
                if geometry.transposed { [out_gradient, images] } else { [images, out_gradient] };
            match &by_channel {
                Some(by_channel) => {
                    by_channel.of_filters(machine.padded(images, [0, 0], true, for_input), out)
                }
                None => machine.write_as_matrix(out, 1, &|out| {
                    of_filters(machine, geometry, sides, filters.sizes(), out)
                }),
            }
        }
        if let Some(result) = for_bias {
            let ones = View::filled(&1.0, [1, by_pixel.sizes()[0]]);
            Product::new(ones, by_pixel, tensors.write(result)).run(kernels, threads);
        }
    })
}

/// The filters' gradient. It multiplies the transposed im2col matrix of `images` by `weights`, and
/// transposes each block into `out`. `weights` has one pixel for each window: in a plain
/// convolution, it is the output's gradient.
fn of_filters(
    machine: Machine,
    geometry: Geometry,
    [images, weights]: [View<4>; 2],
    sizes: [usize; 4],
    out: ViewMut<2>,
) {
    let [for_images, for_weights]: &mut [Scratch; 2] = &mut Default::default();
    let images = machine.padded(images, geometry.padding, false, for_images);
    let [outputs, inputs, rows, cols] = sizes;
    let kernels = machine.kernels;
    let taps = offsets([inputs, rows, cols], geometry.tap_steps(images.strides()));
    let window_offsets = geometry.window_offsets(images.strides(), weights.sizes());
    let weights = machine.read_as_matrix(weights, 3, for_weights);
    let parts = threads_for(
        product::work([window_offsets.len(), outputs / geometry.groups, taps.len()]),
        machine.threads,
    );
    // If the taps are too few for the threads, these also divide the pixels.
    let pixels = window_offsets.len();
    let [across, slices] = grid(parts, [taps.len() / FEWEST_TAPS, pixels]);
    let mut for_partials = Scratch::default();
    let partials = (slices > 1).then(|| for_partials.view([slices, outputs, taps.len()]));
    for group in 0..geometry.groups {
        let windows = Gathered::new(
            images.narrow(3, group * inputs..(group + 1) * inputs),
            &taps,
            &window_offsets,
        );
        let task = |index: usize| {
            let own = part(pixels, 1, slices, index / across);
            let out = partials.map_or(out, |partials| partials.at([index / across]));
            let mut scratch = Scratch::default();
            for outputs in pieces(part(outputs, 1, geometry.groups, group), STAGED_OUTPUTS) {
                for taps in pieces(part(taps.len(), LINE, across, index % across), STAGED_TAPS) {
                    let staged = scratch.view([taps.len(), outputs.len()]);
                    let windows = windows.narrow(0, taps.clone()).narrow(1, own.clone());
                    let weights = weights.block(own.clone(), outputs.clone());
                    Product::new(windows, weights, staged).run(kernels, &Serial);
                    kernels.copy(staged.view().transposed(), out.block(outputs.clone(), taps));
                }
            }
        };
        // SAFETY: each part writes its own taps of its own slice.
        unsafe { spread(machine.threads, across * slices, &task) }
    }
    partials
        .inspect(|partials| product::add_partials(kernels, machine.threads, partials.view(), out));
}
