//! Scaled dot-product attention and its gradients. Scores are computed for one *band* of queries at
//! a time, so the full score matrix is never stored. The backward computes them again.
//!
//! Tensors are indexed by batch, head, position and feature. Several query heads may share one head
//! of keys and values (grouped-query attention).

use std::ops::Range;

use firesteel_ir::machine::{Threads, prefetch_bytes};
use firesteel_ir::{Arg, DType};

use crate::Routine;
use crate::call::{Call, TensorArgument, Tensors};
use crate::kernels::{Kernels, TILE_ROWS};
use crate::parallel::{Serial, even_length, for_each, grid, pieces, threads_for};
use crate::product::{self, Product};
use crate::scratch::Scratch;
use crate::view::{View, ViewMut};

/// The number of scores to aim for in one band, so that they fit in L2.
const BAND_SCORES: usize = 96 << 10;

/// With fewer queries in a band than this, packing the keys would take much of the time.
const FEWEST_QUERIES: usize = 48;
const MOST_QUERIES: usize = 96;

/// The softmax of a score costs about as much as this many multiply-adds.
const SOFTMAX_WORK: usize = 64;

/// Up to this many scores per head, overhead dominates ATen's time whichever BLAS it has.
const SMALL_HEAD: usize = 128 * 128;

#[derive(Clone, Copy)]
struct Arguments {
    query: TensorArgument,
    key: TensorArgument,
    value: TensorArgument,
    mask: Option<TensorArgument>,
    causal: bool,
    scale: Option<f64>,
}

impl Arguments {
    /// `first` is the position of the query, which the key and the value follow. `dropout` is the
    /// position of the dropout probability, which the other options follow.
    fn parse(call: &Call, first: usize, dropout: usize) -> Option<Self> {
        let [query, key, value] = [call.meta(first)?, call.meta(first + 1)?, call.meta(first + 2)?];
        let [_, heads, queries, _] = call.hints(first)?;
        let [_, shared_heads, keys, _] = call.hints(first + 1)?;
        let regular = [query, key, value].iter().all(|meta| meta.rank() == 4)
            && key.sizes == value.sizes
            && [0, 3].into_iter().all(|dim| query.sizes[dim] == key.sizes[dim])
            && heads.checked_rem(shared_heads) == Some(0)
            && keys > 0;
        if !regular
            || call.number(dropout)? != 0.0
            || call.processor.favours_mkl && queries * keys > SMALL_HEAD
        {
            return None;
        }
        Some(Arguments {
            query: call.input(first)?,
            key: call.input(first + 1)?,
            value: call.input(first + 2)?,
            causal: call.flag(dropout + 1)?,
            mask: call.input(dropout + 2),
            scale: if *call.args.get(dropout + 3)? == Arg::None {
                None
            } else {
                Some(call.number(dropout + 3)?)
            },
        })
    }

    fn bind<'a>(
        &self,
        tensors: &'a Tensors,
        kernels: &'a Kernels,
        threads: &dyn Threads,
    ) -> Attention<'a> {
        let query = tensors.read(self.query);
        let key = tensors.read(self.key);
        let value = tensors.read(self.value);
        let [batch, heads, queries, features] = query.sizes();
        let [_, shared_heads, keys, _] = key.sizes();
        let band = (BAND_SCORES / keys.max(1)).clamp(FEWEST_QUERIES, MOST_QUERIES);
        // Narrower bands are less efficient, but better than idle threads.
        let band = band.min((batch * heads * queries / threads.count()).max(2 * TILE_ROWS));
        Attention {
            kernels,
            query,
            key,
            value,
            mask: self.mask.map(|mask| tensors.read(mask).broadcast([batch, heads, queries, keys])),
            causal: self.causal,
            scale: self.scale.unwrap_or(1.0 / (features as f64).sqrt()),
            group: heads / shared_heads.max(1),
            band: even_length(queries, band, TILE_ROWS),
        }
    }
}

struct Attention<'a> {
    kernels: &'a Kernels,
    query: View<'a, 4>,
    key: View<'a, 4>,
    value: View<'a, 4>,
    mask: Option<View<'a, 4>>,
    causal: bool,
    scale: f64,
    /// The number of query heads that share each head of keys and values.
    group: usize,
    /// The number of queries in a band.
    band: usize,
}

impl Attention<'_> {
    /// The cost of `queries` rows of one head's forward pass.
    fn work(&self, queries: usize) -> usize {
        let [_, _, keys, features] = self.key.sizes();
        product::work([queries, 2 * features + SOFTMAX_WORK, keys])
    }

    /// Prefetches one position of a head. A short head is over before the processor has noticed
    /// its strides.
    fn prefetch(&self, [batch, head]: [usize; 2], position: usize) {
        let shared = head / self.group;
        for (all, head) in [(self.query, head), (self.key, shared), (self.value, shared)] {
            let rows: View<2> = all.at([batch, head]);
            prefetch_bytes(rows.address(position, 0).cast(), rows.sizes()[1] * size_of::<f32>());
        }
    }

    /// The scaled and masked scores of the queries `rows` of one head. Under a causal mask, keys
    /// that none of these queries sees are left out.
    fn scores<'s>(
        &self,
        [batch, head]: [usize; 2],
        rows: &Range<usize>,
        scratch: &'s mut Scratch,
    ) -> ViewMut<'s, 2> {
        let key = self.key.at([batch, head / self.group]);
        let seen = if self.causal { key.sizes()[0].min(rows.end) } else { key.sizes()[0] };
        let scores = scratch.matrix(rows.len(), seen);
        let query = self.query.at([batch, head]).narrow(0, rows.clone());
        let mask = self.mask.map(|mask| mask.at([batch, head]).block(rows.clone(), 0..seen));
        let product = Product::new(query, key.narrow(0, 0..seen).transposed(), scores);
        product.times(self.scale).plus(1.0, mask).run(self.kernels, &Serial);
        if self.causal {
            for (row, query) in rows.clone().take_while(|query| query + 1 < seen).enumerate() {
                let future = scores.block(row..row + 1, query + 1..seen);
                self.kernels.copy(View::filled(&f32::NEG_INFINITY, future.sizes()), future);
            }
        }
        scores
    }
}

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    let arguments = Arguments::parse(call, 0, 3)?;
    let out = call.row_major_output(0)?;
    let logsumexp = call.output(1)?;
    call.routine(DType::F32, 4, move |tensors, kernels, threads| {
        let attention = arguments.bind(tensors, kernels, threads);
        let out = tensors.write::<4, f32>(out);
        let logsumexp = tensors.write::<3, f32>(logsumexp);
        let [batches, heads, queries, _] = out.sizes();
        let bands = queries.div_ceil(attention.band);
        let task = |item: usize| {
            let batch = item / bands / heads;
            let head = item / bands % heads;
            let turn = item % bands;
            // Early and late bands alternate, so that threads get equal shares of a causal
            // triangle.
            let start = attention.band
                * if turn.is_multiple_of(2) { turn / 2 } else { bands - 1 - turn / 2 };
            let rows = start..(start + attention.band).min(queries);
            let mut scratch = Scratch::default();
            let weights = attention.scores([batch, head], &rows, &mut scratch);
            let next = [batch + (head + 1) / heads, (head + 1) % heads];
            for (row, query) in rows.clone().enumerate() {
                if bands == 1 && next[0] < batches {
                    attention.prefetch(next, row);
                }
                logsumexp.at([batch, head]).set(query, kernels.softmax(weights.at([row])));
            }
            let value = attention
                .value
                .at([batch, head / attention.group])
                .narrow(0, 0..weights.sizes()[1]);
            Product::new(weights.view(), value, out.at([batch, head]).narrow(0, rows))
                .run(kernels, &Serial);
        };
        // SAFETY: each item writes the results of its own queries.
        unsafe { for_each(threads, batches * heads * bands, attention.work(attention.band), &task) }
    })
}

pub fn backward(call: &Call) -> Option<Box<dyn Routine>> {
    let arguments = Arguments::parse(call, 1, 6)?;
    let out_gradient = call.input(0)?;
    let out = call.input(4)?;
    let logsumexp = call.input(5)?;
    let gradients =
        [call.row_major_output(0)?, call.row_major_output(1)?, call.row_major_output(2)?];
    call.routine(DType::F32, 4, move |tensors, kernels, threads| {
        let attention = arguments.bind(tensors, kernels, threads);
        let out_gradient = tensors.read::<4, f32>(out_gradient);
        let out = tensors.read::<4, f32>(out);
        let logsumexp = tensors.read::<3, f32>(logsumexp);
        let [query_gradient, key_gradient, value_gradient] =
            gradients.map(|gradient| tensors.write::<4, f32>(gradient));
        let [batches, shared_heads, ..] = attention.key.sizes();
        let queries = out.sizes()[2];

        let band = |[batch, head]: [usize; 2], rows: Range<usize>, totals: [ViewMut<2>; 2]| {
            let mut scratch: [Scratch; 2] = Default::default();
            let [for_weights, for_gradients] = &mut scratch;
            let weights = attention.scores([batch, head], &rows, for_weights);
            let shared = [batch, head / attention.group];
            let seen = 0..weights.sizes()[1];
            let [query, out, out_gradient] = [attention.query, out, out_gradient]
                .map(|all| all.at([batch, head]).narrow(0, rows.clone()));
            let [key, value] =
                [attention.key, attention.value].map(|all| all.at(shared).narrow(0, seen.clone()));

            let gradients = for_gradients.matrix(rows.len(), seen.len());
            Product::new(out_gradient, value.transposed(), gradients).run(kernels, &Serial);
            for (row, query) in rows.clone().enumerate() {
                // The weighted mean of the weights' gradients equals `dot(out_gradient, out)`.
                let mut mean = [0.0];
                let just = row..row + 1;
                let left = out_gradient.narrow(0, just.clone());
                let right = out.narrow(0, just).transposed();
                Product::new(left, right, ViewMut::dense(&mut mean, [1, 1])).run(kernels, &Serial);
                let logsumexp = logsumexp.at([batch, head]).get(query);
                kernels.softmax_gradient(
                    weights.at([row]),
                    gradients.at([row]),
                    logsumexp,
                    mean[0],
                );
            }

            let query_gradient = query_gradient.at([batch, head]).narrow(0, rows);
            Product::new(gradients.view(), key, query_gradient)
                .times(attention.scale)
                .run(kernels, &Serial);
            for (total, scale, left, right) in [
                (totals[0], attention.scale, gradients, query),
                (totals[1], 1.0, weights, out_gradient),
            ] {
                let total = total.narrow(0, seen.clone());
                let product = Product::new(left.view().transposed(), right, total);
                product.times(scale).plus(1.0, Some(total.view())).run(kernels, &Serial);
            }
        };
        // If there are too few heads of keys for the threads, these also divide each head's bands.
        let items = batches * shared_heads;
        let work = 2 * attention.group * attention.work(queries);
        let bands = attention.group * queries.div_ceil(attention.band);
        let [_, slices] = grid(threads_for(items * work, threads), [items, bands]);
        let [_, _, keys, features] = attention.key.sizes();
        let mut scratch = Scratch::default();
        let partials = (slices > 1).then(|| scratch.view([2, items, slices, keys, features]));
        let total = |which: usize, item: usize| {
            [key_gradient, value_gradient][which].at([item / shared_heads, item % shared_heads])
        };
        let task = |index: usize| {
            let (item, slice) = (index / slices, index % slices);
            let totals = [0, 1]
                .map(|which| partials.map_or(total(which, item), |it| it.at([which, item, slice])));
            totals.into_iter().for_each(|total| kernels.clear(total));
            let first_head = item % shared_heads * attention.group;
            let heads = first_head..first_head + attention.group;
            let all = heads
                .flat_map(|head| pieces(0..queries, attention.band).map(move |rows| (head, rows)));
            for (head, rows) in all.skip(slice).step_by(slices) {
                band([item / shared_heads, head], rows, totals);
            }
        };
        // SAFETY: each item writes the gradients of its own queries, and its own totals.
        unsafe { for_each(threads, items * slices, work / slices, &task) }
        for (which, item) in (0..2).flat_map(|which| (0..items).map(move |item| (which, item))) {
            if let Some(partials) = partials {
                product::add_partials(
                    kernels,
                    threads,
                    partials.view().at([which, item]),
                    total(which, item),
                );
            }
        }
    })
}
