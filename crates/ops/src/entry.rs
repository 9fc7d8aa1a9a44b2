//! The `operators!` macro, in which the operator table is written, and the traits that convert a
//! rule's arguments ([`FromArg`]) and results ([`IntoOutputs`]).

use std::sync::Arc;

use firesteel_ir::{Arg, DType, Literal, MemoryFormat, Size, TensorMeta, Value};

use crate::builder::{Builder, Tensor};
use crate::{Result, Unsupported};

/// What an operator does besides computing its results: aliasing, errors and side effects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pure,
    View,
    /// Raises for some values of the elements.
    Fallible,
    /// Raises if it divides an integer by zero.
    Divides,
    Random,
    /// Random, and raises for some values of the distribution's parameters.
    Samples,
    /// Overwrites argument 0 with random numbers.
    FillsRandomly,
    /// Overwrites arguments 3 and 4, the running statistics, if argument 5 (`training`) is true.
    TracksStatistics,
    /// Draws random numbers unless its first float, the chance of dropout, is zero.
    Attends,
}

/// Gives the fresh results, and then the new contents of each argument that is overwritten.
pub type Rule = for<'b> fn(&'b Builder<'b>, &[Arg<Value>]) -> Result<Outputs<'b>>;

pub struct Entry {
    pub names: &'static [&'static str],
    pub kind: Kind,
    pub rule: Rule,
}

/// Declares `ENTRIES`, each as `#[Kind] "name" | "alias" (arguments) => results;`.
///
/// Arguments follow the schema's order, and trailing ones may be left out. An argument without a
/// type is a [`Tensor`], which also stands for a Python scalar. `_` skips an argument. The
/// identifier before the first `;` names the [`Builder`] in every rule.
macro_rules! operators {
    ($builder:ident; $($(#[$kind:ident])? $($name:literal)|+ ($($arg:tt $(: $type:ty)?),*) => $results:expr;)*) => {
        pub const ENTRIES: &[$crate::entry::Entry] = &[$($crate::entry::Entry {
            names: &[$($name),+],
            kind: [$($crate::entry::Kind::$kind,)? $crate::entry::Kind::Pure][0],
            rule: |$builder, args| {
                let mut args = args.iter();
                $(operators!(@bind $builder, args, $arg $(: $type)?);)*
                $crate::entry::IntoOutputs::into_outputs($results)
            },
        }),*];
    };
    (@bind $builder:ident, $args:ident, _) => { $args.next() };
    (@bind $builder:ident, $args:ident, $arg:tt) => {
        operators!(@bind $builder, $args, $arg: $crate::builder::Tensor)
    };
    (@bind $builder:ident, $args:ident, $arg:tt: $type:ty) => {
        let $arg: $type = $crate::entry::FromArg::read($builder, $args.next().unwrap_or(&firesteel_ir::Arg::None))?;
    };
}

pub trait FromArg<'b>: Sized {
    fn read(builder: &'b Builder<'b>, arg: &Arg<Value>) -> Result<Self>;
}

const WRONG_TYPE: Unsupported = Unsupported("an argument of an unexpected type");

macro_rules! from_arg {
    ($($type:ty, |$builder:pat_param| { $($pattern:pat => $value:expr),* })*) => {$(
        impl<'b> FromArg<'b> for $type {
            fn read($builder: &'b Builder<'b>, arg: &Arg<Value>) -> Result<Self> {
                match arg {
                    $($pattern => Ok($value),)*
                    _ => Err(WRONG_TYPE),
                }
            }
        }
    )*};
}

from_arg! {
    Tensor<'b>, |builder| {
        Arg::Tensor(value) => builder.tensor(*value),
        Arg::Number(value) => builder.tensor(*value).into_number(),
        Arg::Bool(value) => builder.number(Literal::Int(i64::from(*value).into()), DType::Bool),
        Arg::Int(value) => builder.number(Literal::Int(value.clone()), DType::I64),
        Arg::Float(value) => builder.number(Literal::Float(*value), DType::F64)
    }
    bool, |_| { Arg::Bool(value) => *value, Arg::Int(Size::Const(value)) => *value != 0 }
    Size, |_| { Arg::Int(value) => value.clone() }
    i64, |builder| { Arg::Int(value) => builder.shapes.specialise(value) }
    f64, |builder| { Arg::Float(value) => value.0, Arg::Int(value) => builder.shapes.specialise(value) as f64 }
    DType, |_| { Arg::DType(dtype) => *dtype }
    MemoryFormat, |_| { Arg::MemoryFormat(format) => *format }
    Arc<str>, |_| { Arg::Str(text) => text.clone() }
}

impl<'b, T: FromArg<'b>> FromArg<'b> for Option<T> {
    fn read(builder: &'b Builder<'b>, arg: &Arg<Value>) -> Result<Self> {
        if *arg == Arg::None { Ok(None) } else { T::read(builder, arg).map(Some) }
    }
}

/// A lone item counts as a list of one, and an absent list as an empty one.
impl<'b, T: FromArg<'b>> FromArg<'b> for Vec<T> {
    fn read(builder: &'b Builder<'b>, arg: &Arg<Value>) -> Result<Self> {
        match arg {
            Arg::List(items) => items.iter().map(|item| T::read(builder, item)).collect(),
            Arg::None => Ok(Vec::new()),
            item => Ok(vec![T::read(builder, item)?]),
        }
    }
}

impl<'b, T: FromArg<'b>, const N: usize> FromArg<'b> for [T; N] {
    fn read(builder: &'b Builder<'b>, arg: &Arg<Value>) -> Result<Self> {
        Vec::read(builder, arg)?.try_into().map_err(|_| WRONG_TYPE)
    }
}

/// A result that already has eager's strides. A rule's bare [`Tensor`] result is made contiguous
/// instead.
#[derive(Clone, Copy)]
pub struct Exact<'b>(pub Tensor<'b>);

pub enum Output<'b> {
    Absent,
    Built(Tensor<'b>),
    Exact(Tensor<'b>),
    /// Only the result's layout is known. The call stays in the graph, and the host computes it.
    LayoutOnly(TensorMeta),
}

pub type Outputs<'b> = Vec<Output<'b>>;

pub trait IntoOutputs<'b> {
    fn into_outputs(self) -> Result<Outputs<'b>>;
}

impl<'b> IntoOutputs<'b> for Output<'b> {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        Ok(vec![self])
    }
}

impl<'b> IntoOutputs<'b> for Tensor<'b> {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        Output::Built(self).into_outputs()
    }
}

impl<'b> IntoOutputs<'b> for Exact<'b> {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        Output::Exact(self.0).into_outputs()
    }
}

impl<'b> IntoOutputs<'b> for TensorMeta {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        Output::LayoutOnly(self).into_outputs()
    }
}

impl<'b, T: IntoOutputs<'b>> IntoOutputs<'b> for Option<T> {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        self.map_or(Ok(vec![Output::Absent]), T::into_outputs)
    }
}

impl<'b, T: IntoOutputs<'b>> IntoOutputs<'b> for Result<T> {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        self?.into_outputs()
    }
}

impl<'b, T: IntoOutputs<'b>> IntoOutputs<'b> for Vec<T> {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        let mut outputs = Vec::new();
        for item in self {
            outputs.extend(item.into_outputs()?);
        }
        Ok(outputs)
    }
}

impl<'b, A: IntoOutputs<'b>, B: IntoOutputs<'b>> IntoOutputs<'b> for (A, B) {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        let mut outputs = self.0.into_outputs()?;
        outputs.extend(self.1.into_outputs()?);
        Ok(outputs)
    }
}

impl<'b, A: IntoOutputs<'b>, B: IntoOutputs<'b>, C: IntoOutputs<'b>> IntoOutputs<'b> for (A, B, C) {
    fn into_outputs(self) -> Result<Outputs<'b>> {
        ((self.0, self.1), self.2).into_outputs()
    }
}
