//! Calls PyTorch's operators by name, converting the IR's arguments to Python objects.

use firesteel_capture::trace::Device;
use firesteel_ir::{Arg, DType, Foreign, MemoryFormat};
use firesteel_runtime::{Layout, Operand};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};

use firesteel_libtorch::device;
use firesteel_libtorch::shim::Tensor;
use firesteel_libtorch::{helpers, private};

fn dtype_objects(py: Python<'_>) -> PyResult<&Vec<Py<PyAny>>> {
    static OBJECTS: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let names =
        "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
            .split(' ');
    OBJECTS.get_or_try_init(py, || {
        names.map(|name| Ok(py.import("torch")?.getattr(name)?.unbind())).collect()
    })
}

pub fn dtype_object(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    Ok(dtype_objects(py)?[dtype as usize].bind(py).clone())
}

pub fn dtype_from_object(object: &Bound<'_, PyAny>) -> Option<DType> {
    let position = dtype_objects(object.py()).ok()?.iter().position(|dtype| object.is(dtype))?;
    Some(DType::ALL[position])
}

fn memory_format_object(py: Python<'_>, format: MemoryFormat) -> PyResult<Bound<'_, PyAny>> {
    py.import("torch")?.getattr(match format {
        MemoryFormat::Contiguous => "contiguous_format",
        MemoryFormat::Preserve => "preserve_format",
        MemoryFormat::ChannelsLast => "channels_last",
        MemoryFormat::ChannelsLast3d => "channels_last_3d",
    })
}

pub struct Operator {
    pub name: String,
    pub is_collective: bool,
    callable: Py<PyAny>,
    /// For each argument of the schema, its name if it must be passed by name.
    keywords: Vec<Option<Py<PyAny>>>,
    device: Device,
}

impl Operator {
    pub fn find(py: Python<'_>, name: &str, device: Device) -> PyResult<Self> {
        let overload = private::operator(py, name)?;
        let mut callable = super::effects::entry_point(&overload)?;
        if device != Device::CPU {
            callable = helpers::gpu(py)?.call_method1("adapted", (name, callable))?;
        }
        let keywords = private::keywords(&overload)?;
        Ok(Operator {
            name: name.into(),
            is_collective: Foreign::pure(name).is_collective(),
            callable: callable.unbind(),
            keywords,
            device,
        })
    }

    pub fn call<'py>(
        &self,
        py: Python<'py>,
        args: &[Arg<Operand<'_, Tensor>>],
        symbols: &[i64],
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut positional = Vec::with_capacity(args.len());
        let mut named = None;
        for (arg, keyword) in args.iter().zip(&self.keywords) {
            let object =
                to_python(py, arg, symbols, &mut |arg| operand_object(py, arg, self.device))?;
            match keyword {
                Some(keyword) => {
                    named.get_or_insert_with(|| PyDict::new(py)).set_item(keyword, object)?
                }
                None => positional.push(object),
            }
        }
        place(named.as_ref(), self.device)?;
        self.callable.bind(py).call(PyTuple::new(py, positional)?, named.as_ref())
    }

    pub fn unexpected_result(&self, layout: &Layout) -> PyErr {
        PyRuntimeError::new_err(format!(
            "{} did not give the expected {}{:?}",
            self.name, layout.dtype, layout.sizes
        ))
    }
}

/// Fills in the `device` among a call's keyword arguments, which Graphs leave out.
pub fn place(named: Option<&Bound<'_, PyDict>>, device: Device) -> PyResult<()> {
    match named {
        Some(named) if device != Device::CPU && named.contains("device")? => {
            named.set_item("device", device::object(named.py(), device)?)
        }
        _ => Ok(()),
    }
}

fn operand_object<'py>(
    py: Python<'py>,
    arg: &Arg<Operand<'_, Tensor>>,
    device: Device,
) -> PyResult<Bound<'py, PyAny>> {
    match arg {
        Arg::Number(operand) if device != Device::CPU => {
            tensor(operand, device)?.get().to_python(py)?.call_method0("item")
        }
        // SAFETY: a varying number is one `F64` element, which an earlier step has stored.
        Arg::Number(operand) => unsafe { *operand.data.cast::<f64>() }.into_bound_py_any(py),
        Arg::Tensor(operand) => tensor(operand, device)?.get().to_python(py),
        _ => Ok(py.None().into_bound(py)),
    }
}

/// Converts an IR argument to Python. `object` supplies the object for each tensor and varying
/// number.
pub fn to_python<'py, T>(
    py: Python<'py>,
    arg: &Arg<T>,
    symbols: &[i64],
    object: &mut impl FnMut(&Arg<T>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    match arg {
        Arg::None => Ok(py.None().into_bound(py)),
        Arg::Bool(value) => value.into_bound_py_any(py),
        Arg::Int(value) => value.eval(symbols).into_bound_py_any(py),
        Arg::Float(value) => value.0.into_bound_py_any(py),
        Arg::Number(_) | Arg::Tensor(_) => object(arg),
        Arg::List(items) => {
            let items: Vec<_> = items
                .iter()
                .map(|item| to_python(py, item, symbols, object))
                .collect::<PyResult<_>>()?;
            Ok(PyList::new(py, items)?.into_any())
        }
        Arg::DType(dtype) => dtype_object(py, *dtype),
        Arg::MemoryFormat(format) => memory_format_object(py, *format),
        Arg::Str(text) => text.into_bound_py_any(py),
    }
}

fn tensor(
    Operand { owner, data, layout }: &Operand<'_, Tensor>,
    device: Device,
) -> PyResult<Tensor> {
    let Layout { dtype, sizes, strides } = layout;
    let Some(owner) = owner.filter(|_| !sizes.contains(&0)).map(Tensor::get) else {
        return Tensor::empty_on(device, *dtype, sizes, strides);
    };
    let bytes = *data as usize - owner.data() as usize;
    if owner.dtype() == Some(*dtype) {
        owner.window(sizes, strides, (bytes / dtype.bytes()) as i64)
    } else {
        owner.slice_storage(bytes, *dtype, sizes, strides)
    }
}
