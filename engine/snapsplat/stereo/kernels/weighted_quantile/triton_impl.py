"""The CUDA implementation of `dispatch.compute_weighted_quantile`, with one cell per warp."""

import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.triton_launch import BLOCK_SCALE, clamp, get_element_indices, jit_unspecialized, launch_kernel
from snapsplat.ops.triton_port import Value
from snapsplat.stereo.kernels.weighted_quantile import parameters

CELLS_PER_PROGRAM = 4 * BLOCK_SCALE
COLOR_DISTANCE_SCALE = tl.constexpr(parameters.COLOR_DISTANCE_SCALE)
SPATIAL_DISTANCE_SCALE = tl.constexpr(parameters.SPATIAL_DISTANCE_SCALE)
QUANTILE = tl.constexpr(parameters.QUANTILE)
BIN_COUNT = tl.constexpr(parameters.BIN_COUNT)
BISECTION_STEP_COUNT = tl.constexpr(parameters.BIN_COUNT.bit_length() - 1)
AVERAGING_RADIUS_BINS = tl.constexpr(parameters.AVERAGING_RADIUS_BINS)


def compute_weighted_quantile(
    cells: Float[Tensor, "5 b m"], support_planes: Float[Tensor, "8 b n"]
) -> Float[Tensor, "b m"]:
    (_, view_count, cell_count), plane_count = cells.shape, support_planes.shape[2]
    quantiles, grid = cells.new_empty(view_count, cell_count), (triton.cdiv(cell_count, CELLS_PER_PROGRAM), view_count)
    arguments = cells.contiguous(), support_planes.contiguous(), quantiles, cell_count, plane_count
    launch_kernel(_compute_quantiles, grid, *arguments, CELLS_PER_PROGRAM, triton.next_power_of_2(plane_count))
    return quantiles


@jit_unspecialized
def _compute_quantiles(
    cells: Value,
    planes: Value,
    quantiles: Value,
    cell_count: Value,
    plane_count: Value,
    cells_per_program: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    view, cell = get_element_indices(cell_count, cells_per_program)
    cell_stride, plane_stride = tl.num_programs(1) * cell_count, tl.num_programs(1) * plane_count
    plane = tl.arange(0, block_size)[None, :]
    cell_values, plane_values = (
        cells + view * cell_count + cell[:, None],
        planes + view * plane_count + tl.minimum(plane, plane_count - 1),
    )
    x, y = tl.load(cell_values), tl.load(cell_values + cell_stride)
    dx, dy = x - tl.load(plane_values), y - tl.load(plane_values + plane_stride)
    spatial_term = dx * dx + dy * dy + SPATIAL_DISTANCE_SCALE * SPATIAL_DISTANCE_SCALE
    color_term = tl.zeros([cells_per_program, block_size], tl.float32)
    for row in tl.static_range(2, 5):
        difference = tl.load(cell_values + row * cell_stride) - tl.load(plane_values + row * plane_stride)
        color_term += difference * difference
    weights = tl.exp(tl.sqrt(color_term) * (-1.0 / COLOR_DISTANCE_SCALE)) / (spatial_term * spatial_term)
    weights = tl.where(plane < plane_count, weights, 0.0)
    predictions = x * tl.load(plane_values + 6 * plane_stride) + y * tl.load(plane_values + 7 * plane_stride)
    predictions = clamp(predictions + tl.load(plane_values + 5 * plane_stride), 0.0, BIN_COUNT - 0.01)
    threshold, quantile_bin = tl.sum(weights, 1) * QUANTILE, tl.zeros([cells_per_program], tl.float32)
    for step in tl.static_range(BISECTION_STEP_COUNT):
        candidate_bin = quantile_bin + BIN_COUNT / 2 ** (step + 1)
        weight_below = tl.sum(tl.where(predictions < candidate_bin[:, None], weights, 0.0), 1)
        quantile_bin = tl.where(weight_below < threshold, candidate_bin, quantile_bin)
    weights = tl.where(tl.abs(tl.floor(predictions) - quantile_bin[:, None]) <= AVERAGING_RADIUS_BINS, weights, 0.0)
    tl.store(quantiles + view * cell_count + cell, tl.sum(weights * predictions, 1) / tl.sum(weights, 1))
