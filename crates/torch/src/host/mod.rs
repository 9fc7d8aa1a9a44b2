//! Runs Programs on PyTorch's tensors, threads and operators, by implementing the runtime's
//! [`Host`] trait for [`Compiled`].

mod arguments;
mod bernoulli;
pub mod effects;
mod gpu;
mod graphs;
mod launch;
mod proof;
mod recycle;
pub mod refusal;
pub mod tensors;
mod tune;
mod watch;

use firesteel_compiler::Emitted;
use firesteel_ir::{Shapes, TensorMeta};
use firesteel_matrix::Routine;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use arguments::{dtype_from_object, dtype_object, place, to_python};
use firesteel_capture::trace::{Device, Objects};
use firesteel_capture::{counters, panic_as_error};
use firesteel_ir::events::CompileId;
use firesteel_ir::machine::Threads;
use firesteel_ir::schedule::Buffer;
use firesteel_ir::{Arg, Condition, DType, Fault};
use firesteel_runtime::{Halt, Host, Layout, Operand, Program, RunInput};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList, PyTuple};
pub use recycle::release_memory;
use smallvec::SmallVec;

use self::arguments::Operator;
use self::gpu::Gpu;
pub use self::gpu::backend;
use self::recycle::Recycler;
use self::watch::Watch;
use firesteel_libtorch::private;
use firesteel_libtorch::shim::{self, Pool, Tensor, TensorRef};

/// From this many inputs on, it pays to prefetch them and to release them all at once.
const MANY_INPUTS: usize = 32;

/// How matrix work is shared between our own routines and ATen.
#[derive(Clone, Copy)]
pub enum Routines {
    Never,
    ByRule,
    ByTiming,
}

impl Routines {
    /// Our own routine for a call, if that is to be used.
    pub fn find(
        self,
        py: Python<'_>,
        name: &str,
        args: &[Arg<TensorMeta>],
        results: &[Option<TensorMeta>],
        shapes: &Shapes,
    ) -> Option<Box<dyn Routine>> {
        match self {
            Routines::Never => None,
            Routines::ByRule => firesteel_matrix::find(name, args, results, shapes),
            Routines::ByTiming => tune::faster_routine(py, name, args, results, shapes),
        }
    }
}

/// A callback that sees the inputs and symbols of each run before it starts.
pub type Inspector =
    Box<dyn for<'py> Fn(Python<'py>, &[Bound<'py, PyAny>], &[i64]) -> PyResult<()> + Send + Sync>;

/// A Program, with the operators that it calls.
pub struct Compiled {
    program: Program,
    operators: Vec<Operator>,
    device: Device,
    /// `None` where the kernels are machine code for the CPU.
    gpu: Option<Box<Gpu>>,
    memory: Recycler,
    id: CompileId,
    logged_runs: AtomicU64,
    pub inspector: Option<Inspector>,
}

impl Compiled {
    /// Triton's kernels take a while to compile: see [`Self::is_ready`].
    pub fn new(
        py: Python<'_>,
        emitted: Emitted,
        device: Device,
        cuda_graphs: bool,
    ) -> Result<Self, Fault> {
        let Emitted { program, new_kernels, gpu } = emitted;
        let gpu =
            gpu.map(|needs| Gpu::new(py, device, needs, cuda_graphs).map(Box::new)).transpose()?;
        let operators = program.foreign_operators().map(|op| Operator::find(py, &op.name, device));
        let operators: Vec<_> =
            operators.collect::<PyResult<_>>().map_err(|error| Fault(error.to_string()))?;
        counters::KERNELS.add(new_kernels);
        counters::ATEN_STEPS.add(operators.len());
        Ok(Compiled {
            program,
            operators,
            device,
            gpu,
            memory: Recycler::default(),
            id: CompileId::current(),
            logged_runs: 0.into(),
            inspector: None,
        })
    }

    /// Whether the Program should run now. If not, the caller runs eagerly this time. The usual
    /// cause is that Triton's kernels are still compiling.
    pub fn is_ready(&self, py: Python<'_>) -> PyResult<bool> {
        self.gpu.as_ref().map_or(Ok(true), |gpu| gpu.is_ready(py))
    }

    /// See [`Program::last_writer`].
    pub fn last_writer(&self, position: usize) -> Option<String> {
        self.program.last_writer(position)
    }

    /// What the symbols of a run must satisfy.
    pub fn conditions(&self) -> &[Condition] {
        self.program.conditions()
    }

    /// Runs the Program, and returns the Schedule's outputs. Each input is dropped after its last
    /// use. The versions of written inputs are not advanced, and no output requires a gradient.
    ///
    /// # Safety
    /// Each input is a plain tensor with its buffer's layout under `symbols`, or a Python float for
    /// an `F64` buffer of no dimensions, and [`Self::conditions`] hold.
    pub unsafe fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: impl IntoIterator<Item = Bound<'py, PyAny>>,
        symbols: &[i64],
    ) -> Result<Objects<'py>, RunError> {
        let Some(inspector) = &self.inspector else {
            // SAFETY: the caller's promise.
            return panic_as_error(|| unsafe { self.execute(py, inputs, symbols) })
                .map_err(RunError::TooLate)?;
        };
        let inputs: Vec<_> = inputs.into_iter().collect();
        inspector(py, &inputs, symbols)?;
        // SAFETY: as above.
        panic_as_error(|| unsafe { self.execute(py, inputs, symbols) })
            .map_err(RunError::TooLate)?
    }

    unsafe fn execute<'py>(
        &self,
        py: Python<'py>,
        inputs: impl IntoIterator<Item = Bound<'py, PyAny>>,
        symbols: &[i64],
    ) -> Result<Objects<'py>, RunError> {
        let mut parameters = Vec::new();
        let objects: Objects = inputs.into_iter().collect();
        let are_many = objects.len() >= MANY_INPUTS;
        if are_many {
            prefetch_tensors(&objects);
        }
        let mut lenders = Vec::with_capacity(if are_many { objects.len() } else { 0 });
        let hold = |input: Bound<'py, PyAny>| {
            parameters.extend(self.gpu.as_ref().map(|_| TensorRef::is_parameter(&input)));
            let Some(tensor) = TensorRef::of(&input) else {
                return Ok(RunInput::Number(input.cast::<PyFloat>()?.value()));
            };
            check_memory(tensor, self.device)?;
            // SAFETY: the object is live.
            let has_other_owners = unsafe { pyo3::ffi::Py_REFCNT(input.as_ptr()) } > 1;
            let tensor = tensor.share()?;
            // To drop such an input early would free nothing, and would wait for the GIL. A CUDA
            // graph may keep its inputs.
            if !are_many || !has_other_owners || self.gpu.is_some() {
                return Ok(RunInput::Tensor(tensor));
            }
            // SAFETY: `lenders` keeps the tensor until the run's references are gone.
            let lent = unsafe { tensor.lend() };
            lenders.push(tensor);
            Ok(RunInput::Tensor(lent))
        };
        let inputs: SmallVec<[_; 8]> = objects.into_iter().map(hold).collect::<PyResult<_>>()?;
        let binding = self.program.bind(symbols);
        let mut watch = Watch::new(&self.program, || self.logged_runs.fetch_add(1, Relaxed));
        let outputs = if let Some(gpu) = &self.gpu {
            let inputs = inputs.into_iter().zip(parameters);
            // SAFETY: the caller vouches for the layouts, and `check_memory` for the memory behind them.
            unsafe { gpu.run(py, self, &binding, inputs, watch.as_mut().map(|watch| watch as _)) }
        } else {
            // SAFETY: as above.
            let run = || unsafe {
                self.program.run(self, &binding, inputs, watch.as_mut().map(|watch| watch as _))
            };
            if binding.is_long() { py.detach(run) } else { run() }
        };
        if let Some(watch) = watch {
            let _scope = self.id.enter();
            watch.log(&binding);
        }
        lenders.iter().for_each(|it| it.get().prefetch());
        let outputs = outputs.map_err(|halt| match halt {
            Halt::Check => {
                PyRuntimeError::new_err("an index is out of range, or an integer divisor is zero")
                    .into()
            }
            Halt::Host(error) => RunError::Clean(error),
            Halt::TooLate(error) => RunError::TooLate(error),
        })?;
        outputs.iter().map(|tensor| tensor.get().to_python(py).map_err(RunError::TooLate)).collect()
    }
}

/// Why a run gave no outputs.
pub enum RunError {
    /// No input has been written. Eager is expected to raise too.
    Clean(PyErr),
    /// Inputs may have been written, since memory ran out or our own code failed.
    TooLate(PyErr),
}

impl From<PyErr> for RunError {
    fn from(error: PyErr) -> Self {
        RunError::Clean(error)
    }
}

impl From<RunError> for PyErr {
    fn from((RunError::Clean(error) | RunError::TooLate(error)): RunError) -> Self {
        error
    }
}

/// The last run of a model has evicted its tensors' metadata from the caches. Each pass here
/// prefetches what the next one reads, so that the misses overlap.
fn prefetch_tensors(objects: &[Bound<'_, PyAny>]) {
    objects.iter().filter_map(TensorRef::of).for_each(TensorRef::prefetch);
    objects.iter().filter_map(TensorRef::of).for_each(TensorRef::prefetch_storage);
}

/// Checks the device and the storage size of an input.
fn check_memory(tensor: TensorRef<'_>, device: Device) -> PyResult<()> {
    if tensor.device() != device {
        return Err(PyRuntimeError::new_err(
            "a tensor is on another device than the code was compiled for",
        ));
    }
    // Sharded training shrinks a storage while tensors still refer to it.
    let bytes = tensor.dtype().map_or(0, DType::bytes) as i64;
    let span = firesteel_runtime::span(tensor.sizes(), tensor.strides());
    if span > 0 && (tensor.offset() + span) * bytes > tensor.storage_bytes() {
        return Err(PyRuntimeError::new_err("a tensor's storage is too small for its elements"));
    }
    Ok(())
}

impl Host for Compiled {
    type Tensor = Tensor;
    type Error = PyErr;

    fn threads(&self) -> &dyn Threads {
        &Pool
    }

    fn run_together<R>(&self, steps: impl FnOnce(&dyn Threads) -> R) -> R {
        firesteel_runtime::Team::gather(&Pool, |team| steps(team))
    }

    fn data(&self, tensor: &Tensor) -> *mut u8 {
        tensor.get().data()
    }

    fn allocate(&self, buffer: Buffer, layout: &Layout) -> PyResult<Tensor> {
        self.memory.allocate(buffer, layout)
    }

    fn arena(&self, bytes: usize) -> PyResult<Tensor> {
        self.memory.arena(bytes)
    }

    fn wait(&self, tensor: &Tensor) -> PyResult<()> {
        Python::attach(|py| wait_for_collective(py, tensor.get()))
    }

    fn call(
        &self,
        index: usize,
        args: &[Arg<Operand<'_, Tensor>>],
        symbols: &[i64],
        layouts: &[Option<Layout>],
    ) -> PyResult<Vec<Option<Tensor>>> {
        Python::attach(|py| {
            shim::below_autograd(|| {
                let draws_mask =
                    self.device == Device::CPU && self.operators[index].name == bernoulli::OPERATOR;
                if draws_mask && bernoulli::draw(py, args)? {
                    return Ok(Vec::new());
                }
                let mut results = Vec::new();
                flatten(self.operators[index].call(py, args, symbols)?, &mut results);
                let mut borrowed = SmallVec::<[usize; 8]>::new();
                for arg in args {
                    arg.visit(&mut |operand| {
                        borrowed.extend(operand.owner.map(|owner| owner.get().storage()))
                    });
                }
                let mut results = results.iter().map(TensorRef::of);
                let mut next = |layout: &Option<Layout>| {
                    let (result, Some(layout)) = (results.next().flatten(), layout) else {
                        return Ok(None);
                    };
                    let result = result.filter(|t| {
                        t.dtype() == Some(layout.dtype) && t.sizes() == &layout.sizes[..]
                    });
                    let result = result.filter(|tensor| tensor.device() == self.device);
                    let result =
                        result.ok_or_else(|| self.operators[index].unexpected_result(layout))?;
                    let is_misplaced = self.gpu.is_some() && !gpu::is_aligned(result);
                    let is_copied = borrowed.contains(&result.storage())
                        || is_misplaced
                        || !has_layout(result, layout);
                    if is_copied && self.operators[index].is_collective {
                        wait_for_collective(py, result)?;
                    }
                    let tensor = if is_copied {
                        copy(result, layout)?
                    } else {
                        result.window(&layout.sizes, &layout.strides, 0)?
                    };
                    borrowed.push(result.storage());
                    Ok(Some(tensor))
                };
                layouts.iter().map(&mut next).collect()
            })
        })
    }
}

fn flatten<'py>(result: Bound<'py, PyAny>, leaves: &mut Vec<Bound<'py, PyAny>>) {
    if let Ok(items) = result.cast::<PyTuple>() {
        items.iter().for_each(|item| flatten(item, leaves));
    } else if let Ok(items) = result.cast::<PyList>() {
        items.iter().for_each(|item| flatten(item, leaves));
    } else {
        leaves.push(result);
    }
}

fn wait_for_collective(py: Python<'_>, tensor: TensorRef<'_>) -> PyResult<()> {
    let wait = private::operator(py, "_c10d_functional::wait_tensor")?;
    shim::below_autograd(|| wait.call1((tensor.to_python(py)?,)).map(drop))
}

/// Whether an operator's result has the layout that later steps were compiled for.
fn has_layout(result: TensorRef<'_>, layout: &Layout) -> bool {
    let mut dimensions = layout.sizes.iter().zip(&layout.strides).zip(result.strides());
    dimensions.all(|((size, wanted), found)| *size <= 1 || wanted == found) && result.offset() == 0
}

fn copy(result: TensorRef<'_>, layout: &Layout) -> PyResult<Tensor> {
    let copy = Tensor::empty_on(result.device(), layout.dtype, &layout.sizes, &layout.strides)?;
    copy.get().copy_from(result)?;
    Ok(copy)
}
