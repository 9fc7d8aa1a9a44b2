//! Finds where a `TensorImpl` keeps the fields that are read directly, by comparing the memory of
//! sample tensors with what Python reports about them. A field that is not found is read through
//! Python.

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use super::symbols::or_slower_way;
use crate::helpers;

/// The pointers of a `TensorImpl` follow its table of methods and its reference count.
const POINTER_WORDS: std::ops::Range<usize> = 2..10;
const TENSOR_IMPL_WORDS: usize = 24;
const AUTOGRAD_WORDS: usize = 18;
/// The byte offset of the number in a version counter, after the same two words.
pub(super) const VERSION_AT: usize = 16;

/// Offsets in words.
pub(super) struct Offsets {
    pub storage: Option<usize>,
    pub version_counter: Option<usize>,
    pub keys: Option<usize>,
    pub autograd: Option<usize>,
    /// Where an `AutogradMeta` keeps a leaf's `requires_grad`.
    pub requires_grad: Option<usize>,
}

/// The result of `probes.sample_tensor`.
#[derive(FromPyObject)]
pub(super) struct Sample<'py> {
    tensor: Bound<'py, PyAny>,
    address: usize,
    storage: usize,
    version: u32,
    pub keys: u64,
    pub inference_keys: u64,
    /// Two aliases of the tensor. Only the first shares its version counter.
    aliases: [Bound<'py, PyAny>; 2],
}

impl<'py> Sample<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        helpers::probes(py)?.call_method0("sample_tensor")?.extract()
    }
}

/// # Safety
/// The address is that of a live object of more than `index` words.
unsafe fn word(address: usize, index: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { (address as *const usize).add(index).read_volatile() }
}

/// The address of a tensor's `TensorImpl`, which follows the header of its Python object.
fn implementation(tensor: &Bound<'_, PyAny>) -> usize {
    // SAFETY: a tensor's object is longer than a header.
    unsafe { word(tensor.as_ptr().add(1) as usize, 0) }
}

impl Offsets {
    pub fn find(sample: &Sample<'_>) -> PyResult<Self> {
        if implementation(&sample.tensor) != sample.address {
            return Err(PyImportError::new_err("its tensors are laid out in another way"));
        }
        // SAFETY: the tensors are alive, and each search stops at a field of a `TensorImpl`.
        let field = |tensor: &Bound<'_, PyAny>, at| unsafe { word(implementation(tensor), at) };
        let own = |at| field(&sample.tensor, at);
        let storage = POINTER_WORDS.into_iter().find(|&at| own(at) == sample.storage);
        let keys = (0..TENSOR_IMPL_WORDS).find(|&at| own(at) as u64 == sample.keys);

        let [sharing, separate] = &sample.aliases;
        let is_counter = |&at: &usize| {
            is_address(own(at)) && own(at) == field(sharing, at) && own(at) != field(separate, at)
        };
        // SAFETY: the tensor owns a share of the counter, which has a number after its header.
        let has_version =
            |&at: &usize| unsafe { word(own(at), VERSION_AT / 8) } as u32 == sample.version;
        let version_counter = POINTER_WORDS.into_iter().find(is_counter).filter(has_version);

        let unset: Vec<_> = POINTER_WORDS.filter(|&at| field(separate, at) == 0).collect();
        separate.setattr("requires_grad", true)?;
        let autograd = unset.into_iter().find(|&at| is_address(field(separate, at)));
        let autograd = or_slower_way("a tensor's autograd state", autograd);
        let requires_grad = autograd.and_then(|at| find_flag(separate, field(separate, at)));
        Ok(Offsets {
            storage: or_slower_way("a tensor's storage", storage),
            version_counter: or_slower_way("a tensor's version", version_counter),
            keys: or_slower_way("a tensor's dispatch keys", keys),
            autograd,
            requires_grad: or_slower_way("guards on requires_grad", requires_grad),
        })
    }
}

fn is_address(word: usize) -> bool {
    word > 1 << 16 && word.is_multiple_of(8)
}

/// Finds `requires_grad` in the `AutogradMeta` of a leaf, by toggling it and seeing which word
/// changes.
fn find_flag(leaf: &Bound<'_, PyAny>, autograd: usize) -> Option<usize> {
    let words_with = |flag: bool| {
        leaf.setattr("requires_grad", flag).ok()?;
        // SAFETY: the leaf owns its `AutogradMeta`, which is larger than what is read.
        Some(unsafe { (autograd as *const [usize; AUTOGRAD_WORDS]).read_volatile() })
    };
    let set = words_with(true)?;
    let clear = words_with(false)?;
    let changed: Vec<_> = (0..AUTOGRAD_WORDS).filter(|&word| set[word] != clear[word]).collect();
    matches!(changed[..], [word] if set[word] == clear[word] + 1).then(|| changed[0])
}
