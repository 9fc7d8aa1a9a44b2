//! Lowers a Kernel's element-wise operations and casts to vector instructions.
//!
//! Integers narrower than 32 bits are held sign- or zero-extended in `I32` lanes. Half floats are
//! held in `F32` lanes, and `Bool` in a mask of either width.

use firesteel_ir::{Binary, DType, Unary};

use crate::Target;
use crate::element::Element;
use crate::math::{self, rounder, routine};
use crate::vector::{Builder, Lane, Op, Rounding, Value};

pub fn lane(dtype: DType) -> Lane {
    match dtype {
        DType::Bool => Lane::M32,
        DType::U8 | DType::I8 | DType::I16 | DType::I32 => Lane::I32,
        DType::I64 => Lane::I64,
        DType::F16 | DType::BF16 | DType::F32 => Lane::F32,
        DType::F64 => Lane::F64,
        DType::C64 | DType::C128 => unreachable!("no kernel sees complex numbers"),
    }
}

pub fn constant(builder: &Builder, element: Element, dtype: DType) -> Value<'_> {
    let bits = match lane(dtype) {
        Lane::M32 => -element.0,
        Lane::F32 => (element.float() as f32).to_bits().into(),
        _ => element.0,
    };
    Value::constant(builder, lane(dtype), bits)
}

/// Wraps an integer that is narrower than its lane back into the range of its dtype.
pub fn wrap(x: Value, dtype: DType) -> Value {
    match dtype {
        DType::U8 => x & 0xFF,
        DType::I8 | DType::I16 => {
            let unused = 32 - 8 * dtype.bytes() as i64;
            (x << unused).binary(Op::ShrSigned, unused)
        }
        _ => x,
    }
}

/// Converts an element's bits in memory, already extended to a lane's width, to its register form.
pub fn decode(bits: Value, dtype: DType) -> Value {
    match dtype {
        DType::Bool => bits.ne(0),
        DType::F16 => bits.unary(Op::FromHalf).reinterpret(Lane::F32),
        DType::BF16 => (bits << 16).reinterpret(Lane::F32),
        _ => bits.reinterpret(lane(dtype)),
    }
}

/// The inverse of [`decode`].
pub fn encode(x: Value, dtype: DType) -> Value {
    match dtype {
        DType::Bool => cast(x, dtype, DType::I32),
        DType::F16 => x.unary(Op::ToHalf).bits(),
        DType::BF16 => x.bits().shr_unsigned(16),
        _ => x.bits(),
    }
}

pub fn cast(x: Value, from: DType, to: DType) -> Value {
    match (from, to) {
        _ if from == to => x,
        (DType::Bool, _) => x.select(constant(x.builder, Element(1).cast(from, to), to), 0),
        (_, DType::Bool) => x.ne(0),
        (_, DType::F16) => decode(encode(convert(x, Lane::F32), to), to),
        (_, DType::BF16) => {
            let x = convert(x, Lane::F32);
            let nearest_even = x.bits() + 0x7FFF + (x.bits().shr_unsigned(16) & 1);
            x.is_nan().select(x.with(f64::NAN), (nearest_even & !0xFFFF).reinterpret(Lane::F32))
        }
        // Eager goes through `i64`. On x86, an `f32` has the same low byte by way of `i32`.
        (_, DType::U8)
            if from == DType::F64 || from.is_float() && x.builder.target == Target::Neon =>
        {
            wrap(convert(x, Lane::I64).convert(Lane::I32), to)
        }
        _ => wrap(convert(x, lane(to)), to),
    }
}

/// Converts between lane types, emulating the `I64` conversions that the target lacks.
fn convert(x: Value, to: Lane) -> Value {
    match (x.lane, to) {
        (Lane::F32, Lane::I64) => convert(x.convert(Lane::F64), to),
        _ if x.builder.target.has_wide_integers() => x.convert(to),
        (Lane::I64, Lane::F64) => {
            // Each 32-bit half goes into the mantissa of a power of two. Subtracting those powers
            // leaves the integer's value.
            let low = ((x & 0xFFFF_FFFF) | 0x4330 << 48).reinterpret(to);
            let high = (x.shr_unsigned(32) ^ 0x4530_0000_8000_0000).reinterpret(to);
            high - (2f64.powi(84) + 2f64.powi(63) + 2f64.powi(52)) + low
        }
        (Lane::I64, Lane::F32) => {
            // The low bits that an `f64` cannot hold collapse into one sticky bit, which prevents a
            // double rounding error.
            let sticky = (x | ((x & 0x7FF) + 0x7FF)) & !0x7FF;
            convert((x + (1 << 53)).shr_unsigned(54).eq(0).select(x, sticky), Lane::F64).convert(to)
        }
        (Lane::F64, Lane::I64) => {
            let slow = routine!(|a, _: i64| Element(a).cast(DType::F64, DType::I64).0);
            small_to_integer(x.round(Rounding::TowardZero))
                .with_slow_path(!x.abs().lt(2f64.powi(51)), || x.call(x, slow))
        }
        _ => x.convert(to),
    }
}

/// Converts an `F64` with an integer value below `2^51` in magnitude to an `I64`.
fn small_to_integer(x: Value) -> Value {
    (x + rounder(x)).bits() - x.with(rounder(x)).bits()
}

/// Converts an `I64` below `2^51` in magnitude to an `F64`.
fn small_to_float(x: Value) -> Value {
    let rounder = x.reinterpret(Lane::F64).with(rounder(x));
    (x + rounder.bits()).reinterpret(Lane::F64) - rounder
}

pub fn unary(op: Unary, x: Value, dtype: DType) -> Value {
    match op {
        Unary::Neg | Unary::Abs if dtype == DType::Bool => x,
        Unary::Neg => wrap(-x, dtype),
        Unary::Abs => wrap(x.abs(), dtype),
        Unary::Not => wrap(!x, dtype),
        _ if !dtype.is_float() => x,
        Unary::Floor => x.round(Rounding::Down),
        Unary::Ceil => x.round(Rounding::Up),
        Unary::Trunc => x.round(Rounding::TowardZero),
        Unary::Round => x.round(Rounding::Nearest),
        Unary::Sqrt => x.unary(Op::Sqrt),
        Unary::Exp => math::exp(x),
        Unary::Expm1 => math::expm1(x),
        Unary::Log => math::log(x),
        Unary::Log1p => math::log1p(x),
        Unary::Sin => math::sin(x),
        Unary::Cos => math::cos(x),
        Unary::Tanh => math::tanh(x),
        Unary::Erf => math::erf(x),
    }
}

/// `dtype` is the dtype of the operands. A comparison gives a mask.
pub fn binary<'b>(op: Binary, a: Value<'b>, b: Value<'b>, dtype: DType) -> Value<'b> {
    match op {
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        _ if dtype == DType::Bool => {
            let [a, b] = [a, b].map(|x| cast(x, dtype, DType::I32));
            if op.is_comparison() { a.compare(op, b) } else { binary(op, a, b, DType::I32).ne(0) }
        }
        Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le => a.compare(op, b),
        Binary::Add => wrap(a + b, dtype),
        Binary::Sub => wrap(a - b, dtype),
        Binary::Mul => wrap(a * b, dtype),
        Binary::Div if dtype.is_float() => a / b,
        Binary::Div => wrap(quotient(a, b), dtype),
        Binary::Rem if dtype.is_float() => math::remainder(a, b),
        Binary::Rem => b.eq(0).select(b, a - quotient(a, b) * b),
        Binary::Max => extreme(Op::Max, a, b),
        Binary::Min => extreme(Op::Min, a, b),
        Binary::Pow => math::pow(a, b),
        Binary::CopySign => a.abs() | b.sign(),
        Binary::Shl => wrap(a << b, dtype),
        Binary::Shr => a.binary(Op::ShrSigned, b),
    }
}

/// The minimum or the maximum. It is NaN if either operand is, and `a` if they are equal.
fn extreme<'b>(op: Op, a: Value<'b>, b: Value<'b>) -> Value<'b> {
    if !a.lane.is_float() || b.as_float().is_some_and(|b| !b.is_nan()) {
        return b.binary(op, a);
    }
    b.is_nan().select(b, b.binary(op, a))
}

/// Truncating integer division, which gives 0 for a zero divisor. It divides in `f64`, which is
/// exact for all but the largest operands. Lanes with such operands call a scalar routine.
fn quotient<'b>(a: Value<'b>, b: Value<'b>) -> Value<'b> {
    if let Some(divisor) = b.as_splat().filter(|&divisor| divisor > 0 && divisor.count_ones() == 1)
    {
        return a
            .lt(0)
            .select(a + (divisor - 1), a)
            .binary(Op::ShrSigned, i64::from(divisor.ilog2()));
    }
    if a.lane == Lane::I32 {
        // The least integer over -1 must wrap, where a conversion might saturate.
        let usual = (a.convert(Lane::F64) / b.convert(Lane::F64)).convert(Lane::I32);
        return b.eq(0).select(b, b.eq(-1).select(-a, usual));
    }
    let usual =
        small_to_integer((small_to_float(a) / small_to_float(b)).round(Rounding::TowardZero));
    let is_large = ((a + (1 << 50)) | (b + (1 << 50))).shr_unsigned(51).ne(0);
    let slow = routine!(|a, b: i64| Element(a).binary(Binary::Div, Element(b), DType::I64).0);
    b.eq(0).select(b, usual).with_slow_path(is_large, || a.call(b, slow))
}
