//! Rewrites that change nothing that eager shows.

use firesteel_ir::Graph;

pub fn simplify(graph: &Graph) -> Graph {
    graph.clone()
}
