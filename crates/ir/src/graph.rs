//! The Graph: pure tensor values in dependency order.
//!
//! Lowering gives a Graph of [`Op::Input`], [`Op::View`], [`Op::Overlay`] and [`Op::Call`] alone.
//! Decomposition then turns most calls into the other operations, the primitives.
//!
//! Every value has a nominal layout, which starts as the strides that eager would give it. Views
//! are defined against that layout, and foreign operators (those that the host runs) and the caller
//! see it. Elsewhere a value may be stored in any way, or not at all.

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;

use crate::{Binary, Combine, DType, Float, Literal, Reduce, Shapes, Size, TensorMeta, Unary};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);
entity_impl!(NodeId, "node");

/// The operators about which a selective checkpoint's policy is asked. All others are cheap to
/// compute again.
pub const SELECTABLE_OPERATORS: [&str; 9] = [
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::baddbmm",
    "aten::convolution",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
];

/// A call that only our own routine can run: `(left, weights, addend?, zeros?, scales?)` gives
/// `left @ ((weights - zeros) * scales) + addend` in the dtype of `left`. The zeros and scales have
/// a row for each column of the weights, and a column for each group of their rows.
pub const NARROW_PRODUCT: &str = "firesteel::narrow_mm";

/// Packed `f32` weights are cut into *strips* of this many outputs, one cache line. Zeros fill the last.
pub const STRIP: usize = 16;

/// `(left, weights, addend?)` gives `left @ weights + addend`. The weights are contiguous, and
/// indexed by strip, row and column within the strip. Only our own routine can run it.
pub const PACKED_PRODUCT: &str = "firesteel::packed_mm";

/// As `aten::convolution`, in two dimensions. It has one group, one for each channel, or groups of
/// several inputs and whole strips of outputs. The filters are contiguous, and indexed by strip, row,
/// column, input and output within the strip. Only our own routine can run it.
pub const PACKED_CONVOLUTION: &str = "firesteel::packed_convolution";

/// One direction of one layer of an LSTM: `(given, h, c, weights, is_reversed, keeps)`, where `given`
/// is what the input and the biases add to the gates at each time. It gives the hidden states, the
/// last cell, and a workspace. With `keeps`, that has for each time and sample the four gates, and
/// the cell and the hidden state that came before. Only our own routine can run it.
pub const LSTM: &str = "firesteel::lstm";

/// `(hidden states' gradients, last cell's gradient, last cell, workspace, weights, is_reversed)` gives
/// the gradients of an [`LSTM`]'s `given`, `h` and `c`.
pub const LSTM_BACKWARD: &str = "firesteel::lstm_backward";

/// The line of the user's program that something came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    pub file: Arc<str>,
    pub line: u32,
    /// Identifies the enclosing call of `checkpoint`, or is zero outside one. The backward
    /// recomputes checkpointed values instead of saving them.
    pub checkpoint: u32,
    /// A bit for each of [`SELECTABLE_OPERATORS`] whose results that checkpoint saves after all.
    pub saved_operators: u16,
    /// Whether that checkpoint allows only one backward pass, as a selective one mostly does.
    pub is_single_pass: bool,
    /// Whether a backward pass inside the compiled function made it.
    pub is_backward: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub shapes: Shapes,
    pub nodes: PrimaryMap<NodeId, Node>,
    pub values: PrimaryMap<Value, ValueInfo>,
    /// No input shares memory with one that is written.
    pub inputs: Vec<Value>,
    /// Each output is returned in fresh memory with its nominal layout, so none is an input or a
    /// view, and none is listed twice. The caller makes the views that it needs.
    pub outputs: Vec<Value>,
    /// The position and final contents of each mutated input. The contents are stored only once
    /// nothing can fail any more, so a failed run leaves its inputs unchanged.
    pub writes: Vec<(usize, Value)>,
    /// The positions of the mutated inputs that may be stored to before a failure after all,
    /// because the caller can restore them. Passes drop this list, so it is set last.
    pub restorable: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct ValueInfo {
    pub meta: TensorMeta,
    pub node: NodeId,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    /// Primitives take only [`Arg::Tensor`]s. Calls take every argument of their schema, in its
    /// order.
    pub args: Vec<Arg<Value>>,
    /// `None` where a foreign operator returns no tensor. Lists of tensors are flattened.
    pub results: SmallVec<[Option<Value>; 1]>,
    /// For a call with a side effect, the previous such call. This token edge keeps them in order.
    pub after: Option<NodeId>,
    pub origin: Origin,
}

/// What a node computes. Each variant's comment starts with its operands, in brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Input,
    /// `(base)`: the elements of `base`'s nominal memory that the result's layout picks, in the
    /// same dtype. `base` is never a view itself.
    View,
    /// `(base, part)`: `base` with the elements that this layout picks replaced by `part`'s. The
    /// result has `base`'s layout, and `part` has the window's sizes and dtype.
    Overlay(TensorMeta),
    Call(Foreign),

    /// `()`: elements that nothing may depend on.
    Empty,
    /// `()`
    Full(Literal),
    /// `()`: each element's `I64` position along this dimension.
    Iota(usize),
    /// `(x)`. The operands of this and the next three have the result's sizes: broadcasts are
    /// views.
    Unary(Unary),
    /// `(a, b)`
    Binary(Binary),
    /// `(condition, if_true, if_false)`
    Select,
    /// `(x)`: converted to the result's dtype as PyTorch converts it. With the same dtype, a copy
    /// in a new layout.
    Cast,
    /// `(x)`: reduced over these ascending dimensions, which stay with size 1.
    Reduce(Reduce, SmallVec<[usize; 4]>),
    /// `(parts...)`: joined along this dimension.
    Cat(usize),
    /// `(source, indices...)`: `result[i] = source[j]`, with one [`Lookup`] for each coordinate of
    /// `j`.
    Gather(SmallVec<[Lookup; 4]>),
    /// `(base, values, indices...)`: `base`, with `values[i]` stored at `j` for each `i` in
    /// row-major order.
    Scatter(SmallVec<[Lookup; 4]>, Combine),
    /// `(ok)`, with no result: the run fails unless every element is true. It stays even where
    /// nothing uses the checked values, since eager would raise.
    Check,
}

impl Op {
    /// Whether it raises for some values of the elements.
    pub fn may_fail(&self) -> bool {
        matches!(self, Op::Check | Op::Call(Foreign { may_fail: true, .. }))
    }
}

/// Where one coordinate of a gathered or scattered element comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lookup {
    /// `i[dim]`
    Dim(usize),
    /// `indices[k][i]`. Index tensors are `I64`, have the sizes that `i` ranges over, and are
    /// **always in range**: a user's index gets an [`Op::Check`] and is clamped besides.
    Index(usize),
}

/// An operator that the host can run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Foreign {
    /// As `aten::add.Tensor`, or `aten::relu` for a default overload.
    pub name: Arc<str>,
    /// The positions of the tensor arguments that the operator overwrites. To keep the Graph pure,
    /// the operator gets private copies of them in the same layouts. The copies become further
    /// results of the node, after its fresh results.
    pub writes: SmallVec<[usize; 2]>,
    pub effect: Option<Effect>,
    /// Whether the operator raises for some element values, such as an index out of range.
    pub may_fail: bool,
}

impl Foreign {
    /// An operator that writes nothing, has no effect and cannot fail.
    pub fn pure(name: &str) -> Self {
        Foreign { name: name.into(), writes: SmallVec::new(), effect: None, may_fail: false }
    }

    /// Whether it is one of the operators that no host has, and only our routines run.
    pub fn is_ours(&self) -> bool {
        [NARROW_PRODUCT, PACKED_PRODUCT, PACKED_CONVOLUTION, LSTM, LSTM_BACKWARD]
            .contains(&&*self.name)
    }

    /// Whether it is a user's or a library's operator, which may do anything with its tensors.
    pub fn is_custom(&self) -> bool {
        !self.name.starts_with("aten::") && !self.is_ours()
    }

    /// Whether the operator returns at once, and fills its results in the background.
    pub fn is_collective(&self) -> bool {
        self.name.starts_with("_c10d_functional")
    }
}

/// A call with an effect is never dropped, repeated or moved past another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    /// Draws from the default random generator, whose state can be restored.
    Random,
    /// Any other side effect.
    Ordered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryFormat {
    Contiguous,
    Preserve,
    ChannelsLast,
    ChannelsLast3d,
}

/// An operator's argument, with `T` standing for a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Arg<T> {
    /// Also stands for an optional device that is the CPU, and an optional layout that is strided.
    None,
    Bool(bool),
    Int(Size),
    Float(Float),
    /// A Python float that varies, held in an `F64` tensor of no dimensions. It promotes as a
    /// Python float does.
    Number(T),
    Tensor(T),
    List(Vec<Arg<T>>),
    DType(DType),
    MemoryFormat(MemoryFormat),
    Str(Arc<str>),
}

impl<T> Arg<T> {
    pub fn map<U>(&self, f: &mut impl FnMut(&T) -> U) -> Arg<U> {
        match self {
            Arg::None => Arg::None,
            Arg::Bool(value) => Arg::Bool(*value),
            Arg::Int(value) => Arg::Int(value.clone()),
            Arg::Float(value) => Arg::Float(*value),
            Arg::Number(tensor) => Arg::Number(f(tensor)),
            Arg::Tensor(tensor) => Arg::Tensor(f(tensor)),
            Arg::List(items) => Arg::List(items.iter().map(|item| item.map(f)).collect()),
            Arg::DType(dtype) => Arg::DType(*dtype),
            Arg::MemoryFormat(format) => Arg::MemoryFormat(*format),
            Arg::Str(text) => Arg::Str(text.clone()),
        }
    }

    /// Visits each tensor and varying number in the argument, including those in lists.
    pub fn visit<'a>(&'a self, f: &mut impl FnMut(&'a T)) {
        match self {
            Arg::Number(tensor) | Arg::Tensor(tensor) => f(tensor),
            Arg::List(items) => items.iter().for_each(|item| item.visit(f)),
            _ => {}
        }
    }
}

impl Node {
    pub fn operands(&self) -> SmallVec<[Value; 4]> {
        let mut operands = SmallVec::new();
        self.args.iter().for_each(|arg| arg.visit(&mut |value| operands.push(*value)));
        operands
    }

    pub fn effect(&self) -> Option<Effect> {
        if let Op::Call(foreign) = &self.op { foreign.effect } else { None }
    }
}

impl Graph {
    pub fn meta(&self, value: Value) -> &TensorMeta {
        &self.values[value].meta
    }

    pub fn producer(&self, value: Value) -> &Node {
        &self.nodes[self.values[value].node]
    }

    /// The value whose memory `value` views, or `value` itself.
    pub fn base(&self, value: Value) -> Value {
        let node = self.producer(value);
        if node.op == Op::View { node.operands()[0] } else { value }
    }

    /// See [`TensorMeta::bytes`].
    pub fn bytes(&self, value: Value) -> i64 {
        self.meta(value).bytes(&self.shapes)
    }

    pub fn input(&mut self, meta: TensorMeta) -> Value {
        let value = self.push_one(Op::Input, &[], meta, &Origin::default());
        self.inputs.push(value);
        value
    }

    /// Appends a node. A node with an effect gets a token edge to the previous effect.
    pub fn push(
        &mut self,
        op: Op,
        args: Vec<Arg<Value>>,
        results: impl IntoIterator<Item = Option<TensorMeta>>,
        origin: &Origin,
    ) -> NodeId {
        let id = self.nodes.next_key();
        let results = results
            .into_iter()
            .map(|meta| Some(self.values.push(ValueInfo { meta: meta?, node: id })));
        let mut node =
            Node { op, args, results: results.collect(), after: None, origin: origin.clone() };
        if node.effect().is_some() {
            node.after =
                self.nodes.iter().rev().find(|(_, node)| node.effect().is_some()).map(|(id, _)| id);
        }
        self.nodes.push(node)
    }

    /// Appends a node that takes tensors and has one result.
    pub fn push_one(
        &mut self,
        op: Op,
        operands: &[Value],
        meta: TensorMeta,
        origin: &Origin,
    ) -> Value {
        let value = self.values.next_key();
        self.push(op, operands.iter().copied().map(Arg::Tensor).collect(), [Some(meta)], origin);
        value
    }
}
