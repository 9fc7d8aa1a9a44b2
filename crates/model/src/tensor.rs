//! The tensors that a model takes and gives.

use std::slice::from_raw_parts;

use firesteel_ir::DType;

use crate::host::Block;

/// A Rust type that holds the elements of one dtype.
///
/// # Safety
/// The type has the dtype's size, and every bit pattern is a value of it.
pub unsafe trait Element: Copy {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        // SAFETY: these are plain numbers.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(u8: U8, i8: I8, i16: I16, i32: I32, i64: I64, half::f16: F16, half::bf16: BF16, f32: F32, f64: F64);

/// The name that PyTorch and NumPy have for a dtype.
pub fn dtype_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "uint8",
        DType::I8 => "int8",
        DType::I16 => "int16",
        DType::I32 => "int32",
        DType::I64 => "int64",
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F32 => "float32",
        DType::F64 => "float64",
        DType::C64 => "complex64",
        DType::C128 => "complex128",
    }
}

/// The inverse of [`dtype_name`].
pub fn dtype_named(name: &str) -> Option<DType> {
    DType::ALL.into_iter().find(|dtype| dtype_name(*dtype) == name)
}

/// An input: the caller's elements, in row-major order.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub dtype: DType,
    pub sizes: &'a [usize],
    /// Aligned to the size of an element. A `Bool` is one byte, which is 0 or 1.
    pub bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    pub fn new<T: Element>(elements: &'a [T], sizes: &'a [usize]) -> Self {
        // SAFETY: an element has no padding.
        let bytes = unsafe { from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) };
        TensorView { dtype: T::DTYPE, sizes, bytes }
    }

    /// The bytes that a tensor of this dtype and these sizes has. `None` if no tensor is that large.
    pub fn byte_count(dtype: DType, sizes: &[usize]) -> Option<usize> {
        let bytes = sizes.iter().try_fold(dtype.bytes(), |bytes, size| bytes.checked_mul(*size))?;
        isize::try_from(bytes).is_ok().then_some(bytes)
    }
}

/// A result, which owns its elements. They are in row-major order.
pub struct Tensor {
    pub(crate) dtype: DType,
    pub(crate) sizes: Vec<usize>,
    pub(crate) block: Block,
}

impl Tensor {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub fn bytes(&self) -> &[u8] {
        self.block.bytes()
    }

    /// The address of the first element, through which the elements may also be written.
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.start()
    }

    /// The elements, or `None` if `T` is not their type.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        // SAFETY: any bits are an element, and a block is aligned for every dtype.
        (self.dtype == T::DTYPE).then(|| unsafe { self.bytes().align_to().1 })
    }

    /// The tensor as an input, for the next call.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, sizes: &self.sizes, bytes: self.bytes() }
    }
}
