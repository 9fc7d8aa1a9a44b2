//! The [`Tracer`], which creates fake tensors and maps each to its `Place` in the Graph: a storage
//! and a layout.

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use firesteel_capture::trace::{Call, Device};
use firesteel_ir::{Arg, DType, Float, Foreign, Origin, Size, TensorMeta, Value};
use firesteel_passes::functional::{Functional, Place, Storage};
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::mirror::Mirrors;
use super::overrides::Overrides;
use super::schema::Schema;
use super::shape_inference::Layouts;
use super::symbolic::{Number, Symbols};
use crate::host::refusal::refuse;
use crate::host::tensors::borrow;
use crate::host::{dtype_from_object, dtype_object};
use firesteel_capture::object::Obj;
use firesteel_libtorch::private;
use firesteel_libtorch::shim::TensorRef;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fake(u32);
entity_impl!(Fake);

/// The call that made some views.
pub struct ViewCall {
    pub schema: Arc<Schema>,
    pub args: Vec<Arg<Place>>,
    pub parent: Fake,
    pub grad: bool,
}

pub struct FakeInfo {
    pub object: Py<PyAny>,
    pub place: Place,
    /// For a view: the call that made it, and its position among that call's results.
    pub viewing: Option<(Arc<ViewCall>, usize)>,
    /// The fake's layout must not change in place, because it is an input or has views.
    pub keeps_layout: bool,
}

/// Says which tensor of which ATen call holds a value, in terms that a run on real tensors shares.
#[derive(Clone)]
pub struct CallResult {
    pub step: usize,
    pub schema: Arc<Schema>,
    /// How many calls of the same operator the step has made before.
    pub earlier: usize,
    /// The index among the call's results, followed by the arguments that it writes.
    pub index: usize,
}

/// Builds a region's Graph. It is also the dispatch mode that receives the calls on its fakes.
#[pyclass(module = "firesteel")]
pub struct Tracer {
    pub builder: Functional,
    pub symbols: Symbols,
    pub fakes: PrimaryMap<Fake, FakeInfo>,
    /// Tensors that were built from Python numbers, with their positions among the Graph's inputs.
    pub constants: Vec<(usize, Py<PyAny>)>,
    /// The number of ATen calls so far.
    pub calls: usize,
    /// Whether a backward that will be split off is being traced. None of its calls can be left to
    /// eager, so sizes are specialised where an operator has no shape rule.
    pub in_backward: bool,
    /// Tensor subclasses from outside, by address, with the positions of the inputs that stand for
    /// them.
    pub wrappers: FxHashMap<usize, usize>,
    pub overrides: Arc<Overrides>,
    /// The device of all the fakes, once a call has determined it.
    pub chosen_device: Option<Device>,
    /// Whether calls on the CPU's scalars may run ahead of a region for a GPU.
    pub may_run_ahead: bool,
    /// Whether the current call is an LSTM that our own routine is to run.
    pub is_in_lstm: bool,
    pub mirrors: Mirrors,
    /// The zeros of forward-mode differentiation, which stay zeros when multiplied by an infinity.
    pub absorbing_zeros: FxHashSet<Storage>,
    /// Whether to refuse calls that the operator table does not cover. Their derivatives are the
    /// likeliest to do what a Graph cannot. `has_op_outside_table` says whether one has been
    /// traced.
    pub table_ops_only: bool,
    pub has_op_outside_table: bool,
    pub is_for_export: bool,
    /// The call that first gave each value. Filled only if `notes_results` is set.
    pub call_results: FxHashMap<Value, CallResult>,
    pub notes_results: bool,
    /// The step that is being lowered, and the operators that it has called so far.
    step: (usize, FxHashMap<Arc<str>, usize>),
    by_address: FxHashMap<usize, Fake>,
    /// For each call in grad mode, the sequence number of the first autograd node that it can have
    /// made.
    node_origins: Vec<(u64, Origin)>,
    /// The layouts that operators without a shape rule have given, for arguments of fixed sizes.
    pub probed: FxHashMap<(Arc<str>, Vec<Arg<TensorMeta>>), Layouts>,
    pub default_dtype: DType,
}

impl Tracer {
    pub fn new(py: Python<'_>, symbols: Symbols) -> PyResult<Bound<'_, Tracer>> {
        let default_dtype =
            dtype_from_object(&py.import("torch")?.call_method0("get_default_dtype")?);
        let tracer = Tracer {
            builder: Functional::default(),
            symbols,
            fakes: PrimaryMap::new(),
            constants: Vec::new(),
            calls: 0,
            in_backward: false,
            chosen_device: None,
            may_run_ahead: false,
            is_in_lstm: false,
            mirrors: Mirrors::default(),
            absorbing_zeros: FxHashSet::default(),
            table_ops_only: false,
            is_for_export: false,
            has_op_outside_table: false,
            call_results: FxHashMap::default(),
            notes_results: false,
            step: Default::default(),
            by_address: FxHashMap::default(),
            node_origins: Vec::new(),
            probed: FxHashMap::default(),
            wrappers: FxHashMap::default(),
            overrides: Arc::new(Overrides::now(py)?),
            default_dtype: default_dtype
                .ok_or_else(|| refuse("the default dtype is one that kernels lack"))?,
        };
        Bound::new(py, tracer)
    }

    pub fn begin_call(
        &mut self,
        py: Python<'_>,
        step: usize,
        call: &Call,
        is_checkpointed: bool,
    ) -> PyResult<()> {
        self.step.0 = step;
        self.step.1.clear();
        self.builder.origin = call.origin.clone();
        if is_checkpointed {
            self.builder.origin.checkpoint = 1;
        }
        if call.modes.grad {
            self.node_origins
                .push((private::next_sequence_number(py)?, self.builder.origin.clone()));
        }
        Ok(())
    }

    /// Notes the tensors that an ATen call has returned and written. See [`CallResult`].
    pub fn note_results(&mut self, schema: &Arc<Schema>, tensors: &[Obj<'_>]) {
        let (step, counts) = &mut self.step;
        let count = counts.entry(schema.name.clone()).or_default();
        for (index, tensor) in tensors.iter().enumerate() {
            let Some(&fake) = self.by_address.get(&(tensor.as_ptr() as usize)) else { continue };
            let value = self.builder.memory(self.fakes[fake].place.storage);
            let new = || CallResult { step: *step, schema: schema.clone(), earlier: *count, index };
            self.call_results.entry(value).or_insert_with(new);
        }
        *count += 1;
    }

    /// The origin of the call that created the autograd node with this sequence number.
    pub fn origin_of_node(&self, number: u64) -> Option<&Origin> {
        let earlier = &self.node_origins[..self.node_origins.partition_point(|it| it.0 <= number)];
        earlier.last().map(|(_, origin)| origin)
    }

    /// While the engine runs, gives new Graph nodes the source line of the forward call whose
    /// gradient they compute.
    pub fn follow_backward(&mut self, py: Python<'_>) -> PyResult<()> {
        if !self.node_origins.is_empty()
            && let Some(number) = private::running_sequence_number(py)?
            && let Some(origin) = self.origin_of_node(number)
        {
            self.builder.origin =
                Origin { file: origin.file.clone(), line: origin.line, ..self.builder.origin };
        }
        Ok(())
    }

    pub fn find(&self, object: &Obj<'_>) -> PyResult<Fake> {
        self.by_address
            .get(&(object.as_ptr() as usize))
            .copied()
            .ok_or_else(|| refuse("a real tensor is involved"))
    }

    pub fn place(&self, object: &Obj<'_>) -> PyResult<&Place> {
        Ok(&self.fakes[self.find(object)?].place)
    }

    /// The fake, then the fake that it is a view of, and so on.
    pub fn ancestry(&self, fake: Fake) -> impl Iterator<Item = Fake> {
        std::iter::successors(Some(fake), move |&fake| {
            Some(self.fakes[fake].viewing.as_ref()?.0.parent)
        })
    }

    /// Whether this fake shares its version counter with the first tensor in its chain of views.
    pub fn shares_version_with_origin(&self, py: Python<'_>, fake: Fake) -> PyResult<bool> {
        self.share_version(py, fake, self.ancestry(fake).last().unwrap_or(fake))
    }

    pub fn share_version(&self, py: Python<'_>, first: Fake, second: Fake) -> PyResult<bool> {
        let [first, second] = [first, second].map(|fake| borrow(self.fakes[fake].object.bind(py)));
        Ok(first?.shares_version_with(second?))
    }

    /// A fake for a new input of the Graph.
    pub fn input<'py>(&mut self, py: Python<'py>, meta: TensorMeta) -> PyResult<Obj<'py>> {
        let place = self.builder.input(meta);
        let object = self.make(py, place, None)?;
        let fake = self.find(&object)?;
        self.fakes[fake].keeps_layout = true;
        Ok(object)
    }

    /// Appends a call with one result, which has no dimensions.
    pub fn scalar_call(&mut self, name: &str, args: &[Arg<Place>], dtype: DType) -> Place {
        let foreign = Foreign::pure(name);
        let results =
            self.builder.call(foreign, args, vec![Some(TensorMeta::contiguous(dtype, &[]))]);
        results.into_iter().flatten().next().expect("one result was asked for")
    }

    pub fn scalar(&mut self, value: Arg<Place>, dtype: DType) -> Place {
        self.scalar_call(
            "aten::scalar_tensor",
            &[value, Arg::DType(dtype), Arg::None, Arg::None, Arg::None],
            dtype,
        )
    }

    pub fn make<'py>(
        &mut self,
        py: Python<'py>,
        place: Place,
        viewing: Option<(Arc<ViewCall>, usize)>,
    ) -> PyResult<Obj<'py>> {
        let object = private::make_fake(
            self.symbols.layout(py, &place.meta)?,
            dtype_object(py, place.meta.dtype)?,
            self.device(),
        )?;
        let fake = self.fakes.push(FakeInfo {
            object: object.clone().unbind(),
            place,
            viewing,
            keeps_layout: false,
        });
        self.by_address.insert(object.as_ptr() as usize, fake);
        Ok(object)
    }

    /// The place for a real tensor that PyTorch has just built from numbers.
    pub fn constant(&mut self, object: &Obj<'_>, is_lifted: bool) -> PyResult<Place> {
        let tensor = TensorRef::plain(object)
            .filter(|it| !it.requires_grad() && (is_lifted || it.sizes().is_empty()));
        let (tensor, dtype) = tensor
            .and_then(|it| Some((it, it.dtype()?)))
            .ok_or_else(|| refuse("it takes a real tensor"))?;
        if tensor.device() != self.device()
            && (tensor.device() != Device::CPU || !tensor.sizes().is_empty())
        {
            return Err(refuse("it takes a tensor from another device"));
        } else if !tensor.sizes().is_empty() {
            let sizes: Vec<Size> = tensor.sizes().iter().map(|&size| size.into()).collect();
            self.constants.push((
                self.builder.graph.inputs.len(),
                object.call_method0("contiguous")?.unbind(),
            ));
            return Ok(self.builder.input(TensorMeta::contiguous(dtype, &sizes)));
        }
        let value = match Number::of(&object.call_method0("item")?) {
            Some(Number::Int(value)) => Arg::Int(value),
            Some(Number::Bool(value)) => Arg::Bool(value),
            Some(Number::Float(value)) => Arg::Float(Float(value)),
            _ => return Err(refuse("it takes a real tensor")),
        };
        Ok(self.scalar(value, dtype))
    }
}
