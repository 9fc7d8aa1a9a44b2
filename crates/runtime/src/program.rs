//! Turns a Schedule into steps that are ready to run.

use std::sync::{Arc, Mutex, PoisonError};

use cranelift_entity::{PrimaryMap, SecondaryMap};
use firesteel_cpu::Code;
use firesteel_ir::events::Phase;
use firesteel_ir::schedule::{self, Buffer, Schedule, Window, Work};
use firesteel_ir::{Arg, Condition, Fault, Foreign, Origin, Shapes, Size, TensorMeta};
use firesteel_matrix::Routine;

use crate::kernels::code_for;
use crate::memory::Binding;

pub struct Program {
    pub(crate) buffers: PrimaryMap<Buffer, TensorMeta>,
    pub(crate) homes: SecondaryMap<Buffer, Home>,
    pub(crate) inputs: Vec<Buffer>,
    pub(crate) outputs: Vec<Buffer>,
    pub(crate) steps: Vec<Step>,
    /// In a Program for a GPU, the first step that stores to an input.
    pub(crate) first_write: usize,
    conditions: Vec<Condition>,
    new_kernels: usize,
    /// Calls tend to repeat their sizes.
    last_binding: Mutex<Option<Arc<Binding>>>,
}

/// [`firesteel_matrix::find`], or a function like it.
pub type FindRoutine<'a> =
    dyn Fn(&str, &[Arg<TensorMeta>], &[Option<TensorMeta>], &Shapes) -> Option<Box<dyn Routine>> + 'a;

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Home {
    #[default]
    Arena,
    /// From the caller, or from the foreign operator that computes it.
    Given,
    /// From the host, because it outlives the run or a user's operator sees it.
    Allocated,
}

pub(crate) struct Step {
    pub action: Action,
    /// The buffers that it is the first to name.
    pub born: Vec<Buffer>,
    /// The buffers that it is the last to name, outputs aside.
    pub dying: Vec<Buffer>,
    pub origin: Origin,
}

pub(crate) enum Action {
    /// Each argument starts this many bytes into its buffer.
    Kernel {
        code: Arc<Code>,
        name: Arc<str>,
        arguments: Vec<(Buffer, Size)>,
    },
    /// A kernel of the host's. Its arguments are as above, and `sizes` follow them.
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
        tensors: Vec<Window>,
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
            Action::Routine { tensors, .. } => tensors.iter().map(|window| window.buffer).collect(),
            Action::Call { args, results, .. } => {
                windows(args).iter().map(|window| window.buffer).chain(results.iter().flatten().copied()).collect()
            }
        }
    }
}

fn windows(args: &[Arg<Window>]) -> Vec<Window> {
    let mut windows = Vec::new();
    args.iter().for_each(|arg| arg.visit(&mut |window| windows.push(window.clone())));
    windows
}

impl Program {
    /// Calls go to the routines that `find` gives, and the rest to the host.
    pub fn new(schedule: Schedule, find: &FindRoutine) -> Result<Self, Fault> {
        let _phase = Phase::begin("emit", "emit", schedule.steps.len());
        let (mut program, shapes, steps) = Program::empty(schedule);
        let mut calls = 0;
        for step in steps {
            let action = match step.work {
                Work::Kernel { kernel, arguments } => {
                    let ((code, name), is_new) = code_for(&kernel, shapes.hints())?;
                    program.new_kernels += usize::from(is_new);
                    Action::Kernel { code, name, arguments: program.in_bytes(arguments) }
                }
                Work::Call { op, args, results } => {
                    program.routine(find, &op, &args, &results, &shapes).unwrap_or_else(|| {
                        calls += 1;
                        Action::Call { index: calls - 1, op, args, results }
                    })
                }
            };
            program.push(action, step.origin);
        }
        Ok(program.finish(&shapes))
    }

    /// A Program with the Schedule's buffers and no steps, and the rest of the Schedule.
    pub(crate) fn empty(schedule: Schedule) -> (Self, Shapes, Vec<schedule::Step>) {
        let Schedule { shapes, buffers, inputs, outputs, steps } = schedule;
        let ((homes, conditions, last_binding), first_write) = (Default::default(), usize::MAX);
        let program = Program {
            buffers,
            homes,
            inputs,
            outputs,
            steps: Vec::new(),
            first_write,
            conditions,
            new_kernels: 0,
            last_binding,
        };
        (program, shapes, steps)
    }

    pub(crate) fn in_bytes(&self, arguments: Vec<(Buffer, Size)>) -> Vec<(Buffer, Size)> {
        let in_bytes = |(buffer, start)| (buffer, Size::from(self.buffers[buffer].dtype.bytes() as i64) * &start);
        arguments.into_iter().map(in_bytes).collect()
    }

    pub(crate) fn push(&mut self, action: Action, origin: Origin) {
        self.steps.push(Step { action, born: Vec::new(), dying: Vec::new(), origin });
    }

    pub(crate) fn finish(mut self, shapes: &Shapes) -> Self {
        self.conditions = shapes.conditions();
        self.choose_homes();
        self.find_lifetimes();
        self
    }

    fn routine(
        &self,
        find: &FindRoutine,
        op: &Foreign,
        args: &[Arg<Window>],
        results: &[Option<Buffer>],
        shapes: &Shapes,
    ) -> Option<Action> {
        let arg_metas: Vec<_> = args.iter().map(|arg| arg.map(&mut |window| window.meta.clone())).collect();
        let result_metas: Vec<_> = results.iter().map(|result| Some(self.buffers[(*result)?].clone())).collect();
        let routine = find(&op.name, &arg_metas, &result_metas, shapes)?;
        let results = results.iter().flatten().map(|&buffer| Window { buffer, meta: self.buffers[buffer].clone() });
        let tensors = windows(args).into_iter().chain(results).collect();
        Some(Action::Routine { routine, name: op.name.clone(), tensors })
    }

    fn choose_homes(&mut self) {
        let calls = || self.steps.iter().map(|step| &step.action);
        for action in calls() {
            if matches!(action, Action::Call { op, .. } if !op.name.starts_with("aten::")) {
                action.buffers().into_iter().for_each(|buffer| self.homes[buffer] = Home::Allocated);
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
                    step.born.push(buffer);
                }
            }
        }
        self.outputs.iter().for_each(|buffer| last[*buffer] = None);
        for (buffer, index) in last.iter() {
            index.inspect(|index| self.steps[*index].dying.push(buffer));
        }
    }

    /// The operators that the host must run, in the order of the indices that [`crate::Host::call`] is given.
    pub fn foreign_operators(&self) -> impl Iterator<Item = &Foreign> {
        self.steps.iter().filter_map(|step| if let Action::Call { op, .. } = &step.action { Some(op) } else { None })
    }

    /// What the symbols must satisfy: the Schedule's conditions, and those that routines added.
    pub fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    /// How many of its kernels no earlier Program had.
    pub fn new_kernels(&self) -> usize {
        self.new_kernels
    }

    pub fn bind(&self, symbols: &[i64]) -> Arc<Binding> {
        let mut last = self.last_binding.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|binding| binding.symbols != symbols);
        last.get_or_insert_with(|| Arc::new(Binding::new(self, symbols))).clone()
    }
}
