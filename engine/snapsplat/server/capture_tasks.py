"""Tasks that read captures and images for display in Blender."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from snapsplat.capture.generated_images import export_generated_images, get_persistent_directory
from snapsplat.capture.orientation import read_exif_orientation, resolve_up_vector
from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_VIEWS
from snapsplat.core.system.file_index import VIDEO_SUFFIXES
from snapsplat.core.views import Capture, View
from snapsplat.demo import SAMPLE
from snapsplat.interface.protocol import (
    CameraTrackResult,
    CaptureResult,
    CreatePreviewRequest,
    ImagesResult,
    ReadCaptureRequest,
    ReadImagesRequest,
    ThumbnailRequest,
    ThumbnailResult,
    TrackCameraRequest,
    ViewPreview,
)

PREVIEW_LONG_SIDE_PX = 1600
PREVIEW_JPEG_QUALITY = 88
PREVIEW_THREAD_COUNT = 4
MAX_EAGER_PREVIEW_COUNT = 24  # more would delay the import, and each is packed into the .blend
BLENDER_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".hif", ".avif")


def read_capture(request: ReadCaptureRequest, progress: Progress) -> CaptureResult:
    from snapsplat.capture import loader

    if len(request.paths) > 1:
        capture = loader.solve_image_poses(request.paths, progress=progress)
    else:
        path = request.paths[0] if request.paths else SAMPLE
        capture = loader.read_capture(path, frames=_get_frame_range(request, path), progress=progress)
    views = tuple(export_generated_images(view, get_persistent_directory()) for view in capture.views)
    result = create_capture_result(replace(capture, views=views), progress)
    return result if request.paths else replace(result, name="Sample")


def create_capture_result(capture: Capture, progress: Progress, limit: int = MAX_VIEWS) -> CaptureResult:
    """Return the previews, the up vector and a selection of at most `limit` views."""
    from snapsplat.capture.selection import sample_farthest_points

    cameras = [view.camera for view in capture.views]
    selected_indices = list(range(len(cameras)))
    if len(cameras) > limit:
        selected_indices = sample_farthest_points(cameras, limit)
        progress.inform(f"Selected {limit} evenly distributed views of the {len(cameras)} cameras")
    is_directory_or_video = capture.source.is_dir() or capture.views[0].frame is not None
    return CaptureResult(
        name=capture.source.stem if is_directory_or_video else capture.source.parent.name,
        source=capture.source,
        previews=_create_previews(capture.views, progress),
        up_vector=resolve_up_vector(capture),
        selected_indices=selected_indices,
    )


def read_images(request: ReadImagesRequest, progress: Progress) -> ImagesResult:
    return ImagesResult(_create_previews([_create_unposed_view(path, None) for path in request.paths], progress))


def create_preview(request: CreatePreviewRequest, progress: Progress) -> ImagesResult:
    return ImagesResult(_create_previews([request.view], progress))


def track_camera(request: TrackCameraRequest, progress: Progress) -> CameraTrackResult:
    from snapsplat.capture.sfm import tracking
    from snapsplat.capture.video import get_frame_count, get_frame_rate
    from snapsplat.server.reconstruction_tasks import create_capture

    views = tracking.track_camera(create_capture(request.views)[0].views, progress)
    return CameraTrackResult(
        frames=[view.frame or 0 for view in views],
        poses=np.array([view.camera.pose for view in views]),
        focal_lengths=np.array([view.camera.fx for view in views]),
        camera=views[0].camera,
        lens=views[0].lens,
        fps=get_frame_rate(views[0].photo),
        frame_count=get_frame_count(views[0].photo),
    )


def create_thumbnail(request: ThumbnailRequest, progress: Progress) -> ThumbnailResult:
    from snapsplat.capture.preprocess import load_image

    return ThumbnailResult(load_image(_create_unposed_view(request.path, request.frame), request.long_side).pixels)


def _get_frame_range(request: ReadCaptureRequest, path: Path) -> range | None:
    """Return the requested frames of the video `path`, or None if they are not restricted or `path` is no video."""
    from snapsplat.capture.video import get_frame_count

    if (request.first_frame, request.last_frame) == (0, None) or path.suffix.lower() not in VIDEO_SUFFIXES:
        return None
    frame_count = get_frame_count(path)
    frames = range(request.first_frame, frame_count if request.last_frame is None else request.last_frame + 1)
    if len(frames) < 2 or frames.stop > frame_count:
        raise InputError(f"{path}: the frame range must have at least two frames, from 1 to {frame_count}")
    return frames


def _create_unposed_view(path: Path, frame: int | None) -> View:
    """Return a view with the image's size after EXIF rotation, placeholder intrinsics and an identity pose."""
    from snapsplat.capture.image_io import read_image_header

    width, height = read_image_header(path, frame).get_size(upright=True)
    camera = Camera(width, height, width, width, width / 2, height / 2, np.eye(4))
    return View(path.name, camera, path, frame=frame, upright=True)


def _create_previews(views: Sequence[View], progress: Progress) -> list[ViewPreview]:
    if len(views) > MAX_EAGER_PREVIEW_COUNT:
        return [ViewPreview(view, is_deferred=_needs_preview(view)) for view in views]
    previews = []
    pool = ThreadPoolExecutor(PREVIEW_THREAD_COUNT)
    try:
        for view, preview_jpeg in zip(views, pool.map(_encode_preview_jpeg, views), strict=True):
            previews.append(ViewPreview(view, preview_jpeg))
            progress.step("Reading images", len(previews), len(views))
    finally:
        pool.shutdown(cancel_futures=True)
    return previews


def _needs_preview(view: View) -> bool:
    """Return whether Blender cannot decode, undistort or rotate the image of `view` itself."""
    is_unsupported = view.frame is not None or view.photo.suffix.lower() in BLENDER_UNSUPPORTED_SUFFIXES
    return is_unsupported or view.lens is not None or (view.upright and read_exif_orientation(view) != 1)


def _encode_preview_jpeg(view: View) -> bytes | None:
    """Return the decoded, undistorted and rotated image, or None if Blender can display the file as it is."""
    from PIL import Image

    from snapsplat.capture.preprocess import load_image

    if not _needs_preview(view):
        return None
    try:
        pixels = load_image(view, PREVIEW_LONG_SIDE_PX).pixels
    except InputError:  # the camera is still imported, and the add-on's view list reports the unreadable image
        return None
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=PREVIEW_JPEG_QUALITY)
    return buffer.getvalue()
