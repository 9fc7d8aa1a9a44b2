//! Parses and caches each overload's schema, and chooses the [`Rule`] by which its calls on fakes
//! are lowered.

use firesteel_libtorch::op_info::OpInfo;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use firesteel_capture::trace::Device;
use firesteel_ir::{Arg, DType, Float, MemoryFormat};
use firesteel_ops::Operator;
use firesteel_passes::functional::Place;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;

use super::mirror::Reinterpretation;
use super::symbolic::Number;
use crate::host::refusal::refuse;
use crate::host::{self, dtype_from_object, to_python};
use firesteel_libtorch::shim::TensorRef;
use firesteel_libtorch::{helpers, private};

/// How the calls of an overload are lowered.
#[derive(Clone, Copy)]
pub enum Rule {
    /// The overload is in the operator table.
    Table(&'static Operator),
    /// An in-place or `out=` overload, which stores the result of this functional variant.
    Store(&'static Operator),
    /// An in-place view such as `transpose_`, which gives its first argument this view's layout.
    Restride(&'static Operator),
    /// A view that reinterprets memory, such as `view_as_real`.
    Mirror(Reinterpretation),
    Copy,
    /// `lift_fresh`, which adopts a tensor that was built from Python numbers.
    Lift,
    /// PyTorch defines the overload in terms of other operators.
    Composite,
    /// On the CPU, the function of the same name in `expansions.py` may decompose the call.
    /// Otherwise it is treated as a `Probe`.
    Expansion,
    /// On a GPU, `_gpu/expansions.py` decomposes the call. On the CPU it is treated as a `Probe`.
    GpuExpansion,
    /// One of CUDA's fused attention operators, whose rule gives only some of its results.
    Attention(&'static Operator),
    /// The layouts of the results are probed by running the overload on made-up tensors.
    Probe,
    /// A custom operator, whose fake kernel gives the layouts of its results.
    Custom,
    /// Waits for a collective to fill its argument, and returns that argument.
    Wait,
    Refuse(&'static str),
}

pub struct Parameter {
    name: Py<PyString>,
    kind: String,
    default: Arg<Place>,
    is_keyword: bool,
    pub is_written: bool,
    pub is_out: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Returned {
    Fresh,
    View,
    /// The next of the written arguments.
    Written,
}

pub struct Schema {
    pub name: Arc<str>,
    pub rule: Rule,
    pub parameters: Vec<Parameter>,
    pub returns: Vec<Returned>,
    pub returns_list: bool,
    pub is_random: bool,
    /// The position of the parameter that names a device.
    pub device_at: Option<usize>,
    pub is_pointwise: bool,
    /// Whether probing can replace the overload's rule for arguments that the rule does not cover.
    pub can_be_probed: bool,
    callable: Py<PyAny>,
    /// The `OpOverload`, kept alive because its address is the cache's key.
    pub overload: Py<PyAny>,
}

impl Schema {
    pub fn of(overload: &Bound<'_, PyAny>) -> PyResult<Arc<Schema>> {
        static CACHE: LazyLock<Mutex<FxHashMap<usize, Arc<Schema>>>> =
            LazyLock::new(Mutex::default);
        let cache = || CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        let key = overload.as_ptr() as usize;
        if let Some(schema) = cache().get(&key) {
            return Ok(schema.clone());
        }
        let schema = Arc::new(Schema::read(overload)?);
        cache().insert(key, schema.clone());
        Ok(schema)
    }

    fn read(overload: &Bound<'_, PyAny>) -> PyResult<Schema> {
        let mut returns = Vec::new();
        let mut kinds = Vec::new();
        for result in private::schema(overload)?.getattr("returns")?.try_iter()? {
            let result = result?;
            kinds.push(result.getattr("type")?.to_string());
            returns.push(match result.getattr("alias_info")?.is_none() {
                true => Returned::Fresh,
                false if result.getattr("is_write")?.is_truthy()? => Returned::Written,
                false => Returned::View,
            });
        }
        let tags = overload.getattr("tags")?.try_iter()?.map(|tag| tag?.getattr("name")?.extract());
        let tags: Vec<String> = tags.collect::<PyResult<_>>()?;
        let has_tag = |name: &str| tags.iter().any(|tag| tag == name);
        let info = OpInfo::of_overload(overload)?;
        let gives_sizes_from_data =
            has_tag("dynamic_output_shape") || has_tag("data_dependent_output");
        let mut schema = Schema {
            name: overload.call_method0("name")?.extract::<String>()?.into(),
            rule: Rule::Probe,
            parameters: parameters(overload)?,
            returns,
            returns_list: kinds == ["List[Tensor]"],
            is_random: info.draws,
            device_at: None,
            is_pointwise: has_tag("pointwise"),
            can_be_probed: !gives_sizes_from_data && !info.updates_statistics,
            callable: host::effects::entry_point(overload)?.unbind(),
            overload: overload.clone().unbind(),
        };
        schema.device_at =
            schema.parameters.iter().position(|parameter| parameter.kind.contains("Device"));
        let name =
            schema.name.strip_prefix("aten::").map(|name| name.split('.').next().unwrap_or(name));
        // The results of these operators depend on more than the layouts of their arguments, so
        // probing cannot predict them.
        schema.can_be_probed &=
            !["strided", "arange"].iter().any(|word| schema.name.contains(word))
                && !schema.parameters.iter().any(|parameter| parameter.is_out);
        schema.rule = match (name, firesteel_ops::find(&schema.name)) {
            (Some("copy_"), _) => Rule::Copy,
            (Some("lift_fresh"), _) => Rule::Lift,
            (Some("view_as_real"), _) => Rule::Mirror(Reinterpretation::AsReal),
            (Some("view_as_complex"), _) => Rule::Mirror(Reinterpretation::AsComplex),
            (Some("_conj"), _) => Rule::Mirror(Reinterpretation::Conjugated),
            (Some("is_same_size"), _) => Rule::Composite,
            (Some("_native_multi_head_attention" | "_transformer_encoder_layer_fwd"), _)
                if schema.can_be_probed =>
            {
                Rule::Expansion
            }
            (Some("mkldnn_rnn_layer" | "mkldnn_rnn_layer_backward"), _) if schema.can_be_probed => {
                Rule::Expansion
            }
            (Some("cudnn_batch_norm" | "cudnn_batch_norm_backward"), _)
                if !schema.parameters.iter().any(|parameter| parameter.is_out) =>
            {
                Rule::GpuExpansion
            }
            (Some("_fused_adam_" | "_fused_adamw_"), _) => Rule::GpuExpansion,
            (
                Some("_scaled_dot_product_flash_attention" | "_scaled_dot_product_cudnn_attention"),
                Some(operator),
            ) => Rule::Attention(operator),
            (Some("angle"), _) if firesteel_libtorch::is_older_than([2, 16]) => {
                Rule::Refuse("this torch gives 0 for -0.0, not pi")
            }
            _ if !schema.returns_list && kinds.iter().any(|kind| kind != "Tensor") => {
                Rule::Refuse("it returns something other than tensors")
            }
            (None, None) | (Some("_print"), _) => schema.custom_rule(overload)?,
            (_, Some(operator)) => Rule::Table(operator),
            (Some(name), None) => match schema.functional_variant(overload.py(), name)? {
                Some(view) if view.is_view() && name != "detach_" => Rule::Restride(view),
                _ if has_tag("inplace_view") || name.starts_with("resize") || name == "set_" => {
                    Rule::Refuse("it changes a tensor's storage or history")
                }
                Some(operator) => Rule::Store(operator),
                None if name.starts_with("_foreach_") => Rule::Composite,
                None if gives_sizes_from_data => Rule::Refuse("its result's sizes depend on data"),
                None if info.updates_statistics => Rule::Refuse("its schema may hide writes"),
                None if schema.parameters.iter().any(|parameter| parameter.is_out) => {
                    Rule::Refuse("it may resize its out argument")
                }
                None => Rule::Probe,
            },
        };
        Ok(schema)
    }

    fn custom_rule(&self, overload: &Bound<'_, PyAny>) -> PyResult<Rule> {
        // The IR leaves out devices and layouts, and would lose a default dtype or memory format.
        let is_lost = |it: &Parameter| {
            ["Device", "Layout"].iter().any(|kind| it.kind.contains(kind))
                || matches!(it.default, Arg::DType(_) | Arg::MemoryFormat(_))
        };
        let is_all = |kind: Returned| self.returns.iter().all(|&returned| returned == kind);
        Ok(if helpers::op_info(overload.py())?.call_method1("is_wait", (overload,))?.is_truthy()? {
            Rule::Wait
        } else if self.parameters.iter().any(is_lost) {
            Rule::Refuse("it takes a device or a layout, or has a dtype for a default")
        } else if is_all(Returned::Fresh) || is_all(Returned::Written) && !self.returns_list {
            Rule::Custom
        } else {
            Rule::Refuse("its results share memory with its arguments")
        })
    }

    /// The operator in the table that computes what this one writes, such as `add` for `add_`.
    fn functional_variant(
        &self,
        py: Python<'_>,
        name: &str,
    ) -> PyResult<Option<&'static Operator>> {
        let written: Vec<_> =
            self.parameters.iter().enumerate().filter(|(_, it)| it.is_written).collect();
        let name = match (name.strip_suffix('_'), &written[..]) {
            _ if self.is_random => return Ok(None),
            (Some(name), [(0, _)]) => name,
            (None, [_, ..]) if written.iter().all(|(_, parameter)| parameter.is_out) => name,
            _ => return Ok(None),
        };
        let Some(packet) =
            py.import("torch")?.getattr("ops")?.getattr("aten")?.getattr_opt(name)?
        else {
            return Ok(None);
        };
        for overload in packet.call_method0("overloads")?.extract::<Vec<String>>()? {
            let full_name = format!("aten::{name}.{overload}");
            let Some(operator) = firesteel_ops::find(full_name.trim_end_matches(".default")) else {
                continue;
            };
            let theirs = parameters(&private::operator(py, &full_name)?)?;
            let ours = self.parameters.iter().filter(|parameter| !parameter.is_out);
            if ours
                .map(|parameter| &parameter.kind)
                .eq(theirs.iter().map(|parameter| &parameter.kind))
            {
                return Ok(Some(operator));
            }
        }
        Ok(None)
    }

    /// The object that a call gave for parameter `position`, if it gave one.
    pub fn given<'py>(
        &self,
        position: usize,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        match (args.as_slice().get(position), kwargs) {
            (None, Some(kwargs)) => kwargs.get_item(&self.parameters[position].name),
            (object, _) => Ok(object.cloned()),
        }
    }

    /// Every argument of a call, defaults included.
    pub fn parse<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        place: &mut impl FnMut(&Bound<'py, PyAny>) -> PyResult<Place>,
    ) -> PyResult<Vec<Arg<Place>>> {
        let parse_one = |(position, parameter): (usize, &Parameter)| match self
            .given(position, args, kwargs)?
        {
            Some(object) => parse(&object, place),
            None => Ok(parameter.default.clone()),
        };
        self.parameters.iter().enumerate().map(parse_one).collect()
    }

    /// Calls the overload on real values. `object` supplies each tensor and varying number.
    pub fn call<'py, T>(
        &self,
        py: Python<'py>,
        args: &[Arg<T>],
        symbols: &[i64],
        device: Device,
        object: &mut impl FnMut(&Arg<T>) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut positional = Vec::with_capacity(args.len());
        let mut named = None;
        for (arg, parameter) in args.iter().zip(&self.parameters) {
            let object = to_python(py, arg, symbols, object)?;
            match parameter.is_keyword {
                true => named
                    .get_or_insert_with(|| PyDict::new(py))
                    .set_item(&parameter.name, object)?,
                false => positional.push(object),
            }
        }
        host::place(named.as_ref(), device)?;
        self.callable.bind(py).call(PyTuple::new(py, positional)?, named.as_ref())
    }
}

fn parameters(overload: &Bound<'_, PyAny>) -> PyResult<Vec<Parameter>> {
    let parameter = |argument: PyResult<Bound<'_, PyAny>>| {
        let argument = argument?;
        let flag = |name: &str| argument.getattr(name)?.is_truthy();
        let kind = argument.getattr("real_type")?.to_string();
        let default = parse(&argument.getattr("default_value")?, &mut |_| {
            Err(refuse("a tensor as a default"))
        });
        // Schemas give these enumerations as integers, and use no defaults but `long`, `contiguous`
        // and `strided`.
        let default = match default.unwrap_or(Arg::None) {
            Arg::Int(_) if kind.contains("ScalarType") => Arg::DType(DType::I64),
            Arg::Int(_) if kind.contains("MemoryFormat") => {
                Arg::MemoryFormat(MemoryFormat::Contiguous)
            }
            Arg::Int(_) if kind.contains("Layout") => Arg::None,
            default => default,
        };
        let name = PyString::intern(argument.py(), &argument.getattr("name")?.extract::<String>()?)
            .unbind();
        let is_keyword = flag("kwarg_only")?;
        let is_written = flag("is_write")?;
        let is_out = flag("is_out")?;
        Ok(Parameter { name, kind, default, is_keyword, is_written, is_out })
    };
    private::schema(overload)?.getattr("arguments")?.try_iter()?.map(parameter).collect()
}

fn parse<'py>(
    object: &Bound<'py, PyAny>,
    place: &mut impl FnMut(&Bound<'py, PyAny>) -> PyResult<Place>,
) -> PyResult<Arg<Place>> {
    if object.is_none() {
        return Ok(Arg::None);
    } else if TensorRef::of(object).is_some() {
        return place(object).map(Arg::Tensor);
    } else if let Ok(items) = object.cast::<PyList>() {
        return items
            .iter()
            .map(|item| parse(&item, place))
            .collect::<PyResult<_>>()
            .map(Arg::List);
    }
    match Number::of(object) {
        Some(Number::Int(size)) => return Ok(Arg::Int(size)),
        Some(Number::Bool(value)) => return Ok(Arg::Bool(value)),
        Some(Number::Float(value)) => return Ok(Arg::Float(Float(value))),
        Some(Number::Varying(place, _)) => return Ok(Arg::Number(place)),
        Some(Number::Holds(_)) | None => {}
    }
    if let Some(dtype) = dtype_from_object(object) {
        return Ok(Arg::DType(dtype));
    } else if let Ok(text) = object.cast::<PyString>() {
        return Ok(Arg::Str(text.to_str()?.into()));
    }
    match object.str()?.to_str()? {
        "cpu" | "torch.strided" => Ok(Arg::None),
        // The tracer has already checked that the device is the region's.
        _ if object.is_instance(&object.py().import("torch")?.getattr("device")?)? => Ok(Arg::None),
        "torch.contiguous_format" => Ok(Arg::MemoryFormat(MemoryFormat::Contiguous)),
        "torch.preserve_format" => Ok(Arg::MemoryFormat(MemoryFormat::Preserve)),
        "torch.channels_last" => Ok(Arg::MemoryFormat(MemoryFormat::ChannelsLast)),
        "torch.channels_last_3d" => Ok(Arg::MemoryFormat(MemoryFormat::ChannelsLast3d)),
        other => Err(refuse(format!("it takes {other}"))),
    }
}
