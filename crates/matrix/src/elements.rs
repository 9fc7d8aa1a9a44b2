//! Matrices whose dtype is known only at run time.

use std::ops::Range;

use firesteel_ir::DType;

use crate::view::{Read, Strided};

#[derive(Clone, Copy)]
pub struct Elements<'a, Access = Read> {
    pub dtype: DType,
    /// The first byte of each element.
    bytes: Strided<'a, 2, Access, u8>,
}

impl<'a, Access: Copy> Elements<'a, Access> {
    #[inline]
    pub fn new<T: Copy>(dtype: DType, view: Strided<'a, 2, Access, T>) -> Self {
        assert!(dtype.bytes() == size_of::<T>());
        let strides = view.strides().map(|stride| stride * size_of::<T>());
        // SAFETY: these are bytes of the view's elements.
        let bytes = unsafe { Strided::from_raw(view.first().cast(), view.sizes(), strides) };
        Elements { dtype, bytes }
    }

    /// `T` must be a type of numbers, for which all bit patterns are valid.
    #[inline]
    pub fn typed<T: Copy>(self) -> Strided<'a, 2, Access, T> {
        assert!(self.dtype.bytes() == size_of::<T>());
        let strides = self.bytes.strides().map(|stride| stride / size_of::<T>());
        // SAFETY: this undoes `new`.
        unsafe { Strided::from_raw(self.bytes.first().cast(), self.sizes(), strides) }
    }

    #[inline]
    pub fn sizes(&self) -> [usize; 2] {
        self.bytes.sizes()
    }

    #[inline]
    pub fn byte_strides(&self) -> [usize; 2] {
        self.bytes.strides()
    }

    #[inline]
    pub fn is_contiguous_along(&self, dim: usize) -> bool {
        self.byte_strides()[dim] == self.dtype.bytes() || self.sizes()[dim] <= 1
    }

    #[inline]
    pub fn narrow(self, dim: usize, range: Range<usize>) -> Self {
        Elements { bytes: self.bytes.narrow(dim, range), ..self }
    }

    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        self.narrow(0, rows).narrow(1, cols)
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Elements { bytes: self.bytes.transposed(), ..self }
    }

    /// All elements as one row, if they are evenly spaced.
    #[inline]
    pub fn as_row(self) -> Option<Self> {
        Some(Elements { bytes: self.bytes.flatten(0)?, ..self })
    }
}

impl Elements<'_> {
    #[inline]
    pub fn broadcast(self, sizes: [usize; 2]) -> Self {
        Elements { bytes: self.bytes.broadcast(sizes), ..self }
    }
}
