"""The device-independent entry points of semi-global matching."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from snapsplat.ops.camera_batch import PerView
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.kernel import Implementation, Kernel, loop_over_views
from snapsplat.ops.planes import Planes
from snapsplat.stereo.kernels.samples import create_random_tensor
from snapsplat.stereo.kernels.sgm import numba_impl, torch_impl
from snapsplat.stereo.sgm_parameters import MAX_LABEL_SHIFT, PATH_DIRECTIONS
from snapsplat.stereo.sgm_penalties import P1, JumpCosts

BATCH_AXES = 0, 1, 1, 0, None


def select_depth_labels(
    cost: Float[Tensor, "*b h w d"], jump_costs: JumpCosts, expected_planes: Planes
) -> Float[Tensor, "*b h w"]:
    """Return per pixel the best of d evenly spaced labels, with sub-label precision.

    Following the gradient of `expected_planes`, which are in label units, incurs no penalty.
    """
    return _run_sgm(cost, _compute_label_shifts(expected_planes).to(torch.int8), jump_costs, P1, has_planes=False)


@fuse_elementwise(planes=1)
def _compute_label_shifts(planes: Planes) -> Float[Tensor, "paths *b h w"]:
    label, grad_x, grad_y = planes
    previous_labels = torch.stack([label - grad_x * dx - grad_y * dy for dy, dx in PATH_DIRECTIONS])
    return (label.round() - previous_labels.round()).clamp(-MAX_LABEL_SHIFT, MAX_LABEL_SHIFT)


def select_plane_indices(
    cost: Float[Tensor, "*b h w k"],
    jump_costs: JumpCosts,
    planes: Float[Tensor, "3 *b h w k"],
    disparity_scale: PerView,
) -> Int[Tensor, "*b h w"]:
    """Return per pixel the index of the best of its k `planes`. `disparity_scale` converts inverse depth to pixels."""
    return _run_sgm(cost, planes, jump_costs, P1 * disparity_scale / 2, has_planes=True).long()


def _run_sgm(cost: Tensor, guide: Tensor, p2: JumpCosts, p1: PerView, has_planes: bool) -> Tensor:
    batches = (cost, guide, p2) if cost.ndim == 4 else (cost[None], guide[:, None], p2[:, None])
    return SGM.run(cost.device, *batches, np.resize(p1, len(batches[0])), has_planes).view(cost.shape[:-1])


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    cost, planes = create_random_tensor(device, 0, 2, 5, 3, 48), create_random_tensor(device, 1, 3, 2, 5, 3, 32)
    p2, p1 = 0.3 + create_random_tensor(device, 2, 4, 2, 5, 3), np.array([0.2, 0.5])
    shifts = (9 * create_random_tensor(device, 3, 4, 2, 5, 3) - 4.5).to(torch.int8)
    return [
        (cost, shifts, p2, p1, False),
        (cost[..., :32], planes, p2, p1, True),
        (cost[..., :16].transpose(1, 2), planes[..., :16].transpose(2, 3), p2.transpose(2, 3), p1, True),
        (cost[:, :0], shifts[:, :, :0], p2[:, :, :0], p1, False),
    ]


def _load_triton_impl() -> Implementation:
    from snapsplat.stereo.kernels.sgm import triton_impl

    return triton_impl.select_labels


SGM = Kernel(
    "semi-global matching",
    loop_over_views(torch_impl.select_labels, BATCH_AXES),
    _load_triton_impl,
    _create_samples,
    loop_over_views(numba_impl.select_labels, BATCH_AXES),
    falls_back_to_cpu=True,  # the recursion along a path is sequential, so torch needs operations per row
)
