"""The CPU implementation of `dispatch.compute_weighted_quantile`, with one cell per SIMD lane."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from snapsplat.ops.cpu.simd import LANE_COUNT, broadcast, exp2, load, maximum, minimum, sqrt, store, where
from snapsplat.ops.cpu.threads import Float32Array, allocate_aligned, allocate_scratch, jit_kernel, parallel_for
from snapsplat.stereo.kernels.weighted_quantile.parameters import (
    AVERAGING_RADIUS_BINS,
    BIN_COUNT,
    COLOR_DISTANCE_SCALE,
    QUANTILE,
    SPATIAL_DISTANCE_SCALE,
    Cells,
    SupportPlanes,
)


def compute_weighted_quantile(cells: Cells, support_planes: SupportPlanes) -> Float[Tensor, " m"]:
    cell_count = cells.shape[1]
    cells = pad(cells, (0, -cell_count % LANE_COUNT))
    quantiles, planes = allocate_aligned(cells.shape[1]), support_planes.T.contiguous().numpy()
    parallel_for(_compute_quantiles, len(quantiles) // LANE_COUNT, cells.numpy(), planes, quantiles)
    return torch.from_numpy(quantiles[:cell_count])


@jit_kernel
def _compute_quantiles(
    start: int, stop: int, cells: Float32Array, planes: Float32Array, quantiles: Float32Array
) -> None:
    """Fill `quantiles` for the SIMD vectors `start` to `stop`, finding the quantile's bin by bisection."""
    scratch_size, stride = len(planes) * LANE_COUNT, len(quantiles)
    weights, predictions = allocate_scratch(scratch_size), allocate_scratch(scratch_size)
    for offset in range(start * LANE_COUNT, stop * LANE_COUNT, LANE_COUNT):
        x, y, weight_sum = load(cells, offset), load(cells, stride + offset), broadcast(0.0)
        red, green = load(cells, 2 * stride + offset), load(cells, 3 * stride + offset)
        blue = load(cells, 4 * stride + offset)
        for k in range(len(planes)):
            dx, dy = x - planes[k, 0], y - planes[k, 1]
            dr, dg, db = red - planes[k, 2], green - planes[k, 3], blue - planes[k, 4]
            squared_distance = dx * dx + dy * dy + SPATIAL_DISTANCE_SCALE**2
            color_weight = exp2(sqrt(dr * dr + dg * dg + db * db) * (-math.log2(math.e) / COLOR_DISTANCE_SCALE))
            weight = color_weight / (squared_distance * squared_distance)
            prediction = x * planes[k, 6] + y * planes[k, 7] + planes[k, 5]
            store(weights, k * LANE_COUNT, weight)
            store(predictions, k * LANE_COUNT, minimum(maximum(prediction, 0.0), BIN_COUNT - 0.01))
            weight_sum += weight
        quantile_bin, step = broadcast(0.0), BIN_COUNT // 2
        while step:
            weight_below, candidate_bin = broadcast(0.0), quantile_bin + step
            for k in range(0, scratch_size, LANE_COUNT):
                weight_below += where(load(predictions, k) < candidate_bin, load(weights, k), 0.0)
            quantile_bin, step = where(weight_below < weight_sum * QUANTILE, candidate_bin, quantile_bin), step // 2
        weight_sum = weighted_sum = broadcast(0.0)
        for k in range(0, scratch_size, LANE_COUNT):
            prediction = load(predictions, k)
            weight = where(
                prediction < quantile_bin - AVERAGING_RADIUS_BINS,
                0.0,
                where(prediction < quantile_bin + (AVERAGING_RADIUS_BINS + 1), load(weights, k), 0.0),
            )
            weight_sum, weighted_sum = weight_sum + weight, weighted_sum + weight * prediction
        store(quantiles, offset, weighted_sum / weight_sum)
