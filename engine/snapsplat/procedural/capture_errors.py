"""The differences between real images of one scene that no static, calibrated reconstruction explains."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from snapsplat.core.views import LoadedImage
from snapsplat.procedural.sampling import sample_log_uniform

DISPLACEMENT_STD_RANGE_PX = (0.05, 0.6)  # pose error, residual lens distortion and rolling shutter
LOG_GAIN_STD_RANGE = (0.004, 0.04)  # glare, local tone mapping and the photographer's shadow
CHROMA_GAIN_RATIO = 0.3  # of the gain's variation per channel to that of all channels
FIELD_GRID_SIZE = 4  # random values per image side


def add_capture_errors(rng: Generator, images: Sequence[LoadedImage]) -> list[LoadedImage]:
    """Displace and brighten each of `images` by its own smooth random fields, whose magnitudes they share."""
    displacement_std = sample_log_uniform(rng, *DISPLACEMENT_STD_RANGE_PX)
    log_gain_std = sample_log_uniform(rng, *LOG_GAIN_STD_RANGE)

    def distort_pixels(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        height, width = pixels.shape[:2]

        def sample_field(channel_count: int) -> NDArray[np.float32]:
            grid = rng.standard_normal((FIELD_GRID_SIZE, FIELD_GRID_SIZE, channel_count), np.float32)
            return np.atleast_3d(cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC))

        coords = np.indices((width, height), np.float32).T + displacement_std * sample_field(2)
        displaced = cv2.remap(pixels, coords[..., 0], coords[..., 1], cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
        gain = 1 + log_gain_std * (sample_field(1) + CHROMA_GAIN_RATIO * sample_field(3))
        return np.asarray((displaced * gain + 0.5).clip(0, 255), np.uint8)

    return [replace(image, pixels=distort_pixels(image.pixels)) for image in images]
