//! The GPU backend. It translates [`Kernel`]s to Triton source, and decides when to replay CUDA
//! graphs.
//!
//! `reshape` restructures a kernel's loops for a GPU, `tile` chooses block sizes, and `write`
//! generates the source with the help of `scalar` and `fold`. [`batch`] joins like launches into
//! one. [`graphs`] only makes decisions: nothing in this crate calls CUDA.

pub mod batch;
mod fold;
pub mod graphs;
mod reshape;
mod scalar;
mod tile;
mod write;

use firesteel_ir::kernel::{Array, Kernel};
use firesteel_ir::nest::Nest;
use firesteel_ir::walk::{loops, points};
use std::sync::Arc;

use firesteel_ir::{DType, Shapes, Size};
pub use tile::MAX_PERSISTENT_ROW;

/// Arrays start at a multiple of this many bytes where they can, which allows wide loads.
pub const ALIGNMENT: usize = 16;
/// If all element counts are below this limit, indices and their partial sums fit in 32 bits.
const NARROW_INDEX_LIMIT: i64 = 1 << 30;

/// What is known of an array that a kernel is given.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Argument {
    /// The number of elements in the buffer that holds the array.
    pub span: Size,
    pub is_aligned: bool,
}

/// One Triton function.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Code {
    pub name: String,
    /// Python source, which expects `triton`, `tl` and `libdevice` to be in scope.
    pub source: String,
    /// For each parameter, its type as Triton spells it, and whether it is a multiple of
    /// [`ALIGNMENT`].
    pub parameters: Vec<(String, bool)>,
    pub warps: i64,
    /// Whether threads may store to one element in any order, so that two runs need not agree.
    pub has_races: bool,
}

/// One launch of a Triton function.
pub struct Launch {
    pub code: Code,
    /// The pointer parameters, which come first. Each is an index into the kernel's arguments
    /// followed by the temporaries.
    pub arrays: Vec<usize>,
    /// The integer parameters, which follow the pointers.
    pub sizes: Vec<Size>,
    /// The number of Triton programs (thread blocks) to launch.
    pub programs: Size,
    /// The loop nest that the function was written from, to which its results can be compared.
    pub nest: Nest,
    /// The array of `nest` that each pointer parameter stands for.
    pub parameters: Vec<Array>,
    /// `None` if the launch cannot join a batch.
    pub member: Option<batch::Member>,
}

/// Launches that do a kernel's work when they run in order.
pub struct Translation {
    pub launches: Vec<Arc<Launch>>,
    /// The size in bytes of each temporary array that the launches need.
    pub temporaries: Vec<Size>,
}

/// Translates `kernel` to Triton. The hints in `shapes` affect only speed. The conditions for
/// 32-bit indices and for aligned sizes are added to `shapes`.
pub fn translate(
    kernel: &Kernel,
    name: &str,
    arguments: &[Argument],
    shapes: &Shapes,
) -> Translation {
    let (kernel, contended) =
        reshape::with_parallel_scatters(reshape::with_tiled_transpose(kernel, shapes));
    let stages = reshape::split(&kernel, shapes);
    let grid = points(&kernel, &kernel.grid);
    let rows = kernel.arrays.values().filter_map(|info| Some(&grid * info.scratch.as_ref()?));
    let spans = arguments
        .iter()
        .map(|argument| argument.span.clone())
        .chain(stages.temporaries.iter().cloned());
    let all_loops = loops(&kernel.body).flat_map(|outer| loops(&outer.body).chain([outer]));
    let grids = stages.nests.iter().map(|nest| points(&nest.kernel, &nest.kernel.grid));
    let mut counts =
        spans.chain(rows).chain(grids).chain(all_loops.map(|inner| points(&kernel, &inner.axes)));
    let is_narrow = counts.all(|count| shapes.lt(&count, &NARROW_INDEX_LIMIT.into()));

    let context = write::Context {
        name,
        arguments,
        shapes,
        contended: &contended,
        index_type: if is_narrow { DType::I32 } else { DType::I64 },
    };
    let mut temporaries = stages.temporaries;
    let write = |nest| Arc::new(write::launch(&context, nest, &mut temporaries));
    let launches = stages.nests.into_iter().map(write).collect();
    Translation { launches, temporaries }
}

/// Whether `size` is a multiple of [`ALIGNMENT`]. Triton loads one element at a time unless it knows
/// that of a row's length, so this adds the condition that a symbol stays a multiple if its example
/// is one. Conditions on whole sizes would need many more variants.
pub fn is_aligned(size: &Size, shapes: &Shapes) -> bool {
    let alignment = Size::from(ALIGNMENT as i64);
    let divides = |size: &Size| size.is(0) || size.exact_div(&alignment).is_some();
    if divides(size) {
        return true;
    }
    let assumed = std::cell::RefCell::new(Vec::new());
    let scaled = size.substitute(&|symbol| {
        let symbol = Size::from(symbol);
        if shapes.hint(&symbol) % ALIGNMENT as i64 != 0 {
            return None;
        }
        assumed.borrow_mut().push(symbol.modulo(&alignment));
        Some(symbol * &alignment)
    });
    divides(&scaled) && assumed.take().iter().all(|rest| shapes.eq(rest, &Size::ZERO))
}
