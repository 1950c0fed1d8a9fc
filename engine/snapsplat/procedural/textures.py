"""Tileable textures with three zero-mean channels: luminance, warm-cool chroma and green chroma."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from snapsplat.ops.cpu.threads import jit_kernel
from snapsplat.procedural.sampling import sample_log_uniform

TEXTURE_SIZE = 256  # texels per side; a power of two
MIP_LEVEL_COUNT = 8

Texture = NDArray[np.float32]


def generate_noise(rng: Generator, exponent: float, anisotropy: float = 1.0) -> Texture:
    """Return one channel of unit-variance noise whose amplitude is proportional to frequency^-`exponent`.

    Features are `anisotropy` times as long vertically as horizontally.
    """
    vertical_frequency = np.fft.fftfreq(TEXTURE_SIZE)[:, None] * anisotropy
    frequency = np.hypot(vertical_frequency, np.fft.rfftfreq(TEXTURE_SIZE)).astype(np.float32)
    spectrum = rng.standard_normal((*frequency.shape, 2), np.float32).view(np.complex64)[..., 0]
    noise = np.fft.irfft2(spectrum * (frequency + 1.5 / TEXTURE_SIZE) ** -exponent)
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


def generate_clouds(rng: Generator) -> Texture:
    return _add_chroma(rng, generate_noise(rng, rng.uniform(1.5, 2.0)))


def generate_stone(rng: Generator) -> Texture:
    veins = np.tanh(generate_noise(rng, rng.uniform(1.2, 2.0)) * sample_log_uniform(rng, 2, 30))
    grain = generate_noise(rng, rng.uniform(0.6, 1.3))
    return _add_chroma(rng, grain + rng.random() * rng.choice([veins, 2 * abs(veins) - 2]))


def generate_wood(rng: Generator) -> Texture:
    rings = np.sin(generate_noise(rng, 2.2, 8) * rng.uniform(3, 12))
    return _add_chroma(rng, 0.6 * rng.random() * rings + 0.7 * generate_noise(rng, 0.9, sample_log_uniform(rng, 4, 30)))


def generate_dead_leaves(rng: Generator) -> Texture:
    """Sample the dead leaves model: occluding shapes of power-law sizes, with the edge statistics of natural images."""
    count, min_radius = int(sample_log_uniform(rng, 300, 6000)), sample_log_uniform(rng, 2, 9)
    radii = min_radius * rng.uniform(1e-4, 1, count) ** -0.5
    radii = np.minimum(radii, TEXTURE_SIZE * sample_log_uniform(rng, 0.1, 0.5))
    # Stop once the shapes cover the texture: further shapes would only occlude these.
    count = int(np.searchsorted(np.cumsum(radii**2), 3 * TEXTURE_SIZE**2))
    angles = rng.normal(0, rng.choice([0, 0.3, 3]), count)
    aspect_ratios = rng.uniform(1, sample_log_uniform(rng, 1.1, 8), count)
    leaves = np.column_stack([rng.integers(0, 2 * TEXTURE_SIZE, (count, 2)), radii[:count], angles, aspect_ratios])
    supersampled = np.zeros((2 * TEXTURE_SIZE, 2 * TEXTURE_SIZE, 3), np.float32)
    colors = rng.standard_normal((count, 3), np.float32)
    _draw_leaves(supersampled, leaves, colors, rng.random() < 0.35, rng.uniform(0, 0.8))
    return _halve_size(supersampled)


def generate_bricks(rng: Generator) -> Texture:
    """Return bricks, tiles or planks, depending on the sampled numbers of rows and columns."""
    row_count = int(rng.choice([4, 8, 16]))
    column_count = max(1, row_count // int(rng.choice([1, 2, 4, 8])))
    y, x = np.ogrid[:TEXTURE_SIZE, :TEXTURE_SIZE]
    row = y * row_count // TEXTURE_SIZE
    x = (x + row * rng.choice([0, TEXTURE_SIZE // column_count // 2, 77])) % TEXTURE_SIZE
    colors = 0.7 * rng.standard_normal((row_count, column_count, 3), np.float32)[row, x * column_count // TEXTURE_SIZE]
    joint_distance = np.minimum(y % (TEXTURE_SIZE // row_count), x % (TEXTURE_SIZE // column_count))
    colors[joint_distance < rng.integers(1, 3)] = rng.choice([-2.5, 1.5]), 0, 0
    return colors + 0.6 * (generate_wood if row_count > 3 * column_count else generate_stone)(rng)


def generate_stripes(rng: Generator) -> Texture:
    """Return stripes, or with probability 0.4 a plaid of two crossing sets."""
    colors = rng.standard_normal((TEXTURE_SIZE, 3), np.float32)
    bands = colors[np.cumsum(rng.random(TEXTURE_SIZE) < sample_log_uniform(rng, 0.04, 0.3)) % TEXTURE_SIZE]
    bands = bands[np.arange(TEXTURE_SIZE) % rng.choice([32, 64, TEXTURE_SIZE])]
    return bands[:, None] + bands * (rng.random() < 0.4) + 0.3 * _add_chroma(rng, generate_noise(rng, 0.8))


def generate_fabric(rng: Generator) -> Texture:
    threads = np.sin(np.arange(TEXTURE_SIZE, dtype=np.float32) * (2 * np.pi / int(rng.choice([4, 8, 16]))))
    return _add_chroma(rng, 1.5 * threads[:, None] * threads + 0.6 * generate_noise(rng, 0.9))


def generate_text(rng: Generator) -> Texture:
    """Return lines of random characters in several font sizes."""
    page, baseline = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.uint8), 0
    while baseline < TEXTURE_SIZE:
        line_height = int(sample_log_uniform(rng, 8, 45))
        baseline += line_height
        text = "".join(rng.choice(list("ABEGKMRSaabcdeeghiklmnoorstuw0248    "), rng.integers(5, 50)))
        font_scale, thickness = line_height / 32, 1 + line_height // 18
        cv2.putText(page, text, (4, baseline), cv2.FONT_HERSHEY_SIMPLEX, font_scale, 255, thickness, cv2.LINE_AA)
    luminance = page.astype(np.float32) * float(rng.choice([-3, 2]) / 255) + 0.15 * generate_noise(rng, 1.4)
    return _add_chroma(rng, luminance)


def build_mipmaps(texture: Texture) -> Texture:
    """Subtract the mean, and return the texels of all mip levels as one n x 3 array, finest level first."""
    levels = [(texture - np.array(cv2.mean(texture)[:3])).astype(np.float32)]
    while len(levels) < MIP_LEVEL_COUNT:
        levels.append(_halve_size(levels[-1]))
    return np.concatenate([level.reshape(-1, 3) for level in levels])


def _halve_size(texture: Texture) -> Texture:
    return np.asarray(cv2.resize(texture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.float32)


def _add_chroma(rng: Generator, luminance: Texture) -> Texture:
    """Append two chroma channels that are mostly correlated with `luminance`."""
    uncorrelated = np.roll(luminance.T, rng.integers(TEXTURE_SIZE), 0) * float(0.5 * (rng.random() < 0.4))
    return np.dstack([luminance, luminance * rng.normal(0, 0.6) + uncorrelated, luminance * rng.normal(0, 0.4)])


@jit_kernel
def _draw_leaves(
    texture: Texture, leaves: NDArray[np.float64], colors: Texture, is_rectangular: bool, luminance_slope: float
) -> None:
    """Draw ellipses or rectangles into `texture` with wraparound. `leaves` has x, y, radius, angle, aspect ratio."""
    wrap_mask = len(texture) - 1
    for i in range(len(leaves)):
        x, y, radius, angle, aspect_ratio = leaves[i]
        cos, sin = np.cos(angle) / radius, np.sin(angle) / radius
        extent = int(radius * (1.42 if is_rectangular else 1)) + 1
        for dy in range(-extent, extent):
            for dx in range(-extent, extent):
                u, v = cos * dx + sin * dy, (cos * dy - sin * dx) * aspect_ratio
                if (max(abs(u), abs(v)) if is_rectangular else u * u + v * v) < 1:
                    row, column = (int(y) + dy) & wrap_mask, (int(x) + dx) & wrap_mask
                    for channel in range(3):
                        shading = luminance_slope * v if channel == 0 else 0
                        texture[row, column, channel] = colors[i, channel] + shading
