//! Rewrites of tensor graphs.

mod decompose;
mod freeze;
pub mod functional;
mod layout;
pub mod partition;
mod rebuild;
mod simplify;

pub use decompose::{decompose, decompose_except};
pub use freeze::{Frozen, freeze};
pub use layout::choose_layouts;
pub use simplify::simplify;
