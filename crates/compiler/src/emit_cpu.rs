//! Turns a Schedule into machine code, and into calls of our matrix routines or of the host's
//! operators.

use std::collections::VecDeque;

use firesteel_cpu::{BlockCode, Target};
use firesteel_fuse::epilogue::{self, Candidate};
use firesteel_ir::events::{Phase, Stage};
use firesteel_ir::schedule::{Buffer, Schedule, ScheduleStep, Window, Work};
use firesteel_ir::{Arg, Fault, Foreign, NARROW_PRODUCT, Shapes, Size, TensorMeta};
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
    new_kernels: usize,
}

/// Compiles a Schedule for the CPU. A call goes to our own matrix routine if `find` gives one, and
/// otherwise to the host.
pub fn emit_for_cpu(schedule: Schedule, find: &FindRoutine) -> Result<Emitted, Fault> {
    let _phase = Phase::begin(Stage::Emit, "emit", schedule.steps.len());
    let Schedule { shapes, buffers, inputs, restorable, outputs, steps } = schedule;
    let mut emitter =
        Emitter { program: ProgramBuilder::new(buffers, inputs, outputs), shapes, new_kernels: 0 };
    let mut steps = VecDeque::from(steps);
    let mut calls = 0;
    while let Some(step) = steps.pop_front() {
        let Work::Call { op, args, results } = &step.work else {
            emitter.push_kernel(step)?;
            continue;
        };
        let mut written = step.work.written();
        let action = if let Some((routine, tensors)) = emitter.routine(find, op, args, results) {
            let mut name = op.name.replacen("aten::", "firesteel::", 1);
            let mut epilogue = None;
            let later = steps.make_contiguous();
            if let Some(found) = epilogue::find(
                &step.work,
                later,
                &emitter.program.buffers,
                firesteel_matrix::row_length,
            ) {
                steps.drain(..found.position).try_for_each(|step| emitter.push_kernel(step))?;
                let fused = steps.pop_front().expect("the epilogue is among the steps").work;
                written.extend(fused.written());
                epilogue = Some(emitter.epilogue(found, fused, &mut name)?);
            }
            let start = |it: &Window| {
                (it.buffer, Size::from(it.meta.dtype.bytes() as i64) * &it.meta.offset)
            };
            let arguments = tensors.iter().map(start).collect();
            Action::Routine { routine, name: name.into(), arguments, epilogue }
        } else {
            calls += 1;
            Action::Call {
                index: calls - 1,
                op: op.clone(),
                args: args.clone(),
                results: results.clone(),
            }
        };
        emitter.program.push(action, written, step.origin);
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

    /// Compiles an epilogue, and appends its kernel's name to the routine's `name`.
    fn epilogue(
        &mut self,
        found: Candidate,
        work: Work,
        name: &mut String,
    ) -> Result<Epilogue, Fault> {
        let Work::Kernel { arguments, .. } = work else {
            unreachable!("only a kernel is an epilogue")
        };
        let (code, kernel_name) = EPILOGUES.get(&found.kernel, || {
            self.new_kernels += 1;
            BlockCode::new(&found.kernel, Target::detect())
        })?;
        *name = format!("{name}_{kernel_name}");
        Ok(Epilogue {
            code,
            arguments: self.program.in_bytes(arguments),
            row_length: found.row_length,
            companions: found.companions,
        })
    }

    /// Our own routine for a call, if there is one, and its tensors: the arguments, then the
    /// results.
    fn routine(
        &self,
        find: &FindRoutine,
        op: &Foreign,
        args: &[Arg<Window>],
        results: &[Option<Buffer>],
    ) -> Option<(Box<dyn Routine>, Vec<Window>)> {
        let buffers = &self.program.buffers;
        let arg_metas: Vec<_> =
            args.iter().map(|arg| arg.map(&mut |window| window.meta.clone())).collect();
        let result_metas: Vec<_> =
            results.iter().map(|result| Some(buffers[(*result)?].clone())).collect();
        // The host cannot run this call, whatever `find` would leave to it.
        let is_ours = &*op.name == NARROW_PRODUCT;
        let find = if is_ours { &firesteel_matrix::find_standalone } else { find };
        let routine = find(&op.name, &arg_metas, &result_metas, &self.shapes)?;
        let results = results
            .iter()
            .flatten()
            .map(|&buffer| Window { buffer, meta: buffers[buffer].clone() });
        Some((routine, windows(args).into_iter().chain(results).collect()))
    }
}
