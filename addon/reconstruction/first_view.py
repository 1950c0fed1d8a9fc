"""Make a reconstruction's first result visible: frame it, and hide the start-up file's cube."""

from typing import Any

import bpy
from mathutils import Matrix, Vector

from ..common import status

SAMPLE_COUNT = 2000  # of the points, for their median depth


def reveal_cloud(obj: bpy.types.Object, positions: Any) -> None:
    """Show `obj`, whose local `positions` are N x 3, in each window whose active object it is."""
    for window in bpy.context.window_manager.windows:
        viewports = [area for area in window.screen.areas if area.type == "VIEW_3D"]
        if window.view_layer.objects.active == obj:
            _hide_default_cube(window.view_layer)
            if viewports and len(positions):
                area = max(viewports, key=lambda area: area.width * area.height)
                area.spaces.active.overlay.show_relationship_lines = False  # one per camera would cross the splats
                _frame_cloud(area.spaces.active, obj, positions)


def _hide_default_cube(view_layer: bpy.types.ViewLayer) -> None:
    cube = view_layer.objects.get("Cube")
    if bpy.data.is_saved or cube is None or cube.type != "MESH" or cube.hide_render:
        return
    has_default_mesh = len(cube.data.vertices) == 8 and all(
        abs(coordinate) == 1 for vertex in cube.data.vertices for coordinate in vertex.co
    )
    if has_default_mesh and cube.matrix_world == Matrix() and not cube.modifiers:
        cube.hide_set(True, view_layer=view_layer)
        cube.hide_render = True
        status.add_message("The default cube is hidden, because it would cover the splats")


def _frame_cloud(space: bpy.types.SpaceView3D, obj: bpy.types.Object, positions: Any) -> None:
    """Move the viewport to the middle input view, orbiting the median depth. A bounding box would frame the sky."""
    import numpy as np

    from snapsplat.core.cameras import FLIP_YZ

    from ..cameras.optics import parse_optics

    view = space.region_3d
    if view.view_perspective == "CAMERA":  # set by the import, or by the user
        return
    views = [view for view in obj.snapsplat.views if view.use]
    pose = parse_optics(views[len(views) // 2].optics).camera.pose
    depths = (positions[:: 1 + len(positions) // SAMPLE_COUNT] - pose[:3, 3]) @ pose[:3, 2]
    if not (depths > 0).any():
        return
    camera_to_world = obj.matrix_world @ Matrix((pose @ FLIP_YZ).tolist())
    view.view_perspective, view.view_rotation = "PERSP", camera_to_world.to_quaternion()
    view.view_location = camera_to_world @ Vector((0, 0, -np.median(depths[depths > 0])))
    view.view_distance = (view.view_location - camera_to_world.translation).length
    space.clip_start = min(space.clip_start, view.view_distance / 100)
    space.clip_end = max(space.clip_end, view.view_distance * 100)
