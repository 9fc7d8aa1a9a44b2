//! Records a `with warnings.catch_warnings():` block that only ignores warnings.
//!
//! Such a block leaves nothing behind, so runs skip it, along with the `warn` calls that it ignores.
//! That is wrong if a step warns, or if the segment ends inside the block. The recording is then
//! discarded, and the next one has a graph break here.

use pyo3::prelude::*;

use super::{Flow, Outcome, Recorder, Use};
use crate::object::{Arguments, Obj, none};
use crate::prelude;

impl<'py> Recorder<'py> {
    /// Records the class `catch_warnings`, one of its methods, or a function that adds a filter.
    pub(super) fn silence(
        &mut self,
        name: &str,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let class = prelude::get(py, "Silence");
        let value = match (name, &arguments.positional[..], self.silences.last().cloned()) {
            ("warnings.catch_warnings", [], _)
                if !self.is_left_to_eager(&class)
                    && ["record", "module"].iter().all(|it| arguments.keyword(it).is_none())
                    && self.specialise_for(arguments.values(), Use::Text)? =>
            {
                self.hold(callee, arguments.clone())?
            }
            ("warnings.catch_warnings.__enter__", [manager], _) if !self.is_outside(manager) => {
                self.silences.push(class.call1((manager,))?);
                none(py)
            }
            ("warnings.catch_warnings.__exit__", [manager, ..], Some(block))
                if block.getattr("manager")?.is(manager) =>
            {
                self.silences.pop();
                let [has_warned, has_other_filters] = block.call_method0("leave")?.extract()?;
                // Many warnings come only once in a process, so a second recording is worth a try.
                // Leaving `__exit__` to eager only notes that this was the first.
                if has_other_filters || has_warned && self.is_left_to_eager(callee) {
                    self.leave_to_eager(&class);
                } else if has_warned {
                    self.leave_to_eager(callee);
                }
                none(py)
            }
            ("warnings.simplefilter" | "warnings.filterwarnings", _, Some(block))
                if self.specialise_for(arguments.values(), Use::Text)? =>
            {
                arguments.clone().after(callee.clone()).pass_to(&block.getattr("add_filter")?)?
            }
            _ => return Err(self.opaque_call(callee)),
        };
        Ok(Flow::Value(value))
    }

    /// Whether a block ignores the warning that `warn_at` would give for these arguments.
    pub(super) fn is_silenced(&mut self, warning: &Arguments<'py>) -> Outcome<'py, bool> {
        for block in self.silences.clone() {
            self.specialise_for(warning.values(), Use::Text)?;
            if warning.pass_to(&block.getattr("ignores")?)?.is_truthy()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn before_step_that_may_warn(&mut self) {
        if !self.silences.is_empty() {
            self.leave_to_eager(&prelude::get(self.py, "Silence"));
        }
    }

    pub(super) fn end_inside_silence(&mut self, is_transient: bool) {
        if !self.silences.is_empty() && !is_transient {
            self.leave_to_eager(&prelude::get(self.py, "Silence"));
        }
        self.is_discarded |= !self.silences.is_empty();
    }
}
