//! Rewrites of tensor graphs.

mod decompose;
mod rebuild;
mod simplify;

pub use decompose::decompose;
pub use simplify::simplify;
mod layout;

pub use layout::choose_layouts;
pub mod functional;
pub mod partition;
