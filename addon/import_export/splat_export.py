"""Bake modifiers, instances and object transforms into splats, for an export or a proxy mesh."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress

from ..cameras import captures
from ..client import operations
from ..common.attributes import is_splat_cloud
from ..common.scheduler import Steps, compute_in_thread
from ..postprocess import cleanup
from ..reconstruction.draft_warning import describe_incomplete_clouds
from ..splats import crop, nodes, overlay, point_cloud, quad_display
from . import file_io, file_metadata
from .splat_import import FILE_FRAME_PROPERTY

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats

MIN_SINGULAR_VALUE_RATIO = 1e-7  # smallest to largest; below it, a float32 matrix cannot be inverted


def get_export_objects(context: bpy.types.Context) -> list[bpy.types.Object]:
    """Return the objects to export, the active one first.

    These are the selected clouds and instancers. The fallbacks are, in order: the active cloud, the clouds of the
    selected capture, and the scene's only cloud.
    """
    selected = [crop.find_cloud_object(obj) or obj for obj in context.selected_objects]
    active = crop.find_cloud_object(context.object)
    visible = [obj for obj in context.visible_objects if is_splat_cloud(obj)]
    roots = {captures.find_root(obj) for obj in selected} - {None}
    objects = (
        [obj for obj in selected if _list_clouds(obj)]
        or [obj for obj in visible if obj == active]
        or [obj for obj in visible if captures.find_root(obj) in roots]
        or (visible if len(visible) == 1 else [])
    )
    return sorted(set(objects), key=lambda obj: (obj != active, obj.name))


@dataclass(frozen=True)
class Snapshot:
    """The evaluated splats of some objects at one moment. It references no data-block."""

    parts: "list[tuple[Steps[Splats], Any]]"  # the steps that read each cloud, and its 4 x 4 matrix into the file
    fields: dict[str, Any]  # of the merged `Splats`: the file's frame and metadata
    capture_link: tuple[Any, dict[str, Any]] | None  # the arguments of `link_to_capture`
    incomplete_clouds: str  # from `describe_incomplete_clouds`


def export_splats(
    objects: Sequence[bpy.types.Object],
    path: Path,
    axes: str,
    max_splats: int | None,
    sh_degree: int,
    progress: Progress,
) -> Steps[None]:
    """Write the evaluated splats of `objects`. After the snapshot, no change to the .blend affects the file."""
    from snapsplat.core.thinning import reduce_splats

    write_splats = file_io.create_writer(path, axes)
    snapshot = yield from _take_snapshot(objects, axes, max_sh_degree=3)
    operations.detach_operation()
    splats = yield from _merge_snapshot(snapshot, keep_background=True)
    splats = yield from compute_in_thread(reduce_splats, splats, max_splats, sh_degree)
    yield from file_io.run_in_thread(partial(write_splats, splats), progress)
    progress.inform(f"Exported {len(splats):,} splats to {path.name}")
    if snapshot.incomplete_clouds:
        progress.note(f"{path.name} contains {snapshot.incomplete_clouds}")


def bake_foreground(objects: Sequence[bpy.types.Object]) -> "Steps[Splats]":
    """Return the evaluated splats of `objects` in world coordinates, at SH degree 0 and without the background."""
    snapshot = yield from _take_snapshot(objects, "z-up", max_sh_degree=0)
    return (yield from _merge_snapshot(snapshot, keep_background=False))


def _take_snapshot(objects: Sequence[bpy.types.Object], axes: str, max_sh_degree: int) -> Steps[Snapshot]:
    import numpy as np

    yield from cleanup.ensure_attributes([cloud for obj in objects for cloud in _list_clouds(obj)])
    parts, contributors = [], []
    with _disable_display_modifiers():
        depsgraph = bpy.context.evaluated_depsgraph_get()
        world_to_file, frame_fields = _compute_file_frame(objects[0], axes)
        for instance in depsgraph.object_instances:
            owner = (instance.parent if instance.is_instance else instance.object).original
            if owner in objects and is_splat_cloud(instance.object) and len(instance.object.data.points):
                matrix = world_to_file @ np.array(instance.matrix_world)
                check_invertible(owner, matrix)
                parts.append(
                    (_retain_points(instance.object, depsgraph, max_sh_degree), _snap_axis_permutation(matrix))
                )
                contributors += [owner, instance.object.original]
    if not parts:
        raise InputError(f"{objects[0].name} shows no splats: is everything cropped or erased?")
    contributors = list(dict.fromkeys(contributors))
    metadata_fields = file_metadata.load_metadata([obj for obj in contributors if is_splat_cloud(obj)] or objects)
    capture_link = None
    if axes != "capture":
        world_to_capture, capture_fields = _compute_file_frame(objects[0], "capture")
        capture_link = _snap_axis_permutation(world_to_file @ np.linalg.inv(world_to_capture)), capture_fields
    return Snapshot(parts, frame_fields | metadata_fields, capture_link, describe_incomplete_clouds(contributors))


def _retain_points(instance_object: Any, depsgraph: bpy.types.Depsgraph, max_sh_degree: int) -> "Steps[Splats]":
    """Return steps that read the present points of `instance_object`, even after undo or after loading a file."""
    evaluated = instance_object.original.evaluated_get(depsgraph)
    # A geometry set shares the arrays, copy on write, and is outside the .blend. Geometry that nodes instance has none.
    geometry = evaluated.evaluated_geometry() if evaluated.data == instance_object.data else None
    splats = None if geometry else point_cloud.read_points(instance_object.data, max_sh_degree)

    def read_points() -> "Steps[Splats]":
        if geometry:
            return (yield from point_cloud.read_points_in_steps(geometry.pointcloud, max_sh_degree))
        assert splats is not None
        return splats

    return read_points()


def _merge_snapshot(snapshot: Snapshot, *, keep_background: bool) -> "Steps[Splats]":
    from snapsplat.core import transform

    def transform_part(splats: "Splats", matrix: Any) -> "Splats":
        if not keep_background and splats.background is not None:
            splats = transform.select_splats(splats, ~splats.background)
        return transform.transform_splats(splats, matrix)

    parts = []
    for read_steps, matrix in snapshot.parts:
        yield
        parts.append((yield from compute_in_thread(transform_part, (yield from read_steps), matrix)))
    splats = replace((yield from compute_in_thread(transform.merge_splats, parts)), **snapshot.fields)
    return file_metadata.link_to_capture(splats, *snapshot.capture_link) if snapshot.capture_link else splats


def _list_clouds(obj: bpy.types.Object) -> list[bpy.types.Object]:
    """Return `obj` if it is a cloud, and the clouds of the collection that it instances."""
    instanced = obj.instance_collection.all_objects if obj.instance_collection else ()
    return [obj] * is_splat_cloud(obj) + [cloud for member in instanced for cloud in _list_clouds(member)]


def _compute_file_frame(obj: bpy.types.Object, axes: str) -> tuple[Any, dict[str, Any]]:
    """Return the 4 x 4 world-to-file matrix for `axes`, and the file's `origin`, `up` and `anchor`."""
    import numpy as np

    from snapsplat.core.format_catalog import UP_VECTORS
    from snapsplat.core.transform import compute_rotation_to_z_up

    file_to_world = np.eye(4)
    fields = {"origin": np.zeros(3), "up": np.array(UP_VECTORS["z-up"]), "anchor": None}
    if axes in UP_VECTORS:
        file_to_world[:3, :3], fields["up"] = compute_rotation_to_z_up(UP_VECTORS[axes]), np.array(UP_VECTORS[axes])
    elif root := captures.find_root(obj):
        file_to_world = np.array(root.matrix_world, float)
        fields["origin"] = captures.get_origin(root)
        fields["up"] = file_to_world[2, :3] / np.linalg.norm(file_to_world[2, :3])
        if cameras := captures.get_cameras(root):
            fields["anchor"] = fields["origin"] + captures.get_local_matrix(root, cameras[0])[:3, 3]
    elif FILE_FRAME_PROPERTY in obj:
        file_to_world = np.array(obj.matrix_world) @ np.reshape(obj.data.snapsplat.baked, (4, 4))
        fields |= {key: np.array(vector) for key, vector in obj[FILE_FRAME_PROPERTY].items()}
    check_invertible(obj, file_to_world)
    return np.linalg.inv(file_to_world), fields


def _snap_axis_permutation(matrix: Any) -> Any:
    """Round the linear part of `matrix` in place if it is a signed axis permutation up to float32 rounding.

    The rotations of an import and an export then cancel exactly, so a round trip preserves every value.
    """
    import numpy as np

    linear = matrix[:3, :3]
    if np.allclose(linear, linear.round(), rtol=0, atol=1e-6) and abs(np.linalg.det(linear.round())) == 1:
        matrix[:3, :3] = linear.round()
    return matrix


def check_invertible(obj: bpy.types.Object, matrix: Any) -> None:
    import numpy as np

    singular_values = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if singular_values[2] <= MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        raise InputError(f"{obj.name} has a scale of zero along an axis: give it a small one instead")


@contextmanager
def _disable_display_modifiers() -> Iterator[None]:
    """Temporarily disable the quad display and overlay modifiers, which replace the splats' geometry or colors."""
    enabled = [
        modifier
        for obj in bpy.data.objects
        for role in (quad_display.ROLE, overlay.ROLE)
        for modifier in nodes.get_modifiers(obj, role)
        if modifier.show_viewport
    ]
    try:
        for modifier in enabled:
            modifier.show_viewport = False
        yield
    finally:
        for modifier in enabled:
            modifier.show_viewport = True
