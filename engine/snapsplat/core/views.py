"""The data types of a capture: image files with their cameras and distortion."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera


@dataclass(frozen=True)
class Distortion:
    """Lens distortion coefficients, with OpenCV's definition and order.

    opencv: k1 k2 p1 p2 [k3 [k4 k5 k6 [skew]]]. fisheye: k1 k2 k3 k4 [p1 p2 skew].
    """

    model: Literal["opencv", "fisheye"]
    coefficients: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class View:
    """One image file and its camera. The image may be a downscaled copy of the size that `camera` describes."""

    name: str
    camera: Camera
    photo: Path
    lens: Distortion | None = None
    mask: Path | None = None  # an image whose black pixels are excluded
    frame: int | None = None  # zero-based frame index, if `photo` is a video
    upright: bool = False  # True if `camera` describes the image after its EXIF rotation, False if as stored
    depth: Path | None = None  # a measured depth map, such as a phone's LiDAR; it is the default depth prior


@dataclass(frozen=True, eq=False)
class Capture:
    """The views of one static scene."""

    source: Path  # the path that error messages name
    views: tuple[View, ...]
    up: NDArray[np.float64] | None = None  # the unit vector against gravity, or None if the source does not state it


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """A decoded, undistorted view: sRGB pixels and the pinhole camera of exactly those pixels."""

    name: str
    camera: Camera
    pixels: NDArray[np.uint8]  # height x width x 3
    mask: NDArray[np.bool_] | None = None  # height x width; False for excluded pixels


def serialize_view(view: View) -> str:
    """Return exact, deterministic text of every field of `view`, for cache keys. It does not cover file contents."""
    return repr(vars(view) | {"camera": vars(view.camera) | {"pose": view.camera.pose.tolist()}})
