//! The tile of a product of 8-bit integers, for processors that multiply and add four pairs of them
//! in each lane of one instruction. A *quad* is four adjacent terms, held in 32 bits.

use super::{Kernels, TILE_ROWS};
use crate::view::{View, ViewMut};

/// The most columns of a tile.
pub const INTEGER_COLS: usize = 64;

/// The job for `out = left @ right - excess`, where `left` has quads of unsigned bytes and `right`
/// quads of signed ones. Sums wrap.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct IntegerTile<'a> {
    left: View<'a, 2, u32>,
    right: View<'a, 2, u32>,
    excess: &'a [i32; INTEGER_COLS],
    out: ViewMut<'a, 2, i32>,
}

/// `tiles[r - 1]` is for `r` rows.
pub type IntegerTiles = [unsafe fn(&mut IntegerTile); TILE_ROWS];

#[cfg(target_arch = "x86_64")]
pub const VNNI_TILES: IntegerTiles =
    [vnni::<1>, vnni::<2>, vnni::<3>, vnni::<4>, vnni::<5>, vnni::<6>];

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni")]
unsafe fn vnni<const ROWS: usize>(job: &mut IntegerTile) {
    use std::arch::x86_64::*;
    const LANES: usize = 16;
    const VECTORS: usize = INTEGER_COLS / LANES;

    let IntegerTile { left, right, excess, out } = *job;
    let mut sums = [[_mm512_setzero_si512(); VECTORS]; ROWS];
    for quad in 0..left.sizes()[1] {
        let mut weights = [_mm512_setzero_si512(); VECTORS];
        for vector in 0..VECTORS {
            weights[vector] =
                _mm512_loadu_si512(right.first().add(quad * INTEGER_COLS + vector * LANES).cast());
        }
        for row in 0..ROWS {
            let factor = _mm512_set1_epi32(*left.address(row, 0).add(quad) as i32);
            for vector in 0..VECTORS {
                sums[row][vector] = _mm512_dpbusd_epi32(sums[row][vector], factor, weights[vector]);
            }
        }
    }
    let wanted = u64::MAX >> (INTEGER_COLS - out.sizes()[1]);
    for vector in 0..VECTORS {
        let first = vector * LANES;
        let excess = _mm512_loadu_si512(excess.as_ptr().add(first).cast());
        for row in 0..ROWS {
            let (to, total) = (
                out.address(row, 0).wrapping_add(first),
                _mm512_sub_epi32(sums[row][vector], excess),
            );
            _mm512_mask_storeu_epi32(to, (wanted >> first) as u16, total);
        }
    }
}

impl Kernels {
    pub fn has_integer_tiles(&self) -> bool {
        self.integer_tiles.is_some()
    }

    /// See [`IntegerTile`]. `right` is dense, with [`INTEGER_COLS`] columns, and `out` may have fewer.
    pub fn multiply_integers(
        &self,
        left: View<2, u32>,
        right: View<2, u32>,
        excess: &[i32; INTEGER_COLS],
        out: ViewMut<2, i32>,
    ) {
        let tiles = self.integer_tiles.as_ref().expect("the caller has asked for them");
        let ([rows, quads], cols) = (left.sizes(), out.sizes()[1]);
        assert!(right.sizes() == [quads, INTEGER_COLS] && right.strides() == [INTEGER_COLS, 1]);
        assert!(rows == out.sizes()[0] && (1..=INTEGER_COLS).contains(&cols));
        assert!(left.is_contiguous_along(1) && out.is_contiguous_along(1));
        for rows in crate::parallel::pieces(0..rows, TILE_ROWS) {
            let (left, out) = (left.narrow(0, rows.clone()), out.narrow(0, rows.clone()));
            // SAFETY: the sizes and layouts have been checked, and the kernel is for these rows.
            unsafe { tiles[rows.len() - 1](&mut IntegerTile { left, right, excess, out }) }
        }
    }
}
