//! Helpers that divide work into ranges and run them on threads. Work is measured in multiply-adds.

use std::ops::Range;

use firesteel_ir::machine::Threads;

/// The number of multiply-adds that is worth waking one more thread for.
const WORK_PER_THREAD: usize = 300_000;

/// How many threads are worth using for `work` multiply-adds.
#[inline]
pub fn threads_for(work: usize, threads: &dyn Threads) -> usize {
    if work < 2 * WORK_PER_THREAD {
        1
    } else {
        (work / WORK_PER_THREAD).min(threads.count()).max(1)
    }
}

/// Part `index` of `parts` nearly equal parts of `0..total`, which start at multiples of `unit`.
#[inline]
pub fn part(total: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| (total.div_ceil(unit) * index / parts * unit).min(total);
    edge(index)..edge(index + 1)
}

/// `range` in consecutive pieces of `length`, of which the last may be shorter.
#[inline]
pub fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece =
        move |start: usize| (start < range.end).then(|| start..(start + length).min(range.end));
    std::iter::successors(piece(range.start), move |last| piece(last.end))
}

/// A piece length that divides `total` as evenly as possible into the fewest pieces of about
/// `limit`. If there are several pieces, it is a multiple of `unit`. For example, 100 with a limit
/// of 64 and a unit of 1 gives 50.
#[inline]
pub fn even_length(total: usize, limit: usize, unit: usize) -> usize {
    if total <= limit {
        total.max(1)
    } else {
        total.div_ceil(total.div_ceil(limit)).next_multiple_of(unit)
    }
}

/// Calls `task` for each of `0..parts`, in parallel if there is more than one part.
///
/// # Safety
/// No element that one part writes is touched by another. `task` shares nothing but views and
/// `Sync` values.
pub unsafe fn spread(threads: &dyn Threads, parts: usize, task: &dyn Fn(usize)) {
    struct Shared<'a>(&'a dyn Fn(usize));
    // SAFETY: the caller rules out races.
    unsafe impl Sync for Shared<'_> {}
    impl Shared<'_> {
        fn call(&self, index: usize) {
            self.0(index);
        }
    }
    if parts == 1 {
        task(0);
    } else {
        let shared = Shared(task);
        threads.run(parts, &|index| shared.call(index));
    }
}

/// Calls `task` for each of `0..items`, on as many threads as are worth using. `work` is the cost
/// of one item in multiply-adds.
///
/// # Safety
/// As for [`spread`], with each item a part.
pub unsafe fn for_each(threads: &dyn Threads, items: usize, work: usize, task: &dyn Fn(usize)) {
    let parts = threads_for(items * work, threads).min(items.max(1));
    // SAFETY: the parts share no item.
    unsafe { spread(threads, parts, &|index| part(items, 1, parts, index).for_each(task)) }
}

/// Runs every task on the calling thread. It is for work that is already part of a parallel job.
pub struct Serial;

impl Threads for Serial {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..tasks).for_each(task);
    }
}

/// Divides `threads` between two dimensions. The first takes as many as it can, up to `most[0]`, and
/// the second what is left over, up to `most[1]`.
pub fn grid(threads: usize, most: [usize; 2]) -> [usize; 2] {
    let second = threads.div_ceil(most[0].max(1)).clamp(1, most[1].max(1));
    [(threads / second).clamp(1, most[0].max(1)), second]
}
