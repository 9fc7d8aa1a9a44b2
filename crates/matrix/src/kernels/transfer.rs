//! Copies between layouts.

use super::Kernels;
use super::vector::{MAX_LANES, Vector};
use crate::view::{View, ViewMut};

/// Matrices of equal sizes.
pub struct Transfer<'a> {
    from: View<'a, 2>,
    to: ViewMut<'a, 2>,
}

/// The columns of a square of up to `LANES` rows and columns, filled out with zeros.
#[inline(always)]
pub unsafe fn load_columns<V: Vector>(from: *const f32, step: usize, rows: usize, cols: usize) -> [V; MAX_LANES] {
    let mut square = [V::splat(0.0); MAX_LANES];
    for row in 0..V::LANES {
        square[row] = V::load_first(from.wrapping_add(row * step), if row < rows { cols } else { 0 });
    }
    V::transpose(square)
}

#[inline(always)]
pub unsafe fn transfer<V: Vector>(job: &mut Transfer) {
    let Transfer { from, to } = *job;
    let [rows, cols] = to.sizes();
    let (whole, rest) = (cols / V::LANES, cols % V::LANES);
    match (from.strides(), to.strides()) {
        ([_, step @ (0 | 1)], [_, 1]) => {
            for row in 0..rows {
                let (from, to) = (from.address(row, 0), to.address(row, 0));
                for vector in 0..whole + 1 {
                    let (at, count) = (vector * V::LANES, if vector < whole { V::LANES } else { rest });
                    if count > 0 {
                        let values = if step == 0 { V::splat(*from) } else { V::load_first(from.add(at), count) };
                        values.store_first(to.add(at), count);
                    }
                }
            }
        }
        ([1, from_step], [to_step, 1]) => {
            // The inner loop follows the longer side, which is the one that is likely to come from memory.
            for outer in (0..rows.min(cols)).step_by(V::LANES) {
                for inner in (0..rows.max(cols)).step_by(V::LANES) {
                    let (top, left) = if rows < cols { (outer, inner) } else { (inner, outer) };
                    let (height, width) = ((rows - top).min(V::LANES), (cols - left).min(V::LANES));
                    let (from, to) = (from.address(top, left), to.address(top, left));
                    if height == V::LANES && width == V::LANES {
                        let square = load_columns::<V>(from, from_step, V::LANES, V::LANES);
                        for row in 0..V::LANES {
                            square[row].store(to.add(row * to_step));
                        }
                    } else {
                        let square = load_columns::<V>(from, from_step, width, height);
                        for row in 0..height {
                            square[row].store_first(to.add(row * to_step), width);
                        }
                    }
                }
            }
        }
        _ => {
            for row in 0..rows {
                for col in 0..cols {
                    *to.address(row, col) = *from.address(row, col);
                }
            }
        }
    }
}

impl Kernels {
    pub fn copy(&self, from: View<2>, to: ViewMut<2>) {
        assert!(from.sizes() == to.sizes());
        if !to.is_empty() {
            let (from, to) = if to.strides()[1] == 1 { (from, to) } else { (from.transposed(), to.transposed()) };
            // SAFETY: the sizes are equal, and the kernel takes any strides.
            unsafe { (self.transfer)(&mut Transfer { from, to }) }
        }
    }

    pub fn clear(&self, to: ViewMut<2>) {
        self.copy(View::filled(&0.0, to.sizes()), to);
    }
}
