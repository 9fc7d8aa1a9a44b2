//! Turns a Schedule into machine code, and into calls of our matrix routines or of the host's
//! operators.

use std::collections::VecDeque;

use cranelift_entity::SecondaryMap;
use firesteel_cpu::{BlockCode, Target};
use firesteel_fuse::epilogue::{self, Candidate};
use firesteel_ir::events::{Phase, Stage};
use firesteel_ir::schedule::{Buffer, Schedule, ScheduleStep, Window, Work};
use firesteel_ir::{Arg, Fault, Origin, PACKED_CONVOLUTION, Shapes, Size, TensorMeta};
use firesteel_matrix::Routine;
use firesteel_runtime::{Action, Epilogue, Intermediates, ProgramBuilder, windows};

use crate::Emitted;
use crate::kernels::{EPILOGUES, KERNELS};

/// [`firesteel_matrix::find`], or a function like it.
pub type FindRoutine<'a> = dyn Fn(&str, &[Arg<TensorMeta>], &[Option<TensorMeta>], &Shapes) -> Option<Box<dyn Routine>>
    + 'a;

struct Emitter {
    program: ProgramBuilder,
    shapes: Shapes,
    /// The steps that have not been emitted yet.
    steps: VecDeque<ScheduleStep>,
    /// How many steps use each buffer. Being an input or an output counts as one more.
    users: SecondaryMap<Buffer, usize>,
    new_kernels: usize,
}

/// A call that one of our routines runs.
struct Claimed {
    routine: Box<dyn Routine>,
    name: String,
    args: Vec<Arg<Window>>,
    results: Vec<Option<Buffer>>,
    epilogues: [Option<Epilogue>; 2],
    written: Vec<Buffer>,
}

/// Compiles a Schedule for the CPU. A call goes to our own matrix routine if `find` gives one, and
/// otherwise to the host.
pub fn emit_for_cpu(schedule: Schedule, find: &FindRoutine) -> Result<Emitted, Fault> {
    let _phase = Phase::begin(Stage::Emit, "emit", schedule.steps.len());
    let Schedule { shapes, buffers, inputs, restorable, outputs, steps } = schedule;
    let mut users = SecondaryMap::new();
    let used = steps.iter().map(|step| step.work.buffers());
    for mut buffers in used.chain([inputs.clone(), outputs.clone()]) {
        buffers.sort_unstable();
        buffers.dedup();
        buffers.into_iter().for_each(|buffer| users[buffer] += 1);
    }
    let program = ProgramBuilder::new(buffers, inputs, outputs);
    let mut emitter = Emitter { program, shapes, steps: steps.into(), users, new_kernels: 0 };
    let mut calls = 0;
    while let Some(step) = emitter.steps.pop_front() {
        let Work::Call { op, args, results } = &step.work else {
            emitter.push_kernel(step)?;
            continue;
        };
        // The host cannot run our own operators, whatever `find` would leave to it.
        let find = if op.is_ours() { &firesteel_matrix::find_standalone } else { find };
        let (arg_metas, result_metas) = emitter.metas(args, results);
        let (args, results, written) = (args.clone(), results.clone(), step.work.written());
        let Some(routine) = find(&op.name, &arg_metas, &result_metas, &emitter.shapes) else {
            let action = Action::Call { index: calls, op: op.clone(), args, results };
            emitter.program.push(action, written, step.origin);
            calls += 1;
            continue;
        };
        let name = op.name.replacen("aten::", "firesteel::", 1);
        let epilogues = [None, None];
        let mut claimed = Claimed { routine, name, args, results, epilogues, written };
        let epilogue = emitter.find_epilogue(&step.work, 0);
        let may_pair = epilogue.as_ref().is_none_or(|it| it.ignores_rows);
        epilogue.map_or(Ok(()), |found| emitter.fuse(&mut claimed, found))?;
        if let (true, PACKED_CONVOLUTION, [Some(layout)]) = (may_pair, &*op.name, &result_metas[..])
        {
            emitter.pair(&mut claimed, layout.clone())?;
        }
        emitter.push_routine(claimed, step.origin);
    }
    let program =
        emitter.program.finish(emitter.shapes.conditions(), &restorable, Intermediates::InArena);
    Ok(Emitted { program, new_kernels: emitter.new_kernels, gpu: None })
}

impl Emitter {
    fn push_kernel(&mut self, step: ScheduleStep) -> Result<(), Fault> {
        let written = step.work.written();
        let Work::Kernel { kernel, arguments } = step.work else {
            unreachable!("calls are pushed on their own")
        };
        let (code, name) = KERNELS.get(&kernel, || {
            self.new_kernels += 1;
            firesteel_cpu::compile(&kernel, self.shapes.hints(), Target::detect())
        })?;
        let arguments = self.program.in_bytes(arguments);
        self.program.push(Action::Kernel { code, name, arguments }, written, step.origin);
        Ok(())
    }

    fn push_routine(&mut self, claimed: Claimed, origin: Origin) {
        let Claimed { routine, name, args, results, epilogues, written } = claimed;
        let start =
            |it: Window| (it.buffer, Size::from(it.meta.dtype.bytes() as i64) * &it.meta.offset);
        let results = results.into_iter().flatten().map(|buffer| (buffer, Size::ZERO));
        let arguments = windows(&args).into_iter().map(start).chain(results).collect();
        let action = Action::Routine { routine, name: name.into(), arguments, epilogues };
        self.program.push(action, written, origin);
    }

    fn metas(
        &self,
        args: &[Arg<Window>],
        results: &[Option<Buffer>],
    ) -> (Vec<Arg<TensorMeta>>, Vec<Option<TensorMeta>>) {
        (
            args.iter().map(|arg| arg.map(&mut |window| window.meta.clone())).collect(),
            results.iter().map(|it| Some(self.program.buffers[(*it)?].clone())).collect(),
        )
    }

    /// Whether only the step that makes the buffer and one other use it.
    fn has_one_reader(&self, buffer: Buffer) -> bool {
        self.users[buffer] == 2
    }

    /// The epilogue of `call` among the remaining steps, from `first` on.
    fn find_epilogue(&mut self, call: &Work, first: usize) -> Option<Candidate> {
        self.steps.make_contiguous();
        let later = &self.steps.as_slices().0[first..];
        let has_one_reader = |buffer| self.has_one_reader(buffer);
        epilogue::find(
            call,
            later,
            &self.program.buffers,
            firesteel_matrix::row_length,
            has_one_reader,
        )
    }

    /// Emits the steps before an epilogue, and gives that to the routine.
    fn fuse(&mut self, claimed: &mut Claimed, found: Candidate) -> Result<(), Fault> {
        let mut steps: Vec<_> = self.steps.drain(..=found.position).collect();
        let work = steps.pop().expect("the epilogue is among the steps").work;
        steps.into_iter().try_for_each(|step| self.push_kernel(step))?;
        if claimed.results == [Some(found.result)] {
            // The call and its epilogue both used it, and are now one step.
            self.users[found.result] -= 1;
        }
        claimed.results = vec![Some(found.result)];
        claimed.written.extend(work.written());
        let (code, kernel_name) = EPILOGUES.get(&found.kernel, || {
            self.new_kernels += 1;
            BlockCode::new(&found.kernel, Target::detect())
        })?;
        claimed.name = format!("{}_{kernel_name}", claimed.name);
        claimed.epilogues[0] = Some(Epilogue {
            code,
            arguments: self.program.in_bytes(found.arguments),
            row_length: found.row_length,
            companions: found.companions,
        });
        Ok(())
    }

    /// Joins a packed convolution, whose result has this `layout`, with the next step if they make a
    /// [pair](firesteel_matrix::find_pair).
    fn pair(&mut self, first: &mut Claimed, layout: TensorMeta) -> Result<(), Fault> {
        let Some(work) = self.steps.front().map(|step| step.work.clone()) else { return Ok(()) };
        let Work::Call { op, args, results } = &work else { return Ok(()) };
        let Some(between) = first.results[0] else { return Ok(()) };
        let whole = Arg::Tensor(Window { buffer: between, meta: layout });
        let is_read_once = self.has_one_reader(between)
            && work.buffers().iter().filter(|&&buffer| buffer == between).count() == 1;
        if &*op.name != PACKED_CONVOLUTION || args[0] != whole || !is_read_once {
            return Ok(());
        }
        let args = [&first.args[..], args].concat();
        let (arg_metas, result_metas) = self.metas(&args, results);
        let Some(routine) = firesteel_matrix::find_pair(&arg_metas, &result_metas, &self.shapes)
        else {
            return Ok(());
        };
        // The second epilogue, and the steps before it, run before the first convolution has ended.
        let read = windows(&first.args).into_iter().map(|window| window.buffer);
        let others = first.epilogues.iter().flatten().flat_map(|it| &it.arguments).map(|it| it.0);
        let read: Vec<_> = read.chain(others).collect();
        let epilogue = self.find_epilogue(&work, 1).filter(|found| {
            let mut written =
                self.steps.range(1..=1 + found.position).flat_map(|it| it.work.written());
            !written.any(|buffer| read.contains(&buffer))
        });
        self.steps.pop_front();
        first.routine = routine;
        first.name += "_depthwise";
        first.args = args;
        first.results.clone_from(results);
        first.written.extend(work.written());
        let [of_intermediate, _] = std::mem::take(&mut first.epilogues);
        first.epilogues = [None, of_intermediate];
        epilogue.map_or(Ok(()), |found| self.fuse(first, found))
    }
}
