"""One fused optimization step on the CPU."""

import numpy as np
import torch
from jaxtyping import Float, UInt8
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.cpu.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    load,
    load_bytes,
    load_columns,
    prefetch,
    reduce_any,
    reduce_sum,
    store,
    store_sums,
    where,
)
from snapsplat.ops.cpu.threads import Float32Array, allocate_aligned, allocate_scratch, jit_kernel, parallel_for
from snapsplat.optimize.dense.loss import (
    MASKED_LABEL,
    STATISTIC_COUNT,
    TARGET_STRIDE,
    WINDOW_AREA,
    WINDOW_SIZE,
    compute_color_gradient,
    compute_geometry_gradients,
    compute_output_color,
    compute_ssim_coefficients,
    compute_window_weight,
)
from snapsplat.optimize.dense.table import BATCH_STRIDE, COLOR, Table
from snapsplat.optimize.dense.update import compute_blend_color, load_geometry, update_gaussians
from snapsplat.rasterizer.numba_impl.blend_pass import BlendPass
from snapsplat.rasterizer.numba_impl.blending import BLOCK_STRIDE, TILE_SIZE
from snapsplat.rasterizer.numba_impl.projection import (
    SUM_BUFFER_SIZE,
    Boxes,
    Offsets,
    store_boxes,
    store_projected,
    sum_intersections,
)
from snapsplat.rasterizer.numba_impl.tiles import TILE_SIDE_BLOCKS
from snapsplat.rasterizer.projection import COLUMN_COUNT, CUTOFF_ALPHA, HEIGHT, WIDTH, project_gaussian

TILE_SIDE_WINDOWS = TILE_SIZE // WINDOW_SIZE


def run_step(table: Table, params: Float32Array, target: UInt8[Tensor, "rows columns 4 64"]) -> Float[Tensor, " 8"]:
    """Render `table`, compare it with `target` and update it in place. Return the sum of the windows' statistics."""
    fields, count = table.numpy().reshape(-1), len(table) * LANE_COUNT
    projected, boxes = np.empty((count, COLUMN_COUNT), np.float32), np.empty((count, 4), np.int16)
    parallel_for(_project_table, len(table), fields, params, projected, boxes)
    blend_pass = BlendPass(projected, boxes, int(params[WIDTH]), int(params[HEIGHT]), float(params[CUTOFF_ALPHA]))
    tiles, statistics = blend_pass.tile_buffer, np.zeros((*target.shape[:2], STATISTIC_COUNT), np.float32)
    grad_tiles = allocate_aligned(*tiles.shape)
    arguments = params, blend_pass.tile_columns, tiles, target.numpy(), grad_tiles, statistics
    parallel_for(_compute_loss_gradient, len(tiles), *arguments)
    parallel_for(_update_table, len(table), fields, params, *blend_pass.compute_gradient_rows(grad_tiles))
    return torch.from_numpy(statistics.sum((0, 1)))


@jit_kernel
def _project_table(
    start: int, stop: int, table: Float32Array, params: Float32Array, projected: Float32Array, boxes: Boxes
) -> None:
    for batch in range(start, stop):
        offset = batch * BATCH_STRIDE
        for field in range(COLOR):
            prefetch(table, offset + 2 * BATCH_STRIDE + field * LANE_COUNT)
        mean, scale, quat, opacity = load_geometry(table, offset)
        projection = project_gaussian(params, mean, scale, quat, opacity)
        store_boxes(boxes, batch * LANE_COUNT, projection[0], projection[1])
        if reduce_any(projection[0]):
            color = compute_blend_color(table, offset, params, mean)
            store_projected(projected, batch * LANE_COUNT, projection, opacity, color)


@jit_kernel
def _compute_loss_gradient(
    start: int,
    stop: int,
    params: Float32Array,
    tile_columns: int,
    tile_buffer: Float32Array,
    target: NDArray[np.uint8],
    grad_tile_buffer: Float32Array,
    statistics: Float32Array,
) -> None:
    """Fill tiles `start` to `stop` of `grad_tile_buffer`, and the `statistics` of their windows."""
    colors, derivatives, sums = (
        allocate_scratch(3 * WINDOW_AREA),
        allocate_scratch(3 * WINDOW_AREA),
        allocate_scratch(12),
    )
    block_offsets = 0, BLOCK_STRIDE, TILE_SIDE_BLOCKS * BLOCK_STRIDE, (TILE_SIDE_BLOCKS + 1) * BLOCK_STRIDE
    for tile in range(start, stop):
        pixels, gradients = tile_buffer[tile], grad_tile_buffer[tile]
        for window in range(TILE_SIDE_WINDOWS**2):
            local_row, local_column = divmod(window, TILE_SIDE_WINDOWS)
            row = tile // tile_columns * TILE_SIDE_WINDOWS + local_row
            column = tile % tile_columns * TILE_SIDE_WINDOWS + local_column
            if row >= target.shape[0] or column >= target.shape[1]:
                continue  # no Gaussian is blended outside the image, so these gradients are never used
            origin = 2 * (local_row * TILE_SIDE_BLOCKS + local_column) * BLOCK_STRIDE
            target_origin = (row * target.shape[1] + column) * TARGET_STRIDE
            absolute_error = squared_error = pixel_count = broadcast(0.0)
            for channel in range(3):
                color_sum = target_sum = square_sum = product_sum = broadcast(0.0)
                for block in range(4):
                    index = channel * WINDOW_AREA + block * LANE_COUNT
                    expected = load_bytes(target, target_origin + index) * (1 / 255)
                    label = load_bytes(target, target_origin + 3 * WINDOW_AREA + block * LANE_COUNT)
                    blended = load(pixels, origin + block_offsets[block] + channel * LANE_COUNT)
                    color, derivative = compute_output_color(params, channel, blended, expected, label)
                    store(colors, index, color)
                    store(derivatives, index, derivative)
                    color_sum, target_sum, error = color_sum + color, target_sum + expected, color - expected
                    square_sum += color * color + expected * expected
                    product_sum += color * expected
                    absolute_error, squared_error = absolute_error + absolute(error), squared_error + error * error
                    pixel_count += where(label > MASKED_LABEL, 1.0, 0.0)
                store_sums(sums, 4 * channel, (color_sum, target_sum, square_sum, product_sum))
            weight = compute_window_weight(reduce_sum(absolute_error))
            for channel in range(3):
                first = 4 * channel
                coefficients = compute_ssim_coefficients(sums[first], sums[first + 1], sums[first + 2], sums[first + 3])
                statistics[row, column, channel] = weight * sums[first]
                statistics[row, column, 3 + channel] = weight * sums[first + 1]
                for block in range(4):
                    index = channel * WINDOW_AREA + block * LANE_COUNT
                    expected = load_bytes(target, target_origin + index) * (1 / 255)
                    gradient = compute_color_gradient(load(colors, index), expected, coefficients)
                    offset = origin + block_offsets[block] + channel * LANE_COUNT
                    store(gradients, offset, gradient * load(derivatives, index) * weight)
            statistics[row, column, 6], statistics[row, column, 7] = reduce_sum(squared_error), reduce_sum(pixel_count)
            for block in range(4):
                label = load_bytes(target, target_origin + 3 * WINDOW_AREA + block * LANE_COUNT)
                offset = origin + block_offsets[block] + 3 * LANE_COUNT
                d_depth, d_transmittance = compute_geometry_gradients(params, load(pixels, offset), label)
                store(gradients, offset, d_depth)
                store(gradients, offset + LANE_COUNT, d_transmittance)


@jit_kernel
def _update_table(
    start: int,
    stop: int,
    table: Float32Array,
    params: Float32Array,
    grad_offsets: Offsets,
    isect_grads: Float32Array,
    is_blended: NDArray[np.bool_],
) -> None:
    buffer = allocate_scratch(SUM_BUFFER_SIZE)
    for batch in range(start, stop):
        i = batch * LANE_COUNT
        if grad_offsets[i] < grad_offsets[i + LANE_COUNT] and sum_intersections(
            buffer, i, grad_offsets, isect_grads, is_blended
        ):
            update_gaussians(table, batch * BATCH_STRIDE, params, load_columns(buffer, 0, COLUMN_COUNT))
