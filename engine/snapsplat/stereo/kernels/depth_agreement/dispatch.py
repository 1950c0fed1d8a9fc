"""The device-independent entry point of the depth agreement test."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.kernel import Implementation, Kernel, loop_over_views
from snapsplat.stereo.kernels.depth_agreement import torch_impl
from snapsplat.stereo.kernels.samples import create_sample_views
from snapsplat.stereo.stereo_view import StereoView


def compute_depth_agreement(
    view: StereoView, other_views: Sequence[StereoView], inverse_depth: Float[Tensor, "*b h w"]
) -> Float[Tensor, "*b h w"]:
    """Return 1 where `inverse_depth` matches the foreground depth of any of `other_views`, and 0 elsewhere."""
    batch = inverse_depth.reshape(-1, *inverse_depth.shape[-2:])
    return DEPTH_AGREEMENT.run(batch.device, view, list(other_views), batch).view_as(inverse_depth)


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    view, *other_views = create_sample_views(device)
    return [(view, other_views, view.inverse_depth)]


def _load_triton_impl() -> Implementation:
    from snapsplat.stereo.kernels.depth_agreement import triton_impl

    return triton_impl.compute_depth_agreement


DEPTH_AGREEMENT = Kernel(
    "the depth agreement test",
    loop_over_views(torch_impl.compute_depth_agreement, (0, 0, 0)),
    _load_triton_impl,
    _create_samples,
    max_outlier_fraction=0.01,
)
