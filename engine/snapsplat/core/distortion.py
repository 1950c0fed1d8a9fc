"""Lens distortion: convert each camera format's model to `Distortion`, and apply it."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.views import Distortion

DistortionModel = Literal["opencv", "fisheye"]
FloatArray = NDArray[np.floating]

# The order of `Distortion.coefficients`: OpenCV's, then Metashape's additions. Skew is the x offset per unit of y.
COEFFICIENT_NAMES: dict[DistortionModel, tuple[str, ...]] = {
    "opencv": ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "skew"),
    "fisheye": ("k1", "k2", "k3", "k4", "p1", "p2", "skew"),
}
COEFFICIENT_COUNTS: dict[DistortionModel, tuple[int, ...]] = {"opencv": (4, 5, 8, 9), "fisheye": (4, 7)}
FIT_TOLERANCE = 1e-4  # fraction of the image's half diagonal
SAMPLE_RADII = np.tan(np.linspace(0, np.radians(85), 2048))  # undistorted, on the plane z = 1


def create_distortion(model: DistortionModel, **dist_coeffs: float) -> Distortion | None:
    """Return the distortion with the named `dist_coeffs` and zeros for the rest, or None for an ideal pinhole."""
    values = [float(dist_coeffs.get(name, 0)) for name in COEFFICIENT_NAMES[model]]
    if not np.isfinite(values).all():
        raise ValueError("a distortion coefficient is not finite")
    if model == "opencv" and not any(values):
        return None
    count = next(count for count in COEFFICIENT_COUNTS[model] if not any(values[count:]))
    return Distortion(model, tuple(values[:count]))


def get_named_coefficients(distortion: Distortion) -> dict[str, float]:
    return dict(zip(COEFFICIENT_NAMES[distortion.model], distortion.coefficients, strict=False))


def create_brown_distortion(camera: Camera, **dist_coeffs: float) -> Distortion | None:
    """Convert Brown's model, whose k4 multiplies r^8. In OpenCV's model, k4 is the first denominator coefficient."""
    if not dist_coeffs.get("k4"):
        return create_distortion("opencv", **dist_coeffs)
    polynomial = np.polynomial.Polynomial([1, *(dist_coeffs.get(f"k{i}", 0) for i in (1, 2, 3, 4))])
    return fit_distortion(camera, lambda radius: radius * polynomial(radius**2), **dist_coeffs)


def fit_distortion(
    camera: Camera, distort_radius: Callable[[FloatArray], FloatArray], **dist_coeffs: float
) -> Distortion | None:
    """Fit OpenCV's k1 to k6 to the radial model `distort_radius` over the image of `camera`.

    The other `dist_coeffs` are kept. Raise ValueError if the fit error exceeds FIT_TOLERANCE.
    """
    corner_radius = np.hypot(
        max(camera.cx, camera.width - camera.cx) / camera.fx, max(camera.cy, camera.height - camera.cy) / camera.fy
    )
    with np.errstate(invalid="ignore"):
        distorted_radii = distort_radius(SAMPLE_RADII)
    # Cover the corners of both the distorted and the undistorted image, as far as the model is monotonic.
    is_in_image = (distorted_radii <= corner_radius) | (corner_radius >= SAMPLE_RADII)
    is_valid = is_in_image[:-1] & (np.diff(distorted_radii) > 0)
    max_radius = SAMPLE_RADII[max(1, int(np.logical_and.accumulate(is_valid).sum()) - 1)]
    radii = np.linspace(0, max_radius, 257)[1:]
    radial_coeffs = fit_rational_model(radii, distort_radius(radii), FIT_TOLERANCE * corner_radius)
    if radial_coeffs is None:
        raise ValueError("a lens distorts too strongly to be undistorted; export undistorted images and their cameras")
    return create_distortion("opencv", **dist_coeffs | {f"k{i}": k for i, k in enumerate(radial_coeffs, 1)})


def fit_rational_model(radii: FloatArray, distorted_radii: FloatArray, tolerance: float) -> list[float] | None:
    """Return OpenCV's k1 to k6 that map the positive `radii` to `distorted_radii`, or None if no fit is in `tolerance`.

    All three are lengths on the plane z = 1. The lowest sufficient denominator degree wins, since more may add a pole.
    """
    gain = distorted_radii / radii
    powers = radii[:, None] ** [2, 4, 6]
    for denominator_count in (0, 1, 2, 3):
        system = np.hstack([powers, -gain[:, None] * powers[:, :denominator_count]])
        solution = np.linalg.lstsq(system, gain - 1, rcond=None)[0]
        denominator = 1 + powers[:, :denominator_count] @ solution[3:]
        error = radii * ((1 + powers @ solution[:3]) / denominator - gain)
        if denominator.min() > 0 and np.abs(error).max() < tolerance:
            return [*solution.tolist(), 0.0, 0.0, 0.0][:6]
    return None


def distort_points(distortion: Distortion, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the distorted coordinates of the points (`x`, `y`) on the plane z = 1."""
    dist_coeffs = get_named_coefficients(distortion)
    k1, k2, k3, k4, k5, k6, p1, p2, skew = (
        dist_coeffs.get(name, 0.0) for name in ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2", "skew")
    )
    if distortion.model == "fisheye":
        radius = np.maximum(np.hypot(x, y), 1e-9)
        equidistant_scale = np.arctan(radius) / radius
        x, y = x * equidistant_scale, y * equidistant_scale
    r2 = x * x + y * y
    if distortion.model == "fisheye":
        gain = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4)))
    else:
        gain = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    gain = gain + 2 * (p1 * y + p2 * x)
    x, y = x * gain + p2 * r2, y * gain + p1 * r2
    return x + skew * y, y


def compute_max_valid_radius(distortion: Distortion) -> float:
    """Return the undistorted radius on the plane z = 1 up to which `distortion` is monotonic, or infinity."""
    distorted_radii, _ = distort_points(distortion, SAMPLE_RADII, np.zeros_like(SAMPLE_RADII))
    decreasing_indices = np.flatnonzero(np.diff(distorted_radii) <= 0)
    return float(SAMPLE_RADII[decreasing_indices[0]]) if len(decreasing_indices) else np.inf
