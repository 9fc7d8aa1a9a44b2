//! The C library. The comments on its items become those of `include/firesteel.h`.

// The header says what each function needs, in C's terms.
#![expect(clippy::missing_safety_doc)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use firesteel_model::{DType, Error, Extent, TensorView};

/// After any status but `OK`, `firesteel_last_error` says more, and the model can be called again.
#[repr(C)]
pub enum Status {
    Ok,
    /// The file could not be read.
    IoError,
    /// The file is damaged, too new, or no model at all.
    BadFile,
    /// An argument is null, or an input has the wrong dtype, rank or size.
    BadInput,
    /// An index is out of range, or another of the model's checks on its data has failed.
    BadIndex,
    OutOfMemory,
}

/// A `BOOL` is one byte, which is 0 or 1.
#[repr(C)]
pub enum Dtype {
    Bool,
    Uint8,
    Int8,
    Int16,
    Int32,
    Int64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
}

/// In the order of [`Dtype`].
const DTYPES: [DType; 10] = {
    use DType::*;
    [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64]
};

/// A tensor, whose elements are contiguous and in row-major order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    /// A `FiresteelDtype`.
    pub dtype: i32,
    pub rank: usize,
    pub sizes: *const usize,
    pub data: *const c_void,
}

/// A loaded model. Any number of threads may call it at once.
pub struct Model {
    model: firesteel_model::Model,
    input_names: Vec<CString>,
    input_sizes: Vec<Vec<usize>>,
    output_names: Vec<CString>,
}

/// The results of one call. They stay valid after the model is freed.
pub struct Results(Vec<firesteel_model::Tensor>);

const NO_TENSOR: Tensor = Tensor { dtype: -1, rank: 0, sizes: null(), data: null() };

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn code_of(dtype: DType) -> i32 {
    DTYPES.iter().position(|other| *other == dtype).map_or(-1, |code| code as i32)
}

fn is_null(name: &str) -> Error {
    Error::Value(format!("{name} is null"))
}

/// Stores what `make` gives in `*out`, or null if it fails.
unsafe fn deliver<T>(out: *mut *mut T, make: impl FnOnce() -> Result<T, Error>) -> Status {
    // SAFETY: the caller passes null or a place for a pointer.
    let outcome = unsafe { out.as_mut() }
        .ok_or_else(|| is_null("the place for the result"))
        .and_then(|out| {
            *out = null_mut();
            make().map(|value| *out = Box::into_raw(Box::new(value)))
        });
    let Err(error) = outcome else { return Status::Ok };
    LAST_ERROR.set(c_string(&error.to_string()));
    match error {
        Error::Io { .. } => Status::IoError,
        Error::File { .. } => Status::BadFile,
        Error::Index => Status::BadIndex,
        Error::Memory { .. } => Status::OutOfMemory,
        _ => Status::BadInput,
    }
}

unsafe fn slice<'a, T>(start: *const T, length: usize, name: &str) -> Result<&'a [T], Error> {
    match length {
        0 => Ok(&[]),
        _ if start.is_null() => Err(is_null(name)),
        // SAFETY: the caller passes an array of this length.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, length) }),
    }
}

unsafe fn view<'a>(tensor: &Tensor, name: &str) -> Result<TensorView<'a>, Error> {
    let dtype = usize::try_from(tensor.dtype).ok().and_then(|code| DTYPES.get(code));
    let dtype = *dtype.ok_or_else(|| Error::Type(format!("{name} has no valid dtype")))?;
    // SAFETY: the caller passes `rank` sizes.
    let sizes =
        unsafe { slice(tensor.sizes, tensor.rank, &format!("the array of sizes of {name}")) }?;
    let count = TensorView::byte_count(dtype, sizes);
    let count = count.ok_or_else(|| Error::Value(format!("{name} is too large")))?;
    // SAFETY: the caller passes as many elements as the sizes say.
    let bytes = unsafe { slice(tensor.data.cast(), count, &format!("the data of {name}")) }?;
    Ok(TensorView { dtype, sizes, bytes })
}

#[cfg(unix)]
fn path_of(text: &CStr) -> PathBuf {
    <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes()).into()
}

#[cfg(not(unix))]
fn path_of(text: &CStr) -> PathBuf {
    text.to_string_lossy().into_owned().into()
}

/// The message of this thread's last error. It is valid until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

/// Maps a file, checks it and compiles it. `path` is in UTF-8. `threads` is the size of the model's
/// pool, the calling thread included, or 0 for one thread on each core.
///
/// The file must not be overwritten in place until the model is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn firesteel_load(
    path: *const c_char,
    threads: usize,
    model: *mut *mut Model,
) -> Status {
    let load = || {
        if path.is_null() {
            return Err(is_null("the path"));
        }
        // SAFETY: the caller passes a C string.
        let path = path_of(unsafe { CStr::from_ptr(path) });
        let model = match threads {
            0 => firesteel_model::Model::load(path),
            count => firesteel_model::Model::load_with_threads(path, count),
        }?;
        let inputs = &model.signature().inputs;
        let sizes =
            |sizes: &[Extent]| sizes.iter().map(|it| it.fixed().unwrap_or(usize::MAX)).collect();
        Ok(Model {
            input_names: inputs.iter().map(|input| c_string(&input.name)).collect(),
            input_sizes: inputs.iter().map(|input| sizes(&input.sizes)).collect(),
            output_names: model.signature().outputs.iter().map(|name| c_string(name)).collect(),
            model,
        })
    };
    // SAFETY: the caller's promise.
    unsafe { deliver(model, load) }
}

/// Frees a model that no thread is calling. Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_free(model: Option<Box<Model>>) {
    drop(model);
}

#[unsafe(no_mangle)]
pub extern "C" fn firesteel_input_count(model: Option<&Model>) -> usize {
    model.map_or(0, |model| model.input_names.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn firesteel_output_count(model: Option<&Model>) -> usize {
    model.map_or(0, |model| model.output_names.len())
}

/// Null if there is no such input. The model owns the name.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_input_name(model: Option<&Model>, index: usize) -> *const c_char {
    model.and_then(|model| model.input_names.get(index)).map_or(null(), |name| name.as_ptr())
}

/// Null if there is no such output. The model owns the name.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_output_name(model: Option<&Model>, index: usize) -> *const c_char {
    model.and_then(|model| model.output_names.get(index)).map_or(null(), |name| name.as_ptr())
}

/// The dtype and sizes that an input must have, with `SIZE_MAX` for a free size and no data. The
/// dtype is -1 if there is no such input.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_input(model: Option<&Model>, index: usize) -> Tensor {
    let Some((model, sizes)) = model.and_then(|it| Some((it, it.input_sizes.get(index)?))) else {
        return NO_TENSOR;
    };
    let dtype = code_of(model.model.signature().inputs[index].dtype);
    Tensor { dtype, rank: sizes.len(), sizes: sizes.as_ptr(), data: null() }
}

/// Calls the model on `count` inputs. Free `*results` with `firesteel_free_results`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn firesteel_run(
    model: Option<&Model>,
    inputs: *const Tensor,
    count: usize,
    results: *mut *mut Results,
) -> Status {
    let run = || {
        let model = &model.ok_or_else(|| is_null("the model"))?.model;
        let mut names = model.signature().inputs.iter().map(|input| &*input.name);
        // SAFETY: the caller passes `count` tensors, each with its sizes and elements.
        let views = unsafe {
            let inputs = slice(inputs, count, "the array of inputs")?.iter();
            inputs
                .map(|it| view(it, names.next().unwrap_or("an extra input")))
                .collect::<Result<Vec<_>, _>>()
        };
        model.run(&views?).map(Results)
    };
    // SAFETY: the caller's promise.
    unsafe { deliver(results, run) }
}

/// One of the results, which own its sizes and data. The dtype is -1 if there is no such result.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_result(results: Option<&Results>, index: usize) -> Tensor {
    results.and_then(|results| results.0.get(index)).map_or(NO_TENSOR, |tensor| Tensor {
        dtype: code_of(tensor.dtype()),
        rank: tensor.sizes().len(),
        sizes: tensor.sizes().as_ptr(),
        data: tensor.as_ptr().cast(),
    })
}

/// Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_free_results(results: Option<Box<Results>>) {
    drop(results);
}

/// Gives the buffers that calls overwrite, such as a key-value cache, their exported values.
#[unsafe(no_mangle)]
pub extern "C" fn firesteel_reset(model: Option<&Model>) {
    model.inspect(|model| model.model.reset());
}
