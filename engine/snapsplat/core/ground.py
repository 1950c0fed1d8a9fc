"""Find the surface that a subject stands on."""

import math

import numpy as np
from numpy.typing import NDArray

SAMPLE_COUNT = 2000
HYPOTHESIS_COUNT = 500
REFIT_COUNT = 3
MAX_TILT = math.radians(25)
MIN_INLIER_FRACTION = 0.15
BELOW_PENALTY = 1.0  # of a point under a plane, against the reward of 1 for an inlier


def fit_ground_plane(
    points: NDArray[np.float64], areas: NDArray[np.floating], tolerance: float
) -> NDArray[np.float64] | None:
    """Return (nx, ny, nz, d) of the ground under the origin, such that n . p + d is the height of p, or None.

    `points` are z-up and weighted by `areas`. RANSAC finds the nearly level plane with the most area within
    `tolerance` of it and the least area below it.
    """
    if not areas.sum() > 0:
        return None
    rng = np.random.default_rng(0)
    sample = rng.choice(points, SAMPLE_COUNT, p=areas / areas.sum(dtype=np.float64))
    if not len(lower_points := sample[sample[:, 2] < 0]):
        return None
    a, b, c = rng.choice(lower_points, (3, HYPOTHESIS_COUNT))
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    is_level = np.abs(normals[:, 2]) > math.cos(MAX_TILT) * lengths
    normals = normals[is_level] / np.copysign(lengths, normals[:, 2])[is_level, None]
    offsets = -(normals * a[is_level]).sum(1)
    heights = sample @ normals.T + offsets
    scores = (np.abs(heights) < tolerance).mean(0) - BELOW_PENALTY * (heights < -2 * tolerance).mean(0)
    scores[offsets < 0] = 0
    if scores.max(initial=0) < MIN_INLIER_FRACTION:
        return None
    plane = np.append(normals[scores.argmax()], offsets[scores.argmax()])
    for _ in range(REFIT_COUNT):
        inliers = sample[np.abs(sample @ plane[:3] + plane[3]) < tolerance]
        normal = np.linalg.eigh(np.cov(inliers.T))[1][:, 0]
        if abs(normal[2]) > math.cos(MAX_TILT):
            plane = np.append(normal, -normal @ inliers.mean(0)) * np.sign(normal[2])
    return plane
