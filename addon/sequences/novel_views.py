"""Render the scene camera's views in the engine, with Splat-SAP's Gaussian plane."""

from pathlib import Path
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError

from ..cameras import animation, captures, conversion, view_selection
from ..client import jobs
from ..common import status
from ..common.scheduler import Steps
from ..reconstruction.cache_key import get_settings
from . import playback, timeline

if TYPE_CHECKING:
    from snapsplat.core.background_image import BackgroundView
    from snapsplat.core.cameras import Camera


def render_views(output: Path) -> Steps[None]:
    """Render the scene's frame range to `output`, from the active sequence or else from the selection."""
    from snapsplat.interface.protocol import RenderTarget, RenderViewsRequest

    context = bpy.context
    scene, sequence_root = context.scene, timeline.get_active_sequence(context)
    source: Path | list[BackgroundView]
    if sequence_root:
        root = sequence_root
        source, view_indices = timeline.get_sequence_path(root), timeline.get_enabled_view_indices(root)
    else:
        cameras = _filter_input_cameras(view_selection.get_selected_cameras(context), scene)
        cameras = cameras or _filter_input_cameras([obj for obj in scene.objects if obj.type == "CAMERA"], scene)
        if len({captures.find_root(camera) for camera in cameras}) > 1:
            raise InputError("The scene has several captures: select the one to render")
        root = captures.find_common_root(cameras)
        source, view_indices = (yield from view_selection.record_background_views(cameras)), None

    targets = []
    with animation.restore_frame(scene):
        for scene_frame in range(scene.frame_start, scene.frame_end + 1, scene.frame_step):
            with playback.pause_playback():
                scene.frame_set(scene_frame)
            camera, sequence_frame = _get_render_camera(scene, root), 0
            if sequence_root:
                # The engine reads a sequence in the capture's coordinates; recorded views are relative to the root.
                camera = camera.with_origin(-captures.get_origin(sequence_root))
                sequence_frame = timeline.get_sequence_frame(sequence_root, scene_frame)
            targets.append(RenderTarget(number=scene_frame, frame=sequence_frame, camera=camera))
            yield
    request = RenderViewsRequest(
        source=source,
        views=view_indices,
        targets=targets,
        output=output,
        fps=scene.render.fps / scene.render.fps_base / scene.frame_step,
        settings=get_settings(scene),
    )
    jobs.start_job(request, title="Rendering", on_success=lambda _: status.add_message(f"Rendered {output}"))


def _filter_input_cameras(cameras: list[bpy.types.Object], scene: bpy.types.Scene) -> list[bpy.types.Object]:
    """Return the cameras that have an image, or an empty list if they cannot provide two views."""
    usable = [camera for camera in cameras if conversion.get_image_source(camera, scene, scene.frame_start)]
    return usable if len(usable) > 1 or view_selection.is_matchmove(usable, scene) else []


def _get_render_camera(scene: bpy.types.Scene, root: bpy.types.Object | None) -> "Camera":
    """Return the scene camera at the output resolution, with its pose relative to `root`."""
    camera = scene.camera
    if camera is None or camera.type != "CAMERA" or camera.data.type != "PERSP":
        raise InputError("The scene needs a perspective camera to render from")
    width, height, pixel_aspect = conversion.get_render_size(scene)
    width, height = (max(1, side * scene.render.resolution_percentage // 100) for side in (width, height))
    pose = conversion.get_camera_pose(camera, root)
    return conversion.to_pinhole_camera(camera.data, width, height, pixel_aspect, pose)
