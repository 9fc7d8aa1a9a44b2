//! Runs Programs whose kernels are Triton's. `firesteel._gpu` compiles and loads the kernels,
//! `launch` starts them, and `proof` checks each against ATen when it first runs.

use firesteel_compiler::{GpuKernel, GpuRequirements};
use firesteel_libtorch::helpers;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use firesteel_capture::counters;
use firesteel_capture::trace::Device;
use firesteel_gpu::ALIGNMENT;
use firesteel_ir::events::CompileId;
use firesteel_ir::{DType, Fault};
use firesteel_runtime::{Binding, Halt, Layout, RunInput, StepObserver};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use smallvec::SmallVec;

use super::graphs::Graphs;
use super::launch::{DeviceHost, Loaded};
use super::{Compiled, dtype_object};
use firesteel_capture::fall_back;
use firesteel_libtorch::device;
use firesteel_libtorch::shim::{Tensor, TensorRef};

pub type Outcome = Result<SmallVec<[Tensor; 4]>, Halt<PyErr>>;

/// The Python object that runs code on a device, or the reason why there is none.
pub fn backend(
    py: Python<'_>,
    device: Device,
    needs_triton: bool,
) -> PyResult<Result<Bound<'_, PyAny>, String>> {
    let found =
        helpers::gpu(py)?.call_method1("backend", (device::object(py, device)?, needs_triton))?;
    Ok(found.extract().map_or(Ok(found), Err))
}

/// A Program's Triton kernels and CUDA graphs.
pub struct Gpu {
    pub backend: Py<PyAny>,
    pub kernels: Vec<Kernel>,
    loaded: OnceLock<Loaded>,
    is_broken: AtomicBool,
    /// Some kernel's threads may store to one element in any order, so two runs may differ.
    has_races: bool,
    /// For each input, whether the Program writes to it.
    pub written: Vec<bool>,
    graphs: Option<Graphs>,
}

pub struct Kernel {
    pub definition: GpuKernel,
    /// The Python object that compiles it.
    binary: Py<PyAny>,
    /// Whether a launch has given ATen's results.
    pub is_proved: AtomicBool,
}

impl Gpu {
    /// Starts to compile the kernels.
    pub fn new(
        py: Python<'_>,
        device: Device,
        needs: GpuRequirements,
        wants_graphs: bool,
    ) -> Result<Self, Fault> {
        let fault = |error: PyErr| Fault(error.to_string());
        let backend =
            backend(py, device, !needs.kernels.is_empty()).map_err(fault)?.map_err(Fault)?;
        let mut kernels = Vec::new();
        let has_races = needs.kernels.iter().any(|kernel| kernel.code.has_races);
        for definition in needs.kernels {
            let code = &definition.code;
            tracing::debug!(target: "triton_code", "{}", code.source);
            let arguments =
                (&code.name, &code.source, &code.parameters, code.warps, CompileId::current().0);
            let (binary, is_new): (_, bool) = backend
                .call_method1("kernel", arguments)
                .and_then(|found| found.extract())
                .map_err(fault)?;
            counters::KERNELS.add(is_new.into());
            kernels.push(Kernel { definition, binary, is_proved: false.into() });
        }
        let graphs = wants_graphs
            .then(|| Graphs::new(&backend, needs.obstacle))
            .transpose()
            .map_err(fault)?;
        Ok(Gpu {
            backend: backend.unbind(),
            kernels,
            loaded: OnceLock::new(),
            is_broken: false.into(),
            has_races,
            written: needs.written,
            graphs: graphs.flatten(),
        })
    }

    pub fn is_ready(&self, py: Python<'_>) -> PyResult<bool> {
        let may_run = || {
            self.backend
                .bind(py)
                .call_method1(intern!(py, "may_run"), (self.has_races,))?
                .is_truthy()
        };
        if self.is_broken.load(Relaxed) || !may_run()? {
            return Ok(false);
        }
        self.load(py, false).or_else(|error| {
            if !error.is_instance_of::<pyo3::exceptions::PyException>(py) {
                return Err(error);
            }
            self.give_up(py, &format!("a Triton kernel cannot be used: {error}"));
            Ok(false)
        })
    }

    /// Leaves the Program's work to ATen from its next run on.
    pub fn give_up(&self, py: Python<'_>, reason: &str) {
        if !self.is_broken.swap(true, Relaxed) {
            fall_back(py, reason);
        }
    }

    fn load(&self, py: Python<'_>, wait: bool) -> PyResult<bool> {
        if self.loaded.get().is_none() {
            let binaries: Vec<_> = self.kernels.iter().map(|kernel| &kernel.binary).collect();
            let loaded = self.backend.bind(py).call_method1("load", (binaries, wait))?;
            if let Some(loaded) = loaded.extract()? {
                // Another thread may have been first, with the same result.
                _ = self.loaded.set(loaded);
            }
        }
        Ok(self.loaded.get().is_some())
    }

    /// Runs the Program, first waiting for any kernel that is still compiling. The flag beside each
    /// input says whether it is an `nn.Parameter`.
    ///
    /// # Safety
    /// As for [`Compiled::run`].
    pub unsafe fn run(
        &self,
        py: Python<'_>,
        compiled: &Compiled,
        binding: &Binding,
        inputs: impl IntoIterator<Item = (RunInput<Tensor>, bool)>,
        watcher: Option<&mut dyn StepObserver>,
    ) -> Outcome {
        self.load(py, true)?;
        within(&self.backend.bind(py).call_method0(intern!(py, "on_device"))?, || {
            let (inputs, parameters): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
            let inputs = upload_numbers(inputs, compiled.device)?;
            match self.graphs.as_ref().filter(|_| !self.is_broken.load(Relaxed)) {
                // SAFETY: the caller's promise.
                Some(graphs) => unsafe {
                    graphs.run(py, compiled, self, binding, inputs, &parameters)
                },
                // SAFETY: as above.
                None => unsafe { self.run_steps(py, compiled, binding, inputs, watcher) },
            }
        })
    }

    /// # Safety
    /// As for [`Compiled::run`].
    pub unsafe fn run_steps(
        &self,
        py: Python<'_>,
        compiled: &Compiled,
        binding: &Binding,
        mut inputs: Vec<Tensor>,
        watcher: Option<&mut dyn StepObserver>,
    ) -> Outcome {
        let mut returns = Vec::new();
        for (input, &is_written) in inputs.iter_mut().zip(&self.written) {
            if !is_aligned(input.get()) {
                let copy = duplicate(input.get())?;
                let original = std::mem::replace(input, copy);
                if is_written {
                    returns.push((original, input.get().share()?));
                }
            }
        }
        let loaded = self.loaded.get().expect("a run waits for its kernels");
        let stream = self.backend.bind(py).call_method0(intern!(py, "stream"))?.extract()?;
        let host = DeviceHost { py, compiled, gpu: self, loaded, stream };
        // SAFETY: the caller vouches for the layouts, which the copies have too.
        let outputs = unsafe {
            compiled.program.run(&host, binding, inputs.into_iter().map(RunInput::Tensor), watcher)
        }?;
        returns.iter().try_for_each(|(original, copy)| original.get().overwrite(copy.get()))?;
        Ok(outputs)
    }
}

/// Allocates from the device's own allocator. The C entry point does not say why it failed, so a
/// failed allocation is retried through Python, which raises the real error.
pub fn allocate(device: Device, Layout { dtype, sizes, strides }: &Layout) -> PyResult<Tensor> {
    let ask_python = |py: Python<'_>| {
        let options =
            [("dtype", dtype_object(py, *dtype)?), ("device", device::object(py, device)?)]
                .into_py_dict(py)?;
        let tensor = py.import("torch")?.call_method(
            "empty_strided",
            (&sizes[..], &strides[..]),
            Some(&options),
        )?;
        TensorRef::of(&tensor).expect("a factory gives a tensor").share()
    };
    Tensor::empty_on(device, *dtype, sizes, strides).or_else(|_| Python::attach(ask_python))
}

pub fn is_aligned(tensor: TensorRef<'_>) -> bool {
    (tensor.data() as usize).is_multiple_of(ALIGNMENT)
}

/// Sends all the Python floats to the device in one copy, which does not wait for work already
/// queued there.
fn upload_numbers(inputs: Vec<RunInput<Tensor>>, device: Device) -> PyResult<Vec<Tensor>> {
    const STEP: usize = ALIGNMENT / size_of::<f64>();
    let number = |input: &RunInput<_>| {
        if let RunInput::Number(number) = input { Some([*number; STEP]) } else { None }
    };
    let numbers: Vec<f64> = inputs.iter().filter_map(number).flatten().collect();
    let upload = || -> PyResult<_> {
        let sizes = [numbers.len() as i64];
        let here = Tensor::empty(DType::F64, &sizes, &[1])?;
        let there = Tensor::empty_on(device, DType::F64, &sizes, &[1])?;
        // SAFETY: `here` is fresh memory of the CPU, with room for the numbers.
        unsafe {
            here.get()
                .data()
                .cast::<f64>()
                .copy_from_nonoverlapping(numbers.as_ptr(), numbers.len())
        };
        // `here` may be freed at once: CUDA stages pageable memory before the call returns.
        there.get().send_from(here.get()).map(|()| there)
    };
    let there = (!numbers.is_empty()).then(upload).transpose()?;
    let mut offsets = (0..).step_by(STEP);
    let tensor = |input| match (input, &there) {
        (RunInput::Tensor(tensor), _) => Ok(tensor),
        (RunInput::Number(_), there) => there.as_ref().expect("there are numbers").get().window(
            &[],
            &[],
            offsets.next().unwrap_or(0),
        ),
    };
    inputs.into_iter().map(tensor).collect()
}

/// Fresh memory for a tensor with the same layout.
pub fn empty_like(tensor: TensorRef<'_>) -> PyResult<Tensor> {
    let dtype = tensor.dtype().expect("a Program's tensors have the IR's dtypes");
    allocate(
        tensor.device(),
        &Layout { dtype, sizes: tensor.sizes().into(), strides: tensor.strides().into() },
    )
}

fn duplicate(tensor: TensorRef<'_>) -> PyResult<Tensor> {
    let copy = empty_like(tensor)?;
    copy.get().overwrite(tensor).map(|()| copy)
}

/// Runs `f` inside a Python context manager.
pub fn within<R>(
    manager: &Bound<'_, PyAny>,
    f: impl FnOnce() -> Result<R, Halt<PyErr>>,
) -> Result<R, Halt<PyErr>> {
    let py = manager.py();
    manager.call_method0(intern!(py, "__enter__"))?;
    let result = catch_unwind(AssertUnwindSafe(f));
    let left = manager.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()));
    let result = result.unwrap_or_else(|panic| resume_unwind(panic));
    result.and_then(|result| Ok(left.map(|_| result)?))
}
