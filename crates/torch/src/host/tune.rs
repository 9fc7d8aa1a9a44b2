//! Chooses between our routine and ATen for a call by timing both, under `mode="max-autotune"`.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use firesteel_capture::trace::Device;
use firesteel_ir::{Arg, Shapes, Size, TensorMeta};
use firesteel_matrix::Routine;
use firesteel_runtime::{Layout, Operand};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::arguments::Operator;
use firesteel_libtorch::shim::{self, Pool, Tensor};

/// Each candidate is timed this many times and its best time counts, so cold caches and page faults
/// in the first run do not matter.
const ROUNDS: usize = 4;

/// The usual choice stands unless the other is this much faster, so that noise seldom decides.
const MARGIN: f64 = 1.15;

/// An operator with its arguments and results at their example sizes.
type Key = (String, Vec<Arg<TensorMeta>>, Vec<Option<TensorMeta>>);

/// Whether our routine won. Equal calls are timed once, so they get the same code throughout a
/// process.
static VERDICTS: LazyLock<Mutex<FxHashMap<Key, bool>>> = LazyLock::new(Mutex::default);

/// Like [`firesteel_matrix::find`], but decides by timing.
pub fn faster_routine(
    py: Python<'_>,
    name: &str,
    args: &[Arg<TensorMeta>],
    results: &[Option<TensorMeta>],
    shapes: &Shapes,
) -> Option<Box<dyn Routine>> {
    let routine = firesteel_matrix::find_candidate(name, args, results, shapes)?;
    let example = |meta: &TensorMeta| TensorMeta {
        offset: Size::ZERO,
        ..meta.map_sizes(&|size| shapes.hint(size).into())
    };
    let key: Key = (
        name.into(),
        args.iter().map(|arg| arg.map(&mut |meta| example(meta))).collect(),
        results.iter().map(|result| result.as_ref().map(example)).collect(),
    );
    // The lock is not held while ATen runs, since ATen lets other Python threads run.
    let verdicts = || VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    let known = verdicts().get(&key).copied();
    let wins = known.unwrap_or_else(|| {
        let is_usual = firesteel_matrix::find(name, args, results, shapes).is_some();
        let wins = race(py, &key, &*routine, shapes.hints()).map_or(is_usual, |[ours, aten]| {
            tracing::debug!(target: "benchmarking", "tuning {name}: {ours:.1?} for our routine, {aten:.1?} for ATen");
            if is_usual { ours <= aten.mul_f64(MARGIN) } else { ours.mul_f64(MARGIN) < aten }
        });
        *verdicts().entry(key).or_insert(wins)
    });
    wins.then_some(routine)
}

/// The times of `routine` and of ATen, on tensors of zeros.
fn race(
    py: Python<'_>,
    (name, args, results): &Key,
    routine: &dyn Routine,
    symbols: &[i64],
) -> PyResult<[Duration; 2]> {
    let mut metas = Vec::new();
    args.iter().for_each(|arg| arg.visit(&mut |meta| metas.push(meta)));
    let tensors: Vec<_> =
        metas.into_iter().chain(results.iter().flatten()).map(zeros).collect::<PyResult<_>>()?;
    let pointers: Vec<_> = tensors.iter().map(|tensor| tensor.get().data()).collect();

    let mut position = 0;
    let mut operand = |meta: &TensorMeta| {
        position += 1;
        Operand {
            owner: Some(&tensors[position - 1]),
            data: pointers[position - 1],
            layout: Layout::of(meta, &[]),
        }
    };
    let operands: Vec<_> = args.iter().map(|arg| arg.map(&mut operand)).collect();
    let operator = Operator::find(py, name, Device::CPU)?;

    let mut best = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        let start = Instant::now();
        // SAFETY: each tensor has memory of its own, in the layout that `symbols` give it.
        unsafe { routine.run(&pointers, symbols, &Pool, [None; 2]) };
        let middle = Instant::now();
        shim::below_autograd(|| operator.call(py, &operands, symbols))?;
        best = [best[0].min(middle - start), best[1].min(middle.elapsed())];
    }
    Ok(best)
}

fn zeros(meta: &TensorMeta) -> PyResult<Tensor> {
    let layout = Layout::of(meta, &[]);
    let tensor = Tensor::empty(layout.dtype, &layout.sizes, &layout.strides)?;
    if layout.bytes() > 0 {
        // SAFETY: the tensor is fresh, and spans this many bytes.
        unsafe { tensor.get().data().write_bytes(0, layout.bytes()) };
    }
    Ok(tensor)
}
