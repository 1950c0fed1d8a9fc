"""Restore or request missing points after undo or redo.

Blender pushes an undo step when a slider is released or another object is edited, which can be before the points
for the settings arrive, or in the middle of an optimization.
"""

import bpy

from ..client import jobs, operations
from ..common.properties import get_reconstructions, is_draft, is_unfinished
from ..postprocess import cleanup
from . import controller, results, retained_results
from .cache_key import compute_cache_key, is_dense, is_up_to_date

_states_before_undo: dict[int, tuple[str, str, str]] = {}  # by session_uid


def _get_state(obj: bpy.types.Object) -> tuple[str, str, str]:
    """Return the cache key of the settings, and the cache key and the fingerprint of the points."""
    return compute_cache_key(obj), obj.data.snapsplat.recipe, obj.data.snapsplat.fingerprint


@bpy.app.handlers.persistent
def _save_states(*_: object) -> None:
    jobs.finish_steps()
    operations.cancel_operations()
    _states_before_undo.clear()
    _states_before_undo.update({obj.session_uid: _get_state(obj) for obj in get_reconstructions()})


@bpy.app.handlers.persistent
def _update_changed_objects(*_: object) -> None:
    results.edited_uids.clear()
    controller.cancel_orphaned_requests()
    for obj in get_reconstructions():
        if _states_before_undo.get(obj.session_uid) != _get_state(obj):
            _update_object(obj)
    _refresh_stale_filters()


@bpy.app.handlers.persistent
def _refresh_stale_filters(*_: object) -> None:
    """An undo step or a saved file can hold new points without the attributes that their filters get afterward."""
    for obj in get_reconstructions():
        if cleanup.has_stale_filter(obj) and not controller.is_busy(obj):
            jobs.start_operation("Updating filters", cleanup.refresh_attributes(obj))


def _update_object(obj: bpy.types.Object) -> None:
    is_incomplete = is_draft(obj) or is_unfinished(obj) or not is_up_to_date(obj)
    if is_incomplete and is_dense(obj) and (retained := retained_results.find_result(obj)):
        request, result = retained
        steps = results.apply_result(request, result, is_preview=not result.is_finished)
        jobs.start_steps(steps, tag=request, on_finished=lambda: controller.on_setting_changed(obj))
    elif is_incomplete or controller.is_busy(obj):
        controller.on_setting_changed(obj)


handlers = {
    "undo_pre": _save_states,
    "redo_pre": _save_states,
    "undo_post": _update_changed_objects,
    "redo_post": _update_changed_objects,
    "load_post": _refresh_stale_filters,
}
