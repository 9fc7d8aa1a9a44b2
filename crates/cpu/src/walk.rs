//! Questions about the statements of a Kernel.

use firesteel_ir::kernel::{Loop, Statement};

/// The loops directly in `body`.
pub fn loops(body: &[Statement]) -> impl Iterator<Item = &Loop> {
    body.iter().filter_map(|statement| if let Statement::Loop(inner) = statement { Some(inner) } else { None })
}
