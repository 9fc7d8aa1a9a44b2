//! Ahead-of-time autograd: traces a region's backward with PyTorch's engine, and splits the joint
//! graph into forward and backward.
//!
//! Eager's autograd graph is divided into subgraphs (`parts`). At run time one *compiled node*
//! stands for each subgraph (`node`), and runs a backward Program. Under `create_graph=True`
//! that is a compiled function of its own (`derivative`). Where neither can serve, the forward runs
//! again under eager autograd (`rerun`).

mod buckets;
mod derivative;
mod joint;
mod kept;
mod node;
mod parts;
mod rerun;
mod saved;
mod spent;
mod views;
mod watched;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub use derivative::{NewRunner, Runner};
use firesteel_capture::trace::Slot;
use firesteel_ir::TensorMeta;
use firesteel_passes::partition::{Port, Split};
pub use joint::Differentiation;
pub use rerun::Snapshot;
pub use spent::FreedResult;
pub use views::plan_result;

use self::derivative::Derivative;
use self::node::BackwardProgram;
use self::parts::Endpoint;
use self::rerun::{KeptValues, SlotRead};
use self::watched::EagerNode;
use crate::lower::compile::Options;
use crate::lower::outputs::OutputId;
use crate::lower::wrapper::Nested;
use crate::replay::Script;
use firesteel_libtorch::shim::flags::Flags;
use pyo3::prelude::*;

/// What a region needs to attach autograd nodes to its results, and to run those nodes.
pub struct Training {
    options: Options,
    parts: Vec<CompiledNode>,
    /// The view results that eager creates after the nodes of all the subgraphs.
    later_views: Vec<OutputId>,
    split: Split,
    /// How many of the forward's outputs come before those that are only saved.
    visible: usize,
    /// The inputs that the region overwrites.
    written: Vec<Slot>,
    script: Arc<Script>,
    steps: Range<usize>,
    /// The slots from outside the region that its steps read.
    reads: Vec<SlotRead>,
    /// PyTorch's global settings during the forward, which guards keep fixed.
    flags: Flags,
    /// Functions that return true while all that the traced Python formulas read is unchanged.
    formula_tests: Vec<Py<PyAny>>,
    kept: KeptValues,
    /// The slots that [`Endpoint::Input`] indexes. [`Endpoint::Result`] indexes `results`.
    inputs: Vec<Slot>,
    results: Vec<Slot>,
    /// Gradient bytes per input, used to split the backward into buckets.
    gradient_bytes: Vec<u64>,
    /// How many forwards in a row have had to run again eagerly, for their backward.
    reruns_in_a_row: AtomicUsize,
    /// How many calls have been left to eager since then.
    eager_calls: AtomicUsize,
    derivatives: Mutex<Vec<Arc<Derivative>>>,
    new_runner: NewRunner,
}

impl Training {
    /// Whether the next call had better run eagerly, since its backward would probably run the
    /// forward a second time. Now and then the compiled code gets another chance.
    pub fn prefers_eager(&self) -> bool {
        const RERUN_LIMIT: usize = 3;
        const CALLS_BETWEEN_TRIES: usize = 32;
        self.reruns_in_a_row.load(Relaxed) >= RERUN_LIMIT
            && !(self.eager_calls.fetch_add(1, Relaxed) + 1).is_multiple_of(CALLS_BETWEEN_TRIES)
    }
}

/// One autograd node that stands for a whole subgraph of eager's nodes.
struct CompiledNode {
    outputs: Vec<(Endpoint, OutputId)>,
    inputs: Vec<(Endpoint, OutputId)>,
    /// The view results that eager creates between the previous subgraph and this one.
    earlier_views: Vec<OutputId>,
    /// For each output, the positions of its tangent among the joint graph's.
    tangents: Vec<Nested<usize>>,
    /// The node's distinct gradients. For each: the joint graph's gradient whose memory holds it,
    /// and its layout in that memory.
    gradients: Vec<(usize, TensorMeta)>,
    /// For each input, an index into `gradients`. Inputs that share a gradient must get the same
    /// object, or each would keep the shared memory as its `.grad`.
    gradient_of: Vec<Option<Nested<usize>>>,
    /// The forward's inputs and outputs that the node saves for its backward.
    saved: Vec<Port>,
    /// The eager nodes that this node replaces.
    nodes: Vec<EagerNode>,
    /// See [`watched::is_freed_by_any_pass`].
    is_freed_by_any_pass: bool,
    programs: Mutex<Vec<Arc<BackwardProgram>>>,
}

impl CompiledNode {
    fn gradient_positions(&self) -> Vec<usize> {
        self.gradients.iter().map(|gradient| gradient.0).collect()
    }

    /// The indices into `gradients` for the inputs that `is_needed` marks, sorted and distinct.
    fn gradients_for(&self, is_needed: &[bool]) -> Vec<usize> {
        let mut places = Vec::new();
        for (nested, _) in
            self.gradient_of.iter().zip(is_needed).filter(|(_, is_needed)| **is_needed)
        {
            nested.iter().for_each(|nested| _ = nested.map(&mut |&place| places.push(place)));
        }
        places.sort_unstable();
        places.dedup();
        places
    }
}
