//! The [`Host`] that needs no PyTorch: plain memory, and no operators.

use std::alloc::{Layout as Allocation, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use firesteel_ir::Arg;
use firesteel_ir::machine::Threads;
use firesteel_ir::schedule::Buffer;
use firesteel_runtime::{Host, Layout, Operand};

use crate::Error;

pub const CACHE_LINE: usize = 64;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory that starts a cache line. It is zeroed at first, so that no file can read what the
/// process has freed.
pub struct Block {
    memory: NonNull<u8>,
    length: usize,
}

// SAFETY: a block owns its memory, as a `Vec` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(length: usize) -> Result<Block, Error> {
        // SAFETY: the allocation is not empty.
        let memory = Self::allocation(length).map(|it| unsafe { alloc_zeroed(it) });
        let memory = memory.and_then(NonNull::new).ok_or(Error::Memory { bytes: length })?;
        Ok(Block { memory, length })
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Block, Error> {
        let mut block = Block::new(bytes.len())?;
        block.bytes_mut().copy_from_slice(bytes);
        Ok(block)
    }

    /// Aligned by hand, since the allocator would otherwise write the zeros itself, where it could
    /// take fresh pages from the system.
    fn allocation(length: usize) -> Option<Allocation> {
        Allocation::array::<u8>(length.checked_add(CACHE_LINE)?).ok()
    }

    pub fn start(&self) -> *mut u8 {
        self.memory.as_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the block has this many bytes after its start.
        unsafe { std::slice::from_raw_parts(self.start(), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.length) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let allocation = Self::allocation(self.length).expect("it has been allocated");
        // SAFETY: `new` made this allocation.
        unsafe { dealloc(self.memory.as_ptr(), allocation) }
    }
}

/// The arenas that no call is using. There are as many as there have been calls at once.
pub type Arenas = Mutex<Vec<Block>>;

pub enum Memory<'a> {
    /// An input, a weight or state, which outlives the run.
    Borrowed(*mut u8),
    Owned(Block),
    Arena(Lease<'a>),
}

/// Gives an arena back when the run ends.
pub struct Lease<'a>(Option<Block>, &'a Arenas);

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        lock(self.1).extend(self.0.take());
    }
}

pub struct PlainHost<'a> {
    pub threads: &'a dyn Threads,
    pub arenas: &'a Arenas,
}

impl<'a> Host for PlainHost<'a> {
    type Tensor = Memory<'a>;
    type Error = Error;

    fn threads(&self) -> &dyn Threads {
        self.threads
    }

    fn data(&self, memory: &Memory) -> *mut u8 {
        match memory {
            Memory::Borrowed(start) => *start,
            Memory::Owned(block) => block.start(),
            Memory::Arena(Lease(block, _)) => block.as_ref().expect("the lease is live").start(),
        }
    }

    fn allocate(&self, _: Buffer, layout: &Layout) -> Result<Memory<'a>, Error> {
        Block::new(layout.bytes()).map(Memory::Owned)
    }

    fn arena(&self, bytes: usize) -> Result<Memory<'a>, Error> {
        let spare = lock(self.arenas).pop().filter(|block| block.length >= bytes);
        // Sizes often grow a little with each call, and pages that are never touched cost nothing.
        let block = spare.map_or_else(|| Block::new(bytes.saturating_add(bytes / 4)), Ok)?;
        Ok(Memory::Arena(Lease(Some(block), self.arenas)))
    }

    fn call(
        &self,
        _: usize,
        _: &[Arg<Operand<'_, Memory<'a>>>],
        _: &[i64],
        _: &[Option<Layout>],
    ) -> Result<Vec<Option<Memory<'a>>>, Error> {
        unreachable!("a standalone Program has no calls")
    }
}
