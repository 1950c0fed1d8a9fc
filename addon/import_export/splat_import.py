"""Import a splat file and align it with its capture or with the world."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bpy
from mathutils import Matrix

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import UP_VECTORS, get_format_suffix
from snapsplat.core.progress import Progress

from ..cameras import captures
from ..client.jobs import EngineError
from ..common.scheduler import Steps, compute_in_thread
from ..splats import point_cloud, quad_display
from . import file_io, file_metadata

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats

# The file's `origin`, `up` and `anchor`. A custom property, because only those store float64.
FILE_FRAME_PROPERTY = "snapsplat_frame"
# Relative to the cloud's size plus the camera's distance from its root; it allows for float32 rounding.
ANCHOR_TOLERANCE = 1e-5


def import_splat_files(paths: Sequence[Path], axes: str, progress: Progress) -> Steps[None]:
    """Add and select one object per file. Raise the first error if no file can be imported."""
    imported, errors, splat_count = [], [], 0
    active_root = captures.find_root(bpy.context.view_layer.objects.active)
    for path in paths:
        try:
            obj = yield from _import_file(path, axes, active_root, progress)
            imported.append(obj)
            splat_count += len(obj.data.points)
        except (InputError, EngineError) as error:
            errors.append(error)
    # If any file was imported, errors become warnings: only a finished operation pushes an undo step.
    for failure in errors if imported else errors[1:]:
        progress.note(str(failure))
    if not imported:
        raise errors[0]
    captures.select_objects(bpy.context, imported)
    progress.inform(f"Imported {splat_count:,} splats")


def _import_file(
    path: Path, axes: str, active_root: bpy.types.Object | None, progress: Progress
) -> Steps[bpy.types.Object]:
    """Add the splats of `path` as a new object and return it.

    `axes` is "auto" to follow the file's header, "capture" for the active capture's coordinates, or a UP_VECTORS key.
    """
    from snapsplat.core import transform

    splats = yield from file_io.run_in_thread(file_io.create_reader(path), progress)
    if axes in UP_VECTORS:
        splats = _override_up_vector(splats, path, axes)
    camera = _find_anchor_camera(splats, active_root)
    root = (active_root or _get_only_root()) if axes == "capture" else captures.find_root(camera)
    if root or camera:
        origin = captures.get_origin(root) if root else (0, 0, 0)
        splats = yield from compute_in_thread(transform.rebase_splats, splats, origin)
    elif splats.origin.any():
        offset = " ".join(f"{value:.15g}" for value in splats.origin)
        progress.note(f"{path.name} is placed near the scene's center; its own coordinates are offset by {offset}")

    name = path.name[: -len(get_format_suffix(path) or "")] or "Splats"
    arrays = yield from compute_in_thread(point_cloud.to_attribute_arrays, splats)
    with point_cloud.remove_if_unused(bpy.data.pointclouds.new(name)) as points:
        yield from point_cloud.write_attributes(points, arrays)
        yield
        collection = root.users_collection[0] if root and root.users_collection else bpy.context.collection
        collection.objects.link(obj := bpy.data.objects.new(name, points))
    quad_display.enable_splat_display(obj)
    file_metadata.store_metadata(obj, splats)
    obj.parent = root
    if not root:
        vectors = {"origin": splats.origin, "up": splats.up, "anchor": splats.anchor}
        obj[FILE_FRAME_PROPERTY] = {key: vector.tolist() for key, vector in vectors.items() if vector is not None}
    if not root and not camera:
        obj.matrix_world = Matrix(transform.compute_rotation_to_z_up(splats.up).tolist()).to_4x4()
    return obj


def _override_up_vector(splats: "Splats", path: Path, axes: str) -> "Splats":
    """Return `splats` without an anchor, and with the up vector that `axes` gives to the file's coordinates."""
    import numpy as np

    # The SPZ reader has already rotated the format's y-up coordinates to y-down.
    signs = np.array([1, -1, -1]) if get_format_suffix(path) == ".spz" else 1
    return replace(splats, up=np.array(UP_VECTORS[axes]) * signs, anchor=None)


def _get_only_root() -> bpy.types.Object:
    if len(roots := captures.get_roots(bpy.context.scene)) == 1:
        return roots[0]
    raise InputError("Select one of the imported cameras that these splats belong to, or choose other axes")


def _find_anchor_camera(splats: "Splats", active_root: bpy.types.Object | None) -> Any:
    """Return the scene's camera at `splats.anchor`, the position of a camera of the file's capture, or None.

    Many captures have a camera at the origin, so the up vector must agree too, and the active capture wins a tie.
    """
    import numpy as np

    if splats.anchor is None:
        return None
    bpy.context.view_layer.update()
    sampled_means = splats.means[:: 1 + len(splats) // 1000]
    cloud_size = float(np.median(np.abs(sampled_means + (splats.origin - splats.anchor))))
    matches = []
    for camera in (obj for obj in bpy.context.scene.objects if obj.type == "CAMERA"):
        root = captures.find_root(camera)
        matrix = captures.get_local_matrix(root, camera)
        origin = captures.get_origin(root) if root else np.zeros(3)
        distance = np.linalg.norm(matrix[:3, 3] + origin - splats.anchor)
        is_at_anchor = distance <= ANCHOR_TOLERANCE * (cloud_size + np.linalg.norm(matrix[:3, 3]))
        if is_at_anchor and (up_alignment := matrix[:3, 1] @ splats.up) > 0:
            matches.append((root is not None, root == active_root, up_alignment, camera))
    return max(matches, key=lambda match: match[:-1])[-1] if matches else None
