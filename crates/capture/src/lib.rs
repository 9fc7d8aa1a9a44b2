//! Records what a Python call does, and guards the record.

pub mod counters;
pub mod trace;
