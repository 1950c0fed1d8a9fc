"""The pixels that show no surface: those of a background region that have its color."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.ops.image import max_filter, min_filter
from snapsplat.ops.posed_image import PosedImage

MAX_BLACK_INTENSITY = 0.06  # of any channel
MIN_SKY_BLUE_EXCESS = 0.12  # blue minus red
MIN_SKY_BLUE, MIN_OVERCAST_BLUE = 0.5, 0.78
MAX_OVERCAST_WARMTH = 0.03  # red or green minus blue; lamps tint a white ceiling more
MAX_SKY_CONTRAST = 0.02  # the range of green in a 3 x 3 window
MIN_DISOCCLUSION_RADIUS_PX = 3  # smaller uniform regions of a moving subject are likely shadows


def compute_background_mask(posed_image: PosedImage) -> Bool[Tensor, "*b h w"]:
    """Return the pixels of `posed_image.background_regions` that have their region's color.

    Textureless regions match at any depth. Stereo would give them the depth of the nearest silhouette, where they
    would occlude the subject in other views.
    """
    if posed_image.background_regions is None:
        return torch.zeros_like(posed_image.mask)
    return (classify_background_colors(posed_image) & posed_image.background_regions).any(0)


def classify_background_colors(
    posed_image: PosedImage, max_sky_contrast: float = MAX_SKY_CONTRAST
) -> Bool[Tensor, "2 *b h w"]:
    """Return the unmasked pixels that are black, and those that are uniform and have the color of any sky."""
    red, green, blue = image = posed_image.image
    is_overcast = (blue > MIN_OVERCAST_BLUE) & (blue > red.maximum(green) - MAX_OVERCAST_WARMTH)
    is_sky = (is_sky_blue(image) | is_overcast) & (max_filter(green, 1) - min_filter(green, 1) < max_sky_contrast)
    return torch.stack([image.amax(0) < MAX_BLACK_INTENSITY, is_sky]) & posed_image.mask


def is_sky_blue(image: Float[Tensor, "3 *b h w"]) -> Bool[Tensor, "*b h w"]:
    red, green, blue = image
    return (blue > red + MIN_SKY_BLUE_EXCESS) & (blue > green) & (blue > MIN_SKY_BLUE)


def propagate_background_regions(
    key_image: PosedImage, image: PosedImage, motion_mask: Bool[Tensor, "h w"]
) -> PosedImage:
    """Return `image`, a later frame of `key_image`, with its regions and their continuation into `motion_mask`."""
    regions = key_image.background_regions
    if regions is None:
        return image
    is_adjacent = (regions & motion_mask).any(-1, keepdim=True).any(-2, keepdim=True)
    cores = min_filter(classify_background_colors(image), MIN_DISOCCLUSION_RADIUS_PX) & is_adjacent
    disoccluded = max_filter(cores, 2 * MIN_DISOCCLUSION_RADIUS_PX)
    return replace(image, background_regions=torch.where(motion_mask, disoccluded, regions))
