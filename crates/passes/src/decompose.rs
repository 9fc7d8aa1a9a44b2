//! Turns calls into primitives, by the rules of the operator table.

use firesteel_ir::{DType, Fault, Foreign, Graph, Node, Op, Origin, TensorMeta};
use firesteel_ops::Operator;

use crate::rebuild::Rebuild;

/// Decomposes each call that the table can decompose. Other calls stay as they are.
pub fn decompose(graph: &Graph) -> Result<Graph, Fault> {
    decompose_except(graph, |_| false)
}

/// Like [`decompose`], but also keeps the calls for which `stays` is true.
pub fn decompose_except(graph: &Graph, stays: impl Fn(&Foreign) -> bool) -> Result<Graph, Fault> {
    decompose_by(graph, |foreign| firesteel_ops::find(&foreign.name).filter(|_| !stays(foreign)))
}

/// Decomposes each call for which `rule` gives one that applies.
pub fn decompose_by(
    graph: &Graph,
    rule: impl Fn(&Foreign) -> Option<&'static Operator>,
) -> Result<Graph, Fault> {
    graph.verify_after("lowering")?;
    let mut rebuild = Rebuild::new(graph);
    for node in graph.nodes.values() {
        let args = rebuild.args(node);
        let operator = match &node.op {
            Op::Call(foreign) if foreign.effect.is_none() => rule(foreign),
            _ => None,
        };
        let results: Vec<_> =
            node.results.iter().map(|result| result.map(|value| graph.meta(value))).collect();
        match operator.and_then(|operator| {
            operator.decompose(&mut rebuild.new, &args, &results, &node.origin)
        }) {
            Some(values) => rebuild.bind(node, values),
            None => rebuild.keep(node),
        }
        if node.origin.checkpoint != 0 {
            narrow_mask(&mut rebuild, node);
        }
    }
    let graph = rebuild.finish();
    graph.verify_after("decomposition")?;
    Ok(graph)
}

/// Passes a dropout mask through `Bool`. Random draws are saved even inside a checkpoint, and the
/// partitioner can then save one byte for each element.
fn narrow_mask(rebuild: &mut Rebuild, node: &Node) {
    let (Op::Call(foreign), &[Some(mask)]) = (&node.op, &node.results[..]) else { return };
    if !matches!(&*foreign.name, "aten::bernoulli_.float" | "aten::bernoulli.p") {
        return;
    }
    let mask = rebuild.value(mask);
    let meta = rebuild.new.meta(mask).clone();
    let outside = Origin { checkpoint: 0, ..node.origin.clone() };
    let bits = TensorMeta { dtype: DType::Bool, ..meta.clone() };
    let bits = rebuild.new.push_one(Op::Cast, &[mask], bits, &outside);
    let mask = rebuild.new.push_one(Op::Cast, &[bits], meta, &node.origin);
    rebuild.bind(node, [Some(mask)]);
}
