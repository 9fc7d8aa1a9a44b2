//! Rules for a host without ATen. They decompose operators that otherwise stay calls, and bring
//! others to the one form that our routines take. Where ATen is present, its kernels are faster, or
//! are the only way to its order of ties.

use std::sync::Arc;

use firesteel_ir::{Arg, Combine, DType, Literal, Lookup, Size, Sizes, TensorMeta};

use super::indexing::Places;
use crate::builder::{Tensor, working_dtype};
use crate::{Result, layout, require};

/// A `topk` selects from a row that is this many times longer than its result, and sorts any other.
const SELECTION_RATIO: i64 = 64;

operators! { b;
    "cumsum" (x, dim: i64, dtype: Option<DType>) => scan("aten::cumsum", x, dim, dtype);
    "cumprod" (x, dim: i64, dtype: Option<DType>) => scan("aten::cumprod", x, dim, dtype);
    "sort" (x, dim: i64, descending: bool) => leading(x, None, dim, descending);
    "sort.stable" (x, _, dim: i64, descending: bool) => leading(x, None, dim, descending);
    "topk" (x, count: Size, dim: i64, largest: bool) => leading(x, Some(count), dim, largest);

    "histc" (x, bins: Size, low: f64, high: f64) => {
        require(low < high && x.dtype.is_float() && !x.dtype.is_half(), "a range that depends on the data")?;
        let x = x.flatten_from(0);
        let bin = ((x - low) * bins.clone() / (x.scalar(high) - low)).floor().cast(DType::I64);
        let counts = b.zeros(TensorMeta::contiguous(x.dtype, std::slice::from_ref(&bins)));
        let is_counted = x.ge(low).select(x.le(high), x.ge(low));
        Places::along(counts, 0, bin.clamp(0, bins - 1)).write(counts, is_counted.cast(x.dtype), Combine::Add)
    };
    "bucketize.Tensor" (x, bounds, narrow: bool, right: bool) => count_before(bounds, x, narrow, right);
    "searchsorted.Tensor" (bounds, x, narrow: bool, right: bool, side: Option<Arc<str>>, order: Option<Tensor>) => {
        require(order.is_none(), "a sorter")?;
        count_before(bounds, x, narrow, right || side.as_deref() == Some("right"))
    };
    "isin.Tensor_Tensor" (x, members, _, invert: bool) => {
        require(x.dtype == members.dtype, "dtypes that differ")?;
        let hits = x.widen().unsqueeze(x.rank()).eq(members.widen().flatten_from(0));
        let count = hits.cast(DType::I64).sum(&[x.rank()]).squeeze(&[x.rank()]);
        if invert { count.eq(0) } else { count.ne(0) }
    };
    "masked_scatter" (x, mask, source) => {
        require(mask.dtype == DType::Bool && source.dtype == x.dtype, "unlike operands")?;
        let sizes = layout::broadcast(b.shapes, [&x.sizes[..], &mask.sizes])?;
        let [x, mask, source] = [x.expand(&sizes), mask.expand(&sizes), source].map(|it| it.flatten_from(0));
        let position = mask.select(scan("aten::cumsum", mask, 0, None)? - 1, 0).index_into(&source.sizes[0])?;
        mask.select(Places::along(source, 0, position).read(source), x).reshape(&sizes)
    };
    "scatter_reduce.two" (x, dim: i64, index, source, how: Arc<str>, include_self: bool) => {
        require(matches!(&*how, "sum" | "mean") && x.dtype.is_float(), "a reduction that is no sum")?;
        let zeros = b.zeros(TensorMeta::contiguous(x.dtype, &x.sizes));
        let add = |onto, source| super::indexing::scatter(onto, dim, index, source, Combine::Add);
        let count = add(zeros, b.number(Literal::Int(Size::ONE), DType::I64))?.widen() + i64::from(include_self);
        let sum = add(if include_self { x } else { zeros }, source)?.widen();
        count.eq(0).select(x.widen(), if &*how == "mean" { sum / count } else { sum }).cast(x.dtype)
    };
    "_upsample_bilinear2d_aa" (x, sizes: [Size; 2], aligned: bool, h: Option<f64>, w: Option<f64>) =>
        antialiased(x, sizes, aligned, [h, w], |distance| (1.0 - distance).max(0.0));
    "_upsample_bicubic2d_aa" (x, sizes: [Size; 2], aligned: bool, h: Option<f64>, w: Option<f64>) =>
        antialiased(x, sizes, aligned, [h, w], |distance| {
            let far = distance.lt(2.0).select(distance.polynomial(&[2.0, -4.0, 2.5, -0.5]), 0.0);
            distance.lt(1.0).select(distance.polynomial(&[1.0, 0.0, -2.5, 1.5]), far)
        });
    "grid_sampler_2d" (x, grid, mode: i64, padding: i64, aligned: bool) => {
        require(x.rank() == 4 && grid.rank() == 4 && x.dtype == grid.dtype && x.dtype.is_float(), "unlike operands")?;
        require(mode == 0 && padding < 2 && grid.sizes[3].is(2), "a method other than bilinear, or reflection")?;
        sample_bilinear(x, grid, padding == 1, aligned)
    };
}

/// The dtype of 32 or 64 bits in which a routine handles `dtype`.
fn routine_dtype(dtype: DType) -> DType {
    if dtype.is_float() { working_dtype(dtype) } else { DType::I64 }
}

fn scan<'b>(name: &str, x: Tensor<'b>, dim: i64, dtype: Option<DType>) -> Result<Tensor<'b>> {
    let dtype = dtype.unwrap_or(if x.dtype.is_float() { x.dtype } else { DType::I64 });
    let dim = Arg::Int((x.dim(dim)? as i64).into());
    let wide = x.cast(dtype).cast(routine_dtype(dtype)).at_least_1d().contiguous();
    let result = TensorMeta::contiguous(wide.dtype, &wide.sizes);
    let [totals] = x.builder.call(name, vec![Arg::Tensor(wide.value), dim, Arg::None], [result]);
    Ok(totals.cast(dtype).reshape(&x.sizes))
}

/// The first `count` elements along `dim` in sorted order, or all of them, and their positions.
fn leading<'b>(
    x: Tensor<'b>,
    count: Option<Size>,
    dim: i64,
    descending: bool,
) -> Result<(Tensor<'b>, Tensor<'b>)> {
    let (dim, last) = (x.axis(dim)?, x.rank() - 1);
    let rows = x.transpose(dim, last).cast(routine_dtype(x.dtype)).contiguous();
    let count = count.unwrap_or_else(|| x.size(dim));
    let shapes = x.shapes();
    require(
        shapes.le(&Size::ZERO, &count) && shapes.le(&count, &x.size(dim)),
        "a count out of range",
    )?;
    let selects = count.as_const().is_some_and(|count| count > 0)
        && rows.dtype == DType::F32
        && rows.sizes[last].surely_ge(&(&count * SELECTION_RATIO));
    let (name, option, sizes) = match selects {
        true => ("aten::topk", Arg::Int(count.clone()), rows.sizes_with(last, count.clone())),
        false => ("aten::sort.stable", Arg::Bool(true), rows.sizes.clone()),
    };
    let args = vec![Arg::Tensor(rows.value), option, Arg::Int((-1).into()), Arg::Bool(descending)];
    let results = [rows.dtype, DType::I64].map(|dtype| TensorMeta::contiguous(dtype, &sizes));
    let [values, positions] = x
        .builder
        .call(name, args, results)
        .map(|all| all.narrow(last, &Size::ZERO, &count).transpose(dim, last));
    Ok((values.cast(x.dtype), positions))
}

/// How many of the sorted `bounds` come before each element. NaN comes after all of them.
fn count_before<'b>(
    bounds: Tensor<'b>,
    x: Tensor<'b>,
    narrow: bool,
    right: bool,
) -> Result<Tensor<'b>> {
    require(
        bounds.dtype == x.dtype && (bounds.rank() == 1 || bounds.rank() == x.rank()),
        "unlike operands",
    )?;
    let bounds = if bounds.rank() > 1 { bounds.unsqueeze(x.rank() - 1) } else { bounds }.widen();
    let elements = x.widen().unsqueeze(x.rank());
    let is_later = if right { bounds.gt(elements) } else { bounds.ge(elements) };
    let count = (x.scalar(1).cast(DType::I64) - is_later.cast(DType::I64))
        .sum(&[x.rank()])
        .squeeze(&[x.rank()]);
    Ok(count.cast(if narrow { DType::I32 } else { DType::I64 }))
}

/// Resizes an image by a `filter` of the distance between pixels, which is stretched when the image
/// shrinks. Every pixel of a line is weighed, so one that is not finite must be kept out by a select.
fn antialiased<'b>(
    x: Tensor<'b>,
    sizes: [Size; 2],
    aligned: bool,
    factors: [Option<f64>; 2],
    filter: impl Fn(Tensor<'b>) -> Tensor<'b>,
) -> Result<Tensor<'b>> {
    require(
        x.rank() == 4 && x.dtype.is_float() && !aligned,
        "aligned corners, or no image of floats",
    )?;
    let along = |x: Tensor<'b>, dim: usize| {
        let centres = |size: &Size, at: usize| x.builder.iota(size, at, 5).cast(x.dtype) + 0.5;
        let targets = centres(&sizes[dim - 2], dim);
        let step = match factors[dim - 2].filter(|factor| *factor > 0.0) {
            Some(factor) => targets.scalar(1.0 / factor),
            None => targets.scalar(&x.sizes[dim]) / &sizes[dim - 2],
        };
        let weights =
            filter(((centres(&x.sizes[dim], dim + 1) - targets * step) / step.max(1.0)).abs());
        let terms = weights.eq(0.0).select(0.0, x.unsqueeze(dim) * weights);
        (terms.sum(&[dim + 1]) / weights.sum(&[dim + 1])).squeeze(&[dim + 1])
    };
    // As in eager, a dimension that keeps its size is left alone, whatever its factor.
    let changes = |dim: &usize| !x.shapes().eq(&x.sizes[*dim], &sizes[dim - 2]);
    Ok([3, 2].into_iter().filter(changes).fold(x.widen(), along).cast(x.dtype))
}

/// Pixels outside the image are zeros, or with `has_border` the nearest ones inside it.
fn sample_bilinear<'b>(
    x: Tensor<'b>,
    grid: Tensor<'b>,
    has_border: bool,
    aligned: bool,
) -> Result<Tensor<'b>> {
    let sizes = Sizes::from_iter([x.size(0), x.size(1), grid.size(1), grid.size(2)]);
    // For the two nearest rows or columns: the position, its weight, and whether it is inside.
    let neighbours = |component: i64, size: Size| {
        let unit =
            grid.widen().narrow(3, &component.into(), &Size::ONE).squeeze(&[3]).unsqueeze(1) + 1.0;
        let last = unit.scalar(&size - 1);
        let place = if aligned {
            unit * (last / 2.0)
        } else {
            unit * (unit.scalar(size.clone()) / 2.0) - 0.5
        };
        let place = if has_border { place.gt(0.0).select(place, 0.0).min(last) } else { place };
        let before = place.floor();
        [(before, unit.scalar(1.0) - (place - before)), (before + 1.0, place - before)].map(
            |(at, weight)| {
                (
                    at.cast(DType::I64).clamp(0, &size - 1),
                    weight,
                    at.ge(0.0).select(at.le(last), at.ge(0.0)),
                )
            },
        )
    };
    let lookups = [Lookup::Dim(0), Lookup::Dim(1), Lookup::Index(0), Lookup::Index(1)];
    let cols = neighbours(0, x.size(3));
    let corners = neighbours(1, x.size(2)).into_iter().flat_map(|row| cols.map(|col| (row, col)));
    let terms = corners.map(|((row, row_weight, has_row), (col, col_weight, has_col))| {
        let pixel = x.gather(lookups, &[row, col], &sizes).widen();
        has_row.select(has_col, has_row).select(pixel, 0.0) * (row_weight * col_weight)
    });
    Ok(terms.reduce(|sum, term| sum + term).expect("there are four").cast(x.dtype))
}
