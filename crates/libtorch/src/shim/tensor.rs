//! Borrowed and owned handles to PyTorch's tensors. They work through the C entry points, and
//! through a few field offsets that are found at load time.

use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering;

use firesteel_capture::trace::{Device, TensorFacts};
use firesteel_ir::DType;
use firesteel_ir::machine::prefetch_bytes;
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::symbols::{Libraries, Mangled, ask_python, or_slower_way};
use super::{Handle, SCALAR_TYPES, Status, below_autograd, dtype_of, torch};
use crate::{device, private};

/// About how much of these C++ objects their accessors read.
const TENSOR_IMPL_BYTES: usize = 192;
const STORAGE_IMPL_BYTES: usize = 80;

const WRAP: Mangled = Mangled {
    itanium: "_Z16THPVariable_WrapRKN2at10TensorBaseE",
    msvc: "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z",
};
const REQUIRES_GRAD: Mangled = Mangled {
    itanium: "_ZNK3c1010TensorImpl13requires_gradEv",
    msvc: "?requires_grad@TensorImpl@c10@@QEBA_NXZ",
};

/// The functions on tensors that the C shim of some supported release lacks.
pub(super) struct TensorFunctions {
    wrap: Wrap,
    requires_grad: Option<unsafe extern "C" fn(*mut u8) -> bool>,
}

/// Gives a new reference to a tensor's Python object.
enum Wrap {
    Private(unsafe extern "C" fn(Handle) -> *mut PyObject),
    /// Since torch 2.14. The second argument is a class, or null.
    Stable(unsafe extern "C" fn(Handle, *mut PyObject, *mut *mut PyObject) -> Status),
}

impl TensorFunctions {
    pub fn find(libraries: &Libraries) -> PyResult<Self> {
        // SAFETY: the signatures are those of PyTorch's headers.
        unsafe {
            let wrap = match or_slower_way("a tensor's Python object", libraries.cpp_function(WRAP))
            {
                Some(wrap) => Wrap::Private(wrap),
                None => Wrap::Stable(libraries.required("torch_tensor_to_pyobject")?),
            };
            let requires_grad = libraries.cpp_function(REQUIRES_GRAD);
            Ok(Self { wrap, requires_grad: or_slower_way("requires_grad", requires_grad) })
        }
    }
}

/// A borrowed tensor. The slices that it gives are valid until Python or PyTorch next runs.
#[derive(Clone, Copy)]
pub struct TensorRef<'a>(Handle, PhantomData<&'a ()>);

impl<'a> TensorRef<'a> {
    /// Any instance of `torch.Tensor`.
    pub fn of(object: &'a Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: both are live objects, and the second is a type.
        let is_tensor = unsafe {
            pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), torch().tensor_type.as_ptr().cast())
        };
        (is_tensor != 0).then(|| Self::in_object(object))
    }

    /// A *plain* tensor: exactly a `Tensor` or `Parameter`, strided, with no lazy bit (conjugate or
    /// negative) and no wrapper. It may be on any known device.
    pub fn plain(object: &'a Bound<'_, PyAny>) -> Option<Self> {
        let torch = torch();
        let class = object.get_type_ptr().cast();
        let exact = class == torch.tensor_type.as_ptr() || class == torch.parameter_type.as_ptr();
        if !exact {
            return None;
        }
        let tensor = Self::in_object(object);
        torch
            .keys
            .plain
            .contains(&(tensor.dispatch_keys() & !torch.keys.of_devices))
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

    /// For a plain tensor, the address and value of each word that determines its dispatch keys,
    /// dtype, sizes, strides and `requires_grad`. Fast guards compare these words directly. A
    /// pointer comes before the words that it points to, so that it is checked first.
    pub fn metadata_words(self) -> Option<Vec<(usize, usize)>> {
        let start = self.implementation() as usize;
        let offsets = &torch().offsets;
        let autograd = self.autograd()?;
        let sizes = self.sizes();
        let strides = self.strides();
        let keys = start + offsets.keys? * 8;
        // Up to five sizes are stored inline, after the rank. Then come as many strides, and the
        // offset, element count, dtype and keys.
        let first = Some(sizes.as_ptr() as usize).filter(|first| (start..keys).contains(first))?;
        let mut places = vec![self.0 as usize, start + offsets.autograd? * 8, first - 8];
        places.extend(sizes.iter().chain(strides).map(|value| std::ptr::from_ref(value) as usize));
        places.extend((2 * strides.as_ptr() as usize - first..=keys).step_by(8));
        if autograd != 0 {
            let flag = autograd + offsets.requires_grad? * 8;
            // SAFETY: `load` found the flag this far into an `AutogradMeta`.
            if unsafe { *(flag as *const u8) } != 1 {
                return None;
            }
            places.push(flag);
        }
        // SAFETY: each lies in the tensor's object, its `TensorImpl` or its `AutogradMeta`.
        Some(places.into_iter().map(|place| (place, unsafe { *(place as *const usize) })).collect())
    }

    /// The address of its `AutogradMeta`, or zero. `None` if the offset is unknown.
    pub(super) fn autograd(self) -> Option<usize> {
        torch().offsets.autograd.map(|at| self.word(at))
    }

    pub(super) fn word(self, at: usize) -> usize {
        // SAFETY: callers pass offsets that `load` has found.
        unsafe { *self.implementation().cast::<usize>().add(at) }
    }

    /// Asks a question of the tensor's Python object, unseen by any `__torch_function__`.
    #[cold]
    pub(super) fn ask<R>(self, question: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<R>) -> R {
        ask_python(|py| {
            let object = self.to_python(py)?;
            let guard = private::core(py)?.call_method0("DisableTorchFunction")?;
            guard.call_method0("__enter__")?;
            let answer = question(&object);
            guard.call_method1("__exit__", ((), (), ()))?;
            answer
        })
    }

    /// Equal for tensors that the dispatcher treats alike: device type, layout, lazy bits and
    /// wrappers.
    pub fn dispatch_keys(self) -> u64 {
        match torch().offsets.keys {
            Some(at) => self.word(at) as u64,
            None => self.ask(|it| {
                let keys = private::core(it.py())?.call_method1("_dispatch_keys", (it,))?;
                keys.call_method0("raw_repr")?.extract()
            }),
        }
    }

    pub fn device(self) -> Device {
        match fetch!(aoti_torch_get_device_type(self.0) or 0).unwrap_or(-1) as i8 {
            0 => Device::CPU,
            kind => Device {
                kind,
                index: fetch!(aoti_torch_get_device_index(self.0) or 0).unwrap_or(-1) as i8,
            },
        }
    }

    /// `c10::ScalarType`, for any dtype.
    pub fn scalar_type(self) -> i32 {
        fetch!(aoti_torch_get_dtype(self.0) or 0).unwrap_or(-1)
    }

    pub fn dtype(self) -> Option<DType> {
        dtype_of(self.scalar_type())
    }

    /// Valid only for strided tensors whose sizes are not symbolic, as are `strides`, `offset` and
    /// `data`.
    pub fn sizes(self) -> &'a [i64] {
        self.per_dimension(fetch!(aoti_torch_get_sizes(self.0) or std::ptr::null()))
    }

    pub fn strides(self) -> &'a [i64] {
        self.per_dimension(fetch!(aoti_torch_get_strides(self.0) or std::ptr::null()))
    }

    fn per_dimension(self, first: Option<*const i64>) -> &'a [i64] {
        match (first, fetch!(aoti_torch_get_dim(self.0) or 0)) {
            // SAFETY: PyTorch keeps one value for each dimension there.
            (Some(first), Some(rank @ 1..)) => unsafe {
                std::slice::from_raw_parts(first, rank as usize)
            },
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
        match torch().offsets.storage {
            Some(at) => self.word(at),
            None => self.ask(|it| {
                let address = private::core(it.py())?.call_method1("_storage_address", (it,));
                address.map_or(Ok(0), |address| address.extract())
            }),
        }
    }

    /// The first words of the tensor's `StorageImpl`: the reference counts, the data pointer, the
    /// size, and whether it may be resized.
    pub fn storage_state(self) -> Option<[u64; 8]> {
        let storage = NonNull::new(self.storage() as *mut [u64; 8])?;
        // SAFETY: this tensor keeps the storage alive, and a `StorageImpl` is larger than what is
        // read.
        let state = unsafe { storage.read_volatile() };
        std::sync::atomic::fence(Ordering::Acquire);
        Some(state)
    }

    pub fn requires_grad(self) -> bool {
        match torch().tensor.requires_grad {
            // SAFETY: a method of the live `TensorImpl`, which does not throw.
            Some(method) => unsafe { method(self.implementation()) },
            None => self.ask(|it| {
                let class = private::core(it.py())?.getattr("TensorBase")?;
                class.getattr("requires_grad")?.call_method1("__get__", (it,))?.extract()
            }),
        }
    }

    /// A new owning reference to the same tensor.
    pub fn share(self) -> PyResult<Tensor> {
        Tensor::new(fetch!(aoti_torch_new_tensor_handle(self.0) or null_mut()))
    }

    pub fn prefetch(self) {
        prefetch_bytes(self.implementation(), TENSOR_IMPL_BYTES);
    }

    pub fn prefetch_storage(self) {
        let storage = torch().offsets.storage.map(|at| self.word(at) as *const u8);
        storage.inspect(|&storage| prefetch_bytes(storage, STORAGE_IMPL_BYTES));
    }

    /// A tensor on the same memory, starting `offset` elements further on. Autograd does not track
    /// it as a view.
    pub fn window(self, sizes: &[i64], strides: &[i64], offset: i64) -> PyResult<Tensor> {
        let rank = sizes.len() as i64;
        let sizes = sizes.as_ptr();
        let strides = strides.as_ptr();
        Tensor::new(fetch!(reinterpret(self.0, rank, sizes, strides, offset) or null_mut()))
    }

    /// Like [`Self::window`], but with any dtype, and starting `bytes` into the storage. `self`
    /// must have a storage offset of zero.
    pub fn slice_storage(
        self,
        bytes: usize,
        dtype: DType,
        sizes: &[i64],
        strides: &[i64],
    ) -> PyResult<Tensor> {
        let rank = sizes.len() as i64;
        let sizes = sizes.as_ptr();
        let strides = strides.as_ptr();
        let bytes = bytes as i64;
        let dtype = SCALAR_TYPES[dtype as usize];
        Tensor::new(
            fetch!(alloc_from_pool(self.0, bytes, dtype, rank, sizes, strides) or null_mut()),
        )
    }

    pub fn copy_from(self, source: TensorRef<'_>) -> PyResult<()> {
        self.copy(source, false)
    }

    /// Like [`Self::copy_from`] for equal sizes, but the target may have zero strides, and autograd
    /// does not see the write.
    pub fn overwrite(self, source: TensorRef<'_>) -> PyResult<()> {
        let distinct =
            |(&size, &stride): (&i64, &i64)| if stride == 0 { size.min(1) } else { size };
        let sizes: SmallVec<[i64; 6]> =
            self.sizes().iter().zip(self.strides()).map(distinct).collect();
        let target = self.window(&sizes, self.strides(), 0)?;
        let source = source.window(&sizes, source.strides(), 0)?;
        below_autograd(|| target.get().copy_from(source.get()))
    }

    /// A copy from the CPU that does not wait for the device.
    pub fn send_from(self, source: TensorRef<'_>) -> PyResult<()> {
        self.copy(source, true)
    }

    fn copy(self, source: TensorRef<'_>, non_blocking: bool) -> PyResult<()> {
        // SAFETY: both handles are live.
        let status =
            unsafe { (torch().call.aoti_torch_copy_)(self.0, source.0, non_blocking.into()) };
        if status == 0 { Ok(()) } else { Err(PyRuntimeError::new_err("could not copy a tensor")) }
    }

    pub fn to_python<'py>(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the handle is live, the thread is attached, and the entry point gives a new
        // reference.
        unsafe {
            let mut object = null_mut();
            match torch().tensor.wrap {
                Wrap::Private(wrap) => object = wrap(self.0),
                Wrap::Stable(wrap) => _ = wrap(self.0, null_mut(), &raw mut object),
            }
            Bound::from_owned_ptr_or_err(py, object)
        }
    }
}

/// The metadata that a Trace keeps for a tensor. The dtype, sizes and strides are left empty unless
/// the tensor is plain.
pub fn facts(object: &Bound<'_, PyAny>) -> Option<TensorFacts> {
    let tensor = TensorRef::of(object)?;
    let plain = TensorRef::plain(object);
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

/// A tensor that needs no Python object and no GIL. It is owned, unless [`Tensor::lend`] made it.
pub struct Tensor {
    handle: Handle,
    is_owned: bool,
}

// SAFETY: `at::Tensor` is counted atomically, and this type never changes one's metadata.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    fn new(handle: Option<Handle>) -> PyResult<Self> {
        handle.map(|handle| Tensor { handle, is_owned: true }).ok_or_else(|| {
            PyRuntimeError::new_err("PyTorch could not allocate memory for a tensor")
        })
    }

    pub fn empty(dtype: DType, sizes: &[i64], strides: &[i64]) -> PyResult<Self> {
        Self::empty_on(Device::CPU, dtype, sizes, strides)
    }

    pub fn empty_on(
        device: Device,
        dtype: DType,
        sizes: &[i64],
        strides: &[i64],
    ) -> PyResult<Self> {
        let kind = device.kind.into();
        let index = device.index.into();
        let rank = sizes.len() as i64;
        let sizes = sizes.as_ptr();
        let strides = strides.as_ptr();
        let dtype = SCALAR_TYPES[dtype as usize];
        Tensor::new(
            fetch!(aoti_torch_empty_strided(rank, sizes, strides, dtype, kind, index) or null_mut()),
        )
    }

    /// A reference that owns nothing, and so costs nothing to drop.
    ///
    /// # Safety
    /// It must not outlive `self`.
    pub unsafe fn lend(&self) -> Tensor {
        Tensor { handle: self.handle, is_owned: false }
    }

    pub fn get(&self) -> TensorRef<'_> {
        TensorRef(self.handle, PhantomData)
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the handle is ours, and is not used again.
            unsafe { (torch().call.aoti_torch_delete_tensor_object)(self.handle) };
        }
    }
}
