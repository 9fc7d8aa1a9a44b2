//! Interpolation of images to other sizes, one dimension at a time.

use firesteel_ir::{DType, Size, TensorMeta};

use crate::builder::{Dims, Tensor, working_dtype};
use crate::entry::{IntoOutputs, Outputs};
use crate::table::creation::fresh;
use crate::{Result, layout, require};

type Factor = Option<f64>;

operators! { b;
    "upsample_nearest1d" | "upsample_nearest2d" | "upsample_nearest3d"
        (x, sizes: Vec<Size>, d: Factor, h: Factor, w: Factor) =>
        resample(x, &sizes, [d, h, w], Method::Nearest { centred: false });
    "_upsample_nearest_exact1d" | "_upsample_nearest_exact2d" | "_upsample_nearest_exact3d"
        (x, sizes: Vec<Size>, d: Factor, h: Factor, w: Factor) =>
        resample(x, &sizes, [d, h, w], Method::Nearest { centred: true });
    "upsample_linear1d" | "upsample_bilinear2d" | "upsample_trilinear3d"
        (x, sizes: Vec<Size>, aligned: bool, d: Factor, h: Factor, w: Factor) =>
        resample(x, &sizes, [d, h, w], Method::Linear { aligned });
    "upsample_bicubic2d" (x, sizes: Vec<Size>, aligned: bool, h: Factor, w: Factor) =>
        resample(x, &sizes, [h, w, None], Method::Cubic { aligned });
    "_upsample_bilinear2d_aa" | "_upsample_bicubic2d_aa" (x, sizes: Vec<Size>) => resized_layout(x, &sizes);

    "upsample_nearest1d_backward" | "upsample_nearest2d_backward" | "_upsample_nearest_exact1d_backward"
        | "_upsample_nearest_exact2d_backward" (grad, _, sizes: Vec<Size>, h: Factor, w: Factor) =>
        sum_of_copies(grad, &sizes, [h, w]);
    "upsample_linear1d_backward" | "upsample_bilinear2d_backward" | "upsample_trilinear3d_backward"
        (grad, _, sizes: Vec<Size>, aligned: bool, d: Factor, h: Factor, w: Factor) =>
        sum_of_blends(grad, &sizes, aligned, [d, h, w]);
    "_upsample_bilinear2d_aa_backward" | "_upsample_bicubic2d_aa_backward"
        (grad, _, sizes: Vec<Size>) => layout::suggested(b.shapes, &grad, &sizes);
    "upsample_bicubic2d_backward" | "upsample_nearest3d_backward" | "_upsample_nearest_exact3d_backward"
        (grad, _, sizes: Vec<Size>) => fresh(b, &sizes, Some(grad.dtype));

    "grid_sampler_2d" | "grid_sampler_3d" (x, grid) => {
        require(x.rank() >= 4 && x.rank() == grid.rank() && x.dtype == grid.dtype && !x.is_empty(), "unlike operands")?;
        let points = &grid.sizes[1..x.rank() - 1];
        grid.has_sizes(&[&x.sizes[..1], points, &[(points.len() as i64).into()]].concat())?;
        TensorMeta::contiguous(x.dtype, &[&x.sizes[..2], points].concat())
    };
    "grid_sampler_2d_backward" | "grid_sampler_3d_backward" (_, x, grid, _, _, _, wanted: [bool; 2]) =>
        (wanted[0].then(|| TensorMeta::contiguous(x.dtype, &x.sizes)), TensorMeta::contiguous(grid.dtype, &grid.sizes));
}

#[derive(Clone, Copy)]
enum Method {
    Nearest { centred: bool },
    Linear { aligned: bool },
    Cubic { aligned: bool },
}

fn resized_layout(x: Tensor, sizes: &[Size]) -> Result<TensorMeta> {
    require(x.rank() == sizes.len() + 2, "an unexpected rank")?;
    require(
        x.sizes[1..].iter().chain(sizes).all(|size| x.shapes().lt(&Size::ZERO, size)),
        "no elements",
    )?;
    Ok(layout::suggested(x.shapes(), &x, &[&x.sizes[..2], sizes].concat()))
}

fn resample<'b>(
    x: Tensor<'b>,
    sizes: &[Size],
    factors: [Factor; 3],
    method: Method,
) -> Result<Outputs<'b>> {
    let meta = resized_layout(x, sizes)?;
    if let Method::Nearest { centred } = method {
        if !(2..x.rank())
            .all(|dim| has_one_nearest(x, dim, &sizes[dim - 2], factors[dim - 2], centred))
        {
            return meta.into_outputs();
        }
    } else {
        require(x.dtype.is_float(), "an interpolation of integers")?;
    }
    let along = |x, dim: usize| resample_along(x, dim, &sizes[dim - 2], factors[dim - 2], method);
    (2..x.rank()).rev().fold(x, along).laid_out(&meta).into_outputs()
}

/// Whether all of eager's nearest-neighbour kernels read the same elements along `dim`. Eager
/// chooses among them by sizes and layout, so the call is decomposed only where they agree.
fn has_one_nearest(x: Tensor, dim: usize, size: &Size, factor: Factor, centred: bool) -> bool {
    let is_times = |times: i64| x.shapes().eq(size, &(&x.sizes[dim] * times));
    let agrees = |times: i64| factor.is_none_or(|factor| factor == times as f64);
    if centred || x.dtype == DType::F64 {
        // The kernels round coordinates differently, so they agree only on exact coordinates.
        [2, 1].into_iter().any(|times| agrees(times) && is_times(times))
    } else {
        // When the size stays the same or doubles, only some kernels use the scale factor.
        [2, 1].into_iter().all(|times| agrees(times) || !is_times(times))
    }
}

fn is_doubled(grad: Tensor, sizes: &[Size], factors: &[Factor]) -> bool {
    let along = |dim: usize| {
        factors[dim - 2].is_none_or(|factor| factor == 2.0) && grad.sizes[dim] == &sizes[dim] * 2
    };
    grad.dtype.is_float()
        && grad.rank() == sizes.len()
        && sizes.len() <= factors.len() + 2
        && (2..sizes.len()).all(along)
}

/// The gradient of linear interpolation from an input of `sizes`. It is decomposed only if each
/// spatial size was doubled, which blends each element into four neighbours with fixed weights.
fn sum_of_blends<'b>(
    grad: Tensor<'b>,
    sizes: &[Size],
    aligned: bool,
    factors: [Factor; 3],
) -> Result<Outputs<'b>> {
    let meta = layout::suggested(grad.shapes(), &grad, sizes);
    if aligned || !is_doubled(grad, sizes, &factors) {
        return meta.into_outputs();
    }
    let along = |grad: Tensor<'b>, dim: usize| {
        let [even, odd] = [0, 1].map(|at| grad.stepped(dim, &at.into(), &sizes[dim], &2.into()));
        let at = grad.builder.iota(&sizes[dim], 0, 1) * 2;
        let [before, after] =
            [at - 1, at + 2].map(|at| grad.pick(dim, at.clamp(0, grad.size(dim) - 1)));
        (even + odd) * 0.75 + (before + after) * 0.25
    };
    (2..sizes.len()).fold(grad.widen(), along).laid_out(&meta).into_outputs()
}

/// The gradient of nearest-neighbour interpolation from an input of `sizes`. It is decomposed only
/// if each spatial size was doubled, and otherwise stays a call.
fn sum_of_copies<'b>(
    grad: Tensor<'b>,
    sizes: &[Size],
    factors: [Factor; 2],
) -> Result<Outputs<'b>> {
    let meta = layout::suggested(grad.shapes(), &grad, sizes);
    if !is_doubled(grad, sizes, &factors) {
        return meta.into_outputs();
    }
    let pairs = (2..sizes.len())
        .rev()
        .fold(grad.widen(), |grad, dim| grad.unflatten(dim, &[sizes[dim].clone(), 2.into()]));
    let copies: Dims = (3..pairs.rank()).step_by(2).collect();
    pairs.sum(&copies).squeeze(&copies).laid_out(&meta).into_outputs()
}

/// Coordinates are computed in eager's dtype and order, since their rounding decides which elements
/// are read.
fn resample_along<'b>(
    x: Tensor<'b>,
    dim: usize,
    size: &Size,
    factor: Factor,
    method: Method,
) -> Tensor<'b> {
    let old = &x.sizes[dim];
    let shapes = x.shapes();
    let is_nearest = matches!(method, Method::Nearest { .. });
    let target = x.builder.iota(size, 0, 1).cast(if is_nearest {
        DType::F32
    } else {
        working_dtype(x.dtype)
    });
    let factor = factor.filter(|factor| *factor > 0.0);
    let step =
        factor.map_or_else(|| target.scalar(old) / size, |factor| target.scalar(1.0 / factor));
    let source = |aligned: bool| match aligned {
        true => target * (target.scalar(old - 1) / (size - 1).maximum(&Size::ONE)),
        false => (target + 0.5) * step - 0.5,
    };
    let read = |at: Tensor<'b>| x.pick(dim, at.cast(DType::I64).clamp(0, old - 1));
    let weigh = |at, weight: Tensor<'b>| read(at).widen() * weight.placed(dim, x.rank());
    match method {
        Method::Nearest { .. } if factor.is_none_or(|factor| factor == 2.0) && *size == old * 2 => {
            let pairs = x.unsqueeze(dim + 1);
            pairs
                .expand(&pairs.sizes_with(dim + 1, 2.into()))
                .reshape(&x.sizes_with(dim, size.clone()))
        }
        Method::Nearest { centred } => read(if centred { target + 0.5 } else { target } * step),
        // The second weight is zero, which still turns an infinity into NaN.
        Method::Linear { .. } if shapes.eq(old, size) => x.widen() + x.widen() * 0.0,
        Method::Linear { aligned } => {
            let source = source(aligned).max(0.0);
            let below = source.floor().min(old - 1);
            let share = (source - below).min(1.0);
            weigh(below, 1.0 - share) + weigh(below + 1.0, share)
        }
        Method::Cubic { aligned } => {
            let source = source(aligned);
            let below = source.floor().min(old - 1);
            let share = (source - below).clamp(0.0, 1.0);
            let near = |distance: Tensor<'b>| distance.polynomial(&[1.0, 0.0, -2.25, 1.25]);
            let far = |distance: Tensor<'b>| distance.polynomial(&[3.0, -6.0, 3.75, -0.75]);
            let left = weigh(below - 1.0, far(share + 1.0)) + weigh(below, near(share));
            left + weigh(below + 1.0, near(1.0 - share)) + weigh(below + 2.0, far(2.0 - share))
        }
    }
}
