"""Random access to a video's frames, rotated for display and in sRGB. No frames are extracted to temporary files.

Frames are numbered as in Blender: frame n is the image on screen at n / fps seconds. At a variable frame rate, a
stored frame may therefore have several frame indices, or none.
"""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation
from numpy.typing import NDArray
from PIL import Image

from snapsplat.capture import color
from snapsplat.core.errors import InputError
from snapsplat.core.settings import DEFAULT_FPS
from snapsplat.core.system.atomic_write import write_atomically

SCALING_FLAGS = Interpolation.LANCZOS | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
METADATA_CACHE_SIZE = 256  # videos; a rig has one per camera
JPEG_QUALITY = 97  # its loss is far below that of video compression
MAX_SKIPPED_FRAME_COUNT = 60  # a seek decodes about as many frames, from the preceding keyframe

type FrameIterator = Generator[tuple[int, av.VideoFrame]]  # yields the frame index and the frame


class VideoMetadata(NamedTuple):
    timestamps: list[int]  # of each stored frame, in presentation order
    stored_indices: list[int]  # per frame: the index into `timestamps`
    size: tuple[int, int]  # after display rotation, in square pixels
    fps: float


class DecoderPool:
    """One open decoder per video, positioned after the last frame read, so that ascending reads rarely seek.

    Threads may share a pool. It is a context manager, and remains usable after `close`.
    """

    def __init__(self) -> None:
        self._idle_decoders: dict[Path, tuple[int, FrameIterator]] = {}  # with the index of the next frame

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close all idle decoders and their files."""
        while self._idle_decoders:
            _, (_, decoder) = self._idle_decoders.popitem()
            decoder.close()

    @contextmanager
    def acquire_decoder(self, path: Path, frame_index: int) -> Iterator[FrameIterator]:
        """Yield a decoder of `path` that is positioned at `frame_index`. The caller must read exactly one frame."""
        next_index, decoder = self._idle_decoders.pop(path, (None, None))
        if decoder is None or next_index is None or not 0 <= frame_index - next_index <= MAX_SKIPPED_FRAME_COUNT:
            if decoder is not None:
                decoder.close()
            next_index, decoder = frame_index, decode_frames(path, range(frame_index, get_frame_count(path)))
        try:
            for _ in range(frame_index - next_index):
                next(decoder, None)
            yield decoder
        except BaseException:
            decoder.close()
            raise
        self._idle_decoders[path] = frame_index + 1, decoder


def get_frame_rate(path: Path) -> float:
    return _get_metadata(path).fps


def get_frame_count(path: Path) -> int:
    return len(_get_metadata(path).stored_indices)


def read_duration(path: Path) -> float:
    """Return the duration in seconds, from the container's header if it has one. That reads no packets."""
    with _open_video(path) as container:
        duration = container.duration
    return duration / av.time_base if duration else get_frame_count(path) / get_frame_rate(path)


def format_frame_name(path: Path, frame_index: int) -> str:
    return f"{path.stem}_{frame_index:06d}"


def find_frame_index(path: Path, stored_index: int) -> int:
    """Return the first frame that shows the stored frame `stored_index`, or the next frame if none does."""
    return bisect_left(_get_metadata(path).stored_indices, stored_index)


def get_frame_size(path: Path) -> tuple[int, int]:
    """Return the width and height after display rotation, in square pixels."""
    return _get_metadata(path).size


def read_frame(
    path: Path, frame_index: int, size: tuple[int, int], decoders: DecoderPool | None = None
) -> NDArray[np.uint8]:
    """Return frame `frame_index` (from 0) as sRGB pixels of `size` (width, height), after display rotation.

    Without `decoders`, each call opens the video and seeks.
    """
    with (
        decoders.acquire_decoder(path, frame_index)
        if decoders is not None and frame_index < get_frame_count(path)
        else closing(decode_frames(path, range(frame_index, frame_index + 1)))
    ) as decoder:
        decoded_index, frame = next(decoder, (None, None))
        if frame is None or decoded_index != frame_index:
            raise InputError(f"{path}: there is no frame {frame_index}; the video is shorter than that, or corrupt")
        return _convert_frame_to_srgb(frame, size)


def save_frame_as_jpeg(path: Path, frame_index: int, output_path: Path, decoders: DecoderPool | None = None) -> None:
    """Save frame `frame_index` of the video `path` at full size."""
    image = Image.fromarray(read_frame(path, frame_index, get_frame_size(path), decoders))
    buffer = io.BytesIO()  # Pillow's JPEG encoder ignores a short write to a file
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    with write_atomically(output_path) as temp_path:
        temp_path.write_bytes(buffer.getvalue())


def decode_frames(path: Path, frame_indices: range) -> FrameIterator:
    """Yield each of the ascending `frame_indices` with its frame, without rotation or color conversion."""
    metadata = _get_metadata(path)
    timestamps, stored_indices = metadata.timestamps, metadata.stored_indices
    if not 0 <= frame_indices[0] < len(stored_indices):
        return
    first_stored_index = stored_indices[frame_indices[0]]
    with _open_video(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        if container.format.name == "avi":  # AVI stores no presentation timestamps, so frames are counted from 0
            indexed_frames = zip(range(frame_indices[-1] + 1), container.decode(stream), strict=False)
            yield from ((index, frame) for index, frame in indexed_frames if index in frame_indices)
            return
        # Some containers seek by decoding timestamp and overshoot the requested frame. Retry from an earlier frame.
        for seek_index in (first_stored_index, max(0, first_stored_index - 16), 0):
            container.seek(timestamps[seek_index], stream=stream)
            is_first_frame = True
            for frame in container.decode(stream):
                stored_index = bisect_left(timestamps, frame.pts or 0)
                if is_first_frame and seek_index and stored_index > first_stored_index:
                    break
                is_first_frame = False
                indices = range(bisect_left(stored_indices, stored_index), bisect_right(stored_indices, stored_index))
                yield from ((index, frame) for index in indices if index in frame_indices)
                if indices.stop > frame_indices[-1]:
                    return
            if not is_first_frame:
                return


def _convert_frame_to_srgb(frame: av.VideoFrame, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Apply the display rotation of `frame`, resize it to `size` and convert it to 8-bit sRGB."""
    quarter_turns = _get_quarter_turns(frame)
    width, height = size[::-1] if quarter_turns % 2 else size
    code_points = int(frame.color_primaries), int(frame.color_trc)
    needs_conversion = color.is_wide_gamut_or_hdr(*code_points)
    pixel_format = "rgb48le" if needs_conversion else "rgb24"
    pixels = frame.to_ndarray(width=width, height=height, format=pixel_format, interpolation=SCALING_FLAGS)
    srgb = color.signal_to_srgb(np.asarray(pixels, np.uint16), *code_points) if needs_conversion else pixels
    return np.ascontiguousarray(np.rot90(srgb, quarter_turns), np.uint8)


def _get_quarter_turns(frame: av.VideoFrame) -> int:
    """Return the display rotation of `frame` as a number of counterclockwise 90-degree rotations, 0 to 3."""
    return round(frame.rotation / 90) % 4


@contextmanager
def _open_video(path: Path) -> Iterator[InputContainer]:
    """Open the container `path`, and convert FFmpeg and file system errors to InputError."""
    try:
        # Pass a file object, because FFmpeg parses a colon in a path as a protocol prefix.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise InputError(f"{path}: the file has no video stream")
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: the video is truncated, corrupt or unreadable ({error.strerror})") from error


def _get_metadata(path: Path) -> VideoMetadata:
    file_stat = path.stat()
    return _read_metadata(path, file_stat.st_mtime_ns, file_stat.st_size)


@lru_cache(maxsize=METADATA_CACHE_SIZE)
def _read_metadata(path: Path, mtime_ns: int, size_bytes: int) -> VideoMetadata:
    """Demux all packets and decode the first frame. `mtime_ns` and `size_bytes` only extend the cache key."""
    with _open_video(path) as container:
        packets = (packet for packet in container.demux(video=0) if packet.size and not packet.is_discard)
        packet_timestamps = (packet.dts if packet.pts is None else packet.pts for packet in packets)
        timestamps = sorted(timestamp for timestamp in packet_timestamps if timestamp is not None)
    with _open_video(path) as container:
        frame = next(container.decode(video=0), None)
        if frame is None or not timestamps:
            raise InputError(f"{path}: the video has no decodable frames")
        stream = container.streams.video[0]
        size = round(frame.width * (stream.sample_aspect_ratio or 1)), frame.height
        fps = float(stream.guessed_rate or DEFAULT_FPS)
        stored_indices = list(range(len(timestamps)))
        if container.format.name != "avi" and stream.time_base:
            stored_indices = _resample_timestamps(timestamps, float(1 / (fps * stream.time_base)), stream.duration)
        size = size[::-1] if _get_quarter_turns(frame) % 2 else size
        return VideoMetadata(timestamps, stored_indices, size, fps)


def _resample_timestamps(timestamps: list[int], frame_duration: float, stream_duration: int | None) -> list[int]:
    """Return the index of the last of `timestamps` at or before each multiple of `frame_duration` from the first."""
    offsets = np.subtract(timestamps, timestamps[0])
    if abs(offsets - np.arange(len(offsets)) * frame_duration).max() < min(
        1, frame_duration / 2
    ):  # a constant rate, rounded
        return list(range(len(offsets)))
    frame_count = max(1, int((stream_duration or offsets[-1] + frame_duration) / frame_duration + 0.5))
    frame_times = np.floor(np.arange(frame_count) * frame_duration + 0.5)
    return (np.searchsorted(offsets, frame_times, side="right") - 1).tolist()
