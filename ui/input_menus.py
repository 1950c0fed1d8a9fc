"""The File > Import entries for captures, and the progress bar in the viewport's header."""

import bpy

from .main_panel import draw_job_progress

PROGRESS_WIDTH_UI_UNITS = 12


def _draw_import_menu(self: bpy.types.Menu, context: bpy.types.Context) -> None:
    self.layout.operator("snapsplat.import_photos")
    self.layout.operator("snapsplat.import_cameras", text="Cameras with Photos")
    self.layout.operator("snapsplat.import_sequence", text="Camera Rig Sequence")


def _draw_header_progress(self: bpy.types.Menu, context: bpy.types.Context) -> None:
    space = context.space_data
    sidebar = next(region for region in context.area.regions if region.type == "UI")
    if not (space.show_region_ui and sidebar.active_panel_category == "SnapSplat"):
        draw_job_progress(self.layout, PROGRESS_WIDTH_UI_UNITS)


def register() -> None:
    bpy.types.TOPBAR_MT_file_import.append(_draw_import_menu)
    bpy.types.VIEW3D_MT_editor_menus.append(_draw_header_progress)


def unregister() -> None:
    bpy.types.TOPBAR_MT_file_import.remove(_draw_import_menu)
    bpy.types.VIEW3D_MT_editor_menus.remove(_draw_header_progress)
