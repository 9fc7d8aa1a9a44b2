//! The vector loops: written once over [`vector::Vector`], compiled for each instruction set, and called through
//! methods of [`Kernels`] that check their operands.
//!
//! A kernel takes a job whose fields only its own module can set. It must hold no closure, which would be compiled
//! without the instruction set, and it indexes its arrays of registers so that their loops unroll.

// Kernels are unsafe from their first line to their last.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod halves;
mod multiply;
mod softmax;
mod transfer;
mod vector;
mod window;
mod winograd;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(not(target_arch = "x86_64"))]
mod x86 {
    pub fn avx512() -> Option<&'static super::Kernels> {
        None
    }
    pub use avx512 as avx2;
    pub use is_intel as has_bf16;
    pub fn is_intel() -> bool {
        false
    }
    pub fn prefetch(_: *const u8) {}
}

use halves::Widen;
use multiply::{Dots, Tile};
pub use multiply::{Finish, Lookahead, MAX_DEPTH, Panels, TILE_ROWS};
use softmax::{Softmax, SoftmaxGradient};
use transfer::Transfer;
pub use vector::Real;
pub use window::DEPTHWISE_PIXELS;
use window::{Accumulation, Depthwise, Scatter};
pub use winograd::Square;
use winograd::Transform;
use x86::prefetch;
pub use x86::{avx2, avx512, has_bf16, is_intel};

/// The kernels that products of one type need.
pub struct Multiplier<T: 'static> {
    pub lanes: usize,
    /// By vectors and by rows, each counted from 1.
    tiles: &'static [[TileKernel<T>; TILE_ROWS]],
    /// By rows, counted from 1.
    dots: &'static [unsafe fn(&mut Dots<T>)],
    transfer: unsafe fn(&mut Transfer<T>),
}

type TileKernel<T> = unsafe fn(&mut Tile<T>);

/// The kernels of one instruction set. They can be had only on a processor that runs them.
pub struct Kernels {
    single: Multiplier<f32>,
    pub double: Multiplier<f64>,
    widen: unsafe fn(&mut Widen),
    softmax: unsafe fn(&mut Softmax),
    softmax_gradient: unsafe fn(&mut SoftmaxGradient),
    depthwise: unsafe fn(&mut Depthwise),
    accumulate: [unsafe fn(&mut Accumulation); 2],
    scatter: unsafe fn(&mut Scatter),
    transform: unsafe fn(&mut Transform),
}

/// All but plain products work in `f32`.
impl std::ops::Deref for Kernels {
    type Target = Multiplier<f32>;

    #[inline]
    fn deref(&self) -> &Multiplier<f32> {
        &self.single
    }
}
