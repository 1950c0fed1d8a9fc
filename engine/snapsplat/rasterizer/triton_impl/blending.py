"""Kernels that alpha-blend each tile's Gaussians front to back, with one program per tile.

An image is (red, green, blue, accumulated depth, transmittance) x height x width. `rasterizer.projection` lists the
columns of `projected` and of a Gaussian's sums.
"""

import triton
import triton.language as tl

from snapsplat.ops.triton_port import Value
from snapsplat.rasterizer import projection as portable
from snapsplat.rasterizer.triton_impl.projection import ALPHA_THRESHOLD, RED, ROW_SIZE, TILE_HEIGHT, TILE_WIDTH

MAX_ALPHA, LOG2_E, COLUMN_COUNT = map(tl.constexpr, (portable.MAX_ALPHA, portable.LOG2_E, portable.COLUMN_COUNT))
MOMENT_X, MOMENT_Y, MOMENT_XX, MOMENT_XY, MOMENT_YY, MOMENT_ONE = map(tl.constexpr, range(portable.MOMENT_ONE + 1))
BLEND_WEIGHT, ABSOLUTE_GRADIENT = tl.constexpr(portable.BLEND_WEIGHT), tl.constexpr(portable.ABSOLUTE_GRADIENT)


@triton.jit
def _locate_tile(isect_offsets: Value, width: Value, height: Value) -> Value:
    """Return the x and y of the tile's pixels, whether each is inside the image, and the tile's intersection range."""
    lane, tile = tl.arange(0, TILE_WIDTH * TILE_HEIGHT), tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    x, y = tl.program_id(0) * TILE_WIDTH + lane % TILE_WIDTH, tl.program_id(1) * TILE_HEIGHT + lane // TILE_WIDTH
    return x, y, (x < width) & (y < height), tl.load(isect_offsets + tile), tl.load(isect_offsets + tile + 1)


@triton.jit
def _compute_alpha(row: Value, x: Value, y: Value) -> Value:
    dx, dy = x + 0.5 - tl.load(row), y + 0.5 - tl.load(row + 1)
    quadratic = dx * (dx * tl.load(row + 2) + dy * (2 * tl.load(row + 3))) + dy * dy * tl.load(row + 4)
    alpha = tl.minimum(tl.load(row + 5) * tl.exp2(quadratic * (-0.5 * LOG2_E)), MAX_ALPHA)
    return tl.where(alpha > ALPHA_THRESHOLD, alpha, 0.0)


@triton.jit(do_not_specialize=["width", "height"])
def blend_tiles(
    projected: Value, gaussian_ids: Value, isect_offsets: Value, image: Value, width: Value, height: Value,
    min_transmittance: Value, blended_ends: Value, chunk_size: tl.constexpr,
) -> None:  # fmt: skip
    """Blend until all pixels are at or below `min_transmittance`, and store in `blended_ends` where that was."""
    x, y, is_inside, start, end = _locate_tile(isect_offsets, width, height)
    transmittance = tl.where(is_inside, 1.0, 0.0)
    red, green, blue, depth = transmittance * 0, transmittance * 0, transmittance * 0, transmittance * 0
    while (start < end) & (tl.max(transmittance) > min_transmittance):
        for k in tl.static_range(chunk_size):
            # An index past the end repeats the last one with zero weight: unmasked loads can be issued early.
            row = projected + tl.load(gaussian_ids + tl.minimum(start + k, end - 1)) * ROW_SIZE
            weight = tl.where(start + k < end, _compute_alpha(row, x, y), 0.0) * transmittance
            red, green = red + weight * tl.load(row + RED), green + weight * tl.load(row + RED + 1)
            blue, depth = blue + weight * tl.load(row + RED + 2), depth + weight * tl.load(row + RED + 3)
            transmittance -= weight
        start += chunk_size
    tl.store(blended_ends + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.minimum(start, end))
    channels = red, green, blue, depth, transmittance
    for k in tl.static_range(5):
        tl.store(image + (k * height + y) * width + x, channels[k], is_inside)


@triton.jit
def _select_column(sums: Value, column: Value, index: tl.constexpr) -> Value:
    return tl.sum(tl.where(column == index, sums, 0.0), 1, keep_dims=True)


@triton.jit(do_not_specialize=["width", "height"])
def blend_tiles_backward(
    projected: Value, gaussian_ids: Value, isect_offsets: Value, image: Value, width: Value, height: Value,
    blended_ends: Value, grad_image: Value, gaussian_sums: Value, chunk_size: tl.constexpr,
) -> None:  # fmt: skip
    """Add to `gaussian_sums`. The sums over a tile's pixels are two matrix products, in place of warp reductions."""
    x, y, is_inside, start, _ = _locate_tile(isect_offsets, width, height)
    end = tl.load(blended_ends + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0))
    pixel, plane_size, column = y * width + x, width * height, tl.arange(0, ROW_SIZE)[None, :]
    d_red, d_green = (
        tl.load(grad_image + pixel, is_inside, 0.0),
        tl.load(grad_image + plane_size + pixel, is_inside, 0.0),
    )
    d_blue = tl.load(grad_image + 2 * plane_size + pixel, is_inside, 0.0)
    d_depth = tl.load(grad_image + 3 * plane_size + pixel, is_inside, 0.0)
    # The dot product of the output gradient with the Gaussians not yet visited and the final transmittance.
    remainder = tl.zeros_like(d_red)
    for k in tl.static_range(5):
        offset = k * plane_size + pixel
        remainder += tl.load(image + offset, is_inside, 0.0) * tl.load(grad_image + offset, is_inside, 0.0)

    # Pixels x columns. The monomials are of coordinates within the tile, which TF32 represents exactly.
    local_x, local_y = (x % TILE_WIDTH).to(tl.float32)[:, None], (y % TILE_HEIGHT).to(tl.float32)[:, None]
    monomials = tl.where(column == MOMENT_X, local_x, tl.where(column == MOMENT_Y, local_y, 0.0))
    monomials = tl.where(column == MOMENT_XX, local_x * local_x, tl.where(column == MOMENT_ONE, 1.0, monomials))
    monomials = tl.where(column == MOMENT_XY, local_x * local_y, monomials)
    monomials = tl.where(column == MOMENT_YY, local_y * local_y, monomials)
    d_pixels = tl.where(column == RED, d_red[:, None], tl.where(column == RED + 1, d_green[:, None], 0.0))
    d_pixels = tl.where(column == RED + 2, d_blue[:, None], tl.where(column == RED + 3, d_depth[:, None], d_pixels))
    d_pixels = tl.where(column == BLEND_WEIGHT, 1.0, d_pixels)

    transmittance = tl.where(is_inside, 1.0, 0.0)
    while start < end:
        isect = start + tl.arange(0, chunk_size)[:, None]
        gaussian = tl.load(gaussian_ids + tl.minimum(isect, end - 1))
        row = projected + gaussian * ROW_SIZE
        alpha = tl.where(isect < end, _compute_alpha(row, x[None, :], y[None, :]), 0.0)
        transmittance_after = tl.cumprod(1 - alpha, 0) * transmittance[None, :]
        odds = alpha / (1 - alpha)
        weight = transmittance_after * odds
        contribution = d_red[None, :] * tl.load(row + RED) + d_green[None, :] * tl.load(row + RED + 1)
        contribution += d_blue[None, :] * tl.load(row + RED + 2) + d_depth[None, :] * tl.load(row + RED + 3)
        contribution *= weight
        d_log_alpha = contribution - (remainder[None, :] - tl.cumsum(contribution, 0)) * odds
        d_log_alpha = tl.where(alpha < MAX_ALPHA, d_log_alpha, 0.0)
        sums = tl.dot(d_log_alpha, monomials, tl.dot(weight, d_pixels))

        # Move the moments from the tile's corner to the Gaussian's mean.
        dx, dy = (
            tl.program_id(0) * TILE_WIDTH + 0.5 - tl.load(row),
            tl.program_id(1) * TILE_HEIGHT + 0.5 - tl.load(row + 1),
        )
        m = _select_column(sums, column, MOMENT_ONE)
        mx, my = _select_column(sums, column, MOMENT_X), _select_column(sums, column, MOMENT_Y)
        sums += tl.where(column == MOMENT_X, dx * m, tl.where(column == MOMENT_Y, dy * m, 0.0))
        sums += tl.where(column == MOMENT_XX, dx * (2 * mx + dx * m), 0.0)
        sums += tl.where(column == MOMENT_XY, dx * my + dy * (mx + dx * m), 0.0)
        sums += tl.where(column == MOMENT_YY, dy * (2 * my + dy * m), 0.0)
        sums += tl.where(column == ABSOLUTE_GRADIENT, tl.sum(tl.abs(d_log_alpha), 1, keep_dims=True), 0.0)
        tl.atomic_add(
            gaussian_sums + gaussian * ROW_SIZE + column, sums, (isect < end) & (column < COLUMN_COUNT), sem="relaxed"
        )
        remainder -= tl.sum(contribution, 0)
        transmittance = tl.min(transmittance_after, 0)
        start += chunk_size
