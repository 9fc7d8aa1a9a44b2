//! The forward convolution, and the choice of its method. The general, or *direct*, method is an
//! implicit GEMM: it multiplies the images' windows by the filters, reading the windows through
//! tables of offsets instead of an im2col copy.

use std::ops::Range;

use firesteel_ir::DType;
use firesteel_ir::machine::Threads;

use super::filters::Filters;
use super::images::Machine;
use super::{Geometry, divide, offsets};
use crate::Routine;
use crate::call::{Call, TensorArgument, Tensors};
use crate::epilogue::BoundEpilogue;
use crate::kernels::{Kernels, Right, TILE_ROWS};
use crate::parallel::{Serial, even_length, part, pieces, spread, threads_for};
use crate::product::Product;
use crate::scratch::{LINE, Scratch, table};
use crate::view::{Gathered, View, ViewMut};

/// How many image elements are padded at a time, so that a large batch needs no large copy.
pub const PADDED_AT_ONCE: usize = 1 << 20;

/// The pixels that go through all groups before the next ones do. Each band packs the filters anew.
const BAND_ROWS: usize = 384;

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    if call.meta(0)?.rank() == 5 {
        return super::volumes::forward(call);
    }
    let geometry = Geometry::parse(call, 1, 3)?;
    let is_depthwise = geometry.is_depthwise(call, 1);
    if !is_depthwise
        && !geometry.suits_products(call, [call.meta(0)?, call.results.first()?.as_ref()?], 1)
    {
        return None;
    }
    claim(call, Arguments::new(call, 0, geometry)?, is_depthwise)
}

/// [`firesteel_ir::PACKED_CONVOLUTION`].
pub fn forward_packed(call: &Call) -> Option<Box<dyn Routine>> {
    let arguments = Arguments::packed(call, 0)?;
    claim(call, arguments, arguments.is_packed_depthwise(call, 0))
}

fn claim(call: &Call, arguments: Arguments, is_depthwise: bool) -> Option<Box<dyn Routine>> {
    let out = call.output(0)?;
    call.routine(DType::F32, 5, move |tensors, kernels, threads| {
        let out = arguments.geometry.images(tensors.write(out));
        if out.is_empty() {
            return;
        }
        let epilogue = tensors.epilogue.as_ref();
        let convolution = arguments.bind(tensors, (kernels, threads), out.sizes(), epilogue);
        convolution.machine.write_as_matrix(out, 3, &|out| match is_depthwise {
            true => convolution.depthwise(out, None),
            false => convolution.by_products(out),
        });
    })
}

#[derive(Clone, Copy)]
pub struct Arguments {
    pub geometry: Geometry,
    pub images: TensorArgument,
    filters: TensorArgument,
    bias: Option<TensorArgument>,
    is_packed: bool,
}

impl Arguments {
    /// `first` is the position of the images, which the other arguments follow.
    fn new(call: &Call, first: usize, geometry: Geometry) -> Option<Self> {
        Some(Arguments {
            geometry,
            images: call.input(first)?,
            filters: call.input(first + 1)?,
            bias: call.input(first + 2),
            is_packed: call.meta(first + 1)?.rank() == 5,
        })
    }

    pub fn packed(call: &Call, first: usize) -> Option<Self> {
        Self::new(call, first, Geometry::of_options(call, 2, first + 3)?)
    }

    /// Whether packed filters are depthwise, which are the only groups of one input that are packed.
    pub fn is_packed_depthwise(&self, call: &Call, first: usize) -> bool {
        self.geometry.groups > 1 && call.meta(first + 1).is_some_and(|it| it.sizes[3].is(1))
    }

    pub fn bind<'a>(
        &self,
        tensors: &'a Tensors,
        (kernels, threads): (&'a Kernels, &'a dyn Threads),
        out_sizes: [usize; 4],
        epilogue: Option<&'a BoundEpilogue<'a>>,
    ) -> Convolution<'a> {
        let geometry = self.geometry;
        Convolution {
            machine: Machine { kernels, threads },
            geometry,
            images: geometry.images(tensors.read(self.images)),
            filters: match self.is_packed {
                true => {
                    Filters::Packed { strips: tensors.read(self.filters), outputs: out_sizes[3] }
                }
                false => Filters::Plain(geometry.filters(tensors.read(self.filters))),
            },
            flipped: false,
            bias: self.bias.map(|bias| tensors.read(bias)),
            epilogue,
            out_sizes,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    pub machine: Machine<'a>,
    pub geometry: Geometry,
    pub images: View<'a, 4>,
    pub filters: Filters<'a>,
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
        if let (true, Filters::Plain(filters)) = (self.geometry.transposed, self.filters) {
            self.transposed(filters, out);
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

    /// The direct method.
    pub fn by_windows(&self, out: ViewMut<2>) {
        for batch in self.batches() {
            let (some, out) = self.of_images(batch, out);
            some.with_matrices(&|windows, filters| some.by_groups(windows, filters, out));
        }
    }

    /// Makes one product for each group. Threads divide each wide one, and share out narrow ones.
    fn by_groups(&self, windows: Gathered, filters: Right, out: ViewMut<2>) {
        let (Machine { kernels, threads }, groups) = (self.machine, self.geometry.groups);
        let [pixels, channels] = out.sizes();
        let (depth, width) = (windows.sizes()[1] / groups, channels / groups);
        let product = |rows: Range<usize>, group: usize| {
            let own = group * width..(group + 1) * width;
            let windows =
                windows.narrow(0, rows.clone()).narrow(1, group * depth..(group + 1) * depth);
            let filters = filters.block(0..depth, own.clone());
            self.product(windows, filters, own.clone(), out.block(rows, own))
        };
        let work = product(0..pixels, 0).work();
        let count = threads_for(groups * work, threads);
        if groups == 1 || width >= kernels.panel_width() && threads_for(work, threads) == count {
            return (0..groups).for_each(|group| product(0..pixels, group).run(kernels, threads));
        }
        let [down, across] = divide(count, out.sizes(), [pixels.div_ceil(TILE_ROWS), groups]);
        let task = |index: usize| {
            let own = part(groups, 1, across, index % across);
            let rows = part(pixels, TILE_ROWS, down, index / across);
            for band in pieces(rows.clone(), even_length(rows.len(), BAND_ROWS, TILE_ROWS)) {
                for group in own.clone() {
                    product(band.clone(), group).then(None).run(kernels, &Serial);
                }
                let block = out.block(band, own.start * width..own.end * width);
                self.epilogue.inspect(|epilogue| epilogue.apply(block));
            }
        };
        // SAFETY: each part writes its own groups of its own pixels.
        unsafe { spread(threads, down * across, &task) }
    }

    /// Ranges of a few images each, which together make the batch.
    pub fn batches(&self) -> impl Iterator<Item = Range<usize>> {
        let [batch, image @ ..] = self.images.sizes();
        let at_once = (PADDED_AT_ONCE / image.iter().product::<usize>().max(1)).max(1);
        pieces(0..batch, even_length(batch, at_once, 1))
    }

    /// The convolution of some of the images, and its part of `out`.
    pub fn of_images<'o>(&self, some: Range<usize>, out: ViewMut<'o, 2>) -> (Self, ViewMut<'o, 2>) {
        let [_, rows, cols, channels] = self.out_sizes;
        let images = self.images.narrow(0, some.clone());
        let out_sizes = [some.len(), rows, cols, channels];
        let out = out.narrow(0, some.start * rows * cols..some.end * rows * cols);
        (Convolution { images, out_sizes, ..*self }, out)
    }

    /// The product that gives these output `channels`, with the bias and the epilogue.
    pub fn product<'p>(
        &'p self,
        windows: Gathered<'p>,
        filters: Right<'p>,
        channels: Range<usize>,
        out: ViewMut<'p, 2>,
    ) -> Product<'p> {
        let bias = self.bias.map(|bias| bias.narrow(1, channels));
        Product::new(windows, filters, out).plus(1.0, bias).then(self.epilogue)
    }

    /// Calls `multiply` with the im2col matrix and the filters. In each, the groups lie side by side.
    pub fn with_matrices(&self, multiply: &dyn Fn(Gathered, Right)) {
        let Self { machine, geometry, .. } = *self;
        let [for_images, for_filters]: &mut [Scratch; 2] = &mut Default::default();
        let images = machine.padded(self.images, geometry.padding, false, for_images);
        let [_, inputs, rows, cols] = self.filters.sizes();
        let (filters, is_by_channel) = match self.filters {
            Filters::Plain(filters) => match filters.flatten(1) {
                Some(by_channel) => (by_channel.transposed().into(), true),
                None => {
                    let by_tap = filters.permute([0, 2, 3, 1]);
                    (machine.read_as_matrix(by_tap, 1, for_filters).transposed().into(), false)
                }
            },
            Filters::Packed { strips, .. } => {
                let sizes = [strips.sizes()[0], rows * cols * inputs, LINE];
                (Right::Packed(strips.reshape(sizes)), false)
            }
        };
        // The windows of a 1x1 filter are the pixels themselves, and need no tables.
        let pixels =
            images.flatten(3).filter(|_| [rows, cols] == [1, 1] && geometry.stride == [1, 1]);
        if let Some(pixels) = pixels {
            return multiply(pixels.into(), filters);
        }
        let windows = geometry.window_offsets(images.strides(), self.out_sizes);
        let taps = self.tap_offsets(images.strides(), is_by_channel);
        multiply(Gathered::new(images, &windows, &taps), filters);
    }

    /// The offset of each term of a window in images with these strides, group by group. The terms
    /// of one channel are adjacent if `is_by_channel`, and otherwise those of one tap.
    fn tap_offsets(&self, strides: [usize; 4], is_by_channel: bool) -> Vec<usize> {
        let [_, inputs, rows, cols] = self.filters.sizes();
        let [channel_step, row_step, col_step] = self.geometry.tap_steps(strides);
        let mut plane = offsets([1, rows, cols], [0, row_step, col_step]);
        if self.flipped {
            plane.reverse();
        }
        let channels = offsets([1, 1, inputs], [0, 0, channel_step]);
        let [outer, inner] = if is_by_channel { [channels, plane] } else { [plane, channels] };
        let mut taps = table(self.geometry.groups * outer.len() * inner.len());
        outer.iter().for_each(|outer| taps.extend(inner.iter().map(|inner| outer + inner)));
        let terms = taps.len();
        for group in 1..self.geometry.groups {
            taps.extend_from_within(..terms);
            taps[group * terms..].iter_mut().for_each(|tap| *tap += group * inputs * channel_step);
        }
        taps
    }
}
