"""Kernels that list the Gaussians intersecting each screen tile, sorted by increasing depth."""

import numpy as np
import torch
from numpy.typing import NDArray

from snapsplat.ops.cpu.threads import Float32Array, jit_kernel, parallel_for, parallel_map
from snapsplat.rasterizer.numba_impl.projection import Boxes, Offsets
from snapsplat.rasterizer.projection import DEPTH

TILE_SIDE_BLOCKS = 8  # blocks per tile side, so that a tile's pixels fit in the L1 cache
# Columns of an intersection: the Gaussian's index, the row of `isect_grads`, and the bits of the float32 depth.
GAUSSIAN_ID, GRAD_ROW, DEPTH_KEY = range(3)
RADIX_BITS = 9  # three passes cover depths that differ by a factor of up to 2^16

Intersections = NDArray[np.uint32]


def intersect_tiles(
    boxes: Boxes, projected: Float32Array, tile_columns: int, tile_count: int
) -> tuple[Intersections, Offsets, Offsets]:
    """Return (intersections, isect_offsets, grad_offsets), with one contiguous range of Gaussians per thread.

    Tile t has the intersections `isect_offsets[t]` to `isect_offsets[t + 1]`. Gaussian i has the gradient rows
    `grad_offsets[i]` to `grad_offsets[i + 1]`.
    """
    thread_count = torch.get_num_threads()
    bounds = np.arange(thread_count + 1) * len(boxes) // thread_count
    counts = np.zeros((thread_count, tile_count), np.int64)
    parallel_map(
        lambda k: _count_intersections(bounds[k], bounds[k + 1], boxes, tile_columns, counts[k]), range(thread_count)
    )
    isect_offsets, first_grad_rows = (np.append(0, counts.sum(axis).cumsum()) for axis in (0, 1))
    write_indices = isect_offsets[:-1] + counts.cumsum(0) - counts
    intersections, grad_offsets = np.empty((isect_offsets[-1], 3), np.uint32), np.zeros(len(boxes) + 1, np.int64)
    arguments = boxes, projected, tile_columns, intersections, grad_offsets
    parallel_map(
        lambda k: _write_intersections(bounds[k], bounds[k + 1], first_grad_rows[k], write_indices[k], *arguments),
        range(thread_count),
    )
    parallel_for(_sort_by_depth, tile_count, isect_offsets, intersections)
    return intersections, isect_offsets, grad_offsets


@jit_kernel
def _count_intersections(start: int, stop: int, boxes: Boxes, tile_columns: int, counts: Offsets) -> None:
    """Add the intersections of Gaussians `start` to `stop` to the per-tile `counts`."""
    for i in range(start, stop):
        if boxes[i, 0] >= 0:
            for row in range(boxes[i, 1] // TILE_SIDE_BLOCKS, boxes[i, 3] // TILE_SIDE_BLOCKS + 1):
                for column in range(boxes[i, 0] // TILE_SIDE_BLOCKS, boxes[i, 2] // TILE_SIDE_BLOCKS + 1):
                    counts[row * tile_columns + column] += 1


@jit_kernel
def _write_intersections(
    start: int,
    stop: int,
    grad_row: int,
    write_indices: Offsets,
    boxes: Boxes,
    projected: Float32Array,
    tile_columns: int,
    intersections: Intersections,
    grad_offsets: Offsets,
) -> None:
    """Write the intersections of Gaussians `start` to `stop` at the per-tile `write_indices`, which advance."""
    bits = projected.view(np.uint32)  # positive floats have the order of their bit patterns
    for i in range(start, stop):
        if boxes[i, 0] >= 0:
            for row in range(boxes[i, 1] // TILE_SIDE_BLOCKS, boxes[i, 3] // TILE_SIDE_BLOCKS + 1):
                for column in range(boxes[i, 0] // TILE_SIDE_BLOCKS, boxes[i, 2] // TILE_SIDE_BLOCKS + 1):
                    index = write_indices[row * tile_columns + column]
                    intersections[index, GAUSSIAN_ID], intersections[index, GRAD_ROW] = i, grad_row
                    intersections[index, DEPTH_KEY] = bits[i, DEPTH]
                    write_indices[row * tile_columns + column] += 1
                    grad_row += 1
        grad_offsets[i + 1] = grad_row


@jit_kernel
def _sort_by_depth(start: int, stop: int, isect_offsets: Offsets, intersections: Intersections) -> None:
    """Sort tiles `start` to `stop` with a stable radix sort, over only the bits of each tile's key range.

    It sorts words of (depth key, row index). Indices are unsigned, so that numba emits no check for negative ones.
    """
    digit_mask, one, key_shift = np.uint64((1 << RADIX_BITS) - 1), np.uint32(1), np.uint64(32)
    capacity = np.diff(isect_offsets[start : stop + 1]).max()
    source, target, unsorted = (
        np.empty(capacity, np.uint64),
        np.empty(capacity, np.uint64),
        np.empty(capacity, np.uint64),
    )
    bucket_offsets = np.empty(1 << RADIX_BITS, np.uint32)
    for tile in range(start, stop):
        rows = intersections[isect_offsets[tile] : isect_offsets[tile + 1]]
        min_key, max_key = 1 << 32, 0
        for k in range(len(rows)):
            min_key, max_key = min(min_key, rows[k, DEPTH_KEY]), max(max_key, rows[k, DEPTH_KEY])
        for k in range(len(rows)):
            source[k] = np.uint64(rows[k, DEPTH_KEY] - min_key) << key_shift | np.uint64(k)
            unsorted[k] = np.uint64(rows[k, GRAD_ROW]) << key_shift | np.uint64(rows[k, GAUSSIAN_ID])
        sorted_bits = 0
        while (max_key - min_key) >> sorted_bits > 0:
            shift, total = np.uint64(32 + sorted_bits), np.uint32(0)
            bucket_offsets[:] = 0
            for k in range(len(rows)):
                bucket_offsets[source[k] >> shift & digit_mask] += one
            for bucket in range(len(bucket_offsets)):
                bucket_offsets[bucket], total = total, total + bucket_offsets[bucket]
            for k in range(len(rows)):
                word = source[k]
                position = bucket_offsets[word >> shift & digit_mask]
                target[position], bucket_offsets[word >> shift & digit_mask] = word, position + one
            source, target, sorted_bits = target, source, sorted_bits + RADIX_BITS
        for k in range(len(rows)):
            word = unsorted[np.uint32(source[k])]
            rows[k, GAUSSIAN_ID], rows[k, GRAD_ROW] = np.uint32(word), np.uint32(word >> key_shift)
