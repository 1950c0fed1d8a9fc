"""The images of a dense capture as kernel targets, behind a cache that is bounded in bytes."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
import torch
from jaxtyping import UInt8
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.core.views import LoadedImage
from snapsplat.fusion.free_space import compute_match_confidence
from snapsplat.ops.posed_image import DepthView
from snapsplat.optimize.dense.loss import (
    COLOR_LABEL,
    DEPTH_LABELS_PER_OCTAVE,
    FIRST_DEPTH_LABEL,
    MASKED_LABEL,
    OUTSIDE_LABEL,
    WINDOW_AREA,
    WINDOW_SIZE,
)

CACHE_BYTES = 1 << 30
MIN_DEPTH_CONFIDENCE = 0.5  # the match confidence from which a stereo depth regularizes the optimization


class Target(NamedTuple):
    camera: Camera
    windows: UInt8[Tensor, "rows columns 4 64"]  # `optimize.dense.loss` describes the layout


class TrainingSet:
    """`load_image(index, max_size)` must be thread-safe. `keyframes` holds the depth maps of some view indices."""

    def __init__(
        self,
        view_count: int,
        load_image: Callable[[int, int], LoadedImage],
        keyframes: Mapping[int, DepthView],
        near_plane: float,
        device: torch.device,
    ) -> None:
        self.view_count, self.keyframes, self.near_plane, self.device = view_count, keyframes, near_plane, device
        self._load_image = load_image
        self._depth_labels = {index: _encode_depth(view, near_plane) for index, view in keyframes.items()}
        self._loader = ThreadPoolExecutor(torch.get_num_threads(), "snapsplat-images")
        self._pending: dict[tuple[int, int], Future[Target]] = {}
        self._cache: dict[int, Target] = {}
        self._cached_long_side, self.nbytes = 0, 0

    def prefetch_targets(self, indices: Iterable[int], long_side: int) -> None:
        for index in indices:
            is_cached = long_side == self._cached_long_side and index in self._cache
            if not is_cached and (index, long_side) not in self._pending:
                self._pending[index, long_side] = self._loader.submit(self._load_target, index, long_side)

    def get_target(self, index: int, long_side: int) -> Target:
        """Return view `index` on the device, downscaled to at most `long_side` pixels."""
        if long_side != self._cached_long_side:
            self._cache, self._cached_long_side, self.nbytes = {}, long_side, 0
            self._pending = {key: future for key, future in self._pending.items() if key[1] == long_side}
        if (target := self._cache.get(index)) is None:
            self.prefetch_targets([index], long_side)
            target = self._pending.pop((index, long_side)).result()
            # Each epoch visits every view once, so evicting the least recently used would give no hits at all.
            if self.nbytes + target.windows.nbytes <= CACHE_BYTES:
                self._cache[index], self.nbytes = target, self.nbytes + target.windows.nbytes
        return Target(target.camera, target.windows.to(self.device, non_blocking=True))

    def _load_target(self, index: int, long_side: int) -> Target:
        image = self._load_image(index, long_side)
        windows = torch.from_numpy(pack_target(image, self._depth_labels.get(index)))
        return Target(image.camera, windows.pin_memory() if self.device.type == "cuda" else windows)


def pack_target(image: LoadedImage, depth_labels: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    """Return the colors and labels of `image` in windows. `depth_labels` may have a lower resolution."""
    height, width = image.pixels.shape[:2]
    if depth_labels is None:
        labels = np.full((height, width), COLOR_LABEL, np.uint8)
    else:
        labels = np.asarray(cv2.resize(depth_labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))
    if image.mask is not None:
        labels[~image.mask] = MASKED_LABEL
    rows, columns = math.ceil(height / WINDOW_SIZE), math.ceil(width / WINDOW_SIZE)
    planes = np.full((4, rows * WINDOW_SIZE, columns * WINDOW_SIZE), OUTSIDE_LABEL, np.uint8)
    planes[:, :height, :width] = *cv2.split(image.pixels), labels
    # One row of a 4 x 4 block moves as one 32-bit word.
    words = planes.view(np.uint32).reshape(4, rows, 2, 4, columns, 2).transpose(1, 4, 0, 2, 5, 3)
    return np.ascontiguousarray(words).view(np.uint8).reshape(rows, columns, 4, WINDOW_AREA)


def _encode_depth(view: DepthView, near_plane: float) -> NDArray[np.uint8]:
    labels = (FIRST_DEPTH_LABEL - DEPTH_LABELS_PER_OCTAVE * (view.inverse_depth * near_plane).log2()).round()
    is_usable = (compute_match_confidence(view) > MIN_DEPTH_CONFIDENCE) & (labels >= FIRST_DEPTH_LABEL) & (labels < 256)
    return torch.where(is_usable, labels, COLOR_LABEL).byte().cpu().numpy()
