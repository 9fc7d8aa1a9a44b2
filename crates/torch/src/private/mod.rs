//! Every use of a private PyTorch name.

pub mod operators;
pub mod shim;
