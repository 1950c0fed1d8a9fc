"""Detection of a ground plane under the cameras, by aligning the images through its homography.

Ground is seen at a grazing angle and often has little contrast, so neither features nor small windows match on it.
The correlation summed over all of its pixels still has a clear maximum.
"""

from collections.abc import Callable, Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.transform import compute_rotation_to_z_up, estimate_up_vector

MIN_VIEW_COUNT = 8  # fewer cameras constrain the up vector too little
MAX_PAIR_COUNT = 16
ALIGNMENT_LONG_SIDE_PX = 128
BLOCK_SIZE_PX = 8  # of the blocks whose NCC is summed
NOISE_STD = 0.001  # of gray values; regularizes the NCC
HEIGHT_STEP_COUNT = 24
MAX_HEIGHT_RATIO = 2.0  # between a candidate's distance below the cameras and that of the lowest feature points
SEARCH_STEPS = (0.16, 0.08, 0.04, 0.02)  # of the pattern search, relative to the cameras' height
MIN_MEAN_SCORE = 0.1  # the mean squared NCC of the blocks in which the plane is visible
BELOW_GROUND_RATIO = 0.8  # a point whose inverse depth is less than this fraction of the ground's lies below it
MAX_BELOW_GROUND_FRACTION = 0.03  # of the feature points; with more, the plane is a table or a terrace

type WorldPlane = NDArray[np.float64]  # (a, b, c, d); a x + b y + c z + d is the height above the plane


def estimate_ground_plane(
    cameras: Sequence[Camera],
    gray_images: Sequence[NDArray[np.uint8]],
    neighbors: Mapping[int, Sequence[int]],
    points: NDArray[np.float64],
) -> WorldPlane | None:
    """Return the near-horizontal plane below the cameras and `points` that aligns `neighbors`, or None."""
    if len(neighbors) < MIN_VIEW_COUNT:
        return None
    pairs = [(i, indices[0]) for i, indices in neighbors.items()]
    pairs = pairs[:: -(-len(pairs) // MAX_PAIR_COUNT)]
    views = {i: _create_high_pass_view(cameras[i], gray_images[i]) for pair in pairs for i in pair}
    positions = np.array([cameras[i].position for i in neighbors])
    x_axis, y_axis, up = compute_rotation_to_z_up(estimate_up_vector([cameras[i] for i in neighbors]))
    center = positions.mean(0)
    radius, height = np.linalg.norm(positions - center, axis=1).max(), np.percentile((center - points) @ up, 99)
    if height <= 0:
        return None

    def create_plane(parameters: NDArray[np.float64]) -> WorldPlane:
        log_height, tilt_x, tilt_y = parameters
        normal = up + (tilt_x * x_axis + tilt_y * y_axis) * (height / radius)
        return np.append(normal, height * np.exp(log_height) - normal @ center) / np.linalg.norm(normal)

    def compute_scores(parameters: NDArray[np.float64]) -> NDArray[np.float64]:
        plane = create_plane(parameters)
        if _compute_heights(plane, positions).min() <= 0:
            return np.zeros(2)
        return np.sum([_score_alignment(*views[i], *views[j], plane) for i, j in pairs], 0)

    candidates = np.outer(np.linspace(-1, 1, HEIGHT_STEP_COUNT) * np.log(MAX_HEIGHT_RATIO), [1, 0, 0])
    scores = [compute_scores(candidate)[0] for candidate in candidates]
    best = _run_pattern_search(lambda parameters: compute_scores(parameters)[0], candidates[np.argmax(scores)])
    plane, (score, block_count) = create_plane(best), compute_scores(best)
    min_height = (1 - 1 / BELOW_GROUND_RATIO) * _compute_heights(plane, center)
    below_fraction = np.mean(_compute_heights(plane, points) < min_height)
    return plane if score > MIN_MEAN_SCORE * block_count and below_fraction < MAX_BELOW_GROUND_FRACTION else None


def project_plane(plane: WorldPlane, camera: Camera) -> NDArray[np.float64]:
    """Return the (a, b, c) with which `plane` has the inverse depth a + b u + c v. It is negative above the horizon."""
    coefficients = plane[:3] @ camera.pose[:3, :3] @ np.linalg.inv(camera.intrinsics)
    return np.roll(coefficients, 1) / -_compute_heights(plane, camera.position)


def compute_inverse_depth_bounds(plane: WorldPlane, camera: Camera) -> tuple[float, float]:
    """Return the lowest and the highest inverse depth of `plane` in the image. Above the horizon they are negative."""
    a, b, c = project_plane(plane, camera)
    corners = a + np.add.outer([0, b * camera.width], [0, c * camera.height])
    return float(corners.min()), float(corners.max())


def _compute_heights(plane: WorldPlane, points: NDArray[np.float64]) -> NDArray[np.float64]:
    return points @ plane[:3] + plane[3]


def _create_high_pass_view(camera: Camera, gray: NDArray[np.uint8]) -> tuple[Camera, NDArray[np.float32]]:
    """Resize `gray` to whole blocks and subtract its local mean."""
    camera = camera.limit_size(ALIGNMENT_LONG_SIDE_PX)
    width, height = (-(-side // BLOCK_SIZE_PX) * BLOCK_SIZE_PX for side in (camera.width, camera.height))
    resized = cv2.resize(gray / np.float32(255), (width, height), interpolation=cv2.INTER_AREA)
    return camera.with_size(width, height), resized - cv2.blur(resized, (5, 5))


def _score_alignment(
    camera: Camera, image: NDArray[np.float32], source_camera: Camera, source: NDArray[np.float32], plane: WorldPlane
) -> tuple[float, int]:
    """Return the sum of the squared positive NCC over the blocks in which both views see `plane`, and their count."""
    transfer, inverse_depth = camera.compute_transfer_matrix(source_camera), np.roll(project_plane(plane, camera), -1)
    homography = transfer[:, :3] + np.outer(transfer[:, 3], inverse_depth)
    from_opencv = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV's pixel centers are at integers
    matrix, flags = np.linalg.solve(from_opencv, homography @ from_opencv), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(source, matrix, image.shape[::-1], flags=flags)
    grid_size = camera.width // BLOCK_SIZE_PX, camera.height // BLOCK_SIZE_PX
    covariance, variance, warped_variance = (
        cv2.resize(product, grid_size, interpolation=cv2.INTER_AREA).ravel()
        for product in (image * warped, image * image, warped * warped)
    )
    rows, columns = (np.indices(grid_size[::-1]).reshape(2, -1) + 0.5) * BLOCK_SIZE_PX
    centers = np.stack([columns, rows - BLOCK_SIZE_PX / 2, np.ones_like(rows)])
    is_visible = (inverse_depth @ centers > 0) & (homography[2] @ centers > 0) & (warped_variance > 0)
    squared_ncc = covariance.clip(0) ** 2 / ((variance + NOISE_STD**2) * (warped_variance + NOISE_STD**2))
    return float(squared_ncc[is_visible].sum()), int(is_visible.sum())


def _run_pattern_search(
    compute_score: Callable[[NDArray[np.float64]], float], start: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return a local maximum of `compute_score` near `start`, by steps of SEARCH_STEPS along each axis."""
    best, best_score = start, compute_score(start)
    for step in SEARCH_STEPS:
        for direction in np.tile(np.vstack([np.eye(len(start)), -np.eye(len(start))]), (2, 1)):
            while (score := compute_score(best + step * direction)) > best_score:
                best, best_score = best + step * direction, score
    return best
