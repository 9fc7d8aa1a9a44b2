//! Routines for `mm`, `addmm`, `bmm` and `baddbmm`, and the rules for when ATen is faster.

use firesteel_ir::DType;
use firesteel_ir::machine::Threads;

use crate::Routine;
use crate::call::{Call, Output, Processor, TensorArgument, Tensors};
use crate::kernels::Right;
use crate::parallel::{Serial, for_each, threads_for};
use crate::product::{FEW_ROWS, Product};

/// Below this many multiply-adds, calling ATen costs more than any BLAS could gain.
pub const SMALL_PRODUCT: usize = 1 << 20;

/// ATen's scalar loop is faster on a large batch of products too small to fill a vector's lanes.
const TINY_PRODUCT: usize = 100;
const MANY_MATRICES: usize = 64;

pub fn multiply(call: &Call) -> Option<Box<dyn Routine>> {
    claim(call, 0, 1.0, 0.0, None)
}

pub fn multiply_and_add(call: &Call) -> Option<Box<dyn Routine>> {
    let beta = call.number(3)?;
    let alpha = call.number(4)?;
    // An operand that is scaled by zero must not be read, so that its NaNs do not propagate.
    if alpha == 0.0 {
        return None;
    }
    claim(call, 1, alpha, beta, call.input(0).filter(|_| beta != 0.0))
}

/// [`firesteel_ir::PACKED_PRODUCT`].
pub fn multiply_packed(call: &Call) -> Option<Box<dyn Routine>> {
    let (left, right, addend) = (call.input(0)?, call.input(1)?, call.input(2));
    let out = call.row_major_output(0)?;
    call.routine(DType::F32, 3, move |tensors, kernels, threads| {
        let right = Right::Packed(tensors.read(right));
        Product::new(tensors.read::<2, f32>(left), right, tensors.write(out))
            .plus(1.0, addend.map(|addend| tensors.read(addend)))
            .then(tensors.epilogue.as_ref())
            .run(kernels, threads);
    })
}

/// `_grouped_mm`, in which each run of rows has a matrix of its own. The third argument holds the
/// ends of the runs. ATen keeps the call, since only it says what is wrong with bad ones.
pub fn multiply_groups(call: &Call) -> Option<Box<dyn Routine>> {
    let [rows, matrices, ends] = [call.meta(0)?, call.meta(1)?, call.meta(2)?];
    let dtype = call.results.first()?.as_ref()?.dtype;
    let is_regular = [rows.dtype, matrices.dtype, ends.dtype] == [dtype, dtype, DType::I32]
        && [rows.rank(), matrices.rank(), ends.rank()] == [2, 3, 1]
        && (dtype == DType::F32 || dtype.is_half());
    if !is_regular || call.input(3).is_some() || call.processor.has_aten {
        return None;
    }
    let groups = Groups {
        left: call.input(0)?,
        right: call.input(1)?,
        ends: call.input(2)?,
        out: call.row_major_output(0)?,
    };
    call.mixed_routine(3, move |tensors, kernels, threads| match dtype {
        DType::F32 => groups.run::<f32>(tensors, |product| product.run(kernels, threads)),
        _ => groups.run::<u16>(tensors, |product| product.of_halves(dtype).run(kernels, threads)),
    })
}

struct Groups {
    left: TensorArgument,
    right: TensorArgument,
    ends: TensorArgument,
    out: Output,
}

impl Groups {
    /// Rows after the last run, which eager leaves undefined, are not written.
    fn run<T: Copy>(&self, tensors: &Tensors, run: impl Fn(Product<T>)) {
        let left = tensors.read::<2, T>(self.left);
        let right = tensors.read::<3, T>(self.right);
        let ends = tensors.read::<1, i32>(self.ends);
        let out = tensors.write::<2, T>(self.out);
        let mut start = 0;
        for group in 0..ends.sizes()[0].min(right.sizes()[0]) {
            let end = (ends.get(group).max(0) as usize).clamp(start, out.sizes()[0]);
            run(Product::new(
                left.narrow(0, start..end),
                right.at([group]),
                out.narrow(0, start..end),
            ));
            start = end;
        }
    }
}

/// The two matrices to multiply are the arguments at `first` and `first + 1`.
fn claim(
    call: &Call,
    first: usize,
    alpha: f64,
    beta: f64,
    addend: Option<TensorArgument>,
) -> Option<Box<dyn Routine>> {
    let left = call.input(first)?;
    let right = call.input(first + 1)?;
    let out = call.row_major_output(0)?;
    let [batch, rows, depth] = call.hints(first)?;
    let [_, _, cols] = call.hints(first + 1)?;
    let dtype = call.meta(first)?.dtype;
    let Processor { favours_mkl, has_bf16, has_aten, .. } = call.processor;
    let large = rows.min(cols) > FEW_ROWS && rows * depth * cols > SMALL_PRODUCT;
    let tiny = has_aten && batch > MANY_MATRICES && rows * depth * cols < TINY_PRODUCT;
    if tiny || favours_mkl && large || has_bf16 && dtype == DType::BF16 && large {
        return None;
    }
    let matmul = Matmul { left, right, addend, out, alpha, beta };
    match dtype {
        DType::F32 => call.routine(dtype, 3, move |tensors, kernels, threads| {
            matmul.run::<f32>(tensors, threads, |product, threads| product.run(kernels, threads));
        }),
        DType::F64 => call.routine(dtype, 3, move |tensors, kernels, threads| {
            matmul.run(tensors, threads, |product, threads| product.run(&kernels.double, threads));
        }),
        DType::F16 | DType::BF16 => call.routine(dtype, 3, move |tensors, kernels, threads| {
            matmul.run::<u16>(tensors, threads, |product, threads| {
                product.of_halves(dtype).run(kernels, threads)
            });
        }),
        _ => None,
    }
}

struct Matmul {
    left: TensorArgument,
    right: TensorArgument,
    addend: Option<TensorArgument>,
    out: Output,
    alpha: f64,
    beta: f64,
}

impl Matmul {
    fn run<T: Copy>(
        &self,
        tensors: &Tensors,
        threads: &dyn Threads,
        run: impl Fn(Product<T>, &dyn Threads),
    ) {
        let left = tensors.read::<3, T>(self.left);
        let right = tensors.read::<3, T>(self.right);
        let out = tensors.write::<3, T>(self.out);
        let addend = self.addend.map(|addend| tensors.read(addend).broadcast(out.sizes()));
        let product = |index: usize| {
            let product = Product::new(left.at([index]), right.at([index]), out.at([index]))
                .times(self.alpha);
            product
                .plus(self.beta, addend.map(|addend| addend.at([index])))
                .then(tensors.epilogue.as_ref())
        };
        let batch = out.sizes()[0];
        if batch <= 1 || threads_for(product(0).work(), threads) > batch {
            (0..batch).for_each(|index| run(product(index), threads));
        } else {
            // SAFETY: each item writes its own matrix of the batch.
            unsafe {
                for_each(threads, batch, product(0).work(), &|index| run(product(index), &Serial))
            }
        }
    }
}
