//! The compiler's driver, which turns a Graph into a Program. It knows nothing of Python.
//!
//! | Function | Stage | Crate that does the work |
//! |---|---|---|
//! | [`decompose`] | ATen operators become primitives | `passes`, by the rules in `ops` |
//! | [`simplify`] | Rewrites, and the choice of layouts | `passes` |
//! | [`build`] | Fusion into loop kernels, and their code | `fuse`, then `cpu`, `matrix` or `gpu` |
//!
//! [`compile`] runs all three. Autograd calls them one by one, since it splits the Graph in
//! between. [`standalone`] has their counterparts for a host that has no operators of its own.

mod emit_cpu;
mod emit_gpu;
mod kernels;
pub mod standalone;

use firesteel_ir::events::{Phase, Stage};
use firesteel_ir::schedule::Schedule;
use firesteel_ir::{DType, Fault, Foreign, Graph, NARROW_PRODUCT, Node, Op};
use firesteel_passes::Frozen;
use firesteel_runtime::Program;

pub use self::emit_cpu::{FindRoutine, emit_for_cpu};
pub use self::emit_gpu::{GpuKernel, GpuRequirements};
pub use self::kernels::forget_kernels;

#[derive(Clone, Copy)]
pub struct Settings {
    /// If false, each operator of the Graph stays a call to the host.
    pub generates_kernels: bool,
    /// Whether kernels are emitted as Triton source rather than as machine code.
    pub is_for_gpu: bool,
}

pub struct Emitted {
    pub program: Program,
    /// How many CPU kernels were compiled for this Program, rather than found in the cache.
    pub new_kernels: usize,
    pub gpu: Option<GpuRequirements>,
}

/// The operators whose checks are device-side assertions in eager's CUDA kernels too.
const ASSERTING: [&str; 8] =
    ["index", "embedding", "gather", "scatter", "take", "put", "nll_loss", "binary_cross_entropy"];

/// Runs all three stages. Inputs, outputs and writes keep their positions in each stage.
pub fn compile(graph: Graph, settings: Settings, find: &FindRoutine) -> Result<Emitted, Fault> {
    build(&simplify(decompose(graph, settings)?, settings), settings, find)
}

pub fn decompose(graph: Graph, settings: Settings) -> Result<Graph, Fault> {
    if !settings.generates_kernels {
        return Ok(graph);
    }
    let _phase = Phase::begin(Stage::Optimise, "decompose", graph.nodes.len());
    // On a GPU a failed check is a device-side assertion, after which the process cannot use the
    // GPU. So an operator that may fail is decomposed only if eager asserts too. The others stay
    // calls, and fail as they do in eager, or not at all.
    let stays = |op: &Foreign| {
        settings.is_for_gpu && op.may_fail && !ASSERTING.iter().any(|it| op.name.contains(it))
    };
    firesteel_passes::decompose_except(&graph, stays)
}

pub fn simplify(graph: Graph, settings: Settings) -> Graph {
    if !settings.generates_kernels {
        return graph;
    }
    let _phase = Phase::begin(Stage::Optimise, "simplify", graph.nodes.len());
    if settings.is_for_gpu {
        return firesteel_passes::simplify(&graph);
    }
    simplify_for_cpu(graph, firesteel_matrix::prefers_f32_to, &firesteel_matrix::find)
}

/// `is_slow` says which 16-bit dtypes are computed in `f32`.
fn simplify_for_cpu(graph: Graph, is_slow: fn(DType) -> bool, find: &FindRoutine) -> Graph {
    let widened = firesteel_passes::widen_halves(&graph, is_slow);
    let graph = firesteel_passes::simplify(&widened.unwrap_or(graph));
    // Whether a routine can read some weights depends on their layout, so that is chosen first.
    let graph = firesteel_passes::choose_layouts(&graph);
    let narrowed = firesteel_passes::read_narrow_weights(&graph, |args, result| {
        find(NARROW_PRODUCT, args, &[Some(result.clone())], &graph.shapes).is_some()
    });
    narrowed.unwrap_or(graph)
}

/// [`firesteel_passes::freeze`], which on the CPU also packs the weights of the calls that `find` claims.
pub fn freeze(
    graph: &Graph,
    fixed: &[usize],
    settings: Settings,
    find: &FindRoutine,
) -> Option<Frozen> {
    let packs = settings.generates_kernels && !settings.is_for_gpu;
    let is_claimed = |node: &Node| packs && has_routine(graph, node, find);
    let packed = firesteel_passes::pack_weights(graph, fixed, is_claimed);
    firesteel_passes::freeze(packed.as_ref().unwrap_or(graph), fixed)
}

fn has_routine(graph: &Graph, node: &Node, find: &FindRoutine) -> bool {
    let Op::Call(op) = &node.op else { return false };
    let meta = |value: &_| graph.meta(*value).clone();
    let args: Vec<_> = node.args.iter().map(|arg| arg.map(&mut |it| meta(it))).collect();
    let results: Vec<_> = node.results.iter().map(|it| it.as_ref().map(meta)).collect();
    find(&op.name, &args, &results, &graph.shapes).is_some()
}

/// Fuses the Graph and emits its code. On the CPU, `find` chooses among our matrix routines.
pub fn build(graph: &Graph, settings: Settings, find: &FindRoutine) -> Result<Emitted, Fault> {
    tracing::debug!(target: "post_grad_graphs", "{graph}");
    let _phase = Phase::begin(Stage::Fuse, "fuse and emit", graph.nodes.len());
    let longest_row_bytes = firesteel_gpu::MAX_PERSISTENT_ROW * size_of::<f32>() as i64;
    let schedule = match settings {
        Settings { generates_kernels: false, .. } => firesteel_fuse::unfused(graph)?,
        Settings { is_for_gpu: true, .. } => {
            let target = firesteel_fuse::Target::Gpu { longest_row_bytes };
            let padded = firesteel_passes::pad_products(graph);
            firesteel_fuse::schedule_for(padded.as_ref().unwrap_or(graph), target)?
        }
        Settings { is_for_gpu: false, .. } => firesteel_fuse::schedule(graph)?,
    };
    log_cost(&schedule);
    if settings.is_for_gpu {
        Ok(emit_gpu::emit_for_gpu(schedule))
    } else {
        emit_for_cpu(schedule, find)
    }
}

fn log_cost(schedule: &Schedule) {
    if tracing::enabled!(target: "memory", tracing::Level::DEBUG) {
        let peak_bytes = schedule.peak_bytes();
        let moved_bytes = schedule.moved_bytes();
        tracing::debug!(
            target: "memory",
            peak_bytes,
            moved_bytes,
            "a program holds at most {peak_bytes} bytes beside its inputs, and moves {moved_bytes}"
        );
    }
}
