"""The up direction of a capture, and the camera roll that corresponds to an image's EXIF rotation."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.transform import estimate_up_vector
from snapsplat.core.views import Capture, View

# By EXIF orientation: the number of clockwise 90-degree rotations from the stored image to the upright image.
QUARTER_TURNS_TO_UPRIGHT = {1: 0, 3: 2, 6: 1, 8: 3}
ROLL_90_DEGREES = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
# A world axis counts as the up vector if the cameras' RMS roll and mean pitch about it are within these limits.
MAX_ROLL_SINE = np.sin(np.radians(2))
MIN_PITCH_COSINE = np.cos(np.radians(60))


@lru_cache(maxsize=2)  # the estimate reads every image header, and each export of a reconstruction needs it
def resolve_up_vector(capture: Capture) -> NDArray[np.float64]:
    """Return the up vector that the source of `capture` states, or else the estimate from its upright cameras."""
    if capture.up is not None:
        return capture.up
    return estimate_world_up_vector([get_upright_camera(view) for view in capture.views])


def estimate_world_up_vector(cameras: Sequence[Camera]) -> NDArray[np.float64]:
    """Estimate the up vector of upright `cameras`, and snap it to a world axis if all are level about that axis."""
    camera_rights = np.array([camera.pose[:3, 0] for camera in cameras])
    camera_ups = -np.array([camera.pose[:3, 1] for camera in cameras])
    axes = np.vstack([np.eye(3), 0 - np.eye(3)])
    has_small_roll = np.sqrt(np.mean((camera_rights @ axes.T) ** 2, 0)) < MAX_ROLL_SINE
    level_axes = axes[has_small_roll & ((camera_ups @ axes.T).mean(0) > MIN_PITCH_COSINE)]
    up_vector = estimate_up_vector(cameras)
    return level_axes[np.argmax(level_axes @ up_vector)] if len(level_axes) else up_vector


def get_upright_camera(view: View) -> Camera:
    """Return the camera of the image of `view` after its EXIF rotation, as an image viewer displays it."""
    return view.camera if view.upright else rotate_to_upright(view.camera, read_exif_orientation(view))


def rotate_to_upright(camera: Camera, orientation: int) -> Camera:
    """Return `camera`, which describes a stored image, for that image after the rotation of the EXIF `orientation`."""
    for _ in range(QUARTER_TURNS_TO_UPRIGHT.get(orientation, 0)):
        camera = rotate_clockwise(camera)
    return camera


def rotate_clockwise(camera: Camera) -> Camera:
    """Return the camera of the image of `camera` after a clockwise rotation by 90 degrees."""
    pose = camera.pose @ ROLL_90_DEGREES
    return Camera(camera.height, camera.width, camera.fy, camera.fx, camera.height - camera.cy, camera.cx, pose)


def read_exif_orientation(view: View) -> int:
    """Return the EXIF orientation (1 to 8), or 1 for a video frame or an unreadable image."""
    from snapsplat.capture.image_io import read_image_header

    if view.frame is None:
        with suppress(InputError):
            return read_image_header(view.photo).orientation
    return 1
