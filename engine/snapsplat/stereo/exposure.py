"""Exposure and white balance compensation across views."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

MIN_INTENSITY, MAX_INTENSITY = 0.04, 0.96  # darker values are noisy, and brighter ones may be clipped


def estimate_exposure_gains(
    view_indices: Sequence[int], pair_colors: Mapping[tuple[int, int], NDArray[np.float32]]
) -> NDArray[np.float64]:
    """Return an RGB gain per view that equalizes the colors of matched points, by least squares on log gains.

    `pair_colors` has the matched colors (2 x n x 3) per pair of views. The geometric mean of the gains is 1, so the
    result has the capture's average exposure.
    """
    view_count = len(view_indices)
    log_gains = np.zeros((view_count, 3))
    for channel in range(3):
        normal_matrix, rhs = 1e-3 * np.eye(view_count), np.zeros(view_count)
        for (i, j), colors in pair_colors.items():
            values = colors[..., channel]
            values = values[:, ((values > MIN_INTENSITY) & (values < MAX_INTENSITY)).all(0)]
            if values.size and i in view_indices and j in view_indices:
                incidence = np.zeros(view_count)
                incidence[view_indices.index(i)], incidence[view_indices.index(j)] = 1, -1
                normal_matrix += values.shape[1] * np.outer(incidence, incidence)
                rhs += values.shape[1] * incidence * np.median(np.log(values[1] / values[0]))
        log_gains[:, channel] = np.linalg.solve(normal_matrix, rhs)
    return np.exp(log_gains)
