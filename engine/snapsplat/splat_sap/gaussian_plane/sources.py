"""Select the source views of a target camera, and project their point maps into it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.image import box_blur, is_inside_image, max_filter, min_filter, reproject_pixels, resize_image
from snapsplat.ops.posed_image import DepthView

SOURCE_VIEW_COUNT = 4
DISTANCE_EXPONENT = 2.0  # of the inverse distance weighting
DIRECTION_WEIGHT = 0.25  # an opposite view direction counts as a distance of 4 x this x the median scene depth
MAX_POINT_SPACING_PX = 1.6  # between projected points; a 3 x 3 morphological closing fills cracks up to this spacing
CRACK_DEPTH_RATIO = 0.97  # a pixel below this fraction of the closed inverse depth is background in a crack
SUBSAMPLE_STRIDE_PX = 8  # for a view's median depth and magnification
COLOR_BLEED_RADIUS_PX = 2  # pixels this close to a foreground may contain its color


class SourceView:
    """A view with the cached maps that all target cameras share."""

    def __init__(self, view: DepthView) -> None:
        self.view, self.camera = view, view.camera
        self._subsampled_inverse_depth = view.inverse_depth[::SUBSAMPLE_STRIDE_PX, ::SUBSAMPLE_STRIDE_PX].cpu()
        self.median_depth = 1 / float(self._subsampled_inverse_depth.median())

    @cached_property
    def stacked_maps(self) -> Float[Tensor, "7 h w"]:
        """RGB, inverse depth, the maximum inverse depth within COLOR_BLEED_RADIUS_PX, confidence, and the mask."""
        posed_image, inverse_depth = self.view.posed_image, self.view.inverse_depth
        occluder_inverse_depth = max_filter(inverse_depth, COLOR_BLEED_RADIUS_PX)
        maps = torch.stack([inverse_depth, occluder_inverse_depth, self.view.confidence, posed_image.mask])
        return torch.cat([posed_image.image * posed_image.mask, maps])

    @cached_property
    def high_pass_gray(self) -> Float[Tensor, "1 h w"]:
        gray = self.view.posed_image.image.mean(0, keepdim=True)
        return gray - 0.8 * box_blur(gray, 3)

    def compute_magnification(self, camera: Camera) -> float:
        """Return the median size of one working pixel of this view, in pixels of `camera`."""
        inverse_depth = self._subsampled_inverse_depth
        subsampled_camera = self.camera.with_size(*inverse_depth.shape[::-1])
        u, v, projected_inverse_depth = reproject_pixels(inverse_depth, subsampled_camera, camera)
        depth_ratios = (projected_inverse_depth / inverse_depth)[is_inside_image(u, v, camera)]
        return camera.fx / self.camera.fx * (float(depth_ratios.median()) if len(depth_ratios) else 1)

    def project_depth(self, camera: Camera) -> Float[Tensor, "h w"]:
        """Return the inverse depth of this view's nearest point in each pixel of `camera`, or 0 where it has none."""
        downscale_factor = math.ceil(self.compute_magnification(camera) / MAX_POINT_SPACING_PX)
        width, height = -(-camera.width // downscale_factor), -(-camera.height // downscale_factor)
        buffer_camera = camera.with_size(width, height)
        u, v, inverse_depth = reproject_pixels(self.view.inverse_depth, self.camera, buffer_camera)
        indices = v.clamp(0, height - 1).long() * width + u.clamp(0, width - 1).long()
        inverse_depth = inverse_depth * (is_inside_image(u, v, buffer_camera) & self.view.posed_image.mask)
        z_buffer = inverse_depth.new_zeros(height * width)
        z_buffer = z_buffer.scatter_reduce_(0, indices.flatten(), inverse_depth.flatten(), "amax").view(height, width)
        closed = min_filter(max_filter(z_buffer, 1), 1)
        z_buffer = torch.where(z_buffer < CRACK_DEPTH_RATIO * closed, closed, z_buffer)
        return resize_image(z_buffer[None], camera.height, camera.width, "nearest-exact")[0]


def select_source_views(sources: Sequence[SourceView], camera: Camera) -> dict[int, float]:
    """Map the indices of the SOURCE_VIEW_COUNT views nearest to `camera` to blend weights that sum to 1.

    A weight falls to nearly 0 before its view leaves the selection, so a moving camera sees no discontinuity.
    """
    distances = []
    for source in sources:
        direction_difference = np.square(source.camera.pose[:3, 2] - camera.pose[:3, 2]).sum()
        direction_distance = DIRECTION_WEIGHT * source.median_depth * direction_difference
        distances.append(math.hypot(*(source.camera.position - camera.position), direction_distance, 1e-4))
    scores = np.power(distances, -DISTANCE_EXPONENT)
    order = np.argsort(-scores, kind="stable")
    weights = scores[order[:SOURCE_VIEW_COUNT]] - 0.98 * scores[order[SOURCE_VIEW_COUNT:]].max(initial=0)
    return dict(zip(order.tolist(), (weights / weights.sum()).tolist(), strict=False))
