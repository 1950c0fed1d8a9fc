"""Thumbnails for the view list. The engine creates them on demand, one at a time, with EXIF rotation applied."""

from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError

from ..client import jobs
from ..common import status
from .image_source import ImageSource

if TYPE_CHECKING:
    from snapsplat.interface.protocol import ThumbnailResult

MAX_THUMBNAIL_COUNT = 512
THUMBNAIL_SIZE_PX = 96  # the long side

_previews: Any = None
_error_messages: dict[str, str] = {}
_requested: dict[str, tuple[int, int]] = {}  # the session_uid of an image or clip, and the frame number


def get_thumbnail(source: ImageSource) -> tuple[int, str]:
    """Return the icon id (0 until it is ready) and the engine's read error, if any. Request a missing thumbnail."""
    if source.error_message:
        return 0, ""
    signature = source.packed_file.size if source.packed_file else source.path.stat().st_mtime_ns
    key = f"{source.datablock.session_uid} {source.path} {source.frame_number} {signature}"
    if _previews and key in _previews:
        return _previews[key].icon_id, ""
    if key not in _error_messages:
        _requested[key] = source.datablock.session_uid, source.frame_number
        if not bpy.app.timers.is_registered(request_next_thumbnail):
            bpy.app.timers.register(request_next_thumbnail)
    return 0, _error_messages.get(key, "")


def request_next_thumbnail() -> None:
    """Start one thumbnail job unless one is running, so that a user's job never queues behind many."""
    from snapsplat.interface.protocol import ThumbnailRequest

    if not _requested or jobs.is_job_running(__name__):
        return
    key = next(iter(_requested))
    uid, frame_number = _requested.pop(key)
    datablock = next((item for item in (*bpy.data.images, *bpy.data.movieclips) if item.session_uid == uid), None)

    def on_success(result: "ThumbnailResult") -> None:
        _store_preview(key, result.pixels)
        finish_request()

    def on_failure(error: Exception) -> None:
        _error_messages[key] = str(error) if isinstance(error, InputError) else ""
        finish_request()

    def finish_request() -> None:
        _requested.pop(key, None)
        status.redraw_panels()  # drawing the list requests the next thumbnail

    try:
        if datablock:
            source = ImageSource(datablock, frame_number)
            request = ThumbnailRequest(
                path=source.get_readable_path(), frame=source.video_frame, long_side=THUMBNAIL_SIZE_PX
            )
            jobs.start_job(request, title="", on_success=on_success, on_failure=on_failure, tag=__name__)
            if not _requested:
                jobs.warm_up_engine()
        else:
            finish_request()
    except jobs.EngineError as error:
        on_failure(error)


def _store_preview(key: str, pixels: Any) -> None:
    """Store `pixels` (height x width x 3 bytes, top row first) as the preview icon for `key`."""
    import bpy.utils.previews
    import numpy as np

    global _previews
    if _previews is None:
        _previews = bpy.utils.previews.new()
    if len(_previews) >= MAX_THUMBNAIL_COUNT:
        _previews.clear()
    height, width = pixels.shape[:2]
    rgba = np.dstack([pixels[::-1] / 255, np.ones((height, width))]).astype(np.float32)
    preview = _previews.get(key) or _previews.new(key)
    preview.image_size = width, height
    preview.image_pixels_float.foreach_set(rgba.ravel())


timers = (request_next_thumbnail,)


def unregister() -> None:
    global _previews
    if _previews is not None:
        bpy.utils.previews.remove(_previews)
        _previews = None
