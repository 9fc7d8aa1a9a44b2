//! Rewrites of tensor graphs.
