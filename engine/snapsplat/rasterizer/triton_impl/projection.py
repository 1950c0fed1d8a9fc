"""Kernels that project Gaussians and backpropagate through the projection."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int
from torch import Tensor

from snapsplat.ops.triton_port import Value, port_to_triton
from snapsplat.rasterizer import projection as portable

project_gaussian = port_to_triton(portable.project_gaussian)
project_gaussian_backward = port_to_triton(portable.project_gaussian_backward)

BLOCK_SIZE = tl.constexpr(128)  # Gaussians per program
ROW_SIZE = tl.constexpr(16)  # floats per Gaussian in `projected` and in its sums: one 64-byte memory transaction
# The columns of `projected` after those of `rasterizer.projection`: the tile box's corner, and its width in tiles.
FIRST_TILE_COLUMN, FIRST_TILE_ROW, BOX_COLUMNS = map(tl.constexpr, (11, 12, 13))
TILE_WIDTH, TILE_HEIGHT = tl.constexpr(8), tl.constexpr(8)  # pixels
ALPHA_THRESHOLD, MOMENT_ONE, RED = map(tl.constexpr, (portable.ALPHA_THRESHOLD, portable.MOMENT_ONE, portable.RED))


class Projection(NamedTuple):
    projected: Float[Tensor, "n 16"]  # the rows of culled Gaussians are not written
    depths: Float[Tensor, " n"]
    tile_counts: Int[Tensor, " n"]  # of the bounding box; 0 for a culled Gaussian


def allocate_projection(count: int, device: torch.device) -> Projection:
    projected, depths = torch.empty(count, ROW_SIZE.value, device=device), torch.empty(count, device=device)
    return Projection(projected, depths, torch.empty(count, dtype=torch.int32, device=device))


@triton.jit
def store_projection(
    projected: Value,
    depths: Value,
    tile_counts: Value,
    index: Value,
    mask: Value,
    projection: Value,
    opacity: Value,
    color: Value,
) -> None:
    """Store the result of `project_gaussian` for the Gaussians at `index`, where `mask` is set."""
    is_visible, box, mean2d, conic, depth, cutoff = projection
    left, top = tl.floor(box[0] / TILE_WIDTH), tl.floor(box[1] / TILE_HEIGHT)
    columns, rows = tl.floor(box[2] / TILE_WIDTH) - left + 1, tl.floor(box[3] / TILE_HEIGHT) - top + 1
    shape = mean2d[0], mean2d[1], conic[0], conic[1], conic[2], opacity
    rest = color[0], color[1], color[2], depth, cutoff, left, top, columns
    for k in tl.static_range(6):
        tl.store(projected + index * ROW_SIZE + k, shape[k], mask & is_visible)
    for k in tl.static_range(8):
        tl.store(projected + index * ROW_SIZE + RED + k, rest[k], mask & is_visible)
    tl.store(depths + index, depth, mask)
    tl.store(tile_counts + index, tl.where(is_visible, columns * rows, 0.0).to(tl.int32), mask)


@triton.jit
def _load_three(pointer: Value, mask: Value, fill_value: Value) -> Value:
    return (
        tl.load(pointer, mask, fill_value),
        tl.load(pointer + 1, mask, fill_value),
        tl.load(pointer + 2, mask, fill_value),
    )


@triton.jit
def load_sums(sums: Value, index: Value, mask: Value) -> Value:
    """Return the 12 sums that `rasterizer.projection` lists, or zeros where `mask` is not set."""
    row = sums + index * ROW_SIZE
    a, b = _load_three(row, mask, 0.0), _load_three(row + 3, mask, 0.0)
    c, d = _load_three(row + 6, mask, 0.0), _load_three(row + 9, mask, 0.0)
    return a[0], a[1], a[2], b[0], b[1], b[2], c[0], c[1], c[2], d[0], d[1], d[2]


@triton.jit
def _load_geometry(means: Value, scales: Value, quats: Value, opacities: Value, index: Value, mask: Value) -> Value:
    w, x, y = _load_three(quats + 4 * index, mask, 1.0)
    quat, opacity = (w, x, y, tl.load(quats + 4 * index + 3, mask, 1.0)), tl.load(opacities + index, mask, 0.0)
    return _load_three(means + 3 * index, mask, 0.0), _load_three(scales + 3 * index, mask, 1.0), quat, opacity


@triton.jit(do_not_specialize=["count"])
def project_gaussians(
    camera_params: Value, means: Value, scales: Value, quats: Value, opacities: Value, colors: Value,
    projected: Value, depths: Value, tile_counts: Value, count: Value,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < count
    mean, scale, quat, opacity = _load_geometry(means, scales, quats, opacities, index, mask)
    projection = project_gaussian(camera_params, mean, scale, quat, opacity)
    color = _load_three(colors + 3 * index, mask, 0.0)
    store_projection(projected, depths, tile_counts, index, mask, projection, opacity, color)


@triton.jit(do_not_specialize=["count"])
def project_gaussians_backward(
    camera_params: Value, means: Value, scales: Value, quats: Value, opacities: Value, gaussian_sums: Value,
    d_means: Value, d_scales: Value, d_quats: Value, d_opacities: Value, d_colors: Value, count: Value,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < count
    mean, scale, quat, opacity = _load_geometry(means, scales, quats, opacities, index, mask)
    sums = load_sums(gaussian_sums, index, mask)
    gradients = project_gaussian_backward(camera_params, mean, scale, quat, sums)
    for k in tl.static_range(3):
        tl.store(d_means + 3 * index + k, gradients[0][k], mask)
        tl.store(d_scales + 3 * index + k, gradients[1][k], mask)
        tl.store(d_colors + 3 * index + k, sums[RED + k], mask)
    for k in tl.static_range(4):
        tl.store(d_quats + 4 * index + k, gradients[2][k], mask)
    tl.store(d_opacities + index, sums[MOMENT_ONE] / tl.maximum(opacity, ALPHA_THRESHOLD), mask)
