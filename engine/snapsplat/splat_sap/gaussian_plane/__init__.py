"""Splat-SAP stage 2: a plane of Gaussians in the target view."""
