"""Select the most reliable stereo depths, to which a prior is fitted and against which it is validated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.image import create_pixel_centers, min_filter
from snapsplat.ops.posed_image import DepthView
from snapsplat.stereo.stereo_view import StereoView

MIN_CONFIDENCE, MIN_TEXTURE = 0.7, 0.3  # thresholds on a control point's pixel; both scores run from 0 to 1
MAX_CONTROL_POINT_COUNT, MIN_CONTROL_POINT_COUNT = 3000, 50
CAUCHY_SCALE = 2.0  # the residual, in median absolute residuals, that has a weight of 0.5
IRLS_ITERATION_COUNT = 6


@dataclass(frozen=True, eq=False)
class ControlPoints:
    indices: Int[Tensor, " n"]  # row-major pixel indices
    inverse_depth: Float[Tensor, " n"]

    def gather_values(self, maps: Float[Tensor, "... h w"]) -> Float[Tensor, "... n"]:
        """Return the values of `maps` at the control points, as float64."""
        return maps.flatten(-2)[..., self.indices].double()


def select_control_points(view: DepthView, valid_mask: Tensor) -> ControlPoints | None:
    """Subsample the confident, textured pixels in `valid_mask`. Return None below MIN_CONTROL_POINT_COUNT."""
    is_confident = min_filter(view.confidence > MIN_CONFIDENCE, 1)
    is_reliable = is_confident & (StereoView(view.posed_image).texture > MIN_TEXTURE) & valid_mask
    indices = is_reliable.flatten().nonzero()[:, 0]
    if len(indices) < MIN_CONTROL_POINT_COUNT:
        return None
    count = min(MAX_CONTROL_POINT_COUNT, len(indices))
    indices = indices[torch.linspace(0, len(indices) - 1, count, device=indices.device).long()]
    return ControlPoints(indices, view.inverse_depth.flatten()[indices].double())


def solve_irls(solve_weighted: Callable[[Tensor], tuple[Tensor, Tensor]], residuals: Float[Tensor, " n"]) -> Tensor:
    """Run iteratively reweighted least squares with Cauchy weights, starting from `residuals`.

    `solve_weighted` maps per-point weights to a solution and its residuals.
    """
    for _ in range(IRLS_ITERATION_COUNT):
        weights = 1 / (1 + (residuals / (CAUCHY_SCALE * residuals.abs().median() + 1e-12)).square())
        solution, residuals = solve_weighted(weights)
    return solution


def compute_ray_directions(camera: Camera, like: Tensor) -> Float[Tensor, "3 h w"]:
    """Return the camera-space point at z = 1 for each pixel of `like`."""
    u, v = torch.broadcast_tensors(*create_pixel_centers(like))
    return torch.stack([(u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy, torch.ones_like(u)])
