//! Turns calls into primitives.

use firesteel_ir::{Fault, Graph};

pub fn decompose(graph: &Graph) -> Result<Graph, Fault> {
    Ok(graph.clone())
}
