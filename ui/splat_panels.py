"""The Clean Up, Use and Display panels, for reconstructed and imported splats."""

import bpy

from ..addon.common.attributes import BACKGROUND_ATTRIBUTE, CONFIDENCE_ATTRIBUTE, LEVEL_ATTRIBUTE
from ..addon.postprocess.proxy_mesh import ROLES
from ..addon.splats import crop, filters, nodes, overlay, quad_display, view_setup
from ..addon.splats.viewport import draw_handler
from .main_panel import SidebarPanel
from .text import draw_paragraph


class SplatPanel(SidebarPanel):
    bl_parent_id = "SNAPSPLAT_PT_main"

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return crop.find_cloud_object(context.object) is not None


class SNAPSPLAT_PT_display(SplatPanel, bpy.types.Panel):
    bl_label = "Display"
    bl_order = 40

    def draw(self, context: bpy.types.Context) -> None:
        layout, obj = self.layout, crop.find_cloud_object(context.object)
        display = obj.snapsplat_display
        if mismatches := view_setup.find_color_mismatches(context):
            draw_paragraph(layout, context, f"Colors are altered by: {', '.join(mismatches)}", "INFO")
            layout.operator("snapsplat.match_photos", icon="COLOR")
        elif LEVEL_ATTRIBUTE not in obj.data.attributes:
            layout.label(text="Colors are unaltered", icon="CHECKMARK")
        if LEVEL_ATTRIBUTE in obj.data.attributes or display.overlay != "NONE":
            layout.row().prop(display, "overlay", expand=True)
        if display.overlay != "NONE":
            draw_paragraph(layout, context, overlay.OVERLAYS[display.overlay].legend)
        if quad_display.get_quad_modifier(obj):
            layout.prop(display, "draw_all_splats")
        if quad_display.shows_quads(obj):
            if display.draw_all_splats and draw_handler.is_enabled():
                draw_paragraph(layout, context, "Inactive: the cloud is linked, or other modifiers use it", "INFO")
            layout.prop(display, "viewport_share")


class SNAPSPLAT_PT_clean_up(SplatPanel, bpy.types.Panel):
    bl_label = "Clean Up"
    bl_order = 10

    def draw(self, context: bpy.types.Context) -> None:
        layout, obj = self.layout, crop.find_cloud_object(context.object)
        if (kept_count := filters.count_kept_splats(obj, context.view_layer.depsgraph)) is not None:
            layout.label(text=f"{kept_count:,} of {len(obj.data.points):,} kept", icon="OUTLINER_OB_POINTCLOUD")
        column = layout.column(align=True)
        _draw_filter(column, obj, filters.FLOATERS, "snapsplat.remove_floaters", "Floater Gap")
        _draw_filter(column, obj, filters.SUBJECT, "snapsplat.isolate_subject", "Subject: Keep Ground")
        row = column.row(align=True)
        row.operator("snapsplat.add_crop_box", text="Crop", icon="CUBE")
        row.operator_menu_enum("snapsplat.add_erase_volume", "shape", text="Erase", icon="SPHERE")
        for modifier in crop.get_volume_modifiers(obj):
            if empty := crop.get_volume_empty(modifier):
                row = layout.row(align=True)
                icon = "SPHERE" if nodes.get_modifier_input(modifier, "Sphere").value else "CUBE"
                row.label(text=empty.name, icon=icon, translate=False)
                row.prop(modifier, "show_viewport", text="")
                row.prop(modifier, "show_render", text="")
                row.operator("snapsplat.remove_volume", text="", icon="X").modifier = modifier.name
        if BACKGROUND_ATTRIBUTE in obj.data.attributes or not obj.snapsplat_display.show_background:
            layout.prop(obj.snapsplat_display, "show_background")


class SNAPSPLAT_PT_thresholds(SplatPanel, bpy.types.Panel):
    bl_label = "More"
    bl_parent_id = "SNAPSPLAT_PT_clean_up"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: bpy.types.Context) -> None:
        layout, obj = self.layout, crop.find_cloud_object(context.object)
        display = obj.snapsplat_display
        layout.prop(display, "min_opacity")
        if CONFIDENCE_ATTRIBUTE in obj.data.attributes or display.min_confidence:
            layout.prop(display, "min_confidence")
        row = layout.row()
        row.prop(display, "use_max_size", text="" if display.max_size else None)
        if display.max_size:
            row.prop(display, "max_size", text="Size")
        layout.operator("snapsplat.apply_transform", text="Apply Transform")


class SNAPSPLAT_PT_use(SplatPanel, bpy.types.Panel):
    bl_label = "Use"
    bl_order = 20

    def draw(self, context: bpy.types.Context) -> None:
        column = self.layout.column(align=True)
        for roles in (["SHADOW_CATCHER"], ["HOLDOUT", "COLLIDER", "MESH"]):
            row = column.row(align=True)
            for role in roles:
                operator = row.operator("snapsplat.make_proxy_mesh", text=ROLES[role][0])
                operator.role, operator.max_faces = role, context.window_manager.snapsplat_max_faces
        column.prop(context.window_manager, "snapsplat_max_faces")
        column = self.layout.column(align=True)
        column.operator("snapsplat.light_from_capture", icon="WORLD")
        column.operator("snapsplat.track_camera", icon="TRACKER")
        column.operator("snapsplat.add_orbit_camera", icon="CAMERA_DATA")


def _draw_filter(
    layout: bpy.types.UILayout, obj: bpy.types.Object, splat_filter: filters.Filter, operator_id: str, label: str
) -> None:
    """Draw the button that adds `splat_filter` or, once it is added, its input and a button that removes it."""
    row = layout.row(align=True)
    if modifier := splat_filter.get_modifier(obj):
        row.prop(nodes.get_modifier_input(modifier, splat_filter.input_name), "value", text=label)
        row.operator("snapsplat.remove_filter", text="", icon="X").role = splat_filter.role
    else:
        row.operator(operator_id)


classes = (SNAPSPLAT_PT_clean_up, SNAPSPLAT_PT_thresholds, SNAPSPLAT_PT_use, SNAPSPLAT_PT_display)
