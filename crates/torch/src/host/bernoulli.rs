//! Bernoulli draws for dropout, several times faster than ATen's and with exactly the same numbers.
//!
//! ATen takes two words of its Mersenne Twister for each element, one call at a time. This module
//! advances the generator a block at a time. It is used only if a one-off comparison shows that
//! ATen draws in this way, which is not so when ATen hands the work to MKL.

use firesteel_ir::{Arg, DType};
use firesteel_runtime::Operand;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::effects;
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::cpu_generator;
use firesteel_libtorch::shim::generator::{Engine, WORDS, with_engine};
use firesteel_libtorch::shim::{Tensor, ThreadSettings};

pub const OPERATOR: &str = "aten::bernoulli_.float";

/// MT19937's middle offset, usually called `m`.
const SHIFT: usize = 397;

/// Does the work of [`OPERATOR`], or returns false with nothing done.
pub fn draw(py: Python<'_>, args: &[Arg<Operand<'_, Tensor>>]) -> PyResult<bool> {
    static AGREES: PyOnceLock<bool> = PyOnceLock::new();
    let [Arg::Tensor(Operand { data, layout, .. }), Arg::Float(chance), Arg::None] = args else {
        return Ok(false);
    };
    let count = layout.sizes.iter().product::<i64>() as usize;
    let is_dense = layout.bytes() == count * layout.dtype.bytes() && !layout.strides.contains(&0);
    // Leave the call to ATen under a dispatch mode, since a trial's mode substitutes another
    // generator.
    let suits = is_dense
        && count > 0
        && (0.0..=1.0).contains(&chance.0)
        && ThreadSettings::now().dispatch_modes == 0;
    if !suits || !AGREES.get_or_init(py, || agrees_with_aten(py).unwrap_or(false)) {
        return Ok(false);
    }
    // SAFETY: the operand is a private and dense buffer of `count` elements of its dtype.
    let draw = |engine: &mut Engine| unsafe {
        let before = engine.clone();
        let has_drawn = match layout.dtype {
            DType::F32 => {
                fill(engine, chance.0, std::slice::from_raw_parts_mut(data.cast(), count), 1f32)
            }
            DType::F64 => {
                fill(engine, chance.0, std::slice::from_raw_parts_mut(data.cast(), count), 1f64)
            }
            DType::BF16 => fill(
                engine,
                chance.0,
                std::slice::from_raw_parts_mut(data.cast(), count),
                0x3F80u16,
            ),
            DType::F16 => fill(
                engine,
                chance.0,
                std::slice::from_raw_parts_mut(data.cast(), count),
                0x3C00u16,
            ),
            _ => false,
        };
        has_drawn.then_some(before)
    };
    let Some(before) = with_engine(cpu_generator(py)?, draw)?.flatten() else { return Ok(false) };
    effects::note_bernoulli(py, before).map(|()| true)
}

fn agrees_with_aten(py: Python<'_>) -> PyResult<bool> {
    const COUNT: usize = 5000;
    const CHANCE: f64 = 0.3;
    let sample = helpers::probes(py)?.call_method1("sample_bernoulli", (COUNT, CHANCE))?;
    let (ours, theirs, expected): (Bound<'_, PyAny>, Bound<'_, PyAny>, Vec<f32>) =
        sample.extract()?;
    let mut drawn = vec![0f32; COUNT];
    let has_drawn =
        with_engine(&ours, |engine| fill(engine, CHANCE, &mut drawn, 1.0))? == Some(true);
    let [ours, theirs] =
        [ours, theirs].map(|generator| generator.call_method0("get_state")?.call_method0("tolist"));
    Ok(has_drawn && drawn == expected && ours?.eq(theirs?)?)
}

/// Fills `out` with `one` or zero, and advances `engine` as ATen would. Returns false, with nothing
/// done, if the engine's counters are inconsistent.
fn fill<T: Copy + Default>(engine: &mut Engine, chance: f64, out: &mut [T], one: T) -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T: Copy + Default>(
            it: &mut Engine,
            chance: f64,
            out: &mut [T],
            one: T,
        ) -> bool {
            fill_by_blocks(it, chance, out, one)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(engine, chance, out, one) };
    }
    fill_by_blocks(engine, chance, out, one)
}

#[inline(always)]
fn fill_by_blocks<T: Copy + Default>(
    engine: &mut Engine,
    chance: f64,
    out: &mut [T],
    one: T,
) -> bool {
    if engine.left != 1 && i64::from(engine.left) + i64::from(engine.next) != WORDS as i64 + 1 {
        return false;
    }
    // An element is one if 53 of its 64 bits, as a fraction, are below the chance.
    let bound = (chance * (1u64 << 53) as f64).ceil() as u64;
    let high = (bound >> 32) as u32;
    let low = bound as u32;
    let mut next = WORDS + 1 - engine.left as usize;
    let words = &mut engine.words;
    for piece in out.chunks_mut(WORDS / 2) {
        let mut drawn = [0; WORDS];
        let drawn = &mut drawn[..2 * piece.len()];
        let (first, second) = drawn.split_at_mut((WORDS - next).min(2 * piece.len()));
        first.copy_from_slice(&words[next..][..first.len()]);
        next += first.len();
        if !second.is_empty() {
            twist(words);
            next = second.len();
            second.copy_from_slice(&words[..next]);
        }
        drawn.iter_mut().for_each(|word| *word = temper(*word));
        for (element, [first, second]) in piece.iter_mut().zip(drawn.as_chunks().0) {
            let first = first & 0x1F_FFFF;
            *element =
                if (first < high) | (first == high) & (*second < low) { one } else { T::default() };
        }
    }
    engine.next = next as u32;
    engine.left = (WORDS + 1 - next) as i32;
    true
}

/// Computes the next block of MT19937 state. The loop is split in three, so that no index wraps and
/// the compiler can vectorise it.
#[inline(always)]
fn twist(words: &mut [u32; WORDS]) {
    let mix = |word: u32, next: u32| {
        (word & 0x8000_0000 | next & 0x7FFF_FFFF) >> 1 ^ (next & 1).wrapping_neg() & 0x9908_B0DF
    };
    for at in 0..WORDS - SHIFT {
        words[at] = words[at + SHIFT] ^ mix(words[at], words[at + 1]);
    }
    for at in WORDS - SHIFT..WORDS - 1 {
        words[at] = words[at + SHIFT - WORDS] ^ mix(words[at], words[at + 1]);
    }
    words[WORDS - 1] = words[SHIFT - 1] ^ mix(words[WORDS - 1], words[0]);
}

#[inline(always)]
fn temper(mut word: u32) -> u32 {
    word ^= word >> 11;
    word ^= word << 7 & 0x9D2C_5680;
    word ^= word << 15 & 0xEFC6_0000;
    word ^ word >> 18
}
