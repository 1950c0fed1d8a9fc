"""The quadtree's level at the sub-pixel factor 4, which is scored and blended only at the nodes that are reached."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from snapsplat.compactsplat.patches import Patches, gather_patches
from snapsplat.core.cameras import Camera
from snapsplat.ops.camera_batch import PerView, select_point_cameras, to_operand
from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import compute_flat_indices, gather_pixels, reproject_pixels
from snapsplat.ops.posed_image import DepthView, apply_exposure_gain, resize_pixels

DETAIL_FACTOR = 4
BORDER_CONTRAST = 0.7  # of a patch's border, which one view gives; blending lowers the contrast by about this factor


@dataclass(frozen=True, eq=False)
class DetailImage:
    """A view's image at DETAIL_FACTOR times the working resolution."""

    camera: Camera  # at the working resolution
    pixels: UInt8[Tensor, "3 *b h w"]
    gain: Float[Tensor, "3 *b 1 1"]
    input_width: PerView

    @staticmethod
    def from_view(view: DepthView) -> "DetailImage":
        camera, loaded_image, device = view.camera, view.loaded_image, view.planes.device
        pixels = resize_pixels(loaded_image, camera.width * DETAIL_FACTOR, camera.height * DETAIL_FACTOR, device)
        pixels = pixels.round_().clamp_(0, 255).byte() if pixels.is_floating_point() else pixels
        return DetailImage(camera, pixels, view.gain, loaded_image.camera.width)

    def select_gains(self, positions: Int[Tensor, "axes n"]) -> Float[Tensor, "3 n"]:
        return self.gain.flatten(1).index_select(1, positions[0]) if len(positions) > 2 else self.gain[..., 0]


@dataclass(frozen=True, eq=False)
class DetailLevel:
    images: list[DetailImage]  # of the view, and of the neighbors that it is blended with
    weights: Float[Tensor, "images *b h w"]  # per working pixel

    def compute_parent_scores(self, positions: Int[Tensor, "axes n"]) -> Float[Tensor, " n"]:
        """Return the weighted range of the view's own colors within the nodes at `positions` of the level above."""
        image = self.images[0]
        width = image.pixels.shape[-1]
        corners = compute_flat_indices([*positions[:-2], *2 * positions[-2:]], image.pixels.shape)
        indices = corners + get_device_constant([[0], [1], [width], [width + 1]], corners.device)
        children = gather_pixels(image.pixels, indices.flatten()).unflatten(1, indices.shape)
        weight = compute_detail_weight(image.input_width, width) / 255
        return _compute_color_range(children, to_operand(weight, select_point_cameras(image.camera, positions)))

    def blend_patches(
        self,
        positions: Int[Tensor, "axes children"],
        anchor_indices: Int[Tensor, " children"],
        coords: Float[Tensor, "2 children"],
        inverse_depth: Float[Tensor, " children"],
    ) -> Patches:
        """Return the patches of the children at `positions`, whose centers have the working pixel coordinates `coords`.

        The children are blended over the views. The border has the view's own colors, matched to theirs.
        """
        (image, *neighbors), corners = self.images, positions[:, ::4]
        patches = gather_patches(image.pixels, corners) / 255
        patches = apply_exposure_gain(patches, image.select_gains(corners)[:, None, None])
        weights, camera = gather_pixels(self.weights, anchor_indices), select_point_cameras(image.camera, positions)
        own_colors, views = patches[:, 1:3, 1:3].permute(0, 3, 1, 2), positions[0] if len(positions) > 2 else None
        color_sum = own_colors.flatten(1) * weights[0]
        for neighbor, weight in zip(neighbors, weights[1:], strict=True):
            u, v, _ = reproject_pixels(inverse_depth, camera, neighbor.camera, (coords[0], coords[1]))
            pixels, gains = neighbor.pixels, neighbor.select_gains(positions)
            color_sum.addcmul_(_sample_points(pixels.flatten(1), gains, views, u, v, *pixels.shape[-2:]), weight)
        colors = (color_sum / weights.sum(0)).view_as(own_colors)
        mean = own_colors.mean((2, 3))[:, None, None]
        patches.sub_(mean).mul_(BORDER_CONTRAST).add_(colors.mean((2, 3))[:, None, None])
        own_colors.copy_(colors)
        return patches


def compute_detail_weight(input_width: PerView, level_width: int) -> PerView:
    """Children smaller than a pixel of the input image only interpolate, so they require more contrast to split."""
    return np.minimum(1.0, input_width / level_width) ** 2


@fuse_elementwise(children=2)
def _compute_color_range(children: UInt8[Tensor, "3 4 n"], weight: Tensor | float) -> Float[Tensor, " n"]:
    return (children.amax(1) - children.amin(1)).amax(0) * weight


@fuse_elementwise(pixels=1, gains=1)
def _sample_points(
    pixels: UInt8[Tensor, "3 m"], gains: Tensor, views: Tensor | None, u: Tensor, v: Tensor, height: int, width: int
) -> Float[Tensor, "3 n"]:
    """Interpolate the flattened `pixels` at the working pixel coordinates (u, v) of `views`, and apply `gains`."""
    x, y = (u * DETAIL_FACTOR - 0.5).clamp(0, width - 1), (v * DETAIL_FACTOR - 0.5).clamp(0, height - 1)
    left, top = x.long().clamp(0, width - 2), y.long().clamp(0, height - 2)
    corners = (top if views is None else top + views * height) * width + left
    upper, lower = (
        gather_pixels(pixels, indices).float().lerp_(gather_pixels(pixels, indices + 1).float(), x - left)
        for indices in (corners, corners + width)
    )
    return apply_exposure_gain(upper.lerp_(lower, y - top).div_(255), gains)
