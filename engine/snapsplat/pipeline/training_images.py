"""Random access to the training images of a dense capture, in bounded memory.

The optimizer visits the views in random order and caches only some. So the views that are slow to read (video frames,
and images far larger than the training size) are decoded once, in order, and kept as JPEGs in a temporary file.
"""

import io
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from snapsplat.capture.image_io import read_image_header
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.video_decoders import open_decoder_pool
from snapsplat.core.cameras import Camera
from snapsplat.core.progress import Progress
from snapsplat.core.views import LoadedImage, View
from snapsplat.ops.cpu.threads import parallel_map
from snapsplat.stereo.solve import Geometry

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool

JPEG_QUALITY = 97  # its loss is far below that of video compression
MIN_TRANSCODED_SIZE_RATIO = 1.5  # of an image's long side to the training size
BATCH_SIZE = 16  # images between two progress reports


class _TranscodedImage(NamedTuple):
    max_size: int  # the size that was requested, which a small image does not reach
    camera: Camera
    offset: int
    pixels_byte_count: int
    mask_byte_count: int


class TrainingImages:
    """Loads `views` with their cameras in the local coordinates of `geometry`."""

    def __init__(self, views: Sequence[View], geometry: Geometry) -> None:
        self.views, self._geometry = views, geometry
        self._long_sides = [max(read_image_header(view.photo, view.frame).size) for view in views]
        self.max_long_side = max(self._long_sides)
        self._transcoded: dict[int, _TranscodedImage] = {}
        self._file, self._file_lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def transcode_images(self, max_size: int, progress: Progress) -> None:
        """Prepare the views that are slow to read for `load_image` calls of up to `max_size` pixels."""
        views = self.views
        indices = [i for i in range(len(views)) if i not in self._transcoded or self._transcoded[i].max_size < max_size]
        frame_indices = sorted((i for i in indices if views[i].frame is not None), key=self._get_frame_position)
        min_size = MIN_TRANSCODED_SIZE_RATIO * max_size
        image_indices = [i for i in indices if views[i].frame is None and self._long_sides[i] >= min_size]
        for index in indices:
            self._transcoded.pop(index, None)
        total = len(frame_indices) + len(image_indices)
        with open_decoder_pool(views) as decoders:
            for done, index in enumerate(frame_indices):
                progress.step("Reading images", done, total)
                self._transcode_image(index, max_size, decoders)
        for batch_index, batch in enumerate(batched(image_indices, BATCH_SIZE)):  # noqa: B911 (no `strict` in 3.12)
            progress.step("Reading images", len(frame_indices) + batch_index * BATCH_SIZE, total)
            parallel_map(lambda index: self._transcode_image(index, max_size, None), batch)

    def load_image(self, index: int, max_size: int) -> LoadedImage:
        """Return view `index` with at most `max_size` pixels per side. This method is thread-safe."""
        entry = self._transcoded.get(index)
        if entry is None or entry.max_size < max_size:
            image = load_image(self.views[index], max_size)
        else:
            image = self._read_transcoded_image(self.views[index].name, entry, max_size)
        return replace(image, camera=self._geometry.to_local_camera(image.camera))

    def _get_frame_position(self, index: int) -> tuple[str, int]:
        return str(self.views[index].photo), self.views[index].frame or 0

    def _transcode_image(self, index: int, max_size: int, decoders: "DecoderPool | None") -> None:
        image, buffer = load_image(self.views[index], max_size, decoders), io.BytesIO()
        Image.fromarray(image.pixels).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        mask_bytes = b"" if image.mask is None else Image.fromarray(image.mask).tobytes()
        with self._file_lock:
            offset = self._file.seek(0, io.SEEK_END)
            self._file.write(buffer.getvalue() + mask_bytes)
        self._transcoded[index] = _TranscodedImage(max_size, image.camera, offset, buffer.tell(), len(mask_bytes))

    def _read_transcoded_image(self, name: str, entry: _TranscodedImage, max_size: int) -> LoadedImage:
        with self._file_lock:
            self._file.seek(entry.offset)
            jpeg, mask_bytes = self._file.read(entry.pixels_byte_count), self._file.read(entry.mask_byte_count)
        image, camera = Image.open(io.BytesIO(jpeg), formats=["JPEG"]), entry.camera.limit_size(max_size)
        size, mask = (camera.width, camera.height), None
        if mask_bytes:
            mask_image = Image.frombytes("1", image.size, mask_bytes).convert("L")
            mask = np.asarray(mask_image.resize(size, Image.Resampling.BILINEAR)) >= 128
        return LoadedImage(name, camera, np.asarray(image.resize(size, Image.Resampling.LANCZOS)), mask)
