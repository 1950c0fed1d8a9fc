"""The CPU implementation of semi-global matching, with one label per SIMD lane.

An aggregation kernel traverses all PATH_DIRECTIONS at once, forward (`sign` = 1) or backward (-1), and keeps two rows
of path costs per direction. `shifts` and `p2` belong to the step that enters a pixel in the forward direction.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.cpu.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    lane_indices,
    load,
    minimum,
    reduce_min,
    store,
    where,
)
from snapsplat.ops.cpu.threads import (
    Float32Array,
    allocate_aligned,
    allocate_scratch,
    f32,
    jit_inline,
    jit_kernel,
    parallel_for,
    parallel_map,
)
from snapsplat.stereo.sgm_parameters import PATH_DIRECTIONS

PATH_COUNT = len(PATH_DIRECTIONS)
INFINITE_COST = 1e9  # finite, because fastmath assumes that no value is infinite


def select_labels(cost: Tensor, guide: Tensor, p2: Tensor, p1: float, has_planes: bool) -> Tensor:
    """Return per pixel the label with the lowest aggregated `cost` (h x w x d). `p2` is paths x h x w.

    If `has_planes`, `guide` has the plane of each label (3 x h x w x d). Otherwise it has the penalty-free label
    shifts (paths x h x w, int8), and the result has sub-label precision.
    """
    arrays = [tensor.contiguous().cpu().numpy() for tensor in (cost, guide, p2)]
    aggregated, labels = allocate_aligned(2, *cost.shape), allocate_aligned(*cost.shape[:2])
    aggregate_costs = aggregate_plane_costs if has_planes else aggregate_label_costs
    parallel_map(lambda k: aggregate_costs(1 - 2 * k, *arrays, np.float32(p1), aggregated[k]), range(2))
    parallel_for(_find_best_labels, len(cost), *aggregated, labels, not has_planes)
    return torch.from_numpy(labels).to(cost.device)


@jit_inline
def _get_scan_pixel(sign: int, scan_index: int, height: int, width: int) -> Any:
    return divmod(scan_index if sign > 0 else height * width - 1 - scan_index, width)


@jit_inline
def _get_buffer_index(path: int, y: int, x: int, width: int) -> int:
    return (y % 2 * PATH_COUNT + path) * width + x


@jit_kernel
def aggregate_label_costs(
    sign: int, cost: Float32Array, shifts: NDArray[np.int8], p2: Float32Array, p1: float, aggregated: Float32Array
) -> None:
    """Write the sum of the path costs to `aggregated`. A label change by `shifts` is free; one more costs `p1`."""
    height, width, label_count = cost.shape
    stride = label_count + LANE_COUNT  # the padding holds INFINITE_COST, for labels shifted out of range
    path_costs = allocate_scratch((2 * PATH_COUNT * width + 1) * stride)
    min_path_costs = allocate_scratch(2 * PATH_COUNT * width)
    path_costs[:] = INFINITE_COST
    for scan_index in range(height * width):
        y, x = _get_scan_pixel(sign, scan_index, height, width)
        offset = (y * width + x) * label_count
        for path in range(PATH_COUNT):
            previous_y, previous_x = y - sign * PATH_DIRECTIONS[path][0], x - sign * PATH_DIRECTIONS[path][1]
            has_previous = 0 <= previous_y < height and 0 <= previous_x < width
            read_offset, previous_min, jump_cost = 0, f32(0), f32(0)
            if has_previous:
                edge_y, edge_x = (y, x) if sign > 0 else (previous_y, previous_x)
                previous_index = _get_buffer_index(path, previous_y, previous_x, width)
                read_offset = previous_index * stride + LANE_COUNT - sign * shifts[path, edge_y, edge_x]
                previous_min = min_path_costs[previous_index]
                jump_cost = previous_min + p2[path, edge_y, edge_x]
            write_offset = _get_buffer_index(path, y, x, width) * stride + LANE_COUNT
            min_cost = broadcast(INFINITE_COST)
            for d in range(0, label_count, LANE_COUNT):
                path_cost = load(cost, offset + d)
                if has_previous:
                    step_cost = (
                        minimum(load(path_costs, read_offset + d - 1), load(path_costs, read_offset + d + 1)) + p1
                    )
                    path_cost += (
                        minimum(minimum(load(path_costs, read_offset + d), step_cost), jump_cost) - previous_min
                    )
                store(path_costs, write_offset + d, path_cost)
                store(aggregated, offset + d, path_cost + load(aggregated, offset + d) if path else path_cost)
                min_cost = minimum(min_cost, path_cost)
            min_path_costs[_get_buffer_index(path, y, x, width)] = reduce_min(min_cost)


@jit_kernel
def aggregate_plane_costs(
    sign: int, cost: Float32Array, planes: Float32Array, p2: Float32Array, p1: float, aggregated: Float32Array
) -> None:
    """Write the sum of the path costs to `aggregated`, for labels that are per-pixel `planes`.

    A transition costs `p1` times the sum of each plane's inverse depth error at the other's pixel, at most `p2`.
    """
    height, width, label_count = cost.shape
    path_costs = allocate_scratch(2 * PATH_COUNT * width * label_count)
    forward_depths, flat_planes = allocate_scratch(label_count), planes.reshape(-1)
    for scan_index in range(height * width):
        y, x = _get_scan_pixel(sign, scan_index, height, width)
        offset = (y * width + x) * label_count
        for path in range(PATH_COUNT):
            dy, dx = sign * PATH_DIRECTIONS[path][0], sign * PATH_DIRECTIONS[path][1]
            previous_y, previous_x, jump_cost = y - dy, x - dx, f32(0)
            has_previous = 0 <= previous_y < height and 0 <= previous_x < width
            previous_offset = (previous_y * width + previous_x) * label_count
            read_offset = _get_buffer_index(path, previous_y, previous_x, width) * label_count
            if has_previous:
                jump_cost = p2[path, y, x] if sign > 0 else p2[path, previous_y, previous_x]
                # Extrapolate the previous pixel's planes to this pixel.
                for d in range(previous_offset, previous_offset + label_count, LANE_COUNT):
                    increment = load(flat_planes, d + cost.size) * dx + load(flat_planes, d + 2 * cost.size) * dy
                    store(forward_depths, d - previous_offset, load(flat_planes, d) + increment)
            write_offset, min_cost = _get_buffer_index(path, y, x, width) * label_count, broadcast(INFINITE_COST)
            for d in range(offset, offset + label_count, LANE_COUNT):
                even_min = odd_min = broadcast(jump_cost)  # two accumulators hide the latency of `minimum`
                if has_previous:
                    inverse_depth = load(flat_planes, d)
                    backward_depth = (
                        inverse_depth
                        - load(flat_planes, d + cost.size) * dx
                        - load(flat_planes, d + 2 * cost.size) * dy
                    )
                    for k in range(label_count):
                        error = absolute(inverse_depth - forward_depths[np.uintp(k)])
                        error = error + absolute(backward_depth - flat_planes[np.uintp(previous_offset + k)])
                        even_min, odd_min = (
                            odd_min,
                            minimum(even_min, error * p1 + path_costs[np.uintp(read_offset + k)]),
                        )
                transition_cost, data_cost = minimum(even_min, odd_min), load(cost, d)
                store(path_costs, write_offset + d - offset, data_cost + transition_cost)
                # The data cost counts once per two paths. Once per path, it would outweigh the smoothness terms.
                store(aggregated, d, transition_cost + (load(aggregated, d) if path else data_cost * (PATH_COUNT / 2)))
                min_cost = minimum(min_cost, data_cost + transition_cost)
            min_path_cost = reduce_min(min_cost)
            for d in range(write_offset, write_offset + label_count, LANE_COUNT):
                store(path_costs, d, load(path_costs, d) - min_path_cost)


@jit_kernel
def _find_best_labels(
    start: int, stop: int, forward: Float32Array, backward: Float32Array, labels: Float32Array, interpolate: bool
) -> None:
    """Write the argmin of `forward + backward` to `labels`, refined by a parabola fit if `interpolate`."""
    _, width, label_count = forward.shape
    for y in range(start, stop):
        for x in range(width):
            offset, lane_costs, lane_labels = (y * width + x) * label_count, broadcast(INFINITE_COST), broadcast(0.0)
            for d in range(0, label_count, LANE_COUNT):
                cost = load(forward, offset + d) + load(backward, offset + d)
                lane_labels = where(cost < lane_costs, lane_indices() + d, lane_labels)
                lane_costs = minimum(lane_costs, cost)
            min_cost = reduce_min(lane_costs)
            labels[y, x] = best = int(reduce_min(where(lane_costs > min_cost, INFINITE_COST, lane_labels)))
            if interpolate and 0 < best < label_count - 1:
                cost_below = forward[y, x, best - 1] + backward[y, x, best - 1] - min_cost
                cost_above = forward[y, x, best + 1] + backward[y, x, best + 1] - min_cost
                labels[y, x] += (cost_below - cost_above) / max(2 * (cost_below + cost_above), 1e-6)
