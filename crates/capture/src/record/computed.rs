//! Builds the Trace from the tensors and numbers that are computed again on every run.
//!
//! A call is recorded in two parts: `prepare` turns its arguments into terms, and `commit` binds
//! its results to slots. Tracked scalars stay symbolic until Python needs their values, and are
//! then specialised. Dead-code elimination runs at the end.

use cranelift_entity::SecondaryMap;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyList};

use super::Objects;
use super::{Halt, Outcome, RebuildCall, Recorder, Use, Widening};
use crate::guard::{self, Check, GuardSource};
use crate::kind::Kind;
use crate::message::describe;
use crate::object::{self, Arguments, Obj, chars, id, items};
use crate::trace::{
    Call, CallEffects, Modes, Observed, Pattern, Slot, Term, TraceInput, TraceStep,
};

/// See `Computed::has_large_tensor`.
const LARGE_ELEMENTS: i64 = 1 << 20;

/// What a number, or the sizes of a tensor, may depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variation {
    /// Nothing: guards fix the value.
    #[default]
    Fixed,
    /// The sizes and numbers among the inputs.
    Inputs,
    /// The elements of tensors.
    Data,
}

/// The arguments of a call that is about to become a step.
pub struct Pending<'py> {
    args: Vec<Term>,
    kwargs: Vec<(String, Term)>,
    modes: Modes,
    pub tensors: Vec<(Obj<'py>, Slot)>,
    /// The greatest variation among the sizes of the tensor arguments. The next two fields are the
    /// same for the int and float arguments.
    pub sizes: Variation,
    pub ints: Variation,
    pub floats: Variation,
}

fn observe_number(number: &Obj<'_>) -> Observed {
    match (number.cast::<PyBool>(), number.cast::<PyFloat>()) {
        (Ok(truth), _) => Observed::Bool(truth.is_true()),
        (_, Ok(float)) => Observed::Float(float.value()),
        _ => number.extract().map_or(Observed::Object, Observed::Int),
    }
}

impl<'py> Recorder<'py> {
    fn new_slot(&mut self, object: &Obj<'py>, observed: Observed, variation: Variation) -> Slot {
        let slot = self.trace.slots.push(observed);
        self.computed.variations[slot] = variation;
        self.info_mut(object).slot = Some(slot);
        slot
    }

    fn new_input(
        &mut self,
        object: &Obj<'py>,
        read: u32,
        observed: Observed,
        varying: u64,
    ) -> Slot {
        let is_fixed = varying == 0 && matches!(observed, Observed::Tensor(_));
        let slot = self.new_slot(
            object,
            observed,
            if is_fixed { Variation::Fixed } else { Variation::Inputs },
        );
        self.trace.inputs.push(TraceInput { slot, name: String::new(), varying });
        self.computed.input_reads.push(read);
        slot
    }

    /// The slot of a tensor. On first use, an outside tensor is guarded and becomes an input.
    pub fn tensor(&mut self, tensor: &Obj<'py>) -> Outcome<'py, Slot> {
        let unfit = || {
            Halt::unknown(format!(
                "only plain dense tensors are compiled, and this {} is none",
                describe(&tensor.get_type())
            ))
        };
        let known = self.objects.known.get_mut(&id(tensor)).ok_or_else(unfit)?;
        if let Some(slot) = known.slot {
            return Ok(slot);
        }
        let read = known.read.ok_or_else(unfit)?;
        let is_guarded = std::mem::replace(&mut known.opened, true);
        let Some(facts) = self.library.facts(tensor) else {
            if !is_guarded {
                self.require(read, Check::Tensor(self.library.guard(tensor, 0)));
            }
            return Err(if self.library.is_on_unsupported_device(tensor) {
                unfit().for_rest_of_call()
            } else {
                unfit()
            });
        };
        let seen = self.history.observe(self.reads.paths[read as usize] ^ 1, &facts.sizes);
        let seen = if self.widening == Widening::Never { 0 } else { seen };
        let varying = self.library.varying_sizes(tensor, seen, self.widening == Widening::Inputs);
        self.require(read, Check::Tensor(self.library.guard(tensor, varying)));
        Ok(self.new_input(tensor, read, Observed::Tensor(facts), varying))
    }

    pub fn observed(&self, slot: Slot) -> &Observed {
        &self.trace.slots[slot]
    }

    pub fn variation(&self, slot: Slot) -> Variation {
        self.computed.variations[slot]
    }

    /// The mask of dynamic dimensions, if the slot is an input.
    pub fn varying_sizes(&self, slot: Slot) -> Option<u64> {
        let found = self.trace.inputs.binary_search_by_key(&slot, |input| input.slot);
        found.ok().map(|position| self.trace.inputs[position].varying)
    }

    /// Whether an input has a dimension of this size that guards fix.
    pub fn is_fixed_size(&self, size: i64) -> bool {
        self.trace.inputs.iter().any(|input| match &self.trace.slots[input.slot] {
            Observed::Tensor(facts) => (0..)
                .zip(&facts.sizes)
                .any(|(dim, it)| *it == size && input.varying >> dim & 1 == 0),
            _ => false,
        })
    }

    /// Notes a count that the next step depends on. Says whether an earlier recording had another.
    pub fn has_count_varied(&mut self, count: i64) -> bool {
        self.history.observe(!(self.trace.steps.len() as u64), &[count]) != 0
    }

    /// Notes that a step has changed the sizes of a tensor in place.
    pub fn vary(&mut self, slot: Slot, variation: Variation) {
        self.computed.variations[slot] = self.computed.variations[slot].max(variation);
    }

    /// Whether the recorder knows this object by identity, as it does tensors and tracked scalars.
    pub fn is_tracked(&self, value: &Obj<'py>) -> bool {
        self.objects.known.contains_key(&id(value))
    }

    /// The slot of a tracked number, or of an object for which [`super::Library::is_operand`] holds.
    fn number(&mut self, number: &Obj<'py>) -> Option<Slot> {
        let &super::ObjectInfo { read, slot, .. } = self.objects.known.get(&id(number))?;
        slot.or_else(|| Some(self.new_input(number, read?, observe_number(number), 0)))
    }

    /// Specialises a tracked scalar to its current value: by a guard if it was read, or by an
    /// `Assume` step if it was computed. Breaks the graph if it depends on a tensor's elements.
    pub fn specialise(&mut self, tracked: &Obj<'py>) -> Outcome<'py, ()> {
        let is_tracked = matches!(self.kind(tracked), Kind::Number | Kind::Text | Kind::Value);
        let Some(known) = self.objects.known.get(&id(tracked)).filter(|_| is_tracked) else {
            return Ok(());
        };
        match (known.read, known.slot, known.rebuild.clone()) {
            (Some(read), ..) => {
                let check = Check::Equal(self.constant(tracked));
                self.require(read, check);
            }
            (_, Some(slot), _) if self.computed.variations[slot] == Variation::Data => {
                return Err(Halt::on_data(
                    "Python needs a number that depends on the elements of a tensor",
                ));
            }
            (_, Some(slot), _) => {
                // `Assume` tests equality, and `0.0 == -0.0`, so specialise the sign too.
                if tracked.cast::<PyFloat>().is_ok_and(|float| float.value() == 0.0) {
                    let sign =
                        self.arithmetic("math.copysign", &[&object::int(self.py, 1), tracked])?;
                    self.specialise(&sign)?;
                }
                self.trace.steps.push(TraceStep::Assume(slot, tracked.clone().unbind()));
            }
            (.., Some(rebuild)) => {
                self.specialise_for(rebuild.arguments.values(), Use::Text)?;
            }
            _ => {}
        }
        self.objects.known.remove(&id(tracked));
        Ok(())
    }

    /// Turns arguments into terms. Breaks the graph if one is not a tensor, a number, a constant or
    /// a sequence of those.
    pub fn prepare(&mut self, arguments: &Arguments<'py>) -> Outcome<'py, Pending<'py>> {
        self.release_dead_objects();
        let fixed = Variation::Fixed;
        let modes = self.library.modes();
        let mut pending = Pending {
            args: Vec::new(),
            kwargs: Vec::new(),
            modes,
            tensors: Vec::new(),
            sizes: fixed,
            ints: fixed,
            floats: fixed,
        };
        pending.args = self.terms(&arguments.positional, &mut pending, 0)?;
        for (name, value) in &arguments.keywords {
            let term = self.term(value, &mut pending, 0)?;
            pending.kwargs.push((chars(name).into(), term));
        }
        Ok(pending)
    }

    fn terms(
        &mut self,
        values: &[Obj<'py>],
        pending: &mut Pending<'py>,
        depth: usize,
    ) -> Outcome<'py, Vec<Term>> {
        values.iter().map(|value| self.term(value, pending, depth + 1)).collect()
    }

    fn term(
        &mut self,
        value: &Obj<'py>,
        pending: &mut Pending<'py>,
        depth: usize,
    ) -> Outcome<'py, Term> {
        Ok(match self.kind(value) {
            Kind::Tensor => {
                let slot = self.tensor(value)?;
                pending.tensors.push((value.clone(), slot));
                pending.sizes = pending.sizes.max(self.computed.variations[slot]);
                Term::Slot(slot)
            }
            Kind::Number if self.is_tracked(value) => {
                let slot = self.number(value).ok_or_else(|| {
                    Halt::on_data("the class of a number depends on a tensor's elements")
                })?;
                let most = if value.is_instance_of::<PyFloat>() {
                    &mut pending.floats
                } else {
                    &mut pending.ints
                };
                *most = self.computed.variations[slot].max(*most);
                Term::Slot(slot)
            }
            kind if kind.is_atom() || self.is_constant(value) => {
                self.specialise(value)?;
                Term::Constant(value.clone().unbind())
            }
            Kind::Tuple if depth < 32 => Term::Tuple(self.terms(items(value), pending, depth)?),
            Kind::List if depth < 32 => {
                self.open(value);
                Term::List(self.terms(items(&guard::members(value)?), pending, depth)?)
            }
            Kind::Slice => {
                let parts = self.terms(&slice_parts(value)?, pending, depth)?;
                Term::Slice(
                    parts.into_boxed_slice().try_into().ok().expect("a slice has three parts"),
                )
            }
            kind => {
                let is_operand = matches!(kind, Kind::Other) && self.library.is_operand(value);
                let Some(slot) = is_operand.then(|| self.number(value)).flatten() else {
                    let cause = format!("a tensor call is given {}", describe(value));
                    return Err(Halt::unknown(cause));
                };
                self.distinguish(value);
                Term::Slot(slot)
            }
        })
    }

    /// Appends a step for a call that has been made. Returns the result for the interpreter to use,
    /// with its numbers replaced by tracked scalars.
    pub fn commit(
        &mut self,
        callee: &Obj<'py>,
        pending: Pending<'py>,
        result: Obj<'py>,
        effects: CallEffects,
        variation: Variation,
    ) -> Outcome<'py, Obj<'py>> {
        if !self.can_hold(&result, variation) {
            let halt = match variation {
                Variation::Data => Halt::on_data(format!(
                    "Python needs the result of `{}`, which depends on the elements of a tensor",
                    describe(callee)
                )),
                _ => Halt::unknown(format!(
                    "`{}` gives {}, which a graph cannot hold",
                    describe(callee),
                    describe(&result)
                )),
            };
            return Err(halt.after(Ok(result)));
        }
        let mut assumptions = Vec::new();
        let (pattern, value) = self.bind(result, variation, &mut assumptions)?;
        let Pending { args, kwargs, modes, .. } = pending;
        let callee = callee.clone().unbind();
        let origin = Default::default();
        self.trace.steps.push(TraceStep::Call(Call {
            callee,
            args,
            kwargs,
            result: pattern,
            modes,
            effects,
            origin,
        }));
        self.trace.steps.append(&mut assumptions);
        Ok(value)
    }

    fn can_hold(&mut self, result: &Obj<'py>, variation: Variation) -> bool {
        match self.kind(result) {
            Kind::Tensor => self.library.result_facts(result).is_some(),
            Kind::Number => observe_number(result) != Observed::Object,
            Kind::Tuple | Kind::List => result
                .try_iter()
                .into_iter()
                .flatten()
                .flatten()
                .all(|part| self.can_hold(&part, variation)),
            Kind::Other => self.library.is_operand(result),
            kind => result.is_none() || kind.is_atom() && variation < Variation::Data,
        }
    }

    fn bind(
        &mut self,
        result: Obj<'py>,
        variation: Variation,
        assumptions: &mut Vec<TraceStep>,
    ) -> Outcome<'py, (Pattern, Obj<'py>)> {
        let pattern = match self.kind(&result) {
            Kind::Tensor if self.is_tracked(&result) => Pattern::Same(self.tensor(&result)?),
            Kind::Tensor => {
                let observed =
                    self.library.result_facts(&result).map_or(Observed::Object, Observed::Tensor);
                let mut variation = variation;
                if let Observed::Tensor(facts) = &observed {
                    // A replay checks the rank of a plain tensor, and a scalar has no other size.
                    if facts.sizes.is_empty() && facts.dtype.is_some() {
                        variation = Variation::Fixed;
                    }
                    self.computed.has_large_tensor |=
                        facts.sizes.iter().product::<i64>() >= LARGE_ELEMENTS;
                }
                Pattern::Bind(self.new_slot(&result, observed, variation))
            }
            Kind::Other => match self.number(&result) {
                Some(slot) => Pattern::Same(slot),
                None => Pattern::Bind(self.new_slot(&result, Observed::Object, Variation::Fixed)),
            },
            Kind::Number => {
                let tracked = object::tracked(&result).expect("it fits in a slot");
                let slot = self.new_slot(
                    &tracked,
                    observe_number(&result),
                    variation.max(Variation::Inputs),
                );
                return Ok((Pattern::Bind(slot), tracked));
            }
            kind @ (Kind::Tuple | Kind::List) => {
                let parts = result.try_iter()?.map(|part| self.bind(part?, variation, assumptions));
                let (patterns, values): (Vec<_>, Vec<_>) = parts.collect::<Result<_, _>>()?;
                let value = match kind {
                    Kind::List => PyList::new(self.py, values)?.into_any(),
                    _ => object::tuple_of_class(&result.get_type(), &values)?,
                };
                return Ok((Pattern::Items(patterns), value));
            }
            // Bools are singletons and cannot be tracked by identity, so specialise them at once.
            _ if result.is_instance_of::<PyBool>() => {
                let slot = self.trace.slots.push(observe_number(&result));
                assumptions.push(TraceStep::Assume(slot, result.clone().unbind()));
                Pattern::Bind(slot)
            }
            _ => Pattern::Constant(result.clone().unbind()),
        };
        Ok((pattern, result))
    }

    /// Lets go of the objects that the segment has made and dropped, so that recording needs no
    /// more memory than eager.
    fn release_dead_objects(&mut self) {
        let Objects { known, made, allowance, .. } = &mut self.objects;
        if made.len() <= *allowance && !self.computed.has_large_tensor {
            return;
        }
        // Newest first, so that a container goes before the tensors that it holds.
        made.reverse();
        made.retain(|address| {
            // A value that has been specialised is no longer known.
            let Some(info) = known.get(address) else { return false };
            let is_outside = info.read.is_some();
            let is_dead = !is_outside && object::references(&info.object) == 1;
            if is_dead {
                known.remove(address);
            }
            !is_outside && !is_dead
        });
        made.reverse();
        *allowance = made.len() + made.len() / 16;
    }

    /// Records a function of numbers, some of which are tracked scalars. If the call raises or the
    /// Trace cannot hold its result, the arguments are specialised instead.
    pub fn compute(
        &mut self,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
        may_fail: bool,
    ) -> Outcome<'py, Obj<'py>> {
        let pending = self.prepare(arguments)?;
        let variation = pending.ints.max(pending.floats);
        let result = arguments.pass_to(callee);
        // An assertion holds in every run that returns, so its outcome is assumed even for data.
        let is_assumed =
            result.as_ref().is_ok_and(|it| it.is_instance_of::<PyBool>()) && self.is_asserted();
        let variation = if is_assumed { Variation::Inputs } else { variation };
        match result {
            Ok(result)
                if self.can_hold(&result, variation) && self.kind(&result) != Kind::Value =>
            {
                let result = self.commit(
                    callee,
                    pending,
                    result,
                    CallEffects { may_fail, ..CallEffects::default() },
                    variation,
                )?;
                let rebuild = RebuildCall { callee: callee.clone(), arguments: arguments.clone() };
                self.computed.last_arithmetic = Some((result.clone(), rebuild));
                Ok(result)
            }
            Ok(_) if variation == Variation::Data => {
                Err(Halt::on_data("a branch depends on the elements of a tensor"))
            }
            result => {
                self.specialise_for(arguments.values(), Use::Text)?;
                Ok(result?)
            }
        }
    }

    /// Removes unused arithmetic and inputs, and names the remaining inputs. Returns the guard read
    /// behind each input.
    pub(super) fn prune(&mut self) -> Vec<u32> {
        let mut used = SecondaryMap::<Slot, bool>::new();
        self.trace.outputs.iter().for_each(|slot| used[*slot] = true);
        let mut steps = Vec::with_capacity(self.trace.steps.len());
        while let Some(step) = self.trace.steps.pop() {
            if let TraceStep::Call(Call { result: Pattern::Bind(slot), effects, .. }) = &step
                && matches!(self.trace.slots[*slot], Observed::Int(_) | Observed::Float(_))
                && !(used[*slot]
                    || effects.may_fail
                    || effects.random
                    || !effects.writes.is_empty())
            {
                continue;
            }
            step.visit(&mut |slot| used[slot] = true);
            steps.push(step);
        }
        self.trace.steps.extend(steps.into_iter().rev());
        let mut reads = Vec::new();
        for (mut input, read) in
            std::mem::take(&mut self.trace.inputs).into_iter().zip(&self.computed.input_reads)
        {
            if used[input.slot] {
                input.name = self
                    .library
                    .display_path(self.reads.guards.path(self.py, GuardSource::Read(*read)));
                self.trace.inputs.push(input);
                reads.push(*read);
            }
        }
        reads
    }
}

pub(super) fn slice_parts<'py>(slice: &Obj<'py>) -> PyResult<[Obj<'py>; 3]> {
    let py = slice.py();
    Ok([
        slice.getattr(intern!(py, "start"))?,
        slice.getattr(intern!(py, "stop"))?,
        slice.getattr(intern!(py, "step"))?,
    ])
}
