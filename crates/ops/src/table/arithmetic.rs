//! Element-wise arithmetic, comparison and logic.

use std::sync::Arc;

use firesteel_ir::{DType, Size, TensorMeta};

use crate::arithmetic::Operand;
use crate::builder::{Tensor, working_dtype};
use crate::elementwise::{Promotion, common_dtype, layout_in, map, result_layout};
use crate::entry::{Exact, Output, Outputs};
use crate::overflow::{largest, narrow_range};
use crate::{Result, Unsupported, layout, require};

type Maybe<'b> = Option<Tensor<'b>>;

operators! { b;
    "add.Tensor" | "add.Scalar" (x, y, alpha: Maybe) => add(x, y, alpha, |x, y| x + y);
    "sub.Tensor" | "sub.Scalar" (x, y, alpha: Maybe) => subtract(x, y, alpha);
    "rsub.Tensor" | "rsub.Scalar" (x, y, alpha: Maybe) => subtract(y, x, alpha);
    "mul.Tensor" | "mul.Scalar" (x, y) => scale(Promotion::Common, x, y, |x, y| x * y);
    "div.Tensor" | "div.Scalar" (x, y) => scale(Promotion::ToFloat, x, y, |x, y| x / y);
    #[Divides] "div.Tensor_mode" | "div.Scalar_mode" (x, y, mode: Option<Arc<str>>) => match mode.as_deref() {
        None => scale(Promotion::ToFloat, x, y, |x, y| x / y),
        Some("floor") => scale(Promotion::Common, x, y, floor_divide),
        Some("trunc") if y.rank() == 0 => scale(Promotion::Common, x, y, |x, y| (x / divisor(x, y)).trunc()),
        Some("trunc") => {
            let dtype = common_dtype(&[x, y]);
            map!(Common: x, y => (x / divisor(x, y)).cast(dtype).widen().trunc())
        }
        Some(_) => Err(Unsupported("an unknown rounding mode")),
    };
    #[Divides] "floor_divide" | "floor_divide.Scalar" (x, y) => scale(Promotion::Common, x, y, floor_divide);
    #[Divides] "fmod.Tensor" | "fmod.Scalar" (x, y) => map!(Common: x, y => x % divisor(x, y));
    #[Divides] "remainder.Tensor" | "remainder.Scalar" | "remainder.Scalar_Tensor" (x, y) => map!(Common: x, y => {
        let rest = x % divisor(x, y);
        overshoots(rest, y).select(rest + y, rest)
    });
    "pow.Tensor_Scalar" | "pow.Tensor_Tensor" | "pow.Scalar" (x, y) => pow(x, y);
    "addcmul" (x, y, z, factor: Maybe) => map!(Common: x, y, z => x + y.scaled(factor) * z);
    "addcdiv" (x, y, z, factor: Maybe) => map!(FloatOnly: x, y, z => x + y.scaled(factor) / z);
    "lerp.Scalar" | "lerp.Tensor" (x, end, weight) => {
        require(x.dtype == end.dtype && (weight.rank() == 0 || weight.dtype == x.dtype), "dtypes that differ")?;
        let lerp = |x, end, weight| {
            let weight: Tensor = weight;
            let distance: Tensor = end - x;
            let is_near = weight.abs().lt(0.5);
            is_near.select(weight, weight - 1.0) * distance + is_near.select(x, end)
        };
        if weight.is_number {
            map!(FloatOnly: x, end => lerp(x, end, weight.cast(x.dtype)))
        } else {
            map!(FloatOnly: x, end, weight => lerp(x, end, weight))
        }
    };

    "neg" (x) => map!(Common: x => -x);
    "abs" (x) => map!(Common: x => x.abs());
    "sign" | "sgn" (x) => map!(Common: x => x.sign());
    "floor" (x) => map!(Common: x => x.floor());
    "ceil" (x) => map!(Common: x => x.ceil());
    "trunc" (x) => map!(Common: x => x.trunc());
    "round" (x) => map!(Common: x => x.round());
    "round.decimals" (x, decimals: i64) => {
        let unit = 10f64.powf(decimals.unsigned_abs() as f64);
        map!(FloatOnly: x => if decimals < 0 { (x / unit).round() * unit } else { (x * unit).round() / unit })
    };
    "frac" (x) => map!(FloatOnly: x => x - x.trunc());
    "reciprocal" (x) => map!(ToFloat: x => 1.0 / x);
    "copysign.Tensor" | "copysign.Scalar" (x, y) => map!(ToFloat: x, y => x.copysign(y));
    "heaviside" (x, at_zero) => map!(Common: x, at_zero => x.eq(0).select(at_zero, x.gt(0).cast(x.dtype)));
    "nan_to_num" (x, nan: Maybe, high: Maybe, low: Maybe) => {
        let limit = largest(x.dtype);
        map!(Common: x => if x.dtype.is_float() {
            let or = |value: Maybe<'_>, default: f64| x.scalar(value.and_then(Tensor::constant).unwrap_or(default));
            b.require_lazily([nan, high, low].into_iter().flatten().all(|value| value.constant().is_some()), "a varying float");
            let finite = x.is_infinite().select(x.gt(0.0).select(or(high, limit), or(low, -limit)), x);
            x.is_nan().select(or(nan, 0.0), finite)
        } else {
            x
        })?.0.laid_out(&layout::preserved(b.shapes, &x))
    };

    "maximum" | "clamp_min" | "clamp_min.Tensor" (x, low) => clamp(x, Some(low), None);
    "minimum" | "clamp_max" | "clamp_max.Tensor" (x, high) => clamp(x, None, Some(high));
    "clamp" | "clamp.Tensor" (x, low: Maybe, high: Maybe) => clamp(x, low, high);
    "fmax" (x, y) => map!(Common: x, y => (x.lt(y) | x.is_nan()).select(y, x));
    "fmin" (x, y) => map!(Common: x, y => (y.lt(x) | x.is_nan()).select(y, x));

    "eq.Tensor" | "eq.Scalar" (x, y) => map!(Common: x, y => x.eq(y));
    "ne.Tensor" | "ne.Scalar" (x, y) => map!(Common: x, y => x.ne(y));
    "lt.Tensor" | "lt.Scalar" (x, y) => map!(Common: x, y => x.lt(y));
    "le.Tensor" | "le.Scalar" (x, y) => map!(Common: x, y => x.le(y));
    "gt.Tensor" | "gt.Scalar" (x, y) => map!(Common: x, y => x.gt(y));
    "ge.Tensor" | "ge.Scalar" (x, y) => map!(Common: x, y => x.ge(y));
    "isnan" (x) => map!(Common: x => x.is_nan());
    "isinf" (x) => match x.dtype.is_float() {
        true => map!(Common: x => x.is_infinite())?,
        false => x.is_infinite().laid_out(&layout::like(b.shapes, &x, DType::Bool, None)?),
    };
    "isposinf" (x) => map!(Common: x => x.is_infinite() & x.gt(0));
    "isneginf" (x) => map!(Common: x => x.is_infinite() & x.lt(0));
    "signbit" (x) => map!(Common: x => x.is_signed());

    "logical_not" (x) => map!(Common: x => !x.truth());
    "logical_and" (x, y) => map!(Common: x, y => x.truth() & y.truth());
    "logical_or" (x, y) => map!(Common: x, y => x.truth() | y.truth());
    "logical_xor" (x, y) => map!(Common: x, y => x.truth() ^ y.truth());
    "bitwise_not" (x) => map!(Common: x => !x);
    "bitwise_and.Tensor" | "bitwise_and.Scalar" | "bitwise_and.Scalar_Tensor" (x, y) => map!(Common: x, y => x & y);
    "bitwise_or.Tensor" | "bitwise_or.Scalar" | "bitwise_or.Scalar_Tensor" (x, y) => map!(Common: x, y => x | y);
    "bitwise_xor.Tensor" | "bitwise_xor.Scalar" | "bitwise_xor.Scalar_Tensor" (x, y) => map!(Common: x, y => x ^ y);
    "bitwise_left_shift.Tensor" | "bitwise_left_shift.Tensor_Scalar" | "bitwise_left_shift.Scalar_Tensor"
        | "__lshift__.Tensor" | "__lshift__.Scalar" (x, y) => map!(Common: x, y => x << y);
    "bitwise_right_shift.Tensor" | "bitwise_right_shift.Tensor_Scalar" | "bitwise_right_shift.Scalar_Tensor"
        | "__rshift__.Tensor" | "__rshift__.Scalar" (x, y) => map!(Common: x, y => x >> y);

    #[Fallible] "_assert_async" | "_assert_async.msg" (x) => {
        require(x.numel().is(1), "not one element")?;
        x.truth().check();
        Outputs::new()
    };
    "where.self" (condition, x, y) => {
        let dtype = common_dtype(&[x, y]);
        let x = x.cast(dtype);
        let y = y.cast(dtype);
        condition.select(x, y).laid_out(&layout::elementwise(b.shapes, dtype, &[&condition, &x, &y])?)
    };
    "masked_fill.Scalar" | "masked_fill.Tensor" (x, mask, value) => {
        require(value.rank() == 0, "a fill value with dimensions")?;
        mask.select(value.storable(x.dtype)?, x)
    };
}

type Combiner<'b> = fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>;

fn add<'b>(
    x: Tensor<'b>,
    y: Tensor<'b>,
    alpha: Maybe<'b>,
    combine: Combiner<'b>,
) -> Result<Exact<'b>> {
    let dtype = common_dtype(&[x, y]);
    require(
        dtype.is_float() || alpha.is_none_or(|alpha| !alpha.dtype.is_float()),
        "a float factor for integers",
    )?;
    map!(Common: x, y => combine(x, y.scaled(alpha.map(|alpha| alpha.cast(dtype)))))
}

fn subtract<'b>(x: Tensor<'b>, y: Tensor<'b>, alpha: Maybe<'b>) -> Result<Exact<'b>> {
    require(x.dtype != DType::Bool && y.dtype != DType::Bool, "a subtraction with Bool")?;
    add(x, y, alpha, |x, y| x - y)
}

/// Multiplies or divides. Eager does not round a scalar on the right to a half type first.
fn scale<'b>(
    promotion: Promotion,
    x: Tensor<'b>,
    y: Tensor<'b>,
    combine: Combiner<'b>,
) -> Result<Exact<'b>> {
    map(promotion, [x, y], |[x, rounded]| {
        combine(x, if y.rank() == 0 { x.scalar(y) } else { rounded })
    })
}

/// An integer bound that the dtype cannot hold does not wrap: it has no effect, or is an error.
pub fn clamp<'b>(x: Tensor<'b>, low: Maybe<'b>, high: Maybe<'b>) -> Result<Exact<'b>> {
    let dtype = common_dtype(&[Some(x), low, high].into_iter().flatten().collect::<Vec<_>>());
    let bound = |bound: Tensor<'b>, saturate: fn(&Size, [Size; 2]) -> Size| match bound
        .integer()
        .zip(narrow_range(dtype))
    {
        Some((value, range)) => saturate(&value, range).tensor(x.builder).storable(dtype),
        None => Ok(bound),
    };
    let has_tensors = [low, high].iter().flatten().any(|bound| !bound.is_number);
    let low = low.map(|low| bound(low, |low, [least, _]| low.maximum(&least))).transpose()?;
    let clamped = match (
        low,
        high.map(|high| bound(high, |high, [_, most]| high.minimum(&most))).transpose()?,
    ) {
        (Some(low), Some(high)) => map!(Common: x, low, high => x.clamp(low, high)),
        (Some(low), None) => map!(Common: x, low => x.max(low)),
        (None, Some(high)) => map!(Common: x, high => x.min(high)),
        (None, None) => Err(Unsupported("a clamp with no bounds")),
    }?;
    Ok(if has_tensors { clamped } else { clamped.0.laid_out(&layout_in(clamped.0.dtype, &[x])?) })
}

/// Returns `y`, after adding a check for integer division by zero.
fn divisor<'b>(x: Tensor, y: Tensor<'b>) -> Tensor<'b> {
    if y.dtype.is_integer() && !x.is_empty() {
        y.ne(0).check();
    }
    y
}

/// Whether a truncating division by `y` with the remainder `rest` gave a quotient above the floor,
/// as `-7 / 2 == -3` does.
fn overshoots<'b>(rest: Tensor<'b>, y: Tensor<'b>) -> Tensor<'b> {
    rest.ne(0) & (rest.lt(0) ^ y.lt(0))
}

fn floor_divide<'b>(x: Tensor<'b>, y: Tensor<'b>) -> Tensor<'b> {
    let rest = x % divisor(x, y);
    let correction = overshoots(rest, y).cast(x.dtype);
    if !x.dtype.is_float() {
        return x / y - correction;
    }
    // `x / y` may round up to an integer, so its floor could be too large. `(x - rest) / y` is an
    // integer apart from rounding error, so take the integer nearest to that.
    let quotient = (x - rest) / y - correction;
    let nearest = quotient.floor() + (quotient - quotient.floor()).gt(0.5).cast(x.dtype);
    y.eq(0.0).select(x / y, quotient.eq(0.0).select(x.scalar(0).copysign(x / y), nearest))
}

fn pow<'b>(x: Tensor<'b>, y: Tensor<'b>) -> Result<Output<'b>> {
    let mut meta = result_layout(Promotion::Common, &[x, y])?;
    if x.is_number {
        meta = TensorMeta::contiguous(meta.dtype, &meta.sizes);
    } else if y.is_number {
        meta = layout_in(meta.dtype, &[x])?;
    }
    let base = x.cast(meta.dtype).widen();
    // Except in `F16`, eager takes a root where the exponent is the number ±0.5. That differs from
    // `pow` at -∞ and -0.
    let takes_roots = y.is_number && y.dtype.is_float() && meta.dtype != DType::F16;
    let power = match y.constant() {
        Some(0.0) => base.scalar(1),
        Some(exponent) if !meta.dtype.is_float() => {
            require(exponent > 0.0, "a negative power of an integer")?;
            // A float holds only the leading bits of a large exponent.
            integer_power(base, y.integer().map_or(1, |exact| x.shapes().specialise(&exact)) as u64)
        }
        Some(0.5) if takes_roots => base.sqrt(),
        Some(-0.5) if takes_roots => base.rsqrt(),
        Some(exponent) if (-3.5..=4.0).contains(&exponent) && (exponent * 2.0).fract() == 0.0 => {
            small_power(base, exponent)
        }
        // In `F64`, the roundings of these multiplications do not show in the result.
        Some(exponent)
            if base.dtype == DType::F32 && exponent.abs() <= 16.0 && exponent.fract() == 0.0 =>
        {
            let power = integer_power(base.cast(DType::F64), exponent.abs() as u64);
            if exponent < 0.0 { 1.0 / power } else { power }.cast(DType::F32)
        }
        constant if meta.dtype.is_float() => {
            let power = base.pow(y.cast(meta.dtype).cast(working_dtype(meta.dtype)));
            if takes_roots && constant.is_none() {
                y.abs().eq(0.5).select(base.lt(0.0).select(f64::NAN, power.copysign(base)), power)
            } else {
                power
            }
        }
        _ => {
            require(
                y.integer().is_none_or(|y| x.shapes().le(&0.into(), &y)),
                "a negative power of an integer",
            )?;
            return Ok(Output::LayoutOnly(meta));
        }
    };
    Ok(Output::Exact(power.laid_out(&meta).0))
}

/// A small whole or half-integer power, by multiplications and a square root. There are few enough
/// products that the rounding error stays small.
fn small_power(x: Tensor, exponent: f64) -> Tensor {
    let mut power = integer_power(x, exponent.abs() as u64);
    if exponent.fract() != 0.0 {
        power = x.eq(f64::NEG_INFINITY).select(x, power * x.sqrt()).abs();
    }
    if exponent < 0.0 { 1.0 / power } else { power }
}

fn integer_power(x: Tensor, exponent: u64) -> Tensor {
    match exponent {
        0 => x.scalar(1),
        1 => x,
        _ if exponent.is_multiple_of(2) => integer_power(x, exponent / 2).square(),
        _ => integer_power(x, exponent - 1) * x,
    }
}
