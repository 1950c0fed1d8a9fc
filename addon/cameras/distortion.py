"""Convert a movie clip's lens distortion to and from OpenCV's model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError

if TYPE_CHECKING:
    from snapsplat.core.cameras import Camera
    from snapsplat.core.views import Distortion

MAX_FIT_ERROR_PX = 0.25
FIT_SAMPLE_COUNT = 64


def get_clip_distortion(clip: bpy.types.MovieClip, focal_ratio: float) -> "Distortion | None":
    """Return the distortion of `clip`, or None if it has none.

    `focal_ratio` is the scene camera's focal length divided by the clip's, to which the clip's coefficients refer.
    """
    from snapsplat.core.views import Distortion

    camera = clip.tracking.camera
    p1 = p2 = 0.0
    match camera.distortion_model:
        case "POLYNOMIAL":
            radial = [camera.k1, camera.k2, camera.k3, 0, 0, 0]
        case "DIVISION":
            radial = [0, 0, 0, camera.division_k1, camera.division_k2, 0]
        case "BROWN":
            # Blender swaps OpenCV's p1 and p2, and its y axis points up.
            p1, p2 = -camera.brown_p2, camera.brown_p1
            k1, k2, k3, k4 = camera.brown_k1, camera.brown_k2, camera.brown_k3, camera.brown_k4
            radial = [k1, k2, k3, 0, 0, 0]
            if k4:
                radial = _fit_radial_model(clip, lambda r: (r, r * (1 + k1 * r**2 + k2 * r**4 + k3 * r**6 + k4 * r**8)))
        case "NUKE":
            if camera.nuke_p1 or camera.nuke_p2:
                raise InputError(
                    f"{clip.name}: Nuke's anamorphic coefficients P1 and P2 are not supported; undistort the clip"
                )
            unit_radius = max(clip.size) / 2 / camera.focal_length_pixels
            k1, k2 = camera.nuke_k1 / unit_radius**2, camera.nuke_k2 / unit_radius**4
            radial = _fit_radial_model(clip, lambda r: (r / (1 + k1 * r**2 + k2 * r**4), r)) if k1 or k2 else [0] * 6
        case model:
            raise InputError(f"{clip.name}: the distortion model {model} is not supported; undistort the clip")
    scaled = [float(value) * focal_ratio ** (2 + 2 * (index % 3)) for index, value in enumerate(radial)]
    dist_coeffs = (*scaled[:2], p1 * focal_ratio, p2 * focal_ratio, *scaled[2:])
    return Distortion("opencv", dist_coeffs) if any(dist_coeffs) else None


def set_clip_distortion(clip: bpy.types.MovieClip, pinhole: "Camera", distortion: "Distortion | None") -> bool:
    """Give `clip` the intrinsics of `pinhole`, and `distortion`. Return False if the Brown model cannot express it."""
    camera = clip.tracking.camera
    camera.pixel_aspect = pinhole.fy / pinhole.fx
    camera.focal_length = pinhole.fx / pinhole.width * camera.sensor_width
    camera.principal_point = 2 * pinhole.cx / pinhole.width - 1, 1 - 2 * pinhole.cy / pinhole.height
    if distortion is None:
        return True
    if distortion.model != "opencv" or any(distortion.coefficients[5:]):
        return False
    k1, k2, p1, p2, k3 = (*distortion.coefficients, 0, 0, 0, 0)[:5]
    camera.distortion_model = "BROWN"
    camera.brown_k1, camera.brown_k2, camera.brown_k3, camera.brown_p1, camera.brown_p2 = k1, k2, k3, p2, -p1
    return True


def _fit_radial_model(clip: bpy.types.MovieClip, compute_radii: Callable[[Any], tuple[Any, Any]]) -> list[float]:
    """Fit OpenCV's k1 to k6 to another radial model, out to the image corner.

    `compute_radii` maps sample radii on the plane z = 1 to (undistorted, distorted) radii.
    """
    import numpy as np

    from snapsplat.core.distortion import fit_rational_model

    focal_length_px = clip.tracking.camera.focal_length_pixels
    samples = np.linspace(0, np.hypot(*clip.size) / 2 / focal_length_px, FIT_SAMPLE_COUNT)[1:]
    radii, distorted_radii = compute_radii(samples)
    if coefficients := fit_rational_model(radii, distorted_radii, MAX_FIT_ERROR_PX / focal_length_px):
        return coefficients
    raise InputError(
        f"{clip.name}: its lens distortion is too strong to convert within {MAX_FIT_ERROR_PX} px; undistort the clip"
    )
