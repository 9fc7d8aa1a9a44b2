//! Makes the Python result of a call from its tensors.

use std::ffi::c_int;

use firesteel_model::{Constant, Tensor, Tree, dtype_name};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyInt, PyList, PySlice, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};

type Object<'py> = Bound<'py, PyAny>;

/// The elements of a result, which it offers through the buffer protocol.
#[pyclass(frozen)]
struct Memory(Tensor);

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let tensor = &this.get().0;
        let length = tensor.bytes().len() as isize;
        // SAFETY: the view holds a reference to `this`, which owns the bytes.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), tensor.as_ptr().cast(), length, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

pub fn wrap<'py>(library: &Object<'py>, tensor: Tensor) -> PyResult<Object<'py>> {
    let dtype = dtype_name(tensor.dtype());
    let sizes = tensor.sizes().to_vec();
    library.call_method1("wrap", (Memory(tensor), dtype, sizes))
}

/// A dict whose items are also attributes, and can be read by position. It stands for a dataclass
/// or a `ModelOutput`, whose class the file does not hold.
#[pyclass(frozen, extends = PyDict)]
struct Record;

#[pymethods]
impl Record {
    /// A field comes before a method of the same name, as it does in a dataclass.
    fn __getattribute__<'py>(this: &Bound<'py, Self>, name: Object<'py>) -> PyResult<Object<'py>> {
        match this.as_super().get_item(&name)? {
            Some(item) => Ok(item),
            None => this.py().get_type::<PyDict>().call_method1("__getattribute__", (this, name)),
        }
    }

    fn __missing__<'py>(this: &Bound<'py, Self>, key: Object<'py>) -> PyResult<Object<'py>> {
        if key.is_instance_of::<PyInt>() || key.is_instance_of::<PySlice>() {
            return this.as_super().values().to_tuple().as_any().get_item(key);
        }
        Err(PyKeyError::new_err(key.unbind()))
    }

    /// A copy or a pickle is a plain dict.
    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        (this.py().get_type::<PyDict>(), (this.as_super().items(),)).into_bound_py_any(this.py())
    }
}

pub fn constant<'py>(py: Python<'py>, constant: &Constant) -> PyResult<Object<'py>> {
    match constant {
        Constant::None => Ok(py.None().into_bound(py)),
        Constant::Bool(value) => value.into_bound_py_any(py),
        Constant::Int(value) => value.into_bound_py_any(py),
        Constant::Float(bits) => f64::from_bits(*bits).into_bound_py_any(py),
        Constant::Str(text) => text.into_bound_py_any(py),
    }
}

/// The classes of the result's named tuples, by their names and fields.
pub struct Classes(Py<PyDict>);

impl Classes {
    pub fn new(py: Python<'_>) -> Self {
        Classes(PyDict::new(py).unbind())
    }

    fn named_tuple<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        fields: &[(String, Tree)],
    ) -> PyResult<Object<'py>> {
        let key =
            (name, PyTuple::new(py, fields.iter().map(|field| &field.0))?).into_pyobject(py)?;
        if let Some(class) = self.0.bind(py).get_item(&key)? {
            return Ok(class);
        }
        // `namedtuple` refuses a name that is no identifier, and renames such a field.
        let options = [("rename", true)].into_py_dict(py)?;
        let class = py.import("collections")?.call_method("namedtuple", &key, Some(&options))?;
        self.0.bind(py).set_item(key, &class).map(|()| class)
    }

    pub fn nest<'py>(
        &self,
        py: Python<'py>,
        tree: &Tree,
        arrays: &[Object<'py>],
    ) -> PyResult<Object<'py>> {
        let nest = |tree| self.nest(py, tree, arrays);
        let all = |trees: &[Tree]| {
            trees.iter().map(|it| self.nest(py, it, arrays)).collect::<PyResult<Vec<_>>>()
        };
        Ok(match tree {
            Tree::Tensor(position) => arrays[*position].clone(),
            Tree::Constant(value) => constant(py, value)?,
            Tree::Tuple(items) => PyTuple::new(py, all(items)?)?.into_any(),
            Tree::List(items) => PyList::new(py, all(items)?)?.into_any(),
            Tree::Dict(items) => {
                let dict = PyDict::new(py);
                items
                    .iter()
                    .try_for_each(|(key, item)| dict.set_item(constant(py, key)?, nest(item)?))?;
                dict.into_any()
            }
            Tree::NamedTuple(name, fields) => {
                let items =
                    fields.iter().map(|field| nest(&field.1)).collect::<PyResult<Vec<_>>>()?;
                self.named_tuple(py, name, fields)?.call1(PyTuple::new(py, items)?)?
            }
            Tree::Record(fields) => {
                let record = Bound::new(py, Record)?.into_super();
                fields.iter().try_for_each(|(name, item)| record.set_item(name, nest(item)?))?;
                record.into_any()
            }
        })
    }
}
