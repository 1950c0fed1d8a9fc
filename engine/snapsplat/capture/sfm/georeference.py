"""The up vector and the metric scale of solved cameras, from gimbal angles and GPS positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.sfm.metadata import ImageMetadata
from snapsplat.core.cameras import Camera

WGS84_RADIUS_M = 6_378_137.0
WGS84_ECCENTRICITY_SQUARED = 6.69437999014e-3
MAX_GIMBAL_DEVIATION_RADIANS = np.radians(3)  # median angle between the images' up vectors and their mean
MIN_GPS_IMAGE_COUNT = 4
# Limits of the RMS residual over the RMS extent of the positions. They reject a phone's GPS around a small subject.
MAX_SCALE_RESIDUAL_RATIO = 0.15
MAX_UP_RESIDUAL_RATIO = 0.1  # over the second largest extent, since a line of positions leaves one angle open
OUTLIER_RESIDUAL_RATIO = 3  # to the median residual


class GpsFit(NamedTuple):
    meters_per_unit: float | None = None
    up_vector: NDArray[np.float64] | None = None


def estimate_gimbal_up(cameras: Sequence[Camera], metadata: Sequence[ImageMetadata]) -> NDArray[np.float64] | None:
    """Return the world's up vector from the gimbal angles, or None if they are absent or contradict `cameras`."""
    pairs = [(camera, tags.up_vector) for camera, tags in zip(cameras, metadata, strict=True) if tags.up_vector]
    # Some drones write zeros for all angles.
    if all(camera_up == (0, -1, 0) for _, camera_up in pairs):
        return None
    up_vectors = np.array([camera.pose[:3, :3] @ camera_up for camera, camera_up in pairs])
    mean = up_vectors.mean(0) / np.linalg.norm(up_vectors.mean(0))
    return mean if np.median(up_vectors @ mean) > np.cos(MAX_GIMBAL_DEVIATION_RADIANS) else None


def fit_gps_positions(cameras: Sequence[Camera], metadata: Sequence[ImageMetadata]) -> GpsFit:
    """Fit a similarity from the positions of `cameras` to their GPS positions. Return what it determines reliably."""
    pairs = [(camera.position, tags.position) for camera, tags in zip(cameras, metadata, strict=True) if tags.position]
    if len(pairs) < MIN_GPS_IMAGE_COUNT:
        return GpsFit()
    positions, coordinates = np.array(pairs).transpose(1, 0, 2)
    has_altitude = bool(np.isfinite(coordinates[:, 2]).all())
    targets = _convert_to_east_north_up(coordinates if has_altitude else coordinates * [1, 1, 0])
    is_inlier = np.ones(len(positions), bool)
    for _ in range(3):
        source, target = positions - positions[is_inlier].mean(0), targets - targets[is_inlier].mean(0)
        left, singular_values, right = np.linalg.svd(target[is_inlier].T @ source[is_inlier])
        signs = np.array([1, 1, np.linalg.det(left @ right)])
        rotation, scale = left * signs @ right, singular_values @ signs / np.square(source[is_inlier]).sum()
        residuals = np.linalg.norm(scale * source @ rotation.T - target, axis=1)
        is_inlier = residuals <= OUTLIER_RESIDUAL_RATIO * np.median(residuals)
    inlier_count = int(is_inlier.sum())
    if inlier_count < MIN_GPS_IMAGE_COUNT:
        return GpsFit()
    # The similarity has 7 parameters.
    residual = np.sqrt(np.square(residuals[is_inlier]).sum() / (inlier_count - 7 / 3))
    extents = np.linalg.svd(target[is_inlier], compute_uv=False) / np.sqrt(inlier_count)
    if not residual < MAX_SCALE_RESIDUAL_RATIO * extents[0]:
        return GpsFit()
    return GpsFit(float(scale), rotation[2] if has_altitude and residual < MAX_UP_RESIDUAL_RATIO * extents[1] else None)


def _convert_to_east_north_up(coordinates: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert rows of latitude, longitude (degrees) and altitude to meters in the tangent plane at the first row."""
    north, east = np.radians((coordinates[:, :2] - coordinates[0, :2] + 180) % 360 - 180).T
    latitude = np.radians(coordinates[0, 0])
    denominator = 1 - WGS84_ECCENTRICITY_SQUARED * np.sin(latitude) ** 2
    parallel_radius = WGS84_RADIUS_M * np.cos(latitude) / np.sqrt(denominator)
    meridian_radius = WGS84_RADIUS_M * (1 - WGS84_ECCENTRICITY_SQUARED) / denominator**1.5
    return np.column_stack([east * parallel_radius, north * meridian_radius, np.nan_to_num(coordinates[:, 2])])
