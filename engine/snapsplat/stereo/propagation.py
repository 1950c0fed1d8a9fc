"""PatchMatch propagation and perturbation: the plane hypotheses that each pixel evaluates."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.ops.camera_batch import PerView
from snapsplat.ops.image import create_pixel_centers
from snapsplat.ops.planes import Planes, smooth_planes, to_plane_coefficients
from snapsplat.stereo.kernels.hypotheses.dispatch import gather_hypotheses
from snapsplat.stereo.planar_prior import PlanarPrior
from snapsplat.stereo.stereo_view import StereoView
from snapsplat.stereo.view_graph import InverseDepthRange

# Successive iterations cycle through the entries of these tuples.
PERTURBATIONS_PX = ((0.7, 2.0), (0.3, 1.2))  # of disparity
PIXEL_PROPAGATION_RADII_PX = (2.0, 4.0, 1.5, 7.0)  # distance to the pixels whose CURRENT plane is propagated
BLOCK_PROPAGATION_RADII_PX = (8, 20, 5, 12)  # distance to the blocks whose WIDELY_SMOOTHED plane is propagated

# The plane maps in the candidate pool, in order. The dominant planes of the prior follow them.
CURRENT, SMOOTHED, WIDELY_SMOOTHED, PRIOR, SWEPT, FIRST_DOMINANT = range(6)


class Hypothesis(NamedTuple):
    """The rule for one hypothesis: each pixel takes the plane of map `source` at the offset (`dx`, `dy`)."""

    source: int  # a plane map, or FIRST_DOMINANT + k for dominant plane k
    dx: int = 0
    dy: int = 0
    block_size: int = 1  # the pixels of a block take the same plane, so that SGM can switch them together
    perturbation: float = 0.0  # added to the inverse depth, in pixels of disparity


def generate_hypotheses(
    reference: StereoView,
    planes: Planes,
    swept_planes: Planes | None,
    prior: PlanarPrior,
    depth_range: InverseDepthRange,
    disparity_scale: PerView,
    iteration: int,
    is_extended: bool,
) -> Float[Tensor, "3 *b h w k"]:
    """Return 16 plane hypotheses per pixel, or 32 if `is_extended`. The first is the current one, from `planes`."""
    pixel_radius = PIXEL_PROPAGATION_RADII_PX[iteration % len(PIXEL_PROPAGATION_RADII_PX)]
    block_radius = BLOCK_PROPAGATION_RADII_PX[iteration % len(BLOCK_PROPAGATION_RADII_PX)]
    angle = 2.4 * iteration  # the golden angle in radians, so that directions do not repeat
    hypotheses = [Hypothesis(source) for source in (CURRENT, SMOOTHED, PRIOR, SWEPT)]
    hypotheses += [
        Hypothesis(SMOOTHED, perturbation=sign * disparity)
        for sign in (-1, 1)
        for disparity in PERTURBATIONS_PX[iteration % 2]
    ]
    hypotheses += _create_ring_hypotheses(CURRENT, pixel_radius, angle)
    hypotheses += _create_ring_hypotheses(WIDELY_SMOOTHED, block_radius, angle + 0.8, block_radius)
    if is_extended:
        hypotheses += _create_ring_hypotheses(CURRENT, 2.5 * pixel_radius, angle + 0.8)
        hypotheses += _create_ring_hypotheses(WIDELY_SMOOTHED, 2 * block_radius, angle, 2 * block_radius)
        hypotheses.append(Hypothesis(WIDELY_SMOOTHED))
        hypotheses += [Hypothesis(FIRST_DOMINANT + k) for k in range(prior.dominant_planes.shape[-1])]

    focal_length = reference.camera.fx
    plane_maps = [
        planes,
        smooth_planes(planes, focal_length, 2),
        smooth_planes(planes, focal_length, 5, reference.confidence),
        prior.planes,
        torch.cat([planes[:1], torch.zeros_like(planes[1:])]) if swept_planes is None else swept_planes,
    ]
    coefficients = to_plane_coefficients(torch.stack(plane_maps, -3), *create_pixel_centers(planes))
    pool = torch.cat([coefficients.flatten(-3), prior.dominant_planes], -1)
    row_offsets, column_offsets = _compute_pool_offsets(hypotheses, *planes.shape[-2:])
    perturbations = np.divide([h.perturbation for h in hypotheses], np.reshape(disparity_scale, (-1, 1))).astype("f4")
    return gather_hypotheses(
        pool, row_offsets, column_offsets, perturbations, 0.03 * depth_range.near, 3 * depth_range.near
    )


def _create_ring_hypotheses(source: int, radius: float, first_angle: float, block_size: int = 1) -> list[Hypothesis]:
    """Return four hypotheses with offsets 90 degrees apart on a circle of `radius` pixels."""
    angles = first_angle + np.arange(4) * np.pi / 2
    return [
        Hypothesis(source, round(radius * np.cos(angle)), round(radius * np.sin(angle)), block_size) for angle in angles
    ]


def _compute_pool_offsets(
    hypotheses: list[Hypothesis], height: int, width: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return offsets per row (h x k) and per column (w x k), whose sum is the pool index of a pixel's hypothesis."""
    source, dx, dy, block_size, _ = (np.array(field) for field in zip(*hypotheses, strict=True))
    rows, columns = (
        ((np.arange(size)[:, None] + shift) // block_size * block_size + block_size // 2).clip(0, size - 1)
        * (source < FIRST_DOMINANT)
        for size, shift in ((height, dy), (width, dx))
    )
    source_offsets = np.minimum(source, FIRST_DOMINANT) * height * width + np.maximum(source - FIRST_DOMINANT, 0)
    return (source_offsets + rows * width).astype(np.int32), columns.astype(np.int32)
