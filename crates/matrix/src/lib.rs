//! Matrix products, convolution and attention on the CPU.
