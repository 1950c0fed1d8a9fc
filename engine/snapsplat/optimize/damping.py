"""Per-Gaussian factors on the steps of refinement, from how well the views constrain each Gaussian.

With few views, colors and opacities can reproduce the images on wrong geometry, which sharpens its errors in every
other view. So they may change only as far as the geometry is verified, and the means must remove the remaining error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import box_blur, is_inside_image, project_points, sample_nearest
from snapsplat.ops.posed_image import DepthView
from snapsplat.rasterizer.rendering import render_gaussians

DEPTH_TOLERANCE = 0.05  # relative; it includes the offset of coarse nodes behind their surface
WINDOW_RADIUS = 2  # working pixels, over which the confidence and the color error are averaged
SINGLE_VIEW_SCALE = 0.5  # for a Gaussian that fewer than two views see
FULL_SUPPORT_CONFIDENCE = 0.3  # of the second most confident view with a surface at the Gaussian
UNSUPPORTED_SCALE = 0.2  # of the appearance, without such a view
HALF_SCALE_ERROR = 0.05  # the draft's mean absolute color error (0 to 1) at which the appearance's factor is halved


class StepScales(NamedTuple):
    """Factors from 0 to 1."""

    geometry: Float[Tensor, " n"]
    appearance: Float[Tensor, " n"]


def compute_step_scales(
    draft: Gaussians, fill_layer: Gaussians, views: Sequence[DepthView], near_plane: float
) -> StepScales:
    """Compare each Gaussian of `draft` with the depth maps of `views`, and its render with their images."""
    scene = Gaussians.concatenate([draft, fill_layer])
    view_count, error_sum, best_confidence, second_confidence = draft.means.new_zeros(4, len(draft))
    for view in views:
        camera, mask = view.camera, view.posed_image.mask
        color_error = (render_gaussians(scene, camera, near_plane).color - view.posed_image.image).abs().mean(0)
        window_means = box_blur(torch.stack([view.confidence, color_error * mask]), WINDOW_RADIUS)
        maps = torch.cat([torch.where(mask, view.inverse_depth, torch.inf)[None], window_means])
        x, y, depth = project_points(draft.means, camera)
        u, v = (coordinate / depth.clamp(min=near_plane) for coordinate in (x, y))
        inverse_depth, confidence, error = sample_nearest(maps, u, v)
        depth_ratio = depth * inverse_depth
        is_visible = is_inside_image(u, v, camera) & (depth > near_plane) & (depth_ratio < 1 + DEPTH_TOLERANCE)
        confidence = confidence * (is_visible & (depth_ratio > 1 - DEPTH_TOLERANCE))
        second_confidence = second_confidence.maximum(confidence.minimum(best_confidence))
        best_confidence = best_confidence.maximum(confidence)
        view_count, error_sum = view_count + is_visible, error_sum.addcmul(error, is_visible)
    geometry = torch.where(view_count < 2, SINGLE_VIEW_SCALE, 1.0)
    support = (second_confidence / FULL_SUPPORT_CONFIDENCE).clamp(max=1)
    relative_error = error_sum / (HALF_SCALE_ERROR * view_count.clamp(min=1))
    appearance = (UNSUPPORTED_SCALE + (1 - UNSUPPORTED_SCALE) * support) / (1 + relative_error.square())
    return StepScales(geometry, geometry * appearance)
