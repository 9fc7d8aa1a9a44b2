//! The executor: one pass over a Program's steps.
//!
//! Each step gets memory for the buffers that it is the first to use, runs, and then releases the
//! buffers that it is the last to use. A collective is waited for only when a step needs its result
//! or overwrites its argument, so that it overlaps with the steps in between.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cranelift_entity::EntityRef;
use firesteel_ir::Size;
use firesteel_ir::machine::{Threads, prefetch_value};
use firesteel_ir::schedule::{Buffer, Window};
use smallvec::{SmallVec, smallvec};

use crate::epilogue::run_routine;
use crate::program::{Action, Home, Program, ProgramStep};
use crate::{Binding, Host, Launch, Layout, Operand, StepObserver};

/// An input of a run.
pub enum RunInput<T> {
    Tensor(T),
    /// A varying Python float, for an `F64` buffer of no dimensions.
    Number(f64),
}

/// Why a run ended early.
#[derive(Debug)]
pub enum Halt<E> {
    /// A kernel met an element for which eager would raise.
    Check,
    Host(E),
    /// The host failed after an input had been written, as it does when memory runs out.
    TooLate(E),
}

impl<E> From<E> for Halt<E> {
    fn from(error: E) -> Self {
        Halt::Host(error)
    }
}

/// Gathering the threads is itself a job of the pool, so it pays only for several steps.
const FEWEST_STEPS_TOGETHER: usize = 3;

/// The most memory that steps which run together allocate early or release late.
const MOST_HELD_BYTES: usize = 4 << 20;

/// Notes whether a step gives work to other threads.
struct Noted<'a> {
    threads: &'a dyn Threads,
    has_run: AtomicBool,
}

impl Threads for Noted<'_> {
    fn count(&self) -> usize {
        self.threads.count()
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        self.has_run.fetch_or(tasks > 1, Relaxed);
        self.threads.run(tasks, task);
    }
}

/// Small runs keep their tables on the stack.
type PerBuffer<T> = SmallVec<[T; 16]>;

struct Run<'a, H: Host> {
    program: &'a Program,
    host: &'a H,
    binding: &'a Binding,
    arena: Option<H::Tensor>,
    arena_data: *mut u8,
    owners: PerBuffer<Option<H::Tensor>>,
    data: PerBuffer<*mut u8>,
    /// The collectives that have not been waited for.
    pending: Vec<&'a ProgramStep>,
}

impl Program {
    /// Runs the Program and returns its outputs. Each input is dropped after its last use.
    ///
    /// # Safety
    /// `binding` is this Program's, its symbols satisfy [`Self::conditions`], and each input has
    /// its buffer's layout.
    pub unsafe fn run<H: Host>(
        &self,
        host: &H,
        binding: &Binding,
        inputs: impl IntoIterator<Item = RunInput<H::Tensor>>,
        watcher: Option<&mut dyn StepObserver>,
    ) -> Result<SmallVec<[H::Tensor; 4]>, Halt<H::Error>> {
        let arena =
            if binding.arena_bytes > 0 { Some(host.arena(binding.arena_bytes)?) } else { None };
        let mut run = Run {
            program: self,
            host,
            binding,
            arena_data: arena.as_ref().map_or(null_mut(), |arena| host.data(arena)),
            arena,
            owners: self.buffers.keys().map(|_| None).collect(),
            data: smallvec![null_mut(); self.buffers.len()],
            pending: Vec::new(),
        };
        for (&buffer, source) in self.inputs.iter().zip(inputs) {
            match source {
                RunInput::Tensor(tensor) => run.hold(buffer, tensor),
                RunInput::Number(number) => {
                    run.allocate(buffer)?;
                    // SAFETY: the buffer is one `F64`, and was just allocated.
                    unsafe { *run.data[buffer.index()].cast() = number };
                }
            }
        }
        // SAFETY: the caller vouches for the inputs, and the plan for all other buffers.
        if let Err(halt) = unsafe { run.steps(watcher) } {
            // A second run reuses the collectives' results. The first error is the one to tell.
            drop(run.wait(|_| true));
            return Err(halt);
        }
        run.wait(|_| true).map_err(|error| self.at_step(self.steps.len(), error.into()))?;
        let outputs: Result<_, _> = self.outputs.iter().map(|buffer| run.output(*buffer)).collect();
        outputs.map_err(|halt| self.at_step(self.steps.len(), halt))
    }

    fn at_step<E>(&self, index: usize, halt: Halt<E>) -> Halt<E> {
        match halt {
            Halt::Host(error) if index > self.first_write => Halt::TooLate(error),
            halt => halt,
        }
    }
}

impl<'a, H: Host> Run<'a, H> {
    fn wait(&mut self, is_due: impl Fn(&ProgramStep) -> bool) -> Result<(), H::Error> {
        while let Some(position) = self.pending.iter().position(|step| is_due(step)) {
            let step = self.pending.remove(position);
            for buffer in &step.written {
                self.owners[buffer.index()].iter().try_for_each(|it| self.host.wait(it))?;
            }
            self.release(step);
        }
        Ok(())
    }

    fn release(&mut self, step: &ProgramStep) {
        step.last_used.iter().for_each(|buffer| self.owners[buffer.index()] = None);
    }

    fn hold(&mut self, buffer: Buffer, tensor: H::Tensor) {
        self.data[buffer.index()] = self.host.data(&tensor);
        self.owners[buffer.index()] = Some(tensor);
    }

    fn layout(&self, buffer: Buffer) -> Layout {
        Layout::of(&self.program.buffers[buffer], &self.binding.symbols)
    }

    fn allocate(&mut self, buffer: Buffer) -> Result<(), H::Error> {
        self.host.allocate(buffer, &self.layout(buffer)).map(|tensor| self.hold(buffer, tensor))
    }

    /// Takes an output's tensor. An output that is empty or was never filled appears in no step, so
    /// it is allocated here.
    fn output(&mut self, buffer: Buffer) -> Result<H::Tensor, Halt<H::Error>> {
        let held = self.owners[buffer.index()].take();
        Ok(held.map_or_else(|| self.host.allocate(buffer, &self.layout(buffer)), Ok)?)
    }

    fn address(&self, Window { buffer, meta }: &Window) -> *mut u8 {
        let bytes = meta.offset.eval(&self.binding.symbols) as isize * meta.dtype.bytes() as isize;
        self.data[buffer.index()].wrapping_offset(bytes)
    }

    #[inline(always)]
    fn arrays(&self, arguments: &[(Buffer, Size)]) -> PerBuffer<*mut u8> {
        let start = |start: &Size| start.eval(&self.binding.symbols) as isize;
        arguments
            .iter()
            .map(|(buffer, bytes)| self.data[buffer.index()].wrapping_offset(start(bytes)))
            .collect()
    }

    unsafe fn steps(
        &mut self,
        mut watcher: Option<&mut dyn StepObserver>,
    ) -> Result<(), Halt<H::Error>> {
        let program = self.program;
        let mut next = 0;
        while next < program.steps.len() {
            let threads = Noted { threads: self.host.threads(), has_run: false.into() };
            self.prefetch_after(next);
            watcher.iter_mut().for_each(|watcher| watcher.begin(next));
            // SAFETY: the caller's promise.
            let outcome = unsafe { self.step(&program.steps[next], &threads) };
            watcher.iter_mut().for_each(|watcher| watcher.end());
            outcome.map_err(|halt| program.at_step(next, halt))?;
            next += 1;
            // Once one step has woken the threads, the next ones are likely to need them too.
            if threads.has_run.into_inner() && self.pending.is_empty() && watcher.is_none() {
                // SAFETY: as above.
                next += unsafe { self.run_together(next) }
                    .map_err(|halt| program.at_step(next, halt))?;
            }
        }
        Ok(())
    }

    /// Only a run that touches much memory evicts the descriptions of its own steps.
    fn prefetch_after(&self, index: usize) {
        if self.binding.is_long() {
            self.program.steps.get(index + 2).inspect(|step| prefetch_value(*step));
            self.program.steps.get(index + 1).inspect(|step| step.action.prefetch());
        }
    }

    /// Runs some steps from `first` on through [`Host::run_together`], and returns how many. Their
    /// buffers are allocated before and released after, since either may run a user's finalizer.
    unsafe fn run_together(&mut self, first: usize) -> Result<usize, Halt<H::Error>> {
        let (program, binding) = (self.program, self.binding);
        let mut held_bytes = 0;
        let joins = |step: &&ProgramStep| {
            let allocated =
                step.first_used.iter().filter(|it| program.homes[**it] == Home::Allocated);
            let released = step.last_used.iter().filter(|it| program.homes[**it] != Home::Arena);
            held_bytes = allocated
                .chain(released)
                .map(|it| binding.bytes[*it])
                .fold(held_bytes, usize::saturating_add);
            matches!(step.action, Action::Kernel { .. } | Action::Routine { .. })
                && held_bytes <= MOST_HELD_BYTES
        };
        let count = program.steps[first..].iter().take_while(joins).count();
        if count < FEWEST_STEPS_TOGETHER {
            return Ok(0);
        }
        let steps = &program.steps[first..first + count];
        steps.iter().try_for_each(|step| self.place(step))?;
        self.host.run_together(|threads| {
            steps.iter().zip(first..).try_for_each(|(step, index)| {
                self.prefetch_after(index);
                // SAFETY: the caller's promise.
                unsafe { self.act(&step.action, threads) }
            })
        })?;
        steps.iter().for_each(|step| self.release(step));
        Ok(count)
    }

    unsafe fn step(
        &mut self,
        step: &'a ProgramStep,
        threads: &dyn Threads,
    ) -> Result<(), Halt<H::Error>> {
        if !self.pending.is_empty() {
            let used = step.action.buffers();
            self.wait(|collective| {
                collective.written.iter().any(|buffer| used.contains(buffer))
                    || collective
                        .action
                        .buffers()
                        .iter()
                        .any(|buffer| step.written.contains(buffer))
            })?;
        }
        self.place(step)?;
        // SAFETY: the caller's promise.
        unsafe { self.act(&step.action, threads) }?;
        match &step.action {
            Action::Call { op, .. } if op.is_collective() => self.pending.push(step),
            _ => self.release(step),
        }
        Ok(())
    }

    /// Finds memory for the buffers that the step is the first to use.
    fn place(&mut self, step: &ProgramStep) -> Result<(), H::Error> {
        for &buffer in &step.first_used {
            match self.program.homes[buffer] {
                Home::Arena => {
                    self.data[buffer.index()] =
                        self.arena_data.wrapping_add(self.binding.offsets[buffer])
                }
                Home::Allocated => self.allocate(buffer)?,
                Home::Given => {}
            }
        }
        Ok(())
    }

    unsafe fn act(&mut self, action: &Action, threads: &dyn Threads) -> Result<(), Halt<H::Error>> {
        let symbols = &self.binding.symbols[..];
        match action {
            Action::Kernel { code, arguments, .. } => {
                // SAFETY: each argument is live, and has the layout that the kernel was made for.
                if !unsafe { code.run(&self.arrays(arguments), symbols, threads) } {
                    return Err(Halt::Check);
                }
            }
            Action::Launch { index, arguments, sizes, programs, .. } => {
                let sizes: PerBuffer<_> = sizes.iter().map(|size| size.eval(symbols)).collect();
                if let programs @ 1.. = programs.eval(symbols) {
                    let owner = |(buffer, _): &(Buffer, _)| self.owners[buffer.index()].as_ref();
                    self.host.launch(&Launch {
                        index: *index,
                        programs,
                        arrays: &self.arrays(arguments),
                        owners: &arguments.iter().map(owner).collect::<PerBuffer<_>>(),
                        sizes: &sizes,
                        symbols,
                    })?;
                }
            }
            Action::Routine { routine, arguments, epilogues: [None, None], .. } => {
                // SAFETY: as for a kernel.
                unsafe { routine.run(&self.arrays(arguments), symbols, threads, [None; 2]) }
            }
            Action::Routine { routine, arguments, epilogues, .. } => {
                let [first, second] = epilogues
                    .each_ref()
                    .map(|it| self.arrays(it.as_ref().map_or(&[], |it| &it.arguments)));
                let (tensors, epilogues) =
                    (self.arrays(arguments), (epilogues, [&*first, &*second]));
                // SAFETY: as for a kernel.
                unsafe { run_routine(&**routine, &tensors, epilogues, symbols, threads) }
            }
            Action::Call { index, args, results, .. } => {
                let mut operand = |window: &Window| Operand {
                    owner: self.owners[window.buffer.index()].as_ref().or(self.arena.as_ref()),
                    data: self.address(window),
                    layout: Layout::of(&window.meta, symbols),
                };
                let args: Vec<_> = args.iter().map(|arg| arg.map(&mut operand)).collect();
                let layouts: Vec<_> =
                    results.iter().map(|result| Some(self.layout((*result)?))).collect();
                let tensors = self.host.call(*index, &args, symbols, &layouts)?;
                drop(args);
                for (buffer, tensor) in
                    results.iter().zip(tensors).filter_map(|(buffer, tensor)| buffer.zip(tensor))
                {
                    self.hold(buffer, tensor);
                }
            }
        }
        Ok(())
    }
}
