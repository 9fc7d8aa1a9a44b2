//! Keeps each region to one device. A call that mixes devices runs eagerly, between regions.
//!
//! A region for a GPU need not end at a call on the CPU's scalars, such as an optimizer's step
//! counters. No result of the region can reach that call, so it runs ahead, with the entry checks.

use firesteel_capture::trace::{Call, Device, Observed, Slot, TraceStep};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::checks::Check;
use super::compile::Options;
use super::fake::Tracer;
use super::lowering::{Lowering, argument_slots};
use super::schema::Schema;
use crate::host;
use crate::host::refusal::refuse;
use firesteel_libtorch::device;

impl Lowering<'_, '_, '_, '_> {
    pub fn options(&self) -> Options {
        Options { device: self.tracer.borrow().device(), ..self.options }
    }

    /// Has the call at `index` run ahead of the region if it can, and says whether it can.
    pub fn run_ahead(&mut self, index: usize, call: &Call) -> bool {
        let is_in_graph =
            |slot: &Slot| self.items[*slot].is_some() && !self.imported.contains(*slot);
        if !self.tracer.borrow().may_run_ahead
            || !self.is_on_host_scalars(call)
            || argument_slots(call).iter().any(is_in_graph)
            || !self.is_region_on_device(index)
        {
            return false;
        }
        self.check_decisions();
        self.checks.push(Check::Ahead { step: index, region: self.example_values.start });
        true
    }

    fn is_on_host_scalars(&self, call: &Call) -> bool {
        let mut slots = argument_slots(call);
        call.result.visit(&mut |slot| slots.push(slot));
        let observed = || slots.iter().map(|&slot| &self.trace.slots[slot]);
        let is_scalar = |observed: &Observed| match observed {
            Observed::Tensor(facts) => {
                facts.device == Device::CPU
                    && facts.dtype.is_some()
                    && facts.sizes.is_empty()
                    && !facts.requires_grad
            }
            other => *other != Observed::Object,
        };
        !call.effects.random
            && observed().any(|observed| matches!(observed, Observed::Tensor(_)))
            && observed().all(is_scalar)
    }

    /// Whether the region has chosen an accelerator, or else the next call that is not on the CPU's
    /// scalars will.
    fn is_region_on_device(&self, index: usize) -> bool {
        if let Some(device) = self.tracer.borrow().chosen_device {
            return device != Device::CPU;
        }
        let calls = self.trace.steps[index..].iter().filter_map(TraceStep::as_call);
        let mut slots =
            calls.filter(|call| !self.is_on_host_scalars(call)).flat_map(argument_slots);
        let device = slots.find_map(|slot| match &self.trace.slots[slot] {
            Observed::Tensor(facts) => Some(facts.device),
            _ => None,
        });
        device.is_some_and(|device| device != Device::CPU)
    }

    /// The first torch call of a region chooses its device.
    pub fn choose_device(&mut self, call: &Call) -> PyResult<()> {
        let mut slots = argument_slots(call);
        let mut devices = Vec::from_iter(self.tracer.borrow().chosen_device);
        call.result.visit(&mut |slot| slots.push(slot));
        for tensor in slots.into_iter().filter_map(|slot| self.example_values.tensor(slot)) {
            tensor.map(&mut |facts| devices.push(facts.device));
        }
        devices.dedup();
        let device = match devices[..] {
            [] => return Ok(()),
            [device] => device,
            _ => return Err(refuse("its tensors are on more than one device")),
        };
        let options = Options { device, ..self.options };
        if self.tracer.borrow().chosen_device.is_none() && options.is_for_gpu() {
            host::backend(self.py, device, options.native)?.map_err(refuse)?;
        }
        self.tracer.borrow_mut().chosen_device = Some(device);
        Ok(())
    }
}

impl Tracer {
    pub fn device(&self) -> Device {
        self.chosen_device.unwrap_or(Device::CPU)
    }

    /// The eager kernels that the region's operators must follow.
    pub fn kernels(&self) -> firesteel_ops::Device {
        match self.device() {
            Device::CPU => firesteel_ops::Device::Cpu,
            _ => firesteel_ops::Device::Cuda,
        }
    }

    /// Refuses an ATen call that asks for its result on another device than the region's.
    pub fn check_device(
        &self,
        schema: &Schema,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let Some(position) = schema.device_at else { return Ok(()) };
        let is_here = match schema.given(position, args, kwargs)?.filter(|name| !name.is_none()) {
            Some(name) => device::is_named(&name, self.device())?,
            None => self.device() == Device::CPU || args.iter().any(|arg| self.find(&arg).is_ok()),
        };
        if is_here { Ok(()) } else { Err(refuse("it makes a tensor on another device")) }
    }
}
