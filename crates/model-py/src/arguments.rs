//! Matches the arguments of a Python call with a model's signature.

use firesteel_model::{Constant, Signature, Tree};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyMapping, PyTuple};

use crate::results::constant;

type Object<'py> = Bound<'py, PyAny>;

/// The object for each input of the signature. An argument that holds no tensor may be left out.
pub fn flatten<'py>(
    signature: &Signature,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Vec<Object<'py>>> {
    let parameters = &signature.parameters;
    let complain = |problem: String| {
        let names: Vec<_> = parameters.iter().map(|parameter| &*parameter.name).collect();
        PyTypeError::new_err(format!("the model takes ({}), but {problem}", names.join(", ")))
    };
    let mut given: Vec<_> = args.iter().map(Some).collect();
    let positional = parameters.iter().take_while(|it| !it.is_keyword_only).count();
    if given.len() > positional {
        return Err(complain(format!("only {positional} by position, not {}", given.len())));
    }
    given.resize(parameters.len(), None);
    for (name, value) in kwargs.into_iter().flatten() {
        let name = name.to_string();
        let position = parameters.iter().position(|parameter| parameter.name == name);
        let position = position.ok_or_else(|| complain(format!("not {name}")))?;
        if given[position].replace(value).is_some() {
            return Err(complain(format!("{name} was given twice")));
        }
    }
    let mut tensors = Vec::with_capacity(signature.inputs.len());
    for (parameter, value) in parameters.iter().zip(given) {
        match value {
            Some(value) => collect(&parameter.value, value, &parameter.name, &mut tensors)?,
            None if parameter.value.tensors().is_empty() => {}
            None => return Err(complain(format!("{} is missing", parameter.name))),
        }
    }
    Ok(tensors)
}

fn collect<'py>(
    tree: &Tree,
    value: Object<'py>,
    name: &str,
    tensors: &mut Vec<Object<'py>>,
) -> PyResult<()> {
    let py = value.py();
    match tree {
        Tree::Tensor(_) => tensors.push(value),
        Tree::Constant(wanted) => check_constant(wanted, &value, name)?,
        Tree::Tuple(items) | Tree::List(items) => {
            collect_items(items.iter(), value, name, tensors)?
        }
        Tree::NamedTuple(_, fields) if is_sequence(&value) => {
            collect_items(fields.iter().map(|field| &field.1), value, name, tensors)?
        }
        Tree::NamedTuple(_, fields) | Tree::Record(fields) => {
            for (field, tree) in fields {
                let item = match value.cast::<PyMapping>() {
                    Ok(mapping) => mapping.get_item(field),
                    Err(_) => value.getattr(field),
                };
                let item = item.map_err(|_| {
                    PyTypeError::new_err(format!("{name} must have the field {field}"))
                })?;
                collect(tree, item, &format!("{name}.{field}"), tensors)?;
            }
        }
        Tree::Dict(items) => {
            let keys =
                items.iter().map(|item| constant(py, &item.0)).collect::<PyResult<Vec<_>>>()?;
            let has_keys = |mapping: &&Bound<'py, PyMapping>| {
                // The order counts, since the model may have iterated over the dict.
                mapping.keys().and_then(|own| own.as_any().eq(&keys)).unwrap_or(false)
            };
            let Some(mapping) = value.cast::<PyMapping>().ok().filter(has_keys) else {
                let keys = PyList::new(py, keys)?;
                return Err(PyTypeError::new_err(format!(
                    "{name} must be a dict with the keys {keys}, in that order"
                )));
            };
            for (key, (_, tree)) in keys.iter().zip(items) {
                collect(
                    tree,
                    mapping.get_item(key)?,
                    &format!("{name}[{}]", key.repr()?),
                    tensors,
                )?;
            }
        }
    }
    Ok(())
}

fn is_sequence(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>()
}

fn collect_items<'a, 'py>(
    trees: impl ExactSizeIterator<Item = &'a Tree>,
    value: Object<'py>,
    name: &str,
    tensors: &mut Vec<Object<'py>>,
) -> PyResult<()> {
    let count = trees.len();
    if !is_sequence(&value) || value.len()? != count {
        return Err(PyTypeError::new_err(format!(
            "{name} must be a tuple or list of {count} items"
        )));
    }
    trees.enumerate().try_for_each(|(position, tree)| {
        collect(tree, value.get_item(position)?, &format!("{name}[{position}]"), tensors)
    })
}

fn check_constant(wanted: &Constant, value: &Object<'_>, name: &str) -> PyResult<()> {
    let wanted = constant(value.py(), wanted)?;
    // The texts also tell `0.0` from `-0.0`, and let NaN equal itself.
    if value.get_type().is(wanted.get_type())
        && value.repr()?.to_string() == wanted.repr()?.to_string()
    {
        return Ok(());
    }
    Err(PyValueError::new_err(format!(
        "{name} was fixed at {} when the model was exported",
        wanted.repr()?
    )))
}
