"""Convert the rendering conventions of other tools to plain 3D Gaussians with sRGB colors."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.splats import SH_DC, Splats

DISK_THICKNESS_RATIO = 1e-3  # the third scale of a 2D Gaussian, relative to its smaller scale
SH_DEGREE_4_WARNING = "it has SH degree 4; only degrees 0 to 3 are read"
# From linear RGB in each set of primaries to linear sRGB. ACEScg's includes the Bradford adaptation to D65.
TO_SRGB_PRIMARIES = {
    **dict.fromkeys(("srgb", "rec709", "rec.709"), np.eye(3, dtype=np.float32)),
    "acescg": np.array(
        [[1.70505, -0.62179, -0.08326], [-0.13026, 1.14080, -0.01055], [-0.02400, -0.12897, 1.15297]], np.float32
    ),
}
SRGB_LINEAR_LIMIT = 0.0031308  # the transfer function is linear below this value


def flatten_to_disks(splats: Splats) -> Splats:
    """Replace the third scale, which 2D Gaussian Splatting does not use, with a negligible thickness."""
    in_plane_scales = splats.scales[:, :2]
    return replace(splats, scales=np.column_stack([in_plane_scales, DISK_THICKNESS_RATIO * in_plane_scales.min(1)]))


@np.errstate(all="ignore")
def fuse_3d_filter(splats: Splats, filter_sizes: NDArray[np.float32]) -> Splats:
    """Convolve each splat with Mip-Splatting's isotropic Gaussian of sigma `filter_sizes`, conserving its integral."""
    scales = np.hypot(splats.scales, filter_sizes[:, None])
    volume_ratios = np.where(scales > 0, splats.scales / scales, 1).prod(1)
    return replace(splats, scales=scales, opacities=splats.opacities * volume_ratios)


def limit_opacities(splats: Splats) -> Splats:
    """Clip the opacities to 0..1. A splat above 1, from a decimator, is enlarged to conserve opacity x area."""
    scales = splats.scales * np.sqrt(splats.opacities.clip(1, None))[:, None]
    return replace(splats, scales=scales, opacities=splats.opacities.clip(0, 1))


def convert_to_srgb(splats: Splats, primaries: str = "srgb", eotf: str = "srgb") -> Splats | None:
    """Convert colors from `primaries` and the transfer function `eotf`. Return None if the combination is unknown.

    The base color is exact. The higher SH bands are scaled by the transfer function's slope at the base color.
    """
    matrix = TO_SRGB_PRIMARIES.get(primaries)
    if matrix is None or eotf != "linear":
        return splats if matrix is TO_SRGB_PRIMARIES["srgb"] and eotf == "srgb" else None
    linear = (0.5 + SH_DC * splats.sh[0]) @ matrix.T
    power = linear.clip(SRGB_LINEAR_LIMIT, None) ** (1 / 2.4)
    is_dark = linear < SRGB_LINEAR_LIMIT
    sh = splats.sh @ matrix.T
    sh[0] = (np.where(is_dark, 12.92 * linear, 1.055 * power - 0.055) - 0.5) / SH_DC
    sh[1:] *= np.where(is_dark, np.float32(12.92), 1.055 / 2.4 * power**-1.4)
    return replace(splats, sh=sh)
