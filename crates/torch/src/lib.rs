//! Joins the compiler to PyTorch. Each folder imports only those below it in this table:
//!
//! | Folder | Job |
//! |---|---|
//! | [`record`] | What the recorder knows of PyTorch |
//! | [`execute`] | Runs a Trace as compiled regions and eager steps, and picks their variants |
//! | `autograd` | Traces a region's backward, and gives its results their autograd nodes |
//! | [`lower`] | Replays torch calls on fake tensors, which gives a Graph |
//! | [`replay`] | Runs the steps of a Trace eagerly, and rolls back a run that fails |
//! | [`host`] | Runs Programs on PyTorch's tensors, threads and operators |

mod autograd;
pub mod execute;
pub mod host;
pub mod lower;
pub mod record;
pub mod replay;

use pyo3::prelude::*;

/// Adds what the package's Python imports from the extension module.
pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Refusal", module.py().get_type::<host::refusal::Refusal>())?;
    module.add_class::<record::Role>()?;
    module.add_function(wrap_pyfunction!(lower::rules::operator_names, module)?)?;
    module.add_function(wrap_pyfunction!(lower::rules::results_on_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(record::global_flags, module)?)?;
    module.add_function(wrap_pyfunction!(record::with_possible_node_hooks, module)?)?;
    module.add_function(wrap_pyfunction!(replay::generators::accelerator_states, module)?)?;
    module.add_function(wrap_pyfunction!(replay::generators::generator_position, module)?)?;
    module.add_function(wrap_pyfunction!(replay::generators::save_generators, module)?)
}
