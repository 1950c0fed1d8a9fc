"""Multi-view sequences: a directory per frame, or a rig with a stream per camera. Each frame is a separate capture."""

import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.system.file_index import format_name_list
from snapsplat.core.system.ranges import format_frames

# The readers are imported inside functions, so that importing this module does not load numpy.
if TYPE_CHECKING:
    from snapsplat.capture.rig import CameraStream
    from snapsplat.core.views import Capture

# In frames. Intervals start at frame 0, not at a job's first frame, so that results do not depend on the frame range.
KEYFRAME_INTERVAL = 8
MIN_CAMERA_COUNT = 2  # with an image, for a frame of a rig
NOT_A_SEQUENCE_MESSAGE = (
    "it has no numbered directories, such as frame_001, nor a camera file with a video or image sequence per camera"
)


@dataclass(frozen=True, eq=False)
class SequenceFrame:
    """The views of a sequence at one frame number."""

    number: int
    source: Path  # the frame's directory, or the rig's path
    streams: "Sequence[CameraStream]" = ()  # all cameras of the rig; empty if the frame has its own directory
    keyframe: "SequenceFrame | None" = None  # None if this frame is a keyframe

    def read_capture(self, views: Sequence[int | str] | None = None, progress: Progress = NULL_PROGRESS) -> "Capture":
        """Read this frame as a capture. `views` selects views by index or by name."""
        from snapsplat.capture.loader import read_capture
        from snapsplat.capture.selection import resolve_view_indices
        from snapsplat.core.views import Capture

        self.validate_cameras()
        if not self.streams:
            return read_capture(self.source, views=views, progress=progress)
        names = [stream.view.name for stream in self.streams]
        indices = range(len(names)) if views is None else resolve_view_indices(self.source, names, views)
        streams = [self.streams[index] for index in indices]
        rig_views = tuple(stream.get_view(self.number) for stream in streams if self.number in stream.frame_numbers)
        if absent_names := [stream.view.name for stream in streams if self.number not in stream.frame_numbers]:
            message = f"frame {self.number} has no image from {format_name_list(absent_names)}"
            if len(rig_views) < MIN_CAMERA_COUNT:
                raise InputError(f"{self.source}: {message}, so fewer than {MIN_CAMERA_COUNT} views remain")
            progress.note(f"{message}; it uses the other {len(rig_views)} cameras")
        return Capture(self.source, rig_views, self.streams[0].up)

    def read_keyframe_capture(
        self, views: Sequence[int | str] | None = None, progress: Progress = NULL_PROGRESS
    ) -> "Capture | None":
        """Read the capture of `keyframe`. Return None if there is none, and also warn if it is invalid."""
        if self.keyframe is None:
            return None
        try:
            return self.keyframe.read_capture(views)
        except InputError as error:
            progress.note(f"frame {self.number} is solved without its keyframe {self.keyframe.number}: {error}")
            return None

    def validate_cameras(self) -> None:
        """Raise InputError if reading this frame would require structure from motion."""
        from snapsplat.capture.loader import find_unposed_files

        if not self.streams and find_unposed_files(self.source):
            raise InputError(
                f"{self.source}: this frame has no cameras, and estimated poses would differ between frames; "
                "copy the rig's camera file into each frame's directory"
            )


@dataclass(frozen=True, eq=False)
class FrameSequence:
    """The frames of a moving scene. Indexing by frame number gives a SequenceFrame."""

    source: Path
    frame_directories: Mapping[int, Path]  # by ascending frame number; for a rig, every value is `source`
    streams: "Sequence[CameraStream]" = ()  # empty unless the sequence is a rig
    fps: float | None = None  # None unless a stream is a video

    def select_frames(
        self, requested_frames: Sequence[int] | None = None, progress: Progress = NULL_PROGRESS
    ) -> list[int]:
        """Return the numbers in `requested_frames` (default: all) that exist. Warn if some do not, raise if none do."""
        self._report_unused_images(requested_frames, progress)
        if requested_frames is None:
            return list(self.frame_directories)
        numbers = [number for number in self.frame_directories if number in requested_frames]
        if not numbers:
            raise InputError(
                f"{self.source}: there are no frames {format_frames(requested_frames)}; "
                f"it has {format_frames(self.frame_directories)}"
            )
        if len(numbers) < len(requested_frames):
            progress.note(
                f"of frames {format_frames(requested_frames)}, {self.source} has only {format_frames(numbers)}"
            )
        return numbers

    def __getitem__(self, number: int) -> SequenceFrame:
        """Return frame `number`. Its keyframe is the first existing frame of its KEYFRAME_INTERVAL."""
        directory = self.frame_directories[number]
        candidates = range(number - number % KEYFRAME_INTERVAL, number + 1)
        keyframe_number = next(candidate for candidate in candidates if candidate in self.frame_directories)
        keyframe = None if keyframe_number == number else self[keyframe_number]
        return SequenceFrame(number, directory, self.streams, keyframe)

    def _report_unused_images(self, requested_frames: Sequence[int] | None, progress: Progress) -> None:
        """Name the images of a rig that belong to no frame."""
        if skipped_names := [name for stream in self.streams for name in stream.skipped_names]:
            progress.note(f"skipped images that are not named as frames: {format_name_list(skipped_names)}")
        for stream in self.streams:
            numbers = sorted(number for number in stream.frame_numbers if number not in self.frame_directories)
            if numbers := [number for number in numbers if requested_frames is None or number in requested_frames]:
                progress.note(f"skipped frames {format_frames(numbers)}, which only {stream.view.name} has")


def find_sequence(source: Path) -> FrameSequence | None:
    """Return the sequence in `source`: a rig, or numbered directories with camera files. None if it is neither.

    Raise InputError if the camera file of `source` is invalid. That of a frame is reported when the frame is read.
    """
    from snapsplat.capture.readers.dispatch import AmbiguousCameraFileError, has_camera_file
    from snapsplat.capture.rig import find_camera_streams, get_common_frame_rate

    directories = _list_numbered_directories(source)
    has_frame_cameras = bool(directories) and has_camera_file(directories[0])
    try:
        streams = find_camera_streams(source)
    except AmbiguousCameraFileError:
        if not has_frame_cameras:
            raise
        return _create_directory_sequence(source, directories)  # the files beside the frames may be camera paths
    if streams:
        camera_counts = Counter(number for stream in streams for number in stream.frame_numbers)
        if len(streams) in camera_counts.values():  # otherwise, the cameras are numbered independently
            numbers = sorted(number for number, count in camera_counts.items() if count >= MIN_CAMERA_COUNT)
            return FrameSequence(source, dict.fromkeys(numbers, source), streams, get_common_frame_rate(streams))
        if camera_counts:
            raise InputError(
                f"{source}: the cameras have no frame number in common; use the same numbers for every camera's images"
            )
    if has_frame_cameras and not has_camera_file(source):
        return _create_directory_sequence(source, directories)
    return None


def find_sequence_for_outputs(source: Path, outputs: Sequence[str]) -> FrameSequence | None:
    """Return the sequence in `source` if all `outputs` contain the frame placeholder `#`, or None for a single capture.

    The placeholder decides, because numbered directories can also be cameras, dates or downscaled copies.
    Raise InputError if `source` and `outputs` contradict each other.
    """
    from snapsplat.capture.readers.dispatch import has_camera_file
    from snapsplat.capture.rig import is_video_only_rig

    directories = _list_numbered_directories(source)
    if all("#" in output for output in outputs):
        if sequence := find_sequence(source):
            return sequence
        if directories:
            return _create_directory_sequence(source, directories)
    elif len(directories) > 1 and has_camera_file(directories[0]) and not has_camera_file(source):
        raise InputError(
            f"{source}: the input has a directory per frame; put #### in each output's name, "
            f"or give one frame, such as {directories[0]}"
        )
    elif is_video_only_rig(source):
        raise InputError(f"{source}: the input has a video per camera; put #### in each output's name")
    if numbered_outputs := [output for output in outputs if "##" in output]:
        if directories and len(numbered_outputs) < len(outputs):
            raise InputError(f"{source}: only {numbered_outputs[0]} has # for the frame number; put it in every output")
        cause = NOT_A_SEQUENCE_MESSAGE if source.exists() else "it does not exist"
        raise InputError(f"{source}: the output {numbered_outputs[0]} requires a sequence, but {cause}")
    return None


def as_video_range(frames: Sequence[int] | None) -> range | None:
    """Return `frames` as the range of a single video from which views are selected. Raise InputError for a list."""
    if frames is None or isinstance(frames, range):
        return frames
    raise InputError(
        f"frames {format_frames(frames)}: a video takes one range, such as 10-200; use views for single frames"
    )


def _create_directory_sequence(source: Path, directories: Sequence[Path]) -> FrameSequence:
    """Index `directories` by the number that ends each name. The names must share a prefix and differ in number."""
    frame_directories: dict[int, Path] = {}
    for directory in directories:
        prefix, number = _split_trailing_number(directory)
        if number in frame_directories or prefix != _split_trailing_number(directories[0])[0]:
            raise InputError(
                f"{source}: {frame_directories.get(number, directories[0]).name} and {directory.name} are not two "
                "frames of one sequence; move one of them out of the directory"
            )
        frame_directories[number] = directory
    return FrameSequence(source, dict(sorted(frame_directories.items())))


def _list_numbered_directories(source: Path) -> list[Path]:
    """Return the visible subdirectories of `source` whose names end in a digit."""
    try:
        entries = sorted(source.iterdir())
    except OSError:
        return []  # `source` is a file, or is unreadable, which `read_capture` reports
    return [path for path in entries if path.name[-1] in string.digits and path.name[0] != "." and path.is_dir()]


def _split_trailing_number(directory: Path) -> tuple[str, int]:
    prefix = directory.name.rstrip(string.digits)
    return prefix, int(directory.name[len(prefix) :])
