//! Safe wrappers for the parts of CPython's C API and object layout that PyO3 does not cover, with
//! small helpers for tuples, calls and errors. A *native* class is one that Python code can neither
//! define nor change, such as `int`.

use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyString, PyTuple, PyType};
use smallvec::SmallVec;

pub type Obj<'py> = Bound<'py, PyAny>;

include!(concat!(env!("OUT_DIR"), "/cpython.rs"));

pub fn id<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr() as usize
}

pub fn none(py: Python<'_>) -> Obj<'_> {
    py.None().into_bound(py)
}

pub fn boolean(py: Python<'_>, value: bool) -> Obj<'_> {
    pyo3::types::PyBool::new(py, value).to_owned().into_any()
}

pub fn int(py: Python<'_>, value: i64) -> Obj<'_> {
    PyInt::new(py, value).into_any()
}

pub fn text<'py>(py: Python<'py>, value: &str) -> Obj<'py> {
    PyString::intern(py, value).into_any()
}

/// The contents of a string, or `""` for any other object.
pub fn chars<'a>(object: &'a Obj<'_>) -> &'a str {
    object.cast::<PyString>().ok().and_then(|string| string.to_str().ok()).unwrap_or("")
}

pub fn tuple<'py>(py: Python<'py>, items: &[Obj<'py>]) -> PyResult<Obj<'py>> {
    Ok(PyTuple::new(py, items)?.into_any())
}

/// The items of a tuple or tuple subclass, or an empty slice for any other object.
pub fn items<'a, 'py>(object: &'a Obj<'py>) -> &'a [Obj<'py>] {
    object.cast::<PyTuple>().map_or(&[], |tuple| tuple.as_slice())
}

/// Makes an instance of a subclass of `tuple` without running Python code.
pub fn tuple_of_class<'py>(class: &Bound<'py, PyType>, items: &[Obj<'py>]) -> PyResult<Obj<'py>> {
    let py = class.py();
    let plain = tuple(class.py(), items)?;
    let base = native_base(class);
    match base.is(py.get_type::<PyTuple>()) {
        true if base.is(class) => Ok(plain),
        true if type_item(class, &text(py, "n_sequence_fields")).is_some() => class.call1((plain,)),
        _ => base.call_method1(pyo3::intern!(py, "__new__"), (class, plain)),
    }
}

/// Whether `tuple` is a struct sequence with more fields than items, like the result of `os.stat`.
pub fn has_hidden_fields(tuple: &Obj<'_>) -> bool {
    let count =
        |name| type_item(&tuple.get_type(), &text(tuple.py(), name))?.extract::<usize>().ok();
    count("n_sequence_fields").is_some_and(|visible| count("n_fields") > Some(visible))
}

/// A copy of `model` with other items.
pub fn tuple_like<'py>(model: &Obj<'py>, items: &[Obj<'py>]) -> PyResult<Obj<'py>> {
    if !has_hidden_fields(model) {
        return tuple_of_class(&model.get_type(), items);
    }
    let hidden = model.call_method0("__reduce__")?.get_item(1)?.get_item(1)?;
    model.get_type().call1((tuple(model.py(), items)?, hidden))
}

/// The positional and keyword arguments of a call.
#[derive(Clone, Default)]
pub struct Arguments<'py> {
    pub positional: SmallVec<[Obj<'py>; 4]>,
    pub keywords: Vec<(Obj<'py>, Obj<'py>)>,
}

impl<'py> Arguments<'py> {
    pub fn of(positional: &[&Obj<'py>]) -> Self {
        Self {
            positional: positional.iter().map(|&value| value.clone()).collect(),
            keywords: Vec::new(),
        }
    }

    /// Splits vectorcall-style arguments: the last `names.len()` of `values` are keyword arguments.
    pub fn named(values: &[Obj<'py>], names: &[Obj<'py>]) -> Self {
        let (positional, named) = values.split_at(values.len() - names.len());
        let keywords = names.iter().cloned().zip(named.iter().cloned()).collect();
        Self { positional: positional.iter().cloned().collect(), keywords }
    }

    /// Prepends a positional argument.
    pub fn after(mut self, first: Obj<'py>) -> Self {
        self.positional.insert(0, first);
        self
    }

    pub fn values(&self) -> impl Iterator<Item = &Obj<'py>> + Clone {
        self.positional.iter().chain(self.keywords.iter().map(|(_, value)| value))
    }

    pub fn keyword(&self, name: &str) -> Option<&Obj<'py>> {
        self.keywords.iter().find(|(key, _)| chars(key) == name).map(|(_, value)| value)
    }

    /// The argument for a parameter with this position and name.
    pub fn get(&self, position: usize, name: &str) -> Option<&Obj<'py>> {
        self.positional.get(position).or_else(|| self.keyword(name))
    }

    pub fn pass_to(&self, callee: &Obj<'py>) -> PyResult<Obj<'py>> {
        if self.keywords.is_empty() {
            return call(callee, &self.positional, None);
        }
        let names = PyTuple::new(callee.py(), self.keywords.iter().map(|(name, _)| name))?;
        call(callee, &self.values().cloned().collect::<Vec<_>>(), Some(&names))
    }
}

/// Makes a vectorcall: the last `names.len()` of `values` are keyword arguments.
pub fn call<'py>(
    callee: &Obj<'py>,
    values: &[Obj<'py>],
    names: Option<&Bound<'py, PyTuple>>,
) -> PyResult<Obj<'py>> {
    let count = values.len() - names.map_or(0, |names| names.len());
    let names = names.map_or(null_mut(), Bound::as_ptr);
    // SAFETY: a `Bound` has the layout of an object pointer, and the slice covers all the
    // arguments.
    unsafe {
        let result =
            ffi::PyObject_Vectorcall(callee.as_ptr(), values.as_ptr().cast(), count, names);
        Bound::from_owned_ptr_or_err(callee.py(), result)
    }
}

fn slots<'a>(class: &'a Bound<'_, PyType>) -> &'a ffi::PyTypeObject {
    // SAFETY: the reference keeps the type alive.
    unsafe { &*class.as_type_ptr() }
}

/// A class's name without its module. Callers use it to recognise the few native classes that need
/// special handling.
pub fn class_name<'a>(class: &'a Bound<'_, PyType>) -> &'a str {
    // SAFETY: a type's name is a C string that lives until the type is renamed, which no caller
    // does.
    let name = unsafe { std::ffi::CStr::from_ptr(slots(class).tp_name) };
    name.to_str().ok().and_then(|name| name.rsplit('.').next()).unwrap_or("")
}

/// Whether Python code can neither have defined this class nor change it.
pub fn is_native(class: &Bound<'_, PyType>) -> bool {
    // SAFETY: the pointer is to a live type.
    let flags = unsafe { ffi::PyType_GetFlags(class.as_type_ptr()) };
    flags & ffi::Py_TPFLAGS_HEAPTYPE == 0 || flags & ffi::Py_TPFLAGS_IMMUTABLETYPE != 0
}

/// The nearest native class whose layout this one extends.
pub fn native_base<'py>(class: &Bound<'py, PyType>) -> Bound<'py, PyType> {
    let mut class = class.clone();
    while !is_native(&class) {
        // SAFETY: only `object`, which is native, has no base.
        class = unsafe { PyType::from_borrowed_type_ptr(class.py(), slots(&class).tp_base) };
    }
    class
}

/// Finds a name along a class's method resolution order, and calls no descriptor.
pub fn type_item<'py>(class: &Bound<'py, PyType>, name: &Obj<'py>) -> Option<Obj<'py>> {
    // SAFETY: both objects are live, and the function gives a borrowed reference or null without
    // raising.
    unsafe {
        Bound::from_borrowed_ptr_or_opt(
            class.py(),
            _PyType_Lookup(class.as_type_ptr(), name.as_ptr()),
        )
    }
}

pub fn has_generic_getattr(class: &Bound<'_, PyType>) -> bool {
    has_slot_of_object(class, |slots| slots.tp_getattro.map(|get| get as usize))
}

pub fn has_generic_setattr(class: &Bound<'_, PyType>) -> bool {
    has_slot_of_object(class, |slots| slots.tp_setattro.map(|set| set as usize))
}

pub fn hashes_by_identity(class: &Bound<'_, PyType>) -> bool {
    has_slot_of_object(class, |slots| slots.tp_hash.map(|hash| hash as usize))
}

/// A slot is never compared with the address of a function of CPython's. On Windows, that would be
/// the address of a stub in this library.
fn has_slot_of_object(
    class: &Bound<'_, PyType>,
    slot: impl Fn(&ffi::PyTypeObject) -> Option<usize>,
) -> bool {
    slot(slots(class)) == slot(slots(&class.py().get_type::<PyAny>()))
}

pub fn has_getter(descriptor: &Obj<'_>) -> bool {
    slots(&descriptor.get_type()).tp_descr_get.is_some()
}

pub fn has_setter(descriptor: &Obj<'_>) -> bool {
    slots(&descriptor.get_type()).tp_descr_set.is_some()
}

/// Calls the descriptor's `__get__` for `instance`, or for `class` if there is no instance. An
/// object without `__get__` is returned as it is.
pub fn bind<'py>(
    descriptor: &Obj<'py>,
    instance: Option<&Obj<'py>>,
    class: &Obj<'py>,
) -> PyResult<Obj<'py>> {
    let Some(get) = slots(&descriptor.get_type()).tp_descr_get else {
        return Ok(descriptor.clone());
    };
    // SAFETY: the slot belongs to the descriptor's type, and takes null for a missing instance.
    unsafe {
        let result =
            get(descriptor.as_ptr(), instance.map_or(null_mut(), Bound::as_ptr), class.as_ptr());
        Bound::from_owned_ptr_or_err(descriptor.py(), result)
    }
}

pub fn instance_dict<'py>(object: &Obj<'py>) -> Option<Obj<'py>> {
    if slots(&object.get_type()).tp_dictoffset == 0 {
        return None;
    }
    // SAFETY: the object is live, and the function gives a new reference or raises.
    unsafe {
        Bound::from_owned_ptr_or_err(
            object.py(),
            ffi::PyObject_GenericGetDict(object.as_ptr(), null_mut()),
        )
        .ok()
    }
}

/// Whether an object's `__dict__` has this key. Unlike [`instance_dict`], this does not create a
/// dictionary for an object that has none yet.
pub fn has_own(object: &Obj<'_>, name: &Obj<'_>) -> bool {
    // SAFETY: the function gives null, or the place in the live object that holds its dictionary or
    // null.
    let dict = unsafe {
        _PyObject_GetDictPtr(object.as_ptr())
            .as_ref()
            .and_then(|dict| Bound::from_borrowed_ptr_or_opt(object.py(), *dict))
    };
    dict.is_some_and(|dict| dict_item(&dict, name).is_some())
}

/// The address of the word in an object that points to its dictionary, once it has one.
pub fn dict_place(object: &Obj<'_>) -> Option<usize> {
    // SAFETY: the object is live, and the function gives null or a place in it.
    let place = unsafe { _PyObject_GetDictPtr(object.as_ptr()) };
    (!place.is_null()).then_some(place as usize)
}

pub fn has_no_dict_yet(object: &Obj<'_>) -> bool {
    // SAFETY: the place is a word in the live object.
    dict_place(object).is_some_and(|place| unsafe { *(place as *const usize) } == 0)
}

/// The address of the word in an object that points to its class.
pub fn type_place(object: &Obj<'_>) -> usize {
    id(object) + std::mem::offset_of!(ffi::PyObject, ob_type)
}

/// The address of the version tag of the dictionary at `address`. The tag follows the object header
/// and the length.
pub fn version_place(address: usize) -> usize {
    address + size_of::<ffi::PyObject>() + size_of::<isize>()
}

/// A dictionary's version tag (PEP 509), which is unique among dictionaries and changes on every
/// mutation. CPython has none since 3.14.
pub fn dict_version(object: &Obj<'_>) -> Option<usize> {
    static MINOR: std::sync::OnceLock<u8> = std::sync::OnceLock::new();
    let minor = *MINOR.get_or_init(|| object.py().version_info().minor);
    if minor >= 14 || !object.is_instance_of::<PyDict>() {
        return None;
    }
    // SAFETY: in these versions, every dictionary has its version, then its keys, and then any
    // separate values.
    let [version, _, values] = unsafe { *(version_place(id(object)) as *const [usize; 3]) };
    // In 3.13 separate values can be stored inline in an instance, and setting an attribute then
    // changes them without changing the version.
    (minor < 13 || values == 0).then_some(version)
}

/// The address and value of a class's version tag, which is unique among classes and changes when
/// the class or a base does. A lookup in the class assigns a tag, unless CPython has run out.
pub fn class_version(class: &Bound<'_, PyType>) -> Option<(usize, usize)> {
    let place = id(class) + std::mem::offset_of!(ffi::PyTypeObject, tp_version_tag);
    // SAFETY: the tag follows a pointer, and only padding lies between it and the next.
    (slots(class).tp_version_tag != 0).then(|| (place, unsafe { *(place as *const usize) }))
}

pub fn set_instance_dict(object: &Obj<'_>, dict: &Obj<'_>) -> PyResult<()> {
    let py = object.py();
    let name = pyo3::intern!(object.py(), "__dict__");
    // In Python 3.13.0, `PyObject_GenericSetDict` leaves in force the attributes that are stored
    // inside the object.
    const INLINE_VALUES: std::ffi::c_ulong = 1 << 2;
    let class = object.get_type();
    // SAFETY: all the objects are live, and the functions check their types.
    let status = unsafe {
        let is_inline = ffi::PyType_GetFlags(class.as_type_ptr()) & INLINE_VALUES != 0;
        match is_inline
            && type_item(&class, name)
                .is_some_and(|field| class_name(&field.get_type()) == "getset_descriptor")
        {
            true => ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), dict.as_ptr()),
            false => ffi::PyObject_GenericSetDict(object.as_ptr(), dict.as_ptr(), null_mut()),
        }
    };
    match status {
        0 => Ok(()),
        _ => Err(PyErr::fetch(py)),
    }
}

/// Looks up a key in a dictionary's own storage, bypassing any override in a subclass.
pub fn dict_item<'py>(dict: &Obj<'py>, key: &Obj<'py>) -> Option<Obj<'py>> {
    dict.cast::<PyDict>().ok()?.get_item(key).ok()?
}

pub fn is_function(object: &Obj<'_>) -> bool {
    // SAFETY: the object is live.
    unsafe { ffi::PyFunction_Check(object.as_ptr()) != 0 }
}

pub fn new_cell<'py>(py: Python<'py>, value: Option<&Obj<'py>>) -> PyResult<Obj<'py>> {
    // SAFETY: the function takes a live object or null, and gives a new reference or raises.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCell_New(value.map_or(null_mut(), Bound::as_ptr)))
    }
}

pub fn cell_value<'py>(cell: &Obj<'py>) -> Option<Obj<'py>> {
    // SAFETY: `PyCell_Get` gives a new reference, or null for an empty cell.
    unsafe {
        let is_cell = ffi::PyCell_Check(cell.as_ptr()) != 0;
        if is_cell {
            Bound::from_owned_ptr_or_opt(cell.py(), ffi::PyCell_Get(cell.as_ptr()))
        } else {
            None
        }
    }
}

/// The address of the `PyMethodDef` behind a builtin function or method descriptor, and the object
/// that the function is bound to.
pub fn c_function<'py>(callee: &Obj<'py>) -> Option<(usize, Option<Obj<'py>>)> {
    let pointer = callee.as_ptr();
    // SAFETY: each cast follows a check of the object's type.
    unsafe {
        if ffi::PyCFunction_Check(pointer) != 0 {
            let function = &*pointer.cast::<ffi::PyCFunctionObject>();
            let bound = ffi::PyCFunction_GetSelf(pointer);
            return Some((
                function.m_ml as usize,
                Bound::from_borrowed_ptr_or_opt(callee.py(), bound),
            ));
        }
        let class = ffi::Py_TYPE(pointer);
        (class == &raw mut ffi::PyMethodDescr_Type
            || class == &raw mut ffi::PyClassMethodDescr_Type)
            .then(|| ((*pointer.cast::<ffi::PyMethodDescrObject>()).d_method as usize, None))
    }
}

/// The name and documentation in a definition that [`c_function`] gave for a method of a native
/// class.
pub(crate) fn c_signature(definition: usize) -> String {
    // SAFETY: such a definition is static, and holds two C strings of which the second may be
    // missing.
    unsafe {
        let definition = &*(definition as *const ffi::PyMethodDef);
        let texts =
            [definition.ml_name, definition.ml_doc].into_iter().filter(|text| !text.is_null());
        texts.map(|text| std::ffi::CStr::from_ptr(text).to_string_lossy()).collect()
    }
}

/// Makes a tracked scalar: a fresh copy of an int, float or string. Nothing else refers to the
/// copy, so the recorder can tell from its identity where the value came from.
pub fn tracked<'py>(value: &Obj<'py>) -> Option<Obj<'py>> {
    let py = value.py();
    if let Ok(float) = value.cast_exact::<PyFloat>() {
        return Some(PyFloat::new(py, float.value()).into_any());
    }
    if let Ok(string) = value.cast_exact::<PyString>() {
        // CPython caches one-character strings, so allocate a blank string and write into it.
        let copy = match string.to_str().ok()?.as_bytes() {
            // SAFETY: the new string has room for one ASCII character.
            [character] => unsafe {
                let copy = Bound::from_owned_ptr_or_opt(py, ffi::PyUnicode_New(1, 127))?;
                ffi::PyUnicode_WriteChar(copy.as_ptr(), 0, (*character).into());
                copy
            },
            _ => PyString::new(py, string.to_str().ok()?).into_any(),
        };
        return (references(&copy) == 1).then_some(copy);
    }
    let number: i64 = value.cast_exact::<PyInt>().ok()?.extract().ok()?;
    let copy = int(py, number);
    if references(&copy) == 1 {
        return Some(copy);
    }
    // CPython caches small ints, so allocate a large one and overwrite its value. The word after
    // the header holds the sign. Before 3.12 it is the signed digit count. Since 3.12 it is
    // `count << 3` plus 0, 1 or 2 for positive, zero or negative.
    let copy = int(py, 1 << 20);
    let sign = number.signum() as isize;
    let tag = if py.version_info() >= (3, 12) { sign.abs() << 3 | (1 - sign) } else { sign };
    // SAFETY: nothing else refers to the new int, which has room for its one digit.
    unsafe {
        let body = copy.as_ptr().add(1).cast::<isize>();
        body.write(tag);
        body.add(1).cast::<u32>().write(number.unsigned_abs() as u32);
    }
    Some(copy)
}

pub fn references(object: &Obj<'_>) -> isize {
    // SAFETY: the object is live.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) }
}

/// The exception that native code sees as being handled.
pub fn handled_exception(py: Python<'_>) -> Option<Obj<'_>> {
    // SAFETY: the function gives a new reference or null.
    unsafe { Bound::from_owned_ptr_or_opt(py, ffi::PyErr_GetHandledException()) }
}

pub fn set_handled_exception<'py>(py: Python<'py>, exception: Option<&Obj<'py>>) {
    // SAFETY: the function takes a live exception or `None`, and steals no reference.
    unsafe { ffi::PyErr_SetHandledException(exception.map_or(py.None().as_ptr(), Bound::as_ptr)) }
}

/// Returns the message of an error that would recur on a retry. A transient error (Ctrl-C, or
/// running out of memory or stack) is propagated instead.
pub fn message_unless_transient(py: Python<'_>, error: PyErr) -> PyResult<String> {
    use pyo3::exceptions::{PyException, PyMemoryError, PyRecursionError};
    let is_transient =
        error.is_instance_of::<PyRecursionError>(py) || error.is_instance_of::<PyMemoryError>(py);
    if is_transient || !error.is_instance_of::<PyException>(py) {
        Err(error)
    } else {
        Ok(error.value(py).to_string())
    }
}

/// Handles an error that cannot be propagated. If it is a `KeyboardInterrupt`, arranges for Python
/// to raise it at the next signal check, and returns true.
pub fn postpone_interrupt(py: Python<'_>, error: &PyErr) -> bool {
    let is_interrupt = error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py);
    if is_interrupt {
        // SAFETY: it only sets a flag.
        unsafe { pyo3::ffi::PyErr_SetInterrupt() };
    }
    is_interrupt
}

/// Reports an error that cannot be propagated through `sys.unraisablehook`. Ctrl-C is postponed
/// instead.
pub fn report_unraisable(py: Python<'_>, error: PyErr) {
    if !postpone_interrupt(py, &error) {
        error.write_unraisable(py, None);
    }
}
