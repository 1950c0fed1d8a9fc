"""A viewport's back-to-front order of splats. A thread sorts, and the previous order is drawn meanwhile."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import gpu
import numpy as np
from mathutils import Matrix
from numpy.typing import NDArray

from . import textures
from .cloud_cache import CloudInstance, InstanceKey, KeptSplats
from .sorting import SortInput, sort_back_to_front


@dataclass(frozen=True)
class RowRange:
    """The rows that one cloud instance has in the textures of projected splats."""

    key: InstanceKey
    splats: KeptSplats
    first_row: int


@dataclass(frozen=True, eq=False)
class DrawOrder:
    texture: gpu.types.GPUTexture  # indices into the projected splats, farthest first
    splat_count: int
    ranges: list[RowRange]
    row_count: int  # of all ranges


class DepthSorter:
    def __init__(self) -> None:
        self.order: DrawOrder | None = None
        self._executor = ThreadPoolExecutor(1, "SnapSplat depth sort")
        self._future: Future[tuple[NDArray[np.float32], int, list[RowRange], int]] | None = None
        self._request: Any = None  # determines the order that was last submitted

    @property
    def is_sorting(self) -> bool:
        return self._future is not None and not self._future.done()

    def update_order(self, instances: Sequence[CloudInstance], view_matrix: Matrix, timeout_seconds: float) -> bool:
        """Sort for `view_matrix`, waiting at most `timeout_seconds`. Return whether `order` is current."""
        # Moving the viewer without rotating adds the same offset to every depth, which preserves the order.
        view_z_axis = view_matrix[2].xyz.to_4d()
        view_z_axis.w = 0
        request = [(item.key, item.splats, tuple(view_z_axis @ item.matrix)) for item in instances if item.splats]
        self._receive_order()
        if self._future is None and request != self._request:
            self._request, self._future = request, self._executor.submit(_sort_instances, request)
            wait([self._future], timeout_seconds)
            self._receive_order()
        return self._future is None

    def _receive_order(self) -> None:
        if self._future and self._future.done():
            (texels, splat_count, ranges, row_count), self._future = self._future.result(), None
            self.order = DrawOrder(textures.create_texture(texels, "R32F"), splat_count, ranges, row_count)


def _sort_instances(
    request: list[tuple[InstanceKey, KeptSplats, tuple[float, ...]]],
) -> tuple[NDArray[np.float32], int, list[RowRange], int]:
    ranges, inputs, row_count = [], [], 0
    for key, splats, view_z_row in request:
        ranges.append(RowRange(key, splats, row_count))
        inputs.append(SortInput(splats.textures.means, splats.indices, view_z_row, row_count * textures.TEXTURE_WIDTH))
        row_count += textures.count_rows(len(splats.textures.means))
    if row_count * textures.TEXTURE_WIDTH > textures.MAX_SPLAT_COUNT:
        raise ValueError(f"the visible clouds have more than {textures.MAX_SPLAT_COUNT:,} splats")
    indices = sort_back_to_front(inputs)
    return textures.pack_planes([indices[:, None]], 1), len(indices), ranges, row_count
