"""The CUDA implementation of `dispatch.compute_matching_cost`, with one hypothesis per thread.

`torch_impl` states the same formulas more readably.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.triton_launch import clamp, get_element_indices, jit_unspecialized, launch_per_element
from snapsplat.ops.triton_port import Value
from snapsplat.stereo.kernels.matching_cost.parameters import COST_WEIGHTS
from snapsplat.stereo.kernels.source_table import (
    ROW_SIZE,
    clamp_coordinate,
    create_source_table,
    get_source_size,
    project_to_source,
)
from snapsplat.stereo.stereo_view import StereoView

BILATERAL_SCALE = tl.constexpr(COST_WEIGHTS.bilateral_scale)
NOISE_VARIANCE = tl.constexpr(COST_WEIGHTS.noise_std**2)
COLOR_WEIGHT = tl.constexpr(COST_WEIGHTS.color_weight)
MAX_COLOR_DISTANCE = tl.constexpr(COST_WEIGHTS.max_color_distance)
OCCLUSION_COST = tl.constexpr(COST_WEIGHTS.occlusion_cost)
TEXTURELESS_OCCLUSION_COST = tl.constexpr(COST_WEIGHTS.textureless_occlusion_cost)
BEST_SOURCE_WEIGHT = tl.constexpr(COST_WEIGHTS.best_source_weight)
CONSISTENCY_TOLERANCE_PX = tl.constexpr(COST_WEIGHTS.consistency_tolerance_px)
CONSISTENCY_REWARD = tl.constexpr(COST_WEIGHTS.consistency_reward)
FREE_SPACE_COST = tl.constexpr(COST_WEIGHTS.free_space_cost)
FREE_SPACE_COLOR_COST = tl.constexpr(COST_WEIGHTS.free_space_color_cost)


def compute_matching_cost(
    reference: StereoView,
    source_views: Sequence[StereoView],
    planes: Float[Tensor, "3 b h w k"],
    offsets: Float[Tensor, "b d"],
) -> Float[Tensor, "b h w d"]:
    (_, view_count, height, width, plane_count), label_count = planes.shape, offsets.shape[1]
    cost = planes.new_empty(view_count, height, width, label_count)
    source_maps = torch.cat([maps.flatten() for source in source_views for maps in (source.colors, source.estimate)])
    tensors = reference.colors.contiguous(), source_maps, create_source_table(reference, source_views)
    sizes = height, width, label_count, plane_count, len(source_views)
    arguments = *tensors, planes.contiguous(), offsets.contiguous(), cost, *sizes
    launch_per_element(_compute_costs, height * width * label_count, view_count, *arguments)
    return cost


@triton.jit
def _sample_bilinear(image: Value, x: Value, y: Value, height: Value, width: Value) -> Value:
    x, y = clamp_coordinate(x - 0.5, width), clamp_coordinate(y - 0.5, height)
    left, top = x.to(tl.int32), y.to(tl.int32)
    corner, right, down = (
        image + (top * width + left),
        tl.minimum(width - 1 - left, 1),
        tl.minimum(height - 1 - top, 1) * width,
    )
    top_left, bottom_left = tl.load(corner), tl.load(corner + down)
    upper = top_left + (tl.load(corner + right) - top_left) * (x - left)
    lower = bottom_left + (tl.load(corner + down + right) - bottom_left) * (x - left)
    return upper + (lower - upper) * (y - top)


@jit_unspecialized
def _compute_costs(
    colors: Value,
    source_maps: Value,
    source_table: Value,
    planes: Value,
    offsets: Value,
    cost: Value,
    height: Value,
    width: Value,
    label_count: Value,
    plane_count: Value,
    source_count: Value,
    block_size: tl.constexpr,
) -> None:
    """`source_maps` has, per source, the three colors, the inverse depth and the confidence, each for all views."""
    view, element = get_element_indices(height * width * label_count, block_size)
    view_count, pixel, label = tl.num_programs(1).to(tl.int64), element // label_count, element % label_count
    row, column, stride = pixel // width, pixel % width, view_count * height * width
    plane = planes + view * height * width * plane_count + (pixel * plane_count + tl.minimum(label, plane_count - 1))
    inverse_depth = tl.load(plane) + tl.load(offsets + view * label_count + label)
    grad_x, grad_y = tl.load(plane + stride * plane_count), tl.load(plane + 2 * stride * plane_count)
    colors += view * height * width
    chroma_rg, chroma_bg = tl.load(colors + pixel), tl.load(colors + stride + pixel)
    gray, zeros = tl.load(colors + 2 * stride + pixel), tl.zeros([block_size], tl.float32)

    # The bilateral weights and gray statistics of the 3 x 3 reference window.
    weights, differences = (), ()
    weight_sum, reference_mean, variance = zeros, zeros, zeros
    for k in tl.static_range(9):
        neighbor = colors + (
            clamp(row + (k // 3 - 1), 0, height - 1) * width + clamp(column + (k % 3 - 1), 0, width - 1)
        )
        difference = tl.load(neighbor + 2 * stride) - gray
        distance = tl.abs(tl.load(neighbor) - chroma_rg) + tl.abs(tl.load(neighbor + stride) - chroma_bg)
        weight = tl.exp2((distance + tl.abs(difference)) * (-1.0 / BILATERAL_SCALE))
        weights, differences = weights + (weight,), differences + (difference,)  # type: ignore[assignment]  # noqa: RUF005
        weight_sum, reference_mean = weight_sum + weight, reference_mean + weight * difference
        variance += weight * difference * difference
    normalizer = 1.0 / weight_sum
    reference_mean *= normalizer
    variance = tl.maximum(variance * normalizer - reference_mean * reference_mean, 0.0) + NOISE_VARIANCE
    textureless_fraction = 4 * NOISE_VARIANCE / (variance + 3 * NOISE_VARIANCE)
    occlusion_cost = textureless_fraction * (TEXTURELESS_OCCLUSION_COST - OCCLUSION_COST) + OCCLUSION_COST

    cost_sum, min_cost, geometric_sum = zeros, zeros + 9.0, zeros
    for source in range(source_count):
        transfer = source_table + (source * view_count + view) * ROW_SIZE
        source_height, source_width = get_source_size(transfer)
        maps, source_stride = (
            source_maps + view * source_height * source_width,
            view_count * source_height * source_width,
        )
        x, y, inv_z, is_inside, disparity_scale = project_to_source(transfer, column + 0.5, row + 0.5, inverse_depth)
        epipole_x, epipole_y, epipole_z = tl.load(transfer + 3), tl.load(transfer + 7), tl.load(transfer + 11)
        dz_du, dz_dv = tl.load(transfer + 8) + epipole_z * grad_x, tl.load(transfer + 9) + epipole_z * grad_y
        dx_du = (tl.load(transfer) + epipole_x * grad_x - x * dz_du) * inv_z
        dx_dv = (tl.load(transfer + 1) + epipole_x * grad_y - x * dz_dv) * inv_z
        dy_du = (tl.load(transfer + 4) + epipole_y * grad_x - y * dz_du) * inv_z
        dy_dv = (tl.load(transfer + 5) + epipole_y * grad_y - y * dz_dv) * inv_z
        is_visible = is_inside & (dx_du * dy_dv > dx_dv * dy_du)

        mean, mean_square, covariance, center_difference = zeros, zeros, zeros, zeros
        for j in tl.static_range(9):
            sample_x = x + dx_du * (j % 3 - 1) + dx_dv * (j // 3 - 1)
            sample_y = y + dy_du * (j % 3 - 1) + dy_dv * (j // 3 - 1)
            value = _sample_bilinear(maps + 2 * source_stride, sample_x, sample_y, source_height, source_width) - gray
            weighted = weights[j] * normalizer * value  # type: ignore[misc]
            mean, mean_square = mean + weighted, mean_square + weighted * value
            covariance += weighted * (differences[j] - reference_mean)  # type: ignore[misc]
            if j == 4:
                center_difference = value
        source_variance = tl.maximum(mean_square - mean * mean, 0.0) + NOISE_VARIANCE
        ncc = (covariance + NOISE_VARIANCE) * tl.rsqrt(source_variance * variance)
        source_row, source_column = clamp_coordinate(y, source_height), clamp_coordinate(x, source_width)
        nearest = maps + (source_row.to(tl.int32) * source_width + source_column.to(tl.int32))
        color_distance = tl.abs(tl.load(nearest) - chroma_rg) + tl.abs(tl.load(nearest + source_stride) - chroma_bg)
        color_cost = tl.minimum((color_distance + tl.abs(center_difference)) / MAX_COLOR_DISTANCE, 1.0)
        photometric = tl.minimum(1 - ncc, 1.0) * (1 - COLOR_WEIGHT) + color_cost * COLOR_WEIGHT

        source_inverse_depth, confidence = tl.load(nearest + 3 * source_stride), tl.load(nearest + 4 * source_stride)
        residual = (inverse_depth * inv_z - source_inverse_depth) * disparity_scale / CONSISTENCY_TOLERANCE_PX
        violation = clamp(residual - 1, 0.0, 1.0) * (color_cost * FREE_SPACE_COLOR_COST + FREE_SPACE_COST)
        reward = tl.maximum(1 - tl.abs(residual), 0.0) * CONSISTENCY_REWARD
        photometric += (occlusion_cost - photometric) * confidence * clamp(-1 - residual, 0.0, 1.0)
        photometric = tl.where(is_visible, photometric, occlusion_cost)
        cost_sum, min_cost = cost_sum + photometric, tl.minimum(min_cost, photometric)
        geometric_sum += tl.where(is_visible, confidence * (violation - reward), 0.0)
        source_maps += 5 * source_stride
    total = (cost_sum * (1 - BEST_SOURCE_WEIGHT) + geometric_sum) / source_count + min_cost * BEST_SOURCE_WEIGHT
    tl.store(cost + view * height * width * label_count + element, total)
