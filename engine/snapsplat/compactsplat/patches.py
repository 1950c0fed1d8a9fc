"""The 4 x 4 colors around the children of a node, which a sub-pixel level reads in place of filtered maps."""

import numpy as np
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import gather_pixels

Patches = Float[Tensor, "3 4 4 parents"]


def gather_patches(colors: Shaped[Tensor, "3 *b h w"], corners: Int[Tensor, "axes parents"]) -> Tensor:
    """Return the patch of `colors` around each of the first children at `corners`, with the border replicated."""
    offsets = get_device_constant(np.arange(-1, 3)[:, None], corners.device)
    indices = _compute_patch_indices(corners, offsets[:, None], offsets, *colors.shape[-2:])
    return gather_pixels(colors, indices.flatten()).unflatten(1, indices.shape)


def extract_child_colors(patches: Patches) -> list[Float[Tensor, "3 children"]]:
    """Return the children's colors, and the means of their 3 x 3 neighborhoods."""
    return [blocks.permute(0, 3, 1, 2).flatten(1) for blocks in (patches[:, 1:3, 1:3], _blur_patches(patches))]


@fuse_elementwise(corners=1)
def _compute_patch_indices(corners: Tensor, dy: Tensor, dx: Tensor, height: int, width: int) -> Tensor:
    rows, columns = (corners[-2] + dy).clamp(0, height - 1), (corners[-1] + dx).clamp(0, width - 1)
    return (rows + corners[0] * height if len(corners) > 2 else rows) * width + columns


@fuse_elementwise(patches=3)
def _blur_patches(patches: Patches) -> Float[Tensor, "3 2 2 parents"]:
    rows = patches[:, :2] + patches[:, 1:3] + patches[:, 2:]
    return (rows[:, :, :2] + rows[:, :, 1:3] + rows[:, :, 2:]) / 9
