"""Remap relative sequence paths on Save As and Append. Blender remaps only its own path properties."""

from collections.abc import Iterable
from typing import Any

import bpy

from ..common import paths
from . import playback


def _remap_paths(objects: Iterable[bpy.types.Object], old_blend_path: str, new_blend_path: str) -> None:
    with playback.pause_playback():
        for obj in objects if old_blend_path and old_blend_path != new_blend_path else ():
            if not obj.library and (sequence := obj.snapsplat_take).path.startswith("//"):
                absolute_path = paths.to_absolute_path(sequence.path, blend_path=old_blend_path)
                sequence.path = paths.to_relative_path(absolute_path, new_blend_path)


@bpy.app.handlers.persistent
def _remap_before_save(target_path: str, *_: object) -> None:
    _remap_paths(bpy.data.objects, bpy.data.filepath, target_path)


@bpy.app.handlers.persistent
def _restore_after_save(target_path: str, *_: object) -> None:
    """Undo the remapping if the open file is not `target_path`, as after Save Copy or a failed save."""
    _remap_paths(bpy.data.objects, target_path, bpy.data.filepath)


@bpy.app.handlers.persistent
def _remap_after_append(import_context: Any, *_: object) -> None:
    for item in import_context.import_items:
        if isinstance(item.id, bpy.types.Object) and item.append_action in {"MAKE_LOCAL", "COPY_LOCAL"}:
            _remap_paths([item.id], str(paths.to_absolute_path(item.source_library.filepath)), bpy.data.filepath)


handlers = {
    "save_pre": _remap_before_save,
    "save_post": _restore_after_save,
    "save_post_fail": _restore_after_save,
    "blend_import_post": _remap_after_append,
}
