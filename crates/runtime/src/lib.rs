//! Runs a Program: kernels, matrix routines and foreign calls over buffers. It neither optimises
//! nor generates code.
//!
//! `firesteel-compiler` makes a [`Program`]. Binding it to symbol values gives a memory plan (a
//! [`Binding`]), with which it runs on any [`Host`].

mod describe;
mod epilogue;
mod execute;
mod host;
mod memory;
mod program;
mod team;

pub use describe::{StepDescription, StepObserver};
pub use epilogue::Epilogue;
pub use execute::{Halt, RunInput};
pub use host::{Host, Launch, Layout, Operand, span};
pub use memory::Binding;
pub use program::{Action, Intermediates, Program, ProgramBuilder, windows};
pub use team::Team;
