//! Splits a joint forward and backward graph by min-cut partitioning.
//!
//! [`Joint::split`] chooses the values to save and builds the forward. [`Split::backward`] then
//! extracts a backward on demand, for the gradients that are wanted and the tangents (incoming
//! gradients) that are defined.

mod flow;
mod recompute;
mod saving;
#[cfg(test)]
mod tests;

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::{Graph, NodeId, Op, TensorMeta, Value};

pub use self::recompute::recompute;
use crate::excerpt::{Excerpt, ancestors};

/// A forward and its backward in one Graph. Effects and writes belong to the forward.
pub struct Joint {
    pub graph: Graph,
    /// How many of the inputs are the forward's. The rest are tangents, in which the gradients are
    /// linear.
    pub primals: usize,
    /// How many of the outputs are the forward's. The rest are gradients.
    pub results: usize,
    /// Whether several autograd nodes will each extract a backward of their own.
    pub has_several_nodes: bool,
}

/// An input or output of the forward, by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    Input(usize),
    Output(usize),
}

/// Where the backward finds one of its inputs.
#[derive(Clone, Debug, PartialEq)]
pub enum BackwardInput {
    Saved(Port),
    Tangent(usize),
    /// Zeros in place of a value that depends on no defined tangent but on an undefined one, where
    /// it is combined with a value that does depend on a defined tangent.
    Zeros(TensorMeta),
}

pub struct Backward {
    pub graph: Graph,
    pub sources: Vec<BackwardInput>,
    /// For each gradient that was asked for, its place among the outputs. `None` where no defined
    /// tangent reaches it.
    pub gradients: Vec<Option<usize>>,
}

pub struct Split {
    joint: Joint,
    saved: SecondaryMap<Value, Option<Port>>,
}

/// How a value depends on the tangents.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum TangentDependence {
    #[default]
    Independent,
    Undefined,
    Defined,
}

impl Joint {
    /// The forward's inputs and results that these gradients read directly, before any
    /// recomputation is chosen.
    pub fn ports_read(&self, gradients: &[usize]) -> Vec<Port> {
        let graph = &self.graph;
        let mut read = EntitySet::new();
        let forward = self.forward_nodes(&self.reach(&|_| true), &[]);
        let mut todo: Vec<_> =
            gradients.iter().map(|&position| self.gradients()[position]).collect();
        while let Some(value) = todo.pop() {
            let node = graph.producer(value);
            if read.insert(value)
                && (node.op == Op::View || !forward.contains(graph.values[value].node))
            {
                todo.extend(node.operands());
            }
        }
        self.ports().filter(|(_, value)| read.contains(*value)).map(|it| it.0).collect()
    }

    /// Builds the forward, which returns saved values after its results. The user may overwrite
    /// inputs and results that are not in `shared`, so those are saved as copies. A `budget` below
    /// 1 recomputes more, aiming to save only that fraction of the usual memory. The inputs at the
    /// positions in `copied` are saved as copies in any case.
    pub fn split(self, shared: &[Port], copied: &[usize], budget: f64) -> (Graph, Split) {
        let graph = &self.graph;
        let reach = self.reach(&|_| true);
        let mut wanted = self.gradients().to_vec();
        for id in ancestors(graph, wanted.clone()).iter() {
            let operands = graph.nodes[id].operands();
            if operands.iter().any(|&operand| reach[operand] == TangentDependence::Defined) {
                wanted.extend(operands);
            }
        }
        wanted.retain(|&value| reach[value] == TangentDependence::Independent);
        let mut shared_values = EntitySet::new();
        shared_values.extend(shared.iter().map(|&port| self.value(port)));
        let forward_nodes = self.forward_nodes(&reach, &[]);
        let copied: Vec<_> = copied.iter().map(|&position| graph.inputs[position]).collect();
        let mut free = shared_values.clone();
        free.extend(copied.iter().copied());
        let mut choice = saving::Choice::new(graph, &forward_nodes, &free, &wanted);
        if self.has_several_nodes {
            // Each node would repeat the work of all the nodes before it.
            choice.avoid_repeating(&graph.outputs[..self.results]);
        }
        let mut chosen = choice.choose(budget);
        chosen.retain(|value| !copied.contains(value));
        chosen.extend(copied);

        let mut forward = Excerpt::new(graph);
        for &input in &graph.inputs[..self.primals] {
            forward.input(input);
        }
        self.forward_nodes(&reach, &chosen).iter().for_each(|id| forward.node(id));
        forward.to.outputs =
            graph.outputs[..self.results].iter().map(|&value| forward.get(value)).collect();
        let mut ports = SecondaryMap::new();
        let mut saved = SecondaryMap::new();
        self.ports().for_each(|(port, value)| ports[value] = Some(port));
        for value in chosen {
            saved[value] = Some(match ports[value] {
                Some(port) if shared_values.contains(value) => port,
                port => Port::Output(forward.output(value, port.is_some())),
            });
        }
        forward.to.writes =
            graph.writes.iter().map(|&(position, value)| (position, forward.get(value))).collect();
        (forward.to, Split { joint: self, saved })
    }

    fn gradients(&self) -> &[Value] {
        &self.graph.outputs[self.results..]
    }

    fn value(&self, port: Port) -> Value {
        match port {
            Port::Input(position) => self.graph.inputs[position],
            Port::Output(position) => self.graph.outputs[position],
        }
    }

    fn ports(&self) -> impl Iterator<Item = (Port, Value)> {
        let ports = (0..self.primals).map(Port::Input).chain((0..self.results).map(Port::Output));
        ports.map(|port| (port, self.value(port)))
    }

    fn reach(&self, is_defined: &dyn Fn(usize) -> bool) -> SecondaryMap<Value, TangentDependence> {
        let mut reach = SecondaryMap::new();
        for (position, &tangent) in self.graph.inputs[self.primals..].iter().enumerate() {
            reach[tangent] = if is_defined(position) {
                TangentDependence::Defined
            } else {
                TangentDependence::Undefined
            };
        }
        for node in self.graph.nodes.values() {
            if let Some(strongest) = node.operands().into_iter().map(|operand| reach[operand]).max()
            {
                node.results.iter().flatten().for_each(|&result| reach[result] = strongest);
            }
        }
        reach
    }

    /// The nodes that the forward must run, to give its results and `further` values and to fail
    /// where eager fails.
    fn forward_nodes(
        &self,
        reach: &SecondaryMap<Value, TangentDependence>,
        further: &[Value],
    ) -> EntitySet<NodeId> {
        let graph = &self.graph;
        let mut values = [&graph.outputs[..self.results], further].concat();
        values.extend(graph.writes.iter().map(|write| write.1));
        let mut must_run = Vec::new();
        for (id, node) in &graph.nodes {
            let is_observable = match &node.op {
                Op::Call(foreign) => foreign.may_fail || foreign.effect.is_some(),
                op => *op == Op::Check,
            };
            if is_observable
                && node
                    .operands()
                    .iter()
                    .all(|&operand| reach[operand] == TangentDependence::Independent)
            {
                must_run.push(id);
                values.extend(node.operands());
            }
        }
        let mut nodes = ancestors(graph, values);
        nodes.extend(must_run);
        nodes
    }
}

impl Split {
    /// Where the forward leaves its input at this position, if it is saved.
    pub fn saved_input(&self, position: usize) -> Option<Port> {
        self.saved[self.joint.graph.inputs[position]]
    }

    /// Builds the backward for the gradients at these positions. `is_defined` says which tangents
    /// are defined.
    pub fn backward(&self, gradients: &[usize], is_defined: &dyn Fn(usize) -> bool) -> Backward {
        let Joint { graph, primals, .. } = &self.joint;
        let reach = self.joint.reach(is_defined);
        let source = |value: Value| match self.saved[value] {
            Some(port) => Some(BackwardInput::Saved(port)),
            None if reach[value] == TangentDependence::Undefined
                && graph.producer(value).op != Op::View =>
            {
                Some(BackwardInput::Zeros(graph.meta(value).clone()))
            }
            None if graph.producer(value).op == Op::Input => graph.inputs[*primals..]
                .iter()
                .position(|&input| input == value)
                .map(BackwardInput::Tangent),
            None => None,
        };
        let values: Vec<_> =
            gradients.iter().map(|&position| self.joint.gradients()[position]).collect();

        let mut excerpt = Excerpt::new(graph);
        let mut sources = Vec::new();
        let mut needed = EntitySet::new();
        let mut seen = EntitySet::new();
        let mut todo: Vec<_> = values
            .iter()
            .copied()
            .filter(|&value| reach[value] != TangentDependence::Undefined)
            .collect();
        let mut roots = todo.clone();
        while let Some(value) = todo.pop() {
            if !seen.insert(value) {
                continue;
            } else if let Some(source) = source(value) {
                sources.push(source);
                excerpt.input(value);
            } else if needed.insert(graph.values[value].node) {
                todo.extend(graph.producer(value).operands());
            }
        }
        // Recompute forward values as late as possible, so that few of them are alive at once.
        let in_order = seen.iter().filter(|&value| reach[value] == TangentDependence::Defined);
        roots.splice(0..0, in_order);
        roots.into_iter().for_each(|value| excerpt.with_ancestors(value));

        let mut outputs = SecondaryMap::<Value, Option<usize>>::new();
        let to_gradient_output = |&value: &Value| {
            let output = || excerpt.output(value, source(value).is_some());
            (reach[value] != TangentDependence::Undefined)
                .then(|| *outputs[value].get_or_insert_with(output))
        };
        let gradients = values.iter().map(to_gradient_output).collect();
        Backward { graph: excerpt.to, sources, gradients }
    }
}
