//! A model's signature: its tensors, their sizes, and how Python nests them.

use firesteel_ir::DType;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::{Failure, ensure};
use crate::tensor::{TensorView, dtype_name, dtype_named};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signature {
    /// The sizes that may differ from call to call.
    pub dims: Vec<Dim>,
    pub inputs: Vec<Input>,
    /// The name of each tensor of the result, such as `logits` or `result[0]`.
    pub outputs: Vec<String>,
    /// The arguments of the Python call. Their tensors are the `inputs`.
    pub parameters: Vec<Parameter>,
    /// The result of the Python call. Its tensors are the `outputs`.
    pub result: Tree,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dim {
    pub name: String,
    pub min: i64,
    pub max: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    /// As Python would write it, such as `ids` or `batch['mask']`.
    pub name: String,
    #[serde(with = "named_dtype")]
    pub dtype: DType,
    pub sizes: Vec<Extent>,
}

/// One size of an input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Extent {
    Fixed(usize),
    /// `scale * dims[dim] + offset`
    Free {
        dim: usize,
        scale: u32,
        offset: i32,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parameter {
    pub name: String,
    pub is_keyword_only: bool,
    pub value: Tree,
}

/// A nested Python value.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tree {
    /// A position among the signature's inputs or outputs.
    Tensor(usize),
    Constant(Constant),
    Tuple(Vec<Tree>),
    List(Vec<Tree>),
    Dict(Vec<(Constant, Tree)>),
    /// The name of a class, and the fields of its instance.
    NamedTuple(String, Vec<(String, Tree)>),
    /// The fields of a dataclass or the like.
    Record(Vec<(String, Tree)>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constant {
    None,
    Bool(bool),
    Int(i64),
    /// The bits of an `f64`, since JSON has no infinity.
    Float(u64),
    Str(String),
}

mod named_dtype {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(dtype: &DType, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(dtype_name(*dtype))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<DType, D::Error> {
        dtype_named(&String::deserialize(from)?).ok_or(D::Error::custom("an unknown dtype"))
    }
}

impl Tree {
    /// The positions of its tensors, in order.
    pub fn tensors(&self) -> Vec<usize> {
        match self {
            Tree::Tensor(position) => vec![*position],
            Tree::Constant(_) => Vec::new(),
            Tree::Tuple(items) | Tree::List(items) => {
                items.iter().flat_map(Tree::tensors).collect()
            }
            Tree::Dict(items) => items.iter().flat_map(|item| item.1.tensors()).collect(),
            Tree::NamedTuple(_, fields) | Tree::Record(fields) => {
                fields.iter().flat_map(|field| field.1.tensors()).collect()
            }
        }
    }
}

impl Signature {
    pub(crate) fn verify(&self) -> Result<(), Failure> {
        let is_sound = |extent: &Extent| match *extent {
            Extent::Fixed(_) => true,
            Extent::Free { dim, scale, .. } => dim < self.dims.len() && scale > 0,
        };
        let extents = self.inputs.iter().flat_map(|input| &input.sizes);
        ensure(extents.clone().all(is_sound), "an input's size names no free size")?;
        let arguments = self.parameters.iter().flat_map(|parameter| parameter.value.tensors());
        ensure(arguments.eq(0..self.inputs.len()), "its arguments are not its inputs")?;
        let results = self.result.tensors().into_iter();
        ensure(results.eq(0..self.outputs.len()), "its result is not its outputs")
    }

    /// An input's sizes as a user would write them, such as `[batch, 2*length+1, 64]`.
    pub fn sizes_of(&self, input: &Input) -> String {
        let sizes: Vec<_> = input.sizes.iter().map(|extent| self.describe(*extent)).collect();
        format!("[{}]", sizes.join(", "))
    }

    pub(crate) fn describe(&self, extent: Extent) -> String {
        let Extent::Free { dim, scale, offset } = extent else {
            return format!("{}", extent.fixed().unwrap_or_default());
        };
        let scale = if scale == 1 { String::new() } else { format!("{scale}*") };
        let offset = if offset == 0 { String::new() } else { format!("{offset:+}") };
        format!("{scale}{}{offset}", self.dims[dim].name)
    }

    pub(crate) fn check(&self, tensors: &[TensorView]) -> Result<(), Error> {
        if tensors.len() != self.inputs.len() {
            let names: Vec<_> = self.inputs.iter().map(|input| &*input.name).collect();
            let (count, given, names) = (names.len(), tensors.len(), names.join(", "));
            return Err(Error::Type(format!(
                "the model takes {count} tensors ({names}), not {given}"
            )));
        }
        let mut dims = vec![None; self.dims.len()];
        for (input, tensor) in self.inputs.iter().zip(tensors) {
            let name = &input.name;
            if tensor.dtype != input.dtype {
                let [wanted, given] = [input.dtype, tensor.dtype].map(dtype_name);
                return Err(Error::Type(format!("{name} must be {wanted}, not {given}")));
            }
            self.check_sizes(input, tensor.sizes, &mut dims).map_err(|reason| {
                let (wanted, given) = (self.sizes_of(input), tensor.sizes);
                Error::Value(format!("{name} must have the sizes {wanted}, not {given:?}{reason}"))
            })?;
            if TensorView::byte_count(tensor.dtype, tensor.sizes) != Some(tensor.bytes.len()) {
                let (bytes, sizes) = (tensor.bytes.len(), tensor.sizes);
                return Err(Error::Value(format!(
                    "{name} has {bytes} bytes, which do not fit {sizes:?}"
                )));
            }
            let is_aligned = tensor.bytes.as_ptr().addr().is_multiple_of(tensor.dtype.bytes());
            if !is_aligned && !tensor.bytes.is_empty() {
                return Err(Error::Value(format!(
                    "{name} is not aligned to the size of its elements"
                )));
            }
        }
        Ok(())
    }

    /// `dims` has each free size that has been seen, and the input that had it. An error is the end
    /// of a sentence.
    fn check_sizes<'a>(
        &self,
        input: &'a Input,
        sizes: &[usize],
        dims: &mut [Option<(i128, &'a str)>],
    ) -> Result<(), String> {
        if sizes.len() != input.sizes.len() {
            return Err(String::new());
        }
        for (extent, &size) in input.sizes.iter().zip(sizes) {
            let Extent::Free { dim, scale, offset } = *extent else {
                extent.fixed().filter(|fixed| *fixed == size).ok_or_else(String::new)?;
                continue;
            };
            let scaled = size as i128 - i128::from(offset);
            let value = scaled / i128::from(scale);
            let Dim { name, min, max } = &self.dims[dim];
            let (first, owner) = *dims[dim].get_or_insert((value, &input.name));
            if value * i128::from(scale) != scaled {
                return Err(format!(": {name} would not be a whole number"));
            } else if value != first {
                return Err(format!(": {name} is {first} in {owner}"));
            } else if value < i128::from(*min) {
                return Err(format!(": {name} is at least {min}"));
            } else if let Some(max) = max.filter(|max| value > i128::from(*max)) {
                return Err(format!(": {name} is at most {max}"));
            }
        }
        Ok(())
    }
}

impl Extent {
    /// The size, unless it may differ from call to call.
    pub fn fixed(self) -> Option<usize> {
        if let Extent::Fixed(size) = self { Some(size) } else { None }
    }
}
