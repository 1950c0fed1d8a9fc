"""The device-independent entry point of the weighted quantile."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.kernel import Implementation, Kernel, loop_over_views
from snapsplat.stereo.kernels.samples import create_random_tensor
from snapsplat.stereo.kernels.weighted_quantile import numba_impl, torch_impl


def compute_weighted_quantile(
    cells: Float[Tensor, "5 *b m"], support_planes: Float[Tensor, "8 *b n"]
) -> Float[Tensor, "*b m"]:
    """Return per cell the QUANTILE of the inverse depths (in bins) that `support_planes` predict there.

    The weights fall with spatial and color distance. Unlike a mean, a quantile does not interpolate between
    foreground and background.
    """
    batches = (values.reshape(len(values), -1, values.shape[-1]) for values in (cells, support_planes))
    return WEIGHTED_QUANTILE.run(cells.device, *batches).view(cells.shape[1:])


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    cells, support_planes = create_random_tensor(device, 0, 5, 2, 101), create_random_tensor(device, 1, 8, 2, 400)
    support_planes[5:] = 70 * support_planes[5:] - 20
    return [(cells, support_planes), (cells[..., :0], support_planes)]


def _load_triton_impl() -> Implementation:
    from snapsplat.stereo.kernels.weighted_quantile import triton_impl

    return triton_impl.compute_weighted_quantile


WEIGHTED_QUANTILE = Kernel(
    "the weighted quantile",
    loop_over_views(torch_impl.compute_weighted_quantile, (1, 1)),
    _load_triton_impl,
    _create_samples,
    loop_over_views(numba_impl.compute_weighted_quantile, (1, 1)),
    tolerance=0.001,
    max_outlier_fraction=0.01,
)
