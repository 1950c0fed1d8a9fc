"""Loading of a view's image for reconstruction: downscaled, undistorted, in sRGB and with its mask."""

import math
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snapsplat.capture.image_io import (
    ImageHeader,
    apply_orientation,
    invert_orientation,
    read_image_header,
    read_pixels,
)
from snapsplat.core.cameras import Camera
from snapsplat.core.distortion import compute_max_valid_radius, distort_points
from snapsplat.core.errors import InputError
from snapsplat.core.system.image_names import INVERTED_MASK_PREFIX
from snapsplat.core.views import Distortion, LoadedImage, View

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool

MIN_SIZE_FRACTION = 0.97  # of `max_size`, which is accepted if a power-of-two reduction gives it
MAX_MASK_GRAY_FRACTION = 0.25  # an image with more mid-gray pixels is not a binary mask
# Polycam's own undistortion leaves black pixels along the image border.
POLYCAM_UNDISTORTED_DIRECTORY_NAME, POLYCAM_BORDER_FRACTION = "corrected_images", 0.015
MIN_IMAGE_SIDE_PX = 16
DISTORTION_GRID_SIZE = 256  # approximate number of distortion samples along the long side


def validate_image(view: View) -> None:
    """Raise InputError if the image or mask of `view` is missing, unreadable or has the wrong aspect ratio.

    Only file headers are read.
    """
    header, upright = _read_matching_header(view)
    if min(header.size) < MIN_IMAGE_SIDE_PX:
        raise InputError(
            f"{view.photo}: the image is {header.size[0]} x {header.size[1]}, below the minimum of "
            f"{MIN_IMAGE_SIDE_PX} pixels per side; use the full-size image"
        )
    if view.mask:
        _read_matching_mask_header(view.mask, view.camera, header, upright)


def load_image(view: View, max_size: int, decoders: "DecoderPool | None" = None) -> LoadedImage:
    """Load the image of `view`, undistorted and downscaled so that neither side exceeds `max_size` pixels.

    With `decoders`, consecutive video frames are read without seeking. This function is thread-safe.
    """
    header, upright = _read_matching_header(view)
    # Power-of-two reductions are faster: 4032 to 2016 pixels takes a quarter of the time of 4032 to 2048.
    reduced_sizes = (max(header.size) // divisor for divisor in (2, 4, 8) if max(header.size) % divisor == 0)
    max_size = next((size for size in reduced_sizes if MIN_SIZE_FRACTION * max_size <= size <= max_size), max_size)
    camera = view.camera.with_size(*header.get_size(upright)).limit_size(max_size)
    pixels, alpha = read_pixels(view.photo, header, (camera.width, camera.height), upright, view.frame, decoders)
    if view.mask:
        mask_alpha = _read_mask(view.mask, view.camera, (camera.width, camera.height), header, upright)
        alpha = mask_alpha if alpha is None else np.minimum(alpha, mask_alpha)
    if view.photo.parent.name == POLYCAM_UNDISTORTED_DIRECTORY_NAME:
        alpha = _exclude_border(np.full(pixels.shape[:2], 255, np.uint8) if alpha is None else alpha)
    mask = None if alpha is None else alpha >= 128
    if view.lens:
        pixels, mask = _undistort_image(pixels, alpha, view.lens, camera)
    if mask is not None and not mask.any():
        raise InputError(
            f"{view.mask or view.photo}: every pixel is masked out; make the pixels to keep white or opaque"
        )
    return LoadedImage(view.name, camera, pixels, None if mask is None or mask.all() else mask)


def _read_matching_header(view: View) -> tuple[ImageHeader, bool]:
    """Return the image's header, and whether the camera describes the image after EXIF rotation."""
    header = read_image_header(view.photo, view.frame)
    for upright in (view.upright, not view.upright):
        if header.matches_camera(view.camera, upright):
            return header, upright
    width, height = header.get_size(view.upright)
    raise InputError(
        f"{view.photo}: the image is {width} x {height}, but its camera is {view.camera.width} x {view.camera.height}; "
        "an image may be scaled, but not cropped or rotated"
    )


def _read_matching_mask_header(
    path: Path, camera: Camera, image_header: ImageHeader, upright: bool
) -> tuple[ImageHeader, bool, int]:
    """Return the mask's header, whether to apply its own EXIF rotation, and the orientation to apply after that."""
    header = read_image_header(path)
    for mask_upright in (upright, not upright):
        if header.matches_camera(camera, mask_upright):
            return header, mask_upright, 1
    # The mask matches the stored image while the camera describes the upright one, or the reverse.
    orientation = image_header.orientation
    if orientation >= 5 and ImageHeader(header.size, orientation).matches_camera(camera, True):
        return header, False, orientation if upright else invert_orientation(orientation)
    width, height = header.size
    raise InputError(f"{path}: the mask is {width} x {height}, but its camera is {camera.width} x {camera.height}")


def _read_mask(
    path: Path, camera: Camera, size: tuple[int, int], image_header: ImageHeader, upright: bool
) -> NDArray[np.uint8]:
    """Binarize the mask's alpha channel, or its luminance if it is opaque, and resize it to `size`. 255 is kept."""
    header, mask_upright, orientation = _read_matching_mask_header(path, camera, image_header, upright)
    pixels, alpha = read_pixels(path, header, header.get_size(mask_upright), mask_upright)
    gray = Image.fromarray(pixels).convert("L") if alpha is None else Image.fromarray(alpha)
    max_value = int(np.asarray(gray).max())  # masks use the values 0 and 255, or 0 and 1
    mid_gray_count = sum(gray.histogram()[max_value // 5 + 1 : (4 * max_value + 4) // 5])
    if mid_gray_count > MAX_MASK_GRAY_FRACTION * gray.width * gray.height:
        raise InputError(f"{path}: the file is named as a mask, but is not black and white; move it if it is no mask")
    is_inverted = path.name.lower().startswith(INVERTED_MASK_PREFIX)
    binary = gray.point([255 * ((2 * value > max_value) != is_inverted) for value in range(256)])
    return np.asarray(apply_orientation(binary, orientation).resize(size, Image.Resampling.BILINEAR))


def _exclude_border(alpha: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `alpha` with zeros in a border whose width is POLYCAM_BORDER_FRACTION of the long side."""
    width = math.ceil(POLYCAM_BORDER_FRACTION * max(alpha.shape))
    return np.pad(alpha[width:-width, width:-width], width)


def _undistort_image(
    pixels: NDArray[np.uint8], alpha: NDArray[np.uint8] | None, distortion: Distortion, camera: Camera
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Resample `pixels` to the pinhole `camera`. Also return the mask of pixels with a valid, opaque source."""
    import cv2

    map_x, map_y, valid_mask = _compute_undistortion_maps(
        distortion, camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy
    )
    pixels = np.asarray(cv2.remap(pixels, map_x, map_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), np.uint8)
    if alpha is None:
        return pixels, valid_mask.copy()
    undistorted_alpha = cv2.remap(alpha, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return pixels, valid_mask & (undistorted_alpha >= 128)


@lru_cache(maxsize=2)
def _compute_undistortion_maps(
    distortion: Distortion, width: int, height: int, fx: float, fy: float, cx: float, cy: float
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.bool_]]:
    """Return the x and y maps for `cv2.remap`, and the mask of pixels whose source lies in the distorted image."""
    import cv2

    # Distortion is smooth, so it is evaluated on a coarse grid with a one-cell margin, and interpolated.
    step = max(1, max(width, height) // DISTORTION_GRID_SIZE)
    columns, rows = ((np.arange(-1, side // step + 2) + 0.5) * step for side in (width, height))
    x, y = np.meshgrid((columns - cx) / fx, (rows - cy) / fy)
    distorted_x, distorted_y = distort_points(distortion, x, y)
    map_x, map_y, radius = (
        np.array(cv2.resize(grid.astype("f4"), None, fx=step, fy=step)[step:, step:][:height, :width], np.float32)
        for grid in (distorted_x * fx + cx - 0.5, distorted_y * fy + cy - 0.5, np.hypot(x, y))
    )
    is_inside = (map_x >= -0.5) & (map_x <= width - 0.5) & (map_y >= -0.5) & (map_y <= height - 0.5)
    return map_x, map_y, is_inside & (radius < compute_max_valid_radius(distortion))
