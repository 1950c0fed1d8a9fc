"""Derive an image's own intrinsics from its placement as a Blender camera's background image."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.views import View

EXIF_ROTATION_RADIANS = {6: math.pi / 2, 8: -math.pi / 2}  # EXIF orientation -> the clockwise rotation for display
ASPECT_RATIO_TOLERANCE = 0.01  # the relative difference that rounding to whole pixels can cause


@dataclass(frozen=True)
class BackgroundPlacement:
    """Blender's background image settings. Lengths are on the plane z = 1 of the camera."""

    method: Literal["STRETCH", "FIT", "CROP"] = "FIT"
    scale: float = 1.0
    offset: tuple[float, float] = (0.0, 0.0)  # right and up
    rotation: float = 0.0  # radians, clockwise


@dataclass(frozen=True, eq=False)
class BackgroundView:
    """With a `placement`, `view.camera` describes the camera frame around the image; without one, the image itself."""

    view: View
    placement: BackgroundPlacement | None = None
    has_stored_frame_index: bool = False  # `view.frame` counts the video's stored frames, as version 0.1 did


def is_same_aspect_ratio(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=ASPECT_RATIO_TOLERANCE)


def compute_image_extent(frame: Camera, method: str, aspect: float) -> tuple[float, float]:
    """Return the width and height on the plane z = 1 of an image of ratio `aspect` in `frame`, at scale 1."""
    width, height = frame.width / frame.fx, frame.height / frame.fy
    if method == "STRETCH":
        return width, height
    width = (min if method == "FIT" else max)(width, height * aspect)
    return width, width / aspect


def compute_exif_rotated_placement(
    background: BackgroundView, size: tuple[int, int], orientation: int
) -> BackgroundPlacement | None:
    """Return the placement that applies the EXIF `orientation`, which Blender ignores, to an image of stored `size`.

    Return None unless the image is unrotated and only that rotation matches it to the frame (portrait or landscape).
    """
    frame, placement, aspect = background.view.camera, background.placement, size[0] / size[1]
    if placement is None or placement.rotation or orientation not in EXIF_ROTATION_RADIANS:
        return None
    width, height = compute_image_extent(frame, "STRETCH", aspect)
    if aspect == 1 or (width > height) == (aspect > 1):
        return None
    method: Literal["CROP", "FIT"] = "CROP" if placement.method == "CROP" else "FIT"
    rotated_height = compute_image_extent(frame, method, 1 / aspect)[1]
    scale = placement.scale * rotated_height / compute_image_extent(frame, method, aspect)[0]
    return replace(placement, method=method, scale=scale, rotation=EXIF_ROTATION_RADIANS[orientation])


def compute_image_view(background: BackgroundView, size: tuple[int, int]) -> View:
    """Return the view whose camera describes the stored image of `size` (width, height), as the frame displays it."""
    view, placement = background.view, background.placement
    if placement is None:
        return view
    frame, aspect = view.camera, size[0] / size[1]
    frame_aspect = frame.width / frame.fx / (frame.height / frame.fy)
    if is_same_aspect_ratio(aspect, frame.width / frame.height):
        placement = replace(placement, method="STRETCH")  # the image has the frame's pixel aspect ratio
    elif placement.method == "STRETCH" and not is_same_aspect_ratio(aspect, frame_aspect):
        raise InputError(
            f"{view.photo}: the image is {size[0]} x {size[1]} but is stretched over a frame of {frame.width} x "
            f"{frame.height}; set the scene's resolution to the image's, or use Pair Photos"
        )
    width, height = (placement.scale * length for length in compute_image_extent(frame, placement.method, aspect))
    center = (
        (frame.width / 2 - frame.cx) / frame.fx + placement.offset[0] * min(1, frame_aspect),
        (frame.height / 2 - frame.cy) / frame.fy - placement.offset[1] * min(1, frame_aspect) / aspect,
    )
    cos, sin = math.cos(placement.rotation), math.sin(placement.rotation)
    roll = np.eye(4)
    roll[:2, :2] = [[cos, -sin], [sin, cos]]
    x, y = (float(value) for value in roll[:2, :2].T @ center)
    fx, fy = size[0] / width, size[1] / height
    return replace(view, camera=Camera(*size, fx, fy, size[0] / 2 - x * fx, size[1] / 2 - y * fy, frame.pose @ roll))
