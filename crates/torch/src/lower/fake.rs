//! Fake tensors, and the dispatch mode that turns the ATen calls on them into a Graph.

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use firesteel_capture::trace::{Call, Device};
use firesteel_ir::{Arg, DType, Effect, Float, Foreign, Origin, Size, TensorMeta};
use firesteel_ops::Operator;
use firesteel_passes::functional::{Functional, Place};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::custom::Invocation;
use super::induce::{self, Layouts, map_sizes};
use super::mirror::Mirrors;
use super::overrides::Overrides;
use super::schema::{Returned, Rule, Schema};
use super::symbolic::{Number, Symbols};
use super::tensors::{Object, borrow};
use super::{example, refuse};
use crate::host::{dtype_from_object, dtype_object};
use crate::journal;
use crate::private::lower::{self as private, Intercept};
use crate::private::shim::{self, TensorRef};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fake(u32);
entity_impl!(Fake);

/// The call that made some views.
pub struct Viewing {
    pub schema: Arc<Schema>,
    pub args: Vec<Arg<Place>>,
    pub parent: Fake,
    pub grad: bool,
}

pub struct FakeInfo {
    pub object: Py<PyAny>,
    pub place: Place,
    /// With its position among that call's results.
    pub viewing: Option<(Arc<Viewing>, usize)>,
    /// It is an input, or has views that were made from its present layout.
    keeps_layout: bool,
}

#[pyclass(module = "firesteel")]
pub struct Tracer {
    pub builder: Functional,
    pub symbols: Symbols,
    pub fakes: PrimaryMap<Fake, FakeInfo>,
    /// Tensors that were built from Python numbers, with their positions among the Graph's inputs.
    pub constants: Vec<(usize, Py<PyAny>)>,
    /// The number of ATen calls so far.
    pub calls: usize,
    /// Whether it traces a backward that is to be split off. No call of that can be left to eager, so sizes are fixed
    /// where an operator has no shape rule.
    pub in_backward: bool,
    /// Tensor subclasses from outside, by address, with the positions of the inputs that stand for them.
    pub wrappers: FxHashMap<usize, usize>,
    pub overrides: Arc<Overrides>,
    /// The device of all its fakes, once a call has shown it.
    pub settled: Option<Device>,
    pub mirrors: Mirrors,
    /// Whether calls that the table does not cover are refused, and whether there has been one. Their derivatives are
    /// the likeliest to do what a Graph cannot.
    pub is_wary: bool,
    pub has_ventured: bool,
    by_address: FxHashMap<usize, Fake>,
    /// For each call in grad mode, the sequence number of the first autograd node that it can have made.
    node_origins: Vec<(u64, Origin)>,
    learnt: FxHashMap<(Arc<str>, Vec<Arg<TensorMeta>>), Layouts>,
    default_dtype: DType,
}

#[pymethods]
impl Tracer {
    #[pyo3(signature = (overload, types, args, kwargs = None))]
    fn __torch_dispatch__<'py>(
        this: &Bound<'py, Self>,
        overload: &Object<'py>,
        types: &Bound<'py, PyTuple>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (py, schema) = (this.py(), Schema::of(overload)?);
        this.borrow_mut().calls += 1;
        // A subclass goes first, and its calls on its inner tensors come back here.
        let fake_type = private::fake_type(py)?;
        if types.iter().any(|class| !class.is(fake_type)) {
            return Ok(py.NotImplemented().into_bound(py));
        }
        if schema.name.starts_with("aten::_foreach_") && schema.parameters[0].is_written {
            // These leave it to their kernels to advance the versions.
            let targets: Vec<Object<'py>> = args.get_item(0)?.extract()?;
            targets.iter().filter_map(TensorRef::of).for_each(TensorRef::bump_version);
        }
        if let Rule::Composite = schema.rule {
            let _intercept = Intercept::new(this)?;
            return private::run_composite(overload, args, kwargs);
        }
        this.borrow_mut().follow_backward(py)?;
        let result = this.borrow_mut().dispatch(&schema, args, kwargs);
        result.map_err(|error| super::annotate(py, &schema.name, error))
    }
}

impl Tracer {
    pub fn new(py: Python<'_>, symbols: Symbols) -> PyResult<Bound<'_, Tracer>> {
        let default_dtype = dtype_from_object(&py.import("torch")?.call_method0("get_default_dtype")?);
        let tracer = Tracer {
            builder: Functional::default(),
            symbols,
            fakes: PrimaryMap::new(),
            constants: Vec::new(),
            calls: 0,
            in_backward: false,
            settled: None,
            mirrors: Mirrors::default(),
            is_wary: false,
            has_ventured: false,
            by_address: FxHashMap::default(),
            node_origins: Vec::new(),
            learnt: FxHashMap::default(),
            wrappers: FxHashMap::default(),
            overrides: Arc::new(Overrides::now(py)?),
            default_dtype: default_dtype.ok_or_else(|| refuse("the default dtype is one that kernels lack"))?,
        };
        Bound::new(py, tracer)
    }

    pub fn begin_call(&mut self, py: Python<'_>, call: &Call) -> PyResult<()> {
        self.builder.origin = call.origin.clone();
        if call.modes.grad {
            self.node_origins.push((private::next_sequence_number(py)?, call.origin.clone()));
        }
        Ok(())
    }

    /// An operator of the backward bears the source line of the call whose gradient it computes.
    fn follow_backward(&mut self, py: Python<'_>) -> PyResult<()> {
        if !self.node_origins.is_empty()
            && let Some(number) = private::running_sequence_number(py)?
            && let [.., (_, origin)] = &self.node_origins[..self.node_origins.partition_point(|it| it.0 <= number)]
        {
            self.builder.origin = Origin { checkpoint: self.builder.origin.checkpoint, ..origin.clone() };
        }
        Ok(())
    }

    pub fn find(&self, object: &Object<'_>) -> PyResult<Fake> {
        self.by_address.get(&(object.as_ptr() as usize)).copied().ok_or_else(|| refuse("a real tensor is involved"))
    }

    pub fn place(&self, object: &Object<'_>) -> PyResult<&Place> {
        Ok(&self.fakes[self.find(object)?].place)
    }

    /// The fake, the one that it views, and so on.
    pub fn ancestry(&self, fake: Fake) -> impl Iterator<Item = Fake> {
        std::iter::successors(Some(fake), move |&fake| Some(self.fakes[fake].viewing.as_ref()?.0.parent))
    }

    /// Whether a write to this fake counts as one to the tensor that first had its memory.
    pub fn shares_version_with_origin(&self, py: Python<'_>, fake: Fake) -> PyResult<bool> {
        let origin = self.ancestry(fake).last().unwrap_or(fake);
        let [alias, origin] = [fake, origin].map(|fake| borrow(self.fakes[fake].object.bind(py)));
        Ok(alias?.shares_version_with(origin?))
    }

    /// A fake for a new input of the Graph.
    pub fn input<'py>(&mut self, py: Python<'py>, meta: TensorMeta) -> PyResult<Object<'py>> {
        let place = self.builder.input(meta);
        let object = self.make(py, place, None)?;
        let fake = self.find(&object)?;
        self.fakes[fake].keeps_layout = true;
        Ok(object)
    }

    /// Appends a call with one result, which has no dimensions.
    pub fn scalar_call(&mut self, name: &str, args: &[Arg<Place>], dtype: DType) -> Place {
        let foreign = Foreign::pure(name);
        let results = self.builder.call(foreign, args, vec![Some(TensorMeta::contiguous(dtype, &[]))]);
        results.into_iter().flatten().next().expect("one result was asked for")
    }

    pub fn scalar(&mut self, value: Arg<Place>, dtype: DType) -> Place {
        self.scalar_call("aten::scalar_tensor", &[value, Arg::DType(dtype), Arg::None, Arg::None, Arg::None], dtype)
    }

    fn make<'py>(
        &mut self,
        py: Python<'py>,
        place: Place,
        viewing: Option<(Arc<Viewing>, usize)>,
    ) -> PyResult<Object<'py>> {
        let object = private::make_fake(
            self.symbols.layout(py, &place.meta)?,
            dtype_object(py, place.meta.dtype)?,
            self.device(),
        )?;
        let fake = self.fakes.push(FakeInfo { object: object.clone().unbind(), place, viewing, keeps_layout: false });
        self.by_address.insert(object.as_ptr() as usize, fake);
        Ok(object)
    }

    fn dispatch<'py>(
        &mut self,
        schema: &Arc<Schema>,
        objects: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let py = objects.py();
        if let Rule::Refuse(reason) = schema.rule {
            return Err(refuse(reason));
        } else if self.overrides.has_overload(&schema.name) {
            return Err(refuse("its kernel has been replaced"));
        }
        self.check_device(schema, objects, kwargs)?;
        let is_lift = matches!(schema.rule, Rule::Lift);
        let args = schema.parse(objects, kwargs, &mut |object| match self.find(object) {
            Ok(fake) => Ok(self.fakes[fake].place.clone()),
            Err(_) => self.constant(object, is_lift),
        })?;
        let positions = || (0..args.len()).filter(|&position| schema.parameters[position].is_written);
        let mut targets = Vec::new();
        positions().for_each(|position| args[position].visit(&mut |place| targets.push(place)));
        if !matches!(schema.rule, Rule::Restride(_)) {
            targets.iter().try_for_each(|target| self.check_writable(target))?;
        }

        let (rule, layouts) = self.choose_rule(schema, &args)?;
        let places = match (rule, &args[..]) {
            (Rule::Table(operator), _) if operator.is_view() => return self.views(schema, args, objects, layouts),
            (Rule::Table(operator), _) => self.builder.call(operator.foreign(&metas(&args)), &args, layouts),
            (Rule::Mirror(reading), [Arg::Tensor(of)]) => {
                let place = self.mirrors.view(&mut self.builder, &self.symbols.lock().shapes, reading, of)?;
                let viewing = self.viewing(schema, args.clone(), objects)?;
                return self.make(py, place, Some((viewing, 0)));
            }
            (Rule::Store(operator), _) => {
                let inputs = schema.parameters.iter().take_while(|parameter| !parameter.is_out).count();
                let results = self.call(operator, &args[..inputs])?;
                self.store(&targets, &results, inputs < args.len())?;
                Vec::new()
            }
            (Rule::Restride(operator), _) => return self.restride(objects.get_item(0)?, self.infer(operator, &args)?),
            (Rule::Copy, [Arg::Tensor(target), source, _]) => {
                let source = match source {
                    Arg::Tensor(source) | Arg::Number(source) => source.clone(),
                    number => self.scalar(number.clone(), target.meta.dtype),
                };
                self.check_broadcast(&source.meta, &target.meta)?;
                self.builder.assign(target, &source);
                Vec::new()
            }
            (Rule::Lift, [constant @ Arg::Tensor(place)]) => {
                let clone = Foreign::pure("aten::clone");
                let copy = self.builder.call(clone, &[constant.clone(), Arg::None], vec![Some(place.meta.clone())]);
                return self.results(py, schema, copy, Vec::new());
            }
            (Rule::Example, _) => {
                let layouts = self.learn(py, schema, &args)?;
                if schema.returns.contains(&Returned::View) {
                    return self.views(schema, args, objects, layouts);
                }
                let effect = schema.is_random.then_some(Effect::Random);
                let foreign =
                    Foreign { name: schema.name.clone(), writes: positions().collect(), effect, may_fail: true };
                self.builder.call(foreign, &args, layouts)
            }
            (Rule::Custom, _) => {
                let kwargs = kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
                let invocation =
                    Invocation { overload: schema.overload.bind(py).clone(), args: objects.clone(), kwargs };
                self.custom(schema, &invocation, &args, positions().collect())?
            }
            // A Program's own collectives have finished when they return.
            (Rule::Wait, [Arg::Tensor(place)]) if self.builder.input_of(place.storage).is_none() => {
                return objects.get_item(0);
            }
            (Rule::Wait, _) => return Err(refuse("it waits for a collective from outside the graph")),
            _ => return Err(refuse("its arguments have an unexpected form")),
        };
        let written = positions().filter_map(|position| schema.given(position, objects, kwargs).transpose());
        self.results(py, schema, places, written.collect::<PyResult<_>>()?)
    }

    fn custom(
        &mut self,
        schema: &Schema,
        invocation: &Invocation<'_>,
        args: &[Arg<Place>],
        writes: SmallVec<[usize; 2]>,
    ) -> PyResult<Vec<Option<Place>>> {
        // It is given copies to write to, which would cost too much for a cache, and would not alias as in eager.
        for &position in &writes {
            let Arg::Tensor(target) = &args[position] else { return Err(refuse("it writes to a list or to nothing")) };
            let mut sharers = 0;
            args.iter().for_each(|arg| arg.visit(&mut |it| sharers += usize::from(it.storage == target.storage)));
            if sharers > 1 || self.builder.input_of(target.storage).is_some() {
                return Err(refuse("it writes to a tensor from outside the graph, or to one that it gets twice"));
            }
        }
        let layouts =
            if schema.returns.contains(&Returned::Fresh) { invocation.predict(&self.symbols)? } else { vec![] };
        // Any kernel may draw random numbers, so in a forward it keeps its place among those that do.
        let effect = match journal::is_ordered(&invocation.overload)? {
            true => Some(Effect::Ordered),
            false => (schema.is_random || !self.in_backward).then_some(Effect::Random),
        };
        let foreign = Foreign { name: schema.name.clone(), writes, effect, may_fail: !self.in_backward };
        Ok(self.builder.call(foreign, args, layouts.into_iter().map(Some).collect()))
    }

    /// The schema's rule if it covers these arguments, with the results' layouts if it is the table's.
    fn choose_rule(&mut self, schema: &Schema, args: &[Arg<Place>]) -> PyResult<(Rule, Layouts)> {
        let rule = match schema.rule {
            Rule::Table(operator) => match self.infer(operator, args) {
                // Decomposition asks the rule again, and then takes the default dtype for the usual one.
                Err(_) if schema.is_learnable && !operator.is_view() && self.default_dtype == DType::F32 => {
                    Rule::Example
                }
                layouts => return Ok((schema.rule, layouts?)),
            },
            Rule::Store(_) if schema.is_learnable && firesteel_ops::is_complex(args, &|it| it.meta.dtype) => {
                Rule::Example
            }
            rule => rule,
        };
        if matches!(rule, Rule::Example | Rule::Mirror(_)) && !self.in_backward {
            if self.is_wary {
                return Err(refuse("the table has no rule for it"));
            }
            self.has_ventured = true;
        }
        Ok((rule, Layouts::new()))
    }

    fn infer(&self, operator: &Operator, args: &[Arg<Place>]) -> PyResult<Layouts> {
        let layouts = operator.infer(&self.symbols.lock().shapes, &metas(args), self.default_dtype);
        layouts.map_err(|unsupported| refuse(unsupported.0))
    }

    fn call(&mut self, operator: &Operator, args: &[Arg<Place>]) -> PyResult<Vec<Option<Place>>> {
        let layouts = self.infer(operator, args)?;
        Ok(self.builder.call(operator.foreign(&metas(args)), args, layouts))
    }

    fn learn(&mut self, py: Python<'_>, schema: &Schema, args: &[Arg<Place>]) -> PyResult<Layouts> {
        if schema.returns.iter().all(|&returned| returned == Returned::Written) {
            return Ok(Vec::new());
        }
        let (args, shapes) = (metas(args), self.symbols.lock().shapes.clone());
        let examples: Vec<_> = args.iter().map(|arg| map_sizes(arg, &|size| shapes.hint(size).into())).collect();
        if examples == args {
            return self.learn_once(py, schema, examples);
        }
        let learn = |args| self.learn_once(py, schema, args).ok();
        let is_fresh = !schema.returns.contains(&Returned::View);
        if let Some(layouts) = is_fresh.then(|| induce::layouts(&shapes, &args, schema.is_pointwise, learn)).flatten() {
            self.symbols.lock().shapes = shapes;
            return Ok(layouts);
        } else if !self.in_backward {
            return Err(refuse("it has no shape rule, and its sizes vary"));
        }
        args.iter().for_each(|arg| _ = map_sizes(arg, &|size| self.symbols.lock().shapes.specialise(size).into()));
        self.learn_once(py, schema, examples)
    }

    fn learn_once(&mut self, py: Python<'_>, schema: &Schema, args: Vec<Arg<TensorMeta>>) -> PyResult<Layouts> {
        let key = (schema.name.clone(), args);
        if let Some(layouts) = self.learnt.get(&key) {
            return Ok(layouts.clone());
        }
        let layouts = example::learn(py, schema, &key.1, self.device())?;
        self.learnt.insert(key, layouts.clone());
        Ok(layouts)
    }

    fn store(&mut self, targets: &[&Place], results: &[Option<Place>], is_out: bool) -> PyResult<()> {
        if targets.len() != results.len() {
            return Err(refuse("it writes more or fewer tensors than it computes"));
        }
        for (target, result) in targets.iter().zip(results.iter().flatten()) {
            // An `out` of another dtype can change the dtype in which eager computes.
            if result.meta.rank() != target.meta.rank() || is_out && result.meta.dtype != target.meta.dtype {
                return Err(refuse("it resizes or casts to its out argument"));
            }
            self.check_broadcast(&result.meta, &target.meta)?;
            self.check_broadcast(&target.meta, &result.meta)?;
            self.builder.assign(target, result);
        }
        Ok(())
    }

    fn check_broadcast(&self, source: &TensorMeta, target: &TensorMeta) -> PyResult<()> {
        let shapes = &self.symbols.lock().shapes;
        let mut pairs = source.sizes.iter().rev().zip(target.sizes.iter().rev());
        let fits = source.rank() <= target.rank() && pairs.all(|(from, to)| shapes.eq(from, to) || from.is(1));
        if fits { Ok(()) } else { Err(refuse("its result has other sizes than the tensor that it writes")) }
    }

    fn check_writable(&self, place: &Place) -> PyResult<()> {
        if self.mirrors.involves(place.storage) {
            return Err(refuse("it writes to memory that is viewed as other numbers"));
        } else if place.meta.dtype.is_complex() && self.builder.input_of(place.storage).is_some() {
            return Err(refuse("it writes to a complex input"));
        }
        let shapes = &self.symbols.lock().shapes;
        let repeats_elements = |meta: &TensorMeta| {
            let mut dimensions: Vec<_> = meta.strides.iter().zip(&meta.sizes).filter(|(_, size)| !size.is(1)).collect();
            dimensions.sort_by_key(|(stride, _)| shapes.hint(stride));
            let mut reach = Size::ZERO;
            dimensions.into_iter().any(|(stride, size)| {
                let repeats = shapes.le(stride, &reach);
                reach = &reach + stride * (size - 1);
                repeats
            })
        };
        let is_empty = place.meta.numel().is(0);
        match !is_empty && (repeats_elements(&place.meta) || repeats_elements(self.builder.layout(place.storage))) {
            true => Err(refuse("it writes to a tensor whose elements share memory")),
            false => Ok(()),
        }
    }

    fn viewing(
        &mut self,
        schema: &Arc<Schema>,
        args: Vec<Arg<Place>>,
        objects: &Bound<'_, PyTuple>,
    ) -> PyResult<Arc<Viewing>> {
        let parent = self.find(&objects.get_item(0)?)?;
        self.fakes[parent].keeps_layout = true;
        Ok(Arc::new(Viewing { schema: schema.clone(), args, parent, grad: shim::modes().grad }))
    }

    fn views<'py>(
        &mut self,
        schema: &Arc<Schema>,
        args: Vec<Arg<Place>>,
        objects: &Bound<'py, PyTuple>,
        layouts: Layouts,
    ) -> PyResult<Object<'py>> {
        let (py, viewing) = (objects.py(), self.viewing(schema, args, objects)?);
        let Place { storage, meta: TensorMeta { dtype, .. } } = self.fakes[viewing.parent].place;
        let mut views = Vec::with_capacity(layouts.len());
        for (position, meta) in layouts.into_iter().enumerate() {
            let meta = meta.filter(|meta| meta.dtype == dtype).ok_or_else(|| refuse("it views another dtype"))?;
            if schema.name.starts_with("aten::as_strided") {
                let end = &meta.offset + meta.span();
                if !self.symbols.lock().shapes.le(&end, &self.builder.layout(storage).span()) {
                    return Err(refuse("it reaches outside its tensor"));
                }
            }
            views.push(self.make(py, Place { storage, meta }, Some((viewing.clone(), position)))?);
        }
        if schema.returns_list { views.into_bound_py_any(py) } else { pack(py, views) }
    }

    fn restride<'py>(&mut self, object: Object<'py>, layouts: Layouts) -> PyResult<Object<'py>> {
        let fake = self.find(&object)?;
        let info = &mut self.fakes[fake];
        let may_change = !info.keeps_layout && private::base(&object)?.is_none();
        let meta = layouts.into_iter().flatten().find(|_| may_change);
        info.place.meta = meta.ok_or_else(|| refuse("it changes the layout of an input, a view or a viewed tensor"))?;
        private::restride_fake(&object, self.symbols.layout(object.py(), &info.place.meta)?)?;
        Ok(object)
    }

    fn results<'py>(
        &mut self,
        py: Python<'py>,
        schema: &Schema,
        fresh: Vec<Option<Place>>,
        written: Vec<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let mut fresh = fresh.into_iter().map(|place| match place {
            Some(place) => self.make(py, place, None),
            None => Ok(py.None().into_bound(py)),
        });
        if schema.returns_list {
            return fresh.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py);
        }
        let mut written = written.into_iter().map(Ok);
        let next = |returned: &Returned| {
            let is_written = *returned == Returned::Written;
            let result = if is_written { written.next() } else { fresh.next() };
            result.unwrap_or_else(|| Err(refuse("its shape rule gives too few results")))
        };
        pack(py, schema.returns.iter().map(next).collect::<PyResult<_>>()?)
    }

    /// The place for a real tensor that PyTorch has just built from numbers.
    fn constant(&mut self, object: &Object<'_>, is_lifted: bool) -> PyResult<Place> {
        let tensor = TensorRef::plain(object).filter(|it| !it.requires_grad() && (is_lifted || it.sizes().is_empty()));
        let (tensor, dtype) =
            tensor.and_then(|it| Some((it, it.dtype()?))).ok_or_else(|| refuse("it takes a real tensor"))?;
        if tensor.device() != self.device() && (tensor.device() != Device::CPU || !tensor.sizes().is_empty()) {
            return Err(refuse("it takes a tensor from another device"));
        } else if !tensor.sizes().is_empty() {
            let sizes: Vec<Size> = tensor.sizes().iter().map(|&size| size.into()).collect();
            self.constants.push((self.builder.graph.inputs.len(), object.call_method0("contiguous")?.unbind()));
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

fn pack<'py>(py: Python<'py>, mut results: Vec<Object<'py>>) -> PyResult<Object<'py>> {
    match results.len() {
        0 => Ok(py.None().into_bound(py)),
        1 => Ok(results.remove(0)),
        _ => Ok(PyTuple::new(py, results)?.into_any()),
    }
}

fn metas(args: &[Arg<Place>]) -> Vec<Arg<TensorMeta>> {
    args.iter().map(|arg| arg.map(&mut |place| place.meta.clone())).collect()
}
