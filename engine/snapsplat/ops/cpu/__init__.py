"""SIMD types and thread pools for the numba kernels."""
