"""The device-independent entry point of the hypothesis gather."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.camera_batch import PerView
from snapsplat.ops.kernel import Implementation, Kernel, loop_over_views
from snapsplat.stereo.kernels.hypotheses import numba_impl, torch_impl
from snapsplat.stereo.kernels.samples import create_random_tensor

BATCH_AXES = 1, None, None, 0, 0, 0


def gather_hypotheses(
    pool: Float[Tensor, "3 *b n"],
    row_offsets: NDArray[np.int32],
    column_offsets: NDArray[np.int32],
    perturbations: NDArray[np.float32],
    min_inverse_depth: PerView,
    max_inverse_depth: PerView,
) -> Float[Tensor, "3 *b h w k"]:
    """Evaluate the plane coefficients `pool[..., row_offsets[y, k] + column_offsets[x, k]]` at each pixel (x, y).

    `perturbations[view, k]` is added to the inverse depth, which is then clamped to the given range.
    """
    batch, bounds = pool.view(3, -1, pool.shape[-1]), map(np.ravel, (min_inverse_depth, max_inverse_depth))
    hypotheses = HYPOTHESES.run(pool.device, batch, row_offsets, column_offsets, perturbations, *bounds)
    return hypotheses.view(*pool.shape[:-1], *hypotheses.shape[2:])


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    pool, rng = create_random_tensor(device, 0, 3, 2, 99) - 0.5, np.random.default_rng(0)
    rows, columns = rng.integers(50, size=(2, 7, 16), dtype=np.int32)
    per_view = rng.random((2, 16), np.float32), np.array([-1.0, -2.0]), np.array([2.0, 1.5])
    return [(pool, rows[:5], columns, *per_view), (pool, rows[:0], columns, *per_view)]


def _load_triton_impl() -> Implementation:
    from snapsplat.stereo.kernels.hypotheses import triton_impl

    return triton_impl.gather_hypotheses


HYPOTHESES = Kernel(
    "the hypothesis gather",
    loop_over_views(torch_impl.gather_hypotheses, BATCH_AXES, 1),
    _load_triton_impl,
    _create_samples,
    loop_over_views(numba_impl.gather_hypotheses, BATCH_AXES, 1),
)
