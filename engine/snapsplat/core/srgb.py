"""The sRGB transfer function."""

import numpy as np
from numpy.typing import NDArray


def decode_srgb(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the linear light of non-negative sRGB `values`."""
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
