"""The reference implementation of `dispatch.fit_dominant_planes`, for one view on any device."""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.stereo.kernels.dominant_planes.parameters import DOMINANT_PLANE_COUNT, RIDGE_WEIGHT, TOLERANCE_SCALES


def fit_dominant_planes(
    points: Float[Tensor, "3 n"], initial_planes: Float[Tensor, "3 m"], tolerance: float
) -> Float[Tensor, "3 k"]:
    x = torch.cat([torch.ones_like(points[:1]), points[:2]]).T.double()
    y, planes = points[2].double(), initial_planes.T.double()
    outer_products, moments = (x[:, :, None] * x[:, None]).flatten(1), x * y[:, None]
    ridge = RIDGE_WEIGHT * torch.eye(3, dtype=x.dtype, device=x.device)
    for tolerance_scale in TOLERANCE_SCALES:
        weights = (1 - ((planes @ x.T - y) / (tolerance_scale * tolerance)).square()).clamp(min=0)
        normal_matrices = (weights @ outer_products).view(-1, 3, 3) + ridge
        planes = torch.linalg.solve_ex(normal_matrices, weights @ moments + planes @ ridge)[0]
    is_uncovered, selected_indices = torch.ones_like(y), []
    for _ in range(DOMINANT_PLANE_COUNT):
        selected_indices.append((weights @ is_uncovered).argmax(0, keepdim=True))
        is_uncovered = is_uncovered * (weights[selected_indices[-1]][0] == 0)
    return planes[torch.cat(selected_indices)].T.float()
