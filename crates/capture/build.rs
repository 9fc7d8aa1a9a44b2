//! Declares the private functions of CPython that PyO3 leaves out. On Windows a declaration must
//! name its library, which differs for each version of Python.

use std::{env, fs, path::Path};

const DECLARATIONS: &str = r#"
unsafe extern "C" {
    fn _PyType_Lookup(class: *mut ffi::PyTypeObject, name: *mut ffi::PyObject) -> *mut ffi::PyObject;
    fn _PyObject_GetDictPtr(object: *mut ffi::PyObject) -> *mut *mut ffi::PyObject;
}
"#;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let library = pyo3_build_config::get().lib_name().unwrap_or_default();
    let link = format!(r#"#[cfg_attr(windows, link(name = {library:?}, kind = "raw-dylib"))]"#);
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&folder).join("cpython.rs"), link + DECLARATIONS)
}
