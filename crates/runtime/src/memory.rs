//! The memory plan: where each intermediate lies in the arena, for given symbol values.
//!
//! Offsets are assigned by first fit, in the order of the steps. A buffer's space is free again
//! after the last step that uses it.

use cranelift_entity::SecondaryMap;
use firesteel_ir::machine::CACHE_LINE;
use firesteel_ir::schedule::Buffer;

use crate::Layout;
use crate::program::{Home, Program};

/// A run that touches fewer bytes is over before another Python thread could gain from a release of
/// the GIL.
const LONG_RUN_BYTES: usize = 256 << 10;

/// A Program's memory plan under some symbol values.
pub struct Binding {
    pub(crate) symbols: Vec<i64>,
    pub(crate) offsets: SecondaryMap<Buffer, usize>,
    pub(crate) bytes: SecondaryMap<Buffer, usize>,
    pub(crate) arena_bytes: usize,
    all_bytes: usize,
}

impl Binding {
    pub(crate) fn new(program: &Program, symbols: &[i64]) -> Self {
        let mut offsets = SecondaryMap::with_capacity(program.buffers.len());
        let mut sizes = SecondaryMap::with_capacity(program.buffers.len());
        let mut arena = Arena::default();
        let mut all_bytes = 0usize;
        for step in &program.steps {
            for &buffer in &step.first_used {
                let bytes = program.fixed_bytes[buffer]
                    .unwrap_or_else(|| Layout::of(&program.buffers[buffer], symbols).bytes());
                sizes[buffer] = bytes;
                all_bytes = all_bytes.saturating_add(bytes);
                if program.homes[buffer] == Home::Arena {
                    offsets[buffer] = arena.take(buffer, bytes);
                }
            }
            if !step.last_used.is_empty() {
                arena.live.retain(|block| !step.last_used.contains(&block.buffer));
            }
        }
        Binding {
            symbols: symbols.into(),
            offsets,
            bytes: sizes,
            arena_bytes: arena.bytes,
            all_bytes,
        }
    }

    pub fn symbols(&self) -> &[i64] {
        &self.symbols
    }

    /// Whether a run lasts long enough that the host should let other threads go on meanwhile.
    pub fn is_long(&self) -> bool {
        self.all_bytes >= LONG_RUN_BYTES
    }
}

#[derive(Default)]
struct Arena {
    /// In order of address.
    live: Vec<Block>,
    bytes: usize,
}

struct Block {
    buffer: Buffer,
    start: usize,
    end: usize,
}

impl Arena {
    /// Reserves the lowest gap that fits, which is also the likeliest to be in the cache. Returns
    /// its offset.
    fn take(&mut self, buffer: Buffer, bytes: usize) -> usize {
        let bytes = bytes.checked_next_multiple_of(CACHE_LINE).unwrap_or(usize::MAX);
        let mut start = 0;
        let mut position = 0;
        while let Some(next) = self.live.get(position).filter(|next| next.start - start < bytes) {
            start = next.end;
            position += 1;
        }
        let end = start.saturating_add(bytes);
        self.live.insert(position, Block { buffer, start, end });
        self.bytes = self.bytes.max(end);
        start
    }
}
