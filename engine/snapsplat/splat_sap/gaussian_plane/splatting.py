"""Rasterize the Gaussian plane at the output resolution."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.threads import map_views
from snapsplat.ops.image import reproject_pixels, resize_image, sample_image
from snapsplat.ops.posed_image import PosedImage
from snapsplat.splat_sap.gaussian_plane.network import GaussianPlane

DEPTH_EDGE_FRACTION = 0.01  # upsampling does not interpolate where that would change the depth by more than this
NOMINAL_UPSCALE_FACTOR = 2  # output pixels per plane pixel that the scales assume; at a lower factor they shrink
NEIGHBOR_OFFSETS = ((1, 0), (0, 1), (1, 1), (1, -1))  # with their negations, the 8-neighborhood


def splat_plane(plane: GaussianPlane, source_images: Sequence[PosedImage], camera: Camera) -> Float[Tensor, "3 h w"]:
    """Render one Gaussian per pixel of `camera`.

    Each lies on its own pixel's ray, so it needs no projection or sorting: it accumulates into its 3 x 3 window.
    """
    size = camera.height, camera.width
    colors = _compute_colors(plane, source_images, camera)
    cos, sin = plane.rotation.cos(), plane.rotation.sin()
    colors_and_weights = torch.cat([colors, torch.ones_like(colors[:1])])
    scales = plane.scales * min(1, camera.width / plane.opacity.shape[1] / NOMINAL_UPSCALE_FACTOR)
    accumulator = pad(colors_and_weights, (1, 1, 1, 1))
    for x, y in NEIGHBOR_OFFSETS:
        squared_distance = (torch.stack([x * cos + y * sin, y * cos - x * sin]) / scales).square().sum(0, keepdim=True)
        contribution = colors_and_weights * resize_image((-0.5 * squared_distance.clamp(max=40)).exp(), *size)
        for sign in (1, -1):
            accumulator.narrow(1, 1 + sign * y, size[0]).narrow(2, 1 + sign * x, size[1]).add_(contribution)
    accumulator = accumulator[:, 1:-1, 1:-1]
    background, opacity = resize_image(plane.background, *size), resize_image(plane.opacity[None], *size)
    return torch.lerp(background, accumulator[:3] / accumulator[3], opacity)


def _compute_colors(
    plane: GaussianPlane, source_images: Sequence[PosedImage], camera: Camera
) -> Float[Tensor, "3 h w"]:
    """Return each Gaussian's color: the upsampled residual plus the weighted, warped `source_images`."""
    size = camera.height, camera.width

    def compute_source_contribution(index: int) -> Tensor:
        # Depth gets its gradient from `coarse_image`. Differentiating the bicubic sampling would double a step's cost.
        coarse = plane.inverse_depths[index, None].detach()
        nearest = resize_image(coarse, *size, "nearest-exact")[0]
        bilinear_offset = resize_image(coarse, *size)[0] - nearest
        inverse_depth = torch.addcmul(nearest, bilinear_offset, bilinear_offset.abs() < DEPTH_EDGE_FRACTION * nearest)
        u, v, _ = reproject_pixels(inverse_depth, camera, source_images[index].camera)
        colors = sample_image(source_images[index].image, u, v, "bicubic")
        return colors * resize_image(plane.detail_weights[index, None], *size)

    contributions = map_views(compute_source_contribution, len(source_images), plane.inverse_depths.device)
    return sum(contributions, resize_image(plane.color_residual, *size))
