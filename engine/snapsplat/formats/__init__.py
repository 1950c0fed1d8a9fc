"""Splat file formats that need only numpy and plyfile."""
