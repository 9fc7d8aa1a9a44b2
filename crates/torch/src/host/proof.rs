//! Checks a launch against ATen. This module describes the kernel's loop nests to
//! `firesteel._gpu.proof`, in the tuples that `_gpu/reference.py` evaluates.

use cranelift_entity::EntityRef;
use firesteel_capture::object::Obj;
use firesteel_compiler::GpuKernel;
use firesteel_ir::Literal;
use firesteel_ir::kernel::{Address, Affine, Axis, Expr, Fold, Statement, Var};
use firesteel_ir::nest::Nest;
use firesteel_libtorch::private::without_dispatch_modes;
use firesteel_libtorch::shim::{Tensor, below_autograd};
use firesteel_runtime::{Halt, Launch, span};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use super::dtype_object;

/// Has ATen do the kernel's work on copies, calls `start`, and compares. If the two differ, this
/// says how, and leaves ATen's results in the kernel's arrays. If the comparison itself fails, it
/// says that, and the kernel's results stay.
pub fn check(
    backend: &Obj<'_>,
    kernel: &GpuKernel,
    launch: &Launch<'_, Tensor>,
    start: impl FnOnce() -> Result<(), Halt<PyErr>>,
) -> Result<Option<String>, Halt<PyErr>> {
    let py = backend.py();
    let mut memories = launch.owners.iter().zip(launch.arrays).map(|(owner, &array)| {
        let owner = owner.expect("each buffer on a GPU is a tensor").get();
        let whole = owner.window(&[span(owner.sizes(), owner.strides())], &[1], 0)?;
        PyResult::Ok((whole.get().to_python(py)?, array as isize - owner.data() as isize))
    });
    let mut members = Vec::new();
    for member in &kernel.members {
        let arrays = member.parameters.iter().zip(&mut memories);
        let arrays = arrays.map(|(array, memory)| Ok((array.index(), memory?)));
        let arrays: Vec<_> = arrays.collect::<PyResult<_>>()?;
        members
            .push((Describer { py, nest: &member.nest, symbols: launch.symbols }.nest()?, arrays));
    }
    let proof = match unseen(py, || backend.call_method1("begin_proof", (members,))) {
        Err(interrupt) if !interrupt.is_instance_of::<PyException>(py) => {
            return Err(interrupt.into());
        }
        proof => proof,
    };
    start()?;
    match proof.and_then(|proof| unseen(py, || proof.call_method0("finish")?.extract())) {
        Err(error) if error.is_instance_of::<PyException>(py) => {
            Ok(Some(format!("could not be compared with ATen: {error}")))
        }
        fault => Ok(fault?),
    }
}

/// Keeps the torch calls of `f` from autograd and from dispatch modes.
fn unseen<R>(py: Python<'_>, f: impl FnOnce() -> PyResult<R>) -> PyResult<R> {
    without_dispatch_modes(py, || below_autograd(f))?
}

struct Describer<'a, 'py> {
    py: Python<'py>,
    nest: &'a Nest,
    symbols: &'a [i64],
}

/// A base, and each axis with its step.
type Index = (i64, Vec<(usize, i64)>);

fn name(op: impl std::fmt::Debug) -> String {
    format!("{op:?}").to_lowercase()
}

fn numbers(axes: &[Axis]) -> Vec<usize> {
    axes.iter().map(|axis| axis.index()).collect()
}

impl<'py> Describer<'_, 'py> {
    fn nest(&self) -> PyResult<Obj<'py>> {
        let Describer { py, nest: Nest { kernel, ragged }, symbols } = *self;
        let extents: Vec<_> = kernel.axes.values().map(|extent| extent.eval(symbols)).collect();
        let ragged = kernel.axes.keys().map(|axis| {
            ragged[axis].as_ref().map(|split| (split.parts.index(), split.total.eval(symbols)))
        });
        let arrays = kernel.arrays.values().map(|array| {
            Ok((dtype_object(py, array.dtype)?, array.scratch.as_ref().map(|it| it.eval(symbols))))
        });
        let arrays: Vec<_> = arrays.collect::<PyResult<_>>()?;
        let dtypes = kernel.vars.values().map(|&dtype| dtype_object(py, dtype));
        let dtypes: Vec<_> = dtypes.collect::<PyResult<_>>()?;
        let body = self.block(&kernel.body)?;
        let ragged: Vec<_> = ragged.collect();
        (extents, ragged, arrays, dtypes, numbers(&kernel.grid), body).into_bound_py_any(py)
    }

    fn block(&self, body: &[Statement]) -> PyResult<Vec<Obj<'py>>> {
        let py = self.py;
        let mut statements = Vec::new();
        for statement in body {
            statements.push(match statement {
                Statement::Let(var, expr) => {
                    ("let", var.index(), self.expression(expr)?).into_bound_py_any(py)?
                }
                Statement::Store(address, var, how) => {
                    ("store", self.address(address), var.index(), name(how))
                        .into_bound_py_any(py)?
                }
                Statement::Check(_) => continue,
                Statement::Loop(inner) => {
                    let folds: Vec<_> = inner.folds.iter().map(fold).collect();
                    let body = self.block(&inner.body)?;
                    ("loop", numbers(&inner.axes), body, folds).into_bound_py_any(py)?
                }
            });
        }
        Ok(statements)
    }

    fn expression(&self, expr: &Expr) -> PyResult<Obj<'py>> {
        let py = self.py;
        let apply = |op: String, operands: &[Var]| {
            let operands: Vec<_> = operands.iter().map(|var| var.index()).collect();
            ("apply", op, operands).into_bound_py_any(py)
        };
        match expr {
            Expr::Literal(Literal::Float(value)) => ("literal", value.0).into_bound_py_any(py),
            Expr::Literal(Literal::Int(value)) => {
                ("literal", value.eval(self.symbols)).into_bound_py_any(py)
            }
            Expr::Index(index) => ("index", self.index(index)).into_bound_py_any(py),
            Expr::Load(address) => ("load", self.address(address), py.None()).into_bound_py_any(py),
            Expr::LoadIf(condition, address) => {
                ("load", self.address(address), condition.index()).into_bound_py_any(py)
            }
            Expr::Unary(op, x) => apply(name(op), &[*x]),
            Expr::Binary(op, a, b) => apply(name(op), &[*a, *b]),
            Expr::Select(condition, a, b) => apply("where".into(), &[*condition, *a, *b]),
            Expr::Cast(x) => apply("cast".into(), &[*x]),
        }
    }

    fn index(&self, index: &Affine) -> Index {
        let steps = index.steps.iter().map(|(axis, step)| (axis.index(), step.eval(self.symbols)));
        (index.base.eval(self.symbols), steps.collect())
    }

    fn address(&self, address: &Address) -> (usize, Index, Option<usize>) {
        (address.array.index(), self.index(&address.index), address.indirect.map(Var::index))
    }
}

/// The fold's name, its operands and its results.
fn fold(fold: &Fold) -> (String, Vec<usize>, Vec<usize>) {
    match *fold {
        Fold::Reduce { op, value, result } => (name(op), vec![value.index()], vec![result.index()]),
        Fold::Position { op, value, position, result } => {
            (name(op), vec![value.index(), position.index()], vec![result.index()])
        }
        Fold::MaxAndSumExp { value, max, sum } => {
            ("softmax".into(), vec![value.index()], vec![max.index(), sum.index()])
        }
    }
}
