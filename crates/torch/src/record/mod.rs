//! What the recorder knows of PyTorch: the implementation of capture's [`Library`] trait. Each of
//! PyTorch's callables has a [`Role`], which decides how a call of it is recorded.

mod arrays;
mod autograd;
mod checkpoint;
mod constants;
mod control_flow;
mod effects;
mod flags;
mod guard;
mod handlers;
mod jagged;
mod roles;
mod rollback;
mod tensor;
mod transforms;
mod user_code;

use std::any::Any;

use firesteel_capture::Purpose;
use firesteel_capture::object::{self, Arguments, Obj, boolean, id, int, items, none};
use firesteel_capture::trace::{Modes, TensorFacts};
use firesteel_capture::{
    Code, Flow, Halt, Handled, Interception, Kind, Library, Outcome, Recorder, TensorGuard,
    ThreadState, Use, Visibility, prelude,
};
use firesteel_ir::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyType};

pub use self::autograd::with_possible_node_hooks;
use self::effects::parts;
pub use self::flags::global_flags;
pub use self::roles::{Role, prepare};
use self::roles::{Treatment, roles};
use crate::lower::wrapper::is_traceable;
use firesteel_libtorch::device::KINDS;
use firesteel_libtorch::private;
use firesteel_libtorch::shim::{self, TensorRef, ThreadSettings};

pub struct Torch;

/// Has calls of `callee` recorded as single torch calls.
pub fn allow_in_graph(callee: &Obj<'_>) -> PyResult<()> {
    prepare(callee.py())?;
    prelude::get(callee.py(), "ALLOWED_IN_GRAPH").set_item(id(callee), callee)
}

fn is_allowed_in_graph(callee: &Obj<'_>) -> bool {
    let allowed = prelude::get(callee.py(), "ALLOWED_IN_GRAPH");
    allowed
        .cast::<PyDict>()
        .is_ok_and(|allowed| !allowed.is_empty() && allowed.contains(id(callee)).unwrap_or(false))
}

fn has_constant_result(function: &Obj<'_>) -> bool {
    items(&prelude::get(function.py(), "CONSTANT_RESULT_MARKS"))
        .iter()
        .any(|mark| object::has_own(function, mark))
}

/// The functions of the prelude that guards call.
const GUARDS: [&str; 6] = [
    "is_distributed",
    "current_device",
    "global_flags",
    "has_other_threads",
    "has_worker_threads",
    "have_node_hooks",
];

/// The settings in the first word of a [`ThreadState`], one byte each.
const SETTINGS: [&str; 5] =
    ["grad mode", "inference mode", "autocast", "the default dtype", "the accelerator's autocast"];
/// The byte after those counts the function modes.
const FUNCTION_MODES: usize = SETTINGS.len();

impl Library for Torch {
    fn thread_state(&self, py: Python<'_>) -> Result<ThreadState, Interception> {
        let ThreadSettings { modes, default_dtype, dispatch_modes, function_modes, local_keys } =
            ThreadSettings::now();
        if dispatch_modes > 0 {
            let is_own = private::has_own_mode(py).unwrap_or(false);
            return Err(if is_own {
                Interception::Own
            } else {
                Interception::Other("a dispatch mode is active")
            });
        }
        // Only inference mode and autocast may change the dispatch keys of a thread that runs
        // compiled code. Inference mode drops one included key, so any further change is something
        // else.
        if local_keys[0].count_ones() > modes.inference.into() {
            return Err(Interception::Other("a `torch.func` transform or a tracer is active"));
        }
        if roles(py).in_forward_mode(py) {
            return Err(Interception::Other("forward-mode differentiation is active"));
        }
        let code = |dtype: Option<DType>| dtype.map_or(0, |dtype| dtype as u8 + 2);
        let accelerator = code(modes.accelerator_autocast.map(|(_, dtype)| dtype));
        let settings = [
            modes.grad.into(),
            modes.inference.into(),
            code(modes.autocast),
            code(default_dtype),
            accelerator,
            function_modes.min(255) as u8,
            0,
            0,
        ];
        Ok([u64::from_le_bytes(settings), local_keys[0], local_keys[1]])
    }

    fn describe_change(&self, was: ThreadState, now: ThreadState) -> String {
        let show = |code: u8| {
            if code < 2 {
                ["off", "on"][usize::from(code)]
            } else {
                DType::ALL[usize::from(code) - 2].name()
            }
        };
        let mut settings =
            SETTINGS.iter().zip(was[0].to_le_bytes().into_iter().zip(now[0].to_le_bytes()));
        match settings.find(|(_, (was, now))| was != now) {
            Some((name, (was, now))) => format!("{name} was {}, is {}", show(was), show(now)),
            None if was[0] != now[0] => "the number of function modes differs".into(),
            None => "the thread's dispatch keys differ".into(),
        }
    }

    fn shield(&self, py: Python<'_>, state: Option<ThreadState>) -> PyResult<Option<Box<dyn Any>>> {
        if state.is_some_and(|state| state[0].to_le_bytes()[FUNCTION_MODES] == 0) {
            return Ok(None);
        }
        Ok(Some(Box::new(handlers::Shield::new(py)?)))
    }

    fn redirect<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Option<(Obj<'py>, Arguments<'py>)>> {
        match arguments.positional.first().and_then(|owner| TensorRef::of(owner)) {
            Some(_) => handlers::redirect(recorder, callee, arguments),
            None => Ok(arrays::redirect(recorder, callee, arguments)?),
        }
    }

    fn modes(&self) -> Modes {
        shim::modes()
    }

    fn mark(&self, py: Python<'_>) -> u64 {
        prelude::get(py, "sequence_number")
            .call0()
            .and_then(|number| number.extract())
            .unwrap_or(u64::MAX)
    }

    fn kind(&self, class: &Bound<'_, PyType>) -> Option<Kind> {
        let kinds = [
            ("TENSOR_BASE", Kind::Tensor),
            ("UNIQUE_CLASSES", Kind::Unique),
            ("VALUE_CLASSES", Kind::Value),
        ];
        kinds
            .into_iter()
            .find(|(bases, _)| class.is_subclass(&prelude::get(class.py(), bases)).unwrap_or(false))
            .map(|(_, kind)| kind)
    }

    fn facts(&self, tensor: &Obj<'_>) -> Option<TensorFacts> {
        shim::facts(tensor).filter(|_| is_traceable(tensor))
    }

    fn result_facts(&self, tensor: &Obj<'_>) -> Option<TensorFacts> {
        shim::facts(tensor).filter(|_| is_traceable(tensor) || transforms::is_wrapper(tensor))
    }

    fn is_operand(&self, object: &Obj<'_>) -> bool {
        object.get_type().is(prelude::get(object.py(), "GENERATOR"))
    }

    fn is_assertion(&self, callee: &Obj<'_>) -> bool {
        object::is_function(callee)
            && items(&prelude::get(callee.py(), "ASSERTIONS")).iter().any(|it| it.is(callee))
    }

    fn is_on_unsupported_device(&self, tensor: &Obj<'_>) -> bool {
        let is_plain_class =
            matches!(object::class_name(&tensor.get_type()), "Tensor" | "Parameter");
        is_plain_class
            && TensorRef::of(tensor)
                .is_some_and(|it| KINDS.iter().all(|kind| kind.0 != it.device().kind))
    }

    fn varying_sizes(&self, tensor: &Obj<'_>, seen: u64, all: bool) -> u64 {
        guard::varying_sizes(tensor, seen, all)
    }

    fn guard(&self, tensor: &Obj<'_>, varying: u64) -> Box<dyn TensorGuard> {
        Box::new(guard::Metadata::of(tensor, varying))
    }

    fn call<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        callee: &Obj<'py>,
        arguments: &Arguments<'py>,
    ) -> Handled<'py> {
        match roles(recorder.py).of(callee) {
            Some(treatment) => treat(recorder, treatment, callee, arguments),
            None if is_allowed_in_graph(callee) => {
                record_by_role(recorder, Role::Foreign, callee, arguments)
            }
            None if autograd::is_function_class(callee) && arguments.values().next().is_none() => {
                recorder.delegate("function_instance", Arguments::of(&[callee])).map(Some)
            }
            None => Ok(None),
        }
    }

    fn call_function<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        function: &Obj<'py>,
        code: &Code,
        arguments: &Arguments<'py>,
    ) -> Handled<'py> {
        let py = recorder.py;
        match roles(py).of_code(code) {
            Some(treatment) => treat(recorder, treatment, function, arguments),
            None if has_constant_result(function) => {
                record_by_role(recorder, Role::Constant, function, arguments)
            }
            None => self.call(recorder, function, arguments),
        }
    }

    fn operate<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        operator: &Obj<'py>,
        operands: &Arguments<'py>,
    ) -> Handled<'py> {
        if !tensor::is_operation(recorder, operator, operands) {
            return Ok(None);
        }
        if let Some((handler, arguments)) = handlers::redirect(recorder, operator, operands)? {
            return recorder.call(&handler, arguments).map(Some);
        }
        autograd::record_and_check_histories(recorder, operands, |recorder| {
            tensor::operate(recorder, operator, operands)
        })
    }

    fn get<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        tensor: &Obj<'py>,
        descriptor: &Obj<'py>,
    ) -> Outcome<'py, Obj<'py>> {
        tensor::get(recorder, tensor, descriptor)
    }

    fn set<'py>(
        &self,
        recorder: &mut Recorder<'py>,
        tensor: &Obj<'py>,
        descriptor: &Obj<'py>,
        value: &Obj<'py>,
    ) -> Outcome<'py, ()> {
        tensor::set(recorder, tensor, descriptor, value)
    }

    fn end_segment(&self, recorder: &mut Recorder<'_>, is_transient: bool) {
        transforms::check(recorder, is_transient);
        arrays::remove_implied_checks(recorder);
        autograd::check_accumulation(recorder);
        handlers::end_segment(recorder);
    }

    fn may_call(&self, purpose: Purpose, callee: &Obj<'_>, code: Option<&Code>) -> bool {
        let py = callee.py();
        let roles = roles(callee.py());
        let is = |name| callee.is(prelude::get(py, name));
        let role = match roles.of(callee).or_else(|| roles.of_code(code?)) {
            Some(Treatment::Role(role)) => Some(*role),
            _ => None,
        };
        match (purpose, role) {
            (Purpose::Guard, Some(Role::State))
            | (Purpose::AssumedConstant, Some(Role::Constant | Role::IsExporting))
            | (Purpose::Step, Some(Role::Operator | Role::Foreign))
            | (Purpose::Plan, Some(Role::GradMode | Role::Setting | Role::Holder)) => true,
            (Purpose::Guard, _) => GUARDS.into_iter().any(is),
            (Purpose::AssumedConstant, _) => code.is_some() && has_constant_result(callee),
            (Purpose::Step, _) => {
                let aten_name = || prelude::get(py, "aten_name").call1((callee,));
                is("ENGINE") || aten_name().is_ok_and(|name| !object::chars(&name).is_empty())
            }
            (Purpose::Plan, _) => is("leave_autocast"),
        }
    }

    fn package(&self) -> &'static str {
        "torch"
    }

    fn display_path(&self, mut path: String) -> String {
        for table in ["._modules['", "._parameters['", "._buffers['"] {
            while let Some((before, rest)) = path.split_once(table)
                && let Some((name, after)) = rest.split_once("']")
            {
                path = if name.parse::<usize>().is_ok() {
                    format!("{before}[{name}]{after}")
                } else {
                    format!("{before}.{name}{after}")
                };
            }
        }
        path.replace("function.__self__", "self")
    }
}

fn is_torch(module: &str) -> bool {
    module.split('.').next() == Some("torch")
}

fn treat<'py>(
    recorder: &mut Recorder<'py>,
    treatment: &Treatment,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Handled<'py> {
    // These make other torch calls than eager does, and a mode would see them.
    let is_replaced =
        matches!(treatment, Treatment::StandIn(_) | Treatment::Role(Role::Checkpoint));
    if is_replaced && handlers::has_general_mode(recorder)? {
        return Err(recorder.opaque_call(callee));
    }
    match treatment {
        Treatment::Role(role) => record_by_role(recorder, *role, callee, arguments),
        Treatment::StandIn(function) => {
            recorder.call(function.bind(recorder.py), arguments.clone()).map(Some)
        }
    }
}

fn record_by_role<'py>(
    recorder: &mut Recorder<'py>,
    role: Role,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Handled<'py> {
    let py = recorder.py;
    if matches!(role, Role::Operator | Role::OperatorObject | Role::GradMode)
        && let Some((handler, arguments)) = handlers::redirect(recorder, callee, arguments)?
    {
        return recorder.call(&handler, arguments).map(Some);
    }
    let value = match role {
        Role::Foreign if is_allowed_in_graph(callee) && handlers::has_mode(recorder)? => {
            return Err(recorder.opaque_call(callee));
        }
        Role::Operator | Role::OperatorObject | Role::Foreign => {
            let record = |recorder: &mut Recorder<'py>| match role {
                Role::Operator => tensor::call(recorder, callee, arguments).map(Some),
                Role::OperatorObject => tensor::call_object(recorder, arguments).map(Some),
                _ => tensor::foreign(recorder, callee, arguments).map(Some),
            };
            return autograd::record_and_check_histories(recorder, arguments, record);
        }
        Role::Apart => return Err(Halt::follow_up("a call has to run between two graphs")),
        Role::Eager => {
            return Err(user_code::between_segments(
                &arguments.positional[1],
                object::chars(&arguments.positional[0]),
            ));
        }
        Role::JaggedParts => jagged::parts_of(recorder, &arguments.positional[0])?,
        Role::Jagged => {
            let tensor = recorder.hold_whole(callee, arguments.clone())?;
            recorder.let_stand_for(&tensor, &object::tuple(py, &arguments.positional)?);
            tensor
        }
        Role::Pure => return recorder.pure(callee, arguments).map(Some),
        Role::Backward => return autograd::backward(recorder, callee, arguments).map(Some),
        Role::ZeroGrad => return autograd::before_zero_grad(recorder, arguments).map(|()| None),
        Role::BackwardApart => return Err(autograd::apart(recorder)),
        Role::Checkpoint => return checkpoint::call(recorder, callee, arguments).map(Some),
        Role::Transform => return transforms::call(recorder, callee, arguments),
        Role::TransformStep => transforms::step(recorder, callee, arguments)?,
        Role::InTransform if recorder.transform_depth > 0 => arguments.pass_to(callee)?,
        Role::InTransform => return Err(recorder.opaque_call(callee)),
        Role::ArrayFunction => return arrays::call(recorder, callee, arguments),
        Role::ArrayConstructor => return arrays::construct(recorder, callee, arguments).map(Some),
        Role::TensorOfArray => arrays::tensor_of(recorder, callee, arguments)?,
        Role::ArrayOfTensor => arrays::array_of(recorder, callee, arguments)?,
        Role::ArrayView => arrays::view(recorder, arguments)?,
        Role::ShareArray => {
            let [owning, sharing] = ["array_of", "array_on"].map(|name| prelude::get(py, name));
            let array = &arguments.positional[0];
            boolean(
                py,
                recorder.is_outside(array) || recorder.rebuild_with(array, &owning, &sharing),
            )
        }
        Role::BeginDryRun => boolean(py, control_flow::begin(recorder, arguments)?),
        Role::EndDryRun => control_flow::end(recorder, arguments)?,
        Role::IsDryRun => boolean(py, recorder.is_dry_run()),
        Role::Hook => autograd::add_hook(recorder, callee, arguments)?,
        Role::Generator => tensor::make_generator(recorder, callee, arguments)?,
        Role::Compile => {
            let is_function = |it: &Obj<'py>| {
                object::is_function(it)
                    || object::c_function(it).is_some()
                    || it.hasattr("__func__").unwrap_or(false)
            };
            let options = arguments.keywords.iter().map(|(_, value)| value);
            match &arguments.positional[..] {
                [] => {
                    return recorder
                        .delegate("functools.partial", arguments.clone().after(callee.clone()))
                        .map(Some);
                }
                [function]
                    if is_function(function)
                        && !recorder.is_left_to_eager(callee)
                        && recorder.specialise_for(options, Use::Text)? =>
                {
                    recorder.hold_whole(callee, arguments.clone())?
                }
                _ => return Err(recorder.opaque_call(callee)),
            }
        }
        Role::Setup => return Err(Halt::at_setup("a lazy module makes its parameters")),
        // Only a real launch gives the compiled kernel.
        Role::Launch if recorder.is_result_dropped() => {
            return recorder.delegate("launch_in_graph", arguments.clone()).map(Some);
        }
        Role::Launch | Role::Refused => return Err(recorder.opaque_call(callee)),
        Role::Engine => {
            tensor::emit(recorder, &prelude::get(py, "ENGINE"), "run_backward", arguments)?
        }
        Role::HandlerState => handlers::call(recorder, callee, arguments)?,
        Role::HandlerSwitch => {
            handlers::guard_state(recorder)?;
            match callee.is_instance_of::<PyType>() {
                true => recorder.hold(callee, arguments.clone())?,
                false => recorder.effect(Visibility::Internal, callee, arguments.clone())?,
            }
        }
        Role::ThreadState => arguments.pass_to(callee)?,
        Role::State | Role::GradMode | Role::Setting | Role::Holder
            if !is_plain(recorder, role, arguments)? =>
        {
            return Err(recorder.opaque_call(callee));
        }
        // Guards cannot ask about an object that the segment makes. Those of the next one can.
        Role::Query
            if arguments
                .values()
                .any(|it| recorder.kind(it) == Kind::Other && !recorder.is_outside(it)) =>
        {
            return Err(Halt::follow_up("a new object is asked about"));
        }
        Role::State | Role::Query => recorder.read_call(callee, arguments)?,
        Role::GradMode => recorder.effect(Visibility::ThreadState, callee, arguments.clone())?,
        Role::Setting => recorder.effect(Visibility::Internal, callee, arguments.clone())?,
        Role::Holder => recorder.hold(callee, arguments.clone())?,
        // The autocast nesting depth differs between calls, so the recorded effect checks it at run
        // time. Returning 1 tells the caller that it has not left the outermost level.
        Role::LeaveAutocast => recorder
            .effect(Visibility::Internal, &prelude::get(py, "leave_autocast"), Arguments::default())
            .map(|_| int(py, 1))?,
        Role::IsExporting
            if recorder.options.backend.is_for_export() && !is_torch(&recorder.caller().module) =>
        {
            boolean(py, true)
        }
        Role::Constant | Role::IsExporting => match arguments.pass_to(callee) {
            Ok(result) => {
                recorder.assume_constant(callee, arguments, &result)?;
                if recorder.is_constant(&result) { result } else { recorder.adopt(&result) }
            }
            error => return Err(recorder.opaque_call(callee).after(error)),
        },
        Role::Overrides => {
            for value in arguments.values() {
                recorder.open(value);
                let list = value.cast::<PyList>().into_iter().flatten();
                for tensor in list.chain(items(value).iter().chain([value]).cloned()) {
                    if TensorRef::of(&tensor).is_some()
                        && !is_traceable(&tensor)
                        && !handlers::is_interpreted(&tensor)
                        && !jagged::is_jagged(&tensor)
                    {
                        recorder.tensor(&tensor)?;
                    }
                }
            }
            let has_handler = handlers::has_handler(recorder, arguments)?;
            let has_jagged = arguments.values().flat_map(parts).any(|it| jagged::is_jagged(&it));
            if !has_handler && !has_jagged && arguments.pass_to(callee)?.is_truthy()? {
                return Err(Halt::unknown("an argument defines `__torch_function__`"));
            }
            let has_values = arguments.values().any(|it| !parts(it).is_empty());
            boolean(py, has_handler && has_values)
        }
        Role::Size => {
            let parts = arguments
                .positional
                .first()
                .filter(|parts| matches!(recorder.kind(parts), Kind::List | Kind::Tuple));
            parts.inspect(|parts| recorder.open(parts));
            match parts.map(|parts| parts.try_iter()).transpose()?.map(|mut parts| {
                parts.all(|part| part.is_ok_and(|part| recorder.kind(&part) == Kind::Number))
            }) {
                Some(true) => arguments.pass_to(callee)?,
                _ => return recorder.pure(callee, arguments).map(Some),
            }
        }
        // PyTorch's own code is told "no", since "yes" would change its results. So is the wrapper
        // of modules, which asks about Dynamo alone.
        Role::IsCompiling => {
            let Code { module, qualified_name, .. } = recorder.caller();
            let is_own = is_torch(module) || module == "firesteel._wrapper";
            boolean(py, !is_own || qualified_name == "is_compiling")
        }
        Role::Break if is_torch(&recorder.caller().module) => none(py),
        Role::Break => {
            return Err(Halt::because(
                "`graph_break` is called",
                "To keep one graph, remove the call.",
            ));
        }
        Role::Disabled | Role::DisabledAlone | Role::Wrapper => {
            let wrapped = recorder
                .dict_of(callee)
                .and_then(|attributes| recorder.item(&attributes, intern!(py, "__wrapped__")));
            let is_own = |wrapped: &Obj<'py>| {
                wrapped.getattr("__module__").is_ok_and(|module| is_torch(object::chars(&module)))
            };
            return match wrapped {
                Some(wrapped) if matches!(role, Role::Wrapper) || is_own(&wrapped) => {
                    recorder.call(&wrapped, arguments.clone()).map(Some)
                }
                Some(wrapped) if matches!(role, Role::DisabledAlone) => {
                    recorder.delegate("call_disabled", arguments.clone().after(wrapped)).map(Some)
                }
                _ => Err(Halt::because(
                    "a function that is marked with `disable` is called",
                    "To keep one graph, remove the mark.",
                )),
            };
        }
        Role::CheckpointPolicy => checkpoint::ask_policy(callee, arguments)?,
        Role::EnterCheckpoint => checkpoint::enter(recorder, callee, arguments)?,
        Role::LeaveCheckpoint => checkpoint::leave(recorder, callee, arguments)?,
    };
    Ok(Some(Flow::Value(value)))
}

/// Specialises the arguments of a function of settings, and says whether all are now constants. A
/// method of a holder, such as `_InferenceMode.__exit__`, is exempt: it is also given the holder
/// and any exception.
fn is_plain<'py>(
    recorder: &mut Recorder<'py>,
    role: Role,
    arguments: &Arguments<'py>,
) -> Outcome<'py, bool> {
    let is_method = matches!(role, Role::Setting)
        && arguments.positional.first().is_some_and(|first| recorder.kind(first) == Kind::Other);
    Ok(is_method || recorder.specialise_for(arguments.values(), Use::Text)?)
}
