"""Find the object that a capture orbits, and a tight box around it. Blender runs this without the engine."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.ground import fit_ground_plane
from snapsplat.core.splat_statistics import compute_median_sphere, compute_opaque_areas
from snapsplat.core.splats import Splats
from snapsplat.core.transform import compute_rotation_to_z_up, select_splats

SAMPLE_COUNT = 100_000
GRID_SIZE = 64  # voxels along the diameter of the search sphere
SEARCH_RADIUS_RATIO = 2.5  # the search sphere's largest radius over the cloud's median radius
MEDIAN_WEIGHT = 0.01  # of the points' median against each optical axis; it decides where the axes are parallel
MIN_ORBIT_COSINE = 0.8  # the median cosine between an optical axis and the direction to the center
MIN_COVERAGE = 0.3  # the opaque area in an occupied voxel, over the area of its face
SEED_SIGMA_VOXELS = 8
MAX_SEED_COUNT = 8
GROUND_TOLERANCE_VOXELS = 0.75
MAX_SIGMA_VOXELS = 2  # a larger splat would extend far outside the subject
MIN_SUBJECT_FRACTION = 0.1  # of the foreground splats
BASE_RADIUS_RATIO = 1.25  # the radius of the kept ground over that of the subject
SUBJECT_PERCENTILES, BULK_PERCENTILES = (0.02, 99.98), (0.5, 99.5)
BULK_RADIUS_RATIO = 4  # over the median radius; a box without a subject ignores the splats beyond it
BOX_MARGIN = 1.1
MIN_ASPECT_RATIO = 0.05  # a box's shortest side over its longest
YAW_COUNT = 30  # candidate orientations of a box, over 90 degrees
MIN_YAW_GAIN = 0.1  # the fraction of its footprint that a box must save to be rotated


@dataclass(frozen=True, eq=False)
class Subject:
    """A set of voxels, and the plane under it."""

    to_grid: NDArray[np.float64]  # 3 x 4 similarity from the splats' means to voxel coordinates
    voxels: NDArray[np.bool_]  # GRID_SIZE along each axis
    ground: NDArray[np.float64] | None  # the plane whose value is the height in voxels, in voxel coordinates

    def compute_masks(self, splats: Splats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which splats belong to the subject, and which to a disk of the ground under it."""
        coords = splats.means @ self.to_grid[:, :3].T + self.to_grid[:, 3]
        is_small = splats.scales.max(1) * np.linalg.norm(self.to_grid[0, :3]) < MAX_SIGMA_VOXELS
        indices = np.nan_to_num(coords + 1).clip(0, GRID_SIZE + 1).astype(np.intp)
        is_subject = np.pad(self.voxels, 1)[tuple(indices.T)] & is_small
        if self.ground is None:
            return is_subject, np.zeros_like(is_subject)
        heights = (coords @ self.ground[:3] + self.ground[3]) / GROUND_TOLERANCE_VOXELS
        footprint = np.argwhere(self.voxels.any(2)) + 0.5
        center = (footprint.min(0) + footprint.max(0)) / 2
        radius = BASE_RADIUS_RATIO * np.linalg.norm(footprint - center, axis=1).max()
        is_in_disk = np.linalg.norm(coords[:, :2] - center, axis=1) < radius
        return is_subject & (heights > 1), is_in_disk & is_small & (heights <= 1) & (heights > -2)


def intersect_optical_axes(poses: NDArray[np.float64], median: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the least-squares intersection of the optical axes of `poses` (N x 4 x 4), regularized by `median`."""
    axes = poses[:, :3, 2] / np.linalg.norm(poses[:, :3, 2], axis=1, keepdims=True)
    projectors = np.eye(3) - axes[:, :, None] * axes[:, None]  # each removes the component along one axis
    rhs = np.einsum("nij,nj->i", projectors, poses[:, :3, 3] - median) / len(axes)
    return median + np.linalg.solve(projectors.mean(0) + MEDIAN_WEIGHT * np.eye(3), rhs)


def compute_subject_masks(
    splats: Splats, poses: NDArray[np.float64] | None = None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which splats belong to the subject, and which to the ground under it. Without one, raise InputError.

    `poses` are the N x 4 x 4 camera-to-world matrices of the capture, relative to `splats.origin`.
    """
    if (subject := find_subject(splats, poses)) is None:
        raise InputError("no subject was found: the capture does not orbit one connected object; use a crop box")
    return subject.compute_masks(splats)


def find_subject(splats: Splats, poses: NDArray[np.float64] | None = None) -> Subject | None:
    """Return the connected component above the ground that is nearest to the center of the cameras, or of the cloud."""
    sample, stride = _sample_foreground(splats)
    if not len(sample):
        return None
    center, radius = compute_median_sphere(sample.means)
    radius *= SEARCH_RADIUS_RATIO
    if poses is not None:
        center = intersect_optical_axes(poses, center)
        offsets, axes = center - poses[:, :3, 3], poses[:, :3, 2]
        distances = np.linalg.norm(offsets, axis=1)
        if np.median((offsets * axes).sum(1) - MIN_ORBIT_COSINE * distances * np.linalg.norm(axes, axis=1)) <= 0:
            return None
        radius = min(radius, float(np.median(distances)))
    half_size = GRID_SIZE / 2
    linear = compute_rotation_to_z_up(splats.up) * half_size / radius
    points = (sample.means - center) @ linear.T
    is_inside = np.linalg.norm(points, axis=1) < half_size
    areas = (compute_opaque_areas(sample).astype(np.float64) * (half_size / radius) ** 2)[is_inside]
    points, areas = points[is_inside], areas.clip(max=1)

    if (ground := fit_ground_plane(points, areas, GROUND_TOLERANCE_VOXELS)) is not None:
        areas = areas * (points @ ground[:3] + ground[3] > 2 * GROUND_TOLERANCE_VOXELS)
        ground[3] -= half_size * ground[:3].sum()
    indices = np.ravel_multi_index(tuple((points + half_size).astype(np.intp).T), (GRID_SIZE,) * 3)
    is_occupied = stride * np.bincount(indices, areas, GRID_SIZE**3) > MIN_COVERAGE
    center_weights = (areas > 0) * np.exp(-0.5 * (points**2).sum(1) / SEED_SIGMA_VOXELS**2)
    weights = np.bincount(indices, center_weights, GRID_SIZE**3) * is_occupied
    voxels = _dilate_voxels(_find_heaviest_component(is_occupied, weights).reshape((GRID_SIZE,) * 3))
    voxels[..., :-1] |= voxels[..., 1:]  # the base, which was excluded to disconnect the subject from the ground
    subject = Subject(np.column_stack([linear, half_size - linear @ center]), voxels, ground)
    is_significant = voxels.any() and subject.compute_masks(sample)[0].mean() >= MIN_SUBJECT_FRACTION
    return subject if is_significant else None


def fit_crop_box(splats: Splats, poses: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
    """Return the 4 x 4 matrix that maps the cube -1..1 to a box around the subject that is level with the ground.

    Without a subject, the box is upright and contains the bulk of the foreground.
    """
    sample, _ = _sample_foreground(splats)
    if not len(sample):
        return np.eye(4)
    up, percentiles = splats.up, BULK_PERCENTILES
    if subject := find_subject(splats, poses):
        mask, percentiles = subject.compute_masks(sample)[0], SUBJECT_PERCENTILES
        up = up if subject.ground is None else subject.ground[:3] @ subject.to_grid[:, :3]
    else:
        center, radius = compute_median_sphere(sample.means)
        mask = np.linalg.norm(sample.means - center, axis=1) <= BULK_RADIUS_RATIO * radius
    rotation = compute_rotation_to_z_up(up)
    rotation = _fit_yaw(sample.means[mask] @ rotation.T) @ rotation
    low, high = np.percentile(sample.means[mask] @ rotation.T, percentiles, axis=0)
    half_extents = BOX_MARGIN * (high - low) / 2
    half_extents = half_extents.clip(MIN_ASPECT_RATIO * half_extents.max() or 1)
    return np.vstack([rotation.T @ np.column_stack([np.diag(half_extents), (low + high) / 2]), [0, 0, 0, 1]])


def _sample_foreground(splats: Splats) -> tuple[Splats, float]:
    """Return at most SAMPLE_COUNT splats outside the background layer, and the count that each represents."""
    indices = np.arange(len(splats)) if splats.background is None else np.flatnonzero(~splats.background)
    stride = 1 + len(indices) // SAMPLE_COUNT
    indices = indices[::stride]
    return select_splats(splats, indices[np.isfinite(splats.means[indices]).all(1)]), stride


def _dilate_voxels(voxels: NDArray[np.bool_]) -> NDArray[np.bool_]:
    for _ in range(3):
        padded = np.pad(voxels, ((1, 1), (0, 0), (0, 0)))
        voxels = np.moveaxis(padded[:-2] | padded[1:-1] | padded[2:], 0, 2)
    return voxels


def _find_heaviest_component(is_occupied: NDArray[np.bool_], weights: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return the 26-connected component with the largest sum of `weights`. All arrays are flattened grids."""
    best_component, best_weight = np.zeros_like(is_occupied), 0.0
    for _ in range(MAX_SEED_COUNT):
        if weights.sum() <= best_weight:
            break
        component, voxel_count = np.zeros_like(is_occupied), 0
        component[weights.argmax()] = True
        while voxel_count < (voxel_count := int(np.count_nonzero(component))):
            component = _dilate_voxels(component.reshape((GRID_SIZE,) * 3)).ravel() & is_occupied
        if (weight := weights[component].sum()) > best_weight:
            best_component, best_weight = component, weight
        weights = weights * ~component
    return best_component


def _fit_yaw(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the rotation about z that minimizes the footprint of the bounding box of `points`."""
    angles = np.arange(YAW_COUNT) * np.pi / 2 / YAW_COUNT
    x, y, _ = points[:: 1 + len(points) // 2000].T
    rotated = (x + 1j * y) * np.exp(1j * angles)[:, None]
    areas = np.ptp(np.percentile([rotated.real, rotated.imag], BULK_PERCENTILES, axis=2), axis=0).prod(0)
    angle = angles[areas.argmin()] if areas.min() < (1 - MIN_YAW_GAIN) * areas[0] else 0
    return np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
