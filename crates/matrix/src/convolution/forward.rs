//! The forward convolution, and the choice of its method. The general, or *direct*, method is an
//! implicit GEMM: it multiplies the images' windows by the filters, reading the windows through
//! tables of offsets instead of an im2col copy. Depthwise convolution has a kernel of its own.

use std::ops::Range;

use firesteel_ir::DType;

use super::images::Machine;
use super::{Geometry, offsets};
use crate::Routine;
use crate::call::Call;
use crate::epilogue::BoundEpilogue;
use crate::kernels::DEPTHWISE_PIXELS;
use crate::parallel::{even_length, for_each, part, pieces, threads_for};
use crate::product::Product;
use crate::scratch::{LINE, Scratch, pitch, table};
use crate::view::{Gathered, View, ViewMut};

/// A tap of a depthwise filter needs a load, so it costs about as much as this many multiply-adds
/// of a product.
pub const TAP_WORK: usize = 4;

/// How many image elements are padded at a time, so that a large batch needs no large copy.
pub const PADDED_AT_ONCE: usize = 1 << 20;

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    if call.meta(0)?.rank() == 5 {
        return super::volumes::forward(call);
    }
    let images = call.input(0)?;
    let filters = call.input(1)?;
    let bias = call.input(2);
    let out = call.output(0)?;
    let geometry = Geometry::parse(call, 1, 3)?;
    let depthwise = geometry.is_depthwise(call, 1);
    if !depthwise
        && !geometry.suits_products(call, [call.meta(0)?, call.results.first()?.as_ref()?], 1)
    {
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
            epilogue: tensors.epilogue.as_ref(),
            out_sizes: out.sizes(),
        };
        let method = if depthwise { Convolution::depthwise } else { Convolution::by_products };
        convolution.machine.write_as_matrix(out, 3, &|out| method(&convolution, out));
    })
}

#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    pub machine: Machine<'a>,
    pub geometry: Geometry,
    pub images: View<'a, 4>,
    pub filters: View<'a, 4>,
    /// Whether the filters are rotated by 180°, as for a transposed convolution.
    pub flipped: bool,
    /// A single row, with an element for each output channel.
    pub bias: Option<View<'a, 2>>,
    pub epilogue: Option<&'a BoundEpilogue<'a>>,
    pub out_sizes: [usize; 4],
}

impl Convolution<'_> {
    /// Runs the best method that is based on matrix products. `out` has a row for each pixel and a
    /// column for each channel.
    pub fn by_products(&self, out: ViewMut<2>) {
        if self.geometry.transposed {
            self.transposed(out);
        } else if self.by_winograd(out) {
            self.finish(out);
        } else {
            self.by_windows(out);
        }
    }

    /// Runs the epilogue over the whole result, for methods that finish no block before their end.
    pub fn finish(&self, out: ViewMut<2>) {
        self.epilogue.inspect(|epilogue| epilogue.apply_afterwards(out, self.machine.threads));
    }

    /// The direct method, run on a few images at a time.
    pub fn by_windows(&self, out: ViewMut<2>) {
        let [batch, rows, cols, channels] = self.out_sizes;
        let image = &self.images.sizes()[1..];
        let at_once = (PADDED_AT_ONCE / image.iter().product::<usize>().max(1)).max(1);
        for some in pieces(0..batch, even_length(batch, at_once, 1)) {
            let images = self.images.narrow(0, some.clone());
            let out_sizes = [some.len(), rows, cols, channels];
            let out = out.narrow(0, some.start * rows * cols..some.end * rows * cols);
            Convolution { images, out_sizes, ..*self }.multiply_windows(out);
        }
    }

    fn multiply_windows(&self, out: ViewMut<2>) {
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
            None => (
                machine.read_as_matrix(filters.permute([0, 2, 3, 1]), 1, for_filters),
                plane,
                channels,
            ),
        };
        let mut taps = table(outer.len() * inner.len());
        outer.iter().for_each(|outer| taps.extend(inner.iter().map(|inner| outer + inner)));
        // The windows of a 1x1 filter are the pixels themselves, and need no table.
        let pixels =
            images.flatten(3).filter(|_| [rows, cols] == [1, 1] && geometry.stride == [1, 1]);
        let window_offsets = match pixels {
            Some(_) => Vec::new(),
            None => geometry.window_offsets(images.strides(), self.out_sizes),
        };
        for group in 0..geometry.groups {
            let channels = group * inputs..(group + 1) * inputs;
            let windows = match pixels {
                Some(pixels) => pixels.narrow(1, channels).into(),
                None => Gathered::new(images.narrow(3, channels), &window_offsets, &taps),
            };
            let own = part(outputs, 1, geometry.groups, group);
            let product = Product::new(
                windows,
                filters.narrow(0, own.clone()).transposed(),
                out.narrow(1, own.clone()),
            );
            let product =
                product.plus(1.0, self.bias.map(|bias| bias.narrow(1, own))).then(self.epilogue);
            product.run(machine.kernels, machine.threads);
        }
    }

    /// Depthwise convolution. It makes no padded copy of the images, and skips the taps that would
    /// fall in the padding.
    fn depthwise(&self, pixels: ViewMut<2>) {
        let Self { machine: machine @ Machine { kernels, threads }, geometry, .. } = *self;
        let [for_images, for_weights, for_bias]: &mut [Scratch; 3] = &mut Default::default();
        let images = machine.padded(self.images, [0, 0], true, for_images);
        let out = pixels.unflatten(self.out_sizes);
        let [batch, rows, cols, channels] = self.out_sizes;
        let [_, _, tap_rows, tap_cols] = self.filters.sizes();

        let weights =
            for_weights.view([1, tap_rows, tap_cols, pitch(channels)]).narrow(3, 0..channels);
        kernels.copy_all(self.filters.permute([1, 2, 3, 0]), weights);
        let bias = for_bias.view([1, channels]);
        kernels.copy(self.bias.unwrap_or(View::filled(&0.0, [1, channels])), bias);

        let runs = |dim: usize, outputs: Range<usize>| {
            Run::all(&geometry, dim, outputs, images.sizes()[1 + dim], [tap_rows, tap_cols][dim])
        };
        let across = runs(1, 0..cols);
        let bands = rows.div_ceil(DEPTHWISE_PIXELS);
        // Channels are divided too, if there are fewer bands than threads.
        let work = DEPTHWISE_PIXELS * cols * channels * tap_rows * tap_cols * TAP_WORK;
        let count = threads_for(batch * bands * work, threads);
        let parts = if batch * bands >= count { 1 } else { count.min(channels.div_ceil(LINE)) };
        let task = |item: usize| {
            let own = part(channels, LINE, parts, item / (batch * bands));
            let item = item % (batch * bands);
            let images = images.narrow(3, own.clone());
            let (weights, out) = (weights.narrow(3, own.clone()), out.narrow(3, own.clone()));
            let bias = bias.narrow(1, own.clone());
            let image = item / bands;
            let top = item % bands * DEPTHWISE_PIXELS;
            let bottom = rows.min(top + DEPTHWISE_PIXELS);
            for down in &runs(0, top..bottom) {
                for across in &across {
                    kernels.depthwise(
                        images
                            .at([image])
                            .narrow(0, down.inputs.clone())
                            .narrow(1, across.inputs.clone()),
                        [geometry.stride, geometry.dilation],
                        weights
                            .view()
                            .at([0])
                            .narrow(0, down.taps.clone())
                            .narrow(1, across.taps.clone()),
                        bias.view().at([0]),
                        out.at([image])
                            .narrow(0, down.outputs.clone())
                            .narrow(1, across.outputs.clone()),
                    );
                }
            }
            let band = (image * rows + top) * cols..(image * rows + bottom) * cols;
            self.epilogue.inspect(|epilogue| epilogue.apply(pixels.block(band, own)));
        };
        // SAFETY: each item writes its own channels of one band of rows of one image.
        unsafe { for_each(threads, parts * batch * bands, work / parts, &task) }
    }
}

/// Consecutive outputs along one dimension for which the same `taps` fall inside the image and not
/// in the padding.
struct Run {
    outputs: Range<usize>,
    taps: Range<usize>,
    /// The input positions from the first output's first such tap to the end of the image.
    inputs: Range<usize>,
}

impl Run {
    /// Cuts `outputs` into runs, for images of `size` and filters of `taps` along `dim`.
    fn all(
        geometry: &Geometry,
        dim: usize,
        outputs: Range<usize>,
        size: usize,
        taps: usize,
    ) -> Vec<Run> {
        let stride = geometry.stride[dim];
        let padding = geometry.padding[dim];
        let dilation = geometry.dilation[dim];
        let mut runs: Vec<Run> = Vec::new();
        for output in outputs {
            let before =
                |padded: usize| padded.saturating_sub(output * stride).div_ceil(dilation).min(taps);
            let taps = before(padding)..before(padding + size);
            match runs.last_mut() {
                Some(run) if run.taps == taps => run.outputs.end += 1,
                _ => {
                    let first =
                        (output * stride + taps.start * dilation).saturating_sub(padding).min(size);
                    runs.push(Run { outputs: output..output + 1, taps, inputs: first..size });
                }
            }
        }
        runs
    }
}
