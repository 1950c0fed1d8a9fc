"""Novel views of a static scene or a sequence along a camera path: `snapsplat views`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.loader import read_cameras, read_capture
from snapsplat.capture.orientation import get_upright_camera
from snapsplat.capture.prior_paths import resolve_frame_prior, validate_prior
from snapsplat.capture.sequences import FrameSequence, as_video_range, find_sequence
from snapsplat.core.camera_path import interpolate_camera, select_waypoint_indices
from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import DEFAULT_FPS, DEFAULT_PATH_FRAME_COUNT, Settings
from snapsplat.core.system.file_index import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from snapsplat.core.system.output_validation import check_outputs_differ_from_inputs, check_writable, list_capture_files
from snapsplat.core.views import Capture
from snapsplat.export.image_sequence import get_frame_path, open_png_writer, open_video_writer
from snapsplat.pipeline.job import read_frame_job, solve_frame
from snapsplat.pipeline.sequence_solver import SequenceSolver
from snapsplat.pipeline.validation import validate_inputs, validate_weights
from snapsplat.pipeline.view_selection import select_keyframes

if TYPE_CHECKING:
    from snapsplat.splat_sap.gaussian_plane.renderer import PlaneRenderer

DEFAULT_PATH_LONG_SIDE_PX = 1920  # the size limit on the default camera path, unless `size` is given
MAX_OUTPUT_PIXELS = 8192 * 4608
MIN_OUTPUT_SIDE_PX = 16
MAX_PATH_LENGTH = 100_000  # images: about an hour of video

type FrameErrorCallback = Callable[[int, InputError], None]


class Film:
    """The images along a camera path. Each is rendered on demand, in any order.

    A static scene, or the frame `freeze` of a sequence, has one image per camera, numbered from 0. A sequence has one
    image per frame, with the frame's number, unless `timeline` maps image numbers to frame numbers. Without `cameras`,
    the path crosses the rig in `length` images. Of `settings`, only resolution, prior, weights and device apply.
    """

    def __init__(
        self,
        input: Path | str | Capture,
        cameras: Path | str | Sequence[Camera] | None = None,
        *,
        views: Sequence[int | str] | None = None,
        frames: Sequence[int] | None = None,
        freeze: int | None = None,
        timeline: Mapping[int, int] | None = None,
        size: int | None = None,
        length: int | None = None,
        progress: Progress = NULL_PROGRESS,
        **settings: Any,
    ) -> None:
        self._settings, self._views, self._progress = replace(Settings(**settings), holdout=None), views, progress
        self._max_long_side = size or (None if cameras else DEFAULT_PATH_LONG_SIDE_PX)
        self._solver = SequenceSolver()
        self._cached_renderer: tuple[int, PlaneRenderer] | None = None  # with the frame number that it shows
        validate_weights(self._settings.weights)
        if length is not None and (cameras is not None or not 2 <= length <= MAX_PATH_LENGTH):
            raise InputError(
                f"length={length} is invalid: it must be from 2 to {MAX_PATH_LENGTH:,}, "
                "and applies only if no cameras are given",
                parameter="length",
            )
        self._camera_path_files: list[Path] = []
        if isinstance(cameras, Path | str):
            path_capture = read_cameras(cameras, progress)
            self._camera_path_files = list_capture_files(path_capture)
            cameras = [get_upright_camera(view) for view in path_capture.views]
        self._path_cameras = [self._apply_size_limits(camera) for camera in cameras or ()]

        self._sequence = sequence = None if isinstance(input, Capture) else find_sequence(Path(input))
        if freeze is not None and (sequence is None or frames is not None):
            raise InputError(
                f"freeze={freeze} needs a sequence as input, and cannot be combined with frames", parameter="freeze"
            )
        if sequence is None:
            validate_prior(self._settings.prior, ())  # fail before structure from motion
            self._first_capture = (
                input
                if isinstance(input, Capture)
                else read_capture(input, views=views, frames=as_video_range(frames), progress=progress)
            )
        else:
            resolve_frame_prior(self._settings.prior, 0)  # a prior without #### would fail every frame
            # Independent of `frames`, so that all chunks of a sequence use the same default path.
            self._first_capture = _read_first_valid_capture(sequence, views)

        # `path_numbers` are the image numbers of the whole path, of which `frames` may select only some.
        if timeline is None and sequence and freeze is None:
            timeline = {frame_number: frame_number for frame_number in sequence.select_frames(frames, progress)}
            path_numbers = list(timeline if len(self._path_cameras) == len(timeline) else sequence.frame_directories)
            self._path_length = length or max(2, min(len(path_numbers), DEFAULT_PATH_FRAME_COUNT))
        else:
            self._path_length = length or DEFAULT_PATH_FRAME_COUNT
            timeline = timeline or dict.fromkeys(range(len(self._path_cameras) or self._path_length), freeze or 0)
            path_numbers = list(timeline)
            if sequence and (missing_frames := set(timeline.values()) - sequence.frame_directories.keys()):
                sequence.select_frames(sorted(missing_frames))  # raises, and lists the available frames
        if len(self._path_cameras) not in (0, 1, len(path_numbers)):
            raise InputError(
                f"the path has {len(self._path_cameras)} cameras for {len(timeline)} frames; "
                "give one camera or one per frame, or set freeze",
                parameter="cameras",
            )
        self.numbers, self.fps = list(timeline), (sequence and sequence.fps) or DEFAULT_FPS
        self._timeline = timeline
        self._path_indices = {number: index for index, number in enumerate(path_numbers)}

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        return map(self.picture, self.numbers)

    def picture(self, number: int) -> NDArray[np.uint8]:
        """Render image `number`, which is one of `numbers`. Return height x width x RGB."""
        from snapsplat.splat_sap.gaussian_plane.renderer import create_plane_renderer

        camera, frame_number = self.get_camera(number), self._timeline[number] if self._sequence else 0
        if self._cached_renderer is None or self._cached_renderer[0] != frame_number:
            network = self._cached_renderer[1].network if self._cached_renderer else None
            self._cached_renderer = None  # free the previous frame before solving the next
            source = self._sequence[frame_number] if self._sequence else self._first_capture
            job = read_frame_job(source, self._views, self._settings, self._progress)
            geometry = solve_frame(job, self._solver, self._progress)
            renderer = create_plane_renderer(geometry, self._settings, network, self._progress)
            self._cached_renderer = frame_number, renderer
        return self._cached_renderer[1].render_uint8(camera)

    def get_camera(self, number: int) -> Camera:
        """Return the camera of image `number`. The default path follows the rig if the rig moves between frames."""
        index = self._path_indices[number]
        if self._path_cameras:
            return self._path_cameras[index % len(self._path_cameras)]
        rig_views = self._sequence[self._timeline[number]].read_capture(self._views).views if self._sequence else ()
        if len(rig_views) != len(self._first_capture.views):
            rig_views = self._first_capture.views
        waypoints = [get_upright_camera(rig_views[view_index]) for view_index in self._waypoint_indices]
        return self._apply_size_limits(interpolate_camera(waypoints, index / (self._path_length - 1)))

    def write(self, output: Path | str, fps: float | None = None, failed: FrameErrorCallback | None = None) -> None:
        """Write all images to an MP4 file or a directory of PNGs.

        For a directory, `failed(number, error)` is called for each invalid frame, and the other frames are written.
        """
        output, fps = Path(output), self.fps if fps is None else fps
        if not 0.01 <= fps <= 1000:
            raise InputError(f"fps must be from 0.01 to 1000, not {fps}", parameter="fps")
        if output.suffix.lower() == ".mp4":
            self._validate_video_output(output)
            with self._solver, open_video_writer(output, fps) as append_frame:
                for _, pixels in self._render_images(None):
                    append_frame(pixels)
        else:
            self._validate_directory_output(output)
            with self._solver, open_png_writer() as write_image:
                for number, pixels in self._render_images(failed):
                    write_image(get_frame_path(output, number), pixels)

    def _render_images(self, error_callback: FrameErrorCallback | None) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        for index, number in enumerate(self.numbers):
            self._progress.step("Rendering", index, len(self.numbers))
            try:
                yield number, self.picture(number)
            except InputError as error:
                if error_callback is None or len(set(self._timeline.values())) == 1:  # one frame fails every image
                    raise
                error_callback(number, error)

    def _validate_video_output(self, path: Path) -> None:
        if len({(camera.width, camera.height) for camera in self._path_cameras}) > 1:
            raise InputError(f"{path}: the path's cameras differ in size, but a video has one; write to a directory")
        self._validate_output_paths([path])
        if self._sequence:  # one invalid frame would discard the whole video
            for frame_number in dict.fromkeys(self._timeline.values()):
                capture = self._sequence[frame_number].read_capture(self._views)
                validate_inputs(capture, resolve_frame_prior(self._settings.prior, frame_number))

    def _validate_directory_output(self, directory: Path) -> None:
        if directory.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES, ".gif") or "##" in directory.name:
            raise InputError(f"{directory}: the output must be an .mp4 file, or a directory for numbered PNGs")
        self._validate_output_paths([get_frame_path(directory, number) for number in self.numbers])

    def _validate_output_paths(self, paths: Sequence[Path]) -> None:
        for path in paths:
            check_writable(path)
        check_outputs_differ_from_inputs(paths, self._list_input_files())

    @cached_property
    def _waypoint_indices(self) -> list[int]:
        views, keyframes = self._first_capture.views, select_keyframes(self._first_capture).views
        return [views.index(keyframes[i]) for i in select_waypoint_indices(list(map(get_upright_camera, keyframes)))]

    def _list_input_files(self) -> Iterator[Path]:
        """Yield the files that no output may overwrite, including those of a sequence's unselected frames."""
        yield from self._camera_path_files
        if self._sequence is None:
            yield from validate_inputs(self._first_capture, self._settings.prior)
            return
        for frame_number in self._sequence.frame_directories:
            with suppress(InputError):
                capture = self._sequence[frame_number].read_capture()
                yield from list_capture_files(capture)
                yield from validate_prior(resolve_frame_prior(self._settings.prior, frame_number), capture.views)

    def _apply_size_limits(self, camera: Camera) -> Camera:
        """Downscale `camera` to the requested size. Raise InputError if the result is too large or too small."""
        camera = camera.limit_size(self._max_long_side) if self._max_long_side else camera
        if camera.width * camera.height > MAX_OUTPUT_PIXELS or min(camera.width, camera.height) < MIN_OUTPUT_SIDE_PX:
            raise InputError(
                f"cannot render an image of {camera.width} x {camera.height}; set size so that it has at least "
                f"{MIN_OUTPUT_SIDE_PX} pixels per side and at most {MAX_OUTPUT_PIXELS // 10**6} megapixels",
                parameter="size",
            )
        return camera


def _read_first_valid_capture(sequence: FrameSequence, views: Sequence[int | str] | None) -> Capture:
    """Return the capture of the first readable frame. If there is none, raise the first frame's error."""
    errors = []
    for frame_number in sequence.frame_directories:
        try:
            return sequence[frame_number].read_capture(views)
        except InputError as error:
            errors.append(error)
    raise errors[0]
