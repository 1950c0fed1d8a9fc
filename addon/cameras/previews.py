"""Create a camera's corrected background image on demand. The import of a large capture leaves them out."""

from typing import TYPE_CHECKING

import bpy

from ..client import jobs
from ..common import preferences
from . import conversion

if TYPE_CHECKING:
    from snapsplat.interface.protocol import ImagesResult

_requested_uids: set[int] = set()  # of camera data-blocks; a failed request stays, so that it is not repeated


def request_preview(camera: bpy.types.Object, scene: bpy.types.Scene) -> None:
    """Give `camera` its background image, if it is calibrated and has none and the engine is installed."""
    data, uid = camera.data, camera.data.session_uid
    lacks_preview = data.snapsplat.photo and not data.background_images and data.snapsplat.is_preview_deferred
    if not lacks_preview or uid in _requested_uids or not data.is_editable or not preferences.get_engine_python():
        return
    from snapsplat.interface.protocol import CreatePreviewRequest

    def attach_preview(result: "ImagesResult") -> None:
        _requested_uids.discard(uid)
        user = next((obj for obj in bpy.data.objects if obj.type == "CAMERA" and obj.data.session_uid == uid), None)
        if user and not user.data.background_images:
            conversion.attach_background(user, result.previews[0], bpy.context.scene)

    _requested_uids.add(uid)
    jobs.start_job(CreatePreviewRequest(conversion.to_calibrated_view(camera)), title="", on_success=attach_preview)


@bpy.app.handlers.persistent
def _request_scene_camera_preview(scene: bpy.types.Scene, *_: object) -> None:
    is_interactive = not jobs.is_blocking and not bpy.app.is_job_running("RENDER")
    if is_interactive and scene.camera and scene.camera.type == "CAMERA":
        request_preview(scene.camera, scene)


handlers = {"depsgraph_update_post": _request_scene_camera_preview}
