//! Strided views of memory. Bounds are checked when a view is sliced, so kernels can use raw
//! pointers within it.
//!
//! Kernels call these methods in their loops, so all are marked `#[inline]`, which works however
//! the crate is linked.

use std::array;
use std::marker::PhantomData;
use std::ops::Range;

/// An `N`-dimensional view of elements that stay valid for `'a`. `Access` is [`Read`] or [`Write`].
/// Strides count elements.
#[derive(Clone, Copy)]
pub struct Strided<'a, const N: usize, Access, T = f32> {
    first: *mut T,
    sizes: [usize; N],
    strides: [usize; N],
    access: PhantomData<&'a Access>,
}

#[derive(Clone, Copy)]
pub struct Read;
#[derive(Clone, Copy)]
pub struct Write;

pub type View<'a, const N: usize, T = f32> = Strided<'a, N, Read, T>;

/// A writable view. Like a `&Cell`, it can be copied and written through. Only
/// [`crate::parallel::spread`] may hand it to another thread.
pub type ViewMut<'a, const N: usize, T = f32> = Strided<'a, N, Write, T>;

impl<'a, const N: usize, Access: Copy, T: Copy> Strided<'a, N, Access, T> {
    /// # Safety
    /// Every element allows `Access` for `'a`, and no other code writes it meanwhile.
    #[inline]
    pub unsafe fn from_raw(first: *mut T, sizes: [usize; N], strides: [usize; N]) -> Self {
        Strided { first, sizes, strides, access: PhantomData }
    }

    #[inline]
    pub fn first(&self) -> *mut T {
        self.first
    }

    #[inline]
    pub fn sizes(&self) -> [usize; N] {
        self.sizes
    }

    #[inline]
    pub fn strides(&self) -> [usize; N] {
        self.strides
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sizes.contains(&0)
    }

    /// Whether the view is contiguous along `dim`.
    #[inline]
    pub fn is_contiguous_along(&self, dim: usize) -> bool {
        self.strides[dim] == 1 || self.sizes[dim] <= 1
    }

    #[inline]
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.sizes[dim]);
        self.first = self.first.wrapping_add(range.start * self.strides[dim]);
        self.sizes[dim] = range.len();
        self
    }

    /// Selects `count` elements along `dim`, starting at `first` and `step` apart. `count` must be
    /// at least 1.
    #[inline]
    pub fn stepped(self, dim: usize, first: usize, count: usize, step: usize) -> Self {
        let mut view = self.narrow(dim, first..first + (count - 1) * step + 1);
        view.sizes[dim] = count;
        view.strides[dim] *= step;
        view
    }

    /// Indexes the first `K` dimensions, like `x[i, j]` in PyTorch.
    #[inline]
    pub fn at<const K: usize, const M: usize>(
        self,
        index: [usize; K],
    ) -> Strided<'a, M, Access, T> {
        const { assert!(K + M == N) };
        let first =
            (0..K).fold(self, |view, dim| view.narrow(dim, index[dim]..index[dim] + 1)).first;
        let sizes = array::from_fn(|dim| self.sizes[K + dim]);
        let strides = array::from_fn(|dim| self.strides[K + dim]);
        Strided { first, sizes, strides, access: PhantomData }
    }

    #[inline]
    pub fn permute(self, order: [usize; N]) -> Self {
        assert!((0..N).all(|dim| order.contains(&dim)));
        Strided {
            sizes: order.map(|dim| self.sizes[dim]),
            strides: order.map(|dim| self.strides[dim]),
            ..self
        }
    }

    /// Views the elements of a contiguous view with other sizes.
    #[inline]
    pub fn reshape<const M: usize>(self, sizes: [usize; M]) -> Strided<'a, M, Access, T> {
        let all = self.flatten(0).filter(|all| all.is_contiguous_along(1));
        assert!(all.is_some_and(|all| all.sizes[1] == sizes.iter().product()));
        let strides = array::from_fn(|dim| sizes[dim + 1..].iter().product());
        Strided { first: self.first, sizes, strides, access: PhantomData }
    }

    /// Views the elements as a matrix: the dimensions before `split` merge into rows, and the rest
    /// into columns. `None` if the strides do not allow that.
    #[inline]
    pub fn flatten(self, split: usize) -> Option<Strided<'a, 2, Access, T>> {
        let merge = |dims: Range<usize>| {
            if self.is_empty() {
                return Some((self.sizes[dims].iter().product(), 1));
            }
            dims.rev().filter(|&dim| self.sizes[dim] != 1).try_fold(
                (1, 1),
                |(size, stride), dim| match size {
                    1 => Some((self.sizes[dim], self.strides[dim])),
                    _ => (self.strides[dim] == size * stride)
                        .then_some((size * self.sizes[dim], stride)),
                },
            )
        };
        let rows = merge(0..split)?;
        let cols = merge(split..N)?;
        Some(Strided {
            first: self.first,
            sizes: [rows.0, cols.0],
            strides: [rows.1, cols.1],
            access: PhantomData,
        })
    }
}

impl<'a, Access: Copy, T: Copy> Strided<'a, 2, Access, T> {
    /// Undoes `flatten(3)`.
    #[inline]
    pub fn unflatten(self, sizes: [usize; 4]) -> Strided<'a, 4, Access, T> {
        assert!(self.sizes == [sizes[0] * sizes[1] * sizes[2], sizes[3]]);
        let [down, across] = self.strides;
        let strides = [sizes[1] * sizes[2] * down, sizes[2] * down, down, across];
        Strided { first: self.first, sizes, strides, access: PhantomData }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Strided {
            sizes: [self.sizes[1], self.sizes[0]],
            strides: [self.strides[1], self.strides[0]],
            ..self
        }
    }

    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        self.narrow(0, rows).narrow(1, cols)
    }

    /// The address of an element, which is valid if the element exists.
    #[inline]
    pub fn address(&self, row: usize, col: usize) -> *mut T {
        self.first.wrapping_add(row * self.strides[0] + col * self.strides[1])
    }
}

impl<const N: usize, T: Copy> View<'_, N, T> {
    /// Expands dimensions of size 1 to `sizes`, with a stride of 0.
    #[inline]
    pub fn broadcast(mut self, sizes: [usize; N]) -> Self {
        for (dim, size) in sizes.into_iter().enumerate() {
            if self.sizes[dim] != size {
                assert_eq!(self.sizes[dim], 1);
                self.sizes[dim] = size;
                self.strides[dim] = 0;
            }
        }
        self
    }

    #[inline]
    pub fn filled(value: &'static T, sizes: [usize; N]) -> Self {
        Strided {
            first: std::ptr::from_ref(value).cast_mut(),
            sizes,
            strides: [0; N],
            access: PhantomData,
        }
    }
}

impl<T: Copy> View<'_, 1, T> {
    #[inline]
    pub fn get(&self, index: usize) -> T {
        // SAFETY: `at` checks that the element exists.
        unsafe { *self.at::<1, 0>([index]).first }
    }
}

impl<T: Copy> ViewMut<'_, 1, T> {
    #[inline]
    pub fn set(&self, index: usize, value: T) {
        // SAFETY: `at` checks that the element exists.
        unsafe { *self.at::<1, 0>([index]).first = value }
    }
}

impl<'a, const N: usize, T: Copy> ViewMut<'a, N, T> {
    /// A row-major view of the start of `memory`.
    #[inline]
    pub fn dense(memory: &'a mut [T], sizes: [usize; N]) -> Self {
        assert!(sizes.iter().product::<usize>() <= memory.len());
        let strides = array::from_fn(|dim| sizes[dim + 1..].iter().product());
        Strided { first: memory.as_mut_ptr(), sizes, strides, access: PhantomData }
    }

    #[inline]
    pub fn view(self) -> View<'a, N, T> {
        Strided { first: self.first, sizes: self.sizes, strides: self.strides, access: PhantomData }
    }
}

/// The offsets of the rows, or of the columns, of a [`Gathered`] matrix.
#[derive(Clone, Copy)]
pub enum Offsets<'a> {
    Even { count: usize, step: usize },
    Listed(&'a [usize]),
}

impl Offsets<'_> {
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Offsets::Even { count, .. } => *count,
            Offsets::Listed(offsets) => offsets.len(),
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> usize {
        match self {
            Offsets::Even { step, .. } => index * step,
            Offsets::Listed(offsets) => offsets[index],
        }
    }
}

/// A matrix whose element `(i, j)` lies at `first + rows[i] + cols[j]`. It can describe a
/// convolution's im2col matrix without copying the windows.
#[derive(Clone, Copy)]
pub struct Gathered<'a, T = f32> {
    first: View<'a, 0, T>,
    sides: [Offsets<'a>; 2],
}

impl<'a, T> From<View<'a, 2, T>> for Gathered<'a, T> {
    #[inline]
    fn from(view: View<'a, 2, T>) -> Self {
        let first = Strided { first: view.first, sizes: [], strides: [], access: PhantomData };
        Gathered {
            first,
            sides: [0, 1]
                .map(|dim| Offsets::Even { count: view.sizes[dim], step: view.strides[dim] }),
        }
    }
}

impl<'a, T: Copy> Gathered<'a, T> {
    /// Panics if an element would lie outside the memory that `source` spans.
    #[inline]
    pub fn new<const N: usize>(
        source: View<'a, N, T>,
        rows: &'a [usize],
        cols: &'a [usize],
    ) -> Self {
        if let (Some(row), Some(col)) = (rows.iter().max(), cols.iter().max()) {
            assert!(!source.is_empty());
            assert!(
                row + col <= (0..N).map(|dim| (source.sizes[dim] - 1) * source.strides[dim]).sum()
            );
        }
        let first = Strided { first: source.first, sizes: [], strides: [], access: PhantomData };
        Gathered { first, sides: [Offsets::Listed(rows), Offsets::Listed(cols)] }
    }

    #[inline]
    pub fn first(&self) -> *const T {
        self.first.first
    }

    #[inline]
    pub fn side(&self, dim: usize) -> Offsets<'a> {
        self.sides[dim]
    }

    #[inline]
    pub fn sizes(&self) -> [usize; 2] {
        self.sides.map(|side| side.count())
    }

    #[inline]
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Self {
        self.sides[dim] = match self.sides[dim] {
            Offsets::Listed(offsets) => Offsets::Listed(&offsets[range]),
            Offsets::Even { count, step } => {
                assert!(range.start <= range.end && range.end <= count);
                self.first.first = self.first.first.wrapping_add(range.start * step);
                Offsets::Even { count: range.len(), step }
            }
        };
        self
    }

    #[inline]
    pub fn as_strided(&self) -> Option<View<'a, 2, T>> {
        let [Offsets::Even { step: down, .. }, Offsets::Even { step: across, .. }] = self.sides
        else {
            return None;
        };
        Some(Strided {
            first: self.first.first,
            sizes: self.sizes(),
            strides: [down, across],
            access: PhantomData,
        })
    }
}
