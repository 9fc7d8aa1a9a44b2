//! The kernels for AVX-512 and for AVX2 with FMA.

use std::arch::x86_64::*;

use super::vector::Vector;
use super::*;

/// Methods that are one expression each.
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {
        $(#[inline(always)] unsafe fn $name($($parameters)*) $(-> $result)? { $body })*
    };
}

#[inline(always)]
fn bit_mask(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

impl Vector for __m512 {
    const LANES: usize = 16;

    methods! {
        fn splat(value: f32) -> Self = _mm512_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm512_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
        fn load_first(from: *const f32, count: usize) -> Self = _mm512_maskz_loadu_ps(bit_mask(count), from);
        fn store_first(self, to: *mut f32, count: usize) = _mm512_mask_storeu_ps(to, bit_mask(count), self);
        fn first_or(self, count: usize, other: Self) -> Self = _mm512_mask_blend_ps(bit_mask(count), other, self);
        fn first_lane(self) -> f32 = _mm512_cvtss_f32(self);
        fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
        fn sub(self, other: Self) -> Self = _mm512_sub_ps(self, other);
        fn mul(self, other: Self) -> Self = _mm512_mul_ps(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = _mm512_fmadd_ps(self, factor, addend);
        fn max(self, other: Self) -> Self = _mm512_max_ps(self, other);
        fn min(self, other: Self) -> Self = _mm512_min_ps(self, other);
        fn shift_into_exponent(self) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)));
        fn interleave(self, other: Self) -> (Self, Self) =
            (_mm512_unpacklo_ps(self, other), _mm512_unpackhi_ps(self, other));
        fn deal(self, other: Self) -> (Self, Self) =
            (_mm512_shuffle_f32x4::<0x88>(self, other), _mm512_shuffle_f32x4::<0xdd>(self, other));
    }
}

#[inline(always)]
unsafe fn lane_mask(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

impl Vector for __m256 {
    const LANES: usize = 8;

    methods! {
        fn splat(value: f32) -> Self = _mm256_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
        fn load_first(from: *const f32, count: usize) -> Self = _mm256_maskload_ps(from, lane_mask(count));
        // Masked stores are slow on older AMD processors.
        fn store_first(self, to: *mut f32, count: usize) =
            if count == 8 { self.store(to) } else { _mm256_maskstore_ps(to, lane_mask(count), self) };
        fn first_or(self, count: usize, other: Self) -> Self =
            _mm256_blendv_ps(other, self, _mm256_castsi256_ps(lane_mask(count)));
        fn first_lane(self) -> f32 = _mm256_cvtss_f32(self);
        fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
        fn sub(self, other: Self) -> Self = _mm256_sub_ps(self, other);
        fn mul(self, other: Self) -> Self = _mm256_mul_ps(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = _mm256_fmadd_ps(self, factor, addend);
        fn max(self, other: Self) -> Self = _mm256_max_ps(self, other);
        fn min(self, other: Self) -> Self = _mm256_min_ps(self, other);
        fn shift_into_exponent(self) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)));
        fn interleave(self, other: Self) -> (Self, Self) =
            (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
        fn deal(self, other: Self) -> (Self, Self) =
            (_mm256_permute2f128_ps::<0x20>(self, other), _mm256_permute2f128_ps::<0x31>(self, other));
    }
}

/// Compiles every kernel for one instruction set. The lists give the shapes of tiles that fit its registers.
macro_rules! kernels {
    ($vector:ty, $features:literal, tile_vectors: [$($vectors:literal),*], dot_rows: [$($rows:literal),*]) => {{
        macro_rules! compiled {
            ($kernel:expr, $job:ty) => {{
                #[target_feature(enable = $features)]
                unsafe fn compiled(job: &mut $job) {
                    $kernel(job)
                }
                compiled
            }};
        }
        Kernels {
            lanes: <$vector>::LANES,
            tiles: &[$([
                compiled!(multiply::tile::<$vector, 1, $vectors>, Tile),
                compiled!(multiply::tile::<$vector, 2, $vectors>, Tile),
                compiled!(multiply::tile::<$vector, 3, $vectors>, Tile),
                compiled!(multiply::tile::<$vector, 4, $vectors>, Tile),
                compiled!(multiply::tile::<$vector, 5, $vectors>, Tile),
                compiled!(multiply::tile::<$vector, 6, $vectors>, Tile),
            ]),*],
            dots: &[$(compiled!(multiply::dots::<$vector, $rows>, Dots)),*],
            transfer: compiled!(transfer::transfer::<$vector>, Transfer),
            softmax: compiled!(softmax::softmax::<$vector>, Softmax),
            softmax_gradient: compiled!(softmax::gradient::<$vector>, SoftmaxGradient),
            depthwise: compiled!(window::depthwise::<$vector>, Depthwise),
            scatter: compiled!(window::scatter::<$vector>, Scatter),
            transform: compiled!(winograd::transform::<$vector>, Transform),
        }
    }};
}

pub fn avx512() -> Option<&'static Kernels> {
    static KERNELS: Kernels = kernels!(__m512, "avx512f", tile_vectors: [1, 2, 3, 4], dot_rows: [1, 2, 3, 4, 5, 6]);
    is_x86_feature_detected!("avx512f").then_some(&KERNELS)
}

pub fn avx2() -> Option<&'static Kernels> {
    static KERNELS: Kernels = kernels!(__m256, "avx2,fma", tile_vectors: [1, 2], dot_rows: [1, 2, 3]);
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(&KERNELS)
}

pub fn is_intel() -> bool {
    #[allow(unused_unsafe)] // It is safe in newer versions of Rust.
    // SAFETY: every x86-64 processor has this instruction.
    let vendor = unsafe { __cpuid(0) };
    vendor.ebx.to_le_bytes() == *b"Genu"
}

/// Starts to load a cache line. Any address will do.
#[inline(always)]
pub fn prefetch<const LEVEL: i32>(address: *const f32) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe { _mm_prefetch::<LEVEL>(address.cast()) }
}
