//! PyTorch's thread pool, and its thread-local state: grad mode, autocast, dispatch keys and the
//! stacks of modes.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use firesteel_capture::trace::Modes;
use firesteel_ir::DType;
use firesteel_ir::machine::Threads;
use pyo3::prelude::*;

use super::symbols::{Getter, Libraries, Mangled, ask_python};
use super::{Finally, Torch, dtype_in_python, dtype_of, local_keys, torch};
use crate::device::KINDS;

/// PyTorch's intra-op thread pool. With each of its back ends, the calling thread runs the first task.
pub struct Pool;

impl Pool {
    /// Stops the calling thread's OpenMP workers, which the next parallel loop restarts. Call it
    /// before a fork: the child would lack the workers, and its next loop would wait for them for
    /// ever. Our kernels start workers even at sizes where eager's do not.
    pub fn stop_workers() {
        const SOFT_PAUSE: i32 = 1;
        // SAFETY: the signature is that of the OpenMP standard, by which it does nothing inside a
        // parallel region.
        let pause: Option<extern "C" fn(i32) -> i32> =
            unsafe { torch().libraries.c_function("omp_pause_resource_all") };
        if let Some(pause) = pause {
            pause(SOFT_PAUSE);
        }
    }
}

impl Threads for Pool {
    fn count(&self) -> usize {
        fetch!(torch_get_num_threads() or 1).unwrap_or(1) as usize
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        // A panic that unwound into PyTorch's C++ would end the process, so it is caught and
        // resumed on the calling thread.
        let panic = Mutex::new(None);
        let mut task: &(dyn Fn(usize) + Sync) = &|index| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
        };
        extern "C" fn range(begin: i64, end: i64, task: *mut c_void) {
            // SAFETY: `task` is the reference below, which outlives the parallel region.
            (begin as usize..end as usize)
                .for_each(unsafe { *task.cast::<&(dyn Fn(usize) + Sync)>() });
        }
        // SAFETY: the call returns only when every range is done.
        unsafe {
            (torch().call.torch_parallel_for)(0, tasks as i64, 1, range, (&raw mut task).cast())
        };
        if let Ok(Some(payload)) = panic.into_inner() {
            resume_unwind(payload);
        }
    }
}

/// Defines the getters, each with its type, its attribute of `torch._C` and its mangled names.
macro_rules! thread_getters {
    ($($name:ident: fn($($arg:ty)?) -> $result:ty = $attribute:literal, $itanium:literal, $msvc:literal;)*) => {
        pub(super) struct ThreadGetters {
            $($name: Getter<extern "C" fn($($arg)?) -> $result>,)*
        }

        impl ThreadGetters {
            pub fn find(libraries: &Libraries, core: &Bound<'_, PyAny>) -> PyResult<Self> {
                // SAFETY: the signatures are those of PyTorch's headers.
                Ok(unsafe {
                    Self { $($name: Getter::find(libraries, Mangled { itanium: $itanium, msvc: $msvc }, core, $attribute)?,)* }
                })
            }
        }
    };
}

thread_getters! {
    inference_mode: fn() -> bool = "is_inference_mode_enabled",
        "_ZN3c1013InferenceMode10is_enabledEv",
        "?is_enabled@InferenceMode@c10@@SA_NXZ";
    default_dtype: fn() -> i8 = "get_default_dtype",
        "_ZN3c1031get_default_dtype_as_scalartypeEv",
        "?get_default_dtype_as_scalartype@c10@@YA?AW4ScalarType@1@XZ";
    dispatch_modes: fn() -> i64 = "_len_torch_dispatch_stack",
        "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv",
        "?stack_len@TorchDispatchModeTLS@impl@c10@@SA_JXZ";
    function_modes: fn() -> i64 = "_len_torch_function_stack",
        "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv",
        "?stack_len@PythonTorchFunctionTLS@impl@at@@SA_JXZ";
    profiler_enabled: fn() -> bool = "_autograd._profiler_enabled",
        "_ZN5torch8profiler4impl15profilerEnabledEv",
        "?profilerEnabled@impl@profiler@torch@@YA_NXZ";
    autocast_dtype: fn(i8) -> i8 = "get_autocast_dtype",
        "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE",
        "?get_autocast_dtype@autocast@at@@YA?AW4ScalarType@c10@@W4DeviceType@4@@Z";
}

impl ThreadGetters {
    fn default_dtype(&self) -> Option<DType> {
        match &self.default_dtype {
            Getter::Native(get) => dtype_of(get().into()),
            Getter::Python(get) => ask_python(|py| dtype_in_python(&get.bind(py).call0()?)),
        }
    }

    /// `kind` is a row of [`KINDS`].
    fn autocast_dtype(&self, (kind, name, _): (i8, &str, &str)) -> Option<DType> {
        match &self.autocast_dtype {
            Getter::Native(get) => dtype_of(get(kind).into()),
            Getter::Python(get) => ask_python(|py| dtype_in_python(&get.bind(py).call1((name,))?)),
        }
    }
}

/// Everything about the thread that can change what a torch call does. Guards compare it whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadSettings {
    pub modes: Modes,
    pub default_dtype: Option<DType>,
    pub dispatch_modes: i64,
    pub function_modes: i64,
    /// The included and excluded dispatch keys, which reveal autocast on any device, `torch.func`
    /// transforms and tracers. All zero by default.
    pub local_keys: [u64; 2],
}

impl ThreadSettings {
    pub fn now() -> Self {
        let getters = &torch().thread;
        ThreadSettings {
            modes: modes(),
            default_dtype: getters.default_dtype(),
            dispatch_modes: getters.dispatch_modes.get(),
            function_modes: getters.function_modes.get(),
            local_keys: local_keys::now(),
        }
    }
}

pub fn modes() -> Modes {
    let Torch { call, keys, thread, .. } = torch();
    let enabled = local_keys::now()[1] & keys.any_autocast;
    let autocast = |at: usize| {
        let kind = (enabled & keys.autocast[at] != 0).then_some(KINDS[at])?;
        Some((kind.0, thread.autocast_dtype(kind)?))
    };
    Modes {
        // SAFETY: it only reads the thread's own state.
        grad: unsafe { (call.aoti_torch_grad_mode_is_enabled)() },
        inference: thread.inference_mode.get(),
        autocast: autocast(0).map(|(_, dtype)| dtype),
        accelerator_autocast: if enabled == 0 { None } else { (1..KINDS.len()).find_map(autocast) },
    }
}

pub fn is_profiling() -> bool {
    torch().thread.profiler_enabled.get()
}

pub fn set_grad_mode(enabled: bool) {
    // SAFETY: it only sets the thread's own state.
    unsafe { (torch().call.aoti_torch_grad_mode_set_enabled)(enabled) }
}

/// Runs `f` with grad mode set to `enabled`.
pub fn with_grad<R>(enabled: bool, f: impl FnOnce() -> R) -> R {
    // SAFETY: it only reads the thread's own state.
    let before = unsafe { (torch().call.aoti_torch_grad_mode_is_enabled)() };
    let _restore = Finally(|| set_grad_mode(before));
    set_grad_mode(enabled);
    f()
}

/// Runs `f` with gradients and autocast off, as the operators of a Graph expect.
pub fn below_autograd<R>(f: impl FnOnce() -> R) -> R {
    local_keys::without_autocast(|| with_grad(false, f))
}
