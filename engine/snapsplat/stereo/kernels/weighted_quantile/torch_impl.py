"""The reference implementation of `dispatch.compute_weighted_quantile`, for one view on any device."""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.stereo.kernels.weighted_quantile.parameters import (
    AVERAGING_RADIUS_BINS,
    BIN_COUNT,
    COLOR_DISTANCE_SCALE,
    QUANTILE,
    SPATIAL_DISTANCE_SCALE,
    Cells,
    SupportPlanes,
)


def compute_weighted_quantile(cells: Cells, support_planes: SupportPlanes) -> Float[Tensor, " m"]:
    squared_differences = (cells[:, :, None] - support_planes[:5, None]).square()
    color_weights = (squared_differences[2:].sum(0).sqrt() / -COLOR_DISTANCE_SCALE).exp()
    weights = color_weights / (squared_differences[:2].sum(0) + SPATIAL_DISTANCE_SCALE**2).square()
    predictions = torch.addmm(support_planes[5], cells[:2].T, support_planes[6:]).clamp(0, BIN_COUNT - 0.01)
    cdf = weights.new_zeros(len(predictions), BIN_COUNT).scatter_add_(1, predictions.long(), weights).cumsum(1)
    quantile_bin = (cdf < QUANTILE * cdf[:, -1:]).sum(1, keepdim=True)
    weights = weights * ((predictions.floor() - quantile_bin).abs() <= AVERAGING_RADIUS_BINS)
    return (weights * predictions).sum(1) / weights.sum(1)
