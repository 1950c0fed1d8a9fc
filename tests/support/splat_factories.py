"""Random splats, and reference covariances and colors that are independent of the code under test."""

import math

import numpy as np

from snapsplat.core.splats import Splats

# The quantization error of each format on `create_random_splats`, as keyword arguments for `assert_splats_close`.
FORMAT_TOLERANCES = {
    ".ply": {},
    ".compressed.ply": {"position": 1.1e-3, "covariance": 0.01, "color": 0.045, "opacity": 0.002},
    ".splat": {"covariance": 0.04, "color": 0.002, "opacity": 0.002},
    ".spz": {"covariance": 0.07, "color": 0.09, "opacity": 0.002},
}


def create_random_splats(count=300, degree=3, seed=0, size=0.05, **fields):
    """Return splats in the cube -1..1 with scales near `size`. `fields` override the fields of `Splats`."""
    rng = np.random.default_rng(seed)
    rotations = rng.normal(size=(count, 4))
    sh = rng.uniform(-0.2, 0.2, ((degree + 1) ** 2, count, 3))
    sh[0] *= 6
    arrays = {
        "means": rng.uniform(-1, 1, (count, 3)),
        "scales": size * np.exp(rng.uniform(-1.5, 0.5, (count, 3))),
        "rotations": rotations / np.linalg.norm(rotations, axis=1, keepdims=True),
        "opacities": rng.uniform(0.05, 1, count),
        "sh": sh,
    }
    return Splats(**{name: values.astype(np.float32) for name, values in arrays.items()} | fields)


def compute_covariances(splats):
    w, vector = splats.rotations[:, None, :1].astype(float), splats.rotations[:, None, 1:].astype(float)
    axes = np.eye(3) + 2 * np.cross(vector, np.cross(vector, np.eye(3)) + w * np.eye(3))
    axes *= splats.scales[:, :, None]
    return axes.mT @ axes


def compute_colors(splats, direction):
    """Evaluate the SH for the view `direction` from associated Legendre functions, with the Condon-Shortley phase."""
    x, y, z = direction / np.linalg.norm(direction)
    basis = []
    for degree in range(splats.sh_degree + 1):
        for order in range(-degree, degree + 1):
            m = abs(order)
            legendre = (-math.hypot(x, y)) ** m * np.polynomial.Legendre.basis(degree).deriv(m)(z)
            norm = (2 * degree + 1) / (4 * math.pi) * math.factorial(degree - m) / math.factorial(degree + m)
            azimuthal_term = (math.sin if order < 0 else math.cos)(m * math.atan2(y, x))
            basis.append(math.sqrt(norm * (2 if m else 1)) * legendre * azimuthal_term)
    return 0.5 + np.tensordot(basis, splats.sh, 1)


def assert_splats_close(actual, source, matrix=None, *, position=1e-5, covariance=1e-4, color=1e-5, opacity=1e-5):
    """Assert that `actual` is `source` transformed by the affine `matrix`, in any order.

    The tolerance `covariance` is relative to each covariance's Frobenius norm. The others are absolute.
    """
    matrix = np.eye(4) if matrix is None else np.asarray(matrix, float)
    linear, translation = matrix[:3, :3], matrix[:3, 3] if len(matrix) == 4 else 0
    expected_means = (source.means + source.origin) @ linear.T + translation - actual.origin
    assert len(actual) == len(source)
    order = np.arange(len(actual))
    if np.abs(actual.means - expected_means).max() > position:
        order = np.array([np.abs(actual.means - mean).sum(1).argmin() for mean in expected_means])
    np.testing.assert_allclose(actual.means[order], expected_means, rtol=0, atol=position)
    np.testing.assert_allclose(actual.opacities[order], source.opacities, rtol=0, atol=opacity)
    expected_covariances = linear @ compute_covariances(source) @ linear.T
    errors = np.linalg.norm(compute_covariances(actual)[order] - expected_covariances, axis=(1, 2))
    assert (errors / np.linalg.norm(expected_covariances, axis=(1, 2))).max() < covariance
    for direction in np.random.default_rng(0).normal(size=(6, 3)):
        np.testing.assert_allclose(
            compute_colors(actual, linear @ direction)[order], compute_colors(source, direction), rtol=0, atol=color
        )
