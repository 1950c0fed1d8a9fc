"""Scale-free measures of a cloud that need neither its cameras nor its images."""

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.splats import Splats

SAMPLE_COUNT = 20_000


def compute_median_sphere(means: NDArray[np.floating]) -> tuple[NDArray[np.float64], float]:
    """Return the median of `means`, and the positive radius around it that contains half of them."""
    sample = means[:: 1 + len(means) // SAMPLE_COUNT].astype(np.float64)
    center = np.median(sample, axis=0)
    return center, float(np.median(np.linalg.norm(sample - center, axis=1))) or 1.0


def estimate_viewing_distances(means: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each splat's approximate distance from cameras that are one median radius from the cloud's center."""
    center, radius = compute_median_sphere(means)
    return np.hypot(np.linalg.norm(means - center.astype(np.float32), axis=1), np.float32(radius))


def compute_opaque_areas(splats: Splats) -> NDArray[np.float32]:
    """Return the integral of each splat's alpha over the plane of its two largest axes."""
    x, y, z = splats.scales.T
    return np.float32(2 * np.pi) * splats.opacities * np.maximum(np.maximum(x * y, y * z), x * z)
