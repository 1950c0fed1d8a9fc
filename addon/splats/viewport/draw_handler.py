"""Connect the viewport drawing to Blender's events, and fall back to the quads if it fails."""

import traceback
from typing import TYPE_CHECKING, Any

import bpy
from bpy.app.handlers import persistent

from ...common import status
from ...common.attributes import HAS_NATIVE_SPLATS
from . import modifiers

if TYPE_CHECKING:
    from .session import DrawSession

POLL_INTERVAL_SECONDS = 0.01  # while a region waits for an upload or a sort
RASTER_ENGINES = "BLENDER_EEVEE", "BLENDER_WORKBENCH"

has_window = not bpy.app.background
session: "DrawSession | None" = None
failure_message = ""  # if set, the quads are drawn until the add-on is enabled again
_is_saving = False
_was_enabled = False  # when the modifiers were last updated
_draw_handle: Any = None


def is_enabled() -> bool:
    return has_window and not (HAS_NATIVE_SPLATS or failure_message or _is_saving or _has_viewport_without_depth())


def _has_viewport_without_depth() -> bool:
    """Return whether a viewport shows Cycles without overlays. It has no depth buffer by which to occlude splats."""
    return any(
        (space := area.spaces.active).shading.type == "RENDERED" and not space.overlay.show_overlays
        for window in bpy.context.window_manager.windows
        if window.scene.render.engine not in RASTER_ENGINES
        for area in window.screen.areas
        if area.type == "VIEW_3D"
    )


def draw_splats() -> None:
    global session, failure_message
    if HAS_NATIVE_SPLATS or not (session or bpy.data.pointclouds):
        return
    if not bpy.app.timers.is_registered(poll_session):
        bpy.app.timers.register(poll_session)
    if not is_enabled():
        return
    try:
        if session is None:
            from .session import DrawSession

            session = DrawSession()
        session.draw_region(bpy.context)
    except Exception as error:  # the `gpu` module raises a plain Exception for a shader that does not compile
        traceback.print_exc()
        session, failure_message = None, f"The viewport draws only a sample of the splats, after this error: {error}"
        bpy.app.timers.register(report_failure)


def report_failure() -> None:
    status.add_message(failure_message, "WARNING")


def poll_session() -> float | None:
    """Do what a draw handler may not: request redraws and change data."""
    if is_enabled() != _was_enabled:
        update_modifiers()
    if session is None:
        return None
    session.redraw_outdated_regions()
    return POLL_INTERVAL_SECONDS if session.redraw_times else None


@persistent
def update_modifiers(*_: object) -> None:
    global _was_enabled
    if not (HAS_NATIVE_SPLATS or bpy.app.is_job_running("RENDER")):
        modifiers.update_modifiers(_was_enabled := is_enabled())


@persistent
def _invalidate_updated(_: bpy.types.Scene, depsgraph: bpy.types.Depsgraph) -> None:
    if session and depsgraph.mode == "VIEWPORT":
        session.cache.invalidate_updated(depsgraph)
        session.cache.release_unused()


@persistent
def _invalidate_all(*_: object) -> None:
    """An upload holds references to data-blocks, which undo invalidates."""
    if session:
        session.cache.invalidate_all()


@persistent
def _end_session(*_: object) -> None:
    global session
    session = None


@persistent
def _remove_modifiers_for_saving(*_: object) -> None:
    global _is_saving
    _is_saving = True
    update_modifiers()


@persistent
def _restore_modifiers_after_saving(*_: object) -> None:
    global _is_saving
    _is_saving = False
    update_modifiers()


handlers = {
    "depsgraph_update_pre": update_modifiers,
    "depsgraph_update_post": _invalidate_updated,
    "frame_change_post": _invalidate_updated,
    "undo_post": _invalidate_all,
    "redo_post": _invalidate_all,
    "load_pre": _end_session,
    "load_post": update_modifiers,
    "save_pre": _remove_modifiers_for_saving,
    "save_post": _restore_modifiers_after_saving,
    "save_post_fail": _restore_modifiers_after_saving,
}
timers = (poll_session, report_failure, update_modifiers)


def register() -> None:
    global _draw_handle, failure_message
    _draw_handle, failure_message = bpy.types.SpaceView3D.draw_handler_add(draw_splats, (), "WINDOW", "POST_VIEW"), ""
    if is_enabled():
        bpy.app.timers.register(update_modifiers)  # `bpy.data` is not accessible during registration


def unregister() -> None:
    bpy.types.SpaceView3D.draw_handler_remove(_draw_handle, "WINDOW")
    _end_session()
    modifiers.update_modifiers(is_enabled=False)
