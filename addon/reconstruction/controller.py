"""Request the points of each reconstruction as its settings change.

Objects are tracked by `session_uid`, because the user can delete, rename or duplicate them while a job runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.settings import DEFAULT_SPARSITY, MIN_DENSE_VIEW_COUNT

from ..cameras import captures
from ..client import jobs
from ..client.undo_step import push_undo_step
from ..common import scheduler, status
from ..common.properties import (
    FORMAT_VERSION,
    SETTING_NAMES,
    get_reconstructions,
    is_draft,
    is_optimized,
    is_reconstruction,
    is_unfinished,
    suppress_updates,
    update_hooks,
)
from ..common.scheduler import Steps
from ..splats import crop, edit_tracking
from . import results, retained_results, thinning
from .cache_key import PendingRequest, compute_cache_key, get_settings, is_dense, is_up_to_date

if TYPE_CHECKING:
    from snapsplat.core.background_image import BackgroundView
    from snapsplat.core.splats import Splats
    from snapsplat.interface.protocol import ReconstructionResult

DEBOUNCE_SECONDS = 0.8  # from the last draft or setting change to the automatic optimization

_scheduled_uids: set[int] = set()  # objects to refine when the debounce timer fires


def is_busy(obj: bpy.types.Object) -> bool:
    """Return whether a job for `obj` is pending, or its result is being written."""
    return any(request.uid == obj.session_uid for request in _get_pending_requests())


def find_object(uid: int) -> bpy.types.Object | None:
    return next((obj for obj in get_reconstructions() if obj.session_uid == uid), None)


def get_active_reconstruction(context: bpy.types.Context) -> bpy.types.Object | None:
    """Return the active object, or the cloud of the active crop or erase volume, if it is a reconstruction."""
    return next(filter(is_reconstruction, (context.object, crop.find_cloud_object(context.object))), None)


def start_reconstruction(cameras: Sequence[bpy.types.Object]) -> Steps[None]:
    """Add an empty reconstruction object for `cameras`, select it, and request its draft and refinement."""
    from ..cameras import view_selection

    records = yield from view_selection.record_views(cameras)
    jobs.ensure_engine()
    views = yield from view_selection.to_background_views(records)
    context, root = bpy.context, captures.find_common_root(cameras)
    name = f"{root.name} Splats" if root else "Splats"
    obj = bpy.data.objects.new(name, bpy.data.pointclouds.new(name))
    with suppress_updates():
        # Assign default values too, so that they are stored: a later release may change the defaults.
        for name in SETTING_NAMES:
            setattr(obj.snapsplat, name, getattr(context.scene.snapsplat, name, getattr(obj.snapsplat, name)))
        for record in records:
            view_selection.store_record(obj, record)
    request = PendingRequest.from_object(obj, "draft")
    try:
        yield  # linking makes Blender rebuild its depsgraph, which is a step of its own
        obj.snapsplat.format, obj.parent = FORMAT_VERSION, root
        (root.users_collection[0] if root and root.users_collection else context.collection).objects.link(obj)
    finally:
        if not obj.users:
            bpy.data.pointclouds.remove(obj.data)
    captures.select_objects(context, [obj])
    _send_request(obj, request, then_refine=True, views=views)


def update_points(obj: bpy.types.Object, *, then_refine: bool) -> None:
    """Cancel obsolete requests for `obj`. If its points are out of date, request a draft or continue optimizing them.

    With `then_refine`, optimization starts or resumes immediately. Otherwise it starts after DEBOUNCE_SECONDS.
    """
    results.check_writable(obj)
    # Detecting manual edits reads all points. It is repeated before a result is written.
    if not is_busy(obj) and not results.needs_time_slicing(len(obj.data.points)):
        scheduler.run_to_completion(results.check_unedited(obj))
    cache_key, uid = compute_cache_key(obj), obj.session_uid
    _scheduled_uids.discard(uid)
    has_current_points = is_up_to_date(obj)

    def is_obsolete(request: PendingRequest) -> bool:
        if request.uid != uid or request.cache_key == cache_key:
            return False
        return has_current_points or not request.is_useful_for(cache_key)

    _cancel_requests(is_obsolete)
    pending = [request for request in _get_pending_requests() if request.uid == uid]
    if pending and pending[-1].cache_key == cache_key:
        return
    if is_optimized(obj):
        if not has_current_points or (then_refine and is_unfinished(obj)):
            _continue_optimization(obj, immediately=then_refine or jobs.is_blocking)
    elif not has_current_points:
        _send_request(obj, PendingRequest.from_object(obj, "draft"), then_refine=then_refine)
    elif then_refine and is_draft(obj):
        _send_request(obj, PendingRequest.from_object(obj, "refine"))
    elif is_draft(obj):
        _schedule_refinement(obj)


def overwrite_edits(obj: bpy.types.Object) -> None:
    """Request points that replace those of `obj` with their present edits. Nothing changes until they arrive."""
    results.check_writable(obj)
    _cancel_requests(lambda request: request.uid == obj.session_uid)

    def request_points() -> Steps[None]:
        edit_signature = yield from edit_tracking.compute_edit_signature(obj.data)
        # The engine may still hold the optimization, which it then returns without a draft.
        request = PendingRequest.from_object(obj, "refine" if is_optimized(obj) and is_dense(obj) else "draft")
        _send_request(obj, replace(request, overwritten_edits=edit_signature))

    jobs.start_steps(request_points())


def on_setting_changed(obj: bpy.types.Object) -> None:
    """Update the points of `obj`. Errors go to the panel, because Blender does not show an update callback's."""
    if not is_reconstruction(obj):
        return
    status.clear_messages()
    try:
        update_points(obj, then_refine=False)
    except (InputError, jobs.EngineError) as error:
        status.add_message(str(error), "ERROR")


def on_budget_changed(obj: bpy.types.Object) -> None:
    """Thin an optimized cloud without the engine, or else update the points of `obj`."""
    if is_optimized(obj) and 0 < obj.snapsplat.format <= FORMAT_VERSION:
        thinning.update_thinning(obj)
    else:
        on_setting_changed(obj)


def on_sparsity_changed(obj: bpy.types.Object) -> None:
    """Clear the budget, which would override the new sparsity."""
    with suppress_updates():
        obj.snapsplat.budget = 0
    on_budget_changed(obj)


def cancel_scheduled_refinements() -> None:
    _scheduled_uids.clear()


def run_scheduled_refinements() -> None:
    """Debounce timer callback: start optimizing the scheduled objects."""
    for obj in [obj for obj in get_reconstructions() if obj.session_uid in _scheduled_uids]:
        try:
            update_points(obj, then_refine=True)
        except (InputError, jobs.EngineError) as error:
            status.add_message(str(error), "WARNING")
    _scheduled_uids.clear()


@bpy.app.handlers.persistent
def cancel_orphaned_requests(*_: object) -> None:
    """Cancel the requests of deleted objects, unless a duplicate needs the same points."""
    _cancel_requests(
        lambda request: not find_object(request.uid) and not any(map(request.matches_object, get_reconstructions()))
    )


def _get_pending_requests() -> list[PendingRequest]:
    tags = [*(task.tag for task in scheduler.tasks), *(job.tag for job in jobs.active_jobs.values())]
    return [tag for tag in tags if isinstance(tag, PendingRequest)]


def _cancel_requests(predicate: Callable[[PendingRequest], bool]) -> None:
    if any(map(predicate, _get_pending_requests())):
        jobs.cancel_jobs(lambda job: isinstance(job.tag, PendingRequest) and predicate(job.tag))


def _continue_optimization(obj: bpy.types.Object, *, immediately: bool) -> None:
    """Send the stored points with the request, so that an engine that no longer holds the optimization resumes it."""
    if not is_dense(obj):
        raise InputError(
            f"{obj.name} keeps its optimized splats: Draft quality, 0 steps or fewer than {MIN_DENSE_VIEW_COUNT} views "
            "would discard them. Change the setting back, or press Start Over"
        )
    if not immediately:
        _schedule_refinement(obj)
        return
    request = PendingRequest.from_object(obj, "refine")

    def send_points() -> Steps[None]:
        yield from results.check_unedited(obj)
        splats = yield from edit_tracking.read_reconstruction(obj.data)
        if request.matches_object(obj):
            _send_request(obj, request, resume_from=replace(splats, completion=obj.data.snapsplat.completion))

    jobs.start_steps(send_points(), tag=request)


def _send_request(
    obj: bpy.types.Object,
    request: PendingRequest,
    *,
    then_refine: bool = False,
    resume_from: "Splats | None" = None,
    views: "list[BackgroundView] | None" = None,
) -> None:
    from snapsplat.interface.protocol import DraftRequest, RefineRequest

    from ..cameras.view_selection import load_records, to_background_views

    views, settings = views or scheduler.run_to_completion(to_background_views(load_records(obj))), get_settings(obj)
    if is_dense(obj):  # the whole cloud is stored and thinned by a modifier, so that the sliders can be dragged back
        settings = replace(settings, sparsity=DEFAULT_SPARSITY, max_splats=None)
    is_optimization = request.task == "refine" and is_dense(obj)
    jobs.start_job(
        RefineRequest(views, settings, send_previews=is_optimization and not jobs.is_blocking, resume_from=resume_from)
        if request.task == "refine"
        else DraftRequest(views, settings),
        title="Refining" if request.task == "refine" else "Reconstructing",
        on_success=lambda result: _handle_result(request, result, then_refine),
        on_failure=lambda _: _remove_if_empty(request.uid),
        on_preview=(lambda splats: _handle_preview(request, splats)) if is_optimization else None,
        slot=str(request.uid),
        tag=request,
        show_popup=then_refine,  # a popup would interrupt a slider drag
    )


def _handle_preview(request: PendingRequest, splats: "Splats") -> None:
    from snapsplat.interface.protocol import ReconstructionResult

    if splats.contributions is not None:  # otherwise it is the draft, which is already shown
        result = ReconstructionResult(splats, DEFAULT_SPARSITY, {}, {})
        retained_results.retain_result(request, result)
        jobs.start_steps(results.apply_result(request, result, is_preview=True), tag=request)


def _handle_result(request: PendingRequest, result: "ReconstructionResult", then_refine: bool) -> None:
    """Apply `result`. Then push an undo step for an optimized cloud, or start or schedule a draft's refinement."""
    is_optimized_result = result.splats.contributions is not None

    def on_applied() -> None:
        obj = find_object(request.uid)
        if is_optimized_result:
            push_undo_step("Optimize Splats")
        elif obj and is_draft(obj) and is_up_to_date(obj) and not is_busy(obj) and request.task == "draft":
            if then_refine:
                _send_request(obj, PendingRequest.from_object(obj, "refine"))
            else:
                _schedule_refinement(obj)

    if is_optimized_result and not jobs.is_blocking:
        retained_results.retain_result(request, result)
    jobs.start_steps(results.apply_result(request, result), tag=request, on_finished=on_applied)


def _remove_if_empty(uid: int) -> None:
    """Remove an object that never received points, and select its cameras again."""
    from ..cameras import view_selection

    obj = find_object(uid)
    if obj and not obj.data.snapsplat.fingerprint and not obj.data.points:
        if obj == bpy.context.view_layer.objects.active:
            captures.select_objects(bpy.context, view_selection.get_used_cameras(obj, bpy.context.scene))
        bpy.data.pointclouds.remove(obj.data)


def _schedule_refinement(obj: bpy.types.Object) -> None:
    """Restart the debounce timer for `obj`, if automatic refinement is enabled and jobs are asynchronous."""
    if bpy.context.scene.snapsplat.auto_refine and not jobs.is_blocking:
        _scheduled_uids.add(obj.session_uid)
        if bpy.app.timers.is_registered(run_scheduled_refinements):
            bpy.app.timers.unregister(run_scheduled_refinements)
        bpy.app.timers.register(run_scheduled_refinements, first_interval=DEBOUNCE_SECONDS)


handlers = {"depsgraph_update_post": cancel_orphaned_requests}
timers = (run_scheduled_refinements,)


def register() -> None:
    update_hooks.setting_changed, update_hooks.sparsity_changed = on_setting_changed, on_sparsity_changed
    update_hooks.budget_changed = on_budget_changed


def unregister() -> None:
    update_hooks.setting_changed = update_hooks.sparsity_changed = update_hooks.budget_changed = None
