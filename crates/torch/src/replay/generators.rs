//! Saves and restores the states of PyTorch's default random generators.

use firesteel_libtorch::shim::generator::with_engine;
use pyo3::intern;
use pyo3::prelude::*;

use firesteel_libtorch::device;
use firesteel_libtorch::private::cpu_generator;

pub struct GeneratorStates {
    cpu: Option<Py<PyAny>>,
    /// `None` unless an accelerator is in use.
    accelerators: Option<Py<PyAny>>,
}

impl GeneratorStates {
    pub fn save(py: Python<'_>) -> PyResult<Self> {
        let cpu = cpu_generator(py)?.call_method0(intern!(py, "get_state"))?;
        Ok(GeneratorStates { cpu: Some(cpu.unbind()), ..Self::of_accelerators(py)? })
    }

    pub fn of_accelerators(py: Python<'_>) -> PyResult<Self> {
        Ok(GeneratorStates { cpu: None, accelerators: device::generator_states(py)? })
    }

    /// The accelerators' states alone, if there are any.
    pub fn without_cpu(self) -> Option<Self> {
        self.accelerators.is_some().then_some(GeneratorStates { cpu: None, ..self })
    }

    pub fn restore(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(state) = &self.cpu {
            cpu_generator(py)?.call_method1(intern!(py, "set_state"), (state,))?;
        }
        self.accelerators
            .iter()
            .try_for_each(|states| device::set_generator_states(states.bind(py)))
    }
}

/// Gives a function that puts all the generators back as they are now.
#[pyfunction]
pub fn save_generators(py: Python<'_>) -> PyResult<Bound<'_, pyo3::types::PyCFunction>> {
    let states = GeneratorStates::save(py)?;
    pyo3::types::PyCFunction::new_closure(py, None, None, move |args, _| states.restore(args.py()))
}

/// A value that changes with each draw from the CPU's generator.
#[pyfunction]
pub fn generator_position(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let generator = cpu_generator(py)?;
    match with_engine(generator, |engine| (engine.seed, engine.left, engine.words[0]))? {
        Some(position) => Ok(position.into_pyobject(py)?.into_any()),
        None => generator.call_method0("get_state")?.call_method0("tolist"),
    }
}

/// The states of the accelerators' generators, by device. `None` if no accelerator is in use.
#[pyfunction]
pub fn accelerator_states(py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
    device::generator_states(py)
}
