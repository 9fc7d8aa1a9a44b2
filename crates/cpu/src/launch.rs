//! Compiles loop nests to executable pages and launches them. A launch evaluates the symbolic
//! sizes, provides scratch memory, and divides the grid among threads by recursive bisection.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::LocalKey;

use firesteel_ir::kernel::{Axis, Kernel};
use firesteel_ir::machine::Threads;
use firesteel_ir::{Fault, Size};
use smallvec::SmallVec;

use crate::evaluate::evaluate;
use crate::executable::Pages;
use crate::lower::{Lowered, lower};
use crate::nest::{Nest, Stages};
use crate::plan::{VectorPlan, typical};
use crate::walk::{points, work};
use crate::{Target, arm, x86};

/// The least work that is worth waking a thread for: a few microseconds, in the units of [`work`].
const TASK_WORK: i64 = 400_000;
/// Threads divide a vector axis at multiples of this many elements, so that no vector step is cut
/// in two and no cache line has two writers.
const VECTOR_GRAIN: i64 = 64;
/// The most memory that a thread keeps between launches, for `SCRATCH` and for `TEMPORARIES` each.
const KEPT_BYTES: usize = 32 << 20;

/// The compiled stages of one kernel, which run in order. A kernel has several stages only if its
/// loops were split.
pub struct Pipeline {
    stages: Vec<Stage>,
    /// The size in bytes of each array that carries values between stages.
    temporaries: Vec<Size>,
}

struct Stage {
    grid: Vec<Dimension>,
    work: Size,
    body: Body,
}

struct Dimension {
    extent: Size,
    /// Threads may divide the axis at multiples of this number. `None` if it is never divided.
    grain: Option<i64>,
}

enum Body {
    Evaluated(Box<Kernel>),
    /// Machine code. See [`Lowered`] for its calling convention.
    Emitted {
        pages: Pages,
        sizes: Vec<Size>,
        scratch_bytes: Size,
    },
}

type Entry = kernel_abi!(type (*const i64) -> i64);
type Ranges = SmallVec<[Range<i64>; 6]>;

impl Pipeline {
    pub fn new(stages: Stages, hints: &[i64], target: Target) -> Result<Self, Fault> {
        let compiled = stages.nests.into_iter().map(|nest| Stage::new(nest, hints, target));
        Ok(Self { stages: compiled.collect::<Result<_, _>>()?, temporaries: stages.temporaries })
    }

    /// Whether the grid has too few pieces to spread evenly over the threads that the work
    /// deserves, as in a sum of one long row.
    #[inline]
    pub fn wastes_threads(&self, symbols: &[i64], threads: &dyn Threads) -> bool {
        let [stage] = &self.stages[..] else { return false };
        let tasks = stage.tasks(symbols, threads) as i64;
        tasks > 1 && {
            let shares = |side: &Dimension| {
                side.grain.map_or(1, |grain| (side.extent.eval(symbols) / grain).max(1))
            };
            let shares = stage.grid.iter().map(shares).fold(1, i64::saturating_mul);
            shares < 4 * tasks && shares % tasks != 0
        }
    }

    /// # Safety
    /// As for [`crate::Code::run`].
    #[inline]
    pub unsafe fn run(
        &self,
        arguments: &[*mut u8],
        symbols: &[i64],
        threads: &dyn Threads,
    ) -> bool {
        let run = |arguments: &[*mut u8]| {
            self.stages.iter().fold(true, |passed, stage| {
                // SAFETY: the caller upholds this function's contract, and the temporaries have the
                // sizes that the stages were compiled for.
                passed & unsafe { stage.run(arguments, symbols, threads) }
            })
        };
        if self.temporaries.is_empty() {
            return run(arguments);
        }
        let sizes = self
            .temporaries
            .iter()
            .map(|bytes| (bytes.eval(symbols).max(0) as usize).next_multiple_of(64));
        with_scratch(&TEMPORARIES, sizes.clone().sum(), |memory| {
            let pointers = sizes.scan(memory, |next, bytes| {
                Some(std::mem::replace(next, next.wrapping_add(bytes)))
            });
            run(&arguments.iter().copied().chain(pointers).collect::<SmallVec<[_; 32]>>())
        })
    }
}

impl Stage {
    fn new(nest: Nest, hints: &[i64], target: Target) -> Result<Self, Fault> {
        let kernel = &nest.kernel;
        let plan = if target == Target::Portable {
            VectorPlan::default()
        } else {
            VectorPlan::new(&nest, hints, target)
        };
        let slowness = if target == Target::Portable { 16 } else { 1 };
        let work = points(kernel, &kernel.grid) * work(kernel, &kernel.body) * slowness;
        // An axis that threads never divide keeps its constant extent, which gives better code.
        let grain = |axis: Axis| {
            let extent = &kernel.axes[axis];
            let others =
                typical(&points(kernel, &kernel.grid), hints) / typical(extent, hints).max(1);
            match extent.as_const() {
                _ if work.as_const().is_some_and(|work| work < 2 * TASK_WORK) => None,
                _ if plan.unrolled == Some(axis) => None,
                _ if plan.transposition.as_ref().is_some_and(|tiles| tiles.along == axis) => {
                    Some(16)
                }
                _ if !plan.vector_axes.contains(&axis) => Some(1),
                Some(extent) if extent < 2 * VECTOR_GRAIN || others >= 64 => None,
                _ => Some(VECTOR_GRAIN),
            }
        };
        let grid = kernel
            .grid
            .iter()
            .map(|&axis| Dimension { extent: kernel.axes[axis].clone(), grain: grain(axis) })
            .collect();
        let divisible: Vec<_> =
            kernel.grid.iter().copied().filter(|&axis| grain(axis).is_some()).collect();
        Ok(Self { grid, work, body: Body::new(nest, &plan, &divisible, target)? })
    }

    #[inline]
    fn tasks(&self, symbols: &[i64], threads: &dyn Threads) -> usize {
        let worth = self.work.eval(symbols) / TASK_WORK;
        if worth < 2 { 1 } else { threads.count().clamp(1, worth as usize) }
    }

    #[inline]
    unsafe fn run(&self, arguments: &[*mut u8], symbols: &[i64], threads: &dyn Threads) -> bool {
        let mut whole = Ranges::new();
        for side in &self.grid {
            whole.push(0..side.extent.eval(symbols));
        }
        let tasks = self.tasks(symbols, threads);
        if tasks == 1 || self.grid.iter().all(|side| side.grain.is_none()) {
            // SAFETY: the caller's promise.
            return unsafe { self.body.run(arguments, symbols, &whole) };
        }
        let arguments = Shared(arguments);
        let passed = AtomicBool::new(true);
        threads.run(tasks, &|task| {
            // SAFETY: the caller's promise, and the tasks' parts of the grid are disjoint.
            if !unsafe {
                self.body.run(arguments.get(), symbols, &self.share(whole.clone(), tasks, task))
            } {
                passed.store(false, Ordering::Relaxed);
            }
        });
        passed.into_inner()
    }

    /// The part of the grid that `task` runs. The tasks and the grid are halved together, again and
    /// again. Each cut is along the outermost axis that splits to within 4% of the ideal, or else
    /// along the axis that comes closest.
    fn share(&self, mut ranges: Ranges, mut tasks: usize, mut task: usize) -> Ranges {
        while tasks > 1 {
            let first = tasks / 2;
            let cuts =
                self.grid.iter().zip(&ranges).enumerate().filter_map(|(axis, (side, range))| {
                    let extent = range.end - range.start;
                    let grain = side.grain?;
                    let ideal = extent as f64 * first as f64 / tasks as f64;
                    let cut = ((ideal / grain as f64).round() as i64 * grain).min(extent);
                    Some((((cut as f64 - ideal).abs() / ideal).max(0.04), axis, range.start + cut))
                });
            let Some((_, axis, cut)) = cuts.min_by(|a, b| a.0.total_cmp(&b.0)) else { break };
            if task < first {
                ranges[axis].end = cut;
                tasks = first;
            } else {
                ranges[axis].start = cut;
                tasks -= first;
                task -= first;
            }
        }
        ranges
    }
}

/// A kernel that runs on the calling thread, over any given block of its grid. The epilogues of
/// matrix routines are compiled to this form.
pub struct BlockCode {
    body: Body,
    /// The estimated number of instructions for one point of the grid.
    pub work: Size,
}

impl BlockCode {
    /// Vectorises the last axis. A block is too small for streaming stores to pay, so none are
    /// used.
    pub fn new(kernel: &Kernel, target: Target) -> Result<Self, Fault> {
        let plan = VectorPlan {
            vector_axes: kernel.grid.last().copied().into_iter().collect(),
            ..VectorPlan::default()
        };
        let nest = Nest { kernel: kernel.clone(), ragged: Default::default() };
        Ok(BlockCode {
            body: Body::new(nest, &plan, &kernel.grid, target)?,
            work: work(kernel, &kernel.body),
        })
    }

    /// # Safety
    /// As for [`crate::Code::run`], with a range within each axis of the grid.
    #[inline]
    pub unsafe fn run(&self, arguments: &[*mut u8], symbols: &[i64], block: &[Range<i64>]) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.body.run(arguments, symbols, block) }
    }
}

impl Body {
    fn new(
        nest: Nest,
        plan: &VectorPlan,
        divisible: &[Axis],
        target: Target,
    ) -> Result<Self, Fault> {
        if !target.is_supported() {
            return Err(Fault(format!("this processor does not run {}", target.name())));
        } else if target == Target::Portable {
            return Ok(Body::Evaluated(Box::new(nest.kernel)));
        }
        let Lowered { function, sizes, scratch_bytes } = lower(&nest, plan, divisible, target);
        let bytes = if target == Target::Neon {
            arm::emit(&function)
        } else {
            x86::emit(&function, target)
        }?;
        let pages = Pages::new(&bytes)
            .map_err(|error| Fault(format!("no memory for machine code: {error}")))?;
        Ok(Body::Emitted { pages, sizes, scratch_bytes })
    }

    #[inline]
    unsafe fn run(&self, arguments: &[*mut u8], symbols: &[i64], ranges: &[Range<i64>]) -> bool {
        if ranges.iter().any(Range::is_empty) {
            return true;
        }
        let (pages, sizes, scratch_bytes) = match self {
            Body::Evaluated(kernel) => {
                // SAFETY: the caller's promise.
                return unsafe { evaluate(kernel, arguments, symbols, ranges) };
            }
            Body::Emitted { pages, sizes, scratch_bytes } => {
                (pages, sizes, scratch_bytes.eval(symbols))
            }
        };
        let call = |scratch: *mut u8| {
            let mut words =
                SmallVec::<[i64; 32]>::from_slice(&[arguments.as_ptr() as i64, scratch as i64]);
            ranges.iter().for_each(|range| words.extend_from_slice(&[range.start, range.end]));
            sizes.iter().for_each(|size| words.push(size.eval(symbols)));
            // SAFETY: the pages hold a function of this signature for this processor, and `words`
            // is the argument block that it expects.
            unsafe { std::mem::transmute::<*const u8, Entry>(pages.start())(words.as_ptr()) != 0 }
        };
        if scratch_bytes == 0 {
            call(std::ptr::null_mut())
        } else {
            with_scratch(&SCRATCH, scratch_bytes as usize, call)
        }
    }
}

/// Lets the argument pointers be shared between threads.
struct Shared<'a>(&'a [*mut u8]);

// SAFETY: no point of a grid touches an element that another point stores to.
unsafe impl Sync for Shared<'_> {}

impl Shared<'_> {
    fn get(&self) -> &[*mut u8] {
        self.0
    }
}

#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it gives the type its size")] [u8; 64]);

thread_local! {
    static SCRATCH: Cell<Vec<CacheLine>> = const { Cell::new(Vec::new()) };
    static TEMPORARIES: Cell<Vec<CacheLine>> = const { Cell::new(Vec::new()) };
}

/// Calls `user` with `bytes` of uninitialised memory from this thread's buffer in `store`.
fn with_scratch(
    store: &'static LocalKey<Cell<Vec<CacheLine>>>,
    bytes: usize,
    user: impl FnOnce(*mut u8) -> bool,
) -> bool {
    let mut memory = store.take();
    // A failed `reserve` would abort the process, whereas this panic can be caught.
    memory.try_reserve(bytes.div_ceil(64)).expect("could not allocate memory for a kernel");
    let result = user(memory.as_mut_ptr().cast());
    if bytes <= KEPT_BYTES {
        store.set(memory);
    }
    result
}
