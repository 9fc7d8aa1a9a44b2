//! The SIMD traits implemented on plain arrays of four lanes, for any processor. The Rust compiler
//! turns their loops into the vector instructions that the target always has, such as SSE2.

use std::array::from_fn;

use half::{bf16, f16};

use super::vector::{Single, Vector};
use super::*;

macro_rules! vector {
    ($lane:ty) => {
        impl Vector for [$lane; 4] {
            type Lane = $lane;
            const LANES: usize = 4;

            methods! {
                fn splat(value: $lane) -> Self = [value; 4];
                fn load(from: *const $lane) -> Self = from.cast::<Self>().read_unaligned();
                fn store(self, to: *mut $lane) = to.cast::<Self>().write_unaligned(self);
                fn load_first(from: *const $lane, count: usize) -> Self = match count {
                    4 => Self::load(from),
                    _ => from_fn(|lane| if lane < count { *from.add(lane) } else { 0.0 }),
                };
                fn store_first(self, to: *mut $lane, count: usize) = match count {
                    4 => self.store(to),
                    _ => to.copy_from_nonoverlapping(self.as_ptr(), count),
                };
                fn add(self, other: Self) -> Self = from_fn(|lane| self[lane] + other[lane]);
                fn sub(self, other: Self) -> Self = from_fn(|lane| self[lane] - other[lane]);
                fn mul(self, other: Self) -> Self = from_fn(|lane| self[lane] * other[lane]);
                // Without an instruction for it, rounding once would take a call for each lane.
                fn mul_add(self, factor: Self, addend: Self) -> Self = self.mul(factor).add(addend);
                fn interleave(self, other: Self) -> (Self, Self) =
                    ([self[0], other[0], self[1], other[1]], [self[2], other[2], self[3], other[3]]);
                fn deinterleave_groups(self, other: Self) -> (Self, Self) = (self, other);
            }
        }
    };
}

vector!(f32);
vector!(f64);

impl Single for [f32; 4] {
    methods! {
        fn load_f16(from: *const u16) -> Self = from_fn(|lane| f16::from_bits(*from.add(lane)).into());
        fn load_bf16(from: *const u16) -> Self = from_fn(|lane| bf16::from_bits(*from.add(lane)).into());
        fn first_or(self, count: usize, other: Self) -> Self =
            from_fn(|lane| if lane < count { self[lane] } else { other[lane] });
        fn first_lane(self) -> f32 = self[0];
        fn abs(self) -> Self = self.map(f32::abs);
        fn div(self, other: Self) -> Self = from_fn(|lane| self[lane] / other[lane]);
        fn max(self, other: Self) -> Self =
            from_fn(|lane| if self[lane] > other[lane] { self[lane] } else { other[lane] });
        fn min(self, other: Self) -> Self =
            from_fn(|lane| if self[lane] < other[lane] { self[lane] } else { other[lane] });
        fn shift_into_exponent(self) -> Self = self.map(|lane| f32::from_bits(lane.to_bits() << 23));
    }
}

pub fn portable() -> &'static Kernels {
    static KERNELS: Kernels =
        kernels!([], [f32; 4], [f64; 4], tile_vectors: [1, 2], dot_rows: [1, 2]);
    &KERNELS
}
