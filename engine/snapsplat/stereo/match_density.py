"""The local density of consistent pixels: it exposes chance matches, and directs the planar prior's sampling."""

from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import box_blur, resize_image

ISOLATION_RADIUS_FRACTION = 1 / 16  # of the long side; a larger window reaches across the strip that one view shows
MIN_MATCH_DENSITY = 0.3  # the consistent fraction of the window of that radius
FRONTIER_GRID_LONG_SIDE = 16  # cells
MAX_FRONTIER_WEIGHT = 4.0  # of a pixel among unmatched ones, relative to one among consistent ones


def remove_isolated_matches(is_consistent: Bool[Tensor, "*b h w"]) -> Bool[Tensor, "*b h w"]:
    """Return `is_consistent` without the patches that unmatched pixels or the image border surround.

    A pixel that the other view does not show has no true match, so it takes the best false one. Two such regions can
    select each other, and pass the consistency check. They would then support their own depth through the planar prior.
    """
    radius = max(1, int(ISOLATION_RADIUS_FRACTION * max(is_consistent.shape[-2:])))
    density = box_blur(pad(is_consistent.float(), (radius,) * 4), radius)[..., radius:-radius, radius:-radius]
    return is_consistent & (density > MIN_MATCH_DENSITY)


def compute_frontier_weights(is_consistent: Bool[Tensor, "*b h w"]) -> Float[Tensor, "*b h w"]:
    """Return a weight from 1 to MAX_FRONTIER_WEIGHT, which rises with the unmatched fraction around each pixel."""
    height, width = is_consistent.shape[-2:]
    rows, columns = (max(1, side * FRONTIER_GRID_LONG_SIDE // max(height, width)) for side in (height, width))
    weights = torch.where(is_consistent[None], 1.0, MAX_FRONTIER_WEIGHT)
    return resize_image(resize_image(weights, rows, columns), height, width)[0]


@lru_cache(8)
@torch.inference_mode(False)
def get_morton_order(height: int, width: int, device: torch.device) -> Int[Tensor, " n"]:
    """Return the flat pixel indices along the Z-order curve, as a shared tensor. Its intervals are compact in 2D."""
    size = max(height, width)
    bits = np.arange(size.bit_length())
    codes = ((np.arange(size)[:, None] >> bits & 1) << 2 * bits).sum(1)
    return copy_to_device(np.argsort(2 * codes[:height, None] + codes[:width], axis=None, kind="stable"), device)
