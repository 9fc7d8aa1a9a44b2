//! Winograd's F(2x2, 3x3), which needs 16 multiplications per channel for a 2x2 tile, not 36.
//!
//! Image patches and filters are transformed to 4x4 *points*. Each point takes one matrix product
//! over channels, and the products are transformed back. The transforms only add and halve, so the
//! result is about as accurate as a direct sum. Larger tiles would not be.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::OnceLock;

use super::filters::Filters;
use super::forward::Convolution;
use crate::kernels::{Finish, Kernels, Prefetcher, Right, Square, TILE_ROWS};
use crate::parallel::{even_length, part, pieces, spread, threads_for};
use crate::scratch::{LINE, Scratch, pitch};
use crate::view::{View, ViewMut};

/// The input and output channels in a block of transformed filters.
const BLOCK: usize = 64;

/// With fewer channels or tiles than these, the transforms cost more than they save. Flipped
/// filters are about twice as slow to transform, so they need twice the tiles.
pub const FEWEST_CHANNELS: usize = 32;
const FEWEST_TILES: usize = 24;

/// How many tiles are processed as one batch. Filters that fit one block are transformed only once.
/// Others are transformed again for each batch, so their batches are larger.
const TILES_FOR_ONE_BLOCK: usize = 24;
const TILES_FOR_MANY_BLOCKS: usize = 100;

/// The cost of transforming a filter, as a number of extra tiles, and of transforming a patch, as a
/// number of extra output channels.
const FILTER_COST: usize = 16;
const PATCH_COST: usize = 8;

/// A large layer has a few zero taps by chance. Up to this many output channels with such a tap are
/// computed again, one by one, by the direct method. If there are more, as with masked filters, the
/// direct method computes the whole result.
const MOST_REPEATED_CHANNELS: usize = 4;

struct Winograd<'a> {
    /// With contiguous channels.
    images: View<'a, 4>,
    filters: Filters<'a>,
    flipped: bool,
    padding: [usize; 2],
    bias: Option<View<'a, 1>>,
    out: ViewMut<'a, 4>,
}

impl Convolution<'_> {
    /// Returns false if another method must run instead, because it is faster or because Winograd's
    /// result could differ visibly from a direct sum.
    ///
    /// The transforms mix the nine taps of a filter, and the nine pixels under it. So a pixel
    /// leaves its rounding errors in the result even where its own tap is zero, and infinities turn
    /// into NaNs. The transforms therefore check the data that passes through them, and the direct
    /// method computes whatever could show a difference.
    pub fn by_winograd(&self, out: ViewMut<2>) -> bool {
        let Self { machine, geometry, filters, flipped, .. } = *self;
        let [outputs, inputs, rows, cols] = filters.sizes();
        let [batch, out_rows, out_cols, _] = self.out_sizes;
        let tiles = batch * out_rows.div_ceil(2) * out_cols.div_ceil(2);
        let suits = [rows, cols] == [3, 3]
            && (geometry.stride, geometry.dilation, geometry.groups) == ([1, 1], [1, 1], 1)
            && inputs.min(outputs) >= FEWEST_CHANNELS
            && tiles >= if flipped { 2 * FEWEST_TILES } else { FEWEST_TILES }
            && out_rows.min(out_cols) > 1
            && self.bias.is_none_or(|bias| bias.is_contiguous_along(1));
        if !suits {
            return false;
        }
        let mut scratch = Scratch::default();
        let images = machine.padded(self.images, [0, 0], true, &mut scratch);
        let bias = self.bias.map(|bias| bias.at([0]));
        let work = Winograd {
            images,
            filters,
            flipped,
            padding: geometry.padding,
            bias,
            out: out.unflatten(self.out_sizes),
        };

        // Threads that divide the tiles each transform all the filters. Threads that divide the
        // output channels each transform all the patches. Choose the cheapest mix of the two.
        let parts = threads_for(16 * tiles * inputs * outputs, machine.threads);
        let down = (1..=parts).min_by_key(|down| {
            let tiles = tiles.div_ceil(*down);
            let outputs = outputs.div_ceil(parts / down).max(BLOCK);
            (tiles + FILTER_COST) * (outputs + PATCH_COST)
        });
        let down = down.unwrap_or(1);
        let across = parts / down;
        let outcomes = vec![OnceLock::new(); down * across];
        let task = |index: usize| {
            let tiles = part(tiles, 1, down, index / across);
            let outputs = part(outputs, LINE, across, index % across);
            outcomes[index].get_or_init(|| work.run(machine.kernels, tiles, outputs));
        };
        // SAFETY: each part writes its own channels of its own tiles.
        unsafe { spread(machine.threads, down * across, &task) };

        let mut repeated = BTreeSet::new();
        for outcome in outcomes {
            let Some(Some(channels)) = outcome.into_inner() else { return false };
            repeated.extend(channels);
        }
        if repeated.len() > MOST_REPEATED_CHANNELS {
            return false;
        }
        repeated.into_iter().for_each(|channel| self.one_channel_by_windows(channel, out));
        true
    }

    /// Computes one output channel directly, without the epilogue.
    fn one_channel_by_windows(&self, channel: usize, out: ViewMut<2>) {
        let own = channel..channel + 1;
        let [batch, rows, cols, _] = self.out_sizes;
        let one = Convolution {
            filters: self.filters.of_output(channel),
            bias: self.bias.map(|bias| bias.narrow(1, own.clone())),
            epilogue: None,
            out_sizes: [batch, rows, cols, 1],
            ..*self
        };
        one.by_windows(out.narrow(1, own));
    }
}

impl Winograd<'_> {
    /// The image, row and column at which each of these tiles starts in the output.
    fn window_offsets(&self, tiles: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
        let [rows, cols] = [1, 2].map(|dim| self.out.sizes()[dim].div_ceil(2));
        tiles.map(move |tile| [tile / cols / rows, tile / cols % rows * 2, tile % cols * 2])
    }

    /// Computes the given tiles and output channels. Returns the channels whose filters lost a tap
    /// in the transform, or `None` if the whole result must be discarded.
    fn run(
        &self,
        kernels: &Kernels,
        tiles: Range<usize>,
        outputs: Range<usize>,
    ) -> Option<BTreeSet<usize>> {
        let inputs = self.filters.sizes()[1];
        let one_block = inputs <= BLOCK && outputs.len() <= BLOCK;
        let most_tiles = if one_block { TILES_FOR_ONE_BLOCK } else { TILES_FOR_MANY_BLOCKS };
        let batch = even_length(tiles.len(), most_tiles, 1);
        // An odd number of rows keeps the points in different sets of the cache.
        let [for_patches, for_filters, for_products]: &mut [Scratch; 3] = &mut Default::default();
        let patches = for_patches.view([4, 4, batch | 1, pitch(inputs)]).narrow(3, 0..inputs);
        let filters = for_filters.view([4, 4, (BLOCK / LINE) | 1, BLOCK | 1, LINE]);
        let products = for_products.view([4, 4, batch | 1, BLOCK]);

        let mut repeated = BTreeSet::new();
        for own in pieces(tiles.clone(), batch) {
            let [patches, products] =
                [patches, products].map(|points| points.narrow(2, 0..own.len()));
            for (index, corner) in self.window_offsets(own.clone()).enumerate() {
                let (patch, start) = self.patch(corner);
                kernels.transform(Square::Patch(start), patch, each(patches, index));
            }
            let mut blocks = pieces(outputs.clone(), BLOCK)
                .flat_map(|outputs| {
                    pieces(0..inputs, BLOCK).map(move |inputs| (outputs.clone(), inputs))
                })
                .peekable();
            while let Some((outputs, terms)) = blocks.next() {
                let strips = outputs.len().div_ceil(LINE);
                let filters = filters.narrow(2, 0..strips).narrow(3, 0..terms.len());
                if !one_block || own.start == tiles.start {
                    let block = [outputs.clone(), terms.clone()];
                    self.transform_filters(kernels, block, filters, &mut repeated);
                    if repeated.len() > MOST_REPEATED_CHANNELS {
                        return None;
                    }
                }
                let next =
                    blocks.peek().cloned().and_then(|block| self.filters.memory(block.into()));
                let products = products.narrow(3, 0..outputs.len());
                for index in 0..16 {
                    let point = [index / 4, index % 4];
                    let left: View<2> = patches.view().at(point).narrow(1, terms.clone());
                    let finish = Finish {
                        addend: (terms.start > 0).then(|| products.view().at(point)),
                        ..Finish::PLAIN
                    };
                    let tiles = own.len().div_ceil(TILE_ROWS)
                        * outputs.len().div_ceil(kernels.panel_width());
                    let share =
                        next.map(|next| next.narrow(0, part(next.sizes()[0], 1, 16, index)));
                    let ahead = Prefetcher::new(share, tiles, terms.len());
                    kernels.multiply(
                        left.into(),
                        Right::Packed(filters.view().at(point)),
                        finish,
                        products.at(point),
                        ahead,
                    );
                }
                if terms.end == inputs {
                    let bias =
                        Square::Result(self.bias.map(|bias| bias.narrow(0, outputs.clone())));
                    for (index, corner) in self.window_offsets(own.clone()).enumerate() {
                        let tile = self.tile(corner).narrow(2, outputs.clone());
                        if !kernels.transform(bias, each(products, index).view(), tile) {
                            return None;
                        }
                    }
                }
            }
        }
        Some(repeated)
    }

    /// The pixels of a tile's 4x4 input patch that are not padding, and the row and column of the
    /// patch at which they start.
    fn patch(&self, [image, row, col]: [usize; 3]) -> (View<'_, 3>, [usize; 2]) {
        let mut patch = self.images.at([image]);
        let mut start = [0; 2];
        for (dim, first) in [row, col].into_iter().enumerate() {
            let clip =
                |padded: usize| padded.saturating_sub(self.padding[dim]).min(patch.sizes()[dim]);
            start[dim] = self.padding[dim].saturating_sub(first);
            patch = patch.narrow(dim, clip(first)..clip(first + 4));
        }
        (patch, start)
    }

    fn tile(&self, [image, row, col]: [usize; 3]) -> ViewMut<'_, 3> {
        let [_, rows, cols, _] = self.out.sizes();
        self.out.at([image]).narrow(0, row..rows.min(row + 2)).narrow(1, col..cols.min(col + 2))
    }

    /// Transforms a block of filters into `points`, which are indexed by row, column, strip, input
    /// and output. Adds the outputs that lose a tap to `repeated`.
    fn transform_filters(
        &self,
        kernels: &Kernels,
        [outputs, inputs]: [Range<usize>; 2],
        points: ViewMut<5>,
        repeated: &mut BTreeSet<usize>,
    ) {
        let mut scratch = Scratch::default();
        for (strip, outputs) in pieces(outputs, LINE).enumerate() {
            let taps =
                self.filters.strips(kernels, [outputs.clone(), inputs.clone()], &mut scratch);
            let points = points.permute([2, 3, 0, 1, 4]).at([strip]);
            let mut margins = [0.0; LINE];
            kernels.transform_filters(taps.at([0]), points, self.flipped, &mut margins);
            repeated.extend(outputs.zip(margins).filter(|it| it.1 < 0.0).map(|it| it.0));
        }
    }
}

/// The square of points that belongs to one tile.
fn each(points: ViewMut<4>, index: usize) -> ViewMut<3> {
    points.permute([2, 0, 1, 3]).at([index])
}
