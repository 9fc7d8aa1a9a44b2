//! Records calls of NumPy, through the translations of `_prelude/pytorch/arrays.py`.
//!
//! An array that the segment makes is rebuilt from its tensor. One from outside becomes a tensor
//! input, through a guard that converts it.

use firesteel_capture::object::{Arguments, Obj, chars, class_name, items, none};
use firesteel_capture::trace::{Call, Pattern, Term, TraceStep};
use firesteel_capture::{Flow, Handled, Outcome, Recorder, Use, prelude};
use pyo3::prelude::*;

use rustc_hash::FxHashSet;

use super::effects::{is_among, parts};
use super::{handlers, transforms};

fn is_array(value: &Obj<'_>) -> bool {
    class_name(&value.get_type()) == "ndarray"
}

/// The translations make torch calls, which a function mode must not see.
fn may_translate<'py>(recorder: &mut Recorder<'py>) -> Outcome<'py, bool> {
    Ok(!handlers::has_mode(recorder)? && recorder.transform_depth == 0)
}

/// Records a call of a function that has a translation. `None` if it is given no array.
pub fn call<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Handled<'py> {
    if !arguments.values().flat_map(parts).any(|it| is_array(&it)) || !may_translate(recorder)? {
        return Ok(None);
    }
    let translation = prelude::get(recorder.py, "TRANSLATIONS").get_item(callee)?;
    let arguments = arguments.clone().after(recorder.adopt_if_unknown(callee));
    let arguments = arguments.after(recorder.adopt_if_unknown(&translation));
    recorder.delegate("on_arrays", arguments).map(Some)
}

/// Records a call such as `numpy.eye(3)`, whose small result follows from constants.
pub fn construct<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Flow<'py>> {
    if may_translate(recorder)? && recorder.specialise_for(arguments.values(), Use::Text)? {
        let literal = arguments.clone().after(callee.clone());
        let literal = literal.pass_to(&prelude::get(recorder.py, "literal"));
        if let Some(literal) = literal.ok().filter(|it| !it.is_none()) {
            return recorder.delegate("constant", Arguments::named(items(&literal), &[]));
        }
    }
    Err(recorder.opaque_call(callee))
}

/// Records `tensor_of`.
pub fn tensor_of<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let array = &arguments.positional[0];
    if !may_translate(recorder)? {
        Ok(none(recorder.py))
    } else if recorder.is_outside(array) {
        recorder.read_call(callee, arguments)
    } else {
        Ok(recorder.stood_for(array).unwrap_or_else(|| none(recorder.py)))
    }
}

/// Records `array_of` or `array_on`.
pub fn array_of<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let tensor = &arguments.positional[0];
    if transforms::is_wrapper(tensor) || !may_translate(recorder)? {
        return Err(recorder.opaque_call(callee));
    }
    recorder.tensor(tensor)?;
    let array = recorder.hold(callee, arguments.clone())?;
    recorder.let_stand_for(&array, tensor);
    Ok(array)
}

/// Records `array_view`.
pub fn view<'py>(
    recorder: &mut Recorder<'py>,
    arguments: &Arguments<'py>,
) -> Outcome<'py, Obj<'py>> {
    let [tensor, callee, rest @ ..] = &arguments.positional[..] else {
        return Ok(none(recorder.py));
    };
    let array = recorder.hold(callee, Arguments::named(rest, &[]))?;
    recorder.let_stand_for(&array, tensor);
    Ok(array)
}

/// The torch calls of the translations whose result is not finite if an operand is not.
const PROPAGATING: &str =
    "add sub mul neg abs sqrt log log1p sin cos sum mean matmul cat stack clone view permute";

/// Removes each check that a result is finite, where a later check would fail too. Call when the
/// segment ends.
pub fn remove_implied_checks(recorder: &mut Recorder<'_>) {
    let py = recorder.py;
    let is_check = |call: &Call| matches!(&call.args[..], [_, Term::Constant(text)] if text.is(prelude::get(py, "NOT_FINITE")));
    let first = |step: &TraceStep| match step.as_call()?.args.first()? {
        Term::Slot(slot) => Some(*slot),
        _ => None,
    };
    let steps = recorder.steps();
    let is_assertion = |call: &Call| matches!(call.result, Pattern::Constant(_)) && is_check(call);
    if !steps.iter().filter_map(TraceStep::as_call).any(is_assertion) {
        return;
    }
    let mut checked = FxHashSet::default();
    let mut implied = FxHashSet::default();
    let mut end = steps.len();
    while let Some(position) = end.checked_sub(1) {
        end = position;
        let Some(call) = steps[position].as_call() else { continue };
        if is_assertion(call) {
            // A check is the three steps of `require_finite`.
            end -= 2;
            if first(&steps[end]).is_some_and(|slot| !checked.insert(slot)) {
                implied.extend(end..=position);
            }
        } else if !call.effects.writes.is_empty() {
            checked.clear();
        } else if matches!(call.result, Pattern::Bind(slot) if checked.contains(&slot)) {
            let name = call.callee.bind(py).getattr("__name__").unwrap_or_else(|_| none(py));
            match chars(&name) {
                "truediv" | "square" => checked.extend(first(&steps[position])),
                name if is_among(name, PROPAGATING) => {
                    call.visit_arguments(&mut |slot| _ = checked.insert(slot))
                }
                _ => {}
            }
        }
    }
    recorder.remove_steps(&implied);
}

/// For the getter of a field of an array that the segment has made, the call to record instead.
pub fn redirect<'py>(
    recorder: &mut Recorder<'py>,
    getter: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> PyResult<Option<(Obj<'py>, Arguments<'py>)>> {
    let [array] = &arguments.positional[..] else { return Ok(None) };
    if !is_array(array) || recorder.is_outside(array) {
        return Ok(None);
    }
    let name = getter.getattr("__self__")?.getattr("__name__")?;
    Ok(Some((prelude::get(recorder.py, "array_field"), Arguments::of(&[array, &name]))))
}
