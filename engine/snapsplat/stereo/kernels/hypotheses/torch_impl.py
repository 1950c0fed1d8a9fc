"""The reference implementation of `dispatch.gather_hypotheses`, for one view on any device."""

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import create_pixel_centers


def gather_hypotheses(
    pool: Float[Tensor, "3 n"],
    row_offsets: NDArray[np.int32],
    column_offsets: NDArray[np.int32],
    perturbations: NDArray[np.float32],
    min_inverse_depth: float,
    max_inverse_depth: float,
) -> Float[Tensor, "3 h w k"]:
    indices = copy_to_device(row_offsets, pool.device)[:, None] + copy_to_device(column_offsets, pool.device)
    hypotheses = pool[:, indices]
    u, v = create_pixel_centers(hypotheses[..., 0])
    inverse_depth = hypotheses[0].addcmul_(hypotheses[1], u[..., None]).addcmul_(hypotheses[2], v[..., None])
    inverse_depth.add_(copy_to_device(perturbations, pool.device)).clamp_(min_inverse_depth, max_inverse_depth)
    return hypotheses
