//! The operator table: the decomposition, shape rule and side effects of each ATen overload.
//!
//! An entry is one rule, which builds the operator from primitives. Its results have eager's
//! dtypes, sizes and strides, so running the rule on a scratch graph is also the operator's shape
//! rule, and the two cannot disagree. A rule that gives bare [`TensorMeta`]s in place of tensors
//! leaves the call to the host.

#[macro_use]
mod entry;
mod arithmetic;
mod builder;
#[macro_use]
mod elementwise;
mod layout;
mod overflow;
mod reshape;
mod table;

use std::mem;

use firesteel_ir::{
    Arg, DType, Effect, Foreign, Graph, Op, Origin, Shapes, Size, TensorMeta, Value,
};
use smallvec::{SmallVec, smallvec};

use builder::Builder;
use entry::{Kind, Output, Outputs, Rule};

/// The reason that a rule does not apply: eager would reject the arguments, or the table does not
/// cover them.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub &'static str);

type Result<T> = std::result::Result<T, Unsupported>;

fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Unsupported(otherwise)) }
}

/// The device whose eager kernels a rule follows.
#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Cpu,
    Cuda,
}

pub struct Operator {
    name: Box<str>,
    kind: Kind,
    rule: Rule,
    /// A `_foreach_` form, which applies the rule to each position of its lists.
    is_foreach: bool,
    /// Whether its results have other dtypes or sizes on CUDA.
    depends_on_device: bool,
    /// The position of the first argument that is checked for overflow. From there on, eager raises
    /// for a number that the result's dtype cannot hold.
    first_overflow_checked: Option<usize>,
}

/// The entry for a name such as `aten::add.Tensor` or `aten::relu`.
pub fn find(name: &str) -> Option<&'static Operator> {
    // Derivative formulas make "efficient" zero tensors, which have no memory for a step to read.
    // Ordinary zeros replace them.
    table::OPERATORS.get(if name == "aten::_efficientzerotensor" { "aten::zeros" } else { name })
}

/// A further rule, by which a host without ATen decomposes an operator that [`find`]'s leaves a call.
pub fn find_standalone(name: &str) -> Option<&'static Operator> {
    table::STANDALONE.get(name)
}

/// The names of all the entries.
pub fn names() -> impl Iterator<Item = &'static str> {
    table::OPERATORS.keys().map(|name| &**name)
}

/// Whether a call takes complex numbers or asks for them. Rules know only real ones.
pub fn is_complex<T>(args: &[Arg<T>], dtype: &impl Fn(&T) -> DType) -> bool {
    args.iter().any(|arg| match arg {
        Arg::Tensor(tensor) => dtype(tensor).is_complex(),
        Arg::DType(dtype) => dtype.is_complex(),
        Arg::List(items) => is_complex(items, dtype),
        _ => false,
    })
}

fn has_varying_float<T>(args: &[Arg<T>]) -> bool {
    args.iter().any(|arg| {
        if let Arg::List(items) = arg {
            has_varying_float(items)
        } else {
            matches!(arg, Arg::Number(_))
        }
    })
}

/// Whether a call takes or asks for a dtype that ordinary floats can exceed.
fn has_narrow_dtype(args: &[Arg<TensorMeta>]) -> bool {
    args.iter().any(|arg| match arg {
        Arg::Tensor(TensorMeta { dtype, .. }) | Arg::DType(dtype) => {
            *dtype == DType::F16 || dtype.is_integer()
        }
        Arg::List(items) => has_narrow_dtype(items),
        _ => false,
    })
}

impl Operator {
    /// The shape rule: eager's dtype, sizes and strides for each fresh result. Arguments that the
    /// operator [writes](Self::writes) are not listed.
    pub fn infer(
        &self,
        shapes: &Shapes,
        args: &[Arg<TensorMeta>],
        default_dtype: DType,
    ) -> Result<Vec<Option<TensorMeta>>> {
        self.infer_on(Device::Cpu, shapes, args, default_dtype)
    }

    /// Like [`Self::infer`], which is for the CPU.
    pub fn infer_on(
        &self,
        device: Device,
        shapes: &Shapes,
        args: &[Arg<TensorMeta>],
        default_dtype: DType,
    ) -> Result<Vec<Option<TensorMeta>>> {
        require(self.is_view() || !is_complex(args, &|meta| meta.dtype), "complex numbers")?;
        let mut graph = Graph::default();
        let values: Vec<_> =
            args.iter().map(|arg| arg.map(&mut |meta| graph.input(meta.clone()))).collect();
        let builder = Builder::new(graph, shapes, default_dtype, Origin::default());
        let builder = builder.for_cuda(device == Device::Cuda);
        let outputs = self.run(&builder, &values)?;
        let fresh = &outputs[..outputs.len() - self.writes(args).len()];
        let meta = |output: &Output| match output {
            Output::Absent => None,
            Output::LayoutOnly(meta) => Some(meta.clone()),
            Output::Built(tensor) if self.is_view() => Some(tensor.meta.clone()),
            Output::Built(tensor) => Some(TensorMeta::contiguous(tensor.dtype, &tensor.sizes)),
            Output::Exact(tensor) => Some(TensorMeta { offset: Size::ZERO, ..tensor.meta.clone() }),
        };
        Ok(fresh.iter().map(meta).collect())
    }

    /// Appends primitives that compute a call's `results`, or gives `None` if it must stay a call.
    ///
    /// Each new value has the dtype, sizes and strides of its result, but may be an argument or a
    /// view.
    pub fn decompose(
        &self,
        graph: &mut Graph,
        args: &[Arg<Value>],
        results: &[Option<&TensorMeta>],
        origin: &Origin,
    ) -> Option<Vec<Option<Value>>> {
        if is_complex(args, &|value| graph.meta(*value).dtype) {
            return None;
        }
        // Wherever a rule uses the default dtype, that is the dtype of its results.
        let default_dtype =
            results.iter().flatten().map(|meta| meta.dtype).find(|dtype| dtype.is_float());
        let default_dtype = default_dtype.unwrap_or(DType::F32);
        // Graphs name no device. Where the device matters, the results show which it is.
        let is_for_cuda = self.depends_on_device && {
            let metas: Vec<_> =
                args.iter().map(|arg| arg.map(&mut |value| graph.meta(*value).clone())).collect();
            let differs = |(ours, theirs): (&Option<TensorMeta>, &Option<&TensorMeta>)| {
                ours.as_ref().zip(*theirs).is_some_and(|(ours, theirs)| {
                    ours.dtype != theirs.dtype || ours.numel().is(0) != theirs.numel().is(0)
                })
            };
            let on_cpu = self.infer(&graph.shapes, &metas, default_dtype);
            on_cpu.map_or(true, |on_cpu| on_cpu.iter().zip(results).any(differs))
        };
        let shapes = mem::take(&mut graph.shapes);
        let builder = Builder::new(mem::take(graph), &shapes, default_dtype, origin.clone());
        let builder = builder.for_cuda(is_for_cuda);
        let to_output = |(output, result): (&Output, &Option<&TensorMeta>)| match (output, result) {
            (_, None) => Some(None),
            (Output::Built(tensor) | Output::Exact(tensor), Some(meta))
                if tensor.dtype == meta.dtype =>
            {
                Some(Some(tensor.laid_out(meta).0.value))
            }
            _ => None,
        };
        let outputs =
            self.run(&builder, args).ok().filter(|outputs| outputs.len() == results.len());
        let values =
            outputs.and_then(|outputs| outputs.iter().zip(results).map(to_output).collect());
        let values = values.filter(|_| builder.status().is_ok());
        *graph = builder.finish();
        graph.shapes = shapes;
        values
    }

    /// Whether the call becomes a scatter in the dtype of argument 0, so that its in-place form
    /// touches only the elements that it writes.
    pub fn scatters(
        &self,
        shapes: &Shapes,
        args: &[Arg<TensorMeta>],
        default_dtype: DType,
    ) -> bool {
        let mut graph = Graph::default();
        let values: Vec<_> =
            args.iter().map(|arg| arg.map(&mut |meta| graph.input(meta.clone()))).collect();
        let builder = Builder::new(graph, shapes, default_dtype, Origin::default());
        let is_covered = self.run(&builder, &values).is_ok();
        let graph = builder.finish();
        let is_scatter = |value| {
            matches!(graph.producer(value).op, Op::Scatter(..))
                && graph.meta(value).dtype == graph.meta(graph.inputs[0]).dtype
        };
        is_covered && graph.values.keys().any(is_scatter)
    }

    /// Whether the results are views of argument 0. Their offsets then count from the same origin
    /// as that argument's.
    pub fn is_view(&self) -> bool {
        self.kind == Kind::View
    }

    /// Whether eager raises for some values of the elements or of varying floats.
    pub fn may_fail(&self, args: &[Arg<TensorMeta>]) -> bool {
        let is_float = |arg: &Arg<TensorMeta>| match arg {
            Arg::Tensor(meta) => meta.dtype.is_float(),
            other => matches!(other, Arg::Float(_) | Arg::Number(_)),
        };
        match (self.kind, args) {
            (Kind::Divides, [_, Arg::Int(Size::Const(divisor)), ..]) if *divisor != 0 => false,
            (Kind::Divides, [_, _, Arg::None]) => false,
            (Kind::Divides, _) => !args.iter().any(is_float),
            (Kind::Fallible | Kind::Samples, _) => true,
            (Kind::Random | Kind::FillsRandomly, _) => has_varying_float(args),
            // On a GPU, an operator that may fail is left to ATen. That would be too slow for an
            // optimizer's `F32` steps, so only narrow dtypes count here. The other dtypes still get
            // an overflow check in the graph.
            _ => {
                let tested = self.first_overflow_checked.and_then(|first| args.get(first..));
                tested.is_some_and(has_varying_float) && has_narrow_dtype(args)
            }
        }
    }

    /// The positions of the arguments that the operator overwrites.
    pub fn writes(&self, args: &[Arg<TensorMeta>]) -> SmallVec<[usize; 2]> {
        match self.kind {
            Kind::FillsRandomly => smallvec![0],
            Kind::TracksStatistics if args.get(5) == Some(&Arg::Bool(true)) => {
                (3..5).filter(|&position| matches!(args[position], Arg::Tensor(_))).collect()
            }
            _ => SmallVec::new(),
        }
    }

    fn effect(&self, args: &[Arg<TensorMeta>]) -> Option<Effect> {
        let draws = match self.kind {
            Kind::Attends => {
                let dropout = args.iter().find(|arg| matches!(arg, Arg::Float(_) | Arg::Number(_)));
                !matches!(dropout, Some(Arg::Float(chance)) if chance.0 == 0.0)
            }
            kind => matches!(kind, Kind::Random | Kind::Samples | Kind::FillsRandomly),
        };
        draws.then_some(Effect::Random)
    }

    /// Describes a call of this operator on `args`, for an `Op::Call` node.
    pub fn foreign(&self, args: &[Arg<TensorMeta>]) -> Foreign {
        let writes = self.writes(args);
        let may_fail = self.may_fail(args);
        Foreign { name: self.name.as_ref().into(), writes, effect: self.effect(args), may_fail }
    }

    fn run<'b>(&self, builder: &'b Builder<'b>, args: &[Arg<Value>]) -> Result<Outputs<'b>> {
        let outputs = if self.is_foreach {
            self.run_on_lists(builder, args)
        } else {
            self.run_once(builder, args)
        }?;
        builder.status().map(|()| outputs)
    }

    fn run_once<'b>(&self, builder: &'b Builder<'b>, args: &[Arg<Value>]) -> Result<Outputs<'b>> {
        let outputs = (self.rule)(builder, args)?;
        if let (Some(first), [Output::Built(result) | Output::Exact(result)]) =
            (self.first_overflow_checked, &outputs[..])
        {
            overflow::require_in_range(
                builder,
                args.get(first..).unwrap_or_default(),
                result.dtype,
            )?;
        }
        Ok(outputs)
    }

    fn run_on_lists<'b>(
        &self,
        builder: &'b Builder<'b>,
        args: &[Arg<Value>],
    ) -> Result<Outputs<'b>> {
        let mut lengths = args
            .iter()
            .filter_map(|arg| if let Arg::List(items) = arg { Some(items.len()) } else { None });
        let length = lengths.next().unwrap_or(0);
        require(
            length > 0 && lengths.all(|other| other == length),
            "lists that are empty or differ in length",
        )?;
        let mut outputs = Outputs::new();
        for position in 0..length {
            let item = |arg: &Arg<Value>| {
                if let Arg::List(items) = arg { items[position].clone() } else { arg.clone() }
            };
            outputs.extend(self.run_once(builder, &args.iter().map(item).collect::<Vec<_>>())?);
        }
        Ok(outputs)
    }
}
