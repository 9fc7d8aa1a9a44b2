//! Rewrites of tensor graphs.

mod decompose;
mod simplify;

pub use decompose::decompose;
pub use simplify::simplify;
