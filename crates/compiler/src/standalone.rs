//! The stages for a host that has no operators of its own, such as that of an exported model.

use firesteel_ir::{DType, Fault, Graph, Op, Origin};
use firesteel_matrix::find_standalone;
use firesteel_passes::Frozen;
use firesteel_runtime::Program;

use crate::{Settings, has_routine, simplify_for_cpu};

const SETTINGS: Settings = Settings { generates_kernels: true, is_for_gpu: false };

/// A call that neither decomposes nor has a routine.
#[derive(Debug)]
pub struct Missing {
    /// The operator, with the dtypes and sizes of its tensors.
    pub call: String,
    pub draws_random_numbers: bool,
    pub origin: Origin,
}

/// Decomposes a Graph, and clamps its indices, so that it need not be trusted.
pub fn decompose(graph: &Graph) -> Result<Graph, Fault> {
    let graph = firesteel_passes::decompose(graph)?;
    let graph =
        firesteel_passes::decompose_by(&graph, |op| firesteel_ops::find_standalone(&op.name))?;
    graph.verify()?;
    Ok(firesteel_passes::clamp_indices(&graph))
}

pub fn simplify(graph: Graph) -> Result<Graph, Missing> {
    let graph = simplify_for_cpu(graph, DType::is_half, &find_standalone);
    for node in graph.nodes.values() {
        let Op::Call(op) = &node.op else { continue };
        let is_pure = op.effect.is_none() && op.writes.is_empty();
        if !is_pure || !has_routine(&graph, node, &find_standalone) {
            let tensors: Vec<_> =
                node.operands().iter().map(|it| graph.meta(*it).to_string()).collect();
            return Err(Missing {
                call: format!("{}({})", op.name, tensors.join(", ")),
                draws_random_numbers: op.effect.is_some() && op.name.starts_with("aten::"),
                origin: node.origin.clone(),
            });
        }
    }
    Ok(graph)
}

/// Packs only filters. Products gain a few percent by it, which is not worth a private copy of
/// weights that are otherwise mapped from a file.
pub fn freeze(graph: &Graph, fixed: &[usize]) -> Option<Frozen> {
    crate::freeze(graph, fixed, SETTINGS, &|name, args, results, shapes| {
        find_standalone(name, args, results, shapes).filter(|_| name == "aten::convolution")
    })
}

/// Builds a Graph that [`simplify`] has accepted, or a part of one.
pub fn build(graph: &Graph) -> Result<Program, Fault> {
    let program = crate::build(graph, SETTINGS, &find_standalone)?.program;
    if let Some(op) = program.foreign_operators().next() {
        return Err(Fault(format!("no routine takes {} in its layout", op.name)));
    }
    Ok(program)
}
