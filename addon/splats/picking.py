"""Pick the surface point of a splat cloud under the mouse. Blender's ray casts ignore point clouds."""

from typing import Any

import bpy
from mathutils import Matrix, Vector

from ..common.attributes import RADIANCE_BASE
from . import point_cloud

PICK_RADIUS_PX, MAX_PICK_RADIUS_PX = 8, 32
CHUNK_POINT_COUNT = 1 << 15  # keeps the temporaries in the cache
MIN_ACCUMULATED_OPACITY = 0.9  # summed along the ray, in front of the picked splat


def pick_point(
    obj: bpy.types.Object, projection: Matrix, region_size: tuple[int, int], mouse_position: Any
) -> Vector | None:
    """Return the world-space point under `mouse_position` (pixels from the lower left), or None without a hit.

    `projection` maps world space to clip space.
    """
    import numpy as np

    positions = point_cloud.read_positions(obj)
    matrix = np.array(projection @ obj.matrix_world)
    front_indices = _find_near_ray(positions, matrix, region_size, mouse_position)
    clip = positions[front_indices] @ matrix[:, :3].T + matrix[:, 3]
    ndc = clip[:, :3] / clip[:, 3:]
    distances_px = np.linalg.norm((ndc[:, :2] + 1) / 2 * region_size - np.array(mouse_position), axis=1)
    # Textureless surfaces have few, large splats, so retry with a larger radius.
    radii = PICK_RADIUS_PX, MAX_PICK_RADIUS_PX
    candidates = next((hits for radius in radii if len(hits := np.flatnonzero(distances_px < radius))), None)
    if candidates is None:
        return None
    candidates = candidates[np.argsort(ndc[candidates, 2])]
    opacities = point_cloud.read_attribute(obj.data, RADIANCE_BASE)[front_indices[candidates], 3]
    accumulated_opacity = np.cumsum(opacities.clip(0, 1))
    # The first quartile of opacity by depth rejects both a single floater and occluded surfaces.
    threshold = max(MIN_ACCUMULATED_OPACITY, accumulated_opacity[-1] / 4)
    index = candidates[min(np.searchsorted(accumulated_opacity, threshold), len(candidates) - 1)]
    ndc_point = [
        2 * mouse_position[0] / region_size[0] - 1,
        2 * mouse_position[1] / region_size[1] - 1,
        ndc[index, 2],
        1,
    ]
    world_point = np.linalg.solve(np.array(projection), ndc_point)
    return Vector(world_point[:3] / world_point[3])


def _find_near_ray(positions: Any, matrix: Any, region_size: tuple[int, int], mouse_position: Any) -> Any:
    """Return the indices of the points in front of the camera and within MAX_PICK_RADIUS_PX of the mouse per axis."""
    import numpy as np

    half_size = np.array(region_size)[:, None] / 2
    pixel_rows = half_size * matrix[:2] + (half_size - np.array(mouse_position)[:, None]) * matrix[3]
    rows = np.vstack([pixel_rows / MAX_PICK_RADIUS_PX, matrix[3]]).astype(np.float32)
    is_near = np.empty(len(positions), bool)
    for start in range(0, len(positions), CHUNK_POINT_COUNT):
        chunk = slice(start, start + CHUNK_POINT_COUNT)
        x, y, w = rows[:, :3] @ positions[chunk].T + rows[:, 3:]
        is_near[chunk] = np.maximum(abs(x), abs(y)) < w
    return np.flatnonzero(is_near)
