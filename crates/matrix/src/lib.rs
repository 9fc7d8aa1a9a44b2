//! CPU routines for matrix products, convolution and attention, and for other operators that do not
//! fit a loop kernel: the recurrence of an LSTM, cumulative sums, sorting and the gradient of `EmbeddingBag`.
//!
//! [`find`] *claims* an ATen call, which means that it returns a routine for it, if the routine is
//! faster than ATen. The first three build on the matrix product in `product`,
//! which builds on the SIMD microkernels in `kernels`.

mod attention;
mod bags;
mod call;
mod convolution;
mod elements;
mod epilogue;
mod kernels;
mod lstm;
mod matmul;
mod parallel;
mod product;
mod quantised;
mod scan;
mod scratch;
mod sorting;
#[cfg(test)]
mod tests;
mod view;

use firesteel_ir::machine::Threads;
use firesteel_ir::{
    Arg, DType, LSTM, LSTM_BACKWARD, NARROW_PRODUCT, PACKED_CONVOLUTION, PACKED_PRODUCT, Shapes,
    TensorMeta,
};

use call::{Call, Processor};
pub use epilogue::{Epilogue, Epilogues, row_length};

/// A replacement for one call of an ATen operator.
pub trait Routine: Send + Sync {
    /// # Safety
    /// `tensors` points at the first element of each tensor argument in order, then of each result
    /// that is `Some`. They have the layouts that [`find`] was given, at these values of the
    /// symbols, and no result overlaps another tensor. An epilogue needs the result to have a
    /// [`row_length`], and must write no argument.
    unsafe fn run(
        &self,
        tensors: &[*mut u8],
        symbols: &[i64],
        threads: &dyn Threads,
        epilogues: Epilogues,
    );
}

/// The routine for a call, or `None` if ATen should run it. The call must be one that eager
/// accepts. No condition is added to `shapes`, so the routine serves all values of the symbols.
pub fn find(
    name: &str,
    args: &[Arg<TensorMeta>],
    results: &[Option<TensorMeta>],
    shapes: &Shapes,
) -> Option<Box<dyn Routine>> {
    claim(name, &Call { args, results, shapes, processor: Processor::detect()? })
}

/// Like [`find`], but also claims calls for which ATen is expected to be faster on this processor.
/// It is meant for callers that time both.
pub fn find_candidate(
    name: &str,
    args: &[Arg<TensorMeta>],
    results: &[Option<TensorMeta>],
    shapes: &Shapes,
) -> Option<Box<dyn Routine>> {
    let processor = Processor { favours_mkl: false, has_bf16: false, ..Processor::detect()? };
    claim(name, &Call { args, results, shapes, processor })
}

/// Like [`find`], for a host without ATen. Whether it claims a call depends neither on the
/// processor nor on the example values of the symbols.
pub fn find_standalone(
    name: &str,
    args: &[Arg<TensorMeta>],
    results: &[Option<TensorMeta>],
    shapes: &Shapes,
) -> Option<Box<dyn Routine>> {
    claim(name, &standalone_call(args, results, shapes))
}

/// One routine for two calls of [`PACKED_CONVOLUTION`], if that is faster. The second reads the
/// result of the first, the *intermediate*, whose memory is overwritten and never holds it whole.
/// `args` has the arguments of both, and `results` the result of the second.
pub fn find_pair(
    args: &[Arg<TensorMeta>],
    results: &[Option<TensorMeta>],
    shapes: &Shapes,
) -> Option<Box<dyn Routine>> {
    convolution::pair(&standalone_call(args, results, shapes))
}

fn standalone_call<'a>(
    args: &'a [Arg<TensorMeta>],
    results: &'a [Option<TensorMeta>],
    shapes: &'a Shapes,
) -> Call<'a> {
    let kernels = Processor::vector_kernels().unwrap_or(kernels::portable());
    Call { args, results, shapes, processor: Processor::standalone(kernels) }
}

/// Whether the routines are known to keep up with ATen on this processor.
pub fn rivals_aten() -> bool {
    Processor::detect().is_some()
}

/// Whether convolution and attention in this 16-bit dtype are faster when computed in `f32`.
pub fn prefers_f32_to(dtype: DType) -> bool {
    Processor::detect()
        .is_some_and(|it| dtype == DType::F16 || dtype == DType::BF16 && !it.has_bf16)
}

fn claim(name: &str, call: &Call) -> Option<Box<dyn Routine>> {
    match name.strip_prefix("aten::").unwrap_or(name) {
        NARROW_PRODUCT => quantised::multiply(call),
        LSTM => lstm::forward(call),
        LSTM_BACKWARD => lstm::backward(call),
        PACKED_PRODUCT => matmul::multiply_packed(call),
        PACKED_CONVOLUTION => convolution::forward_packed(call),
        "_int_mm" => quantised::multiply_integers(call),
        "sort.stable" => sorting::sort(call),
        "topk" => sorting::top(call),
        "_embedding_bag_backward" => bags::backward(call),
        "mm" | "bmm" => matmul::multiply(call),
        "addmm" | "baddbmm" => matmul::multiply_and_add(call),
        "_grouped_mm" => matmul::multiply_groups(call),
        "cumsum" => scan::sum(call),
        "cumprod" => scan::product(call),
        "convolution" => convolution::forward(call),
        "convolution_backward" => convolution::backward(call),
        "_scaled_dot_product_flash_attention_for_cpu" => attention::forward(call),
        "_scaled_dot_product_flash_attention_for_cpu_backward" => attention::backward(call),
        _ => None,
    }
}
