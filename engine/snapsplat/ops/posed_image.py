"""Per-view tensors: an image with its camera, and a view with its depth."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.core.views import LoadedImage
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import resize_image

TEXTURELESS_CONFIDENCE = 0.25  # the `DepthView.confidence` of a consistent depth without photometric support


@dataclass(frozen=True, eq=False)
class PosedImage:
    """An RGB image (0 to 1) on the device, with a camera of the same size."""

    camera: Camera
    image: Float[Tensor, "3 *b h w"]
    mask: Bool[Tensor, "*b h w"]  # True for the pixels to use
    # Where black pixels, and where sky-colored pixels, show no surface. None if the capture has neither.
    background_regions: Bool[Tensor, "2 *b h w"] | None = None

    @staticmethod
    def from_loaded_image(loaded_image: LoadedImage, width: int, height: int, device: torch.device) -> "PosedImage":
        """Copy `loaded_image` to `device`, and resize it to `width` x `height`."""
        image = resize_pixels(loaded_image, width, height, device)
        if loaded_image.mask is None:
            mask = torch.ones(height, width, dtype=torch.bool, device=device)
        else:
            mask = _resize_mask(torch.tensor(loaded_image.mask, device=device), height, width)
        return PosedImage(loaded_image.camera.with_size(width, height), image.contiguous().div(255).clamp_(0, 1), mask)

    def limit_size(self, long_side: int) -> "PosedImage":
        """Downscale so that neither side exceeds `long_side` pixels."""
        camera = self.camera.limit_size(long_side)
        size = camera.height, camera.width
        image, regions = resize_image(self.image, *size, "bicubic").clamp(0, 1), self.background_regions
        if regions is not None:
            regions = resize_image(regions.byte(), *size, "nearest-exact").bool()
        return PosedImage(camera, image, _resize_mask(self.mask, *size), regions)

    def crop_to(self, left: int, top: int, right: int, bottom: int) -> "PosedImage":
        """Crop to a pixel rectangle; `right` and `bottom` are exclusive."""
        cx, cy = self.camera.cx - left, self.camera.cy - top
        camera = replace(self.camera, width=right - left, height=bottom - top, cx=cx, cy=cy)
        window = ..., slice(top, bottom), slice(left, right)
        regions = None if self.background_regions is None else self.background_regions[window]
        return PosedImage(camera, self.image[window], self.mask[window], regions)

    def apply_gain(self, gain: Float[Tensor, "3 1 1"]) -> "PosedImage":
        return PosedImage(self.camera, apply_exposure_gain(self.image, gain), self.mask)


@dataclass(frozen=True, eq=False)
class DepthView:
    """A view with its point map, stored as one plane per working pixel. Inverse depth is linear across a plane."""

    loaded_image: LoadedImage
    gain: Float[Tensor, "3 1 1"]  # maps `loaded_image` to the capture's common exposure
    posed_image: PosedImage  # at the working resolution and the common exposure
    planes: Float[Tensor, "3 *b h w"]  # inverse depth, and its gradient per pixel in x and y
    confidence: Float[Tensor, "*b h w"]  # 0 to 1; 0 where no other view is consistent with the depth
    neighbors: tuple[int, ...]  # indices of overlapping views, best first
    ground_coefficients: NDArray[np.float64] | None = None  # the ground plane has the inverse depth a + b u + c v

    @property
    def camera(self) -> Camera:
        return self.posed_image.camera

    @property
    def inverse_depth(self) -> Float[Tensor, "*b h w"]:
        return self.planes[0]

    def create_posed_image(self, width: int, height: int) -> PosedImage:
        """Resize the full-resolution image to `width` x `height`, at the common exposure."""
        return PosedImage.from_loaded_image(self.loaded_image, width, height, self.planes.device).apply_gain(self.gain)


@fuse_elementwise()
def apply_exposure_gain(colors: Tensor, gain: Tensor) -> Tensor:
    """Multiply `colors` by the RGB `gain`, fading to 1 near white: a clipped highlight is white at any exposure."""
    return torch.addcmul(colors, colors - colors.square().square_().square_(), gain - 1).clamp_(0, 1)


def resize_pixels(loaded_image: LoadedImage, width: int, height: int, device: torch.device) -> Tensor:
    """Return 3 x `height` x `width` values from about 0 to 255: uint8 on the CPU, and float32 on a GPU."""
    pixels = torch.tensor(loaded_image.pixels, device=device).permute(2, 0, 1)
    # torch resizes uint8 only on the CPU, where it is several times faster than float32.
    return resize_image(pixels if pixels.is_cpu else pixels.float(), height, width, "bicubic")


def to_uint8_image(image: Float[Tensor, "3 h w"]) -> NDArray[np.uint8]:
    """Quantize `image` (0 to 1) to a height x width x RGB host array."""
    return torch.stack(image.clamp(0, 1).mul_(255).round_().byte().unbind(), 2).cpu().numpy()


def _resize_mask(mask: Bool[Tensor, "h w"], height: int, width: int) -> Bool[Tensor, "a b"]:
    return resize_image(mask[None].float(), height, width)[0] > 0.5
