//! The dense gradient of `EmbeddingBag`, for sums and means.

use firesteel_ir::{Arg, DType, TensorMeta};

use crate::Routine;
use crate::call::Call;
use crate::parallel::{part, spread, threads_for};

/// Adding or clearing an element costs about as much as this many multiply-adds of a product.
const ELEMENT_WORK: usize = 8;

pub fn backward(call: &Call) -> Option<Box<dyn Routine>> {
    let is =
        |position: usize, dtype: DType| call.meta(position).is_some_and(|it| it.dtype == dtype);
    let is_mean = *[false, true].get(*call.counts(8)?.first()?)?;
    let is_supported = is(0, DType::F32)
        && [1, 2, 4].into_iter().all(|position| is(position, DType::I64))
        && (call.flag(7)?, call.flag(9)?) == (false, false)
        && (is(10, DType::F32) || *call.args.get(10)? == Arg::None);
    let has_rows = |meta: &TensorMeta| meta.rank() == 2 && meta.strides[1].is(1);
    if !is_supported || !has_rows(call.meta(0)?) || call.meta(1)?.rank() != 1 {
        return None;
    }
    let [gradient, indices, offsets, _, counts] = [0, 1, 2, 3, 4].map(|at| call.input(at));
    let (gradient, indices, offsets, counts) = (gradient?, indices?, offsets?, counts?);
    let (weights, padding) = (call.input(10), call.number(11)? as i64);
    let table = call.row_major_output(0)?;
    call.mixed_routine(2, move |tensors, kernels, threads| {
        let gradient = tensors.read::<2, f32>(gradient);
        let [indices, offsets, counts] =
            [indices, offsets, counts].map(|it| tensors.read::<1, i64>(it));
        let weights = weights.map(|weights| tensors.read::<1, f32>(weights));
        let table = tensors.write::<2, f32>(table);
        let ([rows, width], [length]) = (table.sizes(), indices.sizes());
        assert!(gradient.sizes()[1] == width);
        // As in eager, the last bag ends with the indices, whatever a further offset says.
        let start = |bag: usize| match bag < gradient.sizes()[0] {
            true => (offsets.get(bag) as usize).min(length),
            false => length,
        };
        // Each thread reads all indices and adds those of its own rows, so the order of each sum is
        // fixed.
        let parts = threads_for((rows + length) * width * ELEMENT_WORK, threads);
        let task = |index: usize| {
            let own = part(rows, 1, parts, index);
            kernels.clear(table.narrow(0, own.clone()));
            for bag in 0..gradient.sizes()[0] {
                let share = if is_mean { 1.0 / counts.get(bag).max(1) as f32 } else { 1.0 };
                for at in start(bag)..start(bag + 1) {
                    let row = indices.get(at);
                    if row != padding && own.contains(&(row as usize)) {
                        let factor = weights.map_or(share, |weights| weights.get(at));
                        let (from, to) = (gradient.address(bag, 0), table.address(row as usize, 0));
                        for col in 0..width {
                            // SAFETY: both rows exist, and are contiguous.
                            unsafe { *to.add(col) += factor * *from.add(col) };
                        }
                    }
                }
            }
        };
        // SAFETY: each part writes its own rows.
        unsafe { spread(threads, parts, &task) }
    })
}
