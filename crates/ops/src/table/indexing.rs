//! Indexing by tensors: `index`, `gather`, `scatter`, `embedding` and their relatives.
//!
//! Each rule checks its indices, describes the positions as [`Places`], and then reads them with a
//! gather primitive or writes them with a scatter.

use std::sync::Arc;

use firesteel_ir::{Combine, DType, Lookup, Size, Sizes, TensorMeta};

use crate::builder::Tensor;
use crate::entry::Output;
use crate::table::creation::{fresh, like};
use crate::{Result, Unsupported, layout, require};

type Indices<'b> = Vec<Option<Tensor<'b>>>;

operators! { b;
    #[Fallible] "index.Tensor" | "_unsafe_index.Tensor" (x, indices: Indices) => {
        let places = Places::advanced(x, &indices)?;
        places.read(x).laid_out(&places.eager_layout(x)?)
    };
    #[Fallible] "index_put" | "_index_put_impl" | "_unsafe_index_put" (x, indices: Indices, values, accumulate: bool) =>
        index_put(x, &indices, values, accumulate);
    "_unsafe_masked_index" (x, mask, indices: Indices, fill) =>
        mask.select(Places::advanced(x, &clamped(x, &indices))?.read(x), fill.storable(x.dtype)?);
    "_unsafe_masked_index_put_accumulate" (x, mask, indices: Indices, values) =>
        index_put(x, &clamped(x, &indices), mask.select(values, 0), true);
    #[Fallible] "embedding" (table, index) => {
        require(table.rank() == 2, "not a matrix")?;
        Places::along(table, 0, index.index_into(&table.sizes[0])?).read(table)
    };
    #[Fallible] "embedding_dense_backward" (grad, index, rows: Size, padding: Size, by_frequency: bool) => {
        let table = b.zeros(TensorMeta::contiguous(grad.dtype, &[rows.clone(), grad.size(grad.axis(-1)?)]));
        let index = index.index_into(&rows)?;
        let mut grad = grad.widen();
        if by_frequency {
            let counts = b.zeros(TensorMeta::contiguous(grad.dtype, &[rows]));
            let places = Places::along(counts, 0, index);
            grad = grad / places.read(places.write(counts, counts.scalar(1), Combine::Add)).unsqueeze(index.rank());
        }
        if !padding.is(-1) {
            grad = index.eq(padding).unsqueeze(index.rank()).select(0.0, grad);
        }
        Places::along(table, 0, index).write(table, grad, Combine::Add)
    };

    #[Fallible] "index_select" (x, dim: i64, index) => {
        let picked = Places::slices(x, dim, index, Tensor::index_into)?.read(x.at_least_1d());
        picked.reshape(if x.rank() == 0 { &[] } else { &picked.sizes })
    };
    #[Fallible] "index_add" (x, dim: i64, index, source, alpha) => {
        let places = Places::slices(x, dim, index, Tensor::index_into)?;
        places.write_exactly(x, source, Combine::Add, source.widen().scaled(Some(alpha)))
    };
    #[Fallible] "index_copy" (x, dim: i64, index, source) =>
        Places::slices(x, dim, index, Tensor::index_into)?.write_exactly(x, source, Combine::Replace, source);
    #[Fallible] "index_fill.int_Scalar" | "index_fill.int_Tensor" (x, dim: i64, index, value) => {
        // Eager checks an index only as it uses it.
        let index = if x.is_empty() { index.at_least_1d().narrow(0, &Size::ZERO, &Size::ZERO) } else { index };
        let places = Places::slices(x, dim, index, Tensor::signed_index_into)?;
        let filled = places.write(x.at_least_1d(), value.storable(x.dtype)?, Combine::Replace);
        filled.reshape(&x.sizes).laid_out(&like(x, None, None)?)
    };

    #[Fallible] "gather" (x, dim: i64, index) =>
        Places::elements(x, dim, index)?.read(x.at_least_1d()).reshape(&index.sizes);
    #[Fallible] "scatter.src" | "scatter.value" (x, dim: i64, index, source) =>
        scatter(x, dim, index, source, Combine::Replace);
    #[Fallible] "scatter_add" (x, dim: i64, index, source) => scatter(x, dim, index, source, Combine::Add);
    #[Fallible] "take" (x, index) => {
        let flat = x.flatten_from(0);
        Places::along(flat, 0, index.signed_index_into(&flat.sizes[0])?).read(flat)
    };
    #[Fallible] "put" (x, index, source, accumulate: bool) => {
        let flat = x.flatten_from(0);
        let places = Places::along(flat, 0, index.signed_index_into(&flat.sizes[0])?);
        let written = places.write(flat, source.reshape(&index.sizes), combine(accumulate));
        written.reshape(&x.sizes).laid_out(&like(x, None, None)?)
    };

    #[Fallible] "scatter_reduce.two" (x, dim: i64, index, source, how: Arc<str>, include_self: bool) => match &*how {
        "sum" if include_self => Output::Built(scatter(x, dim, index, source, Combine::Add)?),
        _ => Output::LayoutOnly(TensorMeta::contiguous(x.dtype, &x.sizes)),
    };
    #[Fallible] "scatter.reduce" | "scatter.value_reduce" | "index_reduce" (x) =>
        TensorMeta::contiguous(x.dtype, &x.sizes);
    #[Fallible] "repeat_interleave.Tensor" (counts, total: Size) => fresh(b, &[total], Some(counts.dtype));
    #[Fallible] "histc" (x, bins: Size) => fresh(b, &[bins], Some(x.dtype));
    #[Fallible] "masked_scatter" (x, mask) =>
        TensorMeta::contiguous(x.dtype, &layout::broadcast(b.shapes, [&x.sizes[..], &mask.sizes])?);
    "masked_scatter_backward" (grad, _, sizes: Vec<Size>) => TensorMeta::contiguous(grad.dtype, &sizes);
    "bucketize.Tensor" (x, _, narrow: bool) => positions(x, narrow);
    #[Fallible] "searchsorted.Tensor" (_, x, narrow: bool) => positions(x, narrow);
}

impl Tensor<'_> {
    /// Validates a user's index into `0..size`. The index is checked, and also clamped, because a
    /// kernel runs to its end after a failed check and must stay within its memory.
    pub fn index_into(self, size: &Size) -> Result<Self> {
        require(matches!(self.dtype, DType::I64 | DType::I32), "an index that is no integer")?;
        require(
            !self.shapes().eq(size, &Size::ZERO) || self.is_empty(),
            "an index into no elements",
        )?;
        let index = self.cast(DType::I64);
        let clamped = index.clamp(0, size - 1);
        clamped.eq(index).check();
        Ok(clamped)
    }

    /// Like [`Self::index_into`], but negative indices count from the end.
    fn signed_index_into(self, size: &Size) -> Result<Self> {
        require(matches!(self.dtype, DType::I64 | DType::I32), "an index that is no integer")?;
        let index = self.cast(DType::I64);
        index.lt(0).select(index + size, index).index_into(size)
    }
}

fn clamped<'b>(x: Tensor<'b>, indices: &[Option<Tensor<'b>>]) -> Indices<'b> {
    indices
        .iter()
        .copied()
        .enumerate()
        .map(|(dim, index)| Some(index?.clamp(-&x.size(dim), x.size(dim) - 1)))
        .collect()
}

fn combine(accumulate: bool) -> Combine {
    if accumulate { Combine::Add } else { Combine::Replace }
}

fn positions(x: Tensor, narrow: bool) -> TensorMeta {
    TensorMeta::contiguous(if narrow { DType::I32 } else { DType::I64 }, &x.sizes)
}

/// The access pattern of a gather or scatter: a position in the indexed tensor for each element of
/// `sizes`.
pub struct Places<'b> {
    lookups: Vec<Lookup>,
    /// Already checked or clamped, so always in range.
    indices: Vec<Tensor<'b>>,
    sizes: Sizes,
}

impl<'b> Places<'b> {
    /// The dimensions of `index` take the place of `dim`.
    pub fn along(x: Tensor<'b>, dim: usize, index: Tensor<'b>) -> Self {
        Self::replacing(x, &[dim], &[index], &index.sizes)
    }

    /// Dimensions of `index_sizes` take the place of `dims` if those are adjacent, and come first
    /// if not.
    fn replacing(
        x: Tensor<'b>,
        dims: &[usize],
        indices: &[Tensor<'b>],
        index_sizes: &[Size],
    ) -> Self {
        let start = if dims.windows(2).all(|pair| pair[0] + 1 == pair[1]) { dims[0] } else { 0 };
        let mut sizes = x.without(dims).sizes;
        sizes.insert_many(start, index_sizes.iter().cloned());
        let lookup = |dim: usize| match dims.binary_search(&dim) {
            Ok(position) => Lookup::Index(position),
            Err(earlier) if dim - earlier < start => Lookup::Dim(dim),
            Err(earlier) => Lookup::Dim(dim - earlier + index_sizes.len()),
        };
        let place = |index: &Tensor<'b>| {
            index.placed(start + index_sizes.len() - index.rank(), sizes.len())
        };
        Places {
            lookups: (0..x.rank()).map(lookup).collect(),
            indices: indices.iter().map(place).collect(),
            sizes,
        }
    }

    /// Whole slices along `dim`, as `index_select` takes them.
    fn slices(
        x: Tensor<'b>,
        dim: i64,
        index: Tensor<'b>,
        resolve: fn(Tensor<'b>, &Size) -> Result<Tensor<'b>>,
    ) -> Result<Self> {
        let dim = x.dim(dim)?;
        require(index.rank() <= 1, "an index with several dimensions")?;
        Ok(Self::along(x.at_least_1d(), dim, resolve(index.at_least_1d(), &x.size(dim))?))
    }

    /// One position for each element of `index`, as `gather` takes them.
    fn elements(x: Tensor<'b>, dim: i64, index: Tensor<'b>) -> Result<Self> {
        let dim = x.dim(dim)?;
        let x = x.at_least_1d();
        let index = index.at_least_1d();
        let fits =
            |other: usize| other == dim || x.shapes().le(&index.sizes[other], &x.sizes[other]);
        require(index.rank() == x.rank() && (0..x.rank()).all(fits), "an index that does not fit")?;
        Ok(Self::within(dim, index.index_into(&x.sizes[dim])?))
    }

    /// `index` gives the coordinate along `dim`, and each of its elements keeps its other
    /// coordinates.
    pub fn within(dim: usize, index: Tensor<'b>) -> Self {
        let lookups = (0..index.rank())
            .map(|other| if other == dim { Lookup::Index(0) } else { Lookup::Dim(other) });
        Places { lookups: lookups.collect(), indices: vec![index], sizes: index.sizes.clone() }
    }

    /// The positions that advanced indexing, `x[indices]`, selects.
    fn advanced(x: Tensor<'b>, indices: &[Option<Tensor<'b>>]) -> Result<Self> {
        let dims: Vec<_> = (0..indices.len()).filter(|&dim| indices[dim].is_some()).collect();
        require(indices.len() <= x.rank() && !dims.is_empty(), "too many indices or none")?;
        let sizes =
            layout::broadcast(x.shapes(), indices.iter().flatten().map(|index| &index.sizes[..]))?;
        // Eager checks an index only as it uses it.
        let is_unused =
            x.shapes().eq(&(x.without(&dims).numel() * Size::product(&sizes)), &Size::ZERO);
        let indices = if is_unused { clamped(x, indices) } else { indices.to_vec() };
        let resolve = |(dim, index): (&usize, &Tensor<'b>)| index.signed_index_into(&x.sizes[*dim]);
        let indices =
            dims.iter().zip(indices.iter().flatten()).map(resolve).collect::<Result<Vec<_>>>()?;
        Ok(Self::replacing(x, &dims, &indices, &sizes))
    }

    /// The layout that eager gives to `x[indices]`. Eager runs an element-wise loop over the
    /// indices and the source, with the source's strides set to zero along the indexed dimensions.
    fn eager_layout(&self, x: Tensor) -> Result<TensorMeta> {
        let mut source = TensorMeta::contiguous(x.dtype, &self.sizes);
        source.strides.fill(Size::ZERO);
        for (lookup, stride) in self.lookups.iter().zip(&x.strides) {
            if let Lookup::Dim(dim) = lookup {
                source.strides[*dim] = stride.clone();
            }
        }
        let operands: Vec<_> =
            [&source].into_iter().chain(self.indices.iter().map(|index| index.meta)).collect();
        layout::elementwise(x.shapes(), x.dtype, &operands)
    }

    pub fn read(&self, x: Tensor<'b>) -> Tensor<'b> {
        x.gather(self.lookups.iter().copied(), &self.indices, &self.sizes)
    }

    pub fn write(&self, x: Tensor<'b>, values: Tensor<'b>, how: Combine) -> Tensor<'b> {
        x.scatter(self.lookups.iter().copied(), &self.indices, values.expand(&self.sizes), how)
    }

    /// Writes `values` made from a user's `source`, which may not broadcast or differ in dtype.
    fn write_exactly(
        &self,
        x: Tensor<'b>,
        source: Tensor<'b>,
        how: Combine,
        values: Tensor<'b>,
    ) -> Result<Tensor<'b>> {
        require(source.dtype == x.dtype, "dtypes that differ")?;
        source.at_least_1d().has_sizes(&self.sizes)?;
        Ok(self.write(x.at_least_1d(), values, how).reshape(&x.sizes))
    }
}

pub fn scatter<'b>(
    x: Tensor<'b>,
    dim: i64,
    index: Tensor<'b>,
    source: Tensor<'b>,
    how: Combine,
) -> Result<Tensor<'b>> {
    let places = Places::elements(x, dim, index)?;
    let source = if source.is_number {
        source.storable(x.dtype)?.expand(&places.sizes)
    } else {
        source.at_least_1d()
    };
    let fits = places.sizes.iter().zip(&source.sizes).all(|(size, room)| x.shapes().le(size, room));
    require(fits && source.rank() == places.sizes.len(), "a source that does not fit")?;
    let source = source.restride(|meta| meta.sizes = places.sizes.clone());
    places.write_exactly(x, source, how, source)
}

fn index_put<'b>(
    x: Tensor<'b>,
    indices: &[Option<Tensor<'b>>],
    values: Tensor<'b>,
    accumulate: bool,
) -> Result<Output<'b>> {
    let meta = like(x, None, None)?;
    let masks: Vec<_> = (0..indices.len()).filter_map(|dim| Some((dim, indices[dim]?))).collect();
    let result = match masks[..] {
        // The number of elements that a mask picks depends on the data. If they all get one value,
        // a select does the job without that number.
        [(dim, mask)] if mask.dtype == DType::Bool && values.numel().is(1) => {
            mask.has_sizes(
                x.sizes.get(dim..dim + mask.rank()).ok_or(Unsupported("too many indices"))?,
            )?;
            let value = values.reshape(&[]).cast(x.dtype);
            mask.placed(dim, x.rank()).select(
                if accumulate { (x.widen() + value.widen()).cast(x.dtype) } else { value },
                x,
            )
        }
        // Eager rounds after each addition, which can differ widely from rounding the sum.
        _ if accumulate && x.dtype.is_half() => return Ok(Output::LayoutOnly(meta)),
        _ => {
            require(values.dtype == x.dtype, "dtypes that differ")?;
            Places::advanced(x, indices)?.write(x, values, combine(accumulate))
        }
    };
    Ok(Output::Exact(result.laid_out(&meta).0))
}
