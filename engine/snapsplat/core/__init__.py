"""Data types and numpy math. Blender imports this package, so it must not import torch."""
