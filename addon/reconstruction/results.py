"""Write the engine's results to reconstruction objects, in steps that keep the UI responsive.

Two invariants are enforced here: manual edits are kept, and an optimized cloud is replaced only by an optimized one.
A request with `overwritten_edits` is exempt from both.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError

from ..client import jobs
from ..common import status
from ..common.properties import (
    FORMAT_VERSION,
    NEWER_FORMAT_MESSAGE,
    SETTING_NAMES,
    get_reconstructions,
    is_draft,
    is_optimized,
    is_unfinished,
    suppress_updates,
)
from ..common.scheduler import Steps, compute_in_thread, run_to_completion
from ..postprocess import cleanup
from ..splats import edit_tracking, point_cloud, quad_display
from . import first_view, thinning
from .cache_key import PendingRequest, compute_cache_key, get_settings, is_dense, is_up_to_date

if TYPE_CHECKING:
    from snapsplat.interface.protocol import ReconstructionResult

MAX_SINGLE_STEP_POINT_COUNT = 200_000  # larger clouds are read and written one attribute per step

edited_uids: set[int] = set()  # objects whose last update was rejected to preserve manual edits


def needs_time_slicing(point_count: int) -> bool:
    return not jobs.is_blocking and point_count > MAX_SINGLE_STEP_POINT_COUNT


def check_writable(obj: bpy.types.Object) -> None:
    """Raise InputError if the points of `obj` cannot be replaced now."""
    if obj.snapsplat.format > FORMAT_VERSION:
        raise InputError(f"{obj.name} {NEWER_FORMAT_MESSAGE}")
    if not obj.data.is_editable:
        raise InputError(f"{obj.name} is linked from another file: change it there")
    if obj.mode != "OBJECT":
        raise InputError(f"{obj.name} was not updated, because it is not in Object Mode")


def check_unedited(obj: bpy.types.Object, overwritten_edits: str | None = None) -> Steps[None]:
    """Raise InputError if `obj` has manual edits whose signature is not `overwritten_edits`."""
    edited_uids.discard(obj.session_uid)
    if (yield from edit_tracking.compute_edit_signature(obj.data)) not in ("", overwritten_edits):
        edited_uids.add(obj.session_uid)
        raise InputError(f"{obj.name} was edited by hand, and is not updated unless you press Overwrite Edits")


def apply_result(request: PendingRequest, result: "ReconstructionResult", *, is_preview: bool = False) -> Steps[None]:
    """Write `result` to the requesting object and to its duplicates. A refusal becomes a warning."""
    for obj in get_reconstructions():
        if _needs_result(obj, request, result):
            try:
                yield from _write_result(obj, request, result, is_preview)
            except InputError as error:
                if obj.session_uid == request.uid:
                    status.add_message(str(error), "WARNING")


def _needs_result(obj: bpy.types.Object, request: PendingRequest, result: "ReconstructionResult") -> bool:
    is_requester, is_optimized_result = obj.session_uid == request.uid, result.splats.contributions is not None
    if is_optimized(obj) and not is_optimized_result and not (is_requester and request.overwritten_edits is not None):
        return False
    is_incomplete = not is_up_to_date(obj) or (request.task == "refine" and (is_draft(obj) or is_unfinished(obj)))
    if not is_requester:
        return is_incomplete and request.matches_object(obj)
    return request.is_useful_for(compute_cache_key(obj)) or (is_optimized_result and is_incomplete)


def _write_result(
    obj: bpy.types.Object, request: PendingRequest, result: "ReconstructionResult", is_preview: bool
) -> Steps[None]:
    """Replace the points of `obj`. A large cloud is written to a copy of the data-block, which is then swapped in."""
    check_writable(obj)
    points, unused_points = obj.data, None
    is_first_result = not points.snapsplat.fingerprint
    update = yield from compute_in_thread(edit_tracking.prepare_update, result.splats, list(points.snapsplat.baked))
    try:
        if needs_time_slicing(len(result.splats)):
            unused_points = points.copy()
            yield from edit_tracking.replace_points(unused_points, update)
        yield from check_unedited(obj, request.overwritten_edits if obj.session_uid == request.uid else None)
        check_writable(obj)
        if obj.data != points or not _needs_result(obj, request, result):
            return
        if unused_points is None:
            run_to_completion(edit_tracking.replace_points(points, update))
        else:
            point_cloud.swap_points(points, unused_points)
            unused_points = points
        _store_state(obj, request, result)
        if is_first_result and not jobs.is_blocking:
            first_view.reveal_cloud(obj, update.arrays["position"])
        yield  # freeing the previous points is a step of its own
    finally:
        if unused_points is not None:
            with suppress(ReferenceError):  # the user has purged unused data-blocks
                bpy.data.pointclouds.remove(unused_points)
    if not is_preview:
        _store_view_reports(obj, result)
        yield from cleanup.refresh_attributes(obj)


def _store_state(obj: bpy.types.Object, request: PendingRequest, result: "ReconstructionResult") -> None:
    """Record what the new points of `obj` are, and update the settings and modifiers of each object that uses them."""
    properties, point_state = obj.snapsplat, obj.data.snapsplat
    point_state.recipe = request.cache_key
    point_state.draft = request.task == "draft" and not get_settings(obj).is_draft
    point_state.optimized = result.splats.contributions is not None
    point_state.completion = 1 if result.is_finished else result.splats.completion
    point_state.input_psnr = result.splats.input_psnr or 0
    is_current = is_up_to_date(obj)
    with suppress_updates():
        if properties.budget and is_current and not is_dense(obj):
            properties.sparsity = result.sparsity
        for user in (user for user in get_reconstructions() if user.data == obj.data):
            if is_current and user != obj:
                _copy_settings(obj, user)
            quad_display.enable_splat_display(user)
            thinning.update_thinning(user)
    status.redraw_panels()


def _copy_settings(source: bpy.types.Object, duplicate: bpy.types.Object) -> None:
    """Keep a linked duplicate up to date with the points that it shares with `source`."""
    for name in SETTING_NAMES:
        setattr(duplicate.snapsplat, name, getattr(source.snapsplat, name))
    for view, source_view in zip(duplicate.snapsplat.views, source.snapsplat.views, strict=False):
        view.use = source_view.use


def _store_view_reports(obj: bpy.types.Object, result: "ReconstructionResult") -> None:
    """Write why views were excluded, and rotate the camera backgrounds that have an EXIF rotation."""
    from ..cameras import conversion

    scene = bpy.context.scene
    cameras = {camera.name: camera for camera in scene.objects if camera.type == "CAMERA"}
    for view in obj.snapsplat.views:
        if view.reason != (reason := result.left_out.get(view.name, "")):
            view.reason = reason
        if (placement := result.rotated_placements.get(view.name)) and view.camera in cameras:
            conversion.apply_background_rotation(cameras[view.camera], scene, placement)
