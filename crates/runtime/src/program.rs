//! The Program: steps that are ready to run, with each buffer's lifetime and the source of its
//! memory.

use std::sync::{Arc, Mutex, PoisonError};

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use firesteel_cpu::Code;
use firesteel_ir::machine::prefetch_value;
use firesteel_ir::schedule::{Buffer, Window};
use firesteel_ir::{Arg, Condition, Foreign, Origin, Size, TensorMeta};
use firesteel_matrix::Routine;
use smallvec::SmallVec;

use crate::Layout;
use crate::epilogue::Epilogue;
use crate::memory::Binding;

pub struct Program {
    pub(crate) buffers: PrimaryMap<Buffer, TensorMeta>,
    pub(crate) homes: SecondaryMap<Buffer, Home>,
    /// The size of each buffer whose layout has no symbols.
    pub(crate) fixed_bytes: PrimaryMap<Buffer, Option<usize>>,
    pub(crate) inputs: Vec<Buffer>,
    pub(crate) outputs: Vec<Buffer>,
    pub(crate) steps: Vec<ProgramStep>,
    /// The first step that stores to an input which the caller cannot restore.
    pub(crate) first_write: usize,
    conditions: Vec<Condition>,
    /// The most recent memory plan, cached because calls tend to repeat their sizes.
    last_binding: Mutex<Option<Arc<Binding>>>,
}

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Home {
    #[default]
    Arena,
    /// From the caller, or from the foreign operator that computes it.
    Given,
    /// From the host, because the buffer outlives the run, a custom operator sees it, or the
    /// Program uses no arena.
    Allocated,
}

pub(crate) struct ProgramStep {
    pub action: Action,
    /// The buffers that this step is the first to use.
    pub first_used: SmallVec<[Buffer; 6]>,
    /// The buffers that this step is the last to use, apart from outputs.
    pub last_used: SmallVec<[Buffer; 6]>,
    pub written: Vec<Buffer>,
    pub origin: Origin,
}

pub enum Action {
    /// A CPU kernel. Each argument is a buffer and an offset into it, in bytes.
    Kernel {
        code: Arc<Code>,
        name: Arc<str>,
        arguments: Vec<(Buffer, Size)>,
    },
    /// A GPU kernel, which the host launches. It takes `arguments` as `Kernel` does, then `sizes`.
    Launch {
        index: usize,
        name: Arc<str>,
        arguments: Vec<(Buffer, Size)>,
        sizes: Vec<Size>,
        programs: Size,
    },
    Routine {
        routine: Box<dyn Routine>,
        name: Arc<str>,
        arguments: Vec<(Buffer, Size)>,
        /// See [`firesteel_matrix::Epilogues`].
        epilogues: [Option<Epilogue>; 2],
    },
    Call {
        index: usize,
        op: Foreign,
        args: Vec<Arg<Window>>,
        results: Vec<Option<Buffer>>,
    },
}

impl Action {
    pub fn buffers(&self) -> Vec<Buffer> {
        match self {
            Action::Kernel { arguments, .. } | Action::Launch { arguments, .. } => {
                arguments.iter().map(|(buffer, _)| *buffer).collect()
            }
            Action::Routine { arguments, epilogues, .. } => {
                let others = epilogues.iter().flatten().flat_map(|epilogue| &epilogue.arguments);
                arguments.iter().chain(others).map(|(buffer, _)| *buffer).collect()
            }
            Action::Call { args, results, .. } => windows(args)
                .iter()
                .map(|window| window.buffer)
                .chain(results.iter().flatten().copied())
                .collect(),
        }
    }

    /// Prefetches what describes the action. One run of a large model evicts all that from the
    /// caches, and its many small steps would wait for each line in turn.
    pub(crate) fn prefetch(&self) {
        match self {
            Action::Kernel { arguments, .. } => prefetch_value(&arguments[..]),
            Action::Routine { routine, arguments, epilogues, .. } => {
                prefetch_value(&**routine);
                prefetch_value(&arguments[..]);
                epilogues
                    .iter()
                    .flatten()
                    .for_each(|epilogue| prefetch_value(&epilogue.arguments[..]));
            }
            Action::Launch { .. } | Action::Call { .. } => {}
        }
    }
}

pub fn windows(args: &[Arg<Window>]) -> Vec<Window> {
    let mut windows = Vec::new();
    args.iter().for_each(|arg| arg.visit(&mut |window| windows.push(window.clone())));
    windows
}

/// Collects the steps of a Program, in order.
pub struct ProgramBuilder {
    pub buffers: PrimaryMap<Buffer, TensorMeta>,
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
    steps: Vec<ProgramStep>,
}

/// Where the buffers live that neither the caller nor a foreign operator provides.
#[derive(Clone, Copy, PartialEq)]
pub enum Intermediates {
    InArena,
    /// Each buffer comes from the host, whose allocator knows when a device is done with it.
    FromHost,
}

impl ProgramBuilder {
    pub fn new(
        buffers: PrimaryMap<Buffer, TensorMeta>,
        inputs: Vec<Buffer>,
        outputs: Vec<Buffer>,
    ) -> Self {
        ProgramBuilder { buffers, inputs, outputs, steps: Vec::new() }
    }

    /// Turns the starts of a kernel's arguments from elements into bytes.
    pub fn in_bytes(&self, arguments: Vec<(Buffer, Size)>) -> Vec<(Buffer, Size)> {
        let in_bytes = |(buffer, start)| {
            (buffer, Size::from(self.buffers[buffer].dtype.bytes() as i64) * &start)
        };
        arguments.into_iter().map(in_bytes).collect()
    }

    pub fn push(&mut self, action: Action, written: Vec<Buffer>, origin: Origin) {
        self.steps.push(ProgramStep {
            action,
            first_used: SmallVec::new(),
            last_used: SmallVec::new(),
            written,
            origin,
        });
    }

    /// The caller can take back stores to the `restorable` inputs.
    pub fn finish(
        self,
        conditions: Vec<Condition>,
        restorable: &[Buffer],
        intermediates: Intermediates,
    ) -> Program {
        let ProgramBuilder { buffers, inputs, outputs, steps } = self;
        let mut input_set = EntitySet::new();
        input_set.extend(inputs.iter().copied().filter(|input| !restorable.contains(input)));
        let writes_input =
            |step: &ProgramStep| step.written.iter().any(|&buffer| input_set.contains(buffer));
        let first_write = steps.iter().position(writes_input).unwrap_or(usize::MAX);
        let home =
            if intermediates == Intermediates::InArena { Home::Arena } else { Home::Allocated };
        let homes = SecondaryMap::with_default(home);
        let last_binding = Mutex::default();
        let fixed_bytes = buffers.values().map(|meta| {
            let is_fixed = meta.sizes.iter().chain(&meta.strides).all(|it| it.as_const().is_some());
            is_fixed.then(|| Layout::of(meta, &[]).bytes())
        });
        let mut program = Program {
            fixed_bytes: fixed_bytes.collect(),
            buffers,
            homes,
            inputs,
            outputs,
            steps,
            first_write,
            conditions,
            last_binding,
        };
        program.choose_homes();
        program.find_lifetimes();
        program
    }
}

impl Program {
    fn choose_homes(&mut self) {
        let calls = || self.steps.iter().map(|step| &step.action);
        for action in calls() {
            if matches!(action, Action::Call { op, .. } if op.is_custom()) {
                action
                    .buffers()
                    .into_iter()
                    .for_each(|buffer| self.homes[buffer] = Home::Allocated);
            }
        }
        self.outputs.iter().for_each(|buffer| self.homes[*buffer] = Home::Allocated);
        self.inputs.iter().for_each(|buffer| self.homes[*buffer] = Home::Given);
        for action in calls() {
            if let Action::Call { results, .. } = action {
                results.iter().flatten().for_each(|buffer| self.homes[*buffer] = Home::Given);
            }
        }
    }

    fn find_lifetimes(&mut self) {
        let mut last = SecondaryMap::<Buffer, Option<usize>>::new();
        for (index, step) in self.steps.iter_mut().enumerate() {
            for buffer in step.action.buffers() {
                if last[buffer].replace(index).is_none() {
                    step.first_used.push(buffer);
                }
            }
        }
        self.outputs.iter().for_each(|buffer| last[*buffer] = None);
        for (buffer, index) in last.iter() {
            index.inspect(|index| self.steps[*index].last_used.push(buffer));
        }
    }

    /// The operators that the host must run, in the order of the indices that [`crate::Host::call`]
    /// is given.
    pub fn foreign_operators(&self) -> impl Iterator<Item = &Foreign> {
        self.steps.iter().filter_map(|step| {
            if let Action::Call { op, .. } = &step.action { Some(op) } else { None }
        })
    }

    /// What the symbols must satisfy: the Schedule's conditions, and those that routines added.
    pub fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    /// The memory plan for these symbol values.
    pub fn bind(&self, symbols: &[i64]) -> Arc<Binding> {
        let mut last = self.last_binding.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|binding| binding.symbols != symbols);
        last.get_or_insert_with(|| Arc::new(Binding::new(self, symbols))).clone()
    }
}
