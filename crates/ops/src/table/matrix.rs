//! Matrix products, convolution and attention. Most have only a shape rule and stay calls. Products
//! with a vector, and outer products, are decomposed into primitives.

use firesteel_ir::{DType, Foreign, Literal, MemoryFormat, Op, Size, Sizes, TensorMeta};

use crate::builder::{Tensor, working_dtype};
use crate::elementwise::common_dtype;
use crate::entry::Output;
use crate::{Result, layout, require};

operators! { b;
    "mm" (x, y) => product(x, y, 2);
    "bmm" (x, y) => product(x, y, 3);
    "addmm" (bias, x, y) => biased(bias, product_layout(x, y, 2)?);
    "baddbmm" (bias, x, y) => biased(bias, product_layout(x, y, 3)?);
    "addbmm" (bias, x, y) => biased(bias, TensorMeta::contiguous(x.dtype, &product_layout(x, y, 3)?.sizes[1..]));
    "_int_mm" (x, y) => {
        require(x.rank() == 2 && matches!((x.dtype, y.dtype), (DType::I8 | DType::U8, DType::I8)), "unlike operands")?;
        y.has_sizes(&[x.size(1), y.size(1)]).map(|()| TensorMeta::contiguous(DType::I32, &[x.size(0), y.size(1)]))
    };
    #[Fallible] "_grouped_mm" (x, y, _, _, dtype: Option<DType>) => {
        require(x.rank() == 2 && y.rank() == 3, "groups that do not divide the rows")?;
        require(b.shapes.eq(&x.sizes[1], &y.sizes[1]), "sizes that differ")?;
        let meta = TensorMeta::contiguous(dtype.unwrap_or(x.dtype), &[x.size(0), y.size(2)]);
        // Eager pads rows to a multiple of 16 bytes.
        let slack = (y.size(2) * meta.dtype.bytes() as i64).modulo(&16.into());
        require(b.shapes.eq(&slack, &Size::ZERO), "padded rows").map(|()| meta)
    };
    // As in eager, the squared distances are one product, of points that are extended by their norms.
    "_euclidean_dist" (x, y) => {
        let (rank, last) = (x.rank(), x.axis(-1)?);
        require((2..=3).contains(&rank) && y.rank() == rank && x.dtype.is_float(), "unlike operands")?;
        let [x_norms, y_norms] = [x, y].map(|points| points.widen().square().sum(&[last]).cast(points.dtype));
        let one = |norms| b.number(Literal::Int(Size::ONE), x.dtype).expand(&Tensor::sizes_with(norms, last, Size::ONE));
        let left = b.cat(&[(x.widen() * -2.0).cast(x.dtype), x_norms, one(x_norms)], last);
        let right = b.cat(&[y, one(y_norms), y_norms], last).transpose(last - 1, last);
        let product = Op::Call(Foreign::pure(if rank == 2 { "aten::mm" } else { "aten::bmm" }));
        b.push(product, &[left, right], product_layout(left, right, rank)?).widen().max(0.0).sqrt().cast(x.dtype)
    };
    "dot" | "vdot" (x, y) => require(x.rank() == 1, "not a vector").and(inner(x, y)).map(|sum| sum.cast(x.dtype));
    "mv" (x, y) => require(x.rank() == 2, "not a matrix").and(inner(x, y)).map(|sum| sum.cast(x.dtype));
    "addmv" (bias, x, y, beta, alpha) => {
        require(x.rank() == 2, "not a matrix")?;
        let is_nonzero = match alpha.integer() {
            Some(alpha) => !b.shapes.eq(&alpha, &Size::ZERO),
            None => alpha.constant().is_some_and(|alpha| alpha != 0.0),
        };
        require(is_nonzero, "a factor that may be zero, which hides NaN in some of eager's kernels")?;
        blend(bias, beta, inner(x, y)?, alpha)
    };
    "addr" (bias, x, y, beta, alpha) => {
        require(x.rank() == 1 && y.rank() == 1, "not vectors")?;
        let (x, dtype) = (x.unsqueeze(1), common_dtype(&[bias, x, y]));
        let sum = blend(bias.cast(dtype), beta, x.cast(dtype).widen() * y.cast(dtype).widen(), alpha)?;
        sum.laid_out(&layout::elementwise(b.shapes, dtype, &[&bias, &x, &y])?)
    };
    "linalg_cross" (x, y, dim: i64) => {
        let dim = x.axis(dim)?;
        let three = Size::from(3);
        require(x.rank() == y.rank(), "ranks that differ")?;
        require([x, y].iter().all(|side| b.shapes.eq(&side.sizes[dim], &three)), "not vectors of three")?;
        let [x0, x1, x2] = [0, 1, 2].map(|at| x.widen().narrow(dim, &at.into(), &Size::ONE));
        let [y0, y1, y2] = [0, 1, 2].map(|at| y.widen().narrow(dim, &at.into(), &Size::ONE));
        b.cat(&[x1 * y2 - x2 * y1, x2 * y0 - x0 * y2, x0 * y1 - x1 * y0], dim).cast(x.dtype)
    };

    "convolution" (
        x, weight, bias: Option<Tensor>, stride: Vec<Size>, padding: Vec<Size>, dilation: Vec<Size>, transposed: bool,
        extra: Vec<Size>, groups: Size
    ) => {
        require(x.rank() >= 3 && x.rank() == weight.rank(), "ranks that differ")?;
        require(x.dtype == weight.dtype && bias.is_none_or(|bias| bias.dtype == x.dtype), "dtypes that differ")?;
        let whole = weight.size(0);
        let is_positive = |size: &Size| b.shapes.lt(&Size::ZERO, size);
        require(stride.iter().chain(&dilation).chain([&groups]).all(is_positive), "a step that is not positive")?;
        require(b.shapes.eq(&whole.modulo(&groups), &Size::ZERO), "groups that do not divide")?;
        let grouped = weight.size(1) * &groups;
        let (inputs, outputs) = if transposed { (whole, grouped) } else { (grouped, whole) };
        require(b.shapes.eq(&x.sizes[1], &inputs) && !weight.is_empty(), "channels that differ")?;
        bias.map_or(Ok(()), |bias| bias.has_sizes(std::slice::from_ref(&outputs)))?;
        let mut sizes = Sizes::from_iter([x.size(0), outputs]);
        for dim in 2..x.rank() {
            let [stride, padding, dilation, extra] = [&stride, &padding, &dilation, &extra]
                .map(|values| values.get(dim - 2).or(values.first()).cloned().unwrap_or_default());
            let reach = dilation * (weight.size(dim) - 1) + 1 - padding * 2;
            let size = match transposed {
                true => (x.size(dim) - 1) * stride + reach + extra,
                false => (x.size(dim) - reach).floor_div(&stride) + 1,
            };
            require(b.shapes.lt(&Size::ZERO, &size) && b.shapes.lt(&Size::ZERO, &x.sizes[dim]), "an input too small")?;
            sizes.push(size);
        }
        layout::formatted(x.dtype, &sizes, convolution_format(x, weight))
    };
    "convolution_backward" (_, x, weight, _, _, _, _, transposed: bool, _, groups: Size, wanted: [bool; 3]) => {
        let format = convolution_format(x, weight);
        let outputs = if transposed { weight.size(1) * groups } else { weight.size(0) };
        (
            wanted[0].then(|| layout::formatted(x.dtype, &x.sizes, format)),
            wanted[1].then(|| layout::formatted(x.dtype, &weight.sizes, format)),
            wanted[2].then(|| TensorMeta::contiguous(x.dtype, &[outputs])),
        )
    };

    "_scaled_dot_product_flash_attention_for_cpu" (query, key, value, dropout: f64, _, mask: Option<Tensor>) => {
        require([query, key, value].iter().all(|x| x.rank() == 4 && x.dtype == query.dtype), "unlike operands")?;
        require(dropout == 0.0 && query.dtype.is_float(), "dropout, or a dtype that the operator lacks")?;
        value.has_sizes(&[query.size(0), key.size(1), key.size(2), query.size(3)])?;
        key.has_sizes(&value.sizes)?;
        require(b.shapes.eq(&query.sizes[1].modulo(&key.sizes[1]), &Size::ZERO), "heads that do not divide")?;
        mask.map(|mask| layout::expanded_strides(b.shapes, &mask, &query.sizes_with(3, key.size(2)))).transpose()?;
        (layout::preserved(b.shapes, &query), heads_inside(working_dtype(query.dtype), &query.sizes[..3]))
    };
    "_scaled_dot_product_flash_attention_for_cpu_backward" (_, query, key, value) =>
        Vec::from([query, key, value].map(|x| heads_inside(x.dtype, &x.sizes)));

    "firesteel::lstm" (given, hidden, cell, weights, _, keeps: bool) => {
        let [steps, batch, width] = lstm_sizes((given, 4), [hidden, cell], weights)?;
        let kept = if keeps { steps.clone() } else { Size::ONE };
        let workspace = [kept, batch.clone(), &width * 6];
        [&[steps, batch, width][..], &cell.sizes, &workspace].map(|it| TensorMeta::contiguous(DType::F32, it)).to_vec()
    };
    "firesteel::lstm_backward" (of_states, of_cell, cell, workspace, weights) => {
        let [steps, batch, width] = lstm_sizes((workspace, 6), [of_cell, cell], weights)?;
        of_states.has_sizes(&[steps.clone(), batch.clone(), width.clone()])?;
        [&[steps, batch, width * 4][..], &cell.sizes, &cell.sizes].map(|it| TensorMeta::contiguous(DType::F32, it)).to_vec()
    };
}

/// The steps, batch and width of an LSTM. The rows of `sequence` are `times` that wide.
fn lstm_sizes(
    (sequence, times): (Tensor, i64),
    states: [Tensor; 2],
    weights: Tensor,
) -> Result<[Size; 3]> {
    require(sequence.rank() == 3 && weights.rank() == 2, "unlike operands")?;
    require(
        states.iter().chain([&sequence, &weights]).all(|x| x.dtype == DType::F32),
        "another dtype",
    )?;
    let (steps, batch, width) = (sequence.size(0), sequence.size(1), weights.size(1));
    sequence.has_sizes(&[steps.clone(), batch.clone(), &width * times])?;
    weights.has_sizes(&[&width * 4, width.clone()])?;
    states.iter().try_for_each(|x| x.has_sizes(&[batch.clone(), width.clone()]))?;
    Ok([steps, batch, width])
}

fn product_layout(x: Tensor, y: Tensor, rank: usize) -> Result<TensorMeta> {
    require(x.rank() == rank && x.dtype == y.dtype && x.dtype != DType::Bool, "unlike operands")?;
    y.has_sizes(&[&x.sizes[..rank - 2], &[x.size(rank - 1), y.size(rank - 1)]].concat())?;
    Ok(TensorMeta::contiguous(x.dtype, &x.sizes_with(rank - 1, y.size(rank - 1))))
}

fn product<'b>(x: Tensor<'b>, y: Tensor<'b>, rank: usize) -> Result<Output<'b>> {
    let meta = product_layout(x, y, rank)?;
    let is_outer = x.sizes[rank - 1].is(1);
    Ok(if is_outer {
        Output::Built((x.widen() * y.widen()).cast(x.dtype))
    } else {
        Output::LayoutOnly(meta)
    })
}

fn biased(bias: Tensor, product: TensorMeta) -> Result<TensorMeta> {
    require(bias.dtype == product.dtype, "dtypes that differ")?;
    layout::expanded_strides(bias.shapes(), &bias, &product.sizes).map(|_| product)
}

/// The products of the rows of `x` with the vector `y`, in the working dtype.
fn inner<'b>(x: Tensor<'b>, y: Tensor<'b>) -> Result<Tensor<'b>> {
    let last = [x.axis(-1)?];
    require(x.dtype == y.dtype && x.dtype != DType::Bool, "unlike operands")?;
    y.has_sizes(&x.sizes[last[0]..])?;
    Ok((x.widen() * y.widen()).sum(&last).squeeze(&last))
}

/// `beta * bias + alpha * product`. As in eager, a `beta` of zero ignores `bias`, even its NaNs.
fn blend<'b>(
    bias: Tensor<'b>,
    beta: Tensor<'b>,
    product: Tensor<'b>,
    alpha: Tensor<'b>,
) -> Result<Tensor<'b>> {
    let term = product
        .scalar(beta)
        .eq(0)
        .select(0, bias.widen().scaled(Some(beta)).expand(&product.sizes));
    Ok((product.scaled(Some(alpha)) + term).cast(bias.dtype))
}

fn convolution_format(x: Tensor, weight: Tensor) -> MemoryFormat {
    match layout::suggested_format(x.shapes(), &x) {
        MemoryFormat::Contiguous => layout::suggested_format(x.shapes(), &weight),
        format => format,
    }
}

/// `[batch, heads, length, ...]`, stored as `[batch, length, heads, ...]`.
pub fn heads_inside(dtype: DType, sizes: &[Size]) -> TensorMeta {
    TensorMeta::dense(dtype, sizes, [0, 2, 1].into_iter().chain(3..sizes.len()))
}
