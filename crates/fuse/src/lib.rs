//! Groups a graph of primitives into loop kernels.
