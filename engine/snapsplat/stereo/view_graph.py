"""The view graph from sparse feature matches: the usable views, their depth ranges and their stereo neighbors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.ops.cpu.threads import parallel_map
from snapsplat.ops.posed_image import PosedImage
from snapsplat.stereo.ground_plane import WorldPlane, compute_inverse_depth_bounds, estimate_ground_plane
from snapsplat.stereo.two_view import TwoViewGeometry, detect_view_features, estimate_two_view_geometry

PAIR_DISTANCE_RANKS = (0, 1, 2, 4, 8, 16)  # a view is matched with these of its nearest views, so time stays linear
MAX_NEIGHBOR_COUNT = 8
MAX_POINTS_PER_VIEW = 1000  # for the depth range and the neighbor scores
MIN_TRIANGULATION_ANGLE_DEGREES = 0.15
MIN_RELATIVE_EXTENT = 0.05  # of a depth range before its margins, relative to its near inverse depth
RELIABLE_POINT_COUNT = 200  # with fewer points, MIN_RELATIVE_EXTENT grows in inverse proportion
MIN_FAR_RATIO = 0.05  # of the far inverse depth to the near one
# Features at one depth miss a textureless subject in front of them. Their range grows until it reaches either limit:
MIN_DISPARITY_SPAN = 0.25  # relative to the image's long side
MIN_DEPTH_RATIO = 3.0  # of the far depth to the near one
GROUND_MARGIN = 1.1  # a factor on the inverse depth
WRONG_CAMERA = "the camera is wrong (the images match, but not along their epipolar lines)"
NO_OVERLAP = "no overlap with the other images was found"
NO_PARALLAX = "the cameras are at one point, or their baseline is too small for the scene's depth"


class InverseDepthRange(NamedTuple):
    """The bounds of a view's plane sweep. As inverse depths, `far` < `near`."""

    far: float
    near: float


@dataclass(frozen=True, eq=False)
class ViewGraph:
    """All keys and values that name a view are indices into the input images."""

    left_out: dict[int, str]  # the reason for each exclusion
    two_view_geometries: dict[tuple[int, int], TwoViewGeometry]
    verified_views: set[int]  # views with feature matches that fit their cameras
    depth_ranges: dict[int, InverseDepthRange]  # per usable view
    neighbors: dict[int, list[int]]  # per usable view, best first
    ground_plane: WorldPlane | None = None

    def remove_views(self, reasons: dict[int, str]) -> "ViewGraph":
        """Return the graph without the views in `reasons`, and without views that then have no neighbor."""
        if not reasons:
            return self
        neighbors = {
            i: [j for j in indices if j not in reasons] for i, indices in self.neighbors.items() if i not in reasons
        }
        depth_ranges = {i: self.depth_ranges[i] for i in neighbors}
        graph = replace(self, left_out=self.left_out | reasons, depth_ranges=depth_ranges, neighbors=neighbors)
        return graph.remove_views({i: NO_OVERLAP for i in neighbors if not neighbors[i]})


def build_view_graph(images: Sequence[PosedImage], progress: Progress = NULL_PROGRESS) -> ViewGraph:
    """Match features between nearby views, and derive the graph from the triangulated points."""
    cameras = [image.camera for image in images]
    progress.step("Matching features", 0, 1)
    features, pairs, geometries = parallel_map(detect_view_features, images), _select_view_pairs(cameras), {}
    for done_count, (i, j) in enumerate(pairs):
        progress.step("Matching features", done_count, len(pairs))
        geometries[i, j] = estimate_two_view_geometry(features[i], features[j])
    verified_views = {view for pair, geometry in geometries.items() if len(geometry.points) for view in pair}
    # Of a pair whose matches contradict its cameras, exclude the view that no other pair verifies.
    suspect_views = {view for pair, geometry in geometries.items() if geometry.contradicts_cameras for view in pair}
    left_out = dict.fromkeys(suspect_views - verified_views, WRONG_CAMERA)
    all_points = np.vstack([geometry.points for geometry in geometries.values()])

    view_points, depth_ranges = {}, {}
    for i in sorted(set(range(len(images))) - set(left_out)):
        # Dense stereo tolerates wider baselines than SIFT, so an unverified view uses all points in its frustum.
        points = frustum_points = _sample_frustum_points(cameras[i], all_points)
        if i in verified_views:
            own_points = np.vstack([geometry.points for pair, geometry in geometries.items() if i in pair])
            points = _sample_frustum_points(cameras[i], own_points)
        if len(points):
            # A view's own matches may cover a small part of its image, and the other views' points may be occluded.
            view_points[i] = np.vstack([points, frustum_points])
            depth_ranges[i] = _estimate_depth_range(cameras[i], points, frustum_points)
        else:
            left_out[i] = NO_OVERLAP
    usable_cameras = {i: cameras[i] for i in view_points}
    neighbors = {i: _select_neighbors(cameras[i], usable_cameras, points) for i, points in view_points.items()}
    for i in filter(neighbors.get, neighbors):
        depth_ranges[i] = _extend_to_min_span(depth_ranges[i], cameras[i], cameras[neighbors[i][0]])
    graph = ViewGraph(left_out, geometries, verified_views, depth_ranges, neighbors).remove_views(
        {i: NO_PARALLAX if i in verified_views else NO_OVERLAP for i in view_points if not neighbors[i]}
    )
    ground_plane = estimate_ground_plane(cameras, [view.gray for view in features], graph.neighbors, all_points)
    if ground_plane is None:
        return graph
    depth_ranges = {i: _extend_to_ground(depth_ranges[i], ground_plane, cameras[i]) for i in graph.depth_ranges}
    return replace(graph, depth_ranges=depth_ranges, ground_plane=ground_plane)


def _sample_frustum_points(camera: Camera, points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return at most MAX_POINTS_PER_VIEW of the `points` in the frustum of `camera`."""
    points = points[_is_in_frustum(camera, points)]
    return points[:: max(1, -(-len(points) // MAX_POINTS_PER_VIEW))]


def _estimate_depth_range(camera: Camera, *point_sets: NDArray[np.float64]) -> InverseDepthRange:
    """Return the range of all `point_sets` with a margin, because features miss textureless and thin objects."""
    bounds = [np.percentile(1 / ((points - camera.position) @ camera.pose[:3, 2]), [1, 99]) for points in point_sets]
    far, near, point_count = np.min(bounds), np.max(bounds), max(map(len, point_sets))
    extent = max(near - far, near * min(1, MIN_RELATIVE_EXTENT * max(1, RELIABLE_POINT_COUNT / point_count)))
    return InverseDepthRange(float(max(far - 0.5 * extent, MIN_FAR_RATIO * near)), float(near + 0.4 * extent))


def _extend_to_min_span(depth_range: InverseDepthRange, camera: Camera, neighbor: Camera) -> InverseDepthRange:
    """Return `depth_range`, extended at both ends to MIN_DEPTH_RATIO, or to MIN_DISPARITY_SPAN in `neighbor`."""
    center, extent = (depth_range.near + depth_range.far) / 2, depth_range.near - depth_range.far
    disparity_scale = camera.fx * float(np.linalg.norm(camera.position - neighbor.position))
    span_extent = MIN_DISPARITY_SPAN * max(camera.width, camera.height) / disparity_scale
    margin = max(0, min(span_extent, 2 * center * (MIN_DEPTH_RATIO - 1) / (MIN_DEPTH_RATIO + 1)) - extent) / 2
    return InverseDepthRange(depth_range.far - margin, depth_range.near + margin)


def _extend_to_ground(depth_range: InverseDepthRange, ground_plane: WorldPlane, camera: Camera) -> InverseDepthRange:
    """Return the range that also contains the part of `ground_plane` in the image of `camera`."""
    far, near = compute_inverse_depth_bounds(ground_plane, camera)
    if near <= 0:
        return depth_range
    far = max(far / GROUND_MARGIN, MIN_FAR_RATIO * depth_range.near)
    return InverseDepthRange(min(depth_range.far, far), max(depth_range.near, near * GROUND_MARGIN))


def _select_view_pairs(cameras: Sequence[Camera]) -> list[tuple[int, int]]:
    """Pair each camera with those at PAIR_DISTANCE_RANKS, ranked by the distance in position and optical axis."""
    positions = np.array([camera.position for camera in cameras])
    axes = np.array([camera.pose[:3, 2] for camera in cameras])
    baselines = np.linalg.norm(positions[:, None] - positions, axis=2)
    distances = (baselines / baselines.max() + np.linalg.norm(axes[:, None] - axes, axis=2)).round(6)
    pairs = set()
    for i in range(len(cameras)):
        ranked = [int(j) for j in np.argsort(distances[i], kind="stable") if baselines[i, j] > 1e-6 * baselines.max()]
        pairs |= {(min(i, ranked[rank]), max(i, ranked[rank])) for rank in PAIR_DISTANCE_RANKS if rank < len(ranked)}
    return sorted(pairs)


def _is_in_frustum(camera: Camera, points: NDArray[np.float64]) -> NDArray[np.bool_]:
    x, y, z = (points @ camera.projection[:, :3].T + camera.projection[:, 3]).T
    return (z > 0) & (x > 0) & (x < camera.width * z) & (y > 0) & (y < camera.height * z)


def _select_neighbors(reference: Camera, cameras: dict[int, Camera], points: NDArray[np.float64]) -> list[int]:
    """Greedily select the views that see most `points` at a good triangulation angle.

    Each selection lowers the scores of views with a similar baseline direction.
    """

    def compute_ray_directions(camera: Camera) -> NDArray[np.float64]:
        return (points - camera.position) / np.linalg.norm(points - camera.position, axis=1, keepdims=True)

    scores, directions = {}, {}
    for j, camera in cameras.items():
        angles = np.degrees(np.linalg.norm(compute_ray_directions(camera) - compute_ray_directions(reference), axis=1))
        is_covisible = _is_in_frustum(camera, points) & (angles > MIN_TRIANGULATION_ANGLE_DEGREES)
        if is_covisible.mean() > 0.05:
            scores[j] = float(np.mean(is_covisible * np.minimum(angles / 4, 1) / (1 + (angles / 20) ** 2)))
            baseline = camera.position - reference.position
            directions[j] = baseline / np.linalg.norm(baseline)
    neighbors: list[int] = []
    while scores and len(neighbors) < MAX_NEIGHBOR_COUNT:
        best = max(scores, key=scores.__getitem__)
        neighbors.append(best)
        scores = {
            j: score * (0.85 - 0.15 * float(directions[j] @ directions[best]))
            for j, score in scores.items()
            if j != best
        }
    return neighbors
