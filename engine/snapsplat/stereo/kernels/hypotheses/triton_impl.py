"""The CUDA implementation of `dispatch.gather_hypotheses`, with one hypothesis per thread."""

import numpy as np
import triton.language as tl
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.triton_launch import clamp, get_element_indices, jit_unspecialized, launch_per_element
from snapsplat.ops.triton_port import Value


def gather_hypotheses(
    pool: Float[Tensor, "3 b n"],
    row_offsets: NDArray[np.int32],
    column_offsets: NDArray[np.int32],
    perturbations: NDArray[np.float32],
    min_inverse_depths: NDArray[np.float64],
    max_inverse_depths: NDArray[np.float64],
) -> Float[Tensor, "3 b h w k"]:
    (_, view_count, pool_size), height, (width, count) = pool.shape, len(row_offsets), column_offsets.shape
    hypotheses = pool.new_empty(3, view_count, height, width, count)
    offsets = copy_to_device(np.vstack([row_offsets, column_offsets]), pool.device)
    table = copy_to_device(np.column_stack([min_inverse_depths, max_inverse_depths, perturbations]), pool.device)
    arguments = pool.contiguous(), offsets, table, hypotheses, pool_size, height, width, count
    launch_per_element(_gather_planes, height * width * count, view_count, *arguments)
    return hypotheses


@jit_unspecialized
def _gather_planes(
    pool: Value,
    offsets: Value,
    table: Value,
    hypotheses: Value,
    pool_size: Value,
    height: Value,
    width: Value,
    count: Value,
    block_size: tl.constexpr,
) -> None:
    """`offsets` has the rows' offsets, then the columns'. A view's row of `table` has its bounds and perturbations."""
    view, element = get_element_indices(height * width * count, block_size)
    view_count, k, x, y = (
        tl.num_programs(1).to(tl.int64),
        element % count,
        element // count % width,
        element // count // width,
    )
    plane = pool + view * pool_size + tl.load(offsets + y * count + k) + tl.load(offsets + (height + x) * count + k)
    grad_x, grad_y = tl.load(plane + view_count * pool_size), tl.load(plane + 2 * view_count * pool_size)
    row = table + view * (count + 2)
    inverse_depth = tl.load(plane) + grad_x * (x + 0.5) + grad_y * (y + 0.5) + tl.load(row + 2 + k)
    outputs, stride = hypotheses + view * height * width * count + element, view_count * height * width * count
    tl.store(outputs, clamp(inverse_depth, tl.load(row), tl.load(row + 1)))
    tl.store(outputs + stride, grad_x)
    tl.store(outputs + 2 * stride, grad_y)
