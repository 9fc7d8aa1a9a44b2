//! The dispatch keys that a thread includes and excludes.
//!
//! They lie in a thread-local, which Windows and macOS do not export. Every system exports the
//! constructor of a guard that keeps the thread's address of it, so a thread makes one such guard.

use std::ptr::NonNull;

use pyo3::prelude::*;

use super::symbols::{Libraries, Mangled, ask_python, or_slower_way};
use super::{Finally, torch};
use crate::helpers;
use crate::private::core as torch_core;

/// The included and the excluded keys, each as a difference from the default.
type KeySets = [u64; 2];

/// Room for an `IncludeDispatchKeyGuard`, which is an address and a set of keys, and to spare.
type Guard = [u64; 8];
type Constructor = unsafe extern "C" fn(*mut Guard, u64);

const CONSTRUCTOR: Mangled = Mangled {
    itanium: "_ZN3c104impl23IncludeDispatchKeyGuardC1ENS_14DispatchKeySetE",
    msvc: "??0IncludeDispatchKeyGuard@impl@c10@@QEAA@VDispatchKeySet@2@@Z",
};

pub(super) enum LocalKeys {
    Direct(Constructor),
    Python { defaults: KeySets },
}

thread_local! {
    static ADDRESS: Option<NonNull<KeySets>> = match torch().local_keys {
        LocalKeys::Direct(constructor) => NonNull::new(guard(constructor)[0] as *mut KeySets),
        LocalKeys::Python { .. } => None,
    };
}

/// A guard that includes no key. It changes nothing, so it needs no destructor.
fn guard(constructor: Constructor) -> Guard {
    let mut guard = Guard::default();
    // SAFETY: there is room for the object, and a `DispatchKeySet` is passed as its bits.
    unsafe { constructor(&raw mut guard, 0) };
    guard
}

/// The keys themselves, not their differences from the default.
fn from_python(py: Python<'_>) -> PyResult<KeySets> {
    let core = torch_core(py)?;
    let bits = |getter| core.call_method0(getter)?.call_method0("raw_repr")?.extract();
    Ok([bits("_dispatch_tls_local_include_set")?, bits("_dispatch_tls_local_exclude_set")?])
}

impl LocalKeys {
    pub fn find(libraries: &Libraries, core: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: the signature is that of `LocalDispatchKeySet.h`.
        let constructor = match unsafe { libraries.cpp_function(CONSTRUCTOR) } {
            Some(constructor) if leads_to_keys(constructor, core)? => Some(constructor),
            _ => None,
        };
        if let Some(constructor) = or_slower_way("the thread's dispatch keys", constructor) {
            return Ok(Self::Direct(constructor));
        }
        let defaults = helpers::probes(core.py())?.call_method0("default_dispatch_keys")?;
        Ok(Self::Python { defaults: defaults.extract()? })
    }
}

/// Whether a guard has the expected shape, and its address shows what toggling autocast changes.
fn leads_to_keys(constructor: Constructor, core: &Bound<'_, PyAny>) -> PyResult<bool> {
    let before = from_python(core.py())?;
    let [address, keys, rest @ ..] = guard(constructor);
    let is_address = address != 0 && address != before[0] && address.is_multiple_of(8);
    if !is_address || ![0, before[0]].contains(&keys) || rest != [0; 6] {
        return Ok(false);
    }
    // SAFETY: the guard's only pointer is that to this thread's keys.
    let read = || unsafe { (address as *const KeySets).read_volatile() };
    let enable = |enabled: bool| core.call_method1("set_autocast_enabled", ("cpu", enabled));
    let was_enabled = core.call_method1("is_autocast_enabled", ("cpu",))?.is_truthy()?;
    let read_before = read();
    enable(!was_enabled)?;
    let change = difference(read_before, read());
    let after = from_python(core.py());
    enable(was_enabled)?;
    Ok(change != [0, 0] && change == difference(before, after?))
}

fn difference(first: KeySets, second: KeySets) -> KeySets {
    [first[0] ^ second[0], first[1] ^ second[1]]
}

#[inline]
pub(super) fn now() -> KeySets {
    if let Some(keys) = ADDRESS.with(|address| *address) {
        // SAFETY: the keys are this thread's own.
        return unsafe { keys.read() };
    }
    let LocalKeys::Python { defaults } = torch().local_keys else {
        unreachable!("a guard has an address");
    };
    difference(ask_python(from_python), defaults)
}

/// Runs `f` with autocast off on every device.
pub(super) fn without_autocast<R>(f: impl FnOnce() -> R) -> R {
    let Some(keys) = ADDRESS.with(|address| *address) else {
        let guard = ask_python(|py| {
            let guard = torch_core(py)?.call_method0("_DisableAutocast")?;
            guard.call_method0("__enter__")?;
            Ok(guard.unbind())
        });
        let exit = |py: Python<'_>| guard.call_method1(py, "__exit__", ((), (), ())).map(drop);
        let _restore = Finally(|| _ = Python::attach(exit));
        return f();
    };
    let keys = keys.as_ptr();
    // SAFETY: the keys are this thread's own, and no reference to them is held across `f`.
    let excluded =
        unsafe { std::ptr::replace(&raw mut (*keys)[1], (*keys)[1] & !torch().keys.any_autocast) };
    // SAFETY: as above.
    let _restore = Finally(|| unsafe { (*keys)[1] = excluded });
    f()
}
