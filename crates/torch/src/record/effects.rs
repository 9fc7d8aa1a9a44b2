//! Works out the effects of one torch call: what it writes, and whether it draws random numbers,
//! may raise, or has data-dependent sizes. The operator's [`OpInfo`] is narrowed by the actual
//! arguments.

use firesteel_capture::object::{Arguments, Obj, id, items};
use firesteel_capture::trace::{CallEffects, Slot};
use firesteel_capture::{Pending, Variation};
use firesteel_ir::DType;
use firesteel_libtorch::op_info::{self, OpInfo};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList, PySlice, PyString, PyTuple};

use firesteel_libtorch::shim::TensorRef;

pub fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// A call's name, split into a stem and an in-place flag. `__iadd__`, `add_` and `_foreach_add_`
/// are all `add`, in place.
pub struct Name<'a> {
    pub stem: &'a str,
    pub in_place: bool,
}

impl<'a> Name<'a> {
    pub fn parse(name: &'a str) -> Self {
        const AUGMENTED: &str = "iadd isub imul itruediv idiv ifloordiv imod ipow iand ior ixor ilshift irshift imatmul";
        let name = name.strip_prefix("_foreach_").unwrap_or(name);
        if is_among(name, "__radd__ __rmul__ __rand__ __ror__ __rxor__") {
            return Name { stem: &name[3..name.len() - 2], in_place: false };
        }
        let name = name.strip_prefix("__").and_then(|name| name.strip_suffix("__")).unwrap_or(name);
        match name.strip_suffix('_') {
            _ if is_among(name, AUGMENTED) => Name { stem: &name[1..], in_place: true },
            Some(stem) if !matches!(stem, "and" | "or") => Name { stem, in_place: true },
            _ => Name { stem: name, in_place: name == "setitem" },
        }
    }
}

/// Flattens nested lists and tuples. Any other value is returned alone.
pub fn parts<'py>(value: &Obj<'py>) -> Vec<Obj<'py>> {
    match (value.cast::<PyList>(), value.is_instance_of::<PyTuple>()) {
        (Ok(list), _) => list.iter().flat_map(|item| parts(&item)).collect(),
        (_, true) => items(value).iter().flat_map(parts).collect(),
        _ => vec![value.clone()],
    }
}

fn dtype(value: &Obj<'_>) -> Option<DType> {
    TensorRef::plain(value)?.dtype()
}

/// Whether PyTorch would read this tensor's one element where it expects an int.
fn is_scalar(value: &Obj<'_>) -> bool {
    TensorRef::plain(value).is_some_and(|tensor| tensor.sizes().iter().all(|size| *size == 1))
}

/// Whether the sizes of the results depend on the elements of tensors.
fn is_data_dependent(stem: &str, info: OpInfo, arguments: &Arguments<'_>) -> bool {
    let others = || arguments.values().skip(arguments.positional.len().min(1)).flat_map(parts);
    let is_tensor =
        |value: Option<&Obj<'_>>| value.is_some_and(|value| TensorRef::of(value).is_some());
    match stem {
        "getitem" => others().any(|index| match index.cast::<PySlice>() {
            Ok(slice) => ["start", "stop", "step"]
                .iter()
                .any(|bound| is_tensor(slice.getattr(bound).ok().as_ref())),
            Err(_) => matches!(dtype(&index), Some(DType::Bool | DType::U8)),
        }),
        "index" => others().any(|index| matches!(dtype(&index), Some(DType::Bool | DType::U8))),
        "where" => arguments.values().count() == 1,
        "one_hot" => arguments.get(1, "num_classes").is_none_or(|count| {
            count.extract::<i64>().is_ok_and(|count| count < 0) || is_tensor(Some(count))
        }),
        "repeat_interleave" => {
            arguments.keyword("output_size").is_none_or(|size| size.is_none())
                && (is_tensor(arguments.get(1, "repeats")) || arguments.values().count() == 1)
        }
        "linspace" | "logspace" => is_tensor(arguments.get(2, "steps")),
        "tensor_split" => others().any(|value| is_tensor(Some(&value))),
        "cat" | "concat" | "stack" | "index_select" => is_tensor(arguments.get(1, "dim")),
        "diff" => is_tensor(arguments.get(1, "n")) || is_tensor(arguments.get(2, "dim")),
        _ if is_tensor(arguments.keyword("dim")) => true,
        "arange" | "range" => arguments.values().any(|value| is_tensor(Some(value))),
        _ if info.takes_only_values => false,
        _ => {
            let is_size =
                |value: &Obj<'_>| is_scalar(value) && dtype(value).is_some_and(DType::is_integer);
            let mut first = arguments.positional.iter().take(1).flat_map(parts);
            info.sizes_depend_on_data
                || others()
                    .find(is_size)
                    .is_some_and(|size| op_info::takes_integers(size.py(), stem).unwrap_or(true))
                || first
                    .find(is_size)
                    .is_some_and(|size| op_info::is_factory(size.py(), stem).unwrap_or(true))
        }
    }
}

fn is_random(stem: &str, info: OpInfo, arguments: &Arguments<'_>) -> bool {
    let is_on = |position, name| {
        arguments.get(position, name).is_some_and(|value| {
            TensorRef::of(value).is_some() || value.is_truthy().unwrap_or(true)
        })
    };
    match stem {
        "scaled_dot_product_attention" => is_on(4, "dropout_p"),
        "lstm" | "gru" | "rnn_tanh" | "rnn_relu" => arguments.values().any(|dropout| {
            dropout.is_instance_of::<PyFloat>() && dropout.is_truthy().unwrap_or(true)
        }),
        _ if stem.ends_with("dropout") => is_on(2, "train"),
        _ => info.draws,
    }
}

/// The arguments that a call overwrites.
fn targets<'py>(name: &Name<'_>, info: OpInfo, arguments: &Arguments<'py>) -> Vec<Obj<'py>> {
    let is_on = |position: usize| {
        arguments.positional.get(position).is_none_or(|flag| flag.is_truthy().unwrap_or(true))
    };
    let written: Vec<_> = match name.stem {
        "batch_norm" | "native_batch_norm" | "instance_norm" => {
            let statistics = [arguments.get(3, "running_mean"), arguments.get(4, "running_var")];
            statistics.into_iter().flatten().filter(|_| is_on(5)).collect()
        }
        // These operators update statistics too, at various argument positions, and advance no
        // version.
        _ if info.updates_statistics => {
            let is_statistic =
                |value: &&Obj<'py>| TensorRef::of(value).is_some_and(|it| !it.requires_grad());
            arguments.values().skip(1).filter(is_statistic).collect()
        }
        // The fused optimizers update all their lists.
        stem if stem.starts_with("_fused_") && name.in_place => {
            arguments.positional.iter().collect()
        }
        _ if name.in_place => arguments.values().take(1).collect(),
        _ => arguments.keyword("out").into_iter().collect(),
    };
    written.into_iter().flat_map(parts).collect()
}

/// The effects of a call of one of PyTorch's own operators, and what the sizes of its results
/// depend on.
pub fn of(
    name: &Name<'_>,
    info: OpInfo,
    arguments: &Arguments<'_>,
    pending: &Pending<'_>,
) -> (CallEffects, Variation) {
    let stem = name.stem;
    let is_pointwise = info.is_pointwise;
    let data_dependent = is_data_dependent(stem, info, arguments);
    let variation = match stem {
        _ if data_dependent => Variation::Data,
        _ if is_pointwise => pending.sizes,
        _ if info.sizes_depend_on_floats => pending.sizes.max(pending.ints).max(pending.floats),
        _ => pending.sizes.max(pending.ints),
    };
    let targets = targets(name, info, arguments);
    let is_target = |tensor: &Obj<'_>| targets.iter().any(|target| id(target) == id(tensor));
    let mut writes: Vec<Slot> = pending
        .tensors
        .iter()
        .filter(|(tensor, _)| is_target(tensor))
        .map(|(_, slot)| *slot)
        .collect();
    writes.dedup();
    let all_float =
        pending.tensors.iter().all(|(tensor, _)| dtype(tensor).is_some_and(DType::is_float));
    let is_total = match stem {
        "getitem" | "setitem" => arguments
            .positional
            .get(1)
            .is_some_and(|index| parts(index).iter().all(|part| TensorRef::of(part).is_none())),
        "div" | "divide" => {
            all_float || !arguments.values().any(|value| value.is_instance_of::<PyString>())
        }
        "pow" => all_float,
        _ => !info.may_fail,
    };
    // A varying float can make a call raise if it has a valid range, as a probability does. A
    // pointwise operand such as a step size has none, so an optimizer's writes need no undo log.
    let is_optimizer = name.in_place && stem.starts_with("_fused_");
    let numbers =
        if is_pointwise || is_optimizer { pending.ints } else { pending.ints.max(pending.floats) };
    let may_fail = !is_total || variation.max(numbers) != Variation::Fixed;
    (
        CallEffects {
            writes,
            random: is_random(stem, info, arguments),
            data_dependent,
            may_fail,
            has_effects: false,
        },
        variation,
    )
}
