"""Selection of sharp video frames at even intervals of optical flow."""

from pathlib import Path

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from snapsplat.capture.video import decode_frames, get_frame_rate, read_duration
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_VIEWS

ANALYSIS_SIZE_PX = 480  # long side at which sharpness and motion are measured
MOTION_INTERVAL = 0.05  # between selected frames, as a fraction of the long side
MIN_SELECTED_FRAMES = 6
MIN_MOTION_PX = 0.05  # smaller flow between consecutive frames is noise
MAX_ANALYZED_FRAMES = 1500  # a longer range is subsampled, but not below MIN_ANALYZED_FPS
MIN_ANALYZED_FPS = 14
MIN_SHARPNESS_RATIO = 0.4  # of a selected frame to the sharper of its two neighbors
MAX_VIDEO_MINUTES = 20
PROGRESS_STAGE = "Selecting frames"


def check_duration(path: Path, frames: range | None) -> None:
    """Raise InputError if the range `frames`, or without it the whole video `path`, exceeds MAX_VIDEO_MINUTES."""
    seconds = read_duration(path) if frames is None else (frames[-1] + 1 - frames[0]) / get_frame_rate(path)
    if int(seconds) > 60 * MAX_VIDEO_MINUTES:
        minutes, remainder = divmod(int(seconds), 60)
        raise InputError(
            f"{path}: a duration of {minutes}:{remainder:02d} minutes exceeds the limit of {MAX_VIDEO_MINUTES}; "
            "select a shorter range of frames, or trim the video"
        )


def select_frames(path: Path, frames: range, progress: Progress) -> list[int]:
    """Divide `frames` into bins of equal cumulative motion, and return the index of the sharpest frame in each bin.

    Sharpness is the variance of the Laplacian. A bin without a sharp frame is skipped, unless the previous one was.
    Raise InputError if the video has no motion.
    """
    max_stride = max(1, int(get_frame_rate(path) / frames.step / MIN_ANALYZED_FPS))
    frames = frames[:: min(-(-len(frames) // MAX_ANALYZED_FRAMES), max_stride)]
    frame_indices: list[int] = []
    sharpness, motions = [], []
    previous_gray, reformatter = None, VideoReformatter()
    for frame_index, frame in decode_frames(path, frames):
        progress.step(PROGRESS_STAGE, len(frame_indices), len(frames))
        scale = min(1.0, ANALYSIS_SIZE_PX / max(frame.width, frame.height))
        width, height = max(2, round(frame.width * scale)), max(2, round(frame.height * scale))
        gray_frame = reformatter.reformat(frame, width, height, "gray", interpolation="AREA")
        gray = np.asarray(gray_frame.to_ndarray(), np.uint8)
        frame_indices.append(frame_index)
        sharpness.append(float(cv2.Laplacian(gray, cv2.CV_32F).var()))
        motions.append(0.0 if previous_gray is None else _measure_motion(previous_gray, gray))
        previous_gray = gray
    progress.step(PROGRESS_STAGE, len(frames), len(frames))
    cumulative_motion = np.cumsum(motions)
    if len(frame_indices) < 2 or cumulative_motion[-1] == 0:
        raise InputError(f"{path}: the camera does not move; record the video while moving around the subject")
    bin_count = int(np.clip(round(cumulative_motion[-1] / MOTION_INTERVAL) + 1, MIN_SELECTED_FRAMES, MAX_VIEWS))
    bin_coords = cumulative_motion / cumulative_motion[-1] * (bin_count - 1)
    # Penalize the distance from the bin's center, or two adjacent frames at a bin boundary could both be selected.
    scores = np.array(sharpness) * (1 - (bin_coords - np.round(bin_coords)) ** 2)
    bins = (np.flatnonzero(np.round(bin_coords) == bin_index) for bin_index in range(bin_count))
    candidates = [members[scores[members].argmax()] for members in bins if len(members)]
    selected_indices, is_previous_skipped = [], False
    for index, candidate in enumerate(candidates):
        max_sharpness = max(sharpness[neighbor] for neighbor in candidates[max(0, index - 1) : index + 2])
        is_blurred = (
            len(candidates) > MIN_SELECTED_FRAMES and sharpness[candidate] < MIN_SHARPNESS_RATIO * max_sharpness
        )
        is_previous_skipped = is_blurred and not is_previous_skipped
        if not is_previous_skipped:
            selected_indices.append(frame_indices[candidate])
    return selected_indices


def _measure_motion(previous: NDArray[np.uint8], current: NDArray[np.uint8]) -> float:
    """Return the upper quartile of the sparse optical flow's magnitude, as a fraction of the long side.

    The median would underestimate an orbit, whose subject stays at the same image position.
    """
    corners = cv2.goodFeaturesToTrack(previous, 80, 0.01, 10)
    if corners is None or previous.shape != current.shape:
        return 0.0
    tracked_corners, is_tracked, _ = cv2.calcOpticalFlowPyrLK(
        previous, current, corners, corners.copy(), winSize=(15, 15), maxLevel=4
    )
    if not is_tracked.any():
        return MOTION_INTERVAL
    flow_px = float(np.quantile(np.linalg.norm((tracked_corners - corners)[is_tracked.ravel() > 0], axis=-1), 0.75))
    return flow_px / max(previous.shape) if flow_px > MIN_MOTION_PX else 0.0
