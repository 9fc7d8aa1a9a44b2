//! Random test tensors in random layouts. A guard page and a fill pattern reveal stray accesses.

use std::alloc::{Layout, alloc, dealloc};

use firesteel_ir::{DType, STRIP, Size, TensorMeta};
use half::{bf16, f16};
use region::Protection;

/// A xorshift generator.
pub struct Random {
    pub state: u64,
    /// The dtype of the tensors that the generator makes.
    pub dtype: DType,
}

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 7;
        self.state ^= self.state << 17;
        (self.state >> 16) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    /// A size from 1 up to a randomly chosen one of `limits`, or occasionally zero.
    pub fn size(&mut self, limits: &[usize]) -> usize {
        let limit = self.pick(limits);
        if self.one_in(40) { 0 } else { 1 + self.below(limit) }
    }

    /// An order of dimensions from the outermost: most often row-major or channels-last.
    pub fn order(&mut self, rank: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..rank).collect();
        match self.below(5) {
            0 => (1..rank).for_each(|dim| order.swap(dim, self.below(dim + 1))),
            1 | 2 if rank >= 2 => order[usize::from(rank > 2)..].rotate_left(1),
            _ => {}
        }
        order
    }

    /// Elements between -1 and 1, in any layout.
    pub fn input(&mut self, sizes: &[usize]) -> Tensor {
        let order = self.order(sizes.len());
        let spacing = if self.one_in(12) { 2 } else { 1 };
        let tensor = Tensor::new(self.dtype, sizes, &order, spacing, self.pick(&[0, 0, 0, 3]));
        for index in indices(sizes) {
            tensor.set(&index, self.below(2001) as f64 / 1000.0 - 1.0);
        }
        tensor
    }

    /// Like [`Self::input`], in this dtype and this order of dimensions. Integers have any value.
    pub fn input_in(&mut self, dtype: DType, sizes: &[usize], order: &[usize]) -> Tensor {
        let tensor = Tensor::new(dtype, sizes, order, 1, self.pick(&[0, 0, 0, 3]));
        for index in indices(sizes) {
            tensor.set(&index, self.below(2001) as f64 / 1000.0 - 1.0);
        }
        tensor
    }

    pub fn output(&mut self, sizes: &[usize]) -> Tensor {
        Tensor::new(self.dtype, sizes, &self.order(sizes.len()), 1, self.pick(&[0, 0, 0, 3]))
    }

    pub fn row_major_output(&mut self, sizes: &[usize]) -> Tensor {
        let mut order = self.order(sizes.len() - 1);
        order.push(sizes.len() - 1);
        Tensor::new(self.dtype, sizes, &order, 1, self.pick(&[0, 0, 0, 3]))
    }
}

/// Every index of a tensor of these sizes, in row-major order, padded with trailing zeros.
pub fn indices(sizes: &[usize]) -> impl Iterator<Item = [usize; 4]> {
    (0..sizes.iter().product()).map(move |mut rest: usize| {
        let mut index = [0; 4];
        for (dim, size) in sizes.iter().enumerate().rev() {
            index[dim] = rest % size;
            rest /= size;
        }
        index
    })
}

/// A multiple of the page size on x86-64, and on Apple's processors.
const PAGE: usize = 16384;

/// The byte that fills all memory that holds no value. In every float dtype it forms a NaN that no
/// arithmetic produces.
const UNSET: u8 = 0xff;

/// A tensor whose last element is followed by a guard page, which faults when touched.
pub struct Tensor {
    dtype: DType,
    pub sizes: Vec<usize>,
    strides: Vec<usize>,
    memory: *mut u8,
    bytes: usize,
    pub first: *mut u8,
}

impl Tensor {
    /// `gap` elements are left after each run along the innermost dimension.
    fn new(
        dtype: DType,
        sizes: &[usize],
        order: &[usize],
        spacing: usize,
        mut gap: usize,
    ) -> Tensor {
        let mut strides = vec![0; sizes.len()];
        let mut step = spacing;
        for &dim in order.iter().rev() {
            strides[dim] = step;
            step = step * sizes[dim].max(1) + std::mem::take(&mut gap);
        }
        let last =
            || sizes.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        let span = if sizes.contains(&0) { 0 } else { last() + 1 };
        let bytes = (dtype.bytes() * span + 64).next_multiple_of(PAGE);
        // SAFETY: the allocation has `bytes` for elements, and one more page.
        unsafe {
            let memory = alloc(Layout::from_size_align_unchecked(bytes + PAGE, PAGE));
            std::slice::from_raw_parts_mut(memory, bytes).fill(UNSET);
            region::protect(memory.add(bytes), PAGE, Protection::NONE).unwrap();
            Tensor {
                dtype,
                sizes: sizes.into(),
                strides,
                memory,
                bytes,
                first: memory.add(bytes - dtype.bytes() * span),
            }
        }
    }

    pub fn meta(&self) -> TensorMeta {
        let sizes =
            |values: &[usize]| values.iter().map(|&value| Size::Const(value as i64)).collect();
        TensorMeta {
            dtype: self.dtype,
            sizes: sizes(&self.sizes),
            strides: sizes(&self.strides),
            offset: Size::ZERO,
        }
    }

    /// A copy in the layout of packed weights. `order` has the dimension of the outputs, and then
    /// the others as they lie in a strip.
    pub fn packed(&self, order: &[usize]) -> Tensor {
        let terms = order[1..].iter().map(|&dim| self.sizes[dim]);
        let strips = self.sizes[order[0]].div_ceil(STRIP);
        let sizes: Vec<_> = [strips].into_iter().chain(terms).chain([STRIP]).collect();
        let packed = Tensor::new(self.dtype, &sizes, &Vec::from_iter(0..sizes.len()), 1, 0);
        for index in indices(&self.sizes) {
            let (output, terms) = (index[order[0]], order[1..].iter().map(|&dim| index[dim]));
            let place: Vec<_> =
                [output / STRIP].into_iter().chain(terms).chain([output % STRIP]).collect();
            packed.set(&place, self.get(&index));
        }
        packed
    }

    /// Dimensions of size 1 are broadcast.
    fn address(&self, index: &[usize]) -> *mut u8 {
        let along = |dim: usize| index[dim].min(self.sizes[dim] - 1) * self.strides[dim];
        self.first
            .wrapping_add(self.dtype.bytes() * (0..self.sizes.len()).map(along).sum::<usize>())
    }

    pub fn get(&self, index: &[usize]) -> f64 {
        let address = self.address(index);
        // SAFETY: the index is clamped to the sizes.
        unsafe {
            match self.dtype {
                DType::F16 => (*address.cast::<f16>()).into(),
                DType::BF16 => (*address.cast::<bf16>()).into(),
                DType::F32 => (*address.cast::<f32>()).into(),
                DType::I32 => (*address.cast::<i32>()).into(),
                DType::I8 => (*address.cast::<i8>()).into(),
                DType::U8 => (*address).into(),
                _ => *address.cast(),
            }
        }
    }

    pub fn set(&self, index: &[usize], value: f64) {
        let address = self.address(index);
        // SAFETY: the index is clamped to the sizes.
        unsafe {
            match self.dtype {
                DType::F16 => *address.cast() = f16::from_f64(value),
                DType::BF16 => *address.cast() = bf16::from_f64(value),
                DType::F32 => *address.cast() = value as f32,
                DType::I8 | DType::U8 => *address = (value * 128.0) as i8 as u8,
                _ => *address.cast() = value,
            }
        }
    }

    /// Checks each element against its expected sum, with a tolerance that grows with the
    /// magnitudes of the terms. Also checks that nothing between the elements was written.
    pub fn check(&self, case: &str, mut expected: impl FnMut([usize; 4]) -> Sum) {
        let (summing, rounding) = match self.dtype {
            DType::F16 => (2e-6, 0.5f64.powi(11)),
            DType::BF16 => (2e-6, 0.5f64.powi(8)),
            DType::F32 => (2e-6, 0.0),
            _ => (1e-14, 0.0),
        };
        let mut unlike_unset = 0;
        for index in indices(&self.sizes) {
            let got = self.get(&index);
            unlike_unset += usize::from(
                self.dtype != DType::I32 || got != i32::from_le_bytes([UNSET; 4]).into(),
            );
            let Sum { value, magnitude } = expected(index);
            let close = value.is_finite()
                && (got - value).abs() <= summing * magnitude + rounding * value.abs().max(1e-4);
            assert!(
                close || got == value || got.is_nan() && value.is_nan(),
                "{case}: {got} for {value} at {index:?}"
            );
        }
        // SAFETY: this is the part of the allocation before its last page.
        let bytes = unsafe { std::slice::from_raw_parts(self.memory, self.bytes) };
        let written = bytes
            .chunks(self.dtype.bytes())
            .filter(|element| element.iter().any(|&byte| byte != UNSET))
            .count();
        assert_eq!(written, unlike_unset, "{case}: the number of elements written");
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: this unprotects and frees the allocation that `new` made, with the same layout.
        unsafe {
            region::protect(self.memory.add(self.bytes), PAGE, Protection::READ_WRITE).unwrap();
            dealloc(self.memory, Layout::from_size_align_unchecked(self.bytes + PAGE, PAGE));
        }
    }
}

/// A reference sum, with the total magnitude of its terms, which bounds its rounding error.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub value: f64,
    pub magnitude: f64,
}

impl Sum {
    pub fn of(terms: impl IntoIterator<Item = f64>) -> Sum {
        terms.into_iter().fold(Sum::default(), Sum::plus)
    }

    pub fn plus(self, term: f64) -> Sum {
        Sum { value: self.value + term, magnitude: self.magnitude + term.abs() }
    }

    /// Widens the tolerance, for terms that carry rounding errors of their own.
    pub fn loosened(self, magnitude: f64) -> Sum {
        Sum { magnitude: self.magnitude + magnitude, ..self }
    }
}
