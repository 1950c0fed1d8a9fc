"""Textures cut from the CC0 and public-domain photographs that scikit-image includes."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from snapsplat.procedural.sampling import sample_element, sample_log_uniform
from snapsplat.procedural.textures import TEXTURE_SIZE, Texture

# Functions of `skimage.data`, whose docstrings state the licenses. docs/training.md lists them.
PHOTOGRAPH_NAMES = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")
# From logarithmic RGB to a texture's luminance, warm-cool chroma and green chroma.
RGB_TO_TEXTURE = np.array([[0.5, 0, 0.5], [1.5, 0, -1.5], [-3, 6, -3]])
BLACK_LEVEL = 20  # 8-bit levels, added before the logarithm to bound the noise in shadows


def generate_photograph(rng: Generator) -> Texture:
    """Return a randomly scaled and rotated crop of a photograph, with unit variance in luminance."""
    photograph = _load_photograph(sample_element(rng, PHOTOGRAPH_NAMES))
    center, angle = rng.random(2) * photograph.shape[1::-1], float(rng.choice([0, 90, rng.uniform(0, 360)]))
    transform = cv2.getRotationMatrix2D(tuple(center), angle, sample_log_uniform(rng, 0.6, 1.2))
    transform = transform + np.outer(TEXTURE_SIZE / 2 - center, [0, 0, 1])
    crop = cv2.warpAffine(photograph, transform, (TEXTURE_SIZE,) * 2, None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
    return np.asarray(crop / max(crop[..., 0].std(), 0.1), np.float32)


@cache
def _load_photograph(name: str) -> Texture:
    from skimage import data

    pixels = np.atleast_3d(getattr(data, name)())
    return np.asarray(np.log(pixels + np.full(3, BLACK_LEVEL, float)) @ RGB_TO_TEXTURE.T, np.float32)
