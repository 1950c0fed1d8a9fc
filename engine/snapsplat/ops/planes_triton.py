"""The Triton implementations of the filters in `planes`, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snapsplat.ops import plane_parameters
from snapsplat.ops.triton_launch import clamp, get_element_indices, jit_unspecialized, launch_per_element, load_clamped
from snapsplat.ops.triton_port import Value

MAX_SURFACE_SLOPE = tl.constexpr(plane_parameters.MAX_SURFACE_SLOPE)
MIN_CONFIDENCE_WEIGHT = tl.constexpr(plane_parameters.MIN_CONFIDENCE_WEIGHT)
GRADIENT_PRIOR_WEIGHT = tl.constexpr(plane_parameters.GRADIENT_PRIOR_WEIGHT)


def smooth_planes(planes: Tensor, focal_length: Tensor | float, radius: int, confidence: Tensor | None) -> Tensor:
    planes, (height, width), view_count = planes.contiguous(), planes.shape[-2:], planes.shape[1:-2].numel()
    if not isinstance(focal_length, Tensor):
        focal_length = planes.new_full([view_count], focal_length)
    result, weights = torch.empty_like(planes), planes if confidence is None else confidence.contiguous()
    arguments = planes, focal_length.contiguous(), weights, int(confidence is not None), radius, result, height, width
    launch_per_element(_smooth_planes, height * width, view_count, *arguments)
    return result


def apply_median_filter(values: Tensor) -> Tensor:
    values, (height, width) = values.contiguous(), values.shape[-2:]
    result = torch.empty_like(values)
    launch_per_element(_apply_median_filter, height * width, values.shape[:-2].numel(), values, result, height, width)
    return result


@jit_unspecialized
def _smooth_planes(
    planes: Value,
    focal_lengths: Value,
    confidence: Value,
    has_confidence: Value,
    radius: Value,
    result: Value,
    height: Value,
    width: Value,
    block_size: tl.constexpr,
) -> None:
    view, pixel = get_element_indices(height * width, block_size)
    row, column, focal_length = pixel // width, pixel % width, tl.load(focal_lengths + view)
    view_offset, stride = view * height * width, tl.num_programs(1).to(tl.int64) * height * width
    depths, grads_x, grads_y = planes + view_offset, planes + view_offset + stride, planes + view_offset + 2 * stride
    sum_x, sum_y = tl.zeros([block_size], tl.float32), tl.zeros([block_size], tl.float32)
    weight_sum = tl.zeros([block_size], tl.float32)
    for dy in range(-radius, radius + 1):
        y = clamp(row + dy, 0, height - 1)
        row_start, up, down = y * width, tl.minimum(y, 1) * width, tl.minimum(height - 1 - y, 1) * width
        for dx in range(-radius, radius + 1):
            x = tl.minimum(tl.maximum(column + dx, 0), width - 1)
            index = row_start + x
            center_pointer = depths + index
            step_x = tl.load(center_pointer + tl.minimum(width - 1 - x, 1)) - tl.load(center_pointer - tl.minimum(x, 1))
            step_y = tl.load(center_pointer + down) - tl.load(center_pointer - up)
            scale = focal_length / tl.load(center_pointer)
            error_x = (0.5 * step_x - tl.load(grads_x + index)) * scale
            error_y = (0.5 * step_y - tl.load(grads_y + index)) * scale
            weight = tl.where(error_x * error_x + error_y * error_y < MAX_SURFACE_SLOPE * MAX_SURFACE_SLOPE, 1.0, 0.0)
            if has_confidence != 0:
                weight *= tl.load(confidence + view_offset + index) + MIN_CONFIDENCE_WEIGHT
            sum_x, sum_y, weight_sum = sum_x + 0.5 * step_x * weight, sum_y + 0.5 * step_y * weight, weight_sum + weight
    prior_weight = (2 * radius + 1) * (2 * radius + 1) * GRADIENT_PRIOR_WEIGHT
    outputs = result + view_offset + pixel
    tl.store(outputs + stride, (sum_x + prior_weight * tl.load(grads_x + pixel)) / (weight_sum + prior_weight))
    tl.store(outputs + 2 * stride, (sum_y + prior_weight * tl.load(grads_y + pixel)) / (weight_sum + prior_weight))

    center = tl.load(depths + pixel)
    depth_sum, pair_weight_sum = center, tl.full([block_size], 1.0, tl.float32)
    for k in tl.static_range(4):
        first = load_clamped(depths, row + (k // 3 - 1), column + (k % 3 - 1), height, width)
        pair_mean = 0.5 * (first + load_clamped(depths, row - (k // 3 - 1), column - (k % 3 - 1), height, width))
        pair_weight = tl.where(tl.abs((pair_mean - center) * (focal_length / center)) < MAX_SURFACE_SLOPE / 2, 2.0, 0.0)
        depth_sum, pair_weight_sum = depth_sum + pair_mean * pair_weight, pair_weight_sum + pair_weight
    tl.store(outputs, depth_sum / pair_weight_sum)


@triton.jit
def _compute_median(a: Value, b: Value, c: Value) -> Value:
    return clamp(c, tl.minimum(a, b), tl.maximum(a, b))


@triton.jit
def _sort_column(image: Value, row: Value, column: Value, height: Value, width: Value) -> Value:
    a, b = load_clamped(image, row - 1, column, height, width), load_clamped(image, row, column, height, width)
    c = load_clamped(image, row + 1, column, height, width)
    return tl.minimum(tl.minimum(a, b), c), _compute_median(a, b, c), tl.maximum(tl.maximum(a, b), c)


@jit_unspecialized
def _apply_median_filter(values: Value, result: Value, height: Value, width: Value, block_size: tl.constexpr) -> None:
    view, pixel = get_element_indices(height * width, block_size)
    image, row, column = values + view * height * width, pixel // width, pixel % width
    min_a, median_a, max_a = _sort_column(image, row, column - 1, height, width)
    min_b, median_b, max_b = _sort_column(image, row, column, height, width)
    min_c, median_c, max_c = _sort_column(image, row, column + 1, height, width)
    low, high = tl.maximum(tl.maximum(min_a, min_b), min_c), tl.minimum(tl.minimum(max_a, max_b), max_c)
    tl.store(
        result + view * height * width + pixel,
        _compute_median(low, _compute_median(median_a, median_b, median_c), high),
    )
