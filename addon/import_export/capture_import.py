"""Import camera files, images, videos and the sample as cameras in the scene."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError

from ..cameras import captures, conversion
from ..client import jobs
from ..client.undo_step import append_undo_step, push_undo_step
from ..common.scheduler import Steps
from ..reconstruction import controller
from ..splats import view_setup

if TYPE_CHECKING:
    from snapsplat.interface.protocol import CaptureResult, ImagesResult


def load_sample(window: bpy.types.Window) -> None:
    """Import the sample into a new scene, so that it neither overlaps the user's objects nor changes their settings."""
    jobs.ensure_engine()
    window.scene = bpy.data.scenes.new("SnapSplat Sample")
    with suppress(InputError):  # the Display panel reports the color management mismatch
        view_setup.match_photos(bpy.context)
    import_capture([], match_scene=True)


def import_capture(
    paths: Sequence[Path],
    *,
    match_scene: bool,
    reconstruct: bool = False,
    first_frame: int = 0,
    last_frame: int | None = None,
) -> None:
    """Import one camera file, directory or video, or several images. With no `paths`, import the sample.

    `first_frame` and `last_frame` are 0-based and inclusive, and apply to a video only.
    """
    from snapsplat.interface.protocol import ReadCaptureRequest

    def on_imported(scene: bpy.types.Scene, cameras: list[bpy.types.Object], result: "CaptureResult") -> None:
        if not paths:
            for camera in cameras:
                camera.data.snapsplat.photo.pack()  # updating the engine deletes the sample's files
        if reconstruct:
            steps = controller.start_reconstruction([cameras[index] for index in result.selected_indices])
            jobs.start_operation("Reconstruct", append_undo_step(steps, "Reconstruct"))

    on_success = create_import_callback(match_scene=match_scene, on_imported=on_imported)
    request = ReadCaptureRequest(paths=list(paths), first_frame=first_frame, last_frame=last_frame)
    jobs.start_job(request, title="Finding cameras", on_success=on_success)


def create_import_callback[Result: "CaptureResult"](
    *, match_scene: bool, on_imported: Callable[[bpy.types.Scene, list[bpy.types.Object], Result], None]
) -> Callable[[Result], None]:
    """Return a job callback that adds the capture to the scene that is current now, then calls `on_imported`.

    With `match_scene`, the middle selected camera becomes the scene camera and sets the render size.
    """
    scene_uid = bpy.context.scene.session_uid

    def add_result_to_scene(result: Result) -> Steps[None]:
        scene = next((scene for scene in bpy.data.scenes if scene.session_uid == scene_uid), bpy.context.scene)
        cameras = yield from captures.add_capture(scene, result.name, result.source, result.previews, result.up_vector)
        view_layer = bpy.context.view_layer if scene == bpy.context.scene else scene.view_layers[0]
        with bpy.context.temp_override(scene=scene, view_layer=view_layer):
            selected = [cameras[index] for index in result.selected_indices]
            if match_scene:  # before the selection updates the depsgraph, so that it is rebuilt once
                captures.set_scene_camera(scene, selected[len(selected) // 2])
            captures.select_objects(bpy.context, selected)
            if match_scene:
                captures.look_through_camera(scene)
            try:
                on_imported(scene, cameras, result)
            finally:
                push_undo_step("Import Cameras")
        jobs.warm_up_engine()

    return lambda result: jobs.start_steps(add_result_to_scene(result))


def pair_images(cameras: Sequence[bpy.types.Object], image_paths: Sequence[Path]) -> list[Path]:
    """Attach to each camera the image of the same name. Return the paths that match no camera."""
    from snapsplat.core.background_image import is_same_aspect_ratio
    from snapsplat.interface.protocol import ReadImagesRequest

    path_by_uid = _match_by_name(cameras, image_paths)
    if not path_by_uid:
        raise InputError("No image has the name of a camera: IMG_01.jpg goes to a camera called IMG_01 or IMG_01.jpg")

    def attach_images(result: "ImagesResult") -> Steps[None]:
        scene = bpy.context.scene
        width, height, pixel_aspect = conversion.get_render_size(scene)
        object_by_uid = {obj.session_uid: obj for obj in bpy.data.objects}
        for uid, preview in zip(path_by_uid, result.previews, strict=True):
            if camera := object_by_uid.get(uid):
                if camera.data.users > 1:
                    camera.data = camera.data.copy()
                image_aspect = preview.view.camera.width / preview.view.camera.height
                fills_frame = is_same_aspect_ratio(image_aspect, width / height)
                conversion.attach_image(camera, preview, pixel_aspect if fills_frame else 1.0, scene)
                yield
        push_undo_step("Pair Photos")

    request = ReadImagesRequest(paths=list(path_by_uid.values()))
    jobs.start_job(request, title="Reading images", on_success=lambda result: jobs.start_steps(attach_images(result)))
    paired_paths = set(path_by_uid.values())
    return [path for path in image_paths if path not in paired_paths]


def _match_by_name(cameras: Sequence[bpy.types.Object], image_paths: Sequence[Path]) -> dict[int, Path]:
    """Return the image path for each camera's `session_uid`, ignoring case and Unicode normalization."""
    from snapsplat.core.system.file_index import normalize_name

    path_by_uid, paths_by_name = {}, defaultdict(list)
    for path in image_paths:
        for name in {normalize_name(path.name), normalize_name(path.stem)}:
            paths_by_name[name].append(path)
    for camera in cameras:
        matches = paths_by_name[normalize_name(camera.name)]
        if len(matches) > 1:
            raise InputError(f"{matches[0].name} and {matches[1].name} both match the camera {camera.name}: choose one")
        if matches:
            path_by_uid[camera.session_uid] = matches[0]
    return path_by_uid
