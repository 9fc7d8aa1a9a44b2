//! Freezing: splits off the work that depends only on inputs that seldom change, such as weights,
//! so that it can be done once and not in every run.

use cranelift_entity::EntitySet;
use firesteel_ir::{Arg, Graph, Literal, Node, Op, TensorMeta, Value};

use crate::rebuild::Rebuild;
use crate::simplify;

pub struct Frozen {
    /// Takes the fixed inputs, in their order.
    pub ahead: Graph,
    /// Takes all the inputs, and then the outputs of `ahead`.
    pub rest: Graph,
}

/// The values of a Graph that do not change from run to run.
pub(crate) struct Dependence {
    /// Those that need only fixed inputs and constants.
    known: EntitySet<Value>,
    /// Those of them that use a fixed input. Only these move ahead: the others are cheaper to
    /// compute where they are used.
    pub from_inputs: EntitySet<Value>,
}

impl Dependence {
    pub fn on(graph: &Graph, fixed: &[usize]) -> Self {
        let mut known = EntitySet::new();
        let mut from_inputs = EntitySet::new();
        for &position in fixed {
            known.insert(graph.inputs[position]);
            from_inputs.insert(graph.inputs[position]);
        }
        for node in graph.nodes.values().filter(|node| is_repeatable(graph, node)) {
            let operands = node.operands();
            if operands.iter().all(|operand| known.contains(*operand)) {
                let is_from_inputs = operands.iter().any(|operand| from_inputs.contains(*operand));
                for &result in node.results.iter().flatten() {
                    known.insert(result);
                    if is_from_inputs {
                        from_inputs.insert(result);
                    }
                }
            }
        }
        Dependence { known, from_inputs }
    }
}

/// Splits `graph` into the work that can be done ahead and the rest. `fixed` holds the positions of
/// the inputs that seldom change, which the graph must not write. Gives `None` if nothing can be
/// done ahead.
pub fn freeze(graph: &Graph, fixed: &[usize]) -> Option<Frozen> {
    let Dependence { known, from_inputs } = Dependence::on(graph, fixed);
    let is_ahead = |value: Value| {
        from_inputs.contains(value) && graph.producer(graph.base(value)).op != Op::Input
    };
    let gives = |node: &Node, test: &dyn Fn(Value) -> bool| {
        node.results.iter().flatten().any(|result| test(*result))
    };

    let mut handed = EntitySet::new();
    let used = graph.nodes.values().filter(|node| !gives(node, &is_ahead)).flat_map(Node::operands);
    for value in
        used.chain(graph.writes.iter().map(|write| write.1)).filter(|value| is_ahead(*value))
    {
        handed.insert(graph.base(value));
    }
    if handed.is_empty() {
        return None;
    }

    let mut ahead = Rebuild::new(graph);
    let mut rest = Rebuild::new(graph);
    let mut new_inputs = Vec::new();
    for node in graph.nodes.values() {
        if gives(node, &|result| known.contains(result)) {
            ahead.keep(node);
        }
        if !gives(node, &is_ahead) || node.op == Op::View && handed.contains(node.operands()[0]) {
            rest.keep(node);
            continue;
        }
        let mut input = |result: Value| {
            ahead.new.outputs.push(ahead.value(result));
            new_inputs.push(rest.new.input(graph.meta(result).clone()));
            new_inputs[new_inputs.len() - 1]
        };
        let inputs: Vec<_> = node
            .results
            .iter()
            .map(|it| it.filter(|it| handed.contains(*it)).map(&mut input))
            .collect();
        rest.bind(node, inputs);
    }
    ahead.new.inputs = fixed.iter().map(|&position| ahead.value(graph.inputs[position])).collect();
    let mut rest = rest.finish();
    rest.inputs.extend(new_inputs);
    Some(Frozen { ahead: simplify(&ahead.new), rest: rest.verified_after("freezing") })
}

/// Whether the node gives the same results for the same operands in every run, and none of them is
/// an output, whose memory the caller would get.
fn is_repeatable(graph: &Graph, node: &Node) -> bool {
    fn is_static(meta: &TensorMeta) -> bool {
        meta.sizes
            .iter()
            .chain(&meta.strides)
            .chain([&meta.offset])
            .all(|size| size.as_const().is_some())
    }
    fn is_constant(arg: &Arg<Value>) -> bool {
        match arg {
            Arg::Int(size) => size.as_const().is_some(),
            Arg::List(items) => items.iter().all(is_constant),
            _ => true,
        }
    }
    let is_pure = match &node.op {
        Op::Input | Op::Empty | Op::Check => false,
        Op::Full(Literal::Int(size)) => size.as_const().is_some(),
        Op::Overlay(window) => is_static(window),
        Op::Call(op) => op.effect.is_none() && !op.may_fail && !op.is_custom(),
        _ => true,
    };
    let is_private =
        |result: &Value| is_static(graph.meta(*result)) && !graph.outputs.contains(result);
    is_pure && node.args.iter().all(is_constant) && node.results.iter().flatten().all(is_private)
}
