//! PyTorch's C and C++ entry points, looked up at run time. They read tensor metadata and thread
//! state in nanoseconds, without going through Python.
//!
//! Most belong to the stable C shim (`aoti_torch_*`), and are required. For each C++ function and
//! field offset there is a slower way, which is taken if it is missing or fails its check.

/// Calls an entry point that returns its result through a final out-pointer. `None` on failure.
macro_rules! fetch {
    ($name:ident($($arg:expr),*) or $default:expr) => {{
        let mut result = $default;
        // SAFETY: every handle here is that of a live tensor, and every slice outlives the call.
        let status = unsafe { (torch().call.$name)($($arg,)* &raw mut result) };
        (status == 0).then_some(result)
    }};
}

mod accumulator;
pub mod flags;
pub mod generator;
mod local_keys;
mod offsets;
mod symbols;
mod tensor;
mod thread;
mod versions;

use std::ffi::c_void;
use std::sync::OnceLock;

use firesteel_ir::DType;
use pyo3::prelude::*;

pub use self::accumulator::may_have_node_hooks;
use self::local_keys::LocalKeys;
use self::offsets::{Offsets, Sample};
use self::symbols::Libraries;
use self::tensor::TensorFunctions;
pub use self::tensor::{Tensor, TensorRef, facts};
use self::thread::ThreadGetters;
pub use self::thread::{
    Pool, ThreadSettings, below_autograd, is_profiling, modes, set_grad_mode, with_grad,
};
pub use self::versions::share_versions;
use crate::device::KINDS;

/// A pointer to an `at::Tensor`, which is itself one pointer to a `TensorImpl`.
type Handle = *mut *mut u8;
type Status = i32;

macro_rules! entry_points {
    ($($name:ident $(= $symbol:literal)?: fn($($arg:ty),*) $(-> $result:ty)?;)*) => {
        struct EntryPoints {
            $($name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*
        }

        impl EntryPoints {
            fn find(libraries: &Libraries) -> PyResult<Self> {
                // SAFETY: the signatures are those of PyTorch's headers.
                Ok(unsafe { EntryPoints { $($name: libraries.required([$($symbol,)? stringify!($name)][0])?,)* } })
            }
        }
    };
}

entry_points! {
    aoti_torch_get_dim: fn(Handle, *mut i64) -> Status;
    aoti_torch_get_sizes: fn(Handle, *mut *const i64) -> Status;
    aoti_torch_get_strides: fn(Handle, *mut *const i64) -> Status;
    aoti_torch_get_storage_offset: fn(Handle, *mut i64) -> Status;
    aoti_torch_get_storage_size: fn(Handle, *mut i64) -> Status;
    aoti_torch_get_dtype: fn(Handle, *mut i32) -> Status;
    aoti_torch_get_device_type: fn(Handle, *mut i32) -> Status;
    aoti_torch_get_device_index: fn(Handle, *mut i32) -> Status;
    aoti_torch_get_data_ptr: fn(Handle, *mut *mut u8) -> Status;
    aoti_torch_empty_strided: fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> Status;
    reinterpret = "aoti_torch__reinterpret_tensor": fn(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> Status;
    alloc_from_pool = "aoti_torch__alloc_from_pool": fn(Handle, i64, i32, i64, *const i64, *const i64, *mut Handle) -> Status;
    aoti_torch_copy_: fn(Handle, Handle, i32) -> Status;
    aoti_torch_new_tensor_handle: fn(Handle, *mut Handle) -> Status;
    aoti_torch_delete_tensor_object: fn(Handle) -> Status;
    aoti_torch_grad_mode_is_enabled: fn() -> bool;
    aoti_torch_grad_mode_set_enabled: fn(bool);
    torch_parallel_for: fn(i64, i64, i64, extern "C" fn(i64, i64, *mut c_void), *mut c_void) -> Status;
    torch_get_num_threads: fn(*mut u32) -> Status;
}

/// `c10::ScalarType` for each of [`DType::ALL`].
const SCALAR_TYPES: [i32; 12] = [11, 0, 1, 2, 3, 4, 5, 15, 6, 7, 9, 10];

struct Torch {
    libraries: Libraries,
    call: EntryPoints,
    tensor: TensorFunctions,
    thread: ThreadGetters,
    local_keys: LocalKeys,
    flags: flags::Getters,
    tensor_type: Py<PyAny>,
    parameter_type: Py<PyAny>,
    offsets: Offsets,
    keys: Keys,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

fn torch() -> &'static Torch {
    TORCH.get().expect("nothing is compiled unless the shim has loaded")
}

/// Looks up the entry points and offsets. Fails only if there is no way at all to some fact.
pub(crate) fn load(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let core = module.getattr("_C")?;
    let libraries = Libraries::open(&core)?;
    let sample = Sample::new(module.py())?;
    let found = Torch {
        call: EntryPoints::find(&libraries)?,
        tensor: TensorFunctions::find(&libraries)?,
        thread: ThreadGetters::find(&libraries, &core)?,
        local_keys: LocalKeys::find(&libraries, &core)?,
        flags: flags::Getters::find(&libraries, &core),
        libraries,
        tensor_type: module.getattr("Tensor")?.unbind(),
        parameter_type: module.getattr("nn")?.getattr("Parameter")?.unbind(),
        offsets: Offsets::find(&sample)?,
        keys: Keys::find(&core, sample.keys, sample.inference_keys)?,
    };
    TORCH.get_or_init(|| found);
    Ok(())
}

/// The facts that are found in a slower way with this PyTorch.
pub fn slower_ways(py: Python<'_>) -> PyResult<Vec<String>> {
    // These two search for their offsets when they are first needed.
    generator::layout(py)?;
    accumulator::offsets(py);
    Ok(symbols::slower_ways())
}

/// Runs its closure when dropped. The user's call survives our panics, so the thread's state must
/// be restored after one too.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Sets of dispatch keys, as bits.
struct Keys {
    /// The keys of a plain tensor, and of one made in inference mode, both without `of_devices`.
    plain: [u64; 2],
    /// The keys in which plain tensors on different kinds of device differ.
    of_devices: u64,
    /// The autocast key for each of [`KINDS`]. `any_autocast` is their union.
    autocast: [u64; KINDS.len()],
    any_autocast: u64,
}

impl Keys {
    fn find(core: &Bound<'_, PyAny>, plain: u64, inference: u64) -> PyResult<Self> {
        let bits = |name: &str| -> PyResult<u64> {
            let key = core.call_method1("_parse_dispatch_key", (name,))?;
            if key.is_none() {
                return Ok(0);
            }
            core.call_method1("DispatchKeySet", (key,))?.call_method0("raw_repr")?.extract()
        };
        let mut autocast = [0; KINDS.len()];
        let mut in_any = 0;
        let mut in_all = u64::MAX;
        for ((.., name), autocast) in KINDS.iter().zip(&mut autocast) {
            let dense = bits(name)?;
            *autocast = bits(&format!("Autocast{name}"))?;
            in_any |= dense;
            in_all &= dense;
        }
        let any_autocast = autocast.iter().fold(0, |any, key| any | key);
        let of_devices = in_any & !in_all | any_autocast;
        Ok(Keys {
            plain: [plain, inference].map(|keys| keys & !of_devices),
            of_devices,
            autocast,
            any_autocast,
        })
    }
}

fn dtype_of(scalar_type: i32) -> Option<DType> {
    SCALAR_TYPES.iter().position(|known| *known == scalar_type).map(|position| DType::ALL[position])
}

/// The floating-point dtype that a `torch.dtype` object stands for.
fn dtype_in_python(object: &Bound<'_, PyAny>) -> PyResult<Option<DType>> {
    let module = object.py().import("torch")?;
    let floats = [
        ("float16", DType::F16),
        ("bfloat16", DType::BF16),
        ("float32", DType::F32),
        ("float64", DType::F64),
    ];
    let is_named = |name| module.getattr(name).is_ok_and(|it| it.is(object));
    Ok(floats.into_iter().find(|(name, _)| is_named(*name)).map(|(_, dtype)| dtype))
}
