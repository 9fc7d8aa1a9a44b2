//! Pooling over the last two or three dimensions, and its derivatives.
//!
//! A small window is unrolled into element-wise work on strided views, one view (a tap) for each
//! position in the window. A larger window becomes a reduction or stays a call.

use firesteel_ir::{Combine, DType, Reduce, Size, Sizes, TensorMeta};

use crate::builder::{Dims, Tensor};
use crate::entry::{Exact, IntoOutputs, Outputs};
use crate::table::indexing::Places;
use crate::table::reduction::with_positions;
use crate::{Result, Unsupported, layout, require};

type Ints = Vec<i64>;

/// Windows of up to this many elements are unrolled into element-wise work.
const MOST_UNROLLED: i64 = 32;

operators! { b;
    "max_pool2d_with_indices" (x, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) =>
        max_pool(x, &windows(x, 2, [&kernel, &stride, &padding, &dilation], ceil)?);
    "max_pool3d_with_indices" (x, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) =>
        max_pool(x, &windows(x, 3, [&kernel, &stride, &padding, &dilation], ceil)?);
    "max_pool2d_with_indices_backward" (grad, x, _, _, _, _, _, positions) => unpool(grad, x, positions, 2);
    "max_pool3d_with_indices_backward" (grad, x, _, _, _, _, _, positions) => unpool(grad, x, positions, 3);

    "avg_pool2d"
        (x, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, count_padding: bool, divisor: Option<i64>) => {
        let windows = windows(x, 2, [&kernel, &stride, &padding, &[1]], ceil)?;
        average(x, &windows, divisors(x, &windows, count_padding, divisor)?)
    };
    "avg_pool3d"
        (x, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, count_padding: bool, divisor: Option<i64>) => {
        let windows = windows(x, 3, [&kernel, &stride, &padding, &[1]], ceil)?;
        let fits = |window: &Window| b.shapes.le(&window.kernel.into(), &x.sizes[window.dim]);
        require(windows.iter().all(fits), "an input too small")?;
        average(x, &windows, divisors(x, &windows, count_padding, divisor)?).0
    };
    "avg_pool2d_backward" (
        grad, x, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, count_padding: bool, divisor: Option<i64>
    ) => {
        let windows = windows(x, 2, [&kernel, &stride, &padding, &[1]], ceil)?;
        average_backward(grad.widen() / divisors(x, &windows, count_padding, divisor)?, x, &windows)
    };

    "_adaptive_avg_pool2d" (x, counts: [Size; 2]) => adaptive_average(x, &counts);
    "_adaptive_avg_pool3d" (x, counts: [Size; 3]) => adaptive_average(x.contiguous(), &counts);
    "adaptive_max_pool2d" (x, counts: [Size; 2]) => adaptive_max(x, &counts);
    "adaptive_max_pool3d" (x, counts: [Size; 3]) => adaptive_max(x.contiguous(), &counts);
    "adaptive_max_pool2d_backward" (grad, x, positions) => unpool(grad, x, positions, 2);
    "adaptive_max_pool3d_backward" (grad, x, positions) => unpool(grad, x, positions, 3)?.0;
    "_adaptive_avg_pool2d_backward" (grad, x) => {
        require(grad.sizes[1..].iter().all(|size| b.shapes.le(&1.into(), size)), "an empty gradient")?;
        layout::suggested(b.shapes, &x, &x.sizes)
    };
    "avg_pool3d_backward" | "_adaptive_avg_pool3d_backward" (_, x) => TensorMeta::contiguous(x.dtype, &x.sizes);

    "im2col" (x, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) => {
        let windows = slide(x, 2, [&kernel, &stride, &padding, &dilation], false)?;
        let channels = x.rank() - 3;
        let rank = x.rank();
        let patches = unfolded(padded(x, &windows, x.scalar(0)), &windows);
        let patches = patches.permute((0..=channels).chain([rank, rank + 1, rank - 2, rank - 1]));
        let columns = [&patches.sizes[channels..rank], &patches.sizes[rank..]].map(Size::product);
        patches.reshape(&[&x.sizes[..channels], &columns].concat())
    };
}

/// How a window slides along one dimension.
struct Window {
    dim: usize,
    kernel: i64,
    stride: i64,
    padding: i64,
    dilation: i64,
    count: Size,
}

impl Window {
    /// Where each window starts in the unpadded input. Negative within the leading padding.
    fn starts<'b>(&self, x: Tensor<'b>) -> Tensor<'b> {
        x.builder.iota(&self.count, self.dim, x.rank()) * self.stride - self.padding
    }

    /// The length that all windows span together.
    fn extent(&self) -> Size {
        (&self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
    }
}

fn first_spatial_dim(x: Tensor, spatial: usize) -> Result<usize> {
    require((spatial + 1..=spatial + 2).contains(&x.rank()), "an unexpected rank")?;
    let features = &x.sizes[x.rank() - spatial - 1..];
    require(features.iter().all(|size| x.shapes().lt(&Size::ZERO, size)), "no elements")
        .map(|()| x.rank() - spatial)
}

/// The windows along the last `spatial` dimensions. `options` are the kernel, stride, padding and
/// dilation. Each has one value for each dimension, or a single value for all.
fn slide(x: Tensor, spatial: usize, options: [&[i64]; 4], ceil: bool) -> Result<Vec<Window>> {
    let first = first_spatial_dim(x, spatial)?;
    let window = |index: usize| {
        let [kernel, stride, padding, dilation] =
            options.map(|values| values.get(index).or(values.first()).copied());
        let kernel = kernel.unwrap_or(0);
        let padding = padding.unwrap_or(0);
        let dilation = dilation.unwrap_or(1);
        let stride = stride.unwrap_or(kernel);
        let size = x.size(first + index);
        require(kernel > 0 && stride > 0 && dilation > 0 && padding >= 0, "options out of range")?;
        let fits = |option: &i64| i32::try_from(*option).is_ok();
        require([kernel, stride, padding, dilation].iter().all(fits), "options out of range")?;
        let room = &size + (2 * padding - (kernel - 1) * dilation - 1);
        let mut last = (room + if ceil { stride - 1 } else { 0 }).floor_div(&stride.into());
        if ceil && x.shapes().le(&(size + padding), &(&last * stride)) {
            last = last - 1;
        }
        require(x.shapes().le(&Size::ZERO, &last), "an input too small")?;
        Ok(Window { dim: first + index, kernel, stride, padding, dilation, count: last + 1 })
    };
    (0..spatial).map(window).collect()
}

fn windows(x: Tensor, spatial: usize, options: [&[i64]; 4], ceil: bool) -> Result<Vec<Window>> {
    let windows = slide(x, spatial, options, ceil)?;
    require(windows.iter().all(|window| window.padding <= window.kernel / 2), "too much padding")
        .map(|()| windows)
}

/// The windows of an adaptive pooling, if each input size is a constant multiple of the output
/// size, so that all windows have the same length.
fn even_windows(x: Tensor, counts: &[Size]) -> Result<Option<Vec<Window>>> {
    let first = first_spatial_dim(x, counts.len())?;
    require(counts.iter().all(|count| x.shapes().le(&Size::ZERO, count)), "a negative size")?;
    let window = |(dim, count): (usize, &Size)| {
        let kernel = x.sizes[dim].exact_div(count)?.as_const()?;
        Some(Window { dim, kernel, stride: kernel, padding: 0, dilation: 1, count: count.clone() })
    };
    Ok((first..).zip(counts).map(window).collect())
}

fn adaptive_average<'b>(x: Tensor<'b>, counts: &[Size]) -> Result<Outputs<'b>> {
    match even_windows(x, counts)? {
        Some(windows) => average(x, &windows, divisors(x, &windows, true, None)?).into_outputs(),
        None => pooled_layout(x, counts).into_outputs(),
    }
}

fn adaptive_max<'b>(x: Tensor<'b>, counts: &[Size]) -> Result<Outputs<'b>> {
    match even_windows(x, counts)? {
        Some(windows) => max_pool(x, &windows),
        None => with_positions(pooled_layout(x, counts)).into_outputs(),
    }
}

fn pooled_layout(x: Tensor, counts: &[Size]) -> TensorMeta {
    layout::suggested(x.shapes(), &x, &[&x.sizes[..x.rank() - counts.len()], counts].concat())
}

fn result_layout(x: Tensor, windows: &[Window]) -> TensorMeta {
    pooled_layout(x, &windows.iter().map(|window| window.count.clone()).collect::<Sizes>())
}

fn padded<'b>(x: Tensor<'b>, windows: &[Window], value: Tensor<'b>) -> Tensor<'b> {
    windows.iter().fold(x, |x, window| {
        let missing = window.extent() - x.size(window.dim) - window.padding;
        let after = if x.shapes().le(&missing, &Size::ZERO) { Size::ZERO } else { missing };
        x.pad(window.dim, &window.padding.into(), &after, value)
    })
}

/// A view of a padded tensor with the positions within each window as further dimensions.
fn unfolded<'b>(x: Tensor<'b>, windows: &[Window]) -> Tensor<'b> {
    windows.iter().fold(x, |x, window| {
        x.stepped(window.dim, &Size::ZERO, &window.count, &window.stride.into()).restride(|meta| {
            meta.sizes.push(window.kernel.into());
            meta.strides.push(&x.strides[window.dim] * window.dilation);
        })
    })
}

/// For each position within a window, in row-major order: a view of that element of every window,
/// and its offset in the input plane. `None` if the window is too large to unroll.
fn taps<'b>(x: Tensor<'b>, windows: &[Window], border: f64) -> Option<Vec<(Tensor<'b>, Size)>> {
    if windows.iter().map(|window| window.kernel).product::<i64>() > MOST_UNROLLED {
        return None;
    }
    let mut taps = vec![(padded(x, windows, x.scalar(border)), Size::ZERO)];
    for window in windows {
        let shift = |(tap, offset): (Tensor<'b>, Size)| {
            (0..window.kernel).map(|at| at * window.dilation).map(move |at| {
                let elements =
                    tap.stepped(window.dim, &at.into(), &window.count, &window.stride.into());
                (elements, &offset * x.size(window.dim) + at)
            })
        };
        taps = taps.into_iter().flat_map(shift).collect();
    }
    Some(taps)
}

/// As in eager, the position is that of the last NaN, or else of the first maximum.
fn max_pool<'b>(x: Tensor<'b>, windows: &[Window]) -> Result<Outputs<'b>> {
    let (values, positions) = with_positions(result_layout(x, windows));
    let Some(taps) = taps(x, windows, f64::NEG_INFINITY).filter(|_| x.dtype.is_float()) else {
        return (values, positions).into_outputs();
    };
    let mut corner = x.builder.zeros(TensorMeta::contiguous(DType::I64, &[]));
    let mut first_inside = None;
    for window in windows {
        let starts = window.starts(x);
        let size = x.size(window.dim);
        let skipped =
            ((-starts).max(0) + (window.dilation - 1)) / window.dilation * window.dilation;
        corner = corner * &size + starts;
        first_inside = Some(skipped.shifted(first_inside.map(|outer: Tensor<'b>| outer * size)));
    }
    // Offsets within a plane are tracked as narrow integers where they fit, so that they vectorise
    // with the values.
    let plane = Size::product(&x.sizes[windows[0].dim..]);
    let narrow = if x.shapes().le(&plane, &(1 << 30).into()) { DType::I32 } else { DType::I64 };
    let mut offset = first_inside.ok_or(Unsupported("no dimension to pool"))?.cast(narrow);
    let mut best = x.widen().scalar(f64::NEG_INFINITY);
    for (tap, at) in taps {
        let tap = tap.widen();
        let wins = tap.gt(best) | tap.is_nan();
        best = wins.select(tap, best);
        offset = wins.select(at, offset);
    }
    (best.laid_out(&values), (offset.cast(DType::I64) + corner).laid_out(&positions)).into_outputs()
}

/// Adds each element of `grad` to the place in its plane that it was pooled from.
fn unpool<'b>(
    grad: Tensor<'b>,
    x: Tensor<'b>,
    positions: Tensor<'b>,
    spatial: usize,
) -> Result<Exact<'b>> {
    let first = first_spatial_dim(x, spatial)?;
    let meta = layout::suggested(x.shapes(), &x, &x.sizes);
    positions.has_sizes(&grad.sizes)?;
    grad.permute(0..first.min(grad.rank())).has_sizes(&x.sizes[..first])?;
    let planes = x.builder.zeros(x.builder.zeros(meta.clone()).flatten_from(first).meta.clone());
    let places =
        Places::within(first, positions.flatten_from(first).clamp(0, planes.size(first) - 1));
    Ok(places
        .write(planes, grad.flatten_from(first), Combine::Add)
        .reshape(&x.sizes)
        .laid_out(&meta))
}

/// What the sum of each window is divided by.
fn divisors<'b>(
    x: Tensor<'b>,
    windows: &[Window],
    count_padding: bool,
    divisor: Option<i64>,
) -> Result<Tensor<'b>> {
    require(divisor != Some(0), "a divisor of zero")?;
    let one = x.widen().scalar(1);
    let length = |window: &Window| {
        let margin = if count_padding { window.padding } else { 0 };
        let starts = window.starts(x);
        let end = x.size(window.dim) + margin;
        let is_whole =
            margin == window.padding && end.surely_ge(&(window.extent() - window.padding));
        if is_whole {
            one.scalar(window.kernel)
        } else {
            ((starts + window.kernel).min(end) - starts.max(-margin)).cast(one.dtype)
        }
    };
    Ok(divisor.map_or_else(
        || windows.iter().map(length).fold(one, |area, length| area * length),
        |divisor| one.scalar(divisor),
    ))
}

fn average<'b>(x: Tensor<'b>, windows: &[Window], divisors: Tensor<'b>) -> Exact<'b> {
    let unrolled = taps(x, windows, 0.0)
        .and_then(|taps| taps.into_iter().map(|tap| tap.0.widen()).reduce(|a, b| a + b));
    let sums = unrolled.unwrap_or_else(|| {
        let within: Dims = (x.rank()..x.rank() + windows.len()).collect();
        unfolded(padded(x, windows, x.scalar(0)), windows)
            .widen()
            .reduce(Reduce::Sum, &within)
            .squeeze(&within)
    });
    (sums / divisors).laid_out(&result_layout(x, windows))
}

/// The gradient of average pooling. `shares` holds each window's gradient over its divisor. Each
/// element of `x` gets the sum over the windows that contain it, one dimension at a time.
fn average_backward<'b>(
    mut shares: Tensor<'b>,
    x: Tensor<'b>,
    windows: &[Window],
) -> Result<Outputs<'b>> {
    let meta = layout::suggested(x.shapes(), &x, &x.sizes);
    shares.has_sizes(&result_layout(x, windows).sizes)?;
    let overlap = |window: &Window| (window.kernel - 1) / window.stride + 1;
    if windows.iter().map(overlap).product::<i64>() > MOST_UNROLLED {
        return meta.into_outputs();
    }
    for window in windows {
        let at = x.builder.iota(&x.sizes[window.dim], 0, 1) + window.padding;
        let share = |back: i64| {
            let index = at / window.stride - back;
            let holds = index.ge(0)
                & index.lt(&window.count)
                & at.lt(index * window.stride + window.kernel);
            holds
                .placed(window.dim, x.rank())
                .select(shares.pick(window.dim, index.clamp(0, &window.count - 1)), 0.0)
        };
        shares = (1..overlap(window)).fold(share(0), |sum, back| sum + share(back));
    }
    shares.laid_out(&meta).into_outputs()
}
