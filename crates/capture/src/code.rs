//! The interpreter's instruction set: a small stack machine into which every supported version of
//! CPython's bytecode is decoded. Also has a liveness analysis for locals.

use std::sync::Arc;

use pyo3::prelude::*;

/// One instruction. Every operation with a Python protocol (attributes, operators, iteration,
/// truth) is an [`Instruction::Apply`] of a builtin or prelude function, so the recorder only has
/// to understand calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    /// Pushes this entry of [`Code::constants`].
    Constant(u32),
    Pop,
    /// Pushes the value at this depth, where 1 is the top.
    Copy(u32),
    /// Exchanges the top with the value at this depth.
    Swap(u32),
    LoadLocal(u32),
    /// Pushes a local, or the prelude's `NULL` if it is unbound, and unbinds it.
    TakeLocal(u32),
    /// Storing `NULL` unbinds the local.
    StoreLocal(u32),
    DeleteLocal(u32),
    /// Wraps a local in a new cell.
    MakeCell(u32),
    LoadCell(u32),
    StoreCell(u32),
    DeleteCell(u32),
    /// Pushes the global or builtin that this constant names.
    LoadGlobal(u32),
    /// Pushes the function's dictionary of globals.
    Globals,
    /// Pushes a new dictionary of the variables that are bound.
    Locals,
    /// Calls a constant on the top `count` values.
    Apply {
        callee: u32,
        count: u32,
    },
    /// Makes a call with the top `count` values as arguments. The two values below them are either
    /// the callee and the prelude's `NULL`, in any order, or the callee and its first argument. If
    /// `named`, a tuple of keyword names lies above the arguments.
    Call {
        count: u32,
        named: bool,
    },
    /// Like `Call`, for `f(*args, **kwargs)`: takes an exact tuple and, if `named`, an exact
    /// dictionary.
    CallSpread {
        named: bool,
    },
    /// Begins every compiled call. The stack holds the callee, its arguments, and on top the
    /// keyword names.
    Start,
    Tuple(u32),
    List(u32),
    /// The fast path of unpacking. If the top is an exact tuple or list of `count` items, replaces
    /// it by them, the first on top, and jumps to `done`. Otherwise does nothing.
    Unpack {
        count: u32,
        done: u32,
    },
    Jump(u32),
    /// Pops a bool, and jumps if it has this value.
    JumpIf(bool, u32),
    /// Jumps if the top is, or is not, this constant. Pops nothing.
    JumpIfIs {
        constant: u32,
        is: bool,
        target: u32,
    },
    Return,
    /// Returns a generator that resumes at the next instruction, with the value sent on the stack.
    MakeGenerator,
    /// Yields the top. If `delegating` (in `yield from`), an exception thrown into the generator is
    /// not raised, but sent as `(THROWN, exception)`. The prelude defines `THROWN`.
    Yield {
        delegating: bool,
    },
    /// Raises the exception instance on top.
    Raise,
    /// Re-raises the exception on top, without adding to its context or traceback in this frame.
    Reraise,
    /// Pushes the exception being handled, or `None`.
    LoadHandled,
    /// Marks the exception on top as being handled, and inserts the previously handled one below
    /// it.
    PushHandled,
    PopHandled,
}

/// An exception handler: where to jump, and how to prepare the stack.
#[derive(Clone, Copy, Debug)]
pub struct Handler {
    pub target: u32,
    /// The stack is cut to this many values, and the exception is pushed.
    pub depth: u32,
    /// A placeholder is pushed first, where CPython keeps the offset of the failed instruction.
    pub offset: bool,
}

/// An instruction with its source line and the handler that covers it.
#[derive(Clone, Copy, Debug)]
pub struct Located {
    pub instruction: Instruction,
    pub line: u32,
    pub handler: Option<Handler>,
}

#[derive(Default)]
pub struct Parameters {
    pub positional_only: usize,
    /// Includes the positional-only ones.
    pub positional: usize,
    pub keyword_only: usize,
    pub star: bool,
    pub double_star: bool,
}

/// A decoded code object.
pub struct Code {
    pub(crate) object: Py<PyAny>,
    pub(crate) instructions: Vec<Located>,
    pub(crate) constants: Vec<Py<PyAny>>,
    /// Parameters, other locals, cells, and last the free variables.
    pub(crate) locals: Vec<Py<PyAny>>,
    pub(crate) free: usize,
    pub(crate) parameters: Parameters,
    /// Why this code must run natively, if it must.
    pub(crate) refusal: Option<String>,
    pub(crate) in_prelude: bool,
    /// The function's globals, if it belongs to the prelude. They are read without guards.
    pub(crate) prelude_scope: Option<Py<PyAny>>,
    pub file: Arc<str>,
    pub module: String,
    pub qualified_name: String,
}

impl Code {
    /// Whether the instruction at `pc` begins to iterate over the value on top, as `for` does.
    pub(crate) fn iterates_at(&self, pc: usize, iter: &Bound<'_, PyAny>) -> bool {
        let next = self.instructions.get(pc).map(|it| it.instruction);
        matches!(next, Some(Instruction::Apply { callee, .. }) if iter.is(&self.constants[callee as usize]))
    }

    /// Whether the instruction at `pc` branches on the value on top, and if that is false, begins
    /// to raise `AssertionError`.
    pub(crate) fn asserts_at(&self, py: Python<'_>, pc: usize) -> bool {
        let at = |pc: usize| self.instructions.get(pc).map(|it| it.instruction);
        let is_truth = |callee: u32| {
            crate::prelude::get(py, "operator.truth").is(&self.constants[callee as usize])
        };
        let pc = pc
            + usize::from(
                matches!(at(pc), Some(Instruction::Apply { callee, .. }) if is_truth(callee)),
            );
        let on_failure = match at(pc) {
            Some(Instruction::JumpIf(true, _)) => at(pc + 1),
            Some(Instruction::JumpIf(false, target)) => at(target as usize),
            _ => None,
        };
        let error = py.get_type::<pyo3::exceptions::PyAssertionError>();
        matches!(on_failure, Some(Instruction::Constant(index)) if error.is(&self.constants[index as usize]))
    }

    /// Whether instruction `pc` drops the value on top of the stack.
    pub(crate) fn drops_at(&self, pc: usize) -> bool {
        matches!(self.instructions.get(pc).map(|it| it.instruction), Some(Instruction::Pop))
    }

    /// Whether a frame about to run instruction `pc` may still read this local.
    pub(crate) fn is_live(&self, pc: usize, local: usize) -> bool {
        use Instruction::*;
        // `super()` reads the first argument and a free variable behind the scenes.
        if self.free > 0 && (local == 0 || local >= self.locals.len() - self.free) {
            return true;
        }
        let mut seen = vec![false; self.instructions.len()];
        let mut pending = vec![pc];
        pending.extend(
            pc.checked_sub(1)
                .and_then(|at| self.instructions[at].handler)
                .map(|h| h.target as usize),
        );
        while let Some(at) = pending.pop() {
            if at >= seen.len() || std::mem::replace(&mut seen[at], true) {
                continue;
            }
            pending.extend(self.instructions[at].handler.map(|handler| handler.target as usize));
            match self.instructions[at].instruction {
                LoadLocal(i) | TakeLocal(i) | DeleteLocal(i) | MakeCell(i) | LoadCell(i)
                | StoreCell(i) | DeleteCell(i)
                    if i as usize == local =>
                {
                    return true;
                }
                Locals => return true,
                StoreLocal(i) if i as usize == local => {}
                Return | Raise | Reraise => {}
                Jump(target) => pending.push(target as usize),
                JumpIf(_, target) | JumpIfIs { target, .. } | Unpack { done: target, .. } => {
                    pending.extend([at + 1, target as usize]);
                }
                _ => pending.push(at + 1),
            }
        }
        false
    }

    pub(crate) fn belongs_to(&self, package: &str) -> bool {
        self.module
            .strip_prefix(package)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}
