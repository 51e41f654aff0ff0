"""The transformer in C, for CPUs with AVX-512. The kernels are compiled on first use."""
