//! Lowers one region: replays its steps on fakes, and checks each result against its example value.
//! The region ends at the first step that is refused.

use std::collections::BTreeSet;
use std::ops::Range;

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_capture::trace::{
    Call, Modes, Observed, Pattern, Slot, TensorFacts, Term, Trace, TraceStep,
};
use firesteel_ir::events::{Phase, Stage};
use firesteel_ir::{Condition, Size};
use firesteel_passes::functional::Place;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFunction, PyList, PyTuple, PyType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Options;
use super::checks::Check;
use super::compile::Failure;
use super::example_values::ExampleValues;
use super::fake::Tracer;
use super::fractions::Fraction;
use super::import::Feed;
use super::symbolic::{Number, Symbols};
use crate::host::refusal::refuse;
use crate::host::refusal::{is_refusal, may_reject};
use crate::host::tensors::borrow;
use crate::replay::Script;
use crate::replay::invoke;
use crate::replay::transforms::Subprogram;
use firesteel_capture::object::Obj;
use firesteel_capture::prelude;
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::{self, DispatchModeGuard, IsolatedAutograd};
use std::sync::Arc;

/// The tensor methods that a fake answers as a real tensor would, though they reach no ATen
/// operator.
const QUERIES: [&str; 7] =
    ["size", "stride", "numel", "nelement", "dim", "is_contiguous", "sym_size"];

/// What stands for a slot during lowering: a fake tensor, or a number that may be symbolic.
#[derive(Clone)]
pub enum Item<'py> {
    Tensor(Obj<'py>),
    Number(Number),
}

/// How to lower a region, given where it runs and what earlier attempts have shown.
#[derive(Clone, Copy)]
pub struct LoweringPolicy {
    /// Whether to specialise on a float's value where an operator cannot take a varying float.
    pub may_fix_floats: bool,
    /// Whether operators that the table lacks are left to eager, since the derivative of one could
    /// not be traced.
    pub table_ops_only: bool,
    /// Whether an eager checkpoint surrounds the region, so that it should save only its inputs.
    pub is_checkpointed: bool,
    /// Whether the Graph will run without Python or ATen, so that it must do all the work itself.
    pub is_for_export: bool,
}

/// The state of one attempt to lower a region.
pub struct Lowering<'l, 'r, 'a, 'py> {
    pub py: Python<'py>,
    pub script: &'l Arc<Script>,
    pub(super) options: Options,
    pub trace: &'l Trace,
    pub example_values: &'l mut ExampleValues<'r, 'a, 'py>,
    pub tracer: Bound<'py, Tracer>,
    pub symbols: Symbols,
    pub items: SecondaryMap<Slot, Option<Item<'py>>>,
    /// The slots in `items` that are bound before the Graph runs.
    pub imported: EntitySet<Slot>,
    pub feeds: Vec<Feed<'py>>,
    pub checks: Vec<Check>,
    /// The results of float operations in the Graph for which Python would raise rather than give
    /// infinity or NaN.
    pub must_be_finite: Vec<Place>,
    /// The roots of backward passes that freed their graphs.
    pub spent: Vec<Obj<'py>>,
    pub runs_backward: bool,
    pub is_checkpointed: bool,
    pub(super) is_for_export: bool,
    /// For export: the floats that are fractions of sizes.
    pub(super) fractions: FxHashMap<Slot, Fraction>,
    /// For export: the floats that follow from sizes alone, each with the slots of its operands.
    pub(super) floats_of_sizes: FxHashMap<Slot, SmallVec<[Slot; 4]>>,
    /// Whether the region's torch calls run in inference mode. `None` before the first call.
    pub inference: Option<bool>,
    /// The conditions that are already in `checks`.
    checked: BTreeSet<Condition>,
    /// The symbols made so far, by example value.
    pub by_example: FxHashMap<i64, Size>,
    /// For each input of the Trace, a bit mask of the sizes that its guards leave free.
    pub varying: SecondaryMap<Slot, Option<u64>>,
    /// A refused call has already added nodes, so the Graph must be built again without it.
    has_stray_nodes: bool,
    /// The custom operators that have been admitted for differentiation.
    differentiated: Vec<Obj<'py>>,
}

impl<'l, 'r, 'a, 'py> Lowering<'l, 'r, 'a, 'py> {
    pub fn new(
        py: Python<'py>,
        script: &'l Arc<Script>,
        options: Options,
        example_values: &'l mut ExampleValues<'r, 'a, 'py>,
        policy: LoweringPolicy,
    ) -> PyResult<Self> {
        if private::has_dispatch_mode(py)? {
            return Err(refuse("a dispatch mode is active"));
        }
        let symbols = Symbols::default();
        let trace = &*script.trace;
        let mut varying = SecondaryMap::new();
        symbols.lock().may_fix_floats = policy.may_fix_floats;
        trace.inputs.iter().for_each(|input| varying[input.slot] = Some(input.varying));
        let tracer = Tracer::new(py, symbols.clone())?;
        tracer.borrow_mut().table_ops_only = policy.table_ops_only;
        tracer.borrow_mut().is_for_export = policy.is_for_export;
        tracer.borrow_mut().notes_results = script.tracks_gradients;
        let checks = vec![Check::Overrides(tracer.borrow().overrides.clone())];
        Ok(Lowering {
            py,
            script,
            options,
            trace,
            example_values,
            tracer,
            symbols,
            checks,
            varying,
            items: SecondaryMap::new(),
            imported: EntitySet::new(),
            feeds: Vec::new(),
            must_be_finite: Vec::new(),
            spent: Vec::new(),
            runs_backward: false,
            is_checkpointed: policy.is_checkpointed,
            is_for_export: policy.is_for_export,
            fractions: FxHashMap::default(),
            floats_of_sizes: FxHashMap::default(),
            inference: None,
            checked: BTreeSet::new(),
            by_example: FxHashMap::default(),
            has_stray_nodes: false,
            differentiated: Vec::new(),
        })
    }

    /// Lowers steps until one must run eagerly, or until `limit`. Returns the index of that step,
    /// and whether the attempt at it left the lowering unchanged.
    pub fn steps(&mut self, limit: usize) -> Result<(usize, bool), Failure> {
        let mut phase = Phase::begin(Stage::Lower, "replay on fakes", 0);
        for index in self.example_values.start..limit {
            phase.nodes += 1;
            let step = &self.trace.steps[index];
            let before = self.progress();
            let error = match self.step(index) {
                Ok(()) => continue,
                Err(Failure::Raised(error)) => error,
                Err(failure) => return Err(failure),
            };
            if !is_refusal(self.py, &error) {
                return Err(error.into());
            }
            if let (TraceStep::Call(call), true) = (step, index == self.example_values.start) {
                let name = callee_name(call.callee.bind(self.py));
                let origin = &call.origin;
                let error = error.value(self.py);
                tracing::debug!(target: "dispatch", "{name} at {}:{} is left to eager: {error}", origin.file, origin.line);
            }
            return Ok((index, !self.has_stray_nodes && before == self.progress()));
        }
        Ok((limit, true))
    }

    /// Lowers the step at `index`, which must be the first that has not been lowered.
    pub fn step(&mut self, index: usize) -> Result<(), Failure> {
        let step = &self.trace.steps[index];
        if let TraceStep::Call(call) = step {
            self.admit(call)?;
        }
        self.example_values.cover(index).map_err(Failure::Stop)?;
        Ok(match step {
            TraceStep::Call(call) => self.call(index, call),
            TraceStep::Assume(slot, value) => self.assume(index, *slot, value.bind(self.py)),
        }?)
    }

    /// Whether a refusal of the backward may be due to an operator that
    /// [`LoweringPolicy::table_ops_only`] would leave out.
    pub fn has_unknown_derivatives(&self) -> bool {
        self.tracer.borrow().has_op_outside_table || !self.differentiated.is_empty()
    }

    /// Counts that change whenever a step adds to the Graph, the checks or the assumptions.
    fn progress(&self) -> [usize; 4] {
        let knowledge = self.symbols.lock();
        let conditions = knowledge.shapes.conditions().len();
        [
            self.tracer.borrow().builder.changes(),
            self.checks.len(),
            conditions,
            knowledge.fixed_floats.len(),
        ]
    }

    /// Refuses the calls that need not, or must not, be tried on fakes.
    fn admit(&mut self, call: &Call) -> PyResult<()> {
        if is_arithmetic(self.trace, call) {
            return Ok(());
        }
        let mut is_plain = true;
        visit_slots(call, &mut |slot| is_plain &= self.trace.slots[slot] != Observed::Object);
        let gives_float = matches!(call.result, Pattern::Bind(slot) if matches!(self.trace.slots[slot], Observed::Float(_)));
        let callee = call.callee.bind(self.py);
        let is_custom = private::operator_library(callee)?.is_some_and(|library| library != "aten");
        if is_custom {
            self.admit_custom(call)?;
        }
        let is_function = callee.is(prelude::get(self.py, "attach_backward"));
        if is_function {
            self.admit_function(call)?;
        }
        let reason = if !is_plain {
            "it takes or gives something other than tensors and numbers"
        } else if call.effects.has_effects {
            "it runs the user's code, which has effects or reads state that changes"
        } else if call.effects.data_dependent && !gives_float {
            "its result depends on data"
        } else if self.inference.is_some_and(|inference| inference != call.modes.inference) {
            "inference mode changes"
        } else if is_custom || is_function {
            return Ok(());
        } else if runs_users_code(callee)?
            || self.tracer.borrow().overrides.has_function(&callee_name(callee))
        {
            "it may run the user's code"
        } else {
            return Ok(());
        };
        Err(refuse(reason))
    }

    fn admit_custom(&mut self, call: &Call) -> PyResult<()> {
        let callee = call.callee.bind(self.py);
        let requires_grad = |slot: &Slot| matches!(&self.trace.slots[*slot], Observed::Tensor(it) if it.requires_grad);
        let is_differentiated = call.modes.grad && argument_slots(call).iter().any(requires_grad);
        let mut has_history = false;
        call.result.visit(&mut |slot| has_history |= requires_grad(&slot));
        if call.modes.autocast.is_some() || call.modes.accelerator_autocast.is_some() {
            return Err(refuse("its kernel may depend on autocast"));
        } else if has_history && self.tracer.borrow().table_ops_only {
            return Err(refuse(
                "the backward of a custom operator has effects, or cannot run on fakes",
            ));
        }
        let arguments = (callee, is_differentiated, !call.effects.writes.is_empty());
        helpers::custom(self.py)?.call_method1("admit", arguments)?;
        if is_differentiated && !self.differentiated.iter().any(|other| other.is(callee)) {
            let test = helpers::user_code(self.py)?.call_method1("admit_formulas", (callee,))?;
            self.differentiated.push(callee.clone());
            if !test.is_none() {
                self.checks.push(Check::Formulas(test.unbind()));
            }
        }
        Ok(())
    }

    /// Admits the step that gives the result of an inlined `autograd.Function` its node.
    fn admit_function(&mut self, call: &Call) -> PyResult<()> {
        let py = self.py;
        let mut constants = Vec::new();
        call.args
            .iter()
            .for_each(|term| term.visit_constants(&mut |it| constants.push(it.bind(py))));
        let mut results = 0;
        call.result.visit(&mut |slot| {
            results += usize::from(
                matches!(&self.trace.slots[slot], Observed::Tensor(it) if it.requires_grad),
            )
        });
        if self.tracer.borrow().table_ops_only {
            return Err(refuse("the backward of a custom `Function` cannot run on fakes"));
        } else if results != 1 {
            // Autograd would call its backward with zeros for a result that has no gradient.
            return Err(refuse("a custom `Function` has several results"));
        }
        let ([Term::Constant(class), .., attributes], mut has_tensor) = (&call.args[..], false)
        else {
            return Err(refuse("the class of a custom `Function` varies"));
        };
        attributes
            .visit(&mut |slot| has_tensor |= matches!(self.trace.slots[slot], Observed::Tensor(_)));
        if has_tensor {
            // Unlike a saved tensor, it may be overwritten before the backward reads it.
            return Err(refuse("a custom `Function` keeps a tensor in an attribute"));
        }
        let class = class.bind(py);
        let test = helpers::user_code(py)?
            .call_method1("admit_function", PyTuple::new(py, &constants)?)?;
        let has_classes = constants[1..].iter().any(|it| it.is_instance_of::<PyType>());
        if has_classes || !self.differentiated.iter().any(|other| other.is(class)) {
            self.differentiated.push(class.clone());
            self.checks.push(Check::Formulas(test.unbind()));
        }
        Ok(())
    }

    fn call(&mut self, index: usize, call: &Call) -> PyResult<()> {
        self.tracer.borrow_mut().begin_call(self.py, index, call, self.is_checkpointed)?;
        let callee = call.callee.bind(self.py);
        let name = callee_name(callee);
        if is_arithmetic(self.trace, call) {
            return self.arithmetic(index, call, &name);
        }
        if self.run_ahead(index, call) {
            return Ok(());
        }
        self.choose_device(call)?;
        let stand_in =
            self.admit_recurrence(&name, call)?.or(self.stand_in_for_export(&name, call)?);
        self.inference = Some(call.modes.inference);
        // Composite operators are split up only outside inference mode.
        let modes = Modes {
            inference: false,
            grad: call.modes.grad && !call.modes.inference,
            ..call.modes
        };
        self.example_values.replay.modes.set(modes)?;
        let mut arguments = SmallVec::<[(Slot, Obj<'py>); 4]>::new();
        for slot in argument_slots(call) {
            let object = match self.item(slot)? {
                Item::Tensor(fake) => fake,
                Item::Number(number) => self.symbols.to_python(self.py, &number)?,
            };
            arguments.push((slot, object));
        }
        if let Some(number) = self.read_number(&name, call, &arguments)? {
            return self.bind_number(&call.result, number);
        }
        let is_backward = callee.eq(private::run_backward(self.py)?)?;
        if is_backward {
            self.before_backward(call)?;
        } else if name.starts_with("as_strided")
            && self.views_input(arguments.first().map(|it| &it.1))?
        {
            return Err(refuse("it depends on where an input lies in its storage"));
        }

        let calls = self.tracer.borrow().calls;
        let requires_grad =
            || arguments.first().is_some_and(|it| borrow(&it.1).is_ok_and(|it| it.requires_grad()));
        let required_grad = requires_grad();
        let argument = |slot| {
            arguments
                .iter()
                .find(|it| it.0 == slot)
                .map(|it| it.1.clone())
                .ok_or_else(|| refuse("an argument has no fake"))
        };
        let invoked = stand_in.as_ref().unwrap_or(call);
        let result = self.on_fakes(|| may_reject(self.py, invoke(self.py, invoked, &argument)))?;
        self.has_stray_nodes = true;
        let is_inert = match &call.result {
            Pattern::Same(_) if name == "requires_grad_" => requires_grad() == required_grad,
            Pattern::Same(_) => !name.ends_with('_') || name.ends_with("__"),
            Pattern::Items(items)
                if items.iter().all(|it| matches!(it, Pattern::Same(_) | Pattern::Constant(_))) =>
            {
                true
            }
            _ => is_backward || QUERIES.contains(&&*name),
        };
        if self.tracer.borrow().calls == calls && !is_inert {
            return Err(refuse("it reaches no ATen operator"));
        }
        if callee.is(prelude::get(self.py, "attach_backward")) {
            // A run makes a view again by the view's own operator, which has another derivative.
            let tensors: Vec<_> = if result.is_instance_of::<PyTuple>() {
                result.extract()?
            } else {
                vec![result.clone()]
            };
            for tensor in tensors.iter().filter(|it| borrow(it).is_ok()) {
                if private::base(tensor)?.is_some() {
                    return Err(refuse("a custom `Function` returns its input"));
                }
            }
        }
        if name == "scaled_dot_product_attention" {
            self.adopt_idle_strides(&call.result, &result)?;
        }
        self.bind(&call.result, result)?;
        if modes.grad && !call.effects.writes.is_empty() {
            self.check_histories()?;
        }
        self.has_stray_nodes = false;
        Ok(())
    }

    /// The call to make instead, if PyTorch's own definition would not do for export.
    fn stand_in_for_export(&self, name: &str, call: &Call) -> PyResult<Option<Call>> {
        if !self.is_for_export {
            return Ok(None);
        }
        let found =
            helpers::expansions(self.py)?.getattr("FOR_EXPORT")?.call_method1("get", (name,))?;
        Ok((!found.is_none()).then(|| Call { callee: found.unbind(), ..call.clone_ref(self.py) }))
    }

    pub fn on_fakes<R>(&self, f: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
        let _guards = (DispatchModeGuard::new(&self.tracer)?, IsolatedAutograd::new(self.py)?);
        f()
    }

    fn views_input(&self, fake: Option<&Obj<'py>>) -> PyResult<bool> {
        let (tracer, Some(fake)) = (self.tracer.borrow(), fake) else { return Ok(false) };
        Ok(tracer.builder.input_of(tracer.place(fake)?.storage).is_some())
    }

    /// Refuses if a write has changed whether an input requires a gradient. A Graph cannot change
    /// an input's autograd history.
    pub fn check_histories(&self) -> PyResult<()> {
        let changed = |feed: &Feed<'_>| {
            feed.fake.iter().flat_map(borrow).any(|it| it.requires_grad() != feed.requires_grad)
        };
        if self.feeds.iter().any(changed) {
            Err(refuse("it writes a differentiable value to an input"))
        } else {
            Ok(())
        }
    }

    /// The engine can run on fakes only if they have the whole history that the real tensors have.
    fn before_backward(&mut self, call: &Call) -> PyResult<()> {
        self.runs_backward = true;
        self.tracer.borrow_mut().builder.origin.is_backward = call.origin.checkpoint == 0;
        for feed in self.feeds.iter().filter(|feed| feed.requires_grad) {
            if self.example_values.is_derived(feed.slot) {
                return Err(refuse("its forward began in an earlier region"));
            }
            self.checks.push(Check::Leaf(feed.slot));
        }
        let [roots, _, Term::Constant(keep_graph), ..] = &call.args[..] else {
            return Err(refuse("it has no roots"));
        };
        if !keep_graph.is_truthy(self.py)? {
            roots.visit(&mut |slot| {
                if let Some(Item::Tensor(fake)) = &self.items[slot] {
                    self.spent.push(fake.clone());
                }
            });
        }
        Ok(())
    }

    fn bind(&mut self, pattern: &Pattern, object: Obj<'py>) -> PyResult<()> {
        let as_recorded = match (pattern, Number::of(&object)) {
            (Pattern::Items(patterns), _)
                if object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>() =>
            {
                let items: Vec<_> = object.extract()?;
                let has_length = items.len() == patterns.len();
                patterns
                    .iter()
                    .zip(items)
                    .try_for_each(|(pattern, item)| self.bind(pattern, item))?;
                has_length
            }
            (_, Some(number)) => return self.bind_number(pattern, number),
            (Pattern::Bind(slot), None) => {
                self.check_result(&object, *slot)?;
                self.items[*slot] = Some(Item::Tensor(object));
                true
            }
            (Pattern::Same(slot), None) => {
                matches!(&self.items[*slot], Some(Item::Tensor(fake)) if fake.is(&object))
            }
            (Pattern::Constant(value), None) => object.is(value),
            (Pattern::Items(_), None) => false,
        };
        if as_recorded { Ok(()) } else { Err(refuse("its result on fakes has another form")) }
    }

    fn check_result(&self, result: &Obj<'py>, slot: Slot) -> PyResult<()> {
        let (Some(real), Observed::Tensor(facts)) =
            (self.example_values.tensor(slot), self.example_values.observed(slot))
        else {
            return Err(refuse("it gives something other than a plain tensor"));
        };
        if borrow(result)?.requires_grad() != facts.requires_grad {
            return Err(refuse("it requires a gradient either on fakes or really"));
        } else if facts.requires_grad && private::base(result)?.is_none() {
            let node = result.getattr(intern!(self.py, "grad_fn"))?;
            if node.is_none() || private::is_python_node(&node)? {
                return Err(refuse(
                    "its result has a history that PyTorch's own formulas did not make",
                ));
            }
        }
        let mut error = refuse("it gives another tensor subclass on fakes");
        let agrees = real.fits(result, &mut |facts, fake| {
            self.check_fake(fake, facts).map_err(|it| error = it).is_ok()
        });
        if agrees { Ok(()) } else { Err(error) }
    }

    fn check_fake(&self, fake: &Obj<'py>, facts: &TensorFacts) -> PyResult<()> {
        let tracer = self.tracer.borrow();
        let meta = &tracer.place(fake)?.meta;
        let shapes = &self.symbols.lock().shapes;
        // An empty tensor's strides follow other formulas, so add a condition on whether each size
        // is 0.
        meta.sizes.iter().for_each(|size| _ = shapes.eq(size, &Size::ZERO));
        let are = |ours: &[Size], real: &[i64]| {
            ours.iter().map(|size| shapes.hint(size)).eq(real.iter().copied())
        };
        // An exported model shows no strides, and that of a single element changes no value.
        let lies_alike = |dim: usize| {
            shapes.hint(&meta.strides[dim]) == facts.strides[dim]
                || self.is_for_export && facts.sizes[dim] == 1
        };
        let agrees = Some(meta.dtype) == facts.dtype
            && are(&meta.sizes, &facts.sizes)
            && (0..meta.rank()).all(lies_alike);
        if agrees {
            Ok(())
        } else {
            Err(refuse(format!("it gives {meta} on fakes, but really {facts:?}")))
        }
    }

    /// Adds checks for the decisions about sizes and floats that have been made since the last
    /// time.
    pub fn check_decisions(&mut self) {
        let mut knowledge = self.symbols.lock();
        let fixed = knowledge.fixed_floats.drain(..);
        self.checks.extend(fixed.map(|(slot, value)| Check::Float(slot, Some(value.to_bits()))));
        let conditions = knowledge.shapes.conditions();
        drop(knowledge);
        self.check_conditions(conditions);
    }

    pub fn check_conditions(&mut self, conditions: impl IntoIterator<Item = Condition>) {
        let new = conditions.into_iter().filter(|condition| self.checked.insert(condition.clone()));
        self.checks.extend(new.map(Check::Holds));
    }
}

/// The slots that a call reads, in order.
pub fn argument_slots(call: &Call) -> SmallVec<[Slot; 4]> {
    let mut slots = SmallVec::new();
    call.visit_arguments(&mut |slot| slots.push(slot));
    slots
}

fn visit_slots(call: &Call, f: &mut impl FnMut(Slot)) {
    call.visit_arguments(f);
    call.result.visit(f);
}

/// Whether the call only computes numbers from numbers.
fn is_arithmetic(trace: &Trace, call: &Call) -> bool {
    let mut only_numbers = !argument_slots(call).is_empty() && !call.effects.random;
    visit_slots(call, &mut |slot| {
        only_numbers &= !matches!(trace.slots[slot], Observed::Tensor(_) | Observed::Object)
    });
    only_numbers
}

pub fn torch_calls(trace: &Trace, steps: Range<usize>) -> usize {
    trace.steps[steps]
        .iter()
        .filter(|step| matches!(step, TraceStep::Call(call) if !is_arithmetic(trace, call)))
        .count()
}

pub fn callee_name(callee: &Obj<'_>) -> String {
    if private::operator_library(callee).is_ok_and(|library| library.is_some_and(|it| it != "aten"))
    {
        return callee.to_string().trim_end_matches(".default").replacen('.', "::", 1);
    }
    callee
        .getattr(intern!(callee.py(), "__name__"))
        .and_then(|name| name.extract())
        .unwrap_or_default()
}

/// Whether `callee` may run Python that is not PyTorch's own. Running such code on fakes could
/// repeat its side effects.
fn runs_users_code(callee: &Obj<'_>) -> PyResult<bool> {
    let py = callee.py();
    if private::operator_library(callee)?.is_some() || callee.is_instance_of::<Subprogram>() {
        return Ok(false);
    } else if callee.is_instance_of::<PyFunction>() {
        return Ok(!callee.getattr(intern!(py, "__module__"))?.to_string().starts_with("torch."));
    }
    let kind = callee.get_type().name()?;
    let is_builtin =
        ["builtin_function_or_method", "method_descriptor", "wrapper_descriptor", "method-wrapper"];
    Ok(!is_builtin.iter().any(|name| kind == *name)
        && !callee.is(py.get_type::<pyo3::types::PyFloat>())
        || callee_name(callee) == "apply")
}
