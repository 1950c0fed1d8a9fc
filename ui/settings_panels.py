"""The Export button, and the Settings and Align panels."""

import bpy

from ..addon.common.attributes import is_splat_cloud
from ..addon.reconstruction import controller
from ..addon.splats import crop
from .main_panel import ACTION_ROW_SCALE, SidebarPanel


class SNAPSPLAT_PT_export(SidebarPanel, bpy.types.Panel):
    bl_label = "Export"
    bl_parent_id = "SNAPSPLAT_PT_main"
    bl_order = 30

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return crop.find_cloud_object(context.object) is not None

    def draw(self, context: bpy.types.Context) -> None:
        row = self.layout.row()
        row.scale_y = ACTION_ROW_SCALE
        row.operator("snapsplat.export_splats", text="Export Splats...", icon="EXPORT")


class SNAPSPLAT_PT_settings(SidebarPanel, bpy.types.Panel):
    bl_label = "Settings"
    bl_parent_id = "SNAPSPLAT_PT_main"
    bl_options = {"DEFAULT_CLOSED"}
    bl_order = 55

    def draw(self, context: bpy.types.Context) -> None:
        layout, settings = self.layout, (controller.get_active_reconstruction(context) or context.scene).snapsplat
        layout.prop(settings, "resolution")
        for name in ("refine", "sh_degree"):
            row = layout.row()
            if getattr(settings, f"use_{name}"):
                row.prop(settings, f"use_{name}", text="")
                row.prop(settings, name)
            else:
                row.prop(settings, f"use_{name}", text=f"Set {settings.bl_rna.properties[name].name}")
        layout.prop(context.scene.snapsplat, "auto_refine")


class SNAPSPLAT_PT_align(SidebarPanel, bpy.types.Panel):
    bl_label = "Align"
    bl_parent_id = "SNAPSPLAT_PT_main"
    bl_options = {"DEFAULT_CLOSED"}
    bl_order = 60

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return is_splat_cloud(context.object)

    def draw(self, context: bpy.types.Context) -> None:
        row = self.layout.row(align=True)
        row.operator("snapsplat.set_ground")
        row.operator("snapsplat.set_scale")


classes = (SNAPSPLAT_PT_export, SNAPSPLAT_PT_settings, SNAPSPLAT_PT_align)
