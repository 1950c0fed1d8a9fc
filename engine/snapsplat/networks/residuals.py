"""Row indices and bounds of a quadtree node's learned residuals. Zero residuals give the analytic Gaussian."""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.devices import copy_to_device

OFFSET_ROWS = slice(0, 2)  # image-plane offset, in node widths
DEPTH_ROW = 2  # offset along the camera ray, in working pixels
LOG_SCALE_ROW = 3  # logarithm of a factor on the Gaussian's width
ANISOTROPY_ROWS = slice(4, 6)
ROTATION_ROWS = slice(6, 9)
GEOMETRY_ROW_COUNT = 9  # the rows above are geometry; the rows below are appearance
OPACITY_ROW = 9  # logarithm of a factor on the optical depth
DETAIL_ROW = 10  # gain on the color difference between the node and its neighbors
COLOR_ROWS = slice(11, 14)
RESIDUAL_ROW_COUNT = 14

RESIDUAL_BOUNDS = (0.8, 0.8, 3.0, 1.2, 0.6, 0.6, 0.5, 0.5, 0.5, 4.0, 3.0, 1.0, 1.0, 1.0)  # maximum magnitude per row


def bound_residuals(residuals: Float[Tensor, "rows n"]) -> Float[Tensor, "rows n"]:
    """Map raw network outputs into +-RESIDUAL_BOUNDS with tanh. `residuals` holds all rows, or the geometry rows."""
    return torch.tanh(residuals) * copy_to_device(RESIDUAL_BOUNDS[: len(residuals)], residuals.device)[:, None]
