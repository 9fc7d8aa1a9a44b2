//! Decides which calls of `nn.LSTM`, `nn.GRU` and `nn.RNN` on the CPU are compiled. An LSTM has a
//! routine of its own. The others are unrolled on fakes, so only short sequences of fixed length qualify.

use firesteel_capture::trace::{Call, Device, Term};
use firesteel_libtorch::helpers;
use pyo3::prelude::*;

use super::lowering::{Item, Lowering};
use crate::host::refusal::refuse;

/// The most cells to unroll, over all time steps, layers and directions. Each adds about a
/// millisecond of compile time.
const CELL_LIMIT: i64 = 256;
/// An exported model has no other way to run them.
const EXPORTED_CELL_LIMIT: i64 = 2048;

impl Lowering<'_, '_, '_, '_> {
    /// Refuses a recurrence that is better left to eager, and admits any other call. Gives the call
    /// to make instead, if PyTorch's own definition would not do.
    pub fn admit_recurrence(&mut self, name: &str, call: &Call) -> PyResult<Option<Call>> {
        let is_fused = name == "lstm" && !self.is_for_export;
        self.tracer.borrow_mut().is_in_lstm = is_fused;
        if !["gru", "lstm", "rnn_relu", "rnn_tanh"].contains(&name) {
            return Ok(None);
        }
        if self.tracer.borrow().device() != Device::CPU
            || is_fused && !self.options().has_routines()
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
        let call_in = |table: &str| {
            let callee = helpers::recurrence(self.py)?.getattr(table)?.get_item(name)?.unbind();
            Ok(Some(Call { callee, ..call.clone_ref(self.py) }))
        };
        if is_fused {
            return call_in("FUSED");
        }
        let stand_in = if self.is_for_export { call_in("UNROLLED")? } else { None };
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
            Some(steps) if steps * cells_per_step <= limit => Ok(stand_in),
            Some(_) => Err(refuse("it is too long to unroll")),
            None => Err(refuse("it would be unrolled, once for each length of sequence")),
        }
    }
}
