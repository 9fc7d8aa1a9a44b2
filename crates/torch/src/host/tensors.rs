//! Small operations on real tensors, whose layouts are given with symbolic sizes.

use firesteel_capture::object::Obj;
use firesteel_capture::trace::Device;
use firesteel_ir::{Size, TensorMeta};
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::host::refusal::refuse;
use firesteel_libtorch::shim::{Tensor, TensorRef};
pub use firesteel_libtorch::shim::{share_versions, with_grad};

pub fn evaluate(sizes: &[Size], symbols: &[i64]) -> SmallVec<[i64; 6]> {
    sizes.iter().map(|size| size.eval(symbols)).collect()
}

pub fn borrow<'a>(object: &'a Obj<'_>) -> PyResult<TensorRef<'a>> {
    TensorRef::of(object).ok_or_else(|| refuse("a tensor was expected"))
}

/// Whether the tensor has the dtype and sizes of `meta`.
pub fn has_form(tensor: TensorRef<'_>, meta: &TensorMeta, symbols: &[i64]) -> bool {
    let sizes = meta.sizes.iter().map(|size| size.eval(symbols));
    tensor.dtype() == Some(meta.dtype) && sizes.eq(tensor.sizes().iter().copied())
}

/// Whether the tensor has the strides of `meta`, ignoring dimensions of size 0 or 1.
pub fn has_strides(tensor: TensorRef<'_>, meta: &TensorMeta, symbols: &[i64]) -> bool {
    let mut dimensions = tensor.sizes().iter().zip(tensor.strides()).zip(&meta.strides);
    dimensions.all(|((&size, &stride), wanted)| size <= 1 || stride == wanted.eval(symbols))
}

pub fn zeros<'py>(
    py: Python<'py>,
    meta: &TensorMeta,
    symbols: &[i64],
    device: Device,
) -> PyResult<Obj<'py>> {
    let sizes = evaluate(&meta.sizes, symbols);
    let strides = evaluate(&meta.strides, symbols);
    let memory =
        Tensor::empty_on(device, meta.dtype, &[firesteel_runtime::span(&sizes, &strides)], &[1])?;
    memory.get().to_python(py)?.call_method0(intern!(py, "zero_"))?;
    memory.get().window(&sizes, &strides, 0)?.get().to_python(py)
}

/// Whether `object` is a plain tensor with exactly the dtype, sizes and strides of `meta`. Even the
/// strides of size-1 dimensions count, since PyTorch chooses the layouts of results by them.
pub fn has_layout(object: &Obj<'_>, meta: &TensorMeta, symbols: &[i64]) -> bool {
    let strides = meta.strides.iter().map(|stride| stride.eval(symbols));
    TensorRef::plain(object)
        .is_some_and(|it| has_form(it, meta, symbols) && strides.eq(it.strides().iter().copied()))
}

/// A copy with the given strides, which autograd does not track. The strides may leave gaps, or
/// repeat elements.
pub fn copy<'py>(object: &Obj<'py>, strides: &[i64]) -> PyResult<Obj<'py>> {
    let tensor = borrow(object)?;
    let dtype = tensor.dtype().ok_or_else(|| refuse("a dtype that kernels lack"))?;
    let copy = Tensor::empty_on(tensor.device(), dtype, tensor.sizes(), strides)?;
    copy.get().overwrite(tensor)?;
    copy.get().to_python(object.py())
}

pub fn duplicate<'py>(object: &Obj<'py>) -> PyResult<Obj<'py>> {
    copy(object, &SmallVec::<[i64; 6]>::from(borrow(object)?.strides()))
}

/// A tensor on the same memory with the layout of `meta`, which autograd does not track.
pub fn window<'py>(object: &Obj<'py>, meta: &TensorMeta, symbols: &[i64]) -> PyResult<Obj<'py>> {
    let sizes = evaluate(&meta.sizes, symbols);
    let strides = evaluate(&meta.strides, symbols);
    borrow(object)?
        .window(&sizes, &strides, meta.offset.eval(symbols))?
        .get()
        .to_python(object.py())
}

/// A tensor on the same memory and with the same version counter, which autograd does not take for
/// a view.
pub fn alias<'py>(object: &Obj<'py>, meta: &TensorMeta, symbols: &[i64]) -> PyResult<Obj<'py>> {
    let py = object.py();
    let offset = borrow(object)?.offset() + meta.offset.eval(symbols);
    let sizes = evaluate(&meta.sizes, symbols);
    let strides = evaluate(&meta.strides, symbols);
    let view =
        object.call_method1(intern!(py, "as_strided"), (&sizes[..], &strides[..], offset))?;
    view.call_method0(intern!(py, "detach"))
}

/// Whether the address range of one of the `written` tensors overlaps that of any other. Sweeps
/// over the ranges in order of address.
pub fn overlap(objects: &[Obj<'_>], written: &[usize]) -> bool {
    let mut ranges: SmallVec<[(usize, usize, bool); 16]> = SmallVec::with_capacity(objects.len());
    for object in objects {
        // Tensors on the meta device have no memory, and all start at zero.
        let range = TensorRef::plain(object).filter(|it| !it.data().is_null()).and_then(|tensor| {
            let bytes = firesteel_runtime::span(tensor.sizes(), tensor.strides()) as usize
                * tensor.dtype()?.bytes();
            Some((tensor.data() as usize, tensor.data() as usize + bytes, false))
        });
        ranges.push(range.unwrap_or_default());
    }
    written.iter().for_each(|&position| ranges[position].2 = true);
    ranges.sort_unstable();
    let mut any_end = 0;
    let mut written_end = 0;
    ranges.into_iter().filter(|(start, end, _)| start < end).any(|(start, end, is_written)| {
        let overlaps = start < if is_written { any_end } else { written_end };
        any_end = any_end.max(end);
        written_end = if is_written { written_end.max(end) } else { written_end };
        overlaps
    })
}
