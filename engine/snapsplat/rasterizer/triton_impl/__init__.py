"""The CUDA rasterizer: Triton kernels for projection, tile intersection and alpha blending."""
