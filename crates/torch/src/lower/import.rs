//! Imports the values that a region takes from outside. A tensor becomes a fake, an integer a
//! symbol, and a float a Graph input, each with the entry checks that it needs.

use firesteel_capture::trace::{Observed, Slot, TensorFacts};
use firesteel_ir::{DType, Size, Sizes, TensorMeta};
use firesteel_passes::functional::Place;
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::checks::{Check, SYMBOL_LIMIT, SymbolSource};
use super::lowering::{Item, Lowering};
use super::symbolic::Number;
use super::wrapper::{Nested, Path, is_wrapper};
use crate::host::refusal::refuse;
use crate::replay::Replay;
use firesteel_capture::object::Obj;

/// An input of the Graph that comes from a slot.
pub struct Feed<'py> {
    pub slot: Slot,
    /// The attributes that lead to this tensor inside a wrapper subclass. Empty for any other
    /// input.
    pub path: Path,
    /// The position among the Graph's inputs.
    pub position: usize,
    /// `None` for a float.
    pub fake: Option<Obj<'py>>,
    pub requires_grad: bool,
}

/// Where a run finds an input of the Graph.
pub enum InputSource {
    Slot(Slot),
    /// A tensor subclass, in whose place the Graph takes a float that it ignores.
    Wrapper(Slot),
    Inner(Slot, Path),
    Constant(Py<PyAny>),
}

impl Feed<'_> {
    pub fn input(&self) -> InputSource {
        match &self.fake {
            Some(_) if !self.path.is_empty() => InputSource::Inner(self.slot, self.path.clone()),
            Some(fake) if is_wrapper(fake) => InputSource::Wrapper(self.slot),
            _ => InputSource::Slot(self.slot),
        }
    }
}

impl InputSource {
    pub fn fetch<'py>(&self, py: Python<'py>, replay: &Replay<'_, 'py>) -> PyResult<Obj<'py>> {
        match self {
            InputSource::Slot(slot) | InputSource::Wrapper(slot) => replay.get(*slot).cloned(),
            InputSource::Inner(slot, path) => {
                path.iter().try_fold(replay.get(*slot)?.clone(), |it, name| it.getattr(&**name))
            }
            InputSource::Constant(tensor) => Ok(tensor.bind(py).clone()),
        }
    }
}

impl<'py> Lowering<'_, '_, '_, 'py> {
    /// The fake or number that stands for a slot. A slot that is bound before the Graph runs is
    /// imported on first use.
    pub fn item(&mut self, slot: Slot) -> PyResult<Item<'py>> {
        if let Some(item) = &self.items[slot] {
            return Ok(item.clone());
        }
        let item = match (self.example_values.observed(slot), self.example_values.tensor(slot)) {
            (&Observed::Tensor(TensorFacts { requires_grad, .. }), Some(facts)) => {
                Item::Tensor(self.import_tensor(slot, &facts, requires_grad)?)
            }
            (&Observed::Float(example), _) => {
                self.checks.push(Check::Float(slot, None));
                Item::Number(Number::Varying(
                    self.import_float(slot, None, false),
                    Some((slot, example)),
                ))
            }
            (&Observed::Int(example), _) => {
                let is_small = (-SYMBOL_LIMIT..SYMBOL_LIMIT).contains(&example);
                let size = if is_small {
                    self.symbol(slot, SymbolSource::Value, example)
                } else {
                    example.into()
                };
                self.checks.push(Check::Int(slot, size.clone()));
                Item::Number(Number::Int(size))
            }
            (&Observed::Bool(value), _) => {
                self.checks.push(Check::Bool(slot, value));
                Item::Number(Number::Bool(value))
            }
            _ => return Err(refuse("it takes something other than a plain tensor or a number")),
        };
        self.imported.insert(slot);
        Ok(self.items[slot].insert(item).clone())
    }

    fn next_position(&self) -> usize {
        self.tracer.borrow().builder.graph.inputs.len()
    }

    fn import_float(&mut self, slot: Slot, fake: Option<Obj<'py>>, requires_grad: bool) -> Place {
        self.feeds.push(Feed {
            slot,
            path: Path::new(),
            position: self.next_position(),
            fake,
            requires_grad,
        });
        self.tracer.borrow_mut().builder.input(TensorMeta::contiguous(DType::F64, &[]))
    }

    fn import_tensor(
        &mut self,
        slot: Slot,
        facts: &Nested<TensorFacts>,
        requires_grad: bool,
    ) -> PyResult<Obj<'py>> {
        let py = self.py;
        let is_plain = matches!(facts, Nested::Plain(_));
        let meta = facts.map(&mut |facts| {
            if is_plain { self.import_layout(slot, facts) } else { fixed_layout(facts) }
        });
        let fake = meta.assemble(py, &mut |meta, path| {
            let position = self.next_position();
            let fake = self.tracer.borrow_mut().input(py, meta.clone())?;
            let requires_grad = requires_grad && is_plain;
            self.feeds.push(Feed {
                slot,
                path: path.clone(),
                position,
                fake: Some(fake.clone()),
                requires_grad,
            });
            Ok(fake)
        })?;
        if !is_plain {
            let position = self.next_position();
            self.tracer.borrow_mut().wrappers.insert(fake.as_ptr() as usize, position);
            self.import_float(slot, Some(fake.clone()), requires_grad);
        }
        if requires_grad {
            fake.setattr(intern!(py, "requires_grad"), true)?;
        }
        if self.example_values.start > 0 || self.varying[slot] != Some(0) || !is_plain {
            self.checks.push(Check::Tensor { slot, meta, requires_grad });
        }
        Ok(fake)
    }

    /// Sizes are symbols where the guards leave them free, or where they have changed since they
    /// were recorded.
    fn import_layout(&mut self, slot: Slot, facts: &TensorFacts) -> TensorMeta {
        let recorded =
            if let Observed::Tensor(recorded) = &self.trace.slots[slot] { recorded } else { facts };
        let free = self.varying[slot].unwrap_or(0);
        let mut meta = fixed_layout(facts);
        if free == 0 && (&recorded.sizes, &recorded.strides) == (&facts.sizes, &facts.strides) {
            return meta;
        }
        for (dim, &example) in facts.sizes.iter().enumerate() {
            if free >> dim & 1 == 1 || recorded.sizes.get(dim) != Some(&example) {
                meta.sizes[dim] = self.symbol(slot, SymbolSource::Size(dim), example);
            }
        }
        // Where possible, express a stride as the extent (size times stride) of an inner dimension,
        // instead of as a new symbol.
        let mut order: Vec<_> = (0..meta.rank()).rev().collect();
        order.sort_by_key(|&dim| facts.strides[dim]);
        let mut extents = FxHashMap::<i64, Size>::default();
        for dim in order {
            let size = facts.sizes[dim];
            let example = facts.strides[dim];
            match extents.get(&example) {
                Some(extent) => meta.strides[dim] = extent.clone(),
                None => meta.strides[dim] = self.symbol(slot, SymbolSource::Stride(dim), example),
            }
            if size > 1 && example > 0 {
                extents.insert(example * size, &meta.strides[dim] * &meta.sizes[dim]);
            }
        }
        meta
    }

    /// The symbolic size for an example value. Equal examples share a symbol (duck sizing), and 0
    /// and 1 are specialised. Export shares none, since it cannot compile again when sizes part.
    fn symbol(&mut self, slot: Slot, source: SymbolSource, example: i64) -> Size {
        if example == 0 || example == 1 {
            return example.into();
        }
        if self.is_for_export {
            self.by_example.clear();
        }
        let new = || {
            self.checks.push(Check::Symbol { slot, source, is_negative: example < 0 });
            self.symbols.lock().shapes.symbol(example, example > 0).into()
        };
        self.by_example.entry(example).or_insert_with(new).clone()
    }
}

fn fixed_layout(facts: &TensorFacts) -> TensorMeta {
    let sizes = |values: &[i64]| -> Sizes { values.iter().map(|&value| value.into()).collect() };
    let dtype = facts.dtype.expect("the eager replay gives only plain tensors");
    TensorMeta {
        dtype,
        sizes: sizes(&facts.sizes),
        strides: sizes(&facts.strides),
        offset: Size::ZERO,
    }
}
