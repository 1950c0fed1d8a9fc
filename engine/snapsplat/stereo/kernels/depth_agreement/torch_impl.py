"""The reference implementation of `dispatch.compute_depth_agreement`, for one view on any device."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.image import create_nearest_sampler, is_inside_image, reproject_pixels
from snapsplat.stereo.kernels.depth_agreement.parameters import DISPARITY_TOLERANCE_PX, RELATIVE_TOLERANCE
from snapsplat.stereo.stereo_view import MIN_DISPARITY_SCALE_RATIO, StereoView, compute_disparity_scale


def compute_depth_agreement(
    view: StereoView, other_views: Sequence[StereoView], inverse_depth: Float[Tensor, "h w"]
) -> Float[Tensor, "h w"]:
    agrees = torch.zeros_like(view.background_mask)
    for other in other_views:
        u, v, reprojected = reproject_pixels(inverse_depth, view.camera, other.camera)
        epipole_x, epipole_y, epipole_z = view.camera.compute_transfer_matrix(other.camera)[:, 3]
        min_scale = MIN_DISPARITY_SCALE_RATIO * compute_disparity_scale(other.camera, view.camera)
        disparity_scale = torch.hypot(epipole_x - u * epipole_z, epipole_y - v * epipole_z).clamp(min=min_scale)
        tolerance = DISPARITY_TOLERANCE_PX / disparity_scale + RELATIVE_TOLERANCE * reprojected
        sample_maps = create_nearest_sampler(u, v, other.camera)
        is_close = (sample_maps(other.inverse_depth) - reprojected).abs() < tolerance
        agrees |= is_close & is_inside_image(u, v, other.camera) & ~sample_maps(other.background_mask)
    return agrees.float()
