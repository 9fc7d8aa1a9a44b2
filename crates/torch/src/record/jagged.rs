//! Records calls on jagged nested tensors, through the translations of `_prelude/pytorch/jagged.py`.

use firesteel_capture::object::{self, Arguments, Obj, class_name};
use firesteel_capture::{Outcome, Recorder, prelude};
use firesteel_libtorch::shim::TensorRef;
use pyo3::prelude::*;

use super::effects::parts;

pub fn is_jagged(object: &Obj<'_>) -> bool {
    let class = object.get_type();
    class_name(&class) == "NestedTensor"
        && TensorRef::of(object).is_some()
        && class.module().is_ok_and(|module| module == "torch.nested._internal.nested_tensor")
}

/// For a native call with a jagged argument, the prelude's call to record instead.
pub fn redirect<'py>(
    recorder: &mut Recorder<'py>,
    callee: &Obj<'py>,
    arguments: &Arguments<'py>,
) -> Option<(Obj<'py>, Arguments<'py>)> {
    let has_jagged =
        |value: &Obj<'py>| TensorRef::plain(value).is_none() && parts(value).iter().any(is_jagged);
    if !arguments.values().any(has_jagged) {
        return None;
    }
    let callee = recorder.adopt_if_unknown(callee);
    Some((prelude::get(recorder.py, "on_jagged"), arguments.clone().after(callee)))
}

/// Records `jagged_parts`.
pub fn parts_of<'py>(recorder: &mut Recorder<'py>, tensor: &Obj<'py>) -> Outcome<'py, Obj<'py>> {
    let py = recorder.py;
    if !recorder.is_outside(tensor) {
        let Some(parts) = recorder.stood_for(tensor) else { return Ok(object::none(py)) };
        let (values, like): (Obj<'py>, Obj<'py>) = parts.extract()?;
        if !TensorRef::of(&values).is_some_and(TensorRef::requires_grad) {
            return Ok(parts);
        }
        // The tensor has a node of its own. This call's gradient passes through that, and a run's
        // does not, which shows only if the tensor outlives the segment.
        let alias = prelude::get(py, "jagged_values").call1((tensor,))?;
        if alias.is_none() || recorder.is_left_to_eager(&prelude::get(py, "jagged")) {
            return Ok(object::none(py));
        }
        recorder.bypass(tensor, &values, &alias);
        return Ok(object::tuple(py, &[alias, like])?);
    }
    let values =
        recorder.read_call(&prelude::get(py, "jagged_values"), &Arguments::of(&[tensor]))?;
    Ok(if values.is_none() { values } else { object::tuple(py, &[values, tensor.clone()])? })
}
