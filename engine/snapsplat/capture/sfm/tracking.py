"""A camera for every frame of a video, from the cameras of its keyframes.

Corners are tracked through the video with Lucas-Kanade optical flow. The two keyframes around a frame triangulate the
tracks, and a perspective-n-point solve gives the frame's pose. Errors do not accumulate beyond one keyframe interval.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture import video
from snapsplat.capture.frame_selection import check_duration
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.readers.common import compose_pose
from snapsplat.capture.sfm.extraction import convert_to_gray
from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.system.ranges import format_frames
from snapsplat.core.views import View

TRACKING_SIZE_PX = 1280  # long side
MAX_TRACKS = 600
MIN_CORNER_DISTANCE = 0.015  # fraction of the long side
REDETECTION_FRACTION = 0.8  # corners are added when the tracks drop below this fraction of their last count
FLOW_WINDOW_PX = 15
MAX_ROUND_TRIP_ERROR_PX = 0.5
MAX_REPROJECTION_ERROR_PX = 1.5
MIN_INLIER_COUNT = 12
MAX_ITERATIONS = 15
STEP_TOLERANCE_PX = 0.005
MAX_FIXED_FOCAL_LOG_RATIO = 0.01  # among the keyframes; above it, each frame's focal length is solved
PROGRESS_STAGE = "Tracking the camera"


class FrameTracks(NamedTuple):
    track_ids: NDArray[np.int64]  # ascending
    pixels: NDArray[np.float32]  # n x 2, in the undistorted image, with pixel centers at +0.5


def track_camera(views: Sequence[View], progress: Progress, frames: range | None = None) -> list[View]:
    """Return a view for each frame of the video whose solved keyframes are `views`, in their world frame.

    `frames` limits the result to a range that contains the keyframes.
    All results share one principal point and one distortion. A note names the frames that cannot be registered.
    """
    keyframes = {view.frame: view for view in views if view.frame is not None}
    if len(keyframes) < 2 or len({view.photo for view in keyframes.values()}) > 1:
        raise InputError("a camera track needs at least two solved frames, all of one video")
    keyframe_indices = sorted(keyframes)
    template = _create_template([keyframes[index] for index in keyframe_indices])
    check_duration(template.photo, frames)
    if keyframe_indices[-1] >= (frame_count := video.get_frame_count(template.photo)):
        raise InputError(f"{template.photo}: there is no frame {keyframe_indices[-1]}; the video has changed")
    frames = range(frame_count)[frames.start : frames.stop] if frames else range(frame_count)
    tracks = dict(zip(frames, _track_corners(template, frames, set(keyframes), progress), strict=True))
    size = template.camera.limit_size(TRACKING_SIZE_PX)
    cameras = [keyframes[index].camera.with_size(size.width, size.height) for index in keyframe_indices]
    focal_lengths = [
        keyframes[index].camera.fx / size.fx * size.width / keyframes[index].camera.width for index in keyframe_indices
    ]
    has_zoom = np.ptp(np.log(focal_lengths)) > MAX_FIXED_FOCAL_LOG_RATIO
    tracked_views, missing_indices = [], []
    for frame_index, frame_tracks in tracks.items():
        progress.step("Solving frames", frame_index - frames.start, len(tracks))
        end = min(max(bisect_left(keyframe_indices, frame_index), 1), len(keyframe_indices) - 1)
        first, second = ((cameras[i], tracks[keyframe_indices[i]]) for i in (end - 1, end))
        zoom = float(np.interp(frame_index, keyframe_indices, focal_lengths)) if has_zoom else 1.0
        initial_camera = replace(size, fx=size.fx * zoom, fy=size.fy * zoom)
        camera = _solve_frame(initial_camera, frame_tracks, first, second, has_zoom=bool(has_zoom))
        if camera is None:
            missing_indices.append(frame_index)
            continue
        full_size_camera = camera.with_size(template.camera.width, template.camera.height)
        name = video.format_frame_name(template.photo, frame_index)
        tracked_views.append(replace(template, name=name, camera=full_size_camera, frame=frame_index))
    if not tracked_views:
        raise InputError(f"{template.photo}: no frame could be tracked; the cameras do not match the video")
    if missing_indices:
        progress.note(f"Frames that could not be tracked: {format_frames(missing_indices)}.")
    return tracked_views


def _create_template(keyframes: Sequence[View]) -> View:
    """Return the middle keyframe with the median intrinsics of all `keyframes`, and without its mask."""
    view = keyframes[len(keyframes) // 2]
    cameras = [keyframe.camera.with_size(*video.get_frame_size(view.photo)) for keyframe in keyframes]
    fx, fy, cx, cy = np.median([(camera.fx, camera.fy, camera.cx, camera.cy) for camera in cameras], axis=0).tolist()
    return replace(view, camera=replace(cameras[0], fx=fx, fy=fy, cx=cx, cy=cy), mask=None)


def _track_corners(
    template: View, frames: range, keyframe_indices: set[int], progress: Progress
) -> Iterator[FrameTracks]:
    """Yield the tracks of each of the `frames` of the video of `template`."""
    track_ids, corners = np.zeros(0, np.int64), np.zeros((0, 2), np.float32)
    previous_gray, next_id, detected_count = None, 0, 0
    with video.DecoderPool() as decoders:
        for frame_index in frames:
            progress.step(PROGRESS_STAGE, frame_index - frames.start, len(frames))
            image = load_image(replace(template, frame=frame_index), TRACKING_SIZE_PX, decoders)
            gray = convert_to_gray(image)
            if previous_gray is not None and len(corners):
                corners, is_tracked = _compute_flow(previous_gray, gray, corners)
                track_ids, corners = track_ids[is_tracked], corners[is_tracked]
            if len(corners) <= REDETECTION_FRACTION * detected_count or frame_index in keyframe_indices:
                new_corners = _detect_corners(gray, image.mask, corners)
                track_ids = np.concatenate([track_ids, next_id + np.arange(len(new_corners))])
                corners, next_id = np.concatenate([corners, new_corners]), next_id + len(new_corners)
                detected_count = len(corners)
            previous_gray = gray
            scale = template.camera.limit_size(TRACKING_SIZE_PX).width / image.camera.width
            yield FrameTracks(track_ids, (corners + 0.5) * np.float32(scale))


def _detect_corners(
    gray: NDArray[np.uint8], mask: NDArray[np.bool_] | None, existing_corners: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return new corners inside `mask` and away from `existing_corners`, up to MAX_TRACKS in total."""
    distance = max(3, round(MIN_CORNER_DISTANCE * max(gray.shape)))
    is_free = np.ones(gray.shape, np.uint8) if mask is None else mask.astype(np.uint8)
    for x, y in existing_corners.round().astype(int).tolist():
        cv2.circle(is_free, (x, y), distance, (0,), cv2.FILLED)
    corners = cv2.goodFeaturesToTrack(gray, max(1, MAX_TRACKS - len(existing_corners)), 0.005, distance, mask=is_free)
    return np.asarray([] if corners is None else corners, np.float32).reshape(-1, 2)


def _compute_flow(
    previous: NDArray[np.uint8], current: NDArray[np.uint8], corners: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the positions of `corners` in `current`, and which of them track back to where they started."""
    window = FLOW_WINDOW_PX, FLOW_WINDOW_PX
    forward, is_found, _ = cv2.calcOpticalFlowPyrLK(
        previous, current, corners, corners.copy(), winSize=window, maxLevel=4
    )
    backward, _, _ = cv2.calcOpticalFlowPyrLK(current, previous, forward, corners.copy(), winSize=window, maxLevel=4)
    margin = FLOW_WINDOW_PX // 2
    is_inside = ((forward >= margin) & (forward < np.subtract(current.shape[::-1], margin))).all(1)
    is_consistent = np.linalg.norm(backward - corners, axis=1) < MAX_ROUND_TRIP_ERROR_PX
    return np.asarray(forward, np.float32), (is_found.ravel() > 0) & is_inside & is_consistent


def _solve_frame(
    camera: Camera,
    tracks: FrameTracks,
    first: tuple[Camera, FrameTracks],
    second: tuple[Camera, FrameTracks],
    *,
    has_zoom: bool,
) -> Camera | None:
    """Return `camera` with the pose that fits the `tracks` which both keyframes triangulate, or None."""
    track_ids = np.intersect1d(np.intersect1d(first[1].track_ids, second[1].track_ids), tracks.track_ids)
    if len(track_ids) < MIN_INLIER_COUNT:
        return None
    pixels, *keyframe_pixels = (
        frame.pixels[np.searchsorted(frame.track_ids, track_ids)].astype(np.float64)
        for frame in (tracks, first[1], second[1])
    )
    # Coordinates relative to the first keyframe keep the solve well conditioned in any world frame.
    origin, unit = first[0].position, float(np.linalg.norm(second[0].position - first[0].position)) or 1.0
    keyframe_cameras = [keyframe[0].with_origin(origin, unit) for keyframe in (first, second)]
    projections = [keyframe.projection for keyframe in keyframe_cameras]
    homogeneous = cv2.triangulatePoints(projections[0], projections[1], keyframe_pixels[0].T, keyframe_pixels[1].T)
    points = (homogeneous[:3] / homogeneous[3]).T
    errors = [_compute_errors(*pair, points) for pair in zip(keyframe_cameras, keyframe_pixels, strict=True)]
    is_valid = np.maximum(*errors) < MAX_REPROJECTION_ERROR_PX
    points, pixels = points[is_valid], pixels[is_valid]
    camera = _refine_camera(replace(camera, pose=keyframe_cameras[0].pose), points, pixels, has_zoom=has_zoom)
    if (_compute_errors(camera, pixels, points) < MAX_REPROJECTION_ERROR_PX).sum() < max(
        MIN_INLIER_COUNT, len(points) / 2
    ):
        return None
    return camera.with_origin(-origin / unit, 1 / unit)


def _refine_camera(
    camera: Camera, points: NDArray[np.float64], pixels: NDArray[np.float64], *, has_zoom: bool
) -> Camera:
    """Minimize the Cauchy loss of the reprojection errors by reweighted Gauss-Newton steps, from `camera`."""
    if len(points) < MIN_INLIER_COUNT:
        return camera
    parameter_count = 7 if has_zoom else 6
    for _ in range(MAX_ITERATIONS):
        rotation = camera.pose[:3, :3]
        local_points = (points - camera.position) @ rotation
        projected, jacobian = cv2.projectPoints(local_points, np.zeros(3), np.zeros(3), camera.intrinsics, np.zeros(4))
        residuals = pixels - projected[:, 0]
        errors = np.linalg.norm(residuals, axis=1)
        weights = np.repeat((1 + (errors / max(2 * np.median(errors), 0.01)) ** 2) ** -0.5, 2)
        # The columns are rotation, translation and log focal length.
        system = np.column_stack([jacobian[:, :6], jacobian[:, 6:8] @ [camera.fx, camera.fy]])[:, :parameter_count]
        step = np.linalg.lstsq(system * weights[:, None], residuals.ravel() * weights)[0]
        rotation = rotation @ cv2.Rodrigues(step[:3])[0].T
        zoom = float(np.exp(step[6:].sum().clip(-1, 1)))
        pose = compose_pose(rotation, camera.position - rotation @ step[3:6])
        camera = replace(camera, fx=camera.fx * zoom, fy=camera.fy * zoom, pose=pose)
        if abs(system @ step).max() < STEP_TOLERANCE_PX:
            break
    return camera


def _compute_errors(camera: Camera, pixels: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the reprojection error of each of `points`: infinite if it is behind `camera`."""
    projected = points @ camera.projection[:, :3].T + camera.projection[:, 3]
    return np.where(projected[:, 2] > 0, np.linalg.norm(projected[:, :2] / projected[:, 2:] - pixels, axis=1), np.inf)
