//! The [`Host`] of one run on a GPU. It launches kernels by calling CUDA's driver, with no Python
//! in between.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use firesteel_ir::Arg;
use firesteel_ir::machine::Threads;
use firesteel_ir::schedule::Buffer;
use firesteel_libtorch::shim::Tensor;
use firesteel_runtime::{Halt, Host, Launch, Layout, Operand};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::gpu::{self, Gpu};
use super::{Compiled, proof};

/// `cuLaunchKernel`: the function, three sizes of the grid and three of a block, the bytes of shared
/// memory, the stream, the address of each parameter, and options.
type LaunchKernel = unsafe extern "C" fn(
    usize,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    usize,
    *mut *mut c_void,
    *mut *mut c_void,
) -> c_int;

/// Triton gives each kernel two more pointers, to scratch memory that ours do not use.
const HIDDEN_PARAMETERS: [i64; 2] = [0; 2];

/// A Program's kernels, once the driver has them.
#[derive(FromPyObject)]
pub struct Loaded {
    /// The address of a [`LaunchKernel`].
    launcher: usize,
    functions: Vec<Function>,
}

#[derive(FromPyObject)]
struct Function {
    handle: usize,
    threads: c_uint,
    shared_bytes: c_uint,
}

pub struct DeviceHost<'a> {
    pub py: Python<'a>,
    pub compiled: &'a Compiled,
    pub gpu: &'a Gpu,
    pub loaded: &'a Loaded,
    pub stream: usize,
}

impl DeviceHost<'_> {
    fn start(&self, launch: &Launch<'_, Tensor>) -> Result<(), Halt<PyErr>> {
        let Function { handle, threads, shared_bytes } = self.loaded.functions[launch.index];
        let arrays = launch.arrays.iter().map(|&array| array as i64);
        let mut values: SmallVec<[i64; 32]> =
            arrays.chain(launch.sizes.iter().copied()).chain(HIDDEN_PARAMETERS).collect();
        let mut parameters: SmallVec<[*mut c_void; 32]> =
            values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        // The driver refuses a grid that is too large.
        let programs = c_uint::try_from(launch.programs).unwrap_or(c_uint::MAX);
        // SAFETY: the backend gave the address of a function of this type, and has checked that the
        // kernel takes no more parameters than these. Each has 64 bits.
        let status = unsafe {
            let call = std::mem::transmute::<usize, LaunchKernel>(self.loaded.launcher);
            let parameters = parameters.as_mut_ptr();
            let stream = self.stream;
            call(
                handle,
                programs,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters,
                null_mut(),
            )
        };
        if status == 0 {
            return Ok(());
        }
        // This raises, unless the interpreter has met a failed check. CUDA reports those later.
        self.gpu.backend.call_method1(self.py, "raise_for", (status,))?;
        Err(Halt::Check)
    }
}

impl Host for DeviceHost<'_> {
    type Tensor = Tensor;
    type Error = PyErr;

    fn threads(&self) -> &dyn Threads {
        self.compiled.threads()
    }

    fn data(&self, tensor: &Tensor) -> *mut u8 {
        self.compiled.data(tensor)
    }

    fn allocate(&self, _: Buffer, layout: &Layout) -> PyResult<Tensor> {
        gpu::allocate(self.compiled.device, layout)
    }

    fn arena(&self, _: usize) -> PyResult<Tensor> {
        unreachable!("a Program for a GPU has no arena")
    }

    fn call(
        &self,
        index: usize,
        args: &[Arg<Operand<'_, Tensor>>],
        symbols: &[i64],
        results: &[Option<Layout>],
    ) -> PyResult<Vec<Option<Tensor>>> {
        self.compiled.call(index, args, symbols, results)
    }

    fn wait(&self, tensor: &Tensor) -> PyResult<()> {
        self.compiled.wait(tensor)
    }

    fn launch(&self, launch: &Launch<'_, Tensor>) -> Result<(), Halt<PyErr>> {
        let kernel = &self.gpu.kernels[launch.index];
        if kernel.is_proved.load(Relaxed) {
            return self.start(launch);
        }
        let backend = self.gpu.backend.bind(self.py);
        match proof::check(backend, &kernel.definition, launch, || self.start(launch))? {
            None => kernel.is_proved.store(true, Relaxed),
            Some(fault) => {
                let name = &kernel.definition.code.name;
                self.gpu.give_up(self.py, &format!("the kernel {name} {fault}"));
            }
        }
        Ok(())
    }
}
