//! `cumsum` and `cumprod` of contiguous tensors, bit for bit equal to eager.
//!
//! A *line* is the run of elements that one scan covers. ATen finishes one line before it starts
//! the next, so it waits for each addition, and when scanning down columns for each cache line.
//! Here several lines advance together, which hides both latencies.

use firesteel_ir::{Arg, DType, Size, TensorMeta};

use crate::Routine;
use crate::call::Call;
use crate::parallel::for_each;
use crate::view::{View, ViewMut};

/// How many lines advance together. Columns are adjacent in memory, so many can. Each row is a
/// separate stream through the cache, so only a few can.
const COLUMNS: usize = 256;
const ROWS: usize = 4;

/// One element costs about as much as this many multiply-adds of a product.
const ELEMENT_WORK: usize = 32;

pub fn sum(call: &Call) -> Option<Box<dyn Routine>> {
    match call.meta(0)?.dtype {
        DType::F32 => {
            claim(call, 0.0, |total: f64, x: f32| total + f64::from(x), |total| total as f32)
        }
        DType::F64 => claim(call, 0.0, |total: f64, x: f64| total + x, |total| total),
        DType::I64 => claim(call, 0, i64::wrapping_add, |total| total),
        _ => None,
    }
}

pub fn product(call: &Call) -> Option<Box<dyn Routine>> {
    match call.meta(0)?.dtype {
        DType::F32 => {
            claim(call, 1.0, |total: f64, x: f32| total * f64::from(x), |total| total as f32)
        }
        DType::F64 => claim(call, 1.0, |total: f64, x: f64| total * x, |total| total),
        DType::I64 => claim(call, 1, i64::wrapping_mul, |total| total),
        _ => None,
    }
}

/// Makes a scan over the tensor seen as `[outer, steps, inner]`. `take` adds an element to the
/// running total, and `round` converts the total to an output element.
fn claim<T: Copy, Total: Copy + Send + Sync + 'static>(
    call: &Call,
    start: Total,
    take: impl Fn(Total, T) -> Total + Send + Sync + 'static,
    round: impl Fn(Total) -> T + Send + Sync + 'static,
) -> Option<Box<dyn Routine>> {
    let meta = call.meta(0)?;
    let result = call.results.first()?.as_ref()?;
    let dim = (call.number(1)? as isize).checked_rem_euclid(meta.rank() as isize)? as usize;
    if !is_contiguous(meta) || !is_contiguous(result) || meta.dtype != result.dtype {
        return None;
    }
    let sizes = [
        Size::product(&meta.sizes[..dim]),
        meta.sizes[dim].clone(),
        Size::product(&meta.sizes[dim + 1..]),
    ];
    let folded = TensorMeta::contiguous(meta.dtype, &sizes);
    let call = Call { args: &[Arg::Tensor(folded.clone())], results: &[Some(folded)], ..*call };
    let input = call.input(0)?;
    let out = call.output(0)?;
    let advance = move |total: &mut Total, x: T| {
        *total = take(*total, x);
        round(*total)
    };
    call.routine(meta.dtype, 3, move |tensors, _, threads| {
        let input = tensors.read::<3, T>(input);
        let out = tensors.write::<3, T>(out);
        let [outer, steps, inner] = out.sizes();
        let pieces = inner.div_ceil(COLUMNS);
        let rows = |item: usize| {
            let own = item * ROWS..outer.min((item + 1) * ROWS);
            let input = input.narrow(0, own.clone());
            let out = out.narrow(0, own);
            along_rows(
                input.permute([2, 0, 1]).at([0]),
                out.permute([2, 0, 1]).at([0]),
                start,
                &advance,
            );
        };
        let columns = |item: usize| {
            let matrix = item / pieces;
            let own = item % pieces * COLUMNS..inner.min((item % pieces + 1) * COLUMNS);
            down_columns(
                input.at([matrix]).narrow(1, own.clone()),
                out.at([matrix]).narrow(1, own),
                start,
                &advance,
            );
        };
        // SAFETY: each item writes its own lines.
        unsafe {
            match inner {
                1 => for_each(threads, outer.div_ceil(ROWS), ROWS * steps * ELEMENT_WORK, &rows),
                _ => for_each(
                    threads,
                    outer * pieces,
                    inner.min(COLUMNS) * steps * ELEMENT_WORK,
                    &columns,
                ),
            }
        }
    })
}

fn is_contiguous(meta: &TensorMeta) -> bool {
    meta.has_strides_of(&TensorMeta::contiguous(meta.dtype, &meta.sizes))
}

/// Scans along each of at most [`ROWS`] rows.
fn along_rows<T: Copy, Total: Copy>(
    input: View<2, T>,
    out: ViewMut<2, T>,
    start: Total,
    advance: &impl Fn(&mut Total, T) -> T,
) {
    let [rows, steps] = out.sizes();
    let mut totals = [start; ROWS];
    assert!(input.sizes() == out.sizes());
    for step in 0..steps {
        for (row, total) in totals.iter_mut().enumerate().filter(|(row, _)| *row < rows) {
            // SAFETY: both elements exist.
            unsafe { *out.address(row, step) = advance(total, *input.address(row, step)) };
        }
    }
}

/// Scans down each of at most [`COLUMNS`] columns.
fn down_columns<T: Copy, Total: Copy>(
    input: View<2, T>,
    out: ViewMut<2, T>,
    start: Total,
    advance: &impl Fn(&mut Total, T) -> T,
) {
    let [steps, cols] = out.sizes();
    let mut totals = [start; COLUMNS];
    assert!(
        input.sizes() == out.sizes() && input.is_contiguous_along(1) && out.is_contiguous_along(1)
    );
    for step in 0..steps {
        let from = input.address(step, 0);
        let to = out.address(step, 0);
        for (col, total) in totals[..cols].iter_mut().enumerate() {
            // SAFETY: both elements exist, since rows are contiguous.
            unsafe { *to.add(col) = advance(total, *from.add(col)) };
        }
    }
}
