//! Implements `options={"freezing": True}`. What a region computes from parameters and running
//! statistics alone is split into its own Program, whose results are cached until one of them changes.

use std::sync::{Arc, Mutex, PoisonError};

use firesteel_capture::trace::Objects;
use firesteel_ir::{Arg, Fault, Graph, Op};
use firesteel_passes::Frozen;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::host::Compiled;
use crate::lower::Options;
use firesteel_capture::object::Obj;
use firesteel_libtorch::shim::TensorRef;

pub struct Freezer {
    /// The positions of the parameters among the region's inputs.
    positions: Vec<usize>,
    /// Those of them that are running statistics. Kernels update these without advancing their
    /// versions, so their elements are compared.
    statistics: Vec<usize>,
    pub program: Compiled,
    kept: Mutex<Option<Arc<Kept>>>,
}

struct Kept {
    /// Each parameter, with its [`state`].
    sources: Vec<(Py<PyWeakrefReference>, State)>,
    statistics: Vec<Vec<u8>>,
    results: Vec<Py<PyAny>>,
}

/// The positions of the inputs that a Graph of ATen calls uses as the running statistics of a batch
/// norm.
pub fn running_statistics(graph: &Graph) -> Vec<usize> {
    let norms = graph.nodes.values().filter(|node| {
        matches!(&node.op, Op::Call(it) if &*it.name == "aten::native_batch_norm" && it.writes.is_empty())
    });
    let position = |arg: &Arg<_>| {
        let Arg::Tensor(value) = arg else { return None };
        graph
            .inputs
            .iter()
            .position(|input| input == value)
            .filter(|_| graph.meta(*value).is_dense())
    };
    norms.flat_map(|node| node.args[3..5].iter().filter_map(position)).collect()
}

/// The elements of a dense tensor on the CPU. There are none if its storage has been shrunk.
fn bytes<'a>(tensor: &'a Obj<'_>) -> &'a [u8] {
    let Some(tensor) = TensorRef::of(tensor) else { return &[] };
    let width = tensor.dtype().map_or(0, |dtype| dtype.bytes() as i64);
    let count = tensor.sizes().iter().product::<i64>();
    if count == 0 || (tensor.offset() + count) * width > tensor.storage_bytes() {
        return &[];
    }
    // SAFETY: the tensor is dense, and its storage holds these bytes.
    unsafe { std::slice::from_raw_parts(tensor.data(), (count * width) as usize) }
}

type State = Option<(usize, u32)>;

/// A parameter's data address and version, which reveal every change except a write through
/// `.data`. `None` for an inference tensor, which has no version counter.
fn state(parameter: &Obj<'_>) -> State {
    TensorRef::of(parameter).and_then(|tensor| Some((tensor.data() as usize, tensor.version()?)))
}

impl Freezer {
    /// Moves the work that needs only the inputs at `positions` out of `graph`. The results of that
    /// work become extra inputs of `graph`.
    pub fn new(
        py: Python<'_>,
        options: Options,
        graph: &mut Graph,
        positions: Vec<usize>,
        statistics: Vec<usize>,
    ) -> Result<Option<Self>, Fault> {
        let Some(Frozen { ahead, rest }) = options.freeze(py, graph, &positions) else {
            return Ok(None);
        };
        *graph = rest;
        Ok(Some(Freezer {
            positions,
            statistics,
            program: options.build(py, &ahead)?,
            kept: Mutex::default(),
        }))
    }

    /// The extra inputs of the region's Program, computed again only if a parameter has changed.
    ///
    /// # Safety
    /// As for [`Compiled::run`] of that Program.
    pub unsafe fn results<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        symbols: &[i64],
    ) -> PyResult<Objects<'py>> {
        let parameters = || self.positions.iter().map(|&position| &inputs[position]);
        let slot = || self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let statistics = || self.statistics.iter().map(|&position| bytes(&inputs[position]));
        let is_current = |kept: &Arc<Kept>| {
            statistics().eq(&kept.statistics)
                && parameters().zip(&kept.sources).all(|(parameter, (source, was))| {
                    source.bind(py).upgrade().is_some_and(|source| source.is(parameter))
                        && was.is_some()
                        && state(parameter) == *was
                })
        };
        let kept = slot().clone();
        if let Some(kept) = kept.filter(is_current) {
            return Ok(kept.results.iter().map(|result| result.bind(py).clone()).collect());
        }
        let source =
            |parameter| Ok((PyWeakrefReference::new(parameter)?.unbind(), state(parameter)));
        let sources = parameters().map(source).collect::<PyResult<_>>()?;
        let statistics = statistics().map(Vec::from).collect();
        // SAFETY: the parameters are among the inputs for which the caller vouches.
        let results = unsafe { self.program.run(py, parameters().cloned(), symbols) }?;
        let kept = Kept {
            sources,
            statistics,
            results: results.iter().cloned().map(Bound::unbind).collect(),
        };
        let stale = slot().replace(Arc::new(kept));
        drop(stale);
        Ok(results)
    }
}
