//! Elementary functions in the vector IR, written once for `f32` and `f64`. Most use range
//! reduction and then a polynomial. `docs/numerics.md` lists their errors.

mod coefficients;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LN_2, LOG2_E, PI};

use coefficients::{COS, ERF, EXP, LOG, SIN};

use crate::vector::{Op, Rounding, Value};

/// A [`crate::vector::Routine`] that applies an expression to each lane. The result has the
/// operands' size.
macro_rules! routine {
    (|$a:ident, $b:tt: $type:ty| $body:expr) => {{
        kernel_abi!(
            fn routine(operands: &mut $crate::vector::Operands) {
                let first = operands.first.as_mut_ptr().cast::<$type>();
                let second = operands.second.as_ptr().cast::<$type>();
                for lane in 0..operands.count {
                    // SAFETY: each array holds `count` lanes.
                    let ($a, $b) = unsafe { (*first.add(lane), *second.add(lane)) };
                    let result: $type = $body;
                    // SAFETY: as above.
                    unsafe { *first.add(lane) = result };
                }
            }
        );
        routine as $crate::vector::Routine
    }};
}
pub(crate) use routine;

/// The first choice if `x` is `f32`, and the second if it is `f64`.
fn pick<T: Copy>(x: Value, choices: [T; 2]) -> T {
    choices[usize::from(x.lane.is_wide())]
}

fn fraction_bits(x: Value) -> i64 {
    pick(x, [23, 52])
}

fn exponent_bias(x: Value) -> f64 {
    pick(x, [127.0, 1023.0])
}

/// The magic number for rounding. Adding it to a small float rounds that float to an integer, which
/// can then be read from the low bits of the sum.
pub fn rounder(x: Value) -> f64 {
    1.5 * (1u64 << fraction_bits(x)) as f64
}

/// `ln(2)` as the sum of two floats.
fn ln2(x: Value) -> [f64; 2] {
    pick(x, [[LN_2, -1.904_654_299_957_768e-9], [LN_2, 2.319_046_813_846_299_6e-17]])
}

/// Evaluates a polynomial. The two lowest-order terms dominate the error, so they use Horner's
/// rule. In a long polynomial the rest form an even and an odd chain in `x²`, which the processor
/// runs in parallel.
fn polynomial<'b>(x: Value<'b>, coefficients: [&[f64]; 2]) -> Value<'b> {
    let horner = |x: Value<'b>, terms: &[f64], step: usize| {
        let terms = terms.iter().step_by(step).rev().map(|&coefficient| x.with(coefficient));
        terms.reduce(|sum, term| sum.mul_add(x, term)).unwrap_or(x)
    };
    match pick(x, coefficients) {
        [first, second, rest @ ..] if rest.len() >= 6 => horner(x * x, &rest[1..], 2)
            .mul_add(x, horner(x * x, rest, 2))
            .mul_add(x, *second)
            .mul_add(x, *first),
        terms => horner(x, terms, 1),
    }
}

/// Clamps `x` to `low..=high`. NaN stays NaN.
fn clamp(x: Value, low: f64, high: f64) -> Value {
    x.with(high).min(x.with(low).max(x))
}

/// `2^n`, from `n + rounder + exponent_bias`.
fn power_of_two(biased: Value) -> Value {
    (biased.bits() << fraction_bits(biased)).reinterpret(biased.lane)
}

/// Range reduction: splits `x` into `n * ln(2) + r`. Returns `r`, `n` and `n + rounder + offset`.
fn reduce_by_ln2(x: Value, offset: f64) -> [Value; 3] {
    let shifted = x.mul_add(LOG2_E, rounder(x) + offset);
    let n = shifted - (rounder(x) + offset);
    [ln2(x).into_iter().fold(x, |r, part| n.mul_add(-part, r)), n, shifted]
}

fn expm1_of_small(r: Value) -> Value {
    polynomial(r, EXP).mul_add(r * r, r)
}

/// `x * 2^n`, for an integer `n` of up to twice the range of exponents.
fn scale<'b>(x: Value<'b>, n: Value<'b>) -> Value<'b> {
    if x.builder.target.has_scale() {
        return x.binary(Op::Scale, n);
    }
    let bias = rounder(x) + exponent_bias(x);
    let half = n.mul_add(0.5, bias);
    x * power_of_two(half) * power_of_two(n - half + 2.0 * bias)
}

/// Inputs of `exp` are clamped to this magnitude. It is well beyond the finite range, so that
/// results underflow straight to zero and avoid slow subnormals.
const EXP_LIMIT: [f64; 2] = [150.0, 1000.0];

pub fn exp(x: Value) -> Value {
    let [r, n, _] = reduce_by_ln2(clamp(x, -pick(x, EXP_LIMIT), pick(x, EXP_LIMIT)), 0.0);
    scale(polynomial(r, EXP).mul_add(r, 1.0).mul_add(r, 1.0), n)
}

pub fn expm1(x: Value) -> Value {
    // Half of the result is computed, because `2^n` overflows just before the result does.
    let [r, _, shifted] =
        reduce_by_ln2(clamp(x, -40.0, pick(x, [89.0, 710.0])), exponent_bias(x) - 1.0);
    let power = power_of_two(shifted);
    let half = expm1_of_small(r).mul_add(power, power - 0.5);
    x.abs().lt(1e-20).select(x, half + half)
}

/// `expm1` without clamping, for `x` well within the range of `exp`.
fn expm1_of_moderate(x: Value) -> Value {
    let [r, _, shifted] = reduce_by_ln2(x, exponent_bias(x));
    let power = power_of_two(shifted);
    expm1_of_small(r).mul_add(power, power - 1.0)
}

pub fn tanh(x: Value) -> Value {
    let magnitude = x.with(20.0).min(x.abs());
    let grown = expm1_of_moderate(magnitude + magnitude);
    (grown / (grown + 2.0)) | x.sign()
}

/// Splits a positive finite `x` into `2^n * (1 + f)`, with `1 + f` between `1/√2` and `√2`. Gives
/// `n` and `f`.
fn split_exponent(x: Value) -> [Value; 2] {
    let bits = |number: f64| x.with(number).bits();
    let is_subnormal = x.lt(pick(x, [f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE]));
    let moved =
        is_subnormal.select(x * 2f64.powi(54), x).bits() + (bits(1.0) - bits(FRAC_1_SQRT_2));
    let significand = (moved & ((1 << fraction_bits(x)) - 1)) + bits(FRAC_1_SQRT_2);
    let biased = (moved.shr_unsigned(fraction_bits(x)) | bits(rounder(x))).reinterpret(x.lane);
    let bias = rounder(x) + exponent_bias(x);
    [biased - is_subnormal.select(x.with(bias + 54.0), bias), significand.reinterpret(x.lane) - 1.0]
}

/// `usual` where `x` is positive and finite, and the logarithm of `x` elsewhere.
fn log_or_special<'b>(x: Value<'b>, usual: Value<'b>) -> Value<'b> {
    let not_positive = x.eq(0.0).select(x.with(f64::NEG_INFINITY), f64::NAN);
    x.gt(0.0).select(x.lt(f64::INFINITY).select(usual, x), not_positive)
}

/// `log(x) + small`
fn log_plus<'b>(x: Value<'b>, small: Option<Value<'b>>) -> Value<'b> {
    let [n, f] = split_exponent(x);
    let s = f / (f + 2.0);
    let square = s * s;
    let [high, low] = ln2(x);
    let rest = s.mul_add(
        polynomial(square, LOG).mul_add(square, -f),
        small.map_or(n * low, |small| n.mul_add(low, small)),
    );
    log_or_special(x, n.mul_add(high, f + rest))
}

pub fn log(x: Value) -> Value {
    log_plus(x, None)
}

pub fn log1p(x: Value) -> Value {
    let sum = x + 1.0;
    sum.eq(1.0).select(x, log_plus(sum, Some((x - (sum - 1.0)) / sum)))
}

/// `sin(x + quarter_turns * π/2)`, for an `x` that is neither negative nor huge.
fn sine(x: Value, quarter_turns: i64) -> Value {
    let pi = pick(
        x,
        [
            [PI, -8.742_277_657_347_586e-8, -3.430_248_998_885_766e-15],
            [PI, 1.224_646_799_147_353_2e-16, -2.994_769_809_718_339_7e-33],
        ],
    );
    let shifted = x.mul_add(FRAC_2_PI, rounder(x));
    let r = pi.into_iter().fold(x, |r, part| (shifted - rounder(x)).mul_add(-part / 2.0, r));
    let square = r * r;
    let quadrant = shifted.bits() + quarter_turns;
    let sine = (polynomial(square, SIN) * square).mul_add(r, r);
    let cosine = polynomial(square, COS).mul_add(square, 1.0);
    let sign = (quadrant << (8 * x.lane.bytes() as i64 - 2)).reinterpret(x.lane).sign();
    (quadrant & 1).eq(0).select(sine, cosine) ^ sign
}

/// The lanes whose angle is too large for range reduction with π as a sum of three floats.
fn is_huge_angle(x: Value) -> Value {
    x.abs().gt(pick(x, [1e5, 1e12]))
}

pub fn sin(x: Value) -> Value {
    let slow = pick(x, [routine!(|a, _: f32| a.sin()), routine!(|a, _: f64| a.sin())]);
    (sine(x.abs(), 0) ^ x.sign()).with_slow_path(is_huge_angle(x), || x.call(x, slow))
}

pub fn cos(x: Value) -> Value {
    let slow = pick(x, [routine!(|a, _: f32| a.cos()), routine!(|a, _: f64| a.cos())]);
    sine(x.abs(), 1).with_slow_path(is_huge_angle(x), || x.call(x, slow))
}

pub fn erf(x: Value) -> Value {
    let magnitude = x.with(pick(x, [4.0, 6.0])).min(x.abs());
    expm1_of_moderate(polynomial(magnitude, ERF) * magnitude).abs() | x.sign()
}

/// `x^y` for `x >= 0`, computed as `exp(y * log(x))`. It is NaN where that product is `0 * ∞`. The
/// logarithm needs more precision than the result, so it uses double-word arithmetic.
fn power_of_magnitude<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    // A pair `[high, low]` stands for the exact sum of two floats. The series is
    // `log(1 + f) = 2s + 2s³/3 + 2s⁵/5 + ...`, where `s = f / (2 + f)`.
    let product = |a: Value<'b>, b: Value<'b>| [a * b, a.mul_add(b, -(a * b))];
    let ordered_sum = |a: Value<'b>, b: Value<'b>| [a + b, b - (a + b - a)];
    let [n, f] = split_exponent(x);
    let [divisor, divisor_low] = ordered_sum(x.with(2.0), f);
    let s = f / divisor;
    let s_low = (-s).mul_add(divisor_low, (-s).mul_add(divisor, f)) / divisor;
    let [square, square_low] = product(s, s);
    let [cube, cube_low] = product(square, s);
    let cube_low = (square * 3.0).mul_add(s_low, square_low.mul_add(s, cube_low));
    let series: [f64; 11] = std::array::from_fn(|term| 2.0 / (2 * term + 5) as f64);
    let [factor, factor_low] =
        ordered_sum(x.with(2.0 / 3.0), polynomial(square, [&series[..5], &series]) * square);
    let [tail, tail_low] = product(cube, factor);
    let tail_low = cube.mul_add(
        factor_low + pick(x, [-1.986_821_492_513_021e-8, 3.700_743_415_417_188e-17]),
        cube_low.mul_add(factor, tail_low),
    );
    let [fraction, fraction_low] = ordered_sum(s + s, tail);
    let [whole, whole_low] = product(n, x.with(LN_2));
    let [logarithm, low] = ordered_sum(whole, fraction);
    let low = low + fraction_low + s_low.mul_add(2.0, tail_low) + n.mul_add(ln2(x)[1], whole_low);
    let [logarithm, low] = ordered_sum(logarithm, low);
    let [exponent, exponent_low] = product(log_or_special(x, logarithm), y);
    // Only the last addition has a significant rounding error, so a power that a float can
    // represent, such as `10^3`, comes out exactly.
    let limit = pick(x, EXP_LIMIT);
    let exponent_low = exponent.abs().lt(limit).select(y.mul_add(low, exponent_low), 0.0);
    let exponent = clamp(exponent, -limit, limit);
    let [_, n, _] = reduce_by_ln2(exponent, 0.0);
    let [r_high, r_low] = [n.mul_add(-ln2(x)[0], exponent), n.mul_add(-ln2(x)[1], exponent_low)];
    let [head, head_low] = ordered_sum(x.with(1.0), r_high);
    let r = r_high + r_low;
    scale(head + polynomial(r, EXP).mul_add(r * r, head_low + r_low), n)
}

pub fn pow<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let is_whole = |y: Value<'b>| y.round(Rounding::TowardZero).eq(y);
    let magnitude = power_of_magnitude(x.abs(), y);
    let magnitude = (y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y.eq(y))).select(x.with(1.0), magnitude);
    let signed = (is_whole(y) & !is_whole(y * 0.5)).select(magnitude ^ x.sign(), magnitude);
    (x.lt(0.0) & x.is_finite() & !is_whole(y)).select(x.with(f64::NAN), signed)
}

/// C's `fmod`.
pub fn remainder<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let a = x.abs();
    let b = y.abs();
    // While the quotient is small enough for a float to hold exactly, it is correct or one too
    // large, and both the subtraction and the correction are exact.
    let quotient = (a / b).round(Rounding::TowardZero);
    let rest = (-quotient).mul_add(b, a);
    let rest = a.lt(b).select(a, rest.lt(0.0).select(rest + b, rest));
    let slow = pick(x, [routine!(|a, b: f32| a % b), routine!(|a, b: f64| a % b)]);
    (rest | x.sign()).with_slow_path(quotient.gt(rounder(x)), || x.call(y, slow))
}
