"""The CPU implementation of `dispatch.compute_matching_cost`, with one hypothesis per SIMD lane.

`torch_impl` states the same formulas more readably. Colors here are in uint16 units.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.cpu.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    exp2,
    floor,
    gather_rows,
    load,
    maximum,
    minimum,
    reduce_any,
    reduce_sum,
    sqrt,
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
)
from snapsplat.stereo.kernels.matching_cost.parameters import COST_WEIGHTS, WINDOW_OFFSETS, CostWeights
from snapsplat.stereo.stereo_view import MIN_DISPARITY_SCALE_RATIO, UINT16_MAX, StereoView, compute_disparity_scale

PackedMaps = NDArray[np.uint16]

# Indices into the parameters of a source view, after its flattened 3 x 4 transfer matrix.
WIDTH, HEIGHT, MAX_INVERSE_DEPTH, MIN_DISPARITY_SCALE = range(12, 16)


def compute_matching_cost(
    reference: StereoView,
    source_views: Sequence[StereoView],
    planes: Float[Tensor, "3 h w k"],
    offsets: Float[Tensor, " d"],
) -> Float[Tensor, "h w d"]:
    window, sample_count = np.zeros((3, LANE_COUNT), np.float32), len(WINDOW_OFFSETS)
    window[:2, :sample_count], window[2, :sample_count] = np.transpose(WINDOW_OFFSETS), 1
    source_params = np.empty((len(source_views), 16), np.float32)
    max_pixel_count = max(source.gray.numel() for source in source_views)
    gray_quads, estimates = np.empty((2, len(source_views), max_pixel_count, 4), np.uint16)
    for k, source in enumerate(source_views):
        camera, pixel_count = source.camera, source.gray.numel()
        transfer = reference.camera.compute_transfer_matrix(camera)
        min_scale = MIN_DISPARITY_SCALE_RATIO * compute_disparity_scale(camera, reference.camera)
        source_params[k] = *transfer.flat, camera.width, camera.height, float(source.max_inverse_depth), min_scale
        gray_quads[k, :pixel_count], estimates[k, :pixel_count] = source.packed_gray_quads, source.packed_estimates
    cost = allocate_aligned(*reference.gray.shape, len(offsets))
    cost_weights = CostWeights._make(np.array(COST_WEIGHTS, np.float32))
    view_data = reference.packed_colors, window, sample_count, source_params, gray_quads, estimates
    parallel_for(_compute_rows, len(cost), cost_weights, *view_data, planes.contiguous().numpy(), offsets.numpy(), cost)
    return torch.from_numpy(cost)


@jit_inline
def _clamp_to_range(value: Any, upper_bound: Any) -> Any:
    return minimum(maximum(value, 0.0), upper_bound)


@jit_inline
def _sample_bilinear(gray_quads: PackedMaps, width: Any, u: Any, v: Any) -> Any:
    column, row = floor(u), floor(v)
    top_left, top_right, bottom_left, bottom_right = gather_rows(gray_quads, row * width + column)
    top = top_left + (top_right - top_left) * (u - column)
    bottom = bottom_left + (bottom_right - bottom_left) * (u - column)
    return top + (bottom - top) * (v - row)


@jit_kernel
def _compute_rows(
    start: int,
    stop: int,
    cost_weights: Any,
    reference_colors: PackedMaps,
    window: Float32Array,
    sample_count: int,
    source_params: Float32Array,
    source_gray_quads: PackedMaps,
    source_estimates: PackedMaps,
    planes: Float32Array,
    offsets: Float32Array,
    cost: Float32Array,
) -> None:
    """Fill the rows `start` to `stop` of `cost`.

    The packed maps are those of `StereoView`. The rows of `window` are the x offsets, the y offsets, and a mask that
    is 1 in the first `sample_count` lanes.
    """
    height, width, hypothesis_count = cost.shape
    window_weights = allocate_scratch(2 * LANE_COUNT)
    noise_variance = cost_weights.noise_std * cost_weights.noise_std * f32(UINT16_MAX * UINT16_MAX)
    for pixel in range(start * width, stop * width):
        # The bilateral weights and gray statistics of the reference window, with one window sample per lane.
        row, column = divmod(pixel, width)
        u, v = f32(column + 0.5), f32(row + 0.5)
        chroma_rg, chroma_bg = f32(reference_colors[pixel, 0]), f32(reference_colors[pixel, 1])
        gray = f32(reference_colors[pixel, 2])
        window_rg, window_bg, window_gray, _ = gather_rows(
            reference_colors,
            _clamp_to_range(load(window, LANE_COUNT) + row, height - 1) * width
            + _clamp_to_range(load(window, 0) + column, width - 1),
        )
        color_distance = (
            absolute(window_rg - chroma_rg) + absolute(window_bg - chroma_bg) + absolute(window_gray - gray)
        )
        weight = exp2(color_distance * (f32(-1 / UINT16_MAX) / cost_weights.bilateral_scale))
        weight = weight * load(window, 2 * LANE_COUNT)
        weight = weight * (f32(1) / reduce_sum(weight))
        centered = window_gray - gray - reduce_sum(weight * (window_gray - gray))
        variance = reduce_sum(weight * centered * centered) + noise_variance
        cost_range = cost_weights.textureless_occlusion_cost - cost_weights.occlusion_cost
        textureless_term = cost_range * f32(4) * noise_variance / (variance + f32(3) * noise_variance)
        occlusion_cost = cost_weights.occlusion_cost + textureless_term
        store(window_weights, 0, weight)
        store(window_weights, LANE_COUNT, weight * centered)

        for first_hypothesis in range(0, hypothesis_count, LANE_COUNT):
            index = pixel * hypothesis_count + first_hypothesis
            if planes.shape[3] == 1:
                inverse_depth = broadcast(planes[0, row, column, 0])
                grad_x, grad_y = broadcast(planes[1, row, column, 0]), broadcast(planes[2, row, column, 0])
            else:
                inverse_depth = load(planes, index)
                grad_x, grad_y = load(planes, index + cost.size), load(planes, index + 2 * cost.size)
            inverse_depth += load(offsets, first_hypothesis)
            min_cost, cost_sum, geometric_sum = broadcast(9.0), broadcast(0.0), broadcast(0.0)
            for source in range(len(source_params)):
                params, source_cost = source_params[source], broadcast(occlusion_cost)
                z = inverse_depth * params[11] + (params[8] * u + params[9] * v + params[10])
                inv_z = 1.0 / maximum(z, 1e-4)
                x = (inverse_depth * params[3] + (params[0] * u + params[1] * v + params[2])) * inv_z
                y = (inverse_depth * params[7] + (params[4] * u + params[5] * v + params[6])) * inv_z
                dz_du, dz_dv = grad_x * params[11] + params[8], grad_y * params[11] + params[9]
                dx_du = (grad_x * params[3] + params[0] - x * dz_du) * inv_z
                dx_dv = (grad_y * params[3] + params[1] - x * dz_dv) * inv_z
                dy_du = (grad_x * params[7] + params[4] - y * dz_du) * inv_z
                dy_dv = (grad_y * params[7] + params[5] - y * dz_dv) * inv_z
                is_inside = (z > 1e-4) & (x > 0.0) & (x < params[WIDTH]) & (y > 0.0) & (y < params[HEIGHT])
                is_visible = is_inside & (dx_du * dy_dv > dx_dv * dy_du)
                if reduce_any(is_visible):
                    max_x, max_y, gray_quads = (
                        params[WIDTH] - f32(1),
                        params[HEIGHT] - f32(1),
                        source_gray_quads[source],
                    )
                    mean = mean_square = covariance = value = broadcast(0.0)
                    for k in range(sample_count):
                        sample_x = _clamp_to_range(x - 0.5 + dx_du * window[0, k] + dx_dv * window[1, k], max_x)
                        sample_y = _clamp_to_range(y - 0.5 + dy_du * window[0, k] + dy_dv * window[1, k], max_y)
                        value = _sample_bilinear(gray_quads, params[WIDTH], sample_x, sample_y) - gray
                        mean = mean + value * window_weights[k]
                        mean_square = mean_square + value * window_weights[k] * value
                        covariance += value * window_weights[LANE_COUNT + k]
                    ncc = (covariance + noise_variance) / sqrt(
                        (maximum(mean_square - mean * mean, 0.0) + noise_variance) * variance
                    )
                    source_pixel = floor(_clamp_to_range(y, max_y)) * params[WIDTH] + floor(_clamp_to_range(x, max_x))
                    source_rg, source_bg, source_inverse_depth, confidence = gather_rows(
                        source_estimates[source], source_pixel
                    )
                    color_distance = absolute(source_rg - chroma_rg) + absolute(source_bg - chroma_bg) + absolute(value)
                    color_cost = minimum(color_distance * (f32(1 / UINT16_MAX) / cost_weights.max_color_distance), 1.0)
                    ncc_term = minimum(1.0 - ncc, 1.0) * (f32(1) - cost_weights.color_weight)
                    photometric = ncc_term + color_cost * cost_weights.color_weight

                    epipolar_x, epipolar_y = params[3] - x * params[11], params[7] - y * params[11]
                    confidence = confidence * f32(1 / UINT16_MAX)
                    disparity_scale = sqrt(epipolar_x * epipolar_x + epipolar_y * epipolar_y)
                    disparity_scale = maximum(disparity_scale, params[MIN_DISPARITY_SCALE])
                    residual_scale = disparity_scale * (f32(1) / cost_weights.consistency_tolerance_px)
                    residual = (
                        inverse_depth * inv_z - source_inverse_depth * (params[MAX_INVERSE_DEPTH] * f32(1 / UINT16_MAX))
                    ) * residual_scale
                    violation = _clamp_to_range(residual - 1.0, 1.0) * (
                        cost_weights.free_space_cost + color_cost * cost_weights.free_space_color_cost
                    )
                    reward = maximum(1.0 - absolute(residual), 0.0) * cost_weights.consistency_reward
                    geometric_sum += where(is_visible, confidence * (violation - reward), 0.0)
                    occlusion_term = (source_cost - photometric) * confidence * _clamp_to_range(-1.0 - residual, 1.0)
                    source_cost = where(is_visible, photometric + occlusion_term, source_cost)
                min_cost, cost_sum = minimum(min_cost, source_cost), cost_sum + source_cost
            weighted_sum = cost_sum * (f32(1) - cost_weights.best_source_weight) + geometric_sum
            mean = weighted_sum * (f32(1) / f32(len(source_params)))
            store(cost, index, min_cost * cost_weights.best_source_weight + mean)
