//! PyTorch's C entry points, found at run time, and tensors seen through them in nanoseconds.
//!
//! Most are the stable C shim. The rest, and the few offsets that are read directly, are checked by [`load`].

use std::ffi::c_void;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use firesteel_capture::trace::{Device, Modes, TensorFacts};
use firesteel_ir::DType;
use firesteel_ir::machine::Threads;
use libloading::Library;
use pyo3::exceptions::{PyImportError, PyRuntimeError};
use pyo3::prelude::*;

use crate::device::{self, KINDS};

/// A pointer to an `at::Tensor`, which is itself one pointer to a `TensorImpl`.
type Handle = *mut *mut u8;
type Status = i32;

macro_rules! entry_points {
    ($($name:ident $(= $symbol:literal)?: fn($($arg:ty),*) $(-> $result:ty)?;)*) => {
        struct EntryPoints {
            $($name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*
        }

        impl EntryPoints {
            fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of PyTorch's headers.
                Ok(unsafe { EntryPoints { $($name: *library.get([$($symbol,)? stringify!($name)][0].as_bytes())?,)* } })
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
    wrap = "_Z16THPVariable_WrapRKN2at10TensorBaseE": fn(Handle) -> *mut pyo3::ffi::PyObject;
    requires_grad = "_ZNK3c1010TensorImpl13requires_gradEv": fn(*mut u8) -> bool;
    inference_mode = "_ZN3c1013InferenceMode10is_enabledEv": fn() -> bool;
    default_dtype = "_ZN3c1031get_default_dtype_as_scalartypeEv": fn() -> i8;
    dispatch_modes = "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv": fn() -> i64;
    function_modes = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv": fn() -> i64;
    profiler_enabled = "_ZN5torch8profiler4impl15profilerEnabledEv": fn() -> bool;
    autocast_dtype = "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE": fn(i8) -> i8;
}

// Byte offsets in `TensorImpl`, and in the objects that it points to.
const STORAGE_AT: usize = 16;
const AUTOGRAD_AT: usize = 24;
const VERSION_COUNTER_AT: usize = 40;
const VERSION_AT: usize = 16;
const TENSOR_IMPL_WORDS: usize = 24;
const AUTOGRAD_WORDS: usize = 18;

/// `c10::ScalarType` for each of [`DType::ALL`].
const SCALAR_TYPES: [i32; 12] = [11, 0, 1, 2, 3, 4, 5, 15, 6, 7, 9, 10];

struct Torch {
    library: Library,
    call: EntryPoints,
    tensor_type: Py<PyAny>,
    parameter_type: Py<PyAny>,
    /// Where a `TensorImpl` keeps its dispatch keys, in words.
    keys_at: usize,
    /// Where an `AutogradMeta` keeps a leaf's `requires_grad`, in bytes.
    requires_grad_at: Option<usize>,
    plain_keys: u64,
    inference_keys: u64,
    /// The keys in which plain tensors differ from one kind of device to another.
    device_keys: u64,
    /// For each of [`KINDS`], and for all of them.
    autocast_keys: [u64; KINDS.len()],
    any_autocast_key: u64,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

fn torch() -> &'static Torch {
    TORCH.get().expect("the extension module loads the shim when it is imported")
}

/// Must run before anything else here. Refuses a PyTorch whose entry points or layouts differ from those expected.
pub fn load(py: Python<'_>) -> PyResult<()> {
    let module = py.import("torch")?;
    let version = module.getattr("__version__")?;
    let refuse = |cause: &dyn std::fmt::Display| {
        PyImportError::new_err(format!("Firesteel does not support torch {version} on this platform: {cause}"))
    };
    let release: Vec<u32> = version.to_string().split('.').take(2).map_while(|part| part.parse().ok()).collect();
    if release[..] < [2, 11][..] {
        return Err(PyImportError::new_err(format!("Firesteel needs torch 2.11 or later, and this is {version}")));
    }
    let private = module.getattr("_C")?;
    // SAFETY: the library is loaded already, so no initialiser runs. Lookups in it also search its dependencies.
    let library = unsafe { Library::new(private.getattr("__file__")?.extract::<String>()?) };
    let library = library.map_err(|error| refuse(&error))?;
    let call = EntryPoints::find(&library).map_err(|error| refuse(&error))?;

    let probes = c"
import torch
with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
    probe = torch.zeros(2, device='cpu').add_(1).add_(1).add_(1)
    with torch.inference_mode():
        inference_keys = torch._C._dispatch_keys(torch.zeros(2, device='cpu')).raw_repr()
    facts = (
        probe._cdata, probe.untyped_storage()._cdata, probe._version, torch._C._dispatch_keys(probe).raw_repr(),
        inference_keys,
    )
";
    let scope = pyo3::types::PyDict::new(py);
    py.run(probes, Some(&scope), None)?;
    let probe = scope.as_any().get_item("probe")?;
    let (address, storage, writes, plain_keys, inference_keys): (usize, usize, u32, u64, u64) =
        scope.as_any().get_item("facts")?.extract()?;
    let tensor = TensorRef::in_object(&probe);
    let layout_differs = || refuse(&"its tensors are laid out in another way");
    if tensor.implementation() as usize != address || tensor.storage() != storage {
        return Err(layout_differs());
    }
    // SAFETY: the address is that of a live `TensorImpl`, and the search stops at a field of it.
    let keys_at = (0..TENSOR_IMPL_WORDS).find(|word| unsafe { *(address as *const u64).add(*word) } == plain_keys);
    let keys_at = keys_at.filter(|_| tensor.version() == Some(writes)).ok_or_else(layout_differs)?;
    let requires_grad_at = find_requires_grad(&probe);
    let tensor_type = module.getattr("Tensor")?.unbind();
    let parameter_type = module.getattr("nn")?.getattr("Parameter")?.unbind();
    let key = |name: String| -> PyResult<u64> {
        let key = private.call_method1("_parse_dispatch_key", (name,))?;
        if key.is_none() {
            Ok(0)
        } else {
            private.call_method1("DispatchKeySet", (key,))?.call_method0("raw_repr")?.extract()
        }
    };
    let (mut autocast_keys, mut in_any, mut in_all) = ([0; KINDS.len()], 0, u64::MAX);
    for ((.., name), autocast_key) in KINDS.iter().zip(&mut autocast_keys) {
        let dense = key((*name).into())?;
        (*autocast_key, in_any, in_all) = (key(format!("Autocast{name}"))?, in_any | dense, in_all & dense);
    }
    let any_autocast_key = autocast_keys.iter().fold(0, |any, key| any | key);
    let device_keys = in_any & !in_all | any_autocast_key;
    let [plain_keys, inference_keys] = [plain_keys, inference_keys].map(|keys| keys & !device_keys);
    let found = Torch {
        library,
        call,
        tensor_type,
        parameter_type,
        keys_at,
        requires_grad_at,
        plain_keys,
        inference_keys,
        device_keys,
        autocast_keys,
        any_autocast_key,
    };
    TORCH.get_or_init(|| found);
    find_local_keys().map(drop).map_err(|error| refuse(&error))
}

/// The offset of the one word whose first byte follows a leaf's `requires_grad`.
fn find_requires_grad(leaf: &Bound<'_, PyAny>) -> Option<usize> {
    let words_with = |flag: bool| {
        leaf.setattr("requires_grad", flag).ok()?;
        let autograd = NonNull::new(TensorRef::in_object(leaf).word(AUTOGRAD_AT) as *mut [usize; AUTOGRAD_WORDS])?;
        // SAFETY: the leaf owns its `AutogradMeta`, which is larger than what is read.
        Some(unsafe { autograd.read_volatile() })
    };
    let (set, clear) = (words_with(true)?, words_with(false)?);
    let changed: Vec<_> = (0..AUTOGRAD_WORDS).filter(|&word| set[word] != clear[word]).collect();
    matches!(changed[..], [word] if set[word] == clear[word] + 1).then(|| 8 * changed[0])
}

fn dtype_of(scalar_type: i32) -> Option<DType> {
    SCALAR_TYPES.iter().position(|known| *known == scalar_type).map(|position| DType::ALL[position])
}

/// Calls an entry point that gives its result through a last argument.
macro_rules! fetch {
    ($name:ident($($arg:expr),*) or $default:expr) => {{
        let mut result = $default;
        // SAFETY: every handle here is that of a live tensor, and every slice outlives the call.
        let status = unsafe { (torch().call.$name)($($arg,)* &raw mut result) };
        (status == 0).then_some(result)
    }};
}

/// A borrowed tensor. The slices that it gives are valid until Python or PyTorch next runs.
#[derive(Clone, Copy)]
pub struct TensorRef<'a>(Handle, PhantomData<&'a ()>);

impl<'a> TensorRef<'a> {
    /// Any instance of `torch.Tensor`.
    pub fn of(object: &'a Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: both are live objects, and the second is a type.
        let is_tensor = unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), torch().tensor_type.as_ptr().cast()) };
        (is_tensor != 0).then(|| Self::in_object(object))
    }

    /// An exact `Tensor` or `Parameter` that is strided and has no lazy bit or wrapper. It need not be on the CPU.
    pub fn plain(object: &'a Bound<'_, PyAny>) -> Option<Self> {
        let (torch, class) = (torch(), object.get_type_ptr().cast());
        let exact = class == torch.tensor_type.as_ptr() || class == torch.parameter_type.as_ptr();
        let tensor = exact.then(|| Self::in_object(object))?;
        [torch.plain_keys, torch.inference_keys]
            .contains(&(tensor.dispatch_keys() & !torch.device_keys))
            .then_some(tensor)
    }

    pub fn is_parameter(object: &Bound<'_, PyAny>) -> bool {
        object.get_type_ptr().cast() == torch().parameter_type.as_ptr()
    }

    fn in_object(object: &'a Bound<'_, PyAny>) -> Self {
        TensorRef(object.as_ptr().wrapping_add(1).cast(), PhantomData)
    }

    fn implementation(self) -> *mut u8 {
        // SAFETY: the handle is live for `'a`.
        unsafe { *self.0 }
    }

    /// For a plain tensor, the addresses and values of the words that decide its keys, dtype, sizes, strides and
    /// `requires_grad`. A pointer comes before the words that it leads to.
    pub fn metadata_words(self) -> Option<Vec<(usize, usize)>> {
        let (start, autograd) = (self.implementation() as usize, self.word(AUTOGRAD_AT));
        let (sizes, strides, keys) = (self.sizes(), self.strides(), start + torch().keys_at * 8);
        // Up to five sizes follow the rank. Then come as many strides, and the offset, count, dtype and keys.
        let first = Some(sizes.as_ptr() as usize).filter(|first| (start..keys).contains(first))?;
        let mut places = vec![self.0 as usize, start + AUTOGRAD_AT, first - 8];
        places.extend(sizes.iter().chain(strides).map(|value| std::ptr::from_ref(value) as usize));
        places.extend((2 * strides.as_ptr() as usize - first..=keys).step_by(8));
        if autograd != 0 {
            let flag = autograd + torch().requires_grad_at?;
            // SAFETY: `load` found the flag this far into an `AutogradMeta`.
            places.push((unsafe { *(flag as *const u8) } == 1).then_some(flag)?);
        }
        // SAFETY: each lies in the tensor's object, its `TensorImpl` or its `AutogradMeta`.
        Some(places.into_iter().map(|place| (place, unsafe { *(place as *const usize) })).collect())
    }

    fn word(self, at: usize) -> usize {
        // SAFETY: callers pass offsets that `load` has checked.
        unsafe { *self.implementation().add(at).cast() }
    }

    /// Equal for tensors that the dispatcher treats alike: device type, layout, lazy bits and wrappers.
    pub fn dispatch_keys(self) -> u64 {
        self.word(torch().keys_at * 8) as u64
    }

    pub fn device(self) -> Device {
        match fetch!(aoti_torch_get_device_type(self.0) or 0).unwrap_or(-1) as i8 {
            0 => Device::CPU,
            kind => Device { kind, index: fetch!(aoti_torch_get_device_index(self.0) or 0).unwrap_or(-1) as i8 },
        }
    }

    /// `c10::ScalarType`, for any dtype.
    pub fn scalar_type(self) -> i32 {
        fetch!(aoti_torch_get_dtype(self.0) or 0).unwrap_or(-1)
    }

    pub fn dtype(self) -> Option<DType> {
        dtype_of(self.scalar_type())
    }

    /// For strided tensors with plain integer sizes only, as are `strides`, `offset` and `data`.
    pub fn sizes(self) -> &'a [i64] {
        self.per_dimension(fetch!(aoti_torch_get_sizes(self.0) or std::ptr::null()))
    }

    pub fn strides(self) -> &'a [i64] {
        self.per_dimension(fetch!(aoti_torch_get_strides(self.0) or std::ptr::null()))
    }

    fn per_dimension(self, first: Option<*const i64>) -> &'a [i64] {
        match (first, fetch!(aoti_torch_get_dim(self.0) or 0)) {
            // SAFETY: PyTorch keeps one value for each dimension there.
            (Some(first), Some(rank @ 1..)) => unsafe { std::slice::from_raw_parts(first, rank as usize) },
            _ => &[],
        }
    }

    pub fn offset(self) -> i64 {
        fetch!(aoti_torch_get_storage_offset(self.0) or 0).unwrap_or(0)
    }

    /// The first element. Null if the tensor is empty or its memory cannot be reached.
    pub fn data(self) -> *mut u8 {
        fetch!(aoti_torch_get_data_ptr(self.0) or null_mut()).unwrap_or(null_mut())
    }

    pub fn storage_bytes(self) -> i64 {
        fetch!(aoti_torch_get_storage_size(self.0) or 0).unwrap_or(0)
    }

    /// The identity of its storage, which views share. Zero if it has none.
    pub fn storage(self) -> usize {
        self.word(STORAGE_AT)
    }

    /// The head of its storage object: the counts of owners, the memory, its size, and whether it may be resized.
    pub fn storage_state(self) -> Option<[u64; 8]> {
        let storage = NonNull::new(self.storage() as *mut [u64; 8])?;
        // SAFETY: this tensor keeps the storage alive, and a `StorageImpl` is larger than what is read.
        let state = unsafe { storage.read_volatile() };
        std::sync::atomic::fence(Ordering::Acquire);
        Some(state)
    }

    pub fn requires_grad(self) -> bool {
        // SAFETY: a method of the live `TensorImpl`, which does not throw.
        unsafe { (torch().call.requires_grad)(self.implementation()) }
    }

    fn version_counter(self) -> Option<&'a AtomicU32> {
        let counter = self.word(VERSION_COUNTER_AT);
        // SAFETY: the tensor owns a share of its counter, whose layout `load` has checked.
        (counter != 0).then(|| unsafe { &*((counter + VERSION_AT) as *const AtomicU32) })
    }

    /// `None` for inference tensors, which have no counter.
    pub fn version(self) -> Option<u32> {
        self.version_counter().map(|counter| counter.load(Ordering::Relaxed))
    }

    pub fn shares_version_with(self, other: TensorRef<'_>) -> bool {
        self.word(VERSION_COUNTER_AT) == other.word(VERSION_COUNTER_AT)
    }

    pub fn set_version(self, version: u32) {
        self.version_counter().inspect(|counter| counter.store(version, Ordering::Relaxed));
    }

    /// Tells autograd that its elements have changed.
    pub fn bump_version(self) {
        self.version_counter().inspect(|counter| _ = counter.fetch_add(1, Ordering::Relaxed));
    }

    pub fn share(self) -> PyResult<Tensor> {
        Tensor::new(fetch!(aoti_torch_new_tensor_handle(self.0) or null_mut()))
    }

    /// A tensor on the same memory, `offset` elements further on, of which autograd knows nothing.
    pub fn window(self, sizes: &[i64], strides: &[i64], offset: i64) -> PyResult<Tensor> {
        let (rank, sizes, strides) = (sizes.len() as i64, sizes.as_ptr(), strides.as_ptr());
        Tensor::new(fetch!(reinterpret(self.0, rank, sizes, strides, offset) or null_mut()))
    }

    /// As [`Self::window`] in any dtype, `bytes` into the storage of a tensor that has no offset itself.
    pub fn carve(self, bytes: usize, dtype: DType, sizes: &[i64], strides: &[i64]) -> PyResult<Tensor> {
        let (rank, sizes, strides) = (sizes.len() as i64, sizes.as_ptr(), strides.as_ptr());
        let (bytes, dtype) = (bytes as i64, SCALAR_TYPES[dtype as usize]);
        Tensor::new(fetch!(alloc_from_pool(self.0, bytes, dtype, rank, sizes, strides) or null_mut()))
    }

    pub fn copy_from(self, source: TensorRef<'_>) -> PyResult<()> {
        self.copy(source, false)
    }

    /// A copy from the CPU that does not wait for the device.
    pub fn send_from(self, source: TensorRef<'_>) -> PyResult<()> {
        self.copy(source, true)
    }

    fn copy(self, source: TensorRef<'_>, non_blocking: bool) -> PyResult<()> {
        // SAFETY: both handles are live.
        let status = unsafe { (torch().call.aoti_torch_copy_)(self.0, source.0, non_blocking.into()) };
        if status == 0 { Ok(()) } else { Err(PyRuntimeError::new_err("could not copy a tensor")) }
    }

    pub fn to_python<'py>(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the handle is live, the thread is attached, and the entry point gives a new reference.
        unsafe { Bound::from_owned_ptr_or_err(py, (torch().call.wrap)(self.0)) }
    }
}

/// What a Trace keeps of a tensor. Layouts are left empty for tensors that are not plain.
pub fn facts(object: &Bound<'_, PyAny>) -> Option<TensorFacts> {
    let (tensor, plain) = (TensorRef::of(object)?, TensorRef::plain(object));
    let device = plain.map_or(Device::CPU, TensorRef::device);
    device::note(device);
    Some(TensorFacts {
        device,
        dtype: plain.and_then(TensorRef::dtype),
        sizes: plain.map_or(&[][..], TensorRef::sizes).into(),
        strides: plain.map_or(&[][..], TensorRef::strides).into(),
        offset: plain.map_or(0, TensorRef::offset),
        requires_grad: tensor.requires_grad(),
    })
}

/// An owned tensor, which needs no Python object and no GIL.
pub struct Tensor(Handle);

// SAFETY: `at::Tensor` is counted atomically, and this type never changes one's metadata.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    fn new(handle: Option<Handle>) -> PyResult<Self> {
        handle.map(Tensor).ok_or_else(|| PyRuntimeError::new_err("PyTorch could not allocate memory for a tensor"))
    }

    pub fn empty(dtype: DType, sizes: &[i64], strides: &[i64]) -> PyResult<Self> {
        Self::empty_on(Device::CPU, dtype, sizes, strides)
    }

    pub fn empty_on(device: Device, dtype: DType, sizes: &[i64], strides: &[i64]) -> PyResult<Self> {
        let (kind, index) = (device.kind.into(), device.index.into());
        let (rank, sizes, strides) = (sizes.len() as i64, sizes.as_ptr(), strides.as_ptr());
        let dtype = SCALAR_TYPES[dtype as usize];
        Tensor::new(fetch!(aoti_torch_empty_strided(rank, sizes, strides, dtype, kind, index) or null_mut()))
    }

    pub fn get(&self) -> TensorRef<'_> {
        TensorRef(self.0, PhantomData)
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (torch().call.aoti_torch_delete_tensor_object)(self.0) };
    }
}

/// PyTorch's pool of threads.
pub struct Pool;

impl Threads for Pool {
    fn count(&self) -> usize {
        fetch!(torch_get_num_threads() or 1).unwrap_or(1) as usize
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        // A panic that reached PyTorch's C++ would end the process, so it is carried over to this thread.
        let panic = Mutex::new(None);
        let mut task: &(dyn Fn(usize) + Sync) = &|index| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
        };
        extern "C" fn range(begin: i64, end: i64, task: *mut c_void) {
            // SAFETY: `task` is the reference below, which outlives the parallel region.
            (begin as usize..end as usize).for_each(unsafe { *task.cast::<&(dyn Fn(usize) + Sync)>() });
        }
        // SAFETY: the call returns only when every range is done.
        unsafe { (torch().call.torch_parallel_for)(0, tasks as i64, 1, range, (&raw mut task).cast()) };
        if let Ok(Some(payload)) = panic.into_inner() {
            resume_unwind(payload);
        }
    }
}

fn find_local_keys() -> Result<*mut [u64; 2], libloading::Error> {
    // SAFETY: looking up a thread-local gives this thread's copy, which is two key sets.
    Ok(*unsafe { torch().library.get(b"_ZN3c104impl26raw_local_dispatch_key_setE") }?)
}

thread_local! {
    /// The keys that this thread includes and excludes, each as a difference from the default.
    static LOCAL_KEYS: *mut [u64; 2] = find_local_keys().expect("`load` found it");
}

/// Everything about the thread that can change what a torch call does. Guards compare it whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadState {
    pub modes: Modes,
    pub default_dtype: Option<DType>,
    pub dispatch_modes: i64,
    pub function_modes: i64,
    /// Shows autocast on any device, `torch.func` transforms and tracers. All zero by default.
    pub local_keys: [u64; 2],
}

impl ThreadState {
    pub fn now() -> Self {
        let call = &torch().call;
        // SAFETY: these only read the thread's own state.
        unsafe {
            ThreadState {
                modes: modes(),
                default_dtype: dtype_of((call.default_dtype)().into()),
                dispatch_modes: (call.dispatch_modes)(),
                function_modes: (call.function_modes)(),
                local_keys: *LOCAL_KEYS.with(|keys| *keys),
            }
        }
    }
}

pub fn modes() -> Modes {
    let Torch { call, autocast_keys, any_autocast_key, .. } = torch();
    // SAFETY: these only read the thread's own state.
    unsafe {
        let enabled = (*LOCAL_KEYS.with(|keys| *keys))[1] & any_autocast_key;
        let autocast = |at: usize| {
            let kind = (enabled & autocast_keys[at] != 0).then_some(KINDS[at].0)?;
            Some((kind, dtype_of((call.autocast_dtype)(kind).into())?))
        };
        Modes {
            grad: (call.aoti_torch_grad_mode_is_enabled)(),
            inference: (call.inference_mode)(),
            autocast: autocast(0).map(|(_, dtype)| dtype),
            accelerator_autocast: if enabled == 0 { None } else { (1..KINDS.len()).find_map(autocast) },
        }
    }
}

pub fn is_profiling() -> bool {
    // SAFETY: it only reads the profiler's state.
    unsafe { (torch().call.profiler_enabled)() }
}

pub fn set_grad_mode(enabled: bool) {
    // SAFETY: it only sets the thread's own state.
    unsafe { (torch().call.aoti_torch_grad_mode_set_enabled)(enabled) }
}

/// Runs `f` with gradients and autocast off, as the operators of a Graph expect.
pub fn below_autograd<R>(f: impl FnOnce() -> R) -> R {
    let (grad, keys) = (modes().grad, LOCAL_KEYS.with(|keys| *keys));
    set_grad_mode(false);
    // SAFETY: the keys are this thread's own, and no reference to them is held across `f`.
    let excluded = unsafe { std::ptr::replace(&raw mut (*keys)[1], (*keys)[1] & !torch().any_autocast_key) };
    let result = f();
    // SAFETY: as above.
    unsafe { (*keys)[1] = excluded };
    set_grad_mode(grad);
    result
}
