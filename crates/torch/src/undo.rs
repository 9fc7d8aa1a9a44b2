//! Takes back what a run did to the caller's tensors and to the generator, so that the segment can run again.

use pyo3::prelude::*;

use crate::private::lower::default_generator;
use crate::private::shim::{self, TensorRef};

#[derive(Default)]
pub struct UndoLog<'py> {
    /// Each written tensor, with its earlier elements and version.
    writes: Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>, Option<u32>)>,
    generator: Option<Bound<'py, PyAny>>,
    incomplete: bool,
}

impl<'py> UndoLog<'py> {
    pub fn before_write(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<()> {
        if !self.writes.iter().any(|(saved, ..)| saved.is(tensor)) {
            let elements = shim::below_autograd(|| tensor.call_method0("clone"))?;
            self.writes.push((tensor.clone(), elements, TensorRef::of(tensor).and_then(TensorRef::version)));
        }
        Ok(())
    }

    pub fn before_draw(&mut self, py: Python<'py>) -> PyResult<()> {
        if self.generator.is_none() {
            self.generator = Some(default_generator(py)?.call_method0("get_state")?);
        }
        Ok(())
    }

    /// Notes a write or a draw that was not saved, because nothing after it was expected to fail.
    pub fn give_up(&mut self) {
        self.incomplete = true;
    }

    /// False, with nothing changed, if the run has gone too far to be taken back.
    pub fn undo(&mut self) -> PyResult<bool> {
        if self.incomplete {
            return Ok(false);
        }
        for (tensor, elements, version) in self.writes.drain(..).rev() {
            match TensorRef::plain(&tensor).zip(TensorRef::plain(&elements)) {
                Some((tensor, elements)) => tensor.overwrite(elements)?,
                None => drop(shim::below_autograd(|| tensor.call_method1("copy_", (&elements,)))?),
            }
            if let Some((tensor, version)) = TensorRef::of(&tensor).zip(version) {
                tensor.set_version(version);
            }
        }
        if let Some(state) = self.generator.take() {
            default_generator(state.py())?.call_method1("set_state", (state,))?;
        }
        Ok(true)
    }
}
