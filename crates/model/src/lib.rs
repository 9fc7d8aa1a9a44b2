//! Loads and runs a model that `firesteel.export` has saved. It needs neither Python nor PyTorch.
//!
//! ```no_run
//! use firesteel_model::{Model, TensorView};
//!
//! let model = Model::load("encoder.firesteel")?;
//! let ids = [101i64, 7592, 2088, 102];
//! let results = model.run(&[TensorView::new(&ids, &[1, 4])])?;
//! let embedding: &[f32] = results[0].as_slice().expect("the result is f32");
//! # Ok::<(), firesteel_model::Error>(())
//! ```
//!
//! Loading maps the file, checks it, and compiles it for the processor at hand. Tensors go in and
//! come out in the order of the [`Signature`], and are always contiguous in row-major order. Any
//! number of threads may call one [`Model`].
//!
//! A file need not be trusted: its graphs are verified at each new set of sizes before they run.
//! `docs/export.md` has the format and its limits.

mod describe;
mod error;
mod file;
mod host;
mod model;
mod plan;
mod pool;
mod signature;
mod tensor;
mod variant;
mod verify;

pub use error::Error;
pub use file::{Manifest, VERSION, Weight};
pub use firesteel_ir::DType;
pub use firesteel_ir::machine::Threads;
pub use model::Model;
pub use signature::{Constant, Dim, Extent, Input, Parameter, Signature, Tree};
pub use tensor::{Element, Tensor, TensorView, dtype_name, dtype_named};
pub use variant::{Misfit, Source, StoredVariant, Variant};
