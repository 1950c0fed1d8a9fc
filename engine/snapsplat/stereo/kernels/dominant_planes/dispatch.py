"""The device-independent entry point of the plane fit."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.camera_batch import PerView
from snapsplat.ops.kernel import Implementation, Kernel, loop_over_views
from snapsplat.stereo.kernels.dominant_planes import torch_impl
from snapsplat.stereo.kernels.samples import create_random_tensor


def fit_dominant_planes(
    points: Float[Tensor, "3 *b n"], initial_planes: Float[Tensor, "3 *b m"], tolerance: PerView
) -> Float[Tensor, "3 *b k"]:
    """Refit `initial_planes` by reweighted least squares, then greedily select those that cover the most `points`.

    A point is (u, v, inverse depth), and a plane has the form of `to_plane_coefficients`.
    """
    batches = (values.reshape(3, -1, values.shape[-1]) for values in (points, initial_planes))
    return DOMINANT_PLANES.run(points.device, *batches, np.ravel(tolerance)).view(*points.shape[:-1], -1)


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    points, planes = create_random_tensor(device, 0, 3, 2, 301), create_random_tensor(device, 1, 3, 2, 21)
    tolerances = np.array([0.02, 0.03])
    return [(points, planes, tolerances), (points[..., :0], planes, tolerances)]


def _load_triton_impl() -> Implementation:
    from snapsplat.stereo.kernels.dominant_planes import triton_impl

    return triton_impl.fit_dominant_planes


DOMINANT_PLANES = Kernel(
    "the plane fit", loop_over_views(torch_impl.fit_dominant_planes, (1, 1, 0), 1), _load_triton_impl, _create_samples
)
