"""The CUDA implementation of semi-global matching: one launch for all paths, with one scanline per warp."""

import numpy as np
import triton
import triton.language as tl
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.triton_launch import BLOCK_SCALE, clamp, get_element_indices, jit_unspecialized, launch_kernel
from snapsplat.ops.triton_port import Value
from snapsplat.stereo.sgm_parameters import PATH_DIRECTIONS

WARP_COUNT = 2
SCANLINES_PER_PROGRAM, PIXELS_PER_PROGRAM = WARP_COUNT * BLOCK_SCALE, 8 * BLOCK_SCALE**2
MIN_LABEL_BLOCK_SIZE = 128  # every plane sweep uses one compiled kernel
DIRECTION_COUNT = tl.constexpr(2 * len(PATH_DIRECTIONS))
INFINITE_COST = tl.constexpr(1e9)


def select_labels(
    cost: Float[Tensor, "b h w d"], guide: Tensor, p2: Tensor, p1: NDArray[np.float64], has_planes: bool
) -> Float[Tensor, "b h w"]:
    """Compute `numba_impl.select_labels` for each view."""
    view_count, height, width, label_count = cost.shape
    path_costs, labels = cost.new_empty(DIRECTION_COUNT.value, *cost.shape), cost.new_empty(view_count, height, width)
    block_size = max(triton.next_power_of_2(label_count), 1 if has_planes else MIN_LABEL_BLOCK_SIZE)
    tensors = cost.contiguous(), guide.contiguous(), p2.contiguous(), get_device_constant(p1, cost.device), path_costs
    scanline_count = max(height, width) if labels.numel() else 0
    grid = triton.cdiv(scanline_count, SCANLINES_PER_PROGRAM), view_count, DIRECTION_COUNT.value
    arguments = *tensors, height, width, label_count, SCANLINES_PER_PROGRAM, block_size, has_planes
    launch_kernel(_aggregate_scanlines, grid, *arguments, num_warps=WARP_COUNT)
    sizes = height * width, label_count, PIXELS_PER_PROGRAM, block_size, not has_planes
    launch_kernel(
        _find_best_labels, (triton.cdiv(height * width, PIXELS_PER_PROGRAM), view_count), path_costs, labels, *sizes
    )
    return labels


@triton.jit
def _gather_labels(costs: Value, labels: Value, block_size: tl.constexpr) -> Value:
    values = tl.gather(costs, clamp(labels, 0, block_size - 1), 1)
    return tl.where((labels >= 0) & (labels < block_size), values, INFINITE_COST)


@jit_unspecialized
def _aggregate_scanlines(
    cost: Value,
    guide: Value,
    p2: Value,
    p1_values: Value,
    path_costs: Value,
    height: Value,
    width: Value,
    label_count: Value,
    scanlines_per_program: tl.constexpr,
    block_size: tl.constexpr,
    has_planes: tl.constexpr,
) -> None:
    """Diagonals wrap around and restart, so all scanlines of a path are equally long."""
    path, sign = tl.program_id(2) // 2, 1 - 2 * (tl.program_id(2) % 2)
    dy, dx = sign * tl.minimum(path, 1), sign * tl.where(path == 1, 0, tl.where(path == 3, -1, 1))
    scanline_count = tl.where(path == 0, height, width)
    view, scanline = get_element_indices(scanline_count, scanlines_per_program)
    length = tl.where(tl.program_id(0) * scanlines_per_program < scanline_count, tl.where(path == 0, width, height), 0)
    y = tl.where(path == 0, scanline[:, None], tl.where(sign > 0, 0, height - 1))
    x = tl.where(path == 0, tl.where(sign > 0, 0, width - 1), scanline[:, None])
    labels, view_count = tl.arange(0, block_size)[None, :], tl.num_programs(1).to(tl.int64)
    mask, volume_size, p1 = labels < label_count, view_count * height * width * label_count, tl.load(p1_values + view)
    path_costs += tl.program_id(2) * volume_size
    # The previous pixel's normalized path costs, and its planes' inverse depths at that pixel and at this one.
    previous_costs = tl.zeros([scanlines_per_program, block_size], tl.float32)
    previous_depths = tl.zeros([scanlines_per_program, block_size], tl.float32)
    forward_depths = tl.zeros([scanlines_per_program, block_size], tl.float32)
    for step in range(length):
        has_previous = (x - dx >= 0) & (x - dx < width) & (step > 0)
        offsets = ((view * height + y) * width + x) * label_count + labels
        edge_row = (path * view_count + view) * height + tl.where(sign > 0, y, y - dy)
        edge_offset = edge_row * width + tl.where(sign > 0, x, x - dx)
        if has_planes:
            inverse_depth = tl.load(guide + offsets, mask, 0.0)
            grad_x = tl.load(guide + volume_size + offsets, mask, 0.0)
            increment = grad_x * dx + tl.load(guide + 2 * volume_size + offsets, mask, 0.0) * dy
            forward_errors = tl.abs(inverse_depth[:, :, None] - forward_depths[:, None, :])
            backward_errors = tl.abs((inverse_depth - increment)[:, :, None] - previous_depths[:, None, :])
            transition_cost = tl.min((forward_errors + backward_errors) * p1 + previous_costs[:, None, :], 2)
            previous_depths, forward_depths = inverse_depth, inverse_depth + increment
        else:
            free_labels = labels - sign * tl.load(guide + edge_offset, has_previous, 0).to(tl.int32)
            cost_below = _gather_labels(previous_costs, free_labels - 1, block_size)
            step_cost = tl.minimum(cost_below, _gather_labels(previous_costs, free_labels + 1, block_size)) + p1
            transition_cost = tl.minimum(_gather_labels(previous_costs, free_labels, block_size), step_cost)
        transition_cost = tl.minimum(transition_cost, tl.load(p2 + edge_offset, has_previous, 0.0))
        data_cost = tl.load(cost + offsets, mask, INFINITE_COST)
        tl.store(path_costs + offsets, transition_cost + data_cost * (0.5 if has_planes else 1.0), mask)
        previous_costs = data_cost + transition_cost - tl.min(data_cost + transition_cost, 1)[:, None]
        y, x = y + dy, (x + dx + width) % width


@jit_unspecialized
def _find_best_labels(
    path_costs: Value,
    best_labels: Value,
    pixel_count: Value,
    label_count: Value,
    pixels_per_program: tl.constexpr,
    block_size: tl.constexpr,
    interpolate: tl.constexpr,
) -> None:
    """Write the argmin of the summed `path_costs`, refined by a parabola fit if `interpolate`."""
    view, pixel = get_element_indices(pixel_count, pixels_per_program)
    labels, volume_size = tl.arange(0, block_size)[None, :], tl.num_programs(1).to(tl.int64) * pixel_count * label_count
    inputs = path_costs + (view * pixel_count + pixel[:, None]) * label_count + labels
    total = tl.zeros([pixels_per_program, block_size], tl.float32)
    for direction in tl.static_range(DIRECTION_COUNT):
        total += tl.load(inputs + direction * volume_size, labels < label_count, INFINITE_COST)
    excess = total - tl.min(total, 1)[:, None]
    best = tl.min(tl.where(excess > 0, label_count - 1, labels), 1)
    result = best.to(tl.float32)
    if interpolate:
        cost_below = tl.sum(tl.where(labels == best[:, None] - 1, excess, 0.0), 1)
        cost_above = tl.sum(tl.where(labels == best[:, None] + 1, excess, 0.0), 1)
        parabola_offset = (cost_below - cost_above) / tl.maximum(2 * (cost_below + cost_above), 1e-6)
        result += tl.where((best > 0) & (best < label_count - 1), parabola_offset, 0.0)
    tl.store(best_labels + view * pixel_count + pixel, result)
