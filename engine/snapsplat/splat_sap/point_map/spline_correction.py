"""Correct a prior's low-frequency error with B-splines: the analytic initialization of Splat-SAP's translation.

A monocular prior is accurate locally but not globally. Stereo is accurate globally but noisy locally.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.splat_sap.point_map.control_points import ControlPoints, solve_irls

KNOT_COUNT = 9  # along each image side
# Regularization weights per control point: on the splines' curvature and slope, and on the gain's magnitude.
CURVATURE_WEIGHT, SLOPE_WEIGHT, GAIN_WEIGHT = 1e-4, 1e-4, 1e-2
# Depth detail saturates at this multiple of its median magnitude, plus this fraction of the median inverse depth.
DETAIL_SATURATION_RATIO, MIN_DETAIL_FRACTION = 4.0, 1e-3


def fit_spline_correction(inverse_depth: Float[Tensor, "h w"], control_points: ControlPoints) -> Float[Tensor, "h w"]:
    """Fit a smoothly varying gain and offset to `control_points`, and return `inverse_depth` with both applied."""
    (height, width), median = inverse_depth.shape, control_points.inverse_depth.median()
    row_basis, column_basis = _compute_bspline_basis(height, median), _compute_bspline_basis(width, median)
    indices = control_points.indices
    basis = (row_basis[indices // width, :, None] * column_basis[indices % width, None]).flatten(1)
    prior_values = control_points.gather_values(inverse_depth)
    design_matrix = torch.cat([basis * (prior_values / median)[:, None], basis], 1)
    rhs = control_points.inverse_depth - prior_values

    identity = torch.eye(KNOT_COUNT, dtype=basis.dtype, device=basis.device)
    slope, curvature = (difference.T @ difference for difference in (identity.diff(dim=0), identity.diff(2, dim=0)))
    axis_penalty = CURVATURE_WEIGHT * curvature + SLOPE_WEIGHT * slope
    smoothness = (
        torch.kron(axis_penalty, identity)
        + torch.kron(identity, axis_penalty)
        + 2 * CURVATURE_WEIGHT * torch.kron(slope, slope)
    )
    gain_penalty = smoothness + GAIN_WEIGHT * torch.kron(identity, identity) / KNOT_COUNT**2
    regularizer = torch.block_diag(gain_penalty, 4 * smoothness) * len(prior_values) / KNOT_COUNT

    def solve_weighted(weights: Tensor) -> tuple[Tensor, Tensor]:
        normal_matrix = design_matrix.T * weights @ design_matrix + regularizer
        coefficients = torch.linalg.solve(normal_matrix, design_matrix.T @ (weights * rhs))
        return coefficients, design_matrix @ coefficients - rhs

    coefficients = solve_irls(solve_weighted, rhs).view(2, KNOT_COUNT, KNOT_COUNT)
    gain, offset = (row_basis @ coefficients @ column_basis.T).float()
    return inverse_depth * (1 + gain / float(median)) + offset


def compute_detail_correlation(inverse_depth: Float[Tensor, "h w"], control_points: ControlPoints) -> float:
    """Return the Pearson correlation of `inverse_depth` with `control_points`, after removing a spline fit from each.

    The low frequencies are excluded because the spline correction can fit them for any map.
    """
    constant_map, details = torch.full_like(inverse_depth, float(control_points.inverse_depth.median())), []
    for values in control_points.gather_values(inverse_depth), control_points.inverse_depth:
        smooth_map = fit_spline_correction(constant_map, ControlPoints(control_points.indices, values))
        detail = values - control_points.gather_values(smooth_map)
        saturation = DETAIL_SATURATION_RATIO * detail.abs().median() + MIN_DETAIL_FRACTION * constant_map[0, 0]
        details.append((detail / saturation).tanh())
    return float(torch.corrcoef(torch.stack(details))[0, 1].nan_to_num())


def _compute_bspline_basis(size: int, like: Tensor) -> Float[Tensor, "size knots"]:
    """Evaluate uniform quadratic B-splines at `size` evenly spaced positions, with the dtype and device of `like`."""
    coords = torch.linspace(0.5, KNOT_COUNT - 1.5, size, dtype=like.dtype, device=like.device)
    distances = (coords[:, None] - torch.arange(KNOT_COUNT, device=like.device)).abs()
    return 0.5 * (1.5 - distances).clamp(min=0).square() - 1.5 * (0.5 - distances).clamp(min=0).square()
