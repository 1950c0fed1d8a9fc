"""Per-scene optimization of Gaussians against the input images."""
