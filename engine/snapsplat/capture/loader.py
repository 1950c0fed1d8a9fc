"""Loading of a capture from a camera file, a project directory, a directory of images or a video.

Camera files need only numpy: the modules that decode pixels are imported on first use.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from snapsplat.capture.file_usage import (
    describe_unusable_images,
    drop_missing_images,
    report_images_without_cameras,
    report_unmatched_masks,
    report_unused_images,
)
from snapsplat.capture.readers.dispatch import list_candidates, read_camera_file
from snapsplat.capture.selection import resolve_view_indices
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import MAX_VIEWS
from snapsplat.core.system.file_index import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileIndex, format_name_list
from snapsplat.core.views import Capture, View


def read_capture(
    path: Path | str,
    *,
    views: Sequence[int | str] | None = None,
    frames: range | None = None,
    limit: int | None = MAX_VIEWS,
    progress: Progress = NULL_PROGRESS,
) -> Capture:
    """Read a camera file, a project directory, a directory of images or a video.

    Without a camera file, structure from motion estimates the cameras. `views` selects views by index (from 0) or
    by name; in a video, by frame index. Without `views`, a camera file with more than `limit` views raises
    InputError. `frames` is the range of a video from which views are selected.
    """
    path, file_index = _resolve_input_path(path), FileIndex()
    capture = _load_camera_file(path, file_index, progress, report_unused=views is None)
    image_paths = file_index.list_images(path) if capture is None and path.is_dir() else []
    if capture is None and not image_paths:
        return _solve_video(_find_video(path, file_index), views, frames, progress)
    if frames is not None:
        raise InputError(f"{path}: frames can be selected only from a video; select views instead")
    if capture is None:
        report_unused_images(path, image_paths, file_index, progress)
        report_unmatched_masks(image_paths, file_index, progress)
        if views is not None:
            names = _create_unique_names(image_paths)
            image_paths = [image_paths[index] for index in resolve_view_indices(path, names, views)]
        return _solve_images(path, image_paths, file_index, progress)
    all_views = capture.views if views is not None else drop_missing_images(capture.views, progress)
    if not any(view.mask for view in all_views):
        report_unmatched_masks([view.photo for view in all_views], file_index, progress)
    indices: Sequence[int] = range(len(all_views))
    if views is not None:
        indices = resolve_view_indices(capture.source, [view.name for view in all_views], views)
    elif limit is not None and len(all_views) > limit:
        raise InputError(f"{capture.source}: {len(all_views)} views exceed the limit of {limit}; select fewer views")
    selected_views = [all_views[index] for index in indices]
    return replace(capture, views=_resolve_masks_and_orientations(selected_views, all_views, file_index))


def read_cameras(path: Path | str, progress: Progress = NULL_PROGRESS) -> Capture:
    """Read all views of a camera file or a project directory. No poses are estimated, and the images need not exist."""
    path, file_index = _resolve_input_path(path), FileIndex()
    capture = _load_camera_file(path, file_index, progress, report_unused=False)
    if capture is None:
        raise InputError(f"{path}: no cameras were found; `snapsplat cameras` estimates them from images or a video")
    return replace(capture, views=_resolve_masks_and_orientations(capture.views, capture.views, file_index))


def solve_image_poses(image_paths: Sequence[Path | str], *, progress: Progress = NULL_PROGRESS) -> Capture:
    """Estimate the cameras of `image_paths`, ignoring camera files and other images in their directories."""
    paths = list(dict.fromkeys(map(_resolve_input_path, image_paths)))
    if not paths:
        raise InputError("no images were given")
    return _solve_images(paths[0].parent, paths, FileIndex(), progress)


def find_unposed_files(path: Path | str) -> list[Path]:
    """Return the images, or the one video, on which `read_capture(path)` would run structure from motion, if any."""
    with suppress(InputError):  # `read_capture` reports invalid input
        path, file_index = _resolve_input_path(path), FileIndex()
        if path.is_file():
            return [path] if path.suffix.lower() in VIDEO_SUFFIXES else []
        if not list_candidates(path, file_index):
            return file_index.list_images(path) or [_find_video(path, file_index)]
    return []


def _resolve_input_path(path: Path | str) -> Path:
    """Check that `path` is readable and make it absolute, because the working directory may change later."""
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would leave the directory of a symlink
    if not os.path.exists(absolute_path):  # noqa: PTH110 - Path.exists() raises without search permission
        raise InputError(f"{path}: no such file or directory")
    if not os.access(absolute_path, os.R_OK):
        raise InputError(f"{path}: permission denied")
    return absolute_path


def _load_camera_file(path: Path, file_index: FileIndex, progress: Progress, report_unused: bool) -> Capture | None:
    """Read the camera file at or in `path`, and give its views unique names. Return None if there is none."""
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path}: one image is not enough; give the directory that contains the images")
    if path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES:
        return None
    if (result := read_camera_file(path, file_index, progress)) is None:
        return None
    source, camera_file = result
    if report_unused:
        report_images_without_cameras(source, camera_file, file_index, progress)
    names = _create_unique_names([view.photo for view in camera_file.views])
    named_views = tuple(replace(view, name=name) for view, name in zip(camera_file.views, names, strict=True))
    return Capture(source, named_views, camera_file.up)


def _resolve_masks_and_orientations(
    views: Sequence[View], all_views: Sequence[View], file_index: FileIndex
) -> tuple[View, ...]:
    """Set the `mask` and `upright` fields of `views`, a selection of `all_views`, from the files on disk."""
    views = [replace(view, mask=view.mask or file_index.find_mask(view.photo)) for view in views]
    if find_spec("PIL") is None:  # `load_image` still infers each image's orientation from its own aspect ratio
        return tuple(views)
    from snapsplat.capture.image_io import resolve_orientations

    return resolve_orientations(views, all_views)


def _create_unique_names(image_paths: Sequence[Path]) -> list[str]:
    """Name each view after its file. Add the directory if file names collide, and a counter if they still do."""
    names = [path.name for path in image_paths]
    if len(set(names)) < len(set(image_paths)):
        names = [f"{path.parent.name}/{path.name}" for path in image_paths]
    name_counts: Counter[str] = Counter()
    for index, name in enumerate(names):
        name_counts[name] += 1
        names[index] = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
    return names


def _find_video(path: Path, file_index: FileIndex) -> Path:
    """Return `path` if it is a file, and otherwise the only video in that directory."""
    videos = file_index.list_files(path, VIDEO_SUFFIXES) if path.is_dir() else [path]
    if not videos:
        cause = "contains no cameras, no video and no JPEG, PNG, TIFF, WebP, HEIC, AVIF or EXR images"
        raise InputError(f"{path}: {describe_unusable_images(path, file_index) or cause}")
    if len(videos) > 1:
        names = format_name_list(video.name for video in videos)
        raise InputError(f"{path}: contains several videos ({names}); give one of them")
    return videos[0]


def _solve_images(source: Path, image_paths: Sequence[Path], file_index: FileIndex, progress: Progress) -> Capture:
    """Run structure from motion on `image_paths`."""
    from snapsplat.capture.sfm.solve import UnposedImage, solve_poses

    names = _create_unique_names(image_paths)
    images = [
        UnposedImage(name, path, file_index.find_mask(path)) for name, path in zip(names, image_paths, strict=True)
    ]
    return solve_poses(source, images, progress)


def _solve_video(path: Path, views: Sequence[int | str] | None, frames: range | None, progress: Progress) -> Capture:
    """Run structure from motion on the frames in `views`, or on frames that are selected from the range `frames`."""
    from snapsplat.capture.frame_selection import check_duration, select_frames
    from snapsplat.capture.sfm.solve import UnposedImage, solve_poses
    from snapsplat.capture.video import format_frame_name, get_frame_count

    if views is None and frames is None:
        check_duration(path, None)  # before the frames are counted, which reads the whole file
    names = [format_frame_name(path, index) for index in range(get_frame_count(path))]
    if views is not None and frames is not None:
        raise InputError(f"{path}: select either views or a range of frames, not both")
    if views is not None:
        frame_indices = resolve_view_indices(path, names, views)
    else:
        frames = range(len(names)) if frames is None else frames
        if not frames or frames.step < 0 or frames[0] < 0 or frames[-1] >= len(names):
            raise InputError(f"{path}: frames must be an ascending range between 0 and {len(names) - 1}")
        check_duration(path, frames)
        frame_indices = select_frames(path, frames, progress)
        progress.inform(f"Using {len(frame_indices)} of the {len(frames)} frames, selected by sharpness and motion.")
    images = [UnposedImage(names[index], path, frame_index=index) for index in frame_indices]
    return solve_poses(path, images, progress)
