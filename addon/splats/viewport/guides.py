"""Redraw the overlays that belong in front of the splats. Blender draws its own before any add-on's."""

from itertools import pairwise, product
from math import cos, sin, tau
from typing import Any

import bpy
import gpu
from bpy_extras.view3d_utils import location_3d_to_region_2d
from gpu_extras.batch import batch_for_shader
from mathutils import Matrix

CIRCLE_SEGMENT_COUNT = 32
CURSOR_RADIUS_PX = 10
CURSOR_COLORS = (1, 0, 0, 1), (1, 1, 1, 1)
_ANGLES = [tau * index / CIRCLE_SEGMENT_COUNT for index in range(CIRCLE_SEGMENT_COUNT + 1)]
_CIRCLE_LINES: list[Any] = [
    point for segment in pairwise((cos(angle), sin(angle), 0) for angle in _ANGLES) for point in segment
]
_CUBE_EDGES: list[Any] = list(product((-1, 1), repeat=3))  # the four that are parallel to the z axis
# Pairs of line ends, by `empty_display_type`. Each shape is one part in three orientations.
SHAPE_LINES = {
    shape: [point[axis:] + point[:axis] for axis in range(3) for point in points]
    for shape, points in {"CUBE": _CUBE_EDGES, "SPHERE": _CIRCLE_LINES}.items()
}


def draw_guides(context: bpy.types.Context, objects: list[bpy.types.Object]) -> None:
    """Draw the crop and erase volumes among `objects`, and the 3D cursor, unless the viewport hides them."""
    settings = context.space_data.overlay
    if not settings.show_overlays:
        return
    gpu.state.blend_set("ALPHA")
    for obj in objects if settings.show_extras else ():
        if obj.type == "EMPTY" and obj.show_in_front and obj.empty_display_type in SHAPE_LINES:
            with gpu.matrix.push_pop():
                gpu.matrix.multiply_matrix(obj.matrix_world @ Matrix.Scale(obj.empty_display_size, 4))
                _draw_lines(context, SHAPE_LINES[obj.empty_display_type], _get_wire_color(context, obj))
    center = location_3d_to_region_2d(context.region, context.region_data, context.scene.cursor.location)
    if settings.show_cursor and center:
        _draw_cursor(context, center)
    gpu.state.blend_set("NONE")


def _get_wire_color(context: bpy.types.Context, obj: bpy.types.Object) -> tuple[float, ...]:
    theme = context.preferences.themes[0].view_3d
    if not obj.select_get():
        return (*theme.empty, 1)
    return (*(theme.object_active if obj == context.view_layer.objects.active else theme.object_selected), 1)


def _draw_cursor(context: bpy.types.Context, center: Any) -> None:
    width, height = context.region.width, context.region.height
    radius = CURSOR_RADIUS_PX * context.preferences.system.ui_scale
    with gpu.matrix.push_pop(), gpu.matrix.push_pop_projection():
        gpu.matrix.load_projection_matrix(Matrix())
        location = 2 * center.x / width - 1, 2 * center.y / height - 1, 0
        gpu.matrix.load_matrix(Matrix.LocRotScale(location, None, (2 * radius / width, 2 * radius / height, 1)))
        for phase, color in enumerate(CURSOR_COLORS):
            dashes = [point for index, point in enumerate(_CIRCLE_LINES) if index // 8 % 2 == phase]
            _draw_lines(context, dashes, color)


def _draw_lines(context: bpy.types.Context, points: list[Any], color: tuple[float, ...]) -> None:
    shader = gpu.shader.from_builtin("POLYLINE_UNIFORM_COLOR")
    shader.uniform_float("viewportSize", (context.region.width, context.region.height))
    shader.uniform_float("lineWidth", context.preferences.system.pixel_size)
    shader.uniform_float("color", color)
    batch_for_shader(shader, "LINES", {"pos": points}).draw(shader)
