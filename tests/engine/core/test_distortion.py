import cv2
import numpy as np
import pytest

from snapsplat.core.distortion import fit_rational_model

RADII = np.linspace(0, 0.8, 64)[1:]


@pytest.mark.parametrize(
    "distort_radius",
    [
        lambda r: r * (1 - 0.2 * r**2 + 0.05 * r**4 + 0.01 * r**6 - 0.05 * r**8),
        lambda r: r / (1 + 0.6 * r**2),
        np.arctan,
    ],
    ids=["brown", "division", "equidistant"],
)
def test_opencv_reproduces_fitted_model(distort_radius):
    k1, k2, k3, k4, k5, k6 = fit_rational_model(RADII, distort_radius(RADII), 1e-5)
    radii = np.linspace(0, 0.8, 1000)
    points = np.column_stack([radii, np.zeros_like(radii), np.ones_like(radii)])
    dist_coeffs = np.array([k1, k2, 0, 0, k3, k4, k5, k6])
    projected, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), np.eye(3), dist_coeffs)
    np.testing.assert_allclose(projected[:, 0, 0], distort_radius(radii), rtol=0, atol=1e-5)


def test_cubic_polynomial_gets_no_denominator():
    coefficients = fit_rational_model(RADII, RADII * (1 + 0.1 * RADII**2 - 0.02 * RADII**6), 1e-5)
    np.testing.assert_allclose(coefficients, [0.1, 0, -0.02, 0, 0, 0], atol=1e-9)


def test_model_outside_tolerance_has_no_fit():
    assert fit_rational_model(RADII, RADII + 0.01 * np.sin(40 * RADII), 1e-4) is None
