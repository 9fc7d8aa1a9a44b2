//! The choice of the layouts in which convolutions and attention meet their tensors.

mod channels;
mod heads;
mod short_rows;

use std::cmp::Reverse;

use firesteel_ir::{Graph, Shapes, TensorMeta};

/// Keeps inputs, outputs and writes by position and in their layouts. It may note conditions on sizes.
pub fn choose_layouts(graph: &Graph) -> Graph {
    let shared = heads::read_in_place(graph);
    let relaid = channels::put_last(shared.as_ref().unwrap_or(graph)).or(shared);
    short_rows::join(relaid.as_ref().unwrap_or(graph)).or(relaid).unwrap_or_else(|| graph.clone())
}

fn outermost_first(meta: &TensorMeta, shapes: &Shapes) -> Vec<usize> {
    let mut order: Vec<_> = (0..meta.rank()).collect();
    order.sort_by_key(|&dim| Reverse(shapes.hint(&meta.strides[dim])));
    order
}

/// Whether layouts of the same sizes put some element in different places.
fn differs(a: &TensorMeta, b: &TensorMeta) -> bool {
    (0..a.rank()).any(|dim| !a.sizes[dim].is(1) && a.strides[dim] != b.strides[dim])
}
