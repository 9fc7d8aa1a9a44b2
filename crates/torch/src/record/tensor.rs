//! Records torch calls, and reads of a tensor's metadata. A call runs for real, and becomes a step
//! of the Trace along with its effects. Metadata that guards fix is read as a constant.

use super::flags::guard_flags;
use firesteel_capture::controls::{self, Stance};
use firesteel_capture::object::{self, Arguments, Obj, chars, int};
use firesteel_capture::trace::{CallEffects, Pattern, Term, TraceStep};
use firesteel_capture::{
    Flow, Halt, Handled, Kind, Outcome, Pending, Recorder, Variation, prelude,
};
use firesteel_libtorch::op_info;
use firesteel_libtorch::op_info::OpInfo;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::effects::{self, Name, is_among};
use super::{autograd, checkpoint, constants, control_flow, handlers, rollback, user_code};
use crate::lower::custom::Invocation;
use crate::lower::wrapper::is_traceable;
use crate::replay::{journal, transaction};
use firesteel_libtorch::device::is_accelerator;
use firesteel_libtorch::helpers;
use firesteel_libtorch::shim::TensorRef;

/// The methods and attributes whose values are fixed by the guard on any tensor.
const FIXED_METHODS: &str = "dim ndimension element_size is_floating_point is_complex is_signed get_device is_conj is_neg \
    is_inference result_type";
const FIXED_ATTRIBUTES: &str = "dtype device layout ndim itemsize requires_grad is_cpu is_cuda is_meta is_mps is_xpu is_xla \
    is_mtia is_sparse is_sparse_csr is_quantized is_nested is_mkldnn";
const LAYOUT_METHODS: &str = "size stride numel nelement is_contiguous is_same_size";
const ELEMENT_METHODS: &str = "item tolist __int__ __float__ __index__ __long__";
const TRUTH_METHODS: &str = "__bool__ __nonzero__ is_nonzero equal allclose";
/// Methods that stay opaque calls. They call Python, share memory with something other than a
/// tensor, or change a tensor's autograd state in a way that a Trace cannot see.
const REFUSED: &str =
    "apply_ map_ map2_ set_ numpy share_memory_ as_subclass _make_subclass __len__";
/// Functions whose in-place forms change a tensor's metadata, which cannot be undone.
const RESHAPING: &str = "t transpose squeeze unsqueeze resize resize_as as_strided swapaxes swapdims requires_grad detach";
/// Functions whose number of results (for `squeeze`, of dimensions) depends on sizes.
const SPLITTING: &str =
    "unbind split chunk split_with_sizes unsafe_split unsafe_chunk tolist squeeze";
/// `tolist` of a larger tensor is a graph break.
const LISTED_ELEMENTS: i64 = 64;

fn name_of<'py>(callee: &Obj<'py>) -> Obj<'py> {
    callee.getattr(intern!(callee.py(), "__name__")).unwrap_or_else(|_| object::none(callee.py()))
}

/// Whether one of the `operator` module's functions is a torch call. It is not if an operand has a
/// protocol of its own.
pub fn is_operation<'py>(
    recorder: &mut Recorder<'py>,
    operator: &Obj<'py>,
    operands: &Arguments<'py>,
) -> bool {
    let is_foreign =
        |kind| matches!(kind, Kind::Other | Kind::Dict | Kind::Set | Kind::List | Kind::Tuple);
    let is_protocol = is_among(
        chars(&name_of(operator)),
        "contains reversed int float index str repr format hash next round floor ceil trunc delitem",
    );
    !is_protocol && !is_foreign(recorder.kind(&operands.positional[0]))
}

pub fn operate<'py>(
    recorder: &mut Recorder<'py>,
    operator: &Obj<'py>,
    operands: &Arguments<'py>,
) -> Handled<'py> {
    emit(recorder, operator, chars(&name_of(operator)), operands).map(|it| Some(Flow::Value(it)))
}

/// Records a call of one of PyTorch's native functions or methods.
pub fn call<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    let name = name_of(callee);
    let name = chars(&name);
    let reads_metadata = is_among(name, FIXED_METHODS) || is_among(name, LAYOUT_METHODS);
    let value = if name == "_make_wrapper_subclass" {
        handlers::make_wrapper(recorder, callee, arguments)?
    } else if reads_metadata && arguments.positional.first().is_some_and(handlers::is_interpreted) {
        handlers::metadata(recorder, callee, arguments)?
    } else if is_among(name, FIXED_METHODS) || name == "type" && arguments.values().count() == 1 {
        recorder.prepare(arguments)?;
        arguments.pass_to(callee)?
    } else if is_among(name, LAYOUT_METHODS) || name == "storage_offset" {
        layout(recorder, callee, name, arguments)?
    } else if (is_among(name, TRUTH_METHODS) || is_among(name, ELEMENT_METHODS))
        && constants::are_constant(recorder, arguments.values())
    {
        arguments.pass_to(callee)?
    } else if name == "__bool__" && recorder.is_asserted() {
        return recorder.delegate("asserted", arguments.clone());
    } else if is_among(name, TRUTH_METHODS) {
        return Err(Halt::on_data("a branch depends on the elements of a tensor"));
    } else if is_among(name, REFUSED) {
        return Err(recorder.opaque_call(callee));
    } else {
        emit(recorder, callee, name, arguments)?
    };
    Ok(Flow::Value(value))
}

/// Records a call of an operator of `torch.ops`, which is the first argument.
pub fn call_object<'py>(
    recorder: &mut Recorder<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    let mut arguments = arguments.clone();
    let callee = arguments.positional.remove(0);
    match chars(&prelude::get(recorder.py, "aten_name").call1((&callee,))?) {
        "" => custom(recorder, &callee, &arguments),
        name => emit(recorder, &callee, name, &arguments).map(Flow::Value),
    }
}

/// Records a call of a custom operator.
fn custom<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    let pending = recorder.prepare(arguments)?;
    if let Some((kernel, schema)) = user_code::composite_kernel(recorder, callee, &pending)? {
        let arguments = arguments.clone().after(schema).after(kernel).after(callee.clone());
        return recorder.delegate("call_kernel", arguments);
    }
    if recorder.is_dry_run()
        && (op_info::is_ordered(callee)?
            || !Invocation::of(callee, arguments)?.written()?.is_empty())
    {
        return Err(recorder.opaque_call(callee));
    }
    user_code::admit_wrappers(recorder, callee, &pending)?;
    // A run applies Python's writes after all the tensor work, and an operator with side effects
    // could observe that order. A collective cannot.
    if !callee.to_string().starts_with("_c10d") {
        user_code::admit_callee(recorder, callee, &pending)?;
        if recorder.has_python_writes() && op_info::is_ordered(callee)? {
            return Err(user_code::between_segments(
                callee,
                "it is ordered, and follows a write of Python's",
            ));
        }
    }
    let (result, mut effects) = perform(recorder, callee, arguments, &pending, unknown_effects())?;
    let invocation = Invocation::of(callee, arguments)?;
    for tensor in invocation.written()? {
        let slot = recorder.tensor(&tensor)?;
        if !effects.writes.contains(&slot) {
            effects.writes.push(slot);
        }
    }
    if op_info::is_ordered(callee)? {
        recorder.refuse_checkpoints("it calls an ordered operator");
    }
    effects.data_dependent = !invocation.is_predictable(&result)?;
    commit_foreign(recorder, callee, pending, result, effects)
}

/// Records a call of a function whose results' sizes follow from its arguments, and of which no
/// more is known.
pub fn foreign<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    if recorder.is_dry_run() {
        return Err(recorder.opaque_call(callee));
    }
    let pending = recorder.prepare(arguments)?;
    user_code::admit_wrappers(recorder, callee, &pending)?;
    user_code::admit_callee(recorder, callee, &pending)?;
    let (result, effects) = perform(recorder, callee, arguments, &pending, unknown_effects())?;
    commit_foreign(recorder, callee, pending, result, effects)
}

fn unknown_effects() -> CallEffects {
    CallEffects { random: true, may_fail: true, ..CallEffects::default() }
}

fn commit_foreign<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    pending: Pending<'py>,
    result: Obj<'py>,
    effects: CallEffects,
) -> Outcome<'py, Flow<'py>> {
    checkpoint::after_write(recorder, &pending, &effects.writes);
    guard_flags(recorder)?;
    let variation = match effects.data_dependent || has_numbers(recorder, &result) {
        true => Variation::Data,
        false => pending.sizes.max(pending.ints).max(pending.floats),
    };
    recorder.commit(callee, pending, result, effects, variation).map(Flow::Value)
}

/// Makes a torch call. If its name implied no writes, finds any by comparing version counters.
fn perform<'py>(
    recorder: &Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
    pending: &Pending<'py>,
    mut effects: CallEffects,
) -> Outcome<'py, (Obj<'py>, CallEffects)> {
    let versions = || {
        pending.tensors.iter().map(|(tensor, _)| TensorRef::of(tensor).and_then(TensorRef::version))
    };
    let before: Vec<_> = versions().collect();
    control_flow::before_step(recorder, pending, &effects)?;
    autograd::before_step(recorder, &effects)?;
    let uses_tape = matches!(controls::stance(), Stance::AotEagerThenCompile);
    let result = match uses_tape {
        _ if recorder.is_dry_run() && effects.random => {
            transaction::trial(recorder.py, || arguments.pass_to(callee))?
        }
        true => arguments
            .clone()
            .after(callee.clone())
            .pass_to(&helpers::tape(callee.py())?.getattr("call")?),
        false => arguments.pass_to(callee),
    };
    journal::end_rerun_if_caught_up(callee.py())?;
    let result =
        result.map_err(|error| Halt::unknown("a torch call keeps raising").after(Err(error)))?;
    if effects.writes.is_empty() {
        let changed =
            versions().zip(before).zip(&pending.tensors).filter(|((now, before), _)| now != before);
        effects.writes.extend(changed.map(|(_, (_, slot))| *slot));
    }
    Ok((result, effects))
}

fn has_numbers<'py>(recorder: &mut Recorder<'py>, result: &Obj<'py>) -> bool {
    match recorder.kind(result) {
        Kind::Tensor => false,
        Kind::Tuple | Kind::List => result
            .try_iter()
            .into_iter()
            .flatten()
            .flatten()
            .any(|part| has_numbers(recorder, &part)),
        _ => !result.is_none(),
    }
}

/// Runs a call of one of PyTorch's own operators, and records it as a step. Halts instead if the
/// call cannot join a Trace.
pub fn emit<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    full_name: &str,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let name = Name::parse(full_name);
    // These functions take the dtype of their result from a NumPy scalar.
    let arguments = &match is_among(name.stem, "tensor as_tensor asarray") {
        true => arguments.clone(),
        false => recorder.with_plain_numbers(arguments)?,
    };
    let pending = recorder.prepare(arguments)?;
    let info = OpInfo::of_function(recorder.py, name.stem)?;
    let (mut effects, mut variation) = effects::of(&name, info, arguments, &pending);
    if effects.random
        && arguments
            .values()
            .any(|value| value.get_type().is(prelude::get(recorder.py, "GENERATOR")))
    {
        recorder.refuse_checkpoints("it draws other random numbers when it runs again");
        // Guards do not cover the generator's device.
        effects.may_fail = true;
    }
    let first = pending.tensors.first().cloned();
    let elements = |tensor: &Obj<'py>| {
        TensorRef::plain(tensor).map_or(0, |tensor| tensor.sizes().iter().product())
    };
    let reshapes = name.in_place && is_among(name.stem, RESHAPING);
    let resized = arguments.keyword("out").filter(|out| {
        recorder.is_outside(out) && TensorRef::of(out).is_some() && elements(out) == 0
    });
    if let Some((tensor, _)) = first
        .as_ref()
        .filter(|(tensor, _)| reshapes && recorder.is_outside(tensor) || resized.is_some())
    {
        let wanted =
            arguments.get(1, "requires_grad").is_none_or(|flag| flag.is_truthy().unwrap_or(true));
        if name.stem == "requires_grad"
            && TensorRef::of(tensor).is_some_and(|tensor| tensor.requires_grad() == wanted)
        {
            return Ok(tensor.clone());
        }
        return Err(Halt::unknown(format!(
            "`{full_name}` changes the metadata of a tensor from outside the graph"
        )));
    }
    let splits_by_size = is_among(name.stem, SPLITTING)
        && !arguments
            .positional
            .get(1)
            .is_some_and(|sizes| matches!(recorder.kind(sizes), Kind::List | Kind::Tuple));
    let is_too_long = full_name == "tolist"
        && first.as_ref().is_some_and(|(tensor, _)| elements(tensor) > LISTED_ELEMENTS);
    let is_data = splits_by_size && name.stem != "squeeze" && variation == Variation::Data;
    if is_data && !(name.stem == "unbind" && has_steady_count(recorder, arguments)) || is_too_long {
        return Err(Halt::on_data(format!(
            "the number of results of `{full_name}` depends on the elements of a tensor"
        )));
    }
    let gives_elements = is_among(full_name, ELEMENT_METHODS);
    if gives_elements {
        effects.data_dependent = true;
        effects.may_fail =
            pending.sizes != Variation::Fixed || !is_always_convertible(full_name, &pending);
        variation = Variation::Data;
    }
    // A subclass's code may raise for any element. If that code has side effects, the call can
    // still be the last step of its segment.
    let gives_step =
        !gives_elements && !matches!(full_name, "getattr" | "run_backward") && !reshapes;
    match user_code::admit_wrappers(recorder, callee, &pending) {
        Ok(has_wrappers) => effects.may_fail |= has_wrappers,
        Err(Halt::Break(_))
            if !recorder.has_handler() && !recorder.has_python_writes() && gives_step =>
        {
            effects.has_effects = true
        }
        Err(halt) => return Err(halt),
    }
    effects.may_fail |= user_code::admit_replacements(recorder, callee, name.stem)?;
    effects.may_fail &= !effects.has_effects;
    if full_name == "run_backward" {
        user_code::admit_backward(recorder, callee)?;
    }
    if !info.is_pointwise {
        guard_flags(recorder)?;
    }
    rollback::before_step(recorder, &effects, variation)?;
    let (result, effects) = perform(recorder, callee, arguments, &pending, effects)?;
    checkpoint::after_write(recorder, &pending, &effects.writes);
    rollback::after_write(recorder, &pending, &effects.writes);
    // Any other number in a result may be an address, a version or a reference count, which cannot
    // be replayed.
    if !gives_elements && has_numbers(recorder, &result) && !matches!(name.stem, "eq" | "ne") {
        return Err(recorder.opaque_call(callee).after(Ok(result)));
    }
    if reshapes || arguments.keyword("out").is_some() {
        effects.writes.iter().for_each(|slot| recorder.vary(*slot, variation));
    }
    // A device that is named without an index is the thread's current one.
    let device = |tensor: &Obj<'py>| TensorRef::plain(tensor).map(TensorRef::device);
    let is_placed = device(&result).is_some_and(is_accelerator)
        && (first.as_ref().and_then(|first| device(&first.0)) != device(&result)
            || arguments.keyword("device").is_some()
            || is_among(name.stem, "to cuda type"));
    let result = recorder.commit(callee, pending, result, effects, variation)?;
    if is_placed {
        let current = recorder
            .read_call(&prelude::get(recorder.py, "current_device"), &Arguments::default())?;
        recorder.specialise(&current)?;
    }
    // A replay checks the ranks of new plain tensors by itself, but neither a subclass's nor one
    // changed in place.
    let is_subclass = TensorRef::of(&result).is_some() && TensorRef::plain(&result).is_none();
    let is_last =
        matches!(recorder.steps().last(), Some(TraceStep::Call(call)) if call.effects.has_effects);
    if (is_subclass && !is_last || reshapes)
        && is_among(name.stem, "squeeze flatten tensordot")
        && variation != Variation::Fixed
    {
        let rank = read(
            recorder,
            &prelude::get(recorder.py, "TENSOR_BASE.dim"),
            &Arguments::of(&[&result]),
            Variation::Inputs,
        )?;
        recorder.specialise(&rank)?;
    }
    Ok(result)
}

/// Whether `unbind` probably takes apart a dimension that does not depend on data, such as the two
/// ends of edges or the four sides of boxes. A run checks the count in any case.
fn has_steady_count<'py>(recorder: &mut Recorder<'py>, arguments: &Arguments<'py>) -> bool {
    const MOST_PARTS: i64 = 4;
    let count = || {
        let sizes = TensorRef::plain(arguments.positional.first()?)?.sizes();
        let dim: i64 = arguments.get(1, "dim").map_or(Ok(0), |dim| dim.extract()).ok()?;
        (sizes.len() > 1).then(|| sizes[dim.rem_euclid(sizes.len() as i64) as usize])
    };
    count().is_some_and(|count| {
        !recorder.has_count_varied(count)
            && (2..=MOST_PARTS).contains(&count)
            && recorder.is_fixed_size(count)
    })
}

/// Records the making of a `torch.Generator`, or the seeding of one that the segment has made.
pub fn make_generator<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let is_shared = |it: &Obj<'py>| !callee.is_instance_of::<PyType>() && recorder.is_outside(it);
    if arguments.positional.first().is_some_and(is_shared) || recorder.is_dry_run() {
        return Err(recorder.opaque_call(callee));
    }
    let pending = recorder.prepare(arguments)?;
    let effects = CallEffects { may_fail: true, ..CallEffects::default() };
    recorder.commit(callee, pending, arguments.pass_to(callee)?, effects, Variation::Fixed)
}

/// Whether one of [`ELEMENT_METHODS`] takes any element. `int` refuses NaN, and `float` an
/// imaginary part.
fn is_always_convertible(method: &str, pending: &Pending<'_>) -> bool {
    let dtype = pending.tensors.first().and_then(|(tensor, _)| TensorRef::plain(tensor)?.dtype());
    match method {
        "item" | "tolist" => true,
        "__float__" => dtype.is_some_and(|dtype| !dtype.is_complex()),
        _ => dtype.is_some_and(|dtype| !dtype.is_complex() && !dtype.is_float()),
    }
}

/// Records a read that cannot fail as a step.
fn read<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
    variation: Variation,
) -> Outcome<'py, Obj<'py>> {
    let pending = recorder.prepare(arguments)?;
    recorder.commit(callee, pending, arguments.pass_to(callee)?, CallEffects::default(), variation)
}

/// Records a layout query such as `size` or `stride`. A value that guards fix is a constant, and
/// any other becomes a step.
fn layout<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    name: &str,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let dimension = arguments
        .get(1, "dim")
        .filter(|dimension| !dimension.is_none() && matches!(name, "size" | "stride"));
    dimension.map_or(Ok(()), |dimension| recorder.specialise(dimension))?;
    let pending = recorder.prepare(arguments)?;
    let result = arguments.pass_to(callee)?;
    let (Some((tensor, slot)), false) =
        (pending.tensors.first(), pending.sizes == Variation::Fixed && name != "storage_offset")
    else {
        return Ok(result);
    };
    if !matches!(name, "size" | "stride") {
        return read(recorder, callee, arguments, pending.sizes.max(Variation::Inputs));
    }
    let free = recorder.varying_sizes(*slot).filter(|_| name == "size").unwrap_or(u64::MAX);
    let mut one = |at: i64, fixed: &Obj<'py>| match free >> at & 1 {
        0 => Ok(fixed.clone()),
        _ => {
            read(recorder, callee, &Arguments::of(&[tensor, &int(callee.py(), at)]), pending.sizes)
        }
    };
    match dimension {
        Some(dimension) => one(
            dimension
                .extract::<i64>()?
                .rem_euclid(TensorRef::of(tensor).map_or(1, |tensor| tensor.sizes().len() as i64)),
            &result,
        ),
        None => {
            let values = (0..)
                .zip(object::items(&result))
                .map(|(at, fixed)| one(at, fixed))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(object::tuple_of_class(&result.get_type(), &values)?)
        }
    }
}

pub fn get<'py>(
    recorder: &mut Recorder<'py>,
    tensor: &Obj<'py>,
    descriptor: &Obj<'py>,
) -> Outcome<'py, Obj<'py>> {
    let py = recorder.py;
    let name = name_of(descriptor);
    let real = || object::bind(descriptor, Some(tensor), tensor.get_type().cast::<PyType>()?);
    let method = |name: &str| prelude::get(py, &format!("TENSOR_BASE.{name}"));
    let is_plain = is_traceable(tensor);
    match chars(&name) {
        field
            if (field == "shape" || is_among(field, FIXED_ATTRIBUTES))
                && handlers::is_interpreted(tensor) =>
        {
            let read = descriptor.getattr(intern!(py, "__get__"))?;
            handlers::metadata(recorder, &read, &Arguments::of(&[tensor]))
        }
        "shape" => layout(recorder, &method("size"), "size", &Arguments::of(&[tensor])),
        name if is_among(name, FIXED_ATTRIBUTES) => {
            recorder.tensor(tensor).and_then(|_| Ok(real()?))
        }
        "T" | "mT" | "H" | "mH" | "real" | "imag" | "data" => emit(
            recorder,
            &prelude::get(py, "getattr"),
            "getattr",
            &Arguments::of(&[tensor, &name]),
        ),
        "grad" | "is_leaf" | "grad_fn" | "retains_grad" | "_base"
            if is_plain && recorder.is_outside(tensor) =>
        {
            Ok(recorder.read_field(tensor, descriptor)?)
        }
        "is_leaf" | "retains_grad" if is_plain => Ok(real()?),
        "grad" | "grad_fn"
            if is_plain && tensor.getattr(intern!(py, "is_leaf"))?.is_truthy()? =>
        {
            Ok(real()?)
        }
        name => Err(Halt::unknown(format!("`{name}` of a tensor is read"))),
    }
}

pub fn set<'py>(
    recorder: &mut Recorder<'py>,
    tensor: &Obj<'py>,
    descriptor: &Obj<'py>,
    value: &Obj<'py>,
) -> Outcome<'py, ()> {
    let py = recorder.py;
    let name = name_of(descriptor);
    match chars(&name) {
        "grad" if is_traceable(tensor) => {
            Ok(recorder.write_through(tensor, descriptor, Some(value))?)
        }
        "requires_grad" => emit(
            recorder,
            &prelude::get(py, "TENSOR_BASE.requires_grad_"),
            "requires_grad_",
            &Arguments::of(&[tensor, value]),
        )
        .map(drop),
        "data" if is_own_data(recorder, tensor, value)? => Ok(()),
        name => Err(Halt::unknown(format!("`{name}` of a tensor is set"))),
    }
}

/// Whether `value` is what reading `tensor.data` gave, with no layout changed since. Storing it
/// back, as `tensor.data *= other` does, then changes nothing.
fn is_own_data<'py>(
    recorder: &mut Recorder<'py>,
    tensor: &Obj<'py>,
    value: &Obj<'py>,
) -> Outcome<'py, bool> {
    let py = recorder.py;
    if TensorRef::plain(tensor).is_none() || TensorRef::plain(value).is_none() {
        return Ok(false);
    }
    let (owner, data) = (recorder.tensor(tensor)?, recorder.tensor(value)?);
    for step in recorder.steps().iter().rev() {
        let TraceStep::Call(call) = step else { continue };
        let name = name_of(call.callee.bind(py));
        if matches!(call.result, Pattern::Bind(slot) if slot == data) {
            return Ok(chars(&name) == "getattr"
                && matches!(&call.args[..], [Term::Slot(of), Term::Constant(field)]
                    if *of == owner && chars(field.bind(py)) == "data"));
        }
        let name = Name::parse(chars(&name));
        let has_out = call.kwargs.iter().any(|(keyword, _)| keyword == "out");
        if name.in_place && is_among(name.stem, RESHAPING) || has_out {
            break;
        }
    }
    Ok(false)
}
