//! Runs a schedule of kernels and foreign calls.
