"""Recognition of the ground in captures that look down, where the cameras' orientations do not determine gravity."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera

MAX_PLANE_POINTS = 2000
RANSAC_SAMPLE_COUNT = 500
PLANE_TOLERANCE = 0.015  # fraction of the median distance from the points to the nearest camera
MIN_PLANE_FRACTION = 0.4  # of the points
MAX_ROLL_RADIANS = np.radians(5)  # RMS, of the cameras about the plane's normal
# From the up vector of level cameras. At larger angles, a wall is more probable than the ground.
MAX_OBLIQUE_ANGLE_RADIANS = np.radians(52)
# The RMS spread of camera heights as a fraction of the largest spread of their positions.
MAX_LEVEL_HEIGHT_SPREAD = 0.15
MIN_IMPLAUSIBLE_HEIGHT_SPREAD = 0.25


def estimate_ground_normal(
    cameras: Sequence[Camera], points: NDArray[np.float64], level_up: NDArray[np.float64]
) -> NDArray[np.float64] | None:
    """Return the upward normal of the dominant plane of `points` if that plane is the ground, and otherwise None.

    `level_up` is the up vector under the assumption of level cameras. The plane is the ground if it is near that, or
    if the cameras keep their height above it while they would rise and fall along `level_up`.
    """
    positions = np.array([camera.position for camera in cameras])
    normal = _fit_dominant_plane(points[:: -(-len(points) // MAX_PLANE_POINTS)], positions)
    if normal is None:
        return None
    if np.sqrt(np.mean([(camera.pose[:3, 0] @ normal) ** 2 for camera in cameras])) > np.sin(MAX_ROLL_RADIANS):
        return None
    offsets = positions - positions.mean(0)
    height_spread, level_up_spread = np.linalg.norm(
        offsets @ np.transpose([normal, level_up]), axis=0
    ) / np.linalg.norm(offsets, 2)
    is_level_flight = height_spread < MAX_LEVEL_HEIGHT_SPREAD and level_up_spread > MIN_IMPLAUSIBLE_HEIGHT_SPREAD
    is_oblique_view = normal @ level_up > np.cos(MAX_OBLIQUE_ANGLE_RADIANS)
    return normal if is_oblique_view or (is_level_flight and len(cameras) > 2) else None


def _fit_dominant_plane(points: NDArray[np.float64], positions: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Return the normal, toward the camera `positions`, of a plane through MIN_PLANE_FRACTION of `points`, or None."""
    distances = np.min([np.linalg.norm(points - position, axis=1) for position in positions], axis=0)
    tolerance = PLANE_TOLERANCE * np.median(distances)
    first, second, third = np.random.default_rng(0).choice(points, (3, RANSAC_SAMPLE_COUNT))
    normals = np.cross(second - first, third - first)
    lengths = np.linalg.norm(normals, axis=1)
    is_inlier = abs(points @ normals.T - (first * normals).sum(1)) < tolerance * lengths
    inliers = points[is_inlier[:, is_inlier.sum(0).argmax()]]
    if len(inliers) < max(3, MIN_PLANE_FRACTION * len(points)):
        return None
    normal = np.linalg.eigh(np.cov(inliers.T))[1][:, 0]
    return normal if normal @ (positions.mean(0) - inliers.mean(0)) > 0 else -normal
