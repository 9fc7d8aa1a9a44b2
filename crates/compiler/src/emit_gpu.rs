//! Turns a Schedule into launches of Triton kernels, which the host compiles.

use std::rc::Rc;
use std::sync::Arc;

use firesteel_gpu::{Argument, Code, Launch, Translation, batch};
use firesteel_ir::events::{Phase, Stage};
use firesteel_ir::kernel::{Kernel, Statement};
use firesteel_ir::schedule::{Buffer, Schedule, Work};
use firesteel_ir::{Arg, DType, Origin, Shapes, Size, TensorMeta, walk};
use firesteel_runtime::{Action, Intermediates, ProgramBuilder};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Emitted;
use crate::kernels::kernel_name;

/// What the host of a Program for a GPU must know.
pub struct GpuRequirements {
    /// In the order of the indices that [`firesteel_runtime::Host::launch`] is given.
    pub kernels: Vec<GpuKernel>,
    /// For each input, whether the Program stores to it.
    pub written: Vec<bool>,
    /// Why the Program cannot be recorded as a CUDA graph, if there is a reason.
    pub obstacle: Option<String>,
}

pub struct GpuKernel {
    pub code: Code,
    /// The work that it does: several launches if it is a batch. It takes the arrays of each in
    /// turn.
    pub members: Vec<Arc<Launch>>,
}

/// A step of the Program, before launches are joined into batches.
struct Step {
    task: Task,
    written: Vec<Buffer>,
    origin: Origin,
}

enum Task {
    /// Each argument is a buffer and an offset into it, in bytes.
    Launch(Arc<Launch>, Vec<(Buffer, Size)>),
    Call(Action),
}

/// Each input and each result of a call must start at a multiple of [`firesteel_gpu::ALIGNMENT`].
pub fn emit_for_gpu(schedule: Schedule) -> Emitted {
    let _phase = Phase::begin(Stage::Emit, "write Triton source", schedule.steps.len());
    let Schedule { shapes, buffers, inputs, restorable, outputs, steps } = schedule;
    let mut emitter = Emitter {
        shapes: &shapes,
        inputs: inputs.iter().copied().collect(),
        outputs: outputs.iter().copied().collect(),
        program: ProgramBuilder::new(buffers, inputs.clone(), outputs),
        translations: FxHashMap::default(),
        indices: FxHashMap::default(),
        kernels: Vec::new(),
    };
    let mut obstacle = None;
    let mut calls = 0;
    let mut unbatched = Vec::new();
    for step in steps {
        let written = step.work.written();
        match step.work {
            Work::Kernel { kernel, arguments } => {
                unbatched.extend(emitter.launches(kernel, arguments, &step.origin))
            }
            Work::Call { op, args, results } => {
                obstacle = obstacle
                    .or_else(|| firesteel_gpu::graphs::obstacle(&op, args.iter().any(has_number)));
                let task = Task::Call(Action::Call { index: calls, op, args, results });
                unbatched.push(Step { task, written, origin: step.origin });
                calls += 1;
            }
        }
    }
    let stored: FxHashSet<_> = unbatched.iter().flat_map(|step| &step.written).collect();
    let written = inputs.iter().map(|input| stored.contains(input)).collect();

    let described: Vec<_> = unbatched.iter().map(|step| emitter.describe(step)).collect();
    let batches = batch::plan(&described);
    let mut unbatched: Vec<_> = unbatched.into_iter().map(Some).collect();
    for members in batches {
        emitter.push(members.into_iter().filter_map(|index| unbatched[index].take()).collect());
    }
    let Emitter { program, kernels, .. } = emitter;
    let program = program.finish(shapes.conditions(), &restorable, Intermediates::FromHost);
    Emitted { program, new_kernels: 0, gpu: Some(GpuRequirements { kernels, written, obstacle }) }
}

struct Emitter<'a> {
    shapes: &'a Shapes,
    inputs: FxHashSet<Buffer>,
    outputs: FxHashSet<Buffer>,
    program: ProgramBuilder,
    translations: FxHashMap<(Kernel, Vec<Argument>), Rc<Translation>>,
    /// The position in `kernels` of each function, with its sizes and its number of programs.
    indices: FxHashMap<(Code, Vec<Size>, Size), usize>,
    kernels: Vec<GpuKernel>,
}

impl Emitter<'_> {
    fn launches(
        &mut self,
        kernel: Kernel,
        arguments: Vec<(Buffer, Size)>,
        origin: &Origin,
    ) -> Vec<Step> {
        let Emitter { shapes, program, translations, .. } = self;
        let mut arrays = program.in_bytes(arguments);
        let argument = |(buffer, start): &(Buffer, Size)| Argument {
            span: program.buffers[*buffer].span(),
            is_aligned: firesteel_gpu::is_aligned(start, shapes),
        };
        let translation = translations.entry((kernel, arrays.iter().map(argument).collect()));
        let translation = translation.or_insert_with_key(|(kernel, arguments)| {
            Rc::new(firesteel_gpu::translate(kernel, &kernel_name(kernel), arguments, shapes))
        });
        for bytes in &translation.temporaries {
            let meta = TensorMeta::contiguous(DType::U8, std::slice::from_ref(bytes));
            arrays.push((program.buffers.push(meta), Size::ZERO));
        }
        let step = |launch: &Arc<Launch>| {
            let arguments: Vec<_> = launch.arrays.iter().map(|&at| arrays[at].clone()).collect();
            let stored = walk::stored(&launch.nest.kernel.body);
            let pairs = launch.parameters.iter().zip(&arguments);
            let written = pairs.filter(|(array, _)| stored.contains(array));
            let written = written.map(|(_, (buffer, _))| *buffer).collect();
            Step { task: Task::Launch(launch.clone(), arguments), written, origin: origin.clone() }
        };
        translation.launches.iter().map(step).collect()
    }

    fn describe<'s>(&self, step: &'s Step) -> batch::Step<'s> {
        let written = step.written.clone();
        let writes_input = written.iter().any(|buffer| self.inputs.contains(buffer));
        let (launch, arguments) = match &step.task {
            Task::Launch(launch, arguments) => (launch, arguments),
            Task::Call(call) => {
                let has_effect = matches!(call, Action::Call { op, .. } if op.effect.is_some());
                let is_irrevocable = writes_input || has_effect;
                let touched = call.buffers();
                return batch::Step { touched, written, is_irrevocable, ..Default::default() };
            }
        };
        let touched: Vec<_> = arguments.iter().map(|(buffer, _)| *buffer).collect();
        let bytes = |buffer: &Buffer| self.program.buffers[*buffer].bytes(self.shapes);
        let is_intermediate =
            |buffer: &&Buffer| !self.inputs.contains(buffer) && !self.outputs.contains(buffer);
        let mut may_fail = false;
        walk::visit(&launch.nest.kernel.body, &mut |statement| {
            may_fail |= matches!(statement, Statement::Check(_))
        });
        batch::Step {
            template: launch.member.as_ref().map(|member| &member.template),
            stored_bytes: written.iter().map(bytes).sum(),
            held_bytes: touched.iter().filter(is_intermediate).map(bytes).sum(),
            is_irrevocable: writes_input,
            touched,
            written,
            may_fail,
        }
    }

    /// Appends one call, one launch, or a batch of launches.
    fn push(&mut self, steps: Vec<Step>) {
        let origin = steps[0].origin.clone();
        let mut members = Vec::new();
        let mut arguments = Vec::new();
        let mut written = Vec::new();
        for step in steps {
            match step.task {
                Task::Call(call) => return self.program.push(call, step.written, origin),
                Task::Launch(launch, own) => {
                    members.push(launch);
                    arguments.extend(own);
                    written.extend(step.written);
                }
            }
        }
        let (code, sizes, programs) = match &members[..] {
            [only] => (only.code.clone(), only.sizes.clone(), only.programs.clone()),
            _ => {
                let members: Vec<_> = members.iter().filter_map(|it| it.member.as_ref()).collect();
                let (code, programs) = batch::write(&members);
                (code, Vec::new(), programs.into())
            }
        };
        let name = Arc::from(&*code.name);
        let index = self.indices.entry((code, sizes.clone(), programs.clone()));
        let index = *index.or_insert_with_key(|(code, ..)| {
            self.kernels.push(GpuKernel { code: code.clone(), members });
            self.kernels.len() - 1
        });
        let action = Action::Launch { index, name, arguments, sizes, programs };
        self.program.push(action, written, origin);
    }
}

fn has_number<T>(arg: &Arg<T>) -> bool {
    match arg {
        Arg::List(items) => items.iter().any(has_number),
        _ => matches!(arg, Arg::Number(_)),
    }
}
