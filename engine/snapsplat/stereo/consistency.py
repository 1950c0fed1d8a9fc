"""Geometric and photometric verification of a depth map against other views."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import box_blur, is_inside_image, reproject_pixels, sample_image
from snapsplat.stereo.kernels.depth_agreement.dispatch import compute_depth_agreement
from snapsplat.stereo.stereo_view import StereoView


def compute_consistency_mask(
    view: StereoView, inverse_depth: Float[Tensor, "*b h w"], other_views: Sequence[StereoView]
) -> Bool[Tensor, "*b h w"]:
    """Return where `inverse_depth` matches the foreground depth of any of `other_views`, without isolated pixels.

    The background of `view` counts as consistent.
    """
    agreement = compute_depth_agreement(view, other_views, inverse_depth)
    return _remove_isolated_pixels(agreement, view.posed_image.mask, view.background_mask)


@fuse_elementwise()
def _remove_isolated_pixels(agreement: Tensor, mask: Tensor, background_mask: Tensor) -> Tensor:
    return (box_blur(agreement, 2) * agreement > 0.45) & mask | background_mask


def compute_ncc(
    view: StereoView, inverse_depth: Float[Tensor, "*b h w"], other_views: Sequence[StereoView]
) -> Float[Tensor, "*b h w"]:
    """Return the best 9 x 9 NCC (0 to 1) of high-pass gray values with `other_views`, warped by `inverse_depth`."""
    reference, best_ncc = view.gray - box_blur(view.gray, 2), torch.zeros_like(view.gray)
    reference_variance = box_blur(reference * reference, 4)
    for other in other_views:
        u, v, _ = reproject_pixels(inverse_depth, view.camera, other.camera)
        warped = sample_image(other.gray[None], u, v)[0]
        covariance, warped_variance = box_blur(_compute_high_pass_products(reference, warped, u, v, other.camera), 4)
        best_ncc = best_ncc.maximum(covariance * (reference_variance * warped_variance + 1e-14).rsqrt())
    return best_ncc


@fuse_elementwise()
def _compute_high_pass_products(reference: Tensor, warped: Tensor, u: Tensor, v: Tensor, camera: Camera) -> Tensor:
    high_pass = (warped - box_blur(warped, 2)) * is_inside_image(u, v, camera)
    return torch.stack([reference, high_pass]) * high_pass
