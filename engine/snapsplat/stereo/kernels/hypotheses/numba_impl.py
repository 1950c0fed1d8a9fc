"""The CPU implementation of `dispatch.gather_hypotheses`."""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.cpu.threads import Float32Array, allocate_aligned, f32, jit_kernel, parallel_for


def gather_hypotheses(
    pool: Float[Tensor, "3 n"],
    row_offsets: NDArray[np.int32],
    column_offsets: NDArray[np.int32],
    perturbations: Float32Array,
    min_inverse_depth: float,
    max_inverse_depth: float,
) -> Float[Tensor, "3 h w k"]:
    hypotheses = allocate_aligned(3, len(row_offsets), *column_offsets.shape)
    inputs = pool.numpy(), row_offsets, column_offsets, perturbations, f32(min_inverse_depth), f32(max_inverse_depth)
    parallel_for(_gather_rows, len(row_offsets), *inputs, hypotheses)
    return torch.from_numpy(hypotheses)


@jit_kernel
def _gather_rows(
    start: int,
    stop: int,
    pool: Float32Array,
    row_offsets: NDArray[np.int32],
    column_offsets: NDArray[np.int32],
    perturbations: Float32Array,
    min_inverse_depth: float,
    max_inverse_depth: float,
    hypotheses: Float32Array,
) -> None:
    for y in range(start, stop):
        for x in range(len(column_offsets)):
            for k in range(len(perturbations)):
                index = np.uint32(row_offsets[y, k] + column_offsets[x, k])
                grad_x, grad_y = pool[1, index], pool[2, index]
                inverse_depth = pool[0, index] + grad_x * f32(x + 0.5) + grad_y * f32(y + 0.5) + perturbations[k]
                hypotheses[0, y, x, k] = min(max(inverse_depth, min_inverse_depth), max_inverse_depth)
                hypotheses[1, y, x, k], hypotheses[2, y, x, k] = grad_x, grad_y
