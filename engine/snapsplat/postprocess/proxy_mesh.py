"""Extract a triangle mesh that follows the splats' surfaces, without cameras.

The opaque area of the splats is accumulated in a voxel grid. An isosurface of that density encloses each surface
between two sheets, and both sheets are moved onto the density's ridge. The result is two-sided, so no normal needs
an orientation. The grid is in contracted space, where a voxel's size grows with the distance from the cloud's center.
"""

from dataclasses import dataclass

import fast_simplification
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.splat_statistics import compute_median_sphere, compute_opaque_areas
from snapsplat.core.splats import SH_DC, Splats
from snapsplat.core.transform import quaternions_to_matrices, select_splats

VOXELS_PER_RADIUS = 72  # at the cloud's center, per median radius
MAX_RADIUS_RATIO = 8  # over the median radius; splats beyond it are ignored
PADDING_VOXELS = 6
SAMPLES_PER_VOXEL_FACE, MAX_SAMPLES_PER_SPLAT = 4, 1024
MAX_SAMPLE_COUNT = 8_000_000  # beyond one per splat
CHUNK_SPLAT_COUNT = 50_000
BLUR_SIGMA_VOXELS = 1.0
ISO_DENSITY = 0.11  # the peak density of a surface that absorbs a quarter of the light
MIN_COMPONENT_VOXELS = 1000  # smaller components of the density are floaters
# The search reaches the ridge of a thin surface. That of a thick layer is hidden, so the search ends before it.
RIDGE_STEP_VOXELS, RIDGE_STEP_COUNT = 0.6, 7
THICKNESS_SAMPLE_COUNT, PROBE_COUNT, PROBE_SIGMA_VOXELS = 4000, 32, 3.0
MAX_PROBE_RATIO = 0.85  # bounds the estimated thickness
THICKNESS_BLUR_RATIO = 0.5  # the total blur over the standard deviation across a typical surface
SMOOTHING_ITERATION_COUNT = 4
HALF_THICKNESS_VOXELS = 0.1  # of the final surfaces, so that their sides do not coincide
COLOR_NEIGHBOR_COUNT = 12
STAGE, STEP_COUNT = "Meshing", 4


@dataclass(frozen=True, eq=False)
class ProxyMesh:
    vertices: NDArray[np.float32]  # V x 3, relative to the splats' origin
    faces: NDArray[np.int32]  # F x 3, counterclockwise from outside
    colors: NDArray[np.float32]  # V x 3, sRGB, 0..1


def build_proxy_mesh(splats: Splats, max_faces: int, progress: Progress = NULL_PROGRESS) -> ProxyMesh:
    """Return a mesh of at most `max_faces` triangles. The background layer is ignored."""
    progress.step(STAGE, 0, STEP_COUNT)
    if splats.background is not None:
        splats = select_splats(splats, ~splats.background)
    _check_surface_exists(len(splats) > 0)
    center, radius = compute_median_sphere(splats.means)
    splats = select_splats(splats, np.linalg.norm(splats.means - center, axis=1) <= MAX_RADIUS_RATIO * radius)
    density, grid_origin = _accumulate_density(splats, center, radius)
    sample_means = splats.means[:: 1 + len(splats) // THICKNESS_SAMPLE_COUNT]
    density = _blur_thick_surfaces(density, _contract_points((sample_means - center) / radius) - grid_origin)
    progress.step(STAGE, 1, STEP_COUNT)
    labels, _ = ndimage.label(density > ISO_DENSITY)
    voxel_indices = np.flatnonzero(labels)
    voxel_labels = labels.ravel()[voxel_indices]
    density.ravel()[voxel_indices[np.bincount(voxel_labels)[voxel_labels] < MIN_COMPONENT_VOXELS]] = 0
    _check_surface_exists(bool(density.max() > ISO_DENSITY))
    coords, faces, normals, _ = marching_cubes(density, ISO_DENSITY, gradient_direction="ascent")
    progress.step(STAGE, 2, STEP_COUNT)
    coords = _smooth_vertices(_move_to_ridge(coords, -normals, density), faces)
    progress.step(STAGE, 3, STEP_COUNT)
    coords, faces = _decimate_mesh(coords, faces, max_faces)
    vertices = center + radius * _expand_points(coords + grid_origin)
    return ProxyMesh(vertices.astype(np.float32), faces.astype(np.int32), _sample_colors(splats, vertices))


def _check_surface_exists(exists: bool) -> None:
    if not exists:
        raise InputError("the splats form no opaque surface, so there is nothing to mesh")


def _contract_points(points: NDArray[np.floating]) -> NDArray[np.floating]:
    """Map points in units of the median radius to voxels. Planes through the center stay planes."""
    distances = np.linalg.norm(points, axis=1, keepdims=True).clip(1e-6)
    return points * (VOXELS_PER_RADIUS * np.arcsinh(distances) / distances)


def _expand_points(coords: NDArray[np.floating]) -> NDArray[np.floating]:
    distances = np.linalg.norm(coords, axis=1, keepdims=True).clip(1e-6)
    return coords * (np.sinh(distances / VOXELS_PER_RADIUS) / distances)


def _accumulate_density(
    splats: Splats, center: NDArray[np.float64], radius: float
) -> tuple[NDArray[np.float32], NDArray[np.floating]]:
    """Return the blurred opaque area per voxel, in voxel faces, and the contracted position of voxel (0, 0, 0)."""
    means = ((splats.means - center) / radius).astype(np.float32)
    mean_coords = _contract_points(means)
    grid_origin = mean_coords.min(0) - 2 * PADDING_VOXELS
    shape = np.ceil(mean_coords.max(0) + 2 * PADDING_VOXELS - grid_origin).astype(int)
    distances = np.linalg.norm(means, axis=1).clip(1e-6)
    # The product of the contraction's radial and tangential derivatives.
    area_scales = (VOXELS_PER_RADIUS / radius) ** 2 * np.arcsinh(distances) / (distances * np.hypot(1, distances))
    areas = compute_opaque_areas(splats) * area_scales
    counts = (SAMPLES_PER_VOXEL_FACE * areas).clip(max=MAX_SAMPLES_PER_SPLAT)
    counts = 1 + (counts * (MAX_SAMPLE_COUNT / max(MAX_SAMPLE_COUNT, counts.sum()))).astype(np.intp)
    weights = (areas / counts).clip(max=1).astype(np.float32)
    density, rng = np.zeros(shape, np.float32), np.random.default_rng(0)
    for start in range(0, len(splats), CHUNK_SPLAT_COUNT):
        chunk = slice(start, start + CHUNK_SPLAT_COUNT)
        axes = (quaternions_to_matrices(splats.rotations[chunk]) * splats.scales[chunk, None] / radius).astype("f4")
        indices = np.repeat(np.arange(len(axes)), counts[chunk])
        offsets = np.einsum("nij,nj->ni", axes[indices], rng.standard_normal((len(indices), 3), np.float32))
        # Stochastic rounding keeps a surface's expected position between voxel centers.
        coords = _contract_points(means[chunk][indices] + offsets) - grid_origin + rng.random(offsets.shape, np.float32)
        is_inside = ((coords >= PADDING_VOXELS) & (coords < shape - PADDING_VOXELS)).all(1)
        flat_indices = np.ravel_multi_index(tuple(coords[is_inside].astype(np.intp).T), density.shape)
        np.add.at(density.ravel(), flat_indices, weights[chunk][indices[is_inside]])
    return ndimage.gaussian_filter(density, BLUR_SIGMA_VOXELS, truncate=3), grid_origin


def _blur_thick_surfaces(density: NDArray[np.float32], coords: NDArray[np.floating]) -> NDArray[np.float32]:
    """Blur `density` in proportion to the median thickness of its surfaces at the splat centers `coords`.

    Optimization may model a surface as a thick layer of faint splats, whose finer structure is noise.
    """
    offsets = np.random.default_rng(0).normal(0, PROBE_SIGMA_VOXELS, (3, PROBE_COUNT, len(coords)))
    probes = ndimage.map_coordinates(density, coords.T[:, None] + offsets, order=1).mean(0)
    peaks = ndimage.map_coordinates(density, coords.T, order=1).clip(1e-9)
    ratio = min(float(np.median(probes / peaks)), MAX_PROBE_RATIO)
    # A blur of b lowers the peak of a layer with standard deviation s by the ratio s / hypot(s, b).
    thickness = PROBE_SIGMA_VOXELS * ratio / np.sqrt(1 - ratio**2)
    variance = (THICKNESS_BLUR_RATIO * thickness) ** 2 - BLUR_SIGMA_VOXELS**2
    return ndimage.gaussian_filter(density, variance**0.5, mode="constant", truncate=2) if variance > 0 else density


def _move_to_ridge(
    coords: NDArray[np.float32], directions: NDArray[np.float32], density: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Move each vertex along its unit direction, to just before the first local maximum of `density`."""
    steps = RIDGE_STEP_VOXELS * np.arange(RIDGE_STEP_COUNT)
    profiles = np.array([ndimage.map_coordinates(density, (coords + step * directions).T, order=1) for step in steps])
    slopes = np.diff(profiles, axis=0)
    # The slope is interpolated linearly to its first zero. The sum of these fractions counts the steps up to there.
    is_rising = np.logical_and.accumulate(slopes[:-1] > 0)
    fractions = slopes[:-1] / (slopes[:-1] - slopes[1:].clip(max=0)).clip(1e-9)
    distances = RIDGE_STEP_VOXELS * (0.5 + (fractions * is_rising).sum(0)) - HALF_THICKNESS_VOXELS
    return coords + distances[:, None] * directions


def _smooth_vertices(coords: NDArray[np.float32], faces: NDArray[np.int32]) -> NDArray[np.float32]:
    """Move each vertex to the mean of its neighbors, repeatedly. This removes the sampling noise of the ridge."""
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    adjacency = csr_array((np.ones(faces.size, np.float32), edges), (len(coords),) * 2)
    neighbor_counts = adjacency.sum(1)[:, None]
    for _ in range(SMOOTHING_ITERATION_COUNT):
        coords = (coords + adjacency @ coords) / (1 + neighbor_counts)
    return coords


def _decimate_mesh(coords: NDArray, faces: NDArray, max_faces: int) -> tuple[NDArray, NDArray]:
    """Collapse edges by their quadric error. A pass may stop early, where collapses would flip triangles."""
    while len(faces) > max_faces:
        face_count = len(faces)
        coords, faces = fast_simplification.simplify(coords, faces, target_count=max_faces)
        if len(faces) == face_count:
            raise InputError(f"the mesh cannot be reduced to {max_faces:,} faces; allow at least {face_count:,}")
    return coords, faces


def _sample_colors(splats: Splats, vertices: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return the opacity-weighted mean of the view-independent colors of the splats nearest to each vertex."""
    ranks = list(range(1, min(COLOR_NEIGHBOR_COUNT, len(splats)) + 1))
    _, neighbors = KDTree(splats.means, balanced_tree=False).query(vertices, ranks, workers=-1)
    weights = np.broadcast_to(splats.opacities[neighbors, None] + 1e-6, (*neighbors.shape, 3))
    return (0.5 + SH_DC * np.average(splats.sh[0, neighbors], 1, weights)).clip(0, 1).astype(np.float32)
