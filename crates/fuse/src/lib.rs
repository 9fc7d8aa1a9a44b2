//! Groups a graph of primitives into loop kernels.
//!
//! | module | its step |
//! |---|---|
//! | `plan`, `demand` | choose the values that are stored, by the cost of computing them again |
//! | `lifetimes` | stores more of them, where inlining would keep their operands alive |
//! | `expand`, `inline` | give each stored value loop nests, with all else inlined through views and pieces |
//! | `in_place` | lets updates and writes to inputs share memory with what they replace |
//! | `order` | finds the dependencies, and an order that keeps few buffers alive |
//! | `group` | merges nests that walk a buffer alike |
//! | `memory` | holds the order and the merges to the peak memory of the program's own order |
//! | `columns` | lets sums down columns join a kernel over rows, on a CPU |
//! | `emit` | writes each group as a kernel |
//! | `epilogue` | finds the kernel that a matrix routine can run on each block of its result |
//!
//! These passes work on a list of tasks (`task`). A task is a foreign call or some loop nests
//! (`nest`), whose addresses are affine (`index`).

mod columns;
mod demand;
mod emit;
pub mod epilogue;
mod expand;
mod group;
mod in_place;
mod index;
mod inline;
mod lifetimes;
mod memory;
mod nest;
mod order;
mod plan;
mod task;
mod unfused;

use cranelift_entity::SecondaryMap;
use firesteel_ir::schedule::{Buffer, Schedule, ScheduleStep, Work};
use firesteel_ir::{Fault, Graph};

pub use unfused::unfused;

use crate::inline::buffer_of;
use crate::memory::LiveBytes;
use crate::task::{Action, Buffers, Task, Tasks, Uses};

/// The kind of processor that a Schedule is made for.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Cpu,
    /// A launch costs more than arithmetic does, and threads cannot add to partial sums in turn.
    Gpu {
        /// A second pass over a row is cheap only up to this length.
        longest_row_bytes: i64,
    },
}

pub fn schedule(graph: &Graph) -> Result<Schedule, Fault> {
    schedule_for(graph, Target::Cpu)
}

pub fn schedule_for(graph: &Graph, target: Target) -> Result<Schedule, Fault> {
    graph.verify_after("partitioning")?;
    let shapes = &graph.shapes;
    let inputs: Vec<Buffer> = graph.inputs.iter().copied().map(buffer_of).collect();
    let mut outputs: Vec<Buffer> = graph.outputs.iter().copied().map(buffer_of).collect();
    if let Some(output) = graph.outputs.iter().find(|&&output| graph.base(output) != output) {
        return Err(Fault(format!("output {output} is a view")));
    }

    let mut tasks = expand::tasks(graph, plan::plan(graph, target));
    in_place::reuse_dead_buffers(&mut tasks, &inputs, &mut outputs);
    let mut before = in_place::write_inputs_directly(&mut tasks, &restorable(graph));
    let own_order = order::own_order(&before);
    // In a whole step, eager adds each gradient to its sum as soon as it has been computed.
    let early_order = order::free_memory_early(shapes, &tasks, &before, &own_order, &inputs);
    let mut live = LiveBytes::new(shapes, &tasks, &inputs, &outputs, [&own_order, &early_order]);
    let order = live.choose(early_order, own_order);
    let delayed = order::delay_costly_tasks(shapes, &tasks, &before, &order);
    let mut order = live.choose(order, delayed);
    group::group(shapes, target, &mut tasks, &mut before, &mut order, &mut live);
    let hoisted = order::hoist_cheap_tasks(shapes, &tasks, &before, &order, &inputs);
    let order = live.choose(order, hoisted);

    let Tasks { mut list, mut buffers, .. } = tasks;
    let mut steps = Vec::new();
    for id in order {
        let actions = match std::mem::take(&mut list[id].action) {
            Action::Kernel(nests) => {
                columns::kernels(&mut buffers, nests).into_iter().map(Action::Kernel).collect()
            }
            action => vec![action],
        };
        steps.extend(
            actions.into_iter().map(|action| Task { action, origin: list[id].origin.clone() }),
        );
    }
    in_place::overwrite_dead_operands(shapes, &mut steps, &mut buffers, &inputs, &mut outputs);

    let schedule = assemble(graph, steps, &buffers, &inputs, &outputs);
    tracing::debug!(target: "schedule", "{schedule}");
    Ok(schedule)
}

fn restorable(graph: &Graph) -> Vec<Buffer> {
    graph.restorable.iter().map(|&position| buffer_of(graph.inputs[position])).collect()
}

/// Lists the tasks as steps, over buffers that are numbered as they appear.
fn assemble(
    graph: &Graph,
    steps: Vec<Task>,
    buffers: &Buffers,
    inputs: &[Buffer],
    outputs: &[Buffer],
) -> Schedule {
    let Uses { readers, mut writers } = Uses::new(&steps);
    inputs.iter().chain(outputs).for_each(|&buffer| writers[buffer].push(usize::MAX));

    let mut schedule = Schedule { shapes: graph.shapes.clone(), ..Schedule::default() };
    let mut numbers = SecondaryMap::<Buffer, Option<Buffer>>::new();
    let mut number = |old: Buffer| {
        *numbers[old].get_or_insert_with(|| schedule.buffers.push(buffers[old].clone()))
    };
    schedule.inputs = inputs.iter().copied().map(&mut number).collect();
    schedule.restorable = restorable(graph).into_iter().map(&mut number).collect();
    for (id, mut task) in steps.into_iter().enumerate() {
        if let Action::Call { .. } = task.action {
            task.rename(&mut number);
        }
        let work = match task.action {
            Action::Nothing => continue,
            Action::Call { op, args, results } => Work::Call { op, args, results },
            Action::Kernel(nests) => {
                let is_private =
                    |buffer| readers[buffer].iter().chain(&writers[buffer]).all(|&user| user == id);
                let (kernel, arguments) = emit::kernel(&graph.shapes, buffers, nests, is_private);
                let arguments =
                    arguments.into_iter().map(|(buffer, start)| (number(buffer), start)).collect();
                Work::Kernel { kernel, arguments }
            }
        };
        schedule.steps.push(ScheduleStep { work, origin: task.origin });
    }
    schedule.outputs = outputs.iter().copied().map(number).collect();
    schedule
}
