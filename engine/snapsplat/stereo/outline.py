"""Tests on the outline of a textureless region, which has parallax although the region's interior has none."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera

type Mask = NDArray[np.bool_]

# Distances from the region, in pixels of a `CoarseDepthMap`.
OUTLINE_WIDTH_PX = 3
SURROUNDINGS_RANGE_PX = 5, 12  # nearer pixels take the outline's depth from the matching window
MIN_SAMPLE_COUNT = 12  # of matched pixels, for any conclusion
MIN_OCCLUSION_DISPARITY_PX = 1.0
MIN_OCCLUDING_FRACTION = 0.3  # of the surroundings; at its base, an object touches what surrounds it
# The normals that may be vertical, as angles to the camera's y axis.
PITCH_ANGLES, ROLL_ANGLES = np.radians(np.arange(-40, 41, 2)), np.radians(np.arange(-10, 11, 2))
MAX_POINT_COUNT = 300  # per point set, in the search for a horizontal plane
JUNCTION_TOLERANCE = 0.015  # a point's distance from a plane, relative to its distance from the camera
MIN_FLOOR_FRACTION, MIN_CEILING_FRACTION = 0.25, 0.45  # of the outline; furniture occludes the rest
OUTLIER_PERCENT = 4  # of the points, which may lie beyond a floor or a ceiling
MIN_FLOOR_DEPRESSION = 0.15  # the sine of the angle below the horizon; ground meets the sky at less
MIN_ISLAND_FRACTION = 0.01  # of the image; smaller islands may be leaves


@dataclass(frozen=True, eq=False)
class CoarseDepthMap:
    """A view's depth on the host, estimated without any background region."""

    camera: Camera
    planes: NDArray[np.float32]  # 3 x h x w
    is_consistent: Mask
    is_matched: Mask  # consistent, with photometric support
    disparity_scale: float  # pixels of disparity per unit of inverse depth

    def sample_points(self, mask: Mask) -> NDArray[np.float64]:
        """Return at most MAX_POINT_COUNT points (n x 3, in camera coordinates) of the matched pixels in `mask`."""
        rows, columns = np.nonzero(mask & self.is_matched)
        rays = np.column_stack([columns + 0.5, rows + 0.5, np.ones(len(rows))])
        points = rays @ np.linalg.inv(self.camera.intrinsics).T / self.planes[0, rows, columns, None]
        return points[:: len(points) // MAX_POINT_COUNT + 1]


@dataclass(frozen=True, eq=False)
class Outline:
    region: Mask
    depth_map: CoarseDepthMap

    @cached_property
    def _distances_and_labels(self) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """Per pixel, the distance to the region, and 1 + the row-major rank of the region's nearest pixel."""
        distances, labels = cv2.distanceTransformWithLabels(
            (~self.region).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        return np.asarray(distances, np.float32), np.asarray(labels, np.int32)

    @cached_property
    def _points(self) -> NDArray[np.float64]:
        return self.depth_map.sample_points(self._select_band(0, OUTLINE_WIDTH_PX))

    @property
    def _is_matched(self) -> bool:
        return len(self._points) >= MIN_SAMPLE_COUNT

    def _select_band(self, min_distance: float, max_distance: float) -> Mask:
        """Return the pixels beyond `min_distance` from the region, up to `max_distance`."""
        distances = self._distances_and_labels[0]
        return (distances > min_distance) & (distances <= max_distance)

    def is_occluding(self) -> bool:
        """Return whether the outline is nearer than the surfaces around it, so that it belongs to the region."""
        depth_map = self.depth_map
        rows, columns = np.nonzero(self._select_band(*SURROUNDINGS_RANGE_PX) & depth_map.is_matched)
        nearest_ranks = self._distances_and_labels[1][rows, columns] - 1
        edge_rows, edge_columns = np.argwhere(self.region)[nearest_ranks].T
        inverse_depth, grad_x, grad_y = depth_map.planes[:, rows, columns]
        extrapolated = inverse_depth + grad_x * (edge_columns - columns) + grad_y * (edge_rows - rows)
        offsets = depth_map.planes[0, edge_rows, edge_columns] - np.maximum(extrapolated, inverse_depth)
        disparities = offsets[depth_map.is_consistent[edge_rows, edge_columns]] * depth_map.disparity_scale
        is_in_front = disparities > MIN_OCCLUSION_DISPARITY_PX
        return len(disparities) >= MIN_SAMPLE_COUNT and bool(is_in_front.mean() > MIN_OCCLUDING_FRACTION)

    def has_attached_island(self, min_inverse_depth: float) -> bool:
        """Return whether the region encloses a large matched surface nearer than `min_inverse_depth`, like a poster."""
        _, labels, statistics, _ = cv2.connectedComponentsWithStats((~self.region).astype(np.uint8))
        is_near = self.depth_map.is_matched & (self.depth_map.planes[0] > min_inverse_depth) & ~self.region
        matched_areas = np.bincount(labels[is_near], minlength=len(statistics))
        matched_areas[get_border_pixels(np.asarray(labels, np.int32))] = 0
        return bool(matched_areas.max() > MIN_ISLAND_FRACTION * labels.size)

    def meets_floor(self) -> bool:
        """Return whether the outline lies on a horizontal plane below the camera, with nothing below that plane."""
        return self._is_matched and self._compute_junction_fraction(1, MIN_FLOOR_DEPRESSION) > MIN_FLOOR_FRACTION

    def is_skyline(self) -> bool:
        """Return whether no horizontal plane above the camera contains the outline, as a ceiling's plane would."""
        return self._is_matched and self._compute_junction_fraction(-1, 0) < MIN_CEILING_FRACTION

    def _compute_junction_fraction(self, y_sign: int, min_sine: float) -> float:
        """Return the largest fraction of the outline on a plane that bounds the scene below (`y_sign` = 1) or above.

        Points count only if the sine of their ray's angle to the plane exceeds `min_sine`.
        """
        points = self._points
        pitch, roll = (angles.ravel() for angles in np.meshgrid(PITCH_ANGLES, ROLL_ANGLES))
        normals = y_sign * np.stack([np.sin(roll), np.cos(roll) * np.cos(pitch), np.cos(roll) * np.sin(pitch)])
        offsets, scene_offsets = points @ normals, self.depth_map.sample_points(~self.region) @ normals
        bounds = np.maximum(*(np.percentile(values, 100 - OUTLIER_PERCENT, 0) for values in (offsets, scene_offsets)))
        distances = np.linalg.norm(points, axis=1, keepdims=True)
        is_on_plane = (np.abs(offsets - bounds) < JUNCTION_TOLERANCE * distances) & (offsets > min_sine * distances)
        return float(is_on_plane.mean(0).max())


def get_border_pixels[Value: np.generic](values: NDArray[Value]) -> NDArray[Value]:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
