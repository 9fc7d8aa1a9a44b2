//! The operator table: all that is known of each ATen overload.

use firesteel_ir::{Arg, DType, Effect, Foreign, Shapes, TensorMeta};
use smallvec::SmallVec;

/// Eager would reject these arguments, or the table does not cover them.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub &'static str);

pub struct Operator {
    name: &'static str,
}

/// The entry for a name such as `aten::add.Tensor` or `aten::relu`.
pub fn find(_name: &str) -> Option<&'static Operator> {
    None
}

impl Operator {
    /// Eager's dtype, sizes and strides for each fresh result. Arguments that it [writes](Self::writes) are not listed.
    pub fn infer(
        &self,
        _shapes: &Shapes,
        _args: &[Arg<TensorMeta>],
        _default_dtype: DType,
    ) -> Result<Vec<Option<TensorMeta>>, Unsupported> {
        Err(Unsupported("no rule"))
    }

    pub fn is_view(&self) -> bool {
        false
    }

    pub fn may_fail(&self, _args: &[Arg<TensorMeta>]) -> bool {
        false
    }

    pub fn writes(&self, _args: &[Arg<TensorMeta>]) -> SmallVec<[usize; 2]> {
        SmallVec::new()
    }

    pub fn effect(&self) -> Option<Effect> {
        None
    }

    /// The call of this operator on these arguments.
    pub fn foreign(&self, args: &[Arg<TensorMeta>]) -> Foreign {
        Foreign {
            name: self.name.into(),
            writes: self.writes(args),
            effect: self.effect(),
            may_fail: self.may_fail(args),
        }
    }
}
