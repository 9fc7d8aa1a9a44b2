//! Per-thread scratch buffers that are kept between calls, so that the steady state has no
//! allocations and no page faults.

use std::cell::RefCell;

use firesteel_ir::machine::CACHE_LINE;

use crate::kernels::Real;
use crate::view::ViewMut;

/// The `f32`s in a cache line.
pub const LINE: usize = CACHE_LINE / size_of::<f32>();
const _: () = assert!(LINE == firesteel_ir::STRIP);

/// A buffer of more bytes than this is freed after use.
const KEPT_AT_MOST: usize = 32 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer that is taken from this thread's pool on first use, and returned on drop. Its contents
/// are left over from earlier work.
#[derive(Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// A row-major view of the buffer, aligned to a cache line. The buffer grows if it has to.
    pub fn view<const N: usize, T: Real>(&mut self, sizes: [usize; N]) -> ViewMut<'_, N, T> {
        if self.0.is_empty() {
            self.0 = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        let bytes = sizes.into_iter().fold(size_of::<T>(), usize::saturating_mul);
        let length = bytes.saturating_add(CACHE_LINE);
        if self.0.len() < length {
            // The old buffer goes first.
            self.0 = Vec::new();
            self.0 = table(length);
            self.0.resize(length, 0);
        }
        let start = self.0.as_ptr().align_offset(CACHE_LINE);
        // SAFETY: every bit pattern is a valid float.
        ViewMut::dense(unsafe { self.0[start..].align_to_mut().1 }, sizes)
    }

    /// A matrix whose rows each start a cache line.
    pub fn matrix(&mut self, rows: usize, cols: usize) -> ViewMut<'_, 2> {
        self.view([rows, pitch(cols)]).narrow(1, 0..cols)
    }
}

/// An empty vector with room for `length` items. If there is no memory, `Vec::with_capacity` would
/// abort the process, whereas this panic can be caught.
pub fn table<T>(length: usize) -> Vec<T> {
    let mut table = Vec::new();
    table.try_reserve_exact(length).expect("could not allocate memory for a matrix routine");
    table
}

/// The row stride for rows of `length` elements. It is an odd number of cache lines, so that
/// successive rows map to different cache sets.
pub fn pitch(length: usize) -> usize {
    (length.div_ceil(LINE) | 1) * LINE
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if (1..=KEPT_AT_MOST).contains(&self.0.len()) {
            SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.0)));
        }
    }
}
