"""A smooth camera path from one end of a rig to the other."""

import math
from collections.abc import Sequence

import numpy as np

from snapsplat.core.cameras import Camera

ARC_LENGTH_SAMPLES_PER_WAYPOINT = 32


def select_waypoint_indices(cameras: Sequence[Camera]) -> list[int]:
    """Return the indices of the cameras that the path visits, from left to right.

    This is the longest of all shortest paths (Floyd-Warshall). Edges cost their squared length, so short ones win.
    """
    positions = np.array([camera.position for camera in cameras])
    cost = np.square(positions[:, None] - positions).sum(2)
    next_index = np.tile(np.arange(len(cost)), (len(cost), 1))
    for k in range(len(cost)):
        cost_via_k = cost[:, k, None] + cost[k]
        next_index = np.where(cost_via_k < cost, next_index[:, k, None], next_index)
        cost = np.minimum(cost, cost_via_k)
    first, last = map(int, np.unravel_index(cost.argmax(), cost.shape))
    indices = [first]
    while indices[-1] != last:
        indices.append(int(next_index[indices[-1], last]))
    is_left_to_right = (positions[indices[:2][-1]] - positions[first]) @ cameras[first].pose[:3, 0] >= 0
    return indices if is_left_to_right else indices[::-1]


def interpolate_camera(waypoints: Sequence[Camera], phase: float) -> Camera:
    """Return the camera on the path: at the first waypoint for `phase` 0, the last for 1, and the first again for 2.

    The arc length has cosine easing. The image size is that of the first waypoint.
    """
    parameters = np.linspace(0, len(waypoints) - 1, ARC_LENGTH_SAMPLES_PER_WAYPOINT * len(waypoints))
    offsets = np.array([waypoint.position - waypoints[0].position for waypoint in waypoints])
    path = _compute_spline_weights(parameters, len(waypoints)) @ offsets
    arc_lengths = np.append(0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum())
    parameter = np.interp((0.5 - 0.5 * math.cos(math.pi * phase)) * arc_lengths[-1], arc_lengths, parameters)
    weights = _compute_spline_weights(np.array([parameter]), len(waypoints))[0]

    pose = np.tensordot(weights, [waypoint.pose for waypoint in waypoints], 1)
    u, _, vt = np.linalg.svd(pose[:3, :3])  # projects the blended matrix to the nearest rotation
    u[:, 2] *= np.linalg.det(u @ vt)
    pose[:3, :3] = u @ vt
    normalized_intrinsics = [
        np.array([camera.fx, camera.fy, camera.cx - camera.width / 2, camera.cy - camera.height / 2])
        / max(camera.width, camera.height)
        for camera in waypoints
    ]
    width, height = waypoints[0].width, waypoints[0].height
    fx, fy, cx_offset, cy_offset = (weights @ normalized_intrinsics * max(width, height)).tolist()
    return Camera(width, height, fx, fy, width / 2 + cx_offset, height / 2 + cy_offset, pose)


def _compute_spline_weights(parameters: np.ndarray, point_count: int) -> np.ndarray:
    """Return cubic B-spline weights, one row for each of `parameters` (0 to `point_count` - 1).

    The first and last control points are tripled, so that the spline interpolates them.
    """
    padded_parameters = parameters * (point_count + 1) / max(1, point_count - 1) - 1
    distance = np.abs(padded_parameters[:, None] - np.arange(-2, point_count + 2))
    weights = ((2 - distance).clip(0) ** 3 - 4 * (1 - distance).clip(0) ** 3) / 6
    return weights @ np.eye(point_count)[np.arange(-2, point_count + 2).clip(0, point_count - 1)]
