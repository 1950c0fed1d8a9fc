"""One fused optimization step on CUDA."""

import torch
import triton
import triton.language as tl
from jaxtyping import Float, UInt8
from torch import Tensor

from snapsplat.ops.cpu.simd import LANE_COUNT
from snapsplat.ops.cpu.threads import Float32Array
from snapsplat.ops.triton_port import Value, port_to_triton
from snapsplat.optimize.dense import loss, update
from snapsplat.optimize.dense.table import BATCH_STRIDE, COUNT_MULTIPLE, Table
from snapsplat.rasterizer.projection import CUTOFF_ALPHA, HEIGHT, WIDTH
from snapsplat.rasterizer.triton_impl.blend_pass import BlendPass
from snapsplat.rasterizer.triton_impl.projection import (
    allocate_projection,
    load_sums,
    project_gaussian,
    store_projection,
)

load_geometry, compute_blend_color = port_to_triton(update.load_geometry), port_to_triton(update.compute_blend_color)
update_gaussians = port_to_triton(update.update_gaussians)
compute_output_color = port_to_triton(loss.compute_output_color)
compute_window_weight = port_to_triton(loss.compute_window_weight)
compute_ssim_coefficients = port_to_triton(loss.compute_ssim_coefficients)
compute_color_gradient = port_to_triton(loss.compute_color_gradient)
compute_geometry_gradients = port_to_triton(loss.compute_geometry_gradients)

BLOCK_SIZE, TABLE_LANES, TABLE_STRIDE = map(tl.constexpr, (COUNT_MULTIPLE, LANE_COUNT, BATCH_STRIDE))
WINDOW_SIZE, WINDOW_AREA, MASKED_LABEL = map(tl.constexpr, (loss.WINDOW_SIZE, loss.WINDOW_AREA, loss.MASKED_LABEL))
STATISTIC_COUNT = tl.constexpr(loss.STATISTIC_COUNT)


def run_step(table: Table, params: Float32Array, target: UInt8[Tensor, "rows columns 4 64"]) -> Float[Tensor, " 8"]:
    """Render `table`, compare it with `target` and update it in place. Return the sum of the windows' statistics."""
    width, height, count = int(params[WIDTH]), int(params[HEIGHT]), len(table) * LANE_COUNT
    device_params, grid = torch.from_numpy(params).to(table.device, non_blocking=True), (count // COUNT_MULTIPLE,)
    projection = allocate_projection(count, table.device)
    _project_table[grid](table, device_params, *projection)
    blend_pass = BlendPass(projection, width, height, float(params[CUTOFF_ALPHA]))
    grad_image, statistics = (
        torch.empty_like(blend_pass.image),
        table.new_empty(*target.shape[:2], loss.STATISTIC_COUNT),
    )
    _compute_loss_gradient[target.shape[1], target.shape[0]](
        device_params, blend_pass.image, target, grad_image, statistics, width, height, num_warps=1
    )
    sums, total = blend_pass.compute_gaussian_sums(grad_image), statistics.sum((0, 1))
    _update_table[grid](table, device_params, sums, projection.tile_counts)
    return total


@triton.jit
def _locate_gaussians() -> Value:
    """Return the indices of the program's Gaussians, and the offsets of their first fields."""
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return index, index // TABLE_LANES * TABLE_STRIDE + index % TABLE_LANES


@triton.jit
def _project_table(table: Value, params: Value, projected: Value, depths: Value, tile_counts: Value) -> None:
    index, offset = _locate_gaussians()
    mean, scale, quat, opacity = load_geometry(table, offset)
    projection, color = project_gaussian(params, mean, scale, quat, opacity), mean
    if tl.max(projection[0].to(tl.int32)) > 0:
        color = compute_blend_color(table, offset, params, mean)
    store_projection(projected, depths, tile_counts, index, index >= 0, projection, opacity, color)


@triton.jit(do_not_specialize=["width", "height"])
def _compute_loss_gradient(
    params: Value, image: Value, target: Value, grad_image: Value, statistics: Value, width: Value, height: Value
) -> None:
    """One program per window."""
    lane, window = tl.arange(0, WINDOW_AREA), tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    x = tl.program_id(0) * WINDOW_SIZE + lane // 16 % 2 * 4 + lane % 4
    y = tl.program_id(1) * WINDOW_SIZE + lane // 32 * 4 + lane // 4 % 4
    is_inside, pixel, plane_size = (x < width) & (y < height), y * width + x, width * height
    window_target, window_statistics = target + window * 4 * WINDOW_AREA + lane, statistics + window * STATISTIC_COUNT
    label = tl.load(window_target + 3 * WINDOW_AREA).to(tl.float32)
    absolute_error, squared_error = tl.zeros_like(label), tl.zeros_like(label)
    for channel in tl.static_range(3):
        expected = tl.load(window_target + channel * WINDOW_AREA).to(tl.float32) / 255
        blended = tl.load(image + channel * plane_size + pixel, is_inside, 0.0)
        error = compute_output_color(params, channel, blended, expected, label)[0] - expected
        absolute_error, squared_error = absolute_error + tl.abs(error), squared_error + error * error
    weight = compute_window_weight(tl.sum(absolute_error))
    for channel in tl.static_range(3):
        expected = tl.load(window_target + channel * WINDOW_AREA).to(tl.float32) / 255
        blended = tl.load(image + channel * plane_size + pixel, is_inside, 0.0)
        color, derivative = compute_output_color(params, channel, blended, expected, label)
        color_sum, target_sum = tl.sum(color), tl.sum(expected)
        square_sum, product_sum = tl.sum(color * color + expected * expected), tl.sum(color * expected)
        coefficients = compute_ssim_coefficients(color_sum, target_sum, square_sum, product_sum)
        gradient = compute_color_gradient(color, expected, coefficients) * derivative * weight
        tl.store(grad_image + channel * plane_size + pixel, gradient, is_inside)
        tl.store(window_statistics + channel, weight * color_sum)
        tl.store(window_statistics + 3 + channel, weight * target_sum)
    tl.store(window_statistics + 6, tl.sum(squared_error))
    tl.store(window_statistics + 7, tl.sum(tl.where(label > MASKED_LABEL, 3.0, 0.0)))
    depth = tl.load(image + 3 * plane_size + pixel, is_inside, 0.0)
    d_depth, d_transmittance = compute_geometry_gradients(params, depth, label)
    tl.store(grad_image + 3 * plane_size + pixel, d_depth, is_inside)
    tl.store(grad_image + 4 * plane_size + pixel, d_transmittance, is_inside)


@triton.jit
def _update_table(table: Value, params: Value, sums: Value, tile_counts: Value) -> None:
    index, offset = _locate_gaussians()
    is_visible = tl.load(tile_counts + index) > 0
    if tl.max(is_visible.to(tl.int32)) > 0:
        update_gaussians(table, offset, params, load_sums(sums, index, is_visible))
