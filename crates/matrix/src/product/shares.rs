//! Hands out the blocks of a result to threads, with work stealing.
//!
//! Each thread starts at the front of its own part. Cores seldom run equally fast, so it then takes
//! blocks from the far ends of the other parts. An element's bits never depend on which thread
//! computes it.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use firesteel_ir::machine::Threads;

use crate::kernels::TILE_ROWS;
use crate::parallel::{even_length, part, spread};
use crate::scratch::LINE;

/// A block with fewer rows is not split by rows, because each piece packs the right operand again.
const FEWEST_DIVIDED_ROWS: usize = 384;
/// The same, where nothing is packed and the columns cannot be divided any further.
const FEWEST_UNPACKED_ROWS: usize = 4 * TILE_ROWS;

/// Fetching an element from memory or from another core costs about this many multiply-adds.
const FETCH_WORK: usize = 16;

/// A range of rows and a range of columns of the result.
pub type Block = [Range<usize>; 2];

/// What remains of one thread's part. The alignment prevents false sharing.
#[repr(align(128))]
struct ThreadShare(Mutex<Block>);

/// One thread's source of blocks.
pub struct Shares<'a> {
    /// The rows and columns of the largest part. Every thread sees the same values.
    pub sizes: [usize; 2],
    /// Whether the right operand is packed or widened again for each block.
    pub packs: bool,
    panel_width: usize,
    source: BlockSource<'a>,
}

enum BlockSource<'a> {
    Alone(Block),
    Shared { parts: &'a [ThreadShare], own: usize },
}

impl Shares<'_> {
    /// Calls `run` on up to `count` threads, whose blocks together cover a result of `rows` by
    /// `cols` once.
    ///
    /// # Safety
    /// `run` writes only the blocks that it is given.
    #[inline]
    pub unsafe fn among(
        threads: &dyn Threads,
        count: usize,
        [rows, depth, cols]: [usize; 3],
        panel_width: usize,
        run: &impl Fn(Shares),
    ) {
        if count == 1 {
            return run(Shares {
                sizes: [rows, cols],
                packs: true,
                panel_width,
                source: BlockSource::Alone([0..rows, 0..cols]),
            });
        }
        let slowest = |down: &usize| {
            let (rows, cols) = (rows.div_ceil(*down), cols.div_ceil(count / down).max(panel_width));
            // The next step is likely to read whole rows, and so what another core has written.
            let moved = if count / down > 1 { rows * cols } else { 0 };
            rows * depth * cols + FETCH_WORK * (depth * (rows + cols) + moved)
        };
        let down = (1..=count).min_by_key(slowest).unwrap_or(1);
        let across = count / down;
        let block = |index: usize| {
            [part(rows, 1, down, index / across), part(cols, LINE, across, index % across)]
        };
        let parts: Vec<_> =
            (0..down * across).map(|index| ThreadShare(Mutex::new(block(index)))).collect();
        let sizes = [rows.div_ceil(down), cols.div_ceil(across).next_multiple_of(LINE).min(cols)];
        let task = |own| {
            run(Shares {
                sizes,
                packs: true,
                panel_width,
                source: BlockSource::Shared { parts: &parts, own },
            })
        };
        // SAFETY: no block is handed out twice.
        unsafe { spread(threads, parts.len(), &task) }
    }

    /// The next non-empty block, of at most `most_cols` columns. `None` once no work is left.
    #[inline]
    pub fn next(&mut self, most_cols: usize) -> Option<Block> {
        match &mut self.source {
            BlockSource::Alone(rest) => cut(rest, 1, most_cols, true),
            BlockSource::Shared { parts, own } => (0..parts.len()).find_map(|distance| {
                let rest = &mut *parts[(*own + distance) % parts.len()]
                    .0
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                // Blocks shrink towards the end of a part, so that threads finish together.
                let (rows, cols) = (rest[0].len(), rest[1].len());
                let is_narrow = cols < 2 * self.panel_width;
                let fewest_rows = if is_narrow && !self.packs {
                    FEWEST_UNPACKED_ROWS
                } else {
                    FEWEST_DIVIDED_ROWS
                };
                let (dim, length) = if cols <= most_cols && rows >= fewest_rows {
                    (0, (rows / 2).next_multiple_of(TILE_ROWS))
                } else if is_narrow {
                    (1, even_length(cols, self.panel_width.min(most_cols), LINE))
                } else {
                    (1, cols.div_ceil(2).next_multiple_of(self.panel_width).min(most_cols))
                };
                cut(rest, dim, length, distance == 0)
            }),
        }
    }
}

/// Takes up to `length` rows or columns from one end of `rest`. Columns are divided only at
/// multiples of [`LINE`], where the strips of a packed operand start, so it takes at least that many.
#[inline]
fn cut(rest: &mut Block, dim: usize, length: usize, from_start: bool) -> Option<Block> {
    let mut taken = rest.clone();
    let unit = [1, LINE][dim];
    let Range { start, end } = rest[dim];
    let length = if length < end - start { (length / unit).max(1) * unit } else { length };
    if from_start || length >= end - start {
        rest[dim].start = end.min(start + length);
        taken[dim].end = rest[dim].start;
    } else {
        rest[dim].end = (end - length).next_multiple_of(unit);
        taken[dim].start = rest[dim].end;
    }
    taken.iter().all(|side| !side.is_empty()).then_some(taken)
}
