"""Cross-view visibility tests that select the pixels of a view that become Gaussians."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.camera_batch import PerView, to_operand
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import (
    apply_transfer,
    box_blur,
    create_nearest_sampler,
    create_pixel_centers,
    get_transfer_matrix,
    is_inside_image,
    max_filter,
)
from snapsplat.ops.posed_image import DepthView

SURFACE_DEPTH_TOLERANCE = 0.02  # the relative depth difference within which two points are on one surface
MIN_VIOLATION_COLOR_DISTANCE = 0.15  # L1; above it, an unverified depth counts as evidence of free space too
SEAM_OVERLAP_PX = 1  # between the parts of a surface that are assigned to different views
TIE_BREAK_PENALTY = 0.02  # per view index, so that views with equal scores do not fragment a surface
VISIBILITY_CHANNEL_COUNT = 11
COLOR_DIFFERENCE_CHANNELS = slice(7, 10)  # of `ViewVisibility.features`: tanh(4 x the mean RGB difference)


@dataclass(frozen=True, eq=False)
class ViewVisibility:
    valid_mask: Bool[Tensor, "*b h w"]  # neither masked nor in the free space of other views
    keep_mask: Bool[Tensor, "*b h w"]  # valid, and not assigned to a view with a higher score
    in_free_space: Bool[Tensor, "*b h w"]  # removed by the vote of all views; the fill layer replaces these pixels
    features: Float[Tensor, "11 *b h w"]  # cross-view counts and color errors, as network inputs


def compute_log_pixel_density(view: DepthView) -> Float[Tensor, "*b h w"]:
    """Return the logarithm of the number of pixels per unit of surface area."""
    return _compute_log_density(view.planes, view.camera)


@fuse_elementwise(planes=1)
def _compute_log_density(planes: Tensor, camera: Camera) -> Tensor:
    (u, v), (inverse_depth, grad_x, grad_y) = create_pixel_centers(planes), planes
    normal_z = inverse_depth - grad_x * (u - camera.cx) - grad_y * (v - camera.cy)
    normal_length = ((grad_x * camera.fx).square() + (grad_y * camera.fy).square() + normal_z.square()).sqrt()
    return (camera.fx * camera.fy * inverse_depth**3 / normal_length).log()


def compute_view_score(view: DepthView, view_index: PerView) -> Float[Tensor, "*b h w"]:
    """Return how well `view` sees each surface: highest where it is near, fronto-parallel and consistent."""
    score = compute_log_pixel_density(view) + (view.confidence > 0)
    return box_blur(box_blur(score, 6), 6) - to_operand(TIE_BREAK_PENALTY * view_index, view.camera)


def stack_surface_maps(view: DepthView, view_score: Float[Tensor, "*b h w"]) -> Float[Tensor, "4 *b h w"]:
    """Return `view_score`, the inverse depth, its maximum over 3 x 3 pixels, and the confidence."""
    return torch.stack([view_score, view.inverse_depth, max_filter(view.inverse_depth, 1), view.confidence])


def compute_visibility(
    view: DepthView,
    surface_maps: Float[Tensor, "4 *b h w"],
    in_free_space: Bool[Tensor, "*b h w"],
    neighbors: Sequence[tuple[DepthView, Tensor]],
) -> ViewVisibility:
    """Compare the points of `view` with `neighbors`, which are views with their `stack_surface_maps`."""
    image, mask = view.posed_image.image, view.posed_image.mask
    sums, has_better_view = view.planes.new_zeros(VISIBILITY_CHANNEL_COUNT - 1, *mask.shape), torch.zeros_like(mask)
    for neighbor, neighbor_maps in neighbors:
        neighbor_image, transfer = neighbor.posed_image, get_transfer_matrix(view.camera, neighbor.camera)
        neighbor_arguments = neighbor_maps, neighbor_image.image, neighbor_image.mask, neighbor.camera, transfer
        sums, has_better_view = _add_neighbor(sums, has_better_view, surface_maps, image, *neighbor_arguments)
    valid_mask, features = _evaluate_sums(sums, has_better_view, view.confidence, mask, in_free_space)
    keep_mask = valid_mask & max_filter(~has_better_view, SEAM_OVERLAP_PX)
    return ViewVisibility(valid_mask, keep_mask, in_free_space, features)


@fuse_elementwise(sums=1, surface_maps=1, image=1, neighbor_maps=1, neighbor_image=1, transfer=2)
def _add_neighbor(
    sums: Float[Tensor, "10 *b h w"],
    has_better_view: Bool[Tensor, "*b h w"],
    surface_maps: Tensor,
    image: Tensor,
    neighbor_maps: Tensor,
    neighbor_image: Tensor,
    neighbor_mask: Tensor,
    neighbor_camera: Camera,
    transfer: Any,
) -> tuple[Tensor, Tensor]:
    """Return `sums` and `has_better_view`, updated by the comparison with one neighbor."""
    support_count, free_space_violations, front_count, occluded_count, surface_count = sums[:5]
    surface_color_error, front_color_error = sums[5:7]
    u, v, inverse_depth = apply_transfer(transfer, surface_maps[1], *create_pixel_centers(image))
    sample_maps = create_nearest_sampler(u, v, neighbor_camera)
    score, surface, nearest_surface, confidence = sample_maps(neighbor_maps)
    is_inside = is_inside_image(u, v, neighbor_camera) & sample_maps(neighbor_mask)
    color_difference = sample_maps(neighbor_image) - image
    color_distance, is_consistent = color_difference.abs().sum(0), confidence > 0
    is_on_surface = is_inside & ((surface - inverse_depth).abs() < SURFACE_DEPTH_TOLERANCE * inverse_depth)
    is_seen_through = is_inside & (inverse_depth > nearest_surface * (1 + 1.5 * SURFACE_DEPTH_TOLERANCE))
    is_in_front = is_inside & (inverse_depth > surface * (1 + SURFACE_DEPTH_TOLERANCE))
    has_better_view |= is_on_surface & (score > surface_maps[0])
    support_count += is_on_surface & is_consistent
    free_space_violations += is_seen_through & (is_consistent | (color_distance > MIN_VIOLATION_COLOR_DISTANCE))
    front_count += is_in_front
    occluded_count += is_inside & (inverse_depth < surface * (1 - SURFACE_DEPTH_TOLERANCE))
    surface_count += is_on_surface
    surface_color_error.addcmul_(color_distance, is_on_surface)
    front_color_error.addcmul_(color_distance, is_in_front)
    sums[COLOR_DIFFERENCE_CHANNELS].addcmul_(color_difference, is_on_surface)
    return sums, has_better_view


@fuse_elementwise(sums=1)
def _evaluate_sums(
    sums: Tensor, has_better_view: Tensor, confidence: Tensor, mask: Tensor, in_free_space: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the `valid_mask` and the `features` of ViewVisibility."""
    support_count, free_space_violations, front_count, _, surface_count = sums[:5]
    surface_color_error, front_color_error = sums[5:7]
    valid_mask = (free_space_violations <= 0.5 * support_count * (confidence > 0)) & mask & ~in_free_space
    mean_errors = torch.cat([surface_color_error[None], sums[COLOR_DIFFERENCE_CHANNELS]]) / surface_count.clamp(min=1)
    mean_front_error = front_color_error / front_count.clamp(min=1)
    features = [sums[:5].log1p(), mean_front_error[None], (4 * mean_errors).tanh(), has_better_view[None]]
    return valid_mask, torch.cat(features)
