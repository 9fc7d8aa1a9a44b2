//! A compiled function whose whole call is one step of a Trace.

use std::sync::{Arc, Mutex};

use firesteel_capture::counters;
use firesteel_capture::trace::*;
use firesteel_torch::private::shim;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyTuple};

#[pyclass(frozen, dict, module = "firesteel._core")]
pub struct Compiled {
    function: Py<PyAny>,
    backend: Arc<dyn Backend>,
    dynamic: bool,
    entries: Mutex<Vec<(String, Arc<dyn Executable>, bool)>>,
}

fn observe(object: &Bound<'_, PyAny>) -> Observed {
    match (shim::facts(object), object.cast::<PyFloat>(), object.extract()) {
        (Some(facts), ..) => Observed::Tensor(facts),
        (_, Ok(number), _) => Observed::Float(number.value()),
        (.., Ok(number)) => Observed::Int(number),
        _ => Observed::Object,
    }
}

#[pymethods]
impl Compiled {
    #[new]
    fn new(function: Py<PyAny>, backend: &crate::backend::Backend, _fullgraph: bool, dynamic: Option<bool>) -> Self {
        Compiled { function, backend: backend.0.clone(), dynamic: dynamic == Some(true), entries: Mutex::default() }
    }

    #[pyo3(signature = (*args))]
    fn __call__<'py>(&self, args: Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let (py, inputs): (_, Vec<_>) = (args.py(), args.iter().collect());
        let facts = inputs.iter().filter_map(shim::facts);
        let facts =
            facts.map(|f| (f.dtype, f.requires_grad, f.sizes.len(), (!self.dynamic).then_some((f.sizes, f.strides))));
        let key = format!("{:?}{:?}", facts.collect::<Vec<_>>(), shim::modes());
        let entry = self.entries.lock().unwrap().iter().find(|entry| entry.0 == key).cloned();
        if let Some((_, executable, many)) = entry {
            return match executable.run(py, &inputs) {
                Ok(outputs) => {
                    counters::COMPILED_RUNS.add(1);
                    if many { Ok(PyTuple::new(py, outputs)?.into_any()) } else { Ok(outputs[0].clone()) }
                }
                Err(Stop::Raised(error)) => Err(error),
                Err(_) => self.function.bind(py).call1(args),
            };
        }
        let mut trace = Trace::default();
        let mut versions = Vec::new();
        for (position, input) in inputs.iter().enumerate() {
            let slot = trace.slots.push(observe(input));
            let rank = shim::facts(input).map_or(0, |facts| facts.sizes.len());
            let varying = if self.dynamic { (1 << rank) - 1 } else { 0 };
            trace.inputs.push(Input { slot, name: format!("args[{position}]"), varying });
            versions.push(shim::TensorRef::of(input).and_then(|t| t.version()));
        }
        let result = self.function.bind(py).call1(args)?;
        let changed =
            |position: &usize| shim::TensorRef::of(&inputs[*position]).and_then(|t| t.version()) != versions[*position];
        let writes = (0..inputs.len()).filter(changed).map(|position| trace.inputs[position].slot).collect();
        let many = result.is_instance_of::<PyTuple>();
        let mut seen: Vec<_> = inputs.iter().cloned().zip(trace.slots.keys()).collect();
        let mut patterns = Vec::new();
        for item in if many { result.extract()? } else { vec![result.clone()] } {
            let known = seen.iter().find(|(object, _)| object.is(&item)).map(|(_, slot)| *slot);
            let slot = known.unwrap_or_else(|| trace.slots.push(observe(&item)));
            patterns.push(if known.is_some() { Pattern::Same(slot) } else { Pattern::Bind(slot) });
            seen.push((item, slot));
            trace.outputs.push(slot);
        }
        trace.steps.push(Step::Call(Call {
            callee: self.function.clone_ref(py),
            args: trace.inputs.iter().map(|input| Term::Slot(input.slot)).collect(),
            kwargs: Vec::new(),
            result: if many { Pattern::Items(patterns) } else { patterns.remove(0) },
            modes: shim::modes(),
            conduct: Conduct { writes, may_fail: true, random: true, ..Conduct::default() },
            origin: Default::default(),
        }));
        counters::CAPTURES.add(1);
        let executable = self.backend.prepare(py, Arc::new(trace));
        self.entries.lock().unwrap().push((key, executable.into(), many));
        Ok(result)
    }
}
