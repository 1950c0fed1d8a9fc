"""A rig's sequence in the scene: a capture whose root also stores the sequence's path and its timeline offset."""

from bisect import bisect_right
from pathlib import Path
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.system.ranges import parse_frames

from ..cameras import animation, captures
from ..client import jobs
from ..common import paths
from ..common.properties import NEWER_FORMAT_MESSAGE

if TYPE_CHECKING:
    from snapsplat.interface.protocol import SequenceResult

SEQUENCE_FORMAT_VERSION = 1
VIEW_INDEX_PROPERTY = "snapsplat_view"  # on a camera: its index in the rig


def find_sequence_root(obj: bpy.types.Object | None) -> bpy.types.Object | None:
    """Return the capture root of `obj` if that capture is a sequence, or None."""
    root = captures.find_root(obj)
    return root if root and root.snapsplat_take.format else None


def get_active_sequence(context: bpy.types.Context) -> bpy.types.Object | None:
    """Return the root of the active object's capture, or of the scene's only capture, if it is a sequence."""
    roots = captures.get_roots(context.scene)
    return find_sequence_root(captures.find_root(context.object) or (roots[0] if len(roots) == 1 else None))


def get_sequence_path(obj: bpy.types.Object) -> Path:
    """Return the absolute path of a root's footage, or of a player's splat file pattern."""
    if obj.snapsplat_take.format > SEQUENCE_FORMAT_VERSION:
        raise InputError(f"{obj.name} {NEWER_FORMAT_MESSAGE}")
    return paths.to_absolute_path(obj.snapsplat_take.path, obj.library)


def get_sequence_frame(obj: bpy.types.Object, scene_frame: int) -> int:
    """Return the last sequence frame at or before `scene_frame`, or the first frame if there is none."""
    frames = parse_frames(obj.snapsplat_take.frames)
    return frames[max(0, bisect_right(frames, scene_frame + obj.snapsplat_take.offset) - 1)]


def get_enabled_view_indices(root: bpy.types.Object) -> list[int] | None:
    """Return the rig indices of the cameras that are neither deleted nor disabled, or None if that is all of them."""
    cameras = [camera for camera in captures.get_cameras(root) if VIEW_INDEX_PROPERTY in camera]
    indices = sorted({camera[VIEW_INDEX_PROPERTY] for camera in cameras if camera.snapsplat.use})
    if len(indices) < 2:
        raise InputError(f"{root.name}: two or more of its cameras are needed, not {len(indices)}; enable more")
    return None if len(indices) == root.snapsplat_take.views else indices


def import_sequence(path: Path, *, match_scene: bool) -> None:
    """Import the rig of the sequence at `path`, starting at the scene's first frame.

    With `match_scene`, also set the scene's camera, render size, end frame and frame rate.
    """
    from snapsplat.interface.protocol import ReadSequenceRequest

    from ..import_export.capture_import import create_import_callback

    def on_imported(scene: bpy.types.Scene, cameras: list[bpy.types.Object], result: "SequenceResult") -> None:
        root, frames = cameras[0].parent, parse_frames(result.frames)
        for index, camera in enumerate(cameras):
            camera[VIEW_INDEX_PROPERTY] = index
            camera.snapsplat.use = index in result.selected_indices
        sequence = root.snapsplat_take
        sequence.format, sequence.frames, sequence.views = SEQUENCE_FORMAT_VERSION, result.frames, len(cameras)
        sequence.offset = frames[0] - scene.frame_start
        sequence.path = paths.to_stored_path(result.source)
        if match_scene:
            scene.frame_end = frames[-1] - sequence.offset
            if result.fps:
                animation.set_frame_rate(scene, result.fps)

    on_success = create_import_callback(match_scene=match_scene, on_imported=on_imported)
    jobs.start_job(ReadSequenceRequest(path=path), title="Reading the sequence", on_success=on_success)
