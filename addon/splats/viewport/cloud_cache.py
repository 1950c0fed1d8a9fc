"""Keep the textures and the kept indices of each visible cloud current, uploading in steps."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import bpy
import gpu
import numpy as np
from mathutils import Matrix
from numpy.typing import NDArray

from snapsplat.core.errors import InputError

from ...common.scheduler import Steps, compute_in_thread
from .. import overlay, point_cloud
from . import modifiers, textures
from .textures import SplatTextures

RECHECK_DEBOUNCE_SECONDS = 0.3  # keeps the checksum out of a slider drag

type InstanceKey = tuple[int, ...]  # the session_uid of each instancing empty, then of the cloud


@dataclass(frozen=True, eq=False)
class KeptSplats:
    textures: SplatTextures
    indices: NDArray[np.int32]


@dataclass(frozen=True)
class CloudInstance:
    key: InstanceKey
    matrix: Matrix  # object to world
    splats: KeptSplats | None  # None until the first upload has finished
    selection_vertices: gpu.types.GPUTexture
    selection_vertex_count: int


@dataclass
class _Upload:
    signature: tuple[int, str]  # the point count and the stored fingerprint
    result: SplatTextures | None = None
    steps: Steps[SplatTextures | None] | None = None
    is_current: bool = False


@dataclass(frozen=True)
class _ModifierOutput:
    indices: NDArray[np.int32]
    selection_vertices: gpu.types.GPUTexture
    selection_vertex_count: int


class CloudCache:
    def __init__(self) -> None:
        self._uploads: dict[tuple[int, str], _Upload] = {}  # by the points' session_uid and the overlay
        self._outputs: dict[int, _ModifierOutput] = {}  # by the object's session_uid
        self._kept_splats: dict[int, KeptSplats] = {}  # likewise. These outlive an invalidation, to avoid flicker
        self.recheck_time = 0.0  # on the clock `time.perf_counter`

    def invalidate_updated(self, depsgraph: bpy.types.Depsgraph) -> None:
        for update in depsgraph.updates:
            uid = update.id.original.session_uid
            if isinstance(update.id, bpy.types.PointCloud):
                self._invalidate_uploads([upload for key, upload in self._uploads.items() if key[0] == uid])
            elif update.is_updated_geometry:
                self._outputs.pop(uid, None)

    def invalidate_all(self) -> None:
        self._invalidate_uploads(self._uploads.values())
        self._outputs.clear()

    def release_unused(self) -> None:
        """Free the textures of clouds that were deleted, or whose Draw All Splats was cleared."""
        objects = [
            obj for obj in bpy.data.objects if obj.type == "POINTCLOUD" and obj.snapsplat_display.draw_all_splats
        ]
        upload_keys, uids = set(map(_get_upload_key, objects)), {obj.session_uid for obj in objects}
        self._uploads = {key: upload for key, upload in self._uploads.items() if key in upload_keys}
        self._outputs = {uid: output for uid, output in self._outputs.items() if uid in uids}
        self._kept_splats = {uid: splats for uid, splats in self._kept_splats.items() if uid in uids}

    def load_instances(
        self, objects: Iterable[bpy.types.Object], depsgraph: bpy.types.Depsgraph, timeout_seconds: float
    ) -> tuple[list[CloudInstance], bool]:
        """Return the clouds among `objects` and in their collection instances, and whether all are current.

        No upload step starts after `timeout_seconds`. Until its upload has finished, a cloud has its previous splats.
        """
        deadline, instances, is_current = time.perf_counter() + timeout_seconds, [], True
        for key, obj, matrix in _find_clouds(objects, depsgraph, (), Matrix()):
            uid, upload = obj.session_uid, self._advance_upload(obj, deadline)
            if uid not in self._outputs:
                self._outputs[uid] = _read_modifier_output(obj.evaluated_get(depsgraph))
                if (kept := self._kept_splats.get(uid)) and np.array_equal(kept.indices, self._outputs[uid].indices):
                    self._outputs[uid] = replace(self._outputs[uid], indices=kept.indices)  # avoids a sort
            output, kept = self._outputs[uid], self._kept_splats.get(uid)
            is_current &= upload.is_current
            if upload.result is None:
                if upload.is_current:
                    self._kept_splats.pop(uid, None)
            elif not (kept and kept.textures is upload.result and kept.indices is output.indices):
                self._kept_splats[uid] = KeptSplats(upload.result, output.indices)
            kept = self._kept_splats.get(uid)
            instances.append(CloudInstance(key, matrix, kept, output.selection_vertices, output.selection_vertex_count))
        return instances, is_current

    def _invalidate_uploads(self, uploads: Iterable[_Upload]) -> None:
        """Blender also reports the points as updated if only a modifier changed, so a checksum must decide."""
        for upload in uploads:
            upload.steps, upload.is_current = None, False
            if upload.result:
                self.recheck_time = time.perf_counter() + RECHECK_DEBOUNCE_SECONDS

    def _advance_upload(self, obj: bpy.types.Object, deadline: float) -> _Upload:
        key, signature = _get_upload_key(obj), (len(obj.data.points), obj.data.snapsplat.fingerprint)
        if key not in self._uploads or self._uploads[key].signature != signature:
            self._uploads[key] = _Upload(signature)
        upload = self._uploads[key]
        if upload.is_current or (upload.result and time.perf_counter() < self.recheck_time):
            return upload
        upload.steps = upload.steps or _upload_points(obj.data, key[1], upload.result)
        try:
            while time.perf_counter() < deadline:
                next(upload.steps)
        except StopIteration as stop:
            upload.result, upload.steps, upload.is_current = stop.value, None, True
        return upload


def _find_clouds(
    objects: Iterable[bpy.types.Object], depsgraph: bpy.types.Depsgraph, parent_key: InstanceKey, parent_matrix: Any
) -> Iterator[tuple[InstanceKey, bpy.types.Object, Matrix]]:
    for obj in objects:
        is_instancer = obj.instance_type == "COLLECTION" and obj.instance_collection
        if not (is_instancer or obj.type == "POINTCLOUD") or obj.session_uid in parent_key:
            continue
        evaluated = obj.evaluated_get(depsgraph)
        if not evaluated.is_evaluated or evaluated.hide_viewport or obj.display_type in {"BOUNDS", "WIRE"}:
            continue
        key, matrix = (*parent_key, obj.session_uid), parent_matrix @ evaluated.matrix_world
        if is_instancer:
            offset = Matrix.Translation(-obj.instance_collection.instance_offset)
            yield from _find_clouds(obj.instance_collection.all_objects, depsgraph, key, matrix @ offset)
        elif obj.mode == "OBJECT" and modifiers.has_active_modifiers(obj):
            yield key, obj, matrix


def _get_upload_key(obj: bpy.types.Object) -> tuple[int, str]:
    return obj.data.session_uid, overlay.get_overlay(obj)


def _upload_points(
    points: bpy.types.PointCloud, overlay_kind: str, previous: SplatTextures | None
) -> Steps[SplatTextures | None]:
    """Return None for points that lack a splat attribute, as while they are being replaced."""
    try:
        splats = yield from point_cloud.read_points_in_steps(points, 3 if overlay_kind == "NONE" else 0)
    except InputError:
        return None
    if overlay_kind != "NONE":
        splats = yield from compute_in_thread(overlay.recolor_splats, splats, overlay_kind)
    return (yield from textures.upload_splats(splats, previous))


def _read_modifier_output(evaluated: bpy.types.Object) -> _ModifierOutput:
    indices, positions = modifiers.read_output(evaluated)
    return _ModifierOutput(
        indices, textures.create_texture(textures.pack_planes([positions]), "RGBA32F"), len(positions)
    )
