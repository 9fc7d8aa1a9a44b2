//! The results of CUDA's fused attention operators on fakes, where a shape rule is not enough.

use firesteel_capture::object::Obj;
use firesteel_capture::trace::{Device, Observed, Pattern};
use firesteel_passes::functional::Place;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::fake::Tracer;
use super::lowering::Lowering;
use super::symbolic::Number;

impl Tracer {
    /// The nine results of flash or cuDNN attention, from the four of its rule. The lengths are
    /// those of the operands, and the rest serve only nested tensors and debugging.
    pub(super) fn attention_results<'py>(
        &mut self,
        py: Python<'py>,
        places: Vec<Option<Place>>,
        operands: [&Place; 2],
    ) -> PyResult<Obj<'py>> {
        let none = || py.None().into_bound(py);
        let fakes =
            places.into_iter().map(|it| it.map_or(Ok(none()), |it| self.make(py, it, None)));
        let mut results: Vec<_> = fakes.collect::<PyResult<_>>()?;
        let [queries, keys] = operands
            .map(|place| self.symbols.to_python(py, &Number::Int(place.meta.sizes[2].clone())));
        results.splice(2..2, [none(), none(), queries?, keys?]);
        results.push(none());
        Ok(PyTuple::new(py, results)?.into_any())
    }
}

impl<'py> Lowering<'_, '_, '_, 'py> {
    /// Gives the result of attention eager's strides along its dimensions of size 1, such as the one
    /// query in decoding. They reach no element, and depend on the path that the kernel has taken.
    pub fn adopt_idle_strides(&mut self, pattern: &Pattern, result: &Obj<'py>) -> PyResult<()> {
        let mut tracer = self.tracer.borrow_mut();
        let (Pattern::Bind(slot), Ok(place)) = (pattern, tracer.place(result)) else {
            return Ok(());
        };
        let Observed::Tensor(real) = self.example_values.observed(*slot) else { return Ok(()) };
        let mut meta = place.meta.clone();
        for ((size, stride), &real) in meta.sizes.iter().zip(&mut meta.strides).zip(&real.strides) {
            if size.is(1) && self.symbols.lock().shapes.hint(stride) != real {
                *stride = real.into();
            }
        }
        if real.device != Device::CPU && meta != place.meta {
            tracer.restride(result.clone(), vec![Some(meta)])?;
        }
        Ok(())
    }
}
