//! The SIMD traits that each instruction set implements, and the operations that are built on them:
//! transposes, horizontal reductions, `exp` and activations.

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// A type that products are computed in.
pub trait Real: Copy + 'static {
    fn from_f64(value: f64) -> Self;
}

impl Real for f32 {
    #[inline]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    #[inline]
    fn from_f64(value: f64) -> Self {
        value
    }
}

/// A SIMD register, whose lanes form *groups* of four. Calling any method requires a processor with
/// the register's instruction set.
pub trait Vector: Copy {
    type Lane: Real;
    const LANES: usize;

    unsafe fn splat(value: Self::Lane) -> Self;
    unsafe fn load(from: *const Self::Lane) -> Self;
    unsafe fn store(self, to: *mut Self::Lane);
    /// Touches only the first `count <= LANES` elements. The other lanes are zero.
    unsafe fn load_first(from: *const Self::Lane, count: usize) -> Self;
    unsafe fn store_first(self, to: *mut Self::Lane, count: usize);

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once if the processor has an instruction for that.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// `[a0 b0 a1 b1]` and `[a2 b2 a3 b3]` within each group.
    unsafe fn interleave(self, other: Self) -> (Self, Self);
    /// De-interleaves groups. The first result has the even groups of `self` and then of `other`,
    /// and the second has the odd groups.
    unsafe fn deinterleave_groups(self, other: Self) -> (Self, Self);

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self::splat(Real::from_f64(0.0))
    }

    /// Transposes each 4x4 square that the groups of four vectors make.
    #[inline(always)]
    unsafe fn transpose_groups([a, b, c, d]: [Self; 4]) -> [Self; 4] {
        let (ac_low, ac_high) = a.interleave(c);
        let (bd_low, bd_high) = b.interleave(d);
        let low = ac_low.interleave(bd_low);
        let high = ac_high.interleave(bd_high);
        [low.0, low.1, high.0, high.1]
    }

    /// Transposes the square of the first `LANES` vectors.
    #[inline(always)]
    unsafe fn transpose(mut rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        let groups = Self::LANES / 4;
        for group in 0..groups {
            let at = 4 * group;
            [rows[at], rows[at + 1], rows[at + 2], rows[at + 3]] =
                Self::transpose_groups([rows[at], rows[at + 1], rows[at + 2], rows[at + 3]]);
        }
        for _ in 0..groups.ilog2() {
            let before = rows;
            for pair in 0..groups / 2 {
                for row in 0..4 {
                    (rows[4 * pair + row], rows[4 * (pair + groups / 2) + row]) =
                        before[8 * pair + row].deinterleave_groups(before[8 * pair + 4 + row]);
                }
            }
        }
        rows
    }

    /// The horizontal sums of four vectors, in the first four lanes of the result.
    #[inline(always)]
    unsafe fn sums(vectors: [Self; 4]) -> Self {
        let [a, b, c, d] = Self::transpose_groups(vectors);
        let mut sums = a.add(b).add(c.add(d));
        for _ in 0..(Self::LANES / 4).ilog2() {
            let (even, odd) = sums.deinterleave_groups(sums);
            sums = even.add(odd);
        }
        sums
    }
}

/// Further operations that only the `f32` kernels need.
pub trait Single: Vector<Lane = f32> {
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    /// The first `count` lanes of `self`, and the rest of `other`.
    unsafe fn first_or(self, count: usize, other: Self) -> Self;
    unsafe fn first_lane(self) -> f32;
    unsafe fn abs(self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    /// `other` where either is NaN.
    unsafe fn max(self, other: Self) -> Self;
    /// `other` where either is NaN.
    unsafe fn min(self, other: Self) -> Self;
    /// Moves the lowest bits of each lane into its exponent.
    unsafe fn shift_into_exponent(self) -> Self;

    /// The horizontal maximum. No lane may be NaN.
    #[inline(always)]
    unsafe fn greatest(self) -> f32 {
        let [a, b, c, d] = Self::transpose_groups([self; 4]);
        let mut greatest = a.max(b).max(c.max(d));
        for _ in 0..(Self::LANES / 4).ilog2() {
            let (even, odd) = greatest.deinterleave_groups(greatest);
            greatest = even.max(odd);
        }
        greatest.first_lane()
    }

    /// `e^x`. It propagates NaN, and is zero below -87.7 and infinite above 88.4.
    #[inline(always)]
    unsafe fn exp(self) -> Self {
        let [power, rest, series] = self.exp_parts();
        series.mul_add(rest, Self::splat(1.0)).mul(power)
    }

    #[inline(always)]
    unsafe fn sigmoid(self) -> Self {
        let one = Self::splat(1.0);
        one.div(Self::zero().sub(self).exp().add(one))
    }

    /// `(e^2x - 1) / (e^2x + 1)`, whose numerator keeps its digits near zero.
    #[inline(always)]
    unsafe fn tanh(self) -> Self {
        let [power, rest, series] = Self::splat(40.0).min(self.add(self)).exp_parts();
        let numerator = series.mul(rest).mul_add(power, power.sub(Self::splat(1.0)));
        numerator.div(numerator.add(Self::splat(2.0)))
    }

    /// `[power, rest, series]`, such that `e^x = power * (1 + rest * series)`.
    #[inline(always)]
    unsafe fn exp_parts(self) -> [Self; 3] {
        /// Adding this constant rounds a float to an integer `n`, and leaves the biased exponent of
        /// `2^n` in the lowest bits of the sum.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = Self::splat(89.0).min(Self::splat(-88.0).max(self));
        let shifted = x.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let power = shifted.sub(Self::splat(ROUNDER));
        let rest = power.mul_add(Self::splat(-LN_2_LOW), power.mul_add(Self::splat(-LN_2_HIGH), x));
        let mut series = Self::splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0] {
            series = series.mul_add(rest, Self::splat(1.0 / factorial));
        }
        [shifted.shift_into_exponent(), rest, series]
    }
}
