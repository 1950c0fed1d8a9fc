"""The reference implementation of `dispatch.compute_matching_cost`, for one view on any device."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.devices import compute_in_chunks
from snapsplat.ops.image import create_pixel_centers, get_shifted_maps, is_inside_image, sample_image, sample_nearest
from snapsplat.stereo.kernels.matching_cost.parameters import COST_WEIGHTS, WINDOW_OFFSETS
from snapsplat.stereo.stereo_view import MIN_DISPARITY_SCALE_RATIO, StereoView, compute_disparity_scale

HYPOTHESES_PER_CHUNK = 1 << 24  # about 30 float32 temporaries are alive per hypothesis


def compute_matching_cost(
    reference: StereoView,
    source_views: Sequence[StereoView],
    planes: Float[Tensor, "3 h w k"],
    offsets: Float[Tensor, " d"],
) -> Float[Tensor, "h w d"]:
    shifted = get_shifted_maps(reference.colors, 1)
    differences = torch.stack([shifted[3 * y + x + 4] - shifted[4] for x, y in WINDOW_OFFSETS])
    weights = torch.exp2(differences.abs().sum(1) / -COST_WEIGHTS.bilateral_scale)
    weights = weights / weights.sum(0)
    centered, noise_variance = differences[:, 2] - (weights * differences[:, 2]).sum(0), COST_WEIGHTS.noise_std**2
    variance = (weights * centered.square()).sum(0) + noise_variance
    cost_range = COST_WEIGHTS.textureless_occlusion_cost - COST_WEIGHTS.occlusion_cost
    occlusion_cost = COST_WEIGHTS.occlusion_cost + cost_range * 4 * noise_variance / (variance + 3 * noise_variance)
    coords = torch.broadcast_tensors(*create_pixel_centers(variance))
    reference_maps = torch.cat(
        [torch.stack([*coords, variance, occlusion_cost]), shifted[4], weights, weights * centered]
    )[..., None]

    def compute_rows(rows: slice) -> Tensor:
        inverse_depth, grad_x, grad_y = planes[:, rows]
        source_costs = [
            _compute_source_costs(reference, source, reference_maps[:, rows], inverse_depth + offsets, grad_x, grad_y)
            for source in source_views
        ]
        photometric, geometric = (torch.stack(costs) for costs in zip(*source_costs, strict=True))
        return torch.lerp(photometric.mean(0), photometric.amin(0), COST_WEIGHTS.best_source_weight) + geometric.mean(0)

    height, width = variance.shape
    return compute_in_chunks(compute_rows, height, max(1, HYPOTHESES_PER_CHUNK // max(1, width * len(offsets))))


def _compute_source_costs(
    reference: StereoView,
    source: StereoView,
    reference_maps: Tensor,
    inverse_depth: Tensor,
    grad_x: Tensor,
    grad_y: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the photometric cost against `source`, and the geometric cost against its depth estimate."""
    u, v, variance, occlusion_cost, chroma_rg, chroma_bg, gray = reference_maps[:7]
    weights, weighted_centered = reference_maps[7:].chunk(2)
    transfer = reference.camera.compute_transfer_matrix(source.camera).tolist()
    x, y, z = (a * u + b * v + c + d * inverse_depth for a, b, c, d in transfer)
    inv_z = z.clamp(min=1e-4).reciprocal()
    x, y = x * inv_z, y * inv_z
    # The window is small enough to approximate the plane's homography by its Jacobian d(x, y) / d(u, v).
    (dx_du, dx_dv), (dy_du, dy_dv), (dz_du, dz_dv) = ((a + d * grad_x, b + d * grad_y) for a, b, _, d in transfer)
    dx_du, dx_dv = (dx_du - x * dz_du) * inv_z, (dx_dv - x * dz_dv) * inv_z
    dy_du, dy_dv = (dy_du - y * dz_du) * inv_z, (dy_dv - y * dz_dv) * inv_z
    is_visible = (z > 1e-4) & is_inside_image(x, y, source.camera) & (dx_du * dy_dv > dx_dv * dy_du)

    mean = mean_square = covariance = torch.zeros_like(x)
    for (du, dv), weight, weighted in zip(WINDOW_OFFSETS, weights, weighted_centered, strict=True):
        coords = (x + dx_du * du + dx_dv * dv).flatten(1), (y + dy_du * du + dy_dv * dv).flatten(1)
        value = sample_image(source.gray[None], *coords).view_as(x) - gray
        mean, mean_square = mean + weight * value, mean_square + weight * value * value
        covariance = covariance + weighted * value
    noise_variance = COST_WEIGHTS.noise_std**2
    source_variance = (mean_square - mean * mean).clamp(min=0) + noise_variance
    ncc = (covariance + noise_variance) * (source_variance * variance).rsqrt()
    source_maps = torch.cat([source.colors[:2], source.estimate])
    source_rg, source_bg, source_inverse_depth, confidence = sample_nearest(source_maps, x, y)
    color_distance = (source_rg - chroma_rg).abs() + (source_bg - chroma_bg).abs() + value.abs()
    color_cost = (color_distance / COST_WEIGHTS.max_color_distance).clamp(max=1)
    photometric = torch.lerp((1 - ncc).clamp(max=1), color_cost, COST_WEIGHTS.color_weight)

    epipole_x, epipole_y, epipole_z = (row[3] for row in transfer)
    min_scale = MIN_DISPARITY_SCALE_RATIO * compute_disparity_scale(source.camera, reference.camera)
    disparity_scale = torch.hypot(epipole_x - x * epipole_z, epipole_y - y * epipole_z).clamp(min=min_scale)
    # In units of the tolerance: above 1 the point violates the source's free space, and below -1 it is occluded.
    residual = (inverse_depth * inv_z - source_inverse_depth) * disparity_scale / COST_WEIGHTS.consistency_tolerance_px
    violation_cost = COST_WEIGHTS.free_space_cost + color_cost * COST_WEIGHTS.free_space_color_cost
    reward = (1 - residual.abs()).clamp(min=0) * COST_WEIGHTS.consistency_reward
    geometric = confidence * ((residual - 1).clamp(0, 1) * violation_cost - reward)
    photometric = photometric + (occlusion_cost - photometric) * confidence * (-1 - residual).clamp(0, 1)
    return torch.where(is_visible, photometric, occlusion_cost), torch.where(is_visible, geometric, 0)
