"""Camera validation and parsing utilities for the readers. `dispatch` adds the file name to each ValueError."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snapsplat.capture.orientation import estimate_world_up_vector, rotate_to_upright
from snapsplat.core.cameras import Camera
from snapsplat.core.system.file_index import FileIndex, format_name_list
from snapsplat.core.transform import quaternions_to_matrices
from snapsplat.core.views import View

MAX_IMAGE_SIDE_PX = 65_535  # the limit of JPEG
MAX_AXIS_COSINE = 0.02  # between two camera axes; a rotation matrix rounded to two decimals stays below it
Y_UP, Z_UP = np.eye(3)[1:]
EARTH_RADII_M = np.array([6_378_137.0, 6_378_137.0, 6_356_752.314])  # WGS 84
MAX_SURFACE_DISTANCE_FRACTION = 0.002  # of the Earth's radius: 13 km


@dataclass(frozen=True, eq=False)
class CameraFile:
    """The content of a camera file. The images of `views` need not exist."""

    views: Sequence[View]
    up: NDArray[np.float64] | None = None  # the unit up vector, if the file or its format states it
    unregistered_names: Sequence[str] = ()  # images that the file lists without a usable pose
    missing_names: Sequence[str] = ()  # cameras that have no view, because only their missing image has the size


def create_camera(name: str, size: Sequence[float], intrinsics: Sequence[float], pose: ArrayLike) -> Camera:
    """Validate and combine `size` (width, height), `intrinsics` (fx, fy, cx, cy) and `pose`.

    `pose` is camera to world, with OpenCV's axes, and may include a scale. `name` is the view that errors name.
    """
    width, height = map(float, size)
    fx, fy, cx, cy = map(float, intrinsics)
    if not (1 <= width <= MAX_IMAGE_SIDE_PX and 1 <= height <= MAX_IMAGE_SIDE_PX):
        raise ValueError(
            f"the image size of {name} is {width:.0f} x {height:.0f}, but each side must be 1 to {MAX_IMAGE_SIDE_PX} "
            "pixels; correct the size in this file"
        )
    if not (0 < fx < np.inf and 0 < fy < np.inf):
        raise ValueError(f"the focal length of {name} is fx={fx:g}, fy={fy:g}; it must be finite and positive")
    if not np.isfinite([cx, cy]).all():
        raise ValueError(f"the principal point of {name} is not finite: cx={cx:g}, cy={cy:g}")
    return Camera(round(width), round(height), fx, fy, cx, cy, _orthonormalize_pose(name, np.array(pose, dtype=float)))


def _orthonormalize_pose(name: str, matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Remove scale and rounding errors from `matrix`. Raise ValueError if it is not close to a scaled rigid pose."""
    if not np.isfinite(matrix).all():
        raise ValueError(f"the pose of {name} is not finite")
    axis_lengths = np.linalg.norm(matrix[:3, :3], axis=0)
    axes = matrix[:3, :3] / np.where(axis_lengths > 0, axis_lengths, 1)
    determinant = np.linalg.det(axes)
    if abs(determinant) < 1e-6:
        raise ValueError(f"the pose of {name} is singular")
    if determinant < 0:
        raise ValueError(f"the pose of {name} is mirrored: its determinant is negative")
    if np.abs(axes.T @ axes - np.eye(3)).max() > MAX_AXIS_COSINE:
        raise ValueError(f"the pose of {name} is sheared: its axes are not orthogonal")
    u, _, vh = np.linalg.svd(axes)
    return compose_pose(u @ vh, matrix[:3, 3])


def compose_pose(rotation: ArrayLike, position: ArrayLike) -> NDArray[np.float64]:
    """Return the 4 x 4 pose with the camera-to-world `rotation` (9 values, row-major) and the camera `position`."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = np.reshape(np.array(rotation, dtype=float), (3, 3)), np.array(position, dtype=float)
    return pose


def invert_extrinsics(rotation: NDArray[np.float64], translation: ArrayLike) -> NDArray[np.float64]:
    """Return the 4 x 4 camera-to-world pose for a world-to-camera `rotation` and `translation`."""
    return compose_pose(rotation.T, -rotation.T @ np.array(translation, dtype=float))


def parse_floats(text: str | None) -> NDArray[np.float64]:
    """Parse whitespace-separated numbers. None gives an empty array."""
    return np.array((text or "").split(), dtype=float)


def read_image_size(image_path: Path) -> tuple[int, int]:
    """Return the width and height before EXIF rotation, for camera formats that do not store them."""
    from snapsplat.capture.image_io import read_image_header

    return read_image_header(image_path).size


def quaternion_to_matrix(quaternion: ArrayLike) -> NDArray[np.float64]:
    """Return the rotation of a wxyz `quaternion`. Zero gives a zero matrix, which `create_camera` rejects."""
    values = np.array([quaternion], dtype=float)
    return quaternions_to_matrices(values)[0] / (np.square(values).sum() or 1)


def compute_geocentric_up_vector(position: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Return the ellipsoid's normal at the Earth-centered `position` in meters, or None if it is off the surface."""
    if abs(np.linalg.norm(position / EARTH_RADII_M) - 1) > MAX_SURFACE_DISTANCE_FRACTION:
        return None
    normal = position / EARTH_RADII_M**2
    return normal / np.linalg.norm(normal)


def estimate_oriented_up_vector(views: Sequence[View], orientations: Sequence[int]) -> NDArray[np.float64] | None:
    """Estimate the up vector with the EXIF `orientations` that a camera file states. None if it states no rotation."""
    if set(orientations) <= {1}:
        return None
    cameras = [rotate_to_upright(view.camera, value) for view, value in zip(views, orientations, strict=True)]
    return estimate_world_up_vector(cameras)


def find_labeled_image(root: Path, label: str, file_index: FileIndex) -> Path | None:
    """Return the image below `root` for a `label` without a directory. Raise ValueError if several images match."""
    if not label.strip():
        raise ValueError("a camera has an empty image name")
    paths = file_index.search_images(root, label) or file_index.search_images(root, " ".join(label.split()))
    if len(paths) > 1:
        names = format_name_list(path.relative_to(root).as_posix() for path in paths)
        raise ValueError(f"the camera {label} matches several images ({names}); give the images unique names")
    return paths[0] if paths else None
