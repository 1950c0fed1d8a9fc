"""A depth prior for textureless pixels, extrapolated from consistent points of similar color and position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.camera_batch import PerView, to_operand
from snapsplat.ops.devices import copy_to_device, get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import apply_transfer, create_nearest_sampler, get_transfer_matrix, resize_image
from snapsplat.ops.planes import Planes, apply_median_filter, fit_planes, smooth_planes, to_plane_coefficients
from snapsplat.stereo.kernels.dominant_planes.dispatch import fit_dominant_planes
from snapsplat.stereo.kernels.weighted_quantile.dispatch import compute_weighted_quantile
from snapsplat.stereo.kernels.weighted_quantile.parameters import BIN_COUNT
from snapsplat.stereo.match_density import compute_frontier_weights, get_morton_order
from snapsplat.stereo.stereo_view import StereoView
from snapsplat.stereo.view_graph import InverseDepthRange

PLANE_INLIER_TOLERANCE_PX = 0.7  # of disparity
MIN_PLANE_INLIER_FRACTION = 0.03  # of the support points, for a plane's gradient to be extrapolated
SUPPORT_POINT_COUNT = 400
INVALID_INVERSE_DEPTH = -1e9  # an outlier of every plane
GRID_LONG_SIDE = 96  # cells on which the prior is evaluated

Points = Float[Tensor, "3 *b 1 n"]  # u, v and inverse depth, shaped as an image with one row


@dataclass(frozen=True, eq=False)
class PlanarPrior:
    planes: Planes
    dominant_planes: Float[Tensor, "3 *b k"]  # such as walls and floors, in the form of `to_plane_coefficients`


def estimate_planar_prior(
    reference: StereoView,
    planes: Planes,
    source_views: Sequence[StereoView],
    depth_range: InverseDepthRange,
    disparity_scale: PerView,
    rngs: Sequence[np.random.Generator],
) -> PlanarPrior:
    """Fit dominant planes to the consistent points of `reference` and `source_views`, and extrapolate the points.

    `planes` is the current estimate of `reference`. Its background pixels get a plane beyond `depth_range`. `rngs` has
    one generator per view.
    """
    camera, tolerance = reference.camera, PLANE_INLIER_TOLERANCE_PX / disparity_scale
    points = _sample_consistent_points(reference, None, 3 * SUPPORT_POINT_COUNT, rngs)
    point_planes = _sample_plane_coefficients(smooth_planes(planes, camera.fx, 5, reference.confidence), points, camera)
    source_points = [_sample_consistent_points(view, camera, SUPPORT_POINT_COUNT, rngs) for view in source_views[:2]]
    all_points = torch.cat([points, *source_points], -1)
    dominant_planes = fit_dominant_planes(all_points[..., 0, :], point_planes[..., 0, ::19], tolerance)
    if reference.ground_coefficients is not None:
        ground_plane = get_device_constant(reference.ground_coefficients, planes.device)
        dominant_planes[..., -1] = ground_plane.view(planes.shape[:-2])

    # An inlier of a dominant plane takes that plane's gradient. Other points are extrapolated as fronto-parallel,
    # because their own gradients are too noisy.
    support_points, inlier_tolerance = points[..., ::3], to_operand(1.5 * tolerance, camera)
    is_inlier = _test_plane_inliers(
        support_points, point_planes[1:, ..., ::3], dominant_planes[..., None], inlier_tolerance, camera.fx
    )
    inlier_fraction, plane_indices = (is_inlier * is_inlier.mean(-1, keepdim=True, dtype=torch.float32)).max(-2, True)
    gradients = dominant_planes[1:, ..., None, :].gather(-1, plane_indices.expand(2, *plane_indices.shape))
    extrapolated = _extrapolate_support_points(reference, support_points, gradients, inlier_fraction, depth_range)
    far = np.reshape(depth_range.far, (*planes.shape[1:-2], 1, 1))
    background_plane = get_device_constant([0.5 * far, 0 * far, 0 * far], planes.device)
    prior_planes = reference.raise_to_ground(fit_planes(extrapolated, camera.fx))
    return PlanarPrior(torch.where(reference.background_mask, background_plane, prior_planes), dominant_planes)


def _sample_consistent_points(
    view: StereoView, target_camera: Camera | None, count: int, rngs: Sequence[np.random.Generator]
) -> Points:
    """Draw `count` stratified samples of the consistent pixels of `view`, weighted by texture.

    With `target_camera`, the points are projected into it. Without, they are the view's own support points: these
    are stratified along both image axes, and denser next to the unmatched regions into which they are extrapolated.
    """
    weights = _compute_sampling_weights(view.confidence, view.texture).flatten(-2)
    if target_camera is None:
        order = get_morton_order(view.camera.height, view.camera.width, weights.device)
        weights = (weights * compute_frontier_weights(view.confidence == 1).flatten(-2)).index_select(-1, order)
    cdf = weights.cumsum(-1, dtype=torch.float64)
    fractions = np.reshape([(np.arange(count) + rng.random(count)) / count for rng in rngs], (*cdf.shape[:-1], count))
    indices = torch.searchsorted(cdf, cdf[..., -1:] * copy_to_device(fractions, cdf.device))[..., None, :]
    if target_camera is None:
        return _locate_points(order[indices.clamp_(max=len(order) - 1)], view.inverse_depth, view.camera, None, 0)
    transfer = get_transfer_matrix(view.camera, target_camera)
    return _locate_points(indices, view.inverse_depth, view.camera, transfer, 4 * target_camera.width)


@fuse_elementwise()
def _compute_sampling_weights(confidence: Tensor, texture: Tensor) -> Tensor:
    return (confidence == 1) * texture + 1e-9


@fuse_elementwise(transfer=2)
def _locate_points(
    indices: Int[Tensor, "*b 1 n"], inverse_depths: Tensor, camera: Camera, transfer: Any, max_distance: int
) -> Points:
    """Return the points at the flat pixel `indices`. After a `transfer`, those beyond `max_distance` are invalid."""
    indices = indices.clamp(max=camera.width * camera.height - 1)
    u, v = indices % camera.width + 0.5, indices // camera.width + 0.5
    inverse_depth = create_nearest_sampler(u, v, camera)(inverse_depths)
    if transfer is not None:
        u, v, inverse_depth = apply_transfer(transfer, inverse_depth, u, v)
        is_invalid = (inverse_depth <= 0) | (u.abs() + v.abs() > max_distance)
        inverse_depth = inverse_depth.masked_fill(is_invalid, INVALID_INVERSE_DEPTH)
    return torch.stack([u, v, inverse_depth])


@fuse_elementwise(planes=1, points=1)
def _sample_plane_coefficients(planes: Planes, points: Points, camera: Camera) -> Float[Tensor, "3 *b 1 n"]:
    return to_plane_coefficients(create_nearest_sampler(points[0], points[1], camera)(planes), points[0], points[1])


@fuse_elementwise(points=1, gradients=1, candidates=1)
def _test_plane_inliers(
    points: Points,
    gradients: Float[Tensor, "2 *b 1 n"],
    candidates: Float[Tensor, "3 *b k 1"],
    tolerance: Tensor | float,
    focal_length: Tensor | float,
) -> Bool[Tensor, "*b k n"]:
    gradient_error = torch.hypot(*(gradients - candidates[1:])).sub_(torch.hypot(*candidates[1:]), alpha=0.3)
    u, v, inverse_depth = points
    depth_error = (candidates[0] - inverse_depth).addcmul_(candidates[1], u).addcmul_(candidates[2], v).abs_()
    return (depth_error < tolerance) & (gradient_error * focal_length < 0.5 * inverse_depth)


def _extrapolate_support_points(
    reference: StereoView,
    points: Points,
    gradients: Float[Tensor, "2 *b 1 n"],
    inlier_fraction: Float[Tensor, "*b 1 n"],
    depth_range: InverseDepthRange,
) -> Float[Tensor, "*b h w"]:
    """Return an inverse depth map: per grid cell, the weighted quantile of the planes through `points`."""
    camera, grid_camera = reference.camera, reference.camera.limit_size(GRID_LONG_SIDE)
    colors = resize_image(reference.posed_image.image, grid_camera.height, grid_camera.width, "bicubic").clamp(0, 1)
    long_side = max(camera.width, camera.height)
    cell_size = camera.width / grid_camera.width, camera.height / grid_camera.height
    cell_coords = _get_cell_coords(
        *colors.shape[-2:], cell_size[0] / long_side, cell_size[1] / long_side, colors.device
    )
    cells = torch.cat([cell_coords.view(2, *[1] * (colors.ndim - 3), *colors.shape[-2:]).expand_as(colors[:2]), colors])
    far, near = depth_range
    first_bin = np.maximum(1.5 * far - 0.5 * near, 0.03 * near)
    first_bin, bin_width = to_operand([first_bin, (1.5 * near - 0.5 * far - first_bin) / BIN_COUNT], camera)
    support_planes = _create_support_planes(
        points, gradients, inlier_fraction, colors, grid_camera, cell_size, long_side, first_bin, bin_width
    )
    bins = compute_weighted_quantile(cells.flatten(-2), support_planes[..., 0, :])
    inverse_depth = apply_median_filter(first_bin + bin_width * bins.view_as(colors[0]))
    return apply_median_filter(resize_image(inverse_depth[None], camera.height, camera.width)[0])


@lru_cache(8)
@torch.inference_mode(False)
def _get_cell_coords(height: int, width: int, scale_x: float, scale_y: float, device: torch.device) -> Tensor:
    """Return the scaled x and y of the cells' centers, as a shared tensor."""
    rows, columns = np.indices((height, width)) + 0.5
    return copy_to_device([columns * scale_x, rows * scale_y], device)


@fuse_elementwise(points=1, gradients=1, colors=1)
def _create_support_planes(
    points: Points,
    gradients: Tensor,
    inlier_fraction: Tensor,
    colors: Tensor,
    grid_camera: Camera,
    cell_size: tuple[float, float],
    long_side: int,
    first_bin: Tensor | float,
    bin_width: Tensor | float,
) -> Float[Tensor, "8 *b 1 n"]:
    """Return the argument of `compute_weighted_quantile`."""
    gradients = gradients * (inlier_fraction > MIN_PLANE_INLIER_FRACTION)
    intercepts = points[2:] - (points[:2] * gradients).sum(0) - first_bin
    point_colors = create_nearest_sampler(points[0] / cell_size[0], points[1] / cell_size[1], grid_camera)(colors)
    planes_in_bins = torch.cat([intercepts, gradients * long_side]) / bin_width
    return torch.cat([points[:2] / long_side, point_colors, planes_in_bins])
