//! Validates a recording before it is saved and when it is restored. Its indexes must be in range,
//! and it may call only what the recorder itself would emit, which allowlists define.

use crate::record::Purpose;
use cranelift_entity::EntitySet;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyModule, PyString, PyType};
use rustc_hash::FxHashSet;

use super::{malformed, require};
use crate::guard::{Access, Check, GuardSource};
use crate::kind::Kind;
use crate::message::describe;
use crate::object::{self, Obj, chars, class_name, id, items};
use crate::plan::{Action, Exit, Operand};
use crate::record::Library;
use crate::record::UPDATES;
use crate::recording::Recording;
use crate::trace::{Observed, Pattern, Slot, Trace, TraceStep};
use crate::{decode, prelude};

/// The prelude names that guards may call. The next two lists are for Trace steps and for plans.
const GUARDS: &str = "id issubclass sys.exception sys.gettrace sys.getprofile sys.getrecursionlimit abc.get_cache_token \
    _thread.get_ident local_attributes proxied contextvars.ContextVar.get weakref.ref.__call__ operator.is_ \
    cached_result cached_setting class_flags prints_natively may_raise_warning has_index str \
    list.__getitem__ number_of predict_draw";
const STEPS: &str = "abs round min max int float getattr";
const PLANS: &str = "print warn_at setattr bind_native iter reversed enumerate zip list dict slice super property \
    staticmethod classmethod functools.partial weakref.ref types.MappingProxyType types.MethodType types.FunctionType \
    types.CellType str repr format build_string operator.mod repeat_hit resume_iteration";

fn is_listed(callee: &Obj<'_>, paths: &str) -> bool {
    paths.split_whitespace().any(|path| prelude::get(callee.py(), path).is(callee))
}

pub fn is_container(library: &dyn Library, value: &Obj<'_>) -> bool {
    Kind::of(&value.get_type(), library.kind(&value.get_type())).is_container()
}

fn may_call(library: &dyn Library, purpose: Purpose, callee: &Obj<'_>) -> bool {
    let name = callee.getattr("__name__").unwrap_or_else(|_| object::none(callee.py()));
    let name = chars(&name);
    let owner = object::c_function(callee).and_then(|found| found.1);
    let is_descriptor =
        matches!(class_name(&callee.get_type()), "method_descriptor" | "wrapper_descriptor");
    let definer = is_descriptor
        .then(|| callee.getattr("__objclass__").ok()?.cast_into::<PyType>().ok())
        .flatten();
    let family = definer.as_ref().map(|definer| Kind::of(definer, library.kind(definer)));
    let is_ours = match purpose {
        Purpose::AssumedConstant => false,
        Purpose::Guard => {
            family.is_some_and(Kind::is_container) && matches!(name, "__len__" | "__contains__")
                || is_listed(callee, GUARDS)
        }
        Purpose::Step => {
            let module = owner.and_then(|owner| owner.cast::<PyModule>().ok()?.name().ok());
            module.is_some_and(|module| module == "math" || module == "_operator" && name != "call")
                || is_listed(callee, STEPS)
        }
        Purpose::Plan => {
            let is_stored = |class| {
                matches!(
                    class_name(class),
                    "ContextVar" | "getset_descriptor" | "member_descriptor"
                )
            };
            family
                .is_some_and(|family| !matches!(family, Kind::Other | Kind::Tensor | Kind::Unique))
                || definer.as_ref().is_some_and(is_stored)
                || owner.is_some_and(|owner| owner.is_instance_of::<PyType>()) && name == "__new__"
                || callee
                    .cast()
                    .is_ok_and(|class| Kind::of(class, library.kind(class)) == Kind::Iterator)
                || is_listed(callee, PLANS)
                || is_listed(callee, UPDATES)
        }
    };
    let code = || decode::decode(&callee.getattr("__code__").ok()?, callee).ok();
    is_ours
        || library.may_call(
            purpose,
            callee,
            object::is_function(callee).then(code).flatten().as_deref(),
        )
}

fn callee(library: &dyn Library, purpose: Purpose, callee: &Obj<'_>) -> PyResult<()> {
    let refusal = || {
        PyValueError::new_err(format!("it calls `{}`, whose code has no guard", describe(callee)))
    };
    if may_call(library, purpose, callee) { Ok(()) } else { Err(refusal()) }
}

fn keywords(names: Option<&Obj<'_>>, arguments: usize) -> PyResult<()> {
    let names = names.map_or(&[][..], items);
    require(
        names.len() <= arguments && names.iter().all(|name| name.is_instance_of::<PyString>()),
        "a call",
    )
}

/// Checks a read before it is made.
pub fn access<'a, 'py: 'a>(
    library: &dyn Library,
    purpose: Purpose,
    access: &Access,
    value: impl Fn(GuardSource) -> Option<&'a Obj<'py>>,
) -> PyResult<()> {
    let get = |source: &GuardSource| value(*source).ok_or_else(|| malformed("a guard"));
    match access {
        Access::Call { callee: source, arguments, names } => {
            require(!matches!(names, Some(GuardSource::Read(_))), "a call")?;
            keywords(names.as_ref().map(get).transpose()?, arguments.len())?;
            callee(library, purpose, get(source)?)
        }
        _ if purpose == Purpose::AssumedConstant => Err(malformed("an assumed constant")),
        Access::Field(_, descriptor) => {
            let class = get(descriptor)?.get_type();
            require(
                matches!(
                    class_name(&class),
                    "getset_descriptor" | "member_descriptor" | "_tuplegetter"
                ),
                "a guard",
            )
        }
        Access::TypeItem(_, name) => require(get(name)?.is_instance_of::<PyString>(), "a guard"),
        Access::Members(container) => require(is_container(library, get(container)?), "a guard"),
        Access::Root(_) | Access::Item(..) | Access::Index(..) | Access::Dict(_) => Ok(()),
    }
}

/// Checks everything except the reads, which [`access`] checks.
pub fn recording(py: Python<'_>, library: &dyn Library, recording: &Recording) -> PyResult<()> {
    let Recording { guards, needed, inputs, updated, trace, plan, .. } = recording;
    let reads = [&guards.distinct, &guards.apart, needed].into_iter().flatten();
    require(
        reads.map(|read| guards.reads.get(*read as usize)).all(|read| read.is_some()),
        "a guard",
    )?;
    let is_present =
        |read: &&u32| !matches!(guards.reads[**read as usize].checks[..], [Check::Absent, ..]);
    let needed: FxHashSet<_> = needed.iter().filter(is_present).collect();
    require(
        inputs.len() == trace.inputs.len() && inputs.iter().all(|read| needed.contains(read)),
        "its inputs",
    )?;
    require(updated.iter().all(|read| needed.contains(read)), "its updates")?;
    slots(trace)?;
    // Kernels rely on guards for every size that is not dynamic, so the guard and the input must
    // agree on which sizes are.
    for (input, read) in trace.inputs.iter().zip(inputs) {
        let checks = guards.reads[*read as usize].checks.iter();
        let mut free = checks.filter_map(|check| {
            if let Check::Tensor(guard) = check { Some(guard.varying()) } else { None }
        });
        let is_tensor = matches!(trace.slots[input.slot], Observed::Tensor(_));
        require(free.next() == is_tensor.then_some(input.varying), "its inputs")?;
    }

    let mut cleared = FxHashSet::default();
    let mut call =
        |purpose, object: &Py<PyAny>| match cleared.insert((purpose, id(object.bind(py)))) {
            true => callee(library, purpose, object.bind(py)),
            false => Ok(()),
        };
    for step in &trace.steps {
        if let TraceStep::Call(step) = step {
            call(Purpose::Step, &step.callee)?;
        }
    }
    let outputs = if trace.steps.is_empty() { 0 } else { trace.outputs.len() };
    let operands = |operands: Vec<&Operand>, built: usize| {
        let is_valid = |operand: &Operand| match *operand {
            Operand::Constant(_) => true,
            Operand::Read(ref read) => needed.contains(read),
            Operand::Root(root) => (root as usize) < recording.roots,
            Operand::Output(output) => (output as usize) < outputs,
            Operand::Built(action) => (action as usize) < built,
        };
        require(operands.into_iter().all(is_valid), "its plan")
    };
    for (built, action) in plan.actions.iter().enumerate() {
        if let Action::Call { callee, arguments, names } = action {
            let Operand::Constant(callee) = callee else {
                return Err(PyValueError::new_err("it repeats a call of an object that may vary"));
            };
            call(Purpose::Plan, callee)?;
            keywords(names.as_ref().map(|names| names.bind(py).as_any()), arguments.len())?;
        }
        if let Action::Suspend { frame, .. } = action {
            require(frame.fits_its_code(), "a frame")?;
        }
        operands(action.operands(), built)?;
    }
    if let Exit::Resume { frames, .. } = &plan.exit {
        require(!frames.is_empty() && frames.iter().all(|frame| frame.fits_its_code()), "a frame")?;
    }
    operands(plan.exit.operands(), plan.actions.len())
}

/// Checks that each slot exists, and is bound once, before it is used.
fn slots(trace: &Trace) -> PyResult<()> {
    fn bind(trace: &Trace, pattern: &Pattern, bound: &mut EntitySet<Slot>) -> bool {
        match pattern {
            Pattern::Bind(slot) => trace.slots.is_valid(*slot) && bound.insert(*slot),
            Pattern::Same(slot) => bound.contains(*slot),
            Pattern::Items(items) => items.iter().all(|item| bind(trace, item, bound)),
            Pattern::Constant(_) => true,
        }
    }
    let mut bound = EntitySet::new();
    let mut is_sound =
        trace.inputs.iter().all(|input| bind(trace, &Pattern::Bind(input.slot), &mut bound));
    for step in &trace.steps {
        let mut read = |slot| is_sound &= bound.contains(slot);
        match step {
            TraceStep::Assume(slot, _) => read(*slot),
            TraceStep::Call(call) => {
                call.args
                    .iter()
                    .chain(call.kwargs.iter().map(|(_, term)| term))
                    .for_each(|term| term.visit(&mut read));
                call.effects.writes.iter().copied().for_each(read);
                is_sound &= bind(trace, &call.result, &mut bound);
            }
        }
    }
    let is_shaped = |observed: &Observed| match observed {
        Observed::Tensor(facts) => {
            facts.sizes.len() == facts.strides.len() && facts.sizes.iter().all(|size| *size >= 0)
        }
        _ => true,
    };
    is_sound &= trace.outputs.iter().all(|slot| bound.contains(*slot))
        && trace.slots.values().all(is_shaped);
    require(is_sound, "its trace")
}
