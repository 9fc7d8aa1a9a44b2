//! Routines for products whose weights are narrower than their result.

use firesteel_ir::{DType, Size};

use crate::Routine;
use crate::call::{Call, TensorArgument};
use crate::elements::Elements;
use crate::kernels::CHUNK;
use crate::matmul::SMALL_PRODUCT;
use crate::product::{FEW_ROWS, NarrowProduct, Quantisation};
use crate::view::View;

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

fn is_float(dtype: DType) -> bool {
    dtype == DType::F32 || dtype.is_half()
}

/// Whether ATen is faster on these operands, if it has instructions for their dtype.
fn is_large(call: &Call) -> Option<bool> {
    let ([rows, depth], [_, cols]) = (call.hints(0)?, call.hints(1)?);
    Some(rows.min(cols) > FEW_ROWS && rows * depth * cols > SMALL_PRODUCT)
}

/// `aten::_int_mm`.
pub fn multiply_integers(call: &Call) -> Option<Box<dyn Routine>> {
    let are_bytes = is_byte(call.meta(0)?.dtype) && call.meta(1)?.dtype == DType::I8;
    let gives_integers = call.results.first()?.as_ref()?.dtype == DType::I32;
    // On Intel processors with VNNI, ATen may have AMX, against which our tiles have not been timed.
    let favours_aten = call.processor.favours_mkl && call.processor.kernels.has_integer_tiles();
    if !are_bytes || !gives_integers || favours_aten && is_large(call)? {
        return None;
    }
    claim(call, CHUNK)
}

/// [`firesteel_ir::NARROW_PRODUCT`].
pub fn multiply(call: &Call) -> Option<Box<dyn Routine>> {
    let (left, weights) = (call.meta(0)?, call.meta(1)?);
    let is_supported = is_float(left.dtype)
        && (is_byte(weights.dtype) || weights.dtype.is_half())
        && (2..5).filter_map(|at| call.meta(at)).all(|it| is_byte(it.dtype) || is_float(it.dtype));
    if !is_supported || call.processor.has_bf16 && left.dtype == DType::BF16 && is_large(call)? {
        return None;
    }
    let Some(affine) = call.meta(3).or(call.meta(4)) else { return claim(call, CHUNK) };
    let depth = &weights.sizes[0];
    let group = usize::try_from(depth.exact_div(&affine.sizes[1])?.as_const()?).ok()?;
    let is_chunked = group.is_multiple_of(CHUNK) || affine.sizes[1] == Size::ONE;
    let is_supported =
        is_chunked && group > 0 && is_byte(weights.dtype) && weights.strides[0].is(1);
    claim(call, group.next_multiple_of(CHUNK)).filter(|_| is_supported)
}

fn claim(call: &Call, group: usize) -> Option<Box<dyn Routine>> {
    let (left, right, out) = (call.input(0)?, call.input(1)?, call.row_major_output(0)?);
    let [addend, zeros, scales] = [2, 3, 4].map(|position| call.input(position));
    call.mixed_routine(2, move |tensors, kernels, threads| {
        let out = tensors.write_elements(out);
        let quantisation = zeros.or(scales).map(|given| {
            let sizes = tensors.read_elements(given).sizes();
            let read = |argument: Option<TensorArgument>, neutral: &'static f32| match argument {
                Some(argument) => tensors.read_elements(argument),
                None => Elements::new(DType::F32, View::filled(neutral, sizes)),
            };
            Quantisation { zeros: read(zeros, &0.0), scales: read(scales, &1.0), group }
        });
        let product = NarrowProduct {
            left: tensors.read_elements(left),
            right: tensors.read_elements(right),
            quantisation,
            alpha: 1.0,
            beta: 1.0,
            addend: addend.map(|addend| tensors.read_elements(addend).broadcast(out.sizes())),
            epilogue: tensors.epilogue.as_ref(),
            out,
        };
        product.run(kernels, threads);
    })
}
