//! Decides which calls of `nn.GRU` and `nn.RNN` are compiled. PyTorch's own definition unrolls them
//! on fakes, so only short sequences of fixed length on the CPU qualify. `nn.LSTM` uses
//! eager's fused kernel, except in an exported model.

use firesteel_capture::trace::{Call, Device, Term};
use pyo3::prelude::*;

use super::lowering::{Item, Lowering};
use crate::host::refusal::refuse;

/// The most cells to unroll, over all time steps, layers and directions. Each adds about a
/// millisecond of compile time.
const CELL_LIMIT: i64 = 256;
/// An exported model has no other way to run them.
const EXPORTED_CELL_LIMIT: i64 = 2048;

impl Lowering<'_, '_, '_, '_> {
    /// Refuses a recurrence that is better left to eager, and admits any other call.
    pub fn admit_recurrence(&mut self, name: &str, call: &Call) -> PyResult<()> {
        if !["gru", "lstm", "rnn_relu", "rnn_tanh"].contains(&name) {
            return Ok(());
        } else if name == "lstm" && !self.is_for_export
            || self.tracer.borrow().device() != Device::CPU
        {
            return Err(refuse("eager has a fused kernel for it"));
        }
        use Term::{Constant, List, Slot};
        let [
            Slot(input),
            _,
            List(_),
            _,
            Constant(layers),
            _,
            _,
            Constant(both_ways),
            Constant(batch_first),
        ] = &call.args[..]
        else {
            return Err(refuse("its sequences are packed"));
        };
        let Item::Tensor(input) = self.item(*input)? else {
            return Err(refuse("it takes no tensor"));
        };
        let time = usize::from(batch_first.is_truthy(self.py)?);
        let steps = self
            .tracer
            .borrow()
            .place(&input)?
            .meta
            .sizes
            .get(time)
            .and_then(|size| size.as_const());
        let cells_per_step =
            layers.extract::<i64>(self.py)? * (1 + i64::from(both_ways.is_truthy(self.py)?));
        let limit = if self.is_for_export { EXPORTED_CELL_LIMIT } else { CELL_LIMIT };
        match steps {
            Some(steps) if steps * cells_per_step <= limit => Ok(()),
            Some(_) => Err(refuse("it is too long to unroll")),
            None => Err(refuse("it would be unrolled, once for each length of sequence")),
        }
    }
}
