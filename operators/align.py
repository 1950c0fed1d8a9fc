"""Set Ground and Set Scale: transform a capture according to points picked on its splats."""

from typing import Any

import bpy
from bpy.props import FloatProperty, FloatVectorProperty
from mathutils import Vector

from ..addon.cameras import captures
from ..addon.common.attributes import is_splat_cloud
from .reporting import ErrorReporting

NAVIGATION_EVENTS = {"MIDDLEMOUSE", "WHEELUPMOUSE", "WHEELDOWNMOUSE", "TRACKPADPAN", "TRACKPADZOOM", "MOUSEMOVE"}
MARKER_RADIUS_PX = 6  # arm length of the cross drawn at a picked point
MARKER_COLOR = (1.0, 0.6, 0.1, 1.0)


def _create_point_property() -> FloatVectorProperty:
    return FloatVectorProperty(subtype="XYZ", options={"HIDDEN"})


class PointPicking(ErrorReporting):
    """Modal mixin that stores clicked world-space points in the properties named by `POINT_PROPERTIES`.

    A script can pass the properties instead.
    """

    POINT_PROPERTIES: tuple[str, ...]
    PROMPT: str
    bl_options = {"REGISTER", "UNDO"}

    @classmethod
    def poll(cls: Any, context: bpy.types.Context) -> bool:
        cls.poll_message_set("Make the splats the active object")
        return is_splat_cloud(context.object)

    def get_points(self) -> list[Vector]:
        return [Vector(getattr(self, name)) for name in self.POINT_PROPERTIES]

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        if context.area is None or context.area.type != "VIEW_3D":
            return {"CANCELLED"}
        self._picked_points: list[Vector] = []
        self._draw_handler = bpy.types.SpaceView3D.draw_handler_add(
            _draw_markers, (self._picked_points,), "WINDOW", "POST_PIXEL"
        )
        context.window.cursor_modal_set("EYEDROPPER")
        context.window_manager.modal_handler_add(self)
        self._show_prompt(context)
        return {"RUNNING_MODAL"}

    def modal(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        from ..addon.splats import picking

        if (event.type in {"ESC", "RIGHTMOUSE"} and event.value == "PRESS") or not is_splat_cloud(context.object):
            self.cancel(context)
            return {"CANCELLED"}
        if event.type == "LEFTMOUSE" and event.value == "PRESS":
            region = next(region for region in context.area.regions if region.type == "WINDOW")
            mouse_position = event.mouse_x - region.x, event.mouse_y - region.y
            region_size = region.width, region.height
            if (
                point := picking.pick_point(context.object, region.data.perspective_matrix, region_size, mouse_position)
            ) is not None:
                setattr(self, self.POINT_PROPERTIES[len(self._picked_points)], point)
                self._picked_points.append(point)
            if len(self._picked_points) == len(self.POINT_PROPERTIES):
                self.cancel(context)
                return self.on_points_picked(context)
            self._show_prompt(context)
        return {"PASS_THROUGH" if event.type in NAVIGATION_EVENTS else "RUNNING_MODAL"}

    def on_points_picked(self, context: bpy.types.Context) -> set[str]:
        return self.execute(context)

    def cancel(self, context: bpy.types.Context) -> None:
        if draw_handler := vars(self).pop("_draw_handler", None):
            bpy.types.SpaceView3D.draw_handler_remove(draw_handler, "WINDOW")
            context.window.cursor_modal_restore()
            if context.area:
                context.area.header_text_set(None)
                context.area.tag_redraw()

    def _show_prompt(self, context: bpy.types.Context) -> None:
        context.area.header_text_set(
            f"{self.PROMPT}: {len(self._picked_points) + 1} of {len(self.POINT_PROPERTIES)}. Esc cancels"
        )
        context.area.tag_redraw()


def _draw_markers(points: list[Vector]) -> None:
    import gpu
    from bpy_extras.view3d_utils import location_3d_to_region_2d
    from gpu_extras.batch import batch_for_shader

    screen_positions = (
        location_3d_to_region_2d(bpy.context.region, bpy.context.region_data, point) for point in points
    )
    offsets = (-MARKER_RADIUS_PX, 0), (MARKER_RADIUS_PX, 0), (0, -MARKER_RADIUS_PX), (0, MARKER_RADIUS_PX)
    vertices = [(position.x + x, position.y + y) for position in screen_positions if position for x, y in offsets]
    shader = gpu.shader.from_builtin("UNIFORM_COLOR")
    shader.uniform_float("color", MARKER_COLOR)
    batch_for_shader(shader, "LINES", {"pos": vertices}).draw(shader)


class SNAPSPLAT_OT_set_ground(PointPicking, bpy.types.Operator):
    """Click three points on the ground, and the capture is rotated and moved to stand on it"""

    bl_idname = "snapsplat.set_ground"
    bl_label = "Set Ground"
    POINT_PROPERTIES, PROMPT = ("first", "second", "third"), "Click points on the ground, well apart"
    first: _create_point_property()
    second: _create_point_property()
    third: _create_point_property()

    def run_operation(self, context: bpy.types.Context) -> None:
        root = captures.find_root(context.object) or context.object
        viewpoints = [camera.matrix_world.translation for camera in captures.get_cameras(root)]
        region_3d = getattr(context.space_data, "region_3d", None)
        if not viewpoints:  # assume that the viewport is above the ground
            viewpoints = [region_3d.view_matrix.inverted().translation if region_3d else self.first + Vector((0, 0, 1))]
        captures.set_ground(root, self.get_points(), sum(viewpoints, Vector()) / len(viewpoints))


class SNAPSPLAT_OT_set_scale(PointPicking, bpy.types.Operator):
    """Click both ends of something, type its true length, and the capture is scaled to match"""

    bl_idname = "snapsplat.set_scale"
    bl_label = "Set Scale"
    POINT_PROPERTIES, PROMPT = ("first", "second"), "Click both ends of a known length"
    first: _create_point_property()
    second: _create_point_property()
    distance: FloatProperty(
        name="True Length",
        description="The real distance between the two points",
        default=1,
        min=1e-6,
        subtype="DISTANCE",
    )

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        if self.properties.is_property_set("second", ghost=False):
            return context.window_manager.invoke_props_dialog(self)
        return PointPicking.invoke(self, context, event)

    def on_points_picked(self, context: bpy.types.Context) -> set[str]:
        """Invoke the operator again with both points set, because a modal operator cannot open its own dialog."""
        first, second = self.get_points()
        bpy.ops.snapsplat.set_scale(
            "INVOKE_DEFAULT", True, first=first, second=second, distance=(second - first).length
        )
        return {"CANCELLED"}

    def run_operation(self, context: bpy.types.Context) -> None:
        captures.set_scale(captures.find_root(context.object) or context.object, self.get_points(), self.distance)


classes = (SNAPSPLAT_OT_set_ground, SNAPSPLAT_OT_set_scale)
