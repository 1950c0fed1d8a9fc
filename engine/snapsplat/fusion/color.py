"""Blending of a surface's color over the views that see it."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.fusion.visibility import SURFACE_DEPTH_TOLERANCE, compute_log_pixel_density
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import (
    box_blur,
    create_nearest_sampler,
    create_pixel_centers,
    reproject_pixels,
    resize_image,
    sample_image,
)
from snapsplat.ops.planes import resample_planes
from snapsplat.ops.posed_image import DepthView, PosedImage

BLENDED_VIEW_COUNT = 3  # neighbors per view
BORDER_FEATHER_FRACTION = 0.1  # of the long side; without the fade, view-dependent color leaves seams at image borders


def compute_blend_weights(view: DepthView, neighbors: Sequence[DepthView]) -> Float[Tensor, "views *b h w"]:
    """Return the weight of `view` and of each of `neighbors` in the color of each working pixel of `view`.

    A neighbor's weight rises with its depth agreement and its pixel density on the surface.
    """
    log_density = compute_log_pixel_density(view)
    weights = [(compute_border_weight(*create_pixel_centers(view.planes), view.camera) + 0.01).expand_as(log_density)]
    for neighbor in neighbors:
        u, v, inverse_depth = reproject_pixels(view.inverse_depth, view.camera, neighbor.camera)
        maps = torch.stack([neighbor.inverse_depth * neighbor.posed_image.mask, compute_log_pixel_density(neighbor)])
        weight, log_density_ratio = _compare_surfaces(u, v, inverse_depth, log_density, maps, neighbor.camera)
        weights.append(weight * box_blur(log_density_ratio, 3).exp())
    return torch.stack(weights)


def blend_view_colors(
    view: DepthView, fine_images: Sequence[PosedImage], weights: Float[Tensor, "views *b h w"]
) -> Float[Tensor, "3 *b p q"]:
    """Average the first of `fine_images`, which is `view` at a higher resolution, with the others, warped into it."""
    fine_image = fine_images[0]
    fine_inverse_depth = resample_planes(view.planes, fine_image.mask)[0]
    weights = resize_image(weights, *fine_image.mask.shape[-2:])
    color_sum = fine_image.image * weights[0]
    for neighbor_image, weight in zip(fine_images[1:], weights[1:], strict=True):
        fine_u, fine_v, _ = reproject_pixels(fine_inverse_depth, fine_image.camera, neighbor_image.camera)
        color_sum.addcmul_(sample_image(neighbor_image.image, fine_u, fine_v), weight)
    return color_sum.div_(weights.sum(0))


@fuse_elementwise(neighbor_maps=1)
def _compare_surfaces(
    u: Tensor, v: Tensor, inverse_depth: Tensor, log_density: Tensor, neighbor_maps: Tensor, camera: Camera
) -> tuple[Tensor, Tensor]:
    """Return the weight of the neighbor's pixels at (u, v), and half the logarithm of their relative density."""
    neighbor_inverse_depth, neighbor_log_density = create_nearest_sampler(u, v, camera)(neighbor_maps)
    depth_error = (neighbor_inverse_depth / inverse_depth.clamp(min=1e-9) - 1).abs()
    depth_weight = (1.5 - depth_error / SURFACE_DEPTH_TOLERANCE).clamp(0, 1)
    return compute_border_weight(u, v, camera) * depth_weight, 0.5 * (neighbor_log_density - log_density).clamp(-3, 1)


@fuse_elementwise()
def compute_border_weight(u: Tensor, v: Tensor, camera: Camera) -> Tensor:
    """Return a weight that rises linearly from 0 at the image border to 1 at BORDER_FEATHER_FRACTION inside it."""
    border_distance = torch.minimum(u.minimum(camera.width - u), v.minimum(camera.height - v))
    long_side = (camera.width + camera.height + abs(camera.width - camera.height)) / 2  # `max` cannot be traced
    return (border_distance / (BORDER_FEATHER_FRACTION * long_side)).clamp(0, 1)
