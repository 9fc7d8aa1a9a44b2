//! Turns torch calls into a Graph, by replaying them on fake tensors under a dispatch mode.
//!
//! PyTorch decomposes composite operators and runs autograd as it would for real tensors. Only
//! plain ATen calls reach the mode, and each becomes a node.
//!
//! | Module | Job |
//! |---|---|
//! | `lowering`, `numbers`, `fractions` | Replay the steps of one region: torch calls, and arithmetic on numbers |
//! | `import`, `checks`, `example_values` | Make fakes, symbols and entry checks for its inputs |
//! | `fake`, `symbolic`, `wrapper`, `mirror` | Fakes, symbolic sizes, subclasses, complex views |
//! | `dispatch`, `schema`, `rules` | The dispatch mode, and the rule for each overload |
//! | `shape_probes`, `shape_inference`, `custom` | Layouts for operators that the table lacks |
//! | `overrides`, `placement`, `recurrence` | Further reasons to leave a call to eager |
//! | `attention` | The results of CUDA's fused attention |
//! | `outputs` | Makes the objects that eager would have given from the Graph's outputs |
//! | `compile`, `verify` | Run `firesteel-compiler` on the Graph, and optionally check with ATen |

mod attention;
pub(crate) mod checks;
pub(crate) mod compile;
pub(crate) mod custom;
mod dispatch;
pub(crate) mod example_values;
pub(crate) mod fake;
mod fractions;
pub(crate) mod import;
pub(crate) mod lowering;
mod mirror;
mod numbers;
pub(crate) mod outputs;
pub(crate) mod overrides;
mod placement;
mod recurrence;
pub(crate) mod rules;
pub(crate) mod schema;
mod shape_inference;
mod shape_probes;
pub(crate) mod symbolic;
mod verify;
pub(crate) mod wrapper;

pub use compile::Options;
