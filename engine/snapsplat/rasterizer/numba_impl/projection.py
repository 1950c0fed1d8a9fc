"""Kernels that project batches of 16 Gaussians. They need at least 16: the last batch overlaps the previous one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.ops.cpu.simd import LANE_COUNT, broadcast, load, load_columns, maximum, store, store_columns, where
from snapsplat.ops.cpu.threads import Float32Array, allocate_scratch, jit_inline, jit_kernel
from snapsplat.rasterizer.projection import (
    ALPHA_THRESHOLD,
    BLUE,
    COLUMN_COUNT,
    GREEN,
    MOMENT_ONE,
    RED,
    project_gaussian,
    project_gaussian_backward,
)

BLOCK_SIZE = 4  # pixels per side of a block, which is one SIMD vector
SUM_BUFFER_SIZE = (COLUMN_COUNT + 1) * LANE_COUNT

Boxes = NDArray[np.int16]  # per Gaussian (left, top, right, bottom) in blocks, inclusive; left is -1 if it is culled
Offsets = NDArray[np.int64]


@jit_inline
def store_boxes(boxes: Boxes, i: int, is_visible: Any, box: Any) -> None:
    """Store the pixel `box` of the batch that starts at Gaussian `i`, in blocks."""
    scale = 1 / BLOCK_SIZE
    left, top = where(is_visible, box[0] * scale, -1.0), where(is_visible, box[1] * scale, 0.0)
    right, bottom = where(is_visible, box[2] * scale, 0.0), where(is_visible, box[3] * scale, 0.0)
    store_columns(boxes, 4 * i, (left, top, right, bottom))


@jit_inline
def store_projected(projected: Float32Array, i: int, projection: Any, opacity: Any, color: Any) -> None:
    """Store the result of `project_gaussian` as the rows of the batch that starts at Gaussian `i`."""
    _, _, (u, v), (a, b, c), depth, cutoff = projection
    columns = u, v, a, b, c, opacity, color[0], color[1], color[2], depth, cutoff, cutoff
    store_columns(projected, COLUMN_COUNT * i, columns)


@jit_inline
def sum_intersections(
    buffer: Float32Array, i: int, grad_offsets: Offsets, isect_grads: Float32Array, is_blended: NDArray[np.bool_]
) -> bool:
    """Sum the gradient rows of each Gaussian from `i` into one row of `buffer`. Return whether any was blended."""
    has_gradient = False
    for lane in range(LANE_COUNT):
        row_sum = broadcast(0.0)
        for grad_row in range(grad_offsets[i + lane], grad_offsets[i + lane + 1]):
            if is_blended[grad_row]:
                row_sum, has_gradient = row_sum + load(isect_grads, grad_row * COLUMN_COUNT), True
        store(buffer, lane * COLUMN_COUNT, row_sum)  # the next store overwrites the lanes past COLUMN_COUNT
    return has_gradient


@jit_kernel
def project_gaussians(
    start: int,
    stop: int,
    camera_params: Float32Array,
    means: Float32Array,
    scales: Float32Array,
    quats: Float32Array,
    opacities: Float32Array,
    colors: Float32Array,
    projected: Float32Array,
    boxes: Boxes,
) -> None:
    """Fill `projected` and `boxes` for batches `start` to `stop`."""
    for batch in range(start, stop):
        i = min(batch * LANE_COUNT, len(means) - LANE_COUNT)
        mean, scale, opacity = load_columns(means, 3 * i, 3), load_columns(scales, 3 * i, 3), load(opacities, i)
        projection = project_gaussian(camera_params, mean, scale, load_columns(quats, 4 * i, 4), opacity)
        store_boxes(boxes, i, projection[0], projection[1])
        store_projected(projected, i, projection, opacity, load_columns(colors, 3 * i, 3))


@jit_kernel
def project_gaussians_backward(
    start: int,
    stop: int,
    camera_params: Float32Array,
    means: Float32Array,
    scales: Float32Array,
    quats: Float32Array,
    opacities: Float32Array,
    grad_offsets: Offsets,
    isect_grads: Float32Array,
    is_blended: NDArray[np.bool_],
    d_means: Float32Array,
    d_scales: Float32Array,
    d_quats: Float32Array,
    d_opacities: Float32Array,
    d_colors: Float32Array,
) -> None:
    """Fill the `d_` arrays for batches `start` to `stop`, from the rows that `blend_tiles_backward` wrote."""
    buffer = allocate_scratch(SUM_BUFFER_SIZE)
    for batch in range(start, stop):
        i = min(batch * LANE_COUNT, len(means) - LANE_COUNT)
        sum_intersections(buffer, i, grad_offsets, isect_grads, is_blended)
        sums = load_columns(buffer, 0, COLUMN_COUNT)
        mean, scale, quat = load_columns(means, 3 * i, 3), load_columns(scales, 3 * i, 3), load_columns(quats, 4 * i, 4)
        d_mean, d_scale, d_quat, _, _ = project_gaussian_backward(camera_params, mean, scale, quat, sums)
        store_columns(d_means, 3 * i, d_mean)
        store_columns(d_scales, 3 * i, d_scale)
        store_columns(d_quats, 4 * i, d_quat)
        store(d_opacities, i, sums[MOMENT_ONE] / maximum(load(opacities, i), ALPHA_THRESHOLD))
        store_columns(d_colors, 3 * i, (sums[RED], sums[GREEN], sums[BLUE]))
