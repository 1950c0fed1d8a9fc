"""One image's sorting and blending, with the buffers that its backward pass needs."""

import numpy as np
from numpy.typing import NDArray

from snapsplat.ops.cpu.simd import LANE_COUNT
from snapsplat.ops.cpu.threads import Float32Array, allocate_aligned, parallel_for
from snapsplat.rasterizer.numba_impl.blending import CHANNEL_COUNT, TILE_SIZE, blend_tiles, blend_tiles_backward
from snapsplat.rasterizer.numba_impl.projection import Boxes, Offsets
from snapsplat.rasterizer.numba_impl.tiles import TILE_SIDE_BLOCKS, intersect_tiles
from snapsplat.rasterizer.projection import COLUMN_COUNT


class BlendPass:
    """Blends the `projected` Gaussians into `tile_buffer`."""

    def __init__(
        self, projected: Float32Array, boxes: Boxes, width: int, height: int, min_transmittance: float
    ) -> None:
        self.tile_columns = -(-width // TILE_SIZE)
        self.tile_count = self.tile_columns * -(-height // TILE_SIZE)
        self.tile_buffer = allocate_aligned(self.tile_count, TILE_SIDE_BLOCKS**2, CHANNEL_COUNT, LANE_COUNT)
        isects, isect_offsets, self._grad_offsets = intersect_tiles(
            boxes, projected, self.tile_columns, self.tile_count
        )
        block_sets, self._blended_counts = np.empty(len(isects), np.int64), np.empty(self.tile_count, np.int64)
        self._arguments = projected, self.tile_columns, isect_offsets, isects, block_sets, self.tile_buffer
        parallel_for(blend_tiles, self.tile_count, *self._arguments, boxes, self._blended_counts, min_transmittance)

    def compute_gradient_rows(self, grad_tile_buffer: Float32Array) -> tuple[Offsets, Float32Array, NDArray[np.bool_]]:
        """Return the `grad_offsets`, `isect_grads` and `is_blended` that `sum_intersections` takes."""
        row_count = self._grad_offsets[-1] + 1  # one extra, since a vector load of the last row reads 16 values
        rows = np.empty((row_count, COLUMN_COUNT), np.float32), np.zeros(row_count, np.bool_)
        parallel_for(
            blend_tiles_backward, self.tile_count, *self._arguments, self._blended_counts, grad_tile_buffer, *rows
        )
        return self._grad_offsets, *rows
