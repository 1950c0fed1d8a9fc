"""The CPU rasterizer: numba kernels for projection, tile intersection and alpha blending."""
