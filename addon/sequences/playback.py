"""Reconstruct a sequence to one splat file per frame, and play it. The .blend stores only the current frame."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.system.ranges import format_frames, substitute_frame_number

from ..cameras import captures
from ..client import jobs
from ..common import paths, status
from ..common.properties import update_hooks
from ..import_export import file_io
from ..reconstruction.cache_key import get_settings
from ..splats import edit_tracking, point_cloud
from . import timeline

SEQUENCE_ORIGIN_PROPERTY = "snapsplat_take_origin"  # a copy of the capture's origin, in case the cloud is unparented
FILE_PATTERN = "####.ply"
_is_paused = False


@contextmanager
def pause_playback() -> Iterator[None]:
    """Let the scene frame and sequence paths change without loading splat files."""
    global _is_paused
    _is_paused = True
    try:
        yield
    finally:
        _is_paused = False


def is_player(obj: bpy.types.Object | None) -> bool:
    """Return whether `obj` is a point cloud that plays a sequence of splat files."""
    return obj is not None and obj.type == "POINTCLOUD" and obj.snapsplat_take.format > 0


def reconstruct_sequence(context: bpy.types.Context, root: bpy.types.Object, directory: Path) -> None:
    """Reconstruct the scene's frame range into a new subdirectory of `directory`, and add a cloud that plays it."""
    from snapsplat.interface.protocol import ReconstructSequenceRequest

    scene = context.scene
    scene_frames = range(scene.frame_start, scene.frame_end + 1)
    frames = sorted({timeline.get_sequence_frame(root, scene_frame) for scene_frame in scene_frames})
    source, view_indices = timeline.get_sequence_path(root), timeline.get_enabled_view_indices(root)
    jobs.ensure_engine()
    output_directory = _create_output_directory(paths.to_absolute_path(str(directory)), bpy.path.clean_name(root.name))
    obj = point_cloud.create_cloud_object(f"{root.name} Splats", (root.users_collection or [context.collection])[0])
    obj.parent, obj[SEQUENCE_ORIGIN_PROPERTY] = root, list(root[captures.ORIGIN_PROPERTY])
    sequence, uid = obj.snapsplat_take, obj.session_uid
    sequence.frames, sequence.offset = format_frames(frames), root.snapsplat_take.offset
    sequence.path = paths.to_stored_path(output_directory / FILE_PATTERN)
    sequence.format = timeline.SEQUENCE_FORMAT_VERSION
    scene.render.use_lock_interface = True  # the render thread replaces the points on each frame
    captures.select_objects(context, [obj])

    def refresh_players(*_: object) -> None:
        load_current_frame(bpy.context.scene)

    def on_failure(_: Exception) -> None:
        if any(output_directory.glob("*")):
            refresh_players()
        else:
            with suppress(OSError):  # the directory was deleted, or the engine has just written to it
                output_directory.rmdir()
            for player in [candidate for candidate in bpy.data.objects if candidate.session_uid == uid]:
                bpy.data.pointclouds.remove(player.data)

    request = ReconstructSequenceRequest(
        source=source,
        frames=frames,
        views=view_indices,
        output_pattern=output_directory / FILE_PATTERN,
        settings=get_settings(scene),
    )
    jobs.start_job(
        request,
        title="Reconstructing",
        on_success=refresh_players,
        on_failure=on_failure,
        on_stage=refresh_players,
        tag=output_directory,
    )


@bpy.app.handlers.persistent
def load_current_frame(scene: bpy.types.Scene, *_: object) -> None:
    """Load the splat file for the current frame into each player of `scene`. Errors become warnings."""
    for obj in [obj for obj in scene.objects if is_player(obj) and not _is_paused]:
        try:
            _load_frame(obj, scene.frame_current)
        except (InputError, jobs.EngineError) as error:
            if bpy.app.is_job_running("RENDER"):  # the render thread must not access the UI
                print(f"SnapSplat: {error}")
            else:
                status.add_message(str(error), "WARNING")


def _load_frame(obj: bpy.types.Object, scene_frame: int) -> None:
    import numpy as np

    from snapsplat.core.transform import rebase_splats

    path = timeline.get_sequence_path(obj)
    if "#" in path.name:
        path = path.with_name(substitute_frame_number(path.name, timeline.get_sequence_frame(obj, scene_frame)))
    if obj.snapsplat_take.shown == str(path) or obj.mode != "OBJECT":
        return
    if obj.data.users > 1 or edit_tracking.is_edited(obj):
        raise InputError(f"{obj.name} stays on its frame: its points were edited, or another object shares them")
    try:
        splats = rebase_splats(file_io.create_reader(path)(NULL_PROGRESS), np.array(obj[SEQUENCE_ORIGIN_PROPERTY]))
    except (InputError, jobs.EngineError):
        # Clear the points, so that the previous frame is not rendered in place of this one.
        obj.data.resize(0)
        obj.data.update_tag()
        obj.data.snapsplat.fingerprint = obj.snapsplat_take.shown = ""
        if jobs.is_job_running(path.parent):  # the engine has not written this frame yet
            return
        raise
    edit_tracking.write_reconstruction(obj, replace(splats, origin=np.zeros(3)))
    obj.snapsplat_take.shown = str(path)


def _create_output_directory(parent: Path, name: str) -> Path:
    """Create `parent/name_NNN` with an unused number. Another cloud or .blend may be playing an existing directory."""
    directory = next(path for number in count(1) if not (path := parent / f"{name}_{number:03}").exists())
    try:
        directory.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{directory}: cannot be created ({error.strerror}); choose another directory") from error
    return directory


handlers = {"frame_change_pre": load_current_frame}


def register() -> None:
    update_hooks.sequence_changed = load_current_frame


def unregister() -> None:
    update_hooks.sequence_changed = None
