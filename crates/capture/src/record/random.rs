//! Records draws from Python's `random` module.
//!
//! A guard predicts each draw from a copy of the generator, and the prediction is an input of the
//! Trace. The real draw is a side effect, which a run makes at its end. So a run that fails has
//! drawn nothing.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::{Flow, Halt, Outcome, Recorder, Use, Visibility};
use crate::guard::Check;
use crate::object::{self, Arguments, Obj, id};
use crate::prelude;
use crate::trace::{Slot, TraceStep};

/// The methods of `random.Random` that take numbers and give one.
const METHODS: &str = "random getrandbits uniform randint randrange gauss normalvariate \
    lognormvariate expovariate betavariate gammavariate triangular";
/// Each prediction repeats the earlier draws, so a segment has at most this many.
const DRAW_LIMIT: usize = 32;

pub(super) struct Draw<'py> {
    generator: Obj<'py>,
    /// A tuple of the method's name and its arguments.
    call: Obj<'py>,
    read: u32,
}

impl<'py> Recorder<'py> {
    /// Records a call of a method of `random.Random`.
    pub(super) fn draw(
        &mut self,
        method: &Obj<'py>,
        arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let py = self.py;
        let name = method.getattr("__name__")?;
        let [generator, numbers @ ..] = &arguments.positional[..] else {
            return Err(self.opaque_call(method));
        };
        let class = generator.get_type();
        let is_usual = class.fully_qualified_name()? == "random.Random"
            && METHODS.split_whitespace().any(|it| it == object::chars(&name))
            && class.getattr(name.str()?)?.is(method)
            && self.is_outside(generator)
            && self.dict_of(generator).is_some_and(|own| {
                ["random", "getrandbits"]
                    .iter()
                    .all(|it| self.item(&own, &object::text(py, it)).is_none())
            })
            && arguments.keywords.is_empty()
            && numbers.iter().all(|number| self.is_number(number));
        if !is_usual {
            return Err(self.opaque_call(method));
        }
        let predict = prelude::get(py, "predict_draw");
        // Another thread could draw between the prediction and the real draw.
        let has_threads =
            self.read_call(&prelude::get(py, "has_other_threads"), &Arguments::default())?;
        if has_threads.is_truthy()?
            || self.is_left_to_eager(&predict)
            || self.draws.len() >= DRAW_LIMIT
            || numbers.iter().any(|number| self.is_tracked(number))
        {
            return Err(Halt::follow_up("a random number is drawn"));
        }
        self.specialise_for(numbers, Use::Text)?;
        self.before_write(generator, None)?;
        let call = object::tuple(py, &[&[name][..], numbers].concat())?;
        let earlier = self.draws.iter().filter(|draw| draw.generator.is(generator));
        let calls: Vec<_> = earlier.map(|draw| draw.call.clone()).chain([call.clone()]).collect();
        let access =
            self.call_access(&predict, &Arguments::of(&[generator, &object::tuple(py, &calls)?]))?;
        let generator = generator.clone();
        let number = self.effect(Visibility::Program, method, arguments)?;
        let number = self.read_varying(access, number);
        self.draws.push(Draw { generator, call, read: self.reads.values.len() as u32 - 1 });
        Ok(Flow::Value(number))
    }

    /// Discards the recording if it has branched on a draw. Each combination of outcomes would need
    /// a recording of its own, so later ones end the segment at each draw.
    pub(super) fn check_draws(&mut self) {
        if self.draws.is_empty() {
            return;
        }
        // `gauss` keeps every second number in an attribute, which guards would read before the draw.
        let paths = self.reads.guards.list(self.py);
        let mut is_fixed = paths.iter().any(|path| path.contains("gauss_next"));
        let mut drawn = FxHashSet::<Slot>::default();
        for &Draw { read, .. } in &self.draws {
            let checks = &self.reads.guards.reads[read as usize].checks;
            is_fixed |= checks.iter().any(|check| matches!(check, Check::Equal(_)));
            let value = self.reads.values[read as usize].as_ref();
            drawn.extend(value.and_then(|value| self.objects.known.get(&id(value))?.slot));
        }
        for step in &self.trace.steps {
            let mut follows = false;
            step.visit(&mut |slot| follows |= drawn.contains(&slot));
            match step {
                TraceStep::Assume(..) => is_fixed |= follows,
                TraceStep::Call(call) if follows => {
                    call.result.visit(&mut |it| _ = drawn.insert(it))
                }
                TraceStep::Call(_) => {}
            }
        }
        if is_fixed {
            self.leave_to_eager(&prelude::get(self.py, "predict_draw"));
        }
    }
}
