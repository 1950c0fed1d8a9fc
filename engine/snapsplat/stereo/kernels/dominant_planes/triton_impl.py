"""The CUDA implementation of `dispatch.fit_dominant_planes`: one launch for the fits, and one for the selection."""

import numpy as np
import triton
import triton.language as tl
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.triton_launch import BLOCK_SCALE, get_block_size, jit_unspecialized, launch_kernel
from snapsplat.ops.triton_port import Value
from snapsplat.stereo.kernels.dominant_planes import parameters

PLANES_PER_PROGRAM = BLOCK_SCALE
MAX_PLANE_COUNT = 64
DOMINANT_PLANE_COUNT = tl.constexpr(parameters.DOMINANT_PLANE_COUNT)
ITERATION_COUNT = tl.constexpr(len(parameters.TOLERANCE_SCALES))
RIDGE_WEIGHT = tl.constexpr(parameters.RIDGE_WEIGHT)


def fit_dominant_planes(
    points: Float[Tensor, "3 b n"], initial_planes: Float[Tensor, "3 b m"], tolerances: NDArray[np.float64]
) -> Float[Tensor, "3 b k"]:
    (_, view_count, point_count), plane_count = points.shape, initial_planes.shape[2]
    assert plane_count <= MAX_PLANE_COUNT
    planes, weights = points.new_empty(initial_planes.shape), points.new_empty(view_count, plane_count, point_count + 1)
    result = points.new_empty(3, view_count, parameters.DOMINANT_PLANE_COUNT)
    tolerance_table = get_device_constant(np.outer(tolerances, parameters.TOLERANCE_SCALES), points.device)
    tensors = points.contiguous(), initial_planes.contiguous(), tolerance_table, planes, weights
    grid, block_size = (triton.cdiv(plane_count, PLANES_PER_PROGRAM), view_count), get_block_size(point_count)
    launch_kernel(_refit_planes, grid, *tensors, point_count, plane_count, PLANES_PER_PROGRAM, block_size)
    arguments = planes, weights, result, point_count, plane_count, MAX_PLANE_COUNT, block_size
    launch_kernel(_select_planes, (view_count,), *arguments, num_warps=8)
    return result


@jit_unspecialized
def _refit_planes(
    points: Value,
    initial_planes: Value,
    tolerances: Value,
    planes: Value,
    weights: Value,
    point_count: Value,
    plane_count: Value,
    planes_per_program: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Write the refitted `planes`, and the `weights` of the last iteration, whose rows have one value of padding."""
    view, view_count = tl.program_id(1), tl.num_programs(1)
    plane = tl.program_id(0) * planes_per_program + tl.arange(0, planes_per_program)
    plane = view * plane_count + tl.minimum(plane, plane_count - 1)
    a = tl.load(initial_planes + plane).to(tl.float64)
    b = tl.load(initial_planes + view_count * plane_count + plane).to(tl.float64)
    c = tl.load(initial_planes + 2 * view_count * plane_count + plane).to(tl.float64)
    for iteration in range(ITERATION_COUNT):
        tolerance = tl.load(tolerances + view * ITERATION_COUNT + iteration).to(tl.float64)
        # The normal equations: the symmetric matrix [[n, su, sv], [su, suu, suv], [sv, suv, svv]], and (sy, suy, svy).
        zeros = tl.zeros([planes_per_program], tl.float64)
        n, su, sv, suu, suv, svv = zeros + RIDGE_WEIGHT, zeros, zeros, zeros + RIDGE_WEIGHT, zeros, zeros + RIDGE_WEIGHT
        sy, suy, svy = a * RIDGE_WEIGHT, b * RIDGE_WEIGHT, c * RIDGE_WEIGHT
        for start in range(0, point_count, block_size):
            index = start + tl.arange(0, block_size)[None, :]
            mask, values = index < point_count, points + view * point_count + index
            u, v = (
                tl.load(values, mask, 0.0).to(tl.float64),
                tl.load(values + view_count * point_count, mask, 0.0).to(tl.float64),
            )
            y = tl.load(values + 2 * view_count * point_count, mask, 0.0).to(tl.float64)
            residual = (a[:, None] + b[:, None] * u + c[:, None] * v - y) / tolerance
            weight = tl.where(mask & (residual * residual < 1), 1 - residual * residual, 0.0)
            tl.store(weights + plane[:, None] * (point_count + 1) + index, weight.to(tl.float32), mask)
            n, su, sv = n + tl.sum(weight, 1), su + tl.sum(weight * u, 1), sv + tl.sum(weight * v, 1)
            suu, suv = suu + tl.sum(weight * u * u, 1), suv + tl.sum(weight * u * v, 1)
            svv, sy = svv + tl.sum(weight * v * v, 1), sy + tl.sum(weight * y, 1)
            suy, svy = suy + tl.sum(weight * u * y, 1), svy + tl.sum(weight * v * y, 1)
        # Eliminate the intercept, and solve the remaining 2 x 2 system.
        uu, uv, vv = suu - su * su / n, suv - su * sv / n, svv - sv * sv / n
        uy, vy = suy - su * sy / n, svy - sv * sy / n
        b, c = (vv * uy - uv * vy) / (uu * vv - uv * uv), (uu * vy - uv * uy) / (uu * vv - uv * uv)
        a = (sy - b * su - c * sv) / n
    tl.store(planes + plane, a.to(tl.float32))
    tl.store(planes + view_count * plane_count + plane, b.to(tl.float32))
    tl.store(planes + 2 * view_count * plane_count + plane, c.to(tl.float32))


@jit_unspecialized
def _select_planes(
    planes: Value,
    weights: Value,
    result: Value,
    point_count: Value,
    plane_count: Value,
    max_plane_count: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    view, view_count, plane = tl.program_id(0), tl.num_programs(0), tl.arange(0, max_plane_count)
    rows, is_selected = (
        weights + (view * plane_count + plane[:, None]) * (point_count + 1),
        tl.zeros([max_plane_count], tl.float32),
    )
    for k in range(DOMINANT_PLANE_COUNT):
        scores = tl.zeros([max_plane_count], tl.float32)
        for start in range(0, point_count, block_size):
            index = start + tl.arange(0, block_size)[None, :]
            block = tl.load(rows + index, (plane[:, None] < plane_count) & (index < point_count), 0.0)
            scores += tl.sum(tl.where(tl.sum(block * is_selected[:, None], 0)[None, :] > 0, 0.0, block), 1)
        best = tl.minimum(tl.argmax(scores, 0), plane_count - 1)
        is_selected = tl.where(plane == best, 1.0, is_selected)
        for row in tl.static_range(3):
            value = tl.load(planes + (row * view_count + view) * plane_count + best)
            tl.store(result + (row * view_count + view) * DOMINANT_PLANE_COUNT + k, value)
