"""Detection of images that are more blurred than the images with which they overlap."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.sfm.matching import ImagePair

REBLUR_SIGMA_PX = 3.0
EDGE_FRACTION = 0.02  # of the pixels, with the strongest gradients
SAMPLE_STRIDE_PX = 3
MIN_BLUR_PX = 1.5  # less blur is never a reason to drop an image
MIN_BLUR_RATIO = 2.0  # to the median of the overlapping images
MIN_SHARP_NEIGHBOR_COUNT = 4  # with fewer, a blurred image is better than none


def measure_blur(gray: NDArray[np.uint8], mask: NDArray[np.bool_] | None) -> float:
    """Return the Gaussian sigma, in pixels, of the strongest edges along the most blurred of four directions.

    A further blur of sigma s divides the slope of an edge of sigma b by sqrt(1 + s^2 / b^2), at any contrast.
    """
    if min(gray.shape) < 3:
        return 0.0
    sharp = gray.astype(np.float32)
    images = np.stack([sharp, cv2.GaussianBlur(sharp, (0, 0), REBLUR_SIGMA_PX)])
    before, center, after = (slice(start, start - 2 or None, SAMPLE_STRIDE_PX) for start in range(3))
    dx, dy = images[:, center, after] - images[:, center, before], images[:, after, center] - images[:, before, center]
    weights = 1 if mask is None else mask[center, center]
    sigmas = []
    for derivative in (dx, dy, dx + dy, dx - dy):
        energies = np.square(derivative * weights).reshape(2, -1)
        edge_count = max(1, int(EDGE_FRACTION * energies.shape[1]))
        sharp_energy, reblurred_energy = np.partition(energies, -edge_count, axis=1)[:, -edge_count:].sum(1) + 1e-6
        sigmas.append(REBLUR_SIGMA_PX / np.sqrt(max(sharp_energy / reblurred_energy - 1, 0.01)))
    return float(max(sigmas))


def find_blurred_images(blur_px: Sequence[float], pairs: Iterable[ImagePair]) -> set[int]:
    """Return the indices into `blur_px` of the blurred images that sharp ones can replace. `pairs` overlap."""
    neighbor_blur: list[list[float]] = [[] for _ in blur_px]
    for i, j in pairs:
        neighbor_blur[i].append(blur_px[j])
        neighbor_blur[j].append(blur_px[i])
    blurred_indices = set()
    for index, (blur, neighbors) in enumerate(zip(blur_px, neighbor_blur, strict=True)):
        sharp_count = sum(MIN_BLUR_RATIO * neighbor < blur for neighbor in neighbors)
        if blur > MIN_BLUR_PX and sharp_count >= max(MIN_SHARP_NEIGHBOR_COUNT, len(neighbors) / 2):
            blurred_indices.add(index)
    return blurred_indices
