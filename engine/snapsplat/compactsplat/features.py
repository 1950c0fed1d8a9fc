"""The input channels of the U-Net. All are invariant to the scale of the world."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.fusion.visibility import VISIBILITY_CHANNEL_COUNT, ViewVisibility
from snapsplat.ops.camera_batch import evaluate_cameras, to_operand
from snapsplat.ops.image import box_blur, max_filter, min_filter
from snapsplat.ops.posed_image import DepthView
from snapsplat.ops.surfels import compute_surface_slopes
from snapsplat.stereo.stereo_view import compute_disparity_scale

INPUT_CHANNEL_COUNT = VISIBILITY_CHANNEL_COUNT + 13


def compute_unet_inputs(
    view: DepthView, visibility: ViewVisibility, neighbor_views: Sequence[DepthView]
) -> Float[Tensor, "c *b h w"]:
    """Stack color, high-pass color, disparity edges, slopes, confidence, baseline-to-depth ratio and visibility."""
    image, inverse_depth = view.posed_image.image, view.inverse_depth
    disparity_scale = compute_disparity_scale(view.camera, neighbor_views[0].camera)
    log_baseline = np.log(disparity_scale / evaluate_cameras(lambda camera: camera.fx, view.camera) / 0.15)
    disparity_scale, log_baseline = to_operand([disparity_scale, log_baseline], view.camera)
    depth_differences = [
        inverse_depth - min_filter(inverse_depth, 1),
        max_filter(inverse_depth, 1) - inverse_depth,
        inverse_depth - box_blur(inverse_depth, 4),
    ]
    disparity_edges = (torch.stack(depth_differences) * disparity_scale).asinh() / 2
    log_baseline_ratio = (inverse_depth.log() + log_baseline).clamp(-3, 2) / 2
    stereo_quality = torch.stack([view.confidence * 2 - 1, log_baseline_ratio])
    high_pass = (6 * (image - box_blur(image, 1))).tanh()
    slopes = compute_surface_slopes(view.camera, view.planes) / 2
    return torch.cat([2 * image - 1, high_pass, disparity_edges, slopes, stereo_quality, visibility.features])
