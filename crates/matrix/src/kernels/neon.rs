//! The SIMD traits implemented for NEON, which every 64-bit Arm processor has, and the table of
//! kernels that is compiled for it.

use std::arch::aarch64::*;
use std::arch::asm;

use super::vector::{Single, Vector};
use super::*;

// NEON has no masked loads or stores, so a part of a vector moves in halves and lanes.
impl Vector for float32x4_t {
    type Lane = f32;
    const LANES: usize = 4;

    methods! {
        fn splat(value: f32) -> Self = vdupq_n_f32(value);
        fn load(from: *const f32) -> Self = vld1q_f32(from);
        fn store(self, to: *mut f32) = vst1q_f32(to, self);
        fn load_first(from: *const f32, count: usize) -> Self = if count == 4 {
            Self::load(from)
        } else {
            let pair = if count < 2 { Self::zero() } else { vcombine_f32(vld1_f32(from), vdup_n_f32(0.0)) };
            match count {
                1 => vld1q_lane_f32::<0>(from, pair),
                3 => vld1q_lane_f32::<2>(from.add(2), pair),
                _ => pair,
            }
        };
        fn store_first(self, to: *mut f32, count: usize) = match count {
            4 => self.store(to),
            3 => {
                vst1_f32(to, vget_low_f32(self));
                vst1q_lane_f32::<2>(to.add(2), self);
            }
            2 => vst1_f32(to, vget_low_f32(self)),
            1 => vst1q_lane_f32::<0>(to, self),
            _ => {}
        };
        fn add(self, other: Self) -> Self = vaddq_f32(self, other);
        fn sub(self, other: Self) -> Self = vsubq_f32(self, other);
        fn mul(self, other: Self) -> Self = vmulq_f32(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = vfmaq_f32(addend, self, factor);
        fn interleave(self, other: Self) -> (Self, Self) = (vzip1q_f32(self, other), vzip2q_f32(self, other));
        fn deinterleave_groups(self, other: Self) -> (Self, Self) = (self, other);
    }
}

impl Single for float32x4_t {
    methods! {
        // The intrinsic for this instruction is not stable in the oldest supported Rust.
        fn load_f16(from: *const u16) -> Self = {
            let wide;
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) vld1_u16(from), options(pure, nomem, nostack));
            wide
        };
        fn load_bf16(from: *const u16) -> Self = vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from)));
        fn first_or(self, count: usize, other: Self) -> Self =
            vbslq_f32(vcltq_u32(vld1q_u32([0, 1, 2, 3].as_ptr()), vdupq_n_u32(count as u32)), self, other);
        fn first_lane(self) -> f32 = vgetq_lane_f32::<0>(self);
        fn abs(self) -> Self = vabsq_f32(self);
        fn div(self, other: Self) -> Self = vdivq_f32(self, other);
        // NEON's own maximum and minimum treat a NaN alike in either operand.
        fn max(self, other: Self) -> Self = vbslq_f32(vcgtq_f32(self, other), self, other);
        fn min(self, other: Self) -> Self = vbslq_f32(vcltq_f32(self, other), self, other);
        fn shift_into_exponent(self) -> Self = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self)));
    }
}

/// Two registers, since a vector has at least four lanes.
#[derive(Clone, Copy)]
struct Doubles(float64x2_t, float64x2_t);

impl Vector for Doubles {
    type Lane = f64;
    const LANES: usize = 4;

    methods! {
        fn splat(value: f64) -> Self = Self(vdupq_n_f64(value), vdupq_n_f64(value));
        fn load(from: *const f64) -> Self = Self(vld1q_f64(from), vld1q_f64(from.add(2)));
        fn store(self, to: *mut f64) = {
            vst1q_f64(to, self.0);
            vst1q_f64(to.add(2), self.1);
        };
        fn load_first(from: *const f64, count: usize) -> Self = {
            let zero = vdupq_n_f64(0.0);
            match count {
                4 => Self::load(from),
                3 => Self(vld1q_f64(from), vld1q_lane_f64::<0>(from.add(2), zero)),
                2 => Self(vld1q_f64(from), zero),
                1 => Self(vld1q_lane_f64::<0>(from, zero), zero),
                _ => Self(zero, zero),
            }
        };
        fn store_first(self, to: *mut f64, count: usize) = match count {
            4 => self.store(to),
            3 => {
                vst1q_f64(to, self.0);
                vst1q_lane_f64::<0>(to.add(2), self.1);
            }
            2 => vst1q_f64(to, self.0),
            1 => vst1q_lane_f64::<0>(to, self.0),
            _ => {}
        };
        fn add(self, other: Self) -> Self = Self(vaddq_f64(self.0, other.0), vaddq_f64(self.1, other.1));
        fn sub(self, other: Self) -> Self = Self(vsubq_f64(self.0, other.0), vsubq_f64(self.1, other.1));
        fn mul(self, other: Self) -> Self = Self(vmulq_f64(self.0, other.0), vmulq_f64(self.1, other.1));
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            Self(vfmaq_f64(addend.0, self.0, factor.0), vfmaq_f64(addend.1, self.1, factor.1));
        fn interleave(self, other: Self) -> (Self, Self) = (
            Self(vzip1q_f64(self.0, other.0), vzip2q_f64(self.0, other.0)),
            Self(vzip1q_f64(self.1, other.1), vzip2q_f64(self.1, other.1)),
        );
        fn deinterleave_groups(self, other: Self) -> (Self, Self) = (self, other);
    }
}

/// The largest tiles keep their sums in 24 of the 32 registers.
pub fn neon() -> Option<&'static Kernels> {
    static KERNELS: Kernels = Kernels {
        double: multiplier!([], Doubles, f64, [1, 2], [1, 2]),
        ..kernels!([], float32x4_t, Doubles, tile_vectors: [1, 2, 3, 4], dot_rows: [1, 2, 3, 4, 5])
    };
    Some(&KERNELS)
}
