//! What can go wrong in loading, saving or calling a model.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

/// After any of these errors, the model can be called again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    /// The file is damaged, too new, or no model at all.
    #[error("{name} {problem}")]
    File { name: String, problem: String },
    /// An input is missing, or has the wrong dtype.
    #[error("{0}")]
    Type(String),
    /// An input has the wrong rank or size, or an option has a wrong value.
    #[error("{0}")]
    Value(String),
    /// The model met an element for which eager PyTorch would raise.
    #[error("an index is out of range, or another of the model's checks on its data has failed")]
    Index,
    #[error("there is not enough memory for {bytes} bytes")]
    Memory { bytes: usize },
}

/// A problem may quote the file, at any length.
const LONGEST_PROBLEM: usize = 400;

/// The text with its control characters escaped.
pub fn printable(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// Like [`Error`], from code that does not know the file's name.
pub enum Failure {
    /// Says what the Graph or the manifest has that it must not have.
    Invalid(String),
    Other(Error),
}

impl Failure {
    pub fn in_file(self, name: &str) -> Error {
        match self {
            Failure::Invalid(problem) => {
                let problem: String = problem.chars().take(LONGEST_PROBLEM).collect();
                let problem = format!("is not a valid model: {}", printable(&problem));
                Error::File { name: name.into(), problem }
            }
            Failure::Other(error) => error,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Other(error)
    }
}

impl From<firesteel_ir::Fault> for Failure {
    fn from(fault: firesteel_ir::Fault) -> Self {
        Failure::Invalid(fault.0)
    }
}

pub fn ensure(holds: bool, problem: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Invalid(problem.into())) }
}

/// The compiler and the routines assert what they rely on, so a panic means a Graph that they
/// cannot take.
pub fn catching_panics<R>(work: impl FnOnce() -> Result<R, Failure>) -> Result<R, Failure> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied());
        Err(Failure::Invalid(format!("the runtime cannot take it ({})", text.unwrap_or_default())))
    })
}
