"""Random distributions that numpy does not provide."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a value between `low` and `high` (both positive) whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** rng.random())


def sample_rotation(rng: Generator, angle_std: float = 3.0) -> NDArray[np.float64]:
    """Return a rotation matrix whose rotation vector is normal, with `angle_std` radians per axis."""
    return cv2.Rodrigues(rng.normal(0, angle_std, 3))[0].astype(float)


def sample_element[T](rng: Generator, options: Sequence[T]) -> T:
    """Return a uniformly chosen element of `options`. Unlike `rng.choice`, do not convert them to an array."""
    return options[int(rng.integers(len(options)))]
