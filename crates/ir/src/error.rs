//! The error of every stage that knows nothing of Python.

/// A fault of the compiler's own. The call is answered by eager, and counted in `fallbacks`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);
