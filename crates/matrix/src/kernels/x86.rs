//! The SIMD traits implemented for AVX-512 and for AVX2 with FMA, and the table of kernels that is
//! compiled for each.

use std::arch::x86_64::*;

use super::vector::{Single, Vector};
use super::*;

#[inline(always)]
fn bit_mask(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

impl Vector for __m512 {
    type Lane = f32;
    const LANES: usize = 16;

    methods! {
        fn splat(value: f32) -> Self = _mm512_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm512_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
        fn load_first(from: *const f32, count: usize) -> Self = _mm512_maskz_loadu_ps(bit_mask(count), from);
        fn store_first(self, to: *mut f32, count: usize) = _mm512_mask_storeu_ps(to, bit_mask(count), self);
        fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
        fn sub(self, other: Self) -> Self = _mm512_sub_ps(self, other);
        fn mul(self, other: Self) -> Self = _mm512_mul_ps(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = _mm512_fmadd_ps(self, factor, addend);
        fn interleave(self, other: Self) -> (Self, Self) =
            (_mm512_unpacklo_ps(self, other), _mm512_unpackhi_ps(self, other));
        fn deinterleave_groups(self, other: Self) -> (Self, Self) =
            (_mm512_shuffle_f32x4::<0x88>(self, other), _mm512_shuffle_f32x4::<0xdd>(self, other));
    }
}

impl Single for __m512 {
    methods! {
        fn load_f16(from: *const u16) -> Self = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        fn load_bf16(from: *const u16) -> Self =
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        fn first_or(self, count: usize, other: Self) -> Self = _mm512_mask_blend_ps(bit_mask(count), other, self);
        fn first_lane(self) -> f32 = _mm512_cvtss_f32(self);
        fn abs(self) -> Self = _mm512_abs_ps(self);
        fn div(self, other: Self) -> Self = _mm512_div_ps(self, other);
        fn max(self, other: Self) -> Self = _mm512_max_ps(self, other);
        fn min(self, other: Self) -> Self = _mm512_min_ps(self, other);
        fn shift_into_exponent(self) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)));
    }
}

impl Vector for __m512d {
    type Lane = f64;
    const LANES: usize = 8;

    methods! {
        fn splat(value: f64) -> Self = _mm512_set1_pd(value);
        fn load(from: *const f64) -> Self = _mm512_loadu_pd(from);
        fn store(self, to: *mut f64) = _mm512_storeu_pd(to, self);
        fn load_first(from: *const f64, count: usize) -> Self = _mm512_maskz_loadu_pd(bit_mask(count) as u8, from);
        fn store_first(self, to: *mut f64, count: usize) = _mm512_mask_storeu_pd(to, bit_mask(count) as u8, self);
        fn add(self, other: Self) -> Self = _mm512_add_pd(self, other);
        fn sub(self, other: Self) -> Self = _mm512_sub_pd(self, other);
        fn mul(self, other: Self) -> Self = _mm512_mul_pd(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = _mm512_fmadd_pd(self, factor, addend);
        fn interleave(self, other: Self) -> (Self, Self) = (
            _mm512_permutex2var_pd(self, _mm512_setr_epi64(0, 8, 1, 9, 4, 12, 5, 13), other),
            _mm512_permutex2var_pd(self, _mm512_setr_epi64(2, 10, 3, 11, 6, 14, 7, 15), other),
        );
        fn deinterleave_groups(self, other: Self) -> (Self, Self) =
            (_mm512_shuffle_f64x2::<0x44>(self, other), _mm512_shuffle_f64x2::<0xee>(self, other));
    }
}

#[inline(always)]
unsafe fn lane_mask(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

impl Vector for __m256 {
    type Lane = f32;
    const LANES: usize = 8;

    methods! {
        fn splat(value: f32) -> Self = _mm256_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
        fn load_first(from: *const f32, count: usize) -> Self = _mm256_maskload_ps(from, lane_mask(count));
        // Masked stores are slow on older AMD processors.
        fn store_first(self, to: *mut f32, count: usize) =
            if count == 8 { self.store(to) } else { _mm256_maskstore_ps(to, lane_mask(count), self) };
        fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
        fn sub(self, other: Self) -> Self = _mm256_sub_ps(self, other);
        fn mul(self, other: Self) -> Self = _mm256_mul_ps(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = _mm256_fmadd_ps(self, factor, addend);
        fn interleave(self, other: Self) -> (Self, Self) =
            (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
        fn deinterleave_groups(self, other: Self) -> (Self, Self) =
            (_mm256_permute2f128_ps::<0x20>(self, other), _mm256_permute2f128_ps::<0x31>(self, other));
    }
}

impl Single for __m256 {
    methods! {
        fn load_f16(from: *const u16) -> Self = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        fn load_bf16(from: *const u16) -> Self =
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
        fn first_or(self, count: usize, other: Self) -> Self =
            _mm256_blendv_ps(other, self, _mm256_castsi256_ps(lane_mask(count)));
        fn first_lane(self) -> f32 = _mm256_cvtss_f32(self);
        fn abs(self) -> Self = _mm256_andnot_ps(_mm256_set1_ps(-0.0), self);
        fn div(self, other: Self) -> Self = _mm256_div_ps(self, other);
        fn max(self, other: Self) -> Self = _mm256_max_ps(self, other);
        fn min(self, other: Self) -> Self = _mm256_min_ps(self, other);
        fn shift_into_exponent(self) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)));
    }
}

impl Vector for __m256d {
    type Lane = f64;
    const LANES: usize = 4;

    methods! {
        fn splat(value: f64) -> Self = _mm256_set1_pd(value);
        fn load(from: *const f64) -> Self = _mm256_loadu_pd(from);
        fn store(self, to: *mut f64) = _mm256_storeu_pd(to, self);
        fn load_first(from: *const f64, count: usize) -> Self = _mm256_maskload_pd(from, lane_mask(2 * count));
        fn store_first(self, to: *mut f64, count: usize) = _mm256_castpd_ps(self).store_first(to.cast(), 2 * count);
        fn add(self, other: Self) -> Self = _mm256_add_pd(self, other);
        fn sub(self, other: Self) -> Self = _mm256_sub_pd(self, other);
        fn mul(self, other: Self) -> Self = _mm256_mul_pd(self, other);
        fn mul_add(self, factor: Self, addend: Self) -> Self = _mm256_fmadd_pd(self, factor, addend);
        fn interleave(self, other: Self) -> (Self, Self) = {
            let even = _mm256_unpacklo_pd(self, other);
            let odd = _mm256_unpackhi_pd(self, other);
            (_mm256_permute2f128_pd::<0x20>(even, odd), _mm256_permute2f128_pd::<0x31>(even, odd))
        };
        fn deinterleave_groups(self, other: Self) -> (Self, Self) = (self, other);
    }
}

pub fn avx512() -> Option<&'static Kernels> {
    const KERNELS: Kernels = kernels!(["avx512f"], __m512, __m512d, tile_vectors: [1, 2, 3, 4], dot_rows: [1, 2, 3, 4, 5, 6]);
    static PLAIN: Kernels = KERNELS;
    static WITH_VNNI: Kernels = Kernels { integer_tiles: Some(integers::VNNI_TILES), ..KERNELS };
    let kernels = if is_x86_feature_detected!("avx512vnni") { &WITH_VNNI } else { &PLAIN };
    is_x86_feature_detected!("avx512f").then_some(kernels)
}

pub fn avx2() -> Option<&'static Kernels> {
    static KERNELS: Kernels =
        kernels!(["avx2,fma,f16c"], __m256, __m256d, tile_vectors: [1, 2], dot_rows: [1, 2, 3]);
    let runs = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    runs.then_some(&KERNELS)
}

/// Whether the processor can multiply pairs of `bfloat16` in one instruction.
pub fn has_bf16() -> bool {
    is_x86_feature_detected!("avx512bf16")
}

pub fn is_intel() -> bool {
    #[allow(unused_unsafe)] // It is safe in newer versions of Rust.
    // SAFETY: every x86-64 processor has this instruction.
    let vendor = unsafe { __cpuid(0) };
    vendor.ebx.to_le_bytes() == *b"Genu"
}
