//! Finds the kernel of elementwise work that can be fused into the matrix routine whose result it
//! reads.
//!
//! The routine calls the kernel's code on each block that it finishes, so any fused expression can
//! be an epilogue.

use cranelift_entity::{EntityRef, PrimaryMap};
use firesteel_ir::kernel::{Affine, Expr, Kernel, Statement};
use firesteel_ir::schedule::{Buffer, ScheduleStep, Work};
use firesteel_ir::walk::{loaded, points, step, visit_indices};
use firesteel_ir::{Size, TensorMeta};

/// How many steps after a call are searched for its epilogue. Steps in between prepare operands,
/// such as a normalisation's scales.
const REACH: usize = 4;

/// A step that can be an epilogue.
pub struct Candidate {
    /// The step's position among those after the call. The steps before it can run before the call.
    pub position: usize,
    /// The step's kernel, with the rows and columns of the call's result as its grid.
    pub kernel: Kernel,
    pub row_length: Size,
    /// The kernel's other arrays that are laid out like the call's result.
    pub companions: Vec<usize>,
}

/// The first of the `later` steps that uses the result of `call`, if that can be its epilogue.
///
/// `row_length` gives the length of the rows in which an operator's routine finishes such a result.
pub fn find(
    call: &Work,
    later: &[ScheduleStep],
    buffers: &PrimaryMap<Buffer, TensorMeta>,
    row_length: impl Fn(&str, &TensorMeta) -> Option<Size>,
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
        if let Some(array) = arguments.iter().position(|argument| argument.0 == result) {
            let numel = buffers[result].numel();
            let is_whole = arguments[array].1.is(0) && points(kernel, &kernel.grid) == numel;
            let kernel = in_rows(kernel, numel.exact_div(&row_length)?, &row_length)?;
            let is_companion = |&other: &usize| {
                other != array
                    && buffers[arguments[other].0].dtype.bytes() == buffers[result].dtype.bytes()
                    && keeps_to_its_element(&kernel, other)
            };
            let companions = (0..arguments.len()).filter(is_companion).collect();
            return (is_whole && keeps_to_its_element(&kernel, array)).then_some(Candidate {
                position,
                kernel,
                row_length,
                companions,
            });
        }
    }
    None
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
