//! Activation functions and their derivatives.
//!
//! Eager's vector and scalar loops disagree on some derivatives at NaN. The rules here follow the
//! vector loops, which handle nearly all elements.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::sync::Arc;

use firesteel_ir::{Size, TensorMeta};

use crate::builder::Tensor;
use crate::elementwise::common_dtype;
use crate::table::arithmetic::clamp;
use crate::table::creation::like;
use crate::{Result, require};

/// The tanh form of GELU is `x * sigmoid(x * (LINEAR + CUBIC * x²))`.
const LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715 * LINEAR;

operators! { b;
    "relu" (x) => map!(Common: x => x.lt(0).select(0, x));
    "threshold" (x, limit, value) => map!(Common: x => x.le(limit).select(value, x));
    "threshold_backward" (grad, x, limit) => map!(Common: x, grad => x.le(limit).select(0, grad));
    "leaky_relu" (x, slope) => map!(FloatOnly: x => x.gt(0).select(x, x * slope));
    "leaky_relu_backward" (grad, x, slope) => map!(FloatOnly: x, grad => x.gt(0).select(grad, grad * slope));
    "_prelu_kernel" (x, slope) => map!(FloatOnly: x, slope => x.gt(0).select(x, x * slope));
    "_prelu_kernel_backward" (grad, x, slope) => (
        map!(FloatOnly: x, slope, grad => x.gt(0).select(grad, grad * slope)),
        map!(FloatOnly: x, slope, grad => x.gt(0).select(slope.scalar(0), grad * x)),
    );
    "hardtanh" (x, low, high) => {
        require(common_dtype(&[x, low, high]) == x.dtype, "bounds of another kind")?;
        clamp(x, Some(low), Some(high))?.0.laid_out(&like(x, None, None)?)
    };
    "hardtanh_backward" (grad, x, low, high) => map!(FloatOnly: grad, x => (x.gt(low) & x.lt(high)).select(grad, 0));
    "hardsigmoid" (x) => map!(FloatOnly: x => (x + 3).clamp(0, 6) / 6);
    "hardsigmoid_backward" (grad, x) => map!(FloatOnly: grad, x => x.abs().lt(3).select(grad * (1.0 / 6.0), 0));
    "hardswish" (x) => map!(FloatOnly: x => x * (x + 3).clamp(0, 6) / 6);
    "hardswish_backward" (grad, x) =>
        map!(FloatOnly: grad, x => x.le(-3).select(0, x.ge(3).select(grad, grad * (x / 3 + 0.5))));
    "hardshrink" (x, limit) => map!(FloatOnly: x, limit => x.abs().le(limit).select(0, x));
    "softshrink" (x, limit) => {
        require(limit.constant().is_some_and(|limit| limit >= 0.0), "a limit that may be negative")?;
        map!(FloatOnly: x => x.gt(limit).select(x - limit, x.lt(-limit).select(x + limit, x * 0.0)))
    };
    "hardshrink_backward" | "softshrink_backward" (grad, x, limit) =>
        map!(FloatOnly: grad, x, limit => x.abs().gt(limit).select(grad, 0));

    "sigmoid" (x) => map!(ToFloat: x => x.sigmoid());
    "sigmoid_backward" (grad, y) => map!(FloatOnly: grad, y => grad * (1.0 - y) * y);
    "tanh_backward" (grad, y) => map!(FloatOnly: grad, y => grad * (1.0 - y * y));
    "silu" (x) => map!(FloatOnly: x => x / ((-x).exp() + 1.0));
    "silu_backward" (grad, x) => map!(FloatOnly: grad, x => {
        let gate = x.sigmoid();
        grad * gate * (x * (1.0 - gate) + 1.0)
    });
    "gelu" (x, form: Arc<str>) => map!(FloatOnly: x => match &*form {
        "tanh" => x / ((x * (x * x * -CUBIC - LINEAR)).exp() + 1.0),
        _ => x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0),
    });
    "gelu_backward" (grad, x, form: Arc<str>) => map!(FloatOnly: grad, x => grad * match &*form {
        "tanh" => {
            let gate = 1.0 / ((x * (x * x * -CUBIC - LINEAR)).exp() + 1.0);
            gate + x * (gate - gate * gate) * (x * x * (3.0 * CUBIC) + LINEAR)
        }
        _ => ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 + x * (x * x * -0.5).exp() * (LINEAR / 4.0),
    });
    "mish" (x) => map!(FloatOnly: x => x * x.exp().log1p().tanh());
    "mish_backward" (grad, x) => map!(FloatOnly: grad, x => {
        let gate = x.exp().log1p().tanh();
        grad * (gate + x * x.sigmoid() * (1.0 - gate * gate))
    });
    "softplus" (x, beta, limit) =>
        map!(FloatOnly: x => (x * beta).gt(limit).select(x, (x * beta).exp().log1p() / beta));
    "softplus_backward" (grad, x, beta, limit) =>
        map!(FloatOnly: grad, x => (x * beta).gt(limit).select(grad, grad * (x * beta).sigmoid()));
    "elu" (x, alpha, scale, rate) => map!(FloatOnly: x => x.lt(0).select((x * rate).expm1() * alpha, x) * scale);
    "celu" (x, alpha) => {
        require(alpha.constant().is_some_and(|alpha| alpha != 0.0), "an alpha that may be zero")?;
        map!(FloatOnly: x => x.lt(0).select((x / alpha).expm1() * alpha, x))
    };
    "elu_backward" (grad, alpha, scale, rate, is_result: bool, x) => map!(FloatOnly: grad, x => {
        let slope = if is_result { x + alpha * scale } else { (x * rate).exp() * alpha * scale };
        x.gt(0).select(grad * scale, grad * rate * slope)
    });
    "log_sigmoid_forward" (x) => {
        let nothing = || b.zeros(firesteel_ir::TensorMeta::contiguous(x.dtype, &[0.into()]));
        let saved = if b.is_for_cuda { nothing() } else { (-x.widen().abs()).exp().cast(x.dtype) };
        (x.widen().log_sigmoid().cast(x.dtype), saved)
    };
    "log_sigmoid_backward" (grad, x) => (grad.widen() * (-x.widen()).sigmoid()).laid_out(&like(grad, None, None)?);
    "glu" (x, dim: i64) => {
        let [value, gate] = halves(x, dim)?;
        map!(FloatOnly: value, gate => value * gate.sigmoid())
    };
    "glu_backward" (grad, x, dim: i64) => {
        let [value, gate] = halves(x.widen(), dim)?;
        let passed = grad.widen() * gate.sigmoid();
        let grads = b.cat(&[passed, passed * (1.0 - gate.sigmoid()) * value], x.dim(dim)?);
        grads.laid_out(&TensorMeta::contiguous(x.dtype, &x.sizes))
    };
    "native_dropout_backward" (grad, mask, scale) => map!(FloatOnly: grad, mask => grad * mask * scale);
}

fn halves(x: Tensor, dim: i64) -> Result<[Tensor; 2]> {
    let dim = x.axis(dim)?;
    let half = x.sizes[dim].floor_div(&2.into());
    require(x.shapes().eq(&(&half * 2), &x.sizes[dim]), "an odd size")?;
    Ok([x.narrow(dim, &Size::ZERO, &half), x.narrow(dim, &half, &half)])
}
