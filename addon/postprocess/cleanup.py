"""Compute the point attributes that Remove Floaters and Isolate Subject read, and the initial crop box."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import bpy
from mathutils import Matrix

from snapsplat.core.errors import InputError
from snapsplat.core.postprocess_options import DEFAULT_FLOATER_GAP
from snapsplat.core.progress import NULL_PROGRESS

from ..cameras import captures
from ..cameras.orbit import get_world_views
from ..client import jobs
from ..client.auxiliary_engine import create_task_runner
from ..client.undo_step import push_undo_step
from ..common import status
from ..common.attributes import GAP_ATTRIBUTE, SEGMENT_ATTRIBUTE
from ..common.scheduler import Steps, compute_in_thread
from ..splats import crop, filters, point_cloud

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats
    from snapsplat.interface.protocol import FloatersResult


def find_object(session_uid: int) -> bpy.types.Object | None:
    """Return the object with this id. Unlike a reference, the id stays valid across undo steps."""
    return next((obj for obj in bpy.data.objects if obj.session_uid == session_uid and obj.users), None)


def remove_floaters(obj: bpy.types.Object) -> Steps[None]:
    """Request the gaps of the splats from the engine, and then hide the floaters."""

    def enable_filter(cloud: bpy.types.Object) -> None:
        filters.FLOATERS.enable(cloud, filters.FLOATERS.get_value(cloud) or DEFAULT_FLOATER_GAP)
        push_undo_step("Remove Floaters")

    _check_static_and_editable(obj)
    return _request_gaps(obj, "Finding floaters", enable_filter)


def isolate_subject(obj: bpy.types.Object, *, keep_ground: bool) -> Steps[None]:
    """Segment the splats, and hide all but the subject. Raise InputError if there is no subject."""
    _check_static_and_editable(obj)
    yield from _store_segments(obj)
    filters.SUBJECT.enable(obj, keep_ground)


def add_crop_box(obj: bpy.types.Object) -> Steps[None]:
    """Add and select a crop box around the subject of `obj`, or around its bulk."""
    from snapsplat.core import subject

    box_matrix, cloud_matrix = yield from _analyze_world_geometry(obj, subject.fit_crop_box)
    box_matrix = Matrix(box_matrix.tolist())
    if obj.matrix_world != cloud_matrix:
        box_matrix = obj.matrix_world @ cloud_matrix.inverted(Matrix()) @ box_matrix
    captures.select_objects(bpy.context, [crop.add_volume(obj, box_matrix, erase=False, sphere=False)])


def refresh_attributes(obj: bpy.types.Object) -> Steps[None]:
    """Compute again the attributes that the filters of `obj` need, after its points were replaced."""
    if _is_stale(obj, filters.SUBJECT, SEGMENT_ATTRIBUTE):
        try:
            yield from _store_segments(obj)
        except InputError as error:
            status.add_message(f"{obj.name}: {error}", "WARNING")
    if _is_stale(obj, filters.FLOATERS, GAP_ATTRIBUTE):
        try:
            yield from _request_gaps(obj, "", lambda cloud: None)
        except jobs.EngineError as error:
            status.add_message(f"The floaters of {obj.name} are not hidden: {error}", "WARNING")


def has_stale_filter(obj: bpy.types.Object) -> bool:
    """Return whether a filter of `obj` lacks its attribute, so that it hides nothing."""
    return _is_stale(obj, filters.SUBJECT, SEGMENT_ATTRIBUTE) or _is_stale(obj, filters.FLOATERS, GAP_ATTRIBUTE)


def ensure_attributes(clouds: Sequence[bpy.types.Object]) -> Steps[None]:
    """Compute the attributes that the filters of `clouds` need, so that an export never includes hidden splats."""
    while True:  # a result can replace the points of one cloud while another is processed
        if obj := next((obj for obj in clouds if _is_stale(obj, filters.SUBJECT, SEGMENT_ATTRIBUTE)), None):
            yield from _store_segments(obj)
        elif obj := next((obj for obj in clouds if _is_stale(obj, filters.FLOATERS, GAP_ATTRIBUTE)), None):
            yield from _store_gaps(obj)
        else:
            return
        yield


def _store_gaps(obj: bpy.types.Object) -> Steps[None]:
    from snapsplat.interface.protocol import FindFloatersRequest

    if any(job.on_preview for job in jobs.active_jobs.values()):  # each preview would invalidate the gaps
        raise InputError(f"The floaters of {obj.name} cannot be found during an optimization: wait, or press Stop")
    version, run_task = _get_points_version(obj), create_task_runner()
    splats = yield from point_cloud.read_snapshot(obj.data, max_sh_degree=0)
    result = yield from compute_in_thread(run_task, FindFloatersRequest(splats), NULL_PROGRESS)
    if _get_points_version(obj) == version:
        _store_attribute(obj.data, GAP_ATTRIBUTE, "FLOAT", result.gaps)


def _get_points_version(obj: bpy.types.Object) -> tuple[str, int]:
    """Return a value that changes when the points of `obj` are replaced, added or deleted."""
    return obj.data.snapsplat.fingerprint, len(obj.data.points)


def _check_static_and_editable(obj: bpy.types.Object) -> None:
    if obj.snapsplat_take.format:
        raise InputError(f"{obj.name} plays a sequence, whose splats change with each frame: use a crop box")
    if not obj.data.is_editable:
        raise InputError(f"{obj.name} is linked from another file: make it local first")


def _is_stale(obj: bpy.types.Object, splat_filter: filters.Filter, attribute_name: str) -> bool:
    modifier = splat_filter.get_modifier(obj)
    return bool(modifier and attribute_name not in obj.data.attributes and obj.data.is_editable)


def _request_gaps(obj: bpy.types.Object, title: str, on_stored: Callable[[bpy.types.Object], None]) -> Steps[None]:
    from snapsplat.interface.protocol import FindFloatersRequest

    uid, version = obj.session_uid, _get_points_version(obj)

    def store_gaps(result: "FloatersResult") -> None:
        if not (cloud := find_object(uid)):
            return
        if _get_points_version(cloud) == version:
            _store_attribute(cloud.data, GAP_ATTRIBUTE, "FLOAT", result.gaps)
            on_stored(cloud)
        elif title:  # the points were replaced while the request was queued
            jobs.start_operation(title, _request_gaps(cloud, title, on_stored))

    splats = yield from point_cloud.read_snapshot(obj.data, max_sh_degree=0)
    jobs.start_job(FindFloatersRequest(splats), title=title, on_success=store_gaps)


def _store_segments(obj: bpy.types.Object) -> Steps[None]:
    version: tuple[str, int] | None = None
    while version != (version := _get_points_version(obj)):
        segments, _ = yield from _analyze_world_geometry(obj, _compute_segments)
    _store_attribute(obj.data, SEGMENT_ATTRIBUTE, "INT", segments)


def _compute_segments(splats: "Splats", poses: Any) -> Any:
    import numpy as np

    from snapsplat.core.subject import compute_subject_masks

    masks, segments = compute_subject_masks(splats, poses), (filters.SUBJECT_SEGMENT, filters.GROUND_SEGMENT)
    return np.select(masks, segments, filters.OTHER_SEGMENT).astype(np.int32)


def _analyze_world_geometry[Result](
    obj: bpy.types.Object, analyze: "Callable[[Splats, Any], Result]"
) -> Steps[tuple[Result, Matrix]]:
    """Call `analyze` in a thread, with the stored splats and the views' poses or None, both in world coordinates.

    Return its result, and the world matrix that `obj` had.
    """
    import numpy as np

    bpy.context.view_layer.update()
    world_matrix, (_, poses) = obj.matrix_world.copy(), get_world_views(obj)
    matrix = np.array(world_matrix, np.float32)
    splats = yield from point_cloud.read_snapshot(obj.data, max_sh_degree=0)

    def transform_and_analyze() -> Result:
        means = splats.means @ matrix[:3, :3].T + matrix[:3, 3]
        scales = splats.scales * np.cbrt(abs(np.linalg.det(matrix[:3, :3])))
        return analyze(replace(splats, means=means, scales=scales, up=np.array([0.0, 0.0, 1.0])), poses)

    return (yield from compute_in_thread(transform_and_analyze)), world_matrix


def _store_attribute(points: bpy.types.PointCloud, name: str, type_name: str, values: Any) -> None:
    attribute = points.attributes.get(name) or points.attributes.new(name, type_name, "POINT")
    attribute.data.foreach_set("value", values)
    points.update_tag()
    status.redraw_panels()
