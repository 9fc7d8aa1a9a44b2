//! Passes over tensor graphs: functionalisation, decomposition, simplification, layout choice,
//! freezing, undo plans, and the split of a forward from its backward.

mod decompose;
mod excerpt;
mod freeze;
pub mod functional;
mod layout;
pub mod partition;
mod rebuild;
mod simplify;
pub mod undo;

pub use decompose::{decompose, decompose_except};
pub use freeze::{Frozen, freeze};
pub use layout::choose_layouts;
pub use simplify::simplify;

pub use excerpt::ancestors;
