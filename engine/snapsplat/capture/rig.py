"""Camera rigs: one camera file, and a video or a directory of numbered images for each of its cameras."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.loader import read_cameras
from snapsplat.capture.readers.dispatch import has_camera_file
from snapsplat.core.errors import InputError
from snapsplat.core.system.file_index import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileIndex, format_name_list, normalize_name
from snapsplat.core.views import View

STREAM_DIRECTORY_NAMES = ("", "videos", "images")  # relative to the camera file's directory
FRAME_RATE_TOLERANCE = 5e-4  # relative; distinguishes 29.97 from 30
FRAME_NAME_PATTERN = re.compile(r"(.*?)([0-9]+)([^0-9]*)")  # prefix, last number, suffix


@dataclass(frozen=True, eq=False)
class CameraStream:
    """The frames of one camera of a rig."""

    view: View  # the calibration, from the camera file
    path: Path  # a video or a directory of images
    frame_files: dict[int, tuple[Path, Path | None]] | None = None  # image and mask by frame number; None for a video
    up: NDArray[np.float64] | None = None  # the rig's `Capture.up`
    skipped_names: tuple[str, ...] = ()  # images in the directory that are not named as its frames

    @cached_property
    def frame_numbers(self) -> Collection[int]:
        if self.frame_files is not None:
            return frozenset(self.frame_files)
        from snapsplat.capture.video import get_frame_count

        return range(get_frame_count(self.path))

    def get_view(self, frame_number: int) -> View:
        """Return `view` with the image and the mask of frame `frame_number`."""
        if self.frame_files is None:
            return replace(self.view, photo=self.path, frame=frame_number, depth=None)
        image_path, mask_path = self.frame_files[frame_number]
        depth_path = self.view.depth if image_path == self.view.photo else None
        return replace(self.view, photo=image_path, mask=mask_path, depth=depth_path)


def find_camera_streams(source: Path) -> list[CameraStream]:
    """Return a stream for each camera of the camera file in `source`, or an empty list if `source` is not a rig.

    Raise InputError if the camera file exists but is invalid.
    """
    if not has_camera_file(source):
        return []
    capture, file_index = read_cameras(source), FileIndex()
    search_directories, videos = _find_search_directories_and_videos(source, file_index)
    if capture.source.name == "poses_bounds.npy" and len(videos) == len(capture.views):  # LLFF stores no file names
        paths: list[Path | None] = [*sorted(videos)]
    else:
        paths = [_find_stream_path(view.photo, search_directories, videos, file_index) for view in capture.views]
    found_paths = [path for path in paths if path]
    if len(set(found_paths)) < max(2, len(found_paths)):  # a rig has at least two streams, and none is shared
        return []
    if unmatched_names := [view.name for view, path in zip(capture.views, paths, strict=True) if not path]:
        if all(view.photo.is_file() and view.photo not in found_paths for view in capture.views):
            return []
        raise InputError(f"{source}: no video or directory of images was found for {format_name_list(unmatched_names)}")
    streams = (_create_stream(view, path, file_index) for view, path in zip(capture.views, found_paths, strict=True))
    return [replace(stream, up=capture.up) for stream in streams]


def is_video_only_rig(source: Path) -> bool:
    """Return whether `source` is a rig of videos without an image per camera, and so is not also a single capture."""
    _, videos = _find_search_directories_and_videos(source, FileIndex())
    image_paths = [stream.view.photo for stream in find_camera_streams(source)] if len(videos) > 1 else []
    return any(path.suffix.lower() not in IMAGE_SUFFIXES or not path.exists() for path in image_paths)


def get_common_frame_rate(streams: list[CameraStream]) -> float | None:
    """Return the frame rate of the video streams, or None if there are none.

    Raise InputError if the rates differ, because frames with equal numbers must be simultaneous.
    """
    from snapsplat.capture.video import get_frame_rate

    rates = {stream.path: get_frame_rate(stream.path) for stream in streams if stream.frame_files is None}
    if not rates:
        return None
    slowest, fastest = min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)
    if rates[fastest] > rates[slowest] * (1 + FRAME_RATE_TOLERANCE):
        raise InputError(
            f"{slowest}: the frame rate is {rates[slowest]:.5g} fps, but {fastest.name} has {rates[fastest]:.5g} fps; "
            "convert the videos to one frame rate"
        )
    return rates[fastest]


def _find_search_directories_and_videos(source: Path, file_index: FileIndex) -> tuple[list[Path], list[Path]]:
    """Return the existing STREAM_DIRECTORY_NAMES of `source`, and the videos in them."""
    root = Path(os.path.abspath(source if os.path.isdir(source) else source.parent))  # noqa: PTH100, PTH112 (Path's can raise)
    directories = [directory for name in STREAM_DIRECTORY_NAMES if (directory := file_index.find_path(root, name))]
    videos = [video for directory in directories for video in file_index.list_files(directory, VIDEO_SUFFIXES)]
    return directories, videos


def _find_stream_path(
    image_path: Path, search_directories: list[Path], videos: list[Path], file_index: FileIndex
) -> Path | None:
    """Return the video or image directory of the camera whose entry in the camera file is `image_path`.

    In order of preference: `image_path` itself if it is not an image; a video named after the image or its parent;
    a directory named after the image; the image's parent. A directory must contain at least two images.
    """
    if image_path.exists() and image_path.suffix.lower() not in IMAGE_SUFFIXES:
        return image_path
    for stem in (image_path.stem, image_path.parent.name):
        if matching_videos := [video for video in videos if normalize_name(video.stem) == normalize_name(stem)]:
            return matching_videos[0]
    roots = (image_path.parent, *search_directories)
    candidates = [*(file_index.find_path(root, image_path.stem) for root in roots), image_path.parent]
    return next((path for path in candidates if path and len(file_index.list_directory_images(path)) > 1), None)


def _create_stream(view: View, path: Path, file_index: FileIndex) -> CameraStream:
    """Create the stream of the video or image directory `path`, with the calibration of `view`."""
    renamed_view = replace(view, name=path.stem if path.is_file() else path.name)
    if path.is_file():
        return CameraStream(replace(renamed_view, upright=False), path)
    # If the calibration image is one of the frames, it defines their name pattern, and its mask is not shared.
    is_calibration_frame = view.photo.parent == path
    shared_mask = None if is_calibration_frame and view.mask == file_index.find_mask(view.photo) else view.mask
    template = is_calibration_frame and FRAME_NAME_PATTERN.fullmatch(view.photo.stem)
    frame_files: dict[int, tuple[Path, Path | None]] = {}
    skipped_names = []
    for image_path in file_index.list_images(path):
        match = FRAME_NAME_PATTERN.fullmatch(image_path.stem)
        if not match or (template and _get_name_pattern(match, image_path) != _get_name_pattern(template, view.photo)):
            skipped_names.append(f"{path.name}/{image_path.name}")
            continue
        if (number := int(match[2])) in frame_files:
            raise InputError(
                f"{path}: {frame_files[number][0].name} and {image_path.name} are both frame {number}; "
                "move one of them out of the directory"
            )
        frame_files[number] = image_path, file_index.find_mask(image_path) or shared_mask
    return CameraStream(renamed_view, path, frame_files, skipped_names=tuple(skipped_names))


def _get_name_pattern(match: re.Match[str], image_path: Path) -> tuple[str, ...]:
    """Return the parts of a frame's file name around its number, ignoring case."""
    return tuple(map(normalize_name, (match[1], match[3], image_path.suffix)))
