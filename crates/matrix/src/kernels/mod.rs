//! The SIMD microkernels. Each is written once over [`vector::Vector`], compiled for each
//! instruction set, and called through a safe method of [`Kernels`] that checks its operands.
//!
//! A kernel takes a *job*, a struct of arguments whose fields only its own module can set. A kernel
//! must contain no closure, which would be compiled without the target features. It accesses its
//! arrays of registers by index, so that the loops over them unroll.

// Nearly every line of a kernel is unsafe, so inner `unsafe` blocks would add nothing.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

#[macro_use]
mod table;

mod cell;
mod depthwise;
mod integers;
mod multiply;
mod narrow;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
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
}

#[cfg(not(target_arch = "aarch64"))]
mod neon {
    pub fn neon() -> Option<&'static super::Kernels> {
        None
    }
}

pub use cell::{Cell, CellGradient};
use depthwise::Depthwise;
pub use depthwise::Slide;
use firesteel_ir::machine::prefetch;
pub use integers::INTEGER_COLS;
use multiply::{Dots, Tile};
pub use multiply::{Finish, MAX_DEPTH, Prefetcher, Right, TILE_ROWS, strip_width};
pub use narrow::{Affine, CHUNK};
use narrow::{NarrowDots, Widen};
pub use neon::neon;
pub use portable::portable;
use softmax::{Softmax, SoftmaxGradient};
use transfer::Transfer;
pub use vector::Real;
use window::{Accumulation, Scatter};
pub use winograd::Square;
use winograd::{FilterTransform, Transform};
pub use x86::{avx2, avx512, has_bf16, is_intel};

/// For a stream that is about to read these bytes, touches the pages that come well after them. Their
/// addresses are then translated by the time that the stream's own prefetches need them.
#[inline(always)]
fn prefetch_pages(first: *const u8, bytes: usize) {
    const PAGE: usize = 4 << 10;
    const DISTANCE: usize = 8 * PAGE;
    for at in (0..bytes).step_by(PAGE) {
        prefetch(first.wrapping_add(DISTANCE + at));
    }
}

/// The kernels for matrix products of one element type.
pub struct Multiplier<T: 'static> {
    pub lanes: usize,
    /// `tiles[v - 1][r - 1]` computes a tile of `r` rows that is `v` vectors wide.
    tiles: &'static [[TileKernel<T>; TILE_ROWS]],
    /// `dots[r - 1]` computes dot products for `r` rows.
    dots: &'static [unsafe fn(&mut Dots<T>)],
    transfer: unsafe fn(&mut Transfer<T>),
}

type TileKernel<T> = unsafe fn(&mut Tile<T>);

/// The kernels of one instruction set. A value is available only on a processor that supports it.
pub struct Kernels {
    single: Multiplier<f32>,
    pub double: Multiplier<f64>,
    widen: unsafe fn(&mut Widen),
    /// `narrow_dots[r - 1]` is for `r` rows.
    narrow_dots: [unsafe fn(&mut NarrowDots); 2],
    integer_tiles: Option<integers::IntegerTiles>,
    softmax: unsafe fn(&mut Softmax),
    softmax_gradient: unsafe fn(&mut SoftmaxGradient),
    cell: unsafe fn(&mut Cell),
    cell_gradient: unsafe fn(&mut CellGradient),
    depthwise: unsafe fn(&mut Depthwise),
    accumulate: [unsafe fn(&mut Accumulation); 2],
    scatter: unsafe fn(&mut Scatter),
    transform: unsafe fn(&mut Transform),
    transform_filters: unsafe fn(&mut FilterTransform),
}

/// Everything but plain matrix products works in `f32`, so the `f32` kernels are the default.
impl std::ops::Deref for Kernels {
    type Target = Multiplier<f32>;

    #[inline]
    fn deref(&self) -> &Multiplier<f32> {
        &self.single
    }
}
