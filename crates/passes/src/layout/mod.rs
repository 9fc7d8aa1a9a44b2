//! The choice of the layouts in which convolutions and attention meet their tensors.

mod channels;
mod heads;

use firesteel_ir::{Graph, TensorMeta};

/// Keeps inputs, outputs and writes by position and in their layouts. It may note conditions on sizes.
pub fn choose_layouts(graph: &Graph) -> Graph {
    let shared = heads::read_in_place(graph);
    channels::put_last(shared.as_ref().unwrap_or(graph)).or(shared).unwrap_or_else(|| graph.clone())
}

/// Whether layouts of the same sizes put some element in different places.
fn differs(a: &TensorMeta, b: &TensorMeta) -> bool {
    (0..a.rank()).any(|dim| !a.sizes[dim].is(1) && a.strides[dim] != b.strides[dim])
}
