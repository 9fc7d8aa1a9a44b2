//! `mm` and `addmm`, and their batched forms.

use firesteel_ir::machine::Threads;

use crate::Routine;
use crate::call::{Call, Input};
use crate::parallel::{Serial, for_each, threads_for};
use crate::product::{FEW_ROWS, Product};

/// Below this many multiply-adds, calling ATen costs more than any BLAS could gain.
const SMALL_PRODUCT: usize = 1 << 20;

/// ATen's scalar loop is faster on a large batch of products too small to fill a vector's lanes.
const TINY_PRODUCT: usize = 100;
const MANY_MATRICES: usize = 64;

pub fn multiply(call: &Call) -> Option<Box<dyn Routine>> {
    claim(call, 0, 1.0, 0.0, None)
}

pub fn multiply_and_add(call: &Call) -> Option<Box<dyn Routine>> {
    let (beta, alpha) = (call.number(3)?, call.number(4)?);
    // A term with a factor of zero is never read, so that its NaNs do not spread.
    if alpha == 0.0 {
        return None;
    }
    claim(call, 1, alpha, beta, call.input(0).filter(|_| beta != 0.0))
}

/// The factors are the arguments at `first` and after it.
fn claim(call: &Call, first: usize, alpha: f32, beta: f32, addend: Option<Input>) -> Option<Box<dyn Routine>> {
    let (left, right, out) = (call.input(first)?, call.input(first + 1)?, call.row_major_output(0)?);
    let ([batch, rows, depth], [_, _, cols]) = (call.hints(first)?, call.hints(first + 1)?);
    if call.processor.favours_mkl && rows.min(cols) > FEW_ROWS && rows * depth * cols > SMALL_PRODUCT {
        return None;
    }
    if batch > MANY_MATRICES && rows * depth * cols < TINY_PRODUCT {
        return None;
    }
    call.routine(3, move |tensors, kernels, threads| {
        let (left, right, out) = (tensors.read::<3>(left), tensors.read::<3>(right), tensors.write::<3>(out));
        let addend = addend.map(|addend| tensors.read(addend).broadcast(out.sizes()));
        let one = |index: usize, threads: &dyn Threads| {
            let product = Product::new(left.at([index]), right.at([index]), out.at([index]));
            product.times(alpha).plus(beta, addend.map(|addend| addend.at([index]))).run(kernels, threads);
        };
        let [batch, rows, cols] = out.sizes();
        let work = Product::work([rows, left.sizes()[2], cols]);
        if batch == 1 || threads_for(work, threads) > batch {
            (0..batch).for_each(|index| one(index, threads));
        } else {
            // SAFETY: each item writes its own matrix of the batch.
            unsafe { for_each(threads, batch, work, &|index| one(index, &Serial)) }
        }
    })
}
