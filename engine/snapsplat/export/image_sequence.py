"""Write rendered frames as numbered PNG files or as an MP4 video."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.system.atomic_write import write_atomically

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

X264_CRF = 16  # constant rate factor; 18 or less is visually lossless
COLOR_BT709, TRANSFER_SRGB, RANGE_LIMITED = 1, 13, 1  # FFmpeg's enum values
MAX_PNG_THREADS = 4  # each encodes about 16 frames of 1920 x 1080 per second


def get_frame_path(directory: Path, frame_number: int) -> Path:
    return directory / f"{frame_number:04d}.png"


def write_png(path: Path, pixels: "NDArray[np.uint8]") -> None:
    """Write the height x width x RGB `pixels` atomically."""
    import cv2  # twice as fast as Pillow's lowest compression level

    with write_atomically(path) as temp_path:
        temp_path.write_bytes(cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].data)


@contextmanager
def open_png_writer() -> Iterator[Callable[[Path, "NDArray[np.uint8]"], None]]:
    """Yield an asynchronous `write_png`. A write error is raised by a later call, or when the context exits."""
    thread_count = min(MAX_PNG_THREADS, os.cpu_count() or 1)
    pending_writes: deque[Future[None]] = deque()

    def submit_write(path: Path, pixels: "NDArray[np.uint8]") -> None:
        if len(pending_writes) == thread_count:
            pending_writes.popleft().result()
        pending_writes.append(pool.submit(write_png, path, pixels))

    with ThreadPoolExecutor(thread_count) as pool:
        yield submit_write
    for future in pending_writes:
        future.result()


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[["NDArray[np.uint8]"], None]]:
    """Yield a function that appends an RGB frame. H.264 needs even dimensions, so an odd row or column is cropped."""
    import av
    import numpy as np

    with write_atomically(path) as temp_path, temp_path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), {"crf": str(X264_CRF), "preset": "fast"}
        )
        codec = stream.codec_context
        codec.thread_type = "FRAME"  # encodes while the next frame renders
        codec.colorspace, codec.color_primaries = COLOR_BT709, COLOR_BT709
        codec.color_trc, codec.color_range = TRANSFER_SRGB, RANGE_LIMITED

        def append_frame(pixels: "NDArray[np.uint8]") -> None:
            height, width = (side // 2 * 2 for side in pixels.shape[:2])
            if not codec.is_open:
                codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[:height, :width]), "rgb24")
            container.mux(
                stream.encode(frame.reformat(format="yuv420p", dst_colorspace="itu709", dst_color_range="MPEG"))
            )

        yield append_frame
        container.mux(stream.encode())
