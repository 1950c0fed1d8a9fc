"""Transform a prior from its own unit and frame to the camera's with a robust fit of Splat-SAP's three-axis scale S."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.splat_sap.point_map.control_points import ControlPoints, compute_ray_directions, solve_irls
from snapsplat.stereo.view_graph import InverseDepthRange

LINE_SAMPLE_COUNT = 128  # least-median candidates, each through two random control points
SCALE_RIDGE_WEIGHT = 1e-3  # keeps an axis's scale near 1 where the control points do not constrain it

PointMap = Float[Tensor, "3 h w"]


def fit_scale(
    values: Float[Tensor, "c h w"], camera: Camera, depth_range: InverseDepthRange, control_points: ControlPoints
) -> PointMap:
    """Return the prior as camera-space points. `values` holds depth or disparity (c = 1), or points (c = 3)."""
    directions = compute_ray_directions(camera, values)
    target = control_points.gather_values(directions) / control_points.inverse_depth
    residual_scale = control_points.inverse_depth**2  # converts a distance error to an inverse-depth error
    if len(values) == 1:
        points = directions / clamp_inverse_depth(_fit_inverse_depth(values[0], control_points), depth_range)
    else:
        transform = _fit_similarity_transform(control_points.gather_values(values), target, residual_scale).float()
        points = torch.einsum("ab,bhw->ahw", transform[:, :3], values) + transform[:, 3, None, None]
    source = control_points.gather_values(points)

    def solve_weighted(weights: Tensor) -> tuple[Tensor, Tensor]:
        weighted = source * weights * residual_scale.square()
        ridge = SCALE_RIDGE_WEIGHT * (weighted * source).sum() + 1e-30
        scale = ((weighted * target).sum(1, keepdim=True) + ridge) / ((weighted * source).sum(1, keepdim=True) + ridge)
        return scale, (scale * source - target).norm(dim=0) * residual_scale

    return points * solve_irls(solve_weighted, (source - target).norm(dim=0) * residual_scale).float()[..., None]


def project_onto_rays(points: PointMap, camera: Camera, depth_range: InverseDepthRange) -> Float[Tensor, "h w"]:
    """Return the inverse depth at which each pixel's ray passes closest to its point."""
    directions = compute_ray_directions(camera, points)
    return clamp_inverse_depth(directions.square().sum(0) / (directions * points).sum(0).clamp(min=1e-9), depth_range)


def clamp_inverse_depth(inverse_depth: Tensor, depth_range: InverseDepthRange) -> Tensor:
    """Clamp to the limits of the stereo hypotheses: 0.03 to 3 times `depth_range.near`."""
    return inverse_depth.clamp(0.03 * depth_range.near, 3 * depth_range.near)


def _fit_inverse_depth(values: Float[Tensor, "h w"], control_points: ControlPoints) -> Float[Tensor, "h w"]:
    """Fit a scale and a shift to `values` both as disparity and as depth, and return the better fit as inverse depth.

    Prior files do not state which of the two they hold.
    """
    samples, target = control_points.gather_values(values), control_points.inverse_depth
    disparity_line, disparity_error = _fit_line(samples, target, torch.ones_like(target))
    depth_line, depth_error = _fit_line(samples, 1 / target, target**2)
    if disparity_error <= depth_error:
        return values * disparity_line[0] + disparity_line[1]
    return 1 / (values * depth_line[0] + depth_line[1]).clamp(min=1e-9)


def _fit_line(x: Tensor, y: Tensor, residual_scale: Tensor) -> tuple[list[float], float]:
    """Return [slope, intercept] and the median absolute residual. `residual_scale` converts y to inverse depth."""
    sample_indices = np.random.default_rng(0).integers(len(x), size=(2, LINE_SAMPLE_COUNT, 1))
    first, second = torch.tensor(sample_indices, device=x.device)
    slopes = ((y[first] - y[second]) / (x[first] - x[second])).nan_to_num(0, 0, 0)
    residuals = (slopes * (x - x[first]) + y[first] - y) * residual_scale

    def solve_weighted(robust_weights: Tensor) -> tuple[Tensor, Tensor]:
        weights = robust_weights * residual_scale**2 / (robust_weights * residual_scale**2).sum()
        centered = x - weights @ x
        slope = weights @ (centered * y) / (weights @ centered.square() + 1e-30)
        line = torch.stack([slope, weights @ (y - slope * x)])
        return line, (slope * x + line[1] - y) * residual_scale

    line = solve_irls(solve_weighted, residuals[residuals[:, ::4].abs().median(1).values.argmin()])
    return line.tolist(), float(((line[0] * x + line[1] - y) * residual_scale).abs().median())


def _fit_similarity_transform(
    source: Float[Tensor, "3 n"], target: Float[Tensor, "3 n"], residual_scale: Tensor
) -> Float[Tensor, "3 4"]:
    """Fit a rotation, scale and translation with Umeyama's method, since a point map may be in any coordinate frame."""

    def solve_weighted(robust_weights: Tensor) -> tuple[Tensor, Tensor]:
        weights = robust_weights * residual_scale**2 / (robust_weights * residual_scale**2).sum()
        centered_source, centered_target = source - (source @ weights)[:, None], target - (target @ weights)[:, None]
        u, singular_values, vh = torch.linalg.svd(centered_target * weights @ centered_source.T)
        signs = singular_values.new_tensor([1, 1, float(torch.linalg.det(u @ vh).sign())])
        linear = u * signs @ vh * (singular_values @ signs / (centered_source.square().sum(0) @ weights + 1e-30))
        transform = torch.column_stack([linear, (target - linear @ source) @ weights])
        return transform, (linear @ centered_source - centered_target).norm(dim=0) * residual_scale

    return solve_irls(solve_weighted, (source - source.median(1, keepdim=True).values).norm(dim=0))
