//! The recurrence of an LSTM, and its gradient: see [`firesteel_ir::LSTM`]. Sequences are indexed by
//! time, batch and feature. The weights are packed once, and serve every step.

use std::ops::Range;

use firesteel_ir::DType;
use firesteel_ir::machine::Threads;

use crate::Routine;
use crate::call::Call;
use crate::kernels::{Cell, CellGradient, Kernels, Right};
use crate::parallel::{Serial, for_each, part, spread, threads_for};
use crate::product::{self, Product};
use crate::scratch::{LINE, Scratch};
use crate::view::{Strided, View};

/// Weights of up to this many bytes stay in each core's own cache from step to step.
const CACHED_WEIGHTS: usize = 512 << 10;

/// The activations of one feature cost about as much as this many multiply-adds.
const CELL_WORK: usize = 300;

/// A run of some rows of the batch through all steps, on these threads.
type Run<'a> = dyn Fn(Range<usize>, Right, &dyn Threads) + 'a;

/// Packs the weights, and divides the batch among threads. These then need never wait for each
/// other, but each reads all the weights. So with large ones they divide each step instead.
fn divide(
    (kernels, threads): (&Kernels, &dyn Threads),
    [steps, batch]: [usize; 2],
    weights: View<2>,
    run: &Run,
) {
    let [depth, cols] = weights.sizes();
    let mut scratch = Scratch::default();
    let packed = scratch.view([cols.div_ceil(LINE), depth | 1, LINE]).narrow(1, 0..depth);
    let pack = |strip: usize| {
        let span = strip * LINE..cols.min((strip + 1) * LINE);
        kernels.copy(weights.narrow(1, span.clone()), packed.at([strip]).narrow(1, 0..span.len()));
    };
    // SAFETY: each item writes its own strip.
    unsafe { for_each(threads, packed.sizes()[0], product::work([0, depth, LINE]), &pack) }
    let packed = Right::Packed(packed.view());
    if depth * cols * size_of::<f32>() > CACHED_WEIGHTS {
        return run(0..batch, packed, threads);
    }
    let parts = threads_for(steps * batch * depth * cols, threads).min(batch.max(1));
    // SAFETY: each part writes its own rows of the batch.
    unsafe { spread(threads, parts, &|index| run(part(batch, 1, parts, index), packed, &Serial)) }
}

/// Calls `task` on parts of `0..rows` that are `width` features wide.
fn by_rows(threads: &dyn Threads, [rows, width]: [usize; 2], task: &dyn Fn(Range<usize>)) {
    let parts = threads_for(rows * width * CELL_WORK, threads).min(rows.max(1));
    // SAFETY: each part writes its own rows.
    unsafe { spread(threads, parts, &|index| task(part(rows, 1, parts, index))) }
}

/// The times in the order of the forward.
fn times(steps: usize, is_reversed: bool) -> impl DoubleEndedIterator<Item = usize> {
    (0..steps).map(move |turn| if is_reversed { steps - 1 - turn } else { turn })
}

/// The gates, the earlier cell and the earlier hidden state in one time's part of a workspace.
fn parts<Access: Copy>(workspace: Strided<2, Access>) -> [Strided<2, Access>; 3] {
    let width = workspace.sizes()[1] / 6;
    [0..4, 4..5, 5..6].map(|it| workspace.narrow(1, it.start * width..it.end * width))
}

pub fn forward(call: &Call) -> Option<Box<dyn Routine>> {
    let (given, start, weights) =
        (call.input(0)?, [call.input(1)?, call.input(2)?], call.input(3)?);
    let (is_reversed, keeps) = (call.flag(4)?, call.flag(5)?);
    let (results, cell) =
        ([call.row_major_output(0)?, call.row_major_output(2)?], call.row_major_output(1)?);
    call.routine(DType::F32, 3, move |tensors, kernels, threads| {
        let given = tensors.read::<3, f32>(given);
        let [steps, batch, _] = given.sizes();
        let weights = tensors.read::<2, f32>(weights).transposed();
        divide((kernels, threads), [steps, batch], weights, &|rows, weights, threads| {
            let given = given.narrow(1, rows.clone());
            let [states, workspace] =
                results.map(|it| tensors.write::<3, f32>(it).narrow(1, rows.clone()));
            let [mut earlier, first_cell] =
                start.map(|it| tensors.read::<2, f32>(it).narrow(0, rows.clone()));
            let cell = tensors.write::<2, f32>(cell).narrow(0, rows);
            kernels.copy(first_cell, cell);
            for time in times(steps, is_reversed) {
                let [gates, kept_cell, kept_state] =
                    parts(workspace.at([if keeps { time } else { 0 }]));
                Product::new(earlier, weights, gates)
                    .plus(1.0, Some(given.at([time])))
                    .run(kernels, threads);
                let hidden = states.at::<1, 2>([time]);
                by_rows(threads, cell.sizes(), &|rows| {
                    let [gates, cell, hidden, kept_cell, kept_state] =
                        [gates, cell, hidden, kept_cell, kept_state]
                            .map(|it| it.narrow(0, rows.clone()));
                    if keeps {
                        kernels.copy(cell.view(), kept_cell);
                        kernels.copy(earlier.narrow(0, rows), kept_state);
                    }
                    kernels.lstm_cell(Cell { gates, cell, hidden });
                });
                earlier = hidden.view();
            }
        });
    })
}

pub fn backward(call: &Call) -> Option<Box<dyn Routine>> {
    let (sequences, ends) = ([call.input(0)?, call.input(3)?], [call.input(1)?, call.input(2)?]);
    let (weights, is_reversed) = (call.input(4)?, call.flag(5)?);
    let of_given = call.row_major_output(0)?;
    let of_start = [call.row_major_output(1)?, call.row_major_output(2)?];
    call.routine(DType::F32, 3, move |tensors, kernels, threads| {
        let sequences = sequences.map(|input| tensors.read::<3, f32>(input));
        let [steps, batch, _] = sequences[0].sizes();
        divide(
            (kernels, threads),
            [steps, batch],
            tensors.read(weights),
            &|rows, weights, threads| {
                let [of_states, workspace] = sequences.map(|all| all.narrow(1, rows.clone()));
                let [of_last_cell, mut cell] =
                    ends.map(|it| tensors.read::<2, f32>(it).narrow(0, rows.clone()));
                let [of_hidden, of_cell] =
                    of_start.map(|it| tensors.write::<2, f32>(it).narrow(0, rows.clone()));
                let of_given = tensors.write::<3, f32>(of_given).narrow(1, rows);
                kernels.clear(of_hidden);
                kernels.copy(of_last_cell, of_cell);
                for time in times(steps, is_reversed).rev() {
                    let [gates, earlier_cell, _] = parts(workspace.at([time]));
                    let of_sums = of_given.at::<1, 2>([time]);
                    by_rows(threads, cell.sizes(), &|rows| {
                        let views =
                            [gates, earlier_cell, cell, of_states.at([time]), of_hidden.view()];
                        let [gates, earlier_cell, cell, of_hidden @ ..] =
                            views.map(|it| it.narrow(0, rows.clone()));
                        let [of_cell, of_sums] =
                            [of_cell, of_sums].map(|it| it.narrow(0, rows.clone()));
                        kernels.lstm_cell_gradient(CellGradient {
                            gates,
                            earlier_cell,
                            cell,
                            of_hidden,
                            of_cell,
                            of_sums,
                        });
                    });
                    Product::new(of_sums.view(), weights, of_hidden).run(kernels, threads);
                    cell = earlier_cell;
                }
            },
        );
    })
}
