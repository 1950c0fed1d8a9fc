"""Simulate the errors of a monocular depth prior, to train and benchmark prior alignment."""

import cv2
import numpy as np
from numpy.typing import NDArray

LOG_DEPTH_ERROR_STD = 0.1
ERROR_CELL_COUNT = 4  # independent error samples along each image side


def simulate_monocular_disparity(depth: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
    """Convert `depth` to disparity with a smooth multiplicative error and a random scale and shift.

    Pixels at infinite depth get 0.
    """
    disparity = np.exp(LOG_DEPTH_ERROR_STD * sample_smooth_noise(depth.shape, ERROR_CELL_COUNT, rng)) / depth
    shifted = disparity / disparity.max() + rng.uniform(0, 0.5)
    return np.where(disparity > 0, shifted * np.exp(rng.normal(0, 2)), 0).astype(np.float32)


def sample_smooth_noise(shape: tuple[int, ...], cell_count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Upsample `cell_count` x `cell_count` standard normal samples bicubically to `shape` (height, width)."""
    coarse = rng.standard_normal((cell_count, cell_count), np.float32)
    return np.asarray(cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC), np.float32)
