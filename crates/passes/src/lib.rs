//! Passes over tensor graphs: functionalisation, decomposition, simplification, layout choice,
//! freezing, undo plans, and the split of a forward from its backward.

mod clamp;
mod decompose;
mod excerpt;
mod freeze;
pub mod functional;
mod layout;
mod narrow;
mod pack;
mod pad;
pub mod partition;
mod rebuild;
mod simplify;
pub mod undo;
mod widen;

pub use clamp::clamp_indices;
pub use decompose::{decompose, decompose_by, decompose_except};
pub use excerpt::ancestors;
pub use freeze::{Frozen, freeze};
pub use layout::choose_layouts;
pub use narrow::read_narrow_weights;
pub use pack::pack_weights;
pub use pad::pad_products;
pub use simplify::simplify;
pub use widen::widen_halves;
