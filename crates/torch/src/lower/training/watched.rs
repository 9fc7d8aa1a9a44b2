//! Finds the inputs and results that eager autograd would watch for writes.
//!
//! A formula may save a tensor and read only its sizes. The backward's Graph then shows no trace of it.

use firesteel_passes::partition::Port;
use pyo3::prelude::*;

use super::parts::Part;
use crate::lower::delivery::Packer;
use crate::lower::fake::Tracer;
use crate::private::lower::SavedTensors;

/// For each part, the ports whose memory its nodes have saved, with repeats.
pub fn ports(py: Python<'_>, parts: &[Part<'_>], tracer: &Tracer, packer: &Packer) -> PyResult<Vec<Vec<Port>>> {
    let mut saved = SavedTensors::default();
    let of_part = |part: &Part<'_>| {
        let mut ports = Vec::new();
        for node in &part.nodes {
            for fake in saved.of(node)?.iter().flat_map(|tensor| tracer.find(tensor)) {
                // A view as other numbers has a storage of its own here, but not in eager.
                let storage = tracer.fakes[tracer.ancestry(fake).last().unwrap_or(fake)].place.storage;
                let port = tracer.builder.input_of(storage).map(Port::Input).or_else(|| packer.port_of(storage));
                if port.is_some() && tracer.shares_version_with_origin(py, fake)? {
                    ports.extend(port);
                }
            }
        }
        Ok(ports)
    };
    parts.iter().map(of_part).collect()
}
