"""The device-independent entry point of the matching cost."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.kernel import Implementation, Kernel, loop_over_views
from snapsplat.stereo.kernels.matching_cost import numba_impl, torch_impl
from snapsplat.stereo.kernels.samples import create_random_tensor, create_sample_views
from snapsplat.stereo.stereo_view import StereoView

BATCH_AXES = 0, 0, 1, 0


def compute_matching_cost(
    reference: StereoView,
    source_views: Sequence[StereoView],
    planes: Float[Tensor, "3 *b h w k"],
    offsets: Float[Tensor, "*b d"],
) -> Float[Tensor, "*b h w d"]:
    """Return the cost of each pixel's `planes`, shifted by `offsets` in inverse depth, against `source_views`.

    k is 1 or d, and d is a multiple of 16.
    """
    batches = planes.reshape(3, -1, *planes.shape[-3:]), offsets.view(-1, offsets.shape[-1])
    return MATCHING_COST.run(planes.device, reference, list(source_views), *batches).view(*planes.shape[1:-1], -1)


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    reference, *source_views = create_sample_views(device)
    planes = 0.1 * create_random_tensor(device, 0, 3, *reference.gray.shape, 16) - 0.05
    offsets = 0.3 + 2 * create_random_tensor(device, 1, len(reference.gray), 16)
    return [
        (reference, source_views, planes, offsets),
        (reference, source_views[:1], planes[..., :1], offsets),
        (reference, source_views, planes[..., :1], offsets[:, :0]),
    ]


def _load_triton_impl() -> Implementation:
    from snapsplat.stereo.kernels.matching_cost import triton_impl

    return triton_impl.compute_matching_cost


MATCHING_COST = Kernel(
    "the matching cost",
    loop_over_views(torch_impl.compute_matching_cost, BATCH_AXES),
    _load_triton_impl,
    _create_samples,
    loop_over_views(numba_impl.compute_matching_cost, BATCH_AXES),
    tolerance=0.002,  # numba reads 16-bit maps
    max_outlier_fraction=0.002,
)
