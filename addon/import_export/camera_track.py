"""Track every frame of a capture's video, and add one animated camera with the clip as its background."""

from pathlib import Path
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError

from ..cameras import animation, captures, conversion, view_selection
from ..cameras.distortion import set_clip_distortion
from ..client import jobs
from ..client.undo_step import push_undo_step
from ..common import paths, status
from ..common.properties import NO_FRAME
from ..common.scheduler import Steps

if TYPE_CHECKING:
    from snapsplat.interface.protocol import CameraTrackResult

FIRST_SCENE_FRAME = 1  # at which a new movie clip starts


def get_video_cameras(root: bpy.types.Object | None) -> list[bpy.types.Object]:
    """Return the cameras of the capture `root` that show a frame of a video."""
    cameras = captures.get_cameras(root) if root and not root.snapsplat_take.format else []
    return [camera for camera in cameras if camera.data.snapsplat.number != NO_FRAME and camera.data.snapsplat.photo]


def track_camera(root: bpy.types.Object | None) -> Steps[None]:
    """Request the track of the video of `root`. The result sets the scene's camera, size, frame range and rate."""
    from snapsplat.interface.protocol import TrackCameraRequest

    if root is None or not (cameras := get_video_cameras(root)):
        raise InputError("Select the splats or a camera of a capture that was made from a video")
    views = yield from view_selection.record_background_views(cameras)
    root_uid, scene_uid = root.session_uid, bpy.context.scene.session_uid

    def add_result(result: "CameraTrackResult") -> None:
        scene = next((scene for scene in bpy.data.scenes if scene.session_uid == scene_uid), None)
        parent = scene and next((obj for obj in scene.objects if obj.session_uid == root_uid), None)
        if scene and parent:
            add_tracked_camera(scene, parent, views[0].view.photo, result)
            push_undo_step("Track Camera")

    jobs.start_job(TrackCameraRequest(views=views), title="Tracking", on_success=add_result)


def add_tracked_camera(
    scene: bpy.types.Scene, root: bpy.types.Object, video_path: Path, track: "CameraTrackResult"
) -> None:
    pinhole, name = track.camera, f"{root.name} Track"
    clip = _load_clip(video_path)
    camera = bpy.data.objects.new(name, bpy.data.cameras.new(name))
    camera.parent, camera.snapsplat.use = root, False  # it is not a further view of the capture
    for attribute in ("clip_start", "clip_end", "display_size"):
        setattr(camera.data, attribute, getattr(get_video_cameras(root)[0].data, attribute))
    conversion.apply_pinhole_camera(camera, pinhole)
    frames = [FIRST_SCENE_FRAME + index for index in track.frames]
    _animate_camera(camera, frames, track)

    background = camera.data.background_images.new()
    background.source, background.clip, background.alpha = "MOVIE_CLIP", clip, 1
    camera.data.show_background_images = True
    if set_clip_distortion(clip, pinhole, track.lens):
        background.clip_user.use_render_undistorted = track.lens is not None
    else:
        status.add_message(f"Blender has no model for the lens of {clip.name}, so it is shown distorted", "WARNING")

    (root.users_collection or [scene.collection])[0].objects.link(camera)
    scene.camera, scene.active_clip = camera, clip
    captures.set_render_size(scene, (pinhole.width, pinhole.height), pinhole.fx / pinhole.fy)
    scene.frame_start, scene.frame_end = frames[0], frames[-1]
    animation.set_frame_rate(scene, track.fps)
    scene.frame_set(min(max(scene.frame_current, frames[0]), frames[-1]))
    captures.look_through_camera(scene)


def _load_clip(path: Path) -> bpy.types.MovieClip:
    try:
        clip = bpy.data.movieclips.load(str(path))
    except RuntimeError as error:
        raise InputError(f"{path}: Blender cannot open this video as a movie clip; convert it to H.264") from error
    clip.filepath = paths.to_stored_path(path)
    return clip


def _animate_camera(camera: bpy.types.Object, frames: list[int], track: "CameraTrackResult") -> None:
    import numpy as np

    from snapsplat.core.cameras import FLIP_YZ
    from snapsplat.core.transform import matrices_to_quaternions

    poses = track.poses @ FLIP_YZ
    quaternions = matrices_to_quaternions(poses[:, :3, :3])
    # q and -q are one rotation. Subframes interpolate along the short arc only if consecutive signs agree.
    quaternions[1:] *= np.cumprod(np.copysign(1, (quaternions[1:] * quaternions[:-1]).sum(1)))[:, None]
    animation.insert_keyframes(camera, "location", frames, poses[:, :3, 3])
    animation.insert_keyframes(camera, "rotation_quaternion", frames, quaternions)
    lenses_mm = track.focal_lengths / track.camera.width * camera.data.sensor_width
    camera.data.lens = lenses_mm[0]
    if np.ptp(lenses_mm) > 0:
        animation.insert_keyframes(camera.data, "lens", frames, lenses_mm)
