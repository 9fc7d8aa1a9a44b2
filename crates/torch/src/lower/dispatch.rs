//! The dispatch mode that turns each ATen call on fakes into Graph nodes, as its schema's [`Rule`]
//! says. Views and in-place writes are functionalised on the way.

use firesteel_libtorch::op_info;
use std::sync::Arc;

use firesteel_capture::trace::Device;
use firesteel_ir::{Arg, DType, Effect, Foreign, Size, TensorMeta};
use firesteel_ops::Operator;
use firesteel_passes::functional::Place;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::SmallVec;

use super::custom::Invocation;
use super::fake::{Tracer, ViewCall};
use super::schema::{Returned, Rule, Schema};
use super::shape_inference::Layouts;
use crate::host::refusal::refuse;
use crate::host::refusal::{annotate, from_callback, is_refusal, may_reject};
use firesteel_capture::object::Obj;
use firesteel_libtorch::helpers;
use firesteel_libtorch::private::{self, DispatchModeGuard};
use firesteel_libtorch::shim::flags::Flags;
use firesteel_libtorch::shim::{self, TensorRef};

#[pymethods]
impl Tracer {
    #[pyo3(signature = (overload, types, args, kwargs = None))]
    fn __torch_dispatch__<'py>(
        this: &Bound<'py, Self>,
        overload: &Obj<'py>,
        types: &Bound<'py, PyTuple>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Obj<'py>> {
        let py = this.py();
        // A run on real tensors does not make the calls into which an operator is expanded here.
        let notes_results = std::mem::take(&mut this.borrow_mut().notes_results);
        let result = Self::intercept(this, overload, types, args, kwargs);
        this.borrow_mut().notes_results = notes_results;
        let note = |result: Obj<'py>| {
            if notes_results && !result.is(py.NotImplemented()) {
                let schema = Schema::of(overload)?;
                let mut tensors = Vec::new();
                collect_tensors(&result, &mut tensors);
                for position in 0..schema.parameters.len() {
                    if schema.parameters[position].is_written
                        && let Some(written) = schema.given(position, args, kwargs)?
                    {
                        collect_tensors(&written, &mut tensors);
                    }
                }
                this.borrow_mut().note_results(&schema, &tensors);
            }
            Ok(result)
        };
        from_callback(py, result.and_then(note))
    }
}

fn collect_tensors<'py>(value: &Obj<'py>, found: &mut Vec<Obj<'py>>) {
    if TensorRef::of(value).is_some() {
        found.push(value.clone());
    } else if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
        value.try_iter().into_iter().flatten().flatten().for_each(|it| collect_tensors(&it, found));
    }
}

impl Tracer {
    fn intercept<'py>(
        this: &Bound<'py, Self>,
        overload: &Obj<'py>,
        types: &Bound<'py, PyTuple>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Obj<'py>> {
        let py = this.py();
        let schema = Schema::of(overload)?;
        this.borrow_mut().calls += 1;
        // Let a tensor subclass handle the call first. Its calls on its inner tensors come back
        // here.
        let fake_type = private::fake_type(py)?;
        if types.iter().any(|class| !class.is(fake_type)) {
            return Ok(py.NotImplemented().into_bound(py));
        }
        if schema.name.starts_with("aten::_foreach_") && schema.parameters[0].is_written {
            // In-place `_foreach_` operators advance versions in their kernels, which fakes do not
            // run.
            let targets: Vec<Obj<'py>> = args.get_item(0)?.extract()?;
            targets.iter().filter_map(TensorRef::of).for_each(TensorRef::bump_version);
        }
        // Forward-mode differentiation asks this to decide whether to copy a tangent.
        if &*schema.name == "aten::_has_same_storage_numel" {
            let tracer = this.borrow();
            let elements = |position| {
                let layout =
                    tracer.builder.layout(tracer.place(&args.get_item(position)?)?.storage);
                PyResult::Ok(layout.numel())
            };
            return Ok(firesteel_capture::object::boolean(py, elements(0)? == elements(1)?));
        }
        if let Rule::Composite = schema.rule {
            let _intercept = DispatchModeGuard::new(this)?;
            return may_reject(py, private::run_composite(overload, args, kwargs));
        }
        if matches!(schema.rule, Rule::Expansion) && this.borrow().may_expand(&schema) {
            let _intercept = DispatchModeGuard::new(this)?;
            let result = helpers::expansions(py)?.call_method(
                &schema.name["aten::".len()..],
                args,
                kwargs,
            )?;
            if !result.is(py.NotImplemented()) {
                return Ok(result);
            }
        }
        if matches!(schema.rule, Rule::GpuExpansion) && this.borrow().device() != Device::CPU {
            if this.borrow().overrides.has_overload(&schema.name) {
                return Err(refuse("its kernel has been replaced"));
            }
            let _intercept = DispatchModeGuard::new(this)?;
            return helpers::gpu(py)?.call_method1("expand", (&*schema.name, args, kwargs));
        }
        this.borrow_mut().follow_backward(py)?;
        let result = this.borrow_mut().dispatch(&schema, args, kwargs);
        result.map_err(|error| annotate(py, &schema.name, error))
    }

    fn may_expand(&self, schema: &Schema) -> bool {
        self.device() == Device::CPU
            && !self.overrides.has_overload(&schema.name)
            && (self.is_in_lstm || &*schema.name != "aten::mkldnn_rnn_layer")
    }

    fn dispatch<'py>(
        &mut self,
        schema: &Arc<Schema>,
        objects: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Obj<'py>> {
        let py = objects.py();
        if let Rule::Refuse(reason) = schema.rule {
            return Err(refuse(reason));
        } else if self.overrides.has_overload(&schema.name)
            || self.overrides.is_native(py, &schema.name)?
        {
            return Err(refuse("its kernel has been replaced"));
        } else if schema.name.contains("empty") && Flags::now().fills_new_memory() {
            return Err(refuse("deterministic mode fills new memory"));
        }
        self.check_device(schema, objects, kwargs)?;
        let is_lift = matches!(schema.rule, Rule::Lift);
        let args = schema.parse(objects, kwargs, &mut |object| match self.find(object) {
            Ok(fake) => Ok(self.fakes[fake].place.clone()),
            Err(_) => self.constant(object, is_lift),
        })?;
        let positions =
            || (0..args.len()).filter(|&position| schema.parameters[position].is_written);
        let mut targets = Vec::new();
        positions().for_each(|position| args[position].visit(&mut |place| targets.push(place)));
        if !matches!(schema.rule, Rule::Restride(_)) {
            targets.iter().try_for_each(|target| self.check_writable(target))?;
            let mut operands = Vec::new();
            args.iter()
                .filter(|_| !targets.is_empty())
                .for_each(|arg| arg.visit(&mut |place| operands.push(place)));
            targets.iter().try_for_each(|target| self.check_overlap(target, &operands))?;
        }

        let (rule, layouts) = self.choose_rule(py, schema, &args)?;
        self.check_cast(schema, &args, &layouts)?;
        let places = match (rule, &args[..]) {
            (Rule::Table(operator), _) if operator.is_view() => {
                return self.views(schema, args, objects, layouts);
            }
            (Rule::Table(operator), _) => {
                self.builder.call(operator.foreign(&metas(&args)), &args, layouts)
            }
            (Rule::Attention(operator), [Arg::Tensor(query), Arg::Tensor(key), ..]) => {
                let places = self.call(operator, &args)?;
                return self.attention_results(py, places, [query, key]);
            }
            (Rule::Mirror(reading), [Arg::Tensor(of)]) => {
                let place = self.mirrors.view(
                    &mut self.builder,
                    &self.symbols.lock().shapes,
                    reading,
                    of,
                )?;
                let viewing = self.viewing(schema, args.clone(), objects)?;
                return self.make(py, place, Some((viewing, 0)));
            }
            (Rule::Store(operator), _) => {
                let inputs =
                    schema.parameters.iter().take_while(|parameter| !parameter.is_out).count();
                self.check_write_is_cheap(operator, &args[..inputs], &targets)?;
                let results = self.call(operator, &args[..inputs])?;
                self.store(&targets, &results, inputs < args.len())?;
                Vec::new()
            }
            (Rule::Restride(operator), _) => {
                return self.restride(objects.get_item(0)?, self.infer(operator, &args)?);
            }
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
                let copy = self.builder.call(
                    clone,
                    &[constant.clone(), Arg::None],
                    vec![Some(place.meta.clone())],
                );
                return self.results(py, schema, copy, Vec::new());
            }
            // A Graph would give the operator copies of all the tensors, as for a fused optimizer.
            (Rule::Probe, _)
                if self.device() != Device::CPU
                    && positions().any(|position| matches!(args[position], Arg::List(_))) =>
            {
                return Err(refuse("it writes to lists of tensors"));
            }
            (Rule::Probe, _) => {
                let layouts = self.probe(py, schema, &metas(&args))?;
                if schema.returns.contains(&Returned::View) {
                    return self.views(schema, args, objects, layouts);
                }
                let effect = schema.is_random.then_some(Effect::Random);
                let foreign = Foreign {
                    name: schema.name.clone(),
                    writes: positions().collect(),
                    effect,
                    may_fail: true,
                };
                self.builder.call(foreign, &args, layouts)
            }
            (Rule::Custom, _) => {
                let kwargs = kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
                let invocation = Invocation {
                    overload: schema.overload.bind(py).clone(),
                    args: objects.clone(),
                    kwargs,
                };
                self.custom(schema, &invocation, &args, positions().collect())?
            }
            // A Program waits for its own collectives where it first needs their results.
            (Rule::Wait, [Arg::Tensor(place)])
                if self.builder.input_of(place.storage).is_none() =>
            {
                return objects.get_item(0);
            }
            (Rule::Wait, _) => {
                return Err(refuse("it waits for a collective from outside the graph"));
            }
            _ => return Err(refuse("its arguments have an unexpected form")),
        };
        self.absorb(&schema.name, &args, &places);
        let written =
            positions().filter_map(|position| schema.given(position, objects, kwargs).transpose());
        self.results(py, schema, places, written.collect::<PyResult<_>>()?)
    }

    /// Keeps track of [`Self::absorbing_zeros`], and replaces the results that they absorb.
    fn absorb(&mut self, name: &str, args: &[Arg<Place>], results: &[Option<Place>]) {
        let is_zero = |arg: &Arg<Place>| matches!(arg, Arg::Tensor(it) if self.absorbing_zeros.contains(&it.storage));
        let gives_zeros = match name {
            "aten::_efficientzerotensor" => true,
            "aten::mul.Tensor" => args.iter().any(is_zero),
            "aten::div.Tensor" => is_zero(&args[0]),
            _ => false,
        };
        if let (true, [Some(result)]) = (gives_zeros, results) {
            let zero = self.scalar(Arg::Int(Size::ZERO), result.meta.dtype);
            self.builder.assign(result, &zero);
            self.absorbing_zeros.insert(result.storage);
        }
    }

    fn custom(
        &mut self,
        schema: &Schema,
        invocation: &Invocation<'_>,
        args: &[Arg<Place>],
        writes: SmallVec<[usize; 2]>,
    ) -> PyResult<Vec<Option<Place>>> {
        // A custom operator writes to copies of its arguments. Copying an input such as a cache
        // would cost too much, and copies would not alias each other as in eager.
        for &position in &writes {
            let Arg::Tensor(target) = &args[position] else {
                return Err(refuse("it writes to a list or to nothing"));
            };
            let mut sharers = 0;
            args.iter().for_each(|arg| {
                arg.visit(&mut |it| sharers += usize::from(it.storage == target.storage))
            });
            if sharers > 1 || self.builder.input_of(target.storage).is_some() {
                return Err(refuse(
                    "it writes to a tensor from outside the graph, or to one that it gets twice",
                ));
            }
            // A Triton kernel takes only an address, from which it may reach all of the storage.
            let storage = self.builder.layout(target.storage);
            let is_whole = target.meta.is_dense() && target.meta.numel() == storage.span();
            if schema.name.starts_with("firesteel::launch_") && !is_whole {
                return Err(refuse("it writes through a pointer into a larger tensor"));
            }
        }
        let layouts = if schema.returns.contains(&Returned::Fresh) {
            invocation.predict(&self.symbols)?
        } else {
            vec![]
        };
        // Any custom kernel may draw random numbers, so in a forward it stays in order with the
        // other random operators.
        let effect = match op_info::is_ordered(&invocation.overload)? {
            true => Some(Effect::Ordered),
            false => (schema.is_random || !self.in_backward).then_some(Effect::Random),
        };
        let foreign =
            Foreign { name: schema.name.clone(), writes, effect, may_fail: !self.in_backward };
        Ok(self.builder.call(foreign, args, layouts.into_iter().map(Some).collect()))
    }

    /// Chooses the schema's rule if it covers these arguments, and otherwise a probe. For a table
    /// rule, also returns the results' layouts.
    fn choose_rule(
        &mut self,
        py: Python<'_>,
        schema: &Schema,
        args: &[Arg<Place>],
    ) -> PyResult<(Rule, Layouts)> {
        let rule = match schema.rule {
            Rule::Table(operator) => match self.infer(operator, args) {
                // Probe only when the default dtype is `float32`: decomposition asks the table's
                // rule again, and assumes that default.
                Err(error)
                    if is_refusal(py, &error)
                        && schema.can_be_probed
                        && !operator.is_view()
                        && self.default_dtype == DType::F32 =>
                {
                    Rule::Probe
                }
                layouts => return Ok((schema.rule, layouts?)),
            },
            Rule::Store(_)
                if schema.can_be_probed && firesteel_ops::is_complex(args, &|it| it.meta.dtype) =>
            {
                Rule::Probe
            }
            Rule::Expansion | Rule::GpuExpansion => Rule::Probe,
            rule => rule,
        };
        if matches!(rule, Rule::Probe | Rule::Mirror(_)) && !self.in_backward {
            if self.table_ops_only {
                return Err(refuse("the table has no rule for it"));
            }
            self.has_op_outside_table = true;
        }
        Ok((rule, Layouts::new()))
    }

    fn infer(&self, operator: &Operator, args: &[Arg<Place>]) -> PyResult<Layouts> {
        let shapes = &self.symbols.lock().shapes;
        let layouts = operator.infer_on(self.kernels(), shapes, &metas(args), self.default_dtype);
        layouts.map_err(|unsupported| refuse(unsupported.0))
    }

    fn call(&mut self, operator: &Operator, args: &[Arg<Place>]) -> PyResult<Vec<Option<Place>>> {
        let layouts = self.infer(operator, args)?;
        Ok(self.builder.call(operator.foreign(&metas(args)), args, layouts))
    }

    fn store(
        &mut self,
        targets: &[&Place],
        results: &[Option<Place>],
        is_out: bool,
    ) -> PyResult<()> {
        if targets.len() != results.len() {
            return Err(refuse("it writes more or fewer tensors than it computes"));
        }
        for (target, result) in targets.iter().zip(results.iter().flatten()) {
            // An `out` of another dtype can change the dtype in which eager computes.
            if result.meta.rank() != target.meta.rank()
                || is_out && result.meta.dtype != target.meta.dtype
            {
                return Err(refuse("it resizes or casts to its out argument"));
            }
            self.check_broadcast(&result.meta, &target.meta)?;
            self.check_broadcast(&target.meta, &result.meta)?;
            self.builder.assign(target, result);
        }
        Ok(())
    }

    /// Refuses an indexed write of a few elements to a large input, unless it becomes a scatter to
    /// dense memory. The functional form of the operator would copy the whole input.
    fn check_write_is_cheap(
        &self,
        operator: &Operator,
        args: &[Arg<Place>],
        targets: &[&Place],
    ) -> PyResult<()> {
        const LARGE_BYTES: i64 = 1 << 20;
        let ([target], [Arg::Tensor(first), others @ ..]) = (targets, args) else { return Ok(()) };
        let shapes = &self.symbols.lock().shapes;
        let bytes = target.meta.bytes(shapes);
        let Some(position) = self.builder.input_of(target.storage) else { return Ok(()) };
        if *target != first || bytes < LARGE_BYTES {
            return Ok(());
        }
        let graph = &self.builder.graph;
        let has_gaps = !graph.meta(graph.inputs[position]).is_dense();
        let mut has_index = false;
        let mut read = 0;
        for arg in others {
            arg.visit(&mut |place| {
                has_index |= place.meta.dtype.is_integer() && place.meta.rank() > 0;
                read += place.meta.bytes(shapes);
            });
        }
        let args = metas(args);
        if has_index
            && 4 * read <= bytes
            && operator.may_fail(&args)
            && (has_gaps || !operator.scatters(shapes, &args, self.default_dtype))
        {
            return Err(refuse("eager writes a few elements where a graph would copy them all"));
        }
        Ok(())
    }

    /// On Arm, eager's integer for a `float64` that is out of range depends on whether its vector
    /// loop or its scalar loop takes the element. An exported model has no eager to leave that to.
    fn check_cast(&self, schema: &Schema, args: &[Arg<Place>], layouts: &Layouts) -> PyResult<()> {
        if !cfg!(target_arch = "aarch64") || self.is_for_export || self.device() != Device::CPU {
            return Ok(());
        }
        let (from, to) = match (&*schema.name, args, &layouts[..]) {
            ("aten::_to_copy", [Arg::Tensor(source), ..], [Some(result)]) => (source, result),
            ("aten::copy_" | "aten::copy", [Arg::Tensor(target), Arg::Tensor(source), _], _) => {
                (source, &target.meta)
            }
            _ => return Ok(()),
        };
        match (from.meta.dtype, to.dtype) {
            (DType::F64, DType::I8 | DType::I16 | DType::I32) => {
                Err(refuse("eager's loops on Arm disagree on this cast"))
            }
            _ => Ok(()),
        }
    }

    fn check_broadcast(&self, source: &TensorMeta, target: &TensorMeta) -> PyResult<()> {
        let shapes = &self.symbols.lock().shapes;
        let mut pairs = source.sizes.iter().rev().zip(target.sizes.iter().rev());
        let fits = source.rank() <= target.rank()
            && pairs.all(|(from, to)| shapes.eq(from, to) || from.is(1));
        if fits {
            Ok(())
        } else {
            Err(refuse("its result has other sizes than the tensor that it writes"))
        }
    }

    fn check_writable(&self, place: &Place) -> PyResult<()> {
        if self.mirrors.involves(place.storage) {
            return Err(refuse("it writes to memory that is viewed as other numbers"));
        } else if place.meta.dtype.is_complex() && self.builder.input_of(place.storage).is_some() {
            return Err(refuse("it writes to a complex input"));
        }
        let shapes = &self.symbols.lock().shapes;
        let repeats_elements = |meta: &TensorMeta| {
            let mut dimensions: Vec<_> =
                meta.strides.iter().zip(&meta.sizes).filter(|(_, size)| !size.is(1)).collect();
            dimensions.sort_by_key(|(stride, _)| shapes.hint(stride));
            let mut reach = Size::ZERO;
            dimensions.into_iter().any(|(stride, size)| {
                let repeats = shapes.le(stride, &reach);
                reach = &reach + stride * (size - 1);
                repeats
            })
        };
        let is_empty = place.meta.numel().is(0);
        match !is_empty
            && (repeats_elements(&place.meta)
                || repeats_elements(self.builder.layout(place.storage)))
        {
            true => Err(refuse("it writes to a tensor whose elements share memory")),
            false => Ok(()),
        }
    }

    /// Refuses a write whose dense target partly overlaps a dense operand, since eager raises for
    /// that. With symbolic bounds it can happen even though the recorded call succeeded.
    fn check_overlap(&self, target: &Place, operands: &[&Place]) -> PyResult<()> {
        let shapes = &self.symbols.lock().shapes;
        let is_dense = |meta: &TensorMeta| {
            shapes.eq(&meta.span(), &meta.numel()) && !shapes.eq(&meta.numel(), &Size::ZERO)
        };
        let ends_before =
            |a: &TensorMeta, b: &TensorMeta| shapes.le(&(&a.offset + a.span()), &b.offset);
        let is_fixed = |meta: &TensorMeta| {
            meta.offset.as_const().is_some() && meta.span().as_const().is_some()
        };
        let overlaps = |a: &TensorMeta, b: &TensorMeta| {
            // Constant bounds have already passed eager's own check.
            a != b
                && !(is_fixed(a) && is_fixed(b))
                && is_dense(a)
                && is_dense(b)
                && !ends_before(a, b)
                && !ends_before(b, a)
        };
        match operands
            .iter()
            .any(|it| it.storage == target.storage && overlaps(&it.meta, &target.meta))
        {
            true => Err(refuse("it writes to memory that one of its operands overlaps")),
            false => Ok(()),
        }
    }

    fn viewing(
        &mut self,
        schema: &Arc<Schema>,
        args: Vec<Arg<Place>>,
        objects: &Bound<'_, PyTuple>,
    ) -> PyResult<Arc<ViewCall>> {
        let parent = self.find(&objects.get_item(0)?)?;
        self.fakes[parent].keeps_layout = true;
        /// Limits the stack depth: PyTorch's view tracking and our output builder both recurse
        /// along a chain of views.
        const VIEW_DEPTH_LIMIT: usize = 200;
        if self.ancestry(parent).nth(VIEW_DEPTH_LIMIT).is_some() {
            return Err(refuse("it makes a view of too many views"));
        }
        Ok(Arc::new(ViewCall { schema: schema.clone(), args, parent, grad: shim::modes().grad }))
    }

    fn views<'py>(
        &mut self,
        schema: &Arc<Schema>,
        args: Vec<Arg<Place>>,
        objects: &Bound<'py, PyTuple>,
        layouts: Layouts,
    ) -> PyResult<Obj<'py>> {
        let py = objects.py();
        let viewing = self.viewing(schema, args, objects)?;
        let Place { storage, meta: TensorMeta { dtype, .. } } = self.fakes[viewing.parent].place;
        let mut views = Vec::with_capacity(layouts.len());
        for (position, meta) in layouts.into_iter().enumerate() {
            let meta = meta
                .filter(|meta| meta.dtype == dtype)
                .ok_or_else(|| refuse("it views another dtype"))?;
            if schema.name.starts_with("aten::as_strided") {
                let end = &meta.offset + meta.span();
                if !self.symbols.lock().shapes.le(&end, &self.builder.layout(storage).span()) {
                    return Err(refuse("it reaches outside its tensor"));
                }
            }
            views.push(self.make(
                py,
                Place { storage, meta },
                Some((viewing.clone(), position)),
            )?);
        }
        if schema.returns_list { views.into_bound_py_any(py) } else { pack(py, views) }
    }

    pub(super) fn restride<'py>(
        &mut self,
        object: Obj<'py>,
        layouts: Layouts,
    ) -> PyResult<Obj<'py>> {
        let fake = self.find(&object)?;
        let info = &mut self.fakes[fake];
        let may_change = !info.keeps_layout && private::base(&object)?.is_none();
        let meta = layouts.into_iter().flatten().find(|_| may_change);
        info.place.meta = meta.ok_or_else(|| {
            refuse("it changes the layout of an input, a view or a viewed tensor")
        })?;
        private::restride_fake(&object, self.symbols.layout(object.py(), &info.place.meta)?)?;
        Ok(object)
    }

    fn results<'py>(
        &mut self,
        py: Python<'py>,
        schema: &Schema,
        fresh: Vec<Option<Place>>,
        written: Vec<Obj<'py>>,
    ) -> PyResult<Obj<'py>> {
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
}

fn pack<'py>(py: Python<'py>, mut results: Vec<Obj<'py>>) -> PyResult<Obj<'py>> {
    match results.len() {
        0 => Ok(py.None().into_bound(py)),
        1 => Ok(results.remove(0)),
        _ => Ok(PyTuple::new(py, results)?.into_any()),
    }
}

fn metas(args: &[Arg<Place>]) -> Vec<Arg<TensorMeta>> {
    args.iter().map(|arg| arg.map(&mut |place| place.meta.clone())).collect()
}
