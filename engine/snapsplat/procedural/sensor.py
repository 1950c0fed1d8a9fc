"""Simulate a camera: lens blur, vignetting, tone curve, sharpening, noise and JPEG compression."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from snapsplat.procedural.sampling import sample_log_uniform


class SensorModel:
    """A random camera model for one scene. Exposure and white balance vary among its `image_count` input images."""

    def __init__(self, rng: Generator, image_count: int) -> None:
        self.rng = rng
        self.blur_sigma = sample_log_uniform(rng, 0.25, 0.9)  # pixels
        self.sharpening = rng.uniform(0, 0.7) * (rng.random() < 0.5)
        self.vignette = rng.uniform(0, 0.3)  # fraction of the light lost in the corners
        self.gamma = rng.uniform(1.45, 2.2)
        self.flare = sample_log_uniform(rng, 0.00002, 0.004)
        self.noise_std = sample_log_uniform(rng, 0.2, 3.5)  # 8-bit levels
        self.jpeg_quality = int(rng.integers(70, 99)) if rng.random() < 0.7 else None
        drift_std = rng.choice([0, 0.04, 0.15])
        log_drifts = drift_std * (rng.normal(0, 1, (image_count, 1)) + rng.normal(0, 0.25, (image_count, 3)))
        self.gain = np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.08) * np.array([1, 0, -1]))
        self.exposure_drifts = np.exp(log_drifts - log_drifts.mean(0))

    def render_clean_image(self, radiance: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Convert linear `radiance` to 8-bit RGB at the mean exposure, without noise or compression."""
        return _round_to_uint8(self._apply_response(radiance, self.gain))

    def render_noisy_image(self, radiance: NDArray[np.float32], image_index: int) -> NDArray[np.uint8]:
        """Convert linear `radiance` to 8-bit RGB at the exposure of `image_index`, with noise and compression."""
        levels = self._apply_response(radiance, self.gain * self.exposure_drifts[image_index])
        noise = self.rng.standard_normal(levels.shape, np.float32)
        # Demosaicing correlates the noise across the channels.
        pixels = _round_to_uint8(levels + cv2.transform(noise, self.noise_std * (0.4 + 0.35 * np.eye(3))))
        if self.jpeg_quality is None:
            return pixels
        jpeg = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality])[1]
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))[..., ::-1].astype(np.uint8, order="C")

    def _apply_response(self, radiance: NDArray[np.float32], gain: NDArray[np.float64]) -> NDArray[np.float32]:
        """Apply blur, the RGB `gain`, vignetting, flare, the tone curve and sharpening. White is 255."""
        y_squared, x_squared = (np.linspace(-1, 1, side, dtype=np.float32) ** 2 for side in radiance.shape[:2])
        blurred = cv2.GaussianBlur(radiance, (0, 0), self.blur_sigma)
        exposure = cv2.transform(blurred, np.diag(gain)).astype(np.float32, copy=False)
        exposure = exposure * (1 - self.vignette / 2 * (y_squared[:, None] + x_squared))[..., None] + self.flare
        # Reinhard tone curve, scaled to reach white at an exposure of 2.
        levels = 255 * np.clip(1.5 * exposure / (1 + exposure), 0, 1) ** (1 / self.gamma)
        return levels + self.sharpening * (levels - cv2.GaussianBlur(levels, (5, 5), 1.0))


def _round_to_uint8(levels: NDArray[np.float32]) -> NDArray[np.uint8]:
    return (levels + 0.5).clip(0, 255).astype(np.uint8)
