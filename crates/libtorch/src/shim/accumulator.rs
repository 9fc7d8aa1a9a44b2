//! A fast test for hooks on a leaf's `AccumulateGrad` node. Python can only find them by adding a
//! hook, so this module reads the C++ objects directly. It finds the field offsets at run time, by
//! comparing the memory of a sample leaf and its node before and after each change.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::symbols::or_slower_way;
use super::{TensorRef, with_grad};

const AUTOGRAD_WORDS: usize = 12;
const NODE_WORDS: usize = 40;

/// Field offsets, in machine words.
pub(super) struct Offsets {
    /// In an `AutogradMeta`: the weak pointer to the node, and the pointer to the node's reference
    /// count. The two may be the same field.
    node: usize,
    owners: usize,
    /// In a node: the starts of its two vectors of hooks.
    hooks: [usize; 2],
}

/// # Safety
/// The address must be that of a live object of at least `COUNT` words.
unsafe fn words<const COUNT: usize>(address: usize) -> [usize; COUNT] {
    // SAFETY: the caller's promise.
    unsafe { (address as *const [usize; COUNT]).read_volatile() }
}

/// The indices of the words that were zero in `before` and are not in `after`.
fn filled(before: &[usize], after: &[usize]) -> Vec<usize> {
    (0..before.len()).filter(|&at| before[at] == 0 && after[at] != 0).collect()
}

impl Offsets {
    /// Watches what changes in a new leaf when it gets its node, and in the node when it gets
    /// hooks.
    fn find(py: Python<'_>) -> PyResult<Option<Self>> {
        let torch = py.import("torch")?;
        let leaf = torch.call_method1("zeros", (1,))?.call_method0("requires_grad_")?;
        let Some(autograd) = TensorRef::of(&leaf).and_then(TensorRef::autograd) else {
            return Ok(None);
        };
        // SAFETY: the leaf owns its `AutogradMeta`, which is larger than what is read.
        let read_leaf = || unsafe { words::<AUTOGRAD_WORDS>(autograd) };
        let before = read_leaf();
        let edge = with_grad(true, || leaf.call_method0("clone"))?
            .getattr("grad_fn")?
            .getattr("next_functions")?;
        let node_object = edge.get_item(0)?.get_item(0)?;
        let after = read_leaf();
        let ([node @ owners] | [node, owners]) = filled(&before, &after)[..] else {
            return Ok(None);
        };
        // SAFETY: `node_object` keeps the node alive, which is larger than what is read.
        let read_node = || unsafe { words::<NODE_WORDS>(after[node]) };
        let mut hooks = [0; 2];
        for (place, register) in hooks.iter_mut().zip(["register_prehook", "register_hook"]) {
            let before = read_node();
            node_object.call_method1(register, (py.get_type::<PyAny>(),))?;
            let [start, _, _] = filled(&before, &read_node())[..] else { return Ok(None) };
            *place = start;
        }
        let offsets = Offsets { node, owners, hooks };
        let is_seen = offsets.has_hooks(autograd);
        drop((node_object, edge));
        Ok((is_seen && !offsets.has_hooks(autograd)).then_some(offsets))
    }

    fn has_hooks(&self, autograd: usize) -> bool {
        // SAFETY: the caller's tensor owns the `AutogradMeta`. Its weak pointer keeps the count of
        // owners in memory, behind a table of methods, and the node is read only if it has an
        // owner.
        unsafe {
            let leaf = words::<AUTOGRAD_WORDS>(autograd);
            let is_alive = leaf[self.owners] != 0 && words::<2>(leaf[self.owners])[1] as u32 != 0;
            is_alive
                && self
                    .hooks
                    .iter()
                    .any(|&start| *(leaf[self.node] as *const usize).add(start) != 0)
        }
    }
}

pub(super) fn offsets(py: Python<'_>) -> Option<&Offsets> {
    static OFFSETS: PyOnceLock<Option<Offsets>> = PyOnceLock::new();
    let find = || or_slower_way("hooks on a leaf's node", Offsets::find(py).ok().flatten());
    OFFSETS.get_or_init(py, find).as_ref()
}

/// Whether the leaf's `AccumulateGrad` node may have hooks. The answer is conservative: it can be
/// true after all hooks have been removed, or when the offsets are unknown.
pub fn may_have_node_hooks(leaf: &Bound<'_, PyAny>) -> bool {
    let Some(tensor) = TensorRef::of(leaf) else { return false };
    let Some(autograd) = tensor.autograd() else { return tensor.requires_grad() };
    autograd != 0 && offsets(leaf.py()).is_none_or(|offsets| offsets.has_hooks(autograd))
}
