"""The splat entries in Blender's Import, Export and Apply menus."""

import bpy

from ..addon.common.attributes import is_splat_cloud


def _draw_import_entry(menu: bpy.types.Menu, context: bpy.types.Context) -> None:
    menu.layout.operator("snapsplat.import_splats", text="Gaussian Splats (.ply, .splat, .spz)")


def _draw_export_entry(menu: bpy.types.Menu, context: bpy.types.Context) -> None:
    menu.layout.operator("snapsplat.export_splats", text="Gaussian Splats (.ply, .splat, .spz, .glb, .usd)")


def _draw_apply_entry(menu: bpy.types.Menu, context: bpy.types.Context) -> None:
    if is_splat_cloud(context.object):
        menu.layout.operator("snapsplat.apply_transform", text="Transform to Splats", icon="OUTLINER_OB_POINTCLOUD")
        menu.layout.separator()


def register() -> None:
    bpy.types.TOPBAR_MT_file_import.append(_draw_import_entry)
    bpy.types.TOPBAR_MT_file_export.append(_draw_export_entry)
    bpy.types.VIEW3D_MT_object_apply.prepend(
        _draw_apply_entry
    )  # above Blender's entries, which transform only the means


def unregister() -> None:
    bpy.types.TOPBAR_MT_file_import.remove(_draw_import_entry)
    bpy.types.TOPBAR_MT_file_export.remove(_draw_export_entry)
    bpy.types.VIEW3D_MT_object_apply.remove(_draw_apply_entry)
