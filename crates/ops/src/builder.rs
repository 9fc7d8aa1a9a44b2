//! Appends primitives to a graph on behalf of an operator's rule.
//!
//! A rule works with [`Tensor`] handles, whose methods add nodes through a shared [`Builder`].

use std::cell::{Cell, RefCell};
use std::ops::Deref;

use firesteel_ir::{
    Arg, Combine, DType, Foreign, Graph, Literal, Lookup, Op, Origin, Reduce, Shapes, Size, Sizes,
    TensorMeta, Value,
};
use smallvec::SmallVec;
use typed_arena::Arena;

use crate::entry::Exact;
use crate::{Result, Unsupported, layout, require};

pub type Dims = SmallVec<[usize; 4]>;

pub struct Builder<'a> {
    pub shapes: &'a Shapes,
    pub default_dtype: DType,
    /// Whether to follow eager's CUDA kernels, where they differ from those for the CPU.
    pub is_for_cuda: bool,
    graph: RefCell<Graph>,
    origin: Origin,
    metas: Arena<TensorMeta>,
    /// The first error from code that cannot return one, such as `a + b`. It is reported when the
    /// rule ends.
    failure: Cell<Option<Unsupported>>,
}

/// A value of the graph that is being built.
#[derive(Clone, Copy)]
pub struct Tensor<'b> {
    pub builder: &'b Builder<'b>,
    pub value: Value,
    pub meta: &'b TensorMeta,
    /// Whether this is a Python scalar, which takes the dtype of the tensor that it is combined
    /// with.
    pub is_number: bool,
}

impl Deref for Tensor<'_> {
    type Target = TensorMeta;

    fn deref(&self) -> &TensorMeta {
        self.meta
    }
}

impl<'b> Builder<'b> {
    pub fn new(graph: Graph, shapes: &'b Shapes, default_dtype: DType, origin: Origin) -> Self {
        let metas = Arena::with_capacity(16);
        Builder {
            shapes,
            default_dtype,
            is_for_cuda: false,
            graph: RefCell::new(graph),
            origin,
            metas,
            failure: Cell::new(None),
        }
    }

    pub fn for_cuda(mut self, is_for_cuda: bool) -> Self {
        self.is_for_cuda = is_for_cuda;
        self
    }

    pub fn finish(self) -> Graph {
        self.graph.into_inner()
    }

    pub fn status(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), Err)
    }

    /// Like [`require`], but records the error for [`Self::status`] and lets the caller carry on.
    pub fn require_lazily(&self, holds: bool, otherwise: &'static str) {
        self.failure.set(self.status().and(require(holds, otherwise)).err());
    }

    pub fn tensor(&'b self, value: Value) -> Tensor<'b> {
        let meta = self.metas.alloc(self.graph.borrow().meta(value).clone());
        Tensor { builder: self, value, meta, is_number: false }
    }

    pub fn push(&'b self, op: Op, operands: &[Tensor<'b>], meta: TensorMeta) -> Tensor<'b> {
        let operands: SmallVec<[Value; 4]> = operands.iter().map(|operand| operand.value).collect();
        let value = self.graph.borrow_mut().push_one(op, &operands, meta, &self.origin);
        self.tensor(value)
    }

    /// Appends a call of an operator that has no effects.
    pub fn call<const N: usize>(
        &'b self,
        name: &str,
        args: Vec<Arg<Value>>,
        results: [TensorMeta; N],
    ) -> [Tensor<'b>; N] {
        let op = Op::Call(Foreign::pure(name));
        let node = self.graph.borrow_mut().push(op, args, results.map(Some), &self.origin);
        let values = self.graph.borrow().nodes[node].results.clone();
        std::array::from_fn(|position| self.tensor(values[position].expect("each has a layout")))
    }

    pub fn number(&'b self, literal: Literal, dtype: DType) -> Tensor<'b> {
        self.push(Op::Full(literal), &[], TensorMeta::contiguous(dtype, &[])).into_number()
    }

    pub fn zeros(&'b self, layout: TensorMeta) -> Tensor<'b> {
        self.push(Op::Full(Literal::Int(Size::ZERO)), &[], layout)
    }

    /// `0..size` along dimension `dim` of `rank`, the others having size 1.
    pub fn iota(&'b self, size: &Size, dim: usize, rank: usize) -> Tensor<'b> {
        let sizes: Sizes =
            (0..rank).map(|other| if other == dim { size.clone() } else { Size::ONE }).collect();
        self.push(Op::Iota(dim), &[], TensorMeta::contiguous(DType::I64, &sizes))
    }

    /// Appends an element-wise primitive. The operands are broadcast, and the result's dimensions
    /// lie in memory in the same order as theirs.
    pub fn map(&'b self, op: Op, operands: &[Tensor<'b>], dtype: DType) -> Tensor<'b> {
        let sizes =
            layout::broadcast(self.shapes, operands.iter().map(|operand| &operand.sizes[..]));
        self.require_lazily(sizes.is_ok(), "sizes that do not broadcast");
        let sizes = sizes.unwrap_or_else(|_| operands[0].sizes.clone());
        let is_number = operands.iter().all(|operand| operand.is_number);
        let operands: SmallVec<[Tensor; 3]> =
            operands.iter().map(|operand| operand.expand(&sizes)).collect();
        Tensor {
            is_number,
            ..self.push(op, &operands, self.match_layout_order(&operands, dtype, &sizes))
        }
    }

    /// Joins parts of one dtype, whose other sizes are equal.
    pub fn cat(&'b self, parts: &[Tensor<'b>], dim: usize) -> Tensor<'b> {
        let first = parts[0];
        let sizes = first
            .sizes_with(dim, parts.iter().fold(Size::ZERO, |total, part| total + &part.sizes[dim]));
        let fit = |part: &Tensor<'b>| part.expand(&first.sizes_with(dim, part.sizes[dim].clone()));
        match &parts.iter().filter(|part| !part.sizes[dim].is(0)).map(fit).collect::<Vec<_>>()[..] {
            [] => first,
            [only] => *only,
            parts => {
                self.push(Op::Cat(dim), parts, self.match_layout_order(parts, first.dtype, &sizes))
            }
        }
    }

    /// A dense layout with the operands' order of dimensions in memory. The choice affects speed
    /// alone, so it adds no guard.
    fn match_layout_order(&self, operands: &[Tensor], dtype: DType, sizes: &[Size]) -> TensorMeta {
        let in_memory = operands.iter().filter(|operand| operand.literal().is_none());
        let strides: SmallVec<[&[Size]; 3]> =
            in_memory.map(|operand| &operand.strides[..]).collect();
        let order =
            layout::order(sizes, &strides, |a, b| self.shapes.hint(a) < self.shapes.hint(b));
        TensorMeta::dense(dtype, sizes, order.into_iter())
    }
}

impl<'b> Tensor<'b> {
    pub fn into_number(self) -> Self {
        Tensor { is_number: true, ..self }
    }

    pub fn shapes(self) -> &'b Shapes {
        self.builder.shapes
    }

    fn literal(self) -> Option<Literal> {
        match &self.builder.graph.borrow().producer(self.value).op {
            Op::Full(literal) => Some(literal.clone()),
            _ => None,
        }
    }

    /// The value of a Python scalar that does not vary.
    pub fn constant(self) -> Option<f64> {
        match self.literal().filter(|_| self.is_number)? {
            Literal::Int(value) => value.as_const().map(|value| value as f64),
            Literal::Float(value) => Some(value.0),
        }
    }

    /// The value of a Python int.
    pub fn integer(self) -> Option<Size> {
        if let Literal::Int(value) = self.literal().filter(|_| self.is_number)? {
            Some(value)
        } else {
            None
        }
    }

    /// A view of the same memory with the layout `meta`.
    pub fn view(self, meta: TensorMeta) -> Self {
        if meta == *self.meta {
            return self;
        }
        let base = self.builder.graph.borrow().base(self.value);
        self.builder.push(Op::View, &[Tensor { value: base, ..self }], meta)
    }

    /// Broadcasts to `sizes`.
    pub fn expand(self, sizes: &[Size]) -> Self {
        if self.sizes[..] == *sizes {
            return self;
        }
        let strides = layout::expanded_strides(self.shapes(), self.meta, sizes);
        self.builder.require_lazily(strides.is_ok(), "sizes that do not broadcast");
        let dense = TensorMeta::contiguous(self.dtype, sizes);
        match (self.literal(), strides) {
            (Some(literal), _) => self.builder.push(Op::Full(literal), &[], dense),
            (_, Ok(strides)) => {
                self.view(TensorMeta { strides, offset: self.offset.clone(), ..dense })
            }
            (_, Err(_)) => self.builder.push(Op::Empty, &[], dense),
        }
    }

    pub fn cast(self, dtype: DType) -> Self {
        match (self.literal(), self.dtype) {
            _ if dtype == self.dtype => self,
            (Some(literal @ Literal::Int(_)), DType::I64)
            | (Some(literal @ Literal::Float(_)), DType::F64) => {
                let full = self.builder.push(
                    Op::Full(literal),
                    &[],
                    TensorMeta::contiguous(dtype, &self.sizes),
                );
                Tensor { is_number: self.is_number, ..full }
            }
            _ => self.builder.map(Op::Cast, &[self], dtype),
        }
    }

    /// Casts to the [`working_dtype`]: `F16` and `BF16` become `F32`.
    pub fn widen(self) -> Self {
        self.cast(working_dtype(self.dtype))
    }

    /// Converted and broadcast to exactly the dtype, sizes and strides of `layout`.
    pub fn laid_out(self, layout: &TensorMeta) -> Exact<'b> {
        let x = if self.rank() == 0 { self.cast(layout.dtype) } else { self }.expand(&layout.sizes);
        Exact(if x.has_strides_of(layout) && x.dtype == layout.dtype {
            x.view(TensorMeta { offset: x.offset.clone(), ..layout.clone() })
        } else {
            self.builder.push(Op::Cast, &[x], TensorMeta { offset: Size::ZERO, ..layout.clone() })
        })
    }

    pub fn contiguous(self) -> Self {
        self.laid_out(&TensorMeta::contiguous(self.dtype, &self.sizes)).0
    }

    /// Reduces over ascending `dims`, which stay with size 1.
    pub fn reduce(self, op: Reduce, dims: &[usize]) -> Self {
        let dims: Dims = dims.iter().copied().filter(|&dim| !self.size(dim).is(1)).collect();
        if !matches!(op, Reduce::Sum | Reduce::Prod) {
            let is_empty = dims.iter().any(|&dim| self.shapes().eq(&self.sizes[dim], &Size::ZERO));
            self.builder.require_lazily(!is_empty, "the extreme of no elements");
        }
        let mut sizes = self.sizes.clone();
        dims.iter().for_each(|&dim| sizes[dim] = Size::ONE);
        let gives_position = matches!(op, Reduce::ArgMax | Reduce::ArgMin);
        let meta = self.builder.match_layout_order(
            &[self],
            if gives_position { DType::I64 } else { self.dtype },
            &sizes,
        );
        match dims.is_empty() {
            true if gives_position => self.builder.zeros(meta),
            // Eager's sum starts from zero, which turns `-0.0` into `0.0`.
            true if op == Reduce::Sum && self.dtype.is_float() => self + 0.0,
            true => self,
            false => self.builder.push(Op::Reduce(op, dims), &[self], meta),
        }
    }

    /// See [`Op::Gather`]. The indices are broadcast to `sizes`.
    pub fn gather(
        self,
        lookups: impl IntoIterator<Item = Lookup>,
        indices: &[Self],
        sizes: &[Size],
    ) -> Self {
        let operands: Vec<_> =
            [self].into_iter().chain(indices.iter().map(|index| index.expand(sizes))).collect();
        let model = if sizes.len() == self.rank() { &operands[..1] } else { &[] };
        let meta = self.builder.match_layout_order(model, self.dtype, sizes);
        self.builder.push(Op::Gather(lookups.into_iter().collect()), &operands, meta)
    }

    /// See [`Op::Scatter`]. The indices are broadcast to the sizes of `values`.
    pub fn scatter(
        self,
        lookups: impl IntoIterator<Item = Lookup>,
        indices: &[Self],
        values: Self,
        how: Combine,
    ) -> Self {
        // Sums are formed in the working dtype, and those of `Bool`s saturate.
        let dtype = match (how, self.dtype) {
            (Combine::Replace, dtype) => dtype,
            (Combine::Add, DType::Bool) => DType::I64,
            (Combine::Add, dtype) => working_dtype(dtype),
        };
        let base = self.cast(dtype);
        let meta = layout::preserved(self.shapes(), &base);
        let mut operands = vec![base.owning(&meta), values.cast(dtype)];
        operands.extend(indices.iter().map(|index| index.expand(&values.sizes)));
        self.builder
            .push(Op::Scatter(lookups.into_iter().collect(), how), &operands, meta)
            .cast(self.dtype)
    }

    /// A copy in which the view that `window` takes is replaced by `part`.
    pub fn overlay(
        self,
        window: impl FnOnce(Self) -> Result<Self>,
        part: Self,
    ) -> Result<Exact<'b>> {
        let meta = layout::preserved(self.shapes(), &self);
        let base = self.owning(&meta);
        let window = window(base)?;
        require(
            layout::same_sizes(self.shapes(), &window.sizes, &part.sizes),
            "a part that does not fit",
        )?;
        let operands = [base, part.cast(self.dtype).expand(&window.sizes)];
        Ok(Exact(self.builder.push(Op::Overlay(window.meta.clone()), &operands, meta)))
    }

    /// The same elements in a value that has `layout` and is not a view. Copies only if necessary.
    fn owning(self, layout: &TensorMeta) -> Self {
        let is_view = self.builder.graph.borrow().base(self.value) != self.value;
        if is_view || self.meta != layout {
            self.builder.push(Op::Cast, &[self], layout.clone())
        } else {
            self
        }
    }

    /// Makes the run fail unless every element is true.
    pub fn check(self) {
        self.builder.graph.borrow_mut().push(
            Op::Check,
            vec![Arg::Tensor(self.value)],
            [],
            &self.builder.origin,
        );
    }
}

/// The dtype that arithmetic on `dtype` is done in.
pub fn working_dtype(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}
