//! Shows the operator table's shape rules to Python, so that they can be compared with PyTorch's
//! own for a device that is not at hand.

use firesteel_capture::object::Obj;
use firesteel_ir::{DType, Shapes, Size, TensorMeta};
use firesteel_ops::Device;
use firesteel_passes::functional::Functional;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::schema::Schema;
use crate::host::dtype_object;
use crate::host::refusal::refuse;
use crate::host::tensors::{borrow, evaluate};

#[pyfunction]
pub fn operator_names() -> Vec<&'static str> {
    firesteel_ops::names().collect()
}

/// A result's dtype, sizes and strides.
type Form<'py> = (Obj<'py>, Vec<i64>, Vec<i64>);

/// What the rule says of a call on CUDA tensors that are laid out like these.
#[pyfunction]
pub fn results_on_cuda<'py>(
    overload: &Obj<'py>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Vec<Option<Form<'py>>>> {
    let schema = Schema::of(overload)?;
    let operator = firesteel_ops::find(&schema.name).ok_or_else(|| refuse("it has no rule"))?;
    let mut builder = Functional::default();
    let args = schema.parse(args, Some(kwargs), &mut |object| {
        let tensor = borrow(object)?;
        let sizes = |values: &[i64]| values.iter().map(|&value| value.into()).collect();
        Ok(builder.input(TensorMeta {
            dtype: tensor.dtype().ok_or_else(|| refuse("a dtype that Graphs lack"))?,
            sizes: sizes(tensor.sizes()),
            strides: sizes(tensor.strides()),
            offset: Size::ZERO,
        }))
    })?;
    let metas: Vec<_> = args.iter().map(|arg| arg.map(&mut |place| place.meta.clone())).collect();
    let results = operator.infer_on(Device::Cuda, &Shapes::default(), &metas, DType::F32);
    let form = |meta: TensorMeta| {
        let [sizes, strides] = [&meta.sizes, &meta.strides].map(|it| evaluate(it, &[]).to_vec());
        Ok((dtype_object(overload.py(), meta.dtype)?, sizes, strides))
    };
    let results = results.map_err(|unsupported| refuse(unsupported.0))?;
    results.into_iter().map(|meta| meta.map(form).transpose()).collect()
}
