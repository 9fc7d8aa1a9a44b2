//! Finds the kernel of elementwise work that can be fused into the matrix routine whose result it
//! reads.
//!
//! The routine calls the kernel's code on each block that it finishes, so any fused expression can
//! be an epilogue.

use cranelift_entity::{EntityRef, PrimaryMap};
use firesteel_ir::kernel::{Affine, Array, Expr, Kernel, Statement};
use firesteel_ir::schedule::{Buffer, ScheduleStep, Work};
use firesteel_ir::walk::{self, loaded, points, step, visit_indices};
use firesteel_ir::{Combine, Size, TensorMeta};

/// How many steps after a call are searched for its epilogue. Steps in between prepare operands,
/// such as a normalisation's scales.
const REACH: usize = 4;

/// A step that can be an epilogue.
pub struct Candidate {
    /// The step's position among those after the call. The steps before it can run before the call.
    pub position: usize,
    /// The step's kernel, with the rows and columns of the call's result as its grid.
    pub kernel: Kernel,
    pub arguments: Vec<(Buffer, Size)>,
    pub row_length: Size,
    /// Where the routine must put its result.
    pub result: Buffer,
    /// The kernel's other arrays that are laid out like the result.
    pub companions: Vec<usize>,
    /// Whether the kernel works in place on the result, and does the same to every row.
    pub ignores_rows: bool,
}

/// The first of the `later` steps that uses the result of `call`, if that can be its epilogue.
///
/// `row_length` gives the length of the rows in which an operator's routine finishes such a result.
/// `has_one_reader` says whether only one step needs a result.
pub fn find(
    call: &Work,
    later: &[ScheduleStep],
    buffers: &PrimaryMap<Buffer, TensorMeta>,
    row_length: impl Fn(&str, &TensorMeta) -> Option<Size>,
    has_one_reader: impl Fn(Buffer) -> bool,
) -> Option<Candidate> {
    let Work::Call { op, args, results } = call else { return None };
    let &[Some(result)] = &results[..] else { return None };
    let row_length = row_length(&op.name, &buffers[result])?;
    let mut operands = Vec::new();
    args.iter().for_each(|arg| arg.visit(&mut |window| operands.push(window.buffer)));
    for (position, step) in later.iter().enumerate().take(REACH) {
        let Work::Kernel { kernel, arguments } = &step.work else { return None };
        if step.work.written().iter().any(|buffer| operands.contains(buffer)) {
            return None;
        }
        let Some(mut array) = arguments.iter().position(|argument| argument.0 == result) else {
            continue;
        };
        let numel = buffers[result].numel();
        let is_whole = arguments[array].1.is(0) && points(kernel, &kernel.grid) == numel;
        let mut kernel = in_rows(kernel, numel.exact_div(&row_length)?, &row_length)?;
        if !is_whole || !is_named_once(arguments, array) || !keeps_to_its_element(&kernel, array) {
            return None;
        }
        let mut arguments = arguments.clone();
        if has_one_reader(result) {
            array = work_in_place(&mut kernel, &mut arguments, array).unwrap_or(array);
        }
        let result = arguments[array].0;
        let is_companion = |&other: &usize| {
            let buffer = arguments[other].0;
            buffer != result
                && buffers[buffer].dtype.bytes() == buffers[result].dtype.bytes()
                && keeps_to_its_element(&kernel, other)
        };
        let companions = (0..arguments.len()).filter(is_companion).collect();
        let ignores_rows = ignores_rows(&mut kernel, array);
        let found =
            Candidate { position, kernel, arguments, row_length, result, companions, ignores_rows };
        return Some(found);
    }
    None
}

/// Makes the kernel read `source` from an array that it then overwrites, if it has one of the same
/// layout, and returns that. The routine then writes half as much memory.
fn work_in_place(
    kernel: &mut Kernel,
    arguments: &mut [(Buffer, Size)],
    source: usize,
) -> Option<usize> {
    let source = Array::new(source);
    let reads =
        |statement: &Statement, array| loaded(statement).is_some_and(|it| it.array == array);
    let last_read = kernel.body.iter().rposition(|statement| reads(statement, source))?;
    let stored = walk::stored(&kernel.body);
    if stored.contains(&source) {
        return None;
    }
    let suits = |&array: &Array| {
        kernel.arrays[array].dtype == kernel.arrays[source].dtype
            && arguments[array.index()].1.is(0)
            && is_named_once(arguments, array.index())
            && stored.iter().filter(|it| **it == array).count() == 1
            && !kernel.body.iter().any(|statement| reads(statement, array))
            && keeps_to_its_element(kernel, array.index())
    };
    let mut replaced = kernel.body[last_read..].iter().filter_map(|statement| match statement {
        Statement::Store(address, _, Combine::Replace) => Some(address.array),
        _ => None,
    });
    let target = replaced.find(suits)?;
    visit_indices(&mut kernel.body, &mut |_, array| {
        array.into_iter().filter(|it| **it == source).for_each(|it| *it = target);
    });
    // The array is now unused, and its buffer need not exist.
    arguments[source.index()] = arguments[target.index()].clone();
    Some(target.index())
}

/// Whether no other array of the kernel lies in this one's buffer.
fn is_named_once(arguments: &[(Buffer, Size)], array: usize) -> bool {
    arguments.iter().filter(|it| it.0 == arguments[array].0).count() == 1
}

/// Whether only the addresses in `array` depend on the row.
fn ignores_rows(kernel: &mut Kernel, array: usize) -> bool {
    let (row, mut ignores) = (kernel.grid[0], true);
    visit_indices(&mut kernel.body, &mut |index, addressed| {
        ignores &= step(index, row).is(0) || addressed.is_some_and(|it| it.index() == array);
    });
    ignores
}

/// The kernel over a grid of rows and columns, if it is elementwise and walks each array along the
/// rows.
fn in_rows(kernel: &Kernel, rows: Size, row_length: &Size) -> Option<Kernel> {
    let mut kernel = kernel.clone();
    match kernel.grid[..] {
        [_, col] if kernel.axes[col] == *row_length => {}
        [col] => {
            let row = kernel.axes.push(rows);
            kernel.axes[col] = row_length.clone();
            kernel.grid = vec![row, col];
            visit_indices(&mut kernel.body, &mut |index, _| {
                let row_step = step(index, col) * row_length;
                if !row_step.is(0) {
                    index.steps.push((row, row_step));
                }
            });
        }
        _ => return None,
    }
    let is_plain = |statement: &Statement| {
        let address = match statement {
            Statement::Let(_, Expr::Load(address) | Expr::LoadIf(_, address))
            | Statement::Store(address, ..) => address,
            Statement::Let(..) => return true,
            Statement::Check(_) | Statement::Loop(_) => return false,
        };
        address.indirect.is_none()
            && matches!(step(&address.index, kernel.grid[1]).as_const(), Some(0 | 1))
    };
    (kernel.body.iter().all(is_plain)
        && kernel.arrays.values().all(|array| array.scratch.is_none()))
    .then_some(kernel)
}

/// Whether each point of the grid touches only its own element of an array.
fn keeps_to_its_element(kernel: &Kernel, array: usize) -> bool {
    let row = kernel.grid[0];
    let col = kernel.grid[1];
    let is_own = |index: &Affine| {
        index.base.is(0) && step(index, col).is(1) && step(index, row) == kernel.axes[col]
    };
    let addresses = kernel.body.iter().filter_map(|statement| match statement {
        Statement::Store(address, ..) => Some(address),
        _ => loaded(statement),
    });
    addresses.filter(|address| address.array.index() == array).all(|address| is_own(&address.index))
}
