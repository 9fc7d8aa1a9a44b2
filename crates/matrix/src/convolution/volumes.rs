//! 3-D convolution, one slice of the result at a time. Volumes are indexed here by batch, slice,
//! row, column and channel.

use firesteel_ir::DType;

use super::forward::PADDED_AT_ONCE;
use super::images::Machine;
use super::offsets;
use crate::Routine;
use crate::call::Call;
use crate::epilogue::BoundEpilogue;
use crate::parallel::{Serial, even_length, for_each, pieces};
use crate::product::Product;
use crate::scratch::Scratch;
use crate::view::{Gathered, View, ViewMut};

/// The rows of the result in one item of work hold about this many pixels.
const BAND_PIXELS: usize = 768;

/// With fewer output channels most lanes idle, which matters once a filter has this many taps.
const FEWEST_CHANNELS: usize = 8;
const MANY_TAPS: usize = 128;

#[derive(Clone, Copy)]
struct Options {
    stride: [usize; 3],
    padding: [usize; 3],
    dilation: [usize; 3],
}

struct Volumes<'a> {
    machine: Machine<'a>,
    options: Options,
    /// The sizes of a filter along slices, rows and columns.
    window: [usize; 3],
    /// A row for each position in a filter and each input channel, and a column for each output.
    filters: View<'a, 2>,
    bias: Option<View<'a, 2>>,
    epilogue: Option<&'a BoundEpilogue<'a>>,
}

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    let (volumes, filters, bias, out) =
        (call.input(0)?, call.input(1)?, call.input(2), call.output(0)?);
    let options =
        Options { stride: call.triple(3)?, padding: call.triple(4)?, dilation: call.triple(5)? };
    let is_transposed = call.flag(6)?;
    let sizes = call.meta(1)?.sizes.iter().map(|size| usize::try_from(size.as_const()?).ok());
    let sizes: [usize; 5] = sizes.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    let order = if is_transposed { [2, 3, 4, 0, 1] } else { [2, 3, 4, 1, 0] };
    let packed_sizes @ [slices, rows, cols, inputs, outputs] = order.map(|dim| sizes[dim]);
    let window = [slices, rows, cols];
    let is_tiling = (options.stride, options.padding, options.dilation, call.triple(7)?)
        == (window, [0; 3], [1; 3], [0; 3]);
    let is_too_thin = call.processor.has_aten
        && outputs < FEWEST_CHANNELS
        && slices * rows * cols * inputs >= MANY_TAPS;
    if call.number(8)? != 1.0 || is_transposed && !is_tiling || is_too_thin || sizes.contains(&0) {
        return None;
    }
    call.routine(DType::F32, 5, move |tensors, kernels, threads| {
        let volumes = tensors.read::<5, f32>(volumes).permute([0, 2, 3, 4, 1]);
        let out = tensors.write::<5, f32>(out).permute([0, 2, 3, 4, 1]);
        let filters = tensors.read::<5, f32>(filters).permute(order);
        let mut scratch = Scratch::default();
        let packed = scratch.view(packed_sizes);
        (0..slices).for_each(|slice| kernels.copy_all(filters.at([slice]), packed.at([slice])));
        let work = Volumes {
            machine: Machine { kernels, threads },
            options,
            window,
            filters: packed.view().flatten(4).expect("scratch is dense"),
            bias: bias.map(|bias| tensors.read(bias)),
            epilogue: tensors.epilogue.as_ref(),
        };
        let method = if is_transposed { Volumes::by_tiles } else { Volumes::by_windows };
        for sample in (0..out.sizes()[0]).filter(|_| !out.is_empty()) {
            method(&work, volumes.at([sample]), out.at([sample]));
        }
    })
}

impl Volumes<'_> {
    /// Rows and columns are padded in a copy of a few slices. Taps in the padding of slices are
    /// skipped.
    fn by_windows(&self, volume: View<4>, out: ViewMut<4>) {
        let Self { machine, window, options: Options { stride, padding, dilation }, .. } = *self;
        let [depth, height, width, inputs] = volume.sizes();
        let [slices, rows, cols, _] = out.sizes();
        let at_once = (PADDED_AT_ONCE / (height * width * inputs).max(1)).max(4 * window[0]);
        let mut scratch = Scratch::default();
        for some in pieces(0..slices, even_length(slices, at_once, 1)) {
            let clip = |padded: usize| padded.saturating_sub(padding[0]).min(depth);
            let first = clip(some.start * stride[0]);
            let end = clip((some.end - 1) * stride[0] + (window[0] - 1) * dilation[0] + 1);
            let slab = volume.narrow(0, first..end);
            let slab = machine.padded(slab, [padding[1], padding[2]], false, &mut scratch);
            let steps = slab.strides();
            let mut taps = Vec::new();
            for tap in offsets(window, [0, 1, 2].map(|dim| steps[dim] * dilation[dim])) {
                taps.extend((0..inputs).map(|input| tap + input * steps[3]));
            }
            let plane = taps.len() / window[0];
            let band = even_length(rows, BAND_PIXELS.div_ceil(cols), 1);
            let bands = rows.div_ceil(band);
            let pixels = offsets([1, rows, cols], [0, steps[1] * stride[1], steps[2] * stride[2]]);
            machine.write_as_matrix(out.narrow(0, some.clone()), 3, &|out| {
                let task = |item: usize| {
                    let (slice, top) = (item / bands, item % bands * band);
                    let own = top * cols..rows.min(top + band) * cols;
                    let origin = (some.start + slice) * stride[0];
                    let taps_before =
                        |at: usize| at.saturating_sub(origin).div_ceil(dilation[0]).min(window[0]);
                    let inside = taps_before(padding[0])..taps_before(padding[0] + depth);
                    let start = clip(origin + inside.start * dilation[0]).clamp(first, end);
                    let source = slab.narrow(0, start - first..end - first);
                    let windows =
                        Gathered::new(source, &pixels[own.clone()], &taps[..inside.len() * plane]);
                    let filters = self.filters.narrow(0, inside.start * plane..inside.end * plane);
                    let out = out.narrow(0, slice * pixels.len()..(slice + 1) * pixels.len());
                    let product = Product::new(windows, filters, out.narrow(0, own));
                    product.plus(1.0, self.bias).then(self.epilogue).run(machine.kernels, &Serial);
                };
                let work = band * cols * self.filters.sizes().iter().product::<usize>();
                // SAFETY: each item writes one band of rows of one slice.
                unsafe { for_each(machine.threads, some.len() * bands, work, &task) }
            });
        }
    }

    /// A transposed convolution in which each pixel of the input makes a tile of its own.
    fn by_tiles(&self, volume: View<4>, out: ViewMut<4>) {
        let Self { machine, window: [slices, rows, cols], .. } = *self;
        let [depth, height, width, inputs] = volume.sizes();
        machine.write_as_matrix(out, 3, &|out| {
            let task = |line: usize| {
                let (slice, row) = (line / (height * rows), line % (height * rows));
                let pixels: View<2> = volume.at([slice / slices, row / rows]);
                let out = out.narrow(0, line * width * cols..(line + 1) * width * cols);
                for col in 0..cols {
                    let tap = (slice % slices * rows + row % rows) * cols + col;
                    let filters = self.filters.narrow(0, tap * inputs..(tap + 1) * inputs);
                    let product = Product::new(pixels, filters, out.stepped(0, col, width, cols));
                    product.plus(1.0, self.bias).run(machine.kernels, &Serial);
                }
                self.epilogue.inspect(|epilogue| epilogue.apply(out));
            };
            let work = width * cols * inputs * out.sizes()[1];
            // SAFETY: each item writes one row of one slice.
            unsafe { for_each(machine.threads, depth * slices * height * rows, work, &task) }
        });
    }
}
