"""Choose the viewer's initial camera."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.splat_statistics import compute_median_sphere
from snapsplat.core.splats import Splats
from snapsplat.core.subject import fit_crop_box
from snapsplat.core.thinning import reduce_splats
from snapsplat.core.transform import compute_rotation_to_z_up

MIN_FOV, MAX_FOV = math.radians(25), math.radians(55)
EXTERIOR_ELEVATION = math.radians(15)
INTERIOR_DISTANCE_RATIO = 0.5  # over the cloud's median radius
# Horizontal directions to the camera. The first is the front in each of the y-down, y-up and z-up conventions.
DIRECTIONS = np.array([[0, -1, 0], [1, 0, 0], [0, 1, 0], [-1, 0, 0]], np.float64)
FRONT_SCORE_FACTOR = 1.15  # the front is kept unless another view is clearly sharper
PREVIEW_SIZE_PX, PREVIEW_SPLAT_COUNT = 192, 500_000
MIN_COVERAGE = 0.25  # of a preview; one that shows less is penalized


class Viewpoint(NamedTuple):
    target: NDArray[np.float64]  # relative to the splats' origin
    offset: NDArray[np.float64]  # from the target to the camera
    fov: float  # vertical, in radians


def choose_viewpoint(splats: Splats) -> Viewpoint:
    """Return a view of the subject from the capture's camera, or the sharpest candidate if the file stores none."""
    box = fit_crop_box(splats)
    target, half_extents = box[:3, 3], np.linalg.norm(box[:3, :3], axis=0)
    anchor = splats.anchor
    if splats.capture_anchor is not None and splats.capture_transform is not None:
        anchor = splats.capture_transform[:3] @ np.append(splats.capture_anchor, 1)
    if anchor is not None and np.cross(offset := anchor - splats.origin - target, splats.up).any():
        fov = 2 * math.asin(min(1.0, float(half_extents.max() / np.linalg.norm(offset))))
        return Viewpoint(target, offset, min(max(fov, MIN_FOV), MAX_FOV))

    # A room and an object are both hollow shells, and only a render shows which side was captured.
    rotation = compute_rotation_to_z_up(splats.up)
    directions = DIRECTIONS @ rotation
    exterior_directions = math.cos(EXTERIOR_ELEVATION) * directions + math.sin(EXTERIOR_ELEVATION) * rotation[2]
    exterior_distance = np.linalg.norm(half_extents) / math.tan(MAX_FOV / 2)
    center, radius = compute_median_sphere(splats.means)
    candidates = [Viewpoint(target, exterior_distance * direction, MAX_FOV) for direction in exterior_directions]
    candidates += [Viewpoint(center, INTERIOR_DISTANCE_RATIO * radius * direction, MAX_FOV) for direction in directions]
    preview_splats = reduce_splats(splats, PREVIEW_SPLAT_COUNT, 0)
    scores = [_measure_sharpness(preview_splats, candidate) for candidate in candidates]
    scores[0] *= FRONT_SCORE_FACTOR
    return candidates[int(np.argmax(scores))]


def _measure_sharpness(splats: Splats, viewpoint: Viewpoint) -> float:
    """Return the absolute Laplacian of a render from `viewpoint`, per pixel that is not black."""
    import cv2

    from snapsplat.pipeline.api import render

    forward = -viewpoint.offset / np.linalg.norm(viewpoint.offset)
    right = np.cross(forward, splats.up)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack(
        [right, np.cross(forward, right), forward, splats.origin + viewpoint.target + viewpoint.offset]
    )
    half_size = PREVIEW_SIZE_PX / 2
    focal = half_size / math.tan(viewpoint.fov / 2)
    camera = Camera(PREVIEW_SIZE_PX, PREVIEW_SIZE_PX, focal, focal, half_size, half_size, pose)
    image = render(splats, camera, device="cpu")
    return float(np.abs(cv2.Laplacian(image, cv2.CV_32F)).mean() / max(image.any(2).mean(), MIN_COVERAGE))
