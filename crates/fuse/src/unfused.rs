//! The Schedule that generates no code: one foreign call for each node of a functional Graph.

use cranelift_entity::SecondaryMap;
use firesteel_ir::schedule::{Buffer, Schedule, ScheduleStep, Window, Work};
use firesteel_ir::{Arg, Fault, Foreign, Graph, Node, Op, Origin, Size, TensorMeta, Value};

/// Schedules a Graph that has not been decomposed, without fusion.
pub fn unfused(graph: &Graph) -> Result<Schedule, Fault> {
    graph.verify_after("lowering and partitioning")?;
    let schedule = Schedule { shapes: graph.shapes.clone(), ..Schedule::default() };
    let mut builder = Builder { graph, schedule, buffers: SecondaryMap::new() };
    builder.schedule.inputs =
        graph.inputs.iter().map(|input| builder.define(*input).buffer).collect();
    graph.nodes.values().try_for_each(|node| builder.node(node))?;

    // If one input's new contents come from an input, copy them to a temporary first. An earlier
    // write might otherwise overwrite them.
    let origin = Origin::default();
    let mut contents = |value: Value| {
        let window = builder.window(value);
        if graph.producer(graph.base(value)).op != Op::Input {
            return window;
        }
        let buffer = builder
            .schedule
            .buffers
            .push(TensorMeta::contiguous(window.meta.dtype, &window.meta.sizes));
        let aside = Window { buffer, meta: builder.schedule.buffers[buffer].clone() };
        builder.copy(aside.clone(), window, &origin);
        aside
    };
    let writes: Vec<_> =
        graph.writes.iter().map(|(position, value)| (*position, contents(*value))).collect();
    for (position, contents) in writes {
        builder.copy(builder.window(graph.inputs[position]), contents, &origin);
    }
    builder.schedule.outputs =
        graph.outputs.iter().map(|output| builder.window(*output).buffer).collect();
    Ok(builder.schedule)
}

pub(crate) fn copy_call(to: Window, from: Window) -> (Foreign, Vec<Arg<Window>>) {
    let op = Foreign { writes: [0].into_iter().collect(), ..Foreign::pure("aten::copy_") };
    (op, vec![Arg::Tensor(to), Arg::Tensor(from), Arg::Bool(false)])
}

struct Builder<'a> {
    graph: &'a Graph,
    schedule: Schedule,
    buffers: SecondaryMap<Value, Option<Buffer>>,
}

impl Builder<'_> {
    fn define(&mut self, value: Value) -> Window {
        self.buffers[value] = Some(self.schedule.buffers.push(self.graph.meta(value).clone()));
        self.window(value)
    }

    fn window(&self, value: Value) -> Window {
        let buffer =
            self.buffers[self.graph.base(value)].expect("a value is defined before it is used");
        Window { buffer, meta: self.graph.meta(value).clone() }
    }

    fn copy(&mut self, mut to: Window, mut from: Window, origin: &Origin) {
        // A copy of an expanded input is expanded too, and ATen refuses to write an element twice.
        for dim in 0..to.meta.rank() {
            if to.meta.strides[dim].is(0) && !to.meta.sizes[dim].is(0) {
                to.meta.sizes[dim] = Size::ONE;
                from.meta.sizes[dim] = Size::ONE;
            }
        }
        let (op, args) = copy_call(to, from);
        self.schedule.steps.push(ScheduleStep {
            work: Work::Call { op, args, results: vec![] },
            origin: origin.clone(),
        });
    }

    /// Defines `value` as a copy of `source`.
    fn define_copy(&mut self, value: Value, source: Value, origin: &Origin) -> Window {
        let window = self.define(value);
        self.copy(window.clone(), self.window(source), origin);
        window
    }

    fn node(&mut self, node: &Node) -> Result<(), Fault> {
        let Node { op, args, results, origin, .. } = node;
        match (op, &node.operands()[..], &results[..]) {
            (Op::Input | Op::View, ..) => {}
            (Op::Empty, [], [Some(result)]) => _ = self.define(*result),
            (Op::Cast, [source], [Some(result)]) => _ = self.define_copy(*result, *source, origin),
            (Op::Overlay(meta), [base, part], [Some(result)]) => {
                let buffer = self.define_copy(*result, *base, origin).buffer;
                self.copy(Window { buffer, meta: meta.clone() }, self.window(*part), origin);
            }
            (Op::Call(op), ..) => {
                let (fresh, written) = results.split_at(results.len() - op.writes.len());
                let mut windows: Vec<_> =
                    args.iter().map(|arg| arg.map(&mut |value| self.window(*value))).collect();
                for (&position, result) in op.writes.iter().zip(written) {
                    if let (Arg::Tensor(source), Some(result)) = (&args[position], result) {
                        windows[position] = Arg::Tensor(self.define_copy(*result, *source, origin));
                    }
                }
                let results =
                    fresh.iter().map(|result| Some(self.define((*result)?).buffer)).collect();
                let work = Work::Call { op: op.clone(), args: windows, results };
                self.schedule.steps.push(ScheduleStep { work, origin: origin.clone() });
            }
            _ => return Err(Fault(format!("{op} has no foreign form"))),
        }
        Ok(())
    }
}
