"""A layer of coarse Gaussians behind and around a view's surfaces, which fills disocclusions in novel views."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from snapsplat.core.cameras import Camera
from snapsplat.fusion.free_space import FreeSpace, unproject_pixels
from snapsplat.fusion.visibility import ViewVisibility
from snapsplat.ops.camera_batch import select_point_cameras
from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import (
    create_nearest_sampler,
    create_pixel_centers,
    downsample_2x,
    is_inside_image,
    max_filter,
    min_filter,
    pad_replicate,
    reproject_pixels,
)
from snapsplat.ops.posed_image import DepthView
from snapsplat.ops.surfels import create_surface_gaussians

TARGET_GRID_LONG_SIDE = 32  # cells; the cell size is rounded to a power of 2
MIN_GRID_LEVEL = 4  # with finer cells in the small training scenes, the networks learn to rely on the fill layer
BACKGROUND_EXTENSION_CELLS = 2  # how far a background surface is extended behind a foreground
DEPTH_MARGIN = 0.06  # behind the farthest surface, relative to its inverse depth
BORDER_PADDING_FRACTION = 0.3  # of the long side, by which the layer extends beyond the image
PUSH_BACK_FACTOR = 0.85  # multiplies the inverse depth of a cell that would occlude a neighbor's surface
MAX_PUSH_BACK_COUNT = 5
COLOR_DEPTH_SCALE = 0.04  # a pixel nearer than a cell by this log ratio has 1/e of the weight in the cell's color
MIN_HOLE_FRACTION = 0.25  # of a cell's pixels that lie in free space, for the cell to replace them
FREE_SPACE_TEST_RADIUS_CELLS = 1.5  # the distance from its center to which a cell must stay out of free space
SIGMA_CELLS = 0.7
OPACITY = 0.98


def create_fill_layer(
    view: DepthView, visibility: ViewVisibility, neighbor_views: Sequence[DepthView], free_space: FreeSpace
) -> Gaussians:
    """Create one fronto-parallel Gaussian per grid cell, behind the surfaces of `view` and of `neighbor_views`."""
    keep_mask = visibility.keep_mask
    grid_level = max(MIN_GRID_LEVEL, (max(keep_mask.shape[-2:]) * 3 // (2 * TARGET_GRID_LONG_SIDE)).bit_length() - 1)
    cell_size = 2**grid_level
    inverse_depth = min_filter(downsample_2x(view.inverse_depth, torch.minimum, grid_level), BACKGROUND_EXTENSION_CELLS)
    padding = (round(BORDER_PADDING_FRACTION * max(inverse_depth.shape[-2:])),) * 4
    inverse_depth = pad_replicate(inverse_depth, *padding) * (1 - DEPTH_MARGIN)
    cell_centers = torch.broadcast_tensors(*create_pixel_centers(inverse_depth))
    u, v = ((centers - padding[0]) * cell_size for centers in cell_centers)

    inverse_depth, is_occluding, is_outside_neighbors = _push_back_cells(
        view.camera, u, v, inverse_depth, neighbor_views, cell_size
    )

    is_needed = max_filter(pad(downsample_2x(keep_mask, torch.maximum, grid_level), padding), 1) | is_outside_neighbors
    cell_mask = downsample_2x(view.posed_image.mask, torch.minimum, grid_level)
    cell_mask = pad_replicate(min_filter(cell_mask, BACKGROUND_EXTENSION_CELLS), *padding)
    # A cell in free space is removed. If it replaces removed pixels or lies outside all neighbors' images, its removal
    # would leave a hole, so it moves behind the whole scene.
    test_offsets = np.array([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]]) * (FREE_SPACE_TEST_RADIUS_CELLS * cell_size)
    du, dv = get_device_constant(test_offsets, inverse_depth.device).view(2, 5, *[1] * inverse_depth.ndim)
    test_depths = inverse_depth.expand(5, *inverse_depth.shape)
    votes = free_space.count_votes(unproject_pixels(view.camera, u + du, v + dv, test_depths))
    is_free = is_occluding | (votes.is_seen_through | votes.is_obstructing).view(test_depths.shape).any(0)
    removed_fraction = pad_replicate(downsample_2x(visibility.in_free_space.float(), level_count=grid_level), *padding)
    is_hole = is_outside_neighbors | (removed_fraction > MIN_HOLE_FRACTION)
    is_kept = cell_mask & torch.where(is_free, is_hole, is_needed | is_hole)

    # Colors are computed for the cells that any view of the batch keeps.
    rows, columns = is_kept.view(-1, *u.shape).any(0).nonzero().T
    final_depth = torch.where(is_free, inverse_depth.minimum(1 / free_space.background_depth), inverse_depth)
    coords = torch.stack([u, v])[:, rows, columns]
    surface_depth = inverse_depth[..., rows, columns] / (1 - DEPTH_MARGIN)
    colors = _compute_cell_colors(view, coords / cell_size, surface_depth, grid_level)
    positions = is_kept[..., rows, columns].nonzero().T
    planes = pad(final_depth[..., rows, columns][tuple(positions)][None], (0, 0, 0, 2))
    sigma, opacities = torch.full_like(planes[0], SIGMA_CELLS * cell_size), torch.full_like(planes[0], OPACITY)
    camera, colors = select_point_cameras(view.camera, positions), colors[tuple(positions)].T
    return create_surface_gaussians(camera, coords[:, positions[-1]], planes, sigma, opacities, colors)


def _push_back_cells(
    camera: Camera,
    u: Float[Tensor, "h w"],
    v: Float[Tensor, "h w"],
    inverse_depth: Float[Tensor, "*b h w"],
    neighbor_views: Sequence[DepthView],
    cell_size: int,
) -> tuple[Float[Tensor, "*b h w"], Bool[Tensor, "*b h w"], Bool[Tensor, "*b h w"]]:
    """Move each cell back by the fewest steps of PUSH_BACK_FACTOR after which it occludes none of `neighbor_views`.

    Return its inverse depth, whether it still occludes one, and whether it is outside all their images.
    """
    factors = get_device_constant(PUSH_BACK_FACTOR ** np.arange(1 + MAX_PUSH_BACK_COUNT), u.device)
    candidates, coords = inverse_depth.flatten(-2)[..., None] * factors, (u.reshape(-1, 1), v.reshape(-1, 1))
    is_occluding = is_inside = torch.zeros_like(candidates, dtype=torch.bool)
    for neighbor in neighbor_views:
        farthest_surface = min_filter(neighbor.inverse_depth * neighbor.posed_image.mask, cell_size // 2)
        projection = reproject_pixels(candidates, camera, neighbor.camera, coords)
        is_occluding, is_inside = _test_occlusion(
            is_occluding, is_inside, projection, farthest_surface, neighbor.camera, cell_size
        )
    step_counts = is_occluding[..., :-1].cumprod(-1).sum(-1, keepdim=True)
    inverse_depth, is_occluding, is_inside = (
        values.gather(-1, step_counts).view_as(inverse_depth) for values in (candidates, is_occluding, is_inside)
    )
    return inverse_depth, is_occluding, ~is_inside


@fuse_elementwise()
def _test_occlusion(
    is_occluding: Tensor,
    is_inside: Tensor,
    projection: tuple[Tensor, Tensor, Tensor],
    surface: Tensor,
    camera: Camera,
    margin: int,
) -> tuple[Tensor, Tensor]:
    """Add the cells whose `projection` into `camera` occludes its `surface`, and those inside its image."""
    u, v, inverse_depth = projection
    is_in_front = inverse_depth > create_nearest_sampler(u, v, camera)(surface)
    return is_occluding | is_inside_image(u, v, camera, margin) & is_in_front, is_inside | is_inside_image(u, v, camera)


def _compute_cell_colors(
    view: DepthView, cell_coords: Float[Tensor, "2 n"], inverse_depth: Float[Tensor, "*b n"], grid_level: int
) -> Float[Tensor, "*b n 3"]:
    """Average the nearby pixels that are at least as deep as each cell. Foreground colors would cause ghosting."""
    block_inverse_depth = downsample_2x(view.inverse_depth, torch.maximum, grid_level - 1)
    block_coords = torch.stack(torch.broadcast_tensors(*create_pixel_centers(block_inverse_depth)), -1).view(-1, 2) / 2
    log_depth_ratio = (inverse_depth[..., None] / block_inverse_depth.flatten(-2)[..., None, :]).log_().clamp_(max=0)
    distance_logits = torch.cdist(cell_coords.T, block_coords).square_().add_(0.5).log_().mul_(-2)
    weights = torch.add(distance_logits, log_depth_ratio, alpha=1 / COLOR_DEPTH_SCALE, out=log_depth_ratio).softmax(-1)
    return weights @ downsample_2x(view.posed_image.image, level_count=grid_level - 1).flatten(-2).movedim(0, -1)
