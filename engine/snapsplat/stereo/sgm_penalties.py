"""The smoothness penalties of semi-global matching, in units of matching cost."""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import get_shifted_maps
from snapsplat.stereo.sgm_parameters import PATH_DIRECTIONS

P1 = 0.2  # for deviating by one label from the expected slope, or by one pixel of disparity from a neighbor's plane
P2 = 1.6  # for any larger change, between pixels of equal color
MIN_P2 = 0.25  # across the strongest image edge
P2_HALVING_CONTRAST = 0.08  # the L1 color distance that halves P2

JumpCosts = Float[Tensor, "paths *b h w"]


@fuse_elementwise(image=1)
def compute_jump_costs(image: Float[Tensor, "3 *b h w"]) -> JumpCosts:
    """Return P2, lowered at the edges of `image`, for the step that enters each pixel along each path."""
    shifted = get_shifted_maps(image, 1)
    contrast = torch.stack([shifted[4 - 3 * dy - dx] for dy, dx in PATH_DIRECTIONS]).sub_(image).abs_().sum(1)
    return (P2 / (1 + contrast / P2_HALVING_CONTRAST)).clamp(min=MIN_P2)
