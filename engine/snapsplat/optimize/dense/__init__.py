"""Optimization of a dense capture: fused kernels, densification and a coarse-to-fine schedule."""
