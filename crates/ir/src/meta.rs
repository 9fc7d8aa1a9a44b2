//! The dtype and layout of a tensor.

use std::fmt;

use smallvec::{SmallVec, smallvec};

use crate::{DType, Shapes, Size};

pub type Sizes = SmallVec<[Size; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorMeta {
    pub dtype: DType,
    pub sizes: Sizes,
    /// In elements, and never negative.
    pub strides: Sizes,
    /// In elements, from the first element of the tensor that this one views. Zero for all but
    /// views.
    pub offset: Size,
}

impl TensorMeta {
    pub fn contiguous(dtype: DType, sizes: &[Size]) -> Self {
        Self::dense(dtype, sizes, 0..sizes.len())
    }

    /// A layout with no gaps, whose dimensions lie in `order` from the outermost to the innermost.
    pub fn dense(
        dtype: DType,
        sizes: &[Size],
        order: impl DoubleEndedIterator<Item = usize>,
    ) -> Self {
        let mut strides: Sizes = smallvec![Size::ZERO; sizes.len()];
        let mut step = Size::ONE;
        for dim in order.rev() {
            strides[dim] = step.clone();
            if !sizes[dim].is(0) {
                step = step * &sizes[dim];
            }
        }
        TensorMeta { dtype, sizes: sizes.into(), strides, offset: Size::ZERO }
    }

    pub fn rank(&self) -> usize {
        self.sizes.len()
    }

    pub fn numel(&self) -> Size {
        Size::product(&self.sizes)
    }

    /// The number of elements from the tensor's first to its last, gaps included. Meaningless if a
    /// symbolic size is zero.
    pub fn span(&self) -> Size {
        if self.sizes.iter().any(|size| size.is(0)) {
            return Size::ZERO;
        }
        self.sizes
            .iter()
            .zip(&self.strides)
            .fold(Size::ONE, |span, (size, stride)| span + (size - 1) * stride)
    }

    /// Whether its elements fill a block of memory from its start, with no gaps.
    pub fn is_dense(&self) -> bool {
        self.offset.is(0) && self.span() == self.numel()
    }

    /// Whether its dimensions, taken in some order, are contiguous. Unlike [`Self::is_dense`], this
    /// rules out a layout whose overlaps make up for its gaps.
    pub fn is_permuted_contiguous(&self) -> bool {
        let mut dims: Vec<_> = (0..self.rank()).filter(|&dim| !self.sizes[dim].is(1)).collect();
        let mut step = Size::ONE;
        while let Some(position) = dims.iter().position(|&dim| self.strides[dim] == step) {
            step = step * &self.sizes[dims.swap_remove(position)];
        }
        dims.is_empty() && self.offset.is(0)
    }

    /// The bytes of its distinct elements, at the example values of the symbols.
    pub fn bytes(&self, shapes: &Shapes) -> i64 {
        let sizes = self.sizes.iter().zip(&self.strides);
        let counts = sizes.filter(|(size, stride)| !stride.is(0) || size.is(0));
        let counts = counts.map(|(size, _)| shapes.hint(size));
        counts.fold(self.dtype.bytes() as i64, i64::saturating_mul)
    }

    /// Whether two layouts of the same sizes have equal strides, ignoring dimensions of size 1.
    pub fn has_strides_of(&self, other: &TensorMeta) -> bool {
        (0..self.rank()).all(|dim| self.sizes[dim].is(1) || self.strides[dim] == other.strides[dim])
    }

    pub fn map_sizes(&self, f: &impl Fn(&Size) -> Size) -> Self {
        let sizes = self.sizes.iter().map(f).collect();
        let strides = self.strides.iter().map(f).collect();
        TensorMeta { dtype: self.dtype, sizes, strides, offset: f(&self.offset) }
    }
}

/// `f32[2, s0]`, then `{strides}` unless they are contiguous, then `@offset` unless it is zero.
impl fmt::Display for TensorMeta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |sizes: &Sizes| sizes.iter().map(Size::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "{}[{}]", self.dtype, list(&self.sizes))?;
        if self.strides != Self::contiguous(self.dtype, &self.sizes).strides {
            write!(f, "{{{}}}", list(&self.strides))?;
        }
        if !self.offset.is(0) {
            write!(f, "@{}", self.offset)?;
        }
        Ok(())
    }
}
