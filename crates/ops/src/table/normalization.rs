//! Softmax and the normalisation layers, with their derivatives.

use firesteel_ir::{DType, MemoryFormat, Reduce, Size, TensorMeta};

use crate::builder::{Dims, Tensor, working_dtype};
use crate::entry::Exact;
use crate::{Result, Unsupported, layout, require};

type Maybe<'b> = Option<Tensor<'b>>;

operators! { b;
    "_softmax" (x, dim: i64, widens: bool) =>
        softmax(if widens { x.widen() } else { x }, dim, |shifted, total, _| shifted.exp() * (1.0 / total));
    "_log_softmax" (x, dim: i64, widens: bool) =>
        softmax(if widens { x.widen() } else { x }, dim, |shifted, total, _| shifted - total.log());
    "_safe_softmax" (x, dim: i64, dtype: Option<DType>) =>
        softmax(x.cast(dtype.unwrap_or(x.dtype)), dim, |shifted, total, peak| {
            peak.eq(f64::NEG_INFINITY).select(0.0, shifted.exp() * (1.0 / total))
        });
    "_softmax_backward_data" (grad, y, dim: i64, input: DType) => {
        let dims = y.dims(&[dim])?;
        let dtype = softmax_gradient_dtype(grad, input);
        let grad = grad.widen();
        let y = y.widen();
        ((grad - (grad * y).sum(&dims)) * y).cast(dtype)
    };
    "_log_softmax_backward_data" (grad, y, dim: i64, input: DType) =>
        (grad.widen() - y.widen().exp() * grad.widen().sum(&y.dims(&[dim])?)).cast(softmax_gradient_dtype(grad, input));

    "native_layer_norm" (x, shape: Vec<Size>, weight: Maybe, bias: Maybe, epsilon) => {
        let dims = trailing_dims(x, &shape, [weight, bias])?;
        let dtype = statistics_dtype(x, parameter_dtype(x, &[weight, bias])?);
        require(!b.shapes.eq(&x.count(&dims), &Size::ZERO), "no elements")?;
        let (mean, variance) = moments(x.widen(), &dims);
        let scale = (variance + epsilon).rsqrt();
        (((x.widen() - mean) * scale).scaled(weight).shifted(bias).cast(x.dtype), mean.cast(dtype), scale.cast(dtype))
    };
    "native_layer_norm_backward"
        (grad, x, shape: Vec<Size>, mean, scale, weight: Maybe, bias: Maybe, wanted: [bool; 3]) => {
        let dims = trailing_dims(x, &shape, [weight, bias])?;
        let dtype = parameter_dtype(x, &[weight, bias])?;
        let rows: Dims = (0..x.rank() - dims.len()).collect();
        let grad = grad.widen();
        let normal = (x.widen() - mean.widen()) * scale.widen();
        (
            wanted[0].then(|| (without_moments(grad.scaled(weight), normal, &dims) * scale.widen()).cast(x.dtype)),
            wanted[1].then(|| (grad * normal).sum(&rows).cast(dtype).squeeze(&rows)),
            wanted[2].then(|| grad.sum(&rows).cast(dtype).squeeze(&rows)),
        )
    };

    "native_group_norm" (x, weight: Maybe, bias: Maybe, _, _, _, groups: Size, epsilon) => {
        let dtype = parameter_dtype(x, &[weight, bias])?;
        let grouped = Groups::of(x, &groups)?;
        let (mean, variance) = moments(grouped.split(x), &grouped.dims);
        let scale = (variance + epsilon).rsqrt();
        let y = (grouped.split(x) - mean) * scale.scaled(grouped.parameter(weight)?);
        let [mean, scale] = [mean, scale].map(|statistic| statistic.cast(dtype).squeeze(&grouped.dims));
        (in_image_format(y.shifted(grouped.parameter(bias)?).reshape(&x.sizes), x), mean, scale)
    };
    "native_group_norm_backward" (grad, x, mean, scale, weight: Maybe, _, _, _, groups: Size, wanted: [bool; 3]) => {
        let dtype = parameter_dtype(x, &[weight])?;
        let grouped = Groups::of(x, &groups)?;
        let [mean, scale] = [mean, scale].map(|statistic| statistic.widen().placed(0, x.rank() + 1));
        let grad = grouped.split(grad);
        let normal = (grouped.split(x) - mean) * scale;
        let input = without_moments(grad.scaled(grouped.parameter(weight)?), normal, &grouped.dims) * scale;
        let others: Dims = [0].into_iter().chain(3..=x.rank()).collect();
        (
            wanted[0].then(|| in_image_format(input.reshape(&x.sizes), x)),
            wanted[1].then(|| (grad * normal).sum(&others).cast(dtype).flatten_from(0)),
            wanted[2].then(|| grad.sum(&others).cast(dtype).flatten_from(0)),
        )
    };

    "_weight_norm_interface" (direction, gain, dim: i64) => {
        let length = direction.widen().square().sum(&direction.dims_except(direction.axis(dim)?)).sqrt();
        gain.has_sizes(&length.sizes)?;
        ((direction.widen() * (gain.widen() / length)).cast(direction.dtype), length)
    };
    "_weight_norm_interface_backward" (grad, direction, gain, length, dim: i64) => {
        let unit = direction.widen() / length;
        let along = (grad.widen() * unit).sum(&direction.dims_except(direction.axis(dim)?));
        (((grad.widen() - unit * along) * (gain.widen() / length)).cast(direction.dtype), along.cast(gain.dtype))
    };

    #[TracksStatistics] "native_batch_norm" | "_native_batch_norm_legit"
        (x, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, training: bool, momentum, epsilon) =>
        batch_norm(x, [weight, bias, mean, variance], training.then_some(momentum), epsilon);
    "_native_batch_norm_legit.no_stats" (x, weight: Maybe, bias: Maybe, training: bool, momentum, epsilon) =>
        batch_norm(x, [weight, bias, None, None], training.then_some(momentum), epsilon);
    "_native_batch_norm_legit_no_training" (x, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, _, epsilon) =>
        batch_norm(x, [weight, bias, mean, variance], None, epsilon);
    "native_batch_norm_backward" (
        grad, x, weight: Maybe, running_mean: Maybe, running_variance: Maybe, mean: Maybe, scale: Maybe,
        training: bool, epsilon, wanted: [bool; 3]
    ) => {
        let dims = all_but_channels(x)?;
        // The saved statistics may be wider than the parameters.
        let dtype = parameter_dtype(x, &[weight.or(running_mean).or(mean)])?;
        let (mean, scale) = match training {
            true => (mean, scale),
            false => (running_mean, running_variance.map(|variance| (variance.widen() + epsilon).rsqrt())),
        };
        let (mean, scale) = per_channel(x, mean)?.zip(per_channel(x, scale)?).ok_or(NO_STATISTICS)?;
        let grad = grad.widen();
        let centred = x.widen() - mean;
        let count = x.count(&dims);
        let bias_grad = grad.sum(&dims);
        let weight_grad = (grad * centred).sum(&dims) * scale;
        let free = if training { grad - bias_grad / &count - centred * (weight_grad * scale / &count) } else { grad };
        let input = free * scale.scaled(per_channel(x, weight)?);
        (
            wanted[0].then(|| in_image_format(input, x)),
            wanted[1].then(|| weight_grad.cast(dtype).squeeze(&dims)),
            wanted[2].then(|| bias_grad.cast(dtype).squeeze(&dims)),
        )
    };
}

const NO_STATISTICS: Unsupported = Unsupported("no running statistics");

/// The common part of the softmax rules. `finish` gets `x - max`, the sum of its exponentials, and
/// `max`. Fusion recognises this pattern, and for long rows finds the maximum and the sum in one
/// pass (online softmax).
fn softmax<'b>(
    x: Tensor<'b>,
    dim: i64,
    finish: impl FnOnce(Tensor<'b>, Tensor<'b>, Tensor<'b>) -> Tensor<'b>,
) -> Result<Tensor<'b>> {
    let dims = x.dims(&[dim])?;
    require(x.dtype.is_float(), "a dtype that the operator lacks")?;
    if x.shapes().eq(&x.count(&dims), &Size::ZERO) {
        return Ok(x);
    }
    let wide = x.widen();
    let peak = wide.reduce(Reduce::Max, &dims);
    let shifted = wide - peak;
    Ok(finish(shifted, shifted.exp().sum(&dims), peak).cast(x.dtype))
}

/// The forward of a softmax of `F16` may have given `F32`.
fn softmax_gradient_dtype(grad: Tensor, input: DType) -> DType {
    if (grad.dtype, input) == (DType::F32, DType::F16) { input } else { grad.dtype }
}

/// The dtype in which layer norm and batch norm save the mean and the scale for their gradients.
fn statistics_dtype(x: Tensor, parameters: DType) -> DType {
    if x.builder.is_for_cuda { working_dtype(parameters) } else { parameters }
}

/// The dtype of parameters and statistics, which may be `F32` beside an input of a half type.
fn parameter_dtype(x: Tensor, parameters: &[Maybe]) -> Result<DType> {
    let mut dtypes = parameters.iter().flatten().map(|parameter| parameter.dtype);
    let dtype = dtypes.next().unwrap_or(x.dtype);
    let fits = dtype == x.dtype || x.dtype.is_half() && dtype == DType::F32;
    require(fits && dtype.is_float() && dtypes.all(|other| other == dtype), "dtypes that differ")
        .map(|()| dtype)
}

fn trailing_dims(x: Tensor, shape: &[Size], parameters: [Maybe; 2]) -> Result<Dims> {
    let start = x.rank().checked_sub(shape.len()).ok_or(Unsupported("too few dimensions"))?;
    require(
        !shape.is_empty() && layout::same_sizes(x.shapes(), &x.sizes[start..], shape),
        "sizes that differ",
    )?;
    parameters.into_iter().flatten().try_for_each(|parameter| parameter.has_sizes(shape))?;
    Ok((start..x.rank()).collect())
}

/// The mean and the biased variance. Two passes avoid the cancellation that a one-pass formula
/// suffers on data far from zero.
fn moments<'b>(x: Tensor<'b>, dims: &[usize]) -> (Tensor<'b>, Tensor<'b>) {
    let mean = x.mean(dims);
    (mean, (x - mean).square().mean(dims))
}

/// Backpropagates `grad` through normalisation by the mean and the variance, apart from the final
/// scaling. `normal` is the normalised input.
fn without_moments<'b>(grad: Tensor<'b>, normal: Tensor<'b>, dims: &[usize]) -> Tensor<'b> {
    grad - grad.mean(dims) - normal * (grad * normal).mean(dims)
}

fn in_image_format<'b>(result: Tensor<'b>, x: Tensor<'b>) -> Exact<'b> {
    let is_contiguous = layout::is_dense_in(x.shapes(), &x, MemoryFormat::Contiguous);
    let format = if is_contiguous {
        MemoryFormat::Contiguous
    } else {
        layout::suggested_format(x.shapes(), &x)
    };
    result.laid_out(&layout::formatted(x.dtype, &x.sizes, format))
}

fn all_but_channels(x: Tensor) -> Result<Dims> {
    require(x.rank() >= 2 && !x.is_empty(), "no channels or no elements")?;
    Ok(x.dims_except(1))
}

fn per_channel<'b>(x: Tensor<'b>, values: Maybe<'b>) -> Result<Maybe<'b>> {
    values
        .map(|values| values.has_sizes(&x.sizes[1..2]).map(|()| values.widen().placed(1, x.rank())))
        .transpose()
}

/// Batch normalisation. A `momentum` selects training mode, which also gives the new running
/// statistics.
fn batch_norm<'b>(
    x: Tensor<'b>,
    parameters: [Maybe<'b>; 4],
    momentum: Maybe<'b>,
    epsilon: Tensor<'b>,
) -> Result<(Exact<'b>, Vec<Tensor<'b>>)> {
    let dims = all_but_channels(x)?;
    let dtype = parameter_dtype(x, &parameters)?;
    let wide = x.widen();
    let [weight, bias, running_mean, running_variance] =
        parameters.map(|values| per_channel(x, values));
    let running = [running_mean?, running_variance?];
    let (mean, variance) = match momentum {
        Some(_) => moments(wide, &dims),
        None => running[0].zip(running[1]).ok_or(NO_STATISTICS)?,
    };
    let scale = (variance + epsilon).rsqrt();
    let gain = scale.scaled(weight?);
    let saved = [mean, scale].map(|values| values.cast(statistics_dtype(x, dtype)).squeeze(&dims));
    let Some(momentum) = momentum else {
        let nothing = x.builder.zeros(TensorMeta::contiguous(dtype, &[Size::ZERO]));
        return Ok((
            in_image_format(wide * gain + (-mean * gain).shifted(bias?), x),
            if x.builder.is_for_cuda { saved.into() } else { vec![nothing; 2] },
        ));
    };
    let count = x.count(&dims);
    let updates = running.into_iter().zip([mean, variance * &count / (&count - 1)]);
    let updated = updates.filter_map(|(old, new)| Some(new * momentum + old? * (1.0 - momentum)));
    let statistics =
        saved.into_iter().chain(updated.map(|values| values.cast(dtype).squeeze(&dims)));
    Ok((in_image_format(((wide - mean) * gain).shifted(bias?), x), statistics.collect()))
}

/// Views `[batch, channels, ...]` as `[batch, groups, channels of a group, ...]`.
struct Groups<'b> {
    x: Tensor<'b>,
    sizes: [Size; 2],
    /// The dimensions of the view that lie within one group.
    dims: Dims,
}

impl<'b> Groups<'b> {
    fn of(x: Tensor<'b>, groups: &Size) -> Result<Self> {
        all_but_channels(x)?;
        let members = x.sizes[1].floor_div(groups);
        require(
            x.shapes().eq(&(&members * groups), &x.sizes[1]),
            "channels that do not divide into groups",
        )?;
        Ok(Groups { x, sizes: [groups.clone(), members], dims: (2..=x.rank()).collect() })
    }

    fn split(&self, x: Tensor<'b>) -> Tensor<'b> {
        x.unflatten(1, &self.sizes).widen()
    }

    fn parameter(&self, values: Maybe<'b>) -> Result<Maybe<'b>> {
        Ok(per_channel(self.x, values)?.map(|values| self.split(values)))
    }
}
