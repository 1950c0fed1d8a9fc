"""Convert splats to the arrays that viser draws."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.splat_statistics import compute_median_sphere
from snapsplat.core.splats import SH_DC, Splats
from snapsplat.core.transform import compute_rotation_to_z_up, quaternions_to_matrices
from snapsplat.formats.chunking import process_in_chunks
from snapsplat.viewer.framing import choose_viewpoint

# viser stores covariances as float16, which holds standard deviations from 0.008 to 255 at full precision.
CAMERA_DISTANCE = 32.0  # in the viewer's units, in which a pixel then measures about 0.03
MAX_SIGMA = 250.0
# viser sorts by 16-bit depth over the cloud's whole extent, so splats beyond this radius are moved closer.
CONTRACTION_RADIUS_RATIO = 16  # over the camera distance or the median radius, whichever is larger
TEMPORARY_BYTES_PER_SPLAT = 400


@dataclass(frozen=True, eq=False)
class ViewerScene:
    """Splats in a z-up frame whose origin is the camera's target."""

    centers: NDArray[np.float32]  # N x 3
    covariances: NDArray[np.float16]  # N x 3 x 3
    colors: NDArray[np.float32]  # N x 3, sRGB, 0..1, without view dependence
    opacities: NDArray[np.float32]  # N
    camera_position: NDArray[np.float64]  # CAMERA_DISTANCE from the origin
    fov: float  # vertical, in radians
    far_plane: float


def build_viewer_scene(splats: Splats) -> ViewerScene:
    """Return `splats` upright, centered on their subject and scaled for viser."""
    rotation = compute_rotation_to_z_up(splats.up)
    target, camera_offset, fov = choose_viewpoint(splats)
    scale = CAMERA_DISTANCE / float(np.linalg.norm(camera_offset))
    radius = CONTRACTION_RADIUS_RATIO * max(CAMERA_DISTANCE, scale * compute_median_sphere(splats.means)[1])
    centers, covariances = np.empty((len(splats), 3), np.float32), np.empty((len(splats), 3, 3), np.float16)

    def convert_chunk(chunk: slice) -> None:
        offsets = scale * (splats.means[chunk] - target) @ rotation.T
        # Mip-NeRF 360's contraction. Scaling a splat with its distance preserves its image from the origin.
        ratios = radius / np.linalg.norm(offsets, axis=1, keepdims=True).clip(radius)
        factors = ratios * (2 - ratios)
        sigmas = (scale * factors * splats.scales[chunk]).clip(max=MAX_SIGMA)
        axes = rotation @ (quaternions_to_matrices(splats.rotations[chunk]) * sigmas[:, None])
        centers[chunk], covariances[chunk] = factors * offsets, axes @ axes.mT

    process_in_chunks(convert_chunk, len(splats), TEMPORARY_BYTES_PER_SPLAT)
    colors = (0.5 + SH_DC * splats.sh[0]).clip(0, 1)
    camera_position = scale * rotation @ camera_offset
    return ViewerScene(centers, covariances, colors, splats.opacities, camera_position, fov, 100 * radius)
