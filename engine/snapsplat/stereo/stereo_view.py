"""A view at one pyramid level: the maps that matching reads, and the current depth estimate."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.camera_batch import PerView, evaluate_cameras, to_operand
from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import box_blur, create_pixel_centers, get_shifted_maps
from snapsplat.ops.planes import Planes
from snapsplat.ops.posed_image import PosedImage
from snapsplat.stereo.background_mask import compute_background_mask
from snapsplat.stereo.ground_plane import WorldPlane, project_plane
from snapsplat.stereo.sgm_penalties import JumpCosts, compute_jump_costs

HALF_TEXTURE_STD = 0.008  # the local standard deviation of `gray` at which `texture` is 0.5
# The lower bound on the local disparity scale, relative to the nominal one. Near an epipole the local scale tends to
# 0, and every depth would be consistent.
MIN_DISPARITY_SCALE_RATIO = 0.15
UNKNOWN_OCCLUDER_INVERSE_DEPTH = 1e6  # of masked pixels, before there is an estimate
UINT16_MAX = 65535  # encodes 1.0 in the packed tables


def compute_disparity_scale(camera: Camera, other_camera: Camera) -> PerView:
    """Return the nominal disparity, in pixels of `camera`, per unit of inverse depth: focal length times baseline."""
    return evaluate_cameras(lambda a, b: a.fx * float(np.linalg.norm(a.position - b.position)), camera, other_camera)


@dataclass(eq=False, init=False)
class StereoView:
    """The maps of `posed_image`, from 0 to 1, with a mutable depth estimate."""

    posed_image: PosedImage
    camera: Camera
    colors: Float[Tensor, "3 *b h w"]  # red minus green, blue minus green, and gray
    texture: Float[Tensor, "*b h w"]
    jump_costs: JumpCosts
    background_mask: Bool[Tensor, "*b h w"]
    ground_coefficients: PerView | None  # as in `DepthView`
    ground_planes: Planes | None  # the inverse depth is negative above the horizon
    estimate: Float[Tensor, "2 *b h w"]  # inverse depth, and confidence

    def __init__(self, posed_image: PosedImage, ground_plane: WorldPlane | None = None) -> None:
        image, mask, camera = posed_image.image, posed_image.mask, posed_image.camera
        self.posed_image, self.camera = posed_image, camera
        self.colors = _convert_colors(image)
        self.background_mask = compute_background_mask(posed_image)
        self.jump_costs = compute_jump_costs(image)
        self.texture = _compute_texture(self.gray, self.gray.square(), mask, self.background_mask)
        self.ground_coefficients = self.ground_planes = None
        if ground_plane is not None:
            self.ground_coefficients = evaluate_cameras(partial(project_plane, ground_plane), camera)
            (a, b, c), (u, v) = to_operand(self.ground_coefficients, camera), create_pixel_centers(image)
            self.ground_planes = torch.stack(torch.broadcast_tensors(a + b * u + c * v, 0 * u + b, 0 * u + c))
        self.estimate = (
            get_device_constant([UNKNOWN_OCCLUDER_INVERSE_DEPTH, 1], mask.device).view(2, *[1] * mask.ndim) * ~mask
        )

    @property
    def gray(self) -> Float[Tensor, "*b h w"]:
        return self.colors[2]

    @property
    def inverse_depth(self) -> Float[Tensor, "*b h w"]:
        return self.estimate[0]

    @property
    def confidence(self) -> Float[Tensor, "*b h w"]:
        return self.estimate[1]

    def create_estimate(self, inverse_depth: Tensor, confidence: Tensor) -> Float[Tensor, "2 *b h w"]:
        """Stack `inverse_depth` and `confidence` (0 to 1). Masked pixels become near occluders with confidence 1."""
        max_inverse_depth = inverse_depth.amax((-2, -1), keepdim=True)
        return _stack_estimate(inverse_depth, confidence, self.posed_image.mask, max_inverse_depth)

    def set_estimate(self, estimate: Float[Tensor, "2 *b h w"]) -> None:
        self.estimate = estimate
        for name in "packed_estimates", "max_inverse_depth":
            self.__dict__.pop(name, None)

    def set_depth_estimate(self, inverse_depth: Tensor, confidence: Tensor) -> None:
        """Store the result of `create_estimate`."""
        self.set_estimate(self.create_estimate(inverse_depth, confidence))

    def raise_to_ground(self, planes: Planes) -> Planes:
        """Replace the `planes` that lie below the ground plane by it."""
        ground = self.ground_planes
        return planes if ground is None else torch.where(planes[0] < ground[0], ground, planes)

    @cached_property
    def max_inverse_depth(self) -> float:
        """The inverse depth that UINT16_MAX encodes in `packed_estimates`."""
        return 2 * float(self.inverse_depth.max()) or 1.0

    @cached_property
    def packed_colors(self) -> NDArray[np.uint16]:
        """Per pixel: `colors`, and one value of padding."""
        return _pack_maps(*self.colors, self.gray)

    @cached_property
    def packed_gray_quads(self) -> NDArray[np.uint16]:
        """Per pixel: the 2 x 2 gray values that bilinear interpolation reads."""
        shifted = get_shifted_maps(self.gray, 1)
        return _pack_maps(shifted[4], shifted[5], shifted[7], shifted[8])

    @cached_property
    def packed_estimates(self) -> NDArray[np.uint16]:
        """Per pixel: the first two `colors`, `inverse_depth / max_inverse_depth` and `confidence`."""
        return _pack_maps(*self.colors[:2], self.inverse_depth / self.max_inverse_depth, self.confidence)


@fuse_elementwise(image=1)
def _convert_colors(image: Tensor) -> Tensor:
    gray = 0.3 * image[0] + 0.5 * image[1] + 0.2 * image[2]
    return torch.cat([0.5 + 0.5 * (image[::2] - image[1]), gray[None]])


@fuse_elementwise()
def _compute_texture(gray: Tensor, squared_gray: Tensor, mask: Tensor, background_mask: Tensor) -> Tensor:
    variance = (box_blur(squared_gray, 1) - box_blur(gray, 1).square()).clamp(min=0)
    return variance / (variance + HALF_TEXTURE_STD**2) * (mask & ~background_mask)


@fuse_elementwise()
def _stack_estimate(inverse_depth: Tensor, confidence: Tensor, mask: Tensor, max_inverse_depth: Tensor) -> Tensor:
    return torch.stack([torch.where(mask, inverse_depth, 2 * max_inverse_depth), confidence.masked_fill(~mask, 1)])


def _pack_maps(*maps: Tensor) -> NDArray[np.uint16]:
    """Quantize four maps (0 to 1) into one 64-bit row per pixel, which the numba kernel fetches with a single load."""
    quantized = [(values.clamp(0, 1) * UINT16_MAX + 0.5).to(torch.uint16) for values in maps]
    return torch.stack(quantized, -1).view(-1, 4).numpy()
