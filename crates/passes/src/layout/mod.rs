//! Layout optimisation for the CPU: three passes that choose faster memory layouts around
//! attention, convolutions and short innermost dimensions.

mod channels;
mod heads;
mod short_rows;
mod views;

use std::borrow::Cow;
use std::cmp::Reverse;

use firesteel_ir::{Graph, Shapes, TensorMeta};

pub(crate) use self::views::translate_view;
use crate::simplify::Pass;

const PASSES: [(&str, Pass); 3] = [
    ("sharing attention heads", heads::read_in_place),
    ("putting channels last", channels::put_last),
    ("joining short rows", short_rows::join),
];

/// Runs the layout passes. Inputs, outputs and writes keep their positions and layouts. May add
/// guards on sizes.
pub fn choose_layouts(graph: &Graph) -> Graph {
    let mut graph = Cow::Borrowed(graph);
    for (name, pass) in PASSES {
        if let Some(changed) = pass(&graph) {
            graph = Cow::Owned(changed.verified_after(name));
        }
    }
    graph.into_owned()
}

pub(crate) fn outermost_first(meta: &TensorMeta, shapes: &Shapes) -> Vec<usize> {
    let mut order: Vec<_> = (0..meta.rank()).collect();
    order.sort_by_key(|&dim| Reverse(shapes.hint(&meta.strides[dim])));
    order
}
