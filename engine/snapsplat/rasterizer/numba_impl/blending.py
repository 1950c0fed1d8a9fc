"""Kernels that alpha-blend each tile's Gaussians front to back, one 4 x 4 pixel block per SIMD vector.

A tile has 64 blocks, so a set of blocks is an int64 with bit `8 * row + column` set for each.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.ops.cpu.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    count_trailing_zeros,
    exp2,
    floor,
    lane_indices,
    load,
    minimum,
    pack_mask,
    prefetch,
    reduce_any,
    store,
    store_sums,
    where,
)
from snapsplat.ops.cpu.threads import Float32Array, allocate_scratch, f32, jit_inline, jit_kernel
from snapsplat.rasterizer.numba_impl.projection import BLOCK_SIZE, Boxes, Offsets
from snapsplat.rasterizer.numba_impl.tiles import GAUSSIAN_ID, GRAD_ROW, TILE_SIDE_BLOCKS, Intersections
from snapsplat.rasterizer.projection import (
    ALPHA_THRESHOLD,
    BLUE,
    COLUMN_COUNT,
    CONIC_XX,
    CONIC_XY,
    CONIC_YY,
    CUTOFF,
    DEPTH,
    GREEN,
    LOG2_E,
    MAX_ALPHA,
    MEAN_U,
    MEAN_V,
    OPACITY,
    RED,
    intersects_rectangle,
)

TILE_SIZE = TILE_SIDE_BLOCKS * BLOCK_SIZE  # pixels per side
# A tile buffer is tiles x blocks x CHANNEL_COUNT x lanes. Channels: red, green, blue, accumulated depth, transmittance.
CHANNEL_COUNT = 5
BLOCK_STRIDE = CHANNEL_COUNT * LANE_COUNT
TRANSMITTANCE_OFFSET = 4 * LANE_COUNT  # within a block
PREFETCH_DISTANCE = 8  # intersections
MAX_UNTESTED_BLOCKS = 6  # for a smaller box, the exact ellipse test costs more than it saves
FIRST_COLUMN_BLOCKS = 0x0101010101010101


@jit_inline
def _find_covered_blocks(projected: Float32Array, boxes: Boxes, i: int, left: int, top: int, candidates: int) -> int:
    """Return those `candidates` of the tile at block (`left`, `top`) that the ellipse of Gaussian `i` touches."""
    first_column, last_column = max(boxes[i, 0] - left, 0), min(boxes[i, 2] - left, TILE_SIDE_BLOCKS - 1)
    first_row, last_row = max(boxes[i, 1] - top, 0), min(boxes[i, 3] - top, TILE_SIDE_BLOCKS - 1)
    columns, rows = (2 << last_column) - (1 << first_column), (256 << 8 * last_row) - (1 << 8 * first_row)
    blocks = columns * FIRST_COLUMN_BLOCKS & rows & candidates
    if blocks and (last_column - first_column + 1) * (last_row - first_row + 1) > MAX_UNTESTED_BLOCKS:
        conic, touched = (projected[i, CONIC_XX], projected[i, CONIC_XY], projected[i, CONIC_YY]), 0
        lane_row = floor(lane_indices() * (1 / TILE_SIDE_BLOCKS))
        x = (lane_indices() - lane_row * TILE_SIDE_BLOCKS + left) * BLOCK_SIZE + (f32(0.5) - projected[i, MEAN_U])
        for row_pair in range(first_row >> 1, (last_row >> 1) + 1):
            y = (lane_row + (top + 2 * row_pair)) * BLOCK_SIZE + (f32(0.5) - projected[i, MEAN_V])
            mask = intersects_rectangle(conic, projected[i, CUTOFF], x, y, x + (BLOCK_SIZE - 1), y + (BLOCK_SIZE - 1))
            touched |= pack_mask(mask) << LANE_COUNT * row_pair
        blocks &= touched
    return blocks


@jit_inline
def _create_pixel_offsets() -> Float32Array:
    """Return, for each block, the x and then the y of its pixel centers within the tile."""
    offsets, pixel_row = allocate_scratch(2 * TILE_SIZE**2), floor(lane_indices() * (1 / BLOCK_SIZE))
    for block in range(TILE_SIDE_BLOCKS**2):
        x = lane_indices() - pixel_row * BLOCK_SIZE + (block % TILE_SIDE_BLOCKS * BLOCK_SIZE + 0.5)
        store(offsets, 2 * block * LANE_COUNT, x)
        store(offsets, (2 * block + 1) * LANE_COUNT, pixel_row + (block // TILE_SIDE_BLOCKS * BLOCK_SIZE + 0.5))
    return offsets


@jit_inline
def _compute_block_alpha(gaussian2d: Any, pixel_offsets: Float32Array, block: int) -> Any:
    """Return each pixel's x and y offset from the 2D mean, and its alpha."""
    u, v, xx, xy, yy, opacity = gaussian2d
    x, y = load(pixel_offsets, 2 * block * LANE_COUNT) - u, load(pixel_offsets, (2 * block + 1) * LANE_COUNT) - v
    alpha = minimum(exp2(x * (x * xx + y * xy) + y * y * yy) * opacity, MAX_ALPHA)
    return x, y, where(alpha > ALPHA_THRESHOLD, alpha, 0.0)


@jit_inline
def _read_projected(projected: Float32Array, i: int, left: int, top: int) -> Any:
    """Return (tile-local 2D mean, coefficients of log2 alpha, opacity) and (color, depth) of Gaussian `i`."""
    u, v = projected[i, MEAN_U] - f32(left * BLOCK_SIZE), projected[i, MEAN_V] - f32(top * BLOCK_SIZE)
    xx, yy = projected[i, CONIC_XX] * f32(-0.5 * LOG2_E), projected[i, CONIC_YY] * f32(-0.5 * LOG2_E)
    gaussian2d = u, v, xx, projected[i, CONIC_XY] * f32(-LOG2_E), yy, projected[i, OPACITY]
    return gaussian2d, (projected[i, RED], projected[i, GREEN], projected[i, BLUE], projected[i, DEPTH])


@jit_inline
def _prefetch_projected(projected: Float32Array, i: int) -> None:
    """Depth order is random in memory, and a row may span two cache lines."""
    prefetch(projected, i * COLUMN_COUNT)
    prefetch(projected, i * COLUMN_COUNT + CUTOFF)


@jit_kernel
def blend_tiles(
    start: int,
    stop: int,
    projected: Float32Array,
    tile_columns: int,
    isect_offsets: Offsets,
    intersections: Intersections,
    block_sets: Offsets,
    tile_buffer: Float32Array,
    boxes: Boxes,
    blended_counts: Offsets,
    min_transmittance: float,
) -> None:
    """Fill tiles `start` to `stop` of `tile_buffer` with blended color, accumulated depth and final transmittance.

    A block is skipped once all its pixels are at or below `min_transmittance`. The intersections that were blended
    move to the start of their tile's range, and `blended_counts` and `block_sets` record them for the backward pass.
    """
    pixel_offsets = _create_pixel_offsets()
    for tile in range(start, stop):
        pixels, unsaturated_blocks, write_index = tile_buffer[tile], -1, isect_offsets[tile]
        left, top = tile % tile_columns * TILE_SIDE_BLOCKS, tile // tile_columns * TILE_SIDE_BLOCKS
        for offset in range(0, pixels.size, LANE_COUNT):
            store(pixels, offset, broadcast(offset % BLOCK_STRIDE == TRANSMITTANCE_OFFSET))
        for isect in range(isect_offsets[tile], isect_offsets[tile + 1]):
            i = np.intp(intersections[isect, GAUSSIAN_ID])
            later = np.intp(intersections[min(isect + PREFETCH_DISTANCE, isect_offsets[tile + 1] - 1), GAUSSIAN_ID])
            _prefetch_projected(projected, later)
            prefetch(boxes, later * 4)
            blocks = _find_covered_blocks(projected, boxes, i, left, top, unsaturated_blocks)
            if not blocks:
                if not unsaturated_blocks:
                    break
                continue
            intersections[write_index, GAUSSIAN_ID], block_sets[write_index] = i, blocks
            intersections[write_index, GRAD_ROW] = intersections[isect, GRAD_ROW]
            write_index += 1
            gaussian2d, rgbd = _read_projected(projected, i, left, top)
            while blocks:
                block = count_trailing_zeros(blocks)
                blocks, offset = blocks & (blocks - 1), block * BLOCK_STRIDE
                transmittance = load(pixels, offset + TRANSMITTANCE_OFFSET)
                weight = transmittance * _compute_block_alpha(gaussian2d, pixel_offsets, block)[2]
                for k in range(4):
                    store(pixels, offset + k * LANE_COUNT, load(pixels, offset + k * LANE_COUNT) + weight * rgbd[k])
                store(pixels, offset + TRANSMITTANCE_OFFSET, transmittance - weight)
                # The transmittance before this Gaussian is known early, so the next one does not wait for this one.
                unsaturated_blocks &= ~(np.int64(not reduce_any(transmittance > min_transmittance)) << block)
        blended_counts[tile] = write_index - isect_offsets[tile]


@jit_kernel
def blend_tiles_backward(
    start: int,
    stop: int,
    projected: Float32Array,
    tile_columns: int,
    isect_offsets: Offsets,
    intersections: Intersections,
    block_sets: Offsets,
    tile_buffer: Float32Array,
    blended_counts: Offsets,
    grad_tile_buffer: Float32Array,
    isect_grads: Float32Array,
    is_blended: NDArray[np.bool_],
) -> None:
    """Write one row of `isect_grads` per blended intersection, so that threads never race and sums are deterministic.

    `rasterizer.projection` lists the columns. `is_blended` is set for the rows that are written.
    """
    # Two vectors per block: the transmittance, and `remainder`, which is the dot product of the output gradient with
    # the contribution of all Gaussians not yet visited and of the final transmittance.
    state, pixel_offsets = allocate_scratch(2 * TILE_SIZE**2), _create_pixel_offsets()
    for tile in range(start, stop):
        pixels, grad_pixels = tile_buffer[tile], grad_tile_buffer[tile]
        left, top = tile % tile_columns * TILE_SIDE_BLOCKS, tile // tile_columns * TILE_SIDE_BLOCKS
        for block in range(TILE_SIDE_BLOCKS**2):
            remainder = broadcast(0.0)
            for offset in range(block * BLOCK_STRIDE, (block + 1) * BLOCK_STRIDE, LANE_COUNT):
                remainder += load(pixels, offset) * load(grad_pixels, offset)
            store(state, 2 * block * LANE_COUNT, broadcast(1.0))
            store(state, (2 * block + 1) * LANE_COUNT, remainder)
        end = isect_offsets[tile] + blended_counts[tile]
        for isect in range(isect_offsets[tile], end):
            i, grad_row = np.intp(intersections[isect, GAUSSIAN_ID]), np.intp(intersections[isect, GRAD_ROW])
            later = min(isect + PREFETCH_DISTANCE, end - 1)
            _prefetch_projected(projected, np.intp(intersections[later, GAUSSIAN_ID]))
            _prefetch_projected(isect_grads, np.intp(intersections[later, GRAD_ROW]))
            (gaussian2d, rgbd), blocks = _read_projected(projected, i, left, top), block_sets[isect]
            d_red = d_green = d_blue = d_depth = m = mx = my = mxx = mxy = myy = weights = magnitude = broadcast(0.0)
            while blocks:
                block = count_trailing_zeros(blocks)
                blocks, offset = blocks & (blocks - 1), block * BLOCK_STRIDE
                transmittance = load(state, 2 * block * LANE_COUNT)
                x, y, alpha = _compute_block_alpha(gaussian2d, pixel_offsets, block)
                weight = transmittance * alpha
                r, g = load(grad_pixels, offset), load(grad_pixels, offset + LANE_COUNT)
                b, z = load(grad_pixels, offset + 2 * LANE_COUNT), load(grad_pixels, offset + 3 * LANE_COUNT)
                contribution = weight * (r * rgbd[0] + g * rgbd[1] + b * rgbd[2] + z * rgbd[3])
                remainder = load(state, (2 * block + 1) * LANE_COUNT) - contribution
                store(state, 2 * block * LANE_COUNT, transmittance - weight)
                store(state, (2 * block + 1) * LANE_COUNT, remainder)
                d_red, d_green = d_red + weight * r, d_green + weight * g
                d_blue, d_depth = d_blue + weight * b, d_depth + weight * z
                # The gradients of the 2D mean, conic and opacity are linear in the moments of `d_log_alpha`.
                d_log_alpha = where(alpha < MAX_ALPHA, contribution - remainder * (alpha / (1.0 - alpha)), 0.0)
                term_x, term_y = d_log_alpha * x, d_log_alpha * y
                m, mx, my = m + d_log_alpha, mx + term_x, my + term_y
                mxx, mxy, myy = mxx + term_x * x, mxy + term_x * y, myy + term_y * y
                weights, magnitude = weights + weight, magnitude + absolute(d_log_alpha)
            summands = mx, my, mxx, mxy, myy, m, d_red, d_green, d_blue, d_depth, weights, magnitude
            store_sums(isect_grads, grad_row * COLUMN_COUNT, summands)
            is_blended[grad_row] = True


@jit_inline
def _get_pixel_offset(tile_columns: int, y: int, x: int) -> Any:
    """Return the offset of the first channel of pixel (`x`, `y`) in a flattened tile buffer."""
    row, column = y // BLOCK_SIZE, x // BLOCK_SIZE
    tile = row // TILE_SIDE_BLOCKS * tile_columns + column // TILE_SIDE_BLOCKS
    block = (tile * TILE_SIDE_BLOCKS + row % TILE_SIDE_BLOCKS) * TILE_SIDE_BLOCKS + column % TILE_SIDE_BLOCKS
    return block * CHANNEL_COUNT * LANE_COUNT + y % BLOCK_SIZE * BLOCK_SIZE + x % BLOCK_SIZE


@jit_kernel
def copy_tiles_to_image(
    start: int, stop: int, tile_buffer: Float32Array, tile_columns: int, image: Float32Array
) -> None:
    """Copy pixel rows `start` to `stop` into `image`, of shape (CHANNEL_COUNT, height, width)."""
    flat_buffer = tile_buffer.reshape(-1)
    for y in range(start, stop):
        for x in range(image.shape[2]):
            offset = _get_pixel_offset(tile_columns, y, x)
            for k in range(CHANNEL_COUNT):
                image[k, y, x] = flat_buffer[np.uintp(offset + k * LANE_COUNT)]


@jit_kernel
def copy_image_to_tiles(
    start: int, stop: int, image: Float32Array, tile_columns: int, tile_buffer: Float32Array
) -> None:
    """Copy pixel rows `start` to `stop` into `tile_buffer`, with zeros for the pixels outside `image`."""
    flat_buffer = tile_buffer.reshape(-1)
    for y in range(start, stop):
        for x in range(tile_columns * TILE_SIDE_BLOCKS * BLOCK_SIZE):
            offset, is_inside = _get_pixel_offset(tile_columns, y, x), y < image.shape[1] and x < image.shape[2]
            for k in range(CHANNEL_COUNT):
                flat_buffer[np.uintp(offset + k * LANE_COUNT)] = image[k, y, x] if is_inside else 0
