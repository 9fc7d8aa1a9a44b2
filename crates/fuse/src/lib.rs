//! Groups a graph of primitives into loop kernels.

use firesteel_ir::schedule::Schedule;
use firesteel_ir::{Fault, Graph};

pub fn schedule(_graph: &Graph) -> Result<Schedule, Fault> {
    Err(Fault("the fuser cannot schedule this graph".into()))
}

mod unfused;

pub use unfused::unfused;
