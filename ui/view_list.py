"""The Views panel: one row per view, with a toggle and a thumbnail. Only the rows of the current page are inspected."""

from collections.abc import Sequence

import bpy
from bpy.props import IntProperty

from ..addon.cameras import thumbnails
from ..addon.cameras.image_source import ImageSource
from ..addon.common import preferences
from ..addon.common.properties import FORMAT_VERSION
from ..addon.reconstruction import controller
from .main_panel import SidebarPanel
from .text import draw_paragraph

PAGE_SIZE = 12
ROW_SCALE = 1.5
TOGGLE_ICONS = {True: "CHECKBOX_HLT", False: "CHECKBOX_DEHLT"}  # a real checkbox would grow with its row


class SNAPSPLAT_PT_views(SidebarPanel, bpy.types.Panel):
    bl_label = "Views"
    bl_parent_id = "SNAPSPLAT_PT_main"
    bl_options = {"DEFAULT_CLOSED"}
    bl_order = 50

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return preferences.get_engine_python() is not None

    def draw(self, context: bpy.types.Context) -> None:
        obj = controller.get_active_reconstruction(context)
        if obj and obj.snapsplat.format <= FORMAT_VERSION:
            _draw_stored_views(self.layout, context, obj)
        else:
            _draw_candidates(self.layout, context)


def _draw_stored_views(layout: bpy.types.UILayout, context: bpy.types.Context, obj: bpy.types.Object) -> None:
    """Draw the views of `obj`, those that the engine excluded first."""
    views = _draw_page_selector(layout, context, sorted(obj.snapsplat.views, key=lambda view: not view.reason))
    column = layout.column(align=True)
    for view in views:
        source = view.photo and ImageSource(view.photo, view.number)
        error_message = view.reason or (source.error_message if source else "its image was deleted from this file")
        toggle_layout = _draw_view(column, view.name, view.camera, source, error_message)
        toggle_layout.prop(view, "use", text="", icon=TOGGLE_ICONS[view.use], emboss=False)


def _draw_candidates(layout: bpy.types.UILayout, context: bpy.types.Context) -> None:
    from ..addon.cameras import view_selection

    scene, cameras = context.scene, view_selection.get_selected_cameras(context)
    if view_selection.is_matchmove(cameras, scene):
        layout.prop(scene.snapsplat, "frame_step")
    candidates = _draw_page_selector(layout, context, view_selection.list_candidates(cameras, scene))
    column = layout.column(align=True)
    for candidate in candidates:
        camera, icon = candidate.camera, TOGGLE_ICONS[candidate.is_enabled]
        toggle_layout = _draw_view(column, candidate.name, camera.name, candidate.source, candidate.error_message)
        if candidate.frame is None:
            toggle_layout.prop(camera.snapsplat, "use", text="", icon=icon, emboss=False)
        else:
            toggle_layout.operator("snapsplat.toggle_frame", text="", icon=icon, emboss=False).frame = candidate.frame
    if not candidates:
        draw_paragraph(layout, context, "Select cameras that have photos, or one animated camera with a clip.")
    layout.operator("snapsplat.pair_photos", text="Pair Photos by Name...")


def _draw_page_selector[Item](
    layout: bpy.types.UILayout, context: bpy.types.Context, items: Sequence[Item]
) -> Sequence[Item]:
    """Draw the page number if `items` need more than one page, and return the items of that page."""
    page_count = max(1, -(-len(items) // PAGE_SIZE))
    page_number = min(context.window_manager.snapsplat_view_page, page_count)
    if page_count > 1:
        row = layout.split(factor=0.6)
        row.prop(context.window_manager, "snapsplat_view_page")
        row.label(text=f"of {page_count}")
    return items[(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE]


def _draw_view(
    layout: bpy.types.UILayout, name: str, camera_name: str, source: ImageSource | None, error_message: str
) -> bpy.types.UILayout:
    """Draw one view's thumbnail and name, with any error as its tooltip. Return the layout for its toggle."""
    icon, read_error = thumbnails.get_thumbnail(source) if source else (0, "")
    reason = error_message or read_error
    row = layout.row(align=True)
    toggle_layout = row.row(align=True)
    row.template_icon(icon_value=icon, scale=ROW_SCALE)
    name_layout = row.row(align=True)
    toggle_layout.scale_y = name_layout.scale_y = ROW_SCALE
    button = name_layout.operator(
        "snapsplat.look_through", text=name, icon="ERROR" if reason else "NONE", emboss=False, translate=False
    )
    button.camera, button.reason = camera_name, reason
    return toggle_layout


classes = (SNAPSPLAT_PT_views,)


def register() -> None:
    bpy.types.WindowManager.snapsplat_view_page = IntProperty(
        name="Page", description="The page of the view list", default=1, min=1
    )


def unregister() -> None:
    del bpy.types.WindowManager.snapsplat_view_page
