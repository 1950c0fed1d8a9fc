"""Estimation of the up vector from camera orientations, the ground plane and vertical line segments."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.sfm.ground_plane import estimate_ground_normal
from snapsplat.core.cameras import Camera

SUBJECT_DISTANCE = 3.0  # median distance from cameras to points; images give no scale, so this assumes 3 meters
ROLL_SIGMA_RADIANS = np.radians(3)  # of a handheld camera
PITCH_SIGMA_RADIANS = np.radians(25)
LINE_SIGMA_RADIANS = np.radians(1)
MIN_LINE_SEGMENTS = 8
MIN_VERTICAL_FRACTION = 0.1  # of the total segment length, which must be consistent with the vanishing direction
MAX_CORRECTION_RADIANS = np.radians(50)  # a vanishing direction farther from the prior may be that of floor lines
GROUND_SIGMA_RADIANS = np.radians(5)  # of the ground's slope
MAX_AXIS_DEVIATION_RADIANS = np.radians(5)  # median, of the axes of a turntable's steps from their median
MAX_SCALE_POINTS = 5000
MAX_PRIOR_COST_INCREASE = 9  # squared Mahalanobis distance: 3 sigma
RANSAC_SAMPLE_COUNT = 4000


def estimate_up_vector(
    cameras: Sequence[Camera],
    line_segments: Sequence[NDArray[np.float32]] = (),
    points: NDArray[np.float64] | None = None,
) -> NDArray[np.float64]:
    """Return the unit up vector in the world frame of `cameras`, which must describe upright images.

    `line_segments` has one array per camera, with rows of x1, y1, x2, y2 in pixels. `points` are the scene's.
    """
    right, down, forward = np.array([camera.pose[:3, :3] for camera in cameras]).transpose(2, 0, 1)
    # The prior: the up vector is perpendicular to every camera's x axis and, with a larger variance, to its z axis.
    precision = (right.T @ right / ROLL_SIGMA_RADIANS**2 + forward.T @ forward / PITCH_SIGMA_RADIANS**2) / len(cameras)
    up_vector = np.linalg.eigh(precision)[1][:, 0]
    # The forward axes determine the sign if the cameras point straight down, where their y axes are horizontal.
    downward = (down + 0.3 * forward).sum(0)
    up_vector *= -1 if up_vector @ downward > 0 else 1
    if points is not None and (normal := estimate_ground_normal(cameras, points, up_vector)) is not None:
        up_vector, downward = normal, -normal
        precision = (np.eye(3) - np.outer(normal, normal)) / GROUND_SIGMA_RADIANS**2
    if len(line_segments):
        up_vector = _refine_with_line_segments(up_vector, precision, cameras, line_segments)
    return up_vector if up_vector @ downward < 0 else -up_vector


def snap_to_rotation_axis(cameras: Sequence[Camera], up_vector: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the common axis of the rotations between consecutive `cameras` if it is near `up_vector`, or else that."""
    rotations = [second.pose[:3, :3] @ first.pose[:3, :3].T for first, second in pairwise(cameras)]
    axes = np.array([cv2.Rodrigues(rotation)[0][:, 0] for rotation in rotations])
    axes *= np.sign(axes @ up_vector)[:, None] / np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-12)
    axis = np.median(axes, axis=0)
    axis /= max(np.linalg.norm(axis), 1e-12)
    is_common = np.median(axes @ axis) > np.cos(MAX_AXIS_DEVIATION_RADIANS)
    return axis if is_common and axis @ up_vector > np.cos(MAX_CORRECTION_RADIANS) else up_vector


def align_to_gravity(
    cameras: Sequence[Camera],
    points: NDArray[np.float64],
    up_vector: NDArray[np.float64],
    meters_per_unit: float | None,
) -> list[NDArray[np.float64]]:
    """Return the poses of `cameras` in a world where `up_vector` is +z and the middle camera faces +y.

    The median of `points` becomes the origin. Without `meters_per_unit`, their median distance from the cameras
    becomes SUBJECT_DISTANCE.
    """
    image_axes = cameras[len(cameras) // 2].pose[:3, :2]
    right = image_axes[:, 0 if abs(image_axes[:, 0] @ up_vector) < 0.9 else 1]
    forward = np.cross(up_vector, right) / np.linalg.norm(np.cross(up_vector, right))
    rotation = np.array([np.cross(forward, up_vector), forward, up_vector])
    samples = points[:: -(-len(points) // MAX_SCALE_POINTS)]
    distance = np.median([np.median(np.linalg.norm(samples - camera.position, axis=1)) for camera in cameras])
    unit = 1 / meters_per_unit if meters_per_unit else distance / SUBJECT_DISTANCE
    origin = np.median(points, axis=0)
    poses = [camera.with_origin(origin, unit).pose for camera in cameras]
    return [np.vstack([rotation @ pose[:3], pose[3]]) for pose in poses]


def _refine_with_line_segments(
    initial_up: NDArray[np.float64],
    precision: NDArray[np.float64],
    cameras: Sequence[Camera],
    line_segments: Sequence[NDArray[np.float32]],
) -> NDArray[np.float64]:
    """Return the vertical vanishing direction near `initial_up`, or `initial_up` if too few segments support one.

    A vertical segment and its camera center span a plane that contains the up vector. RANSAC finds the direction that
    most planes contain, and reweighted least squares refines it. `precision` is the 3 x 3 matrix of the prior.
    """
    normals_per_camera = []
    for camera, segments in zip(cameras, line_segments, strict=True):
        endpoints = np.dstack([segments.reshape(-1, 2, 2), np.ones((len(segments), 2))])
        rays = endpoints @ np.linalg.inv(camera.intrinsics).T @ camera.pose[:3, :3].T
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        normals_per_camera.append(np.cross(rays[:, 0], rays[:, 1]))
    normals = np.concatenate(normals_per_camera)
    angular_lengths = np.linalg.norm(normals, axis=1)
    if len(normals) < MIN_LINE_SEGMENTS:
        return initial_up
    normals, length_fractions = normals / angular_lengths[:, None], angular_lengths / angular_lengths.sum()

    def compute_inlier_weights(directions: NDArray[np.float64]) -> NDArray[np.float64]:
        return length_fractions * np.exp(-0.5 * (directions @ normals.T / LINE_SIGMA_RADIANS) ** 2)

    pairs = np.random.default_rng(0).choice(len(normals), (2, RANSAC_SAMPLE_COUNT), p=length_fractions)
    candidates = np.cross(*normals[pairs[:, pairs[0] != pairs[1]]])
    candidates /= np.maximum(np.linalg.norm(candidates, axis=1, keepdims=True), 1e-12)
    cost_increase = np.einsum("ni,ij,nj->n", candidates, precision, candidates) - initial_up @ precision @ initial_up
    is_near_prior = np.abs(candidates @ initial_up) > np.cos(MAX_CORRECTION_RADIANS)
    candidates = np.vstack([initial_up, candidates[(cost_increase < MAX_PRIOR_COST_INCREASE) & is_near_prior]])
    up_vector = candidates[compute_inlier_weights(candidates).sum(1).argmax()]
    if compute_inlier_weights(up_vector).sum() < MIN_VERTICAL_FRACTION:
        return initial_up
    for _ in range(3):
        line_precision = normals.T * compute_inlier_weights(up_vector) @ normals / LINE_SIGMA_RADIANS**2
        up_vector = np.linalg.eigh(line_precision + 0.01 * precision)[1][:, 0]
    return up_vector
