//! Records `print` and `warnings.warn` as side effects, which are replayed after the Trace has run.
//! Where the program could notice the delay, the call is a graph break instead.

use pyo3::prelude::*;

use super::{Flow, Halt, Outcome, Recorder, Use, Visibility};
use crate::machine::LiveFrame;
use crate::object::{Arguments, Obj, int, none, text};
use crate::prelude;

impl<'py> Recorder<'py> {
    pub(super) fn print(
        &mut self,
        print: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let advice = "To keep one graph, print only strings and numbers, or print outside the compiled function.";
        if self.tracked_in(arguments.values(), Use::Show).is_none() {
            return Err(Halt::because(
                "`print` is given something other than plain values",
                advice,
            ));
        }
        if self.control.has_handler
            || !self
                .read_call(&prelude::get(py, "prints_natively"), &Arguments::default())?
                .is_truthy()?
        {
            return Err(Halt::follow_up("`print` may raise into a handler, or run Python code"));
        }
        let mut arguments = arguments.clone();
        for value in &mut arguments.positional {
            if !self.is_immutable(value)
                && let Flow::Value(rendered) =
                    self.pure(&prelude::get(py, "str"), &Arguments::of(&[value]))?
            {
                *value = rendered;
            }
        }
        Ok(Flow::Value(self.effect(Visibility::Program, print, arguments)?))
    }

    pub(super) fn warn<'a>(
        &mut self,
        callers: impl Iterator<Item = &'a LiveFrame<'py>>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>>
    where
        'py: 'a,
    {
        let py = self.py;
        let level = arguments
            .get(2, "stacklevel")
            .and_then(|level| level.extract::<usize>().ok())
            .unwrap_or(1);
        let is_plain = arguments.values().all(|value| self.is_immutable(value));
        let (true, Some(message), Some(frame)) =
            (is_plain, arguments.get(0, "message"), callers.take(level.max(1)).last())
        else {
            return Err(self.opaque_call(prelude::known(py).warn.bind(py)));
        };
        let category = arguments.get(1, "category").cloned().unwrap_or_else(|| none(py));
        let place = [
            text(py, &frame.code.file),
            int(py, frame.current().line.into()),
            text(py, &frame.code.module),
        ];
        let arguments = Arguments::of(&[message, &category, &place[0], &place[1], &place[2]]);
        if self.is_dry_run() || self.is_silenced(&arguments)? {
            return Ok(Flow::Value(none(py)));
        }
        if self
            .read_call(&prelude::get(py, "may_raise_warning"), &Arguments::of(&[&category]))?
            .is_truthy()?
        {
            return Err(Halt::follow_up("a filter may turn a warning into an error"));
        }
        let result = self.effect(Visibility::Internal, &prelude::get(py, "warn_at"), arguments);
        result
            .map(Flow::Value)
            .map_err(|error| Halt::unknown("showing a warning fails").after(Err(error)))
    }
}
